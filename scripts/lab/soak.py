"""Trials with real processes. The tests run short ones; `scripts/soak` runs them in full."""

import argparse
import json
import random
import subprocess
import sys
import time
from collections import Counter
from itertools import groupby

import inboxd
from inboxd.engine.schedule import LARGEST_WINDOW
from lab import crossing
from lab.sandbox import NODE, Process, Sandbox, scratch, wait_for, whole_lines

_CONSUMER = """
import anyio, inboxd, os, random, sys
poller = inboxd.Poller()
record = os.open("handled", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

@poller.on_message("*@demo", name="consumer", mark_read=True, attempts=1000)
async def handle(event):
    if work := float(sys.argv[1]):
        await anyio.sleep(random.uniform(0, work))
    os.write(record, f"{event.member} {event.text}\\n".encode())
    if work:
        await anyio.sleep(random.uniform(0, work))

async def main():
    async with poller.running():
        print("ready")
        await anyio.sleep_forever()
anyio.run(main)
"""
_SENDER = """
import inboxd, os, sys, time
member, name, count, gap = sys.argv[1:]
for number in range(int(count)):
    if os.path.exists("stop"):
        break
    inboxd.send(f"{member}@demo", f"{name} {number}", sender=name)
    print(name, number)
    time.sleep(float(gap))
"""


def _consumer(box: Sandbox, work: float = 0) -> Process:
    process = box.python(_CONSUMER, work)
    wait_for(lambda: whole_lines(process.stdout))
    return process


def _node(box: Sandbox, mode: str, name: str, count: int, gap_ms: int) -> Process:
    return box.spawn("node", NODE / "writer.js", mode, box.inbox(), name, count, gap_ms)


def _handled(box: Sandbox, member: str) -> list[str]:
    pairs = (line.split(" ", 1) for line in whole_lines(box.home / "handled"))
    return [text for inbox, text in pairs if inbox == member]


def _finish(box: Sandbox, writers: list[Process], members: list[str]) -> None:
    for writer in writers:
        assert writer.popen.wait(600) == 0, writer.stderr.read_text()
    wait_for(lambda: all(all(box.flags(member)) for member in members), 120, 0.1)


def kills(box: Sandbox, count: int, seed: int) -> dict[str, int]:
    """SIGKILL a durable consumer at random moments, its start included, while mail flows."""
    chance, members = random.Random(seed), ["a", "b", "c"]
    inboxd.create_team("demo", "lead", members)
    senders = [box.python(_SENDER, member, "lead", 10**9, 0.03) for member in members]
    for _ in range(count):
        consumer = _consumer(box, 0.01) if chance.random() < 0.8 else box.python(_CONSUMER, 0.01)
        time.sleep(chance.uniform(0, 0.5))
        consumer.kill()
        with (box.home / "handled").open("a") as record:
            record.writelines(f"{member} killed\n" for member in members)
    (box.home / "stop").touch()
    _consumer(box)
    _finish(box, senders, members)
    result: Counter[str] = Counter(kills=count)
    for member, sender in zip(members, senders, strict=True):
        sent, lines = whole_lines(sender.stdout), _handled(box, member)
        handled = [line for line in lines if line != "killed"]
        in_order = [text for text, _ in groupby(handled)]
        result["sent"] += len(sent)
        result["lost"] += len(set(sent) - set(handled))
        result["out of order"] += in_order != sent
        result["repeats"] += len(handled) - len(in_order)
        # A delivery in flight comes again right after the kill, and nowhere else.
        runs = (len(list(run)) for text, run in groupby(lines) if text != "killed")
        result["repeats without a kill"] += sum(length - 1 for length in runs)
    return dict(result)


def windows(box: Sandbox, count: int, seed: int) -> dict[str, int]:
    """SIGKILL a quick consumer at random moments in a backlog, so that it dies in its windows."""
    chance, members, sent = random.Random(seed), ["a", "b"], 0
    inboxd.create_team("demo", "lead", members)
    result, record = Counter(kills=count), box.home / "handled"
    reached = dict.fromkeys(members, 0)
    for kills_left in range(count, -1, -1):
        record.write_text("")
        if sent - min(reached.values()) < 1000:
            for member in members:
                unread = [each for each in box.entries(member) if not each["read"]]
                new = [{"from": "lead", "text": str(sent + n), "read": False} for n in range(2000)]
                box.put(unread + new, member)
            sent += 2000
        consumer = _consumer(box)
        if kills_left:
            wait_for(lambda: record.stat().st_size, every=0.001)
            time.sleep(chance.uniform(0, 0.1))
        else:
            _finish(box, [], members)
        consumer.kill()
        for member in members:
            if numbers := list(map(int, _handled(box, member))):
                repeats = max(0, reached[member] - numbers[0])
                result["lost"] += max(0, numbers[0] - reached[member])
                result["out of order"] += numbers != list(range(numbers[0], numbers[-1] + 1))
                result["repeats"] += min(repeats, len(numbers))
                result["repeats beyond a window"] += max(0, repeats - LARGEST_WINDOW)
                reached[member] = max(reached[member], numbers[-1] + 1)
    result["lost"] += sum(sent - each for each in reached.values())
    return {"sent": sent * len(members), **result}


def _tally(box: Sandbox, sent: list[str]) -> dict[str, int]:
    handled, in_file = _handled(box, "worker"), {entry["text"] for entry in box.entries()}
    return {
        "sent": len(sent),
        "lost": len(set(sent) - (set(handled) & in_file)),
        "delivered twice": len(handled) - len(set(handled)),
        "files left behind": len(list(box.inbox().parent.iterdir())) - 2,
    }


def writers(box: Sandbox, count: int, gap_ms: int = 20) -> dict[str, int]:
    """Four Node and four Python writers on one inbox, beside a consumer."""
    inboxd.create_team("demo", "lead", ["worker"])
    consumer = _consumer(box)
    nodes = [_node(box, "locking", f"node{n}", count, gap_ms) for n in range(4)]
    pythons = [box.python(_SENDER, "worker", f"py{n}", count, gap_ms / 1000) for n in range(4)]
    _finish(box, nodes + pythons, ["worker"])
    wait_for(lambda: not box.inbox().with_suffix(".json.lock").exists())
    consumer.kill()
    reports = [json.loads(node.stdout.read_text()) for node in nodes]
    sent = [text for report in reports for text in report["sent"]]
    sent += [text for python in pythons for text in whole_lines(python.stdout)]
    return _tally(box, sent) | {
        "Node sends": 4 * count,
        "Node gave up": sum(report["gaveUp"] for report in reports),
        "threw": sum(len(report["threw"]) for report in reports),
    }


def lockless(box: Sandbox, count: int) -> dict[str, int]:
    """agent-cli's writer, 3 ms between messages, beside a consumer."""
    inboxd.create_team("demo", "lead", ["worker"])
    _consumer(box)
    node = _node(box, "lockless", "node", count, 3)
    _finish(box, [node], ["worker"])
    wait_for(lambda: not box.inbox().with_suffix(".json.lock").exists())
    report = json.loads(node.stdout.read_text())
    return _tally(box, report["sent"]) | {"threw": len(report["threw"])}


def failures(result: dict[str, int]) -> dict[str, int]:
    allowed = {"Node gave up": result.get("Node sends", 0) // 100}
    harmless = {"kills", "sent", "repeats", "Node sends", "leader kills", "partitions"}
    harmless |= {"renames", "moves", "wipes", "throttles"}
    return {k: v for k, v in result.items() if k not in harmless and v > allowed.get(k, 0)}


def main() -> int:
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("trials", nargs="*", metavar="kills|windows|writers|lockless|bridge")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    arguments = parser.parse_args()
    trials = {
        "kills": lambda box: kills(box, 100, arguments.seed),
        "windows": lambda box: windows(box, 100, arguments.seed),
        "writers": lambda box: writers(box, 200),
        "lockless": lambda box: lockless(box, 1500),
        "bridge": lambda box: crossing.in_namespaces(2000, 4, arguments.seed),
    }
    if unknown := set(arguments.trials) - trials.keys():
        parser.error(f"no such trial: {', '.join(unknown)}")
    chosen, failed = arguments.trials or list(trials), False
    if "writers" in chosen and not (NODE / "node_modules").exists():
        subprocess.run(["npm", "install", "--silent", "--no-package-lock"], cwd=NODE, check=True)
    print(f"seed {arguments.seed}")
    for name in chosen:
        with scratch() as box:
            result = trials[name](box)
        failed |= bool(failures(result))
        verdict = "FAILED" if failures(result) else "ok"
        print(
            f"{name}: {verdict}: " + ", ".join(f"{key} {n}" for key, n in result.items()),
            flush=True,
        )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
