"""How an attempt ends, and the shape of a handler."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from inboxd.values.event import Event
from inboxd.values.lineage import Origin

OUTPUT_TAIL = 4096


class Outcome(NamedTuple):
    """`held` puts the delivery back and uses up no attempt; `rejected` makes it dead at once."""

    kind: Literal["done", "failed", "rejected", "held"]
    reason: str = ""  # goes to the log, so it never holds message text
    output: str = ""  # goes to the journal alone
    exit_status: int | None = None
    after: float | None = None  # seconds to the next attempt, in place of the backoff
    fault: bool = False  # held until a person mends something
    answer: str = ""  # of a success, for the `reply` option


DONE = Outcome("done")
INTERRUPTED = Outcome("held")


@dataclass(slots=True)
class Job:
    """What one call of a handler is given."""

    events: Sequence[Event]
    origin: Origin
    deadline: float | None = None  # on the monotonic clock; the runner cancels the handler then
    may_abandon: bool = False  # a cancellation must not wait for a thread that cannot be stopped
    output: str = ""  # a handler keeps its output here, so that it outlasts a cancellation

    @property
    def event(self) -> Event:
        return self.events[-1]

    @property
    def is_overdue(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline


# A handler needs no timeout and no catch-all of its own, since engine/runner.py has both.
Handler = Callable[[Job], Awaitable[Outcome]]
