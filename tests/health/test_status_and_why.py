"""status, log and why."""

import json
import re
import shutil
import threading

import pytest

import inboxd
from inboxd.mailbox import speakers
from inboxd.values.address import Inbox
from lab.sandbox import wait_for
from support import claude_team, entry, hook_table, on_terminal, peek, send, texts, watching


def test_status_shows_subscriptions_and_what_waits(box, demo):
    box.put([entry("dead", age=7200)])
    box.run("watch", "worker@demo", "--once", "--name", "stopped", "--exec", "exit 65", code=1)
    send("pending")
    box.put(b"[{", "other", age=60)
    daemon = box.start("watch", "lead@demo", "--name", "live")
    rows = {row.get("member") or row["name"]: row for row in box.json("status")}
    assert [rows["worker"][key] for key in ("team", "unread", "pending", "dead")] == [
        "demo",
        2,
        1,
        1,
    ]
    assert rows["worker"]["oldest_age"] >= 7200
    assert (rows["other"]["unread"], "cut short" in rows["other"]["error"]) == (None, True)
    assert (rows["live"]["pid"], rows["stopped"]["running"]) == (daemon.pid, False)
    assert re.search(r"worker@demo .* 2 unread for 2h, 1 dead", box.run("status").stdout)


def test_status_still_shows_what_is_owed_from_a_deleted_team(box, demo):
    send()
    box.run("watch", "--once", "--name", "n", "--exec", "exit 65", code=1)
    shutil.rmtree(box.root / "demo")
    assert [(row.member, row.unread, row.dead) for row in inboxd.status().inboxes] == [
        ("worker", 0, 1)
    ]


def test_log_joins_files_journal_and_archive_in_time_order(box, demo):
    box.put([entry("2 archived", age=30, read=True), entry("4 in the file", age=10)])
    box.put([entry("1 removed", age=40), entry("3 removed", age=20)], "other")
    inboxd.compact("*@demo")
    box.put([], "other")
    assert [text[0] for text in texts(box.json("log"))] == list("1234")
    assert [text[0] for text in texts(inboxd.log(state_dir="another"))] == list("24")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], range(10, 60)),
        (["--limit", "0"], range(60)),
        (["--limit", "2", "--from", "odd"], [57, 59]),
        (["--grep", r"number 1\d?$"], [1, *range(10, 20)]),
        (["--grep", "NUMBER"], []),
        (["--since", "150m"], [58, 59]),
        (["--kind", "protocol"], []),
        (["other@demo"], []),
    ],
)
def test_log_filters_before_it_limits(box, demo, options, expected):
    box.put([entry(f"Number {n}", ("even", "odd")[n % 2], age=(60 - n) * 3600) for n in range(60)])
    assert texts(box.json("log", *options)) == [f"Number {number}" for number in expected]


def test_why_says_when_nothing_is_subscribed(box, demo):
    shown = box.run("why", send().id[:5]).stdout
    assert "Nothing is subscribed to this inbox" in shown
    assert "inboxd read worker@demo" in shown


def test_why_tells_each_attempt_and_each_filter(box, demo):
    sent = send()
    hook = 'echo "try $INBOXD_ATTEMPT" >&2; exit 7'
    options = "--attempts", "2", "--backoff", "0", "--exec", hook
    box.run("watch", "--once", "--name", "failing", *options, code=1)
    box.run("watch", "--once", "--name", "picky", "--from", "other")
    box.run("watch", "--once", "--name", "late", "--since", "now")
    box.run("watch", "--once", "--name", "happy")
    (story,) = box.json("why", sent.id)
    told = {each["subscription"]: each for each in story["deliveries"]}
    assert {name: each["state"] for name, each in told.items()} == {
        "failing": "dead", "picky": "filtered", "late": "not_taken", "happy": "done",
    }  # fmt: skip
    assert [(a["exit_status"], a["output"]) for a in told["failing"]["attempts"]] == [
        (7, "try 1\n"),
        (7, "try 2\n"),
    ]
    assert "senders = other" in told["picky"]["explanation"]
    assert story["command"] == f"inboxd retry {sent.id}"


def test_why_names_the_message_in_the_way(demo, logs):
    first, second = send("first"), send("second")
    with watching(handler=lambda _: 1 / 0, backoff=3600):
        wait_for(lambda: logs("delivery_failed"))
        (behind,), (failing,) = inboxd.why(second).deliveries, inboxd.why(first).deliveries
    assert (behind.behind, behind.command) == (first.id, f"inboxd drop {first.id}")
    assert "Attempt 2 is due in" in failing.explanation
    assert "ZeroDivisionError" in failing.attempts[0].output


def test_why_tells_running_from_stopped(demo):
    sent, release = send(), threading.Event()
    with watching(handler=lambda _: release.wait(40), name="n") as seen:
        seen.wait(1)
        assert inboxd.why(sent).deliveries[0].explanation == "Attempt 1 is running."
        release.set()
    assert "not running" in inboxd.why(send()).deliveries[0].explanation


def test_why_does_not_call_a_killed_attempt_running(box, demo):
    sent, watcher = send(), box.start("watch", "--name", "n", "--exec", "touch began; sleep 60")
    wait_for((box.home / "began").exists)
    assert "n: running" in box.run("why", sent.id).stdout
    watcher.kill()
    assert "n: cut short" in box.run("why", sent.id).stdout


def test_why_suggests_run_only_for_a_hook_in_the_config(box, demo):
    box.config.write_text(hook_table("configured", command=["true"]))
    for name in ("configured", "by-hand"):
        box.run("watch", "--once", "--name", name, "--exec", "true")
    told = inboxd.why(send(), config=box.config).deliveries
    assert [each.command for each in told] == ["inboxd run", None]


def test_why_knows_claude_codes_members_and_what_it_removed(box):
    sent = send(to=f"alice@{claude_team(box, 's')}")
    story = inboxd.why(sent)
    assert ("Claude Code runs" in story.explanation, story.command) == (True, None)
    box.put([], "alice", "s")
    assert inboxd.why(sent).state == "gone"


def test_an_ambiguous_prefix_is_refused(box):
    box.put([entry(str(number)) for number in range(17)])
    firsts = [event.id[0] for event in peek()]
    with pytest.raises(inboxd.UsageError, match="give more"):
        inboxd.why(max(firsts, key=firsts.count))


@pytest.mark.parametrize(
    "command",
    [
        "status",
        "log",
        "why ID",
        "doctor",
        "watch --once",
        "team show demo",
        "team list",
        "show ID",
        "log --full",
    ],
)
def test_output_fits_80_columns_and_honours_no_color(box, demo, command):
    long = "word " * 40
    box.put([entry(json.dumps({"type": "task_assignment", "subject": long}))], "x" * 50)
    sent = send(f"\x1b[2J\x1b]0;title\x07{long}")
    box.run("watch", "--once", "--name", "n" * 50, "--exec", "cat; exit 65", code=1)
    arguments = command.replace("ID", sent.id).split()
    plain = on_terminal(box, *arguments, env={"NO_COLOR": "1"})
    assert "\x1b" not in plain
    assert max(len(line) for line in plain.splitlines() if "[info]" not in line) <= 80
    coloured = on_terminal(box, *arguments)
    assert "\x1b[" in coloured
    assert "\x1b" not in re.sub(r"\x1b\[[\d;]*m", "", coloured)


def test_status_leads_with_members_in_plain_words(box, demo):
    speakers.mark_person(Inbox(str(box.root), "demo", "lead"))
    send(), inboxd.send("worker@demo", "later", sender="lead", after="1h")
    for name in ("launch:worker@demo", "audit"):
        box.run("watch", "lead@demo", "--name", name, "--once")
    lines = [" ".join(each.split()) for each in box.run("status").stdout.splitlines()]
    lines.remove("other@demo not running -")
    assert lines[:2] == ["MEMBER STATE MAIL", "lead@demo person -"]
    assert re.fullmatch(r"worker@demo not running 1 unread for \d+s, 1 for later", lines[2])
    assert lines[3:] == [
        "",
        "SUBSCRIPTION STATE INBOXES PENDING DEAD",
        "audit stopped lead@demo 0 0",
    ]
    assert [row.state for row in inboxd.status().inboxes] == ["unattended"] * 3
