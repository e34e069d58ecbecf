"""Making OpenCode ask before it acts. It has no mode for that, only rules.

Each of its agents, such as `build` and `plan`, has a list of rules, and the last that matches a
call decides. A plain "ask" at the end would loosen a "deny", be it the user's or that of `plan`.
So each agent gets its own rules again, with "ask" in place of a blanket "allow".
"""

import json
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

import anyio

from inboxd import ConfigError
from inboxd.agents.calls import Json
from inboxd.agents.clients.base import merged
from inboxd.agents.clients.opencode import CONFIG_VARIABLE

_LISTED_AGENT = re.compile(r"^(\S.*) \(\w+\)\n *(?=\[)", re.MULTILINE)  # its rules follow, as JSON
_LISTING_IN_1 = ("agent", "list")
# `debug agents` would start the service that all terminals share, with the member's variables.
_LISTING_IN_2 = ("api", "--standalone", "GET", "/api/agent")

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


async def variables_for_asking(command: str, env: Mapping[str, str], cwd: str) -> dict[str, str]:
    """Raises ConfigError if it cannot be made to ask."""

    async def output_of(*arguments: str) -> str:
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as shown:
            await anyio.run_process(
                [command, *arguments], stdin=subprocess.DEVNULL, stdout=shown,
                stderr=subprocess.DEVNULL, cwd=cwd, env=env, check=False,
            )  # fmt: skip
            shown.seek(0)
            return shown.read()

    if not (version := re.search(r"(\d+)\.\d+\.\d+", await output_of("--version"))):
        raise ConfigError("`opencode --version` does not show its version; run that")
    arguments = _LISTING_IN_1 if (is_1 := int(version[1]) < 2) else _LISTING_IN_2
    listing, ours = await output_of(*arguments), {}
    with suppress(ValueError, LookupError, TypeError):
        ours = _config_for_1(listing, env) if is_1 else _config_for_2(listing)
    if not any(ours.values()):
        raise ConfigError(f"`opencode {' '.join(arguments)}` does not show its rules; run that")
    config = merged(env.get(CONFIG_VARIABLE) or "{}", CONFIG_VARIABLE, ours)
    return {CONFIG_VARIABLE: json.dumps(config)}
