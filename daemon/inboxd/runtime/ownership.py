"""Saying, and asserting, which thread may use an object.

The engine's work moves among pooled threads, so most objects belong to whichever thread holds a
`Guard`. Those that an event loop drives belong to that loop's thread, which is their `Home`.
"""

import threading

from inboxd.runtime import cancel


class Guard:
    """A reentrant lock. A thread that waits for it can be cancelled."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holder: int | None = None
        self._depth = 0

    def acquire(self, wait: bool = True) -> bool:
        is_ours = self._lock.acquire(blocking=False)
        while wait and not is_ours:
            cancel.before_waiting()
            is_ours = self._lock.acquire(timeout=cancel.SLICE)
        if is_ours:
            self._holder, self._depth = threading.get_ident(), self._depth + 1
        return is_ours

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._holder = None
        self._lock.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def assert_held(self) -> None:
        assert self._holder == threading.get_ident(), "this thread does not hold the guard"


class Home:
    """The thread that made it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def assert_here(self) -> None:
        assert self._thread == threading.get_ident(), "this belongs to another thread's event loop"
