"""Results that every client takes whole."""

import json
from collections.abc import Iterable
from typing import Any

from mcp.types import CallToolResult, TextContent

from inboxd import Event
from inboxd.values.text import encodable, json_line

# Codex is reported to cut a result at 10 KiB, and Claude Code turns a large one into a file's path.
PAGE_BYTES = 8000


def _size(value: object) -> int:
    return len(json_line(value).encode())


def brief(event: Event, offset: int = 0) -> dict[str, Any]:
    """A text that is too long for a page is cut, and `next_offset` says where its rest begins."""
    message: dict[str, Any] = {
        "id": event.id,
        "from": event.sender[:300],
        "text": "",
        "timestamp": event.timestamp and event.timestamp[:100],
        "type": event.type,
    }
    room, text = PAGE_BYTES - _size(message) - 100, event.text[offset : offset + PAGE_BYTES]
    while _size(text) > room:
        text = text[: min(len(text) - 1, len(text) * room // _size(text))]
    if offset + len(text) < len(event.text):
        message |= {"next_offset": offset + len(text), "length": len(event.text)}
    return message | {"text": text}


def page_of(events: Iterable[Event]) -> list[dict[str, Any]]:
    """As many of the first as fit, and at least one."""
    page: list[dict[str, Any]] = []
    for event in events:
        if _size([*page, message := brief(event)]) > PAGE_BYTES and page:
            break
        page.append(message)
    return page


def notes_on_cuts(messages: Iterable[dict[str, Any]]) -> list[str]:
    return [
        f"The text of {each['id']} goes on: call fetch_messages with that id and"
        f" offset={each['next_offset']}."
        for each in messages
        if "next_offset" in each
    ]


def result(
    value: object, structured: dict[str, Any] | None = None, notes: Iterable[str] = ()
) -> CallToolResult:
    """The first text is `value` as JSON. Gemini fails on an array unless an object comes too."""
    said = list(notes)
    whole = (structured or value) | ({"notes": said} if said else {})  # type: ignore[operator]
    # The SDK cannot send a lone surrogate, but the text can, as an escape.
    sendable = json.loads(encodable(json.dumps(whole, ensure_ascii=False)))
    texts = [TextContent(type="text", text=text) for text in (json_line(value), *said)]
    return CallToolResult(content=list(texts), structured_content=sendable)
