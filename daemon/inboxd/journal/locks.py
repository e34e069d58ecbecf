"""Locks among inboxd's own processes: who holds the journal's, and who owns a subscription.

An owner holds a lock file, which the system frees if its process dies.
"""

import fcntl
import hashlib
import os
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from filelock import FileLock, Timeout

from inboxd.runtime import cancel, disk
from inboxd.runtime.disk import naming
from inboxd.runtime.processes import is_stopped
from inboxd.values.address import Inbox
from inboxd.values.entry import message_id
from inboxd.values.errors import JournalError, RefusedError

PATIENCE = 30.0
# Bytes of the -shm file, as SQLite's page on the WAL format documents them.
_WRITE_LOCK_BYTE, _IN_USE_BYTE = 120, 128


@contextmanager
def exclusively(path: str) -> Iterator[None]:
    lock, deadline = FileLock(path, mode=0o600, thread_local=False), time.monotonic() + PATIENCE
    nap = 0.001
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0)
        except Timeout:
            if time.monotonic() > deadline:
                raise JournalError(f"{path} is held by another process") from None
            cancel.pause(nap := min(nap * 1.5, cancel.SLICE))
    try:
        yield
    finally:
        lock.release()


def for_writing_to(state_dir: str, inbox: Inbox) -> AbstractContextManager[None]:
    """A lock among our own processes, for a look and a write to this inbox that go together."""
    return exclusively(f"{state_dir}/ask-{message_id(inbox, b'')[:2]}.lock")


def describe_writer(journal_path: str, pid: int | None) -> str:
    """A command line may hold message text, so it is left out."""
    cause = "another process keeps it locked"
    if pid and is_stopped(pid):
        cause = f"process {pid} was stopped while it had it locked; try `kill -CONT {pid}`"
    elif pid:
        cause = f"process {pid} keeps it locked; see `ps -p {pid}`"
    return f"cannot write to the journal {journal_path}: {cause}"


def writer_of(journal_path: str) -> int | None:
    """The other process that holds the write lock, if any; 0 if it is in another container."""
    return _holder_of(journal_path, _WRITE_LOCK_BYTE)


def other_user_of(journal_path: str) -> int | None:
    """Another process that has the journal open, if any; 0 if it is in another container."""
    return _holder_of(journal_path, _IN_USE_BYTE)


def _holder_of(journal_path: str, byte: int) -> int | None:
    # SQLite's own descriptor is borrowed: closing one of ours would drop all SQLite's locks.
    with suppress(OSError):
        wanted = os.stat(f"{journal_path}-shm")
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), wanted):
                    return _locker_of(descriptor, byte)
    return None


def _locker_of(descriptor: int, byte: int) -> int | None:
    """F_GETLK takes a C `struct flock`, whose fields are in another order on macOS."""
    if sys.platform == "linux":
        layout = struct.Struct("hhqqi4x")
        asked = layout.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
        kind, _, _, _, pid = layout.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, asked))
    else:
        layout = struct.Struct("qqihh")
        asked = layout.pack(byte, 1, 0, fcntl.F_WRLCK, os.SEEK_SET)
        _, _, pid, kind, _ = layout.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, asked))
    return None if kind == fcntl.F_UNLCK else max(0, int(pid))


PROBE_PATIENCE = 0.25  # `is_alive` holds the lock for a moment


class Owner:
    def __init__(self, state_dir: str, name: str | None) -> None:
        self._name = name
        self._folder = f"{state_dir}/owners"
        digest = hashlib.sha256(name.encode()).hexdigest()[:24] if name else os.urandom(12).hex()
        self.file_name = f"{'named' if name else 'unnamed'}-{digest}.lock"
        self._lock = FileLock(f"{self._folder}/{self.file_name}", mode=0o600, thread_local=False)
        self._inode = 0

    @property
    def is_held(self) -> bool:
        """False once the lock file is removed or replaced, since others then take us for dead."""
        with suppress(OSError):
            return self._lock.is_locked and os.stat(self._lock.lock_file).st_ino == self._inode
        return False

    def acquire(self) -> None:
        if not self.try_acquire(PROBE_PATIENCE):
            raise RefusedError(
                f"the subscription {self._name!r} is already running; `inboxd status` shows"
                " where. To wait until it ends, give --standby (or the option `standby`)"
            )

    def try_acquire(self, patience: float = 0) -> bool:
        """Does nothing if it is held, unless the state folder was removed meanwhile."""
        if self.is_held:
            return True
        self._lock.release(force=True)
        with naming(self._lock.lock_file, "lock"):
            disk.make_private(self._folder)
            with suppress(Timeout):
                self._lock.acquire(timeout=patience, poll_interval=0.01)
                self._inode = os.stat(self._lock.lock_file).st_ino
        return self._lock.is_locked

    def release(self) -> None:
        # A name's file stays: removing it would let two processes lock two different files.
        if self._lock.is_locked and not self._name:
            with suppress(OSError):
                os.unlink(self._lock.lock_file)
        self._lock.release(force=True)


def is_alive(state_dir: str, file_name: str) -> bool:
    try:
        descriptor = os.open(f"{state_dir}/owners/{file_name}", os.O_RDONLY)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)  # shared, so probes do not clash
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError:
        return True
    finally:
        os.close(descriptor)
    return False


def remove_owner(state_dir: str, file_name: str) -> None:
    with suppress(OSError):
        os.unlink(f"{state_dir}/owners/{file_name}")


def _lock_of(state_dir: str, program: str) -> Owner:
    return Owner(state_dir, f"the\n{program}")  # no subscription can have such a name


@contextmanager
def as_the_only(state_dir: str, program: str) -> Iterator[Owner]:
    """For the bridge, the hub and the phone, of which a state folder has one each."""
    if not (lock := _lock_of(state_dir, program)).try_acquire(PROBE_PATIENCE):
        raise RefusedError(f"a {program} is running already for {state_dir}")
    try:
        yield lock
    finally:
        lock.release()


def is_running(state_dir: str, program: str) -> bool:
    return is_alive(state_dir, _lock_of(state_dir, program).file_name)
