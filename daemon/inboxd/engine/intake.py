"""When to scan what: hints from the watcher, the sweep, and second looks at files in mid-write."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from inboxd.engine.faults import Faults
from inboxd.engine.journal import inboxes
from inboxd.engine.scanner import Scan, Scanner
from inboxd.engine.survey import Survey
from inboxd.mailbox import files
from inboxd.mailbox.roster import FILE_NAMES
from inboxd.mailbox.settings import Settings
from inboxd.values import cancel
from inboxd.values.address import Address, Inbox
from inboxd.values.errors import DamagedError, FileError, JournalError, UnsettledError

if TYPE_CHECKING:
    from inboxd.engine.watcher import Watcher

_FOLLOW_UP = 0.05  # a new folder's watch is set only after its own event
_RENEW_AT_MOST_EVERY = 10.0


class Intake:
    def __init__(
        self,
        settings: Settings,
        scope: Sequence[Address],
        scanner: Scanner,
        faults: Faults,
        on_scan: Callable[[Inbox, Scan], None],
    ) -> None:
        self.survey = Survey(settings.roots, scope, faults)
        self.sweeps = 0
        self._settings, self._scanner, self._faults = settings, scanner, faults
        self._on_scan = on_scan
        self._watcher: Watcher | None = None
        self._hints: deque[Inbox | None] = deque()  # None asks for a sweep
        self._due: dict[Inbox, float] = {}
        self._unsettled_since: dict[Inbox, float] = {}
        self._sweep_at = 0.0
        self._hinted: set[Inbox] = set()
        self._unannounced: set[Inbox] = set()
        self._renewed_at = -math.inf

    def watch(self, wake: threading.Event) -> None:
        if self._settings.poll:
            return
        from inboxd.engine.watcher import Watcher  # commands that do not wait are spared it

        def on_change(paths: set[str] | None) -> bool:
            hints = [None] if paths is None else [h for path in paths for h in self._hints_of(path)]
            if hints:
                self._hints.extend(hints)
                wake.set()
            return bool(hints)

        self._watcher = Watcher(self._settings.roots, on_change, self._faults)
        self._watcher.start()

    def close(self) -> None:
        if self._watcher:
            self._watcher.stop()

    def _hints_of(self, path: str) -> list[Inbox | None]:
        hints: list[Inbox | None] = []
        for root in self._settings.roots:
            if path.startswith(root + "/"):
                team, *rest = path[len(root) + 1 :].split("/")
                if team.startswith(".") or not self.survey.covers_team(team):
                    continue
                if not rest or (len(rest) == 1 and rest[0] in ("inboxes", *FILE_NAMES.values())):
                    hints.append(None)
                elif len(rest) == 2 and rest[0] == "inboxes" and rest[1].endswith(".json"):
                    inbox = Inbox(root, team, rest[1][:-5])
                    if not rest[1].startswith(".") and self.survey.covers(inbox):
                        hints.append(inbox)
        return hints

    @property
    def next_due(self) -> float:
        return 0 if self._hints else min(self._sweep_at, min(self._due.values(), default=math.inf))

    def first_look(self, patience: float) -> None:
        """Scan everything, giving files in mid-write `patience` seconds to settle."""
        with self._scanner.journal.transaction(write=False) as db:
            self._due = dict.fromkeys(filter(self.survey.covers, inboxes.known(db)), 0.0)
        self.look()
        deadline = time.monotonic() + patience
        while self._due and time.monotonic() < deadline:
            cancel.pause(min(*self._due.values(), deadline) - time.monotonic())
            self._scan_due()
        unreadable = self._faults.causes("inbox")
        for inbox in self.survey.known if unreadable else ():
            if inbox.path in unreadable:
                self._scanner.note_unreadable(inbox)

    def look(self) -> None:
        reshaped = False
        while self._hints:
            if inbox := self._hints.popleft():
                self._due[inbox] = 0
                self._hinted.add(inbox)
            else:
                reshaped = True
        if reshaped or time.monotonic() >= self._sweep_at:
            self._sweep(reshaped)
        self._scan_due()

    def _sweep(self, reshaped: bool) -> None:
        changed = self.survey.sweep()
        self._due.update(dict.fromkeys(changed, 0))
        interval = self._settings.poll or self._settings.sweep
        now = time.monotonic()
        self._sweep_at = now + (min(_FOLLOW_UP, interval) if reshaped else interval)
        if self._watcher and self.sweeps:
            # A change whose event has not come by the next sweep shows a watch that is deaf.
            deaf = any(not os.path.islink(each.path) for each in self._unannounced - self._hinted)
            if deaf and now - self._renewed_at > _RENEW_AT_MOST_EVERY:
                self._renewed_at = now
                self._watcher.renew()
            certain = set() if reshaped else {inbox for inbox, sure in changed.items() if sure}
            self._unannounced, self._hinted = certain - self._hinted, set()
        self.sweeps += 1

    def _scan_due(self) -> None:
        now = time.monotonic()
        for inbox in [inbox for inbox, due in self._due.items() if due <= now]:
            cancel.checkpoint()
            self.scan(inbox)

    def scan(self, inbox: Inbox) -> Scan | None:
        """None if the file cannot be read, which is then a fault."""
        stamp = None
        try:
            with suppress(OSError):
                stamp = files.settled_stamp(os.stat(inbox.path))
            scan = self._scanner.scan(inbox)
        except JournalError:
            self._due[inbox] = 0
            raise
        except FileError as error:
            self._failed(inbox, error, stamp)
            return None
        self._due.pop(inbox, None)
        self._unsettled_since.pop(inbox, None)
        self._faults.clear("inbox", inbox.path)
        if scan.status:
            self.survey.scanned(inbox, stamp)
        else:
            self.survey.forget(inbox)
        self._on_scan(inbox, scan)
        return scan

    def _failed(self, inbox: Inbox, error: FileError, stamp: files.Stamp | None) -> None:
        unsettled, now = isinstance(error, UnsettledError), time.monotonic()
        # A damaged file stays so until it changes; other errors may clear by themselves.
        self.survey.scanned(inbox, stamp if isinstance(error, DamagedError) else None)
        if unsettled:
            waited = now - self._unsettled_since.setdefault(inbox, now)
            self._due[inbox] = now + min(max(waited / 2, 0.002), 0.25)
        else:
            self._due.pop(inbox, None)
            self._unsettled_since.pop(inbox, None)
        self._faults.report("inbox", inbox.path, error, at_once=not unsettled)
