"""Lets synchronous work notice that the task waiting for it was cancelled, or that time is up."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

# Set in worker threads by threads.py. It raises when the work should stop.
CHECK: ContextVar[Callable[[], None] | None] = ContextVar("inboxd_cancel_check", default=None)
_DEFERRED: ContextVar[Callable[[], None] | None] = ContextVar("inboxd_deferred", default=None)
_DEADLINE: ContextVar[float] = ContextVar("inboxd_deadline", default=math.inf)

SLICE = 0.02  # the longest that a wait goes without a checkpoint


def checkpoint() -> None:
    if check := CHECK.get():
        check()


class OverdueError(BaseException):
    """A wait passed its `deadline`. Like a cancellation, it goes through every `except`."""


@contextmanager
def deadline(moment: float) -> Iterator[None]:
    """After this moment on the monotonic clock, any wait raises OverdueError. Work goes on."""
    token = _DEADLINE.set(moment)
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def before_waiting() -> None:
    checkpoint()
    if time.monotonic() >= _DEADLINE.get():
        raise OverdueError


def defer() -> None:
    """Run to the end from here on, because the result must reach the caller."""
    _DEFERRED.set(CHECK.get() or _DEFERRED.get())
    CHECK.set(None)


@contextmanager
def shielded() -> Iterator[None]:
    """Clean-up, which a cancelled caller needs as much as any."""
    token = CHECK.set(None)
    try:
        with deadline(math.inf):
            yield
    finally:
        CHECK.reset(token)


class _Skipped(BaseException):
    pass


@contextmanager
def dispensable() -> Iterator[None]:
    """A wait that a deferred cancellation or a deadline cuts short. The work after it goes on."""
    deferred = _DEFERRED.get()

    def check() -> None:
        try:
            assert deferred
            deferred()
        except BaseException:
            raise _Skipped from None

    token = CHECK.set(check if deferred else CHECK.get())
    try:
        with suppress(_Skipped, OverdueError):
            yield
    finally:
        CHECK.reset(token)


def pause(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        before_waiting()
        time.sleep(min(left, SLICE))
    checkpoint()


def wait(event: threading.Event, seconds: float) -> None:
    """Until it is set. Only a wait that can be cancelled wakes meanwhile."""
    end, longest = time.monotonic() + seconds, SLICE if CHECK.get() else threading.TIMEOUT_MAX
    while (left := end - time.monotonic()) > 0 and not event.wait(min(left, longest)):
        checkpoint()
