"""The two things that we ask of Codex's app server, which speaks JSON-RPC."""

import json
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import count
from typing import Any

from websockets.exceptions import WebSocketException
from websockets.sync.client import unix_connect

from inboxd import InboxdError
from inboxd.agents.launch.client import Json
from inboxd.values.text import one_line

_PATIENCE = 30.0


class _Peer:
    def __init__(self, send: Callable[[str], object], receive: Callable[[], str | bytes]) -> None:
        self._send, self._receive, self._ids = send, receive, count()
        self.call("initialize", clientInfo={"name": "inboxd", "version": version("inboxd")})
        send(json.dumps({"method": "initialized"}))

    def call(self, method: str, **params: object) -> Any:
        """Raises LookupError if it is refused."""
        self._send(json.dumps({"id": (id_ := next(self._ids)), "method": method, "params": params}))
        while (answer := json.loads(self._receive())).get("id") != id_ or "method" in answer:
            pass
        return answer["result"]


def trust_in(hook: str, codex: Sequence[str]) -> Json:
    """The `hooks.state` that trusts this command's hooks, and no other."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*codex, "app-server"], stdin=pipe, stdout=pipe, stderr=pipe, encoding="utf-8"
    ) as server:
        assert server.stdin and server.stdout
        (watchdog := threading.Timer(_PATIENCE, server.terminate)).start()
        try:
            peer = _Peer(
                lambda line: print(line, file=server.stdin, flush=True), server.stdout.readline
            )
            return {
                each["key"]: {"trusted_hash": each["currentHash"]}
                for place in peer.call("hooks/list")["data"]
                for each in place["hooks"]
                if each.get("command") == hook
            }
        except (OSError, ValueError, LookupError):
            said = one_line(server.communicate()[1], 500) or "it gave no reason"
            raise InboxdError(f"Codex did not list its hooks: {said}") from None
        finally:
            watchdog.cancel()
            server.terminate()


def start_turn(socket: str, text: str, last_heard: Mapping[str, float]) -> bool:
    """In the thread that the user was last in. `codex queue` would wait for ever after an Esc."""

    def last_used(thread: Json) -> float:
        return max(float(thread["updatedAt"]), last_heard.get(thread["id"], 0))

    with (
        suppress(WebSocketException, ValueError, LookupError),
        unix_connect(socket, compression=None, max_size=None) as connection,
    ):
        peer = _Peer(connection.send, lambda: connection.recv(_PATIENCE))
        loaded = peer.call("thread/loaded/list")["data"]
        threads = (peer.call("thread/read", threadId=each)["thread"] for each in loaded)
        if users := [each for each in threads if each["threadSource"] == "user"]:
            chosen = max(users, key=last_used)["id"]
            peer.call("turn/start", threadId=chosen, input=[{"type": "text", "text": text}])
            return True
    return False
