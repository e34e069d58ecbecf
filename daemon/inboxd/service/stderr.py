"""Log lines on standard error, where a reader who stops reading must hold nothing up."""

import atexit
import os
import stat
import threading
from collections import deque
from contextlib import suppress
from functools import cache

from inboxd.engine import log
from inboxd.mailbox.files import write_all

MOST_BYTES = 1 << 20  # of lines that wait for the reader
_PATIENCE = 1.0  # at exit, for each piece that the reader takes


class _Queued:
    """A thread does the writing. Lines that do not fit in its queue are dropped and counted."""

    def __init__(self) -> None:
        self._lines: deque[bytes] = deque()
        self._bytes = self._dropped = self._pieces_written = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._drain, name="inboxd log", daemon=True).start()
        atexit.register(self.flush)

    def write(self, line: bytes) -> None:
        with self._changed:
            if self._dropped or self._bytes > MOST_BYTES:
                self._dropped += 1
            else:
                self._lines.append(line)
                self._bytes += len(line)
                self._changed.notify_all()

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                line = self._lines[0]
            _write_all(line)
            with self._changed:
                self._bytes -= len(self._lines.popleft())
                self._pieces_written += 1
                if self._dropped and self._bytes <= MOST_BYTES // 2:
                    dropped, self._dropped = self._dropped, 0
                    log.warning("log_lines_dropped", lines=dropped)
                self._changed.notify_all()

    def flush(self) -> None:
        """Wait for the queue to empty, for as long as the reader keeps taking from it."""
        with self._changed:
            while self._lines:
                before = self._pieces_written
                if not self._changed.wait(_PATIENCE) and self._pieces_written == before:
                    return


def _write_all(line: bytes) -> None:
    with suppress(OSError):  # a log with no reader stops no mail
        write_all(2, line)


@cache
def _queue() -> _Queued | None:
    """None for a file, which never makes a writer wait for a reader."""
    with suppress(OSError):
        if not stat.S_ISREG(os.fstat(2).st_mode):
            return _Queued()
    return None


def write_line(line: str) -> None:
    queue, data = _queue(), f"{line}\n".encode(errors="backslashreplace")
    (queue.write if queue else _write_all)(data)
