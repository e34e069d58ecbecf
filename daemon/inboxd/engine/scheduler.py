"""One subscription's deliveries: which may start next, and recording how they ended."""

import math
import threading
import time
from collections import Counter, deque
from enum import Enum, auto
from typing import NamedTuple

from inboxd.engine.faults import Faults
from inboxd.engine.lanes import ASK_AGAIN, Lane, Lanes
from inboxd.engine.run import Run
from inboxd.journal import Journal, State, WouldBlockError, reports, store
from inboxd.journal.store import Offer, Pass, Registered, Terms, Want
from inboxd.mailbox.readers import would_steal
from inboxd.values.address import Inbox
from inboxd.values.errors import FileError, UnsettledError
from inboxd.values.outcome import INTERRUPTED, Outcome
from inboxd.values.subscription import Subscription

_QUICK_LANES, _QUICK_STEPS = 256, 24  # the most that is taken on without leaving the event loop
_SPARE_LANES = 4  # asked beyond the room that there is, since some will have nothing


class Limits(NamedTuple):
    """How much may be running, of what was started under these limits."""

    runs: float
    runs_an_inbox: float = math.inf
    run_size: int = 1
    in_order: bool = True
    backlog_only: bool = False
    # A listener's mail is handed over, and however much of it is still out, more may follow.
    counts_running: bool = False


NOTHING = Limits(0)


class Advance(NamedTuple):
    started: list[Run]
    consumed: set[Inbox]  # read flags are owed in these


class Standing(Enum):
    NEW = auto()  # not yet in the journal, as while it stands by
    ACTIVE = auto()
    RETIRED = auto()  # a reload has dropped it; it starts nothing, unless another wants it back
    CLOSED = auto()


class Scheduler:
    """`advance` and `close` use the journal. The rest is quick, and safe from any thread."""

    def __init__(
        self, subscription: Subscription, faults: Faults, suspects: threading.Lock
    ) -> None:
        """A process runs one suspect at a time, and `suspects` is held meanwhile."""
        self.subscription = subscription
        self.standing = Standing.NEW
        self.registered: Registered | None = None
        self.running: set[Run] = set()
        self._faults, self._suspects = faults, suspects
        self._lock = threading.Lock()
        self._lanes = Lanes()
        self._has_more = False  # lanes that the last advance had room for, but did not come to
        self._busy = Counter[int]()  # runs in each inbox, by its row, which outlasts a move
        self._news: deque[tuple[Inbox, int] | None] = deque()  # None: anything may have changed
        self._ended: deque[Run] = deque()
        self._held_by_fault: set[Inbox] = set()

    def activate(self, subscription: Subscription, registered: Registered) -> None:
        """Start, or take on a reloaded definition."""
        with self._lock:
            if not self.registered or self.registered.stored != registered.stored:
                self.registered = registered
            self.subscription, self.standing = subscription, Standing.ACTIVE
        self.wake_all()

    def wake(self, inbox: Inbox, inbox_id: int) -> None:
        # A listener may not come back for hours, and its news must not pile up meanwhile.
        if len(self._news) > _QUICK_LANES:
            self.wake_all()
        else:
            self._news.append((inbox, inbox_id))

    def wake_all(self) -> None:
        if None not in self._news.copy():
            self._news.append(None)

    @property
    def is_woken(self) -> bool:
        return bool(self._news)

    def end(self, run: Run, outcome: Outcome) -> None:
        """The next `advance` records it."""
        run.end(outcome)
        self._ended.append(run)

    def seconds_to_wait(self) -> float:
        """Until there is something to advance for, if no run ends and no mail comes."""
        return 0 if self._has_more else max(0, self._lanes.next_due - time.monotonic())

    @property
    def is_drained(self) -> bool:
        """Whether nothing is left that waiting would deliver."""
        return bool(self.registered) and not (
            self.running
            or self._news
            or set(self._lanes.hopeful()) - self._held_by_fault
            or self.awaits_a_roster
        )

    @property
    def awaits_a_roster(self) -> bool:
        """Whether mail waits for a roster that seems to be in mid-write."""
        return bool(self._lanes) and self._faults.may_pass("roster")

    def advance(self, journal: Journal, limits: Limits) -> Advance:
        """Record what has ended and start what is due, in one transaction."""
        if not self._lock.acquire(blocking=not journal.quick):
            raise WouldBlockError
        try:
            if not self.registered or self.standing is Standing.CLOSED:
                self._news.clear()
                return Advance([], set())
            self._take_news(journal)
            return self._advance(journal, limits if self.standing is Standing.ACTIVE else NOTHING)
        finally:
            self._lock.release()

    def _take_news(self, journal: Journal) -> None:
        assert self.registered
        news = self._news.copy()
        if journal.quick and (None in news or len(self._lanes) > _QUICK_LANES):
            raise WouldBlockError
        for _ in news:  # first, so that what changes from here on is news again
            self._news.popleft()
        try:
            if None in news:
                self._lanes.reset(reports.inboxes_with_pending(journal, self.registered.stored))
        except BaseException:
            self.wake_all()
            raise
        for item in filter(None, news):
            self._lanes.wake(*item)

    def _advance(self, journal: Journal, limits: Limits) -> Advance:
        assert self.registered
        ended, stored = list(self._ended), self.registered.stored
        for run in ended:
            if run.stored.generation == stored.generation and stored.covers(run.inbox):
                self._lanes.ended(run)
        room = limits.runs - limits.counts_running * (len(self.running) - len(ended))
        terms = Terms(
            stored, room, limits.run_size, limits.in_order, self.registered.last_seq,
            limits.backlog_only, steps=_QUICK_STEPS if journal.quick else math.inf,
        )  # fmt: skip
        wants = self._wants(limits, ended, room + _SPARE_LANES) if room >= 1 else {}
        endings = [ending for run in ended for ending in run.endings()]
        self._has_more = False
        if not (wants or endings):
            return Advance([], set())
        offers = store.finish_and_claim(journal, endings, terms, list(wants.values()))
        for run in ended:
            self._retire(run)
        started = [run for offer in offers for run in self._start(offer, wants[offer.inbox])]
        for offer in offers:
            if offer.end is Pass.SUSPECT and not offer.runs:
                left = room - len(started) if limits.counts_running else int(not started)
                started += self._start_suspect(journal, terms, wants[offer.inbox], limits, left)
        self._has_more = len(wants) >= room + _SPARE_LANES and len(started) < room
        done = (run for run in ended if run.state is State.DONE and run.subscription.mark_read)
        return Advance(started, {run.inbox for run in done})

    def _wants(self, limits: Limits, ended: list[Run], most: float) -> dict[Inbox, Want]:
        wants: dict[Inbox, Want] = {}
        for inbox, lane in self._lanes.ready():
            if len(wants) >= most:
                break
            if busy := self._busy[lane.inbox_id]:
                busy -= sum(run.inbox_id == lane.inbox_id for run in ended)
            room = limits.runs_an_inbox - limits.counts_running * busy
            if room >= 1 and (steals := self._steals(inbox, lane)) is not None:
                wants[inbox] = Want(
                    inbox, lane.inbox_id, room, lane.passed_through, lane.due, steals
                )
        return wants

    def _steals(self, inbox: Inbox, lane: Lane) -> bool | None:
        """None while the roster cannot be read."""
        assert self.registered
        try:
            steals = would_steal(self.registered.stored.selection, inbox)
        except FileError as error:
            cause = f"cannot tell whose mail Claude Code reads, so consumers wait: {error}"
            is_passing = isinstance(error, UnsettledError)
            self._faults.report("roster", inbox.team_folder, cause, at_once=not is_passing)
            lane.rest(ASK_AGAIN)
            return None
        if self.subscription.mark_read:
            self._faults.clear("roster", inbox.team_folder)
        return steals

    def _start(self, offer: Offer, want: Want) -> list[Run]:
        assert self.registered
        self._lanes.offered(offer)
        if offer.inbox not in self._lanes and not offer.runs:
            self._clear_fault(offer.inbox)
        context = want.inbox, want.inbox_id, self.subscription, self.registered.stored
        runs = [Run(claims, *context) for claims in offer.runs]
        self.running.update(runs)
        if runs:
            self._busy[want.inbox_id] += len(runs)
        return runs

    def _start_suspect(
        self, journal: Journal, terms: Terms, want: Want, limits: Limits, room: float
    ) -> list[Run]:
        """A suspect runs with no other suspect, or for a listener in a batch of its own."""
        lane, runs = self._lanes.wake(want.inbox, want.inbox_id), []
        if room < 1:
            return []
        if limits.counts_running and not self._suspects.acquire(blocking=False):
            lane.rest(ASK_AGAIN)
            lane.due[0] = lane.rewind_at  # so that `--once` waits for it
            return []
        try:
            terms = terms._replace(runs=1, run_size=1, take_suspects=True)
            (offer,) = store.finish_and_claim(journal, [], terms, [want])
            runs = self._start(offer, want)
        except (WouldBlockError, FileError):  # the others that were started must not be lost
            self.wake_all()
            lane.rest(0.01)
        finally:
            for run in runs:
                run.suspects = self._suspects if limits.counts_running else None
            if limits.counts_running and not runs:
                self._suspects.release()
        return runs

    def _retire(self, run: Run) -> None:
        self._ended.popleft()
        self.running.discard(run)
        self._busy[run.inbox_id] -= 1
        if not self._busy[run.inbox_id]:
            del self._busy[run.inbox_id]
        if run.suspects:
            run.suspects.release()
        if run.outcome.fault:
            self._held_by_fault.add(run.inbox)
            self._faults.report("handler", run.stored.label, run.outcome.reason, at_once=True)
        else:
            self._clear_fault(run.inbox)
        for notice in run.notices():
            self._faults.notices.publish(notice)

    def _clear_fault(self, inbox: Inbox) -> None:
        if inbox in self._held_by_fault:
            self._held_by_fault.remove(inbox)
            if self.registered and not self._held_by_fault:
                self._faults.clear("handler", self.registered.stored.label)

    def close(self, journal: Journal) -> Advance:
        """Record what has ended, and put back what has not without using up an attempt."""
        try:
            with self._lock:
                for run in self.running.difference(self._ended):
                    self.end(run, INTERRUPTED)
            return self.advance(journal, NOTHING)
        finally:
            self.standing = Standing.CLOSED
