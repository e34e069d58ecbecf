"""Writing the read flags that are owed, in batches, without ever waiting for a lock."""

import math
import time
from dataclasses import dataclass

from inboxd.engine.faults import Faults
from inboxd.engine.journal import messages
from inboxd.engine.scanner import Scan, Scanner
from inboxd.mailbox.files import Stamp, stamp_of
from inboxd.mailbox.inbox import mark_read
from inboxd.mailbox.lease import OpenElsewhereError
from inboxd.mailbox.lock import LockBusyError
from inboxd.values import cancel
from inboxd.values.address import Inbox
from inboxd.values.errors import FileError, JournalError, UnsettledError

BATCH_EVERY = 0.15
_HELD_OPEN = 0.1  # a file that stays open and unchanged this long is in a pager, not in mid-write


@dataclass
class _Trouble:
    since: float
    passing: bool = True
    open_stamp: Stamp | None = None
    open_since: float = math.inf


class Flagger:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._due: dict[Inbox, float] = {}
        self._rest_until: dict[Inbox, float] = {}
        self._trouble: dict[Inbox, _Trouble] = {}

    def owe(self, inbox: Inbox) -> bool:
        """For any thread. Returns whether this is news."""
        if inbox in self._due:
            return False
        self._due[inbox] = self._rest_until.get(inbox, 0)
        return True

    @property
    def next_due(self) -> float:
        return min(self._due.copy().values(), default=math.inf)

    def write_due(self, scanner: Scanner, *, hurry: bool = False) -> None:
        now = time.monotonic()
        self._rest_until = {inbox: end for inbox, end in self._rest_until.items() if end > now}
        for inbox, due in self._due.copy().items():
            if due <= now or (hurry and inbox not in self._trouble):
                del self._due[inbox]  # first, so that what is consumed meanwhile is owed anew
                try:
                    self._write(scanner, inbox)
                except BaseException as error:
                    self._due[inbox] = 0
                    if isinstance(error, JournalError) or not isinstance(error, FileError):
                        raise
                    self._postpone(inbox, error)

    def _write(self, scanner: Scanner, inbox: Inbox) -> None:
        scan = scanner.scan(inbox)
        with scanner.journal.transaction(write=False) as db:
            owed = messages.flags_owed(db, scan.inbox_id)
        if owed:
            indexes = [index for index, seq in enumerate(scan.seqs) if seq in owed]
            started = time.monotonic()
            lease = not self._is_held_open(inbox, scan, started)
            mark_read(inbox, scan.document, indexes, scanner.limits, lease=lease)
            ended = time.monotonic()
            # Batches leave the lock free for senders who give up easily.
            self._rest_until[inbox] = rested = ended + max(BATCH_EVERY, 4 * (ended - started))
            self._due[inbox] = rested  # for flags that were set back, or came meanwhile
        self._trouble.pop(inbox, None)
        self._faults.clear("flags", inbox.path)

    def _is_held_open(self, inbox: Inbox, scan: Scan, now: float) -> bool:
        trouble, stamp = self._trouble.get(inbox), scan.status and stamp_of(scan.status)
        if trouble and trouble.open_stamp != stamp:
            trouble.open_stamp, trouble.open_since = stamp, math.inf
        return trouble is not None and now - trouble.open_since > _HELD_OPEN

    def _postpone(self, inbox: Inbox, error: FileError) -> None:
        now = time.monotonic()
        trouble = self._trouble.setdefault(inbox, _Trouble(now))
        held_open = isinstance(error, OpenElsewhereError)
        trouble.open_since = min(trouble.open_since, now) if held_open else math.inf
        trouble.passing = isinstance(error, LockBusyError | UnsettledError)
        longest = 0.2 if trouble.passing else 1
        self._due[inbox] = now + min(max((now - trouble.since) / 8, 0.002), longest)
        self._faults.report("flags", inbox.path, f"cannot mark mail read: {error}")

    def finish(self, scanner: Scanner, patience: float) -> None:
        """Write what is owed now. What cannot be stays owed in the journal, and is a fault."""
        deadline = time.monotonic() + patience
        while True:
            self.write_due(scanner, hurry=True)
            hopeful = any(self._trouble.get(inbox, _Trouble(0)).passing for inbox in self._due)
            if not hopeful or time.monotonic() >= deadline:
                return
            cancel.pause(0.002)
