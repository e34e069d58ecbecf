"""Writes that a session makes of its own accord, if asked to: joining teams and compacting."""

import math
import time
from collections.abc import Iterable

from inboxd.engine import log
from inboxd.engine.compaction import compact_batch
from inboxd.engine.faults import Faults
from inboxd.engine.scanner import Scanner
from inboxd.mailbox import inbox as inbox_file
from inboxd.mailbox import roster
from inboxd.mailbox.settings import Limits
from inboxd.values.address import Address, Inbox, name_matches
from inboxd.values.errors import FileError, InboxdError, JournalError, TeamNotFoundError

_RETRY = 0.25


class Chores:
    """Neither chore waits for a lock, since that would hold up every inbox."""

    def __init__(self, faults: Faults) -> None:
        self.next_due = math.inf
        self._faults = faults
        self._to_join: set[Inbox] = set()
        self._to_compact: set[Inbox] = set()

    def join(self, addresses: Iterable[Address], teams: list[tuple[str, str]]) -> None:
        for address in addresses:
            for root, team in teams:
                if name_matches(team, address.team):
                    self._to_join.add(Inbox(root, team, address.member))
                    self.next_due = 0

    def compact(self, inbox: Inbox) -> None:
        self._to_compact.add(inbox)
        self.next_due = min(self.next_due, time.monotonic() + _RETRY)

    def do_due(self, scanner: Scanner) -> None:
        if time.monotonic() < self.next_due:
            return
        for kind, inboxes in (("join", self._to_join), ("compact", self._to_compact)):
            for inbox in list(inboxes):
                try:
                    if kind == "join":
                        _join(inbox, scanner.limits)
                    elif moved := compact_batch(scanner, inbox, 0, 0):
                        log.info("compacted", team=inbox.team, member=inbox.member, moved=moved)
                except TeamNotFoundError:
                    pass
                except JournalError:
                    raise
                except InboxdError as error:
                    self._faults.report(kind, inbox.path, error)
                    if not isinstance(error, FileError):
                        inboxes.remove(inbox)
                    continue
                inboxes.remove(inbox)
                self._faults.clear(kind, inbox.path)
        self.next_due = time.monotonic() + _RETRY if self._to_join or self._to_compact else math.inf


def _join(inbox: Inbox, limits: Limits) -> None:
    current = roster.read_roster(inbox.team_folder)
    if current.layout and inbox.member not in current.members:
        if roster.add_member(inbox, patience=0):
            log.info("joined", team=inbox.team, member=inbox.member)
        inbox_file.create(inbox, limits, patience=0)
