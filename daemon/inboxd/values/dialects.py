"""Writing a protocol message in a team's dialect."""

import json
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from inboxd.values.entry import Entry
from inboxd.values.errors import UsageError, nearest
from inboxd.values.event import PLAIN, TYPE_NAME, VERDICTS


class Dialect(StrEnum):
    AGENT_CLI = "agent-cli"
    CLAUDE_CODE = "claude-code"
    QWEN_CODE = "qwen-code"


# For each type, the key that takes the text, and the keys that the dialects spell differently.
# Each pair is agent-cli's, then Claude Code's.
_TEXT_KEYS = {
    "permission_request": ("reason", "description"),
    "plan_approval_request": ("plan", "planContent"),
    "shutdown_request": ("reason", "reason"),
    "task_assignment": ("description", "description"),
}
_OTHER_KEYS = {"permission_request": [("toolName", "tool_name"), ("toolInput", "input")]}


def parse_type(value: object) -> str:
    if not isinstance(value, str) or not TYPE_NAME.fullmatch(value) or value == PLAIN:
        raise UsageError(f"{value!r} is not a protocol type, such as shutdown_request")
    if value in VERDICTS:
        raise UsageError("a verdict answers a request: use `reply` with approve or reject")
    # Mistyped, a request would be an ordinary question, and `ask` would exit 0 on a "no".
    if value not in _TEXT_KEYS and (meant := nearest(value, _TEXT_KEYS, likeness=0.88)):
        raise UsageError(f"{value!r} is no known type; did you mean {meant!r}?")
    return value


def parse_payload(value: object) -> dict[str, Any]:
    """An object, or JSON text for one."""
    try:
        text = value if isinstance(value, str) else json.dumps(value)
        payload = json.loads(text)
        json.dumps(payload, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"it is not JSON: {error}") from None
    if not isinstance(payload, dict):
        raise UsageError('it must be a JSON object, such as {"reason": "done"}')
    return payload


def protocol_entry(
    dialect: Dialect, type_: str, text: str, payload: Mapping[str, Any], envelope: Mapping[str, str]
) -> Entry:
    """The keys of the entry. `envelope` has the `requestId`, `from` and `timestamp`."""
    ours = int(dialect is Dialect.CLAUDE_CODE)
    text_keys = _TEXT_KEYS.get(type_, ("message", "message"))
    spelling = {pair[1 - ours]: pair[ours] for pair in (text_keys, *_OTHER_KEYS.get(type_, ()))}
    fields = {spelling.get(key, key): value for key, value in payload.items()}
    if text and fields.setdefault(text_keys[ours], text) != text:
        raise UsageError(f"the text goes in the payload's {text_keys[ours]!r}: give only one")
    given_ids = [fields.pop(key, None) for key in ("requestId", "request_id")]
    request_id = next(filter(None, given_ids), envelope["requestId"])
    if dialect is Dialect.QWEN_CODE:
        if payload or not text:
            raise UsageError("Qwen Code's protocol messages have a text, and no payload")
        return {"text": text, "type": type_}
    body = {"protocol": type_, "requestId": request_id, "payload": fields}
    if dialect is Dialect.CLAUDE_CODE:
        if fields.setdefault("type", type_) != type_ or "protocol" in fields:
            raise UsageError('in Claude Code\'s dialect a payload cannot have "type" or "protocol"')
        body = {"type": type_} | _required(type_, text, request_id, envelope) | fields
    return {"text": json.dumps(body, ensure_ascii=False, separators=(",", ":"))}


def _required(type_: str, text: str, request_id: Any, envelope: Mapping[str, str]) -> Entry:
    """What Claude Code writes for each type. cc-team loses a message that lacks any of it."""
    sender = envelope["from"]
    if type_ == "permission_request":
        return {
            "request_id": request_id, "agent_id": sender, "tool_name": "", "tool_use_id": "",
            "description": "", "input": {}, "permission_suggestions": [],
        }  # fmt: skip
    particular: dict[str, Entry] = {
        "plan_approval_request": {"planFilePath": "", "planContent": ""},
        "shutdown_request": {"reason": ""},
        "task_assignment": {
            "taskId": request_id, "subject": text.partition("\n")[0],
            "description": "", "assignedBy": sender,
        },
    }  # fmt: skip
    return {**envelope, "requestId": request_id, **particular.get(type_, {})}
