"""The journal: stored versions, damage, a full disk, and history."""

import json
import shutil
import sqlite3
import stat
import time
from contextlib import closing

import pytest

import inboxd
from inboxd.engine import ingest
from inboxd.journal import schema
from inboxd.journal.store import deliveries
from inboxd.values.address import Inbox
from inboxd.values.entry import fingerprint, message_id
from inboxd.values.steering import timing_of
from lab.sandbox import wait_for
from support import PROJECT, entry, linux_only, send, texts, waiting, watching

STORED = PROJECT / "tests/stored/version-1"


def connect(box):
    box.state.mkdir(exist_ok=True)
    return closing(sqlite3.connect(box.state / "journal.sqlite3", timeout=30, isolation_level=None))


def restore(box, stored=STORED):
    shutil.copytree(stored / "demo", box.root / "demo")
    with connect(box) as db:
        db.executescript((stored / "journal.sql").read_text())
        db.execute("UPDATE inboxes SET root = ?", (bytes(box.root),))
        db.execute(
            "UPDATE subscriptions SET selection = replace(selection, '/teams', ?)", (str(box.root),)
        )


def test_a_stored_version_1_journal_opens_whole(box):
    restore(box)
    assert texts(inboxd.log()) == ["archived", "done", "dead", "pending and gone", "pending"]
    (dead,) = inboxd.log(dead=True)
    (attempt,) = inboxd.why(dead).deliveries[0].attempts
    assert (attempt.exit_status, attempt.output) == (65, "cannot\n")
    resumed = box.json("watch", "worker@demo", "--name", "worker", "--mark-read", "--once")
    assert texts(resumed) == ["pending and gone", "pending"]
    assert (box.flags(), waiting()) == ([True, False, True], (0, 1))


def test_a_stored_journal_of_release_0_2_opens_whole(box):
    restore(box, STORED.with_name("version-3"))
    plain = inboxd.log(kind="plain")
    assert sorted(texts(plain)) == ["answered", "archived", "dead", "done", "imported"]
    done = next(each for each in plain if each.text == "done")
    assert texts(inboxd.log(thread=done)) == ["done", "answered"]
    assert ([each.state for each in inboxd.requests(all=True)], waiting()) == (["rejected"], (1, 1))
    resumed = box.json("watch", "worker@demo", "--name", "worker", "--mark-read", "--once")
    assert texts(resumed) == ["imported"]
    box.put([])
    with inboxd.Importer() as importer:
        assert (
            importer.add("worker@demo", [{"from": "far", "text": "imported", "msg_id": "1"}]) == 0
        )


def test_a_stored_journal_of_release_0_3_opens_whole(box):
    restore(box, STORED.with_name("version-4"))
    mail = {each.text: each for each in inboxd.log()}
    assert sorted(mail) == [
        "", "answered", "archived", "dead", "done", "expired", "later", "pending", "quiet",
        "unsent", "urgent",
    ]  # fmt: skip
    assert texts(inboxd.log(thread=mail["done"])) == ["done", "answered"]
    for text, fate in (("unsent", "unsent"), ("expired", "expired"), ("", "erased")):
        assert fate in inboxd.why(mail[text]).explanation
    with pytest.raises(inboxd.TooLateError):
        inboxd.unsend(mail["dead"])
    resumed = box.json("watch", "worker@demo", "--name", "worker", "--mark-read", "--once")
    is_due = not timing_of(mail["later"]).is_early(time.time())
    assert texts(resumed) == ["urgent", "pending", "quiet"] + ["later"] * is_due


def test_a_stored_journal_of_release_0_4_opens_whole(box):
    restore(box, STORED.with_name("version-6"))
    tasks = {each.text: each for each in inboxd.tasks(all=True)}
    assert {text: each.state for text, each in tasks.items()} == {
        "archived": "done", "answered": "done", "dead": "failed", "closed": "cancelled",
        "pending": "waiting",
    }  # fmt: skip
    assert (tasks["answered"].answer.text, tasks["answered"].progress.text) == ("done", "half way")
    assert [each.state for each in inboxd.requests(all=True)] == ["approved"]
    resumed = box.json("watch", "worker@demo", "--name", "worker", "--mark-read", "--once")
    assert texts(resumed) == ["pending"]
    assert len(inboxd.log(types="task_unanswered")) == 1  # its sender had been told already


def test_a_stored_archive_opens_with_no_journal(box):
    shutil.copytree(STORED / "demo", box.root / "demo")
    assert texts(inboxd.log()) == ["archived", "done", "dead", "pending"]


def test_the_recipe_for_ids_does_not_change():
    keys = {"from": "lead", "text": "héllo", "timestamp": "2026-12-25T09:00:00.000Z"}
    inbox = Inbox("/teams", "demo", "worker")
    assert message_id(inbox, fingerprint(keys)) == "7d81a8d51663"
    assert message_id(inbox, fingerprint(keys | {"msg_id": "m1"}), 1) == "de47fdf96a60"


def test_a_migration_runs_once_and_a_failed_one_changes_nothing(box, monkeypatch):
    restore(box)
    released = schema.MIGRATIONS
    monkeypatch.setattr(schema, "MIGRATIONS", (*released, ("DELETE FROM deliveries; nonsense", ())))
    with pytest.raises(inboxd.FileError, match="cannot open the journal"):
        inboxd.status()
    monkeypatch.setattr(schema, "MIGRATIONS", (*released, ("CREATE TABLE later (x)", ())))
    assert waiting() == waiting() == (2, 1)


def test_a_newer_journal_is_refused_and_left_alone(box, demo):
    with connect(box) as db:
        db.execute("PRAGMA user_version = 99")
    before = (box.state / "journal.sqlite3").read_bytes()
    assert "from a newer inboxd" in box.run("watch", code=1).stderr
    assert (box.state / "journal.sqlite3").read_bytes() == before


def test_a_scan_that_another_process_overtook_makes_nothing_new(box, monkeypatch):
    first, load = entry("first"), ingest.load
    box.put([first])
    assert texts(box.json("watch", "--once", "--name", "n")) == ["first"]

    def overtaken(*arguments):
        snapshot = load(*arguments)
        monkeypatch.setattr(ingest, "load", load)
        box.put([first, entry("second")])
        assert texts(box.json("watch", "--once", "--name", "n")) == ["second"]
        return snapshot

    monkeypatch.setattr(ingest, "load", overtaken)
    inboxd.status()
    assert box.json("watch", "--once", "--name", "n") == []


def test_the_journal_is_private(box, demo):
    send()
    box.start("watch", "--name", "n").logged("delivered")
    for path in (box.state, *box.state.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


@pytest.mark.parametrize("start", [0, 4096], ids=["header", "tables"])
def test_a_damaged_journal_is_set_aside_and_unread_mail_goes_on(box, demo, start):
    send("consumed")
    inboxd.read("worker@demo")
    send("unread")
    path = box.state / "journal.sqlite3"
    damaged = path.read_bytes()[:start].ljust(path.stat().st_size, b"\xa5")
    path.write_bytes(damaged)
    result = box.run("watch", "--once", "--name", "n", "--json")
    assert json.loads(result.stdout)["text"] == "unread"
    assert "journal_set_aside" in result.stderr
    assert damaged in [kept.read_bytes() for kept in box.state.glob("*.damaged-*")]


def test_a_daemon_goes_on_when_its_state_folder_is_removed(box, demo):
    with watching(mark_read=True, name="n") as seen:
        send("before")
        wait_for(lambda: box.flags() == [True])
        box.state.rename(box.home / "removed")
        wait_for((box.state / "journal.sqlite3").exists)
        send("after")
        wait_for(lambda: box.flags() == [True, True])
        assert [row.running for row in inboxd.status().subscriptions] == [True]
    assert texts(seen) == ["before", "after"]


@linux_only
def test_a_full_disk_stalls_delivery_loudly_and_loses_nothing(box, demo, namespaces):
    box.state.mkdir()
    steps = f"""
        mount -t tmpfs -o size=8m tmpfs {box.state}
        await() {{ while [ ! -e "$1" ] && kill -0 $$; do sleep 0.05; done; }}
        (await fill; cat /dev/zero > {box.state}/filler; touch full
         await free; rm {box.state}/filler) 2> /dev/null &
        exec "$@"
    """
    options = "watch", "worker@demo", "--name", "n", "--mark-read", "--json"
    daemon = box.start(*options, via=[*namespaces, "sh", "-c", steps, "sh"])
    (box.home / "fill").touch()
    wait_for((box.home / "full").exists)
    sent = [send(letter * 20_000) for letter in "abc"]
    assert "full" in daemon.logged("fault")["cause"]
    assert (daemon.events(), box.flags()) == ([], [False] * 3)
    (box.home / "free").touch()
    wait_for(lambda: box.flags() == [True] * 3)
    assert daemon.texts() == texts(sent)
    assert daemon.logged("fault_cleared")["kind"] == "journal"


def test_no_history_forgets_only_what_has_left_and_is_owed_to_nobody(box):
    box.config.write_text('history = "none"')
    stays = entry("stays")
    box.put([entry("done"), stays, entry("dead")])
    options = "watch", "--once", "--name", "n", "--config", box.config
    box.run(*options, "--exec", "grep -q dead && exit 65; true", code=1)
    box.put([stays, entry("pending")])
    inboxd.status()
    box.put([stays])
    inboxd.status()
    assert sorted(texts(inboxd.log())) == ["dead", "pending", "stays"]
    assert texts(box.json(*options)) == ["pending"]


@pytest.mark.parametrize(("days", "kept"), [(29, ["hello"]), (31, [])])
def test_history_is_thirty_days_by_default(box, demo, days, kept):
    send()
    inboxd.status()
    box.put([])
    inboxd.status()
    with connect(box) as db:
        db.execute("UPDATE messages SET gone_at = gone_at - ?", (days * 86400,))
    inboxd.status()
    assert texts(inboxd.log()) == kept


def test_a_daemon_outlives_a_state_folder_that_cannot_be_reached(box, demo):
    daemon = box.start("watch", "--json", "--name", "n")
    box.state.rename(box.home / "aside")
    box.state.touch()
    assert "cannot open the journal" in daemon.logged("fault")["cause"]
    box.state.unlink()
    send()
    assert wait_for(daemon.texts) == ["hello"]


def test_a_read_whose_journal_fails_after_the_claim_still_returns_its_mail(demo, monkeypatch):
    def fail_once(db, endings):
        if endings:
            monkeypatch.setattr(deliveries, "settle", settle)
            raise sqlite3.OperationalError("disk I/O error")

    settle = deliveries.settle
    send()
    monkeypatch.setattr(deliveries, "settle", fail_once)
    assert texts(inboxd.read("worker@demo")) == ["hello"]
