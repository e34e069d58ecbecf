"""Sharing an inbox with npm's proper-lockfile, flock users, and writers that take no lock."""

import fcntl
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import anyio
import pytest

import inboxd
from inboxd.api.read import Reading
from inboxd.engine import flags, taking
from inboxd.engine.shell import Engine
from inboxd.handlers.callback import handler_for
from inboxd.mailbox import files, inbox as inbox_file, readers
from inboxd.mailbox.lock import LockBusyError, leased, locked
from inboxd.mailbox.settings import resolve
from inboxd.values.errors import UnsettledError
from inboxd.values.subscription import make_subscription
from lab import soak
from lab.sandbox import NODE, wait_for
from support import (
    at_the_first_wait,
    claude_team,
    entry,
    linux_only,
    make_old,
    need_proper_lockfile,
    peek,
    send,
    texts,
    watching,
)


@pytest.fixture
def lock(box, demo):
    return Path(f"{box.inbox()}.lock")


@contextmanager
def node_locks(path, stale_ms=10_000):
    """Yields `held`, or the code of proper-lockfile's error."""
    need_proper_lockfile()
    argv = ["node", NODE / "holder.js", path, str(stale_ms)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        yield node.stdout.readline().strip()


def assert_busy(path, match="held by another program"):
    with pytest.raises(LockBusyError, match=match), locked(str(path), 0.1):
        pass


def test_we_exclude_node_and_node_excludes_us(box, lock):
    with locked(str(box.inbox())), node_locks(box.inbox()) as answer:
        assert answer == "ELOCKED"
    with node_locks(box.inbox()) as answer:
        assert answer == "held"
        assert_busy(box.inbox())
    assert not lock.exists()


def test_a_symlinked_inbox_is_locked_and_written_at_its_target(box, demo):
    target = box.inbox().rename(box.home / "elsewhere.json")
    box.inbox().symlink_to(target)
    with node_locks(box.inbox()):
        assert_busy(box.inbox(), "elsewhere.json.lock")
    send()
    inboxd.read("worker@demo")
    assert box.inbox().is_symlink()
    assert box.flags() == [True]


def test_a_long_hold_is_kept_fresh(box, lock):
    with locked(str(box.inbox())):
        make_old(lock)
        wait_for(lambda: time.time() - lock.stat().st_mtime < 5)
        with node_locks(box.inbox()) as answer:
            assert answer == "ELOCKED"


def test_a_send_outlasts_a_dead_holder(box, lock):
    lock.mkdir()
    make_old(lock, -1)  # proper-lockfile may date it a second ahead
    stale_at = time.time() + 10
    send()
    assert time.time() >= stale_at
    assert (len(box.entries()), lock.exists()) == (1, False)


def test_of_those_who_contend_for_a_stale_lock_one_holds_it_at_a_time(box, lock):
    inside, most, start = [], [], threading.Barrier(6)

    def contend(number):
        start.wait()
        with locked(str(box.inbox())) as held:
            inside.append(number)
            time.sleep(0.002)
            held.confirm()
            most.append(len(inside))
            inside.remove(number)

    with ThreadPoolExecutor(6) as pool:
        for _ in range(5):
            lock.mkdir()
            make_old(lock)
            list(pool.map(contend, range(6)))
    assert most == [1] * 30


def test_a_holder_that_lost_its_lock_neither_writes_nor_removes_the_successors(box, lock):
    with locked(str(box.inbox())) as held:
        lock.rmdir()
        lock.mkdir()
        with pytest.raises(UnsettledError, match="took the lock over"):
            files.replace_file(held, b"[1]", box.inbox().stat())
    assert lock.is_dir()
    assert box.entries() == []


def test_a_regular_file_at_the_lock_path_is_waited_for_then_named(box, lock):
    lock.touch()
    make_old(lock)
    assert_busy(box.inbox(), r"worker\.json\.lock is a regular file")
    with at_the_first_wait(lock.unlink):
        send()
    assert len(box.entries()) == 1


@pytest.mark.parametrize("name", [".lock", "worker.lock"])
def test_flock_conventions_are_followed_where_their_files_exist(box, lock, name):
    with (box.inbox().parent / name).open("w") as theirs:
        with locked(str(box.inbox())), pytest.raises(BlockingIOError):
            fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert_busy(box.inbox(), name)
        assert not lock.exists()


def test_a_send_and_a_join_wait_for_the_lock(box, demo):
    with ThreadPoolExecutor() as pool:
        with node_locks(box.inbox()), node_locks(box.root / "demo/team.json"):
            calls = [pool.submit(send), pool.submit(inboxd.join_team, "new@demo")]
            send(to="other@demo")
            assert not any(call.done() for call in calls)
            assert box.entries() == []
        assert [call.exception() for call in calls] == [None, None]


def test_a_stuck_lock_hides_no_mail_and_the_flag_follows_when_it_goes(box, lock, logs):
    send()
    lock.touch()
    assert texts(peek()) == ["hello"]
    with watching(mark_read=True) as seen:
        assert wait_for(lambda: logs("fault"))[0]["kind"] == "flags"
        assert (texts(seen), box.flags()) == (["hello"], [False])
        lock.unlink()
        wait_for(lambda: box.flags() == [True] and logs("fault_cleared"))
    assert len(seen) == len(logs("fault")) == 1


def test_no_lock_is_held_while_a_handler_runs(box, lock):
    send()
    held = []
    with watching(handler=lambda _: held.append(lock.exists()), mark_read=True):
        wait_for(lambda: held)
    assert held == [False]


def test_a_send_notices_a_write_that_took_no_lock(box, demo, monkeypatch):
    fsync = os.fsync

    def interfere(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        box.put([entry("theirs")])

    monkeypatch.setattr(os, "fsync", interfere)
    send("ours")
    assert texts(box.entries()) == ["theirs", "ours"]


@linux_only
def test_marking_read_edits_the_file_in_place(box, demo):
    send()
    before = box.inbox().stat()
    inboxd.read("worker@demo")
    after = box.inbox().stat()
    assert (after.st_ino, after.st_size, box.flags()) == (before.st_ino, before.st_size, [True])


def test_a_file_that_is_kept_open_is_marked_all_the_same(box, demo):
    send()
    with box.inbox().open():
        inboxd.read("worker@demo")
        assert box.flags() == [True]


def test_marking_works_where_there_are_no_leases(box, demo, monkeypatch):
    monkeypatch.setattr(inbox_file, "leased", contextmanager(lambda _: iter([None])))
    send("one"), send("two")
    inboxd.ack(peek()[1])
    assert box.flags() == [False, True]


def test_node_and_python_writers_beside_a_consumer_lose_nothing(box):
    need_proper_lockfile()
    result = soak.writers(box, 30, gap_ms=40)
    del result["Node gave up"]  # that depends on the machine's load; scripts/soak checks it
    assert soak.failures(result) == {}
    assert result["sent"] >= 120


@linux_only
def test_marking_read_costs_a_writer_with_no_lock_nothing(box):
    need_proper_lockfile()
    result = soak.lockless(box, 400)
    assert (result["sent"], soak.failures(result)) == (400, {})


@linux_only
def test_another_consumers_lease_is_no_fault_of_a_read_that_has_seen_the_inbox(
    box, demo, monkeypatch
):
    with ExitStack() as held:

        def mark_and_be_followed(inbox, *args, **options):
            inbox_file.mark_read(inbox, *args, **options)
            held.enter_context(leased(inbox.path))

        monkeypatch.setattr(flags, "mark_read", mark_and_be_followed)
        send()
        reading = Reading.of("worker@demo", False, False, False, None, None, {})
        assert reading.run(lambda _: None, 1) == (1, [])
    assert box.flags() == [True]


def test_a_wait_that_ends_while_the_inbox_is_in_mid_write_finds_nothing(box, demo):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(inboxd.read, "worker@demo", wait=1)
        wait_for(lambda: waiting.done() or inboxd.status().subscriptions)
        box.inbox().write_text("")
        assert waiting.result() == []


@pytest.mark.parametrize("way", ["read", "once"])
def test_a_single_look_waits_for_a_roster_that_is_in_mid_write(box, monkeypatch, way):
    team = claude_team(box, outsiders=["bot"])
    send("hello", f"bot@{team}")
    roster, asked = box.root / team / "config.json", []
    whole = roster.read_text()

    def ask_in_mid_write(*args):
        roster.write_text(whole if asked else whole[:20])
        asked.append(args)
        return readers.would_steal(*args)

    monkeypatch.setattr(taking, "would_steal", ask_in_mid_write)
    if way == "read":
        seen = inboxd.read(f"bot@{team}")
    else:
        seen, terms = [], make_subscription("print", {"inboxes": f"bot@{team}", "mark_read": True})
        subscription = terms.handled_by(handler_for(seen.append, terms), ())
        anyio.run(Engine(resolve({}), [subscription], backlog_only=True).run)
    assert texts(seen) == ["hello"]
