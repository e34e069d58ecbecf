"""Running synchronous work off the event loop, and waking tasks."""

import math
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import anyio
import anyio.abc
import anyio.from_thread
import anyio.to_thread

from inboxd.runtime import cancel

T = TypeVar("T")


class _Abandoned(BaseException):
    """Unwinds a thread whose caller was cancelled by asyncio itself."""


async def run_to_its_end(work: Callable[[], T], on_cancel: Callable[[], None] = lambda: None) -> T:
    """Run `work` in a thread that does not queue behind the host's, and never lose its result.

    anyio's cancellation waits for a thread. asyncio's own does not, so here it is made to; if the
    work then succeeds, the cancellation is put off until the caller's next await.
    """
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    try:
        await anyio.to_thread.run_sync(run, limiter=anyio.CapacityLimiter(1))
    except anyio.get_cancelled_exc_class() as cancellation:
        if future.cancel():
            raise
        on_cancel()
        while not future.done():
            with suppress(type(cancellation)), anyio.CancelScope(shield=True):
                await anyio.sleep(0.002)
        if future.exception():
            raise
        _cancel_again()
    return future.result()


def _cancel_again() -> None:
    import asyncio

    task = asyncio.current_task()
    assert task
    requests = task.cancelling()

    def unless_withdrawn() -> None:  # as `asyncio.timeout` does on its way out
        if task.cancelling() >= requests and not task.done():
            task.uncancel()
            task.cancel()

    task.get_loop().call_soon(unless_withdrawn)


class Workers:
    """Threads that stop at a checkpoint if cancelled."""

    def __init__(self) -> None:
        self._last_checkpoints: dict[int, float] = {}

    async def run(self, work: Callable[[], T]) -> T:
        abandoned = threading.Event()

        def check() -> None:
            self._last_checkpoints[threading.get_ident()] = time.monotonic()
            if abandoned.is_set():
                raise _Abandoned
            anyio.from_thread.check_cancelled()

        def checked() -> T:
            cancel.CHECK.set(check)
            self._last_checkpoints[threading.get_ident()] = time.monotonic()
            try:
                return work()
            finally:
                del self._last_checkpoints[threading.get_ident()]

        return await run_to_its_end(checked, abandoned.set)

    def stalled_for(self) -> float:
        """Seconds since the slowest thread last showed a sign of life."""
        now = time.monotonic()
        return now - min(self._last_checkpoints.copy().values(), default=now)


async def in_thread(work: Callable[[], T]) -> T:
    return await Workers().run(work)


async def in_abandonable_thread(work: Callable[[], T]) -> T:
    """For work that has no checkpoints. If the caller is cancelled, the thread goes on alone."""
    limiter = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=limiter)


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


def is_being_cancelled() -> bool:
    if anyio.current_effective_deadline() == -math.inf:
        return True
    asyncio = sys.modules.get("asyncio")
    try:
        return not asyncio or bool(asyncio.current_task().cancelling())
    except RuntimeError:  # trio
        return True
