"""Dialogs and `--approvals-to`. The calls are as the agents made them in scripts/check-agents."""

import json
import os
import signal
import threading

import psutil
import pytest
from websockets.sync.server import unix_serve

import inboxd
from inboxd.agents.calls import Call
from inboxd.agents.clients import CLIENTS
from inboxd.agents.clients.base import Answered, Dialog
from lab.sandbox import wait_for
from support import texts
from support.launched import Launched

pytestmark = pytest.mark.usefixtures("demo")


def open_dialog(box, agent, event="PermissionRequest", **facts):
    (given := box.home / "given").write_text(json.dumps({"hook_event_name": event, **facts}))
    env = {"AGENT_PID": str(agent.pid)}
    return box.spawn("sh", "-c", f'exec "$@" < {given}', "sh", *agent.hook, env=env)


def decision_of(hook):
    assert hook.popen.wait(60) == 0
    (printed,) = hook.events()
    return printed["hookSpecificOutput"]["decision"]


def next_request(words):
    return wait_for(lambda: [each for each in inboxd.requests() if words in each.text])[0]


def detail():
    return inboxd.status("worker@demo").inboxes[0].detail


def question(text, *labels):
    return {"question": text, "options": [{"label": each, "description": ""} for each in labels]}


@pytest.fixture
def claude(box):
    return Launched(box, "claude", "--approvals-to", "lead")


def test_each_question_is_asked_in_turn_and_a_number_stands_for_its_choice(box, claude):
    questions = [question("Db?", "pg", "my"), question("Both?", "a", "b"), question("N?", "2", "1")]
    hook = open_dialog(
        box, claude, tool_name="AskUserQuestion", tool_input={"questions": questions}
    )
    asked = next_request("Db?")
    inboxd.send("worker@demo", "Another task, and no answer", sender="lead")
    inboxd.reply(asked, "2")
    inboxd.reply(next_request("Both?"), "2, 1")
    inboxd.reply(next_request("N?"), "1")  # a label comes before a number
    answers = {"Db?": "my", "Both?": "b, a", "N?": "1"}
    assert decision_of(hook)["updatedInput"] == {"questions": questions, "answers": answers}
    assert texts(inboxd.read("worker@demo", peek=True)) == ["Another task, and no answer"]


def test_a_question_that_the_terminal_answers_is_withdrawn(box, claude):
    use = {"tool_name": "AskUserQuestion", "tool_input": {"questions": [question("Db?", "pg")]}}
    hook = open_dialog(box, claude, **use)
    next_request("Db?")
    claude.call({"hook_event_name": "PostToolBatch"})
    wait_for(lambda: not inboxd.requests())
    assert (hook.popen.wait(60), hook.events()) == (0, [])


def test_a_plan_is_a_plan_request_and_the_note_of_its_approval_comes_as_mail(box, claude):
    hook = open_dialog(box, claude, tool_name="ExitPlanMode", tool_input={"plan": "1. Paint"})
    request = next_request("1. Paint")
    assert request.type == "plan_approval_request"
    inboxd.reply(request, "in blue", approve=True)
    assert decision_of(hook) == {"behavior": "allow", "updatedInput": {"plan": "1. Paint"}}
    assert "with this note: in blue" in claude.next_mail("PostToolBatch")


def test_a_plugins_dialog_gets_the_verdict_and_a_rejections_note_is_urgent_mail(box):
    agent = Launched(box, "opencode", "--approvals-to", "lead")
    facts = {"is_open": True, "waits": True, "agent_id": "per_1", "tool_name": "read"}
    hook = open_dialog(box, agent, "Dialog", **facts)
    request = next_request("read")
    wait_for(lambda: "or from lead: see `inboxd requests`" in (detail() or ""))
    inboxd.reply(request, "not that", reject=True)
    assert decision_of(hook)["behavior"] == "deny"
    assert [each.priority for each in inboxd.log("worker@demo", grep="this note")] == ["urgent"]


def test_a_dialog_that_takes_no_answer_says_what_it_asks_and_where(box):
    agent = Launched(box, "qwen", "--approvals-to", "lead")
    use = {"tool_name": "write_file", "tool_input": {"file_path": "/srv/asked"}}
    agent.call({"hook_event_name": "PermissionRequest", **use})
    agent.call({"hook_event_name": "Notification", "notification_type": "permission_prompt"})
    request = next_request("/srv/asked")
    assert request.obstacle == f"worker takes the answer only in its window, in {box.home}"
    assert "It asks: write_file" in wait_for(detail) and "requests" not in detail()
    with pytest.raises(inboxd.RefusedError, match="only in its window"):
        inboxd.reply(request, approve=True)
    agent.call("PreToolUse")
    wait_for(lambda: not inboxd.requests())


def test_a_request_that_a_killed_host_left_is_withdrawn_by_the_next(box, claude):
    open_dialog(box, claude, tool_name="Bash", tool_input={"command": "make"})
    next_request("make")
    claude.process.kill_with_its_children()
    Launched(box, "claude", "--approvals-to", "lead")
    wait_for(lambda: not inboxd.requests())


def test_codex_is_answered_through_its_server_and_only_for_the_request_that_was_shown(box):
    ids = {"threadId": "t", "turnId": "u", "startedAtMs": 1, "reason": None}
    command = {"itemId": "exec-1", "command": "git commit", "availableDecisions": ["accept"]}
    pending = [
        {"method": "item/commandExecution/requestApproval", "id": 0, "params": ids | command},
        {
            "method": "item/fileChange/requestApproval",
            "id": 1,
            "params": ids | {"itemId": "exec-2"},
        },
    ]
    thread = {"id": "t", "status": {"type": "active", "activeFlags": ["waitingOnApproval"]}}
    answers = []

    def serve(link):
        for said in map(json.loads, link):
            if "result" in said:
                answers.append(said)
            elif "id" in said:
                link.send(
                    json.dumps({"id": said["id"], "result": {"data": ["t"], "thread": thread}})
                )
                for each in pending * (said["method"] == "thread/resume"):
                    link.send(json.dumps(each))

    with unix_serve(serve, str(box.home / "codex")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        (codex := CLIENTS["codex"]()).plan_in_launch(box.home, is_one_shot=False)
        assert codex.dialogs_now({}) == {
            (0, "exec-1"): Dialog("Bash", {"command": "git commit"}, Answered.BY_THE_CLIENT),
            (1, "exec-2"): Dialog("apply_patch", {}, Answered.IN_ITS_WINDOW),  # it cannot be shown
        }
        patch = {
            "tool_name": "apply_patch",
            "tool_use_id": "exec-2",
            "tool_input": {"command": "+"},
        }
        codex.moment_of(Call(1, {}, {"hook_event_name": "PreToolUse", **patch}))
        assert codex.dialogs_now({})[1, "exec-2"][1:] == ({"command": "+"}, Answered.BY_THE_CLIENT)
        assert not codex.answer_dialog((0, "an earlier item"), True)
        assert codex.answer_dialog((1, "exec-2"), False)
    assert answers == [{"id": 1, "result": {"decision": "decline"}}]


@pytest.mark.parametrize(("state", "reloads"), [("failed", 1), ("connected", 0)])
def test_codex_is_told_to_reload_only_when_our_killed_server_is_still_wanted(box, state, reloads):
    methods, has_hung_up = [], threading.Event()

    def serve(link):
        for said in map(json.loads, link):
            methods.append(said["method"])
            is_of_servers = said["method"] == "mcpServerStatus/list"
            data = [{"runtimeStatus": state}] if is_of_servers else ["t"]
            link.send(json.dumps({"id": said.get("id"), "result": {"data": data}}))
        has_hung_up.set()

    with unix_serve(serve, str(box.home / "codex")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = box.python(
            "import pathlib, time; from inboxd.agents.clients import CLIENTS\n"
            "(codex := CLIENTS['codex']()).plan_in_launch(pathlib.Path.home(), False)\n"
            "codex.guard_the_host(); codex.guard_the_host(); print('up'); time.sleep(600)"
        )
        wait_for(host.stdout.read_text)
        (guard,) = psutil.Process(host.popen.pid).children()
        os.kill(host.popen.pid, signal.SIGKILL)
        assert has_hung_up.wait(60)
    assert methods.count("config/mcpServer/reload") == reloads
    if reloads:  # it stays while the next server starts
        guard.kill()
