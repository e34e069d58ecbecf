"""Where a process of our own sends its logs: a terminal, a pipe, journald or a capped file."""

import atexit
import logging
import logging.handlers
import os
import stat
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from inboxd.runtime import log
from inboxd.runtime.disk import write_all
from inboxd.values.text import json_line, one_line
from inboxd.values.times import format_timestamp

LOG_FILE_BYTES = 5 << 20
LOG_FILES_KEPT = 2
_PRIORITIES = {"info": 6, "warning": 4, "error": 3}


class _Sink:
    """The logger that structlog hands each finished line to."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write

    def info(self, line: str) -> None:
        with suppress(OSError, ValueError, AttributeError):  # a log with no reader stops no mail
            self._write(line)

    warning = error = info


def _to_file(path: str) -> Callable[[str], object]:
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    handler = logging.handlers.RotatingFileHandler(
        path, maxBytes=LOG_FILE_BYTES, backupCount=LOG_FILES_KEPT, encoding="utf-8"
    )
    return lambda line: handler.handle(logging.makeLogRecord({"msg": line}))


def stderr_is_journald() -> bool:
    with suppress(OSError):
        status = os.fstat(2)
        return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
    return False


def _as_json(_: object, level: str, event: EventDict) -> str:
    head = {"timestamp": format_timestamp(time.time()), "level": level, "event": event["event"]}
    return json_line(head | dict(event))


def _with_priority(logger: object, level: str, event: EventDict) -> str:
    return f"<{_PRIORITIES[level]}>{_as_json(logger, level, event)}"


def _for_terminal(_: object, level: str, event: EventDict) -> dict[str, Any]:
    # Names come from other programs, and may hold control codes.
    fields = {
        key: one_line(",".join(value) if isinstance(value, list) else str(value))
        for key, value in event.items()
    }
    return {"timestamp": time.strftime("%H:%M:%S"), "level": level, **fields}


def configure(
    level: int = logging.INFO, *, file: str | None = None, hidden: Collection[str] = ()
) -> None:
    def unless_hidden(_logger: object, _level: str, event: EventDict) -> EventDict:
        if event["event"] in hidden:
            raise structlog.DropEvent
        return event

    processors: list[Processor] = [_with_priority if stderr_is_journald() else _as_json]
    if file:
        processors = [_as_json]
    elif os.isatty(2):
        colors = not os.environ.get("NO_COLOR")
        renderer = structlog.dev.ConsoleRenderer(0, colors=colors, sort_keys=False, pad_level=False)
        processors = [_for_terminal, renderer]
    sink = _Sink(_to_file(file) if file else write_line)
    structlog.configure(
        processors=[unless_hidden, *processors],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: sink,
    )


MOST_BYTES = 1 << 20  # of lines that wait for the reader
_PATIENCE = 1.0  # at exit, for each piece that the reader takes


class _Queued:
    """Standard error, where a reader who stops reading must hold nothing up.

    A thread does the writing. Lines that do not fit in its queue are dropped and counted.
    """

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
