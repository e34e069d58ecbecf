"""Linux write leases: the one way to edit a file beside a writer that takes no lock."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from inboxd.values.errors import UnsettledError


class OpenElsewhereError(UnsettledError):
    """No lease can be had while anybody else has the file open."""


@contextmanager
def leased(path: str) -> Iterator[int | None]:
    """A descriptor on `path` during whose life every other opener waits.

    None where leases are not to be had: not Linux, not our file, or a network file system.
    """
    descriptor = _take(path)
    try:
        yield descriptor
    finally:
        if sys.platform == "linux" and descriptor is not None:
            with suppress(OSError):  # closing is not enough if a forked child shares it
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            os.close(descriptor)


def _take(path: str) -> int | None:
    import signal  # `send` is spared it

    descriptor = None
    try:
        if sys.platform == "linux":
            descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
            # A waiting opener is announced with SIGIO, which kills; SIGURG is ignored.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError as error:
        if descriptor is not None:
            os.close(descriptor)
        if isinstance(error, BlockingIOError):
            raise OpenElsewhereError(f"{path}: another program has it open") from None
        return None
    return descriptor
