"""What happens in the engine, as typed notices. Logs, totals and metrics subscribe to them.

No notice holds message text. Durations are seconds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar


class Notice:
    """The root of the types below. Each says under what name and level it is logged."""

    event: ClassVar[str]
    level: ClassVar[str]

    def __init_subclass__(cls, event: str = "", level: str = "info") -> None:
        cls.event, cls.level = event, level


class Notices:
    """Subscribers are called in the thread that publishes, so they must be quick."""

    def __init__(self, *subscribers: Callable[[Notice], None]) -> None:
        self._subscribers = list(subscribers)

    def subscribe(self, subscriber: Callable[[Notice], None]) -> None:
        self._subscribers.append(subscriber)

    def publish(self, notice: Notice) -> None:
        for subscriber in self._subscribers:
            subscriber(notice)


@dataclass
class Ready(Notice, event="ready"):
    roots: list[str]
    inboxes: int
    subscriptions: int
    backlog: int


@dataclass
class MessageSeen(Notice, event="message_seen"):
    id: str
    team: str
    member: str
    sender: str
    type: str
    read: bool


@dataclass
class AboutAttempt(Notice):
    subscription: str
    id: str
    team: str
    member: str
    attempt: int
    duration: float | None  # None if the attempt ended with its process


@dataclass
class Delivered(AboutAttempt, event="delivered"):
    delay: float  # from when the message was sent until this attempt began


class StillRunning(AboutAttempt, event="still_running"):
    pass


@dataclass
class DeliveryFailed(AboutAttempt, event="delivery_failed", level="warning"):
    cause: str
    retry_in: float | None


@dataclass
class DeliveryDead(AboutAttempt, event="delivery_dead", level="error"):
    cause: str


@dataclass
class WindowCutShort(Notice, event="window_cut_short", level="warning"):
    subscription: str
    count: int


@dataclass
class RateLimited(Notice, event="rate_limited", level="warning"):
    subscription: str
    team: str
    member: str
    sender: str
    rate_limit: int


@dataclass
class EntrySkipped(Notice, event="entry_skipped", level="warning"):
    file: str
    index: int
    cause: str


@dataclass
class InboxSkipped(Notice, event="inbox_skipped", level="warning"):
    subscription: str
    team: str
    member: str
    cause: str


@dataclass
class MailNotKept(Notice, event="mail_not_kept", level="error"):
    file: str
    cause: str


@dataclass
class MailUnattended(Notice, event="mail_unattended", level="warning"):
    cause: str


@dataclass
class SubscriptionWaits(Notice, event="waiting", level="warning"):
    subscription: str | None
    cause: str


@dataclass
class FaultRaised(Notice, event="fault", level="error"):
    kind: str
    file: str
    cause: str


@dataclass
class FaultCleared(Notice, event="fault_cleared"):
    kind: str
    file: str


@dataclass
class JournalSetAside(Notice, event="journal_set_aside", level="error"):
    file: str
    kept_as: str
    cause: str


@dataclass
class JournalReplaced(Notice, event="journal_replaced", level="warning"):
    file: str


@dataclass
class StandingBy(Notice, event="standing_by"):
    subscription: str


class TookOver(StandingBy, event="took_over"):
    pass


@dataclass
class Joined(Notice, event="joined"):
    team: str
    member: str


@dataclass
class Compacted(Notice, event="compacted"):
    team: str
    member: str
    moved: int
