"""The engine's synchronous core. It owns the steps, and hands what each returns to the next.

The async shell calls it from worker threads; one-shot commands call it directly.
"""

import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from enum import Enum, auto
from typing import Self

from inboxd.engine.faults import Faults
from inboxd.engine.ingest import Ingest
from inboxd.engine.logbook import log_notice
from inboxd.engine.maintenance import Maintenance
from inboxd.engine.read_flags import ReadFlags
from inboxd.engine.run import Run
from inboxd.engine.scheduler import Limits, Scheduler
from inboxd.engine.subscriptions import Subscriptions
from inboxd.journal import Journal, reports
from inboxd.journal.store import Recorded
from inboxd.mailbox.lock import PATIENCE
from inboxd.mailbox.settings import Settings
from inboxd.mailbox.stillness import SETTLED_BY
from inboxd.runtime import cancel
from inboxd.values.address import Address, Inbox, Scope
from inboxd.values.errors import (
    FileError,
    JournalError,
    JournalReplacedError,
)
from inboxd.values.notices import Notices
from inboxd.values.subscription import Subscription

TICK = 0.5  # how often to look again at something that is wrong, or is waited for
_CALM_TICK = 2.0  # otherwise it only finds what a process changed without ringing
_BRIEFLY = 0.05  # how long a running process waits for the journal before it sees to other inboxes
_REPORT_PATIENCE = 1.0  # a report then answers without having recorded the newest mail
_CLOSING_PATIENCE = 5.0


class Mode(Enum):
    COMMAND = auto()  # looks once; its caller reports the faults
    WAITING_COMMAND = auto()  # the same, but keeps watching
    OBSERVING = auto()  # the same, and has no use for the mail of an unchanged file
    ONCE = auto()  # looks once, and logs the faults
    LIVE = auto()  # keeps watching, and logs the faults
    SERVICE = auto()  # also logs every message, and compacts if the config says so


class _Stage(Enum):
    CLOSED = auto()
    SET_UP_OWED = auto()  # the journal was replaced or would not take us, or an address changed
    READY = auto()


class Core:
    def __init__(
        self, settings: Settings, mode: Mode = Mode.COMMAND, addresses: Sequence[Address] = ()
    ) -> None:
        """`addresses` are scanned beside those that are subscribed to."""
        if mode is Mode.WAITING_COMMAND and sys.platform == "darwin":
            # Agents run these in sandboxes, where a watch fails to start and does not say so.
            settings = settings._replace(poll=settings.poll or 0.1)
        self.settings, self.mode, self._addresses = settings, mode, tuple(addresses)
        self.notices = Notices(log_notice)
        self.faults = Faults(self.notices, quiet=mode not in (Mode.ONCE, Mode.LIVE, Mode.SERVICE))
        self.journal = Journal.at(settings.state_dir, self.notices)
        self._quickly = self.journal.quickly()
        self.ingest = Ingest(settings, self.faults, announce_mail=mode is Mode.SERVICE)
        self.subscriptions = Subscriptions(settings.state_dir, self.faults)
        self._flags = ReadFlags(self.faults)
        self._maintenance = Maintenance(self.journal, settings, self.faults)
        self._stage = _Stage.CLOSED
        self._lock = threading.RLock()
        self._wake = threading.Event()
        self._tick_at = 0.0
        self.calm_tick = _CALM_TICK  # each tick is a sign of life, so a watchdog may need more

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close(0)

    def start(self, subscriptions: Sequence[Subscription] = (), settle: float = SETTLED_BY) -> None:
        """Set the watch, scan, and take up `subscriptions`.

        Files in mid-write are given `settle` seconds.
        """
        with self._lock:
            self.journal.open()
            self.subscriptions.want(self.settings.roots, subscriptions)
            journal = self.journal if subscriptions else self.journal.within(_REPORT_PATIENCE)
            try:
                self._set_up(journal, settle)
            except JournalReplacedError:
                self._set_up(journal, settle)
            if settle >= SETTLED_BY:
                self.faults.give_up_on("inbox")

    def subscribe(self, subscription: Subscription) -> None:
        """Take up a subscription to inboxes that have just been scanned."""
        self.subscriptions.want(self.settings.roots, [subscription])
        self.subscriptions.follow_names(self.ingest.aliases)
        self.subscriptions.register(self.journal, self.settings.roots)

    def reload(self, settings: Settings, subscriptions: Sequence[Subscription]) -> None:
        """Make these the settings and subscriptions. If one is refused, nothing changes."""
        with self._lock:
            self.subscriptions.want(settings.roots, subscriptions)
            self.settings, self._stage = settings, _Stage.SET_UP_OWED
            self._maintenance = Maintenance(self.journal, settings, self.faults)
            self._work()

    def widen(self, address: Address) -> None:
        """Scan these inboxes too, if they are not in the scope yet."""
        if address not in self._addresses:
            self._addresses += (address,)
            self.start(list(self.subscriptions.wanted.values()))

    def _set_up(self, journal: Journal, settle: float) -> None:
        self._stage, ingest = _Stage.SET_UP_OWED, self.ingest
        journal.open()
        self.settings = ingest.follow_roots(journal, self.settings)
        for _ in range(2):  # again if the look finds links that lead out of the scope
            watches = self.mode not in (Mode.COMMAND, Mode.ONCE)
            ingest.aim(journal, self._scope(), self._wake if watches else None)
            if self.mode in (Mode.COMMAND, Mode.OBSERVING):
                ingest.pass_over_unchanged(journal)
            for scan in ingest.look(journal, settle):
                self._route(scan)
            if self._scope() == ingest.detector.scope:
                break
        if self.subscriptions.wanted:
            if ingest.obstacle:
                raise ingest.obstacle
            ingest.note_unreadable(journal)
        # After the look, so that what was there already is backlog and not news.
        self.subscriptions.register(journal, self.settings.roots)
        self._stage, ingest.has_new_names = _Stage.READY, False
        self.adopt_flags(*self.subscriptions.consumed)
        self._follow_teams()
        self._maintenance.do_chores()
        self._wake.set()

    def _scope(self) -> Scope:
        self.subscriptions.follow_names(aliases := self.ingest.aliases)
        addresses = *aliases.extend(self._addresses), *self.subscriptions.addresses
        return Scope(self.settings.roots, addresses)

    def scan(self, inbox: Inbox, journal: Journal | None = None) -> Recorded:
        self._route(scan := self.ingest.scan(inbox, journal or self.journal))
        return scan

    def _route(self, scan: Recorded) -> None:
        inbox = scan.inbox
        for scheduler, stored in self.subscriptions.stored().items():
            if stored.id in scan.pending_for and stored.covers(inbox):
                scheduler.wake(inbox, scan.row.id)
        self.subscriptions.warn_if_stealing(inbox, exists=bool(scan.snapshot.status))
        is_ours = any(scope.covers(inbox) for scope in self.subscriptions.consumed)
        self._flags.found_owed(inbox, scan.flags_owed, is_ours)
        if self.mode is Mode.SERVICE:
            self.ingest.detector.was_useful()  # it records all mail, with or without a hook
            self._maintenance.compact_if_long(scan)

    def advance(self, scheduler: Scheduler, limits: Limits, *, quick: bool = False) -> list[Run]:
        """For any thread. If `quick`, it raises WouldBlockError rather than take long."""
        started, consumed = scheduler.advance(self._quickly if quick else self.journal, limits)
        for inbox in consumed:
            self.owe_flags(inbox)
        if started:
            self.ingest.detector.was_useful()
        return started

    def owe_flags(self, inbox: Inbox) -> None:
        if self._flags.owe(inbox):
            self._wake.set()

    def adopt_flags(self, *scopes: Scope) -> None:
        """Take on the flags that other processes left unwritten in these inboxes."""
        for inbox, owed in reports.inboxes_owed_flags(self.journal).items() if scopes else ():
            if (
                any(scope.covers(inbox) for scope in scopes)
                and inbox not in self._flags.unconfirmed
            ):
                self._flags.found_owed(inbox, owed, is_ours_to_set=True)

    def write_flags(self, *, hurry: bool = False) -> None:
        journal = self.journal.within(_REPORT_PATIENCE if hurry else _BRIEFLY)
        for inbox in self._flags.due(hurry):
            self._flags.begin(inbox)
            try:
                row, owed = reports.flags_owed(journal, inbox)
                if not row:  # it has a new name since it was consumed from
                    self.adopt_flags(*self.subscriptions.consumed)
                if owed:
                    scan = self.ingest.recorder.latest(inbox)
                    if not scan or scan.row != row or self._flags.is_in_trouble(inbox):
                        scan = self.scan(inbox, journal)
                    self._flags.write(scan, owed, self.settings.limits)
                    self.ingest.detector.scan_in(inbox, _BRIEFLY)  # sooner, if its event comes
                self._flags.succeeded(inbox)
            except BaseException as error:
                self._flags.owe(inbox)
                if isinstance(error, JournalReplacedError) or not isinstance(error, FileError):
                    raise
                self._flags.failed(inbox, error)

    def finish_flags(self, patience: float = PATIENCE) -> None:
        """Write what is owed now. What cannot be stays owed in the journal, and is a fault."""
        deadline = time.monotonic() + patience
        with self._lock, cancel.dispensable():
            while True:
                self.write_flags(hurry=True)
                for inbox in self._flags.unconfirmed:
                    with suppress(FileError):
                        self.scan(inbox, self.journal.within(_REPORT_PATIENCE))
                if not self._flags.has_hope or time.monotonic() >= deadline:
                    return
                cancel.pause(0.002)

    def wake(self) -> None:
        self._wake.set()

    def step(self, longest: float) -> None:
        """Work until a scheduler has something to look at, or for `longest` seconds."""
        deadline = time.monotonic() + longest
        while True:
            due = min(self.ingest.detector.next_due, self._tick_at, deadline)
            if self._stage is _Stage.SET_UP_OWED and not self._is_held_up:
                due = min(due, time.monotonic() + _BRIEFLY)
            elif self._stage is _Stage.READY and not self.journal.failure:
                due = min(due, self._flags.next_due, self._maintenance.next_due)
            elif not self.journal.connection.is_open:
                due = min(self._tick_at, deadline)
            woken = self._wake.wait(due - time.monotonic())
            self._wake.clear()
            cancel.checkpoint()
            with self._lock:
                if self._stage is not _Stage.CLOSED:
                    self._work()
            # A command that waits looks for itself at what was found.
            is_waiting = self.mode in (Mode.WAITING_COMMAND, Mode.OBSERVING)
            if (woken and is_waiting) or time.monotonic() >= deadline:
                return
            if any(scheduler.is_woken for scheduler in self.subscriptions):
                return

    def _work(self) -> None:
        journal = self.journal.within(_BRIEFLY)
        is_nearly_due = time.monotonic() + _BRIEFLY >= self._tick_at  # so it shares a sweep's wake
        if is_tick := self.ingest.detector.journal_was_rung or is_nearly_due:
            self.ingest.detector.journal_was_rung = False
        try:
            if is_tick and self.subscriptions.can_take_over():
                self._stage = _Stage.SET_UP_OWED
            if self._stage is _Stage.SET_UP_OWED and (is_tick or not self._is_held_up):
                self._set_up(journal, 0)
            sweeps = self.ingest.detector.sweep.count
            for scan in self.ingest.look(journal):
                self._route(scan)
            if self.ingest.has_new_names:
                self._stage = _Stage.SET_UP_OWED
            if self.ingest.detector.sweep.count != sweeps:
                self._follow_teams()
            self.write_flags()
            if is_tick and journal.changed_elsewhere():
                self.adopt_flags(*self.subscriptions.consumed)
                for scheduler in self.subscriptions:
                    scheduler.wake_all()
            self._maintenance.do_chores()
            self._maintenance.prune_if_due(link=self.mode in (Mode.LIVE, Mode.SERVICE))
        except JournalReplacedError:
            self._stage = _Stage.SET_UP_OWED
            self.journal.close()
        except JournalError:
            pass  # the next tick reports it
        if is_tick:
            self._tick_at = time.monotonic() + self.calm_tick
            self._report_journal()
            self.faults.announce_lasting()
        if not self._is_calm:
            self._tick_at = min(self._tick_at, time.monotonic() + TICK)

    @property
    def _is_calm(self) -> bool:
        is_waiting = self._stage is not _Stage.READY or self.subscriptions.standing_by
        return not (is_waiting or self.faults or self._is_held_up or self.journal.was_locked_out)

    @property
    def _is_held_up(self) -> bool:
        return bool(self.journal.failure or self.ingest.unrecorded)

    def _follow_teams(self) -> None:
        if self._scope() != self.ingest.detector.scope:
            self._stage = _Stage.SET_UP_OWED
        self._maintenance.join(self.subscriptions.joining, self.ingest.detector.sweep.teams)

    def _report_journal(self) -> None:
        self.faults.update("journal", self.journal.path, self.journal.failure, at_once=True)
        with suppress(JournalError):
            writer = self.journal.obstruction(0) if self.journal.was_locked_out else None
            self.faults.update("journal_lock", self.journal.path, writer)

    def release(self, scheduler: Scheduler) -> bool:
        """Let a retired scheduler go, unless a reload has wanted it back."""
        with self._lock:
            if is_unwanted := scheduler not in self.subscriptions.wanted:
                self._release(scheduler)
            return is_unwanted

    def _release(self, scheduler: Scheduler) -> None:
        for inbox in self.subscriptions.release(self.journal.within(_CLOSING_PATIENCE), scheduler):
            self.owe_flags(inbox)

    def close(self, patience: float) -> None:
        """Record what has ended, write the flags that are owed, and give the names up."""
        with cancel.shielded(), self._lock, ExitStack() as steps:
            steps.callback(self.journal.close)
            steps.callback(self._last_writes, patience)
            for scheduler in self.subscriptions:
                steps.callback(self._release, scheduler)
            steps.callback(self.ingest.detector.close)

    def _last_writes(self, patience: float) -> None:
        if self._stage is not _Stage.CLOSED:
            self._stage = _Stage.CLOSED
            with suppress(JournalError):
                self.finish_flags(patience)
                self._maintenance.prune_if_due(link=False)
            self._report_journal()
