"""Mail counts as had when it is handed over. Until then it can be unsent, and it expires."""

import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import anyio
import anyio.lowlevel
import pytest

import inboxd
from inboxd.engine import runner, schedule
from inboxd.engine.core import Core
from inboxd.journal import Journal
from inboxd.journal.store import revoking
from inboxd.runtime import cancel
from inboxd.values.times import format_timestamp
from lab.sandbox import wait_for, whole_lines
from support import entry, hook_table, running, send, texts, waiting, watching
from support.launched import Launched, explanation


@pytest.fixture
def large_windows(monkeypatch):
    """So that windows grow however busy the machine is."""
    monkeypatch.setattr(schedule, "WINDOW_SECONDS", 3600)
    monkeypatch.setattr(schedule, "COMMIT_AFTER", 3600)
    monkeypatch.setattr(schedule, "LAPSES_AFTER", 3600)


def fill(box, count, **keys):
    box.put([entry(str(number), **keys) for number in range(count)])
    return inboxd.read("worker@demo", peek=True)


def too_late(events):
    """Unsend them all, and return the texts of those that a consumer has had."""
    try:
        inboxd.unsend(*events)
    except inboxd.TooLateError as error:
        return [
            e.text for e, result in zip(events, error.results, strict=True) if not result.unsent
        ]
    return []


def run_until(text, kind, how, **options):
    """Run a consumer, and end it while it has the message with this text. Returns what it had."""
    poller, seen, has_come, stop = inboxd.Poller(), [], threading.Event(), threading.Event()

    def handle(mail):
        seen.extend(texts(mail if options.get("batch") else [mail]))
        if text in seen:
            has_come.set()
            stop.wait()

    async def handle_async(mail):
        await anyio.to_thread.run_sync(handle, mail)

    async def main():
        with anyio.CancelScope() as scope:
            async with poller.running():
                await anyio.to_thread.run_sync(has_come.wait)
                if how == "cancelled":
                    scope.cancel()
                else:
                    poller._running.stop()
                stop.set()

    subscribe = poller.on_message("worker@demo", mark_read=True, **options)
    subscribe(handle if kind == "def" else handle_async)
    anyio.run(main)
    return seen


@pytest.mark.parametrize("how", ["stopped", "cancelled"])
@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize(
    "options", [{"name": "n"}, {}, {"timeout": 60}, {"reply": True}, {"batch": 4}], ids=str
)
def test_after_a_stop_in_a_backlog_only_what_the_handler_saw_is_had(
    box, demo, large_windows, how, kind, options
):
    mail = fill(box, 30)
    seen = run_until("18", kind, how, **options)
    assert too_late(mail[16:23]) == seen[16:23]
    assert len(seen) < 30


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_after_a_stop_in_a_backlog_the_rest_expires(box, demo, large_windows, monkeypatch, kind):
    fill(box, 30, expires_at=format_timestamp(time.time() + 3600))
    seen, real_time = run_until("18", kind, "stopped", name="n"), time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + 7200)
    with watching(name="n", mark_read=True) as later:
        send("fresh")
        assert (len(seen), later.until("fresh")) == (19, ["fresh"])


_KILLED = """
import anyio, inboxd, os
from inboxd.engine import schedule
schedule.WINDOW_SECONDS = schedule.COMMIT_AFTER = schedule.LAPSES_AFTER = 3600
poller = inboxd.Poller()
poller.on_message("worker@demo", name="n", mark_read=True)(
    lambda event: event.text == "18" and os.kill(os.getpid(), 9)
)
anyio.run(poller.run)
"""


def test_after_a_kill_in_a_backlog_only_what_was_begun_outlives_its_expiry(box, demo, monkeypatch):
    fill(box, 30, expires_at=format_timestamp(time.time() + 3600))
    assert box.python(_KILLED).popen.wait(40) == -9
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + 7200)
    with watching(name="n", mark_read=True) as later:
        send("fresh")
        assert later.until("fresh") == ["18", "fresh"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_only_the_mail_of_a_running_command_is_had_at_a_stop_a_reload_or_a_kill(box, demo, how):
    line = "cat >>got; until [ -e go ]; do sleep 0.02; done"
    box.config.write_text(hook_table(command=["sh", "-c", line], input="text", mark_read=True))
    mail, service = fill(box, 3), box.start("run", "--config", box.config)
    wait_for(lambda: whole_lines(Path("got")))
    box.config.write_text("")
    service.send_signal(how)
    if how != signal.SIGKILL:
        service.logged("reloaded" if how == signal.SIGHUP else "stopping")
    Path("go").touch()
    assert (too_late(mail), whole_lines(Path("got"))) == (["0"], ["0"])


def test_unsend_waits_to_hear_how_far_a_window_got(box, demo, large_windows, monkeypatch):
    mail, go_on, try_once = fill(box, 30), threading.Event(), revoking._try_to_unsend
    monkeypatch.setattr(revoking, "IN_DOUBT_FOR", 3600)

    def try_and_go_on(*arguments):
        result = try_once(*arguments)
        go_on.set()
        return result

    def handle(event):
        if event.text == "18" and go_on.wait():
            raise inboxd.Retry(after=600)

    monkeypatch.setattr(revoking, "_try_to_unsend", try_and_go_on)
    with watching(handler=handle, mark_read=True) as seen:
        seen.until("18")
        assert too_late([mail[19]]) == []


def test_an_observer_passes_over_what_was_unsent_from_its_window(box, demo, large_windows):
    def handle(event):
        if (event.text, event.attempt) == ("18", 1):
            inboxd.unsend(*mail[18:20])
            raise inboxd.Retry(after=0)

    mail = fill(box, 30)
    with watching(handler=handle) as seen:
        assert seen.until("29")[18:20] == ["18", "20"]


@contextmanager
def behind_a_blocked_loop(**options):
    """Yields a message that is claimed while a callback blocks the event loop, and never comes."""
    poller, seen, go_on = inboxd.Poller(), [], threading.Event()

    @poller.on_message("worker@demo", "other@demo", mark_read=True, **options)
    async def handle(mail):
        seen.extend(mail if options.get("batch") else [mail])
        go_on.wait()

    sent = inboxd.send("*@demo", "oops", sender="lead", expires="1h")
    inboxd.send("*@demo", "fine", sender="lead")
    with ThreadPoolExecutor() as pool:
        done = pool.submit(serve, poller, lambda: go_on.is_set() and waiting() == (0, 0))
        try:
            wait_for(lambda: seen)
            (claimed,) = (each for each in sent if each.id != seen[0].id)
            assert inboxd.why(claimed).deliveries[0].state == "running"
            yield claimed
        finally:
            go_on.set()
        done.result()
    assert sorted(texts(seen)) == ["fine", "fine", "oops"]


@pytest.mark.parametrize("fate", ["unsent", "erased", "expired"])
@pytest.mark.parametrize("options", [{}, {"batch": 2}], ids=str)
def test_mail_that_is_claimed_behind_a_blocked_event_loop_is_not_had(
    demo, monkeypatch, large_windows, fate, options
):
    real_time = time.time
    monkeypatch.setattr(Journal, "quickly", lambda journal: journal)  # so no write needs a thread
    monkeypatch.setattr(runner, "LAPSES_AFTER", 3600)
    with behind_a_blocked_loop(**options) as claimed:
        if fate == "expired":
            monkeypatch.setattr(time, "time", lambda: real_time() + 7200)
        else:
            inboxd.unsend(claimed, erase=fate == "erased")


def test_a_handover_that_was_held_up_gives_no_erased_mail_and_starves_none(demo, monkeypatch):
    erased, _, record = send("oops"), send("fine"), Core.record_handover

    def record_and_be_held_up(*arguments, **keywords):
        is_recorded = record(*arguments, **keywords)
        if inboxd.show(erased.id).text:
            with pytest.raises(inboxd.TooLateError):
                inboxd.unsend(erased, erase=True)
        return is_recorded

    monkeypatch.setattr(Core, "record_handover", record_and_be_held_up)
    monkeypatch.setattr(runner, "LAPSES_AFTER", 0)
    with watching(mark_read=True) as seen:
        send("last")
        assert seen.until("last") == ["fine", "last"]


def serve(poller, is_over):
    with running(poller):
        wait_for(is_over)


def test_a_window_that_has_waited_long_hands_over_no_erased_mail(box, demo, large_windows):
    mail, poller, seen = fill(box, 30), inboxd.Poller(), []

    @poller.on_message("worker@demo", mark_read=True)
    async def handle(event):
        seen.append(event.text)
        if event.text == "18":
            started = time.monotonic()
            box.run("unsend", mail[19].id, "--erase", code=1)
            schedule.LAPSES_AFTER = time.monotonic() - started  # the window is older than that

    serve(poller, lambda: "29" in seen)
    assert seen == [str(number) for number in range(30) if number != 19]


def test_mail_whose_handler_is_never_called_is_not_had(box, demo):
    box.put([entry(hops=5)])
    with watching(mark_read=True, name="n", max_hops=1) as seen:
        wait_for(lambda: waiting() == (0, 1))
    assert (too_late(inboxd.log()), seen) == ([], [])


@pytest.mark.anyio
async def test_a_listener_has_had_what_it_was_given_and_no_more(box, demo):
    mail = fill(box, 3)
    async with inboxd.listen("worker@demo", name="n") as inbox:
        await inbox.release(await anext(inbox))
    assert too_late(mail) == ["0"]


@pytest.mark.anyio
async def test_staged_mail_is_not_had_once_the_journal_is_replaced(box, demo):
    mail = fill(box, 2)
    async with inboxd.listen("worker@demo", name="n", staged=True) as inbox:
        begun, _ = await inbox.take()
        await inbox.begin(begun)
        shutil.rmtree(box.state)

        def is_claimed_again():
            return [each.state for each in inboxd.why(mail[1]).deliveries] == ["running"]

        await anyio.to_thread.run_sync(wait_for, is_claimed_again)
        assert too_late(mail) == ["0"]


def test_mail_in_a_wake_that_cannot_be_sent_is_not_had(box, demo):
    agent = Launched(box, "qwen")
    agent.messaging_socket().close()
    agent.call("SessionStart")
    event = send()
    wait_for(lambda: "cannot be woken" in explanation(event), 60)
    wait_for(lambda: not too_late([event]))  # it counts as had for the moment of each try
    assert "hello" not in str(agent.call("UserPromptSubmit"))


def test_a_long_message_that_is_unsent_leaves_no_file_for_its_agent(box, demo):
    event = Launched(box, "qwen", "--", "-p").staged("long " * 20_000)
    path = Path(inboxd.settings().text_file(event.id))
    assert (path.exists(), too_late([event])) == (True, [])
    wait_for(lambda: not path.exists())


def test_a_read_that_is_cancelled_as_it_takes_has_had_nothing(box, demo, monkeypatch):
    mail, take = fill(box, 2), Core.take_for

    def interrupt():
        cancel.CHECK.reset(tokens.pop())
        raise KeyboardInterrupt

    def take_and_be_cancelled(core, taker, most):
        taken = take(core, taker, most)
        tokens.append(cancel.CHECK.set(interrupt))
        return taken

    tokens = []
    monkeypatch.setattr(Core, "take_for", take_and_be_cancelled)
    with pytest.raises(KeyboardInterrupt):
        inboxd.read("worker@demo")
    assert too_late(mail) == []


def test_read_has_had_only_what_it_printed(box, demo):
    mail = fill(box, 3)
    box.run("read", "worker@demo", "--json", via=["sh", "-c", '"$@" >/dev/full', "sh"], code=1)
    assert too_late(mail[1:]) == []
