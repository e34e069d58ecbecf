"""The doorbell: telling inboxd's other processes at once that there is something to look at.

Each process that waits has a named pipe in the state folder. A ring is only a hint, so it never
waits and never fails: file events and the sweep find whatever a lost one was about.
"""

import errno
import os
import stat
from contextlib import suppress

FOLDER = "bells"
JOURNAL = ""  # a ring about the journal, and not about an inbox's path
_ATOMIC_BYTES = 512  # a longer write to a pipe might be mixed with another's


def ring(state_dir: str, about: str = JOURNAL) -> None:
    folder, message = f"{state_dir}/{FOLDER}", os.fsencode(about) + b"\0"
    with suppress(OSError):
        for name in os.listdir(folder) if len(message) <= _ATOMIC_BYTES else ():
            if not name.startswith("."):
                with suppress(OSError):
                    _ring(f"{folder}/{name}", message)


def _ring(path: str, message: bytes) -> None:
    try:
        pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError as error:
        if error.errno == errno.ENXIO:  # nobody reads it, so its process has died
            os.unlink(path)
        return
    try:
        # With a reader of our own, one that exits this moment cannot cause a SIGPIPE.
        reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if stat.S_ISFIFO(os.fstat(pipe).st_mode):
                os.write(pipe, message)
        finally:
            os.close(reader)
    finally:
        os.close(pipe)
