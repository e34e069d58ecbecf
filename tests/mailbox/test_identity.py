"""One file is one inbox and one entry one message, whatever the paths, spellings and clocks."""

import json
import os
import shutil
import threading
import time
import unicodedata
from contextlib import suppress
from pathlib import Path

import pytest

import inboxd
from inboxd.mailbox import lock as locking
from lab import soak
from lab.sandbox import wait_for
from support import (
    claude_team,
    entry,
    linux_only,
    make_old,
    need_proper_lockfile,
    peek,
    send,
    texts,
    waiting,
    watching,
)

TEN = [str(number) for number in range(10)]


def once(box, address="worker@demo", *options):
    return texts(box.json("watch", address, "--once", "--name", "n", *options))


def link_team(box):
    (box.root / "current").symlink_to("demo")
    return "worker@current"


def link_inboxes(box):
    (box.root / "current").mkdir()
    (box.root / "current/inboxes").symlink_to("../demo/inboxes")
    return "worker@current"


def link_file(box):
    box.inbox("alias").symlink_to("worker.json")
    return "alias@demo"


def link_both_to_elsewhere(box):
    (box.root / "demo").symlink_to((box.root / "demo").rename(box.home / "elsewhere"))
    os.utime(box.root / "demo", (1, 1), follow_symlinks=False)
    (box.root / "current").symlink_to(box.home / "elsewhere")
    return "worker@current"


LINKS = [link_team, link_inboxes, link_file, link_both_to_elsewhere]


@pytest.mark.parametrize("link", LINKS)
def test_a_file_under_two_paths_is_handled_once(box, demo, link):
    alias = link(box)
    with watching("*@*", mark_read=True) as seen:
        sent = [send(text, to=(alias, "worker@demo")[int(text) % 2]) for text in TEN]
        wait_for(lambda: box.flags() == [True] * 10)
    assert [event.id for event in seen] == [event.id for event in sent]
    assert texts(inboxd.log()) == texts(inboxd.log(alias)) == TEN
    assert sorted(row.member for row in inboxd.status().inboxes) == ["lead", "other", "worker"]
    assert [e.member for e in inboxd.send("[wa]*@*", "to all", sender="lead")] == ["worker"]


@pytest.mark.parametrize("link", LINKS)
def test_consumers_by_either_path_share_the_mail(box, demo, link):
    alias = link(box)
    with watching(alias, mark_read=True) as one, watching(mark_read=True) as other:
        for text in TEN:
            send(text)
        wait_for(lambda: box.flags() == [True] * 10)
    assert sorted(texts(one + other)) == TEN
    send("last")
    assert texts(inboxd.read(alias)) == ["last"]


def test_a_hard_link_and_a_team_in_two_roots_are_one_inbox_too(box, demo):
    send()
    os.link(box.inbox(), box.inbox("zed"))
    (second := box.home / "second").mkdir()
    (second / "demo").symlink_to(box.root / "demo")
    roots = [second, box.root]
    assert texts(peek("*@*", roots=roots)) == ["hello"]
    assert inboxd.send("lead@demo", "x", sender="worker", roots=roots)[0].root == str(box.root)


def test_a_link_that_is_made_or_turned_later_is_followed(box, demo):
    inboxd.create_team("next", "lead", ["worker"])
    with watching("worker@current") as seen:
        link_team(box)
        send("first")
        seen.until("first")
        (box.root / "turned").symlink_to("next")
        (box.root / "turned").rename(box.root / "current")
        send("second", to="worker@next")
        assert seen.until("second") == ["first", "second"]


def move_root(box):
    (box.home / ".agent-cli").symlink_to((box.home / ".agent-cli").rename(box.home / "disk"))


def move_team(box):
    (box.root / "demo").symlink_to((box.root / "demo").rename(box.root / "renamed"))


@pytest.mark.parametrize("move", [move_root, move_team])
def test_a_named_observer_resumes_after_a_move(box, demo, move):
    had = send("had")
    assert once(box) == ["had"]
    owed = send("owed")
    inboxd.status()
    box.put(box.entries()[:1])
    move(box)
    new = send("new")
    assert once(box) == ["owed", "new"]
    assert [inboxd.why(each.id).event.text for each in (had, owed, new)] == ["had", "owed", "new"]
    assert (texts(inboxd.log()), inboxd.doctor()) == (["had", "owed", "new"], [])


def test_a_running_consumer_follows_its_root(box, demo):
    release = threading.Event()
    with watching(handler=lambda _: release.wait(40), mark_read=True, name="n") as seen:
        send("before")
        seen.wait(1)
        move_root(box)
        after = send("after")
        wait_for(lambda: waiting() == (2, 0))
        release.set()
        wait_for(lambda: box.flags() == [True, True])
    assert (texts(seen), seen[1].id) == (["before", "after"], after.id)


def test_doctor_says_what_a_move_with_no_link_has_stranded(box, demo):
    once(box)
    send("owed")
    inboxd.status()
    (box.home / ".agent-cli").rename(box.home / "disk")
    (found,) = inboxd.doctor(roots="disk/teams")
    assert (found.kind, f"ln -s NEW_PLACE {box.root}" in found.remedy) == ("stranded", True)
    assert texts(inboxd.log(roots=box.root)) == ["owed"]
    (box.home / ".agent-cli").symlink_to("disk")
    assert (once(box), inboxd.doctor()) == (["owed"], [])


@pytest.fixture
def mac_disk(box, monkeypatch):
    """Paths under HOME ignore case and Unicode form, for this process."""
    listdir = os.listdir

    def fold(name):
        return unicodedata.normalize("NFD", name).lower()

    def respelt(path):
        if isinstance(path, str | Path) and str(path).startswith(f"{box.home}/"):
            found = box.home
            for part in Path(path).relative_to(box.home).parts:
                with suppress(OSError):
                    part = {fold(name): name for name in listdir(found)}.get(fold(part), part)
                found /= part
            return str(found)
        return path

    for name in ("stat", "lstat", "open", "access", "listdir", "mkdir", "rmdir", "rename"):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, call=call, **k: call(*map(respelt, a), **k))


@pytest.mark.usefixtures("demo", "mac_disk")
class TestOnADiskThatIgnoresCase:
    def test_mail_is_read_under_any_spelling_and_keeps_one_id(self, box):
        sent = inboxd.send("WORKER@Demo", "hi", sender="lead", roots="~/.Agent-CLI/Teams")
        assert [event.id for event in peek("Worker@*")] == [sent[0].id]
        assert [event.id for event in inboxd.read("Worker@DEMO")] == [sent[0].id]
        assert box.flags() == [True]

    def test_ask_gets_its_answer(self):
        with watching("Worker@Demo", lambda event: inboxd.reply(event, "yes"), mark_read=True):
            assert inboxd.ask("WORKER@demo", "?", sender="Lead").text == "yes"

    def test_join_adds_no_second_member(self, box):
        team = claude_team(box, outsiders=["pybot"])
        for address in ("Worker@demo", f"PyBot@{team}"):
            inboxd.join_team(address)
        assert inboxd.show_team("DEMO").members == ("lead", "worker", "other")
        assert inboxd.show_team(team).members == ("team-lead", "alice", "pybot")
        with pytest.raises(inboxd.RefusedError, match="steal"):
            inboxd.read(f"Alice@{team}")

    def test_unicode_forms_are_one_name(self, box):
        box.put([entry()], unicodedata.normalize("NFD", "rené"))
        assert texts(inboxd.read(unicodedata.normalize("NFC", "rené@demo"))) == ["hello"]


def test_an_entry_that_loses_its_id_and_gets_it_back_is_the_same_message(box, demo):
    with watching(name="n") as seen:
        sent = send()
        seen.wait(1)
        (whole,) = box.entries()
        bare = {key: whole[key] for key in ("from", "text", "timestamp")} | {"read": True}
        for entries in ([bare], [whole], [bare, entry("end")]):
            box.put(entries)
            inboxd.status()
        assert seen.until("end") == ["hello", "end"]
    assert (inboxd.why(sent).state, len(inboxd.log())) == ("read", 2)


@pytest.fixture
def set_clock(monkeypatch):
    real = time.time
    return lambda ahead: monkeypatch.setattr(time, "time", lambda: real() + ahead)


@pytest.mark.parametrize("ahead", [3, -3, 3600, -3600])
def test_a_file_in_mid_write_is_not_taken_for_empty_by_any_clock(box, set_clock, ahead):
    entries = [{"from": "lead", "text": "one"}]
    box.put(entries)
    set_clock(ahead)
    with watching() as seen:
        seen.wait(1)
        with box.inbox().open("w") as file:
            time.sleep(0.6)  # the writer is slow, and that is what is tested
            json.dump([*entries, {"from": "lead", "text": "two"}], file)
        assert seen.until("two") == ["one", "two"]


@linux_only
def test_a_lockless_writer_beside_a_clock_that_is_3_s_off(box):
    need_proper_lockfile()
    (box.home / "sitecustomize.py").write_text(
        "import time; real = time.time; time.time = lambda: real() + 3"
    )
    box.env["PYTHONPATH"] = str(box.home)
    result = soak.lockless(box, 100)
    assert (result["sent"], soak.failures(result)) == (100, {})


@pytest.mark.parametrize("restart", [False, True])
def test_a_backoff_keeps_its_length_when_the_clock_is_set_back(demo, set_clock, logs, restart):
    send()
    options = {"handler": lambda event: 1 / (event.attempt - 1), "backoff": 2, "name": "n"}
    with watching(**options):
        wait_for(lambda: logs("delivery_failed"))
        set_clock(-3600)
        wait_for(lambda: restart or logs("delivered"))
    with watching(**options):
        assert wait_for(lambda: logs("delivered"))[0]["attempt"] == 2


def test_a_dead_lock_goes_stale_though_the_clock_was_set_back(box, demo, monkeypatch):
    monkeypatch.setattr(locking, "STALE_AFTER", 0.5)
    (lock := box.inbox().with_suffix(".json.lock")).mkdir()
    make_old(lock, -3600)
    assert [found.kind for found in inboxd.doctor()] == ["stale_lock"]
    send()
    assert len(box.entries()) == 1


def test_a_live_lock_is_not_stale_though_our_clock_is_ahead(box, demo, set_clock):
    set_clock(3600)
    with (
        locking.locked(str(box.inbox())),
        pytest.raises(locking.LockBusyError),
        locking.locked(str(box.inbox()), 3),
    ):
        pass


def test_a_deleted_team_leaves_no_trace_of_its_link(box, demo):
    link_team(box)
    send()
    inboxd.status()
    shutil.rmtree(box.root / "demo")
    assert (inboxd.status().inboxes, texts(inboxd.log())) == ([], ["hello"])


@pytest.mark.parametrize("linked", ["before", "while running"])
def test_a_glob_on_a_linked_team_gets_a_new_members_first_mail(box, demo, linked):
    if linked == "before":
        move_team(box)
    with watching("*@demo", since="now") as seen:
        if linked != "before":
            move_team(box)
        box.put([entry("first")], "newcomer")
        assert seen.wait(1) == ["first"]


def test_a_move_in_mid_backlog_keeps_the_order(box, demo):
    steps, moved = [], threading.Event()

    def handler(event):
        steps.append(event.text)
        moved.wait(40)
        inboxd.status()
        steps.append(event.text)

    box.put([entry(text) for text in TEN])
    with watching(handler=handler, mark_read=True, name="n") as seen:
        seen.wait(1)
        move_team(box)
        wait_for(lambda: len(inboxd.status().subscriptions[0].inboxes) == 2)
        moved.set()
        wait_for(lambda: all(box.flags()))
    assert steps == sorted(TEN * 2)
