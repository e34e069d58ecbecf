"""A subscription: which mail it takes, and on what terms."""

import hashlib
import random
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from inboxd.values.address import EVERYONE, Address, Scope, name_matches
from inboxd.values.event import PLAIN, Event
from inboxd.values.outcome import Handler
from inboxd.values.times import moment_of

BACKOFF_CAP = 300.0
JITTER = 0.1


@dataclass(frozen=True)
class Filter:
    types: tuple[str, ...] = ()
    skip_types: tuple[str, ...] = ()
    senders: tuple[str, ...] = ()
    kind: str | None = None

    def __bool__(self) -> bool:
        return bool(self.types or self.skip_types or self.senders or self.kind)

    def objection(self, event: Event) -> str | None:
        """The name of the option that keeps `event` out, if one does."""
        if self.types and not _any_matches(event.type, self.types):
            return "types"
        if _any_matches(event.type, self.skip_types):
            return "skip_types"
        if self.senders and not _any_matches(event.sender, self.senders):
            return "senders"
        if self.kind and (self.kind == "plain") != (event.type == PLAIN):
            return "kind"
        return None


def _any_matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(name_matches(name, pattern) for pattern in patterns)


def is_since(cutoff: float, dated: float, seen_at: float) -> bool:
    """Whether a message passes `since`. One that is dated ahead counts from when it was seen."""
    return min(dated, seen_at) >= cutoff


class Selection(NamedTuple):
    """Which mail a subscription takes. Any process can queue mail for it from this alone."""

    scope: Scope = Scope((), ())
    filter: Filter = Filter()
    mark_read: bool = False
    force: bool = False


@dataclass(frozen=True)
class Subscription:
    """subscription_options.py explains the fields that a user can set."""

    inboxes: tuple[Address, ...] = (EVERYONE,)
    filter: Filter = field(default_factory=Filter)
    name: str | None = None
    action: str = "callback"  # a word for people; never a command line or a URL
    handler: Handler | None = field(default=None, repr=False)  # None if its owner fetches the mail
    handler_id: str = ""  # the same after a restart, for an observer that has no name
    since: float | None = None
    mark_read: bool = False
    force: bool = False
    join: bool = False
    attempts: int = 8
    backoff: float = 1.0
    timeout: float | None = None
    concurrency: int = 8
    rate_limit: int = 100
    max_hops: int | None = None
    reply: bool = False
    batch: int | None = None
    unordered: bool = False
    standby: bool = False

    def selection(self, roots: tuple[str, ...]) -> Selection:
        return Selection(Scope(roots, self.inboxes), self.filter, self.mark_read, self.force)

    def handled_by(self, handler: Handler, description: object) -> "Subscription":
        digest = hashlib.sha256(ascii(description).encode()).hexdigest()
        return replace(self, handler=handler, handler_id=f"#{digest[:16]}")

    def cutoff(self, now: float) -> float:
        return 0 if self.since is None else moment_of(self.since, now)

    def delay_after(self, attempt: int) -> float:
        """Seconds from a failed attempt to the next."""
        doubled = self.backoff * 2.0 ** min(attempt - 1, 64)
        jittered = doubled * random.uniform(1, 1 + JITTER)
        return min(jittered, max(BACKOFF_CAP, self.backoff))
