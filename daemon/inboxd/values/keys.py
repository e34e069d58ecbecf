"""The keys that inboxd adds to an entry. Nothing else reads `Event.extra` by name.

Any program can write these keys, so each reader here copes with a value of any type.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from inboxd.values.address import is_file_name
from inboxd.values.entry import Entry, own_id_of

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

MOST_HOPS = 10**9
_LONGEST_ID = 200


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
