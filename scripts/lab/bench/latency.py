"""From a write to a callback."""

import random
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median

import anyio

import inboxd
from inboxd.engine.detect.watcher import FLOWING_FOR
from lab.bench.measure import Row, append, entries, median_and_p99, ms, read_line, talking
from lab.sandbox import Sandbox, scratch


def _latencies(
    kinds: list[str], samples: int, stock: int = 0, gap: float = 0.02
) -> list[list[float]]:
    """For each kind of receiver. They listen at once, and the first write is not counted."""
    with scratch() as box, ExitStack() as stack:
        path = box.put(entries(stock, read=True))
        outputs = [
            stack.enter_context(talking(sys.executable, "-m", "lab.bench.receivers", kind, path))
            for kind in kinds
        ]
        for output in outputs:
            read_line(output)
        time.sleep(0.5)  # watchfiles gives no sign that it has begun
        rounds = []
        for _ in range(samples + 1):
            written = append(path)
            rounds.append([float(read_line(output)) - written for output in outputs])
            time.sleep(gap + random.uniform(0, 0.05))
        return [list(column) for column in zip(*rounds[1:], strict=True)]


def flowing() -> Iterator[Row]:
    floor, plain, observer, consumer = (
        _latencies([kind], 200)[0] for kind in ("floor", "plain", "observer", "consumer")
    )
    ratio = median(plain) / median(observer)
    yield Row(
        "write to observer, mail flowing",
        median_and_p99(observer),
        f"plain watchfiles {ms(median(plain))}; bare inotify {ms(median(floor))}",
        f"{ratio:.0f}x as fast (12x); {median(observer) / median(floor):.1f}x the floor",
        ratio >= 12,
    )
    yield Row("write to consumer, mail flowing", median_and_p99(consumer))


def quiet() -> Iterator[Row]:
    plain, observer = map(median, _latencies(["plain", "observer"], 21, gap=FLOWING_FOR + 1))
    yield Row(
        "first message after a quiet",
        ms(observer),
        f"plain watchfiles {ms(plain)}",
        f"{plain / observer:.1f}x as fast (1.5x)",
        plain / observer >= 1.5,
    )


def large() -> Iterator[Row]:
    floor, observer, consumer = (
        _latencies([kind], 100, 10_000, gap=0.1)[0] for kind in ("floor", "observer", "consumer")
    )
    share = median(observer) / median(floor)
    yield Row(
        "write to observer, inbox of 10,000",
        median_and_p99(observer),
        f"bare inotify and a parse {ms(median(floor))}",
        f"{share:.2f} of it (0.5)",
        share <= 0.5,
    )
    yield Row("write to consumer, inbox of 10,000", median_and_p99(consumer))


async def _flag_and_stop(box: Sandbox) -> tuple[float, float]:
    """The longest wait for a flag among a few messages in a row, and the time to stop."""
    poller, handled, waits = inboxd.Poller(), [], []

    @poller.on_message("worker@demo", name="bench", mark_read=True)
    async def handle(_: inboxd.Event) -> None:
        handled.append(time.monotonic())

    async with anyio.create_task_group() as group:
        await group.start(poller.run)
        for _ in range(3):
            await inboxd.asend("worker@demo", "hello", sender="lead")
            while not all(box.flags()):
                await anyio.sleep(0.002)
            waits.append(time.monotonic() - handled[-1])
        await anyio.sleep(random.uniform(0, 0.5))
        cancelled = time.monotonic()
        group.cancel_scope.cancel()
    return max(waits), time.monotonic() - cancelled


def endings() -> Iterator[Row]:
    with scratch() as box:
        box.put([])
        flag, stop = map(
            max, zip(*(anyio.run(_flag_and_stop, box) for _ in range(20)), strict=True)
        )
    yield Row("a handler's success to its flag", f"{ms(flag)} at most", "", "250 ms", flag <= 0.25)
    yield Row("cancelling an idle poller", f"{ms(stop)} at most", "", "200 ms", stop <= 0.2)
