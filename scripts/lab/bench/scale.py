"""Long queues, crowds of consumers, and a long history."""

import asyncio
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


def _one_by_one(box: Sandbox) -> None:
    for number in range(200):
        inboxd.send("worker@demo", str(number), sender="lead")


def _sent_in_bursts(box: Sandbox) -> None:
    for number in range(200):
        inboxd.send("worker@demo", str(number), sender="lead")
        time.sleep(0.1 if number % 10 == 9 else 0)


def _written_in_bursts(box: Sandbox) -> None:
    for burst in range(20):
        append(box.inbox(), 10, summary=str(burst))
        time.sleep(0.1)


def _through_a_crowd(consumers: int, send: Callable[[Sandbox], None]) -> tuple[float, float, int]:
    """The time until 200 messages are all consumed, each consumer's CPU, and the faults logged."""
    with scratch() as box:
        box.put([])
        argv = INBOXD, "watch", "worker@demo", "--mark-read", "--json"
        crowd = [box.spawn(*argv) for _ in range(consumers)]
        for each in crowd:
            each.logged("ready")
        before, started = sum(cpu_seconds(each.pid) for each in crowd), time.monotonic()
        send(box)
        wait_for(lambda: all(box.flags()), 120, every=0.05)
        took, cpu = time.monotonic() - started, sum(cpu_seconds(each.pid) for each in crowd)
        assert sum(len(whole_lines(each.stdout)) for each in crowd) == 200
        return took, (cpu - before) / consumers, sum(len(each.logs("fault")) for each in crowd)


def crowd() -> Iterator[Row]:
    for how, send in (
        ("sent one by one", _one_by_one),
        ("sent in bursts of ten", _sent_in_bursts),
        ("written ten at a time", _written_in_bursts),
    ):
        (quick, few, _), (slow, many, faults) = (_through_a_crowd(n, send) for n in (4, 40))
        yield Row(
            f"200 messages through 40 consumers of one inbox, {how}",
            f"{ms(slow)}, {faults} faults", f"through 4: {ms(quick)}",
            f"{slow / quick:.1f}x (3x), no fault", slow / quick <= 3 and not faults,
        )  # fmt: skip
        yield Row(
            "the same, CPU of each consumer", ms(many), f"of 4: {ms(few)}",
            f"{many / few:.1f}x (1.5x)", many / few <= 1.5,
        )  # fmt: skip


_ANSWERER = """
import anyio, inboxd
poller = inboxd.Poller()
poller.on_message("worker@demo", mark_read=True, reply=True)(lambda event: event.text)
anyio.run(poller.run)
"""


def _ask_at_once(count: int) -> tuple[float, float]:
    """The asking process's CPU seconds for each question, and the time for them all."""

    async def main() -> list[inboxd.Event]:
        asks = (inboxd.aask("worker@demo", str(n), sender="lead") for n in range(count))
        return await asyncio.gather(*asks)

    with scratch() as box:
        inboxd.create_team("demo", "lead", ["worker"])
        box.python(_ANSWERER)
        inboxd.ask("worker@demo", "Are you there?", sender="lead")
        cpu, started = time.process_time(), time.monotonic()
        assert [int(answer.text) for answer in asyncio.run(main())] == list(range(count))
        return (time.process_time() - cpu) / count, time.monotonic() - started


def _cost_beside_an_ask(others: int) -> float:
    """A waiting asker's CPU seconds for each message that comes after `others` have."""
    with scratch() as box:
        inboxd.create_team("demo", "lead", ["worker"])
        asker = box.spawn(INBOXD, "ask", "worker@demo", "Hello?", "--as", "lead", "--timeout", "1h")
        wait_for(box.entries)
        for start in range(0, others, 500):  # each lot is pruned, so the file's size plays no part
            box.put([each | {"from": f"other-{start}"} for each in entries(500)], "lead")
            time.sleep(0.5)
        box.put([], "lead")
        time.sleep(1)
        before = cpu_seconds(asker.pid)
        for _ in range(50):
            inboxd.send("lead@demo", "news", sender="other")
            time.sleep(0.1)
        return (cpu_seconds(asker.pid) - before) / 50


def asks() -> Iterator[Row]:
    (few, _), (many, took) = _ask_at_once(100), _ask_at_once(1000)
    yield Row(
        "1,000 `aask` calls at once", f"{ms(many)} of CPU each; all in {took:.0f} s",
        f"of 100: {ms(few)} each", f"{many / few:.1f}x (2x); 40 ms", many <= min(0.04, 2 * few),
    )  # fmt: skip
    fresh, late = _cost_beside_an_ask(0), _cost_beside_an_ask(5000)
    yield Row(
        "a message beside a waiting `ask`, after 5,000 others", f"{ms(late)} of CPU",
        f"after none {ms(fresh)}", f"{late / fresh:.1f}x (2x)", late / fresh <= 2,
    )  # fmt: skip


def _in_a_team_of(members: int) -> tuple[float, float]:
    """The time of `team show`, and of asking them all with one worker to answer."""
    with scratch() as box:
        inboxd.create_team("demo", "lead", [f"worker-{n}" for n in range(members)])
        shown, _ = _command(box, "team", "show", "demo")
        box.python(_ANSWERER.replace("worker@demo", "worker-*@demo"))
        inboxd.ask("worker-0@demo", "Are you there?", sender="lead")
        started = time.monotonic()
        assert len(inboxd.ask_all("*@demo", "?", sender="lead")) == members
        return shown, time.monotonic() - started


def members() -> Iterator[Row]:
    for what, few, many in zip(
        ("`inboxd team show`", "`ask '*'`"), _in_a_team_of(100), _in_a_team_of(1000), strict=True
    ):
        yield Row(
            f"{what}, 1,000 members", ms(many), f"of 100: {ms(few)}", f"{many / few:.1f}x (15x)",
            many / few <= 15,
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
    """Threads of five. Each is a request, its verdict, a task, its answer and one more message."""
    mail = entries(count, read=True)
    for start in range(0, count, 5):
        request, verdict, *others = mail[start : start + 5]
        for each, type_ in ((request, "shutdown_request"), (verdict, "shutdown_approved")):
            each["text"] = json.dumps({"type": type_, "requestId": request["msg_id"]})
        for each in (verdict, *others):
            each |= {"thread": request["msg_id"], "reply_to_msg_id": request["msg_id"]}
        others[0]["task"], others[1]["reply_to_msg_id"] = True, others[0]["msg_id"]
    return mail


def history() -> Iterator[Row]:
    """500,000 messages in ten inboxes. Four fifths are archived, and the rest are in the files."""
    with scratch() as box:
        inboxd.create_team("demo", "lead", members := [f"m{number}" for number in range(10)])
        id_ = inboxd.send("lead@demo", "why", sender="m0", type="shutdown_request")[0].id
        commands = ["log --limit 1", "status", "requests", "tasks", "show ID", "log --thread ID"]
        empty = [_command(box, *each.replace("ID", id_).split()) for each in commands]
        for turn in range(5):
            for member in members:
                box.put([each | {"from": member} for each in _conversations(10_000)], member)
            inboxd.compact("m*@demo", dry_run=turn == 4)
        id_ = inboxd.log("m0@demo", limit=1)[0].id
        for command, (least, _) in zip(commands, empty, strict=True):
            took, memory = _command(box, *command.replace("ID", id_).split())
            target, most = ("2x", 2 * least) if command == "tasks" else ("1 s", 1)
            yield Row(
                f"`inboxd {command}` on 500,000 messages", f"{ms(took)}, {memory:.0f} MiB",
                f"with one message {ms(least)}", target, took <= most,
            )  # fmt: skip
        yield from dashboard.rows(box)
