"""Retries, dead deliveries, crashes, concurrency and the rate limit."""

import shutil
import threading
import time

import pytest

import inboxd
from inboxd.engine import runner
from inboxd.values.subscription import Subscription
from lab import soak
from lab.sandbox import wait_for
from support import entry, script, send, texts, waiting, watching


def fail_on(text, error=None):
    def handler(event):
        if event.text == text:
            raise error or RuntimeError(f"cannot handle {event.text}")

    return handler


def test_the_default_is_eight_attempts_a_second_apart_and_doubling_up_to_a_cap():
    default = Subscription()
    assert (default.attempts, default.timeout, default.concurrency) == (8, None, 8)
    for attempt, least in ((1, 1), (2, 2), (7, 64)):
        delays = {default.delay_after(attempt) for _ in range(20)}
        assert len(delays) > 1
        assert least <= min(delays) <= max(delays) <= least * 1.1
    assert default.delay_after(5000) == 300


def test_a_failing_delivery_is_retried_then_dead_and_the_next_goes_ahead(box, demo, logs):
    bad, _ = send("secret"), send("good")
    with watching(handler=fail_on("secret"), mark_read=True, attempts=3, backoff=0.01) as seen:
        seen.until("good")
        assert waiting()[1] == 1
        assert texts(inboxd.log(dead=True)) == ["secret"]
    assert [(e.text, e.attempt) for e in seen] == [*(("secret", n) for n in (1, 2, 3)), ("good", 1)]
    assert box.flags() == [False, True]
    assert [line["attempt"] for line in logs("delivery_failed")] == [1, 2]
    assert logs("delivery_dead")[0]["id"] == bad.id
    assert "secret" not in str(logs("delivery_failed") + logs("delivery_dead"))


def test_a_delivery_that_waits_for_a_retry_holds_up_only_its_own_inbox(demo):
    bad, _ = send("bad"), send("behind")
    with watching("*@demo", fail_on("bad"), concurrency=1, backoff=3600) as seen:
        seen.wait(1)
        send("elsewhere", to="other@demo")
        assert seen.until("elsewhere") == ["bad", "elsewhere"]
        inboxd.drop(bad)
        assert seen.until("behind") == ["bad", "elsewhere", "behind"]


def test_handlers_run_up_to_the_concurrency_and_one_an_inbox(box):
    for member in "abcde":
        box.put([entry("1"), entry("2")], member)
    release = threading.Event()
    with watching("*@demo", lambda _: release.wait(40), concurrency=3) as seen:
        seen.wait(3)
        inboxd.status()
        assert (len({event.member for event in seen}), texts(seen)) == (3, ["1"] * 3)
        release.set()
        seen.wait(10)


def test_reject_is_dead_at_once(demo):
    send("bad"), send("good")
    with watching(handler=fail_on("bad", inboxd.Reject("never")), name="n") as seen:
        assert seen.until("good") == ["bad", "good"]
    assert waiting() == (0, 1)


def test_retry_chooses_its_own_delay(demo):
    started = []

    def handler(event):
        started.append(time.time())
        if event.attempt == 1:
            raise inboxd.Retry(after=0.3)

    send()
    with watching(handler=handler, backoff=3600):
        wait_for(lambda: len(started) == 2)
    assert started[1] - started[0] >= 0.3


def test_a_reply_to_a_team_that_is_gone_is_not_retried(box, demo):
    def handler(event):
        shutil.rmtree(box.root / "demo")
        inboxd.reply(event, "too late")

    send()
    with watching(handler=handler, name="n") as seen:
        wait_for(lambda: waiting() == (0, 1))
    assert (len(seen), list(box.root.iterdir())) == (1, [])


def test_a_hooks_reply_to_a_team_that_is_gone_is_not_retried(box, demo):
    send()
    hook = f'rm -r {box.root}/demo; inboxd reply "$INBOXD_ID" late'
    result = box.run("watch", "worker@demo", "--once", "--exec", hook, code=1)
    assert "delivery_dead" in result.stderr
    assert "delivery_failed" not in result.stderr


def test_a_running_daemon_notices_retry_even_once_the_entry_has_gone(box, demo):
    sent = send()
    daemon = box.start("watch", "--name", "n", "--attempts", "1", "--exec", "test -e mended")
    daemon.logged("delivery_dead")
    box.put([])
    (box.home / "mended").touch()
    assert box.json("retry", sent.id[:6]) == [{"id": sent.id, "subscription": "n"}]
    assert daemon.logged("delivered")["id"] == sent.id


def test_retry_and_drop_choose_by_name_or_all(box, demo):
    sent = send()
    for name in "ab":
        box.run("watch", "--once", "--name", name, "--exec", "exit 65", code=1)
    result = box.run("retry", "--name", "a")
    assert result.stdout == f"Queued {sent.id} for a\n"
    assert "a is not running" in result.stderr
    assert waiting() == (1, 1)
    assert inboxd.drop(all=True) == [(sent.id, "a"), (sent.id, "b")]
    assert (waiting(), box.flags()) == ((0, 0), [False])
    assert box.json("watch", "--once", "--name", "a") == []
    box.run("retry", code=2)
    box.run("retry", "--name", "c", code=3)


def test_dropping_a_removed_hook_queues_nothing_more_for_it(box, demo):
    box.run("watch", "--once", "--name", "removed")
    send("one")
    assert len(inboxd.drop(name="removed")) == 1
    send("two")
    assert inboxd.status().subscriptions == []


def test_once_runs_the_retries_before_it_exits(box, demo):
    send()
    hook = 'test "$INBOXD_ATTEMPT" = 3'
    box.run("watch", "worker@demo", "--once", "--mark-read", "--backoff", "0.01", "--exec", hook)
    assert box.flags() == [True]


def test_a_long_handler_is_logged_as_still_running(demo, logs, monkeypatch):
    monkeypatch.setattr(runner, "STILL_RUNNING_EVERY", 0.05)
    sent = send()
    with watching(handler=lambda _: wait_for(lambda: logs("still_running"))):
        wait_for(lambda: logs("delivered"))
    assert logs("still_running")[0]["id"] == sent.id


def test_after_a_kill_exactly_the_unfinished_mail_is_delivered(box, demo):
    for text in "12345":
        send(text)
    hook = """grep -q '"text": "2"' && kill -9 $PPID; true"""
    options = "watch", "worker@demo", "--name", "n", "--mark-read", "--once"
    box.run(*options, "--exec", hook, code=-9)
    after = box.json(*options)
    assert [(e["text"], e["attempt"]) for e in after] == [("2", 2), ("3", 1), ("4", 1), ("5", 1)]
    assert box.flags() == [True] * 5


def test_a_crash_before_the_flag_sets_it_without_running_the_handler_again(box, demo):
    send()
    lock = box.inbox().with_suffix(".json.lock")
    lock.touch()
    options = "watch", "worker@demo", "--name", "n", "--mark-read"
    consumer = box.start(*options)
    consumer.logged("delivered")
    consumer.kill()
    lock.unlink()
    assert box.flags() == [False]
    assert box.json(*options, "--once") == []
    assert box.flags() == [True]


@pytest.mark.parametrize("trouble", ["damaged", "moved away"])
def test_an_inbox_that_is_unreadable_at_a_restart_causes_no_repeats(box, trouble):
    first = entry("first")
    box.put([first])
    assert texts(box.json("watch", "--once", "--name", "n")) == ["first"]
    if trouble == "damaged":
        box.put(b"[{", age=60)
    else:
        (box.root / "demo").rename(box.home / "away")
    watcher = box.start("watch", "--name", "n", "--json")
    if trouble == "damaged":
        box.put([first])
    else:
        (box.home / "away").rename(box.root / "demo")
    wait_for(lambda: inboxd.status().inboxes)
    send("second")
    assert wait_for(watcher.texts) == ["second"]


def test_a_message_that_kills_the_process_dies_and_spares_its_neighbour(box, demo):
    send("poison"), send("next"), send("innocent", to="other@demo")
    hook = """
        case $(cat) in
            *poison*) sleep 0.1; kill -9 $PPID ;;
            *innocent*) sleep 0.5 ;;
        esac
    """
    options = "watch", "*@demo", "--name", "n", "--mark-read", "--once", "--attempts", "4"
    for _ in range(4):
        box.run(*options, "--exec", hook, code=-9)
    assert "the process died" in box.run(*options, "--exec", hook, code=1).stderr
    assert texts(inboxd.log(dead=True)) == ["poison"]
    assert (box.flags(), box.flags("other")) == ([False, True], [True])


def test_kills_at_random_moments_lose_nothing_and_keep_order(box):
    result = soak.kills(box, 8, seed=1)
    assert soak.failures(result) == {}
    assert result["sent"] > 0


_DIES_ON_POISON = """
import anyio, inboxd, os, sys
attempts = int(sys.argv[2])

async def batches():
    async with inboxd.listen("*@demo", name="n", attempts=attempts) as inbox:
        while inboxd.status().subscriptions[0].pending:
            batch = await anext(inbox.batches())
            if any(event.text == "poison" for event in batch):
                os._exit(9)
            await inbox.ack(*batch)

async def handlers(names):
    poller = inboxd.Poller()
    async def handle(event):
        await anyio.sleep(0.2 if event.text == "poison" else 0.4)
        if event.text == "poison":
            os._exit(9)
    for name in names:
        poller.on_message(f"{name}@demo", name=name, mark_read=True, attempts=attempts)(handle)
    async with poller.running():
        while any(row.pending for row in (await inboxd.astatus()).subscriptions):
            await anyio.sleep(0.05)

way = sys.argv[1]
anyio.run(batches) if way == "batches" else anyio.run(handlers, way.split())
"""


@pytest.mark.parametrize("attempts", [1, 2, 4])
@pytest.mark.parametrize("way", ["batches", "*", "worker other"])
def test_of_those_that_die_with_the_process_only_the_guilty_one_is_dead(box, demo, way, attempts):
    for text in ("a", "b", "poison", "c") if way == "batches" else ("poison",):
        send(text)
    send("d", to="other@demo"), send("e", to="other@demo")
    crashes = 0
    while (code := box.python(_DIES_ON_POISON, way, attempts).popen.wait(60)) == 9:
        crashes += 1
    assert (code, crashes) == (0, max(attempts, 3))
    assert texts(inboxd.log(dead=True)) == texts(inboxd.read("*@demo", peek=True)) == ["poison"]


def test_a_stray_exception_in_a_built_in_handler_is_a_failed_attempt(box, demo):
    script(box, "bin/tmux", "true")
    sent, path = send(), {"PATH": f"{box.home}/bin:{box.env['PATH']}"}
    options = "--name", "n", "--tmux", "pane", "--attempts", "2", "--backoff", "0"
    daemon = box.start("watch", *options, env=path)
    assert daemon.logged("delivery_dead")["cause"].startswith("ValueError at tmux.py")
    assert len(inboxd.why(sent).deliveries[0].attempts) == 2
    assert daemon.stop() == 0


def test_a_command_that_times_out_is_warned_first_and_its_output_is_kept(box, demo):
    sent, hook = send(), "trap 'echo warned; exit' TERM; echo began; sleep 600 & wait"
    box.run(
        "watch", "--once", "--name", "n", "--timeout", 1, "--attempts", 1, "--exec", hook, code=1
    )
    (attempt,) = inboxd.why(sent).deliveries[0].attempts
    assert (attempt.reason, attempt.output) == ("timed out after 1 s", "began\nwarned\n")
