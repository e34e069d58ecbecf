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


def _anthropic(serial: str, calls: list[Call], stream: bool) -> str:
    usage = {"input_tokens": 1, "output_tokens": 1}
    head = {"id": serial, "type": "message", "role": "assistant", "model": "x", "usage": usage}
    if not stream:
        return json.dumps(head | usage | {"content": [{"type": "text", "text": "ok"}]})
    blocks: list[tuple[Json, Json]] = [
        (
            {"type": "tool_use", "id": f"toolu_{serial}{n}", "name": call.name, "input": {}},
            {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)},
        )
        for n, call in enumerate(calls)
    ] or [({"type": "text", "text": ""}, {"type": "text_delta", "text": "ok"})]
    content: list[Json] = []
    for index, (opening, piece) in enumerate(blocks):
        content += (
            {"type": "content_block_start", "index": index, "content_block": opening},
            {"type": "content_block_delta", "index": index, "delta": piece},
            {"type": "content_block_stop", "index": index},
        )
    reason = {"stop_reason": "tool_use" if calls else "end_turn"}
    return _events(
        {"type": "message_start", "message": head | {"content": []}},
        *content,
        {"type": "message_delta", "delta": reason, "usage": usage},
        {"type": "message_stop"},
        named=True,
    )


def _openai_responses(serial: str, calls: list[Call], stream: bool) -> str:
    words = [{"type": "output_text", "text": "ok"}]
    items: list[Json] = [
        {"type": "function_call", "call_id": f"{serial}{n}", "name": call.name}
        | {"arguments": json.dumps(call.arguments), "namespace": call.namespace}
        for n, call in enumerate(calls)
    ]
    items = items or [{"type": "message", "id": serial, "role": "assistant", "content": words}]
    return _events(
        {"type": "response.created", "response": {"id": serial}},
        *({"type": "response.output_item.done", "item": item} for item in items),
        {"type": "response.completed", "response": {"id": serial}},
    )


def _openai_chat(serial: str, calls: list[Call], stream: bool) -> str:
    said: Json = {"role": "assistant", "content": None if calls else "ok"}
    for n, call in enumerate(calls):
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        use = {"index": n, "id": f"{serial}{n}", "type": "function", "function": function}
        said.setdefault("tool_calls", []).append(use)
    choice = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    whole = {
        "id": serial,
        "created": 1,
        "model": "scripted",
        "choices": [choice | {"delta" if stream else "message": said}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    }
    return _events(whole) + "data: [DONE]\n\n" if stream else json.dumps(whole)


def _google(serial: str, calls: list[Call], stream: bool) -> str:
    parts: list[Json] = [{"functionCall": {"name": c.name, "args": c.arguments}} for c in calls]
    parts = parts or [{"text": "ok" if stream else "{}"}]  # its side questions want JSON
    whole = {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 1, "totalTokenCount": 2},
        "totalTokens": 1,
    }
    return _events(whole) if stream else json.dumps(whole)


def writer_for(path: str) -> Callable[[str, list[Call], bool], str]:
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
