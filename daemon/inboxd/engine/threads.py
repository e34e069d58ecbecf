"""Running synchronous work off the event loop, and waking tasks."""

import math
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
import anyio.abc
import anyio.from_thread
import anyio.to_thread

from inboxd.values import cancel

T = TypeVar("T")


class _Abandoned(BaseException):
    """Unwinds a thread whose caller has stopped waiting for it."""


class Workers:
    """Threads that do not queue behind the host's, and that stop at a checkpoint if cancelled."""

    def __init__(self) -> None:
        self._limiter = anyio.CapacityLimiter(math.inf)
        self._last_checkpoints: dict[int, float] = {}

    async def run(self, work: Callable[[], T]) -> T:
        abandoned = False

        def check() -> None:
            self._last_checkpoints[threading.get_ident()] = time.monotonic()
            if abandoned:
                raise _Abandoned
            anyio.from_thread.check_cancelled()

        def checked() -> T:
            cancel.CHECK.set(check)
            self._last_checkpoints[threading.get_ident()] = time.monotonic()
            try:
                return work()
            finally:
                del self._last_checkpoints[threading.get_ident()]

        try:
            return await anyio.to_thread.run_sync(checked, limiter=self._limiter)
        finally:
            abandoned = True  # asyncio's own cancellation does not wait for the thread

    def stalled_for(self) -> float:
        """Seconds since the slowest thread last showed a sign of life."""
        now = time.monotonic()
        return now - min(self._last_checkpoints.copy().values(), default=now)


async def in_thread(work: Callable[[], T]) -> T:
    return await Workers().run(work)


class Bell:
    """Wakes a waiting task. A ring while none waits is kept for the next."""

    def __init__(self) -> None:
        self._event = anyio.Event()

    def ring(self) -> None:
        self._event.set()

    async def wait(self, longest: float = math.inf) -> None:
        event = self._event
        if longest == math.inf:
            await event.wait()
        else:
            with anyio.move_on_after(longest):
                await event.wait()
        if event.is_set() and self._event is event:
            self._event = anyio.Event()


@asynccontextmanager
async def task_group() -> AsyncIterator[anyio.abc.TaskGroup]:
    """A task group that lets a lone exception out as itself."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as errors:
        if len(errors.exceptions) != 1:
            raise
        lone = errors.exceptions[0]
    else:
        return
    raise lone  # outside the handler, so that its context stays its own
