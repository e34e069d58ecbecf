"""Ending with our terminal, even if its SIGHUP does not reach us.

The system sends that signal only to a session's leader, and a wrapper need not pass it on.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

_LOOK_EVERY = 0.25  # poll() would need no timer, but does not work on a terminal on macOS
_SIGNAL_COMES_WITHIN = 5.0


class Terminal:
    """The terminal that this process has now, if it has one."""

    def __init__(self) -> None:
        self._streams = {stream for stream in (0, 1, 2) if os.isatty(stream)}
        self._is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._gone_at: float | None = None

    def _has_gone(self) -> bool:
        if self._gone_at is None and not all(map(os.isatty, self._streams)):
            self._gone_at = time.monotonic()
        return self._gone_at is not None

    @property
    def explains_a_hangup(self) -> bool:
        """Whether a SIGHUP that comes now is the terminal's, and not a person's `kill -HUP`."""
        if self._is_under_nohup or not self._has_gone():
            return False
        return time.monotonic() < (self._gone_at or 0) + _SIGNAL_COMES_WITHIN

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Meanwhile we send ourselves SIGHUP when it goes, if our output or our log goes to it.

        Whoever has sent both elsewhere, or has the signal ignored, means us to go on.
        """
        is_over = threading.Event()

        def wait() -> None:
            while not is_over.wait(_LOOK_EVERY):
                if self._has_gone():
                    if self._streams & {1, 2}:
                        os.kill(os.getpid(), signal.SIGHUP)
                    return

        if self._streams and not self._is_under_nohup:
            threading.Thread(target=wait, name="inboxd terminal", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()


def heed_hangups_if_on_screen() -> None:
    """A command whose whole work is to print is of no use on a closed terminal.

    So it does not keep an ignored SIGHUP that it has inherited. `nohup` sends its output to a file.
    """
    if os.isatty(1):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


@contextmanager
def ending_with_the_screen() -> Iterator[None]:
    """For such a command, if it has no handler for SIGHUP."""
    heed_hangups_if_on_screen()
    with Terminal().watched() if os.isatty(1) else nullcontext():
        yield
