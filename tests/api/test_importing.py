"""`Importer`, `Poller.export` and `Hold`: what a program needs to carry mail elsewhere."""

import signal

import pytest

import inboxd
from lab.sandbox import wait_for
from support import entry, send, texts, watching

_KILLED = """
import inboxd, os, sys
rename = os.rename
def die(source, target):
    if sys.argv[1] == "after":
        rename(source, target)
    os.kill(os.getpid(), 9)
os.rename = die
inboxd.Importer().add("worker@demo", [{"text": "hello", "msg_id": "1"}])
"""


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_kill_beside_the_write_neither_loses_nor_repeats(box, demo, moment):
    assert box.python(_KILLED, moment).popen.wait(60) == -signal.SIGKILL
    box.inbox().with_suffix(".json.lock").rmdir()  # else it takes 10 s to be stale
    taken = box.entries()
    box.put([])  # as Claude Code does, before any inboxd has looked
    with inboxd.Importer() as importer:
        importer.add("worker@demo", [{"text": "hello", "msg_id": "1"}])
    assert texts(taken + box.entries()) == ["hello"]
    assert [path.name for path in box.inbox().parent.glob(".*")] == []


def test_a_refused_import_can_be_repeated(box, demo):
    entries = [entry(msg_id="1", read=True), entry(msg_id="1", sender="other")]
    box.put(b"[ damaged", age=60)
    with inboxd.Importer() as importer:
        with pytest.raises(inboxd.FileError):
            importer.add("worker@demo", entries)
        box.put([])
        assert [importer.add("worker@demo", entries * 2) for _ in range(2)] == [2, 0]
        assert importer.add("other@demo", entries) == 2
        with pytest.raises(inboxd.UsageError, match="no msg_id"):
            importer.add("worker@demo", [entry()])
    assert box.flags() == [False, False]


def test_an_import_that_failed_is_kept_if_its_team_is_then_deleted(box, demo):
    entries = [entry(msg_id="1")]
    box.put(b"[ damaged", age=60)
    with inboxd.Importer() as importer:
        with pytest.raises(inboxd.FileError):
            importer.add("worker@demo", entries)
        inboxd.delete_team("demo", force=True)
        assert importer.add("worker@demo", entries) == 1
    assert texts(inboxd.log()) == ["hello"]


def test_an_importer_follows_a_team_that_is_deleted_and_made_in_another_root(box, demo):
    roots = [box.root, box.home / "second"]
    with inboxd.Importer(roots=roots) as importer:
        importer.add("worker@demo", [entry("first", msg_id="1")])
        inboxd.delete_team("demo", force=True)
        importer.add("worker@demo", [entry("kept", msg_id="2")])
        inboxd.create_team("demo", "worker", roots=roots[1])
        importer.add("worker@demo", [entry("third", msg_id="3")])
    assert not (box.root / "demo").exists()
    assert texts(inboxd.read("worker@demo", roots=roots)) == ["third"]
    assert "kept" in texts(inboxd.log(roots=roots))


def test_mail_for_a_team_that_is_gone_is_kept_once(box):
    entries = [entry(msg_id="1")]
    with inboxd.Importer() as importer:
        assert [importer.add("w@gone", entries) for _ in range(2)] == [1, 0]
    assert (texts(inboxd.log("w@gone")), inboxd.list_teams()) == (["hello"], [])


def test_a_batch_that_stays_held_is_one_fault(box, demo, logs):
    def handle(events):
        raise inboxd.Hold("not yet")

    send()
    with watching(handler=handle, batch=10) as seen:
        wait_for(lambda: len(seen) == 3)
        assert (len(logs("fault")), logs("fault_cleared")) == (1, [])


def test_a_hold_uses_no_attempt_and_an_export_keeps_its_id_meanwhile(box, demo):
    poller, exported = inboxd.Poller(), []

    def handle(event):
        exported.extend(poller.export([event]))
        if len(exported) < 2:
            raise inboxd.Hold("not yet")

    box.put([entry()])
    with watching(handler=handle, poller=poller, mark_read=True, attempts=1) as seen:
        wait_for(lambda: box.flags() == [True])
        with pytest.raises(inboxd.UsageError):
            poller.export([send(to="other@demo")])
    assert [event.attempt for event in seen] == [1, 1]
    assert exported[0] == exported[1] and exported[0]["thread"] == seen[0].id
