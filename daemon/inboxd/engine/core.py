"""The engine's synchronous core. It owns the steps, and hands what each returns to the next.

The async shell calls it from worker threads; one-shot commands call it directly.
"""

import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from enum import Enum, auto
from typing import Self

from inboxd.engine.detect.detector import Detector
from inboxd.engine.faults import Faults
from inboxd.engine.ingest import Ingest
from inboxd.engine.logbook import log_notice
from inboxd.engine.maintenance import Maintenance
from inboxd.engine.read_flags import ReadFlags
from inboxd.engine.run import Run
from inboxd.engine.scheduler import Limits, Scheduler
from inboxd.engine.subscriptions import Subscriptions
from inboxd.journal import Journal, reports, store
from inboxd.journal.store import Recorded
from inboxd.mailbox.aliases import Aliases
from inboxd.mailbox.files import when_settled
from inboxd.mailbox.lock import PATIENCE
from inboxd.mailbox.settings import Settings, real_roots
from inboxd.mailbox.stillness import SETTLED_BY
from inboxd.values import cancel
from inboxd.values.address import Address, Inbox, Scope
from inboxd.values.errors import (
    FileError,
    JournalBusyError,
    JournalError,
    JournalReplacedError,
    UnsettledError,
)
from inboxd.values.notices import Notices
from inboxd.values.subscription import Subscription

TICK = 0.5  # how soon a change by another process, such as `inboxd retry`, is noticed
_BRIEFLY = 0.05  # how long a running process waits for the journal before it sees to other inboxes
_REPORT_PATIENCE = 1.0  # a report then answers without having recorded the newest mail
_CLOSING_PATIENCE = 5.0


class Mode(Enum):
    COMMAND = auto()  # looks once; its caller reports the faults
    WAITING_COMMAND = auto()  # the same, but keeps watching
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
        self.faults = Faults(self.notices, quiet=mode in (Mode.COMMAND, Mode.WAITING_COMMAND))
        self.journal = Journal.at(settings.state_dir, self.notices)
        self._quickly = self.journal.quickly()
        self.detector = Detector(settings, Scope((), ()), self.faults)
        self.ingest = Ingest(self.notices, announce_mail=mode is Mode.SERVICE)
        self.subscriptions = Subscriptions(settings.state_dir, self.faults)
        self.aliases = Aliases(settings.roots)
        self._flags = ReadFlags(self.faults)
        self._maintenance = Maintenance(self.journal, settings, self.faults)
        self._stage = _Stage.CLOSED
        self._lock = threading.RLock()
        self._wake = threading.Event()
        self._tick_at = 0.0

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

    def subscribe(self, subscription: Subscription) -> None:
        """Take up a subscription to inboxes that have just been scanned."""
        self.subscriptions.want(self.settings.roots, [subscription])
        self.subscriptions.follow_names(self.aliases)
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
        self._stage = _Stage.SET_UP_OWED
        journal.open()
        if (roots := real_roots(self.settings.roots)) != self.aliases.roots:
            self.settings, self.aliases = self.settings._replace(roots=roots), Aliases(roots)
        with suppress(JournalBusyError):  # then no scan is recorded either
            store.follow_moved_roots(journal)
        self._first_look(journal, settle)
        if self._scope() != self.detector.scope:  # the look has found links that lead out of it
            self._first_look(journal, settle)
        # After the look, so that what was there already is backlog and not news.
        self.subscriptions.register(journal, self.settings.roots)
        self._stage = _Stage.READY
        self.adopt_flags(*self.subscriptions.consumed)
        self._follow_teams()
        self._maintenance.do_chores()
        self._wake.set()

    def _scope(self) -> Scope:
        self.subscriptions.follow_names(self.aliases)
        addresses = *self.aliases.extend(self._addresses), *self.subscriptions.addresses
        return Scope(self.settings.roots, addresses)

    def _first_look(self, journal: Journal, settle: float) -> None:
        self.detector.close()
        self.detector = detector = Detector(self.settings, self._scope(), self.faults)
        if self.mode not in (Mode.COMMAND, Mode.ONCE) and not self.settings.poll:
            detector.watch(self._wake)
        deadline = time.monotonic() + settle
        # Those that have gone since the last look must be scanned too, to record that.
        for inbox in (*reports.known_inboxes(journal, detector.scope), *self.unrecorded):
            detector.scan_in(inbox, 0)
        for inbox in detector.due() if self.mode is Mode.COMMAND else ():
            with suppress(FileError):
                status = self.ingest.unchanged(journal, inbox, self.settings.limits)
                if status and self.aliases.name_of(inbox) == inbox:
                    detector.scanned(inbox, status)
        obstacle = self._scan_due(journal)
        while not obstacle and detector.next_scan < deadline:
            cancel.pause(detector.next_scan - time.monotonic())
            obstacle = self._scan_due(journal)
        if self.subscriptions.wanted:
            if obstacle:
                raise obstacle
            unreadable = self.faults.causes("inbox")
            for inbox in detector.sweep.known if unreadable else ():
                if inbox.path in unreadable:
                    store.note_unreadable(journal, inbox)

    @property
    def unrecorded(self) -> list[Inbox]:
        """The inboxes whose latest state the journal could not take."""
        return self.ingest.unrecorded.inboxes

    def record_the_rest(self) -> None:
        """Wait for the journal as long as a write would, for a command that cannot go without."""
        for inbox in self.unrecorded:
            self.scan(inbox)

    def _scan_due(self, journal: Journal) -> JournalError | None:
        """Returns what kept some scan from being recorded, if anything did."""
        obstacle = None
        for inbox in self.detector.due():
            cancel.checkpoint()
            try:
                self.scan(inbox, journal.within(0) if obstacle else journal)
            except JournalReplacedError:
                raise
            except JournalError as error:
                obstacle = error
            except FileError:
                pass  # it is a fault now, and the other inboxes go on
        return obstacle

    def scan(self, inbox: Inbox, journal: Journal | None = None) -> Recorded:
        """Raises FileError if the inbox cannot be read, or JournalError if it is not recorded."""
        journal, path = journal or self.journal, inbox
        try:
            inbox = self._name_of(path, journal)
            scan = self.ingest.scan(journal, inbox, self.settings.limits)
        except JournalError as error:
            self.detector.sweep.remember(path, None)
            self.detector.scan_in(path, _BRIEFLY if isinstance(error, JournalBusyError) else TICK)
            raise
        except FileError as error:
            self.detector.failed(path, error)
            raise
        self.detector.scanned(path, scan.snapshot.status, scan.consumers)
        for scheduler, stored in self.subscriptions.stored().items():
            if stored.id in scan.pending_for and stored.covers(inbox):
                scheduler.wake(inbox, scan.row.id)
        self.subscriptions.warn_if_stealing(inbox, exists=bool(scan.snapshot.status))
        is_ours = any(scope.covers(inbox) for scope in self.subscriptions.consumed)
        self._flags.found_owed(inbox, scan.flags_owed, is_ours)
        if self.mode is Mode.SERVICE:
            self.detector.was_useful()  # it records all mail, with or without a hook
            self._maintenance.compact_if_long(scan)
        return scan

    def scan_settled(self, inbox: Inbox) -> Recorded:
        """Scan an inbox, in the scope or not, waiting for it if it is in mid-write."""
        return when_settled(lambda: self.ingest.scan(self.journal, inbox, self.settings.limits))

    def record_if_possible(self, inbox: Inbox) -> None:
        with suppress(FileError):
            self.ingest.scan(self.journal.within(_REPORT_PATIENCE), inbox, self.settings.limits)

    def _name_of(self, path: Inbox, journal: Journal) -> Inbox:
        """The one name that the journal has for the file at this path."""
        if os.path.realpath(path.root) != path.root:
            self._stage = _Stage.SET_UP_OWED
            raise UnsettledError(f"{path.root} has moved")
        earlier = self.aliases.known.get(path, path)
        if (inbox := self.aliases.name_of(path)) != path:
            store.rename_inbox(journal, path, inbox)
        if self.aliases.known.get(path, path) != earlier:
            self._stage = _Stage.SET_UP_OWED
        return inbox

    @property
    def inboxes(self) -> list[Inbox]:
        """Those in the scope that were there when last scanned, each once."""
        return [inbox for inbox in self.detector.sweep.known if inbox not in self.aliases.known]

    def advance(self, scheduler: Scheduler, limits: Limits, *, quick: bool = False) -> list[Run]:
        """For any thread. If `quick`, it raises WouldBlockError rather than take long."""
        started, consumed = scheduler.advance(self._quickly if quick else self.journal, limits)
        for inbox in consumed:
            self.owe_flags(inbox)
        if started:
            self.detector.was_useful()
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
                    scan = self.ingest.latest(inbox)
                    if not scan or scan.row != row or self._flags.is_in_trouble(inbox):
                        scan = self.scan(inbox, journal)
                    self._flags.write(scan, owed, self.settings.limits)
                    self.detector.scan_in(inbox, _BRIEFLY)  # sooner, if its event comes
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
            due = min(self.detector.next_due, self._tick_at, deadline)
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
            if (woken and self.mode is Mode.WAITING_COMMAND) or time.monotonic() >= deadline:
                return
            if any(scheduler.is_woken for scheduler in self.subscriptions):
                return

    def _work(self) -> None:
        journal = self.journal.within(_BRIEFLY)
        is_tick = time.monotonic() >= self._tick_at
        try:
            if is_tick and self.subscriptions.can_take_over():
                self._stage = _Stage.SET_UP_OWED
            if self._stage is _Stage.SET_UP_OWED and (is_tick or not self._is_held_up):
                self._set_up(journal, 0)
            sweeps = self.detector.sweep.count
            self._scan_due(journal)
            if self.detector.sweep.count != sweeps:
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
            self._tick_at = time.monotonic() + TICK
            self._report_journal()
            self.faults.announce_lasting()

    @property
    def _is_held_up(self) -> bool:
        return bool(self.journal.failure or self.unrecorded)

    def _follow_teams(self) -> None:
        if self._scope() != self.detector.scope:
            self._stage = _Stage.SET_UP_OWED
        self._maintenance.join(self.subscriptions.joining, self.detector.sweep.teams)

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
            steps.callback(self.detector.close)

    def _last_writes(self, patience: float) -> None:
        if self._stage is not _Stage.CLOSED:
            self._stage = _Stage.CLOSED
            with suppress(JournalError):
                self.finish_flags(patience)
                self._maintenance.prune_if_due(link=False)
            self._report_journal()
