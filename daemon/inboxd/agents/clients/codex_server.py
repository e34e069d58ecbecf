"""Codex's app server: a connection to it, and having it start our MCP server again after a kill."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from itertools import count
from typing import Any

from inboxd.agents.calls import Json
from inboxd.agents.clients.base import SERVER_NAME

PATIENCE = 30.0
# The shell's input ends when we do. Its pause keeps a server that always crashes from spinning.
_GUARD = 'sleep 3; read -r _; exec "$@"'
_NOTICED_WITHIN = 3.0  # Codex learns of our end a moment after the guard does
_guards: dict[str, subprocess.Popen[bytes]] = {}  # by the app server's socket


class AppServer:
    """A connection to Codex's app server, which speaks JSON-RPC."""

    def __init__(self, send: Callable[[str], object], receive: Callable[[], str | bytes]) -> None:
        self._send, self._receive, self._ids = send, receive, count()
        self.requests: list[Json] = []  # those that the server has made of us
        self.call("initialize", clientInfo={"name": "inboxd", "version": version("inboxd")})
        send(json.dumps({"method": "initialized"}))

    def call(self, method: str, **params: object) -> Any:
        """Raises LookupError if the server answers with an error."""
        self._send(json.dumps({"id": (id_ := next(self._ids)), "method": method, "params": params}))
        while (answer := self._next()).get("id") != id_ or "method" in answer:
            pass
        return answer["result"]

    def _next(self) -> Any:
        if "method" in (message := json.loads(self._receive())) and "id" in message:
            self.requests.append(message)
        return message

    def states_of_our_server(self, thread: str) -> list[str | None]:
        listed = self.call("mcpServerStatus/list", threadId=thread, serverName=SERVER_NAME)
        return [each["runtimeStatus"] for each in listed["data"]]

    def join(self, thread: str) -> None:
        """Returns once the thread's open requests have come, which follow the answer."""
        known = len(self.requests)
        self.call("thread/resume", threadId=thread, excludeTurns=True)
        while len(self.requests) == known:
            self._next()
        self.call("thread/read", threadId=thread)

    def answer(self, request: Json, **result: object) -> None:
        """Returns once the server has had it."""
        self._send(json.dumps({"id": request["id"], "result": result}))
        self.call("thread/loaded/list")


@contextmanager
def connected(socket: str, patience: float) -> Iterator[AppServer]:
    """Raises OSError if the server does not answer as it should."""
    from websockets.exceptions import WebSocketException  # the list of agents needs no extra
    from websockets.sync.client import unix_connect

    try:
        with unix_connect(socket, compression=None, max_size=None, open_timeout=patience) as link:
            yield AppServer(link.send, lambda: link.recv(patience))
    except (WebSocketException, ValueError, LookupError) as error:
        raise ConnectionError(str(error)) from None


def loaded_threads(app: AppServer) -> list[Json]:
    loaded = app.call("thread/loaded/list")["data"]
    return [app.call("thread/read", threadId=each)["thread"] for each in loaded]


def open_threads(app: AppServer) -> list[Json]:
    """The conversations that the screen holds on to, one of which it shows."""
    return [each for each in loaded_threads(app) if each["threadSource"] == "user"]


def guard_our_mcp_server(socket: str) -> int:
    """Codex never restarts an MCP server by itself, and gives its person no command for that.

    Returns the id of the process that will have it do so.
    """
    if (guard := _guards.get(socket)) is None or guard.poll() is not None:
        _guards[socket] = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "sh", sys.executable, "-P", "-m", __name__, socket],
            stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
            start_new_session=True,  # Codex ends the process group of a server that has died
        )  # fmt: skip
    return _guards[socket].pid


def _restart_if_failed(socket: str) -> bool:
    """A reload leaves the servers that run alone. Ours has not failed if Codex itself ended it."""
    deadline = time.monotonic() + _NOTICED_WITHIN
    with suppress(OSError), connected(socket, PATIENCE) as app:
        while time.monotonic() < deadline:
            for thread in app.call("thread/loaded/list")["data"]:
                with suppress(LookupError):  # it has closed since
                    if "failed" in app.states_of_our_server(thread):
                        app.call("config/mcpServer/reload")
                        return True
            time.sleep(0.2)
    return False


if __name__ == "__main__" and _restart_if_failed(sys.argv[1]):
    time.sleep(PATIENCE)  # the session counts as running for as long as its guard does
