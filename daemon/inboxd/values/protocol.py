"""Protocol messages in their three dialects: reading one, writing one, and answering a request."""

import json
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from inboxd.values.entry import Entry
from inboxd.values.errors import UsageError, nearest
from inboxd.values.event import (
    PLAIN,
    REQUESTS,
    TYPE_NAME,
    VERDICTS,
    Event,
    entry_type,
    is_agent_clis,
    is_an_answer,
    protocol_fields,
)
from inboxd.values.text import one_line, printable, spelt_out

# A request's type, and the types that approve and reject it.
_ANSWERS = {
    "permission_request": ("permission_response", "permission_response"),
    "plan_approval_request": ("plan_approval_response", "plan_approval_response"),
    "shutdown_request": ("shutdown_approved", "shutdown_rejected"),
}
WITHDRAWN = "request_withdrawn"  # from the asker, with the request's id
UNANSWERED = "task_unanswered"  # to a task's sender, when it has stalled or failed
HANDLED = "task_handled"  # to a sender on another machine, when a handler has ended it in silence
QUESTION = "question_request"  # a question with `choices`, which a plain reply answers
DIALOGS = (
    "permission_request",
    "plan_approval_request",
    QUESTION,
)  # what an agent's dialogs become
WINDOW = "answer_in"  # in a request's payload: only that window takes the answer
_ENVELOPE = (
    "type", "protocol", "requestId", "request_id", "from", "timestamp", "agent_id", "tool_use_id",
    "permission_suggestions",
)  # fmt: skip
_TELLING_KEYS = (
    "subject", "result", "summary", "feedback", "message", "error", "reason", "planContent",
    "plan", "description", "idleReason",
)  # fmt: skip


def is_qwens(event: Event) -> bool:
    return event.type != PLAIN and entry_type(event) == event.type


def needs_verdict(event: Event) -> bool:
    return event.type in REQUESTS


def require_request(event: Event) -> None:
    if not needs_verdict(event):
        raise UsageError(
            f"{event.id} is of type {event.type}: only a permission, plan or shutdown request"
            " can be approved or rejected"
        )


def _first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) not in (None, "")), None)


def request_id_of(event: Event) -> str | None:
    found = _first(protocol_fields(event), "requestId", "request_id")
    return None if found is None else printable(str(found))[:200]


def state_after(answer: Event | None) -> str:
    """A request's state, given what closed it."""
    if not answer:
        return "open"
    return {True: "approved", False: "rejected", None: "answered"}[answer.approved]


def text_to_read(event: Event) -> str:
    """The text; for inboxd's own word on a task, what it says and not the JSON around it."""
    is_ours = event.type in (UNANSWERED, HANDLED, WITHDRAWN) and is_an_answer(event)
    fields = protocol_fields(event) if is_ours else {}
    said, words = _words(fields.get("message")), _words(fields.get("last_words"))
    return said + (words and f" Its last words were:\n{words}") if said else event.text


def plain_text(event: Event) -> str:
    """As `text_to_read`, and an assignment is unwrapped too."""
    fields = protocol_fields(event) if event.type == "task_assignment" else {}
    subject, description = _words(fields.get("subject")), _words(fields.get("description"))
    if not description.startswith(subject):
        description = f"{subject}\n\n{description}".rstrip()
    return description or text_to_read(event)


def choices_of(event: Event) -> list[str]:
    choices = protocol_fields(event).get("choices") if event.type == QUESTION else None
    return [_words(each) for each in choices] if isinstance(choices, list) else []


def note_of(verdict: Event) -> str:
    return _words(_first(protocol_fields(verdict), "feedback", "message", "error", "reason"))


def laid_out(event: Event) -> list[tuple[str, str]]:
    """All that a protocol message says, as labels and texts, less its envelope."""
    if event.payload is None:
        return [("", event.text)]
    parts = []
    for key, value in event.payload.items():
        is_wrapper = key in ("payload", "input") and isinstance(value, dict)
        for label, item in value.items() if is_wrapper else [(key, value)]:
            if (is_wrapper or key not in _ENVELOPE) and item not in (None, "", [], {}):
                nested = item.items() if label == "toolInput" and isinstance(item, dict) else None
                parts += [(name, _lines(each)) for name, each in nested or [(label, item)]]
    return parts


def _lines(value: object) -> str:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n".join(f"- {each}" for each in value)
    return _words(value)


def _words(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def gist(event: Event, width: int = 200) -> str:
    """One line that tells a person what the message says, without its type."""
    if event.type == PLAIN:
        return one_line(event.text, width)
    fields = protocol_fields(event)
    detail = _words(_first(fields, *_TELLING_KEYS))
    lead = ""
    if event.type == "permission_request":
        lead = _words(_first(fields, "tool_name", "toolName"))
        detail = _words(_first(fields, "input", "toolInput")) or detail
    elif event.type == "sandbox_permission_request":
        wanted = fields.get("hostPattern")
        lead, detail = "network", _words(wanted.get("host") if isinstance(wanted, dict) else wanted)
    elif "approved" in fields or event.type == "permission_response":
        approved = fields.get("approved") is True or fields.get("subtype") == "success"
        lead = "approved" if approved else "rejected"
    elif "taskId" in fields:
        lead = f"#{_words(fields['taskId'])}"
    said = ": ".join(part for part in (lead, detail) if part)
    if not needs_verdict(event):
        return one_line(said, width)
    # Somebody may approve on the strength of this line, so it leaves nothing out unannounced.
    line = " ".join(spelt_out(said.strip()).replace("\n", " ⏎ ").split())
    return line if len(line) <= width else one_line(f"[too long to show whole] {line}", width)


def answer(request: Event, approve: bool, note: str, timestamp: str) -> Entry:
    """The keys of an entry that approves or rejects `request` in the dialect that it came in."""
    type_ = _ANSWERS[request.type][0 if approve else 1]
    fields = protocol_fields(request)
    request_id = _first(fields, "requestId", "request_id")
    if request_id is None:
        raise UsageError(f"{request.id} carries no request id to answer")
    if note and approve and not is_agent_clis(request) and type_ != "plan_approval_response":
        raise UsageError(
            f"Claude Code's approval of a {request.type} has no place for a note: approve without"
            " one, and send the note as a reply of its own"
        )
    body: dict[str, Any]
    if is_agent_clis(request):
        payload = {"approved": approve, **({"message": note} if note else {})}
        body = {"protocol": type_, "requestId": request_id, "payload": payload}
    elif request.type == "permission_request":
        body = {"type": type_, "request_id": request_id}
        if approve:
            response = {"updated_input": fields.get("input", {}), "permission_updates": []}
            body |= {"subtype": "success", "response": response}
        else:
            body |= {"subtype": "error", "error": note or "Permission denied"}
    else:
        body = {"type": type_, "requestId": request_id, "timestamp": timestamp}
        if request.type == "plan_approval_request":
            body |= {"approved": approve, **({"feedback": note} if note else {})}
        else:
            # Without a backend, cc-team loses this message and those that came with it.
            backend = {"backendId": "", "backendType": "external"}
            body |= {"from": request.member, **(backend if approve else {"reason": note})}
    return {"text": json.dumps(body, ensure_ascii=False, separators=(",", ":"))}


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
