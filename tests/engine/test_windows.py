"""Taking mail: windows, the queue's order, and what one run must not pass on to the next."""

import logging
import signal
import sqlite3
import threading
from collections import Counter
from contextlib import closing
from contextvars import ContextVar

import anyio
import anyio.lowlevel
import pytest
import structlog

import inboxd
from inboxd.engine import schedule
from inboxd.journal import store
from lab import soak
from lab.sandbox import wait_for, whole_lines
from support import entry, hook_table, running, send, texts, waiting, watching


def fill(box, count, member="worker"):
    box.put([entry(str(number)) for number in range(count)], member)


@pytest.fixture
def any_handler_is_quick(monkeypatch):
    """So that windows grow however busy the machine is."""
    monkeypatch.setattr(schedule, "WINDOW_SECONDS", 3600)
    monkeypatch.setattr(schedule, "LAPSES_AFTER", 3600)


@pytest.fixture
def no_timer(monkeypatch, any_handler_is_quick):
    monkeypatch.setattr(schedule, "COMMIT_AFTER", 3600)


@pytest.mark.parametrize("kind", ["def", "async def", "a def that returns an awaitable"])
def test_a_quick_handlers_backlog_takes_few_transactions(box, monkeypatch, no_timer, kind):
    fill(box, 1000)
    poller, seen, calls, settle = inboxd.Poller(), [], [], store.settle_and_claim
    monkeypatch.setattr(store, "settle_and_claim", lambda *a: calls.append(a) or settle(*a))

    async def handle(event):
        seen.append(event)

    handler = {"def": seen.append, "async def": handle}.get(kind, lambda event: handle(event))
    poller.on_message("worker@demo", mark_read=True, name="n")(handler)
    with running(poller):
        wait_for(lambda: all(box.flags()))
    assert (texts(seen), len(calls) < 60) == (list(map(str, range(1000))), True)
    (delivery,) = inboxd.why(seen[500]).deliveries
    assert [(each.number, each.outcome) for each in delivery.attempts] == [(1, "done")]


def test_a_failure_in_a_window_costs_only_its_own_message_an_attempt(box, no_timer):
    def handle(event):
        if (event.text, event.attempt) == ("40", 1):
            raise ValueError

    fill(box, 80)
    with watching(handler=handle, mark_read=True, backoff=0) as seen:
        wait_for(lambda: all(box.flags()))
    expected = [(str(number), 1) for number in range(80)]
    assert [(each.text, each.attempt) for each in seen] == [
        *expected[:41],
        ("40", 2),
        *expected[41:],
    ]


def test_a_slow_message_has_its_window_recorded_and_the_rest_released(box, any_handler_is_quick):
    fill(box, 60)
    go_on = threading.Event()
    with watching(handler=lambda e: e.text == "40" and go_on.wait(), mark_read=True) as seen:
        try:
            wait_for(lambda: box.flags() == [True] * 40 + [False] * 20)
            assert inboxd.status("worker@demo").inboxes[0].working_on == (seen[40].id,)
            assert "Attempt 1 is running" in inboxd.why(seen[40]).deliveries[0].explanation
            assert texts(inboxd.read("worker@demo")) == list(map(str, range(41, 60)))
        finally:
            go_on.set()
        wait_for(lambda: all(box.flags()))
    assert len(seen) == 41


_CONSUMER = """
import anyio, inboxd, os, sys, time
from inboxd.engine import schedule
seconds, killer, attempts = float(sys.argv[1]), sys.argv[2], sys.argv[3]
if not seconds:
    schedule.WINDOW_SECONDS = schedule.COMMIT_AFTER = schedule.LAPSES_AFTER = 3600
poller = inboxd.Poller()

@poller.on_message("*@demo", name="n", mark_read=True, attempts=attempts)
async def handle(event):
    print(event.member, event.text, file=open("handled", "a"), flush=True)
    time.sleep(seconds)
    if f"{event.member} {event.text}" == killer:
        os.kill(os.getpid(), 9)

anyio.run(poller.run)
"""


@pytest.mark.parametrize("attempts", [1, 3])
def test_a_killer_among_windows_is_the_only_one_that_dies(box, attempts):
    fill(box, 300), fill(box, 300, "other")

    def is_over():
        return box.flags().count(False) == 1 and all(box.flags("other")) and waiting() == (0, 1)

    for _ in range(12):
        consumer = box.python(_CONSUMER, 0, "worker 100", attempts)
        wait_for(lambda c=consumer: c.popen.poll() is not None or is_over())
        if consumer.popen.poll() is None:
            break
    assert (is_over(), texts(dead := inboxd.log(dead=True))) == (True, ["100"])
    # Its first crash was in a window, and used no attempt.
    assert len(inboxd.why(dead[0]).deliveries[0].attempts) == max(attempts, 2)
    assert len(box.processes) == max(attempts, 2) + 2
    handled = Counter(whole_lines(box.home / "handled"))
    assert (handled["worker 100"], handled["worker 99"]) == (max(attempts, 2) + 1, 2)


def test_a_crash_in_a_window_is_logged_by_the_next_process(box):
    fill(box, 31)  # in windows of 1, 2, 4, 8 and 16
    assert box.python(_CONSUMER, 0, "worker 20", 8).popen.wait(40) == -9
    again = box.start("watch", "*@demo", "--name", "n", "--mark-read", "--json")
    assert again.logged("window_cut_short")["count"] == 16
    wait_for(lambda: all(box.flags()))
    assert [(int(e["text"]), e["attempt"]) for e in again.events()] == [
        (n, 1) for n in range(15, 31)
    ]


def test_a_handler_of_50_ms_repeats_only_what_was_running(box):
    fill(box, 12)
    assert box.python(_CONSUMER, 0.05, "worker 8", 8).popen.wait(40) == -9
    box.python(_CONSUMER, 0.05, "nobody", 8)
    wait_for(lambda: all(box.flags()))
    numbers = [int(line.split()[1]) for line in whole_lines(box.home / "handled")]
    assert numbers == [*range(9), *range(8, 12)]


def test_kills_in_a_backlog_lose_nothing_and_repeat_a_window_at_most(box):
    result = soak.windows(box, 4, seed=1)
    assert (soak.failures(result), result["sent"] > 0) == ({}, True)


def test_a_stop_in_a_window_uses_no_attempt_and_repeats_nothing(box, no_timer):
    fill(box, 100)
    poller, seen = inboxd.Poller(), []

    @poller.on_message("worker@demo", mark_read=True, name="n")
    async def handle(event):
        if event.text == "40":
            scope.cancel()
            await anyio.sleep_forever()
        seen.append(event)

    async def main():
        nonlocal scope
        with anyio.CancelScope() as scope:
            await poller.run()

    scope = None
    anyio.run(main)
    with watching(mark_read=True, name="n") as rest:
        wait_for(lambda: all(box.flags()))
    assert [(int(e.text), e.attempt) for e in seen + rest] == [(n, 1) for n in range(100)]


@pytest.mark.anyio
async def test_a_listener_takes_without_waiting_and_releases_to_anybody(box, demo):
    async with inboxd.listen("worker@demo") as inbox:
        assert await inbox.take() == []
    fill(box, 4)
    async with inboxd.listen("worker@demo") as inbox:
        first, second = await inbox.take(2)
        await inbox.release(second)
        (again,) = await inbox.take(1)
        assert (again.id, again.attempt) == (second.id, 1)
        await inbox.release(first)
        assert texts(await inboxd.aread("worker@demo")) == ["0", "2", "3"]
        with pytest.raises(inboxd.UsageError, match="most"):
            await inbox.take(0)


@pytest.mark.anyio
async def test_a_queue_is_in_the_order_of_its_key_and_not_of_arrival(box, demo):
    fill(box, 6)
    async with inboxd.listen("worker@demo") as inbox:
        with closing(sqlite3.connect(box.state / "journal.sqlite3")) as db, db:
            db.execute("UPDATE deliveries SET rank = -1 WHERE message IN (3, 5)")
            db.execute("UPDATE deliveries SET rank = -2 WHERE message = 6")
        mail = inboxd.read("worker@demo", peek=True)
        assert inboxd.why(mail[0]).deliveries[0].behind == mail[5].id
        assert texts([*await inbox.take(2), *await inbox.take()]) == list("524013")


@pytest.mark.anyio
@pytest.mark.parametrize("options", [{}, {"timeout": 60}, {"reply": True}, {"batch": 2}])
@pytest.mark.parametrize("is_async", [True, False])
async def test_each_run_has_the_hosts_context_variables_and_no_other_runs(
    box, demo, no_timer, options, is_async
):
    fill(box, 10), fill(box, 10, "other")
    variable, poller, found = ContextVar("variable"), inboxd.Poller(), []
    variable.set("the host's")

    def handle(mail):
        found.append(variable.get())
        variable.set(mail)

    async def handle_async(mail):
        handle(mail)
        await anyio.lowlevel.checkpoint()
        assert variable.get() is mail

    inboxes = "worker@demo", "other@demo"
    subscribe = poller.on_message(inboxes, mark_read=True, concurrency=1, attempts=1, **options)
    subscribe(handle_async if is_async else handle)
    async with poller.running():
        await anyio.to_thread.run_sync(wait_for, lambda: all(box.flags() + box.flags("other")))
    assert {*map(str, found), variable.get()} == {"the host's"}


@pytest.mark.parametrize("library", ["structlog", "logging"])
def test_a_log_that_raises_stops_no_mail_and_costs_no_attempt(box, demo, logs, library):
    def broken(*_):
        raise KeyError

    fill(box, 5)
    if library == "structlog":
        structlog.configure(processors=[broken])
    else:
        logging.getLogger("inboxd").addFilter(broken)
    try:
        with watching(mark_read=True, name="n") as seen:
            wait_for(lambda: all(box.flags()))
    finally:
        structlog.reset_defaults()
        logging.getLogger("inboxd").removeFilter(broken)
    assert [(each.text, each.attempt) for each in seen] == [(str(n), 1) for n in range(5)]


@pytest.mark.parametrize(
    "meanwhile",
    ["a reload", "the root moves", "the root moves, with no reload", "the roots change and back"],
)
def test_a_member_that_has_left_is_not_joined_again(box, demo, meanwhile):
    def reload(roots):
        table = hook_table(inboxes=["bot@*"], command=["true"], join=True)
        box.config.write_text(f'roots = ["{roots}"]\n{table}')
        if daemon:
            earlier = len(daemon.logs("reloaded"))
            daemon.send_signal(signal.SIGHUP)
            daemon.logged("reloaded", earlier + 1)

    daemon = None
    reload(box.root)
    (daemon := box.start("run", "--config", box.config)).logged("joined")
    inboxd.leave_team("bot@demo")
    if meanwhile.startswith("the root moves"):
        box.root.symlink_to(box.root.rename(box.home / "moved"))
    elif meanwhile != "a reload":
        reload(box.home / "elsewhere")
    if not meanwhile.endswith("no reload"):
        reload(box.root)
    inboxd.create_team("second", "lead")
    assert daemon.logged("joined", 2)["team"] == "second"
    assert "bot" not in inboxd.show_team("demo").members


def test_an_event_knows_its_address_its_thread_and_whether_it_is_a_request(box, demo):
    first = send()
    answer = inboxd.reply(first, "yes")
    request = inboxd.send("worker@demo", sender="lead", type="shutdown_request")[0]
    with pytest.raises(inboxd.TimedOutError):
        inboxd.ask("worker@demo", "?", sender="lead", timeout=0)
    assert (first.address, answer.address) == ("worker@demo", "lead@demo")
    assert first.thread == answer.thread == first.extra["msg_id"] != request.thread
    assert [each.is_request for each in inboxd.log("worker@demo")] == [False, True, True]


def test_the_settings_give_another_call_the_same_folders(box, monkeypatch):
    box.config.write_text('roots = ["teams"]\nmax_text_bytes = "1 KiB"')
    settings = inboxd.settings(config=box.config)
    assert (settings.roots, settings.limits.max_text_bytes) == ((f"{box.home}/teams",), 1024)
    monkeypatch.setenv("INBOXD_ROOT", "other"), monkeypatch.setenv("INBOXD_STATE_DIR", "other")
    assert inboxd.settings(**settings.where) == settings
