"""Backlogs, lock holds, idle cost, and a long run."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import anyio

import inboxd
from inboxd.mailbox.lock import DirectoryLock
from lab.bench.measure import Row, append, cpu_seconds, entries, ms
from lab.sandbox import Sandbox, scratch, wait_for

_HOOK = '[[hook]]\nname = "bench"\ninboxes = ["*@*"]\ncommand = ["true"]\nmark_read = true\n'


def _consume(count: int) -> float:
    """From the start of a durable consumer until every flag is written."""
    with scratch() as box:
        box.put(entries(count))
        poller, left = inboxd.Poller(), count

        async def main() -> None:
            done = anyio.Event()

            @poller.on_message("worker@demo", name="bench", mark_read=True)
            async def handle(_: inboxd.Event) -> None:
                nonlocal left
                if not (left := left - 1):
                    done.set()

            async with poller.running():
                await done.wait()

        started = time.monotonic()
        anyio.run(main)
        took = time.monotonic() - started
        assert all(box.flags())
        return took


def _parse_and_rewrite() -> float:
    with scratch() as box:
        path, started = box.put(entries(10_000)), time.monotonic()
        box.put([entry | {"read": True} for entry in json.loads(path.read_bytes())])
        return time.monotonic() - started


def backlog() -> Iterator[Row]:
    baseline = median(_parse_and_rewrite() for _ in range(5))
    small, large = (median(_consume(count) for _ in range(3)) for count in (1000, 10_000))
    yield Row(
        "consume a backlog of 10,000",
        ms(large),
        f"one parse and rewrite {ms(baseline)}",
        f"{large / baseline:.0f}x (40x)",
        large / baseline <= 40,
    )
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
        "consuming": lambda: _consume(10_000),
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


def _mebibytes(pid: int) -> float:
    return (
        int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    )


def idle() -> Iterator[Row]:
    for count in (1, 1000, 10_000):
        with scratch() as box:
            for number in range(count):
                box.put(entries(5, read=True), f"m{number % 10}", f"team{number // 10}")
            box.config.write_text(_HOOK)
            pid = box.start("run", "--config", box.config).pid
            time.sleep(15)  # until the files are old enough to be left alone
            before = cpu_seconds(pid)
            time.sleep(30)
            share, memory = (cpu_seconds(pid) - before) / 30, _mebibytes(pid)
        row = Row(f"idle, {count:,} inboxes", f"{share:.2%} of a core, {memory:.0f} MiB")
        met = share <= 0.01 and memory <= 70
        yield row._replace(target="1%, 70 MiB", met=met) if count == 1000 else row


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
            samples.append((_mebibytes(pid), len(os.listdir(f"/proc/{pid}/fd"))))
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
