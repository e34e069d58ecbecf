"""The engine's synchronous core, and its only face. It hands what each step returns to the next.

The async shell calls it from worker threads, and one-shot commands call it directly. Any thread
may call any method: the steps belong to whichever thread holds the core's guard.
"""

import math
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from enum import Enum, auto
from functools import partial
from typing import Self

from inboxd.engine.faults import Faults
from inboxd.engine.flags import Flags
from inboxd.engine.ingest import Ingest
from inboxd.engine.maintenance import Maintenance, compact_batch, erase_entry, movable
from inboxd.engine.schedule import Window as Window
from inboxd.engine.subscriptions import Subscriptions
from inboxd.engine.taking import Taker as Taker
from inboxd.journal import Journal, Message, reports, store
from inboxd.journal.store import Recipients, Recorded
from inboxd.mailbox import doorbell
from inboxd.mailbox.files import when_settled
from inboxd.mailbox.inbox import load_settled
from inboxd.mailbox.lock import PATIENCE
from inboxd.mailbox.settings import Settings
from inboxd.mailbox.stillness import SETTLED_BY
from inboxd.runtime import cancel, log
from inboxd.runtime.ownership import Guard
from inboxd.values.address import Address, Inbox, Scope
from inboxd.values.errors import FileError, JournalBusyError, JournalError, JournalReplacedError
from inboxd.values.event import Event
from inboxd.values.notices import Notices
from inboxd.values.subscription import Subscription

TICK = 0.5  # how often to look again at something that is wrong, or is waited for
_CALM_TICK = 2.0  # with nothing wrong, a tick only finds what a process changed without ringing
_BRIEFLY = 0.05  # how long a running process waits for the journal before it sees to other inboxes
_REPORT_PATIENCE = 1.0  # after this, a report answers without having recorded the newest mail
_CLOSING_PATIENCE = 5.0


class _Stage(Enum):
    CLOSED = auto()
    SET_UP_OWED = auto()  # the journal was replaced or would not take us, or an address changed
    READY = auto()


class Core:
    def __init__(
        self,
        settings: Settings,
        addresses: Sequence[Address] = (),
        *,
        watches: bool = False,
        logs_faults: bool = False,
        is_service: bool = False,
    ) -> None:
        """`addresses` are scanned beside those that are subscribed to.

        A core that `watches` hears of changes at each `step`; any other looks once. One that does
        not log its faults leaves them to its caller. The service logs every message, and compacts.
        """
        self.settings, self._addresses = settings, tuple(addresses)
        self._watches, self._logs_faults, self._is_service = watches, logs_faults, is_service
        self.notices = Notices(log.notice)
        self.faults = Faults(self.notices, quiet=not logs_faults)
        self.journal = Journal.at(settings.state_dir, self.notices)
        self.calm_tick = _CALM_TICK  # each tick is a sign of life, so a watchdog may need more
        self._quickly = self.journal.quickly()
        self._guard = guard = Guard()
        self._ingest = Ingest(guard, settings, self.faults, announce_mail=is_service)
        self._subscriptions = Subscriptions(guard, settings.state_dir, self.faults)
        self._flags = Flags(guard, self._ingest, self.faults)
        self._maintenance = Maintenance(guard, self.journal, settings, self.faults)
        self._stage = _Stage.CLOSED
        self._wake = threading.Event()
        self._tick_at = 0.0
        self._generation = 0  # of the journal that we last set up in
        self._next_moment = math.inf  # when mail next ripens or expires, by the wall clock

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close(0)

    # Starting and stopping

    def start(self, subscriptions: Sequence[Subscription] = (), settle: float = SETTLED_BY) -> None:
        """Set the watch, scan, and take up `subscriptions`.

        Files in mid-write are given `settle` seconds.
        """
        with self._guard:
            self.journal.open()
            self._subscriptions.want(self.settings.roots, subscriptions)
            journal = self.journal if subscriptions else self.journal.within(_REPORT_PATIENCE)
            try:
                self._set_up(journal, settle)
            except JournalReplacedError:
                self._set_up(journal, settle)
            if settle >= SETTLED_BY:
                self.faults.give_up_on("inbox")

    def subscribe(self, subscription: Subscription) -> None:
        """Take up a subscription to inboxes that have just been scanned."""
        with self._guard:
            self._subscriptions.want(self.settings.roots, [subscription])
            self._subscriptions.follow_names(self._ingest.aliases)
            self._subscriptions.register(self.journal, self.settings.roots)

    def reload(self, settings: Settings, subscriptions: Sequence[Subscription]) -> None:
        """Make these the settings and subscriptions. If one is refused, nothing changes."""
        with self._guard:
            self._subscriptions.want(settings.roots, subscriptions)
            self.settings, self._stage = settings, _Stage.SET_UP_OWED
            self._maintenance.reload(settings)
            self._work()

    def widen(self, address: Address, settle: float = SETTLED_BY) -> None:
        """Scan these inboxes too, if they are not in the scope yet."""
        with self._guard:
            if address not in self._addresses or self._stage is not _Stage.READY:
                self._addresses = tuple({*self._addresses, address})
                self.start(list(self._subscriptions.wanted.values()), settle)

    def close(self, patience: float) -> None:
        """Record what has ended, write the flags that are owed, and give the names up."""
        with cancel.shielded(), self._guard, ExitStack() as steps:
            steps.callback(self.journal.close)
            steps.callback(self._last_writes, patience)
            for taker in self._subscriptions:
                steps.callback(self._let_go, taker)
            steps.callback(self._ingest.detector.close)

    def _last_writes(self, patience: float) -> None:
        if self._stage is not _Stage.CLOSED:
            self._stage = _Stage.CLOSED
            with suppress(JournalError):
                self.finish_flags(patience)
                self._maintenance.prune_if_due()
            self._report_journal()

    # What is on disk

    @property
    def inboxes(self) -> list[Inbox]:
        """The inboxes in the scope that were there when last scanned, each once."""
        with self._guard:
            return self._ingest.inboxes

    @property
    def teams(self) -> list[tuple[str, str]]:
        """The root and name of each team in the scope."""
        return self._ingest.detector.sweep.teams

    def scope_of(self, addresses: Sequence[Address]) -> Scope:
        """The addresses in our roots, with the inboxes that their links lead to."""
        with self._guard:
            return Scope(self.settings.roots, self._ingest.aliases.extend(addresses))

    def scan(self, inbox: Inbox) -> Recorded:
        """Scan an inbox of the scope now."""
        with self._guard:
            self._route([scan := self._ingest.scan(inbox, self.journal)])
            return scan

    def record(self, inbox: Inbox, patience: float | None = None) -> int:
        """Have the journal copy any inbox, once that is not in mid-write. Returns its row."""

        def attempt() -> int:
            with self._guard:
                scan = self._ingest.record(inbox, journal)
                self._next_moment = min(self._next_moment, scan.next_moment)
                return scan.row.id

        journal = self.journal if patience is None else self.journal.within(patience)
        return when_settled(attempt)

    @property
    def has_unrecorded(self) -> bool:
        """Whether some mail was seen that the journal could not take."""
        return bool(self._ingest.unrecorded)

    def unrecorded(self, *, read_too: bool) -> list[Event]:
        with self._guard:
            return self._ingest.unrecorded.events(read_too=read_too)

    def record_the_rest(self) -> None:
        """Wait for the journal as long as any write would, for a call that cannot go without."""
        for inbox in self._ingest.unrecorded.inboxes:
            when_settled(partial(self.scan, inbox))

    def compactable(self, inbox: Inbox, keep: int) -> int:
        return len(movable(load_settled(inbox, self.settings.limits).document, keep))

    def compact(self, inbox: Inbox, keep: int) -> int:
        """Move a batch of read entries to the archive, and return how many."""
        limits = self.settings.limits
        return when_settled(
            lambda: compact_batch(self.journal, self.scan(inbox), limits, keep, PATIENCE)
        )

    def unsend(self, message: Message) -> Recipients:
        """Revoke it and set its read flag, unless the result names a consumer that has had it."""
        self.record(message.inbox)  # another program may have read it since the last scan
        recipients = store.unsend(self.journal, message)
        doorbell.ring(self.settings.state_dir)
        if not recipients.consumers:
            self.owe_flags([message.inbox])
            self.finish_flags(waits_for={message.inbox})
        return recipients

    def erase(self, message: Message) -> None:
        """Remove its text from the inbox, the archive and the journal. `Journal.scrub` follows."""

        def from_the_files() -> None:
            with self._guard:
                scan = self._ingest.record(message.inbox, self.journal)
            erase_entry(self.journal, scan, message.id, self.settings.limits)

        when_settled(from_the_files, PATIENCE)
        store.erase(self.journal, message)

    @staticmethod
    def why_no_events(root: str) -> str | None:
        from inboxd.engine.detect.watcher import probe  # a slow import that few commands need

        return probe(root)

    @property
    def taker(self) -> Taker:
        """That of a core with one subscription, whose owner fetches the mail with `take_for`."""
        (taker,) = self._subscriptions
        return taker

    # Read flags

    def consume(self, messages: Sequence[Message], consumer: str) -> None:
        """Mark mail read that no subscription has taken."""
        store.consume(self.journal, [message.seq for message in messages], consumer)
        self.owe_flags(inboxes := {message.inbox for message in messages})
        self.finish_flags(waits_for=inboxes)

    def adopt_flags(self, scope: Scope) -> None:
        """Take on the flags that other processes left unwritten there."""
        with self._guard:
            self._flags.adopt(self.journal, [scope])

    def write_flags(self) -> None:
        """Write those that are due, without waiting for a lock."""
        with self._guard:
            self._route(self._flags.write(self.journal.within(_BRIEFLY), self._consumed))

    def finish_flags(self, patience: float = PATIENCE, waits_for: set[Inbox] | None = None) -> None:
        """Write what is owed now. What cannot be stays owed in the journal, and is a fault."""
        deadline, journal = time.monotonic() + patience, self.journal.within(_REPORT_PATIENCE)
        with cancel.dispensable():
            while True:
                with self._guard:
                    self._route(self._flags.write(journal, self._consumed, hurry=True))
                    self._route(self._flags.confirm(journal))
                    if not self._flags.has_hope(waits_for) or time.monotonic() >= deadline:
                        return
                cancel.pause(0.002)

    def owe_flags(self, inboxes: Iterable[Inbox]) -> None:
        for inbox in inboxes:
            if self._flags.owe(inbox):
                self._wake.set()

    @property
    def _consumed(self) -> list[Scope]:
        return self._subscriptions.consumed

    # Taking mail

    @property
    def takers(self) -> list[Taker]:
        return list(self._subscriptions)

    def take_for(self, taker: Taker, most: float, *, quick: bool = False) -> list[Window]:
        """If `quick`, it raises WouldBlockError rather than take long."""
        try:
            opened = taker.take(self._quickly if quick else self.journal, most)
        except JournalReplacedError:
            self._tick_at = 0
            self._wake.set()
            raise
        finally:
            self.owe_flags(taker.take_consumed())
        if taker.has_moved_timetable:
            taker.has_moved_timetable, self._next_moment = False, 0
            self._wake.set()
        if opened:
            self._ingest.detector.was_useful()
        return opened

    def record_handover(self, taker: Taker, window: Window, *, quick: bool = False) -> bool:
        """Whether the handler may have a staged run, which can then no longer be unsent."""
        with suppress(JournalError):  # the next `take_for` meets the same trouble, and waits
            return taker.record_handover(self._quickly if quick else self.journal, window)
        return False

    def let_go(self, taker: Taker) -> bool:
        """End a retired subscription, unless a reload has wanted it back."""
        with self._guard:
            if is_unwanted := taker not in self._subscriptions.wanted:
                self._let_go(taker)
            return is_unwanted

    def _let_go(self, taker: Taker) -> None:
        self._subscriptions.let_go(self.journal.within(_CLOSING_PATIENCE), taker)
        self.owe_flags(taker.take_consumed())

    @property
    def labels(self) -> list[str]:
        """The labels of the subscriptions that have started."""
        return [stored.label for stored in self._subscriptions.stored().values()]

    def backlog(self) -> int:
        """How many deliveries our subscriptions have pending."""
        return self._subscriptions.backlog(self.journal)

    # Turning

    def wake(self) -> None:
        self._wake.set()

    def step(self, longest: float) -> None:
        """Work until there may be mail to take, or for `longest` seconds.

        With no subscription it returns at every change, for its caller to look at.
        """
        deadline = time.monotonic() + longest
        while True:
            with self._guard:
                due = min(self._next_due(), deadline)
            woken = self._wake.wait(due - time.monotonic())
            self._wake.clear()
            cancel.checkpoint()
            with self._guard:
                if self._stage is not _Stage.CLOSED:
                    self._work()
            if (woken and not self._subscriptions) or time.monotonic() >= deadline:
                return
            if any(taker.is_woken for taker in self._subscriptions):
                return

    def _next_due(self) -> float:
        due = min(self._ingest.detector.next_due, self._tick_at)
        if self._stage is _Stage.SET_UP_OWED and not self._is_held_up:
            return min(due, time.monotonic() + _BRIEFLY)
        if self._stage is _Stage.READY and not self.journal.failure:
            moment = time.monotonic() + max(self._next_moment - time.time(), 0.001)
            return min(due, moment, self._flags.next_due, self._maintenance.next_due)
        return due if self.journal.connection.is_open else self._tick_at

    def _set_up(self, journal: Journal, settle: float) -> None:
        self._stage, ingest = _Stage.SET_UP_OWED, self._ingest
        journal.open()
        self.settings = ingest.follow_roots(journal, self.settings)
        for _ in range(2):  # again if the look finds links that lead out of the scope
            ingest.aim(journal, self._scope(), self._wake if self._watches else None)
            if not (self._logs_faults or self._subscriptions):
                ingest.pass_over_unchanged(journal)
            self._route(ingest.look(journal, settle))
            if self._scope() == ingest.detector.scope:
                break
        with nullcontext() if self._subscriptions.wanted else suppress(JournalBusyError):
            self._keep_time(journal)
        if self._subscriptions.wanted:
            if ingest.obstacle:
                raise ingest.obstacle
            ingest.note_unreadable(journal)
        # Registering comes after the look, so that what was there already is backlog and not news.
        self._subscriptions.register(journal, self.settings.roots)
        self._stage, ingest.has_new_names = _Stage.READY, False
        self._generation = journal.generation
        self._flags.adopt(self.journal, self._consumed)
        self._follow_teams()
        self._maintenance.do_chores()
        self._wake.set()

    def _keep_time(self, journal: Journal) -> None:
        """Mail in an inbox that we do not watch may have been read since the journal saw it."""
        for inbox in reports.inboxes_with_expiring(journal, time.time()):
            if inbox.root in self.settings.roots and not self._ingest.detector.scope.covers(inbox):
                with suppress(FileError):
                    self._ingest.record(inbox, journal)
        self._next_moment = store.keep_time(journal)

    def _scope(self) -> Scope:
        self._subscriptions.follow_names(aliases := self._ingest.aliases)
        addresses = *aliases.extend(self._addresses), *self._subscriptions.addresses
        return Scope(self.settings.roots, addresses)

    def _route(self, scans: Iterable[Recorded]) -> None:
        for scan in scans:
            self._next_moment = min(self._next_moment, scan.next_moment)
            self._subscriptions.follow(scan)
            self._flags.follow(scan, self._consumed)
            if self._is_service:
                self._maintenance.compact_if_long(scan)

    def _work(self) -> None:
        journal, ingest = self.journal.within(_BRIEFLY), self._ingest
        # A tick that is nearly due is taken now, which saves waking again just after a sweep.
        is_nearly_due = time.monotonic() + _BRIEFLY >= self._tick_at
        if is_tick := ingest.detector.journal_was_rung or is_nearly_due:
            ingest.detector.journal_was_rung = False
        try:
            if is_tick and self._needs_setting_up(journal):
                self._stage = _Stage.SET_UP_OWED
            if self._stage is _Stage.SET_UP_OWED and (is_tick or not self._is_held_up):
                self._set_up(journal, 0)
            sweeps = ingest.detector.sweep.count
            self._route(ingest.look(journal))
            if ingest.has_new_names:
                self._stage = _Stage.SET_UP_OWED
            if ingest.detector.sweep.count != sweeps:
                self._follow_teams()
            self.write_flags()
            # Another process may have been first to keep the time, so all are woken either way.
            if self._next_moment <= time.time() or (is_tick and journal.changed_elsewhere()):
                self._keep_time(journal)
                self._flags.adopt(self.journal, self._consumed)
                for taker in self._subscriptions:
                    taker.wake_all()
            if is_tick:
                self.owe_flags(self._subscriptions.record_for_listeners(journal))
            self._maintenance.do_chores()
            self._maintenance.prune_if_due()
        except JournalReplacedError:
            self._stage = _Stage.SET_UP_OWED
        except JournalError:
            pass  # the next tick reports it
        if is_tick:
            self._tick_at = time.monotonic() + self.calm_tick
            self._report_journal()
            self.faults.announce_lasting()
        if not self._is_calm:
            self._tick_at = min(self._tick_at, time.monotonic() + TICK)

    def _needs_setting_up(self, journal: Journal) -> bool:
        """Whether a name has become free, or something of ours has gone from the state folder."""
        if self._subscriptions.can_take_over():
            return True
        return self._stage is _Stage.READY and (
            self._ingest.detector.has_lost_its_bell
            or self._subscriptions.have_been_forgotten(journal)
            or self._generation != journal.generation
        )

    @property
    def _is_calm(self) -> bool:
        is_waiting = self._stage is not _Stage.READY or self._subscriptions.standing_by
        return not (is_waiting or self.faults or self._is_held_up or self.journal.was_locked_out)

    @property
    def _is_held_up(self) -> bool:
        return bool(self.journal.failure or self._ingest.unrecorded)

    def _follow_teams(self) -> None:
        if self._scope() != self._ingest.detector.scope:
            self._stage = _Stage.SET_UP_OWED
        self._maintenance.join(self._subscriptions.joining, self.teams)

    def _report_journal(self) -> None:
        self.faults.update("journal", self.journal.path, self.journal.failure, at_once=True)
        with suppress(JournalError):
            writer = self.journal.obstruction(0) if self.journal.was_locked_out else None
            self.faults.update("journal_lock", self.journal.path, writer)
