"""Lets long synchronous work notice that the async task waiting for it was cancelled."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

# Set in worker threads by threads.py. It raises when the work should stop.
CHECK: ContextVar[Callable[[], None] | None] = ContextVar("inboxd_cancel_check", default=None)
_DEFERRED: ContextVar[Callable[[], None] | None] = ContextVar("inboxd_deferred", default=None)

SLICE = 0.02  # the longest that a wait goes without a checkpoint


def checkpoint() -> None:
    if check := CHECK.get():
        check()


def defer() -> None:
    """Run to the end from here on, because the result must reach the caller."""
    _DEFERRED.set(CHECK.get() or _DEFERRED.get())
    CHECK.set(None)


@contextmanager
def shielded() -> Iterator[None]:
    """Clean-up, which a cancelled caller needs as much as any."""
    token = CHECK.set(None)
    try:
        yield
    finally:
        CHECK.reset(token)


class _Skipped(BaseException):
    pass


@contextmanager
def dispensable() -> Iterator[None]:
    """A wait that a deferred cancellation cuts short, after which the work goes on."""
    deferred = _DEFERRED.get()

    def check() -> None:
        try:
            assert deferred
            deferred()
        except BaseException:
            raise _Skipped from None

    token = CHECK.set(check if deferred else CHECK.get())
    try:
        with suppress(_Skipped):
            yield
    finally:
        CHECK.reset(token)


def pause(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    checkpoint()
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, SLICE))
        checkpoint()
