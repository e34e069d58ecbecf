"""The four model APIs that the agents speak, as far as one streamed answer needs them.

An answer is a thought, and then some calls or else the word "ok". Each writer yields it piece by
piece, and waits wherever the answer has a pause.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

Json = dict[str, Any]
_THOUGHT = "Let me see."


class Call(NamedTuple):
    name: str
    arguments: Json | str  # a string is a script, for Codex's `exec`
    namespace: str | None = None


class Answer(NamedTuple):
    steps: Sequence[Call | float] = ()  # after the thought; a number is a pause in seconds
    tokens: int = 1  # how long the API says that the conversation is

    @property
    def calls(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call)]

    def as_they_come(self) -> Iterator[tuple[int, Call]]:
        for number, step in enumerate(self.steps):
            if isinstance(step, Call):
                yield number, step
            else:
                time.sleep(step)


def _event(event: Json, *, named: bool = False) -> str:
    return f"event: {event.get('type')}\n" * named + f"data: {json.dumps(event)}\n\n"


def _anthropic(serial: str, answer: Answer, stream: bool) -> Iterator[str]:
    usage = {"input_tokens": answer.tokens, "output_tokens": 1}
    head = {"id": serial, "type": "message", "role": "assistant", "model": "x", "usage": usage}
    if not stream:
        yield json.dumps(head | usage | {"content": [{"type": "text", "text": "ok"}]})
        return

    def block(index: int, opening: Json, *pieces: Json) -> str:
        events = (
            {"type": "content_block_start", "content_block": opening},
            *({"type": "content_block_delta", "delta": piece} for piece in pieces),
            {"type": "content_block_stop"},
        )
        return "".join(_event(each | {"index": index}, named=True) for each in events)

    yield _event({"type": "message_start", "message": head | {"content": []}}, named=True)
    yield block(
        0,
        {"type": "thinking", "thinking": "", "signature": ""},
        {"type": "thinking_delta", "thinking": _THOUGHT},
        {"type": "signature_delta", "signature": serial},
    )
    for index, (n, call) in enumerate(answer.as_they_come(), 1):
        yield block(
            index,
            {"type": "tool_use", "id": f"toolu_{serial}{n}", "name": call.name, "input": {}},
            {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)},
        )
    if not answer.calls:
        yield block(1, {"type": "text", "text": ""}, {"type": "text_delta", "text": "ok"})
    reason = {"stop_reason": "tool_use" if answer.calls else "end_turn"}
    yield _event({"type": "message_delta", "delta": reason, "usage": usage}, named=True)
    yield _event({"type": "message_stop"}, named=True)


def _openai_responses(serial: str, answer: Answer, stream: bool) -> Iterator[str]:
    def item(kind: str, **fields: object) -> str:
        return _event({"type": "response.output_item.done", "item": {"type": kind, **fields}})

    yield _event({"type": "response.created", "response": {"id": serial}})
    summary = [{"type": "summary_text", "text": _THOUGHT}]
    yield item("reasoning", id=f"rs_{serial}", summary=summary, encrypted_content=serial)
    for n, call in answer.as_they_come():
        names = {"call_id": f"{serial}{n}", "name": call.name, "namespace": call.namespace}
        if isinstance(call.arguments, str):
            yield item("custom_tool_call", input=call.arguments, **names)
        else:
            yield item("function_call", arguments=json.dumps(call.arguments), **names)
    if not answer.calls:
        words = [{"type": "output_text", "text": "ok"}]
        yield item("message", id=f"msg_{serial}", role="assistant", content=words)
    usage = {"input_tokens": answer.tokens, "output_tokens": 1, "total_tokens": answer.tokens + 1}
    yield _event({"type": "response.completed", "response": {"id": serial, "usage": usage}})


def _openai_chat(serial: str, answer: Answer, stream: bool) -> Iterator[str]:
    def use(index: int, call: Call) -> Json:
        function = {"name": call.name, "arguments": json.dumps(call.arguments)}
        return {"index": index, "id": f"{serial}{index}", "type": "function", "function": function}

    def chunk(**choice: object) -> Json:
        kind = "chat.completion.chunk" if stream else "chat.completion"
        head = {"id": serial, "object": kind, "created": 1, "model": "x"}
        return head | {"choices": [{"index": 0, **choice}]}

    reason, tokens = "tool_calls" if answer.calls else "stop", answer.tokens
    usage = {"usage": {"prompt_tokens": tokens, "completion_tokens": 1, "total_tokens": tokens + 1}}
    if not stream:
        uses = [use(*each) for each in enumerate(answer.calls)]
        said = {"role": "assistant"} | ({"tool_calls": uses} if uses else {"content": "ok"})
        yield json.dumps(chunk(message=said, finish_reason=reason) | usage)
        return
    yield _event(chunk(delta={"role": "assistant", "reasoning_content": _THOUGHT}))
    for index, (_, call) in enumerate(answer.as_they_come()):
        yield _event(chunk(delta={"tool_calls": [use(index, call)]}))
    if not answer.calls:
        yield _event(chunk(delta={"content": "ok"}))
    yield _event(chunk(delta={}, finish_reason=reason) | usage) + "data: [DONE]\n\n"


def _google(serial: str, answer: Answer, stream: bool) -> Iterator[str]:
    def chunk(part: Json, **more: str) -> Json:
        return {
            "candidates": [{"content": {"role": "model", "parts": [part]}, **more}],
            "usageMetadata": {"promptTokenCount": answer.tokens, "totalTokenCount": 2},
            "totalTokens": 1,
        }

    if not stream:  # its side questions want JSON, and the usual one is which model to use
        choice = json.dumps({"complexity_reasoning": "", "complexity_score": 90})
        yield json.dumps(chunk({"text": choice}, finishReason="STOP"))
        return
    yield _event(chunk({"text": _THOUGHT, "thought": True}))
    for _, call in answer.as_they_come():
        yield _event(chunk({"functionCall": {"name": call.name, "args": call.arguments}}))
    yield _event(chunk({"text": "" if answer.calls else "ok"}, finishReason="STOP"))


def writer_for(path: str) -> Callable[[str, Answer, bool], Iterator[str]]:
    by_path = {"/messages": _anthropic, "/responses": _openai_responses, "/chat/": _openai_chat}
    return next((write for part, write in by_path.items() if part in path), _google)


def tools_in(request: Json) -> list[Call]:
    """Codex declares those of its newer models among the turns."""
    found = []
    for tool in (t for part in (request, *turns_in(request)) for t in part.get("tools") or ()):
        group = tool.get("functionDeclarations") or tool.get("tools")
        for each in group or [tool.get("function") or tool]:
            found.append(Call(each.get("name", ""), {}, tool.get("name") if group else None))
    return found


def turns_in(request: Json) -> list[Json]:
    return next((request[key] for key in ("messages", "input", "contents") if key in request), [])


def is_the_models(turn: Json) -> bool:
    is_an_item = turn.get("type") in ("reasoning", "function_call", "custom_tool_call")
    return is_an_item or turn.get("role") in ("assistant", "model")


def since_the_last_answer(turns: list[Json]) -> list[Json]:
    """Codex lists an answer piece by piece, from its thought on, and puts input in between."""
    thoughts = [place for place, turn in enumerate(turns) if turn.get("type") == "reasoning"]
    starts = thoughts or [place for place, turn in enumerate(turns) if is_the_models(turn)]
    return [turn for turn in turns[max(starts, default=0) :] if not is_the_models(turn)]


def strings_in(value: object) -> str:
    if isinstance(value, dict | list):
        return "\n".join(map(strings_in, value.values() if isinstance(value, dict) else value))
    return value if isinstance(value, str) else ""
