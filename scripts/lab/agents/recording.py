"""Recording what an agent's hooks and transcript say in a few trials, for the tests to replay.

Run as a program, this is `inboxd` with a tap on the host: `recording.py FILE launch ...`.
"""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from inboxd.__main__ import main
from inboxd.agents.calls import Call, Caller
from inboxd.agents.clients.claude import Claude
from inboxd.agents.clients.qwen import Qwen
from inboxd.agents.launch import launcher
from inboxd.agents.parcels import WAKE_LINE
from inboxd.agents.terminal.driver import Driver, Transcript
from inboxd.agents.terminal.member import Member
from lab.agents import trials
from lab.agents.releases import Release
from lab.agents.rig import Rig

_SCRIPTS = Path(__file__).parents[2]
_TAG = re.compile(r"End of inboxd delivery (\w+)\.")


def _shortened(value: Any, depth: int = 0) -> Any:
    """The shape stays, and so does the line that makes a receipt or a wake."""
    if isinstance(value, str):
        kept = [each[0] for each in _TAG.finditer(value)] + [WAKE_LINE] * (WAKE_LINE in value)
        return " ".join(dict.fromkeys(kept)) or value[:60]
    if isinstance(value, dict | list) and depth > 1 and not _TAG.search(json.dumps(value)):
        return type(value)()
    if isinstance(value, dict):
        return {key: _shortened(item, depth + 1) for key, item in value.items()}
    return [_shortened(item, depth + 1) for item in value] if isinstance(value, list) else value


def record(release: Release) -> None:
    path = _SCRIPTS.parent / f"tests/recorded/hooks/{release.name}-{release.version}.jsonl"
    with Rig(release) as rig:
        rig.inboxd = [sys.executable, "-m", __name__, str(tape := rig.home / "tape")]
        rig.env["PYTHONPATH"] = str(_SCRIPTS)
        rig.open(*rig.launch_line())
        for run in (trials.mid_turn, trials.end_of_turn, trials.subagent, trials.escape):
            run(rig)
        recorded = tape.read_text().replace(str(rig.home), "~")
        rig.write(path, recorded.replace(str(_SCRIPTS.parent), "~/inboxd"))


def _tap(tape: Path) -> None:
    def note(**step: Any) -> None:
        with tape.open("a") as file:
            print(json.dumps(step, separators=(",", ":")), file=file)

    route, tell, rows, stage = Member.route, Caller.tell, Transcript.new_rows, Driver.stage
    wake, is_idle_since = Qwen.wake, Claude.is_idle_since
    told: dict[Caller, str] = {}

    async def tapped_tell(caller: Caller, text: str) -> bool:
        told[caller] = text
        return await tell(caller, text)

    async def tapped_route(board: Member, call: Call, caller: Caller) -> None:
        await route(board, call, caller)
        if call.name != "Monitor":
            given = _TAG.search(told.pop(caller, ""))
            note(call=_shortened(dict(call.input)), gets=given and given[0])

    def tapped_rows(transcript: Transcript) -> Iterator[tuple[str, dict[str, Any]]]:
        for text, row in rows(transcript):
            note(row=_shortened(row))
            yield text, row

    async def tapped_stage(driver: Driver, events: Any) -> None:
        note(mail=len(events))
        await stage(driver, events)

    def tapped_wake(client: Qwen, text: str, title: str | None) -> bool:
        note(wake=_shortened(text))
        return wake(client, text, title)

    def tapped_idle(client: Claude, wall_time: float) -> bool:
        if is_idle := is_idle_since(client, wall_time):
            session = json.loads((Path.home() / f".claude/sessions/{client._pid}.json").read_text())
            note(status=session["status"])
        return is_idle

    us = "env", f"PYTHONPATH={_SCRIPTS}", sys.executable, "-m", "lab.agents.recording", str(tape)
    for owner, name, tapped in (
        (launcher, "MCP_COMMAND", (*us, "mcp")),
        (Caller, "tell", tapped_tell),
        (Member, "route", tapped_route),
        (Transcript, "new_rows", tapped_rows),
        (Driver, "stage", tapped_stage),
        (Qwen, "wake", tapped_wake),
        (Claude, "is_idle_since", tapped_idle),
    ):
        patch.object(owner, name, tapped).start()


if __name__ == "__main__":
    _tap(Path(sys.argv.pop(1)))
    main()
