"""Qwen Code: a file of default settings for this one run, and its messaging socket to wake it.

Undocumented: the rows of its transcript.
"""

import os
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from inboxd.agents.calls import Call, Json
from inboxd.agents.clients.arguments import Arguments
from inboxd.agents.clients.base import (
    SERVER_NAME,
    TEAM_SERVER_NAME,
    Client,
    FileChange,
    Hindrance,
    Launch,
    Plan,
    Site,
    hook_command,
    hooks_for,
    hooks_turned_off,
    merged,
    post_to_socket,
    setting_in,
)
from inboxd.agents.clients.gemini import extension_for, extension_hindrance
from inboxd.agents.courier import Moment, RowKind, Traits
from inboxd.runtime.disk import naming

_DEFAULTS = "QWEN_CODE_SYSTEM_DEFAULTS_PATH"
_SOCKET, _TOKEN = "QWEN_CODE_MESSAGING_SOCKET", "QWEN_CODE_MESSAGING_TOKEN"
_VALUED = {"-m", "--model", "-o", "--output-format", "--approval-mode"}
_SWITCHES = {"-y", "--yolo", "-d", "--debug", "-c", "--continue"}


def _usual_defaults() -> Path:
    if named := os.environ.get(_DEFAULTS):
        return Path(named)
    folder = (
        "/Library/Application Support/QwenCode" if sys.platform == "darwin" else "/etc/qwen-code"
    )
    beside = os.environ.get("QWEN_CODE_SYSTEM_SETTINGS_PATH") or f"{folder}/settings.json"
    return Path(beside).with_name("system-defaults.json")


class Qwen(Client):
    name = "qwen"
    title = "Qwen Code"
    tried = "0.24.4"
    moments: ClassVar = {
        "SessionStart": Moment.START,
        "UserPromptSubmit": Moment.PROMPT,
        "PreToolUse": Moment.BEFORE_TOOL,
        "PostToolBatch": Moment.TOOL,
        "Stop": Moment.END,
        "StopFailure": Moment.REFUSAL,
        "Notification": Moment.IDLE,
    }
    traits = Traits(
        wake_carries_mail=True,
        records_mail_at_end=False,
        reports_batches=True,
        transcript_lag=30.0,  # on a busy machine its rows have come 20 s late
        tool_prefix=f"mcp__{TEAM_SERVER_NAME}__",
    )
    wake_obstacle = "it has no messaging socket, as when agents.crossSessionMessaging is off"
    wake_refusal = "when agents.crossSessionInbound is hold or refuse"

    def __init__(self) -> None:
        self._socket = self._token = ""
        self._ended_turns: set[object] = set()
        self._owes_idle = False  # the Notification that follows a Stop has not come yet
        self._is_idle_outdated = False  # we woke it before that came

    def is_one_shot(self, args: Sequence[str]) -> bool:
        """A bare prompt makes a one-shot run too. After any other flag, a word may be its value."""
        given = Arguments.of(args, {*_VALUED, "-e", "-i", "-p", "-r"})
        is_plain = {flag for flag, _ in given.flags} <= _VALUED | _SWITCHES
        return given.has("-p", "--prompt") or bool(given.verb and is_plain)

    def plan(self, launch: Launch) -> Plan:
        ours = {
            "hooks": hooks_for(launch.hook_command, [*self.moments, "PermissionRequest"]),
            "mcpServers": {SERVER_NAME: launch.mcp_server | {"alwaysLoadTools": True}},
            "permissions": {"allow": [f"mcp__{SERVER_NAME}"]},
        }
        usual, path = _usual_defaults(), launch.folder / "defaults.json"
        with naming(str(usual), "read"):
            theirs = usual.read_bytes() if usual.exists() else b"{}"
        return Plan(
            [launch.program, *launch.args],
            # An inherited socket is another session's, and our wake would take the mail there.
            {
                _DEFAULTS: str(path),
                **{name: "" for name in (_SOCKET, _TOKEN) if name in os.environ},
            },
            {path: merged(theirs, str(usual), ours)},
        )

    @staticmethod
    def home(env: Mapping[str, str]) -> Path:
        return Path(env.get("QWEN_HOME") or "~/.qwen").expanduser().absolute()

    def set_up_user(self, site: Site, home: Path) -> list[FileChange]:
        hooks = hooks_for(hook_command(site.sessions, "PPID"), [*self.moments, "PermissionRequest"])
        server = site.mcp_server | {"alwaysLoadTools": True, "trust": True}
        return extension_for(site, home, "qwen-extension.json", server, hooks)

    def hindrance(self, site: Site, home: Path) -> Hindrance | None:
        for each in site.worktrees:
            paths = Path(each, ".qwen/settings.json"), home / "settings.json"
            is_off, path = setting_in(paths, "disableAllHooks")
            if is_off:
                return hooks_turned_off("disableAllHooks", path)
        return extension_hindrance(site, home)

    def plan_in_launch(self, folder: Path, is_one_shot: bool) -> Plan:
        self.traits = replace(self.traits, tool_prefix=f"mcp__{SERVER_NAME}__")
        return super().plan_in_launch(folder, is_one_shot)

    def is_in_the_background(self, call: Call) -> bool:
        """Its memory agent runs after a turn, and has nothing but that turn's id to tell it by."""
        return call.input.get("prompt_id") in self._ended_turns

    def moment_of(self, call: Call) -> Moment | None:
        if (turn := call.input.get("prompt_id")) and not call.input.get("agent_id"):
            if call.name == "Stop":
                self._ended_turns.add(turn)
                self._owes_idle, self._is_idle_outdated = True, False
            elif call.name == "UserPromptSubmit":  # it comes too when a hook prolongs the turn
                self._ended_turns.discard(turn)
        self._socket = call.env.get(_SOCKET, self._socket)
        self._token = call.env.get(_TOKEN, self._token)
        # The agent's own Notification has an `agent_id` while a subagent runs, so ignore that key.
        if call.name == "Notification":
            if call.input.get("notification_type") != "idle_prompt":
                return None
            is_outdated, self._owes_idle, self._is_idle_outdated = (
                self._is_idle_outdated,
                False,
                False,
            )
            return None if is_outdated else Moment.IDLE
        if call.name == "UserPromptSubmit" and "submitted_prompt" not in call.input:
            return None  # Qwen fires this after tools too, and leaves our text out of its record
        return super().moment_of(call)

    def kind_of(self, row: Json) -> RowKind | None:
        if row.get("provenance") == "real_user":  # Esc may have dropped the prompt before it
            return RowKind.REWIND
        event = row.get("systemPayload", {}).get("uiEvent", {})
        # A side question, such as one for a title, has no such mark in its id.
        if event.get("event.name") == "qwen-code.api_error" and "########" in event["prompt_id"]:
            return RowKind.RETRY
        return {
            "user": RowKind.INPUT,
            "tool_result": RowKind.INPUT,
            "assistant": RowKind.OUTPUT,
        }.get(row["type"])

    def wake(self, text: str, title: str | None) -> bool:
        if not self._socket:
            return False
        self._is_idle_outdated = self._owes_idle
        message = {"msgId": str(uuid.uuid4()), "message": {"role": "user", "content": text}}
        frames = ({"type": "auth", "token": self._token}, {"type": "user", **message})
        post_to_socket(self._socket, *({"msgV": 1} | frame for frame in frames))
        return True
