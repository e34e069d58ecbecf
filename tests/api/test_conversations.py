"""Threads, a better `ask`, presence, and reading history."""

import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timedelta

import pytest

import inboxd
from lab.sandbox import INBOXD, wait_for
from support import claude_team, entry, peek, send, texts, waiting, watching


def tree(box, id_):
    lines = box.run("log", "--thread", id_).stdout.splitlines()
    return [(re.search(r"\d", line).start() // 2, line.split("  ")[-1]) for line in lines]


def test_a_task_its_sub_requests_and_their_answers_are_one_tree(box, demo):
    delegate = 'for n in 1 2; do inboxd ask other "part $n" > /dev/null; done; echo all done'
    for member, hook in (("worker", delegate), ("other", "sed s/part/did/")):
        options = "--mark-read", "--input", "text", "--reply", "--exec", hook
        box.start("watch", f"{member}@demo", *options)
    send("unrelated", "lead@demo", "other")
    answer = inboxd.ask("worker@demo", "the task", sender="lead")
    task, *rest = inboxd.log(thread=answer)
    expected = [
        (0, "the task"),
        (1, "part 1"),
        (2, "did 1"),
        (1, "part 2"),
        (2, "did 2"),
        (1, "all done"),
    ]
    for id_ in (task.id, rest[1].id[:8], task.extra["msg_id"]):
        assert tree(box, id_) == expected
    assert {each.extra["thread"] for each in rest} == {task.extra["msg_id"]}
    assert (answer.extra["reply_to_msg_id"], answer.extra["hops"]) == (task.extra["msg_id"], 1)
    assert texts(inboxd.log("other@demo", thread=task, limit=1)) == ["part 2"]


def test_a_callbacks_sends_join_the_thread_and_the_hosts_do_not(box, demo):
    with watching(handler=lambda _: send("inside", "other@demo", "worker")):
        task = send()
        wait_for(lambda: box.entries("other"))
        send("outside", "other@demo")
    assert texts(inboxd.log(thread=task)) == ["hello", "inside"]


def test_send_can_join_a_thread_and_a_wrong_id_is_refused(box, demo):
    first = send("first")
    box.run("send", "other@demo", "second", "--as", "lead", "--thread", first.id[:6])
    inboxd.send("other@demo", "third", sender="lead", thread=first.extra["msg_id"])
    assert tree(box, first.id) == [(0, "first"), (1, "second"), (1, "third")]
    box.run("send", "other@demo", "x", "--as", "lead", "--thread", "abcdef012345", code=3)
    box.run("log", "--thread", "no-such-thread", code=3)


def test_replies_with_no_thread_key_are_followed_too(box, demo):
    first = send("first")
    box.put([entry("theirs", "worker", reply_to=first.id)], "lead")
    inboxd.reply(peek("lead@demo")[0], "ours")
    assert tree(box, first.id) == [(0, "first"), (1, "theirs"), (2, "ours")]


def test_show_prints_a_message_whole_with_its_thread_and_marks_nothing(box, demo):
    sent = inboxd.send("worker@demo", "line\n" * 200 + "END", sender="lead", summary="short")[0]
    inboxd.reply(sent, "the answer")
    shown = box.run("show", sent.id[:6]).stdout
    assert (shown.count("│ line\n"), "summary: short" in shown) == (200, True)
    assert "the answer" in shown.split("Its thread:")[1]
    assert (box.json("show", sent.id), box.flags()) == ([sent.to_dict()], [False])


def test_ask_works_when_the_worker_sees_the_folder_under_another_path(box, demo, namespaces):
    (box.home / "teams").mkdir()
    via = [*namespaces, "sh", "-c", f'mount --bind {box.root} teams; exec "$@"', "sh"]
    where = "--root", "teams", "--state-dir", "its-own"
    box.start("watch", "worker@demo", *where, "--exec", 'inboxd reply "$INBOXD_ID" 42', via=via)
    answer = inboxd.ask("worker@demo", "?", sender="lead", timeout=40)
    assert (answer.text, answer.extra["reply_to"] != peek()[0].id) == ("42", True)
    assert texts(inboxd.log(thread=answer)) == ["?", "42"]


def test_ask_gives_up_at_once_with_the_cause_when_its_delivery_dies(box, demo):
    box.start("watch", "worker@demo", "--name", "w", "--mark-read", "--exec", "exit 65")
    result = box.run("ask", "worker@demo", "?", "--as", "lead", "--timeout", "1h", code=4)
    assert "its delivery to w is dead (exit 65)" in result.stderr


@pytest.mark.parametrize("dying", ["a rival", "an observer"])
def test_ask_waits_on_while_somebody_else_may_answer(box, demo, dying):
    release, options = threading.Event(), ["--mark-read"] * (dying == "a rival")

    def slow(event):
        release.wait(40)
        inboxd.reply(event, "at last")

    with watching(handler=slow, mark_read=True) as seen, ThreadPoolExecutor() as pool:
        send("keeps it busy")
        seen.wait(1)
        daemon = box.start("watch", "worker@demo", "--since", "now", *options, "--exec", "exit 65")
        answer = pool.submit(inboxd.ask, "worker@demo", "?", sender="lead")
        daemon.logged("delivery_dead")
        box.run("status")  # which takes longer than ask needs to notice
        release.set()
        assert answer.result().extra["reply_to"] == inboxd.requests(all=True)[0].id


def test_an_answer_that_ask_is_owed_never_reaches_the_askers_consumer(box, demo):
    box.start("watch", "worker@demo", "--mark-read", "--input", "text", "--reply", "--exec", "cat")
    own = box.start("watch", "lead@demo", "--mark-read", "--json")
    for number in range(20):
        assert inboxd.ask("worker@demo", str(number), sender="lead").text == str(number)
    send("end", "lead@demo")
    assert wait_for(own.texts) == ["end"]


def test_the_answer_to_an_asker_that_was_killed_goes_to_the_consumer(box, demo):
    asker = box.spawn(INBOXD, "ask", "worker@demo", "?", "--as", "lead", "--timeout", "1h")
    (question,) = wait_for(inboxd.requests)
    asker.send_signal(signal.SIGSTOP)
    with watching("lead@demo", mark_read=True) as seen:
        inboxd.reply(question, "answer"), send("later", "lead@demo")
        assert seen.wait(1) == ["later"]
        asker.kill()
        assert seen.wait(2) == ["later", "answer"]


def rows(*addresses):
    return {row.member: row for row in inboxd.status(*addresses).inboxes}


def test_status_says_who_is_busy_retrying_idle_or_unattended(box):
    inboxd.create_team("demo", "lead", ["worker", "failing", "resting"])
    release = threading.Event()
    with (
        watching(handler=lambda _: release.wait(40), mark_read=True) as seen,
        watching("failing@demo", lambda _: 1 / 0, mark_read=True, backoff=3600),
        watching("resting@demo", mark_read=True),
        watching("*@demo"),
    ):
        task, latest = send(), send(to="failing@demo")
        seen.wait(1)
        wait_for(lambda: rows()["failing"].state == "retrying")
        now, shown = rows(), box.run("status").stdout
        release.set()
    assert {member: row.state for member, row in now.items()} == {
        "worker": "busy", "failing": "retrying", "resting": "idle", "lead": "unattended",
    }  # fmt: skip
    assert (now["worker"].working_on, now["worker"].busy_for > 0) == ((task.id,), True)
    assert (now["lead"].last_active, now["resting"].last_active) == (latest.timestamp, None)
    assert re.search(rf"worker@demo +busy \d+s on {task.id}", shown)
    assert rows()["worker"].last_active > task.timestamp


def test_claude_codes_members_are_attended(box):
    inboxd.send(f"*@{claude_team(box, outsiders=['pybot'])}", "hi", sender="me")
    assert [row.state for row in rows().values()] == ["idle", "unattended", "idle"]


def test_pending_counts_messages_and_status_takes_addresses(box, demo):
    for name in "abc":
        box.run("watch", "worker@demo", "--once", "--name", name, "--mark-read")
    box.run("watch", "other@demo", "--once", "--name", "elsewhere")
    send(), send(), send()
    status = inboxd.status("worker@demo")
    assert [(row.member, row.pending) for row in status.inboxes] == [("worker", 3)]
    assert ([row.name for row in status.subscriptions], waiting()) == (["a", "b", "c"], (9, 0))
    assert "did you mean 'worker'" in box.run("status", "wroker@demo", code=3).stderr


@pytest.fixture
def week(box, monkeypatch):
    """A message at 9 and at 15 on each of the last three days, in a zone far from UTC."""
    box.env["TZ"] = "XXX-13"
    monkeypatch.setenv("TZ", "XXX-13")
    time.tzset()
    days = {ago: date.today() - timedelta(ago) for ago in (3, 2, 1)}
    box.put(
        [
            entry(f"{ago}/{hour}", timestamp=datetime(*day.timetuple()[:3], hour).timestamp())
            for ago, day in days.items()
            for hour in (9, 15)
        ]
    )
    yield days
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("since", "until", "expected"),
    [
        ("yesterday", None, "1/9 1/15"),
        (None, "{3}", "3/9 3/15"),
        ("{2}", "{2}", "2/9 2/15"),
        ("{2} 12:00", "yesterday 9:30", "2/15 1/9"),
        ("{2}T14:59", "{2}T15:01", "2/15"),
        ("0:00", None, ""),
        ("yesterday", "0:00", "1/9 1/15"),
    ],
)
def test_log_takes_days_and_local_times(box, week, since, until, expected):
    given = {"--since": since, "--until": until}.items()
    options = [
        w for flag, when in given if when for w in (flag, when.format(0, week[1], week[2], week[3]))
    ]
    assert texts(box.json("log", *options)) == expected.split()


@pytest.mark.parametrize("when", ["01/02/2026", "1.2.26", "12-24-2026"])
def test_an_ambiguous_date_is_refused_by_name(box, when):
    assert f"'{when}' is an ambiguous date" in box.run("log", "--until", when, code=2).stderr


def test_log_shows_the_summary_and_with_full_the_whole_text(box, demo):
    inboxd.send("worker@demo", "word " * 200 + "END", sender="lead", summary="in short")
    brief, full = box.run("log").stdout, box.run("log", "--full").stdout
    assert ("in short · word" in brief, brief.endswith("…\n"), "END" in full) == (True, True, True)
