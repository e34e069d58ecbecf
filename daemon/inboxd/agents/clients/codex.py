"""Codex: hooks and the MCP server as `-c` flags, and an app server of its own to wake it through.

Undocumented: the rows of its transcript, and `hooks.state`, which holds the trust in a hook.
"""

import json
import os
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from itertools import count, pairwise
from typing import Any, ClassVar

from websockets.exceptions import WebSocketException
from websockets.sync.client import unix_connect

from inboxd import InboxdError, RefusedError, UsageError
from inboxd.agents.calls import Call, Json
from inboxd.agents.clients.base import SERVER_NAME, Client, Launch, Plan, hooks_for
from inboxd.agents.courier import Moment, RowKind
from inboxd.values.text import one_line

_HEADLESS = {"exec", "e", "review"}
_CONFIG_FLAGS = ("-c", "--config", "--enable", "--disable")
# Flags that work with `--remote`. With it, Codex refuses some others and half ignores a profile.
_KEPT_BY_A_SERVER = {
    *_CONFIG_FLAGS, "-m", "--model", "-s", "--sandbox", "-a", "--ask-for-approval", "-C", "--cd",
    "--search", "--yolo", "--dangerously-bypass-approvals-and-sandbox", "--last", "--no-alt-screen",
}  # fmt: skip


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(k)}={_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def _flags(settings: Json) -> list[str]:
    return [word for key, value in settings.items() for word in ("-c", f"{key}={_toml(value)}")]


def _config_flags_in(args: Sequence[str]) -> list[str]:
    found: list[str] = []
    for word, following in pairwise([*args, ""]):
        if word in _CONFIG_FLAGS:
            found += word, following
        elif word.startswith(("-c", *(f"{flag}=" for flag in _CONFIG_FLAGS))):
            found.append(word)
    return found


class Codex(Client):
    title = "Codex"
    tried = "0.177.3"
    moments: ClassVar = {
        "SessionStart": Moment.START,
        "UserPromptSubmit": Moment.PROMPT,
        "PostToolUse": Moment.TOOL,
        "Stop": Moment.END,
        "Interrupt": Moment.IDLE,
    }

    def __init__(self) -> None:
        self._socket = ""
        self._awaits_tools = False
        self._last_heard: dict[str, float] = {}  # when a hook last called, by Codex's thread id

    def plan(self, launch: Launch) -> Plan:
        hooks = hooks_for(launch.hook_command, list(self.moments))
        flags = _flags({f"hooks.{name}": groups for name, groups in hooks.items()})
        trust = _trust_in(launch.hook_command, [launch.program, *flags])
        if not trust:
            raise RefusedError("Codex does not take inboxd's hooks: its config has them turned off")
        server = launch.mcp_server | {"default_tools_approval_mode": "approve"}
        flags += _flags({"hooks.state": trust, f"mcp_servers.{SERVER_NAME}": server})
        if _HEADLESS.intersection(launch.args):
            return Plan([launch.program, *flags, *launch.args], is_headless=True)
        given = {word.partition("=")[0] for word in launch.args if word.startswith("-")}
        if elsewhere := given & {"--remote", "--cloud"}:
            raise UsageError(f"with {elsewhere.pop()}, Codex runs where inboxd's hooks cannot")
        if others := sorted(given - _KEPT_BY_A_SERVER):
            # Plain runs of Codex share a daemon, which would give this run another's variables.
            alone = ["--no-daemon"] * ("--no-daemon" not in given)
            note = f"With {others[0]}, Codex gets no mail before its first prompt."
            argv = [launch.program, *alone, *flags, *launch.args]
            return Plan(argv, notes=[note], can_be_woken=False)
        # Without a folder, `resume` would choose among the sessions of every project.
        here = [] if given & {"-C", "--cd"} else ["--cd", os.getcwd()]
        socket = launch.folder / "codex"
        self._socket, url = str(socket), f"unix://{socket}"
        theirs = _config_flags_in(launch.args)  # the server does the work, so it needs them too
        return Plan(
            [launch.program, "--remote", url, *here, *launch.args],
            server=[launch.program, *flags, *theirs, "app-server", "--listen", url],
            is_up=socket.exists,
        )

    def moment_of(self, call: Call) -> Moment | None:
        if moment := super().moment_of(call):
            self._last_heard[call.input["session_id"]] = time.time()
        return moment

    def kind_of(self, row: Json) -> RowKind | None:
        if row["type"] == "compacted":
            return RowKind.REWIND
        item, kind = row["payload"], row["payload"]["type"]
        if kind == "task_started" or kind.endswith("_output"):
            self._awaits_tools = False
        elif row["type"] == "event_msg":  # a turn that fails fires no hook
            return RowKind.INTERRUPTION if kind == "task_complete" and item.get("error") else None
        elif item.get("role") in ("user", "developer"):
            return RowKind.INPUT
        elif row["type"] == "response_item" and not self._awaits_tools:
            # Codex starts a tool while the model's answer still streams. The rest of that answer
            # was written without our mail, so no output counts until a tool's result has come.
            self._awaits_tools = kind in ("function_call", "custom_tool_call")
            return RowKind.OUTPUT
        return None

    def wake(self, text: str) -> bool:
        return _start_turn(self._socket, text, self._last_heard)


_PATIENCE = 30.0


class _AppServer:
    """A connection to Codex's app server, which speaks JSON-RPC."""

    def __init__(self, send: Callable[[str], object], receive: Callable[[], str | bytes]) -> None:
        self._send, self._receive, self._ids = send, receive, count()
        self.call("initialize", clientInfo={"name": "inboxd", "version": version("inboxd")})
        send(json.dumps({"method": "initialized"}))

    def call(self, method: str, **params: object) -> Any:
        """Raises LookupError if the server answers with an error."""
        self._send(json.dumps({"id": (id_ := next(self._ids)), "method": method, "params": params}))
        while (answer := json.loads(self._receive())).get("id") != id_ or "method" in answer:
            pass
        return answer["result"]


def _trust_in(hook: str, codex: Sequence[str]) -> Json:
    """The `hooks.state` that trusts this command's hooks, and no other."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*codex, "app-server"], stdin=pipe, stdout=pipe, stderr=pipe, encoding="utf-8"
    ) as server:
        assert server.stdin and server.stdout
        (watchdog := threading.Timer(_PATIENCE, server.terminate)).start()
        try:
            app = _AppServer(
                lambda line: print(line, file=server.stdin, flush=True), server.stdout.readline
            )
            return {
                each["key"]: {"trusted_hash": each["currentHash"]}
                for place in app.call("hooks/list")["data"]
                for each in place["hooks"]
                if each.get("command") == hook
            }
        except (OSError, ValueError, LookupError):
            said = one_line(server.communicate()[1], 500) or "it gave no reason"
            raise InboxdError(f"Codex did not list its hooks: {said}") from None
        finally:
            watchdog.cancel()
            server.terminate()


def _start_turn(socket: str, text: str, last_heard: Mapping[str, float]) -> bool:
    """Start a turn in the Codex thread that the user was last in.

    `codex queue` cannot do this for us, since after an Esc its message would wait for ever.
    """

    def last_used(thread: Json) -> float:
        return max(float(thread["updatedAt"]), last_heard.get(thread["id"], 0))

    with (
        suppress(WebSocketException, ValueError, LookupError),
        unix_connect(socket, compression=None, max_size=None) as connection,
    ):
        app = _AppServer(connection.send, lambda: connection.recv(_PATIENCE))
        loaded = app.call("thread/loaded/list")["data"]
        threads = (app.call("thread/read", threadId=each)["thread"] for each in loaded)
        if users := [each for each in threads if each["threadSource"] == "user"]:
            chosen = max(users, key=last_used)["id"]
            app.call("turn/start", threadId=chosen, input=[{"type": "text", "text": text}])
            return True
    return False
