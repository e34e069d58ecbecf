"""Today's code beside a real install of an earlier release, on one journal."""

import json
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest

import inboxd
from inboxd.journal import rows, schema
from inboxd.values.subscription import make_subscription
from inboxd.values.times import format_timestamp
from lab.sandbox import wait_for, whole_lines
from support import PROJECT, entry, hook_table, need, send, texts

RELEASED = PROJECT / ".venv-0.1/bin/inboxd"


@pytest.fixture
def released(box):
    need("scripts/install-released", RELEASED.exists())

    def run(*args):
        result = subprocess.run([RELEASED, *args], env=box.env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


def query(box, statement):
    with closing(sqlite3.connect(box.state / "journal.sqlite3")) as db:
        return db.execute(statement).fetchall()


def test_a_running_service_of_0_1_goes_on_delivering_across_the_migration(box, demo, released):
    hook = f'echo "$INBOXD_ID" >> handled; {RELEASED} reply "$INBOXD_ID" done'
    box.config.write_text(hook_table(command=["sh", "-c", hook], mark_read=True))
    service = box.spawn(RELEASED, "run", "--config", box.config)
    sent = [send("before")]
    service.logged("delivered")
    assert query(box, "SELECT value FROM settings WHERE key = 'schema'") == []
    observer = box.start("watch", "worker@demo", "--json", "--name", "new", "--since", "now")
    assert query(box, "SELECT value FROM settings WHERE key = 'schema'") == [
        (len(schema.MIGRATIONS),)
    ]
    sent += [send(str(number)) for number in range(5)]
    service.logged("delivered", 6)
    wait_for(lambda: all(box.flags()) and len(observer.texts()) >= 5)
    assert whole_lines(box.home / "handled") == [event.id for event in sent]
    assert (observer.texts(), texts(box.entries("lead"))) == (texts(sent[1:]), ["done"] * 6)
    assert service.logs("fault") == service.logs("delivery_failed") == []


def test_a_name_resumes_in_either_release_and_in_both_directions(box, demo, released):
    options = "watch", "worker@demo", "--once", "--json", "--name", "n", "--from", "le*"
    started = set()
    for turn in range(4):
        send(str(turn))
        printed = box.run(*options).stdout if turn % 2 else released(*options)
        assert texts(map(json.loads, printed.splitlines())) == [str(turn)]
        started.update(query(box, "SELECT started_at, selection FROM subscriptions"))
    assert len(started) == 1


def test_what_0_1_records_in_a_large_inbox_is_not_taken_for_todays_copy(box, demo, released):
    send("x" * 100_000)
    inboxd.status()
    aside = box.inbox().rename(box.home / "aside")
    box.put([])
    released("status")
    aside.rename(box.inbox())
    assert [row.unread for row in inboxd.status().inboxes if row.member == "worker"] == [1]


def test_a_stored_selection_keeps_its_bytes_and_ignores_what_a_later_release_adds():
    keys = {"inboxes": ["w@t", "é@*"], "types": "a", "kind": "plain", "mark_read": True}
    selected = make_subscription("test", keys).selection(("/a", "/b"))
    assert rows.encode_selection(selected) == (
        '{"roots": ["/a", "/b"], "inboxes": [["w", "t"], ["\\u00e9", "*"]],'
        ' "filter": [["a"], [], [], "plain"], "mark_read": true, "force": false}'
    )
    later = json.loads(rows.encode_selection(selected)) | {"threads": ["x"]}
    later["filter"].append("fifth")
    assert rows.decode_selection(json.dumps(later)) == selected


def test_an_inbox_that_0_1_knew_under_two_paths_becomes_one(box, demo, released):
    (box.root / "current").symlink_to("demo")
    send("had")
    options = "--once", "--json", "--name", "n"
    under_the_link = json.loads(released("watch", "worker@current", *options))["id"]
    send("owed")
    released("status")
    assert texts(box.json("watch", "worker@current", *options)) == ["owed"]
    assert texts(inboxd.log()) == ["had", "owed"]
    inboxd.ack(under_the_link)
    assert box.flags() == [True, False]


def test_what_0_1_recorded_has_its_threads_and_its_requests_their_states(box, demo, released):
    for number in "12":
        request = json.dumps({"protocol": "shutdown_request", "requestId": number})
        id_ = released("send", "worker@demo", request, "--as", "lead").strip()
    released("reply", id_, "--approve")
    released("status")
    assert [each.state for each in inboxd.requests(all=True)] == ["open", "approved"]
    assert [each.type for each in inboxd.log(thread=id_)] == [
        "shutdown_request",
        "shutdown_approved",
    ]


@pytest.fixture
def release_0_2():
    need("scripts/install-released", (path := PROJECT / ".venv-0.2/bin/inboxd").exists())
    return path


def test_0_2_takes_steered_mail_as_ordinary_and_leaves_unsent_mail(box, demo, release_0_2):
    def read_there():
        argv = [release_0_2, "read", "worker@demo", "--json"]
        lines = subprocess.check_output(argv, env=box.env, text=True).splitlines()
        return texts(map(json.loads, lines))

    inboxd.unsend(send("unsent"))
    inboxd.unsend(send("erased"), erase=True)
    options = [{"priority": "quiet"}, {"priority": "urgent"}, {"after": "1h"}, {"expires": "1h"}]
    sent = [inboxd.send("worker@demo", str(each), sender="lead", **each)[0] for each in options]
    inboxd.status()
    assert read_there() == texts(sent)
    with pytest.raises(inboxd.TooLateError) as raised:
        inboxd.unsend(*sent)
    assert not any(each.unsent for each in raised.value.results)


def test_mail_that_0_2_has_queued_for_us_keeps_its_times(box, demo, release_0_2):
    options = "watch", "worker@demo", "--once", "--json", "--name", "n", "--mark-read"
    box.run(*options)
    box.put([entry("expired", age=10, expires_at=format_timestamp(time.time() - 5))])
    for text, after in (("in an hour", "1h"), ("soon", 3), ("now", None)):
        inboxd.send("worker@demo", text, sender="lead", after=after)
    subprocess.run([release_0_2, "status"], env=box.env, check=True, capture_output=True)
    consumer = box.start(*(each for each in options if each != "--once"))
    wait_for(lambda: box.flags() == [True, False, True, True])
    assert sorted(consumer.texts()) == ["now", "soon"]


def test_what_a_consumer_of_0_2_holds_cannot_be_unsent(box, demo, release_0_2):
    event = send()
    box.spawn(
        release_0_2, "watch", "worker@demo", "--mark-read", "--exec", "touch begun; cat; exit 1"
    )
    wait_for((box.home / "begun").exists)
    with pytest.raises(inboxd.TooLateError):
        inboxd.unsend(event)
