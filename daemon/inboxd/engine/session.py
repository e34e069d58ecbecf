"""The engine's synchronous core: one process's subscriptions, over one journal.

The async engine calls it from worker threads; one-shot commands call it directly.
"""

import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Self

from inboxd.engine import log
from inboxd.engine.chores import Chores
from inboxd.engine.faults import Faults
from inboxd.engine.flags import Flagger
from inboxd.engine.intake import Intake
from inboxd.engine.journal import history, messages
from inboxd.engine.journal.database import Journal
from inboxd.engine.pacing import Pacer, Pair
from inboxd.engine.queue import Queue
from inboxd.engine.scanner import Scan, Scanner
from inboxd.mailbox import lookup, roster
from inboxd.mailbox.files import SETTLED_BY
from inboxd.mailbox.lock import PATIENCE
from inboxd.mailbox.settings import Settings
from inboxd.values import cancel
from inboxd.values.address import Address, Inbox
from inboxd.values.errors import FileError, JournalError, JournalReplacedError
from inboxd.values.subscription import Subscription

TICK = 0.5  # how soon a change by another process, such as `inboxd retry`, is noticed
_PRUNE_EVERY = 60.0


class Session:
    def __init__(
        self,
        settings: Settings,
        *,
        scope: Sequence[Address] = (),
        watch: bool = False,
        quiet: bool = True,
        daemon: bool = False,
    ) -> None:
        """`scope` is scanned beside what is subscribed to. `quiet` leaves faults to the caller.

        A `daemon` logs every message and compacts if the config says so.
        """
        self.settings = settings
        self.faults = Faults(quiet=quiet)
        self.journal = Journal(settings.state_dir, self.faults)
        self.queues: list[Queue] = []
        self.flagger = Flagger(self.faults)
        self._scope, self._watch, self._daemon = tuple(scope), watch, daemon
        self._chores = Chores(self.faults)
        self._lock = threading.RLock()
        self._wake = threading.Event()
        self._warned_loops: set[Pair] = set()
        self._warned_stealing: set[Inbox] = set()
        self._wanted: list[tuple[Queue, Subscription]] = []
        self._unfinished = False
        self._started = False
        self._sweeps_followed = 0
        self._tick_at = self._prune_at = self._resume_at = 0.0
        self._make_intake(settings, self._scope)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close(0)

    def _make_intake(self, settings: Settings, scope: Sequence[Address]) -> None:
        self.scanner = Scanner(self.journal, settings.limits, self._wake_queues, self._daemon)
        self.intake = Intake(settings, scope, self.scanner, self.faults, self._scanned)
        self._sweeps_followed = 0

    def start(self, subscriptions: Sequence[Subscription] = (), settle: float = SETTLED_BY) -> None:
        """Set the watch, scan, and take up `subscriptions`."""
        with self._lock:
            self.journal.open()
            try:
                self.configure(self.settings, subscriptions, settle)
            except JournalReplacedError:
                self.journal.open()
                self.configure(self.settings, subscriptions, settle)

    def configure(
        self, settings: Settings, subscriptions: Sequence[Subscription], settle: float = 0
    ) -> None:
        """Make these the subscriptions. If one is refused, nothing changes."""
        with self._lock:
            wanted = [(self._queue_for(s), checked(settings, s)) for s in subscriptions]
            self._take_up(settings, wanted, settle)

    def widen(self, address: Address) -> None:
        """Scan these inboxes too, if they are not in the scope yet."""
        with self._lock:
            if address not in self._scope:
                self._scope += (address,)
                self._take_up(self.settings, self._wanted, SETTLED_BY)

    def _queue_for(self, subscription: Subscription) -> Queue:
        for queue in self.queues:
            if subscription.name and queue.subscription.name == subscription.name:
                return queue
        pacer = Pacer(self._warned_loops)
        return Queue(subscription, self.journal, self.faults, pacer, self.owe_flags)

    def _take_up(
        self, settings: Settings, wanted: list[tuple[Queue, Subscription]], settle: float
    ) -> None:
        new = [queue for queue, _ in wanted if queue not in self.queues]
        with ExitStack() as undo:
            for queue, _ in wanted:
                queue.owner.acquire()
                if queue in new:
                    undo.callback(queue.owner.release)
            with self.journal.transaction() as db:
                history.forget_the_departed(db, self.journal.folder)
                if settings.history is not None:
                    history.set_length(db, settings.history)
            undo.pop_all()
        kept = {queue for queue, _ in wanted}
        for queue in self.queues:
            queue.retired = queue not in kept
        self.queues = [*self.queues, *new]
        self.settings, self._wanted, self._unfinished = settings, wanted, True
        self.intake.close()
        addresses = [address for _, each in wanted for address in each.inboxes]
        self._make_intake(settings, (*self._scope, *addresses))
        if self._watch:
            self.intake.watch(self._wake)
        self.intake.first_look(settle)
        # After the scan, so that what was there already is backlog and not news.
        for queue, subscription in wanted:
            queue.register(subscription, settings.roots)
        self._unfinished, self._started = False, True
        self._owe_all_flags()
        self._do_chores()
        self._wake.set()

    def release(self, queue: Queue) -> bool:
        """Let a retired queue go, unless a reload has wanted it back."""
        with self._lock:
            if queue.retired:
                self.queues = [other for other in self.queues if other is not queue]
                _close_queue(queue)
            return queue.retired

    def _wake_queues(self, inbox: Inbox, inbox_id: int) -> None:
        for queue in self.queues:
            if queue.subscription.covers(inbox):
                queue.wake(inbox, inbox_id)

    def _scanned(self, inbox: Inbox, scan: Scan) -> None:
        if not scan.status:
            self._warned_stealing.discard(inbox)
            return
        self._wake_queues(inbox, scan.inbox_id)  # another process may have done the queueing
        consumed = False
        for queue in self.queues:
            if queue.subscription.mark_read and queue.subscription.covers(inbox):
                consumed = True
                self._warn_if_stealing(queue, inbox)
        if consumed and 0 in scan.document.flags:
            with self.journal.transaction(write=False) as db:
                if messages.flags_owed(db, scan.inbox_id):
                    self.flagger.owe(inbox)
        most_read = self.settings.compact_after
        if self._daemon and most_read and scan.document.flags.count(1) >= most_read:
            self._chores.compact(inbox)

    def _warn_if_stealing(self, queue: Queue, inbox: Inbox) -> None:
        """A member that was named before its team existed could not be refused at the start."""
        named = Address(inbox.member, inbox.team) in queue.subscription.inboxes
        stored = queue.stored
        if named and stored and inbox not in self._warned_stealing and stored.would_steal(inbox):
            self._warned_stealing.add(inbox)
            log.warning(
                "inbox_skipped", subscription=stored.label, team=inbox.team, member=inbox.member,
                cause=roster.stealing(inbox),
            )  # fmt: skip

    def owe_flags(self, inbox: Inbox) -> None:
        if self.flagger.owe(inbox):
            self._wake.set()

    def _owe_all_flags(self) -> None:
        consumers = [q.stored for q in self.queues if q.stored and q.subscription.mark_read]
        if consumers:
            with self.journal.transaction(write=False) as db:
                for inbox in messages.inboxes_owed_flags(db):
                    if any(consumer.covers(inbox) for consumer in consumers):
                        self.flagger.owe(inbox)

    def wake(self) -> None:
        self._wake.set()

    def step(self, longest: float) -> None:
        """Work until a queue has something to look at, or for `longest` seconds."""
        deadline = time.monotonic() + longest
        while True:
            due = min(
                self.intake.next_due, self.flagger.next_due, self._chores.next_due, self._tick_at
            )
            woken = self._wake.wait(min(max(due, self._resume_at), deadline) - time.monotonic())
            self._wake.clear()
            cancel.checkpoint()
            with self._lock:
                if self._started and time.monotonic() >= self._resume_at:
                    self._work()
            if woken or time.monotonic() >= deadline or any(q.is_woken for q in self.queues):
                return

    def _work(self) -> None:
        try:
            if self._unfinished:
                self._start_over()
            self.intake.look()
            self.flagger.write_due(self.scanner)
            self._do_chores()
            if time.monotonic() >= self._tick_at:
                self._tick()
        except JournalReplacedError:
            self._unfinished = True
            self.journal.close()
        except JournalError:
            self._resume_at = time.monotonic() + TICK  # the journal has said why

    def _start_over(self) -> None:
        """Finish a start or reload that the journal cut short, on a new journal if need be."""
        try:
            if not self.journal.is_open:
                self.journal.open()
        except JournalError as error:
            self.faults.report("journal", self.journal.path, error, at_once=True)
            raise
        self._take_up(self.settings, self._wanted, 0)

    def _do_chores(self) -> None:
        if self._sweeps_followed != self.intake.sweeps:
            self._sweeps_followed = self.intake.sweeps
            self._follow_raw_names()
            for queue in self.queues:
                if queue.subscription.join and not queue.retired:
                    self._chores.join(queue.subscription.inboxes, self.intake.survey.teams)
        self._chores.do_due(self.scanner)

    def _follow_raw_names(self) -> None:
        """A raw agent-cli name can be told from its file's only once its team is there."""
        wanted = [(queue, _as_on_disk(self.settings, each)) for queue, each in self._wanted]
        if wanted != self._wanted:
            self._wanted, self._unfinished = wanted, True

    def _tick(self) -> None:
        now = time.monotonic()
        self._tick_at = now + TICK
        self.faults.log_lasting()
        if self.journal.changed_elsewhere():
            self._owe_all_flags()
            for queue in self.queues:
                queue.wake_all()
        if now >= self._prune_at:
            self._prune_at = now + (0 if history.prune(self.journal) else _PRUNE_EVERY)

    def finish_flags(self) -> None:
        """Write the flags that are owed, waiting for locks as long as a send would."""
        with self._lock, cancel.dispensable():
            self.flagger.finish(self.scanner, PATIENCE)

    def unflagged(self) -> list[str]:
        """Why some consumed mail is not marked read."""
        causes = self.faults.causes("flags").values()
        return [f"{cause}; the next consumer will set the flag" for cause in causes]

    def unreadable(self) -> list[str]:
        """Why some of the mail in scope could not be read."""
        return list(self.faults.causes("inbox", "folder", "roster").values())

    def close(self, patience: float) -> None:
        """Record what has ended, write the flags that are owed, and give the names up."""
        token = cancel.CHECK.set(None)  # a cancelled caller needs this as much as any
        try:
            with self._lock, ExitStack() as steps:
                steps.callback(self.journal.close)
                steps.callback(self._last_writes, patience)
                for queue in self.queues:
                    steps.callback(_close_queue, queue)
                steps.callback(self.intake.close)
        finally:
            cancel.CHECK.reset(token)

    def _last_writes(self, patience: float) -> None:
        if self._started:
            self._started = False
            with suppress(JournalError):
                self.flagger.finish(self.scanner, patience)
                if not self._prune_at:
                    history.prune(self.journal)


def _close_queue(queue: Queue) -> None:
    with suppress(JournalError):  # what is not recorded is delivered again
        queue.close()


def _as_on_disk(settings: Settings, subscription: Subscription) -> Subscription:
    addresses = tuple(lookup.as_on_disk(settings.roots, each) for each in subscription.inboxes)
    return replace(subscription, inboxes=addresses)


def checked(settings: Settings, subscription: Subscription) -> Subscription:
    """The subscription with the names that the files have, unless it would steal mail."""
    subscription = _as_on_disk(settings, subscription)
    if subscription.mark_read and not subscription.force:
        for address in subscription.inboxes:
            for root in () if address.is_glob else settings.roots:
                with suppress(FileError):  # the queue waits until the roster can be read
                    roster.refuse_to_steal(Inbox(root, address.team, address.member))
    return subscription
