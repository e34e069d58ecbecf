"""`unsend --erase`: the text is in no file of ours, or the command says where it is."""

import json
import os
from pathlib import Path

import pytest

import inboxd
from inboxd.bridge import envelope
from inboxd.mailbox.inbox import new_staging
from inboxd.values.address import Address
from inboxd.values.event import inbox_of
from inboxd.values.quotes import Quotes
from lab.sandbox import wait_for
from support import send, texts, waiting, watching

SECRET = "hunter2-correct-horse"
WORDS = "open sesame"  # no word of it looks like a secret
WORKER = "watch", "worker@demo", "--name", "w", "--mark-read", "--input", "text"
# It has the mail, and ends as the test then writes in the file `go`.
HELD_UP = 'mail=$(cat); touch begun; until [ -s go ]; do sleep 0.02; done; echo "$mail"; . ./go'


def files_with(box, text):
    files = (path for path in box.home.rglob("*") if path.is_file())
    return [path.name for path in files if text.encode() in path.read_bytes()]


def fail(event):
    raise inboxd.Retry(after=600)


def erase_late(event):
    with pytest.raises(inboxd.TooLateError) as raised:
        inboxd.unsend(event, erase=True)
    return raised.value.results[0]


def outputs(event):
    return [attempt.output for attempt in inboxd.why(event).deliveries[0].attempts]


@pytest.mark.parametrize("fate", ["unread", "later", "failed", "consumed", "archived", "forgotten"])
def test_erased_text_is_in_no_file(box, demo, fate):
    box.config.write_text("")
    box.start("run", "--config", box.config)  # it keeps the journal's log open
    send("before")
    later = "1h" if fate == "later" else None
    (event,) = inboxd.send(
        "worker@demo", f"{SECRET} " * 2000, sender="lead", summary=SECRET, after=later
    )
    send("after")
    (path := Path(inboxd.settings().text_file(event.id))).parent.mkdir()
    path.write_text(event.text)
    if fate == "failed":
        box.run(
            "watch",
            "worker@demo",
            "--name",
            "w",
            "--mark-read",
            "--once",
            "--attempts",
            "1",
            "--exec",
            "cat; exit 1",
            code=1,
        )
    elif fate not in ("unread", "later"):
        inboxd.read("worker@demo")
    if fate in ("archived", "forgotten"):
        inboxd.compact("worker@demo")
    if fate == "forgotten":
        box.config.write_text("history = 0")
        box.run("status", "--config", box.config)
        assert inboxd.why(event).state == "archived"
    assert files_with(box, SECRET)
    result = box.run("unsend", event.id, "--erase", code=int(fate not in ("unread", "later")))
    assert files_with(box, SECRET) == []
    assert ("out of reach: whatever was kept by" in result.stdout) == bool(result.returncode)
    assert [text for text in texts(inboxd.log()) if text] == ["before", "after"]


def test_an_erased_message_is_retried_no_more_and_why_says_so(box, demo):
    with watching(
        handler=lambda event: event.text == SECRET and fail(event), mark_read=True
    ) as seen:
        event = send(SECRET)
        send("behind")
        wait_for(lambda: inboxd.status("worker@demo").inboxes[0].state == "retrying")
        box.run("unsend", event.id, "--erase", code=1)
        assert seen.until("behind") == [SECRET, "behind"]
    assert (inboxd.why(event.id).state, inboxd.show(event.id).text) == ("erased", "")


def test_erasing_reaches_an_answer_that_is_kept_unsent(box, demo):
    box.put(b"[{", "lead", age=60)
    event = send(SECRET)
    job = "--once", "--name", "n", "--mark-read", "--reply", "--exec", "cat"
    assert "an answer cannot be sent yet" in box.run("watch", "worker@demo", *job, code=1).stderr
    box.run("unsend", event.id, "--erase", code=1)
    assert files_with(box, SECRET) == []


def test_erasing_names_the_other_copies(box, demo):
    mine, other = inboxd.send("*@demo", SECRET, sender="lead")
    (damaged := Path(f"{box.root}/demo/inboxes/worker.json.damaged-1")).write_text(SECRET)
    assert inboxd.unsend(mine, erase=True)[0].copies == (
        f"the same message to other@demo: inboxd unsend --erase {other.id}",
        f"the damaged file {damaged}",
    )


@pytest.mark.parametrize("command", ["cat", "tr a-z A-Z"])
@pytest.mark.parametrize("kind", ["a consumer", "an observer"])
def test_a_failed_batch_keeps_the_text_under_no_other_id(box, demo, command, kind):
    options = [each for each in WORKER if kind == "a consumer" or each != "--mark-read"]
    options += "--once", "--attempts", "1", "--batch", "5", "--exec", f"{command}; exit 1"
    earlier = send("earlier")
    box.run(*options, code=1)
    before, event, _ = send("before"), send(f"say {WORDS}"), send("after")
    box.run(*options, code=1)
    for process in box.processes:
        process.stdout.unlink()  # that is the user's terminal
    box.run("unsend", event.id, "--erase", code=int(kind == "a consumer"))
    assert files_with(box, WORDS) == files_with(box, WORDS.upper()) == []
    assert "may have quoted a message that is erased" in outputs(before)[0]
    assert outputs(earlier)[0].lower() == "earlier\n"


def test_erasing_what_nobody_had_leaves_the_output_of_other_failures(box, demo):
    stuck, event = send("stuck"), send(WORDS)
    with watching(handler=fail, name="w", mark_read=True):
        wait_for(lambda: outputs(stuck))
        inboxd.unsend(event, erase=True)
    assert "Retry" in outputs(stuck)[0]


def test_a_batch_that_fails_after_the_erasure_does_not_bring_the_text_back(box, demo):
    other, event = send("other"), send(WORDS)
    options = "--batch", "2", "--backoff", "600", "--exec", f"exec >&2; {HELD_UP}"
    box.start(*WORKER, "--reply", *options)
    wait_for(Path("begun").exists)
    erase_late(event)
    Path("go").write_text("exit 1")
    wait_for(lambda: outputs(other))
    assert files_with(box, WORDS) == []


@pytest.mark.parametrize("can_be_sent", [True, False])
def test_an_answer_that_is_finished_after_the_erasure_does_not_quote_it(box, demo, can_be_sent):
    if not can_be_sent:
        box.put(b"[{", "lead", age=60)
    first, event = send("first"), send(f"Log in with {SECRET}")
    box.start(*WORKER, "--reply", "--batch", "2", "--exec", HELD_UP)
    wait_for(Path("begun").exists)
    erase_late(event)
    Path("go").write_text("echo done")
    if not can_be_sent:
        wait_for(lambda: "cannot be sent yet" in inboxd.why(first).deliveries[0].explanation)
        assert files_with(box, SECRET) == []
        box.put([], "lead")
    assert wait_for(lambda: texts(box.entries("lead"))) == ["first\n\n[…]\ndone"]
    assert files_with(box, SECRET) == []


def test_a_batchs_kept_answer_is_written_again_without_the_erased_message(box, demo):
    box.put(b"[{", "lead", age=60)
    other, event = send("other"), send(WORDS)
    box.start(*WORKER, "--reply", "--batch", "2", "--exec", "tr a-z A-Z")
    wait_for(lambda: "cannot be sent yet" in inboxd.why(other).deliveries[0].explanation)
    erase_late(event)
    assert files_with(box, WORDS.upper()) == []
    box.put([], "lead")
    assert wait_for(lambda: texts(box.entries("lead"))) == ["OTHER"]
    assert files_with(box, WORDS.upper()) == []


@pytest.mark.anyio
async def test_quotes_go_from_what_was_said_about_other_mail(box, demo):
    event = send(f"The key is {SECRET}.")
    rejected, noted = send("a", "other@demo"), send("b", "other@demo")
    async with inboxd.listen("other@demo", name="n") as inbox:
        await inbox.take()
        await inbox.reject(rejected, reason=f"key={SECRET} is wrong")
        await inbox.report(noted, note=f"trying {SECRET}")
        await inboxd.aunsend(event, erase=True)
        assert files_with(box, SECRET) == []
    assert inboxd.why(rejected).deliveries[0].attempts[0].reason == "key=[…] is wrong"


def test_mail_that_quotes_it_is_named_and_can_be_erased_in_turn(box, demo):
    event = send(f"The key is {SECRET}.")
    answer, _ = inboxd.reply(event, f"I tried\n{SECRET}"), inboxd.reply(event, "The key is wrong.")
    assert inboxd.unsend(event, erase=True)[0].copies == (
        f"a message to lead@demo that seems to quote it: inboxd unsend --erase {answer.id}",
    )
    assert (inboxd.unsend(answer, erase=True)[0].copies, files_with(box, SECRET)) == ((), [])
    assert waiting() == (0, 0)


def test_what_the_bridge_and_killed_writers_left_is_erased_too(box, demo):
    mine, other = inboxd.send("*@demo", SECRET, sender="lead")
    body = envelope.body_of(box.entries()[0])
    head = json.dumps(["worker@demo", "far"]).encode()

    def letter(member):
        return envelope.label_for(Address(member, "demo"), body, "far", "1").on(body)

    left = {
        box.state / "in-transit/1": b"\n".join([head, body, b'{"msg_id": "another"}']),
        box.state / "in-transit/2.new": b"\n".join([head, body]),
        box.state / "arriving/digest": body,
        box.state / "set-aside/1": letter("worker"),
        box.state / "set-aside/demo/worker/2": letter("worker"),
        box.state / "set-aside/demo/other/only-copy": letter("other"),
        box.state / f"texts/{mine.id}.txt.new": SECRET.encode(),
    }
    staging = Path(new_staging(inbox_of(mine), inboxd.settings().state_dir)[0])
    for path, content in (left | {staging: box.inbox().read_bytes()}).items():
        os.makedirs(path.parent, exist_ok=True)
        path.write_bytes(content)
    inboxd.unsend(mine, erase=True)
    assert {"only-copy", "other.json"} == set(files_with(box, SECRET)) - {"journal.sqlite3"}
    assert b"another" in (box.state / "in-transit/1").read_bytes() and staging.exists()
    inboxd.unsend(other, erase=True)
    assert files_with(box, SECRET) == []


@pytest.mark.parametrize(
    ("mail", "said", "left"),
    [
        ("open sesame", "I said open sesame twice", "I said […] twice"),
        ("Use hunter2 now", '{"text": "a\\nhunter2"}', '{"text": "a\\n[…]"}'),
        ("key=AKIAABCDEFGHIJKLMNOPQRS", "(AKIAABCDEFGHIJKLMNOPQRS)", "([…])"),
        ("yes", "yes, it is", "yes, it is"),
        ("The implementation of 2026-12-31T10:00", "implementation 2026-12-31T10:01", None),
    ],
)
def test_a_quote_is_a_whole_text_or_a_word_like_a_secret(demo, mail, said, left):
    assert Quotes([send(mail)]).removed_from(said) == (left or said)
