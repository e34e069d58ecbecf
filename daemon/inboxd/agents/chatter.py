"""Slowing chatter: a thread in which an agent does nothing but answer mail.

A model is too slow ever to meet a limit of turns a minute, so its turns are counted instead. This
decides, is given the time, and does no input or output.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable

from inboxd import Event
from inboxd.values.event import QUIET

FREE_TURNS = 20
FIRST_WAIT = 15.0
_MOST_THREADS = 4096


class Chatter:
    def __init__(self) -> None:
        self.held: list[Event] = []
        self._turns = Counter[str]()  # by thread, since the agent last did some work in it
        self._due: dict[str, float] = {}  # for each thread that has mail held
        self._threads: set[str] = set()  # those of the mail that this turn was given

    def holds(self, event: Event, now: float) -> bool:
        """Take this new message, if it has to wait."""
        extra_turns = self._turns[event.thread] - FREE_TURNS
        if event.priority == QUIET or (extra_turns < 0 and event.thread not in self._due):
            return False
        self._due.setdefault(event.thread, now + FIRST_WAIT * 2 ** min(extra_turns, 30))
        self.held.append(event)
        return True

    def saw_handover(self, events: Iterable[Event]) -> None:
        threads = {event.thread for event in events if event.priority != QUIET}
        self._threads |= threads
        self._turns.update(threads)
        if len(self._turns) > _MOST_THREADS:
            self._turns = Counter(dict(self._turns.most_common(_MOST_THREADS // 2)))

    def saw_work(self) -> None:
        """The agent has used a tool that is not ours."""
        for thread in self._threads:
            del self._turns[thread]

    def saw_turn_end(self) -> None:
        self._threads = set()

    def saw_person(self) -> None:
        self._turns.clear()
        self._due = dict.fromkeys(self._due, 0)

    def end_wait(self, events: Iterable[Event]) -> None:
        self._due |= {event.thread: 0 for event in events if event.thread in self._due}

    def withdraw(self, ids: Container[str]) -> None:
        self.held = [event for event in self.held if event.id not in ids]

    @property
    def next_due(self) -> float:
        return min(self._due.values(), default=math.inf)

    def take_due(self, now: float) -> list[Event]:
        self._due = {thread: due for thread, due in self._due.items() if due > now}
        due = [event for event in self.held if event.thread not in self._due]
        self.held = [event for event in self.held if event.thread in self._due]
        return due
