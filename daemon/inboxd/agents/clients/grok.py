"""Grok: hooks and the MCP server, in the project's own files. Only typing wakes it.

It gives its model no hook's text at a prompt. Each conversation has an MCP server of its own, which
lives on when another is on the screen. Undocumented: that server's GROK_SESSION_ID,
active_sessions.json, and the rows of chat_history.jsonl.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from inboxd.agents.calls import Call, Json
from inboxd.agents.clients.arguments import Arguments
from inboxd.agents.clients.base import (
    MEMBER_SERVER_NAME,
    SERVER_NAME,
    Client,
    FileChange,
    Plan,
    Program,
    Site,
    hook_command,
    hooks_for,
)
from inboxd.agents.parcels import BARE_WAKE_LINE, END_THE_TURN
from inboxd.agents.terminal.courier import Courier, Decision, Moment, RowKind

_SESSION = "GROK_SESSION_ID"


def _calls_our_tool(call: Json) -> bool:
    """Grok itself sets the `variant`, by the tool that the model has called."""
    given = call.get("rawInput")
    is_mcps = isinstance(given, dict) and given.get("variant") == "UseTool"
    name = str(call["rawInput"].get("tool_name")) if is_mcps else ""
    return bool(re.fullmatch(f"{MEMBER_SERVER_NAME}__[a-z]+(_[a-z]+)?", name))


class GrokCourier(Courier):
    """The primer and the mail wait for the first tool's result, or else for the end of the turn."""

    def _on_start(self) -> Decision:
        self._owes_primer = True
        return Decision()

    def _offer_with_prompt(self, prompt: str, *, is_amid_calls: bool) -> Decision:
        return Decision()

    def _refuse_tool(self) -> Decision:
        """Grok cuts a refusal's reason short, so the mail cannot go in that."""
        return Decision(END_THE_TURN)

    def _prolong_with_mail(self) -> Decision:
        return self._with_primer(super()._prolong_with_mail())

    def begin_wake(self, now: float) -> Decision:
        return replace(super().begin_wake(now), text=BARE_WAKE_LINE)


class Grok(Client):
    name = "grok"
    title = "Grok"
    tried = "1.0.41"
    moments: ClassVar = {
        "SessionStart": Moment.START,
        "PostCompact": Moment.START,
        "UserPromptSubmit": Moment.PROMPT,
        "PreToolUse": Moment.BEFORE_TOOL,
        "PostToolUse": Moment.TOOL,
        "Stop": Moment.END,
        "StopFailure": Moment.REFUSAL,
        "StopCancelled": Moment.IDLE,
    }
    courier = GrokCourier
    tool_prefix = f"{SERVER_NAME}__"
    session_variable = _SESSION
    keys_by_thread = True
    path_variables = ("GROK_HOME",)
    is_set_up_for_the_user = can_be_launched = False
    acp = Program(
        name,
        ["grok", "agent", "stdio"],
        "@xai-official/grok",
        "grok login",
        calls_our_tool=_calls_our_tool,
    )
    advice = "Grok joins once you trust this folder in it, and is woken for mail only inside tmux."

    def is_one_shot(self, args: Sequence[str]) -> bool:
        given = Arguments.of(args, ("-m", "-r", "-s"))
        return (
            given.has("-p", "--single", "--prompt-file", "--prompt-json") or given.verb == "agent"
        )

    @staticmethod
    def home(env: Mapping[str, str]) -> Path:
        return Path(env.get("GROK_HOME") or Path.home() / ".grok").absolute()

    def set_up_project(self, site: Site) -> list[FileChange]:
        hooks = hooks_for(hook_command(site.sessions, _SESSION), [*self.moments, "Notification"])
        config = {
            "mcp_servers": {SERVER_NAME: site.mcp_server},
            "permission": {"allow": [f"MCPTool({SERVER_NAME}__*)"]},
        }
        return [
            change
            for each in site.worktrees
            for change in (
                FileChange(Path(each, ".grok/hooks/inboxd.json"), {"hooks": hooks}),
                FileChange(Path(each, ".grok/config.toml"), keys=config),
            )
        ]

    def has_shown(self, session: str) -> bool:
        with suppress(OSError, ValueError, LookupError, TypeError):  # it may be in mid-write
            listed = json.loads((self.home(os.environ) / "active_sessions.json").read_bytes())
            return any((e["pid"], e["session_id"]) == (os.getppid(), session) for e in listed)
        return False

    def plan_in_project(self, session: str | None) -> Plan:
        return Plan([], can_be_woken=False)

    def moment_of(self, call: Call) -> Moment | None:
        if call.input.get("subagentType") or call.input.get("reason") == "shutdown":
            return None
        return super().moment_of(call)

    def has_dialog_at(self, call: Call) -> bool | None:
        is_asking = call.input.get("notificationType") == "permission_prompt"
        return is_asking or super().has_dialog_at(call)

    def last_words_at(self, call: Call) -> object:
        return call.input.get("lastAssistantMessage")

    def transcript_of(self, call: Call) -> str | None:
        found = self.home(os.environ).glob(f"sessions/*/{call.input.get('session_id')}")
        return next((f"{each}/chat_history.jsonl" for each in found), None)

    def kind_of(self, row: Json) -> RowKind | None:
        kinds = {"assistant": RowKind.OUTPUT, "user": RowKind.INPUT, "tool_result": RowKind.INPUT}
        return kinds.get(row["type"])
