"""A scripted model on loopback. It keeps what it is sent, and obeys a few words in it.

It thinks before every answer, and streams that piece by piece. Where an agent has it call tools
from a script, as Codex does, the calls of one answer are the lines of one script.

| in what is new to it | the model |
|---|---|
| `WORK n` | runs a shell command for n seconds, which first makes the file `working` |
| `WORK n TWICE` | makes two such calls in one answer |
| `WORK n BEHIND` | leaves that command running in the background, and ends its turn |
| `THINK n` | is silent for n seconds before it answers |
| `PONDER n` | shows its thought, and then takes n seconds to go on |
| `SHELL "line"` | runs that line, given as a JSON string |
| `CALL tool {...}` | calls that one of inboxd's tools |
| `USE tool {...}` | calls that one of the agent's own |
| `DELEGATE`, `DELEGATE TO name` | starts a subagent or a teammate, which does `WORK 4` |
| mail that says `ANSWER word` | replies to it with that word, through inboxd's tool |
| a word in `Model.prepared` | gives that answer, once |
"""

import json
import re
import threading
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lab.agents import wire
from lab.agents.releases import Release
from lab.agents.wire import Answer, Call, Json

STRANGER = "STRANGER"  # in the first prompt of every conversation but the launched agent's own
_BETWEEN_PIECES = 0.1  # seconds
_MEMORY_AGENT = "You are now acting as the managed memory"  # Qwen Code runs it after a turn
_ASIDES = "[SUGGESTION MODE", "ultra-short dashboard line"  # for the screen, after a turn


@dataclass
class Request:
    at: float
    new: str  # what has come since the model last spoke
    whole: str
    is_strangers: bool


def script(*calls: Call, yields_after: float | None = None) -> Call:
    """Codex's way to make these calls in turn. A script that has yielded runs on unseen."""
    lines = [
        f"try {{ text(await tools.{'__'.join(filter(None, (call.namespace, call.name)))}"
        f"({json.dumps(call.arguments)})) }} catch (error) {{ text(String(error)) }}"
        for call in calls
    ]
    if yields_after is not None:
        lines.insert(0, f"// @exec: {json.dumps({'yield_time_ms': int(yields_after * 1000)})}")
    return Call("exec", "\n".join(lines))


class Model(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, release: Release) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.release = release
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[Request] = []
        self.memory_requests: list[Request] = []  # kept apart, since they belong to no turn
        self.prepared: dict[str, Answer] = {}
        self.is_hurried = False  # it ignores THINK and PONDER
        self.refuses_with: int | None = None  # an HTTP status
        self.refusals: list[float] = []  # when it has refused a turn's request
        self.standing_order: tuple[str, Json] | None = None  # a mail tool to call whatever is new
        self.tools: list[Call] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def hearings(self, words: str) -> list[Request]:
        """The launched agent's requests in which these words were new."""
        return [each for each in self.requests if words in each.new and not each.is_strangers]

    def answer_to(self, body: Json, stream: bool) -> Answer | int:
        """A number is the HTTP status with which the request is refused."""
        turns, tools = wire.turns_in(body), wire.tools_in(body)
        spoke = [number for number, turn in enumerate(turns) if wire.is_the_models(turn)]
        new = wire.strings_in(wire.since_the_last_answer(turns))
        opening = wire.strings_in(turns[: spoke[0]] if spoke else turns)
        is_strangers = STRANGER in opening and "SHELL " not in opening
        request = Request(time.monotonic(), new, wire.strings_in(body), is_strangers)
        if [tool.name for tool in tools] == ["respond_in_schema"]:  # Qwen asks if a call is safe
            return Answer([Call("respond_in_schema", {"shouldBlock": False})])
        if not (stream and tools) or any(each in new for each in _ASIDES):  # as for a title
            return Answer()
        if _MEMORY_AGENT in request.whole:
            self.memory_requests.append(request)
            has_looked = turns[-1].get("role") == "tool"
            return Answer([] if has_looked else [2, Call("glob", {"pattern": "*.md"})])
        if self.refuses_with:
            self.refusals.append(request.at)
            return self.refuses_with
        self.tools = tools
        self.requests.append(request)
        return self._obey(request)

    def _obey(self, request: Request) -> Answer:
        def seconds_to(verb: str) -> int:
            found = re.search(rf"{verb} (\d+)", request.new)
            return int(found[1]) if found and not self.is_hurried else 0

        time.sleep(seconds_to("THINK"))
        for word in list(self.prepared):
            if word in request.new:
                return self.prepared.pop(word)
        return Answer([seconds_to("PONDER"), *self.as_offered(*self._calls_for(request))])

    def _calls_for(self, request: Request) -> list[Call]:
        new, is_strangers = request.new, request.is_strangers
        if self.standing_order:
            return [self.mail_tool(*self.standing_order)]
        if found := re.search(r'SHELL (".*)', new):
            return [self.shell(json.JSONDecoder().raw_decode(found[1])[0])]
        if found := re.search(r"USE (\w+) (\{.*)", new):
            return [self._tool(found[1], json.JSONDecoder().raw_decode(found[2])[0])]
        if found := re.search(r"CALL (\w+) (\{.*)", new):
            return [self.mail_tool(found[1], json.JSONDecoder().raw_decode(found[2])[0])]
        if found := re.search(r'id="(\w+)"[^\n]*\nANSWER (\S+)', new):
            return [self.mail_tool("reply", {"id": found[1], "text": found[2]})]
        if (found := re.search(r"DELEGATE( TO \w+)?", new)) and not is_strangers:
            assert self.release.delegation
            name, arguments = self.release.delegation(f"{STRANGER} WORK 4")
            return [self._tool(name, arguments | ({"name": found[1][4:]} if found[1] else {}))]
        found = re.search(r"WORK (\d+)( TWICE| BEHIND)?", new)
        if found and (is_strangers or STRANGER not in new):
            line = f"./work {found[1]}"
            if found[2] == " BEHIND":
                return [self.in_the_background(line)]
            return [self.shell(line), *[self.shell(f"{line} again")] * bool(found[2])]
        if is_strangers and any(tool.name == "complete_task" for tool in self.tools):
            return [
                Call("complete_task", {"result": {"response": "ok"}})
            ]  # Gemini's subagents must
        return []

    def as_offered(self, *calls: Call) -> list[Call]:
        """The calls themselves, or a script if the agent offers these tools only there."""
        declared = {(tool.name, tool.namespace) for tool in self.tools} | {("exec", None)}
        needs_one = any((call.name, call.namespace) not in declared for call in calls)
        return [script(*calls)] if needs_one and self._writes_scripts else list(calls)

    @property
    def _writes_scripts(self) -> bool:
        return any(tool.name == "exec" for tool in self.tools)

    def in_the_background(self, line: str) -> Call:
        if self._writes_scripts:
            return script(self.shell(line), yields_after=0.5)
        if switch := self.release.background_switch:
            return self.shell(line, **{switch: True})
        return self.shell(f"{line} >/dev/null 2>&1 &")

    def shell(self, line: str, **options: object) -> Call:
        name, key = self.release.shell_tool
        described = {} if key == "cmd" else {"description": "work"}
        return self._tool(name, {key: line} | described | options)

    def _tool(self, name: str, arguments: Json) -> Call:
        namespace = next((tool.namespace for tool in self.tools if tool.name == name), None)
        return Call(name, arguments, namespace)

    def mail_tool(self, name: str, arguments: Json) -> Call:
        if any(tool.name == "use_tool" for tool in self.tools):  # Grok's way to an MCP tool
            named = {"tool_name": f"{self.release.mail_tools}{name}", "tool_input": arguments}
            return Call("use_tool", named)
        namespace, _, name = f"{self.release.mail_tools}{name}".rpartition(".")
        return Call(name, arguments, namespace or None)


class _Handler(BaseHTTPRequestHandler):
    server: Model

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        stream = body.get("stream", "stream" in self.path)
        if isinstance(answer := self.server.answer_to(body, stream), int):
            error = {"type": "api_error", "code": answer, "message": "The scripted model refuses"}
            self._send(answer, "application/json", [json.dumps({"type": "error", "error": error})])
            return
        kind = "text/event-stream" if stream else "application/json"
        self._send(200, kind, wire.writer_for(self.path)(uuid.uuid4().hex, answer, stream))

    def _send(self, status: int, content_type: str, pieces: Iterable[str]) -> None:
        with suppress(ConnectionError):  # the agent was interrupted
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            for number, piece in enumerate(pieces):
                time.sleep(_BETWEEN_PIECES * bool(number))
                self.wfile.write(piece.encode())

    def log_message(self, format: str, *args: object) -> None:
        pass
