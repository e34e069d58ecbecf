"""The doorbell: telling inboxd's other processes at once that there is something to look at.

Each process that waits has a named pipe in the state folder. A ring is only a hint, so it never
waits and never fails: file events and the sweep find whatever a lost one was about.

A task also leaves a card with its inbox's path. No process may be watching that inbox, and the task
could then expire, or lose its member, without being in the journal that its sender is told from.
"""

import errno
import glob
import os
import stat
import threading
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import suppress

from inboxd.runtime import critical, disk
from inboxd.values.address import Inbox, inbox_at
from inboxd.values.errors import FileError

FOLDER, _CARDS = "bells", "cards"
JOURNAL = ""  # a ring about the journal, and not about an inbox's path
_ATOMIC_BYTES = 512  # a longer write to a pipe might be mixed with another's


def ring(state_dir: str, about: str = JOURNAL) -> None:
    folder, message = f"{state_dir}/{FOLDER}", os.fsencode(about) + b"\0"
    with suppress(OSError):
        for name in os.listdir(folder) if len(message) <= _ATOMIC_BYTES else ():
            if not name.startswith("."):
                with suppress(OSError):
                    _ring(f"{folder}/{name}", message)


def _ring(path: str, message: bytes) -> None:
    try:
        pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError as error:
        if error.errno == errno.ENXIO:  # nobody reads it, so its process has died
            os.unlink(path)
        return
    try:
        # With a reader of our own, one that exits this moment cannot cause a SIGPIPE.
        reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if stat.S_ISFIFO(os.fstat(pipe).st_mode):
                os.write(pipe, message)
        finally:
            os.close(reader)
    finally:
        os.close(pipe)


def leave_card(state_dir: str, inbox: Inbox) -> None:
    path = os.fsencode(inbox.path)
    with suppress(FileError):  # the mail has been sent, and any scan of that inbox finds it
        disk.save_private(f"{state_dir}/{_CARDS}/{zlib.crc32(path)}", path, is_synced=False)


def cards(state_dir: str) -> list[str]:
    return glob.glob(f"{glob.escape(state_dir)}/{_CARDS}/*")


def take_cards(state_dir: str, roots: Container[str]) -> Iterator[Inbox]:
    """A card is removed before its inbox is looked at, so that a later task leaves another."""
    for card in cards(state_dir):
        with suppress(OSError), open(card, "rb") as file:
            if (inbox := inbox_at(os.fsdecode(file.read()))) is None or inbox.root in roots:
                os.unlink(card)
                yield from filter(None, [inbox])


class Door:
    """A thread that passes on what each ring is about. With no pipe to be had, it does nothing."""

    def __init__(self, state_dir: str, on_rings: Callable[[set[str]], None]) -> None:
        self._state_dir, self._on_rings = state_dir, on_rings
        self._path = f"{state_dir}/{FOLDER}/{os.getpid()}-{os.urandom(4).hex()}"
        self._thread: threading.Thread | None = None
        self._is_closing = False

    def open(self) -> None:
        ring(self._state_dir, "/")  # names no inbox, but removes the pipes of dead processes
        folder, name = os.path.split(self._path)
        with suppress(OSError), critical.section():
            os.makedirs(folder, 0o700, exist_ok=True)
            # Hidden until it has a reader, or a ring would take it for a dead one.
            os.mkfifo(hidden := f"{folder}/.{name}", 0o600)
            self._pipe = open(hidden, "r+b", buffering=0)  # noqa: SIM115
            critical.not_for_children.add(self._pipe)
            os.rename(hidden, self._path)
            self._thread = threading.Thread(target=self._run, name="inboxd doorbell", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        rest = b""
        while (chunk := os.read(self._pipe.fileno(), 65536)) and not self._is_closing:
            *rings, rest = (rest + chunk).split(b"\0")
            self._on_rings(set(map(os.fsdecode, rings)))

    @property
    def was_removed(self) -> bool:
        return bool(self._thread) and not os.path.lexists(self._path)

    def close(self) -> None:
        if self._thread and not self._pipe.closed:
            with suppress(OSError):
                os.unlink(self._path)
            self._is_closing = True
            self._pipe.write(b"\0")
            self._thread.join()
            with critical.section():
                self._pipe.close()
