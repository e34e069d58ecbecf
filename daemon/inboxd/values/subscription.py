"""A subscription: which mail it takes, and on what terms."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from inboxd.values import options
from inboxd.values.address import EVERYONE, Address, Inbox, name_matches, require_our_name
from inboxd.values.errors import UsageError
from inboxd.values.event import PLAIN, Event
from inboxd.values.outcome import Handler
from inboxd.values.text import printable
from inboxd.values.times import parse_duration, parse_since

BACKOFF_CAP = 300.0
JITTER = 0.1


class FilterOptions(TypedDict, total=False):
    types: str | Sequence[str] | None
    skip_types: str | Sequence[str] | None
    senders: str | Sequence[str] | None
    kind: str | None
    since: str | float | None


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


@dataclass(frozen=True)
class Subscription:
    inboxes: tuple[Address, ...] = (EVERYONE,)
    filter: Filter = field(default_factory=Filter)
    name: str | None = None
    action: str = "callback"  # a word for people; never a command line or a URL
    handler: Handler | None = field(default=None, repr=False)  # None if its owner fetches the mail
    since: float | None = None
    mark_read: bool = False
    force: bool = False
    join: bool = False
    attempts: int = 8
    backoff: float = 1.0
    timeout: float | None = None
    concurrency: int = 8
    rate_limit: int = 100

    def covers(self, inbox: Inbox) -> bool:
        return any(address.matches(inbox) for address in self.inboxes)

    def delay_after(self, attempt: int) -> float:
        """Seconds from a failed attempt to the next."""
        doubled = self.backoff * 2.0 ** min(attempt - 1, 64)
        jittered = doubled * random.uniform(1, 1 + JITTER)
        return min(jittered, max(BACKOFF_CAP, self.backoff))


def _kind(value: object) -> str:
    if (kind := str(value).strip().lower()) not in ("plain", "protocol"):
        raise UsageError(f"{value!r} is neither plain nor protocol")
    return kind


def _name(value: object) -> str:
    name = options.string(value)
    if printable(name) != name or "\n" in name or len(name) > 128:
        raise UsageError(f"{name!r} is not a name: use up to 128 printable characters")
    return name


FILTER_PARSERS: dict[str, options.Parser] = {
    "types": options.strings,
    "skip_types": options.strings,
    "senders": options.strings,
    "kind": _kind,
}
PARSERS: dict[str, options.Parser] = {
    **FILTER_PARSERS,
    "inboxes": lambda value: tuple(Address.parse(text.strip()) for text in options.strings(value)),
    "name": _name,
    "since": parse_since,
    "mark_read": options.boolean,
    "force": options.boolean,
    "join": options.boolean,
    "attempts": options.whole_number(1),
    "backoff": parse_duration,
    "timeout": options.positive_duration,
    "concurrency": options.whole_number(1),
    "rate_limit": options.whole_number(0),
}


def make_subscription(action: str, given: Mapping[str, Any]) -> Subscription:
    parsed = options.parse_options(given, PARSERS)
    if not parsed.get("inboxes"):
        if parsed.get("mark_read") or parsed.get("join"):
            key = "mark_read" if parsed.get("mark_read") else "join"
            raise UsageError(f"{key} needs an explicit address, such as worker-1@demo")
        parsed["inboxes"] = (EVERYONE,)
    if parsed.get("join"):
        for address in parsed["inboxes"]:
            try:
                require_our_name(address.member)
            except UsageError as error:
                raise UsageError(f"join: {error}") from None
    filter_ = Filter(**{key: parsed.pop(key) for key in FILTER_PARSERS if key in parsed})
    return Subscription(filter=filter_, action=action, **parsed)
