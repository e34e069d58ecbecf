"""Upgrading from a real install of an earlier release: its data opens, and it is told to stop."""

import json
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest

import inboxd
from inboxd.values.times import format_timestamp
from lab.sandbox import wait_for
from support import PROJECT, entry, need, peek, send, texts


def release(version):
    need("scripts/install-released", (path := PROJECT / f".venv-{version}/bin/inboxd").exists())
    return path


@pytest.fixture
def released(box):
    def run(*args, version="0.1", code=0):
        argv = [release(version), *args]
        result = subprocess.run(argv, env=box.env, capture_output=True, text=True)
        assert result.returncode == code, result.stderr
        return result.stderr if code else result.stdout

    return run


def dump(box):
    with closing(sqlite3.connect(box.state / "journal.sqlite3")) as db:
        return list(db.iterdump())


@pytest.mark.parametrize("version", ["0.1", "0.2", "0.3"])
def test_a_running_older_process_is_named_and_goes_on_until_it_is_stopped(
    box, demo, released, version
):
    options = "watch", "worker@demo", "--json", "--name", "n", "--mark-read"
    older = box.spawn(release(version), *options)
    send("before")
    wait_for(lambda: box.flags() == [True])
    assert f"process {older.popen.pid}, of an older inboxd" in box.run("status", code=1).stderr
    send("meanwhile")
    wait_for(lambda: box.flags() == [True, True])
    older.popen.terminate()
    older.popen.wait()
    send("after")
    assert (older.texts(), texts(box.json(*options, "--once"))) == (
        ["before", "meanwhile"],
        ["after"],
    )


@pytest.mark.parametrize("version", ["0.1", "0.2", "0.3"])
def test_an_older_release_refuses_todays_journal_and_changes_nothing(box, demo, released, version):
    send("kept")
    inboxd.status()
    before = dump(box)
    assert "from a newer inboxd" in released("read", "worker@demo", version=version, code=1)
    assert (dump(box), texts(peek())) == (before, ["kept"])


def test_a_name_resumes_where_an_older_release_left_it(box, demo, released):
    options = "watch", "worker@demo", "--once", "--json", "--name", "n", "--from", "le*"
    send("had")
    released(*options)
    send("owed")
    assert texts(box.json(*options)) == ["owed"]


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


def test_mail_that_0_2_queued_keeps_its_times(box, demo, released):
    options = "watch", "worker@demo", "--json", "--name", "n", "--mark-read"
    released(*options, "--once", version="0.2")
    box.put([entry("expired", age=10, expires_at=format_timestamp(time.time() - 5))])
    for text, after in (("in an hour", "1h"), ("soon", 3), ("now", None)):
        inboxd.send("worker@demo", text, sender="lead", after=after)
    released("status", version="0.2")
    consumer = box.start(*options)
    wait_for(lambda: box.flags() == [True, False, True, True])
    assert sorted(consumer.texts()) == ["now", "soon"]
