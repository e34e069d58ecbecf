"""How an attempt ends, and the shape of a handler."""

from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple

from inboxd.values.event import Event

OUTPUT_TAIL = 4096


class Outcome(NamedTuple):
    """`held` puts the delivery back and uses up no attempt; `rejected` makes it dead at once."""

    kind: Literal["done", "failed", "rejected", "held"]
    reason: str = ""  # goes to the log, so it never holds message text
    output: str = ""  # goes to the journal alone
    exit_status: int | None = None
    after: float | None = None  # seconds to the next attempt, in place of the backoff
    fault: bool = False  # held until a person mends something


DONE = Outcome("done")
INTERRUPTED = Outcome("held")

Handler = Callable[[Event], Awaitable[Outcome]]
