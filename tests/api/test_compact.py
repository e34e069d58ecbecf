"""Moving read entries to the archive."""

import json
import sqlite3
from contextlib import closing, contextmanager

import pytest

import inboxd
from inboxd.engine import maintenance
from lab.sandbox import wait_for, whole_lines
from support import entry, hook_table, peek, send, texts, watching

_DIES_AT = """
import importlib, inboxd, os, sys
module, name = sys.argv[1].rsplit(".", 1)
setattr(importlib.import_module(module), name, lambda *_: os._exit(9))
inboxd.compact("worker@demo")
"""


def archived(box):
    return [json.loads(line) for line in whole_lines(box.root / "demo/archive/worker.jsonl")]


def test_read_entries_move_and_the_rest_stay(box):
    entries = [entry("1", read=True, n=1), entry("2"), None, entry("3", read=True)]
    box.put(entries)
    assert box.json("compact", "*@demo", "--dry-run")[0]["moved"] == 2
    assert (box.entries(), archived(box)) == (entries, [])
    assert "moved 1 entry" in box.run("compact", "worker@demo", "--keep", "1").stdout
    assert box.entries() == entries[1:]
    inboxd.compact("worker@demo")
    assert box.entries() == entries[1:3]
    assert [line["entry"] for line in archived(box)] == [entries[0], entries[3]]


def test_a_running_subscription_sees_nothing_new_even_among_twins(box):
    twin = entry()
    box.put([twin] * 3)
    with watching(name="n") as seen:
        seen.wait(3)
        inboxd.ack(seen[0], seen[2])
        inboxd.compact("worker@demo")
        assert [event.id for event in peek()] == [seen[1].id]
        send("end")
        assert seen.until("end") == ["hello"] * 3 + ["end"]
    assert len(inboxd.log()) == 4


@pytest.mark.parametrize(
    "step",
    [
        "inboxd.mailbox.archive.add",
        "inboxd.mailbox.files.replace_file",
        "os.rename",
        "inboxd.journal.store.scans.mark_gone",
        "inboxd.mailbox.files.sync_folder",
    ],
)
def test_a_crash_at_any_step_loses_and_repeats_nothing(box, step):
    twin = entry()
    box.put([twin] * 3)
    assert len(box.json("watch", "--once", "--name", "n")) == 3
    inboxd.ack(*peek()[:2])
    assert box.python(_DIES_AT, step).popen.wait(60) == 9
    box.inbox().with_suffix(".json.lock").rmdir()  # rather than wait until it is stale
    assert len(inboxd.log()) == 3
    inboxd.compact("worker@demo")
    assert box.flags() == [False]
    assert len(inboxd.log()) == 3
    assert len({line["id"] for line in archived(box)}) == 2
    assert box.json("watch", "--once", "--name", "n") == []


def test_a_busy_journal_does_not_make_it_keep_the_inboxs_lock(box, monkeypatch):
    box.put([entry(read=True)])
    inboxd.status()
    locked, holds = maintenance.locked, []

    @contextmanager
    def busy_during_the_first(*arguments):
        db.execute("BEGIN" if holds else "BEGIN IMMEDIATE")
        with db, locked(*arguments) as lock:
            holds.append(lock)
            yield lock

    monkeypatch.setattr(maintenance, "locked", busy_during_the_first)
    with closing(sqlite3.connect(box.state / "journal.sqlite3", isolation_level=None)) as db:
        assert inboxd.compact("worker@demo")[0].moved == 1
    assert (len(holds), len(archived(box))) == (2, 1)


def test_an_archive_line_cut_short_spoils_no_other(box):
    for text in ("before", "after"):
        box.put([entry(text, read=True)])
        inboxd.compact("worker@demo")
        with (box.root / "demo/archive/worker.jsonl").open("a") as file:
            file.write('{"id": "cut')
    assert texts(inboxd.log(state_dir="another")) == ["before", "after"]


def test_an_archived_message_can_be_explained_and_answered(box, demo):
    sent = send()
    inboxd.read("worker@demo")
    inboxd.compact("worker@demo")
    assert inboxd.why(sent.id, state_dir="another").state == "archived"
    assert inboxd.reply(sent.id, "late", state_dir="another").member == "lead"


def test_the_daemon_compacts_if_the_config_says_so(box, demo):
    box.config.write_text("compact_after = 5\n" + hook_table(command=["true"], mark_read=True))
    daemon = box.start("run", "--config", box.config)
    sent = [send(str(number)) for number in range(40)]
    daemon.logged("delivered", 40)
    wait_for(lambda: all(flags := box.flags()) and len(flags) < 5)
    assert [line["id"] for line in daemon.logs("delivered")] == [event.id for event in sent]
    assert texts([line["entry"] for line in archived(box)] + box.entries()) == texts(sent)
