"""OpenCode 1 and 2: a plugin, in opencode_plugin/, turns their events into calls like hooks'.

The two have one command and no API in common. The plugin serves both, so that an upgrade needs no
new set-up. One half of it runs in OpenCode's server, and `tui.js` in each terminal.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from inboxd import ConfigError, UsageError
from inboxd.agents.calls import Call, Json
from inboxd.agents.clients.arguments import Arguments
from inboxd.agents.clients.base import (
    SERVER_NAME,
    Client,
    FileChange,
    Launch,
    Plan,
    Site,
    merged,
    version_of,
)
from inboxd.agents.courier import Moment, Traits
from inboxd.agents.parcels import NOTHING_ATTACHED

CONFIG_VARIABLE, _SCREEN_CONFIG = "OPENCODE_CONFIG_CONTENT", "OPENCODE_TUI_CONFIG"
_SOURCES = Path(__file__).with_name("opencode_plugin")
_LAUNCHED = "inboxd-launch"  # the id of a launch's plugin, and the name of its folder
_TRIED = {"1": "1.19.5", "2": "2.2.5"}
_VALUED = {
    "-m", "--model", "-s", "--session", "--prompt", "--agent", "--log-level", "--port",
    "--hostname", "--mdns-domain", "--cors", "--replay-limit", "--server",
}  # fmt: skip
_BEFORE_A_RELATIVE_PATH = r'(?:(?<=")|(?<=\{file:))(?=\.\.?/)'


def _plugin_files(folder: Path, entry: Path, **settings: object) -> dict[Path, str | Json]:
    sources = {folder / each.name: each.read_text() for each in sorted(_SOURCES.glob("*.js"))}
    server_half = os.path.relpath(folder / "plugin.js", entry.parent)
    return {
        **sources,
        folder / "settings.js": f"export default {json.dumps(settings, indent=2)}\n",
        entry: f'export {{ default }} from "./{server_half}"\n',
    }


def _with_plugin(config: str, source: str, key: str, plugin: Path) -> Json:
    """A launch from within another inherits that one's plugin, which is taken out."""
    both = merged(config, source, {key: [plugin.as_uri()]})
    *theirs, ours = both[key]
    return both | {key: [*(each for each in theirs if f"/{_LAUNCHED}" not in str(each)), ours]}


def _add_plugin_to_screen(plugin: Path, plan: Plan) -> None:
    """Version 1 finds a screen's plugins only in a config, so one of the user's own is copied."""
    theirs, named = "{}", Path(os.environ.get(_SCREEN_CONFIG, "")).absolute()
    with suppress(OSError):
        beside = json.dumps(f"{named.parent}/")[1:-1]
        theirs = re.sub(_BEFORE_A_RELATIVE_PATH, lambda _: beside, named.read_text())
    try:
        config = _with_plugin(theirs, str(named), "plugin", plugin / "tui.js")
    except ConfigError as error:
        plan.notes.append(f"{error}. So mail comes only with your prompts.")
    else:
        plan.files[plugin / "tui.json"] = config
        plan.variables[_SCREEN_CONFIG] = str(plugin / "tui.json")


def _listing_for_the_screen(site: Site, home: Path) -> list[FileChange]:
    """Version 1 reads both of these files. Version 2 needs neither, and copies the second."""
    for path in (home / "tui.jsonc", home / "tui.json"):
        with suppress(ConfigError):  # we cannot edit one that has comments
            site.planned_keys(path)
            keys = {"plugin": ["./plugins/inboxd/tui.js"]}
            otherwise = "So OpenCode 1 gets mail only with your prompts."
            return [FileChange(path, keys=keys, otherwise=otherwise)]
    return []


class OpenCode(Client):
    name = "opencode"
    title = "OpenCode"
    tried = _TRIED["2"]
    moments: ClassVar = {
        "SessionStart": Moment.START,
        "Prompt": Moment.PROMPT,
        "BeforeTool": Moment.BEFORE_TOOL,
        "Busy": Moment.BEFORE_TOOL,  # a turn with no prompt; the plugin takes no mail from this
        "Refusal": Moment.REFUSAL,
        "Retry": Moment.RETRY,
        "Idle": Moment.IDLE,
        "Receipt": Moment.PROOF,
    }
    traits = Traits(
        wakes_by_monitor=True,
        takes_wakes_in_a_turn=True,
        reports_proof=True,
        tool_prefix=f"{SERVER_NAME}_",
        shows_lines_at=(Moment.PROMPT, Moment.BEFORE_TOOL),
    )
    needs = ()  # its plugin is a copy, and runs no hook
    follows_worktrees = True

    def tried_like(self, version: str) -> str | None:
        return _TRIED.get(version.partition(".")[0])

    def is_one_shot(self, args: Sequence[str]) -> bool:
        return Arguments.of(args, _VALUED).verb == "run"

    @staticmethod
    def home(env: Mapping[str, str]) -> Path:
        return Path(env.get("XDG_CONFIG_HOME") or Path.home() / ".config", "opencode").absolute()

    def set_up_user(self, site: Site, home: Path) -> list[FileChange]:
        # A launched agent's shell may have started version 2's service, which then has its receipt.
        server = {"command": list(site.host_command), "environment": {"INBOXD_RECEIPT": ""}}
        files = _plugin_files(
            home / "plugins/inboxd", home / "plugins/inboxd.js", id="inboxd",
            sessions=site.sessions, serverName=SERVER_NAME, server=server,
            projects=list(site.worktrees),
        )  # fmt: skip
        return [FileChange(*each) for each in files.items()] + _listing_for_the_screen(site, home)

    def is_attended(self, start: Call, args: Sequence[str]) -> bool:
        """Version 2's service is no terminal, so its plugin says that it speaks for one."""
        return bool(start.input.get("is_attended")) or super().is_attended(start, args)

    def resuming(self, session: str) -> list[str]:
        return ["--session", session]

    def moment_of(self, call: Call) -> Moment | None:
        if call.name in ("Obstacle", "Prompt"):  # the plugin says why it keeps a wake back
            self.wake_refusal = str(call.input.get("obstacle", ""))
        return super().moment_of(call)

    def has_dialog_at(self, call: Call) -> bool | None:
        return bool(call.input["is_open"]) if call.name == "Dialog" else None

    def answer(self, call: Call, text: str) -> Json:
        """The plugin fetches the mail before it starts a turn, so it can leave an empty one out."""
        return {"is_void": True} if text == NOTHING_ATTACHED else super().answer(call, text)

    def plan(self, launch: Launch) -> Plan:
        given, plugin = Arguments.of(launch.args, _VALUED), launch.folder / _LAUNCHED
        if given.verb == "attach" or given.has("--attach", "--server"):
            raise UsageError("attached to a server, OpenCode runs where inboxd's plugin cannot")
        is_version_1 = (version_of(launch.program) or "1").startswith(("0", "1"))
        theirs, entry = os.environ.get(CONFIG_VARIABLE) or "{}", plugin / "index.js"
        listing = ("plugin", entry) if is_version_1 else ("plugins", plugin)
        config = _with_plugin(theirs, CONFIG_VARIABLE, *listing)
        files = _plugin_files(
            plugin, entry, id=_LAUNCHED, sessions=str(launch.folder), serverName=SERVER_NAME,
            server={"command": launch.mcp_command, "environment": launch.variables},
            isOneShot=self.is_one_shot(launch.args),
        )  # fmt: skip
        plan = Plan([launch.program, *launch.args], {CONFIG_VARIABLE: json.dumps(config)}, files)
        if is_version_1:
            _add_plugin_to_screen(plugin, plan)
        elif not given.has("--standalone"):  # the shared service would keep our plugin, or lack it
            plan.argv.insert(1 + given.end, "--standalone")
        return plan
