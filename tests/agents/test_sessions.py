"""Sessions in a project: their names, and the real host and hook that serve them."""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import inboxd
from inboxd.agents.calls import Call
from inboxd.agents.clients import CLIENTS
from inboxd.agents.names import Holder, Names
from inboxd.agents.terminal.team import KEPT_FOR, ProjectTeam
from inboxd.journal import seat_notes
from inboxd.mailbox.settings import default_config
from inboxd.values.protocol import plain_text
from lab.bench.tokens import our_bytes
from lab.sandbox import INBOXD, wait_for
from lab.sessions import Session, install_claude
from support import entry, is_running, on_terminal, script, texts
from support.launched import Launched


@pytest.fixture
def start(box):
    install_claude(box)
    (folder := box.home / "shop").mkdir()
    init = [INBOXD, "init", "--as", "ada", "--agent", "claude", "--approvals-to", "phone"]
    subprocess.run(init, cwd=folder, env=box.env, check=True, capture_output=True)
    with ExitStack() as sessions:
        yield lambda *facts, **options: sessions.enter_context(
            Session(box, folder, *facts, **options)
        )


def members():
    return [name for name in inboxd.show_team("shop").members if name not in ("ada", "phone")]


def mail(to, text="hello", **options):
    return inboxd.send(to, text, sender="ada@shop", **options)[0]


def gets(session, text):
    return wait_for(lambda: f"\n{text}\n" in (given := session.prompt()) and given)


def end(session):
    session.agent.communicate(timeout=60)


def had(session, text, **options):
    """Mail that the session has been given, in a turn that is still running."""
    sent = mail(session.address, text, **options)
    gets(session, text)
    return sent


def state_of_task(sent):
    return next(
        each for each in inboxd.tasks(all=True) if each.extra["msg_id"] == sent.extra["msg_id"]
    )


def words_on_tasks(address="ada@shop"):
    return [plain_text(each) for each in inboxd.log(address, types="task_unanswered")]


def test_an_ignored_task_gets_one_reminder_and_then_its_sender_is_told(start):
    session = start("one")
    sent = had(session, "Add /orders", task=True)
    assert f"Answer {sent.id}" in session.call("Stop")["reason"]
    assert (state_of_task(sent).state, words_on_tasks()) == ("working", [])
    assert "reason" not in session.call("Stop", last_assistant_message="for my person's eyes")
    (word,) = wait_for(words_on_tasks)
    assert word.endswith("has stalled: its agent went idle with no answer.")
    assert "As a task it has stalled" in inboxd.why(sent).explanation
    session.use("reply", id=sent.id, text="Added")
    assert (state_of_task(sent).state, len(words_on_tasks())) == ("done", 1)


def test_a_task_that_waits_for_its_child_is_left_in_peace_until_that_has_ended(start):
    inboxd.join_team("tester@shop")
    session = start("one")
    sent = had(session, "Add /orders", task=True)
    had(session, "news in another thread", priority="quiet")
    (child,) = json.loads(session.use("send_message", to="tester", text="Test /orders"))
    assert "reason" not in session.call("Stop")
    assert [(each.state, each.parent) for each in inboxd.tasks()] == [
        ("working", None), ("waiting", sent.id),
    ]  # fmt: skip
    inboxd.reply(child["id"], "All pass")
    assert f're="{child["id"]}: Test /orders">' in gets(session, "All pass")
    assert f"Answer {sent.id}" in session.call("Stop")["reason"]
    assert words_on_tasks() == []


def test_a_killed_sessions_sender_is_told_by_its_own_host(start):
    lead, coder = start("one", title="lead"), start("two", title="coder")
    assert coder.address and lead.address
    lead.use("send_message", to="coder", text="Add /orders")
    gets(coder, "Add /orders")
    coder.kill()
    given = gets(lead, "Your task to coder has stalled: its agent ended with no answer.")
    assert 'type="task_unanswered" re="' in given and "awaits" not in given.partition("<team")[2]


def test_a_task_and_an_answer_follow_a_session_to_its_new_role(start):
    session = start("one", title="coder")
    sent = had(session, "Add /orders", task=True)
    (question,) = json.loads(session.use("send_message", to="ada", text="Which table?"))
    session.use("take_name", name="builder")
    mail("coder", "for the next coder")
    inboxd.reply(question["id"], "orders_v2")
    assert "for the next coder" not in gets(session, "orders_v2")
    assert (state_of_task(sent).member, words_on_tasks()) == ("builder", [])
    session.use("reply", id=sent.id, text="Added")
    assert (inboxd.tasks(), texts(inboxd.read("coder@shop"))) == ([], ["for the next coder"])


def test_the_model_knows_its_person_and_what_they_typed(box, start):
    session = start("one")
    assert session.address and "Your user's name there is ada." in session.prompt()
    on_terminal(box, "send", session.address, "typed", "--as", "ada@shop")
    assert 'from="ada" by="user" awaits="reply">' in gets(session, "typed")
    on_terminal(box, "send", session.address, "under another name", "--as", "ci@shop")
    assert "by=" not in gets(session, "under another name")
    mail(session.address, "by a script")
    assert "by=" not in gets(session, "by a script")
    assert json.loads(session.use("send_message", to="ada", text="hi"))[0]["state"] == "person"
    assert "read_messages" not in session.tools()


def test_our_words_stay_within_their_budget():
    sizes = our_bytes()
    assert (sizes["task"] <= 200, sizes["answer"] <= 200, sizes["tools"] <= 4050) == (True,) * 3


def test_mail_to_a_role_that_nobody_has_held_waits_once_the_role_is_made(start):
    with pytest.raises(inboxd.NotFoundError, match="`inboxd team join reviewer@shop` lets mail"):
        mail("reviewer")
    inboxd.join_team("reviewer@shop")
    mail("reviewer")
    assert gets(start("one", title="reviewer"), "hello")


def test_an_ended_conversation_leaves_with_quiet_mail_at_once_and_with_other_after_a_day(start):
    hushed, owed = start("one"), start("two")
    names = [each.address.partition("@")[0] for each in (hushed, owed)]
    quiet = mail(names[0], priority="quiet")
    plain, task = mail(names[1]), mail(names[1], task=True)
    end(hushed), end(owed)
    assert members() == names[1:]
    with mock.patch("time.time", return_value=time.time() + KEPT_FOR + 1):
        ProjectTeam("shop", "ada", None, inboxd.settings()).tidy()
    assert members() == []
    said = [plain_text(each) for each in inboxd.read("ada@shop")]
    assert [each.rpartition(" ")[2] for each in said] == [f"{quiet.id}.", f"{plain.id}.", "team."]
    assert state_of_task(task).state == "failed"


def test_a_session_archives_its_teams_read_mail_as_it_piles_up(box, start):
    box.put([entry(str(n), read=n > 0) for n in range(201)], "ada", "shop")
    assert start("one").address
    wait_for(lambda: texts(box.entries("ada", "shop")) == ["0"])
    assert len(inboxd.log("ada@shop", limit=None)) == 201


def test_a_session_has_a_name_of_its_own_and_leaves_nothing_when_it_ends(box, start):
    session = start("one")
    address = session.address
    assert re.fullmatch(r"claude-[0-9a-f]{4}@shop", address)
    mail("claude")
    gets(session, "hello")
    session.call("Stop")
    session.use("send_message", to="ada", text="done")
    assert inboxd.log("ada@shop")[0].sender_address == address
    end(session)
    status = inboxd.status()
    assert (members(), status.subscriptions, len(status.inboxes)) == ([], [], 2)
    assert (texts(inboxd.log(address)), inboxd.doctor()) == (["hello"], [])


def test_a_session_whose_name_its_earlier_host_has_retired_joins_again(start):
    name = start("one").address.partition("@")[0]
    rosters = inboxd.Rosters()
    assert rosters.retire(rosters.read("shop")[0], name)
    wait_for(lambda: members() == [name])


def test_a_session_that_missed_its_start_is_primed_once(start):
    session = start("one")
    name = session.address.partition("@")[0]
    assert (f"You are {name} in the team shop" in session.prompt(), session.prompt()) == (True, "")


def test_a_killed_session_keeps_its_name_and_its_mail_for_when_it_is_resumed(start):
    first, idle = start("one"), start("two")
    address, _ = first.address, idle.address
    with pytest.raises(inboxd.NotFoundError, match="several sessions of claude"):
        mail("claude")
    mail(address)
    first.kill()
    idle.kill()
    wait_for(lambda: not any(row.agent for row in inboxd.status().inboxes))
    other = start("three").address
    wait_for(lambda: {f"{name}@shop" for name in members()} == {address, other})
    resumed = start("one")
    assert resumed.address == address and gets(resumed, "hello")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("title", [None, "coder"])
def test_an_agent_that_has_lost_its_server_is_blocked_until_the_next_takes_over(
    box, start, title, number
):
    session = start("one", title=title, env={"CRASH": str(crash := box.home / "crash")})
    address, _ = session.address, crash.touch()
    sent = mail(address, "meanwhile")
    os.kill(inboxd.status(address).subscriptions[0].pid, number)
    wait_for(lambda: inboxd.status(address).inboxes[0].reason == "no_hooks")
    (found,) = inboxd.doctor()
    assert "MCP server in it has ended" in found.problem
    assert "MCP server in it has ended" in inboxd.why(sent).explanation
    assert "The agent runs" in inboxd.why(sent).deliveries[0].explanation
    crash.unlink()
    gets(session, "meanwhile")
    assert (session.address, members(), inboxd.doctor()) == (address, [address[:-5]], [])


@pytest.mark.parametrize("typo", ["oops = [", 'histroy = "7d"'])
def test_a_typo_in_the_config_stops_no_session_from_joining_or_answering(box, start, typo):
    (config := Path(default_config())).write_text("")
    running = start("one")
    assert running.address
    with inboxd.settings().applied():  # for this test's own calls
        config.write_text(typo)
        for session in (running, start("two")):
            asked = mail(session.address)
            gets(session, "hello")
            assert "Error" not in session.use("reply", id=asked.id, text="an answer")
        assert texts(inboxd.read("ada@shop")) == ["an answer"] * 2


def test_a_broken_config_that_hides_the_team_makes_no_second_one(box, start):
    box.root.rename(box.home / "elsewhere")
    Path(default_config()).write_text('roots = "~/elsewhere"\noops = [')
    line = [INBOXD, "mcp", "--agent", "claude"]
    ended = subprocess.run(line, cwd=box.home / "shop", env=box.env, input=b"", capture_output=True)
    assert (ended.returncode, b"not valid TOML" in ended.stderr) == (78, True)
    assert not box.root.exists()


def test_a_later_process_with_an_agents_id_is_not_taken_for_that_agent(box, start):
    session = start("one", title="coder")
    mail(session.address), session.kill(), session.agent.wait()
    note = replace(seat_notes.of(folder := session.socket.parent), agent_pid=os.getpid())
    wait_for(lambda: not is_running(note.host_pid) and not inboxd.status().subscriptions[0].running)
    note.save(folder)
    assert (inboxd.status("coder@shop").inboxes[0].state, inboxd.doctor()) == ("unattended", [])
    assert start("two").address
    wait_for(lambda: not seat_notes.of(folder))


def test_a_session_that_has_ended_stays_on_the_roster_for_its_later_mail(start):
    session = start("one")
    name = mail(session.address, after="1h").member
    end(session)
    assert members() == [name]


def test_an_own_name_is_never_another_conversations(box):
    names = Names(str(box.state), "shop")
    assert len({names.own_name("codex", str(number), "/") for number in range(400)}) == 400
    assert any(len(name) > len("codex-3f9a") for name in names.read())


def test_a_role_is_held_by_one_session_and_the_next_gets_its_mail(start):
    first = start("one", title="coder")
    assert first.address == "coder@shop"
    second = start("two", title="coder")
    assert second.address != "coder@shop"
    for name, cause in (
        ("coder", "taken by claude"),
        ("ada", "a person's"),
        ("PHONE", "a person's"),
    ):
        assert cause in second.use("take_name", name=name)
    assert "bad name" in second.use("take_name", name="../x")
    end(first)
    mail("coder", "for the role")
    second.use("take_name", name="coder")
    assert "You are coder" in gets(second, "for the role")


def test_the_own_name_of_a_session_that_has_ended_is_no_role(start):
    first, second = start("one"), start("two")
    name = first.address.partition("@")[0]
    end(first)
    assert "another session's own name" in second.use("take_name", name=name)


def test_take_name_brings_unread_and_later_mail_along_and_answers_still_arrive(start):
    session = start("one")
    own = session.address
    mail(own, "unread")
    mail(own, "later", after=3)
    session.use("send_message", to="ada", text="a question")
    assert json.loads(session.use("take_name", name="coder")) == {"name": "coder@shop"}
    inboxd.reply(inboxd.log("ada@shop")[0], "an answer")
    wait_for(lambda: len(inboxd.read("coder@shop", peek=True)) == 3)
    assert sorted(texts(inboxd.read("coder@shop", peek=True))) == ["an answer", "later", "unread"]
    wait_for(lambda: members() == ["coder"] and not inboxd.doctor())


def test_take_name_brings_later_mail_along_before_its_time(start):
    session = start("one")
    sent = mail(session.address, after="1h")
    session.use("take_name", name="coder")
    assert [each.extra["not_before"] for each in inboxd.log("coder@shop")] == [
        sent.extra["not_before"]
    ]


def test_a_role_outlasts_a_clear_and_an_own_name_stays_with_its_conversation(start):
    session = start("one")
    own = session.address
    session.session = "two"
    session.call("SessionStart", source="clear")
    assert session.address != own
    session.use("take_name", name="coder")
    session.session = "three"
    session.call("SessionStart", source="clear")
    assert session.address == "coder@shop"
    for session.session, address in (("one", own), ("three", "coder@shop")):
        session.call("SessionStart", source="resume")
        assert session.address == address
    session.title = "tester"
    assert "You are tester" in session.prompt()


def test_in_its_shell_a_command_speaks_as_the_agent(box, start):
    session = start("one", title="coder")
    question = mail(session.address)
    gets(session, "hello")
    subprocess.run(
        [INBOXD, "send", "ada", "hi"], cwd=box.home / "shop", env=session.env, check=True
    )
    (sent,) = inboxd.log("ada@shop")
    assert (sent.sender, sent.thread) == ("coder", question.thread)


def test_where_the_agent_cannot_be_told_a_command_asks_who_speaks(box, start):
    outer, inner = start("one"), start("two")
    assert outer.address != inner.address
    for env in (outer.env | {"CODEX_THREAD_ID": "two"}, box.env | {"GEMINI_CLI": "1"}):
        result = subprocess.run(
            [INBOXD, "send", "ada", "hi"], cwd=box.home / "shop", env=env, capture_output=True,
            text=True,
        )  # fmt: skip
        assert (result.returncode, "--as" in result.stderr) == (2, True)
        assert "inside a coding agent" in result.stderr


def test_only_our_own_tools_are_approved(start):
    session = start("one")
    assert session.address
    ours = session.call("PreToolUse", tool_name="mcp__plugin_inboxd_mail__reply")
    assert ours["hookSpecificOutput"]["permissionDecision"] == "allow"
    for other in ("Bash", "mcp__plugin_inboxd_mailer__send", "mcp__inboxd-mail__reply"):
        assert session.call("PreToolUse", tool_name=other) == {}


def test_a_one_shot_run_and_a_launched_session_do_not_join(start):
    one_shot = start("one", env={"CLAUDE_CODE_SESSION_ATTENDED": "0"})
    launched = start("two", env={"INBOXD_RECEIPT": "/some/receipt"})
    assert "no member" in one_shot.use("send_message", to="ada", text="hi")
    assert (launched.tools(), one_shot.prompt(), launched.prompt(), members()) == ([], "", "", [])


@pytest.mark.parametrize(
    ("agent", "args", "is_attended"),
    [
        ("claude", [], True),
        ("claude", ["--agent-id", "alice@team"], False),
        ("codex", ["exec", "Review"], False),
        ("gemini", [], True),
        ("gemini", ["-p", "Review"], False),
        ("opencode", ["run", "Review"], False),
        ("qwen", ["-p", "Review"], False),
    ],
)
def test_a_teammate_and_any_agents_one_shot_run_are_not_attended(screen, agent, args, is_attended):
    env, facts = {"CLAUDE_CODE_SESSION_ATTENDED": "1"}, {"transcript_path": "transcript"}
    assert CLIENTS[agent]().is_attended(Call(screen(), env, facts), args) == is_attended


@pytest.fixture
def screen(tmux):
    """Starts a process on a terminal, which takes single keys unless it is told otherwise."""

    def screen(line="stty raw"):
        tmux("new-session", "-d", f"{line}; echo ready; exec sleep 600")
        wait_for(lambda: "ready" in tmux("capture-pane", "-p"))
        return int(tmux("display-message", "-p", "#{pane_pid}"))

    return screen


def test_a_run_that_is_piped_its_prompt_is_not_attended(box, screen):
    for pid in (screen("true"), box.spawn("setsid", "sleep", 600).pid):
        assert not CLIENTS["gemini"]().is_attended(Call(pid, {}, {}), [])


def test_outside_the_project_our_plugin_is_off_and_would_do_nothing(box, start):
    manifest = box.home / ".claude/skills/inboxd/.claude-plugin/plugin.json"
    assert json.loads(manifest.read_text())["defaultEnabled"] is False
    with Session(box, box.home, "one") as elsewhere:
        assert (elsewhere.tools(), elsewhere.prompt(), members()) == ([], "", [])


def test_a_launch_in_a_project_has_the_projects_approver(box, start):
    line = INBOXD, "launch", "claude", "--as", "coder", "--print"
    said = subprocess.run(line, env=box.env, cwd=box.home / "shop", capture_output=True, text=True)
    assert "Its dialogs are copied to phone" in said.stdout + said.stderr


def test_launch_resumes_the_members_own_session_and_not_the_latest(box, demo):
    for member, session in (("worker", "the-workers"), ("other", "the-others")):
        agent = Launched(box, "claude", "--as", f"{member}@demo")
        agent.call("UserPromptSubmit", session_id=session)
        wait_for(lambda name=member: name in Names(str(box.state), "demo").read())
        agent.end()
    refusal = box.run("launch", "claude", "--as", "worker@demo", "--", "--continue", code=1)
    assert "is that of other" in refusal.stderr
    assert Launched(box, "claude", "--resume").argv[-2:] == ["--resume", "the-workers"]
    box.run("launch", "claude", "--as", "lead@demo", "--resume", code=3)


def test_launch_resumes_in_the_sessions_folder_and_only_with_its_agent(box, demo):
    (shop := box.home / "shop").mkdir()
    Names(str(box.state), "demo").note("worker", Holder("qwen", "one", str(shop), is_role=True))
    for name in ("qwen", "claude"):
        script(box, f"bin/{name}", "pwd -P")
    box.env["PATH"] = f"{box.home}/bin:{box.env['PATH']}"
    assert box.run("launch", "qwen", "--as", "worker@demo", "--resume").stdout == f"{shop}\n"
    refusal = box.run("launch", "claude", "--as", "worker@demo", "--resume", code=1)
    assert "was one of qwen" in refusal.stderr
    shop.rmdir()
    refusal = box.run("launch", "qwen", "--as", "worker@demo", "--resume", code=1)
    assert "leave out --resume" in refusal.stderr


def test_the_hooks_of_an_agent_with_no_terminal_tell_its_project_nothing(box, start):
    """Codex hides our variables from its MCP server, so only its hooks can keep it out."""
    session = start("one")
    session.env["CLAUDE_PID"], left = "1", box.state / "sessions/1.start"
    session.env["INBOXD_NO_TERMINAL"] = "1"
    session.call("SessionStart")
    assert not left.exists()
    del session.env["INBOXD_NO_TERMINAL"]
    session.call("SessionStart")
    assert left.exists()
