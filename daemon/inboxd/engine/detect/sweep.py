"""The sweep: which inboxes exist and which have changed, told from `stat` alone."""

import os
import stat
from collections.abc import Callable
from typing import Any, TypeVar

from inboxd.engine.faults import Faults
from inboxd.mailbox import files
from inboxd.mailbox.listing import listed_inboxes, visible_names
from inboxd.mailbox.stillness import Stamp, settled_stamp, stamp_of
from inboxd.runtime import disk
from inboxd.values.address import Inbox, Scope, inboxes_folder
from inboxd.values.errors import FileError

T = TypeVar("T")
_Listings = dict[str, tuple[Stamp | None, list[Any]]]
_FILES_A_TURN, _MOST_TURNS = 100, 30


class Sweep:
    def __init__(self, scope: Scope, faults: Faults) -> None:
        self.count = 0
        self.teams: list[tuple[str, str]] = []  # root and name, as of the last sweep
        self._scope = scope
        self._faults = faults
        self._listings: _Listings = {}
        self._stamps: dict[Inbox, Stamp | None] = {}
        self._restless: set[Inbox] = set()  # those with no stamp, which every sweep checks
        self._linked: set[Inbox] = set()  # a write under their other name gives us no event

    @property
    def known(self) -> list[Inbox]:
        """The inboxes that were there when last scanned, readable or not."""
        return list(self._stamps)

    def remember(self, inbox: Inbox, stamp: Stamp | None) -> None:
        """With no stamp, the next sweep takes the inbox for changed."""
        self._stamps[inbox] = stamp
        (self._restless.discard if stamp else self._restless.add)(inbox)

    def forget(self, inbox: Inbox) -> None:
        self._stamps.pop(inbox, None)
        self._restless.discard(inbox)
        self._linked.discard(inbox)

    def changed(self, *, in_turn: bool = False) -> dict[Inbox, bool]:
        """The inboxes to scan, each with whether it has certainly changed.

        Most writers rename, which changes the folder too. So with `in_turn`, unchanged folders
        take turns: their quiet files are checked only every few sweeps, and file events cover
        them meanwhile.
        """
        earlier, self._listings = self._listings, {}
        self.teams, found, changed = [], set[Inbox](), dict[Inbox, bool]()
        turns = min(1 + len(self._stamps) // _FILES_A_TURN, _MOST_TURNS) if in_turn else 1
        restless, passed_over = self._restless | self._linked, []
        is_as_before = not restless
        for root in self._scope.roots if self._scope.addresses else ():
            for team in self._list(root, earlier, self._teams_in):
                self.teams.append((root, team))
                folder = inboxes_folder(f"{root}/{team}")
                listed = self._list(folder, earlier, self._inboxes_in)
                is_same = folder in earlier and listed is earlier[folder][1]
                is_as_before &= is_same
                if is_same and (len(self.teams) + self.count) % turns:
                    passed_over.append(listed)
                    listed = list(restless.intersection(listed)) if restless else []
                for inbox in listed:
                    self._look_at(inbox, found, changed)
        for folder in (gone := earlier.keys() - self._listings.keys()):
            self._faults.clear("folder", folder)
        self.count += 1
        if passed_over and is_as_before and not gone:  # so no inbox can have gone either
            return changed
        found.update(inbox for listed in passed_over for inbox in listed if inbox not in restless)
        return changed | dict.fromkeys(self._stamps.keys() - found, False)

    def _look_at(self, inbox: Inbox, found: set[Inbox], changed: dict[Inbox, bool]) -> None:
        try:
            status = os.lstat(inbox.path)
            if stat.S_ISLNK(status.st_mode) or status.st_nlink > 1:
                self._linked.add(inbox)
                status = os.stat(inbox.path)
        except OSError as error:
            if not files.is_absent(error):
                changed[inbox] = False  # the scan will say why
            return
        if stat.S_ISREG(status.st_mode):
            found.add(inbox)
            if (known := self._stamps.get(inbox, ())) != stamp_of(status):
                changed[inbox] = known is not None

    def _list(self, folder: str, earlier: _Listings, lister: Callable[[str], list[T]]) -> list[T]:
        """Listing every folder is most of a sweep's cost, so only changed ones are listed."""
        stamp, listing = known = earlier.get(folder, (None, []))
        try:  # the folder is nearly always unchanged, so a bare `stat` comes first
            if stamp == stamp_of(os.stat(folder)):
                self._listings[folder] = known
                return listing
        except OSError:
            pass
        try:
            with disk.naming(folder, "list"):
                try:
                    status = os.stat(folder)
                except OSError as error:
                    if not files.is_absent(error):
                        raise
                    return []
            if stamp != stamp_of(status):
                listing, stamp = lister(folder), settled_stamp(folder, status)
                self._faults.clear("folder", folder)
        except FileError as error:
            self._faults.report("folder", folder, error, at_once=True)
            stamp = None
        self._listings[folder] = stamp, listing
        return listing

    def _teams_in(self, root: str) -> list[str]:
        return [team for team in visible_names(root) if self._scope.covers_team(team)]

    def _inboxes_in(self, folder: str) -> list[Inbox]:
        return list(filter(self._scope.covers, listed_inboxes(os.path.dirname(folder))))
