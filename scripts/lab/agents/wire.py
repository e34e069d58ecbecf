"""The four model APIs that the agents speak, as far as one streamed answer needs them."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]


class Call(NamedTuple):
    name: str
    arguments: Json
    namespace: str | None = None


def _events(*events: Json, named: bool = False) -> str:
    return "".join(
        f"event: {event.get('type')}\n" * named + f"data: {json.dumps(event)}\n\n"
        for event in events
    )


def _anthropic(serial: str, call: Call | None, stream: bool) -> str:
    usage = {"input_tokens": 1, "output_tokens": 1}
    head = {"id": serial, "type": "message", "role": "assistant", "model": "x", "usage": usage}
    if not stream:
        return json.dumps(head | usage | {"content": [{"type": "text", "text": "ok"}]})
    opening: Json = {"type": "text", "text": ""}
    piece = {"type": "text_delta", "text": "ok"}
    if call:
        opening = {"type": "tool_use", "id": f"toolu_{serial}", "name": call.name, "input": {}}
        piece = {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}
    reason = {"stop_reason": "tool_use" if call else "end_turn"}
    return _events(
        {"type": "message_start", "message": head | {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": opening},
        {"type": "content_block_delta", "index": 0, "delta": piece},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": reason, "usage": usage},
        {"type": "message_stop"},
        named=True,
    )


def _openai_responses(serial: str, call: Call | None, stream: bool) -> str:
    words = [{"type": "output_text", "text": "ok"}]
    item: Json = {"type": "message", "id": serial, "role": "assistant", "content": words}
    if call:
        item = {"type": "function_call", "call_id": serial, "name": call.name}
        item |= {"arguments": json.dumps(call.arguments), "namespace": call.namespace}
    return _events(
        {"type": "response.created", "response": {"id": serial}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": serial}},
    )


def _openai_chat(serial: str, call: Call | None, stream: bool) -> str:
    said: Json = {"role": "assistant", "content": None if call else "ok"}
    if call:
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        said["tool_calls"] = [{"index": 0, "id": serial, "type": "function", "function": function}]
    choice = {"index": 0, "finish_reason": "tool_calls" if call else "stop"}
    whole = {
        "id": serial,
        "created": 1,
        "model": "scripted",
        "choices": [choice | {"delta" if stream else "message": said}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    }
    return _events(whole) + "data: [DONE]\n\n" if stream else json.dumps(whole)


def _google(serial: str, call: Call | None, stream: bool) -> str:
    part: Json = {"text": "ok" if stream else "{}"}  # its side questions want JSON
    if call:
        part = {"functionCall": {"name": call.name, "args": call.arguments}}
    whole = {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 1, "totalTokenCount": 2},
        "totalTokens": 1,
    }
    return _events(whole) if stream else json.dumps(whole)


def writer_for(path: str) -> Callable[[str, Call | None, bool], str]:
    by_path = {"/messages": _anthropic, "/responses": _openai_responses, "/chat/": _openai_chat}
    return next((write for part, write in by_path.items() if part in path), _google)


def tools_in(request: Json) -> list[Call]:
    found = []
    for tool in request.get("tools") or ():
        group = tool.get("functionDeclarations") or tool.get("tools")
        for each in group or [tool.get("function") or tool]:
            found.append(Call(each.get("name", ""), {}, tool.get("name") if group else None))
    return found


def turns_in(request: Json) -> list[Json]:
    return next((request[key] for key in ("messages", "input", "contents") if key in request), [])


def is_the_models(turn: Json) -> bool:
    return turn.get("role") in ("assistant", "model") or turn.get("type") == "function_call"


def strings_in(value: object) -> str:
    if isinstance(value, dict | list):
        return "\n".join(map(strings_in, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else ""
