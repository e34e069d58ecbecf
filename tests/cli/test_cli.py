"""The command line: its output, its errors and its exit codes."""

import json
import os
import signal
import subprocess
import sys

import pytest

import inboxd
from lab.sandbox import INBOXD
from support import PROJECT, entry, on_terminal, send, texts


def test_an_event_has_exactly_these_fields(box):
    box.put([entry("hi", summary="s", color="blue", timestamp="2026-12-25T09:00:00.000Z")])
    (event,) = box.json("watch", "--once")
    assert len(event.pop("id")) == 12
    assert event == {
        "root": str(box.root), "team": "demo", "member": "worker", "from": "lead", "text": "hi",
        "timestamp": "2026-12-25T09:00:00.000Z", "summary": "s", "type": "message",
        "payload": None, "extra": {"color": "blue"}, "attempt": 1, "backlog": True,
    }  # fmt: skip


@pytest.mark.parametrize("text", ["a\0main.py\0", "\0a", "a\0", "\0\0\0a", "a\0\0\0", "é\0\r\n"])
def test_standard_input_arrives_as_it_was_written(box, demo, text):
    line = [INBOXD, "send", "worker@demo", "-", "--as", "lead"]
    for raw in (text.encode(), text.encode("utf-8-sig")):
        subprocess.run(line, input=raw, check=True)
    refusal = subprocess.run(line, input=text.encode("utf-16"), capture_output=True)
    assert (refusal.returncode, b"not UTF-8" in refusal.stderr) == (2, True)
    assert [each["text"] for each in box.entries()] == [text, text]


def test_a_team_from_creation_to_deletion(box):
    box.run("team", "create", "demo", "--leader", "lead", "worker", "other")
    ids = box.run("send", "*@demo", "-", "--as", "lead", input="a <b>\n").stdout.split()
    me = {"INBOXD_AS": "worker@demo"}
    assert "\na &lt;b&gt;\n" in box.run("read", "--peek", "--xml", env=me).stdout
    assert f"{ids[0]} lead → worker@demo\na <b>\n" in box.run("read", env=me).stdout
    box.run("team", "delete", "demo", code=1)
    box.run("ack", ids[1])
    box.run("team", "join", "new@demo")
    box.run("team", "leave", "other@demo")
    assert box.json("team", "show", "demo")[0]["members"] == ["lead", "worker", "new"]
    box.run("team", "delete", "demo")
    assert box.json("team", "list") == []


@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        ("send worker@dmeo hi --as lead", 3, "did you mean 'demo'?"),
        ("send wroker@demo hi --as lead", 3, "did you mean 'worker'?"),
        ("send worker hi --as lead", 2, "write member@team"),
        ("send worker@demo hi", 2, "say who you are"),
        ("send worker@demo", 2, "Missing argument"),
        ("read", 2, "say which inbox"),
        ("read nobody@demo", 3, "no member 'nobody'"),
        ("read other@demo", 1, "other.json: not a valid inbox"),
        ("read worker@demo --json --xml", 2, "not both"),
        ("watch --mark-read", 2, "explicit address"),
        ("watch --since soon", 2, "not all, now, a duration"),
        ("watch --attempts 0", 2, "attempts"),
        ("watch --poll 0", 2, "poll"),
        ("watch --exec true --tmux a", 2, "at most one"),
        ("log --grep (", 2, "regular expression"),
        ("log --since 1h --until 2h", 2, "until is before since"),
        ("why zzz", 3, "no message has the id"),
        ("reply 0123456789ab hi", 3, "no message has the id"),
        ("team show nowhere", 3, "no team 'nowhere'"),
        ("team create a.b --leader lead", 2, "bad name"),
        ("compact nobody@demo", 3, "no member"),
        ("mcp --as worker", 2, "member@team"),
        ("sned", 2, "No such command"),
    ],
)
def test_bad_input_gets_one_line_and_the_right_code(box, demo, command, code, cause):
    box.put(b"[{", "other", age=60)
    result = box.run(*command.split(), code=code)
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert result.stdout == ""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_watch_ends_cleanly_on_a_signal(box, demo, number):
    send(), send()
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    watcher = box.start("watch")
    signal.signal(signal.SIGHUP, inherited)
    assert watcher.logs("ready")[0]["backlog"] == 2
    assert watcher.stop(number) == 0
    assert all(line.startswith("{") for line in watcher.stderr.read_text().splitlines())


@pytest.mark.parametrize("command", [["read"], ["watch", "--mark-read"]])
def test_a_closed_stdout_stops_it_and_marks_nothing(box, demo, command):
    send()
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([INBOXD, *command, "worker@demo"], stdout=writer, timeout=60)
    os.close(writer)
    assert (result.returncode, box.flags()) == (0, [False])


def test_watch_on_a_terminal_hints_then_shows_a_gist(box):
    assert "inboxd team create" in on_terminal(box, "watch", "--once")
    box.put([entry(json.dumps({"type": "shutdown_request", "reason": "done"}))])
    shown = on_terminal(box, "watch", "--once", env={"NO_COLOR": "1"})
    assert "lead → worker@demo  shutdown_request done" in shown
    assert "delivered" not in shown


def test_read_strips_control_codes_on_a_terminal(box, demo):
    send("safe\x1b[2J\x07 text", sender="lead")
    assert "safe text" in on_terminal(box, "read", "worker@demo")
    assert texts(box.entries()) == ["safe\x1b[2J\x07 text"]


def test_addresses_are_completed(box, demo):
    env = {"_INBOXD_COMPLETE": "bash_complete", "COMP_WORDS": "inboxd send w", "COMP_CWORD": "2"}
    assert box.run(env=env).stdout == "plain,worker@demo\n"


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_send_imports_no_heavy_library(box, demo, options):
    argv = [sys.executable, "-X", "importtime", "-m", "inboxd", "send", "worker@demo", "hi"]
    report = subprocess.run(
        [*argv, "--as", "lead", *options], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in report.stderr.splitlines()}
    assert "inboxd.mailbox.lock" in imported
    assert not imported & {"anyio", "watchfiles", "structlog", "rich", "filelock", "sqlite3"}


def test_the_help_lists_every_verb_by_its_job_and_loads_none(box):
    argv = [sys.executable, "-X", "importtime", "-m", "inboxd", "--help"]
    shown = subprocess.run(argv, capture_output=True, text=True, check=True)
    first = shown.stdout.partition("Start here:")[2].partition("Talk:")[0]
    assert [line.split()[0] for line in first.strip().splitlines()] == [
        "init", "team", "send", "watch", "launch", "top",
    ]  # fmt: skip
    assert "inboxd.mailbox" not in shown.stderr
    assert "Send a message, and print its id" in box.run("send", "--help").stdout


def test_the_demo_plays(box):
    demo = box.spawn(sys.executable, "-m", "lab.demo", env={"PYTHONPATH": str(PROJECT / "scripts")})
    assert demo.popen.wait(120) == 0
    assert "worker-2 → lead@demo  Done, second try" in demo.stdout.read_text()


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("sned worker@demo hi", "did you mean 'send'?"),
        ("send worker@demo hi --from lead", "with --as"),
        ("send worker@demo fix the login --as lead", "put quotes around it"),
        ("reply 3f9a it is done", "put quotes around it"),
    ],
)
def test_a_common_slip_gets_a_hint(box, demo, line, hint):
    assert hint in box.run(*line.split(), code=2).stderr
    assert box.entries() == []


def test_a_sender_that_looks_like_a_mistyped_member_is_warned_of(box, demo):
    for sender, is_warned in (("laed", True), ("lead", False), ("ci-bot", False)):
        said = box.run("send", "worker@demo", "hi", "--as", sender).stderr
        assert ("did you mean 'lead'?" in said) == is_warned
    said = box.run("ask", "worker@demo", "hi", "--as", "laed", "--timeout", 0, code=4).stderr
    assert "did you mean 'lead'?" in said
    assert len(box.entries()) == 4


def test_an_entrys_own_id_finds_it_unless_a_broadcast_shares_that(box, demo):
    one = inboxd.send("worker@demo", "one", sender="lead")[0]
    assert inboxd.show(one.extra["msg_id"]).id == one.id
    copies = inboxd.send("*@demo", "all", sender="lead")
    said = box.run("show", copies[0].extra["msg_id"], code=2).stderr
    assert all(each.id in said for each in copies)
