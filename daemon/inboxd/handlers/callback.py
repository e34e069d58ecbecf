"""A Python function as a handler."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from inboxd.runtime.threads import in_abandonable_thread, run_to_its_end
from inboxd.values.errors import UsageError
from inboxd.values.event import Event
from inboxd.values.outcome import DONE, Job, Outcome
from inboxd.values.subscription import Subscription

Callback = Callable[[Event], Any] | Callable[[list[Event]], Any]


class CallbackHandler:
    def __init__(self, callback: Callable[[Any], Any], subscription: Subscription) -> None:
        if inspect.isgeneratorfunction(callback) or inspect.isasyncgenfunction(callback):
            raise UsageError("a callback cannot have a yield: calling it would run none of it")
        self._callback, self._subscription = callback, subscription
        self._is_async = inspect.iscoroutinefunction(callback)

    async def __call__(self, job: Job) -> Outcome:
        call = partial(self._callback, list(job.events) if self._subscription.batch else job.event)
        if self._is_async:
            result = call()
        elif job.may_abandon:
            result = await in_abandonable_thread(call)
        else:
            result = await run_to_its_end(call)
        if inspect.isawaitable(result):
            result = await result
        if result is None or not self._subscription.reply:
            return DONE
        if not isinstance(result, str):
            kind = type(result).__name__
            return Outcome("failed", f"with reply, a callback must return a string, not {kind}")
        return Outcome("done", answer=result)
