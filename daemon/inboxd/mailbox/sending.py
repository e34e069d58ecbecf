"""Writing a new message into an inbox."""

import time
import uuid
from collections.abc import Mapping
from typing import Any

from inboxd.mailbox import inbox, receipts
from inboxd.mailbox.document import decode_entry
from inboxd.mailbox.settings import Limits, Settings
from inboxd.values.address import Inbox
from inboxd.values.entry import Entry, fingerprint, message_id
from inboxd.values.errors import RefusedError, UsageError
from inboxd.values.event import Event, make_event
from inboxd.values.jsontext import encode_json
from inboxd.values.times import format_timestamp


def compose(sender: str, keys: Entry, limits: Limits, *, read: bool = False) -> bytes:
    """An entry that Claude Code accepts. `keys` holds `text`; those that are None are left out.

    Inside a handler it joins the thread of the mail that is being handled, one hop further on.
    """
    if origin := receipts.current_origin():
        hops = max(origin.hops, keys.get("hops") or 0) + 1
        keys = keys | {"thread": keys.get("thread") or origin.thread, "hops": hops}
    for key in ("text", "summary"):
        value = keys.get(key)
        if not isinstance(value, str) and (value is not None or key == "text"):
            raise UsageError(f"{key} must be a string, not {type(value).__name__}")
    require_within_limits(keys, limits)
    return encode_json(
        {
            "from": sender,
            **{key: value for key, value in keys.items() if value is not None and key != "msg_id"},
            "timestamp": format_timestamp(time.time()),
            "msg_id": keys.get("msg_id") or str(uuid.uuid4()),
            "read": read,
        }
    )


def require_within_limits(entry: Mapping[str, Any], limits: Limits) -> None:
    for text in map(entry.get, ("text", "content", "summary")):
        if (
            isinstance(text, str)
            and len(text.encode("utf-8", "surrogatepass")) > limits.max_text_bytes
        ):
            raise too_long(limits)


def too_long(limits: Limits) -> RefusedError:
    return RefusedError(
        f"the text is over the limit of {limits.max_text_bytes:,} bytes"
        " (max_text_bytes in the config); send a file's path instead"
    )


def post(recipient: Inbox, source: bytes, settings: Settings) -> Event:
    inbox.append(recipient, [source], settings)
    receipts.note_sent()
    return event_for(recipient, source)


def event_for(recipient: Inbox, source: bytes) -> Event:
    entry = decode_entry(source)
    return make_event(recipient, message_id(recipient, fingerprint(entry)), entry)
