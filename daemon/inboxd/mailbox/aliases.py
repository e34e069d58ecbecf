"""One file under several paths is one inbox, and one of those paths is its name."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from inboxd.mailbox import listing
from inboxd.mailbox.spelling import mounts_under, real_path
from inboxd.values.address import Address, Inbox, inbox_at, is_glob, name_matches
from inboxd.values.errors import FileError

_Identity = str | tuple[object, ...]


class Aliases:
    def __init__(self, roots: Sequence[str]) -> None:
        self.roots = roots
        self.known: dict[Inbox, Inbox] = {}  # from each alias met so far to the inbox's name
        self._teams: dict[tuple[str, str], str] = {}  # from a linked team to the team's name
        self._groups: dict[_Identity, list[Inbox]] = {}
        self._mounts = mounts_under(roots)

    def _identity(self, inbox: Inbox) -> _Identity:
        """The real path, which a file that is not there yet has too; for hard links, the inode.

        If anything is mounted in a root, a folder may have two real paths, and its inode is used.
        """
        with suppress(OSError):
            if (status := os.stat(inbox.path)).st_nlink > 1:
                return status.st_dev, status.st_ino
        real = os.path.realpath(inbox.path)
        if self._mounts:
            with suppress(OSError):
                status = os.stat(os.path.dirname(real))
                return status.st_dev, status.st_ino, os.path.basename(real_path(real))
        return real if real == inbox.path else real_path(real)

    def _rank(self, inbox: Inbox) -> tuple[float, bool, Inbox]:
        """A path with no symlink comes first, then the oldest, so a new link renames nothing."""
        made, parts = [0.0], (inbox.team_folder, os.path.dirname(inbox.path), inbox.path)
        for path in parts:
            with suppress(OSError):
                if os.path.islink(path):
                    made.append(os.lstat(path).st_mtime)
        return max(made), not self._mounts.isdisjoint(parts), inbox

    def name_of(self, inbox: Inbox) -> Inbox:
        name = self._find_name(inbox)
        if name != inbox:
            self.known[inbox] = name
        elif inbox in self.known and os.path.exists(inbox.path):
            # The path is now an inbox of its own. A link that has merely gone stays known, so
            # that mail which was queued through it is still delivered.
            del self.known[inbox]
        return name

    def _find_name(self, inbox: Inbox) -> Inbox:
        if (identity := self._identity(inbox)) == inbox.path:
            return inbox
        if isinstance(identity, str) and (real := inbox_at(identity)) and real.root in self.roots:
            return real
        group = self._groups.get(identity, [])
        if inbox not in group or self._identity(group[0]) != identity:
            self._regroup(inbox)
        return self._groups.get(identity, [inbox])[0]

    def _regroup(self, wanted: Inbox) -> None:
        """Group the paths of all inboxes by the file that they lead to.

        This is slow, so it is done only for a file that is outside the roots or has hard links.
        """
        paths = {wanted}
        for root in self.roots:
            with suppress(FileError):
                for _, team in listing.all_teams([root]):
                    paths.add(Inbox(root, team, wanted.member))
                    with suppress(FileError):
                        paths.update(listing.listed_inboxes(f"{root}/{team}"))
        self._groups = defaultdict(list)
        for inbox in sorted(paths, key=self._rank):
            self._groups[self._identity(inbox)].append(inbox)

    def extend(self, addresses: Sequence[Address]) -> tuple[Address, ...]:
        """The addresses, then the names of the inboxes that they reach only by another path."""
        reached = {team for address in addresses for team in self._linked_teams(address)}
        reached -= set(addresses)
        reached |= {
            Address(name.member, name.team)
            for alias, name in self.known.items()
            if any(each.matches(alias) for each in addresses)
            and not any(each.matches(name) for each in (*addresses, *reached))
        }
        return (*addresses, *sorted(reached))

    def _linked_teams(self, address: Address) -> list[Address]:
        """A linked folder stands for the members that it will have too, not only for today's."""
        if address.team == "*":
            return []
        for root in self.roots:
            with suppress(FileError):
                teams = listing.visible_names(root) if is_glob(address.team) else [address.team]
                for team in filter(lambda team: name_matches(team, address.team), teams):
                    anyone = Inbox(root, team, "anyone")
                    if os.path.isdir(anyone.team_folder):
                        self._teams[root, team] = self._find_name(anyone).team
                    if self._teams.get((root, team)) == team:
                        del self._teams[root, team]
        return [
            Address(address.member, real)
            for (_, team), real in self._teams.items()
            if name_matches(team, address.team) and not name_matches(real, address.team)
        ]
