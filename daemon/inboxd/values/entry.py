"""What an entry in an inbox means: is it a message, is it read, and which one is it."""

import hashlib
from collections.abc import Mapping
from typing import Any

from inboxd.values.address import Inbox
from inboxd.values.errors import RefusedError

Entry = dict[str, Any]

ID_LENGTH = 12
_ID_KEYS = ("msg_id", "messageId", "message_id", "id")
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "": False}


class NotAMessageError(ValueError):
    """The text says why, and never quotes the entry."""


def text_key(entry: Entry) -> str:
    return "content" if entry.get("text") is None and "content" in entry else "text"


def sender_of(entry: Entry) -> str:
    sender = entry.get("from")
    if type(sender) is str:
        return sender
    if isinstance(sender, dict | list):
        raise NotAMessageError('its "from" is not a name')
    return "" if sender is None else str(sender)


def is_read(entry: Entry) -> bool:
    flag = entry.get("read")
    if flag is None or flag in (True, False):
        return bool(flag)
    if isinstance(flag, str) and flag.strip().lower() in _FLAGS:
        return _FLAGS[flag.strip().lower()]
    raise NotAMessageError('its "read" is neither true nor false')


def _spelling(value: object) -> str:
    """The same for a value however JavaScript has respelt it: 1.0 and 1, or a rounded integer."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and abs(value) < 1e300:
        return repr(float(value))
    return ""


def own_id_of(entry: Entry) -> object:
    for key in _ID_KEYS:
        if key in entry and _spelling(entry[key]):
            return entry[key]
    return None


def without_own_id(entry: Entry) -> Entry:
    return {key: value for key, value in entry.items() if key not in _ID_KEYS}


def fingerprint(entry: object) -> bytes:
    """Equal for entries that differ in nothing but layout, flag and other keys.

    Journals and archives store these and the ids made from them: the recipe must not change.
    """
    if not isinstance(entry, dict):
        raise NotAMessageError("it is not an object")
    text = entry.get(text_key(entry))
    if not isinstance(text, str):
        raise NotAMessageError('it has no "text" string')
    own_id = ""
    for key in _ID_KEYS:
        if key in entry and (own_id := _spelling(entry[key])):
            break
    sender, timestamp = sender_of(entry), _spelling(entry.get("timestamp"))
    joined = f"{len(sender)}:{sender}{len(timestamp)}:{timestamp}{len(own_id)}:{own_id}{text}"
    digest = hashlib.sha256(joined.encode("utf-8", "surrogatepass")).digest()
    return (b"\1" if own_id else b"\0") + digest[:15]


def has_own_id(fingerprint: bytes) -> bool:
    return fingerprint[0] == 1


def message_id(inbox: Inbox, fingerprint: bytes, repeat: int = 0) -> str:
    place = f"{inbox.root}\0{inbox.team}\0{inbox.member}\0{repeat}\0"
    digest = hashlib.sha256(place.encode("utf-8", "surrogatepass") + fingerprint)
    return digest.hexdigest()[:ID_LENGTH]


def could_be_id(text: str) -> bool:
    """Whether it is an inboxd id or the start of one, as against an entry's own id."""
    return 0 < len(text) <= ID_LENGTH and set(text) <= set("0123456789abcdef")


def require_within_limit(entry: Mapping[str, Any], max_text_bytes: int) -> None:
    for text in map(entry.get, ("text", "content", "summary")):
        if isinstance(text, str) and len(text.encode("utf-8", "surrogatepass")) > max_text_bytes:
            raise too_long(max_text_bytes)


def too_long(max_text_bytes: int) -> RefusedError:
    return RefusedError(
        f"the text is over the limit of {max_text_bytes:,} bytes"
        " (max_text_bytes in the config); send a file's path instead"
    )
