"""OpenCode: a plugin, opencode.js, that turns its events into calls like the others' hooks."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from inboxd import UsageError
from inboxd.agents.calls import Call
from inboxd.agents.clients.arguments import Arguments
from inboxd.agents.clients.base import SERVER_NAME, Client, FileChange, Launch, Plan, Site, merged
from inboxd.agents.courier import Moment, Traits

CONFIG_VARIABLE, _SCREEN_CONFIG = "OPENCODE_CONFIG_CONTENT", "OPENCODE_TUI_CONFIG"
_PLUGIN_NAME, _PRIMER_NAME = "inboxd-plugin.js", "inboxd-primer.md"
_SCREEN_CONFIG_NAME = "inboxd-screen.json"
_VALUED = {
    "-m", "--model", "-s", "--session", "--prompt", "--agent", "--log-level", "--port",
    "--hostname", "--mdns-domain", "--cors", "--replay-limit",
}  # fmt: skip


def _plugin(settings: Mapping[str, object]) -> str:
    return f"const launch = {json.dumps(settings)}\n{Path(__file__).with_suffix('.js').read_text()}"


def _add_plugin_to_screen(launch: Launch, plan: Plan) -> None:
    """A file of the user's own is left in force, and mail then brings its session to the screen."""
    named = os.environ.get(_SCREEN_CONFIG)
    if not named or Path(named).name == _SCREEN_CONFIG_NAME:
        plugin, config = launch.folder / "inboxd-screen.js", launch.folder / _SCREEN_CONFIG_NAME
        plan.files[plugin] = Path(__file__).with_name("opencode_screen.js").read_text()
        plan.files[config] = {"plugin": [plugin.as_uri()]}
        plan.variables[_SCREEN_CONFIG] = str(config)


class OpenCode(Client):
    name = "opencode"
    title = "OpenCode"
    tried = "1.19.5"
    moments: ClassVar = {
        "Prompt": Moment.PROMPT,
        "BeforeTool": Moment.BEFORE_TOOL,
        "Refusal": Moment.REFUSAL,
        "Retry": Moment.RETRY,
        "Idle": Moment.IDLE,
        "Receipt": Moment.PROOF,  # the plugin's word, since release 0.2
    }
    traits = Traits(
        wakes_by_monitor=True,
        takes_wakes_in_a_turn=True,
        reports_proof=True,
        shows_lines_at=(Moment.PROMPT, Moment.BEFORE_TOOL),
    )
    needs = ()  # its plugin is a copy, and runs no hook
    wake_refusal = "when no conversation is on its screen"
    follows_worktrees = True

    def is_one_shot(self, args: Sequence[str]) -> bool:
        return Arguments.of(args, _VALUED).verb == "run"

    @staticmethod
    def home(env: Mapping[str, str]) -> Path:
        return Path(env.get("XDG_CONFIG_HOME") or Path.home() / ".config", "opencode").absolute()

    def set_up_user(self, site: Site, home: Path) -> list[FileChange]:
        settings = {
            "projects": list(site.worktrees),
            "sessions": site.sessions,
            "server": {"name": SERVER_NAME, "command": list(site.host_command)},
        }
        return [FileChange(home / "plugins/inboxd.js", _plugin(settings))]

    def resuming(self, session: str) -> list[str]:
        return ["--session", session]

    def has_dialog_at(self, call: Call) -> bool | None:
        return bool(call.input["is_open"]) if call.name == "Dialog" else None

    def plan(self, launch: Launch) -> Plan:
        plugin, primer = launch.folder / _PLUGIN_NAME, launch.folder / _PRIMER_NAME
        given, is_one_shot = Arguments.of(launch.args, _VALUED), self.is_one_shot(launch.args)
        if given.verb == "attach" or given.has("--attach"):
            raise UsageError("attached to a server, OpenCode runs where inboxd's plugin cannot")
        settings = {
            "sessions": str(launch.folder),
            "agent": given.value_of("--agent"),
            "model": given.value_of("-m", "--model"),
            "resumes": given.has("-c", "--continue", "-s", "--session"),
            "promptsItself": is_one_shot or given.has("--prompt"),
            "isHeadless": is_one_shot,
        }
        server = {"type": "local", "command": launch.mcp_command, "environment": launch.variables}
        ours = {
            "plugin": [plugin.as_uri()],
            "instructions": [str(primer)],
            "mcp": {SERVER_NAME: server},
        }
        config = merged(os.environ.get(CONFIG_VARIABLE) or "{}", CONFIG_VARIABLE, ours)
        # A launch from within another inherits that one's plugin and primer.
        for key, name in (("plugin", _PLUGIN_NAME), ("instructions", _PRIMER_NAME)):
            *theirs, own = config[key]
            config[key] = [*(each for each in theirs if not str(each).endswith(f"/{name}")), own]
        plan = Plan(
            [launch.program, *launch.args],
            {CONFIG_VARIABLE: json.dumps(config)},
            {plugin: _plugin(settings), primer: launch.primer},
        )
        _add_plugin_to_screen(launch, plan)
        return plan
