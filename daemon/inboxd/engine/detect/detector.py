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
from inboxd.mailbox.stillness import settled_stamp
from inboxd.values.address import Inbox, Scope, inbox_at
from inboxd.values.errors import DamagedError, FileError, UnsettledError

if TYPE_CHECKING:
    from inboxd.engine.detect.watcher import Watcher

_SWEEP_EVERY = 2.0
_DISTRUST_FOR = 600.0  # after a change that had no event, every sweep looks at every file
_FOLLOW_UP = 0.05  # a new folder is watched only from its own event on, so it is swept twice
_RENEW_AT_MOST_EVERY = 10.0
# Each change to an inbox wakes all its consumers, and only one gets the message. So one that has
# scanned a crowded inbox this often in vain waits its turn, which comes later the more there are.
_CROWD, _MOST_IN_VAIN = 3, 6
_TURN, _LONGEST_TURN = 0.01, 0.5


class Detector:
    """Ask it what is `due`, then tell it of each inbox whether it was `scanned` or `failed`."""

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
        self._in_vain = 0
        self._next_turns: dict[Inbox, float] = {}
        self._announced: set[Inbox] = set()  # by an event, since the last sweep
        self._unannounced: set[Inbox] = set()  # changed at the last sweep, with no event yet
        self._renewed_at = self._distrust_until = -math.inf
        self.journal_was_rung = False  # another process has retried or freed something

    def watch(self, wake: threading.Event) -> None:
        def on_rings(rings: set[str]) -> None:
            if wanted := [path for path in rings if self._inbox_in_scope(path)]:
                self._rung.extend(wanted)
                wake.set()
            if doorbell.JOURNAL in rings:
                self.journal_was_rung = True
                wake.set()

        self._door = Door(self._settings.state_dir, on_rings)
        self._door.open()
        if not self._settings.poll:
            from inboxd.engine.detect.watcher import Watcher  # a slow import that few commands need

            self._watcher = Watcher(self.scope.roots, self._matters, wake, self._faults)
            self._watcher.start()

    def close(self) -> None:
        if self._door:
            self._door.close()
        if self._watcher:
            self._watcher.stop()

    def was_useful(self) -> None:
        """For any thread: what was detected gave this process work."""
        self._in_vain = 0
        if self._watcher:
            self._watcher.hurries = True

    def _matters(self, path: str) -> bool:
        return bool(self._inbox_in_scope(path)) or self._shapes_a_team(path)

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
                self._scan_in_turn(inbox)
        for path in self._watcher.take_changes() if self._watcher else ():
            if path and (inbox := self._inbox_in_scope(path)):
                self._scan_in_turn(inbox)
                self._announced.add(inbox)
            else:
                reshaped = True
        if reshaped or time.monotonic() >= self._sweep_at:
            self._run_sweep(reshaped)
        now = time.monotonic()
        return [inbox for inbox, due in self._due.items() if due <= now]

    def _scan_in_turn(self, inbox: Inbox) -> None:
        self._due[inbox] = self._next_turns.get(inbox, 0) if self._in_vain else 0

    @property
    def _trusts_events(self) -> bool:
        is_watching = self._watcher and not self._faults.causes("watch")
        is_default = not self._settings.sweep
        return bool(is_watching and is_default and time.monotonic() > self._distrust_until)

    def _run_sweep(self, reshaped: bool) -> None:
        is_first = not self.sweep.count
        changed = self.sweep.changed(in_turn=not reshaped and self._trusts_events)
        self._due.update(dict.fromkeys(changed, 0))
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
        self._next_turns.pop(inbox, None)
        self._in_vain += consumers >= _CROWD
        if consumers >= _CROWD and self._in_vain >= _MOST_IN_VAIN and self._watcher:
            turn = min(consumers * _TURN, _LONGEST_TURN) * random.uniform(0.5, 1.5)
            self._next_turns[inbox], self._watcher.hurries = time.monotonic() + turn, False
        self._due.pop(inbox, None)
        self._unsettled_since.pop(inbox, None)
        self._faults.clear("inbox", inbox.path)
        if status:
            self.sweep.remember(inbox, settled_stamp(inbox.path, status))
        else:
            self.sweep.forget(inbox)

    def failed(self, inbox: Inbox, error: FileError) -> None:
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
