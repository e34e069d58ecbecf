"""One subscription's deliveries: which may start next, and recording how they ended."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

from inboxd.engine import log
from inboxd.engine.delivery import Delivery
from inboxd.engine.faults import Faults
from inboxd.engine.journal import deliveries, messages, owners, subscriptions
from inboxd.engine.journal.database import Database, Journal, WouldBlockError
from inboxd.engine.journal.reconcile import last_seq
from inboxd.engine.pacing import Pacer
from inboxd.mailbox.document import decode_entry
from inboxd.mailbox.roster import is_run_by_claude
from inboxd.values import cancel
from inboxd.values.address import Inbox
from inboxd.values.errors import FileError, JournalReplacedError
from inboxd.values.event import make_event
from inboxd.values.outcome import INTERRUPTED, Outcome
from inboxd.values.subscription import Subscription

_ASK_AGAIN = 0.25  # nothing announces the end of another's claim
# The most that a quick advance takes on. A step is a row, or this many bytes to decode.
_QUICK_LANES, _QUICK_STEPS, _STEP_BYTES = 256, 24, 8192


@dataclass(slots=True)
class _Lane:
    """An inbox that may have deliveries pending."""

    inbox_id: int
    not_before: float = 0
    blocked: bool = False  # by another's claim or an unreadable roster, which may never end


class Queue:
    """`advance` and `close` do I/O. The rest is quick, and safe from any thread."""

    def __init__(
        self,
        subscription: Subscription,
        journal: Journal,
        faults: Faults,
        pacer: Pacer,
        on_consumed: Callable[[Inbox], None],
    ) -> None:
        self.subscription = subscription
        self.owner = owners.Owner(journal.folder, subscription.name)
        self.stored: subscriptions.Stored | None = None
        self.running: set[Delivery] = set()
        self.totals: Counter[str] = Counter()
        self.retired = False
        self.backlog_only = False
        self._journal, self._faults, self._pacer = journal, faults, pacer
        self._on_consumed = on_consumed
        self._lock = threading.Lock()
        self._generation = 0
        self._backlog_through = 0
        self._lanes: dict[Inbox, _Lane] = {}
        self._woken: dict[Inbox, int] = {}
        self._stale = True
        self._next_due = self._steps_left = math.inf
        self._ended: deque[Delivery] = deque()
        self._held_by_fault: dict[Inbox, str] = {}

    def register(self, subscription: Subscription, roots: tuple[str, ...]) -> None:
        """Start, resume, or take on a reloaded definition."""
        with self._lock:
            crashed = []
            with self._journal.transaction() as db:
                owner = self.owner.file_name
                stored = subscriptions.register(db, subscription, roots, owner, time.time())
                if fresh := self._generation != self._journal.generation:
                    crashed = deliveries.recover(db, stored.id, subscription.attempts)
                if fresh or stored != self.stored:
                    self._backlog_through = last_seq(db)
            self.subscription, self.stored, self.retired = subscription, stored, False
            self._generation, self._stale = self._journal.generation, True
        for inbox, id_, attempt, dead in crashed:
            self.totals["dead"] += dead
            (log.error if dead else log.warning)(
                "delivery_dead" if dead else "delivery_failed", subscription=stored.label, id=id_,
                team=inbox.team, member=inbox.member, attempt=attempt, cause="the process died",
            )  # fmt: skip

    def wake(self, inbox: Inbox, inbox_id: int) -> None:
        self._woken[inbox] = inbox_id

    def wake_all(self) -> None:
        self._stale = True

    @property
    def is_woken(self) -> bool:
        return self._stale or bool(self._woken)

    def end(self, delivery: Delivery, outcome: Outcome) -> None:
        """The next `advance` records it."""
        delivery.end(outcome)
        self._ended.append(delivery)

    def seconds_to_wait(self) -> float:
        """Until a lane that is waiting for the clock is due."""
        return max(0, self._next_due - time.time())

    @property
    def is_drained(self) -> bool:
        """Whether nothing is left that waiting would deliver."""
        return not (self.running or self._stale) and all(
            lane.blocked or inbox in self._held_by_fault for inbox, lane in self._lanes.items()
        )

    def advance(self, most: float | None = None) -> list[Delivery]:
        """Record what has ended and start what is due, in one transaction.

        Starts what a handler may run or, for an owner that fetches its mail, `most` at once.
        """
        with self._lock:
            return self._advance(most, math.inf)

    def advance_quickly(self, most: float | None = None) -> list[Delivery] | None:
        """`advance` for an event loop, which saves a thread hop: None if it could take long."""
        if self._stale or len(self._lanes) > _QUICK_LANES or not self._lock.acquire(blocking=False):
            return None
        try:
            return self._advance(most, _QUICK_STEPS - len(self._ended))
        except WouldBlockError:
            return None
        finally:
            self._lock.release()

    def _advance(self, most: float | None, steps: float) -> list[Delivery]:
        ended, self._steps_left = list(self._ended), steps
        if self.stored is None:
            return []
        self._spend(0)
        lanes_touched = False
        try:
            with self._journal.transaction(quick=steps < math.inf) as db:
                if self._generation != self._journal.generation:
                    raise JournalReplacedError(f"{self._journal.path} was replaced")
                now, lanes_touched = time.time(), True
                for delivery in ended:
                    if delivery.generation == self._generation:
                        delivery.record(db, now)
                        self._pacer.handled(delivery.inbox, delivery.seq, delivery.event)
                        self._woken[delivery.inbox] = delivery.inbox_id
                self._update_lanes(db)
                started = self._start(db, self.running.difference(ended), most, now)
        except BaseException:
            self._stale |= lanes_touched  # they may be ahead of the journal
            raise
        self.running.update(started)
        for delivery in ended:
            self._ended.popleft()
            self.running.discard(delivery)
            self._announce(delivery)
        return started

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise WouldBlockError

    def _update_lanes(self, db: Database) -> None:
        assert self.stored
        if self._stale:
            self._stale = False
            self._woken.clear()
            pending = deliveries.inboxes_with_pending(db, self.stored.id).items()
            lanes = {inbox: _Lane(id_) for inbox, id_ in pending if self.stored.covers(inbox)}
            self._lanes = {
                inbox: lanes[inbox] for inbox in (*self._lanes, *lanes) if inbox in lanes
            }
        for inbox in list(self._woken):
            inbox_id = self._woken.pop(inbox)
            if self.stored.covers(inbox):
                self._lanes[inbox] = _Lane(inbox_id)

    def _start(
        self, db: Database, running: set[Delivery], most: float | None, now: float
    ) -> list[Delivery]:
        one_an_inbox = most is None
        if most is None:
            most = 0 if self.retired else self.subscription.concurrency - len(running)
        busy = {delivery.inbox for delivery in running} if one_an_inbox else set()
        suspect = one_an_inbox and any(delivery.suspect for delivery in running)
        started: list[Delivery] = []
        emptied, self._next_due = [], math.inf
        for inbox, lane in self._lanes.items():
            if len(started) >= most:
                break
            while inbox not in busy and lane.not_before <= now and len(started) < most:
                delivery = self._take(db, inbox, lane, now, allow_suspect=not suspect)
                if delivery:
                    started.append(delivery)
                    suspect |= one_an_inbox and delivery.suspect
                    if one_an_inbox:
                        busy.add(inbox)
                    elif not len(started) % 256:
                        cancel.checkpoint()
                elif lane.not_before <= now:
                    emptied.append(inbox)
                    break
            if lane.not_before > now:
                self._next_due = min(self._next_due, lane.not_before)
        for inbox in emptied:
            del self._lanes[inbox]
            self._clear_fault(inbox)
        for delivery in started if one_an_inbox else ():
            self._lanes[delivery.inbox] = self._lanes.pop(delivery.inbox)  # the others go first
        return started

    def _take(
        self, db: Database, inbox: Inbox, lane: _Lane, now: float, allow_suspect: bool
    ) -> Delivery | None:
        """Start the inbox's next delivery. If it must wait, `lane` is told until when."""
        assert self.stored
        subscription, stored = self.subscription, self.stored
        while head := self._head(db, lane, now):
            key = head.seq, stored.id
            if subscription.mark_read and head.moot:
                deliveries.close(db, *key, "skipped")
                continue
            if head.due_at > now or (head.crashes > 1 and not allow_suspect):
                # Suspects run one at a time, so that only the guilty one runs out of attempts.
                lane.not_before = head.due_at if head.due_at > now else now + _ASK_AGAIN
                return None
            if (steals := self._would_steal(inbox)) is None:
                lane.not_before, lane.blocked = now + _ASK_AGAIN, True
                return None
            self._spend(head.size // _STEP_BYTES)
            entry = decode_entry(messages.source_of(db, head.seq))
            backlog = head.seq <= self._backlog_through
            event = make_event(inbox, head.id, entry, head.attempts + 1, backlog)
            if steals or subscription.filter.objection(event):  # the roster or config changed
                deliveries.remove(db, *key)
                continue
            if subscription.rate_limit and self._pacer.opens_round(inbox, head.seq):
                limit = subscription.rate_limit
                if wait := self._pacer.admit(
                    inbox, head.seq, last_seq(db), event, limit, stored.label
                ):
                    lane.not_before = now + max(wait, 0.001)
                    return None
            if subscription.mark_read and head.claimant:
                deliveries.end_claims(db, head.seq)
            deliveries.begin(db, *key, subscription.mark_read, now)
            return Delivery(
                event, inbox, lane.inbox_id, head.seq, subscription, stored, self._generation,
                suspect=head.crashes > 1,
            )  # fmt: skip
        return None

    def _head(self, db: Database, lane: _Lane, now: float) -> deliveries.Waiting | None:
        """The first pending delivery that no living consumer has claimed."""
        assert self.stored
        through = self._backlog_through if self.backlog_only else 1 << 62
        living: set[str] = set()
        claimed = 0
        lane.blocked = False
        for waiting in deliveries.pending(db, self.stored.id, lane.inbox_id, through):
            self._spend(1)
            claimant = self.subscription.mark_read and not waiting.moot and waiting.claimant
            if not claimant or not (
                claimant in living or owners.is_alive(self._journal.folder, claimant)
            ):
                return waiting
            living.add(claimant)
            claimed += 1
        if living:  # walking a large batch of claims takes time, so that is done less often
            lane.not_before, lane.blocked = now + _ASK_AGAIN * min(1 + claimed / 250, 20), True
        return None

    def _would_steal(self, inbox: Inbox) -> bool | None:
        """None while the roster cannot be read."""
        if not self.subscription.mark_read or self.subscription.force:
            return False
        try:
            steals = is_run_by_claude(inbox)
        except FileError as error:
            cause = f"cannot tell whose mail Claude Code reads, so consumers wait: {error}"
            self._faults.report("roster", inbox.team_folder, cause)
            return None
        self._faults.clear("roster", inbox.team_folder)
        return steals

    def _announce(self, delivery: Delivery) -> None:
        outcome = delivery.outcome
        self.totals["dead" if delivery.is_dead else outcome.kind] += 1
        if delivery.is_consumed:
            self._on_consumed(delivery.inbox)
        if outcome.fault:
            self._held_by_fault[delivery.inbox] = label = delivery.stored.label
            self._faults.report("handler", label, outcome.reason, at_once=True)
        elif self._held_by_fault:
            self._clear_fault(delivery.inbox)
        delivery.log_outcome()

    def _clear_fault(self, inbox: Inbox) -> None:
        if (label := self._held_by_fault.pop(inbox, None)) and not self._held_by_fault:
            self._faults.clear("handler", label)

    def close(self) -> None:
        """Record what has ended, and put back what has not without using up an attempt."""
        try:
            with self._lock:
                for delivery in self.running.difference(self._ended):
                    self.end(delivery, INTERRUPTED)
            self.advance(0)
            with self._lock, self._journal.transaction() as db:
                if self.stored and self.stored.name:
                    deliveries.release_claims(db, self.stored.id)
                elif self.stored:
                    subscriptions.forget(db, self.stored.id)
        finally:
            self.stored = None
            self.owner.release()
