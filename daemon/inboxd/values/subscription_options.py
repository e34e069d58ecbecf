"""The options of a subscription. Flags, config keys and Python arguments all come from here."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypedDict

from inboxd.values import options
from inboxd.values.address import EVERYONE, Address, require_our_name
from inboxd.values.errors import UsageError
from inboxd.values.options import Option, boolean, strings, whole_number
from inboxd.values.subscription import Filter, Subscription
from inboxd.values.text import printable
from inboxd.values.times import parse_duration, parse_since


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


class SubscriptionOptions(FilterOptions, total=False):
    name: Annotated[
        str | None, Option(_name, "NAME", "Be durable: resume where this name stopped.")
    ]
    mark_read: Annotated[bool, Option(boolean, None, "Mark each message read once it is handled.")]
    force: Annotated[bool, Option(boolean, None, "Consume even if Claude Code runs the member.")]
    join: Annotated[bool, Option(boolean, None, "Join each matching team as it appears.")]
    attempts: Annotated[
        int, Option(whole_number(1), "N", "Tries before a delivery is dead. Default: 8.")
    ]
    backoff: Annotated[
        float, Option(parse_duration, "S", "The first delay, which doubles. Default: 1.")
    ]
    timeout: Annotated[
        float | None,
        Option(options.positive_duration, "S", "End a handler after this long. Default: never."),
    ]
    concurrency: Annotated[
        int,
        Option(
            whole_number(1), "N", "Handlers at once; one an inbox, unless unordered. Default: 8."
        ),
    ]
    rate_limit: Annotated[
        int, Option(whole_number(0), "N", "Turns a minute that a loop may take. Default: 100.")
    ]
    max_hops: Annotated[
        int | None,
        Option(whole_number(0), "N", "Mail that has come through more handlers is dead."),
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
    standby: Annotated[bool, Option(boolean, None, "If the name is taken, wait until it is free.")]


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
