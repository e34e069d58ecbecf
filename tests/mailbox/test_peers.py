"""Other programs in the same files: cc-team itself, and what Claude Code and Qwen Code wrote."""

import json
import os

import anyio
import pytest
from cc_team.inbox_poller import InboxPoller
from cc_team.team_manager import TeamManager

import inboxd
from lab.sandbox import wait_for
from support import claude_team, entry, linux_only, peek, recorded_team, send, watching

SHUTDOWN = {"type": "shutdown_request", "requestId": "s"}


def test_cc_team_loads_a_team_that_we_joined_and_gets_our_approval(box):
    manager = TeamManager("crew")
    anyio.run(manager.create)
    for leftover in (box.home / ".claude/teams/crew").glob("*.lock"):
        leftover.unlink()
    inboxd.join_team("pybot@crew")
    assert [member.name for member in manager.read().members] == ["team-lead", "pybot"]
    inboxd.reply(send(SHUTDOWN, "pybot@crew", "team-lead"), approve=True)
    send("after it", "team-lead@crew", "pybot")
    poller, kinds = InboxPoller("crew", "team-lead"), []

    async def note(_message, kind, _parsed):
        kinds.append(kind)

    poller.on_message(note)
    anyio.run(poller.poll_once)
    assert kinds == ["shutdown_approved", None]
    assert [member.name for member in manager.read().members] == ["team-lead"]


def test_joining_again_gives_a_member_from_0_1_its_model(box):
    roster = box.root / claude_team(box, "s", ["pybot"]) / "config.json"
    inboxd.join_team("pybot@s")
    assert json.loads(roster.read_text())["members"][-1]["model"] == ""


@pytest.mark.parametrize("verdict", ["approve", "reject"])
def test_a_joined_member_leaves_when_it_approves_its_shutdown_and_stays_out(box, verdict):
    def handler(event):
        if event.type == "shutdown_request":
            inboxd.reply(event, **{verdict: True})

    claude_team(box, "s")
    with watching("pybot@*", handler, join=True, mark_read=True):
        wait_for(box.inbox("pybot", "s").exists)
        send(SHUTDOWN, "pybot@s", "team-lead")
        wait_for(lambda: box.flags("pybot", "s") == [True])
        claude_team(box, "later")
        wait_for(box.inbox("pybot", "later").exists)
    assert ("pybot" in inboxd.show_team("s").members) == (verdict == "reject")


@pytest.mark.parametrize("type_", ["permission", "plan_approval", "sandbox_permission"])
@pytest.mark.parametrize("verdict", ["--approve", "--reject"])
def test_an_answer_that_claude_code_would_not_honour_is_refused(box, type_, verdict):
    team, request = recorded_team(box, "claude-code-2.1.358")
    request["text"] = request["text"].replace("permission_request", f"{type_}_request")
    box.put([request], "team-lead", team)
    result = box.run("reply", peek(f"team-lead@{team}")[0].id, verdict, code=1)
    assert "terminal" in result.stderr
    assert not box.inbox("alice", team).exists()


def test_a_request_from_an_outsider_or_an_older_claude_code_is_still_answered(box):
    roster = box.root / claude_team(box, "s", ["pybot"]) / "config.json"
    request = {"type": "permission_request", "request_id": "r"}
    assert inboxd.reply(send(request, "team-lead@s", "pybot"), approve=True).member == "pybot"
    roster.write_text(roster.read_text().replace("leadProcess", "unknown"))
    assert inboxd.reply(send(request, "team-lead@s", "alice"), approve=True).member == "alice"


@pytest.mark.parametrize("request_", [SHUTDOWN, {"type": "permission_request", "request_id": "r"}])
def test_a_note_that_the_dialect_cannot_carry_is_refused(box, demo, request_):
    result = box.run("reply", send(request_).id, "but be careful", "--approve", code=2)
    assert ("no place for a note" in result.stderr, box.entries("lead")) == (True, [])


def test_qwens_leader_can_be_sent_to_and_its_requests_are_answered_in_its_window(box):
    team, request = recorded_team(box, "qwen-code-0.24.4")
    assert [e.member for e in inboxd.send(f"*@{team}", "hi", sender="me")] == ["leader", "alice"]
    box.put([request], "alice", team)
    (event,) = peek(f"alice@{team}", types="shutdown_request")
    with pytest.raises(inboxd.RefusedError, match="Qwen Code takes approvals in its own window"):
        inboxd.reply(event, approve=True)


def test_a_folder_for_each_member_is_named_and_not_taken_for_no_mail(box):
    (folder := box.root / "claw/inboxes/worker").mkdir(parents=True)
    (folder / "msg-1.json").write_text(json.dumps({"from": "lead", "content": "hi"}))
    (box.root / "claw/config.json").write_text(json.dumps({"members": [{"name": "worker"}]}))
    assert [found.kind for found in inboxd.doctor()] == ["foreign_layout"]
    for command, code in (
        ("send worker@claw x --as lead", 1), ("send *@claw x --as lead", 1), ("read *@claw", 1),
        ("team join new@claw", 1), ("team show claw", 1), ("team delete claw", 1), ("status", 0),
    ):  # fmt: skip
        assert "a folder for each member" in box.run(*command.split(), code=code).stderr, command
    assert os.listdir(folder.parent) == ["worker"]


@linux_only
@pytest.mark.parametrize("cause", ["has ended", "has started a teammate"])
def test_mail_that_claude_code_will_not_read_is_said_to_be_so(box, cause):
    team, _ = recorded_team(box, "claude-code-2.1.358")
    config = json.loads((path := box.root / team / "config.json").read_text())
    if cause == "has ended":
        (ended := box.spawn("true")).popen.wait()
        space = f"{os.uname().nodename}#{os.readlink('/proc/self/ns/pid')}"
        config["leadProcess"] |= {"pid": ended.pid, "pidSpace": space}
    else:
        config["leadProcess"]["pidSpace"] = "another machine"
        del config["members"][1:]
    path.write_text(json.dumps(config))
    assert cause in box.run("send", f"team-lead@{team}", "hi", "--as", "me").stderr
    assert [(each.kind, cause in each.problem) for each in inboxd.doctor()] == [
        ("unattended", True)
    ]


def test_teams_that_claude_config_dir_hides_are_pointed_out(box):
    inboxd.create_team("hidden", "lead", ["worker"], roots="~/.claude/teams")
    box.put([entry()])
    box.env["CLAUDE_CONFIG_DIR"] = "~/elsewhere"
    said = [
        box.run("send", "worker@hidden", "hi", "--as", "lead", code=3).stderr,
        box.run("watch", "--once").stderr,
        box.run("doctor", code=1).stdout,
    ]
    assert ["CLAUDE_CONFIG_DIR points elsewhere" in each for each in said] == [True] * 3
    box.run("doctor", "--root", box.root)
