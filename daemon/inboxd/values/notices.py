"""What happens in the engine, as typed notices. Logs, totals and metrics subscribe to them.

No notice holds message text. Durations are seconds.
"""

from collections.abc import Callable
from dataclasses import dataclass


class Notice:
    """The root of the types below."""


class Notices:
    """Subscribers are called in the thread that publishes, so they must be quick."""

    def __init__(self, *subscribers: Callable[[Notice], None]) -> None:
        self._subscribers = list(subscribers)

    def subscribe(self, subscriber: Callable[[Notice], None]) -> None:
        self._subscribers.append(subscriber)

    def publish(self, notice: Notice) -> None:
        for subscriber in self._subscribers:
            subscriber(notice)


@dataclass(frozen=True)
class Ready(Notice):
    roots: list[str]
    inboxes: int
    subscriptions: int
    backlog: int


@dataclass(frozen=True)
class MessageSeen(Notice):
    id: str
    team: str
    member: str
    sender: str
    type: str
    read: bool


@dataclass(frozen=True)
class AboutAttempt(Notice):
    subscription: str
    id: str
    team: str
    member: str
    attempt: int
    duration: float | None  # None if the attempt ended with its process


@dataclass(frozen=True)
class Delivered(AboutAttempt):
    delay: float  # from when the message was sent until this attempt began


class StillRunning(AboutAttempt):
    pass


@dataclass(frozen=True)
class DeliveryFailed(AboutAttempt):
    cause: str
    retry_in: float | None


@dataclass(frozen=True)
class DeliveryDead(AboutAttempt):
    cause: str


@dataclass(frozen=True)
class RateLimited(Notice):
    subscription: str
    team: str
    member: str
    sender: str
    rate_limit: int


@dataclass(frozen=True)
class EntrySkipped(Notice):
    file: str
    index: int
    cause: str


@dataclass(frozen=True)
class InboxSkipped(Notice):
    subscription: str
    team: str
    member: str
    cause: str


@dataclass(frozen=True)
class MailNotKept(Notice):
    file: str
    cause: str


@dataclass(frozen=True)
class MailUnattended(Notice):
    cause: str


@dataclass(frozen=True)
class FaultRaised(Notice):
    kind: str
    file: str
    cause: str


@dataclass(frozen=True)
class FaultCleared(Notice):
    kind: str
    file: str


@dataclass(frozen=True)
class JournalSetAside(Notice):
    file: str
    kept_as: str
    cause: str


@dataclass(frozen=True)
class StandingBy(Notice):
    subscription: str


class TookOver(StandingBy):
    pass


@dataclass(frozen=True)
class Joined(Notice):
    team: str
    member: str


@dataclass(frozen=True)
class Compacted(Notice):
    team: str
    member: str
    moved: int
