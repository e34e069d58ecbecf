"""The sweep: which inboxes exist and which have changed, told from `stat` alone."""

import os
import stat
from collections.abc import Callable, Sequence

from inboxd.engine.faults import Faults
from inboxd.mailbox import files
from inboxd.mailbox.lookup import visible_names
from inboxd.values.address import Address, Inbox, name_matches
from inboxd.values.errors import FileError


class Survey:
    def __init__(self, roots: Sequence[str], scope: Sequence[Address], faults: Faults) -> None:
        self.teams: list[tuple[str, str]] = []  # root and name, as of the last sweep
        self._roots = roots
        self._scope = scope
        self._faults = faults
        self._listings: dict[str, tuple[files.Stamp | None, list[Inbox]]] = {}
        self._stamps: dict[Inbox, files.Stamp | None] = {}

    def covers(self, inbox: Inbox) -> bool:
        return inbox.root in self._roots and any(each.matches(inbox) for each in self._scope)

    def covers_team(self, team: str) -> bool:
        return any(name_matches(team, address.team) for address in self._scope)

    @property
    def known(self) -> list[Inbox]:
        """The inboxes that were there when last scanned, readable or not."""
        return list(self._stamps)

    def scanned(self, inbox: Inbox, stamp: files.Stamp | None) -> None:
        """With no stamp, the next sweep has the inbox scanned again."""
        self._stamps[inbox] = stamp

    def forget(self, inbox: Inbox) -> None:
        self._stamps.pop(inbox, None)

    def sweep(self) -> dict[Inbox, bool]:
        """The inboxes to scan, each with whether it has certainly changed."""
        earlier, self._listings = self._listings, {}
        self.teams, found, changed = [], set(), {}
        for root in self._roots:
            for team in self._list(root, earlier, self._teams_in):
                self.teams.append((root, team.team))
                for inbox in self._list(f"{team.team_folder}/inboxes", earlier, self._inboxes_in):
                    try:
                        status = os.stat(inbox.path)
                    except OSError as error:
                        if not files.is_absent(error):
                            changed[inbox] = False  # the scan will say why
                        continue
                    if stat.S_ISREG(status.st_mode):
                        found.add(inbox)
                        if (known := self._stamps.get(inbox, ())) != files.stamp_of(status):
                            changed[inbox] = known is not None
        for folder in earlier.keys() - self._listings.keys():
            self._faults.clear("folder", folder)
        return changed | dict.fromkeys(self._stamps.keys() - found, False)

    def _list(
        self,
        folder: str,
        earlier: dict[str, tuple[files.Stamp | None, list[Inbox]]],
        lister: Callable[[str], list[Inbox]],
    ) -> list[Inbox]:
        """Listing every folder is most of a sweep's cost, so only changed ones are listed."""
        stamp, listing = earlier.get(folder, (None, []))
        try:
            with files.naming(folder, "list"):
                try:
                    status = os.stat(folder)
                except OSError as error:
                    if not files.is_absent(error):
                        raise
                    return []
            if stamp != files.stamp_of(status):
                listing, stamp = lister(folder), files.settled_stamp(status)
                self._faults.clear("folder", folder)
        except FileError as error:
            self._faults.report("folder", folder, error, at_once=True)
            stamp = None
        self._listings[folder] = stamp, listing
        return listing

    def _teams_in(self, root: str) -> list[Inbox]:
        """Each team, as an inbox with no member."""
        return [Inbox(root, team, "") for team in visible_names(root) if self.covers_team(team)]

    def _inboxes_in(self, folder: str) -> list[Inbox]:
        root, team, _ = folder.rsplit("/", 2)
        names = (name[:-5] for name in visible_names(folder) if name.endswith(".json"))
        return [inbox for name in names if self.covers(inbox := Inbox(root, team, name))]
