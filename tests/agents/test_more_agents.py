"""pi, Copilot and Grok: their set-up, and what is peculiar to each.

scripts/check-agents runs the real ones, and the calls and rows here are as those made them.
"""

import json
import os
import subprocess
import sys

import pytest

import inboxd
from inboxd.agents.launch import hook
from inboxd.agents.parcels import BARE_WAKE_LINE, END_THE_TURN
from lab.sandbox import wait_for
from support import script
from support.launched import explanation
from support.tied import files, git, keys_of, put, run, shop  # noqa: F401

# ruff: noqa: F811 (the tests take the fixtures that are imported)

THREE = "pi", "copilot", "grok"
# Our MCP server, with an input that stays open, and whose agent counts as being on a terminal.
_SERVER = """
import os
from inboxd.__main__ import main
from inboxd.agents.clients.base import Client
Client.is_attended = lambda *_: True
os.chdir("shop")
os.dup2(os.pipe()[0], 0)
main()
"""


@pytest.fixture(autouse=True)
def installed(box, shop):
    for name in THREE:
        script(box, f"bin/{name}", "")


def test_init_hides_its_files_from_git_and_undo_leaves_no_trace(box, shop, run):
    put(shop / ".grok/config.toml", '[permission]\nallow = ["Bash(make)"] # mine\n')
    git(shop, "config", "core.excludesFile", str(put(box.home / "ignored", "/.grok/config.toml")))
    before = files(box)
    said = run("init", *(f"--agent={name}" for name in THREE))
    assert "`copilot --experimental`" in said and "only inside tmux" in said
    assert keys_of(shop / ".grok/config.toml")["permission"]["allow"][0] == "Bash(make)"
    assert (git(shop, "status", "--short"), (box.home / ".copilot").exists()) == ("", False)
    run("init", "--undo")
    assert files(box) == before


def test_launch_refuses_grok_and_says_what_to_do(box, demo):
    assert "use `inboxd init`" in box.run("launch", "grok", "--as", "a@demo", code=2).stderr


class Conversation:
    """Its MCP server is a child of this process, which so stands in for the agent."""

    def __init__(self, box, agent, session):
        self._box, self._session = box, session
        variable = {"grok": "GROK_SESSION_ID", "copilot": "COPILOT_AGENT_SESSION_ID"}[agent]
        self._env = box.env | {variable: session}
        self._key = variable if agent == "grok" else "thread"
        box.spawn(sys.executable, "-c", _SERVER, "mcp", "--agent", agent, env={variable: session})
        wait_for((box.state / f"sessions/{session[-12:]}/socket").exists)

    def call(self, event, **facts):
        given = json.dumps({"hook_event_name": event, "session_id": self._session, **facts})
        line = [sys.executable, hook.__file__, str(self._box.state / "sessions"), self._key]
        return json.loads(
            subprocess.check_output(line, env=self._env, input=given.encode()) or "{}"
        )


def running():
    return [row.member for row in inboxd.status().inboxes if row.agent]


def staged(text, **options):
    wait_for(running)
    (sent,) = inboxd.send(f"{running()[0]}@shop", text, sender="ci", **options)
    wait_for(lambda: "it waits to be handed" in explanation(sent))
    return sent


def test_the_conversation_that_was_last_begun_or_prompted_is_the_member(box, run):
    run("init", "--agent", "copilot")
    first = Conversation(box, "copilot", "the-first")
    (name,) = wait_for(running)
    first.call("UserPromptSubmit", prompt="work")
    Conversation(box, "copilot", "the-second")
    wait_for(lambda: len(running()) == 2)  # the first is still at work
    first.call("Stop")
    wait_for(lambda: len(now := running()) == 1 and name not in now)
    first.call("UserPromptSubmit", prompt="back again")
    wait_for(lambda: running() == [name])


def test_copilots_old_answers_are_no_proof_once_esc_has_cut_its_transcript(box, run):
    def rows(*pairs):
        return "".join(json.dumps({"type": t, "data": {"content": c}}) + "\n" for t, c in pairs)

    run("init", "--agent", "copilot")
    earlier = rows(("user.message", "hi"), ("assistant.message", "ok"))
    transcript = put(box.home / ".copilot/session-state/only-conversation/events.jsonl", earlier)
    copilot = Conversation(box, "copilot", "only-conversation")
    sent = staged("take care")
    given = copilot.call("UserPromptSubmit", prompt="go")["additionalContext"]
    put(transcript, earlier + rows(("hook.end", given)))
    copilot.call("Notification")  # any call makes the host read on
    put(transcript, earlier)
    wait_for(lambda: "did not reach the model" in explanation(sent))
    assert inboxd.status(sent.address).inboxes[0].unread == 1


def test_grok_gets_urgent_mail_at_its_turns_end_and_no_tool_runs_before(box, run):
    run("init", "--agent", "grok")
    put(
        box.home / ".grok/active_sessions.json", [{"pid": os.getpid(), "session_id": "a-grok-talk"}]
    )
    grok = Conversation(box, "grok", "a-grok-talk")
    staged("Do not push", priority="urgent")
    assert grok.call("UserPromptSubmit", prompt=BARE_WAKE_LINE) == {}
    refusal = grok.call("PreToolUse", tool_name="run_terminal_command")["hookSpecificOutput"]
    assert refusal["permissionDecisionReason"] == END_THE_TURN
    given = grok.call("Stop")["reason"]
    assert given.startswith("You are grok-") and "Do not push" in given
    grok.call("Notification", notificationType="permission_prompt")
    wait_for(lambda: [row for row in inboxd.status().inboxes if row.reason == "dialog"])
