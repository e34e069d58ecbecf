"""The locks that a write holds.

The lock excludes npm's proper-lockfile and the users of flock. A Linux write lease also keeps out
a writer that takes no lock.
"""

import _thread
import fcntl
import os
import stat
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from inboxd.mailbox.stillness import observe, stamp_of
from inboxd.runtime import critical
from inboxd.runtime.cancel import pause
from inboxd.values.errors import FileError, UnsettledError

STALE_AFTER = 10.0
PATIENCE = 15.0  # outlasts a dead holder, whose mtime may lie 1 s ahead
_REFRESH_EVERY = 1.0
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

# When this process may next take each lock that it has just held.
_rest_until: dict[str, float] = {}


class LockBusyError(FileError):
    """Somebody else kept the lock for as long as we waited."""


class DirectoryLock:
    """proper-lockfile's lock: an empty directory whose mtime its holder keeps fresh.

    We hold the directory open. That pins its inode number, so a successor's directory at the
    same path can never be taken for ours.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor = -1
        self._status: os.stat_result | None = None

    def try_acquire(self) -> bool:
        if self._make() or (remove_if_stale(self.path) and self._make()):
            with suppress(FileNotFoundError):  # a Node contender took it for the stale one
                self._descriptor = os.open(self.path, _FOLDER)
                self._status = os.fstat(self._descriptor)
                return True
        return False

    def _make(self) -> bool:
        try:
            os.mkdir(self.path)
        except FileExistsError:
            return False
        return True

    def unpin(self) -> None:
        """Close the descriptor, but keep the lock.

        We then know our directory by its timestamps too, so it must not be refreshed any more.
        """
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def _is_ours(self) -> bool:
        if self._descriptor >= 0:
            return _is_at(self._descriptor, self.path)
        with suppress(FileNotFoundError):
            return bool(self._status and stamp_of(os.lstat(self.path)) == stamp_of(self._status))
        return False

    def release(self) -> None:
        try:
            if self._is_ours():
                with suppress(FileNotFoundError):
                    os.rmdir(self.path)
        finally:
            self.unpin()

    def refresh(self) -> None:
        with suppress(OSError):
            os.utime(self._descriptor)

    def confirm(self) -> None:
        """Call just before a write shows: a holder that was stopped may have lost the lock."""
        if not self._is_ours():
            raise UnsettledError(f"{self.path}: another program took the lock over")


def _is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.lstat(path))
    except FileNotFoundError:
        return False


def _try_flock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # this file system has no flock, so nobody holds one
    return True


def looks_old(status: os.stat_result) -> bool:
    """Whether the lock is dated long ago, or far ahead, as after the clock was set back."""
    return abs(time.time() - status.st_mtime) > STALE_AFTER


def is_stale(lock_path: str, status: os.stat_result) -> bool:
    """Its date may be by another clock, so we must also have seen that nobody refreshes it."""
    is_old = time.time() - status.st_mtime > STALE_AFTER
    return observe(lock_path, status).seconds > (_REFRESH_EVERY * 1.25 if is_old else STALE_AFTER)


def proves_stale(lock_path: str) -> bool:
    """Watch a lock that looks old until that is certain, or until it changes."""
    with suppress(OSError):
        first = os.lstat(lock_path)
        while looks_old(status := os.lstat(lock_path)) and stamp_of(status) == stamp_of(first):
            if is_stale(lock_path, status):
                return True
            pause(0.05)
    return False


def remove_if_stale(lock_path: str, *, regular_file: bool = False) -> bool:
    """Remove a lock that nobody holds. Of two that try at once, only one removes anything."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK if regular_file else _FOLDER
    try:
        descriptor = os.open(lock_path, flags)
    except OSError:
        return False
    try:
        stale = is_stale(lock_path, os.fstat(descriptor))
        if stale and _try_flock(descriptor) and _is_at(descriptor, lock_path):
            (os.unlink if regular_file else os.rmdir)(lock_path)
            return True
    except OSError:
        pass  # gone meanwhile, or not empty; whoever waits for it will name it
    finally:
        os.close(descriptor)
    return False


def lock_path_of(path: str) -> str:
    return os.path.realpath(path) + ".lock"


def _flock_paths(path: str) -> list[str]:
    """The lock files of the flock conventions, where somebody has made them."""
    candidates = (f"{os.path.dirname(path)}/.lock", os.path.splitext(path)[0] + ".lock")
    return [candidate for candidate in candidates if os.path.isfile(candidate)]


def _try_all(lock: DirectoryLock, flock_paths: list[str], held: ExitStack) -> str | None:
    """Take every lock or none, so that waiting for one never holds up the users of another.

    Returns the path that was in the way, if any.
    """
    for flock_path in flock_paths:
        with suppress(FileNotFoundError):
            descriptor = os.open(flock_path, os.O_RDONLY | os.O_NONBLOCK)
            held.callback(_release_flock, descriptor)
            if not _try_flock(descriptor):
                return flock_path
    return None if lock.try_acquire() else lock.path


def _release_flock(descriptor: int) -> None:
    with suppress(OSError):  # closing is not enough while a starting subprocess shares it
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _busy(obstacle: str, path: str) -> LockBusyError:
    with suppress(OSError):
        if obstacle == lock_path_of(path) and not stat.S_ISDIR(os.lstat(obstacle).st_mode):
            return LockBusyError(
                f"{obstacle} is a regular file, which blocks every writer;"
                " `inboxd doctor --fix` removes it if nobody holds it"
            )
    return LockBusyError(f"{obstacle} is held by another program")


@contextmanager
def _refreshed(lock: DirectoryLock) -> Iterator[None]:
    released, guard = threading.Event(), threading.Lock()

    def refresh() -> None:
        while not released.wait(_REFRESH_EVERY):
            with guard:
                if not released.is_set():
                    lock.refresh()

    # `Thread.start` waits until the thread runs, which would slow every send.
    _thread.start_new_thread(refresh, ())
    try:
        yield
    finally:
        with guard:
            released.set()


def _jitter(least: float, most: float) -> float:
    return least + (most - least) * os.urandom(1)[0] / 255


def _rest(lock_path: str, held: float, contended: bool) -> None:
    """Leave the lock free most of the time, since Claude Code gives up after 11 tries."""
    now = time.monotonic()
    for other, until in list(_rest_until.items()):
        if until < now:
            _rest_until.pop(other, None)
    _rest_until[lock_path] = now + min(held * (20 if contended else 4), 0.5)


@contextmanager
def locked(path: str, patience: float = PATIENCE) -> Iterator[DirectoryLock]:
    """Hold the locks on `path`. With no patience there is one try, and no rest before it."""
    lock, contended = DirectoryLock(lock_path_of(path)), False
    if patience:
        pause(min(patience, _rest_until.get(lock.path, 0) - time.monotonic()))
    deadline = time.monotonic() + patience
    while True:
        with critical.section(), ExitStack() as held:
            if not (obstacle := _try_all(lock, _flock_paths(path), held)):
                taken = time.monotonic()
                try:
                    with _refreshed(lock):
                        yield lock
                finally:
                    lock.release()
                    if patience:
                        _rest(lock.path, time.monotonic() - taken, contended)
                return
        if time.monotonic() >= deadline:
            raise _busy(obstacle, path)
        contended = True
        pause(_jitter(0.002, 0.012))


@contextmanager
def all_locked(paths: Sequence[str]) -> Iterator[list[DirectoryLock]]:
    """Hold the locks on a folder's inboxes briefly, with few descriptors however many they are."""
    locks, deadline = [DirectoryLock(lock_path_of(p)) for p in paths], time.monotonic() + PATIENCE
    while True:
        with critical.section(), ExitStack() as held:
            for number, (path, lock) in enumerate(zip(paths, locks, strict=True)):
                # The inboxes share the folder's flock, so it is taken only once.
                if obstacle := _try_all(lock, [] if number else _flock_paths(path), held):
                    error = _busy(obstacle, path)
                    break
                held.callback(lock.release)
                lock.unpin()
            else:
                yield locks
                return
        if time.monotonic() >= deadline:
            raise error
        pause(_jitter(0.02, 0.1))


class OpenElsewhereError(UnsettledError):
    """No lease can be had while anybody else has the file open."""


@contextmanager
def leased(path: str) -> Iterator[int | None]:
    """A descriptor on `path` during whose life every other opener waits.

    None where leases are not to be had: not Linux, not our file, or a network file system.
    """
    descriptor = _take_lease(path)
    try:
        yield descriptor
    finally:
        if sys.platform == "linux" and descriptor is not None:
            with suppress(OSError):  # closing is not enough if a forked child shares it
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            os.close(descriptor)


def _take_lease(path: str) -> int | None:
    import signal  # imported late, so that `send` starts faster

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
