"""Structured logs: through structlog if the program has configured it, else through `logging`.

Unconfigured, structlog prints to stdout, which may be a host's protocol channel. Most commands
log nothing, so neither library is imported until it is needed.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from inboxd.values.errors import InboxdError, Reject, Retry
from inboxd.values.text import json_line

if TYPE_CHECKING:
    import logging

    from inboxd.values.notices import Notice

INFO, WARNING, ERROR = 20, 30, 40
_METHODS = {INFO: "info", WARNING: "warning", ERROR: "error"}
_LEVELS = {method: level for level, method in _METHODS.items()}

# Set by the command line, which configures structlog only if there is a warning to give.
on_first_warning: Callable[[], None] | None = None


@cache
def _stdlib() -> "logging.Logger":
    import logging

    # It gets no NullHandler: in a program that has set no logging up, warnings reach stderr.
    return logging.getLogger("inboxd")


def _is_configured() -> bool:
    # Another thread may be halfway through importing it.
    return bool(getattr(sys.modules.get("structlog"), "is_configured", bool)())


def _emit(level: int, event: str, **fields: Any) -> None:
    """A host's log processor or filter that raises loses that line, and stops no mail."""
    with suppress(Exception):
        if on_first_warning and level >= WARNING and not _is_configured():
            on_first_warning()
        if _is_configured():
            logger = sys.modules["structlog"].get_logger("inboxd")
            getattr(logger, _METHODS[level])(event, **fields)
        elif not on_first_warning and _stdlib().isEnabledFor(level):
            extra = {"inboxd": (event, fields)}
            _stdlib().log(level, "%s %s", event, json_line(fields), extra=extra)


def notice(notice: "Notice") -> None:
    """The subscriber that writes the engine's notices to the log."""
    level = _LEVELS[notice.level]
    # Building lines that nobody will read would slow a backlog.
    if level > INFO or _is_configured() or _stdlib().isEnabledFor(level):
        given = {key: value for key, value in vars(notice).items() if value is not None}
        _emit(level, notice.event, **given)


info = partial(_emit, INFO)
warning = partial(_emit, WARNING)
error = partial(_emit, ERROR)


def safe_cause(error: BaseException) -> str:
    """The error in words that are fit for a log. Another's exception may quote a message."""
    if isinstance(error, InboxdError) and not isinstance(error, Reject | Retry):
        return str(error)
    import traceback  # imported late, so that `send` starts faster

    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    return type(error).__name__ + place
