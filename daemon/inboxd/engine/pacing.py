"""Slowing loops: mail that keeps coming back to a handler because of what that handler sends.

A handler takes a turn when it sends in answer to a message that its own earlier send may have
caused: one in the same thread, with more hops. Other programs pass on neither, so a message of
theirs counts if it came since the handler last sent in answer to that sender. Turns are limited.
Backlogs, pipelines and handlers that send nothing take none.
"""

import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import TypeVar

from inboxd.engine.run import Run
from inboxd.values.keys import is_from_another_program
from inboxd.values.lineage import Origin
from inboxd.values.notices import Notices, RateLimited
from inboxd.values.outcome import Outcome
from inboxd.values.text import one_line

K = TypeVar("K")
V = TypeVar("V")
_MOST_REMEMBERED = 4096


@dataclass(slots=True)
class _Chain:
    """One handler's part in what may be a loop."""

    turns_left: float
    counted_at: float
    hops: int  # of the first message that it sent in answer to
    handled_at: float  # the last such; by the wall clock, to compare with a message's `seen_at`


def _remember(recent: OrderedDict[K, V], key: K, value: V) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _MOST_REMEMBERED:
        recent.popitem(last=False)


class Pacer:
    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._chains = OrderedDict[tuple[int, int, object], _Chain]()
        self._warned = OrderedDict[object, None]()

    def objection(self, run: Run, origin: Origin) -> Outcome | None:
        """The outcome to give in place of running the handler, if it must not run now."""
        limit, most_hops = run.subscription.rate_limit, run.subscription.max_hops
        if most_hops is not None and origin.hops > most_hops:
            cause = f"it has come through {origin.hops} handlers, and max_hops is {most_hops}"
            return Outcome("rejected", cause)
        if not (limit and self._chains):
            return None
        key = _key(run, origin)
        if not (chain := self._chains.get(key)) or not _is_turn(chain, run, origin):
            return None
        now = time.monotonic()
        regained, chain.counted_at = (now - chain.counted_at) * limit / 60, now
        chain.turns_left = left = min(limit, chain.turns_left + regained)
        if left >= 1:
            return None
        if key[2] not in self._warned:  # every handler in the loop has the same one
            event = run.events[-1]
            who = run.stored.label, event.team, event.member, one_line(event.sender, 200)
            self._notices.publish(RateLimited(*who, limit))
        _remember(self._warned, key[2], None)
        return Outcome("held", "slowed as part of a loop", after=(1 - left) * 60 / limit)

    def has_sent(self, run: Run, origin: Origin) -> None:
        now, key = time.monotonic(), _key(run, origin)
        handled_at = time.time() - (now - run.started)
        if not (chain := self._chains.get(key)):
            chain = _Chain(run.subscription.rate_limit, now, origin.hops, handled_at)
        elif _is_turn(chain, run, origin):
            chain.turns_left, chain.handled_at = chain.turns_left - 1, handled_at
        _remember(self._chains, key, chain)


def _key(run: Run, origin: Origin) -> tuple[int, int, object]:
    event = run.claims[-1].event
    if is_from_another_program(event):
        return run.stored.id, run.inbox_id, (event.team, frozenset((event.member, event.sender)))
    return run.stored.id, run.inbox_id, origin.thread


def _is_turn(chain: _Chain, run: Run, origin: Origin) -> bool:
    last = run.claims[-1]
    if is_from_another_program(last.event):
        was_clock_set_back = time.time() < chain.handled_at
        return last.seen_at > chain.handled_at or was_clock_set_back
    return origin.hops > chain.hops
