"""The cost of `inboxd send`, and the time from the start of a send to a running hook."""

import fcntl
import os
import random
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import inboxd
from lab.bench.measure import Row, ms, read_line, talking
from lab.sandbox import INBOXD, scratch

_PEERS = ("cc-team==0.1.0", "hcom==0.7.31")
_SEND = (INBOXD, "send", "worker@demo", "hello", "--as", "lead")
_HCOM_LISTENER = '"$0" listen 30 --name bob --json | { read -r _ && sh -c "$1"; cat; }'
_CC_TEAM_POLLER = """
import asyncio, subprocess, sys
from cc_team.inbox_poller import InboxPoller

async def hook(*_):
    subprocess.run(["sh", "-c", sys.argv[1]])

async def main():
    poller = InboxPoller("peer", "team-lead")
    poller.on_message(hook)
    await poller.start()
    print("ready", flush=True)
    await asyncio.Event().wait()
asyncio.run(main())
"""


def _run(*argv: object) -> float:
    started = time.monotonic()
    subprocess.run(list(map(str, argv)), check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


def send() -> Iterator[Row]:
    with scratch():
        inboxd.create_team("demo", "lead", ["worker"])
        forms = _SEND, (*_SEND, "--summary", "hi", "--json"), (sys.executable, "-c", "import click")
        rounds = []
        for _ in range(61):  # in any order, since a process warms the caches for the next
            times = {form: _run(*form) for form in random.sample(forms, len(forms))}
            rounds.append([times[form] for form in forms])
    *ours, baseline = map(median, zip(*rounds, strict=True))
    for form, took in zip(("plain", "with flags"), ours, strict=True):
        yield Row(
            f"`inboxd send`, whole process, {form}", ms(took), f"importing click {ms(baseline)}",
            f"{took / baseline:.2f}x (1.4x)", took / baseline <= 1.4,
        )  # fmt: skip


def _until_heard(start: Callable[[], object], descriptor: int) -> float:
    time.sleep(random.uniform(0.1, 0.6))  # out of step with any poller
    started = time.monotonic()
    sender = start()
    read_line(descriptor)
    took = time.monotonic() - started
    if isinstance(sender, subprocess.Popen):
        sender.wait()
    return took


def _starting(*argv: object) -> Callable[[], object]:
    return lambda: subprocess.Popen(list(map(str, argv)), stdout=subprocess.DEVNULL)


def _race(peers: Path) -> list[float]:
    """Medians for inboxd's command line, its Python call, cc-team and hcom.

    Then the Python call and hcom again, each with 4 s between its messages.
    """
    with scratch() as box:
        os.mkfifo(pipe := box.home / "heard")
        heard, hook = os.open(pipe, os.O_RDWR), f"echo > {pipe}"
        inboxd.create_team("demo", "lead", ["worker"])
        box.start("watch", "worker@demo", "--name", "bench", "--mark-read", "--exec", hook)
        cct, hcom = (peers / "cct", "--team-name", "peer"), peers / "hcom"
        _run(*cct, "team", "create")
        for name in ("alice", "bob"):
            _run(hcom, "start", "--as", name)
        starts = (
            _starting(*_SEND),
            lambda: inboxd.send("worker@demo", "hello", sender="lead"),
            _starting(*cct, "message", "send", "--to", "team-lead", "--content", "hello"),
        )

        def through_hcom() -> float:
            listener = box.spawn("sh", "-c", _HCOM_LISTENER, hcom, hook)
            start = _starting(hcom, "send", "@bob", "--name", "alice", "--", "hello")
            took = _until_heard(start, heard)
            listener.popen.wait()
            return took

        with talking(peers / "python", "-c", _CC_TEAM_POLLER, hook) as output:
            read_line(output)
            # In turn, so that a change in the machine's speed falls on all alike.
            rounds = [
                [*(_until_heard(start, heard) for start in starts), through_hcom()]
                for _ in range(61)
            ]
        sparse = []
        for _ in range(31):
            time.sleep(1.9)
            ours = _until_heard(starts[1], heard)
            time.sleep(1.9)
            sparse.append([ours, through_hcom()])
        return [median(each) for table in (rounds, sparse) for each in zip(*table, strict=True)]


@contextmanager
def installed_peers() -> Iterator[Path]:
    """The folder of their commands."""
    with tempfile.TemporaryDirectory() as venv:
        _run(sys.executable, "-m", "venv", venv)
        _run(f"{venv}/bin/pip", "install", "--quiet", "--disable-pip-version-check", *_PEERS)
        yield Path(venv, "bin")


def peers() -> Iterator[Row]:
    with installed_peers() as commands:
        offline = ["unshare", "--map-root-user", "--net", sys.executable, "-m", "lab.bench.sending"]
        printed = subprocess.run([*offline, commands], check=True, stdout=subprocess.PIPE).stdout
    command_line, python, cc_team, hcom, sparse, sparse_hcom = map(float, printed.split())
    yield Row(
        "start of `inboxd send` to a hook", ms(command_line), f"cc-team {ms(cc_team)}",
        f"{cc_team / command_line:.1f}x as fast (3x)", cc_team / command_line >= 3,
    )  # fmt: skip
    yield Row(
        "start of `inboxd.send()` to a hook, mail flowing", ms(python), f"hcom {ms(hcom)}",
        f"{hcom / python:.1f}x as fast (1x)", python < hcom,
    )  # fmt: skip
    yield Row(
        "the same, 4 s between messages", ms(sparse), f"hcom {ms(sparse_hcom)}",
        f"{sparse_hcom / sparse:.1f}x as fast (1x); {sparse / python:.1f}x our flowing time (1.6x)",
        sparse < sparse_hcom and sparse <= 1.6 * python,
    )  # fmt: skip


if __name__ == "__main__":
    # hcom wakes its listeners over loopback, which starts down in a new network namespace.
    set_flags, up = 0x8914, 1
    fcntl.ioctl(socket.socket(), set_flags, struct.pack("16sH22x", b"lo", up))
    print(*_race(Path(sys.argv[1])))
