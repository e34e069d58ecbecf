"""A message that `send` or `ask` is about to write."""

import time
import uuid

from inboxd.mailbox.roster import read_settled_roster
from inboxd.mailbox.sending import compose
from inboxd.mailbox.settings import Limits, Settings
from inboxd.values import options
from inboxd.values.address import Inbox
from inboxd.values.dialects import Dialect, parse_payload, parse_type, protocol_entry
from inboxd.values.entry import Entry, could_be_id
from inboxd.values.errors import (
    UsageError,
)
from inboxd.values.event import Event
from inboxd.values.lineage import thread_of, usable_id
from inboxd.values.times import format_timestamp


class Draft:
    """A message that has been checked, and is written out once for each dialect."""

    def __init__(
        self, sender: str, keys: Entry, type_: str | None, payload: Entry, limits: Limits
    ) -> None:
        self._sender, self._keys, self._limits = sender, keys, limits
        self._type, self._payload = type_, payload
        self._sources: dict[Dialect | None, bytes] = {}

    @classmethod
    def of(
        cls, sender: str, keys: Entry, thread: object, type_: object, payload: object,
        settings: Settings,
    ) -> "Draft":  # fmt: skip
        if type_ is None and (payload is not None or keys["text"] is None):
            raise UsageError("give a text, or a type for a protocol message and its payload")
        if not isinstance(keys["text"], str | None):
            raise UsageError(f"text must be a string, not {type(keys['text']).__name__}")
        return cls(
            sender,
            keys | {"thread": _thread_id(thread, settings), "msg_id": str(uuid.uuid4())},
            options.parse_option("type", type_, parse_type),
            options.parse_option("payload", payload, parse_payload, default={}),
            settings.limits,
        )

    def source_for(self, recipient: Inbox) -> bytes:
        dialect = read_settled_roster(recipient.team_folder).dialect if self._type else None
        if dialect not in self._sources:
            keys = self._keys
            if self._type and dialect:
                now, text = format_timestamp(time.time()), keys["text"] or ""
                envelope = {"requestId": keys["msg_id"], "from": self._sender, "timestamp": now}
                keys = keys | protocol_entry(dialect, self._type, text, self._payload, envelope)
            self._sources[dialect] = compose(self._sender, keys, self._limits)
        return self._sources[dialect]


def _thread_id(thread: object, settings: Settings) -> str | None:
    if isinstance(thread, str) and could_be_id(thread):
        from inboxd.api.oneshot import find_event  # most sends are spared the journal

        thread = find_event(settings, thread)
    if isinstance(thread, Event):
        return thread_of(thread)
    if thread is not None and not usable_id(thread):
        raise UsageError("thread: give a message's id, or up to 200 printable characters")
    return usable_id(thread)
