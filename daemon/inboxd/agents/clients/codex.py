"""Codex: hooks and the MCP server as `-c` flags, and an app server of its own to wake it through.

Undocumented: the rows of its transcript, and `hooks.state`, which holds the trust in a hook.
"""

import json
import os
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

from inboxd import RefusedError, UsageError
from inboxd.agents.clients import codex_server
from inboxd.agents.launch.calls import Call
from inboxd.agents.launch.client import (
    SERVER_NAME,
    Client,
    Json,
    Launch,
    Moment,
    Plan,
    Row,
    hooks_for,
)

_HEADLESS = {"exec", "e", "review"}
_CONFIG_FLAGS = ("-c", "--config", "--enable", "--disable")
# These were seen to work with `--remote`. Some others are refused, and a profile is half ignored.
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
        self._last_heard: dict[str, float] = {}  # of each thread

    def plan(self, launch: Launch) -> Plan:
        hooks = hooks_for(launch.hook, list(self.moments))
        flags = _flags({f"hooks.{event}": groups for event, groups in hooks.items()})
        trust = codex_server.trust_in(launch.hook, [launch.program, *flags])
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
            # The daemon that plain runs share would give this one another's variables.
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

    def kind_of(self, row: Json) -> Row | None:
        if row["type"] == "compacted":
            return Row.REWIND
        item, kind = row["payload"], row["payload"]["type"]
        if kind == "task_started" or kind.endswith("_output"):
            self._awaits_tools = False
        elif row["type"] == "event_msg":  # a turn that fails fires no hook
            return Row.INTERRUPTION if kind == "task_complete" and item.get("error") else None
        elif item.get("role") in ("user", "developer"):
            return Row.INPUT
        elif row["type"] == "response_item" and not self._awaits_tools:
            # Tools start while the answer still streams, and its rest was written without our mail.
            self._awaits_tools = kind in ("function_call", "custom_tool_call")
            return Row.OUTPUT
        return None

    def wake(self, text: str) -> bool:
        return codex_server.start_turn(self._socket, text, self._last_heard)
