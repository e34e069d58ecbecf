"""Slowing loops: mail that keeps coming back to a handler because of what that handler sends.

A handler takes a turn when it sends in answer to a message that its own earlier send may have
caused: one in the same thread, with more hops. Other programs pass on neither, so a message of
theirs counts if it came since the handler last sent in answer to that sender. Turns are limited.
Backlogs, pipelines and handlers that send nothing take none.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from inboxd.engine.schedule import Run, Window
from inboxd.mailbox import receipts
from inboxd.values.event import is_from_another_program
from inboxd.values.lineage import Origin
from inboxd.values.notices import Notices, RateLimited
from inboxd.values.outcome import SLOWED, Outcome
from inboxd.values.text import one_line

K = TypeVar("K")
V = TypeVar("V")
_MOST_REMEMBERED = 4096


@dataclass(slots=True)
class _Chain:
    """One handler's part in what may be a loop."""

    turns_left: float
    counted_at: float
    hops: int  # of the first message that the handler sent in answer to
    handled_at: float  # when it began on the last such; by the wall clock, as `seen_at` is


class Pacer:
    """Counts turns. It does no input or output, and is given the time.

    `now` is on the monotonic clock, and `epoch + now` is on the wall clock.
    """

    def __init__(self) -> None:
        self._chains = OrderedDict[tuple[int, int, object], _Chain]()
        self._slowed = OrderedDict[object, None]()

    def __bool__(self) -> bool:
        return bool(self._chains)

    def wait_for(self, window: Window, run: Run, now: float, epoch: float) -> float:
        """Seconds until the handler may have this run; 0 if it may now."""
        limit, chain = window.subscription.rate_limit, self._chains.get(_chain_of(window, run))
        if not (limit and chain and _is_turn(chain, run, epoch + now)):
            return 0
        regained, chain.counted_at = (now - chain.counted_at) * limit / 60, now
        chain.turns_left = min(limit, chain.turns_left + regained)
        return max(0, (1 - chain.turns_left) * 60 / limit)

    def is_newly_slowed(self, window: Window, run: Run) -> bool:
        """True once for each loop, however many handlers are in it."""
        is_new = (loop := _chain_of(window, run)[2]) not in self._slowed
        _remember(self._slowed, loop, None)
        return is_new

    def has_sent(self, window: Window, run: Run, now: float, epoch: float) -> None:
        key, handled_at = _chain_of(window, run), epoch + (run.started or now)
        if not (chain := self._chains.get(key)):
            chain = _Chain(window.subscription.rate_limit, now, run.origin.hops, handled_at)
        elif _is_turn(chain, run, epoch + now):
            chain.turns_left, chain.handled_at = chain.turns_left - 1, handled_at
        _remember(self._chains, key, chain)


def _remember(recent: OrderedDict[K, V], key: K, value: V) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _MOST_REMEMBERED:
        recent.popitem(last=False)


def _chain_of(window: Window, run: Run) -> tuple[int, int, object]:
    event = run.events[-1]
    if is_from_another_program(event):
        pair = event.team, frozenset((event.member, event.sender))
        return window.stored.id, window.inbox_id, pair
    return window.stored.id, window.inbox_id, run.origin.thread


def _is_turn(chain: _Chain, run: Run, wall_time: float) -> bool:
    last = run.claims[-1]
    if is_from_another_program(last.event):
        was_clock_set_back = wall_time < chain.handled_at
        return last.seen_at > chain.handled_at or was_clock_set_back
    return run.origin.hops > chain.hops


class Loops:
    """One process's `Pacer`, with the clocks and the warning. For any thread."""

    def __init__(self, notices: Notices) -> None:
        self._notices, self._pacer, self._lock = notices, Pacer(), threading.Lock()

    def objection(self, window: Window, run: Run) -> Outcome | None:
        """The outcome to give in place of running the handler, if it must not run now."""
        most_hops = window.subscription.max_hops
        if most_hops is not None and (hops := run.origin.hops) > most_hops:
            cause = f"it has come through {hops} handlers, and max_hops is {most_hops}"
            return Outcome("rejected", cause, is_unseen=True)
        if not self._pacer:
            return None
        with self._lock:
            if not (wait := self._pacer.wait_for(window, run, *clocks())):
                return None
            is_news = self._pacer.is_newly_slowed(window, run)
        if is_news:
            event = run.events[-1]
            who = window.stored.label, event.team, event.member, one_line(event.sender, 200)
            self._notices.publish(RateLimited(*who, window.subscription.rate_limit))
        return Outcome("held", SLOWED, after=wait, is_unseen=True)

    def has_sent(self, window: Window, run: Run) -> None:
        with self._lock:
            self._pacer.has_sent(window, run, *clocks())


def clocks() -> tuple[float, float]:
    """The monotonic clock's time, and what to add to that for the wall clock's."""
    now = time.monotonic()
    return now, time.time() - now


class Following:
    """The mail that a listener's sends follow from. For any thread.

    A handler's turn is counted when it returns. A listener has no such moment, so its sends are
    counted when it takes more mail.
    """

    def __init__(self, loops: Loops, state_dir: str) -> None:
        self.origin: Origin | None = None
        self.receipt: str | None = None  # set once another program does the sending
        self._loops, self._state_dir = loops, state_dir
        self._uncounted: Sequence[tuple[Window, Run]] = ()
        self._lock = threading.RLock()

    def share(self, receipt: str | None) -> str:
        self.receipt = self.receipt or receipt or receipts.new_receipt(self._state_dir)
        return self.receipt

    def follow(self, windows: Sequence[Window]) -> None:
        with self._lock:
            self.count_sends()
            self._uncounted = runs = [(each, each.run) for each in windows if each.run]
            self.origin = Origin.of([run.events[0] for _, run in runs]) if runs else None
            if self.receipt:
                receipts.leave_origin(self.receipt, self.origin)

    def count_sends(self) -> None:
        with self._lock:
            from_outside = self.receipt and receipts.collect(self.receipt)
            if from_outside or (self.origin and self.origin.has_sent):
                for window, run in self._uncounted:
                    self._loops.has_sent(window, run)
                self._uncounted = ()
