"""The event: one message, as handlers and `--json` see it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from inboxd.values.address import Inbox
from inboxd.values.entry import Entry, sender_of, text_key
from inboxd.values.jsontext import DECODER, affordable, is_deeper_than
from inboxd.values.text import escape_xml
from inboxd.values.times import format_timestamp, parse_timestamp

PLAIN = "message"
_TYPE_NAME = re.compile(r"[A-Za-z][\w.:/-]{0,99}", re.ASCII)
# Fixed, so that an entry has the same type in every process.
_PAYLOAD_DEPTH = 100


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

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, in which `sender` is `from`."""
        return {
            "from" if name == "sender" else name: getattr(self, name)
            for name in self.__dataclass_fields__
        }


def inbox_of(event: Event) -> Inbox:
    return Inbox(event.root, event.team, event.member)


def make_event(
    inbox: Inbox, message_id: str, entry: Entry, attempt: int = 1, backlog: bool = False
) -> Event:
    extra = dict(entry)
    text = extra.pop(text_key(entry))
    timestamp = extra.pop("timestamp", None)
    summary = extra.pop("summary", None) if isinstance(entry.get("summary"), str | None) else None
    extra.pop("from", None)
    extra.pop("read", None)
    if not isinstance(timestamp, str) or timestamp.isdigit():
        moment = parse_timestamp(timestamp)
        timestamp = None if moment is None else format_timestamp(moment)
    type_, payload = _classify(text, entry.get("type"))
    return Event(
        message_id, *inbox, sender_of(entry), text, timestamp, summary, type_, payload, extra,
        attempt, backlog,
    )  # fmt: skip


def _classify(text: str, entry_type: object) -> tuple[str, dict[str, Any] | None]:
    payload = _decode_object(text)
    # agent-cli, Claude Code, then Qwen Code.
    named = (payload.get("protocol"), payload.get("type"), entry_type) if payload else (entry_type,)
    for name in named:
        if isinstance(name, str) and name != PLAIN and _TYPE_NAME.fullmatch(name):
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
    """`<teammate_message>` blocks for a prompt. No text can close a block or forge another."""
    return "\n".join(
        f'<teammate_message from="{escape_xml(event.sender, attribute=True)}"'
        f' time="{escape_xml(event.timestamp or "", attribute=True)}">\n'
        f"{escape_xml(event.text)}\n</teammate_message>"
        for event in ([events] if isinstance(events, Event) else events)
    )
