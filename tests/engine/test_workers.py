"""Any command or callback as a worker: reply, input, batch, unordered and standby."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import inboxd
from lab.sandbox import wait_for, whole_lines
from support import entry, hook_table, running, send, texts, waiting

WORKER = "watch", "worker@demo", "--name", "w", "--mark-read", "--backoff", "0", "--reply"


def work(box, command, *options, code=0):
    return box.run(*WORKER, "--once", *options, "--exec", command, code=code)


def serving(handler, **options):
    poller = inboxd.Poller()
    poller.on_message("worker@demo", **{"mark_read": True, "backoff": 0} | options)(handler)
    return running(poller)


def test_the_one_line_agent_answers_a_senders_last_message_in_one_turn(box, demo):
    sent = [send("a <b>"), send("c")]
    result = work(
        box, "tee -a prompt | grep -c '^<teammate'; echo noise >&2", "--batch", 20, "--input", "xml"
    )
    assert (box.home / "prompt").read_text() == inboxd.to_xml(sent) + "\n"
    assert [(each["text"], each["reply_to"]) for each in box.entries("lead")] == [("2", sent[1].id)]
    assert (box.flags(), result.stdout) == ([True] * 2, "")


@pytest.mark.parametrize("options", [{}, {"unordered": True}, {"mark_read": False}])
def test_a_batch_that_is_answered_has_one_sender(box, demo, options):
    inboxd.create_team("far", "lead")
    senders = {"ab": "lead", "c": "other", "d": "lead", "ef": "lead@far", "ghij": "lead@demo"}
    for letters, sender in senders.items():
        for letter in letters:
            send(letter, sender=sender)
    with serving(lambda batch: "".join(texts(batch)), reply=True, batch=3, **options):
        wait_for(lambda: len(inboxd.log(senders="worker*")) == 6)
    answers = {
        address: sorted(texts(inboxd.log(address)))
        for address in ("lead@demo", "other@demo", "lead@far")
    }
    assert answers == {
        "lead@demo": ["ab", "d", "ghi", "j"],
        "other@demo": ["c"],
        "lead@far": ["ef"],
    }


def test_a_batch_that_is_not_answered_has_any_senders(box, demo):
    send("a"), send("b", sender="other"), send("c")
    runs = []
    with serving(lambda batch: runs.append(texts(batch)), batch=3):
        wait_for(lambda: all(box.flags()))
    assert runs == [["a", "b", "c"]]


@pytest.mark.parametrize(
    ("form", "expected"),
    [("text", "one\n\ntwo\n"), ("json", '"one"\n"two\\n"\n')],
)
def test_input_chooses_what_the_command_gets(box, demo, form, expected):
    send("one"), send("two\n")
    work(box, "cat > got", "--batch", 2, "--input", form)
    got = (box.home / "got").read_text()
    if form == "json":
        got = "".join(json.dumps(json.loads(line)["text"]) + "\n" for line in got.splitlines())
    assert got == expected


@pytest.mark.parametrize("command", ["echo Done:; exit 1", "echo Done:; kill -9 $$", "yes"])
def test_a_command_that_fails_or_says_too_much_answers_nothing_and_loses_nothing(
    box, demo, command
):
    box.config.write_text("max_text_bytes = 1000")
    sent = send()
    work(box, command, "--attempts", 2, "--config", box.config, code=1)
    assert (box.entries("lead"), box.flags()) == ([], [False])
    reasons = [attempt.reason for attempt in inboxd.why(sent).deliveries[0].attempts]
    assert ["max_text_bytes" in reason for reason in reasons] == [command == "yes"] * 2


def test_blank_output_sends_nothing(box, demo):
    send()
    work(box, "printf ' \\n\\n'")
    assert (box.entries("lead"), box.flags()) == ([], [True])


def test_no_protocol_message_but_a_task_is_answered(box, demo):
    for type_ in ("shutdown_request", "idle_notification", "task_assignment"):
        inboxd.send("worker@demo", "x", sender="lead", type=type_)
    work(box, 'echo "$INBOXD_TYPE: $(cat)"', "--input", "text")
    assert texts(box.entries("lead")) == ["task_assignment: x"]
    assert [request.type for request in inboxd.requests()] == ["shutdown_request"]


def test_two_workers_do_not_answer_each_others_answers(box, demo):
    poller, seen = inboxd.Poller(), []
    poller.on_message("*@demo", mark_read=True, reply=True)(lambda e: seen.append(e) or "answer")
    with running(poller):
        send()
        wait_for(lambda: box.flags("lead") == [True])
    assert (texts(seen), len(inboxd.log())) == (["hello", "answer"], 2)


_DIES_AFTER = """
import os, sys
from inboxd.__main__ import main
from inboxd.engine import answers
step, name = sys.argv.pop(1).split()
owner = answers.store if name == "note_answer" else answers
real, calls = getattr(owner, name), []

def dying(*arguments, **keywords):
    calls.append(real(*arguments, **keywords))
    if len(calls) == int(step):
        os._exit(9)

setattr(owner, name, dying)
main()
"""


@pytest.mark.parametrize("step", ["1 note_answer", "1 post_reply", "2 note_answer"])
def test_a_repeat_after_a_crash_adds_no_second_answer(box, demo, step):
    send("one"), send("two")
    options = "--once", "--batch", "2", "--exec", "echo answer"
    assert box.python(_DIES_AFTER, step, *WORKER, *options).popen.wait(60) == 9
    answered = box.entries("lead")
    if step == "2 note_answer":
        box.put([], "lead")  # as Claude Code does, before any journal has seen it
    box.run(*WORKER, *options)
    expected = {"1 note_answer": ["answer"] * 2, "1 post_reply": ["answer"], "2 note_answer": []}
    assert (texts(box.entries("lead")), len(answered)) == (expected[step], step != "1 note_answer")
    assert box.flags() == [True, True]


def test_a_callback_returns_its_answer(box, demo):
    async def handle(event):
        return {"text": "pong", "none": None, "number": 5}[event.text]

    sent = [send(text) for text in ("none", "number", "text")]
    with serving(handle, reply=True, attempts=1, name="n"):
        wait_for(lambda: box.flags() == [True, False, True])
    assert texts(box.entries("lead")) == ["pong"]
    assert "must return a string, not int" in inboxd.why(sent[1]).deliveries[0].attempts[0].reason


def test_a_sender_that_cannot_be_answered_makes_only_its_own_message_dead(box, demo):
    box.put([entry("from nowhere", sender="no/such"), entry("fine")])
    work(box, "echo ok", "--batch", 5, code=1)
    assert (texts(box.entries("lead")), box.flags()) == (["ok"], [False, True])


@pytest.mark.parametrize("error", [RuntimeError, inboxd.Reject])
def test_after_a_batch_fails_they_go_singly_and_only_the_guilty_one_dies(box, demo, error):
    runs = []

    def handle(events):
        runs.append("".join(texts(events)))
        if "X" in runs[-1]:
            raise error

    box.put([entry(text) for text in "aXcde"])
    with serving(handle, batch=3, attempts=1):
        wait_for(lambda: box.flags() == [True, False, True, True, True])
    assert runs == ["aXc", "a", "X", "c", "de"]


def test_one_answer_to_a_batch_reaches_every_ask_in_it(box, demo):
    with ThreadPoolExecutor() as pool:
        asks = [pool.submit(inboxd.ask, "worker@demo", text, sender="lead") for text in "abc"]
        wait_for(lambda: len(box.entries()) == 3)
        work(box, "wc -l | tr -d ' '", "--batch", 20)
        assert [each.result().text for each in asks] == ["3"] * 3
    assert (box.flags("lead"), inboxd.requests()) == ([True], [])


def test_unordered_makes_a_pool_that_a_retry_does_not_hold_up(box, demo):
    together, seen = threading.Barrier(3), []

    def handle(event):
        seen.append(event.text)
        assert event.text != "bad"
        together.wait(40)

    box.put([entry(text) for text in ["bad", *"abcdef"]])
    with serving(handle, unordered=True, concurrency=3, backoff=3600):
        wait_for(lambda: box.flags() == [False] + [True] * 6)
        assert waiting() == (1, 0)
    assert sorted(seen) == ["a", "b", "bad", "c", "d", "e", "f"]


def test_a_standby_waits_for_the_name_and_takes_over_where_the_other_stopped(box, demo):
    options = "watch", "worker@demo", "--name", "n", "--mark-read", "--json", "--standby"
    first, second = box.start(*options), box.start(*options)
    assert (first.logs("standing_by"), second.logged("standing_by")["subscription"]) == ([], "n")
    send("one")
    first.logged("delivered")
    first.kill()
    send("two")
    second.logged("took_over")
    wait_for(lambda: box.flags() == [True, True])
    assert (first.texts(), second.texts()) == (["one"], ["two"])
    assert box.start(*options).stop() == 0


def test_the_options_are_config_keys_too(box, demo):
    keys = {"reply": True, "input": "text", "batch": 5, "unordered": True, "standby": True}
    box.config.write_text(hook_table(command=["sh", "-c", "tee got"], mark_read=True, **keys))
    box.start("run", "--config", box.config)
    assert inboxd.ask("worker@demo", "echo", sender="lead").text == "echo"
    assert whole_lines(box.home / "got") == ["echo"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--reply", "only goes with --exec"),
        ("--batch 2 --notify json://localhost", "only goes with a command"),
        ("--batch 0 --exec true", "batch"),
        ("--standby", "needs a name"),
    ],
)
def test_an_option_that_cannot_work_is_refused(box, options, cause):
    assert cause in box.run("watch", *options.split(), code=2).stderr


def test_each_observer_answers_once_and_none_answers_for_the_consumer(box, demo):
    send()
    for command in ("echo one", "echo two", "echo one"):
        box.run("watch", "worker@demo", "--once", "--reply", "--exec", command)
    work(box, "echo consumer")
    assert texts(box.entries("lead")) == ["one", "two", "consumer"]
