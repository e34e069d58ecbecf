"""Long queues, crowds of consumers, and a long history."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from statistics import median

import anyio

import inboxd
from lab.bench import dashboard
from lab.bench.measure import Row, append, cpu_seconds, entries, ms
from lab.sandbox import INBOXD, Sandbox, scratch, wait_for, whole_lines


async def _one_batch() -> None:
    async with inboxd.listen("worker@demo", name="bench") as inbox:
        await inbox.ack(*await anext(inbox.batches()))


def _time_to_take(take: Callable[[], object], count: int) -> float:
    with scratch() as box:
        box.put(entries(count))
        started = time.monotonic()
        take()
        took = time.monotonic() - started
        assert all(box.flags())
        return took


def queues() -> Iterator[Row]:
    takers: dict[str, Callable[[], object]] = {
        "inboxd.read()": lambda: inboxd.read("worker@demo"),
        "batches()": lambda: anyio.run(_one_batch),
    }
    for name, take in takers.items():
        small, large = (median(_time_to_take(take, n) for _ in range(5)) for n in (1000, 10_000))
        yield Row(
            f"`{name}` on 10,000 unread", ms(large), f"1,000 take {ms(small)}",
            f"{large / small:.1f}x (13x)", large / small <= 13,
        )  # fmt: skip


def _cpu_for_each(consumers: int) -> tuple[float, float]:
    """CPU seconds for each consumer, and the time, until 200 messages are all consumed."""
    with scratch() as box:
        box.put([])
        argv = INBOXD, "watch", "worker@demo", "--mark-read", "--json"
        crowd = [box.spawn(*argv) for _ in range(consumers)]
        for each in crowd:
            each.logged("ready")
        before, started = sum(cpu_seconds(each.pid) for each in crowd), time.monotonic()
        for _ in range(200):
            append(box.inbox())
            time.sleep(0.02)
        wait_for(lambda: all(box.flags()), 120, every=0.05)
        cpu = sum(cpu_seconds(each.pid) for each in crowd) - before
        assert sum(len(whole_lines(each.stdout)) for each in crowd) == 200
        return cpu / consumers, time.monotonic() - started


def crowd() -> Iterator[Row]:
    (few, _), (many, took) = _cpu_for_each(4), _cpu_for_each(40)
    yield Row(
        "40 consumers of one inbox, 200 messages", f"{ms(many)} of CPU each; all in {took:.0f} s",
        f"4 consumers {ms(few)} each", f"{many / few:.1f}x (1.5x)", many / few <= 1.5,
    )  # fmt: skip


def _command(box: Sandbox, *args: str) -> tuple[float, float]:
    """Its median time, and its peak memory in MiB."""
    times = []
    for _ in range(5):
        started = time.monotonic()
        process = box.spawn(sys.executable, "-c", _WITH_PEAK, *args)
        assert os.waitpid(process.pid, 0)[1] == 0, process.stderr.read_text()
        times.append(time.monotonic() - started)
    return median(times), int(process.stderr.read_text().split()[-2]) / 1024


# Its own high-water mark, since the system's account of a child starts from its parent's.
_WITH_PEAK = """
import atexit, sys
from inboxd.__main__ import main
peak = lambda: next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
atexit.register(lambda: print(peak(), file=sys.stderr))
main()
"""


def _conversations(count: int) -> list[dict[str, object]]:
    """Threads of five. Each is a request, its verdict and three more messages."""
    mail = entries(count, read=True)
    for start in range(0, count, 5):
        request, verdict, *others = mail[start : start + 5]
        for each, type_ in ((request, "shutdown_request"), (verdict, "shutdown_approved")):
            each["text"] = json.dumps({"type": type_, "requestId": request["msg_id"]})
        for each in (verdict, *others):
            each |= {"thread": request["msg_id"], "reply_to_msg_id": request["msg_id"]}
    return mail


def history() -> Iterator[Row]:
    """500,000 messages in ten inboxes. Four fifths are archived, and the rest are in the files."""
    with scratch() as box:
        inboxd.create_team("demo", "lead", members := [f"m{number}" for number in range(10)])
        id_ = inboxd.send("lead@demo", "why", sender="m0", type="shutdown_request")[0].id
        commands = ["log --limit 1", "status", "requests", "show ID", "log --thread ID"]
        empty = [_command(box, *each.replace("ID", id_).split()) for each in commands]
        for turn in range(5):
            for member in members:
                box.put([each | {"from": member} for each in _conversations(10_000)], member)
            inboxd.compact("m*@demo", dry_run=turn == 4)
        id_ = inboxd.log("m0@demo", limit=1)[0].id
        for command, (least, _) in zip(commands, empty, strict=True):
            took, memory = _command(box, *command.replace("ID", id_).split())
            yield Row(
                f"`inboxd {command}` on 500,000 messages",
                f"{ms(took)}, {memory:.0f} MiB", f"with one message {ms(least)}", "1 s", took <= 1,
            )  # fmt: skip
        yield from dashboard.rows(box)
