"""The one way to claim and settle a subscription's mail, for the runner, `listen` and `read`.

    take ──▶ Window ──▶ finish, for each run in it ──▶ the next take records the outcomes

Recording and claiming share a transaction, which halves their number in a backlog.
"""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto

from inboxd.engine.faults import Faults
from inboxd.engine.loops import Following, Loops, clocks
from inboxd.engine.schedule import ASK_AGAIN, Lane, Lanes, Run, Window
from inboxd.journal import Journal, State, WouldBlockError, reports, store
from inboxd.journal.store import Ending, Offer, Quota, Registered, Want
from inboxd.mailbox import speakers
from inboxd.mailbox.lookup import deed_of
from inboxd.mailbox.readers import would_steal
from inboxd.runtime import cancel
from inboxd.runtime.ownership import Guard
from inboxd.values.address import Inbox
from inboxd.values.errors import FileError, JournalError, UnsettledError
from inboxd.values.outcome import INTERRUPTED, RELEASED, Outcome
from inboxd.values.subscription import Subscription

_QUICK_LANES, _QUICK_STEPS = 256, 24  # the most that is taken on without leaving the event loop
_PUT_BACK = INTERRUPTED._replace(is_unseen=True)
_SPARE_LANES = 4  # are asked beyond the room that there is, since some will have nothing


class Standing(Enum):
    NEW = auto()  # not yet in the journal, as while it stands by
    ACTIVE = auto()
    RETIRED = auto()  # a reload has dropped it; it takes nothing, unless another wants it back
    CLOSED = auto()


class Taker:
    """`take` and `close` use the journal, and run in one thread at a time, under a guard.

    The other methods are quick, and for any thread.
    """

    def __init__(
        self, subscription: Subscription, faults: Faults, loops: Loops, suspects: threading.Lock,
        state_dir: str,
    ) -> None:  # fmt: skip
        """A process runs one suspect at a time, and holds `suspects` meanwhile."""
        self.subscription = subscription
        self.standing = Standing.NEW
        self.registered: Registered | None = None
        self.backlog_only = False
        self.has_moved_timetable = False  # until the core has taken note
        self.following = Following(loops, state_dir)
        self.windows: set[Window] = set()  # those that the journal has not heard the end of
        self._faults, self._loops, self._suspects = faults, loops, suspects
        self._guard = Guard()
        self._lanes = Lanes()
        self._window_size = 1
        self._is_in_a_new_journal = False  # which has yet to hear of the windows that are open
        self._left_room = False  # the last take left room, which a second may fill
        self._busy = Counter[int]()  # windows in each inbox, by its row, which outlasts a move
        self._news: deque[tuple[Inbox, int] | None] = deque()  # None: anything may have changed
        self._finishing = threading.Lock()  # for the state of each window, and for the next two
        self._closed: list[Window] = []
        self._reserved: set[Window] = set()
        self._held_by_fault: set[Inbox] = set()
        self._consumed: set[Inbox] = set()

    def activate(self, subscription: Subscription, registered: Registered) -> None:
        """Start, or take on a reloaded definition."""
        with self._guard:
            if not self.registered or self.registered.stored != registered.stored:
                if self.registered and _row_of(self.registered) != _row_of(registered):
                    self._is_in_a_new_journal = True
                self.registered = registered
            if subscription.handler is not self.subscription.handler:
                self._window_size = 1  # the new handler may be slow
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
    def is_open(self) -> bool:
        return self.standing is not Standing.CLOSED

    @property
    def is_woken(self) -> bool:
        return bool(self._news)

    def seconds_to_wait(self, has_room: bool = True) -> float:
        """Until there is something to take or to record, if no run ends and no mail comes."""
        due = min((window.commit_at for window in self._reserved.copy()), default=math.inf)
        if has_room:
            due = 0 if self._left_room else min(due, self._lanes.next_due)
        return 0 if self._closed else max(0, due - time.monotonic())

    @property
    def is_drained(self) -> bool:
        """Whether nothing is left that waiting would deliver."""
        return bool(self.registered) and not (
            self.windows
            or self._news
            or set(self._lanes.hopeful()) - self._held_by_fault
            or self.awaits_a_roster
        )

    @property
    def awaits_a_roster(self) -> bool:
        """Whether mail waits for a roster that seems to be in mid-write."""
        return bool(self._lanes) and self._faults.may_pass("roster")

    def finish(self, window: Window, outcome: Outcome) -> None:
        """End the window's run, if it has one. `window.run` is then the next, or None."""
        objection: Outcome | None = outcome
        while objection:
            with self._finishing:
                if not (run := window.run):
                    return
                window.finish(objection, time.monotonic())
                if not (next_run := window.run):
                    self._closed.append(window)
            if run.has_sent:
                self._loops.has_sent(window, run)
            objection = self._loops.objection(window, next_run) if next_run else None

    def take(self, journal: Journal, most: float = math.inf) -> list[Window]:
        """Record what has ended, and open up to `most` windows.

        With a quick journal this raises WouldBlockError rather than take long.
        """
        if not self._guard.acquire(wait=not journal.quick):
            raise WouldBlockError
        try:
            if not self.registered or self.standing is Standing.CLOSED:
                self._news.clear()
                return []
            if self._is_in_a_new_journal:
                self._carry_over(journal)
            self._follow_news(journal)
            most = most if self.standing is Standing.ACTIVE else 0
            opened = self._settle_and_claim(journal, most)
            while not (admitted := self._less_loops(opened)) and opened and not journal.quick:
                opened = self._settle_and_claim(journal, most)
            if len(admitted) < len(opened):
                # Raising would lose the admitted windows, and the next take records these anyway.
                with cancel.shielded(), suppress(WouldBlockError, JournalError):
                    self._settle_and_claim(journal.within(0), 0)
                self._left_room = True
            return admitted
        finally:
            self._guard.release()

    def record_handover(self, journal: Journal, window: Window) -> bool:
        """Have the journal count a staged run as had. False if any of it was taken back first."""
        if self._is_in_a_new_journal or not (run := window.run):
            return False
        return store.begin(journal, window.stored, [each.seq for each in run.claims if each.seq])

    def hand_over(self, window: Window) -> bool:
        """Call this as the handler gets the window's run. If it is False, the handler must not."""
        with self._finishing:
            return window.hand_over(time.monotonic())

    def release_withdrawn(
        self, journal: Journal, windows: Sequence[Window], *, begins: bool
    ) -> list[Window]:
        """Let go of those whose mail was read, dropped or revoked meanwhile, and return them.

        With `begins`, the others count as had, and can no longer be unsent.
        """
        if not self.registered:
            return []
        by_seq = self._by_seq(windows)
        seqs = store.withdrawn(journal, self.registered.stored, list(by_seq), begins=begins)
        for window in (gone := [by_seq[seq] for seq in sorted(seqs)]):
            self.finish(window, RELEASED)
        for window in windows if begins else ():
            self.hand_over(window)
        return gone

    def count_as_unseen(self, journal: Journal, windows: Sequence[Window]) -> None:
        runs = {seq: each.run for seq, each in self._by_seq(windows).items() if each.run}
        for run in runs.values():
            run.is_handed_over = False
        if self.registered:
            seqs = [seq for seq, run in runs.items() if run.unseen]
            store.count_as_unseen(journal, self.registered.stored, seqs)

    def note_progress(self, journal: Journal, windows: Sequence[Window], note: str) -> None:
        if self.registered:
            store.note_progress(journal, self.registered.stored, list(self._by_seq(windows)), note)

    def note_busy(self, journal: Journal, is_busy: bool) -> None:
        if self.registered:
            store.note_busy(journal, self.registered.stored, is_busy)

    def slowed(self, journal: Journal, windows: Sequence[Window]) -> list[Window]:
        seqs = store.slowed(journal, self.registered.stored) if self.registered else set()
        return [window for seq, window in self._by_seq(windows).items() if seq in seqs]

    def _by_seq(self, windows: Sequence[Window]) -> dict[int, Window]:
        """A listener's open windows. None while their row numbers are those of an old journal."""
        current = () if self._is_in_a_new_journal else windows
        return {each.run.claims[0].seq: each for each in current if each.run}

    def take_consumed(self) -> list[Inbox]:
        """The inboxes in which read flags have become owed since the last call."""
        inboxes = list(self._consumed)
        self._consumed.difference_update(inboxes)
        return inboxes

    def _less_loops(self, opened: list[Window]) -> list[Window]:
        """Put back what a loop must not have yet. What is behind that goes back too, for order."""
        slowed: set[Inbox] = set()
        if opened:
            self.following.count_sends()
        for window in opened:
            assert window.run
            is_behind = window.inbox in slowed and not window.subscription.unordered
            if outcome := _PUT_BACK if is_behind else self._loops.objection(window, window.run):
                self.finish(window, outcome)
                if outcome.kind == "held":
                    slowed.add(window.inbox)
        return [window for window in opened if window.run]

    def _carry_over(self, journal: Journal) -> None:
        """Otherwise the new journal would hand out again what a handler still has."""
        assert self.registered
        if journal.quick:
            raise WouldBlockError
        stored = self.registered.stored
        with self._finishing:
            runs = {window: window.runs() for window in self.windows}
        events = [event for each in runs.values() for run in each for event in run.events]
        unseen = {claim.event.id for w in runs if w.is_staged and w.run for claim in w.run.unseen}
        rows = store.reclaim(journal, stored, events, unseen)
        for window, its_runs in runs.items():
            window.stored, window.inbox_id = stored, 0
            for run in its_runs:
                seqs = [rows.get(event.id, (0, 0)) for event in run.events]
                run.claims = [
                    c._replace(seq=seq) for c, (seq, _) in zip(run.claims, seqs, strict=True)
                ]
                window.inbox_id = max(window.inbox_id, *(inbox_id for _, inbox_id in seqs))
        self._busy = Counter(window.inbox_id for window in runs)
        self._lanes, self._is_in_a_new_journal = Lanes(), False
        self.wake_all()

    @property
    def has_news_for_the_journal(self) -> bool:
        return bool(self._closed or self._is_in_a_new_journal)

    def _follow_news(self, journal: Journal) -> None:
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

    def _settle_and_claim(self, journal: Journal, most: float) -> list[Window]:
        self._guard.assert_held()
        assert self.registered
        (now, epoch), stored = clocks(), self.registered.stored
        closed, slow, ended = self._unrecorded(now)
        if journal.quick and sum(map(len, ended.values())) > _QUICK_STEPS:
            raise WouldBlockError
        for window, runs in ended.items():
            if window.inbox_id and stored.covers(window.inbox):
                self._lanes.ended(window, runs)
        endings = [each.ending_of(run, epoch) for each, runs in ended.items() for run in runs]
        endings += (_as_begun(window.ending_of(run, epoch)) for window, run in slow.items())
        quota = self._quota(most, closed, slow, journal.quick)
        wants = self._wants(closed, quota.windows + _SPARE_LANES, now) if quota.windows >= 1 else {}
        self._left_room = False
        if not (wants or endings or closed):
            return []
        offers = store.settle_and_claim(journal, endings, quota, list(wants.values()))
        self._window_size = quota.window_size if quota.reserves else 1
        opened = [window for offer in offers for window in self._open(offer, wants[offer.inbox])]
        self._forget(closed, slow, ended, epoch)
        for offer in offers:
            self.has_moved_timetable |= offer.has_moved_timetable
            if offer.stopped_at_suspect and not offer.windows:
                has_room = len(opened) < (quota.windows if self.subscription.handler else 1)
                if has_room:
                    opened += self._open_suspect(journal, quota, wants[offer.inbox])
        asked_only_some = len(wants) >= quota.windows + _SPARE_LANES
        self._left_room = asked_only_some and len(opened) < quota.windows
        return opened

    def _unrecorded(
        self, now: float
    ) -> tuple[list[Window], dict[Window, Run], dict[Window, list[Run]]]:
        """The closed windows, the slow ones with the run under way, and the ended runs of both."""
        with self._finishing:
            closed = list(self._closed)
            slow = {w: w.run for w in self._reserved if w.run and w.commit_at <= now}
            for window in slow:
                window.release_the_rest()
            return closed, slow, {window: list(window.ended) for window in (*closed, *slow)}

    def _quota(
        self, most: float, closed: list[Window], slow: dict[Window, Run], is_quick: bool
    ) -> Quota:
        """A listener's mail is handed over, so however much of it is out, more may follow."""
        assert self.registered
        terms, size = self.subscription, self.subscription.batch or 1
        if reserves := bool(terms.handler and not (terms.batch or terms.staged)):
            sizes = [window.next_size(self._window_size) for window in closed]
            size = 1 if slow else min(sizes, default=self._window_size)
        if terms.handler:
            most = min(most, terms.concurrency - (len(self.windows) - len(closed)))
        return Quota(
            self.registered.stored, most, size, reserves, not terms.unordered,
            self.registered.last_seq, self.backlog_only,
            is_staged=terms.stages_claims, has_one_sender=bool(terms.batch and terms.reply),
            steps=_QUICK_STEPS if is_quick else math.inf,
        )  # fmt: skip

    def _wants(self, closed: list[Window], most: float, now: float) -> dict[Inbox, Want]:
        wants: dict[Inbox, Want] = {}
        one_at_a_time = self.subscription.handler and not self.subscription.unordered
        freed = {window.inbox_id for window in closed}
        for inbox, lane in self._lanes.ready(now):
            if len(wants) >= most:
                break
            if one_at_a_time and self._busy[lane.inbox_id] > (lane.inbox_id in freed):
                continue
            if (steals := self._steals(inbox, lane, now)) is not None:
                room = 1 if one_at_a_time else math.inf
                wants[inbox] = Want(
                    inbox, lane.inbox_id, room, lane.passed_through, lane.due, steals
                )
        return wants

    def _steals(self, inbox: Inbox, lane: Lane, now: float) -> bool | None:
        """None while the roster cannot be read, or while we may not act for that member."""
        assert self.registered
        if not self._may_act_for(inbox):
            lane.rest_until(now + ASK_AGAIN)
            return None
        try:
            steals = would_steal(self.registered.stored.selection, inbox)
        except FileError as error:
            cause = f"cannot tell whose mail Claude Code reads, so consumers wait: {error}"
            is_passing = isinstance(error, UnsettledError)
            self._faults.report("roster", inbox.team_folder, cause, at_once=not is_passing)
            lane.rest_until(now + ASK_AGAIN)
            return None
        if self.subscription.mark_read:
            self._faults.clear("roster", inbox.team_folder)
        return steals

    def _may_act_for(self, inbox: Inbox) -> bool:
        """A member may become a person or an agent after a subscription inside an agent began."""
        if deed := deed_of(self.subscription):
            try:
                speakers.require(deed, inbox)
            except speakers.NotYoursError as error:
                self._faults.report("speaker", inbox.path, str(error), at_once=True)
                return False
            self._faults.clear("speaker", inbox.path)
        return True

    def _open(self, offer: Offer, want: Want) -> list[Window]:
        assert self.registered
        self._lanes.offered(offer, now := time.monotonic())
        if not offer.windows:
            if offer.inbox not in self._lanes:
                self._clear_fault(offer.inbox)
            return []
        stored = self.registered.stored
        opened = [Window(claims, want, self.subscription, stored, now) for claims in offer.windows]
        self.windows.update(opened)
        self._busy[want.inbox_id] += len(opened)
        with self._finishing:
            self._reserved.update(window for window in opened if window.is_reserved)
        return opened

    def _open_suspect(self, journal: Journal, quota: Quota, want: Want) -> list[Window]:
        """A suspect runs with no other suspect, or for a listener in a batch of its own."""
        lane, opened = self._lanes.wake(want.inbox, want.inbox_id), []
        runs_here = bool(self.subscription.handler)
        if runs_here and not self._suspects.acquire(blocking=False):
            lane.rest_until(time.monotonic() + ASK_AGAIN)
            lane.due[0] = lane.rewind_at  # so that `--once` waits for it
            return []
        try:
            quota = quota._replace(windows=1, window_size=1, takes_suspects=True)
            with cancel.shielded():
                (offer,) = store.settle_and_claim(journal.within(ASK_AGAIN), [], quota, [want])
            opened = self._open(offer, want)
        except (WouldBlockError, FileError):  # raising would lose the windows that were opened
            self.wake_all()
            lane.rest_until(time.monotonic() + 0.01)
        finally:
            for window in opened:
                window.has_suspect = runs_here
            if runs_here and not opened:
                self._suspects.release()
        return opened

    def _forget(
        self, closed: list[Window], slow: dict[Window, Run], ended: dict[Window, list[Run]],
        epoch: float,
    ) -> None:  # fmt: skip
        """Forget the windows and runs that the journal has now recorded."""
        with self._finishing:
            del self._closed[: len(closed)]
            self._reserved.difference_update(ended)
            for window in slow:
                window.is_reserved = False
                del window.ended[: len(ended[window])]
        self.windows.difference_update(closed)
        self._busy -= Counter(window.inbox_id for window in closed)
        for window, runs in ended.items():
            if window.has_suspect:
                self._suspects.release()
            for run in runs:
                if run.outcome.fault:
                    self._held_by_fault.add(window.inbox)
                    label, cause = window.stored.label, run.outcome.reason
                    self._faults.report("handler", label, cause, at_once=True)
                elif self._held_by_fault and run.started is not None:
                    self._clear_fault(window.inbox)
                if run.state is State.DONE and window.subscription.mark_read:
                    self._consumed.add(window.inbox)
                for notice in window.notices_of(run, epoch):
                    self._faults.notices.publish(notice)

    def _clear_fault(self, inbox: Inbox) -> None:
        if inbox in self._held_by_fault:
            self._held_by_fault.remove(inbox)
            if self.registered and not self._held_by_fault:
                self._faults.clear("handler", self.registered.stored.label)

    def close(self, journal: Journal) -> None:
        """Record what has ended, and put back what has not without using up an attempt."""
        with cancel.shielded(), self._guard:
            try:
                for window in self.windows:
                    self.finish(window, INTERRUPTED)
                self.take(journal, 0)
            finally:
                self.standing = Standing.CLOSED


def _row_of(registered: Registered) -> tuple[int, int]:
    return registered.stored.generation, registered.stored.id


def _as_begun(ending: Ending) -> Ending:
    """A reserved run that proves slow becomes an attempt, as `status` and a crash then see it."""
    return ending._replace(state=State.RUNNING, unseen=())
