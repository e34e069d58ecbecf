"""Handing freed memory back to the system, which glibc does not do by itself."""

import ctypes
import sys
from collections.abc import Callable

import anyio

from inboxd.engine.threads import in_thread

_EVERY = 5.0


async def trim_after_work(work_done: Callable[[], int]) -> None:
    """Inbox-sized buffers leave holes in each thread's heap, so a busy daemon would creep."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    done = 0
    while trim:
        await anyio.sleep(_EVERY)
        if done != (done := work_done()):
            await in_thread(lambda: trim(ctypes.c_size_t(0)))
