"""Waiting for mail, asking, and replying."""

import json
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import anyio
import pytest

import inboxd
from lab.sandbox import INBOXD, wait_for
from support import claude_team, entry, peek, send, texts, watching


@pytest.fixture
def ask(box, demo):
    """Asks in a thread. Returns the future answer once the question is in the inbox."""

    def start(text, sender="lead"):
        answer = pool.submit(inboxd.ask, "worker@demo", text, sender=sender, timeout=40)
        wait_for(lambda: text in texts(box.entries()))
        return answer

    with ThreadPoolExecutor(8) as pool:
        yield start


def test_read_waits_for_mail_even_before_the_team_exists(box):
    reader = box.spawn(INBOXD, "read", "worker@demo", "--wait", "60", "--json")
    wait_for(lambda: inboxd.status().subscriptions)
    box.put([entry()])
    assert reader.popen.wait(40) == 0
    assert (reader.texts(), box.flags()) == (["hello"], [True])


def test_waiting_in_vain_exits_4(box, demo):
    box.run("read", "worker@demo", "--wait", "0.1", code=4)
    result = box.run("ask", "worker@demo", "?", "--as", "lead", "--timeout", "0.1", code=4)
    assert f"inboxd why {peek()[0].id}" in result.stderr
    assert inboxd.read("lead@demo", wait=0.05) == []


def test_ask_prints_the_answer_and_marks_only_that_read(box, demo):
    send("unrelated", to="lead@demo", sender="worker")
    box.start("watch", "worker@demo", "--exec", 'inboxd reply "$INBOXD_ID" 42')
    assert box.run("ask", "worker", "how many?", "--as", "lead@demo").stdout == "42\n"
    assert box.flags("lead") == [False, True]


def test_concurrent_asks_each_get_their_own(ask):
    answers = {text: ask(text) for text in "abcd"}
    for question in reversed(peek()):
        inboxd.reply(question, question.text.upper())
    assert {text: answer.result().text for text, answer in answers.items()} == {
        text: text.upper() for text in "abcd"
    }


def test_the_next_plain_message_is_guessed_to_be_the_answer_and_stays_unread(box, ask):
    first, second = ask("a"), ask("b")
    box.put(
        [
            entry("from somebody else", "other"),
            entry(json.dumps({"type": "idle_notification"}), "worker"),
            entry("answers something else", "worker", reply_to="0123456789ab"),
            entry("a question of its own", "worker", ask=True),
            entry("A", "worker"),
            entry("B", "worker"),
        ],
        "lead",
    )
    assert (first.result().text, second.result().text) == ("A", "B")
    assert not any(box.flags("lead"))


def test_other_mail_from_a_member_that_marks_its_answers_is_no_answer(box, ask):
    inboxd.reply(send("earlier", sender="other"), "marked")
    inboxd.status()
    answer = ask("a")
    send("unrelated", to="lead@demo", sender="worker")
    inboxd.status()
    inboxd.reply(peek()[-1], "A")
    assert (answer.result().text, box.flags("lead")) == ("A", [False, True])


def test_a_program_that_marks_nothing_is_guessed_at_though_inboxd_has_answered_for_it(box, ask):
    inboxd.reply(send("earlier"), "marked")
    answer = ask("a")
    box.put([*box.entries("lead"), entry("A", "worker")], "lead")
    assert answer.result().text == "A"


def test_one_members_marked_answer_to_a_broadcast_says_nothing_of_another(ask):
    inboxd.send("*@demo", "to all", sender="lead")
    inboxd.reply(peek("other@demo")[0], "marked")
    answer = ask("a")
    send("A", to="lead@demo", sender="worker")
    assert answer.result().text == "A"


@pytest.mark.parametrize(
    "worker", [["--reply", "--exec", "{}; echo 42"], ["--exec", "{}; inboxd reply $INBOXD_ID 42"]]
)
def test_what_a_worker_sends_before_its_first_answer_is_no_answer(box, demo, worker):
    *flags, line = worker
    box.start(
        "watch", "worker@demo", "--mark-read", *flags, line.format("inboxd send lead soon >&2")
    )
    assert [inboxd.ask("worker@demo", each, sender="lead").text for each in "ab"] == ["42", "42"]
    assert texts(peek("lead@demo")) == ["soon", "soon"]


def test_what_a_failing_worker_sends_is_no_answer(box, demo):
    box.start("watch", "worker@demo", "--mark-read", "--exec", "inboxd send lead soon; exit 65")
    with pytest.raises(inboxd.TimedOutError, match="is dead"):
        inboxd.ask("worker@demo", "a", sender="lead")


@pytest.mark.parametrize("is_in_a_thread", [False, True])
def test_a_worker_may_answer_with_send(box, demo, is_in_a_thread):
    thread = send("start", to="other@demo") if is_in_a_thread else None
    line = 'INBOXD_THREAD= inboxd send lead unrelated; inboxd send lead "got $(cat)"'
    box.start("watch", "worker@demo", "--mark-read", "--input", "text", "--exec", line)
    assert inboxd.ask("worker@demo", "a", sender="lead", thread=thread).text == "got a"


def test_a_guess_goes_by_the_thread(box, ask):
    first, second = ask("a"), ask("b")
    a, b = peek()
    for text, thread in (("elsewhere", send("c", to="other@demo")), ("B", b), ("A", a)):
        inboxd.send("lead@demo", text, sender="worker", thread=thread)
    assert (first.result().text, second.result().text) == ("A", "B")


def test_an_outside_agent_may_quote_the_entrys_own_id(box, ask):
    answer = ask("a")
    box.put([entry("A", "other", reply_to=box.entries()[0]["msg_id"])], "lead")
    assert answer.result().text == "A"


def test_ask_works_inside_a_handler_that_consumes_the_askers_inbox(demo):
    def delegate(event):
        if event.sender == "lead":
            inboxd.reply(event, inboxd.ask("other@demo", "?", sender="worker").text + "!")

    with (
        watching(handler=delegate, mark_read=True),
        watching("other@demo", lambda event: inboxd.reply(event, "found"), mark_read=True),
        watching("lead@demo", mark_read=True),
    ):
        assert inboxd.ask("worker@demo", "find it", sender="lead").text == "found!"


def test_an_outsider_can_ask(ask):
    answer = ask("a", sender="visitor")
    inboxd.reply(peek()[0].id, "A")
    assert answer.result().text == "A"


def test_ask_ends_when_the_team_is_deleted(ask):
    answer = ask("a")
    inboxd.delete_team("demo", force=True)
    with pytest.raises(inboxd.NotFoundError, match="deleted"):
        answer.result()


def test_ask_takes_one_member(demo):
    with pytest.raises(inboxd.UsageError, match="one member"):
        inboxd.ask("*@demo", "?", sender="lead")


def test_reply_finds_a_message_that_claude_code_has_removed(box):
    team = claude_team(box, outsiders=["pybot"])
    sent = send(to=f"pybot@{team}", sender="team-lead")
    inboxd.status()
    box.put([], "pybot", team)
    box.run("reply", sent.id, "-", input="from stdin")
    (answer,) = box.entries("team-lead", team)
    assert (answer["from"], answer["text"], answer["reply_to"]) == ("pybot", "from stdin", sent.id)


@pytest.mark.parametrize("sender", ["../../escape", "", "a/b"])
def test_a_senders_name_is_never_followed_as_a_path(box, sender):
    box.put([entry(sender=sender)])
    with pytest.raises(inboxd.NotFoundError, match="no inbox"):
        inboxd.reply(peek()[0], "hi")
    assert list(box.home.rglob("*.json")) == [box.inbox()]


@pytest.mark.anyio
async def test_many_asks_at_once_share_one_engine_and_each_gets_its_own_answer(box, demo):
    box.start("watch", "worker@demo", "--mark-read", "--reply", "--input", "text", "--exec", "cat")
    answers, most_threads, before = {}, 0, threading.active_count()

    async def ask_one(number):
        nonlocal most_threads
        sender = ("lead", "other", "third")[number % 3]
        answers[number] = await inboxd.aask("worker@demo", str(number), sender=sender, timeout=150)
        most_threads = max(most_threads, threading.active_count() - before)

    async with anyio.create_task_group() as group:
        for number in range(120):
            group.start_soon(ask_one, number)
    assert [int(answers[number].text) for number in range(120)] == list(range(120))
    assert (all(box.flags("lead") + box.flags("third")), most_threads < 20) == (True, True)
    assert len(list((box.state / "bells").iterdir())) == 1  # the worker's alone


def test_an_answer_that_comes_too_late_is_ordinary_mail_while_others_still_ask(box, ask):
    patient = ask("patient")
    with pytest.raises(inboxd.TimedOutError):
        inboxd.ask("worker@demo", "hasty", sender="lead", timeout=0.1)
    first, second = peek()
    inboxd.reply(second, "late")
    assert texts(inboxd.read("lead@demo", wait=40)) == ["late"]
    inboxd.reply(first, "in time")
    assert patient.result().text == "in time"


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("stuck", ["the recipient's lock", "the journal", "a roster in mid-write"])
def test_the_timeout_covers_the_waits_before_the_question_is_sent(box, demo, stuck, is_async):
    """Each of these waits has a longer patience of its own, and then another error."""
    inboxd.status()
    address = "w*@demo" if "roster" in stuck else "worker@demo"
    ask = partial(inboxd.aask if is_async else inboxd.ask, address, "?", sender="lead", timeout=0)
    with closing(sqlite3.connect(box.state / "journal.sqlite3")) as db:
        if stuck == "the journal":
            db.execute("BEGIN IMMEDIATE")
        elif stuck == "the recipient's lock":
            box.inbox().with_suffix(".json.lock").mkdir()
        else:
            (box.root / "demo/team.json").write_text("{")
        with pytest.raises(inboxd.TimedOutError, match=r"was not sent in 0 s: .*locked"):
            anyio.run(ask) if is_async else ask()
    assert box.entries() == []


def test_an_answer_is_returned_in_time_though_its_flag_cannot_be_written(box, demo):
    def answer_and_keep_the_lock(event):
        box.inbox("lead").with_suffix(".json.lock").mkdir()
        box.put([entry("42", "worker", reply_to=event.id)], "lead")

    with watching(handler=answer_and_keep_the_lock):
        assert inboxd.ask("worker@demo", "?", sender="lead", timeout=3).text == "42"
    assert box.flags("lead") == [False]  # after 10 s the lock would have been stale


def test_a_question_that_has_timed_out_does_not_take_the_next_ones_answer(box, demo, ask):
    inboxd.join_team("slow@demo")
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(inboxd.ask, "slow@demo", "?", sender="lead")
        for number in map(str, range(5)):
            with pytest.raises(inboxd.TimedOutError):
                inboxd.ask("worker@demo", "hasty", sender="lead", timeout=0)
            answer = ask(f"question {number}")
            send(number, "lead@demo", "worker")
            assert answer.result().text == number
        send("at last", "lead@demo", "slow")
        assert patient.result().text == "at last"


def test_one_askers_trouble_holds_up_no_other(box, ask):
    first = ask("first")
    box.put(b"[{", "unrelated")
    box.inbox("lead").with_suffix(".json.lock").write_text("")  # a file there is never stale
    box.put([entry("one", "worker", reply_to=peek()[0].id)], "lead")
    second = ask("second", sender="other")
    inboxd.reply(peek()[1], "two")
    assert (second.result().text, first.done()) == ("two", False)
    box.inbox("lead").with_suffix(".json.lock").unlink()
    assert first.result().text == "one"


@pytest.mark.parametrize("is_answered_first", [False, True])
def test_questions_outlive_the_state_folder(box, ask, is_answered_first):
    first = ask("first")
    (question,) = peek()
    shutil.rmtree(box.state.rename(box.home / "removed"))
    if is_answered_first:
        inboxd.reply(question, "one")
    second = ask("second")
    inboxd.reply(peek()[1], "two")
    if not is_answered_first:
        inboxd.reply(question, "one")
    assert (first.result().text, second.result().text) == ("one", "two")
