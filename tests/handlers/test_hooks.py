"""Commands as handlers."""

import json

import pytest

import inboxd
from lab.sandbox import wait_for
from support import entry, is_running, pid_in, running, script, send, waiting


def once(box, hook, *options, code=0, **keywords):
    return box.run(
        "watch", "worker@demo", "--once", "--name", "n", "--attempts", "2", "--backoff", "0",
        "--exec", hook, *options, code=code, **keywords,
    )  # fmt: skip


def attempts(event):
    return inboxd.why(event).deliveries[0].attempts


def test_mail_from_another_process_runs_the_hook_and_is_marked_afterwards(box, demo):
    hook = f"cat > event; env > env; cp {box.inbox()} during"
    daemon = box.start("watch", "worker@demo", "--mark-read", "--exec", hook)
    (sent,) = box.json("send", "worker@demo", "hi", "--as", "lead", "--summary", "s")
    wait_for(lambda: box.flags() == [True])
    assert json.loads((box.home / "during").read_text())[0]["read"] is False
    assert json.loads((box.home / "event").read_text()) == sent
    lines = (box.home / "env").read_text().splitlines()
    variables = dict(line.split("=", 1) for line in lines if line.startswith("INBOXD_"))
    assert variables.pop("INBOXD_RECEIPT").startswith(str(box.state))
    assert variables == {
        "INBOXD_THREAD": sent["extra"]["msg_id"],
        "INBOXD_HOPS": "0",
        "INBOXD_ID": sent["id"],
        "INBOXD_TEAM": "demo",
        "INBOXD_MEMBER": "worker",
        "INBOXD_FROM": "lead",
        "INBOXD_TYPE": "message",
        "INBOXD_ATTEMPT": "1",
        "INBOXD_ROOT": str(box.root),
        "INBOXD_STATE_DIR": str(box.state),
        "INBOXD_AS": "worker@demo",
    }
    line = daemon.logged("delivered")
    assert line.keys() >= {"timestamp", "level", "subscription", "duration"}
    assert [line[key] for key in ("id", "team", "member", "attempt")] == [
        sent["id"],
        "demo",
        "worker",
        1,
    ]


def test_reply_just_works_in_a_hook_whatever_the_root(box):
    where = {"roots": "some root", "state_dir": "some state"}
    inboxd.create_team("demo", "lead", ["worker"], **where)
    inboxd.send("worker@demo", "ping", sender="lead", **where)
    hook = 'cd /; inboxd reply "$INBOXD_ID" pong'
    once(box, hook, "--root", "some root", "--state-dir", "some state")
    assert [(e.sender, e.text) for e in inboxd.read("lead@demo", **where)] == [("worker", "pong")]


def test_text_reaches_no_shell_variable_or_log(box, demo):
    send("$(touch pwned) `touch pwned`; touch pwned")
    result = once(box, "env > env; cat >&2; exit 1", code=1)
    assert not (box.home / "pwned").exists()
    assert "pwned" not in (box.home / "env").read_text() + result.stderr


@pytest.mark.parametrize(
    ("hook", "reasons"),
    [
        ("exit 65", ["exit 65"]),
        ("exit 3", ["exit 3"] * 2),
        ("kill -9 $$", ["killed by signal 9"] * 2),
    ],
)
def test_exit_65_is_dead_at_once_and_anything_else_is_retried(box, demo, hook, reasons):
    sent = send()
    once(box, hook, "--mark-read", code=1)
    assert [attempt.reason for attempt in attempts(sent)] == reasons
    assert box.flags() == [False]


def test_a_timeout_ends_the_whole_process_group(box, demo):
    sent = send()
    hook = "trap '' TERM; sleep 600 & echo $! > child; wait"
    once(box, hook, "--timeout", "1", "--attempts", "1", code=1)
    assert attempts(sent)[0].reason == "timed out after 1 s"
    wait_for(lambda: not is_running(pid_in(box.home / "child")))


def test_a_hook_may_ignore_its_input_and_flood_its_output(box, demo):
    sent = send("x" * 2_000_000)
    once(box, "head -c 20000000 /dev/zero | tr '\\0' y >&2; echo END >&2; exit 65", code=1)
    assert attempts(sent)[0].output == "y" * 4092 + "END\n"


def test_a_child_that_keeps_the_pipes_holds_nothing_up(box, demo):
    send("x" * 200_000)
    (box.home / "stay").touch()
    once(box, "exec 3<&0; (while [ -e stay ]; do sleep 0.1; done) <&3 & echo $! > child")
    assert is_running(pid_in(box.home / "child"))
    assert waiting() == (0, 0)


@pytest.mark.parametrize("sender", ["nul\0", "\ud83d", "x" * 300_000], ids=["nul", "half", "long"])
def test_a_sender_that_no_variable_can_hold_stops_nothing(box, sender):
    box.put([entry(sender=sender)])
    assert json.loads(once(box, "cat").stdout)["from"] == sender


@pytest.mark.parametrize("hook", ["./absent", "absent-program --flag", "./plain"])
def test_a_command_that_cannot_run_is_refused_at_the_start(box, demo, hook):
    (box.home / "plain").touch()
    assert hook.split()[0].lstrip("./") in once(box, hook, code=2).stderr
    assert inboxd.status().subscriptions == []


@pytest.mark.parametrize("hook", ["X=1 true", "(true)", "if true; then :; fi", "$SHELL -c :"])
def test_shell_syntax_is_not_taken_for_a_missing_program(box, demo, hook):
    send()
    assert "delivered" in once(box, hook, env={"SHELL": "/bin/sh"}).stderr


def test_a_command_that_vanishes_holds_its_mail_and_uses_no_attempts(box, demo, logs):
    program = script(box, "handle", 'echo "$INBOXD_ATTEMPT $LEVEL $PWD" > ../handled')
    (box.home / "work").mkdir()
    poller = inboxd.Poller()
    poller.add_hook(
        "worker@demo", command=["./handle"], cwd="work", env={"LEVEL": "2"}, attempts=1,
        mark_read=True,
    )  # fmt: skip
    with running(poller):
        program.rename("aside")
        sent = send()
        assert "does not exist" in wait_for(lambda: logs("fault"))[0]["cause"]
        wait_for(lambda: "using up no attempts" in inboxd.why(sent).deliveries[0].explanation)
        (box.home / "aside").rename(program)
        wait_for(lambda: box.flags() == [True])
    assert (box.home / "handled").read_text() == f"1 2 {box.home}/work\n"
    assert len(logs("fault")) == len(logs("fault_cleared")) == 1
