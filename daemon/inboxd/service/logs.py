"""Where a process of our own sends its logs: a terminal, a pipe, journald or a capped file."""

import logging
import logging.handlers
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from inboxd.service.stderr import write_line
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
