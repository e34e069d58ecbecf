"""How a sender steers a message: its priority, and the times between which it may be delivered."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from inboxd.values import options
from inboxd.values.entry import Entry
from inboxd.values.errors import UsageError
from inboxd.values.event import EXPIRES_AT, NOT_BEFORE, PRIORITY, QUIET, URGENT, Event, times_in
from inboxd.values.times import (
    FURTHEST_AHEAD,
    format_timestamp,
    parse_after,
    parse_expiry,
    parse_timestamp,
    parse_zoned,
)

_COMPOSED_WITHIN = 60.0


class Timing(NamedTuple):
    """When a message may be delivered, in epoch seconds."""

    not_before: float | None = None
    expires_at: float | None = None

    def is_early(self, now: float) -> bool:
        return self.not_before is not None and now < self.not_before

    def is_late(self, now: float) -> bool:
        return self.expires_at is not None and now >= self.expires_at


ANY_TIME = Timing()


def timing_of(event: Event) -> Timing:
    """A time that none of our senders would write is left out, so that it can lose no mail."""
    if (given := times_in(event)) == (None, None):
        return ANY_TIME
    sent_at = parse_timestamp(event.timestamp)
    furthest = (sent_at or time.time()) + FURTHEST_AHEAD
    not_before, expires_at = (
        moment if (moment := parse_zoned(each)) and 0 < moment <= furthest else None
        for each in given
    )
    # The timestamp is set a moment after the expiry, and may pass a very short one.
    earliest = max(not_before or 0, (sent_at or 0) - _COMPOSED_WITHIN)
    return Timing(not_before, expires_at if expires_at and expires_at >= earliest else None)


def for_steering(given: Mapping[str, Any]) -> Entry:
    """The keys for a sender's options. Raises UsageError if one makes no sense."""
    now, (priority, after, expires) = time.time(), map(given.get, ("priority", "after", "expires"))
    not_before = options.parse_option("after", after, partial(parse_after, now=now))
    expires_at = options.parse_option("expires", expires, partial(parse_expiry, now=now))
    if expires_at is not None and expires_at <= (not_before or now):
        ahead_of_it = "its time to be delivered" if not_before else "it is sent"
        raise UsageError(f"expires: the message would expire before {ahead_of_it}")
    parse_priority = options.choice("", URGENT, QUIET).parse
    return {
        PRIORITY: options.parse_option("priority", priority, parse_priority),
        NOT_BEFORE: format_timestamp(not_before) if not_before and not_before > now else None,
        EXPIRES_AT: expires_at and format_timestamp(expires_at),
    }
