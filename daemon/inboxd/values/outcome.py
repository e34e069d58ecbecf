"""How an attempt ends, and the shape of a handler."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from inboxd.values.event import PLAIN, Event, is_auto_reply
from inboxd.values.lineage import Origin


class Outcome(NamedTuple):
    """`rejected` makes the delivery dead at once. `held` puts it back and uses up no attempt.

    `released` does too, and lets any other consumer take it. `left` ends the delivery, and leaves
    its message unread.
    """

    kind: Literal["done", "failed", "rejected", "held", "released", "left"]
    reason: str = ""  # goes to the log, so it never holds message text
    output: str = ""  # goes to the journal alone
    exit_status: int | None = None
    after: float | None = None  # seconds to the next attempt, in place of the backoff
    fault: bool = False  # held until a person mends something
    answer: str = ""  # of a success, for the `reply` option
    is_unseen: bool = False  # the handler was not given the mail, so it can still be unsent


SLOWED = "slowed as part of a loop"  # the note of such a delivery, by which `status` knows it
DONE = Outcome("done")
INTERRUPTED = Outcome("held")
RELEASED = Outcome("released")
LEFT = Outcome("left", is_unseen=True)


def may_be_answered(event: Event) -> bool:
    """Words are no answer to a protocol message, and two workers must not talk for ever."""
    return event.type in (PLAIN, "task_assignment") and not is_auto_reply(event)


class Staging(Protocol):
    """What the handler of a `staged` subscription does before and while it uses its mail."""

    async def quiet_mail(self) -> list[Event]:
        """The unread quiet mail of that inbox which it has left or not yet had, oldest first."""

    async def begin(self, quiet: Sequence[Event]) -> list[Event]:
        """Claim `quiet` too. Returns what counts as had from now on, with the job's mail last.

        If that was taken back meanwhile, it returns none, and the handler returns RELEASED.
        """

    async def mark_quiet_read(self) -> None:
        """Without this, the quiet mail is left again when the handler returns."""

    async def until_urgent(self) -> None:
        """Return once urgent mail has come for that inbox."""

    async def until_closed(self) -> None:
        """Return once the job's mail is a task that its sender has closed."""


@dataclass(slots=True)
class Job:
    """What one call of a handler is given."""

    events: Sequence[Event]
    origin: Origin
    deadline: float | None = None  # on the monotonic clock; the runner cancels the handler then
    output: str = ""  # a handler keeps its output here, so that it outlasts a cancellation
    staging: Staging | None = None

    @property
    def event(self) -> Event:
        return self.events[-1]


class BlockingHandler(ABC):
    """A handler that needs a thread. The runner gives it a whole window in one."""

    @abstractmethod
    def call(self, job: Job) -> Outcome | Awaitable[Outcome]:
        """In the caller's thread. An awaitable result is for the event loop to finish."""


# A handler needs no timeout and no catch-all of its own, since engine/runner.py has both.
Handler = Callable[[Job], Awaitable[Outcome]] | BlockingHandler


class ResidentHandler(ABC):
    """A handler that keeps processes between its calls."""

    @abstractmethod
    async def __call__(self, job: Job) -> Outcome: ...

    @abstractmethod
    async def open(self) -> None:
        """The runner calls this once, when the subscription has begun to take mail."""

    @abstractmethod
    async def close(self) -> None:
        """The runner calls this once no call is under way, at a stop or after a reload."""

    @abstractmethod
    def mistake(self, roots: Sequence[str]) -> str | None:
        """A key of its hook that names a member who is not there."""

    @abstractmethod
    def obstacle(self, *, tries_it: bool = False) -> str | None:
        """What would hold its mail, and the mend. With `tries_it`, finding out may take long."""
