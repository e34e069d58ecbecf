"""OpenCode 1 and 2: a plugin, in plugins/opencode/, turns their events into calls like hooks'.

The two have one command and no API in common. The plugin serves both, so that an upgrade needs no
new set-up. One half of it runs in OpenCode's server, and `tui.js` in each terminal.

Undocumented: that the mode is the first label under its prompt box; and in version 1, that its
screen and its server share a process.
"""

import json
import math
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import ClassVar

import anyio

from inboxd import ConfigError, UsageError
from inboxd.agents.calls import Call, Json
from inboxd.agents.clients.arguments import Arguments
from inboxd.agents.clients.base import (
    SERVER_NAME,
    Client,
    FileChange,
    Launch,
    Plan,
    Program,
    Site,
    merged,
    plugin_files,
    version_of,
)
from inboxd.agents.parcels import NOTHING_ATTACHED
from inboxd.agents.terminal.courier import Courier, Decision, Moment

_CONFIG, _SCREEN_CONFIG = "OPENCODE_CONFIG_CONTENT", "OPENCODE_TUI_CONFIG"
_LAUNCHED = "inboxd-launch"  # the id of a launch's plugin, and the name of its folder
_SIGN_OF_LIFE_WITHIN = 12.0
_TRIED = {"1": "1.19.5", "2": "2.2.5"}
_VALUED = {
    "-m", "--model", "-s", "--session", "--prompt", "--agent", "--log-level", "--port",
    "--hostname", "--mdns-domain", "--cors", "--replay-limit", "--server",
}  # fmt: skip
_BEFORE_A_RELATIVE_PATH = r'(?:(?<=")|(?<=\{file:))(?=\.\.?/)'


def _plugin_files(folder: Path, entry: Path, **settings: object) -> dict[Path, str | Json]:
    server_half = os.path.relpath(folder / "plugin.js", entry.parent)
    files = plugin_files("opencode", folder, **settings)
    return files | {entry: f'export {{ default }} from "./{server_half}"\n'}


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


# With no terminal, OpenCode must ask before it acts. It has no mode for that, only rules. Each of
# its agents, such as `build` and `plan`, has a list of them, and the last that matches a call
# decides. A plain "ask" at the end would loosen a "deny", be it the user's or that of `plan`. So
# each agent gets its own rules again, with "ask" in place of a blanket "allow".
_LISTED_AGENT = re.compile(r"^(\S.*) \(\w+\)\n *(?=\[)", re.MULTILINE)  # its rules follow, as JSON
_LISTINGS_IN_2 = 6  # tries; it refuses if its plugins take over 5 s, as on a busy machine

_Rule = tuple[str, str, str]  # the tools that it is for, its pattern, and what it decides


def _asking(tool: str, theirs: Sequence[_Rule]) -> dict[str, str]:
    """What is decided for each pattern, in their order."""
    rules = {"*": "ask"}
    for _, pattern, verdict in (each for each in theirs if fnmatchcase(tool, each[0])):
        rules.pop(pattern, None)  # so that it moves to the end
        rules[pattern] = "ask" if (pattern, verdict) == ("*", "allow") else verdict
    return rules


def _config_for_1(listing: str, env: Mapping[str, str]) -> Json:
    """A tool that the user has named in OPENCODE_PERMISSION keeps the rules given there."""
    named = json.loads(env.get("OPENCODE_PERMISSION") or "{}")
    tools = [t for t in ("edit", "bash", "webfetch") if not any(fnmatchcase(t, n) for n in named)]
    agents = {}
    for found in _LISTED_AGENT.finditer(listing):
        listed = json.JSONDecoder().raw_decode(listing, found.end())[0]
        theirs = [(each["permission"], each["pattern"], each["action"]) for each in listed]
        # A key that the user has too would be merged into theirs, and keep their order.
        agents[found[1]] = {"permission": {f"{t[:-1]}?": _asking(t, theirs) for t in tools}}
    return {"agent": agents}


def _config_for_2(listing: str) -> Json:
    agents = {}
    for agent in json.loads(listing)["data"]:
        theirs = [(e["action"], e["resource"], e["effect"]) for e in agent["permissions"]]
        ours = [
            {"action": tool, "resource": pattern, "effect": verdict}
            for tool in ("edit", "shell", "webfetch")
            for pattern, verdict in _asking(tool, theirs).items()
        ]
        agents[agent["id"]] = {"permissions": ours}
    return {"agents": agents}


async def _output_of(argv: Sequence[str], env: Mapping[str, str], cwd: str) -> str:
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as shown:
        await anyio.run_process(
            argv, stdin=subprocess.DEVNULL, stdout=shown, stderr=subprocess.DEVNULL, cwd=cwd,
            env=env, check=False,
        )  # fmt: skip
        shown.seek(0)
        return shown.read()


async def _listing_of_2(command: str, env: Mapping[str, str], cwd: str) -> str:
    """From a private server: the one that terminals share would keep the member's variables."""
    env, listing = {**env, "OPENCODE_PASSWORD": os.urandom(16).hex()}, ""
    serve = command, "serve", "--stdio", "--port", "0"  # it ends when its input is closed
    async with await anyio.open_process(
        serve, stderr=subprocess.DEVNULL, cwd=cwd, env=env
    ) as server:
        assert server.stdout
        url = json.loads(await anext(server.stdout, b""))["url"]
        for _ in range(_LISTINGS_IN_2):
            request = command, "api", "--server", url, "GET", "/api/agent"
            if '"permissions"' in (listing := await _output_of(request, env, cwd)):
                break
        server.terminate()
    return listing


async def _variables_for_asking(command: str, env: Mapping[str, str], cwd: str) -> dict[str, str]:
    """Raises ConfigError if it cannot be made to ask."""
    shown = await _output_of([command, "--version"], env, cwd)
    if not (version := re.search(r"(\d+)\.\d+\.\d+", shown)):
        raise ConfigError("`opencode --version` does not show its version; run that")
    is_1, ours = int(version[1]) < 2, {}
    with suppress(ValueError, LookupError, TypeError, ProcessLookupError):
        if is_1:
            ours = _config_for_1(await _output_of([command, "agent", "list"], env, cwd), env)
        else:
            ours = _config_for_2(await _listing_of_2(command, env, cwd))
    if not any(ours.values()):
        listing = "agent list" if is_1 else "debug agents"
        raise ConfigError(f"`opencode {listing}` does not show its rules; run that")
    config = merged(env.get(_CONFIG) or "{}", _CONFIG, ours)
    return {_CONFIG: json.dumps(config)}


class OpenCodeCourier(Courier):
    """The plugin reports proof itself, has no END, and takes a wake in mid-turn."""

    shows_lines_at = (Moment.PROMPT, Moment.BEFORE_TOOL)
    _reminder: str | None = None  # to wake the agent with

    def _on_turn_over(self, now: float) -> None:
        if self.phase.is_busy:
            self._reminder = self._take_reminder()
        super()._on_turn_over(now)

    def _rest_after_a_cut(self, now: float) -> None:
        """Every turn ends as one that is cut short does, so that is no reason to rest."""

    def _on_prompt(self, prompt: str, now: float) -> Decision:
        self._reminder = None
        return super()._on_prompt(prompt, now)

    @property
    def _wake_wanted_at(self) -> float:
        return 0 if self._reminder else super()._wake_wanted_at

    def begin_wake(self, now: float) -> Decision:
        wake, reminder, self._reminder = super().begin_wake(now), self._reminder, None
        return Decision(reminder) if reminder else wake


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
        "Proof": Moment.PROOF,
    }
    courier = OpenCodeCourier
    tool_prefix = f"{SERVER_NAME}_"
    wakes_by_monitor = True
    path_variables = ("OPENCODE_CONFIG", "OPENCODE_CONFIG_DIR")
    acp = Program(
        name, ["opencode", "acp"], "opencode-ai", "opencode auth login",
        asking_variables=_variables_for_asking,
    )  # fmt: skip
    needs = ()  # its plugin is a copy, and runs no hook
    follows_worktrees = True

    def __init__(self) -> None:
        self._alive_until = math.inf  # only version 2's service gives signs of life

    def is_at_work(self) -> bool | None:
        return False if time.monotonic() > self._alive_until else None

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
        if call.input.get("is_attended") or self._alive_until < math.inf:
            self._alive_until = time.monotonic() + _SIGN_OF_LIFE_WITHIN
        if call.name in ("Obstacle", "Prompt"):  # the plugin says why it keeps a wake back
            self.wake_refusal = str(call.input.get("obstacle", ""))
        return super().moment_of(call)

    def has_dialog_at(self, call: Call) -> bool | None:
        return super().has_dialog_at(call) if call.name == "Dialog" else None

    def answer(self, call: Call, text: str) -> Json:
        """The plugin fetches the mail before it starts a turn, so it can leave an empty one out."""
        return {"is_void": True} if text == NOTHING_ATTACHED else super().answer(call, text)

    def plan(self, launch: Launch) -> Plan:
        given, plugin = Arguments.of(launch.args, _VALUED), launch.folder / _LAUNCHED
        if given.verb == "attach" or given.has("--attach", "--server"):
            raise UsageError("attached to a server, OpenCode runs where inboxd's plugin cannot")
        is_version_1 = (version_of(launch.program) or "1").startswith(("0", "1"))
        theirs, entry = os.environ.get(_CONFIG) or "{}", plugin / "index.js"
        listing = ("plugin", entry) if is_version_1 else ("plugins", plugin)
        config = _with_plugin(theirs, _CONFIG, *listing)
        files = _plugin_files(
            plugin, entry, id=_LAUNCHED, sessions=str(launch.folder), serverName=SERVER_NAME,
            server={"command": launch.mcp_command, "environment": launch.variables},
            isOneShot=self.is_one_shot(launch.args),
        )  # fmt: skip
        plan = Plan([launch.program, *launch.args], {_CONFIG: json.dumps(config)}, files)
        if is_version_1:
            _add_plugin_to_screen(plugin, plan)
        elif not given.has("--standalone"):  # the shared service would keep our plugin, or lack it
            plan.argv.insert(1 + given.end, "--standalone")
        return plan
