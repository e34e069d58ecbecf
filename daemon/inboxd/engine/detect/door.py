"""Listening for the doorbell."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from inboxd.mailbox import doorbell
from inboxd.values import critical


class Door:
    """A thread that passes on what each ring is about. With no pipe to be had, it does nothing."""

    def __init__(self, state_dir: str, on_rings: Callable[[set[str]], None]) -> None:
        self._state_dir, self._on_rings = state_dir, on_rings
        self._path = f"{state_dir}/{doorbell.FOLDER}/{os.getpid()}-{os.urandom(4).hex()}"
        self._thread: threading.Thread | None = None
        self._is_closing = False

    def open(self) -> None:
        doorbell.ring(self._state_dir, "/")  # about nothing, but it clears away the dead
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

    def close(self) -> None:
        if self._thread and not self._pipe.closed:
            with suppress(OSError):
                os.unlink(self._path)
            self._is_closing = True
            self._pipe.write(b"\0")
            self._thread.join()
            with critical.section():
                self._pipe.close()
