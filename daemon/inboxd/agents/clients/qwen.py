"""Qwen Code: a file of default settings for this one run, and its messaging socket to wake it.

Undocumented: the rows of its transcript.
"""

import math
import os
import sys
import uuid
from collections.abc import Mapping, Sequence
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
    Program,
    Site,
    hook_command,
    hooks_for,
    hooks_turned_off,
    merged,
    post_to_socket,
    setting_in,
    table_at,
)
from inboxd.agents.clients.gemini import extension_for, extension_hindrance
from inboxd.agents.terminal.courier import (
    TURN_RUNS,
    WAKE_OVER,
    Courier,
    Decision,
    Moment,
    Reach,
    RowKind,
)
from inboxd.agents.terminal.ledger import Handover
from inboxd.runtime.disk import naming

# Qwen Code reports IDLE shortly after END. If a wake came between the two, that IDLE would look
# like the end of the new turn, so we wait this long for it.
IDLE_PATIENCE = 5.0
_NOTICES = (
    "background_notification", "background_notification_turn_started", "background_task_completed",
)  # fmt: skip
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


def _is_notice(chunk: Json) -> bool:
    """It says that a job has ended in the same way as its model speaks."""
    return table_at(chunk, "_meta").get("source") in _NOTICES


class QwenCourier(Courier):
    """Qwen Code's wake fires no hook, so the mail itself is sent as the wake."""

    reports_batches = True
    transcript_lag = 30.0  # on a busy machine its rows have come 20 s late
    _carried: Handover | None = None  # mail sent as a wake, until its turn shows

    def wake_at(self, reach: Reach) -> float:
        return math.inf if self._carried else super().wake_at(reach)

    def begin_wake(self, now: float) -> Decision:
        super().begin_wake(now)
        self._carried = (decision := self._hand_over()).handover
        assert self._carried
        self._carried.is_wake = True
        return self._with_primer(decision)

    def on_wake_sent(self) -> None:
        self._was_wake_sent = True

    def on_wake_failed(self, decision: Decision, now: float) -> None:
        self._carried = None
        super().on_wake_failed(decision, now)

    def _on_call(self, moment: Moment, now: float) -> None:
        super()._on_call(moment, now)
        is_overdue = moment is Moment.PROMPT and now >= self._no_wake_before
        self._end_carrying(is_lost=moment is Moment.START or is_overdue)

    def on_row(self, kind: RowKind, text: str, now: float) -> None:
        super().on_row(kind, text, now)
        if self._carried and self._carried.is_recorded:
            self._end_carrying(is_lost=False)

    def _end_carrying(self, *, is_lost: bool) -> None:
        """The wake that carried mail has started its turn, or else it never will."""
        if carried := self._carried:
            self._carried = None
            self._move(WAKE_OVER)
            if is_lost:
                self.ledger.take_back(carried, is_try=True)
            else:
                self._move(TURN_RUNS)

    def _prolong_with_mail(self) -> Decision:
        """Qwen Code leaves a hook's text at END out of its transcript."""
        return self._hand_over(can_be_recorded=False)

    def _end_turn(self, now: float, *, finished: bool) -> None:
        super()._end_turn(now, finished=finished)
        self._no_wake_before = now + IDLE_PATIENCE if finished else 0

    @property
    def _has_mail_waiting(self) -> bool:
        return super()._has_mail_waiting or bool(self._carried and self.ledger.events)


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
    courier = QwenCourier
    tool_prefix = f"mcp__{TEAM_SERVER_NAME}__"
    path_variables = ("QWEN_HOME",)
    # Without the variable, it would begin its first turn before it has the mail tools.
    acp = Program(
        name, ["qwen", "--acp"], "@qwen-code/qwen-code", "run qwen, then /auth", "default",
        {"QWEN_CODE_LEGACY_MCP_BLOCKING": "1"}, is_notice=_is_notice,
    )  # fmt: skip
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
        self.tool_prefix = f"mcp__{SERVER_NAME}__"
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
