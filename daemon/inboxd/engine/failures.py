"""From what a handler raised to the outcome of its attempt."""

import math
import os
import sys
import traceback

import anyio

from inboxd.values.errors import Hold, InboxdError, Reject, Retry, TeamNotFoundError
from inboxd.values.outcome import Outcome


def is_being_cancelled() -> bool:
    if anyio.current_effective_deadline() == -math.inf:
        return True
    asyncio = sys.modules.get("asyncio")
    try:
        return not asyncio or bool(asyncio.current_task().cancelling())
    except RuntimeError:  # trio
        return True


def outcome_of(error: BaseException) -> Outcome:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if isinstance(error, Hold):
        return Outcome("held", str(error) or "its handler holds it", after=1, fault=True)
    reason, output = safe_cause(error), "".join(traceback.format_exception(error))
    if isinstance(error, Reject | TeamNotFoundError):
        return Outcome("rejected", reason, output)
    return Outcome(
        "failed", reason, output, after=error.after if isinstance(error, Retry) else None
    )


def safe_cause(error: BaseException) -> str:
    """For a log. Unless they are ours, an exception's own words may quote a message."""
    if isinstance(error, InboxdError) and not isinstance(error, Reject | Retry):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    return type(error).__name__ + place
