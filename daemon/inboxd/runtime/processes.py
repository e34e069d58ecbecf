"""Asking about other processes: whether one runs, when it began, and which ones we descend from."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple


class Process(NamedTuple):
    pid: int
    parent: int
    birth: str  # tells it from a later process with the same id


def is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def birth_of(pid: int) -> str | None:
    """None once the process has ended."""
    return process.birth if (process := _look_up(pid)) else None


def ancestors() -> Iterator[Process]:
    """This process, its parent, and so on for as far as the system shows them."""
    pid = os.getpid()
    while pid and (process := _look_up(pid)):
        yield process
        pid = process.parent


def _look_up(pid: int) -> Process | None:
    """Importing psutil would make `send` a quarter slower, so Linux is asked directly."""
    return from_proc(pid) if _boot_id() else from_psutil(pid)


@cache
def _boot_id() -> str | None:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read().strip().decode()
    return None


def from_proc(pid: int) -> Process | None:
    with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
        state, parent, *fields = file.read().rpartition(b")")[2].split()
        if state != b"Z":
            return Process(pid, int(parent), f"{_boot_id()} {int(fields[17])}")
    return None


def from_psutil(pid: int) -> Process | None:
    import psutil

    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return Process(pid, process.ppid(), str(process.create_time()))
    return None
