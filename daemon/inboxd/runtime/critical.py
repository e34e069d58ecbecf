"""Critical sections: the moments in which a process must be neither forked nor stopped.

A child that is forked while a thread holds a lock inherits the lock but not the thread that would
free it. A process that is stopped while it holds one blocks all the others. So whatever holds a
shared lock does so inside a `section`, and a fork or a Ctrl-Z first waits in `pause`.

Keep a section short, and neither log nor use filelock in it: both have fork hooks with locks of
their own, which a waiting fork may already hold.
"""

import os
import signal
import threading
from collections.abc import Callable
from weakref import WeakSet


class _Gate:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._depths: dict[int, int] = {}  # of each thread that is in a section
        self.paused_by: int | None = None

    def __enter__(self) -> None:
        me = threading.get_ident()
        with self._lock:
            while me not in self._depths and self.paused_by not in (None, me):
                self._changed.wait()
            self._depths[me] = self._depths.get(me, 0) + 1

    def __exit__(self, *_: object) -> None:
        me = threading.get_ident()
        with self._lock:
            if depth := self._depths.pop(me, 1) - 1:
                self._depths[me] = depth
            elif self.paused_by:
                self._changed.notify_all()

    def pause(self) -> None:
        me = threading.get_ident()
        with self._lock:
            self._changed.wait_for(lambda: self.paused_by is None)
            self.paused_by = me
            self._changed.wait_for(lambda: self._depths.keys() <= {me})

    def resume(self) -> None:
        with self._lock:
            self.paused_by = None
            self._changed.notify_all()


_gate = _Gate()
_before_fork: list[Callable[[], None]] = []

# Files that a forked child closes at once, because somebody waits for their last copy to close.
not_for_children: "WeakSet[object]" = WeakSet()


def section() -> _Gate:
    """Use in a `with`. Any number of threads may be in one, and sections may nest."""
    return _gate


def pause() -> None:
    """Wait until no other thread is in a section, and keep them all out until `resume`."""
    _gate.pause()


def resume() -> None:
    _gate.resume()


def is_paused() -> bool:
    return _gate.paused_by is not None


def before_fork(action: Callable[[], None]) -> None:
    """Have `action` run before each fork, once no other thread is in a section."""
    _before_fork.append(action)


def _prepare_fork() -> None:
    pause()
    for action in _before_fork:
        action()


def _start_child() -> None:
    global _gate
    _gate = _Gate()
    for file in list(not_for_children):
        file.close()  # type: ignore[attr-defined]


os.register_at_fork(before=_prepare_fork, after_in_parent=resume, after_in_child=_start_child)


def defer_ctrl_z() -> None:
    """Put Ctrl-Z off until no thread is in a section. A second Ctrl-Z does not wait.

    Call it from the main thread, and only in a process of our own.
    """
    if signal.getsignal(signal.SIGTSTP) != signal.SIG_IGN:
        _arm()
        signal.signal(signal.SIGCONT, _arm)


def _arm(*_: object) -> None:
    signal.signal(signal.SIGTSTP, _on_ctrl_z)


def _on_ctrl_z(*_: object) -> None:
    signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    # Another thread does the waiting, since this one may be the one that holds the lock.
    threading.Thread(target=_stop_when_safe, name="inboxd suspend", daemon=True).start()


def _stop_when_safe() -> None:
    pause()
    try:
        signal.raise_signal(signal.SIGTSTP)  # returns once the process is continued
    finally:
        resume()
