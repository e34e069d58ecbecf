"""GitHub Copilot CLI: hooks and the MCP server. An extension wakes it, if those are turned on.

It runs no hook before its first prompt, but starts an MCP server for each conversation.
Undocumented: that server's COPILOT_AGENT_SESSION_ID, and the rows of events.jsonl.
"""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from inboxd.agents.calls import Call, Json
from inboxd.agents.clients.arguments import Arguments
from inboxd.agents.clients.base import (
    LAUNCHED_MCP_COMMAND,
    MEMBER_SERVER_NAME,
    SERVER_NAME,
    Client,
    Dialog,
    FileChange,
    Hindrance,
    Launch,
    Plan,
    Program,
    Site,
    hook_command,
    hooks_for,
    hooks_turned_off,
    plugin_files,
    setting_in,
)
from inboxd.agents.terminal.courier import Courier, Moment, RowKind

_KINDS = {
    "user.message": RowKind.INPUT,
    "hook.end": RowKind.INPUT,
    "tool.execution_complete": RowKind.INPUT,
    "assistant.message": RowKind.OUTPUT,
    "abort": RowKind.INTERRUPTION,
    "session.error": RowKind.REFUSAL,
}


def _with_server(name: str, server: Json) -> list[str]:
    config = json.dumps({"mcpServers": {name: server}})
    return [f"--additional-mcp-config={config}", f"--allow-tool={name}"]


# It starts no MCP server that the protocol asks it to, so ours is among its arguments.
_MEMBERS_SERVER = {"command": LAUNCHED_MCP_COMMAND[0], "args": LAUNCHED_MCP_COMMAND[1:]}


class CopilotCourier(Courier):
    shows_lines_at = ()
    transcript_lag = 1.0


class Copilot(Client):
    name = "copilot"
    title = "Copilot"
    tried = "1.0.102"
    moments: ClassVar = {
        "SessionStart": Moment.START,
        "UserPromptSubmit": Moment.PROMPT,
        "PreToolUse": Moment.BEFORE_TOOL,
        "PostToolUse": Moment.TOOL,
        "Stop": Moment.END,
    }
    courier = CopilotCourier
    kind_of_a_rewrite = RowKind.INTERRUPTION  # Esc takes an unanswered prompt back, with no hook
    tool_prefix = f"{SERVER_NAME}-"
    wakes_by_monitor = True
    session_variable = "COPILOT_AGENT_SESSION_ID"
    keys_by_thread = True
    path_variables = ("COPILOT_HOME",)
    is_set_up_for_the_user = False
    acp = Program(
        name, ["copilot", "--acp", *_with_server(MEMBER_SERVER_NAME, _MEMBERS_SERVER)],
        "@github/copilot", "copilot login",
    )  # fmt: skip
    advice = (
        "Copilot is woken for mail only inside tmux, unless you turn its extensions on with"
        " `copilot --experimental`."
    )

    def __init__(self) -> None:
        self._dialogs: dict[str, Dialog] = {}  # by their request ids
        self._last_words = ""

    def is_one_shot(self, args: Sequence[str]) -> bool:
        return Arguments.of(args, ("-i", "-n", "-C")).has("-p", "--prompt", "--acp")

    @staticmethod
    def home(env: Mapping[str, str]) -> Path:
        return Path(env.get("COPILOT_HOME") or Path.home() / ".copilot").absolute()

    def _hooks(self, command: str) -> Json:
        names = [*self.moments, "Notification", "PermissionRequest"]
        return {"version": 1, "hooks": hooks_for(command, names)}

    def set_up_project(self, site: Site) -> list[FileChange]:
        changes: list[FileChange] = []
        hooks = self._hooks(hook_command(site.sessions, "thread"))
        for folder in (Path(each, ".github") for each in site.worktrees):
            files = plugin_files(self.name, folder / "extensions/inboxd", sessions=site.sessions)
            files[folder / "hooks/inboxd.json"] = hooks
            changes += (FileChange(*each) for each in files.items())
            servers = {"mcpServers": {SERVER_NAME: site.mcp_server}}
            changes.append(FileChange(folder / "mcp.json", keys=servers))
        return changes

    def hindrance(self, site: Site, home: Path) -> Hindrance | None:
        is_off, path = setting_in([home / "settings.json", home / "config.json"], "disableAllHooks")
        return hooks_turned_off("disableAllHooks", path) if is_off else None

    def plan(self, launch: Launch) -> Plan:
        plugin = launch.folder / "plugin"
        flags = f"--plugin-dir={plugin}", *_with_server(SERVER_NAME, launch.mcp_server)
        files: dict[Path, str | Json] = {
            plugin / "plugin.json": {"name": "inboxd", "version": "1.0.0", "hooks": "hooks.json"},
            plugin / "hooks.json": self._hooks(launch.hook_command),
        }
        return Plan([launch.program, *flags, *launch.args], files=files, can_be_woken=False)

    def plan_in_project(self, session: str | None) -> Plan:
        return Plan([], can_be_woken=False)

    def resuming(self, session: str) -> list[str]:
        return [f"--resume={session}"]

    def approval_of(self, call: Call) -> Json:
        is_ours = str(call.input.get("toolName")).startswith(f"{SERVER_NAME}/")
        return {"behavior": "allow"} if is_ours else {}

    def answer(self, call: Call, text: str) -> Json:
        is_context = self.moments[call.name] not in (Moment.END, Moment.BEFORE_TOOL)
        return {"additionalContext": text} if is_context else super().answer(call, text)

    def transcript_of(self, call: Call) -> str | None:
        session = call.input.get("session_id")
        return f"{self.home(os.environ)}/session-state/{session}/events.jsonl" if session else None

    def kind_of(self, row: Json) -> RowKind | None:
        kind, facts = row["type"], row["data"]
        if kind == "permission.requested":
            asked = facts.get("permissionRequest") or {}
            self._dialogs[facts["requestId"]] = Dialog(str(asked.get("kind", "")), asked)
        elif kind == "permission.completed":
            self._dialogs.pop(facts["requestId"], None)
        elif kind == "abort":
            self._dialogs = {}
        if row.get("agentId"):
            return None
        if kind == "assistant.message":
            self._last_words = facts["content"]
        return _KINDS.get(kind)

    def dialogs_now(self, known: Mapping[object, Dialog]) -> Mapping[object, Dialog]:
        """Its row may come after its hook has been forgotten, so it too says what is asked."""
        by_its_row = next(iter([*self._dialogs.values()]), None)
        return {} if by_its_row is None else known or {None: by_its_row}

    def last_words_at(self, call: Call) -> str:
        return self._last_words
