"""Opening the journal, transactions on it, and setting a damaged one aside."""

import math
import os
import random
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from inboxd.engine import log
from inboxd.engine.faults import Faults
from inboxd.engine.journal import schema
from inboxd.values import cancel
from inboxd.values.errors import JournalError, JournalReplacedError, RefusedError, UnsettledError

Database = sqlite3.Connection

FILE_NAME = "journal.sqlite3"
_PATIENCE = 30.0
# SQLite syncs when it checkpoints the log, and when it next starts the log afresh, which cuts
# the file back to this size. Checkpoints begin a little above it. So while the file is no
# longer than this, a small commit syncs nothing.
_UNSYNCED_LOG_BYTES = 16_000_000
_CHECKPOINT_PAGES = 4000


class WouldBlockError(Exception):
    """A quick transaction would have had to wait. Nothing was written."""


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _is_damage(error: Exception) -> bool:
    return _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@contextmanager
def exclusively(path: str, patience: float = _PATIENCE) -> Iterator[None]:
    """A lock among inboxd's own processes and threads."""
    lock, deadline = FileLock(path, mode=0o600, thread_local=False), time.monotonic() + patience
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0)
        except Timeout:
            if time.monotonic() > deadline:
                raise JournalError(f"{path} is held by another process") from None
            cancel.pause(0.003)
    try:
        yield
    finally:
        lock.release()


class Journal:
    """One connection, which any thread may use."""

    def __init__(self, state_dir: str, faults: Faults) -> None:
        self.folder = state_dir
        self.path = f"{state_dir}/{FILE_NAME}"
        self.generation = 0  # row numbers mean nothing in another generation
        self._faults = faults
        self._lock = threading.Lock()
        self._db: Database | None = None
        self._inode = 0
        self._data_version = 0

    def open(self) -> None:
        """Connect, or connect afresh after JournalReplacedError."""
        self.close()
        try:
            self._make_folder()
            with self._lock, exclusively(f"{self.folder}/journal.lock"):
                try:
                    self._db = self._connect()
                except sqlite3.DatabaseError as error:
                    if not _is_damage(error):
                        raise
                    self._set_aside(error)
                    self._db = self._connect()
                self.generation += 1
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or error
            raise JournalError(f"cannot open the journal {self.path}: {cause}") from error

    @property
    def is_open(self) -> bool:
        return self._db is not None

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._db:
            with suppress(sqlite3.Error):
                self._db.close()
            self._db = None

    def _make_folder(self) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        if not os.listdir(self.folder):  # one with other files in it is not ours to close off
            with suppress(PermissionError):
                os.chmod(self.folder, 0o700)

    def _connect(self) -> Database:
        # Only a new file is opened here: closing any descriptor would drop SQLite's locks.
        with suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        self._inode = os.stat(self.path).st_ino
        db = sqlite3.connect(
            self.path, timeout=_PATIENCE, isolation_level=None, check_same_thread=False
        )
        try:
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version > len(schema.MIGRATIONS):
                raise RefusedError(
                    f"{self.path} has schema version {version}, from a newer inboxd; this one"
                    f" reads up to {len(schema.MIGRATIONS)}: upgrade, or use another --state-dir"
                )
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA journal_mode = WAL")
            for number, script in enumerate(schema.MIGRATIONS[version:], version + 1):
                db.executescript(
                    f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {number}; COMMIT"
                )
            db.executescript(
                "PRAGMA foreign_keys = ON; PRAGMA busy_timeout = 0; PRAGMA temp_store = MEMORY;"
                f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES};"
                f"PRAGMA journal_size_limit = {_UNSYNCED_LOG_BYTES}"
            )
        except BaseException:
            db.close()
            raise
        return db

    def _is_in_place(self) -> bool:
        try:
            return os.stat(self.path).st_ino == self._inode
        except FileNotFoundError:
            return False

    def _set_aside(self, error: Exception) -> None:
        if self._is_in_place():  # else another process has done it
            kept = f"{self.path}.damaged-{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(2).hex()}"
            for suffix in ("-wal", "-shm", ""):
                with suppress(FileNotFoundError):
                    os.rename(self.path + suffix, kept + suffix)
            log.error("journal_set_aside", file=self.path, kept_as=kept, cause=str(error))

    @contextmanager
    def transaction(
        self, *, write: bool = True, quick: bool = False, patience: float = math.inf
    ) -> Iterator[Database]:
        """A `quick` one waits for no lock and no sync, so it may run on an event loop.

        One that cannot begin within `patience` raises UnsettledError.
        """
        give_up_at = time.monotonic() + patience
        while not self._lock.acquire(timeout=0 if quick else cancel.SLICE):
            if quick:
                raise WouldBlockError
            self._pause(0, give_up_at)
        try:
            if not (db := self._db):
                raise JournalReplacedError(f"{self.path} was replaced")
            changes = db.total_changes
            try:
                if quick:
                    self._begin_quickly(db)
                else:
                    self._begin(db, write, give_up_at)
                yield db
                db.commit()
            except BaseException as error:
                with suppress(sqlite3.Error):
                    db.rollback()
                if isinstance(error, sqlite3.Error):
                    raise self._translated(error) from error
                raise
            if db.total_changes != changes:
                self._faults.clear("journal", self.path)
        finally:
            self._lock.release()

    def _begin_quickly(self, db: Database) -> None:
        try:
            db.execute("BEGIN IMMEDIATE")
            if 0 < os.stat(f"{self.path}-wal").st_size <= _UNSYNCED_LOG_BYTES:
                return
        except (OSError, sqlite3.OperationalError):
            pass
        raise WouldBlockError

    def _pause(self, seconds: float, give_up_at: float) -> None:
        if time.monotonic() > give_up_at:
            raise UnsettledError(f"{self.path} is busy")
        cancel.pause(seconds)

    def _begin(self, db: Database, write: bool, give_up_at: float) -> None:
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                if not write:
                    db.execute("PRAGMA schema_version")  # takes the snapshot, which may be busy
                if write:
                    self._faults.clear("journal_lock", self.path)
                return
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                db.rollback()
            self._faults.report("journal_lock", self.path, "another process keeps it locked")
            self._pause(random.uniform(0.0002, 0.002), give_up_at)

    def _translated(self, error: sqlite3.Error) -> JournalError:
        if _is_damage(error):
            with suppress(OSError), exclusively(f"{self.folder}/journal.lock"):
                self._set_aside(error)
            self._disconnect()
            return JournalReplacedError(f"{self.path} was damaged and has been set aside")
        cause = f"cannot use the journal {self.path}, so delivery waits: {error}"
        self._faults.report("journal", self.path, cause, at_once=True)
        return JournalError(cause)

    def changed_elsewhere(self) -> bool:
        """Whether another connection has committed since the last call."""
        if not self._is_in_place():
            self.close()
        with self.transaction(write=False) as db:
            earlier = self._data_version
            self._data_version = db.execute("PRAGMA data_version").fetchone()[0]
            return bool(self._data_version != earlier)
