"""A Python function as a handler."""

import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
import anyio.to_thread

from inboxd.engine.threads import run_to_its_end
from inboxd.mailbox.settings import CURRENT, Settings
from inboxd.values.errors import InboxdError, Reject, Retry, TeamNotFoundError, UsageError
from inboxd.values.event import Event
from inboxd.values.outcome import DONE, Outcome

Callback = Callable[[Event], Any]


class CallbackHandler:
    def __init__(self, callback: Callback, timeout: float | None, settings: Settings) -> None:
        if inspect.isgeneratorfunction(callback) or inspect.isasyncgenfunction(callback):
            raise UsageError("a callback cannot have a yield: calling it would run none of it")
        self._callback, self._timeout, self._settings = callback, timeout, settings
        self._is_async = inspect.iscoroutinefunction(callback)

    async def __call__(self, event: Event) -> Outcome:
        CURRENT.set(self._settings)  # in a task of ours, so the host never sees it
        try:
            if self._timeout is None:
                await self._call(event)
                return DONE
            with anyio.move_on_after(self._timeout):
                await self._call(event)
                return DONE
            return Outcome("failed", f"timed out after {self._timeout:g} s")
        except Exception as error:
            return _outcome_of(error)
        except anyio.get_cancelled_exc_class() as error:
            if _is_cancelled():
                raise
            return _outcome_of(error)  # it awaited a task of its own that was cancelled

    async def _call(self, event: Event) -> None:
        if self._is_async:
            await self._callback(event)
            return
        if self._timeout is None:
            result = await run_to_its_end(partial(self._callback, event))
        else:  # a thread cannot be stopped, so a timeout leaves it to itself
            result = await anyio.to_thread.run_sync(
                self._callback, event, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
            )
        if inspect.isawaitable(result):
            await result


def _is_cancelled() -> bool:
    if anyio.current_effective_deadline() == -math.inf:
        return True
    asyncio = sys.modules.get("asyncio")
    try:
        return not asyncio or bool(asyncio.current_task().cancelling())
    except RuntimeError:  # trio
        return True


def _outcome_of(error: BaseException) -> Outcome:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    output = "".join(traceback.format_exception(error))
    # An exception's own words may quote the message, so they stay out of the log.
    if isinstance(error, InboxdError) and not isinstance(error, Reject | Retry):
        reason = str(error)
    else:
        frames = traceback.extract_tb(error.__traceback__)
        place = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
        reason = type(error).__name__ + place
    if isinstance(error, Reject | TeamNotFoundError):
        return Outcome("rejected", reason, output)
    return Outcome(
        "failed", reason, output, after=error.after if isinstance(error, Retry) else None
    )
