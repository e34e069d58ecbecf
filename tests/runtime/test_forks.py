"""A host that forks while inboxd runs in it."""

import os
import signal
import sqlite3
from contextlib import closing

import pytest

import inboxd
from lab.sandbox import wait_for, whole_lines
from support import pid_in, send

_HOST = """
import asyncio, inboxd, multiprocessing, os, sys, time

def record(events):
    with open("handled", "a") as file:
        file.writelines(event.text + "\\n" for event in events)

def until(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def fork(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    return child
"""


def handled(box):
    return sorted(map(int, whole_lines(box.home / "handled")))


def assert_journal_is_whole(box):
    assert list(box.state.glob("*.damaged-*")) == []
    with closing(sqlite3.connect(box.state / "journal.sqlite3", timeout=30)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.parametrize("child", ["reads", "polls"])
def test_a_child_shares_the_mail_with_another_consumer(box, demo, child):
    source = """
def reads():
    until("go")
    while not os.path.exists("stop"):
        record(inboxd.read("worker@demo"))

def polls():
    until("go")
    poller = inboxd.Poller()
    poller.on_message("worker@demo", mark_read=True)(lambda event: record([event]))
    async def main():
        async with poller.running():
            await asyncio.to_thread(until, "stop")
    asyncio.run(main())

async def main():
    async with inboxd.listen("lead@demo"):
        return fork(globals()[sys.argv[1]])

child = asyncio.run(main())
print("forked")
child.join()
sys.exit(child.exitcode)
"""
    host = box.python(_HOST + source, child)
    wait_for(lambda: whole_lines(host.stdout))
    hook = """sed 's/.*"text": "\\([0-9]*\\)".*/\\1/' >> handled"""
    box.start("watch", "worker@demo", "--mark-read", "--exec", hook)
    (box.home / "go").touch()
    for number in range(60):
        send(str(number))
    wait_for(lambda: all(box.flags()))
    (box.home / "stop").touch()
    assert host.popen.wait(60) == 0, host.stderr.read_text()
    assert handled(box) == list(range(60))
    assert_journal_is_whole(box)


def test_forks_under_traffic_hang_nothing_and_repeat_nothing(box, demo):
    source = """
poller = inboxd.Poller()
hook = '''sed 's/.*"text": "\\\\([0-9]*\\\\)".*/\\\\1/' >> handled'''
poller.add_hook("worker@demo", name="n", mark_read=True, command=["sh", "-c", hook])

def child():
    inboxd.status()
    inboxd.send("other@demo", "from a child", sender="lead")
    until("stop")  # it outlives the hooks whose pipes it could have inherited

async def main():
    async with poller.running():
        print("ready")
        children = []
        for _ in range(25):
            children.append(fork(child))
            await asyncio.sleep(0.02)
        await asyncio.to_thread(until, "stop")
    for each in children:
        each.join()
    sys.exit(max(each.exitcode for each in children))
asyncio.run(main())
"""
    host = box.python(_HOST + source)
    wait_for(lambda: whole_lines(host.stdout))
    sent = 0
    while len(box.entries("other")) < 25 and host.popen.poll() is None:
        send(str(sent))
        sent += 1
        wait_for(lambda sent=sent: len(handled(box)) > sent - 20)
    wait_for(lambda: all(box.flags()))
    (box.home / "stop").touch()
    assert host.popen.wait(60) == 0, host.stderr.read_text()
    assert handled(box) == list(range(sent))
    assert_journal_is_whole(box)


def test_a_fork_as_a_commands_input_is_closed_does_not_keep_that_input_open(box, demo):
    source = """
import io, subprocess, threading
from inboxd.runtime import critical
closing, forked = threading.Event(), threading.Event()

class SlowToClose(io.FileIO):
    def close(self):
        descriptor = None if self.closed else self.fileno()
        super().close()
        if descriptor:
            closing.set()
            while not (critical.is_paused() or forked.is_set()):
                time.sleep(0.01)
            os.close(descriptor)

class Popen(subprocess.Popen):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        with self.stdin as pipe:
            self.stdin = SlowToClose(os.dup(pipe.fileno()), "w", closefd=False)

subprocess.Popen = Popen
poller = inboxd.Poller()
poller.add_hook("worker@demo", mark_read=True, command=["cat"])

async def main():
    async with poller.running():
        await asyncio.to_thread(closing.wait)
        child = fork(lambda: until("stop"))
        forked.set()
        await asyncio.to_thread(child.join)
asyncio.run(main())
"""
    send()
    host = box.python(_HOST + source)
    try:
        wait_for(lambda: box.flags() == [True])
    finally:
        (box.home / "stop").touch()
    assert host.popen.wait(60) == 0, host.stderr.read_text()


def test_a_child_keeps_neither_the_name_nor_the_claims_of_a_parent_that_died(box, demo):
    source = """
async def main():
    async with inboxd.listen("worker@demo", name="n") as inbox:
        await anext(inbox)
        print(fork(lambda: until("stop")).pid)
        await asyncio.sleep(3600)
asyncio.run(main())
"""
    send()
    host = box.python(_HOST + source)
    child = pid_in(host.stdout)
    try:
        host.kill()
        wait_for(lambda: not inboxd.status().subscriptions[0].running)
        again = box.json("watch", "worker@demo", "--name", "n", "--mark-read", "--once")
        assert [event["attempt"] for event in again] == [2]
    finally:
        os.kill(child, signal.SIGKILL)
