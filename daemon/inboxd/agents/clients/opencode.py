"""OpenCode: a plugin, opencode.js, that turns its events into calls like the others' hooks."""

import json
import os
from itertools import pairwise
from pathlib import Path
from typing import ClassVar

from inboxd.agents.clients.base import SERVER_NAME, Client, Launch, Plan, merged
from inboxd.agents.courier import Moment, Traits

_CONFIG = "OPENCODE_CONFIG_CONTENT"


def _value_of(args: list[str], *flags: str) -> str | None:
    for word, following in pairwise([*args, ""]):
        flag, equals, value = word.partition("=")
        if flag in flags:
            return value if equals else following
    return None


class OpenCode(Client):
    title = "OpenCode"
    tried = "1.19.5"
    moments: ClassVar = {
        "Prompt": Moment.PROMPT,
        "Idle": Moment.IDLE,
        "Receipt": Moment.RECEIPT,
    }
    traits = Traits(wakes_by_monitor=True, reports_receipts=True)

    def plan(self, launch: Launch) -> Plan:
        plugin, primer = launch.folder / "inboxd.js", launch.folder / "primer.md"
        args, is_headless = list(launch.args), "run" in launch.args
        settings = {
            "socket": launch.socket,
            "session": _value_of(args, "-s", "--session"),
            "agent": _value_of(args, "--agent"),
            "model": _value_of(args, "-m", "--model"),
            "continues": not {"-c", "--continue"}.isdisjoint(args),
            "promptsItself": is_headless or any(word.startswith("--prompt") for word in args),
        }
        source = Path(__file__).with_suffix(".js").read_text()
        server = {"type": "local", "command": launch.mcp_command, "environment": launch.variables}
        ours = {
            "plugin": [plugin.as_uri()],
            "instructions": [str(primer)],
            "mcp": {SERVER_NAME: server},
        }
        config = merged(os.environ.get(_CONFIG) or "{}", _CONFIG, ours)
        return Plan(
            [launch.program, *args],
            {_CONFIG: json.dumps(config)},
            {plugin: f"const launch = {json.dumps(settings)}\n{source}", primer: launch.primer},
            is_headless=is_headless,
        )
