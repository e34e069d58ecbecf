"""Each client's reading of turns that real agents had with a model that took its time.

A recording has the hooks' calls, the transcript's rows, and the last line of what a call `got`.
"""

import json

import pytest

from inboxd.agents.calls import Call
from inboxd.agents.clients import CLIENTS
from inboxd.agents.terminal.courier import Moment, Phase
from lab.sandbox import whole_lines
from support import PROJECT
from support.scene import Scene


class Replay(Scene):
    """One message comes just before the first call of the event `before`."""

    def __init__(self, recording, before, **keys):
        super().__init__(name := recording.partition("-")[0])
        client, last_lines, given = CLIENTS[name](), {}, None
        self.event, self.tools = None, []
        for line in whole_lines(PROJECT / f"tests/recorded/unhurried/{recording}.jsonl"):
            for old, new in last_lines.items():
                line = line.replace(old, new)
            step = json.loads(line)
            if "got" in step and given:
                last_lines[step["got"]] = given.parcel.last_line
            elif "row" in step and (kind := client.kind_of(step["row"])):
                self.row(kind, line)
            elif "call" in step:
                call = Call(1, {}, step["call"])
                if call.name == before and not self.event:
                    self.event = self.mail(**keys)
                decision = (moment := client.moment_of(call)) and self.hook(moment)
                given = decision and decision.handover
                if moment in (Moment.BEFORE_TOOL, Moment.BEFORE_BACKGROUND_TOOL):
                    self.tools.append("refused" if decision.text else "runs")


@pytest.mark.parametrize(
    ("recording", "before", "tools"),
    [
        ("claude-late-call", "PreToolUse", ["refused", "refused", "runs"]),
        ("codex-script", "PostToolUse", ["runs", "refused"]),
    ],
)
def test_calls_that_the_model_made_before_it_had_urgent_mail_are_refused(recording, before, tools):
    replay = Replay(recording, before, priority="urgent")
    assert (replay.tools, replay.after(60).had) == (tools, [replay.event])


def test_mail_that_claude_code_keeps_beside_its_summary_is_had():
    replay = Replay("claude-compaction", "PostToolBatch")
    assert replay.after(60).had == [replay.event]


def test_mail_that_codex_only_summarises_comes_again():
    replay = Replay("codex-compaction", "PostToolUse")
    assert replay.after(60).restaged == [replay.event]


@pytest.mark.parametrize(
    ("recording", "before"), [("codex-background", "PostToolUse"), ("qwen-memory", "PreToolUse")]
)
def test_work_after_a_turn_gets_no_mail_and_leaves_the_agent_idle(recording, before):
    replay = Replay(recording, before)
    assert (replay.phase, replay.courier.ledger.out, replay.wake_in) == (Phase.IDLE, [], 0)
