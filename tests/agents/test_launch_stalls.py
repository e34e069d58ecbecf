"""A launch under which things change or break: the mail waits unread, and that is shown."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import inboxd
from lab.sandbox import wait_for, whole_lines
from support import script, send
from support.launched import Launched, explanation, give_proof

pytestmark = pytest.mark.usefixtures("demo")


def assert_shown(box, event, cause):
    wait_for(lambda: cause in inboxd.why(event).explanation)
    assert cause in " ".join(box.run("doctor", code=1).stdout.split())
    assert cause in box.run("status").stdout
    assert inboxd.status("worker@demo").inboxes[0].reason == "no_hooks"
    assert not any(box.flags())


def deliver(agent):
    text = agent.next_mail("PostToolBatch")
    give_proof(agent, text)
    wait_for(lambda: all(agent.box.flags()))
    return text


def test_an_agent_that_runs_no_hooks_is_reported_until_it_does(box):
    agent = Launched(box, "claude", can_be_woken=True)
    assert_shown(box, send(), "has run none of inboxd's hooks")
    assert not agent.has_a_wake
    deliver(agent)
    wait_for(lambda: not inboxd.doctor())


def test_an_agent_that_does_not_start_our_server_is_reported_until_it_ends(box):
    agent = Launched(box, "claude", env={"NO_SERVER": "1"})
    assert_shown(box, send(), "has not started its MCP server")
    agent.end()
    assert inboxd.status("worker@demo").inboxes[0].state == "unattended"


def test_a_one_shot_run_with_no_server_is_held_up_only_once(box):
    agent = Launched(box, "claude", "--", "-p", env={"NO_SERVER": "1"})
    assert (agent.call("UserPromptSubmit"), (agent.folder / "starting").exists()) == ({}, False)


def test_mail_that_qwen_holds_is_reported_and_comes_with_the_next_prompt(box):
    agent = Launched(box, "qwen")
    with agent.messaging_socket():
        agent.call("SessionStart")
        assert_shown(box, send(), "crossSessionInbound")
        assert inboxd.status("worker@demo").inboxes[0].state == "blocked"
        assert "hello" in agent.text("UserPromptSubmit")


@pytest.mark.parametrize("withdraw", [inboxd.ack, inboxd.drop])
def test_mail_that_is_withdrawn_while_it_waits_never_reaches_the_model(box, withdraw):
    agent = Launched(box, "claude")
    unwanted, _ = agent.staged("unwanted"), agent.staged("kept")
    withdraw(unwanted)
    text = agent.text("UserPromptSubmit")
    assert ("unwanted" in text, "kept" in text) == (False, True)


def _replace_by_a_copy(folder):
    subprocess.run(["cp", "-a", folder, f"{folder}.copy"], check=True)
    shutil.rmtree(folder)
    os.rename(f"{folder}.copy", folder)


MISHAPS = {
    "state folder removed": lambda agent: shutil.rmtree(agent.box.state),
    "state folder moved": lambda agent: agent.box.state.rename(agent.box.home / "moved"),
    "launch folder removed": lambda agent: shutil.rmtree(agent.folder),
    "launch folder replaced": lambda agent: _replace_by_a_copy(agent.folder),
    "plugin removed": lambda agent: shutil.rmtree(agent.folder / "plugin"),
    "socket removed": lambda agent: agent.socket.unlink(),
    "socket replaced": lambda agent: script(agent.box, "x", "").replace(agent.socket),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_what_the_hooks_need_is_put_back_and_mail_comes_once(box, mishap):
    agent = Launched(box, "claude")
    agent.call("SessionStart")
    agent.staged("earlier")
    MISHAPS[mishap](agent)
    later = send("later")
    wait_for(lambda: any("it waits to" in e.explanation for e in inboxd.why(later).deliveries))
    wait_for((agent.folder / "plugin/hooks/hooks.json").exists)
    text = deliver(agent)
    assert (text.count("\nearlier"), text.count("\nlater")) == (1, 1)
    assert agent.folder.stat().st_mode & 0o777 == 0o700
    assert (agent.call("Stop"), agent.end(), agent.socket.exists()) == ({}, 0, False)


def test_no_wake_is_sent_while_the_socket_cannot_be_put_back(box):
    agent = Launched(box, "claude", can_be_woken=True)
    agent.call("SessionStart")
    send("first")
    wake = agent.next_wake()[1]["message"]["content"]
    give_proof(agent, agent.text("UserPromptSubmit", prompt=wake))
    agent.call("Stop")
    (blocked := box.home / "blocked/socket").mkdir(parents=True)
    agent.socket.parent.rename(box.home / "moved")
    blocked.parent.rename(agent.socket.parent)
    event = send("second")
    wait_for(lambda: "cannot listen on" in explanation(event))
    assert "cannot listen on" in " ".join(box.run("doctor", code=1).stdout.split())
    assert not agent.has_a_wake
    agent.socket.rmdir()
    agent.next_wake()
    assert "second" in agent.text("UserPromptSubmit")


def test_after_an_uninstall_the_hook_succeeds_and_the_stall_is_reported(box):
    copy = shutil.copytree(Path(inboxd.__file__).parent, box.home / "site/inboxd")
    agent = Launched(box, "claude", env={"PYTHONPATH": str(copy.parent)})
    event = agent.staged()
    hooks = json.loads((agent.folder / "plugin/hooks/hooks.json").read_text())["hooks"]
    command = hooks["UserPromptSubmit"][0]["hooks"][0]["command"]
    shutil.rmtree(copy)
    for line in (command, command.replace(sys.executable, str(copy / "python"))):
        ran = subprocess.run(["sh", "-c", line], input=b"{}", capture_output=True)
        assert (ran.returncode, ran.stdout + ran.stderr) == (0, b"")
    assert_shown(box, event, "install inboxd again")


def test_on_a_full_disk_nothing_is_lost_or_printed_over_the_agent(box, namespaces):
    box.state.mkdir()
    steps = f"""
        mount -t tmpfs -o size=8m tmpfs {box.state}
        await() {{ while [ ! -e "$1" ] && kill -0 $$; do sleep 0.05; done; }}
        (await fill; head -c 8000 /dev/zero >> {box.state}/logs/worker@demo.log
         truncate -s 8192 {box.state}/logs/worker@demo.log; rm -r {box.state}/launch/*/plugin
         cat /dev/zero > {box.state}/filler; touch full; await free; rm {box.state}/filler) 2>&- &
        exec "$@"
    """
    agent = Launched(box, "claude", via=[*namespaces, "sh", "-c", steps, "sh"])
    agent.call("SessionStart")
    (box.home / "fill").touch()
    wait_for((box.home / "full").exists)
    send("x" * 5000)
    inside = Path(f"/proc/{agent.process.pid}/root{box.state}")
    wait_for(lambda: list(inside.glob("launch/*/plugin")))  # it has tried to put that back
    (box.home / "free").touch()
    assert "x" * 5000 in deliver(agent)
    assert (agent.end(), "Traceback" in agent.process.stderr.read_text()) == (0, False)


def another_host(box, agent, *arguments):
    """One that a second run of the agent starts. Returns its parent, once it has answered."""
    info = {"protocolVersion": "2025-06-18", "capabilities": {}}
    info["clientInfo"] = {"name": "test", "version": "1"}
    hello = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": info})
    line = f"(echo {shlex.quote(hello)}; sleep 600) | {shlex.join(agent.server)}"
    parent = box.spawn(script(box, f"run-{len(box.processes)}", line), *arguments, env=agent.env)
    wait_for(lambda: whole_lines(parent.stdout))
    return parent


def test_a_wrappers_one_shot_run_is_not_taken_for_the_agent(box):
    agent = Launched(box, "claude", env={"NO_SERVER": "1"})
    errand = another_host(box, agent, "-p")
    send()
    real = another_host(box, agent)
    wait_for(lambda: inboxd.status("worker@demo").inboxes[0].agent)
    assert agent.call("UserPromptSubmit", via=["env", f"AGENT_PID={errand.pid}"]) == {}
    agent.env["AGENT_PID"] = str(real.pid)
    assert "hello" in agent.next_mail("UserPromptSubmit")


def test_a_teammate_or_a_nested_run_does_not_take_the_place_of_a_server_that_has_died(box):
    agent = Launched(box, "claude")
    os.kill(agent.host, signal.SIGKILL)
    nested = another_host(box, agent)
    assert_shown(box, send(), "MCP server in it has ended")
    assert agent.call("UserPromptSubmit", via=["env", f"AGENT_PID={nested.pid}"]) == {}
    agent.end()
    assert "hello" in Launched(box, "claude").text("UserPromptSubmit")


def test_an_answer_in_another_session_is_no_receipt(box):
    agent = Launched(box, "qwen", "--", "-p")
    agent.staged()
    agent.write_row({"type": "user", "text": agent.text("UserPromptSubmit")})
    agent.transcript = box.home / "another"
    agent.call("SessionStart")
    agent.write_row({"type": "assistant"})
    assert (agent.end(), box.flags()) == (0, [False])


def test_gemini_gets_the_primer_with_the_first_prompt_of_a_resumed_session(box):
    agent = Launched(box, "gemini")
    assert agent.call("SessionStart", source="resume") == {}
    for _ in range(2):
        assert "You are worker" in agent.text("BeforeAgent")
        assert agent.call("BeforeAgent") == {}
        agent.transcript = box.home / "resumed with no hook"


def test_codex_gives_no_mail_to_a_side_conversation_or_one_that_was_left(box):
    agent = Launched(box, "codex", "--", "--profile", "review")
    agent.call("UserPromptSubmit", session_id="left")
    agent.call("UserPromptSubmit", session_id="shown")
    agent.staged("a < b & c")
    assert agent.call("UserPromptSubmit", session_id="side", transcript_path=None) == {}
    assert agent.call("PostToolUse", session_id="left") == {}
    assert "\na < b & c\n" in agent.text("Stop", session_id="shown")  # Codex escapes this itself


def test_a_codex_turn_that_ends_with_no_hook_is_over_and_its_mail_comes_again(box):
    agent = Launched(box, "codex", "--", "exec")
    event = agent.staged()
    agent.call("UserPromptSubmit", turn_id="refused")
    agent.write_row(
        {"type": "event_msg", "payload": {"type": "task_complete", "turn_id": "refused"}}
    )
    wait_for(lambda: "will go to Codex again" in explanation(event))


@pytest.mark.parametrize(
    ("name", "hook", "row"),
    [
        (
            "claude",
            "UserPromptSubmit",
            {"type": "system", "uuid": "a", "preventContinuation": True},
        ),
        ("gemini", "BeforeAgent", {"type": "warning", "content": "Agent execution blocked: no"}),
    ],
)
def test_mail_comes_again_when_another_hook_has_refused_its_prompt(box, name, hook, row):
    agent = Launched(box, name)
    event = agent.staged()
    assert "hello" in agent.text(hook)
    agent.write_row(row)
    wait_for(lambda: "it did not reach the model" in explanation(event))


def test_a_sender_from_another_team_is_shown_with_its_team(box):
    inboxd.create_team("shop", "lead")
    send(sender="lead@shop")
    send()
    text = Launched(box, "claude").text("UserPromptSubmit")
    assert text.index('from="lead@shop"') < text.index('from="lead"')
