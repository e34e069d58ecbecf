"""Child processes: their variables, and running one to its end whatever it does with its pipes."""

import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO

from inboxd.runtime import cancel, critical

Echo = Callable[[bytes, bool], None]  # a chunk, and whether it is from standard error

_CHUNK = 1 << 16
_TERM_GRACE = 1.0
OUTPUT_TAIL = 4096
# These would let a child speak to systemd in our name.
_NOT_INHERITED = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "JOURNAL_STREAM")


class TooMuchOutputError(Exception):
    pass


class Child:
    """A process in a session of its own, so that Ctrl-C spares it and a timeout ends it all."""

    def __init__(
        self,
        argv: list[str],
        cwd: str | None,
        env: dict[str, str],
        echo: Echo | None,
        keep: int | None,
    ) -> None:
        """With `keep`, standard output is kept and not echoed, up to that many bytes."""
        self.tail = b""
        self.stdout = bytearray()
        self._echo, self._keep = echo, keep
        with critical.section():
            self._process = subprocess.Popen(
                argv, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if echo or keep else subprocess.STDOUT,
                cwd=cwd, env=env, start_new_session=True,
            )  # fmt: skip
            # The command would never see the end of its input while a forked child has the pipe.
            critical.not_for_children.add(self._process.stdin)
        self._outputs = [pipe for pipe in (self._process.stdout, self._process.stderr) if pipe]

    def finish(self, stdin: bytes, deadline: float | None) -> int:
        """Wait for the exit status.

        Cancellation kills the process group. After `deadline`, SIGTERM comes first.
        """
        try:
            self._pump(memoryview(stdin), None)
            return self._process.returncode
        except BaseException:
            try:
                if deadline is not None and time.monotonic() >= deadline:
                    self._signal(signal.SIGTERM)
                    with cancel.shielded():
                        self._pump(memoryview(b""), _TERM_GRACE)
            finally:
                self._signal(signal.SIGKILL)
            raise
        finally:
            self._close_input()
            self._process.wait()
            for pipe in self._outputs:
                threading.Thread(target=_discard, args=[pipe], daemon=True).start()

    def _close_input(self) -> None:
        """Python marks a file closed just before it closes the descriptor.

        A child that was forked between the two would keep the pipe open, and not know of it.
        """
        assert self._process.stdin
        with critical.section():
            self._process.stdin.close()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def _pump(self, stdin: memoryview, timeout: float | None) -> None:
        """Feed and drain the pipes until the process exits, or time runs out."""
        process, nap = self._process, 0.0002
        assert process.stdin
        deadline = None if timeout is None else time.monotonic() + timeout
        with selectors.PollSelector() as selector:
            for pipe in self._outputs:
                os.set_blocking(pipe.fileno(), False)
                selector.register(pipe, selectors.EVENT_READ)
            if stdin:
                os.set_blocking(process.stdin.fileno(), False)
                selector.register(process.stdin, selectors.EVENT_WRITE)
            # The exit is what counts: a grandchild may keep the pipes open for ever.
            while process.poll() is None:
                cancel.checkpoint()
                if deadline is not None and time.monotonic() >= deadline:
                    return
                if not selector.get_map():
                    time.sleep(nap := min(nap * 1.5, cancel.SLICE))
                    continue
                for key, _ in selector.select(cancel.SLICE):
                    if key.fileobj is not process.stdin:
                        self._read(selector, key)
                    elif not (stdin := _write(key.fd, stdin)):
                        selector.unregister(process.stdin)
                        self._close_input()
            for _ in range(32):  # what is left in the pipes, but not a grandchild's flood
                for key, _events in selector.select(0) if self._outputs else ():
                    if key.fileobj is not process.stdin:
                        self._read(selector, key)

    def _read(self, selector: selectors.BaseSelector, key: selectors.SelectorKey) -> None:
        pipe = next(pipe for pipe in self._outputs if pipe is key.fileobj)
        if chunk := os.read(key.fd, _CHUNK):
            self.tail = (self.tail + chunk)[-OUTPUT_TAIL:]
            if self._keep and pipe is self._process.stdout:
                self.stdout += chunk
                if len(self.stdout) > self._keep + 2:  # a last newline is not part of the answer
                    raise TooMuchOutputError
            elif self._echo:
                self._echo(chunk, pipe is self._process.stderr)
        else:
            selector.unregister(pipe)
            self._outputs.remove(pipe)
            pipe.close()


def _write(descriptor: int, data: memoryview) -> memoryview:
    try:
        return data[os.write(descriptor, data[:_CHUNK]) :]
    except BlockingIOError:
        return data
    except BrokenPipeError:  # it does not want its input
        return data[:0]


def _discard(pipe: IO[bytes]) -> None:
    """Closing the pipe would kill a background job that the hook left behind on purpose."""
    with pipe, suppress(OSError):
        os.set_blocking(pipe.fileno(), True)
        while pipe.read(_CHUNK):
            pass


def child_environment(extra: Mapping[str, str]) -> dict[str, str]:
    inherited = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
    return inherited | dict(extra)
