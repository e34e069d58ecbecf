"""What a running process does beside delivering: joining teams, compacting and pruning."""

import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from inboxd.engine.compaction import compact_batch
from inboxd.engine.faults import Faults
from inboxd.journal import Journal, store
from inboxd.journal.store import Recorded
from inboxd.mailbox import inbox as inbox_file
from inboxd.mailbox import lookup, receipts, roster
from inboxd.mailbox.settings import Settings
from inboxd.values.address import Address, Inbox, name_matches
from inboxd.values.errors import (
    FileError,
    InboxdError,
    JournalBusyError,
    JournalError,
    TeamNotFoundError,
)
from inboxd.values.notices import Compacted, Joined

_RETRY = 0.25
_PRUNE_EVERY = 60.0


class Maintenance:
    """Nothing here waits for a lock, since that would hold up every inbox."""

    def __init__(self, journal: Journal, settings: Settings, faults: Faults) -> None:
        self._journal, self._settings, self._faults = journal.within(0), settings, faults
        self._chores: dict[tuple[str, Inbox], Callable[[], None]] = {}
        self._joined: set[Inbox] = set()
        self._chores_at = math.inf
        self._prune_at = 0.0

    @property
    def next_due(self) -> float:
        return min(self._chores_at, self._prune_at)

    def join(self, addresses: Iterable[Address], teams: list[tuple[str, str]]) -> None:
        present = set(teams)
        self._joined = {inbox for inbox in self._joined if inbox[:2] in present}
        for member, pattern in addresses:
            for root, team in teams:
                if name_matches(team, pattern):
                    inbox = Inbox(root, team, member)
                    self._chores["join", inbox] = partial(self._join, inbox)
                    self._chores_at = 0

    def compact_if_long(self, scan: Recorded) -> None:
        most_read = self._settings.compact_after
        if most_read and scan.snapshot.document.flags.count(1) >= most_read:
            self._chores["compact", scan.inbox] = partial(self._compact, scan)
            self._chores_at = min(self._chores_at, time.monotonic() + _RETRY)
        elif most_read:
            self._chores.pop(("compact", scan.inbox), None)
            self._faults.clear("compact", scan.inbox.path)

    def do_chores(self) -> None:
        if time.monotonic() < self._chores_at:
            return
        for (kind, inbox), chore in list(self._chores.items()):
            try:
                with suppress(TeamNotFoundError):
                    chore()
            except JournalError:
                raise
            except InboxdError as error:
                self._faults.report(kind, inbox.path, error)
                if isinstance(error, FileError):  # which may pass, unlike a refusal
                    continue
            else:
                self._faults.clear(kind, inbox.path)
            del self._chores[kind, inbox]
        self._chores_at = time.monotonic() + _RETRY if self._chores else math.inf

    def prune_if_due(self, *, link: bool) -> None:
        """To `link` what release 0.1 recorded saves the first report on threads from doing it."""
        if time.monotonic() >= self._prune_at:
            self._prune_at = time.monotonic() + 1
            receipts.remove_uncollected(self._journal.state_dir)
            with suppress(JournalBusyError):
                more = store.prune(self._journal, self._settings.history)
                more = (link and store.link_older(self._journal)) or more
                self._prune_at = time.monotonic() + (_RETRY if more else _PRUNE_EVERY)

    def _join(self, inbox: Inbox) -> None:
        # One that has left, as by approving its shutdown, stays out until the team is made anew.
        if inbox in self._joined and os.path.lexists(inbox.path):
            return
        current = roster.read_roster(inbox.team_folder)
        inbox = lookup.spelt_as_known(wanted := inbox, current)
        if current.layout:
            if inbox.member not in current.members and roster.add_member(inbox, patience=0):
                self._faults.notices.publish(Joined(inbox.team, inbox.member))
                inbox_file.create(inbox, self._settings.limits, patience=0)
            self._joined.add(wanted)

    def _compact(self, scan: Recorded) -> None:
        if moved := compact_batch(self._journal, scan, self._settings.limits, 0, 0):
            self._faults.notices.publish(Compacted(scan.inbox.team, scan.inbox.member, moved))
