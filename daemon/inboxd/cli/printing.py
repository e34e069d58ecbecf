"""What `watch` puts on standard output: events, or what a command prints."""

import os
import select
import stat
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from inboxd.cli import output
from inboxd.runtime import log
from inboxd.runtime.threads import from_any_thread, in_abandonable_thread
from inboxd.values.errors import FileError
from inboxd.values.event import Event
from inboxd.values.outcome import DONE, INTERRUPTED, Job, Outcome
from inboxd.values.text import printable

_ECHO_PATIENCE = 1.0


class Printer:
    """The handler of a `watch` with no action. Printing is success."""

    def __init__(self, as_json: bool, whole: bool) -> None:
        """What is marked read is never seen again, so a consumer prints it `whole`."""
        self.stop: Callable[[], None] = lambda: None
        self.error: Exception | None = None
        self._as_json, self._whole = as_json, whole

    async def __call__(self, job: Job) -> Outcome:
        try:
            # In a thread that can be left behind, since the reader may never read again.
            await in_abandonable_thread(partial(self._print, job.event))
        except (output.ClosedError, FileError) as error:
            self.error = error
            self.stop()
            return INTERRUPTED
        return DONE

    def stop_when_nobody_reads(self) -> None:
        """Else a quiet inbox would keep the process, and its name, long after `| head -1`."""

        def wait() -> None:
            (poll := select.poll()).register(1, select.POLLERR | select.POLLHUP)
            poll.poll()
            stop()

        stop = from_any_thread(self.stop)
        with suppress(OSError):
            if stat.S_ISFIFO(mode := os.fstat(1).st_mode) or stat.S_ISSOCK(mode):
                threading.Thread(target=wait, name="inboxd reader", daemon=True).start()

    def _print(self, event: Event) -> None:
        if self._as_json:
            output.say_json(event.to_dict())
        else:
            from inboxd.cli.display import show_brief, show_whole  # scripts are spared rich

            (show_whole if self._whole else show_brief)(event)


class Echo:
    """Passes on a command's output, and drops it rather than wait for a reader who has stalled."""

    def __init__(self) -> None:
        self._stalled = False

    def __call__(self, chunk: bytes, is_error: bool) -> None:
        descriptor = 2 if is_error else 1
        if os.isatty(descriptor):
            chunk = printable(chunk.decode(errors="replace")).encode()
        elif is_error:
            return  # standard error is JSON lines
        with suppress(OSError):
            for start in range(0, len(chunk), select.PIPE_BUF):
                was_stalled, patience = self._stalled, 0 if self._stalled else _ECHO_PATIENCE
                self._stalled = not select.select([], [descriptor], [], patience)[1]
                if self._stalled:
                    if not was_stalled:
                        log.warning("output_dropped")
                    return
                os.write(descriptor, chunk[start : start + select.PIPE_BUF])
