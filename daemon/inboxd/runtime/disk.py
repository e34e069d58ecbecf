"""Writing bytes whole and durably, with errors that name the file."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from inboxd.values.errors import FileError, UnsettledError


@contextmanager
def naming(path: str, verb: str) -> Iterator[None]:
    """Turns the system's errors into ours."""
    try:
        yield
    except BlockingIOError:
        raise UnsettledError(f"{path}: another program holds a lease on it") from None
    except OSError as error:
        raise FileError(f"cannot {verb} {path}: {error.strerror or error}") from error


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:  # a parent such as Node may have made a pipe non-blocking
            import select  # imported late, so that `send` starts faster

            select.select([], [descriptor], [])


def sync(descriptor: int) -> None:
    """On macOS `fsync` stops at the drive's cache. Not every file system there can do better."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def save_private(path: str, raw: bytes) -> None:
    """Replace a file in the state folder, which only this process writes."""
    with naming(path, "write"):
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        descriptor = os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            write_all(descriptor, raw)
            sync(descriptor)
        finally:
            os.close(descriptor)
        os.rename(f"{path}.new", path)
