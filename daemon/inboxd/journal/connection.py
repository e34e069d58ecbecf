"""The connection to the journal's file: opening it, setting a damaged one aside, and forks."""

import json
import os
import sqlite3
import threading
import time
from contextlib import suppress
from weakref import WeakSet

from inboxd.journal import locks, schema
from inboxd.journal.rows import Database
from inboxd.mailbox.settings import JOURNAL
from inboxd.runtime import critical, disk
from inboxd.values.errors import JournalError, JournalReplacedError, UsageError
from inboxd.values.notices import JournalReplaced, JournalSetAside, Notices

# SQLite syncs to disk at two moments: when its log reaches _CHECKPOINT_PAGES and is checkpointed,
# and when it next starts the log afresh, which cuts the file back to _UNSYNCED_LOG_BYTES. Those
# pages take a little more room than those bytes. So while the log's file is no larger than
# _UNSYNCED_LOG_BYTES, a small commit syncs nothing.
_UNSYNCED_LOG_BYTES = 16_000_000
_CHECKPOINT_PAGES = 4000

_COMPANIONS = ("-wal", "-shm")  # the files that SQLite keeps beside an open database
SET_ASIDE = ".damaged-"  # in the name of a journal that was damaged
GARBLED = (json.JSONDecodeError, UnicodeDecodeError)


def code_of(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def is_damage(error: Exception) -> bool:
    """SQLite finds broken pages. A lost table or a garbled entry shows only when it is read."""
    return (
        code_of(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
        or isinstance(error, GARBLED)
        or str(error).startswith(("no such table", "Could not decode"))
    )


def _words_for(error: Exception) -> str:
    """SQLite quotes a value that it cannot decode, and that may be a message's."""
    is_garbled = isinstance(error, GARBLED) or str(error).startswith("Could not decode")
    return "something that it holds is garbled" if is_garbled else str(error)


def _inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


class Connection:
    """Any thread may use it, inside a critical section and while it holds `lock`."""

    def __init__(self, state_dir: str, notices: Notices) -> None:
        self.state_dir = state_dir
        self.path = f"{state_dir}/{JOURNAL}"
        self.lock = threading.Lock()
        self.is_open = False
        self.generation = 0
        self.data_version: int | None = None  # as last seen; None on a new connection
        self.was_locked_out = False  # since the last write that succeeded
        self.failure: str | None = None  # why it could not be used; a write that succeeds clears it
        self._notices = notices
        self._db: Database | None = None  # also None after a fork, until it is next used
        self._inode = 0
        self._companions: dict[str, int | None] = {}  # their paths and inodes, while connected
        self._pid = os.getpid()

    def open(self) -> None:
        """Connect, or connect afresh after JournalReplacedError."""
        self.close_if_replaced()
        self.close()
        try:
            self._make_folder()
            with locks.exclusively(f"{self.state_dir}/journal.lock"):
                try:
                    self._open_file()
                except (sqlite3.DatabaseError, *GARBLED) as error:
                    if not is_damage(error):
                        raise
                    self._rename_damaged(error)
                    self._open_file()
        except (OSError, sqlite3.Error) as error:
            cause = disk.why_full([self.state_dir]) or getattr(error, "strerror", None) or error
            if code_of(error) == sqlite3.SQLITE_BUSY:
                cause = "another process keeps it locked"
            self.failure = f"cannot open the journal {self.path}: {cause}"
            raise JournalError(self.failure) from error

    def _make_folder(self) -> None:
        os.makedirs(self.state_dir, 0o700, exist_ok=True)
        if not os.listdir(self.state_dir):  # a folder with other files in it keeps its mode
            with suppress(PermissionError):
                os.chmod(self.state_dir, 0o700)

    def _open_file(self) -> None:
        with critical.section(), self.lock:
            # Only a new file is opened here: closing any descriptor would drop SQLite's locks.
            with suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
            self._inode = os.stat(self.path).st_ino
            self.generation += 1
            self._db, self.is_open, self.failure = self._connect(), True, None
            _connections.add(self)

    def _connect(self) -> Database:
        db = sqlite3.connect(
            self.path, timeout=locks.PATIENCE, isolation_level=None, check_same_thread=False,
            factory=Database,
        )  # fmt: skip
        db.state_dir, db.generation, self.data_version = self.state_dir, self.generation, None
        try:
            schema.version_of(db, self.path)  # first, so that a newer journal is left as it is
            db.executescript("PRAGMA synchronous = NORMAL; PRAGMA journal_mode = WAL")
            schema.migrate(db, self.path)
            db.executescript(
                "PRAGMA foreign_keys = ON; PRAGMA busy_timeout = 0; PRAGMA temp_store = MEMORY;"
                "PRAGMA checkpoint_fullfsync = ON;"  # for macOS
                f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES};"
                f"PRAGMA journal_size_limit = {_UNSYNCED_LOG_BYTES}"
            )
        except BaseException:
            db.close()
            raise
        self._companions = {self.path + end: _inode_of(self.path + end) for end in _COMPANIONS}
        return db

    def database(self) -> Database:
        if self._db is None:
            if os.getpid() != self._pid:
                raise UsageError("a forked child cannot use its parent's poller or listener")
            if not self.is_open or not self.is_in_place():
                raise JournalReplacedError(f"{self.path} was replaced")
            self._db = self._connect()
        return self._db

    def is_in_place(self) -> bool:
        """Whether the files that we have open are still those that other processes would open."""
        return _inode_of(self.path) == self._inode and all(
            _inode_of(path) == inode for path, inode in self._companions.items()
        )

    def close_if_replaced(self) -> None:
        """Writing on to files that have been removed would hide those writes from everyone else."""
        with critical.section(), self.lock:
            if not self.is_open or self.is_in_place():
                return
            if _inode_of(self.path) != self._inode:
                self._remove_companions()
            else:
                self._save_a_removed_log()
            self.is_open = False
            self.disconnect()
        self._notices.publish(JournalReplaced(self.path))

    def _remove_companions(self) -> None:
        """SQLite would take the old file's log for the new one's, and so damage that."""
        for path, inode in self._companions.items():
            if _inode_of(path) == inode:
                with suppress(OSError):
                    os.unlink(path)

    def _save_a_removed_log(self) -> None:
        """We still have it open, and can copy it into the database unless another has begun."""
        log = f"{self.path}-wal"
        with suppress(OSError, sqlite3.Error):
            if self._db and not (os.path.exists(log) and os.path.getsize(log)):
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def could_touch_disk(self) -> bool:
        """Whether even a small transaction might have to connect, or to sync."""
        try:
            return not (self._db and 0 < os.stat(f"{self.path}-wal").st_size <= _UNSYNCED_LOG_BYTES)
        except OSError:
            return True

    def close(self) -> None:
        with critical.section(), self.lock:
            self.is_open = False
            self.disconnect()

    def disconnect(self) -> None:
        if self._db:
            with suppress(sqlite3.Error):
                self._db.close()
            self._db, self._companions = None, {}

    def set_aside(self, error: Exception) -> None:
        with suppress(OSError), locks.exclusively(f"{self.state_dir}/journal.lock"):
            self._rename_damaged(error)
        self.close()

    def _rename_damaged(self, error: Exception) -> None:
        if _inode_of(self.path) == self._inode:  # else another process has done it
            kept = f"{self.path}{SET_ASIDE}{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(2).hex()}"
            for suffix in (*_COMPANIONS, ""):
                with suppress(FileNotFoundError):
                    os.rename(self.path + suffix, kept + suffix)
            self._notices.publish(JournalSetAside(self.path, kept, _words_for(error)))


_connections: WeakSet[Connection] = WeakSet()


def _disconnect_all() -> None:
    """SQLite remembers which locks its process holds, and a child inherits only the memory.

    The child would then write without them, even through a new connection, and corrupt the file.
    """
    for connection in list(_connections):
        connection.disconnect()


critical.before_fork(_disconnect_all)
