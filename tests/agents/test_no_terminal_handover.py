"""What an `agent` hook has had, and whose mail one of its turns is given."""

import json
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

import inboxd
from lab.sandbox import wait_for, whole_lines
from support import PROJECT, texts, waiting

AGENT = shlex.join([sys.executable, str(PROJECT / "scripts/lab/acp_agent.py")])
SECRET = "hunter2-correct-horse"


@pytest.fixture
def start(box, demo):
    return lambda *options: box.start(
        "watch", "worker@demo", "--name", "w", "--agent", AGENT, *options
    )


def send(text="hello", sender="lead", **options):
    return inboxd.send("worker@demo", text, sender=sender, **options)[0]


def ask(text="hello", sender="lead"):
    return inboxd.ask("worker@demo", text, sender=sender).text


def prompts():
    return [json.loads(line)["text"] for line in whole_lines(Path("prompts"))]


def our_files_with(box, text):
    files = (path for path in box.home.rglob("*") if path.is_file() and path.name != "prompts")
    return [path.name for path in files if text.encode() in path.read_bytes()]


def held_up(step, text=SECRET, **options):
    """Send mail, and return once the agent is stuck at that step."""
    Path(step).touch()
    event = send(text, **options)
    wait_for(Path(step).read_text)
    return event


def left_for_a_turn(event):
    wait_for(lambda: "next turn" in inboxd.why(event).deliveries[0].explanation)
    return event


@pytest.mark.parametrize("step", ["STARTING", "LOADING"])
@pytest.mark.parametrize("erase", [False, True])
def test_mail_is_unsent_in_time_while_its_agent_gets_ready(box, start, step, erase):
    service = start("--idle-exit", "0.01")
    ask(), service.logged("agent_stopped")
    quiet = left_for_a_turn(send("for information", priority="quiet"))
    event = held_up(step, f"{SECRET} " * 3000)
    assert inboxd.unsend(event, erase=erase)[0].unsent
    Path(step).unlink()
    service.logged("agent_stopped", 2)
    assert inboxd.unsend(quiet)[0].unsent  # its turn never came
    assert (ask(), SECRET in str(prompts())) == ("turn 2", False)
    assert not (erase and our_files_with(box, SECRET))
    assert (service.logs("delivery_failed"), list(box.state.glob("texts/*"))) == ([], [])


def test_mail_expires_while_its_agent_starts(start):
    start("--session", "message", "--concurrency", "1")
    event = held_up("STARTING", expires=5)
    wait_for(lambda: inboxd.why(event).state == "expired")
    Path("STARTING").unlink()
    assert (ask(), SECRET in str(prompts())) == ("turn 1", False)


@pytest.mark.parametrize("end", ["a stop", "a kill", "its last attempt"])
def test_mail_is_not_had_when_a_start_ends_with_no_turn(box, start, end):
    box.config.write_text("grace = 0")
    options = ("--timeout", "5", "--attempts", "1") if end == "its last attempt" else ()
    service, event = start("--config", box.config, *options), held_up("STARTING")
    if options:
        wait_for(lambda: waiting() == (0, 1))
    else:
        service.send_signal(signal.SIGTERM if end == "a stop" else signal.SIGKILL)
        service.popen.wait(40)
    assert inboxd.unsend(event)[0].unsent


def test_mail_that_waits_for_its_conversation_is_not_had(start):
    start("--session", "thread", "--unordered")
    first = send("HANG")
    wait_for(prompts)
    event = inboxd.reply(inboxd.reply(first, "Go on"), SECRET)
    wait_for(lambda: inboxd.why(event).deliveries[0].state == "running")
    assert inboxd.unsend(event)[0].unsent
    with pytest.raises(inboxd.TooLateError, match="had by w"):
        inboxd.unsend(first)
    Path("GO_ON").touch()
    wait_for(lambda: inboxd.why(first).state == "read")
    ask()
    assert SECRET not in str(prompts())


def test_a_journal_that_is_replaced_during_a_start_repeats_and_loses_nothing(box, start):
    service, _ = start(), held_up("STARTING", "first")
    shutil.rmtree(box.state)
    service.logged("journal_replaced")
    Path("STARTING").unlink()
    assert (ask(), len(prompts())) == ("turn 2", 2)


def test_while_its_api_refuses_only_the_prompted_mail_is_had_and_no_file_quotes_it(box, start):
    Path("REFUSED").touch()
    start()
    refused, behind = send(f"QUOTE {SECRET}"), send("behind")
    wait_for(lambda: inboxd.status("worker@demo").inboxes[0].reason == "limit")
    assert "API Error: 402 for […]" in box.run("why", behind.id).stdout
    assert inboxd.unsend(behind)[0].unsent
    box.run("unsend", refused.id, "--erase", code=1)
    assert our_files_with(box, SECRET) == []


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_stderr_of_a_later_turn_does_not_keep_erased_text(box, start, when):
    start("--backoff", "0.01")
    quiet = left_for_a_turn(send("open sesame", priority="quiet"))
    ask("MUTTER" if when == "after" else "MUTTER CRASH")
    box.run("unsend", quiet.id, "--erase", code=1)
    ask("CRASH")
    assert our_files_with(box, "sesame") == []


def test_one_conversation_gets_anybodys_quiet_mail_and_is_told_whom_it_answers(box, start):
    start()
    quiet = left_for_a_turn(send("for information", "other", priority="quiet"))
    event = send()
    wait_for(lambda: all(box.flags()))
    assert quiet.id in prompts()[0] and f"your last words answer {event.id}" in prompts()[0]
    assert (texts(box.entries("lead")), box.entries("other")) == (["turn 1"], [])


@pytest.mark.parametrize("session", ["thread", "message"])
@pytest.mark.parametrize("stranger", ["other", "lead@far"])
def test_separate_conversations_get_no_strangers_quiet_mail(box, start, session, stranger):
    inboxd.create_team("far", "lead")
    start("--session", session)
    own = left_for_a_turn(send("mine", priority="quiet"))
    theirs = left_for_a_turn(send("theirs", stranger, priority="quiet"))
    ask(), ask(), ask(sender=stranger)
    given = [(own.id in each, theirs.id in each) for each in prompts()]
    assert given == [(True, False), (False, False), (False, True)]


def test_a_threads_conversation_gets_the_quiet_mail_of_that_thread(start):
    start("--session", "thread")
    quiet = left_for_a_turn(send("for information", "other", priority="quiet"))
    inboxd.send("worker@demo", "Go on", sender="lead", thread=quiet.thread)
    assert quiet.id in wait_for(prompts)[0]
