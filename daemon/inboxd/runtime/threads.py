"""Running synchronous work off the event loop, and waking tasks."""

import math
import sys
import threading
import time
import types
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Hashable
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import Context
from typing import Any, TypeVar, cast

import anyio
import anyio.abc
import anyio.from_thread
import anyio.lowlevel
import anyio.to_thread

from inboxd.runtime import cancel

T = TypeVar("T")
_MOST_IN_TURN = 16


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


class _Turns:
    """One event loop's queues for `in_turn`."""

    def __init__(self) -> None:
        self.threads = anyio.Semaphore(_MOST_IN_TURN)
        self.queues: dict[Hashable, anyio.Lock] = {}
        self.users = Counter[Hashable]()


_turns = anyio.lowlevel.RunVar[_Turns]("inboxd_turns")


async def in_turn(key: Hashable, work: Callable[[], T], deadline: float) -> T:
    """`in_thread`, after the earlier calls with this key, and beside only a few others.

    At `deadline`, on the monotonic clock, it stops waiting for its turn and runs `work` anyway.
    """
    if not (turns := _turns.get(None)):
        _turns.set(turns := _Turns())
    queue = turns.queues.setdefault(key, anyio.Lock())
    turns.users[key] += 1
    try:
        async with AsyncExitStack() as turn:
            with anyio.move_on_after(deadline - time.monotonic()):
                await turn.enter_async_context(queue)
                await turn.enter_async_context(turns.threads)
            return await in_thread(work)
    finally:
        turns.users[key] -= 1
        if not turns.users[key]:
            del turns.users[key], turns.queues[key]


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


@types.coroutine
def in_context(context: Context, awaitable: Awaitable[T]) -> Generator[Any, Any, T]:
    """Await with these context variables in place of the task's own.

    A task of its own would do the same, but costs several times as much as a quick handler.
    """
    steps = awaitable.__await__()
    resume: Callable[[Any], Any] = steps.send
    value: Any = None
    while True:
        try:
            request = context.run(resume, value)
        except StopIteration as stop:
            return cast(T, stop.value)
        try:
            resume, value = steps.send, (yield request)
        except BaseException as error:
            resume, value = steps.throw, error


def from_any_thread(action: Callable[[], None]) -> Callable[[], None]:
    """A function that has the running event loop call `action`, and does not wait for that.

    anyio's own way waits, which would hold its caller up for as long as the host blocks the loop.
    """
    if anyio.get_cancelled_exc_class().__module__.startswith("trio"):
        schedule = sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon
    else:
        schedule = sys.modules["asyncio"].get_running_loop().call_soon_threadsafe

    def call() -> None:
        with suppress(RuntimeError):  # the loop has ended
            schedule(action)

    return call
