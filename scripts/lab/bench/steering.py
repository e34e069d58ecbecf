"""Urgent mail behind a long queue, and the idle cost of later mail."""

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from statistics import median

import inboxd
from inboxd.values.times import format_timestamp
from lab.bench.measure import Row, append, entries, idle_shares, ms, read_line, talking
from lab.sandbox import INBOXD, Sandbox, scratch, wait_for

_WAITING = 10_000
_SAMPLES = 21
# The first ordinary message fails and waits an hour for its retry, so the rest wait behind it.
_HOOK = "read -r event; case $event in *urgent*) echo;; *) exit 1;; esac"


def _ways(box: Sandbox, member: str) -> dict[str, Callable[[], float]]:
    """Each sends an urgent message, and returns the moment from which it is timed."""

    def by_call() -> float:
        started = time.monotonic()
        inboxd.send(f"{member}@demo", "Stop", sender="lead", priority="urgent")
        return started

    def by_command() -> float:
        argv = [INBOXD, "send", f"{member}@demo", "Stop", "--as", "lead", "--urgent"]
        started = time.monotonic()
        subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
        return started

    return {
        "`inboxd send --urgent`": by_command,
        "`inboxd.send()`": by_call,
        "another program's write": lambda: append(box.inbox(member), priority="urgent"),
    }


def urgent() -> Iterator[Row]:
    with scratch() as box, ExitStack() as stack:
        hooks, times = {}, dict[tuple[str, str], list[float]]()
        for member, count in (("empty", 0), ("long", _WAITING)):
            box.put(entries(count), member)
            options = "--mark-read", "--name", member, "--backoff", "1h", "--exec", _HOOK
            hooks[member] = stack.enter_context(
                talking(INBOXD, "watch", f"{member}@demo", *options, stderr=subprocess.DEVNULL)
            )
        wait_for(lambda: [each.state for each in inboxd.status().inboxes] == ["idle", "retrying"])
        for _ in range(_SAMPLES):
            for member, hook in hooks.items():
                for way, send in _ways(box, member).items():
                    started = send()
                    read_line(hook)
                    times.setdefault((way, member), []).append(time.monotonic() - started)
                    time.sleep(0.5)  # until its flag is written
    for way in _ways(box, ""):
        empty, long = (median(times[way, member]) for member in hooks)
        yield Row(
            f"urgent mail to a hook, 10,000 waiting, from {way}", ms(long),
            f"an empty inbox {ms(empty)}", f"{long / empty:.1f}x (2x)", long / empty <= 2,
        )  # fmt: skip


def later() -> Iterator[Row]:
    with scratch() as box:
        now, pids = time.time(), []
        times = ({"not_before": format_timestamp(now + 3600 + n)} for n in range(_WAITING))
        mail = [each | keys for each, keys in zip(entries(_WAITING), times, strict=True)]
        for team, content in (("later", mail), ("empty", [])):
            box.put(content, team=team)
            state = {"INBOXD_STATE_DIR": str(box.home / team)}
            pids.append(box.start("watch", f"worker@{team}", "--mark-read", env=state).pid)
        ours, baseline = idle_shares(*pids)
    yield Row(
        "idle, 10,000 later messages", f"{ours:.2%} of a core", f"an empty inbox {baseline:.2%}",
        f"{ours / baseline:.1f}x (1.2x)", ours <= 1.2 * baseline,
    )  # fmt: skip
