"""Programs that print `ready`, then the monotonic clock whenever they learn of new mail."""

import ctypes
import json
import os
import sys
import time
from pathlib import Path

import anyio
import watchfiles

import inboxd

_IN_MOVED_TO = 0x80


def say(value: object) -> None:
    os.write(1, f"{value}\n".encode())


async def floor(path: Path) -> None:
    """Bare inotify and a parse."""
    libc = ctypes.CDLL(None)
    descriptor = libc.inotify_init()
    libc.inotify_add_watch(descriptor, bytes(path.parent), _IN_MOVED_TO)
    say("ready")
    while os.read(descriptor, 4096):
        json.loads(path.read_bytes())
        say(time.monotonic())


async def plain(path: Path) -> None:
    """A watchfiles loop with its defaults."""
    known = len(json.loads(path.read_bytes()))
    say("ready")
    async for _ in watchfiles.awatch(path.parent):
        if (count := len(json.loads(path.read_bytes()))) > known:
            known = count
            say(time.monotonic())


async def ours(mark_read: bool) -> None:
    poller = inboxd.Poller()

    @poller.on_message("worker@demo", name="bench", mark_read=mark_read)
    async def heard(_: inboxd.Event) -> None:
        say(time.monotonic())

    async with poller.running():
        say("ready")
        await anyio.sleep_forever()


if __name__ == "__main__":
    kind, path = sys.argv[1], Path(sys.argv[2])
    if kind in ("observer", "consumer"):
        anyio.run(ours, kind == "consumer")
    else:
        anyio.run({"floor": floor, "plain": plain}[kind], path)
