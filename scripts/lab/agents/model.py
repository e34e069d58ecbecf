"""A scripted model on loopback. It keeps what it is sent, and obeys a few words in it.

| in what is new to it | the model |
|---|---|
| `WORK n` | runs a shell command for n seconds, which first makes the file `working` |
| `WORK n TWICE` | makes two such calls in one answer |
| `THINK n` | takes n seconds to answer |
| `SHELL "line"` | runs that line, given as a JSON string |
| `CALL tool {...}` | calls that one of inboxd's tools |
| `USE tool {...}` | calls that one of the agent's own |
| `DELEGATE`, `DELEGATE TO name` | starts a subagent or a teammate, which does `WORK 4` |
| mail that says `ANSWER word` | replies to it with that word, through inboxd's tool |
"""

import json
import re
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lab.agents import wire
from lab.agents.releases import Release
from lab.agents.wire import Call, Json

STRANGER = "STRANGER"  # in the first prompt of every conversation but the launched agent's own


@dataclass
class Request:
    at: float
    new: str  # what has come since the model last spoke
    whole: str
    is_strangers: bool


class Model(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, release: Release) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.release = release
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[Request] = []
        self.is_hurried = False  # it ignores THINK
        self.refuses_with: int | None = None  # an HTTP status
        self.refusals: list[float] = []  # when it has refused a turn's request
        self.standing_order: tuple[str, Json] | None = None  # a mail tool to call whatever is new
        self.tools: list[Call] = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def hearings(self, words: str) -> list[Request]:
        """The launched agent's requests in which these words were new."""
        return [each for each in self.requests if words in each.new and not each.is_strangers]

    def decide(self, request: Json) -> list[Call]:
        call = self._decide(request)
        if call and (found := re.search(r"WORK (\d+) TWICE", self.requests[-1].new)):
            return [call, self._shell(f"./work {found[1]} again")]
        return [call] if call else []

    def _decide(self, request: Json) -> Call | None:
        turns, self.tools = wire.turns_in(request), wire.tools_in(request)
        spoke = [number for number, turn in enumerate(turns) if wire.is_the_models(turn)]
        new = wire.strings_in(turns[spoke[-1] + 1 if spoke else 0 :])
        opening = wire.strings_in(turns[: spoke[0]] if spoke else turns)
        is_strangers = STRANGER in opening and "SHELL " not in opening
        self.requests.append(Request(time.monotonic(), new, wire.strings_in(request), is_strangers))
        if (found := re.search(r"THINK (\d+)", new)) and not self.is_hurried:
            time.sleep(int(found[1]))
        if self.standing_order:
            return self._mail_tool(*self.standing_order)
        if found := re.search(r'SHELL (".*)', new):
            return self._shell(json.JSONDecoder().raw_decode(found[1])[0])
        if found := re.search(r"USE (\w+) (\{.*)", new):
            return self._tool(found[1], json.JSONDecoder().raw_decode(found[2])[0])
        if found := re.search(r"CALL (\w+) (\{.*)", new):
            return self._mail_tool(found[1], json.JSONDecoder().raw_decode(found[2])[0])
        if found := re.search(r'id="(\w+)"[^\n]*\nANSWER (\S+)', new):
            return self._mail_tool("reply", {"id": found[1], "text": found[2]})
        if (found := re.search(r"DELEGATE( TO \w+)?", new)) and not is_strangers:
            name, arguments = self.release.delegation(f"{STRANGER} WORK 4")
            return self._tool(name, arguments | ({"name": found[1][4:]} if found[1] else {}))
        if (found := re.search(r"WORK (\d+)", new)) and (is_strangers or STRANGER not in new):
            return self._shell(f"./work {found[1]}")
        if is_strangers and any(tool.name == "complete_task" for tool in self.tools):
            return Call("complete_task", {"result": {"response": "ok"}})  # Gemini's subagents must
        return None

    def _shell(self, line: str) -> Call:
        name, key = self.release.shell_tool
        return self._tool(name, {key: line} | ({} if key == "cmd" else {"description": "work"}))

    def _tool(self, name: str, arguments: Json) -> Call:
        namespace = next((tool.namespace for tool in self.tools if tool.name == name), None)
        return Call(name, arguments, namespace)

    def _mail_tool(self, name: str, arguments: Json) -> Call:
        namespace, _, name = f"{self.release.mail_tools}{name}".rpartition(".")
        return Call(name, arguments, namespace or None)


class _Handler(BaseHTTPRequestHandler):
    server: Model

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        stream = request.get("stream", "stream" in self.path)
        # A request with no tools is a side question, such as one for the session's title.
        is_a_turn, status = stream and request.get("tools"), self.server.refuses_with
        if status and is_a_turn:
            self.server.refusals.append(time.monotonic())
            error = {"type": "api_error", "code": status, "message": "The scripted model refuses"}
            self._send(status, "application/json", json.dumps({"type": "error", "error": error}))
            return
        calls = self.server.decide(request) if is_a_turn else []
        kind = "text/event-stream" if stream else "application/json"
        self._send(200, kind, wire.writer_for(self.path)(uuid.uuid4().hex, calls, stream))

    def _send(self, status: int, content_type: str, text: str) -> None:
        body = text.encode()
        with suppress(ConnectionError):  # the agent was interrupted
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
