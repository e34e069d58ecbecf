"""Writing the read flags that are owed, in batches, without ever waiting for a lock."""

import math
import time
from dataclasses import dataclass

from inboxd.engine.faults import Faults
from inboxd.journal.store import Recorded
from inboxd.mailbox.inbox import mark_read
from inboxd.mailbox.lock import LockBusyError, OpenElsewhereError
from inboxd.mailbox.settings import Limits
from inboxd.mailbox.stillness import Stamp, stamp_of
from inboxd.values.address import Inbox
from inboxd.values.errors import FileError, UnsettledError

BATCH_EVERY = 0.15
_OTHERS_FIRST = 0.02  # whoever a handler has just written to gets the processor first
_LEFT_TO_ITS_CONSUMER = 0.3  # or every consumer of a crowded inbox would write every flag
_HELD_OPEN = 0.1  # a file that stays open and unchanged this long is in a pager, not in mid-write


@dataclass
class _Trouble:
    since: float
    passing: bool = True
    open_stamp: Stamp | None = None
    open_since: float = math.inf


class ReadFlags:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._due: dict[Inbox, float] = {}
        self._noticed: dict[Inbox, tuple[float, set[int]]] = {}
        self._written: dict[Inbox, set[int]] = {}  # until a scan has shown whether they held
        self._rest_until: dict[Inbox, float] = {}
        self._trouble: dict[Inbox, _Trouble] = {}

    def owe(self, inbox: Inbox) -> bool:
        """We have consumed something there. For any thread; returns whether this is news."""
        if inbox in self._due:
            return False
        self._due[inbox] = max(self._rest_until.get(inbox, 0), time.monotonic() + _OTHERS_FIRST)
        return True

    def found_owed(self, inbox: Inbox, owed: set[int], is_ours_to_set: bool) -> None:
        """These flags are missing: set back by a writer, or left by another process."""
        if not owed.isdisjoint(self._written.pop(inbox, ())):
            self.owe(inbox)
        noticed = self._noticed.get(inbox)
        if not owed or not is_ours_to_set:
            self._noticed.pop(inbox, None)
        elif not noticed or owed.isdisjoint(noticed[1]):
            self._noticed[inbox] = time.monotonic() + _LEFT_TO_ITS_CONSUMER, owed

    @property
    def next_due(self) -> float:
        noticed = (due for due, _ in self._noticed.values())
        return min((*self._due.copy().values(), *noticed), default=math.inf)

    @property
    def unconfirmed(self) -> list[Inbox]:
        return list(self._written)

    @property
    def has_hope(self) -> bool:
        """Whether waiting may yet get some flag written."""
        return any(self._trouble.get(inbox, _Trouble(0)).passing for inbox in self._due.copy())

    def is_in_trouble(self, inbox: Inbox) -> bool:
        return inbox in self._trouble

    def due(self, hurry: bool) -> list[Inbox]:
        now = time.monotonic()
        self._rest_until = {inbox: end for inbox, end in self._rest_until.items() if end > now}
        for inbox in [inbox for inbox, (due, _) in self._noticed.items() if hurry or due <= now]:
            del self._noticed[inbox]
            self.owe(inbox)
        return [
            inbox
            for inbox, due in self._due.copy().items()
            if due <= now or (hurry and inbox not in self._trouble)
        ]

    def begin(self, inbox: Inbox) -> None:
        """Call before asking the journal what is owed, so that later debts count as new."""
        self._due.pop(inbox, None)

    def write(self, scan: Recorded, owed: set[int], limits: Limits) -> None:
        inbox, started = scan.inbox, time.monotonic()
        indexes = [index for index, seq in enumerate(scan.copy.seqs) if seq in owed]
        lease = not self._is_held_open(scan, started)
        mark_read(inbox, scan.snapshot.document, indexes, limits, lease=lease)
        ended = time.monotonic()
        # Batches leave the lock free for senders who give up easily.
        self._rest_until[inbox] = rested = ended + max(BATCH_EVERY, 4 * (ended - started))
        if inbox in self._due:
            self._due[inbox] = rested
        self._written[inbox] = owed

    def succeeded(self, inbox: Inbox) -> None:
        self._trouble.pop(inbox, None)
        self._faults.clear("flags", inbox.path)

    def _is_held_open(self, scan: Recorded, now: float) -> bool:
        trouble, status = self._trouble.get(scan.inbox), scan.snapshot.status
        stamp = status and stamp_of(status)
        if trouble and trouble.open_stamp != stamp:
            trouble.open_stamp, trouble.open_since = stamp, math.inf
        return trouble is not None and now - trouble.open_since > _HELD_OPEN

    def failed(self, inbox: Inbox, error: FileError) -> None:
        now = time.monotonic()
        trouble = self._trouble.setdefault(inbox, _Trouble(now))
        held_open = isinstance(error, OpenElsewhereError)
        trouble.open_since = min(trouble.open_since, now) if held_open else math.inf
        trouble.passing = isinstance(error, LockBusyError | UnsettledError)
        longest = 0.2 if trouble.passing else 1
        self._due[inbox] = now + min(max((now - trouble.since) / 8, 0.002), longest)
        self._faults.report("flags", inbox.path, f"cannot mark mail read: {error}")
