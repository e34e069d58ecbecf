"""The event: one message as handlers and `--json` see it, and the keys that inboxd adds to one.

Nothing else reads `Event.extra` by name. Any program can write those keys, so each reader here
copes with a value of any type.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from inboxd.values.address import Inbox, is_file_name
from inboxd.values.entry import Entry, own_id_of, sender_of, text_key
from inboxd.values.jsontext import DECODER, affordable, is_deeper_than
from inboxd.values.text import escape_xml
from inboxd.values.times import format_timestamp, parse_timestamp

PLAIN = "message"
TYPE_NAME = re.compile(r"[A-Za-z][\w.:/-]{0,99}", re.ASCII)
REQUESTS = (
    "permission_request",
    "plan_approval_request",
    "sandbox_permission_request",
    "shutdown_request",
)
VERDICTS = (
    "permission_response",
    "plan_approval_response",
    "shutdown_approved",
    "shutdown_rejected",
)
CUT_MARK = "… [and more]"
# Fixed, so that an entry has the same type in every process.
_PAYLOAD_DEPTH = 100

OWN_ID = "msg_id"
FROM_TEAM = "from_team"  # the sender's team, if that is not the recipient's
THREAD = "thread"
HOPS = "hops"  # how many handlers the message has come through
ASK = "ask"  # its sender waits for an answer
TASK = "task"  # its sender is owed an answer, or else word that none will come
PROGRESS = "progress"  # it reports on the task that it names, and leaves that open
TYPED = "typed"  # a person typed it, at a terminal or on the phone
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


@dataclass(frozen=True, slots=True)
class Event:
    """One message. `type` is `message` for plain text, else the protocol type."""

    id: str
    root: str
    team: str
    member: str
    sender: str
    text: str
    timestamp: str | None = None
    summary: str | None = None
    type: str = PLAIN
    payload: dict[str, Any] | None = field(default=None, hash=False)
    extra: dict[str, Any] = field(default_factory=dict, hash=False)
    attempt: int = 1
    backlog: bool = False

    @property
    def address(self) -> str:
        """`member@team` of the inbox that it was sent to."""
        return f"{self.member}@{self.team}"

    @property
    def sender_address(self) -> str:
        """`member@team` of its sender, where any answer goes."""
        team = other_team_of(self) or self.team
        return f"{self.sender.removesuffix(f'@{team}')}@{team}"

    @property
    def thread(self) -> str:
        """The id of its thread. A message that joins none begins its own."""
        return usable_id(self.extra.get(THREAD)) or own_id(self) or self.id

    @property
    def priority(self) -> str | None:
        """`urgent`, `quiet`, or None for ordinary mail."""
        priority = self.extra.get(PRIORITY)
        return priority if priority in (URGENT, QUIET) else None

    @property
    def is_request(self) -> bool:
        """Whether its sender waits: for a verdict, or for the answer to an `ask`."""
        return self.type in REQUESTS or is_ask(self)

    @property
    def is_task(self) -> bool:
        """Whether its sender is owed an answer, and is told if none comes."""
        return self.extra.get(TASK) is True and self.type == PLAIN

    @property
    def approved(self) -> bool | None:
        """Whether a verdict on a request grants it. None for any other message."""
        if self.type not in VERDICTS:
            return None
        if self.type.startswith("shutdown_"):
            return self.type == "shutdown_approved"
        keys = protocol_fields(self)
        return keys.get("approved") is True or keys.get("subtype") == "success"

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, in which `sender` is `from`."""
        return {
            "from" if name == "sender" else name: getattr(self, name)
            for name in self.__dataclass_fields__
        }


def is_agent_clis(event: Event) -> bool:
    return event.payload is not None and event.payload.get("protocol") == event.type


def protocol_fields(event: Event) -> dict[str, Any]:
    """A protocol message's keys, wherever its dialect keeps them."""
    if event.payload is None:
        return {**event.extra, "message": event.text}
    inner = event.payload.get("payload") if is_agent_clis(event) else None
    return {**event.extra, **event.payload, **(inner if isinstance(inner, dict) else {})}


def senders_inbox(event: Event) -> Inbox:
    """By its name alone, as if every team were in one root."""
    member, _, team = event.sender_address.rpartition("@")
    return Inbox(event.root, team, member)


def inbox_of(event: Event) -> Inbox:
    return Inbox(event.root, event.team, event.member)


E = TypeVar("E", bound=Event)


def shortened(event: E, longest: int | None) -> E:
    """The event with each string cut to `longest` characters, and each list to as many items."""
    if longest is None:
        return event

    def cut(value: Any) -> Any:
        if isinstance(value, str) and len(value) > longest:
            return value[:longest] + CUT_MARK
        if isinstance(value, list):
            return [*map(cut, value[:longest]), *[CUT_MARK] * (len(value) > longest)]
        return {k: cut(v) for k, v in value.items()} if isinstance(value, dict) else value

    parts = "sender", "text", "summary", "payload", "extra"
    return replace(event, **{name: cut(getattr(event, name)) for name in parts})


class _Unfrozen:
    """A frozen dataclass takes five times as long to fill, and a backlog makes many events.

    So `make_event` fills this twin, and then makes it an Event.
    """

    __slots__ = tuple(Event.__dataclass_fields__)


def make_event(
    inbox: Inbox, message_id: str, entry: Entry, attempt: int = 1, backlog: bool = False
) -> Event:
    extra = entry.copy()
    text = extra.pop(text_key(entry))
    timestamp = extra.pop("timestamp", None)
    if (summary := entry.get("summary")) is None or isinstance(summary, str):
        extra.pop("summary", None)
    else:
        summary = None
    extra.pop("from", None)
    extra.pop("read", None)
    if not isinstance(timestamp, str) or timestamp.isdigit():
        moment = parse_timestamp(timestamp)
        timestamp = None if moment is None else format_timestamp(moment)
    event: Any = _Unfrozen()
    event.id, (event.root, event.team, event.member) = message_id, inbox
    event.sender, event.text, event.timestamp = sender_of(entry), text, timestamp
    event.type, event.payload = _classify(text, entry.get("type"))
    event.summary, event.extra, event.attempt, event.backlog = summary, extra, attempt, backlog
    event.__class__ = Event
    return event  # type: ignore[no-any-return]


def _classify(text: str, entry_type: object) -> tuple[str, dict[str, Any] | None]:
    payload = _decode_object(text) if "{" in text else None
    if payload is None and entry_type is None:
        return PLAIN, None
    # agent-cli, Claude Code, then Qwen Code.
    named = (payload.get("protocol"), payload.get("type"), entry_type) if payload else (entry_type,)
    for name in named:
        if isinstance(name, str) and name != PLAIN and TYPE_NAME.fullmatch(name):
            return name, payload
    return PLAIN, None


def _decode_object(text: str) -> dict[str, Any] | None:
    if not text.lstrip().startswith("{"):
        return None
    try:
        payload: dict[str, Any] = DECODER.decode(affordable(text))
    except (ValueError, RecursionError):
        return None
    return None if is_deeper_than(payload, _PAYLOAD_DEPTH) else payload


def to_xml(events: Event | Iterable[Event]) -> str:
    """`<teammate_message>` blocks of `events`, for a prompt. No text can close or forge a block.

    Each `@` is escaped too, since coding agents put the file after one before their model.
    """
    blocks = "\n".join(
        f'<teammate_message from="{escape_xml(shown_sender(event), attribute=True)}"'
        f' time="{escape_xml(event.timestamp or "", attribute=True)}"'
        + (f' priority="{event.priority}">\n' if event.priority else ">\n")
        + f"{escape_xml(event.text)}\n</teammate_message>"
        for event in ([events] if isinstance(events, Event) else events)
    )
    return blocks.replace("@", "&#64;")


def usable_id(value: object) -> str | None:
    """An id from another program goes on into variables and indexes, so it must be tame."""
    if isinstance(value, str) and 0 < len(value) <= _LONGEST_ID and value.isprintable():
        return value
    return None


def own_id(event: Event) -> str | None:
    """The id in the entry itself, which is the same under any path and on any machine."""
    return usable_id(own_id_of(event.extra))


def other_team_of(event: Event) -> str | None:
    """The sender's team, if the mail is from another."""
    team = event.extra.get(FROM_TEAM)
    return team if isinstance(team, str) and team != event.team and is_file_name(team) else None


def shown_sender(event: Event) -> str:
    """The sender as a person or a model is shown it, which is also an address for a send back."""
    return f"{event.sender}@{team}" if (team := other_team_of(event)) else event.sender


def joins_a_thread(event: Event) -> bool:
    return bool(event.extra.get(THREAD))


def hops_of(event: Event) -> int:
    hops = event.extra.get(HOPS)
    return min(max(hops, 0), MOST_HOPS) if type(hops) is int else 0


def is_ask(event: Event) -> bool:
    return event.extra.get(ASK) is True


def awaits_an_answer(event: Event) -> bool:
    return event.is_request or event.is_task


def is_progress(event: Event) -> bool:
    return event.extra.get(PROGRESS) is True


def is_typed(event: Event) -> bool:
    return event.extra.get(TYPED) is True


def is_auto_reply(event: Event) -> bool:
    return bool(event.extra.get(AUTO_REPLY))


def is_an_answer(event: Event) -> bool:
    return bool(event.extra.get(REPLY_TO_OWN_ID) or event.extra.get(REPLY_TO))


def answered_id(event: Event) -> str | None:
    """The own id or else the inboxd id of the message that this one answers."""
    return usable_id(event.extra.get(REPLY_TO_OWN_ID)) or usable_id(event.extra.get(REPLY_TO))


def answered_ids(event: Event) -> list[str]:
    """Both ids of that message. An outside agent may put either kind under either key."""
    ids = event.extra.get(REPLY_TO_OWN_ID), event.extra.get(REPLY_TO)
    return list(filter(None, map(usable_id, ids)))


def also_answered_ids(event: Event) -> list[str]:
    others = event.extra.get(ALSO_REPLY_TO)
    return list(filter(None, map(usable_id, others))) if isinstance(others, list) else []


def times_in(event: Event) -> tuple[object, object]:
    return event.extra.get(NOT_BEFORE), event.extra.get(EXPIRES_AT)


def as_entry(event: Event) -> Entry:
    """An entry that gives this event again, with an own id by which answers still find it."""
    said = {"from": event.sender, "text": event.text, "timestamp": event.timestamp}
    summary = {"summary": event.summary} if event.summary else {}
    return said | summary | event.extra | ({} if own_id(event) else {OWN_ID: event.id})


def erased(event: Event) -> Entry:
    """What is kept of an erased message: who sent it when, and what links it to others."""
    links = OWN_ID, FROM_TEAM, THREAD, ASK, TASK, PROGRESS, REPLY_TO, REPLY_TO_OWN_ID
    kept = {key: event.extra[key] for key in links if key in event.extra}
    return {"from": event.sender, "text": "", "timestamp": event.timestamp, **kept, ERASED: True}


def is_erased(event: Event) -> bool:
    return event.extra.get(ERASED) is True and not event.text


class Revocation(str):
    """The value of REVOKED. No entry can hold one, so no sender can forge it."""


def revocation_of(event: Event) -> str | None:
    return value if isinstance(value := event.extra.get(REVOKED), Revocation) else None


def is_from_another_program(event: Event) -> bool:
    """Our entries always have a `msg_id`. So do Claude Code's, which also have a `msgV`."""
    extra = event.extra
    return HOPS not in extra and (OWN_ID not in extra or "msgV" in extra)


def entry_type(event: Event) -> object:
    """The entry's own `type`, where Qwen Code puts a protocol message's type."""
    return event.extra.get("type")


def for_reply_to(event: Event) -> Entry:
    return {
        REPLY_TO: event.id,
        REPLY_TO_OWN_ID: own_id(event),
        THREAD: event.thread,
        HOPS: hops_of(event) or None,
    }


def for_auto_reply(answers_own_id: str, rest_of_batch: Sequence[Event]) -> Entry:
    """One answer goes to a whole batch, so it names every `ask` and task in it."""
    others = [own_id(each) for each in rest_of_batch if awaits_an_answer(each)]
    return {OWN_ID: answers_own_id, AUTO_REPLY: True, ALSO_REPLY_TO: others or None}
