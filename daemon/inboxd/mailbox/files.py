"""Reading a shared file without blocking, and replacing one without showing half of it."""

import errno
import os
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from inboxd.mailbox.lock import DirectoryLock
from inboxd.mailbox.stillness import SETTLED_BY, may_be_in_mid_write, observe, stamp_of
from inboxd.runtime.cancel import pause
from inboxd.runtime.disk import copy_access, naming, sync, write_all
from inboxd.values.errors import DamagedError, FileError, UnsettledError

T = TypeVar("T")
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def unparsable(path: str, status: os.stat_result, cause: object) -> FileError:
    kind = UnsettledError if may_be_in_mid_write(path, status) else DamagedError
    return kind(f"{path}: {cause}")


def is_absent(error: OSError) -> bool:
    return error.errno in _ABSENT


def read_file(path: str, max_bytes: int) -> tuple[bytes, os.stat_result] | None:
    """The content and status of a regular file, or None if `path` is not one."""
    with naming(path, "read"):
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                return None
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            if is_absent(error):
                return None
            raise
        try:
            return read_descriptor(descriptor, path, max_bytes)
        finally:
            os.close(descriptor)


def read_descriptor(descriptor: int, path: str, max_bytes: int) -> tuple[bytes, os.stat_result]:
    status = os.fstat(descriptor)
    if status.st_size > max_bytes:
        raise FileError(
            f"{path}: {status.st_size:,} bytes is over the limit of {max_bytes:,}"
            " (max_inbox_bytes in the config)"
        )
    raw = os.read(descriptor, status.st_size)
    while len(raw) < status.st_size and (more := os.read(descriptor, status.st_size - len(raw))):
        raw += more
    if not raw:
        # A truncation shows its size before its mtime, and so looks like an old, empty file.
        # This seek takes the inode's lock, which makes it wait until both have changed.
        with suppress(OSError):
            os.lseek(descriptor, 0, os.SEEK_DATA)
    after = os.fstat(descriptor)
    observe(path, after)
    if (after.st_size, after.st_mtime_ns) != (len(raw), status.st_mtime_ns):
        raise UnsettledError(f"{path}: it changed while it was read")
    return raw, after


def when_settled(action: Callable[[], T], patience: float = SETTLED_BY) -> T:
    """Repeat `action` while another program is in its way."""
    deadline = time.monotonic() + patience
    delay = 0.001
    while True:
        try:
            return action()
        except UnsettledError:
            if time.monotonic() >= deadline:
                raise
        pause(delay)
        delay = min(delay * 1.5, 0.05)


def temp_path_of(real_path: str) -> str:
    # Each file always has the same temporary name. The file's lock keeps other writers off that
    # name, and the next write clears what a crash left there.
    folder, name = os.path.split(real_path)
    return f"{folder}/.inboxd-{zlib.crc32(os.fsencode(name)):08x}.tmp"


def replace_file(
    lock: DirectoryLock, raw: bytes, old: os.stat_result | None, staging: str | None = None
) -> None:
    """Put `raw` in the locked file, provided that it is still as `old` found it.

    `staging` is a file of the caller's to write through, which is gone only if this succeeded.
    Call `sync_folder` once the lock is released, to make the rename durable.
    """
    path = lock.path.removesuffix(".lock")
    temp = staging or temp_path_of(path)
    if staging:
        descriptor = os.open(temp, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW)
    else:
        with suppress(FileNotFoundError):
            os.unlink(temp)
        descriptor = os.open(temp, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666)
    try:
        if old:
            copy_access(descriptor, old)
        write_all(descriptor, raw)
        sync(descriptor)
        lock.confirm()
        _require_unchanged(path, old)
        os.rename(temp, path)
    except BaseException:
        with suppress(OSError):
            if staging:
                os.ftruncate(descriptor, 0)
            elif os.path.samestat(os.fstat(descriptor), os.lstat(temp)):  # else another writer's
                os.unlink(temp)
        raise
    finally:
        os.close(descriptor)


@contextmanager
def kept_open(path: str) -> Iterator[None]:
    """Hold the file open, so that a rename over it need not wait for its blocks to be freed."""
    with ExitStack() as closing:
        with suppress(OSError):
            closing.callback(os.close, os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        yield


def _require_unchanged(path: str, old: os.stat_result | None) -> None:
    """The last moment to notice a writer that takes no lock."""
    try:
        now = os.stat(path)
    except FileNotFoundError:
        now = None
    if now and not stat.S_ISREG(now.st_mode):
        raise FileError(f"{path} is not a regular file")
    if (now and stamp_of(now)) != (old and stamp_of(old)):
        raise UnsettledError(f"{path}: a program that takes no lock keeps rewriting it")


def sync_folder(path: str) -> None:
    """Make the name of the file at `path` durable."""
    with suppress(OSError):  # the write is visible, so an error now would invite a duplicate
        descriptor = os.open(os.path.dirname(os.path.realpath(path)), os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


def make_folder(path: str) -> None:
    """One level only, so that a team that has gone is never made again."""
    if not os.path.isdir(path):
        with suppress(FileExistsError):
            os.mkdir(path)
            sync_folder(path)
