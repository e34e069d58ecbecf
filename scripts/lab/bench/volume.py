"""Backlogs, lock holds, idle cost, and a long run."""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import anyio

import inboxd
from inboxd.mailbox.lock import DirectoryLock
from lab.bench.measure import Row, append, entries, idle_shares, mebibytes, ms
from lab.sandbox import INBOXD, Process, Sandbox, scratch, wait_for

_HOOK = '[[hook]]\nname = "bench"\ninboxes = ["*@*"]\ncommand = ["true"]\nmark_read = true\n'
_PLAIN_LOOP = "import sys, watchfiles\nfor _ in watchfiles.watch(sys.argv[1]): pass"


class _Consumed(NamedTuple):
    seconds: float
    megabytes: float  # written, to the journal and the inbox


def _bytes_written() -> int:
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def _consume(count: int, batch: int | None = None, is_async: bool = True) -> _Consumed:
    """From the start of a durable consumer until every flag is written."""
    with scratch() as box:
        box.put(entries(count))
        poller, left, done = inboxd.Poller(), count, threading.Event()

        def handle(mail: Any) -> None:
            nonlocal left
            if not (left := left - (len(mail) if batch else 1)):
                done.set()

        async def handle_async(mail: Any) -> None:
            handle(mail)

        async def main() -> None:
            async with poller.running():
                await anyio.to_thread.run_sync(done.wait)

        subscribe = poller.on_message("worker@demo", name="bench", mark_read=True, batch=batch)
        subscribe(handle_async if is_async else handle)
        written, started = _bytes_written(), time.monotonic()
        anyio.run(main)
        took = time.monotonic() - started
        assert all(box.flags())
        return _Consumed(took, (_bytes_written() - written) / 1e6)


def _parse_and_rewrite() -> float:
    with scratch() as box:
        path, started = box.put(entries(10_000)), time.monotonic()
        box.put([entry | {"read": True} for entry in json.loads(path.read_bytes())])
        return time.monotonic() - started


def backlog() -> Iterator[Row]:
    ways = {
        "consume a backlog of 10,000": (partial(_consume, 10_000), 15),
        "the same, with a plain `def`": (partial(_consume, 10_000, is_async=False), 15),
        "the same, with `batch=100`": (partial(_consume, 10_000, batch=100), 10),
    }
    for what, (consume, target) in ways.items():
        # They take turns, since the machine's speed drifts.
        baselines, results = zip(
            *((_parse_and_rewrite(), consume()) for _ in range(5)), strict=True
        )
        baseline, (took, megabytes) = median(baselines), map(median, zip(*results, strict=True))
        yield Row(
            what, f"{ms(took)}, {megabytes:.0f} MB written",
            f"one parse and rewrite {ms(baseline)}",
            f"{took / baseline:.1f}x ({target}x)", took / baseline <= target,
        )  # fmt: skip
    small, large = (median(_consume(count).seconds for _ in range(3)) for count in (1000, 10_000))
    yield Row(
        "ten times the backlog", ms(large), f"1,000 take {ms(small)}",
        f"{large / small:.1f}x (15x)", large / small <= 15,
    )  # fmt: skip


def locks() -> Iterator[Row]:
    """Times every hold by wrapping the lock's two primitives."""
    holds: list[float] = []
    acquire, release = DirectoryLock.try_acquire, DirectoryLock.release

    def timed_acquire(lock: DirectoryLock) -> bool:
        started = time.monotonic()
        if taken := acquire(lock):
            holds.append(-started)
        return taken

    def timed_release(lock: DirectoryLock) -> None:
        release(lock)
        holds[-1] += time.monotonic()

    def send_in_a_loop() -> float:
        with scratch() as box:
            box.put(entries(10_000))
            started = time.monotonic()
            for _ in range(50):
                inboxd.send("worker@demo", "hello", sender="lead")
            return time.monotonic() - started

    def compact() -> float:
        with scratch() as box:
            box.put(entries(10_000, read=True))
            started = time.monotonic()
            inboxd.compact("worker@demo")
            return time.monotonic() - started

    works = {
        "consuming": lambda: _consume(10_000).seconds,
        "sending": send_in_a_loop,
        "compacting": compact,
    }
    setattr(DirectoryLock, "try_acquire", timed_acquire)  # noqa: B010
    setattr(DirectoryLock, "release", timed_release)  # noqa: B010
    try:
        for name, work in works.items():
            holds.clear()
            took = work()
            share = sum(holds) / took
            yield Row(
                f"lock held while {name} 5 MB", f"{ms(max(holds))} at most, {share:.0%} in all",
                "", "50 ms, 25%", max(holds) <= 0.05 and share <= 0.25,
            )  # fmt: skip
    finally:
        setattr(DirectoryLock, "try_acquire", acquire)  # noqa: B010
        setattr(DirectoryLock, "release", release)  # noqa: B010


def _launch(box: Sandbox) -> tuple[Process, int]:
    """The launch, and its host's id. That costs the same with any agent, so this one sleeps."""
    host = f'{INBOXD} mcp --agent claude --brief "$(dirname "${{1#*=}}")"'
    (agent := box.home / "claude").write_text(
        f'#!/bin/sh\n[ "$1" = --version ] || sleep 60 | {host}'
    )
    agent.chmod(0o755)
    path = {"PATH": f"{box.home}:{box.env['PATH']}"}
    launch = box.spawn(INBOXD, "launch", "claude", "--as", "m0@team0", env=path)
    wait_for(lambda: inboxd.status("m0@team0").inboxes[0].agent, every=0.5)
    return launch, inboxd.status("m0@team0").subscriptions[0].pid or 0


def idle() -> Iterator[Row]:
    for count in (10, 1000, 10_000):
        with scratch() as box:
            for number in range(count):
                box.put(entries(5, read=True), f"m{number % 10}", f"team{number // 10}")
            box.config.write_text(_HOOK)
            if count == 10:
                ours, pid = _launch(box)
            else:
                pid = (ours := box.start("run", "--config", box.config)).pid
            plain = box.spawn(sys.executable, "-c", _PLAIN_LOOP, box.root)
            share, baseline = idle_shares(pid, plain.pid)
            memory, ratio = mebibytes(pid), share / baseline
            ours.kill_with_its_children()
        what, target, met = {
            10: ("an agent's host", f"{ratio:.1f}x (3x)", ratio <= 3),
            1000: ("1,000 inboxes", f"{ratio:.1f}x (4x); 70 MiB", ratio <= 4 and memory <= 70),
            10_000: ("10,000 inboxes", "1.5%", share < 0.015),
        }[count]
        used = f"{share:.2%} of a core, {memory:.0f} MiB"
        yield Row(f"idle, {what}", used, f"plain watchfiles {baseline:.2%}", target, met)


def _send_and_wait(box: Sandbox, members: list[str]) -> None:
    for member in members:
        append(box.inbox(member), 100)
    wait_for(lambda: all(all(box.flags(member)) for member in members), every=0.05)


def endurance() -> Iterator[Row]:
    members, samples = [f"m{number}" for number in range(10)], []
    with scratch() as box:
        inboxd.create_team("demo", "lead", members)
        box.config.write_text("compact_after = 500\n" + _HOOK)
        pid = box.start("run", "--config", box.config).pid
        for _ in range(10):
            for _ in range(10):
                _send_and_wait(box, members)
            time.sleep(1)
            samples.append((mebibytes(pid), len(os.listdir(f"/proc/{pid}/fd"))))
    # Three samples each, since a sample may fall just before or just after a compaction.
    warm, warm_fds = map(median, zip(*samples[1:4], strict=True))
    last, last_fds = map(median, zip(*samples[-3:], strict=True))
    yield Row(
        "100,000 messages through a hook, compacting",
        f"MiB at each 10,000: {' '.join(f'{size:.0f}' for size, _ in samples)}",
        f"around 30,000: {warm:.1f} MiB, {warm_fds} descriptors",
        f"around 90,000: {last:.1f} MiB (within 5%), {last_fds} descriptors (no more)",
        last <= warm * 1.05 and last_fds <= warm_fds,
    )
