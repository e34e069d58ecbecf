"""Urgent, long and unsent mail under a real launch, and the member's row in `status`."""

import html
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

import inboxd
from inboxd.agents.parcels import REMINDER, WAKE_LINE
from lab.sandbox import wait_for
from support import entry, is_running, send, watching
from support.launched import Launched, explanation, give_proof

pytestmark = pytest.mark.usefixtures("demo")
BEFORE_A_TOOL = {"hook_event_name": "PreToolUse", "tool_name": "Bash"}


def row():
    return inboxd.status("worker@demo").inboxes[0]


def test_urgent_mail_is_the_reason_for_which_a_tool_is_refused(box):
    agent = Launched(box, "claude")
    assert agent.call(BEFORE_A_TOOL) == {}
    agent.staged("STOP", priority="urgent")
    assert agent.call(BEFORE_A_TOOL, agent_id="a subagent") == {}
    refusal = agent.call(BEFORE_A_TOOL)["hookSpecificOutput"]
    assert refusal["permissionDecision"] == "deny"
    assert 'priority="urgent">\nSTOP\n' in refusal["permissionDecisionReason"]


def test_the_person_gets_one_harmless_line_for_each_message(box):
    box.put(
        [entry("a\x1b]0;title\x07\nb\u202e" + "c" * 500, "x\x1b[2J\ny"), entry(priority="quiet")]
    )
    first, second = Launched(box, "claude").call("UserPromptSubmit")["systemMessage"].split("\n")
    assert (first, second) == (f"Mail from x y: a b{'c' * 96}…", "Mail from lead [quiet]: hello")


def test_the_persons_line_names_the_team_of_a_sender_from_another(box):
    box.put([entry(from_team="shop")])
    shown = Launched(box, "claude").call("UserPromptSubmit")["systemMessage"]
    assert shown == "Mail from lead@shop: hello"


def test_mail_can_be_unsent_until_it_is_handed_over(box):
    agent = Launched(box, "claude")
    regretted, kept = agent.staged("regretted"), agent.staged("kept")
    inboxd.unsend(regretted)
    assert "regretted" not in agent.text("UserPromptSubmit")
    with pytest.raises(inboxd.TooLateError, match="had by launch:worker@demo"):
        inboxd.unsend(kept)


def test_a_busy_agent_works_only_on_mail_that_it_has_been_shown(box):
    agent = Launched(box, "claude")
    agent.call("UserPromptSubmit")
    waiting = agent.staged()
    assert wait_for(lambda: row().state == "busy") and row().working_on == ()
    assert waiting.id in agent.text("PostToolBatch")
    assert row().working_on == (waiting.id,)


def test_mail_that_a_killed_host_only_held_can_be_unsent(box):
    agent = Launched(box, "claude")
    event = agent.staged()
    os.kill(agent.host, signal.SIGKILL)
    wait_for(lambda: not is_running(agent.host))
    assert inboxd.unsend(event)[0].unsent


def test_a_very_long_message_comes_as_its_start_and_a_private_file(box):
    text, agent = (
        "".join(f"<{number}> 日本語 " for number in range(20_000)),
        Launched(box, "claude"),
    )
    agent.call("SessionStart")
    event = agent.staged(text)
    parcel = agent.text("UserPromptSubmit")
    size, path, offset = re.search(r'size="(\d+) .*the file (\S+),.*offset=(\d+)', parcel).groups()
    assert (int(size), Path(path).read_text(), Path(path).stat().st_mode & 0o777) == (
        len(text),
        text,
        0o600,
    )
    assert html.unescape(parcel.split("\n")[2]) == text[: int(offset)]
    give_proof(agent, parcel)
    wait_for(lambda: box.flags() == [True])
    box.run("unsend", event.id, "--erase", code=1)
    assert not Path(path).exists()


@pytest.mark.parametrize("is_answered", [True, False])
def test_only_an_ask_with_no_answer_is_reminded_of(box, is_answered):
    box.put([entry("?", ask=True, msg_id="question-1")])
    agent = Launched(box, "claude")
    give_proof(agent, agent.text("UserPromptSubmit"))
    if is_answered:
        inboxd.reply("question-1", "yes")
    assert (REMINDER in (agent.text("Stop") or ""), agent.call("Stop")) == (not is_answered, {})


def test_the_row_has_the_agent_its_place_and_why_it_is_blocked(box):
    subprocess.run(["git", "init", "--quiet", "--initial-branch", "fix-login"], check=True)
    agent = Launched(box, "qwen", "--", "-p")
    agent.call("UserPromptSubmit", cwd=str(box.home))
    wait_for(
        lambda: (row().agent, row().folder, row().branch) == ("qwen", str(box.home), "fix-login")
    )
    for event, state in [
        ("PermissionRequest", ("blocked", "dialog")),
        ("PreToolUse", ("busy", None)),
        ("StopFailure", ("blocked", "limit")),
        ("PreToolUse", ("busy", None)),
        ("Stop", ("idle", None)),
    ]:
        agent.call({"hook_event_name": event})
        wait_for(lambda state=state: (row().state, row().reason) == state)
    agent.end()
    assert (row().state, row().agent) == ("unattended", None)


def test_claude_codes_own_status_shows_its_dialog(box):
    agent = Launched(box, "claude")
    agent.env["CLAUDE_PID"] = str(agent.pid)
    agent.call("UserPromptSubmit")
    (sessions := box.home / ".claude/sessions").mkdir(parents=True)
    for status, state in (("waiting", ("blocked", "dialog")), ("busy", ("busy", None))):
        (sessions / f"{agent.pid}.json").write_text(
            json.dumps({"status": status, "statusUpdatedAt": 0})
        )
        wait_for(lambda state=state: (row().state, row().reason) == state)


def test_a_prompt_that_claude_code_had_given_up_before_our_hook_called_is_no_turn(box):
    agent = Launched(box, "claude")
    agent.env["CLAUDE_PID"] = str(agent.pid)
    (sessions := box.home / ".claude/sessions").mkdir(parents=True)
    event = agent.staged()
    status = {"status": "idle", "statusUpdatedAt": time.time() * 1000}
    (sessions / f"{agent.pid}.json").write_text(json.dumps(status))
    assert event.id in agent.text("UserPromptSubmit", prompt=WAKE_LINE)
    wait_for(lambda: "did not reach the model" in explanation(event))
    assert box.flags() == [False]


def test_a_menu_that_keeps_mail_from_an_idle_claude_code_is_no_fault_of_its_hooks(box):
    (site := box.home / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        "from inboxd.agents import courier; courier.STALL_PATIENCE = 0"
    )
    agent = Launched(box, "claude", env={"PYTHONPATH": str(site)})
    agent.env["CLAUDE_PID"] = str(agent.pid)
    agent.call("SessionStart"), send()
    wait_for(lambda: row().reason == "no_hooks")
    (sessions := box.home / ".claude/sessions").mkdir(parents=True)
    (sessions / f"{agent.pid}.json").write_text('{"status": "waiting", "statusUpdatedAt": 0}')
    wait_for(lambda: row().reason == "dialog")


def test_chatter_is_shown_and_a_retry_ends_its_wait(box):
    agent = Launched(box, "claude")
    for _ in range(20):
        agent.staged(thread="thanks")
        give_proof(agent, agent.text("UserPromptSubmit", prompt=WAKE_LINE))
    event = inboxd.send("worker@demo", "once more", sender="lead", thread="thanks")[0]
    wait_for(lambda: row().reason == "loop")
    assert agent.call("PostToolBatch") == {}
    box.run("retry", event.id)
    assert "once more" in agent.next_mail("PostToolBatch")
    assert row().reason is None


def test_a_retry_ends_a_wait_for_chatter_that_would_not_end_by_itself(box):
    (site := box.home / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        "from inboxd.agents import chatter; chatter.FREE_TURNS, chatter.FIRST_WAIT = 0, 3600"
    )
    agent, event = Launched(box, "claude", env={"PYTHONPATH": str(site)}), send()
    wait_for(lambda: row().reason == "loop")
    box.run("retry", event.id)
    assert "hello" in agent.next_mail("PostToolBatch")


def test_a_rate_limit_replaces_the_slowing_of_chatter(box):
    agent = Launched(box, "claude", "--rate-limit", "1000")
    for _ in range(20):
        agent.staged(thread="thanks")
        give_proof(agent, agent.text("UserPromptSubmit", prompt=WAKE_LINE))
    event = inboxd.send("worker@demo", "once more", sender="lead", thread="thanks")[0]
    wait_for(lambda: row().reason or "it waits to be handed" in explanation(event))
    assert "once more" in (agent.text("PostToolBatch") or "")


def test_each_ask_of_an_agent_follows_from_the_last_answer(box):
    agent = Launched(box, "claude")

    def hops_of_an_answer():
        asked = box.run("ask", "other", "?", "--json", env=agent.env)
        return json.loads(asked.stdout)["extra"]["hops"]

    with watching("other@demo", lambda event: inboxd.reply(event, "again"), mark_read=True):
        assert [hops_of_an_answer() for _ in range(3)] == [1, 3, 5]
        agent.call("UserPromptSubmit", prompt="a new task")
        assert hops_of_an_answer() == 1


def test_an_ask_in_an_agents_shell_gives_way_to_urgent_mail(box):
    agent = Launched(box, "claude")
    agent.staged("STOP", priority="urgent")
    result = box.run("ask", "other", "?", "--timeout", "20", env=agent.env, code=4)
    assert "urgent mail from lead has come for you" in result.stderr
