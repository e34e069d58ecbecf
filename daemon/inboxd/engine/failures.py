"""From what a handler raised to the outcome of its attempt."""

import traceback

from inboxd.runtime.log import safe_cause
from inboxd.values.errors import Hold, Reject, Retry, TeamNotFoundError
from inboxd.values.outcome import Outcome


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
