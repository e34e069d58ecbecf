"""Writing bytes whole and durably, with errors that name the file or say that the disk is full."""

import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from inboxd.values.errors import FileError, UnsettledError

DRAFT = ".inboxd-draft-"  # a kill may leave a file whose name begins so
_LEAST_ROOM, _LEAST_FILES = 256 << 10, 4  # a send needs a lock, and a copy of its inbox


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


def save(
    path: str, raw: bytes, *, mode: int = 0o600, like: os.stat_result | None = None,
    is_synced: bool = True, draft: str | None = None,
) -> None:  # fmt: skip
    """Replace a file in one step. It gets `mode` less the umask, or the access of the file `like`.

    This is for a file that has no lock. mailbox/files.py replaces those that others write too.
    """
    folder, name = os.path.split(path)
    draft = draft or f"{folder}/{DRAFT}{name[:64]}-{os.urandom(4).hex()}"
    with naming(path, "write"):
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            if like:
                copy_access(descriptor, like)
            write_all(descriptor, raw)
            if is_synced:
                sync(descriptor)
            os.rename(draft, path)
        except BaseException:
            remove(draft)
            raise
        finally:
            os.close(descriptor)


def save_private(path: str, raw: bytes, *, is_synced: bool = True) -> None:
    """`save` in a folder that is made if need be, and that only its owner can enter."""
    with naming(path, "write"):
        make_private(os.path.dirname(path))
    save(path, raw, is_synced=is_synced)


def make_private(folder: str) -> None:
    """`os.makedirs` would give the mode to the last folder alone, and not to the state folder."""
    for each in (os.path.dirname(folder), folder):
        os.makedirs(each, 0o700, exist_ok=True)


def copy_access(descriptor: int, like: os.stat_result) -> None:
    for owner in ((like.st_uid, -1), (-1, like.st_gid)):
        with suppress(OSError):  # only root may give a file away
            os.fchown(descriptor, *owner)
    os.fchmod(descriptor, stat.S_IMODE(like.st_mode))


def remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def remove_older(folder: str, seconds: float) -> None:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if time.time() - entry.stat().st_mtime > seconds:
                os.unlink(entry)


def why_full(folders: Iterable[str]) -> str | None:
    """Says so if one of these folders is on a disk with no room left for mail."""
    for folder in folders:
        with suppress(OSError):
            disk = os.statvfs(folder)
            if disk.f_flag & os.ST_RDONLY:  # such a disk often shows no room, and needs none
                continue
            # Root may use the blocks that are reserved for it.
            room = disk.f_frsize * (disk.f_bavail if os.geteuid() else disk.f_bfree)
            if disk.f_blocks and room < _LEAST_ROOM:
                return f"the disk that holds {folder} is full"
            if disk.f_files and disk.f_favail < _LEAST_FILES:
                return f"the disk that holds {folder} is full: it can take no more files"
    return None


def is_for_lack_of_room(error: BaseException | None) -> bool:
    """Whether a full disk or a quota caused this error, or one that led to it."""
    while error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return True
        error = error.__cause__
    return False
