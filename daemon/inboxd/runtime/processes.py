"""Asking about other processes. psutil answers, so that Linux runs the code that a Mac will.

It is imported late, and `send` is spared it where it can be.
"""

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
    return birth_of(pid) is not None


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


def is_stopped(pid: int) -> bool:
    """As by Ctrl-Z, or a debugger."""
    import psutil

    with suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def command_of(pid: int) -> list[str]:
    """Its program and arguments; none if it has gone."""
    import psutil

    with suppress(psutil.Error):
        return psutil.Process(pid).cmdline()
    return []


def terminal_of(pid: int) -> str | None:
    """The path of its controlling terminal."""
    import psutil

    with suppress(psutil.Error):
        return psutil.Process(pid).terminal()
    return None


def commands_on_terminals() -> Iterator[tuple[str, list[str]]]:
    """The terminal and the command of each process that has one."""
    import psutil

    for process in psutil.process_iter(["terminal"]):
        if (terminal := process.info["terminal"]) and (command := command_of(process.pid)):
            yield terminal, command


def has_a_screen_open(pid: int) -> bool | None:
    """Whether its terminal is taking single keys, as for a full-screen program. None with none.

    Only Linux says what a process's input is, and in `echo hello | agent` the terminal takes lines.
    """
    import termios

    if not (path := terminal_of(pid)):
        return None
    with suppress(OSError, termios.error):
        descriptor = os.open(path, os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
        try:
            return not termios.tcgetattr(descriptor)[3] & termios.ICANON
        finally:
            os.close(descriptor)
    return None
