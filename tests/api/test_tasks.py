"""Tasks on the command line and in Python, for workers and people. Agents have their own tests."""

import json
import subprocess
import time
from unittest import mock

import pytest

import inboxd
from inboxd.mailbox import speakers
from inboxd.values.address import Inbox
from inboxd.values.steering import timing_of
from lab.sandbox import INBOXD, wait_for
from support import claude_team, entry, on_terminal, peek, send, watching

pytestmark = pytest.mark.usefixtures("demo")
IN_AN_AGENT = {"CODEX_THREAD_ID": "1"}


def task(text="Add /orders", to="worker@demo", sender="lead", **options):
    return inboxd.send(to, text, sender=sender, task=True, **options)[0]


def now(event):
    return next(each for each in inboxd.tasks(all=True) if each.id == event.id)


def until_expired(event):
    """It looks at no inbox, since that would bring the task into the journal."""
    wait_for(lambda: time.time() > timing_of(event).expires_at)


def notices(address="lead@demo"):
    return [each for each in inboxd.log(address) if each.type == "task_unanswered"]


def cli(box, *args, env=None):
    return subprocess.run(
        [INBOXD, *args], env=box.env | (env or {}), stdin=subprocess.DEVNULL, text=True,
        capture_output=True,
    )  # fmt: skip


def mark(box, name, as_a):
    as_a(Inbox(str(box.root), "demo", name))


def test_a_task_waits_is_worked_on_and_ends_with_its_first_answer():
    sent = task()
    assert (sent.is_task, sent.is_request, now(sent).state) == (True, False, "waiting")
    assert inboxd.requests() == []
    inboxd.read("worker@demo")
    report = inboxd.reply(sent, "Half way", progress=True)
    assert (report.priority, now(sent).state, now(sent).progress) == ("quiet", "working", report)
    answer = inboxd.reply(sent, "Added")
    inboxd.reply(sent, "And tested")
    assert (now(sent).state, now(sent).answer, inboxd.tasks()) == ("done", answer, [])
    assert [each.id for each in inboxd.tasks(since="1h")] == [sent.id]
    with mock.patch("time.time", return_value=time.time() + 7200):
        assert inboxd.tasks(since="1h") == []


def test_progress_does_not_end_an_ask():
    def work(event):
        inboxd.reply(event, "Looking", progress=True)
        wait_for(lambda: inboxd.tasks()[0].progress)
        inboxd.reply(event, "Two tables")

    with watching(handler=work):
        assert inboxd.ask("worker@demo", "Which?", sender="lead").text == "Two tables"


def test_a_task_that_names_no_question_can_still_be_taken_for_its_answer():
    with watching(handler=lambda _: task("Two tables", "lead@demo", "worker")):
        assert inboxd.ask("worker@demo", "Which?", sender="lead").text == "Two tables"
    assert inboxd.tasks() == []


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((), True), (("--no-task",), False), (("--quiet",), False), (("--urgent",), False),
        (("--urgent", "--task"), True), (("--type", "note"), False),
    ],
)  # fmt: skip
@pytest.mark.parametrize("who", ["person", "agent"])
def test_plain_mail_that_is_typed_or_from_an_agent_is_a_task(box, who, flags, expected):
    line = "send", "worker@demo", "Go", "--as", "lead", *flags
    on_terminal(box, *line) if who == "person" else cli(box, *line, env=IN_AN_AGENT)
    (event,) = peek()
    assert (event.is_task, event.extra.get("typed", False)) == (expected, who == "person")


def test_a_script_a_broadcast_and_a_note_to_oneself_make_no_task(box):
    cli(box, "send", "worker@demo", "Go", "--as", "lead")
    cli(box, "send", "worker@demo", "Go", "--as", "lead", env=IN_AN_AGENT | {"INBOXD_THREAD": "t"})
    on_terminal(box, "send", "*@demo", "Go", "--as", "lead")
    on_terminal(box, "send", "lead@demo", "Go", "--as", "lead")
    send()
    assert (len(inboxd.log()), inboxd.tasks()) == (6, [])


def test_each_member_of_a_broadcast_answers_its_own_task():
    first, second = inboxd.send("*@demo", "Report", sender="lead", task=True)
    inboxd.reply(first, "Fine")
    assert [each.id for each in inboxd.tasks()] == [second.id]


@pytest.mark.parametrize("returned", [None, "Added"])
def test_a_callback_that_succeeds_has_done_its_task(returned):
    sent, poller = task(), inboxd.Poller()
    poller.on_message("worker@demo", mark_read=True, reply=True)(lambda _: returned)
    with watching("other@demo", poller=poller):
        wait_for(lambda: not inboxd.tasks())
    assert (now(sent).state, now(sent).answer and now(sent).answer.text) == ("done", returned)
    assert notices() == []


def test_one_answer_ends_every_task_of_a_batch(box):
    sent = task(), task()
    cli(
        box,
        "watch",
        "worker@demo",
        "--once",
        "--mark-read",
        "--reply",
        "--batch=2",
        "--exec=echo 1",
    )
    assert [now(each).answer.text.strip() for each in sent] == ["1", "1"]


def test_an_observer_ends_no_task_and_tells_nobody():
    sent = task(expires=0.05)
    with watching("*@demo") as seen:
        wait_for(lambda: now(sent).state == "failed")
        send("last")
        seen.until("last")
    assert notices() == []


def test_the_sender_is_told_once_each_time_that_its_delivery_dies(box):
    failing = "watch", "worker@demo", "--once", "--mark-read", "--name=w", "--attempts=1"
    sent = task()
    for count in (1, 2):
        cli(box, *failing, "--exec", "exit 3")
        inboxd.read("lead@demo")
        assert (now(sent).state, len(notices())) == ("failed", count)
        assert "its delivery to w is dead (exit 3)" in notices()[-1].text
        inboxd.retry(sent)
        assert now(sent).state == "waiting"
    cli(box, *failing, "--exec", "true")
    assert now(sent).state == "done"
    assert not any(each.is_task for each in notices())


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        (until_expired, "it expired"),
        (lambda _: inboxd.leave_team("worker@demo"), "worker has left"),
    ],
)
def test_a_sender_that_only_reads_its_mail_learns_of_a_failure(mishap, cause):
    mishap(sent := task(expires=0.2 if "expired" in cause else None))
    (notice,) = inboxd.read("lead@demo")
    assert (notice.type, notice.sender, notice.thread) == ("task_unanswered", "worker", sent.thread)
    assert cause in notice.payload["payload"]["cause"]
    assert cause in now(sent).cause
    assert f"As a task it has failed: {cause}" in inboxd.why(sent).explanation
    inboxd.compact("*@demo")
    assert inboxd.read("lead@demo") == []


def test_a_sender_that_waits_is_told_though_nothing_runs_for_the_member(box):
    reader = box.spawn(INBOXD, "read", "lead@demo", "--wait", "60", "--json")
    wait_for(lambda: list(box.state.glob("bells/*")))
    task(expires=0.5)
    assert reader.popen.wait(90) == 0
    assert [each["type"] for each in reader.events()] == ["task_unanswered"]
    worker = box.start("watch", "lead@demo", "--mark-read", "--json")
    task(to="other@demo")
    inboxd.leave_team("other@demo")
    assert "other has left" in wait_for(worker.events)[0]["text"]


def test_a_task_that_another_program_has_read_in_time_does_not_expire(box):
    sent = task(expires="1h")
    assert inboxd.read("lead@demo") == []
    box.put([each | {"read": True} for each in box.entries()])
    with mock.patch("time.time", return_value=time.time() + 7200):
        assert inboxd.read("lead@demo") == []
        assert now(sent).state == "working"


def test_a_sender_is_told_when_its_members_team_is_deleted():
    inboxd.create_team("ops", "boss")
    task(sender="boss@ops")
    inboxd.delete_team("demo", force=True)
    assert [each.type for each in inboxd.read("boss@ops")] == ["task_unanswered"]


def test_a_task_is_sent_though_its_card_cannot_be_left_and_a_spoilt_card_harms_nothing(box):
    (cards := box.state / "cards").parent.mkdir(parents=True, exist_ok=True)
    cards.write_text("")
    assert task().is_task
    cards.unlink()
    task(to="other@demo")
    (cards / "1").write_bytes(b"\xff\0")
    inboxd.leave_team("other@demo")
    assert [each.sender for each in inboxd.read("lead@demo")] == ["other"]
    assert list(cards.iterdir()) == []


def test_read_prints_the_word_on_a_task_as_a_sentence(box):
    task()
    inboxd.leave_team("worker@demo")
    printed = cli(box, "read", "lead@demo").stdout
    assert "\nYour task to worker has failed: worker has left the team.\n" in printed
    assert "{" not in printed


def test_a_sender_in_another_team_is_told_there():
    inboxd.create_team("far", "boss")
    sent = task(sender="boss@far", expires=0.05)
    wait_for(lambda: now(sent).state == "failed")
    assert [each.sender_address for each in inboxd.read("boss@far")] == ["worker@demo"]


def test_the_word_outlives_its_task_in_the_journal(box):
    sent = task(expires=0.05)
    wait_for(lambda: now(sent).state == "failed")
    inboxd.read("lead@demo")
    inboxd.compact("lead@demo")
    with mock.patch("time.time", return_value=time.time() + 40 * 86400):
        inboxd.status()
        assert inboxd.read("lead@demo") == []


def test_a_handled_task_is_pruned_like_any_message(box):
    task()
    cli(box, "watch", "worker@demo", "--once", "--mark-read", "--exec", "true")
    inboxd.compact("worker@demo")
    with mock.patch("time.time", return_value=time.time() + 40 * 86400):
        inboxd.status()
        assert inboxd.tasks(all=True) == []


def test_closing_unsends_a_task_that_waits_and_tells_a_member_that_is_at_work():
    begun = task("begun")
    inboxd.read("worker@demo")
    waiting = task("waiting")
    closed = inboxd.close_tasks(begun.id, waiting)
    assert [(each.state, each.cause) for each in closed] == [
        ("cancelled", "it was closed"), ("cancelled", "it was unsent"),
    ]  # fmt: skip
    (word,) = peek()
    assert (word.type, word.sender, word.priority) == ("request_withdrawn", "lead", "quiet")
    assert (inboxd.close_tasks(begun)[0].state, len(peek()), inboxd.tasks()) == ("cancelled", 1, [])


def test_a_command_gets_neither_a_closed_task_again_nor_the_word_of_it(box):
    sent = task("closed")
    line = "cat >>had; echo >>had; test -e mended"
    flags = "--mark-read", "--input", "text", "--backoff", "600", "--exec", line
    box.start("watch", "worker@demo", *flags).logged("delivery_failed")
    (box.home / "mended").touch()
    inboxd.close_tasks(sent)
    task("next")
    wait_for(lambda: box.flags() == [True] * 3)
    assert (box.home / "had").read_text().split() == ["closed", "next"]


def test_progress_shows_that_a_task_which_was_only_peeked_at_has_been_had():
    inboxd.reply(sent := task(), "half way", progress=True)
    assert now(sent).state == "working"
    assert inboxd.close_tasks(sent)[0].cause == "it was closed"
    assert [each.type for each in peek()] == ["request_withdrawn"]


def test_closing_a_failed_task_troubles_nobody():
    expired, left = task(expires=0.05), task(to="other@demo")
    inboxd.leave_team("other@demo")
    wait_for(lambda: now(expired).state == "failed")
    inboxd.close_tasks(expired, left)
    assert (inboxd.tasks(), peek(), inboxd.read("lead@demo")) == ([], [], [])


def test_the_tree_has_each_child_under_its_parent_with_the_start_of_its_answer(box):
    first, _ = task("Add /orders"), task("Other work", "other@demo")
    with watching(handler=lambda _: task("Review \x1b[31mit", "other@demo", "worker")) as seen:
        seen.wait(1)
    child = inboxd.tasks("worker@demo")[1]
    inboxd.reply(child, "Looks\ngood")
    assert now(child).parent == first.id
    lines = [" ".join(each.split()) for each in cli(box, "tasks", "--all").stdout.splitlines()]
    assert [each.partition("s ")[2] for each in lines[:2]] == [
        "lead → worker Add /orders", "└ worker → other Review it",
    ]  # fmt: skip
    assert (lines[2], lines[3][-10:]) == ("answer: Looks good", "Other work")
    shown = map(json.loads, cli(box, "tasks", "--all", "--json").stdout.splitlines())
    assert [each["answer"] and each["answer"]["from"] for each in shown] == [None, None, "other"]


def test_bad_input_gets_one_line_and_changes_nothing(box):
    plain, done, persons = send(), task(), task()
    from_a_script = task(sender="ci")
    inboxd.reply(done, "Done")
    team = claude_team(box)
    mark(box, "lead", speakers.mark_person)
    mark(box, "worker", speakers.mark_agent)
    before = inboxd.log(limit=None)
    for args, code, words, env in (
        (("send", "worker@demo", "x", "--as=lead", "--task", "--quiet"), 2, "cannot be quiet", {}),
        (("send", "worker@demo", "x", "--as=lead", "--task", "--type=a"), 2, "has no type", {}),
        (("send", f"alice@{team}", "x", "--as=ci", "--task"), 1, "answers name no task", {}),
        (("reply", plain.id, "x", "--progress"), 2, "is no task", {}),
        (("reply", persons.id, "--approve", "--progress"), 2, "no report of progress", {}),
        (("tasks", "--close", persons.id, plain.id), 2, "is no task", {}),
        (("tasks", "--close", persons.id, done.id), 1, "done already", {}),
        (("tasks", "--close"), 2, "say which", {}),
        (("tasks", "--close", persons.id, "--all"), 2, "takes ids", {}),
        (("tasks", "--since", "soon"), 2, "since", {}),
        (("tasks", "wroker@demo"), 3, "did you mean 'worker'", {}),
        (("tasks", "--close", persons.id), 1, "close only what you handed out", IN_AN_AGENT),
        (("tasks", "--close", from_a_script.id), 1, "the task is ci@demo's", IN_AN_AGENT),
    ):
        result = cli(box, *args, env=env)
        assert (result.returncode, result.stderr.count("\n")) == (code, 1), result.stderr
        assert words in result.stderr
    assert inboxd.log(limit=None) == before


@pytest.mark.parametrize("odd", ["yes", 1, {"id": 4}, [True], None])
def test_another_programs_odd_value_under_our_keys_is_ignored(box, odd):
    sent = task()
    answer = entry("Done", "worker", reply_to=sent.id, progress=odd, typed=odd)
    (box.root / "demo/inboxes/lead.json").write_text(json.dumps([answer, entry(task=odd)]))
    assert [(each.id, each.state) for each in inboxd.tasks(all=True)] == [(sent.id, "done")]


def test_a_failure_under_another_journal_shows_here_until_it_is_answered(box):
    (sent,) = inboxd.send("worker@demo", "Do it", sender="lead", task=True)
    worker = "watch", "worker@demo", "--mark-read", "--state-dir", box.home / "container"
    box.start(*worker, "--exec", "exit 65")
    wait_for(lambda: inboxd.read("lead@demo", peek=True))
    assert [each.state for each in inboxd.tasks()] == ["failed"]
    inboxd.reply(sent, "Done after all")
    assert not inboxd.tasks()
