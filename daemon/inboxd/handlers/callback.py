"""A Python function as a handler."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from inboxd.engine.threads import in_abandonable_thread, run_to_its_end
from inboxd.mailbox.settings import CURRENT, Settings
from inboxd.values.errors import UsageError
from inboxd.values.event import Event
from inboxd.values.outcome import DONE, Job, Outcome

Callback = Callable[[Event], Any]


class CallbackHandler:
    def __init__(self, callback: Callback, settings: Settings) -> None:
        if inspect.isgeneratorfunction(callback) or inspect.isasyncgenfunction(callback):
            raise UsageError("a callback cannot have a yield: calling it would run none of it")
        self._callback, self._settings = callback, settings
        self._is_async = inspect.iscoroutinefunction(callback)

    async def __call__(self, job: Job) -> Outcome:
        CURRENT.set(self._settings)  # in a task of ours, so the host never sees it
        call = partial(self._callback, job.event)
        if self._is_async:
            result = call()
        elif job.deadline is None:
            result = await run_to_its_end(call)
        else:  # a thread cannot be stopped, so a timeout leaves it to itself
            result = await in_abandonable_thread(call)
        if inspect.isawaitable(result):
            await result
        return DONE
