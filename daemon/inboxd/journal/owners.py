"""Which process owns a subscription. It holds a lock file, which the system frees if it dies."""

import fcntl
import hashlib
import os
from contextlib import suppress

from filelock import FileLock, Timeout

from inboxd.mailbox.files import naming
from inboxd.values.errors import RefusedError

_PROBE_PATIENCE = 0.25  # `is_alive` holds the lock for a moment


class Owner:
    def __init__(self, state_dir: str, name: str | None) -> None:
        self._name = name
        self._folder = f"{state_dir}/owners"
        digest = hashlib.sha256(name.encode()).hexdigest()[:24] if name else os.urandom(12).hex()
        self.file_name = f"{'named' if name else 'unnamed'}-{digest}.lock"
        self._lock = FileLock(f"{self._folder}/{self.file_name}", mode=0o600, thread_local=False)

    def acquire(self) -> None:
        if not self.try_acquire(_PROBE_PATIENCE):
            raise RefusedError(
                f"the subscription {self._name!r} is already running; `inboxd status` shows"
                " where. To wait until it ends, give --standby (or the option `standby`)"
            )

    def try_acquire(self, patience: float = 0) -> bool:
        """Does nothing if it is held, unless the state folder was removed meanwhile."""
        if self._lock.is_locked and os.path.exists(self._lock.lock_file):
            return True
        self._lock.release(force=True)
        with naming(self._lock.lock_file, "lock"):
            os.makedirs(self._folder, 0o700, exist_ok=True)
            with suppress(Timeout):
                self._lock.acquire(timeout=patience, poll_interval=0.01)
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


def remove(state_dir: str, file_name: str) -> None:
    with suppress(OSError):
        os.unlink(f"{state_dir}/owners/{file_name}")
