"""Waiting for mail, asking, and replying."""

import json
from concurrent.futures import ThreadPoolExecutor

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
