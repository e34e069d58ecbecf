"""The poller and `listen` inside a host's event loop, on asyncio and trio."""

import asyncio
import sqlite3
import threading
import time
from contextlib import closing, suppress

import anyio
import anyio.to_thread
import pytest
import structlog

import inboxd
from inboxd.engine import schedule
from inboxd.mailbox import inbox as inbox_file
from support import entry, peek, send, texts, waiting

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


async def until(condition):
    with anyio.fail_after(40):
        while not condition():
            await anyio.sleep(0.01)


def stuck_poller():
    poller, started = inboxd.Poller(), anyio.Event()

    @poller.on_message("worker@demo", name="n", mark_read=True)
    async def never_ends(_):
        started.set()
        await anyio.sleep_forever()

    send()
    return poller, started


async def test_async_callbacks_run_on_the_loop_and_plain_ones_in_a_thread(demo):
    poller, threads = inboxd.Poller(), {}

    @poller.on_message()
    async def asynchronous(_):
        threads["async"] = threading.current_thread()

    @poller.on_message()
    def plain(_):
        threads["plain"] = threading.current_thread()

    async with anyio.create_task_group() as group:
        await group.start(poller.run)
        await inboxd.asend("worker@demo", "hi", sender="lead")
        await until(lambda: len(threads) == 2)
        group.cancel_scope.cancel()
    assert threads["async"] is threading.current_thread() is not threads["plain"]


async def test_leaving_the_block_lets_handlers_finish_and_writes_the_flags(box, demo):
    poller, started, leaving = inboxd.Poller(), anyio.Event(), anyio.Event()

    @poller.on_message("worker@demo", mark_read=True)
    async def handle(event):
        started.set()
        await leaving.wait()
        await inboxd.areply(event, "done")

    send("one"), send("two")
    async with poller.running():
        await started.wait()
        leaving.set()
    assert (box.flags(), texts(box.entries("lead"))) == ([True, False], ["done"])


async def test_cancelling_uses_up_no_attempt_and_frees_the_name(box, demo):
    poller, started = stuck_poller()
    async with anyio.create_task_group() as group:
        group.start_soon(poller.run)
        await started.wait()
        group.cancel_scope.cancel()
    (again,) = box.json("watch", "worker@demo", "--name", "n", "--mark-read", "--once")
    assert again["attempt"] == 1


@asyncio_only
async def test_it_runs_as_a_plain_asyncio_task(box, demo):
    poller, started = stuck_poller()
    task = asyncio.create_task(poller.run())
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert [(row.running, row.pending) for row in inboxd.status().subscriptions] == [(False, 1)]
    assert "inboxd watcher" not in [thread.name for thread in threading.enumerate()]


@asyncio_only
async def test_a_callback_that_awaits_a_cancelled_task_has_only_failed(demo):
    poller = inboxd.Poller()

    @poller.on_message(attempts=1)
    async def handle(_):
        task = asyncio.create_task(asyncio.sleep(60))
        task.cancel()
        await task

    send()
    async with poller.running():
        await until(lambda: waiting() == (0, 1))


async def test_a_timeout_cancels_an_async_callback(demo, logs):
    poller = inboxd.Poller()

    @poller.on_message(timeout=0.05, attempts=1)
    async def handle(_):
        await anyio.sleep_forever()

    send()
    async with poller.running():
        await until(lambda: logs("delivery_dead"))
    assert logs("delivery_dead")[0]["cause"] == "timed out after 0.05 s"


async def test_the_hosts_exception_and_ours_come_out_unwrapped(demo):
    with pytest.raises(KeyError):
        async with inboxd.Poller().running():
            raise KeyError
    async with inboxd.listen("worker@demo", name="n"):
        with pytest.raises(inboxd.RefusedError, match="already running"):
            async with inboxd.listen("worker@demo", name="n"):
                pass


async def test_the_loop_runs_on_while_the_journal_and_the_inbox_are_locked(box, demo):
    poller, handled, release = inboxd.Poller(), [], anyio.Event()

    @poller.on_message("worker@demo", mark_read=True)
    async def handle(event):
        handled.append(event)
        await release.wait()

    send()
    lock = box.inbox().with_suffix(".json.lock")
    lock.touch()
    async with poller.running(), anyio.create_task_group() as group:
        await until(lambda: handled)
        group.start_soon(lambda: inboxd.asend("worker@demo", "second", sender="lead"))
        with closing(sqlite3.connect(box.state / "journal.sqlite3", timeout=30)) as db:
            db.execute("BEGIN IMMEDIATE")
            release.set()
            for _ in range(20):  # only this task can free the locks
                await anyio.sleep(0.01)
            assert box.flags() == [False]
        lock.unlink()
        await until(lambda: box.flags() == [True, True])


async def test_no_inbox_is_parsed_on_the_loop(box, monkeypatch):
    threads, parse = set(), inbox_file.parse
    monkeypatch.setattr(
        inbox_file, "parse", lambda *args: threads.add(threading.current_thread()) or parse(*args)
    )
    box.put([entry()])
    poller = inboxd.Poller()
    poller.on_message("worker@demo", mark_read=True)(lambda _: None)
    async with poller.running():
        await until(lambda: box.flags() == [True])
    assert threads
    assert threading.current_thread() not in threads


async def test_the_host_gets_a_turn_each_millisecond_of_a_window(box, monkeypatch):
    monkeypatch.setattr(schedule, "WINDOW_SECONDS", 3600)
    box.put([entry(str(number)) for number in range(200)])
    poller, turns, at_turn = inboxd.Poller(), 0, []

    @poller.on_message()
    async def never_awaits(_):
        at_turn.append(turns)
        time.sleep(0.001)

    async with poller.running():
        while len(at_turn) < 200:
            turns += 1
            await anyio.lowlevel.checkpoint()
    assert len(set(at_turn)) > 50


async def test_a_host_that_has_used_all_its_threads_still_gets_mail(box, demo):
    limiter = anyio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 1
    poller = inboxd.Poller()
    poller.on_message("worker@demo", mark_read=True)(lambda _: None)
    async with limiter, poller.running():
        send()
        await until(lambda: box.flags() == [True])


async def test_calls_in_a_callback_use_the_pollers_roots():
    where = {"roots": "elsewhere", "state_dir": "its-state"}
    await inboxd.acreate_team("demo", "lead", ["worker"], **where)
    poller = inboxd.Poller(**where)

    @poller.on_message("worker@demo")
    async def handle(event):
        await inboxd.areply(event.id, "pong")

    async with poller.running():
        assert (await inboxd.aask("worker@demo", "ping", sender="lead", **where)).text == "pong"
    assert await inboxd.alist_teams() == []


async def test_logs_go_to_structlog_once_the_host_has_configured_it(demo):
    try:
        structlog.configure()
        with structlog.testing.capture_logs() as lines:
            send()
            async with inboxd.listen("worker@demo"):
                pass
    finally:
        structlog.reset_defaults()
    assert [line["backlog"] for line in lines if line["event"] == "ready"] == [1]


async def test_a_batch_is_all_that_came_meanwhile(box, demo):
    send("one")
    async with inboxd.listen("worker@demo") as inbox:
        batches = inbox.batches()
        first = await anext(batches)
        send("two"), send("three")
        await inboxd.astatus()
        await inbox.ack(*first)
        second = await anext(batches)
        assert (texts(first), texts(second)) == (["one"], ["two", "three"])
        assert await inboxd.aread("worker@demo") == []
        await inbox.ack(second[1].id)
    assert box.flags() == [True, False, True]
    assert texts(inboxd.read("worker@demo")) == ["two"]


async def test_a_wait_that_is_cancelled_drops_no_mail(box, demo):
    box.put([entry(str(number)) for number in range(30)])
    got = []
    async with inboxd.listen("worker@demo") as inbox:
        for turn in range(10**6):
            with anyio.move_on_after(turn * 0.0001):
                got.append(await anext(inbox))
            if len(got) == 30:
                break
        await inbox.ack(*got)
    assert texts(got) == [str(number) for number in range(30)]
    assert peek() == []


async def test_cancelling_a_read_ends_its_wait(demo):
    with anyio.move_on_after(0.1) as scope:
        await inboxd.aread("worker@demo", wait=3600)
    assert scope.cancelled_caught
    assert inboxd.status().subscriptions == []


@asyncio_only
async def test_a_read_that_asyncio_cancels_loses_no_mail(box, demo):
    got = []
    for turn in range(60):
        send(str(turn))
        with suppress(TimeoutError):
            async with asyncio.timeout(turn * 0.0005):
                got += await inboxd.aread("worker@demo")
    assert texts(got + inboxd.read("worker@demo")) == [str(turn) for turn in range(60)]


@asyncio_only
async def test_a_read_that_has_consumed_returns_and_is_cancelled_afterwards(box, demo):
    sent, got = send(), []
    box.inbox().with_suffix(".json.lock").touch()

    async def agent():
        got.extend(await inboxd.aread("worker@demo"))
        await anyio.sleep_forever()

    task = asyncio.create_task(agent())
    await until(lambda: "consumed" in inboxd.why(sent).explanation)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert texts(got) == ["hello"]


def test_a_plain_def_that_succeeds_while_asyncio_shuts_down_is_not_repeated(box, demo):
    poller, started, leaving = inboxd.Poller(), threading.Event(), threading.Event()

    @poller.on_message("worker@demo", mark_read=True)
    def handle(_):
        started.set()
        leaving.wait(40)

    async def leave_once_cancelled():
        try:
            await asyncio.Event().wait()
        finally:
            leaving.set()

    async def main():
        tasks = [asyncio.create_task(each) for each in (poller.run(), leave_once_cancelled())]
        await until(started.is_set)
        return tasks[0]

    send()
    assert asyncio.run(main()).cancelled()
    assert box.flags() == [True]


def test_a_generator_is_refused_as_a_callback():
    with pytest.raises(inboxd.UsageError, match="yield"):

        @inboxd.Poller().on_message()
        async def handle(_):
            yield


@asyncio_only
async def test_it_takes_no_signals_and_prints_only_its_warnings(box, demo):
    box.put([entry()])
    host = box.python("""
import asyncio, inboxd, logging, signal, structlog
handlers = lambda: [signal.getsignal(number) for number in signal.Signals]
async def main():
    poller, before, done = inboxd.Poller(), handlers(), asyncio.Event()
    @poller.on_message("worker@demo", mark_read=True, backoff=0)
    async def handle(event):
        assert event.attempt == 2
        done.set()
    poller.on_message("wroker@demo")(print)
    async with poller.running():
        await done.wait()
        assert handlers() == before
asyncio.run(main())
assert not logging.root.handlers and not structlog.is_configured()
""")
    assert host.popen.wait(60) == 0
    typo, failure = host.stderr.read_text().splitlines()
    assert typo.startswith("waiting") and "did you mean 'worker'" in typo
    assert failure.startswith("delivery_failed") and "AssertionError" in failure
    assert host.stdout.read_text() == ""


async def test_take_outlasts_the_removal_of_the_state_folder(box, demo):
    send("one")
    async with inboxd.listen("worker@demo") as inbox:
        box.state.rename(box.home / "removed")
        with anyio.fail_after(40):
            while not (batch := await inbox.take()):
                await anyio.sleep(0.01)
        await inbox.ack(*batch)
    assert (texts(batch), box.flags()) == (["one"], [True])
