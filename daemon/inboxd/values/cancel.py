"""Lets long synchronous work notice that the async task waiting for it was cancelled."""

import time
from collections.abc import Callable
from contextvars import ContextVar

# Set in worker threads by engine/threads.py. It raises when the work should stop.
CHECK: ContextVar[Callable[[], None] | None] = ContextVar("inboxd_cancel_check", default=None)
SLICE = 0.02  # the longest that a wait goes without a checkpoint


def checkpoint() -> None:
    if check := CHECK.get():
        check()


def pause(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    checkpoint()
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, SLICE))
        checkpoint()
