"""Gemini CLI: an extension and a policy in its own folder, since no flag adds either for one run.

Its flags for policies and allowed tools would replace the user's. Only typing wakes it.

Undocumented: the rows of its transcript, that subagents run inside `invoke_agent`, and that
an MCP server with an empty command is passed over.
"""

import os
import shlex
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
    setting_in,
    table_at,
)
from inboxd.agents.parcels import REMINDER, WAKE_LINE
from inboxd.agents.terminal.courier import Courier, Decision, Moment, RowKind

# With GITHUB_SHA set, Gemini hides from hooks nearly all variables that lack this prefix.
_VARIABLE = "GEMINI_CLI_INBOXD_LAUNCH"  # the launch's folder; without it the extension does nothing
_SHELL = "GEMINI_CLI_INBOXD_SHELL"
_ENABLEMENT = "extensions/extension-enablement.json"
_NOWHERE = "!/*"  # of the rules in that file, the last that matches a folder holds
_SUBAGENT_TOOL = "invoke_agent"
_ENDED_BY_A_HOOK = ("Agent execution blocked", "Agent execution stopped")
_HOOK = f'[ ! -f "${_VARIABLE}/hook" ] || . "${_VARIABLE}/hook"'
# Gemini fills the variables in, and passes over a server whose command is empty.
_SERVER = {"command": f"${{{_SHELL}:-}}", "args": [f"${{{_VARIABLE}}}/mcp"]}
_POLICY = """\
# Written by `inboxd {verb}`. This server exists only {when}.
[[rule]]
mcpName = "{server}"
toolName = "*"
decision = "allow"
priority = 0
"""


def _turned_off(site: Site, home: Path) -> list[str]:
    """The rules with which the user has turned our extension off in some folders."""
    rules = table_at(site.found_keys(home / _ENABLEMENT), TEAM_SERVER_NAME).get("overrides")
    listed = rules if isinstance(rules, list) else []
    return [each for each in listed if str(each).startswith("!") and each != _NOWHERE]


def extension_hindrance(site: Site, home: Path) -> Hindrance | None:
    for rule in _turned_off(site, home):
        if any(f"{each}/".startswith(rule[1:].removesuffix("*")) for each in site.worktrees):
            return hooks_turned_off(f"the rule {rule}", home / _ENABLEMENT)
    return None


def extension_for(
    site: Site, home: Path, manifest: str, server: Json, hooks: Json
) -> list[FileChange]:
    """An extension that is on only in these worktrees. Qwen Code's are made in the same way."""
    folder, name = home / "extensions", TEAM_SERVER_NAME
    overrides = [_NOWHERE, *(f"{each}/*" for each in site.worktrees), *_turned_off(site, home)]
    return [
        FileChange(home / _ENABLEMENT, keys={name: {"overrides": overrides}}),
        FileChange(
            folder / name / manifest,
            {"name": name, "version": "1.0.0", "mcpServers": {name: server}},
        ),
        FileChange(folder / name / "hooks/hooks.json", {"hooks": hooks}),
    ]


class GeminiCourier(Courier):
    """Gemini gives the model a hook's text at END as the user's own words, so that is no mail.

    Its later sessions have no START, so a PROMPT has the primer.
    """

    def __init__(self, primer: str, **terms: bool) -> None:
        super().__init__(primer, **terms | {"has_missed_the_start": True})

    def on_new_session(self) -> None:
        super().on_new_session()
        self._owes_primer = True

    def _prolong_with_mail(self) -> Decision:
        """Prolonging a turn fires a PROMPT, which takes the mail."""
        return Decision(WAKE_LINE)

    def take_lines(self, moment: Moment, decision: Decision) -> list[str]:
        """Beside a block of ours, Gemini would take the lines for its reason."""
        return [] if decision.text else super().take_lines(moment, decision)


class Gemini(Client):
    name = "gemini"
    title = "Gemini CLI"
    tried = "0.72.0"
    moments: ClassVar = {
        "SessionStart": Moment.START,
        "BeforeAgent": Moment.PROMPT,
        "BeforeTool": Moment.BEFORE_TOOL,
        "AfterTool": Moment.TOOL,
        "AfterAgent": Moment.END,
    }
    courier = GeminiCourier
    tool_prefix = f"mcp_{TEAM_SERVER_NAME}_"
    launch_variable = _VARIABLE
    path_variables = ("GEMINI_CLI_HOME", "GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG")
    plain_variables = ("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION")
    acp = Program(
        name, ["gemini", "--acp"], "@google/gemini-cli", "run gemini, then /auth", "default"
    )

    def __init__(self) -> None:
        self._subagents = 0
        self._answers: set[str] = set()

    def is_one_shot(self, args: Sequence[str]) -> bool:
        return Arguments.of(args, ("-e", "-i", "-m", "-o", "-p", "-r", "-w")).has("-p", "--prompt")

    def files_of_a_launch(self) -> list[Path]:
        home = self.home(os.environ)
        extension = home / "extensions/inboxd"
        return [
            extension / "gemini-extension.json",
            extension / "hooks/hooks.json",
            home / "policies/inboxd.toml",
        ]

    def plan(self, launch: Launch) -> Plan:
        manifest_path, hooks_path, policy_path = self.files_of_a_launch()
        policy = _POLICY.format(verb="launch gemini", when="during a launch", server=SERVER_NAME)
        manifest = {"name": "inboxd", "version": "1.0.0", "mcpServers": {SERVER_NAME: _SERVER}}
        variables = (f"{name}={value}" for name, value in launch.variables.items())
        mcp = shlex.join(["exec", "env", *variables, *launch.mcp_command])
        return Plan(
            [launch.program, *launch.args],
            {_VARIABLE: str(launch.folder), _SHELL: "/bin/sh"},
            {
                manifest_path: manifest,
                hooks_path: {"hooks": self._hooks(_HOOK)},
                policy_path: policy,
                launch.folder / "hook": f"{launch.hook_command}\n",
                launch.folder / "mcp": f"{mcp}\n",
            },
            can_be_woken=False,
        )

    def _hooks(self, command: str) -> Json:
        hooks = hooks_for(command, [*self.moments, "Notification"])
        for (group,) in hooks.values():
            group["hooks"][0]["name"] = "inboxd"  # or Gemini shows the whole command as it runs
        return hooks

    @staticmethod
    def home(env: Mapping[str, str]) -> Path:
        return Path(env.get("GEMINI_CLI_HOME") or Path.home(), ".gemini").absolute()

    def set_up_user(self, site: Site, home: Path) -> list[FileChange]:
        hooks = self._hooks(hook_command(site.sessions, "PPID"))
        policy = _POLICY.format(verb="init", when="in its projects", server=TEAM_SERVER_NAME)
        return [
            *extension_for(site, home, "gemini-extension.json", site.mcp_server, hooks),
            FileChange(home / f"policies/{TEAM_SERVER_NAME}.toml", policy),
        ]

    def hindrance(self, site: Site, home: Path) -> Hindrance | None:
        for each in site.worktrees:
            paths = Path(each, ".gemini/settings.json"), home / "settings.json"
            is_on, path = setting_in(paths, "hooksConfig", "enabled")
            if is_on is False:
                return hooks_turned_off("hooksConfig.enabled set to false", path)
            for path in paths:
                names, _ = setting_in([path], "hooksConfig", "disabled")
                if isinstance(names, list) and "inboxd" in names:
                    return hooks_turned_off("inboxd in hooksConfig.disabled", path)
            trust, path = setting_in([home / "trustedFolders.json"], each)
            if trust == "DO_NOT_TRUST":
                return hooks_turned_off(f"DO_NOT_TRUST for {each}", path)
        return extension_hindrance(site, home)

    def plan_in_project(self, session: str | None) -> Plan:
        return Plan([], can_be_woken=False)

    def plan_in_launch(self, folder: Path, is_one_shot: bool) -> Plan:
        self.tool_prefix = f"mcp_{SERVER_NAME}_"
        return super().plan_in_launch(folder, is_one_shot)

    def resumes_the_latest(self, args: Sequence[str]) -> bool:
        given = Arguments.of(args, ("-r", "--resume"))
        return given.has("-r", "--resume") and given.value_of("-r", "--resume") in (None, "latest")

    def moment_of(self, call: Call) -> Moment | None:
        """A subagent's tool calls look like the agent's, so none gets mail while one runs."""
        if call.name == "SessionStart" and call.input.get("source") in ("resume", "clear"):
            return None  # Gemini drops what a hook gives it then
        if call.name.endswith(("Agent", "Start")):
            self._subagents = 0
        elif call.input.get("tool_name") == _SUBAGENT_TOOL:
            self._subagents = max(0, self._subagents + (1 if call.name == "BeforeTool" else -1))
            if (call.name, self._subagents) == ("BeforeTool", 1):
                return Moment.BEFORE_TOOL
        if self._subagents or call.input.get("tool_response", {}).get("error"):
            return None  # Gemini drops what a hook adds to a tool's error
        return super().moment_of(call)

    def last_words_at(self, call: Call) -> object:
        return call.input.get("prompt_response")

    def has_dialog_at(self, call: Call) -> bool | None:
        is_asking = call.input.get("notification_type") == "ToolPermission"
        return is_asking or super().has_dialog_at(call)

    def answer(self, call: Call, text: str) -> Json:
        if call.name != "BeforeTool":
            return super().answer(call, text)
        self._subagents = 0  # if this call was to start one, it will not now
        return {"decision": "deny", "reason": text}

    def kind_of(self, row: Json) -> RowKind | None:
        if row["type"] == "gemini":
            # Gemini writes an answer's row again as its tools run. Its own rows have no `model`.
            is_new = "model" in row and row["id"] not in self._answers
            self._answers.add(row["id"])
            return RowKind.OUTPUT if is_new else None
        if row["type"] == "error" and "API Error" in str(row["content"]):
            return RowKind.REFUSAL
        if row["type"] == "error" or row["content"] == "Request cancelled.":
            return RowKind.INTERRUPTION
        if str(row["content"]).startswith(_ENDED_BY_A_HOOK) and row["type"] != "user":
            # No hook reports that another has refused a prompt. Our own block prolongs the turn.
            is_ours = WAKE_LINE.partition(",")[0] in row["content"] or REMINDER in row["content"]
            return None if is_ours else RowKind.INTERRUPTION
        return RowKind.INPUT if row["type"] == "user" else None
