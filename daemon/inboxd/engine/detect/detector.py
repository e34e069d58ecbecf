"""When to scan which inbox: on a ring or an event, after a sweep, and again after a mid-write."""

import math
import os
import random
import threading
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING

from inboxd.engine.detect.sweep import Sweep
from inboxd.engine.faults import Faults
from inboxd.mailbox import doorbell
from inboxd.mailbox.doorbell import Door
from inboxd.mailbox.listing import TEAM_PARTS
from inboxd.mailbox.settings import Settings
from inboxd.mailbox.stillness import Stamp, settled_stamp, stamp_of
from inboxd.values.address import Inbox, Scope, inbox_at
from inboxd.values.errors import DamagedError, FileError, UnsettledError

if TYPE_CHECKING:
    from inboxd.engine.detect.watcher import Watcher

_SWEEP_EVERY = 2.0
_DISTRUST_FOR = 600.0  # after a change that had no event, every sweep looks at every file
_FOLLOW_UP = 0.05  # a new folder is watched only from its own event on, so it is swept twice
_RENEW_AT_MOST_EVERY = 10.0
_CROWD, _MOST_IN_VAIN = 3, 6
_LARGE_CROWD = 8
_TURN, _LONGEST_TURN = 0.02, 0.5


class Crowd:
    """Taking turns at inboxes with many consumers. It does no input or output.

    Each change to an inbox wakes all its consumers, and only one gets the message. So a process
    that has scanned in vain several times in a row stands back. It then looks only at its turn,
    which comes later the more consumers there are, until it gets work or the inbox falls quiet.

    A burst gives many of a large crowd some work, and all of them together would starve whoever
    holds a lock. So there a process stands back at the first change, and work does not end that.
    """

    def __init__(self) -> None:
        self._in_vain = 0
        self._large: frozenset[Inbox] = frozenset()
        self._last_seen: dict[Inbox, Stamp | None] = {}
        self.standing_back: frozenset[Inbox] = frozenset()  # replaced whole, for other threads

    def got_work(self) -> frozenset[Inbox]:
        """Returns the inboxes that it had stood back from."""
        earlier, self._in_vain, self.standing_back = self.standing_back, 0, self._large
        return earlier - self._large

    def scanned(self, inbox: Inbox, stamp: Stamp | None, consumers: int) -> float | None:
        """Seconds until our next turn there, if we stand back."""
        has_changed = self._last_seen.pop(inbox, None) != stamp
        if consumers >= _CROWD:
            self._last_seen[inbox] = stamp
            self._in_vain += has_changed
            if has_changed and (self._in_vain >= _MOST_IN_VAIN or consumers >= _LARGE_CROWD):
                return self.stand_back(inbox, consumers)
        if inbox in self.standing_back:
            self._in_vain, self.standing_back = 0, self.standing_back - {inbox}
            self._large -= {inbox}
        return None

    def stand_back(self, inbox: Inbox, consumers: int) -> float:
        self.standing_back |= {inbox}
        if consumers >= _LARGE_CROWD:
            self._large |= {inbox}
        return min(consumers * _TURN, _LONGEST_TURN) * random.uniform(0.5, 1.5)


class Detector:
    """Ask it what is `due`, then tell it of each inbox whether it was `scanned` or `failed`.

    It belongs to the thread that holds the core's guard, but any thread may call `was_useful`.
    """

    def __init__(self, settings: Settings, scope: Scope, faults: Faults) -> None:
        self.scope = scope
        self.sweep = Sweep(scope, faults)
        self._interval, self._faults = settings.poll or settings.sweep or _SWEEP_EVERY, faults
        self._settings = settings
        self._watcher: Watcher | None = None
        self._door: Door | None = None
        self._rung: deque[str] = deque()
        self._due: dict[Inbox, float] = {}
        self._unsettled_since: dict[Inbox, float] = {}
        self._sweep_at = 0.0
        self._crowd = Crowd()
        self._listens = threading.Event()  # clear while we stand back from our only inbox
        self._listens.set()
        self._announced: set[Inbox] = set()  # by an event, since the last sweep
        self._unannounced: set[Inbox] = set()  # changed at the last sweep, with no event yet
        self._renewed_at = self._distrust_until = -math.inf
        self.journal_was_rung = False  # another process has retried or freed something

    def watch(self, wake: threading.Event) -> None:
        def on_rings(rings: set[str]) -> None:
            if wanted := list(filter(self._is_awaited, rings)):
                self._rung.extend(wanted)
                wake.set()
            if doorbell.JOURNAL in rings:
                self.journal_was_rung = True
                wake.set()
            self._listens.wait(_LONGEST_TURN)

        self._door = Door(self._settings.state_dir, on_rings)
        self._door.open()
        if not self._settings.poll:
            from inboxd.engine.detect.watcher import Watcher  # a slow import that few commands need

            self._watcher = Watcher(
                self.scope.roots, self._matters, wake, self._faults, self._listens
            )
            self._watcher.start()

    def close(self) -> None:
        self._listens.set()
        if self._door:
            self._door.close()
        if self._watcher:
            self._watcher.stop()

    @property
    def has_lost_its_bell(self) -> bool:
        return bool(self._door and self._door.was_removed)

    def was_useful(self) -> None:
        """For any thread: what was detected gave this process work."""
        if stood_back := self._crowd.got_work():
            self._rung.extend(inbox.path for inbox in stood_back)
            self._listens.set()

    def _matters(self, path: str) -> bool:
        return self._is_awaited(path) or self._shapes_a_team(path)

    def _is_awaited(self, path: str) -> bool:
        inbox = self._inbox_in_scope(path)
        return bool(inbox) and inbox not in self._crowd.standing_back

    def _inbox_in_scope(self, path: str) -> Inbox | None:
        inbox = inbox_at(path)
        if inbox and not self.scope.covers(inbox):  # a linked folder's events come under one name
            inbox = inbox_at(os.path.realpath(path))
        return inbox if inbox and self.scope.covers(inbox) else None

    def _shapes_a_team(self, path: str) -> bool:
        """Whether it is a team's folder, its folder of inboxes or its roster."""
        parent, name = os.path.split(path)
        if parent not in self.scope.roots and name in TEAM_PARTS:
            parent, name = os.path.split(parent)
        return parent in self.scope.roots and name[:1] != "." and self.scope.covers_team(name)

    @property
    def next_due(self) -> float:
        return min(self._sweep_at, self.next_scan)

    @property
    def next_scan(self) -> float:
        return min(self._due.values(), default=math.inf)

    def due(self) -> list[Inbox]:
        reshaped = False
        for _ in range(len(self._rung)):
            if inbox := self._inbox_in_scope(self._rung.popleft()):
                self._make_due(inbox)
        for path in self._watcher.take_changes() if self._watcher else ():
            if path and (inbox := self._inbox_in_scope(path)):
                self._make_due(inbox)
                self._announced.add(inbox)
            else:
                reshaped = True
        if reshaped or time.monotonic() >= self._sweep_at:
            self._run_sweep(reshaped)
        now = time.monotonic()
        return [inbox for inbox, due in self._due.items() if due <= now]

    def _make_due(self, inbox: Inbox) -> None:
        if inbox not in self._crowd.standing_back:
            self._due[inbox] = 0

    @property
    def _trusts_events(self) -> bool:
        is_watching = self._watcher and not self._faults.causes("watch")
        is_default = not self._settings.sweep
        return bool(is_watching and is_default and time.monotonic() > self._distrust_until)

    def _run_sweep(self, reshaped: bool) -> None:
        is_first = not self.sweep.count
        changed = self.sweep.changed(in_turn=not reshaped and self._trusts_events)
        for inbox in changed:
            self._make_due(inbox)
        self._announced |= self._crowd.standing_back  # their events were not listened for
        now = time.monotonic()
        self._sweep_at = now + (min(_FOLLOW_UP, self._interval) if reshaped else self._interval)
        if self._watcher and not is_first:
            # If a change has had no event by the next sweep, the watch has gone deaf. A symlink's
            # target gives no events anyway.
            missed = self._unannounced - self._announced
            deaf = any(os.path.realpath(inbox.path) == inbox.path for inbox in missed)
            if deaf:
                self._distrust_until = now + _DISTRUST_FOR
            if deaf and now - self._renewed_at > _RENEW_AT_MOST_EVERY:
                self._renewed_at = now
                self._watcher.renew()
            certain = set() if reshaped else {inbox for inbox, sure in changed.items() if sure}
            self._unannounced, self._announced = certain - self._announced, set()

    def scan_in(self, inbox: Inbox, seconds: float) -> None:
        self._due[inbox] = time.monotonic() + seconds

    def scanned(self, inbox: Inbox, status: os.stat_result | None, consumers: int = 0) -> None:
        """`status` is None if there is no file."""
        self._due.pop(inbox, None)
        consumers *= bool(self._door)  # a process that looks only once takes no turns
        self._take_turns(inbox, self._crowd.scanned(inbox, status and stamp_of(status), consumers))
        self._unsettled_since.pop(inbox, None)
        self._faults.clear("inbox", inbox.path)
        if status:
            self.sweep.remember(inbox, settled_stamp(inbox.path, status))
        else:
            self.sweep.forget(inbox)

    def was_crowded_out(self, inbox: Inbox, consumers: int) -> None:
        """The journal was locked. In a large crowd, another is most likely making the same scan."""
        if self._door and consumers >= _LARGE_CROWD:
            self._take_turns(inbox, self._crowd.stand_back(inbox, consumers))

    def _take_turns(self, inbox: Inbox, turn: float | None) -> None:
        """Even ignoring events costs a crowd dear, so a process with no other inbox hears none."""
        if turn:
            self.scan_in(inbox, turn)
            self._announced.add(inbox)
            if self.scope.addresses == ((inbox.member, inbox.team),):
                self._listens.clear()
        if not self._crowd.standing_back:
            self._listens.set()

    def failed(self, inbox: Inbox, error: FileError) -> None:
        self._take_turns(inbox, self._crowd.scanned(inbox, None, 0))
        stamp, unsettled = None, isinstance(error, UnsettledError)
        if isinstance(error, DamagedError):  # it stays so until it changes; other errors may not
            with suppress(OSError):
                stamp = settled_stamp(inbox.path, os.stat(inbox.path))
        self.sweep.remember(inbox, stamp)
        if unsettled:
            now = time.monotonic()
            waited = now - self._unsettled_since.setdefault(inbox, now)
            self.scan_in(inbox, min(max(waited / 2, 0.002), 0.25))
        else:
            self._due.pop(inbox, None)
            self._unsettled_since.pop(inbox, None)
        self._faults.report("inbox", inbox.path, error, at_once=not unsettled)
