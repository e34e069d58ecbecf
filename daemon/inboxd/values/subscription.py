"""A subscription: which mail it takes, and on what terms.

Its flags, config keys and Python arguments all come from the options here.
"""

import hashlib
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated, Any, NamedTuple, TypedDict

from inboxd.values import options
from inboxd.values.address import EVERYONE, Address, Scope, name_matches, require_our_name
from inboxd.values.errors import UsageError
from inboxd.values.event import PLAIN, Event, shown_sender
from inboxd.values.options import Option, boolean, strings, whole_number
from inboxd.values.outcome import Handler
from inboxd.values.text import printable
from inboxd.values.times import moment_of, parse_duration, parse_since

BACKOFF_CAP = 300.0
JITTER = 0.1


def _name(value: object) -> str:
    name = options.string(value)
    if printable(name) != name or "\n" in name or len(name) > 128:
        raise UsageError(f"{name!r} is not a name: use up to 128 printable characters")
    return name


def _addresses(value: object) -> tuple[Address, ...]:
    return tuple(Address.parse(text.strip()) for text in strings(value))


_Names = str | Sequence[str] | None


class FilterOptions(TypedDict, total=False):
    types: Annotated[_Names, Option(strings, "T", "Only these types.", "--type")]
    skip_types: Annotated[_Names, Option(strings, "T", "Not these types.", "--skip-type")]
    senders: Annotated[_Names, Option(strings, "NAME", "Only these senders.", "--from")]
    kind: Annotated[str | None, options.choice("Only this kind of message.", "plain", "protocol")]
    since: Annotated[
        str | float | None,
        Option(
            parse_since, "WHEN", "How far back to go: all, now, 2h, yesterday, 2026-12-24 or 14:30."
        ),
    ]


class ListenOptions(FilterOptions, total=False):
    name: Annotated[
        str | None, Option(_name, "NAME", "Be durable: resume where this name stopped.")
    ]
    force: Annotated[bool, Option(boolean, None, "Consume even if Claude Code runs the member.")]
    join: Annotated[bool, Option(boolean, None, "Join each matching team as it appears.")]
    attempts: Annotated[
        int, Option(whole_number(1), "N", "Tries before a delivery is dead.", default=8)
    ]
    rate_limit: Annotated[
        int, Option(whole_number(0), "N", "Turns a minute that a loop may take.", default=100)
    ]
    max_hops: Annotated[
        int | None,
        Option(whole_number(0), "N", "Mail that has come through more handlers is dead."),
    ]
    standby: Annotated[bool, Option(boolean, None, "If the name is taken, wait until it is free.")]


class SubscriptionOptions(ListenOptions, total=False):
    mark_read: Annotated[bool, Option(boolean, None, "Mark each message read once it is handled.")]
    backoff: Annotated[
        float, Option(parse_duration, "S", "The first delay, which doubles.", default=1)
    ]
    timeout: Annotated[
        float | None,
        Option(options.positive_duration, "S", "End a handler after this long. Default: never."),
    ]
    concurrency: Annotated[
        int,
        Option(
            whole_number(1), "N", "Handlers at once; one an inbox, unless unordered.", default=8
        ),
    ]
    reply: Annotated[
        bool, Option(boolean, None, "Answer with the command's output, or the returned string.")
    ]
    batch: Annotated[
        int | None,
        Option(whole_number(1), "N", "Give one run up to this many of an inbox's messages."),
    ]
    unordered: Annotated[
        bool, Option(boolean, None, "Handle several of an inbox's messages at once: a pool.")
    ]


_OPTIONS = options.options_of(SubscriptionOptions)


class Action(StrEnum):
    """The kinds of subscription that are treated apart. The journal stores these words."""

    CALLBACK = "callback"
    COMMAND = "command"
    AGENT = "agent"  # runs a coding agent with no terminal
    NOTIFY = "notify"
    TMUX = "tmux"
    LISTEN = "listen"
    SESSION = "session"  # a listener that holds the mail of a coding agent in a terminal


SESSION_PREFIX = "launch:"  # with the member's address, the name of a session's subscription


def spoken_name(label: str, *, quote: Callable[[str], str] = str) -> str:
    """A subscription's name for people. That of a coding agent is one that nobody chose."""
    member = label.removeprefix(SESSION_PREFIX)
    return quote(label) if member == label else f"the agent {member}"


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
        if self.senders and not any(
            _any_matches(name, self.senders) for name in (event.sender, shown_sender(event))
        ):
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
    """`SubscriptionOptions` explains the fields that a user can set."""

    inboxes: tuple[Address, ...] = (EVERYONE,)
    filter: Filter = field(default_factory=Filter)
    name: str | None = None
    action: str = Action.CALLBACK  # a word for people; never a command line or a URL
    handler: Handler | None = field(default=None, repr=False)  # None if its owner fetches the mail
    handler_id: str = ""  # the same after a restart, for an observer that has no name
    since: float | None = None
    mark_read: bool = False
    force: bool = False
    join: bool = False
    attempts: int = _OPTIONS["attempts"].default
    backoff: float = _OPTIONS["backoff"].default
    timeout: float | None = None
    concurrency: int = _OPTIONS["concurrency"].default
    rate_limit: int = _OPTIONS["rate_limit"].default
    max_hops: int | None = None
    reply: bool = False
    batch: int | None = None
    unordered: bool = False
    standby: bool = False
    staged: bool = False  # its listener or handler has had a message only once it says `begin`

    @property
    def stages_claims(self) -> bool:
        """False for `read` and a plain `listen`, whose caller gets the mail as it is claimed."""
        return self.staged or self.handler is not None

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


PARSERS = {**options.parsers_of(SubscriptionOptions), "inboxes": _addresses}


def make_subscription(action: str, given: Mapping[str, Any]) -> Subscription:
    parsed = options.parse_options(given, PARSERS)
    if not parsed.get("inboxes"):
        if parsed.get("mark_read") or parsed.get("join"):
            key = "mark_read" if parsed.get("mark_read") else "join"
            raise UsageError(f"{key} needs an explicit address, such as worker-1@demo")
        parsed["inboxes"] = (EVERYONE,)
    if parsed.get("standby") and not parsed.get("name"):
        raise UsageError("standby needs a name to wait for")
    if parsed.get("join"):
        for address in parsed["inboxes"]:
            try:
                require_our_name(address.member)
            except UsageError as error:
                raise UsageError(f"join: {error}") from None
    filters = {key: parsed.pop(key) for key in Filter.__dataclass_fields__ if key in parsed}
    return Subscription(filter=Filter(**filters), action=action, **parsed)
