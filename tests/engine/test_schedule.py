"""The engine's decisions, which are given the time: lanes, windows, flags, loops and crowds."""

import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from inboxd.engine import flags
from inboxd.engine.detect.detector import Crowd
from inboxd.engine.flags import Debts
from inboxd.engine.loops import Pacer
from inboxd.engine.schedule import ASK_AGAIN, COMMIT_AFTER, Lanes, Window, next_window_size
from inboxd.journal import State
from inboxd.journal.rows import QUEUE_START, QueueKey
from inboxd.journal.store import Claim, Offer, Want
from inboxd.mailbox.lock import LockBusyError, OpenElsewhereError
from inboxd.runtime.ownership import Guard, Home
from inboxd.testing import make_event
from inboxd.values.address import Inbox
from inboxd.values.errors import FileError
from inboxd.values.outcome import DONE, RELEASED, Outcome
from inboxd.values.subscription import Subscription
from support import texts

A, B = Inbox("/root", "demo", "a"), Inbox("/root", "demo", "b")


def window_of(count=1, now=100, extra=None, seen_at=0, **terms):
    events = [make_event(str(n), extra=extra or {}) for n in range(1, count + 1)]
    claims = [Claim(n, event, seen_at, 0, {}) for n, event in enumerate(events, 1)]
    want, stored = Want(A, 1, 1, QUEUE_START, {}, False), SimpleNamespace(id=1, label="test")
    return Window(claims, want, Subscription(**terms), stored, now)


def ready(lanes, now):
    return [inbox for inbox, _ in lanes.ready(now)]


class TestLanes:
    @pytest.fixture
    def lanes(self):
        (lanes := Lanes()).reset({A: 1, B: 2})
        assert ready(lanes, 100) == [A, B]
        return lanes

    def test_one_that_has_had_its_turn_goes_last(self, lanes):
        lanes.offered(Offer(A, QUEUE_START, has_more=True), 100)
        assert ready(lanes, 100) == [B, A]

    def test_one_that_is_dry_is_forgotten_until_it_is_woken(self, lanes):
        lanes.offered(Offer(A, QUEUE_START), 100)
        assert (A in lanes, lanes.next_due) == (False, math.inf)
        lanes.wake(A, 1)
        assert ready(lanes, 100) == [B, A]

    def test_one_that_waits_for_a_retry_rests_until_then(self, lanes):
        lanes.offered(Offer(A, QUEUE_START, waits={7: 5}), 100)
        assert (ready(lanes, 104.9), lanes.next_due, A in lanes.hopeful()) == ([B], 105, True)
        assert ready(lanes, 105) == [B, A]

    def test_what_others_claim_is_passed_over_and_then_looked_at_again(self, lanes):
        lanes.offered(Offer(A, QueueKey(0, 9), claimed_by_others=1), 100)
        assert lanes.hopeful() == [B]
        assert lanes.wake(A, 1).passed_through == (0, 9)
        assert dict(lanes.ready(100 + 2 * ASK_AGAIN))[A].passed_through == QUEUE_START

    def test_what_is_released_is_not_left_behind_what_was_passed_over(self, lanes):
        lanes.offered(Offer(A, QueueKey(0, 9), has_more=True), 100)
        (window := window_of()).finish(RELEASED, 100)
        lanes.ended(window, window.ended)
        assert dict(lanes.ready(100))[A].passed_through == QUEUE_START

    def test_an_inbox_that_moves_keeps_one_lane(self, lanes):
        lanes.wake(moved := A._replace(root="/moved"), 1)
        assert ready(lanes, 100) == [B, moved]


class TestWindows:
    @pytest.mark.parametrize(
        ("size", "successes", "seconds", "expected"),
        [
            (1, 1, 0.0001, 2), (32, 32, 0.0001, 64), (64, 64, 0, 64), (8, 8, 0.008, 5),
            (1, 1, 0.003, 1), (1, 1, 0.05, 1), (64, 3, 0.05, 1), (64, 0, 0.0001, 1),
        ],
    )  # fmt: skip
    def test_it_grows_only_while_it_fits(self, size, successes, seconds, expected):
        assert next_window_size(size, successes, seconds) == expected

    def test_its_runs_come_in_order(self):
        window, seen = window_of(3), []
        assert window.commit_at == 100 + COMMIT_AFTER
        while window.run:
            seen += texts(window.events)
            window.finish(DONE, 100)
        assert (seen, {run.state for run in window.ended}) == (["1", "2", "3"], {State.DONE})

    @pytest.mark.parametrize(("outcome", "now"), [(Outcome("failed"), 100), (DONE, 100.05)])
    def test_a_failure_or_a_slow_run_releases_the_rest_unannounced(self, outcome, now):
        (window := window_of(3)).finish(outcome, now)
        assert (window.run, [run.outcome for run in window.ended]) == (
            None, [outcome, RELEASED, RELEASED],
        )  # fmt: skip
        assert [len(window.notices_of(run, 0)) for run in window.ended] == [1, 0, 0]

    def test_a_batch_is_one_run_and_none_of_it_dies_together(self):
        window = window_of(3, batch=3)
        assert (texts(window.events), window.commit_at) == (["1", "2", "3"], math.inf)
        window.finish(Outcome("rejected"), 100)
        assert [run.state for run in window.ended] == [State.PENDING]


class TestDebts:
    def test_flags_go_in_batches_with_a_rest_that_follows_the_writes_length(self):
        debts = Debts()
        assert (debts.owe(A, 100), debts.owe(A, 100.01)) == (True, False)
        assert (debts.due(100), debts.due(100 + flags.OTHERS_FIRST)) == ([], [A])
        for started, ended, next_due in ((101, 101, 101 + flags.BATCH_EVERY), (102, 103, 107)):
            debts.begin(A)
            debts.wrote(A, {1}, started, ended)
            debts.owe(A, ended)
            assert debts.next_due == next_due
        assert debts.due(103, hurry=True) == [A]

    def test_a_flag_that_a_writer_sets_back_is_owed_again(self):
        (debts := Debts()).wrote(A, {1, 2}, 100, 100)
        assert debts.unconfirmed == [A]
        debts.found(A, {2}, False, 101)
        assert (debts.unconfirmed, debts.due(102)) == ([], [A])

    @pytest.mark.parametrize(("owed_by_then", "is_written"), [({1, 2}, True), ({2}, False)])
    def test_anothers_flags_are_written_only_if_it_does_not(self, owed_by_then, is_written):
        debts = Debts()
        debts.found(A, {1}, True, 100), debts.found(B, {1}, False, 100)
        assert (debts.due(100.1), debts.due(100 + flags.LEFT_TO_ITS_CONSUMER)) == ([], [A])
        debts.begin(A)
        assert debts.is_worth_writing(A, owed_by_then, 101) is is_written

    @pytest.mark.parametrize(("error", "longest"), [(LockBusyError(), 0.2), (FileError(), 1)])
    def test_tries_get_rarer_and_only_passing_trouble_is_waited_for(self, error, longest):
        (debts := Debts()).failed(A, error, 100)
        assert debts.next_due == 100.002
        debts.failed(A, error, 200)
        assert (debts.next_due, debts.due(200, hurry=True)) == (200 + longest, [])
        assert debts.has_hope() is isinstance(error, LockBusyError)

    def test_a_file_is_held_open_once_it_has_stayed_open_and_the_same(self):
        debts, stamp = Debts(), (1, 2, 3, 4)
        for now in (100, 100.01):
            assert not debts.is_held_open(A, stamp, now)
            debts.failed(A, OpenElsewhereError(), now)
        assert debts.is_held_open(A, stamp, 101)
        assert not debts.is_held_open(A, (1, 2, 3, 5), 101)


class TestPacer:
    def handle(self, pacer, now=100, **mail):
        """Seconds to wait. If there are none, the handler runs and sends something."""
        window = window_of(now=now, rate_limit=2, **mail)
        if not (wait := pacer.wait_for(window, window.run, now, 1000)):
            pacer.has_sent(window, window.run, now, 1000)
        return wait

    def test_a_loop_has_its_turns_at_once_and_then_regains_them_with_time(self):
        pacer = Pacer()
        waits = [self.handle(pacer, extra={"thread": "t", "hops": hops}) for hops in range(4)]
        assert waits == [0, 0, 0, 30]
        later = [self.handle(pacer, now, extra={"thread": "t", "hops": 3}) for now in (115, 130)]
        assert later == [15, 0]
        assert self.handle(pacer, 130, extra={"thread": "another", "hops": 9}) == 0

    def test_a_backlog_in_one_thread_takes_no_turns(self):
        pacer = Pacer()
        assert {self.handle(pacer, extra={"thread": "t", "hops": 1}) for _ in range(9)} == {0}

    @pytest.mark.parametrize(("seen_at", "is_slowed"), [(1099, False), (1101, True)])
    def test_another_programs_mail_counts_if_it_came_after_our_send(self, seen_at, is_slowed):
        pacer = Pacer()
        assert any(self.handle(pacer, seen_at=seen_at) for _ in range(4)) is is_slowed

    def test_each_loop_is_news_once(self):
        pacer, window = Pacer(), window_of(extra={"thread": "t", "hops": 1})
        assert [pacer.is_newly_slowed(window, window.run) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("then", ["gets work", "falls quiet"])
def test_one_of_a_crowd_stands_back_after_scanning_in_vain(then):
    crowd = Crowd()
    assert {crowd.scanned(B, (n, 0, 0, 0), 2) for n in range(9)} == {None}
    turns = [crowd.scanned(A, (n, 0, 0, 0), 5) for n in range(6)]
    assert (turns[:5], 0.05 <= turns[5] <= 0.15, crowd.standing_back) == ([None] * 5, True, {A})
    crowd.got_work() if then == "gets work" else crowd.scanned(A, (5, 0, 0, 0), 5)
    assert (crowd.standing_back, crowd.scanned(A, (6, 0, 0, 0), 5)) == (set(), None)


def test_one_of_a_large_crowd_stands_back_at_once_and_until_the_inbox_falls_quiet():
    crowd = Crowd()
    assert 0.25 <= crowd.scanned(A, (1, 0, 0, 0), 40) <= 0.75
    assert (crowd.got_work(), crowd.standing_back) == (set(), {A})
    assert (crowd.scanned(A, (1, 0, 0, 0), 40), crowd.standing_back) == (None, set())


def test_an_object_refuses_a_thread_that_does_not_own_it():
    guard, home = Guard(), Home()
    with guard, ThreadPoolExecutor(1) as other:
        with guard:
            guard.assert_held(), home.assert_here()
        for check in (guard.assert_held, home.assert_here):
            assert isinstance(other.submit(check).exception(), AssertionError)
        assert other.submit(guard.acquire, wait=False).result() is False
    with pytest.raises(AssertionError):
        guard.assert_held()
