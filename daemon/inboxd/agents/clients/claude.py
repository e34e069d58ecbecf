"""Claude Code: a plugin with hooks and the MCP server, which wakes it through its messaging socket.

Undocumented: the rows of its transcript, the form of a message on that socket, and `status` in its
sessions/PID.json. `claude agents --json` has that status too, but each call takes 0.1 s of the
processor and 100 MiB, and we ask five times a second.
"""

import json
import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from inboxd.agents.approvals import Approvals
from inboxd.agents.calls import Call, Json
from inboxd.agents.clients.arguments import Arguments
from inboxd.agents.clients.base import (
    Answered,
    Client,
    Dialog,
    FileChange,
    Hindrance,
    Launch,
    Plan,
    Program,
    Site,
    as_decision,
    decision_of,
    hook_command,
    hooks_for,
    hooks_turned_off,
    post_to_socket,
    setting_in,
    table_at,
)
from inboxd.agents.terminal.courier import Courier, Moment, Reach, RowKind

_WITHOUT_A_SOCKET = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")
_A_DAY = 86400
_LATEST_CALL = 5.0  # seconds; a hook of ours gives up after that
_SERVER = "plugin_inboxd_mail"  # as Claude Code names the server of our plugin
_TOOLS = f"mcp__{_SERVER}"
_PLUGIN, _LOCAL_SETTINGS = "inboxd@skills-dir", ".claude/settings.local.json"
_MANAGED_SETTINGS = Path(
    "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code",
    "managed-settings.json",
)
_REPORTS = [
    {"type": "system", "subtype": subtype}
    for subtype in ("background_tasks_changed", "session_state_changed")
]
_SOCKET, _TOKEN = "CLAUDE_CODE_MESSAGING_SOCKET", "CLAUDE_CODE_MESSAGING_TOKEN"


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def _tool_results(row: Json) -> list[Json]:
    content = row.get("message", {}).get("content")
    blocks = content if isinstance(content, list) else []
    return [block for block in blocks if block.get("type") == "tool_result"]


class ClaudeCourier(Courier):
    """Claude Code calls with START before any prompt, unless its hooks are off."""

    reports_batches = True
    shows_lines_at = (Moment.PROMPT, Moment.BEFORE_TOOL, Moment.TOOL, Moment.END)

    def wake_at(self, reach: Reach) -> float:
        """With no hooks, a wake would be an empty turn."""
        return super().wake_at(reach) if self.has_heard_a_hook else math.inf

    def _lacks_hooks(self, has_called: bool) -> bool:
        return not self.has_heard_a_hook


class Claude(Client):
    name = "claude"
    title = "Claude Code"
    tried = "2.1.358"
    moments: ClassVar = {
        "SessionStart": Moment.START,
        "UserPromptSubmit": Moment.PROMPT,
        "PreToolUse": Moment.BEFORE_TOOL,
        "PostToolBatch": Moment.TOOL,
        "Stop": Moment.END,
        "StopFailure": Moment.REFUSAL,
        "Notification": Moment.IDLE,  # it comes a minute after any turn, even one cut short
    }
    courier = ClaudeCourier
    tool_prefix = f"{_TOOLS}__"
    path_variables = ("CLAUDE_CONFIG_DIR", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE")
    plain_variables = (
        "CLAUDE_CODE_USE_BEDROCK", "AWS_PROFILE", "AWS_REGION", "CLAUDE_CODE_USE_VERTEX",
        "ANTHROPIC_VERTEX_PROJECT_ID", "CLOUD_ML_REGION",
    )  # fmt: skip
    acp = Program(
        name, ["claude-agent-acp"], "@agentclientprotocol/claude-agent-acp", "claude auth login",
        "default", agent_variable="CLAUDE_CODE_EXECUTABLE", reports_its_jobs=True,
        session_keys={"claudeCode": {"emitRawSDKMessages": _REPORTS}},
    )  # fmt: skip
    follows_worktrees = True

    def __init__(self) -> None:
        self._pid, self._home = 0, Path()
        self._since_input: set[str] = set()  # the rows that descend from the latest input
        self._answer: object = None  # the id of the model's latest answer
        self._answers_rows: set[str] = set()  # it has one for each thought, text and call

    def is_one_shot(self, args: Sequence[str]) -> bool:
        return Arguments.of(args, ("-d", "-n", "-r", "-w")).has("-p", "--print")

    def plan(self, launch: Launch) -> Plan:
        plugin, hook = launch.folder / "plugin", hook_command(str(launch.folder), "CLAUDE_PID")
        files = self._plugin(plugin, hook, launch.mcp_server, launch.relays_approvals)
        flags = [f"--plugin-dir={plugin}", f"--allowedTools={_TOOLS}"]
        if "--strict-mcp-config" in launch.args:  # it then starts no plugin's server
            config = launch.folder / "mcp.json"
            files[config] = {"mcpServers": {_SERVER: launch.mcp_server | {"alwaysLoad": True}}}
            flags.append(f"--mcp-config={config}")
        plan = Plan([launch.program, *flags, *launch.args], files=files)
        plan.can_be_woken = not any(map(_is_on, _WITHOUT_A_SOCKET))
        if "--no-session-persistence" in launch.args or _is_on("CLAUDE_CODE_SKIP_PROMPT_HISTORY"):
            plan.notes.append("With no transcript, mail is marked read when its turn has ended.")
        return plan

    def _plugin(
        self, folder: Path, hook: str, server: Json, relays_approvals: bool, **manifest: object
    ) -> dict[Path, str | Json]:
        hooks = hooks_for(hook, list(self.moments))
        hooks["Notification"][0]["matcher"] = "idle_prompt"
        if relays_approvals:
            hooks |= hooks_for(hook, ["PermissionRequest", "PostToolUse", "SubagentStop"])
            hooks["PermissionRequest"][0]["hooks"][0]["timeout"] = _A_DAY
        return {
            folder / ".claude-plugin/plugin.json": {
                "name": "inboxd",
                "version": "1.0.0",
                **manifest,
            },
            folder / "hooks/hooks.json": {"hooks": hooks},
            folder / ".mcp.json": {"mcpServers": {"mail": server | {"alwaysLoad": True}}},
        }

    @staticmethod
    def home(env: Mapping[str, str]) -> Path:
        return Path(env.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude").absolute()

    def set_up_user(self, site: Site, home: Path) -> list[FileChange]:
        files = self._plugin(
            home / "skills/inboxd", hook_command(site.sessions, "CLAUDE_PID"), site.mcp_server,
            site.relays_approvals, defaultEnabled=False,
        )  # fmt: skip
        return [FileChange(*each) for each in files.items()]

    def set_up_project(self, site: Site) -> list[FileChange]:
        """All worktrees use the settings beside the folder `.git`. With none, each has its own.

        `claude plugin enable` writes the same key, but also edits the user's global git ignores.
        """
        is_shared = os.path.isdir(f"{site.worktrees[0]}/.git")
        return [
            FileChange(Path(each, _LOCAL_SETTINGS), keys={"enabledPlugins": {_PLUGIN: True}})
            for each in (site.worktrees[:1] if is_shared else site.worktrees)
        ]

    def hindrance(self, site: Site, home: Path) -> Hindrance | None:
        if setting_in([_MANAGED_SETTINGS], "allowManagedHooksOnly")[0]:
            return hooks_turned_off("allowManagedHooksOnly", _MANAGED_SETTINGS)
        for each in site.worktrees:
            local = (Path(folder, _LOCAL_SETTINGS) for folder in (site.worktrees[0], each))
            shared = Path(each, ".claude/settings.json"), home / "settings.json"
            is_off, path = setting_in([_MANAGED_SETTINGS, *local, *shared], "disableAllHooks")
            if is_off:
                return hooks_turned_off("disableAllHooks", path)
        return None

    def is_attended(self, start: Call, args: Sequence[str]) -> bool:
        """An editor runs it with `-p` too, so the arguments do not say."""
        is_teammate = Arguments.of(args, ()).has("--agent-id")
        return start.env.get("CLAUDE_CODE_SESSION_ATTENDED") == "1" and not is_teammate

    def plan_in_project(self, session: str | None) -> Plan:
        return Plan([], can_be_woken=bool(os.environ.get(_SOCKET)))

    def wake(self, text: str, title: str | None) -> bool:
        """Claude Code trusts only a message from its own child, as our MCP server is."""
        if path := os.environ.get(_SOCKET):
            content = f"{text} ({os.urandom(2).hex()})"  # it drops one that is the same as the last
            message = {"type": "user", "message": {"role": "user", "content": content}}
            post_to_socket(path, {"type": "auth", "token": os.environ.get(_TOKEN)}, message)
        return bool(path)

    def approval_of(self, call: Call) -> Json:
        if not str(call.input.get("tool_name")).startswith(f"{_TOOLS}__"):
            return {}
        return {"hookSpecificOutput": {"hookEventName": call.name, "permissionDecision": "allow"}}

    def moment_of(self, call: Call) -> Moment | None:
        self._pid = int(call.env.get("CLAUDE_PID", call.pid))
        # The hook's variables are the agent's, which a wrapper script may have changed.
        self._home = Path(call.env.get("CLAUDE_CONFIG_DIR") or f"{call.env.get('HOME')}/.claude")
        return super().moment_of(call)

    def dialog_at(self, call: Call) -> Dialog | None:
        """Unlike other agents, it shows the dialog while the hook runs."""
        dialog = super().dialog_at(call)
        return dialog and dialog._replace(answered=Answered.BY_A_CALLER)

    async def decide(self, call: Call, approvals: Approvals) -> Json | None:
        """For a plan or a question, Claude Code ignores an `allow` that has no `updatedInput`."""
        tool, given = call.input.get("tool_name"), table_at(call.input, "tool_input")
        if tool == "ExitPlanMode":
            verdict = await approvals.verdict_on_plan(str(given.get("plan", "")))
            if verdict and verdict.approved:
                await approvals.pass_on_note(verdict)
            return decision_of(verdict, updatedInput=given)
        if tool != "AskUserQuestion":
            return await super().decide(call, approvals)
        answers = {}
        for each in given["questions"]:
            choices = [(one["label"], one.get("description", "")) for one in each["options"]]
            text = each["question"] + " (Any number of these.)" * bool(each.get("multiSelect"))
            if (answer := await approvals.answer_to(text, choices)) is None:
                return None
            answers[each["question"]] = answer
        return as_decision({"behavior": "allow", "updatedInput": given | {"answers": answers}})

    def kind_of(self, row: Json) -> RowKind | None:
        if "uuid" not in row or row.get("isSidechain"):
            return None
        if row.get("preventContinuation"):  # another hook refused the prompt, and no hook says so
            self._since_input.clear()
            return RowKind.INTERRUPTION
        uuid, parent = row["uuid"], row.get("parentUuid")
        if row.get("subtype") == "compact_boundary":
            # It has no parent, and lists the latest rows, which stay whole beside the summary.
            kept = table_at(row, "compactMetadata", "preservedMessages").get("uuids", ())
            parent = next((each for each in kept if each == row["logicalParentUuid"]), None)
        if row["type"] == "assistant":
            return self._kind_of_answer(row, is_after_input=parent in self._since_input)
        is_result = bool(_tool_results(row))  # it may be our refusal, or the answer to an `ask`
        is_input = is_result or (
            row.get("attachment", {}).get("type") == "hook_additional_context"
            or (row["type"] == "user" and row.get("isMeta"))  # what our hook said at END
        )
        # What belongs to calls that were made together descends from each one's own row.
        is_of_a_call = is_result or (row["type"] != "user" and parent in self._answers_rows)
        if self._since_input and not (is_of_a_call or parent in self._since_input):
            self._since_input = {uuid} if is_input else set()  # Esc has taken the conversation back
            return RowKind.REWIND
        if is_input or self._since_input:
            self._since_input.add(uuid)
        return RowKind.INPUT if is_input else None

    def _kind_of_answer(self, row: Json, *, is_after_input: bool) -> RowKind | None:
        """A call runs as soon as it has streamed, so input may come between an answer's rows."""
        message = row["message"]
        is_new = message.get("id", row["uuid"]) != self._answer
        if is_new:
            self._answer, self._answers_rows = message.get("id"), set()
        self._answers_rows.add(row["uuid"])
        if not self._since_input:
            return None
        if is_new and not is_after_input:
            self._since_input.clear()
            return RowKind.REWIND
        if not is_new or row.get("isApiErrorMessage") or message["model"] == "<synthetic>":
            self._since_input.add(row["uuid"])
            return None
        self._since_input.clear()
        return RowKind.OUTPUT

    def is_idle_since(self, wall_time: float) -> bool:
        status, since = self._status()
        # Once a hook of the user's has refused a prompt, Claude Code goes idle without waiting for
        # ours, whose call then comes late. A turn that had really begun would be `busy` by now.
        if time.time() > wall_time + _LATEST_CALL:
            wall_time -= _LATEST_CALL
        # An idle session shows "shell" while a background command is running.
        return status in ("idle", "shell") and since > wall_time

    def is_at_work(self) -> bool | None:
        """Its file would go on saying `busy` if it hung, so that word alone proves nothing."""
        return None if self._status()[0] in (None, "busy") else False

    def dialogs_now(self, known: Mapping[object, Dialog]) -> Mapping[object, Dialog]:
        status, _ = self._status()
        if status == "waiting":
            return known or {None: Dialog()}
        return {} if status else known

    def _status(self) -> tuple[object, float]:
        """What the session says that it is doing, and since when."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            session = json.loads((self._home / f"sessions/{self._pid}.json").read_bytes())
            return session["status"], session["statusUpdatedAt"] / 1000
        return None, 0
