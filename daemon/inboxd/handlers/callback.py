"""A Python function as a handler."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from inboxd.values.errors import UsageError
from inboxd.values.event import Event
from inboxd.values.outcome import DONE, BlockingHandler, Handler, Job, Outcome
from inboxd.values.subscription import Subscription

Callback = Callable[[Event], Any] | Callable[[list[Event]], Any]


def handler_for(callback: Callable[[Any], Any], subscription: Subscription) -> Handler:
    if inspect.isgeneratorfunction(callback) or inspect.isasyncgenfunction(callback):
        raise UsageError("a callback cannot have a yield: calling it would run none of it")
    if inspect.iscoroutinefunction(callback):
        return lambda job: _awaited(callback(_mail_in(job, subscription)), subscription)
    return _PlainCallback(callback, subscription)


class _PlainCallback(BlockingHandler):
    def __init__(self, callback: Callable[[Any], Any], subscription: Subscription) -> None:
        self._callback, self._subscription = callback, subscription

    def call(self, job: Job) -> Outcome | Awaitable[Outcome]:
        result = self._callback(_mail_in(job, self._subscription))
        if result is not None and inspect.isawaitable(result):  # as from a lambda
            return _awaited(result, self._subscription)
        return _outcome_for(result, self._subscription)


def _mail_in(job: Job, subscription: Subscription) -> Event | list[Event]:
    return list(job.events) if subscription.batch else job.event


async def _awaited(result: Awaitable[object], subscription: Subscription) -> Outcome:
    return _outcome_for(await result, subscription)


def _outcome_for(result: object, subscription: Subscription) -> Outcome:
    if result is None or not subscription.reply:
        return DONE
    if not isinstance(result, str):
        kind = type(result).__name__
        return Outcome("rejected", f"with reply, a callback must return a string, not {kind}")
    return Outcome("done", answer=result)
