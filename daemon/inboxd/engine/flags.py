"""Read flags: from a consumer's success to `"read": true` in the file.

    owed in the journal ──write──▶ written ──a scan sees it──▶ confirmed
            ▲                         │
            └── a writer set it back ─┘

The journal remembers what is owed, so any consumer of the inbox can finish another's work. Flags
are written in batches, with one try at the lock, so a stuck lock delays flags and nothing else.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from inboxd.engine.faults import Faults
from inboxd.engine.ingest import Ingest
from inboxd.journal import Journal, reports
from inboxd.journal.store import Recorded
from inboxd.mailbox.inbox import mark_read
from inboxd.mailbox.lock import LockBusyError, OpenElsewhereError
from inboxd.mailbox.stillness import Stamp, stamp_of
from inboxd.runtime.ownership import Guard
from inboxd.values.address import Inbox, Scope
from inboxd.values.errors import FileError, JournalReplacedError, UnsettledError

BATCH_EVERY = 0.15
OTHERS_FIRST = 0.02  # whoever a handler has just written to gets the processor before the flag
LEFT_TO_ITS_CONSUMER = 0.3  # without this wait, every consumer of an inbox would write every flag
HELD_OPEN = 0.1  # a file that stays open and unchanged this long is in a pager, not in mid-write
_CONFIRM_AFTER = 0.05


@dataclass
class _Trouble:
    since: float
    passing: bool = True
    open_stamp: Stamp | None = None
    open_since: float = math.inf


class Debts:
    """When to write each inbox's flags. It does no input or output, and is given the time."""

    def __init__(self) -> None:
        self._due: dict[Inbox, float] = {}
        self._left_by_others: dict[Inbox, tuple[float, set[int]]] = {}  # until when, and which
        self._only_if_owed: dict[Inbox, set[int]] = {}  # for those that are due on others' behalf
        self._written: dict[Inbox, set[int]] = {}  # until a scan has shown whether they held
        self._rest_until: dict[Inbox, float] = {}
        self._trouble: dict[Inbox, _Trouble] = {}

    def owe(self, inbox: Inbox, now: float) -> bool:
        """We have consumed something there. Returns whether this is news."""
        self._only_if_owed.pop(inbox, None)
        if inbox in self._due:
            return False
        self._due[inbox] = max(self._rest_until.get(inbox, 0), now + OTHERS_FIRST)
        return True

    def found(self, inbox: Inbox, owed: set[int], is_ours_to_set: bool, now: float) -> None:
        """These flags are missing: a writer set them back, or another process owes them."""
        if not owed.isdisjoint(self._written.pop(inbox, ())):
            self.owe(inbox, now)
        earlier = self._left_by_others.get(inbox)
        if not owed or not is_ours_to_set:
            self._left_by_others.pop(inbox, None)
        elif not earlier or owed.isdisjoint(earlier[1]):
            self._left_by_others[inbox] = now + LEFT_TO_ITS_CONSUMER, owed

    @property
    def next_due(self) -> float:
        others = (due for due, _ in self._left_by_others.values())
        return min((*self._due.copy().values(), *others), default=math.inf)

    @property
    def unconfirmed(self) -> list[Inbox]:
        return list(self._written)

    def has_hope(self, among: set[Inbox] | None = None) -> bool:
        """Whether waiting may yet get a flag written, in one of these inboxes or else in any."""
        due = (inbox for inbox in self._due.copy() if among is None or inbox in among)
        return any(self._trouble.get(inbox, _Trouble(0)).passing for inbox in due)

    def is_in_trouble(self, inbox: Inbox) -> bool:
        return inbox in self._trouble

    def due(self, now: float, *, hurry: bool = False) -> list[Inbox]:
        self._rest_until = {inbox: end for inbox, end in self._rest_until.items() if end > now}
        for inbox, (due, flags) in list(self._left_by_others.items()):
            if hurry or due <= now:
                del self._left_by_others[inbox]
                if inbox not in self._due:
                    self._only_if_owed[inbox] = flags
                    self._due.setdefault(inbox, max(self._rest_until.get(inbox, 0), now))
        return [
            inbox
            for inbox, due in self._due.copy().items()
            if due <= now or (hurry and inbox not in self._trouble)
        ]

    def begin(self, inbox: Inbox) -> None:
        """Call this before asking the journal what is owed, so that later debts count as new."""
        self._due.pop(inbox, None)

    def is_worth_writing(self, inbox: Inbox, owed: set[int], now: float) -> bool:
        """No write is needed if the flags were another consumer's, and it has set them since."""
        came_for = self._only_if_owed.pop(inbox, None)
        if came_for and came_for.isdisjoint(owed):
            self.found(inbox, owed, True, now)
            return False
        return bool(owed)

    def is_held_open(self, inbox: Inbox, stamp: Stamp | None, now: float) -> bool:
        trouble = self._trouble.get(inbox)
        if trouble and trouble.open_stamp != stamp:
            trouble.open_stamp, trouble.open_since = stamp, math.inf
        return trouble is not None and now - trouble.open_since > HELD_OPEN

    def wrote(self, inbox: Inbox, flags: set[int], started: float, now: float) -> None:
        """The rest that follows leaves the lock free for senders who give up easily."""
        self._rest_until[inbox] = rested = now + max(BATCH_EVERY, 4 * (now - started))
        if inbox in self._due:
            self._due[inbox] = rested
        self._written[inbox] = flags

    def succeeded(self, inbox: Inbox) -> None:
        self._trouble.pop(inbox, None)

    def failed(self, inbox: Inbox, error: FileError, now: float) -> None:
        trouble = self._trouble.setdefault(inbox, _Trouble(now))
        held_open = isinstance(error, OpenElsewhereError)
        trouble.open_since = min(trouble.open_since, now) if held_open else math.inf
        trouble.passing = isinstance(error, LockBusyError | UnsettledError)
        longest = 0.2 if trouble.passing else 1
        self._due[inbox] = now + min(max((now - trouble.since) / 8, 0.002), longest)


class Flags:
    """Belongs to the thread that holds the core's guard, but any thread may call `owe`."""

    def __init__(self, guard: Guard, ingest: Ingest, faults: Faults) -> None:
        self._guard, self._ingest, self._faults, self._debts = guard, ingest, faults, Debts()

    @property
    def next_due(self) -> float:
        return self._debts.next_due

    def has_hope(self, among: set[Inbox] | None) -> bool:
        return self._debts.has_hope(among)

    def owe(self, inbox: Inbox) -> bool:
        return self._debts.owe(inbox, time.monotonic())

    def follow(self, scan: Recorded, consumed: Sequence[Scope]) -> None:
        """Note which flags a scan found missing. We set only those of inboxes that we consume."""
        self._guard.assert_held()
        is_ours = bool(scan.flags_owed) and any(scope.covers(scan.inbox) for scope in consumed)
        self._debts.found(scan.inbox, scan.flags_owed, is_ours, time.monotonic())

    def adopt(self, journal: Journal, consumed: Sequence[Scope]) -> None:
        """Take on the flags that other processes left unwritten in these inboxes."""
        self._guard.assert_held()
        for inbox, owed in reports.inboxes_owed_flags(journal).items() if consumed else ():
            is_ours = any(scope.covers(inbox) for scope in consumed)
            if is_ours and inbox not in self._debts.unconfirmed:
                self._debts.found(inbox, owed, True, time.monotonic())

    def write(
        self, journal: Journal, consumed: Sequence[Scope], *, hurry: bool = False
    ) -> Iterator[Recorded]:
        """Write the flags that are due. Yields each scan that this takes, for the core to route."""
        self._guard.assert_held()
        for inbox in self._debts.due(time.monotonic(), hurry=hurry):
            self._debts.begin(inbox)
            try:
                row, owed = reports.flags_owed(journal, inbox)
                if not row:  # the inbox has a new name since it was consumed from
                    self.adopt(journal, consumed)
                if self._debts.is_worth_writing(inbox, owed, time.monotonic()):
                    scan = self._ingest.latest(inbox)
                    if not scan or scan.row != row or self._debts.is_in_trouble(inbox):
                        yield (scan := self._ingest.scan(inbox, journal))
                    self._mark(scan, owed)
                self._debts.succeeded(inbox)
                self._faults.clear("flags", inbox.path)
            except BaseException as error:
                self.owe(inbox)
                if isinstance(error, JournalReplacedError) or not isinstance(error, FileError):
                    raise
                self._debts.failed(inbox, error, time.monotonic())
                self._faults.report("flags", inbox.path, f"cannot mark mail read: {error}")

    def _mark(self, scan: Recorded, owed: set[int]) -> None:
        inbox, started, (document, status) = scan.inbox, time.monotonic(), scan.contents
        indexes = [index for index, seq in enumerate(scan.copy.seqs) if seq in owed]
        lease = not self._debts.is_held_open(inbox, status and stamp_of(status), started)
        mark_read(inbox, document, indexes, self._ingest.limits, lease=lease)
        self._debts.wrote(inbox, owed, started, time.monotonic())
        self._ingest.detector.scan_in(inbox, _CONFIRM_AFTER)  # sooner, if the write's event comes

    def confirm(self, journal: Journal) -> Iterator[Recorded]:
        """Scan what was written now, and not when its event comes."""
        for inbox in self._debts.unconfirmed:
            with suppress(FileError):
                yield self._ingest.scan(inbox, journal)
