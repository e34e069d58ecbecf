"""Making OpenCode ask before it acts. It has no mode for that, only rules.

Each of its agents, such as `build` and `plan`, has a list of rules, and the last that matches a
call decides. A plain "ask" at the end would loosen a "deny", be it the user's or that of `plan`.
So each agent gets its own rules again, with "ask" in place of a blanket "allow".
"""

import json
import os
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


async def variables_for_asking(command: str, env: Mapping[str, str], cwd: str) -> dict[str, str]:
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
    config = merged(env.get(CONFIG_VARIABLE) or "{}", CONFIG_VARIABLE, ours)
    return {CONFIG_VARIABLE: json.dumps(config)}
