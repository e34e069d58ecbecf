"""Keeping a long-running process's memory flat under glibc."""

import ctypes
import sys

_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Scans move among worker threads, and each thread's own heap would grow to hold an inbox.

    Call it before any thread starts.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)
