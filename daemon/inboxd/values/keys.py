"""The keys that inboxd adds to an entry. Nothing else reads `Event.extra` by name.

Any program can write these keys, so each reader here copes with a value of any type.
"""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from inboxd.values import options
from inboxd.values.address import is_file_name
from inboxd.values.entry import Entry, own_id_of
from inboxd.values.errors import UsageError
from inboxd.values.times import (
    FURTHEST_AHEAD,
    format_timestamp,
    parse_after,
    parse_expiry,
    parse_timestamp,
    parse_zoned,
)

if TYPE_CHECKING:
    from inboxd.values.event import Event

OWN_ID = "msg_id"
FROM_TEAM = "from_team"  # the sender's team, if that is not the recipient's
THREAD = "thread"
HOPS = "hops"  # how many handlers the message has come through
ASK = "ask"  # its sender waits for an answer
REPLY_TO = "reply_to"  # the inboxd id of the message that it answers
REPLY_TO_OWN_ID = "reply_to_msg_id"
ALSO_REPLY_TO = "also_reply_to"  # the own ids of the other questions in a batch that it answers
VIA = "via"  # the machines whose bridges passed it on, since its recipient had moved
AUTO_REPLY = "auto_reply"  # the `reply` option sent it
PRIORITY = "priority"
NOT_BEFORE = "not_before"
EXPIRES_AT = "expires_at"
ERASED = "erased"  # only in the journal, in place of the text
REVOKED = "revoked"  # only in reports: `unsent` or `expired`

URGENT, QUIET = "urgent", "quiet"
MOST_HOPS = 10**9
_LONGEST_ID = 200
_COMPOSED_WITHIN = 60.0


def usable_id(value: object) -> str | None:
    """An id from another program goes on into variables and indexes, so it must be tame."""
    if isinstance(value, str) and 0 < len(value) <= _LONGEST_ID and value.isprintable():
        return value
    return None


def own_id(event: "Event") -> str | None:
    """The id in the entry itself, which is the same under any path and on any machine."""
    return usable_id(own_id_of(event.extra))


def other_team_of(event: "Event") -> str | None:
    """The sender's team, if the mail is from another."""
    team = event.extra.get(FROM_TEAM)
    return team if isinstance(team, str) and team != event.team and is_file_name(team) else None


def shown_sender(event: "Event") -> str:
    """The sender as a person or a model is shown it, which is also an address for a send back."""
    return f"{event.sender}@{team}" if (team := other_team_of(event)) else event.sender


def joins_a_thread(event: "Event") -> bool:
    return bool(event.extra.get(THREAD))


def thread_of(event: "Event") -> str:
    return usable_id(event.extra.get(THREAD)) or own_id(event) or event.id


def hops_of(event: "Event") -> int:
    hops = event.extra.get(HOPS)
    return min(max(hops, 0), MOST_HOPS) if type(hops) is int else 0


def is_ask(event: "Event") -> bool:
    return event.extra.get(ASK) is True


def is_auto_reply(event: "Event") -> bool:
    return bool(event.extra.get(AUTO_REPLY))


def is_an_answer(event: "Event") -> bool:
    return bool(event.extra.get(REPLY_TO_OWN_ID) or event.extra.get(REPLY_TO))


def answered_id(event: "Event") -> str | None:
    """The own id or else the inboxd id of the message that this one answers."""
    return usable_id(event.extra.get(REPLY_TO_OWN_ID)) or usable_id(event.extra.get(REPLY_TO))


def answered_ids(event: "Event") -> list[str]:
    """Both ids of that message. An outside agent may put either kind under either key."""
    ids = event.extra.get(REPLY_TO_OWN_ID), event.extra.get(REPLY_TO)
    return list(filter(None, map(usable_id, ids)))


def also_answered_ids(event: "Event") -> list[str]:
    others = event.extra.get(ALSO_REPLY_TO)
    return list(filter(None, map(usable_id, others))) if isinstance(others, list) else []


def priority_of(event: "Event") -> str | None:
    priority = event.extra.get(PRIORITY)
    return priority if priority in (URGENT, QUIET) else None


class Timing(NamedTuple):
    """When a message may be delivered, in epoch seconds."""

    not_before: float | None = None
    expires_at: float | None = None

    def is_early(self, now: float) -> bool:
        return self.not_before is not None and now < self.not_before

    def is_late(self, now: float) -> bool:
        return self.expires_at is not None and now >= self.expires_at


ANY_TIME = Timing()


def timing_of(event: "Event") -> Timing:
    """A time that none of our senders would write is left out, so that it can lose no mail."""
    extra = event.extra
    if NOT_BEFORE not in extra and EXPIRES_AT not in extra:
        return ANY_TIME
    sent_at = parse_timestamp(event.timestamp)
    furthest = (sent_at or time.time()) + FURTHEST_AHEAD
    not_before, expires_at = (
        moment if (moment := parse_zoned(extra.get(key))) and 0 < moment <= furthest else None
        for key in (NOT_BEFORE, EXPIRES_AT)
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


def as_entry(event: "Event") -> Entry:
    """An entry that gives this event again, with an own id by which answers still find it."""
    said = {"from": event.sender, "text": event.text, "timestamp": event.timestamp}
    summary = {"summary": event.summary} if event.summary else {}
    return said | summary | event.extra | ({} if own_id(event) else {OWN_ID: event.id})


def erased(event: "Event") -> Entry:
    """What is kept of an erased message: who sent it when, and what links it to others."""
    links = OWN_ID, FROM_TEAM, THREAD, ASK, REPLY_TO, REPLY_TO_OWN_ID
    kept = {key: event.extra[key] for key in links if key in event.extra}
    return {"from": event.sender, "text": "", "timestamp": event.timestamp, **kept, ERASED: True}


def is_erased(event: "Event") -> bool:
    return event.extra.get(ERASED) is True and not event.text


class Revocation(str):
    """The value of REVOKED. No entry can hold one, so no sender can forge it."""


def revocation_of(event: "Event") -> str | None:
    return value if isinstance(value := event.extra.get(REVOKED), Revocation) else None


def is_from_another_program(event: "Event") -> bool:
    """Our entries always have a `msg_id`. So do Claude Code's, which also have a `msgV`."""
    extra = event.extra
    return HOPS not in extra and (OWN_ID not in extra or "msgV" in extra)


def entry_type(event: "Event") -> object:
    """The entry's own `type`, where Qwen Code puts a protocol message's type."""
    return event.extra.get("type")


def for_reply_to(event: "Event") -> Entry:
    return {
        REPLY_TO: event.id,
        REPLY_TO_OWN_ID: own_id(event),
        THREAD: thread_of(event),
        HOPS: hops_of(event) or None,
    }


def for_auto_reply(answers_own_id: str, rest_of_batch: Sequence["Event"]) -> Entry:
    """One answer goes to a whole batch, so it names every `ask` in it."""
    asks = [own_id(each) for each in rest_of_batch if is_ask(each)]
    return {OWN_ID: answers_own_id, AUTO_REPLY: True, ALSO_REPLY_TO: asks or None}
