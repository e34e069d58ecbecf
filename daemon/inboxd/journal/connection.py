"""The connection to the journal's file: opening it, setting a damaged one aside, and forks."""

import os
import sqlite3
import threading
import time
from contextlib import suppress
from weakref import WeakSet

from inboxd.journal import locks, schema
from inboxd.mailbox.settings import JOURNAL
from inboxd.runtime import critical
from inboxd.values.errors import JournalError, JournalReplacedError, UsageError
from inboxd.values.notices import JournalSetAside, Notices

# SQLite syncs to disk at two moments: when its log reaches _CHECKPOINT_PAGES and is checkpointed,
# and when it next starts the log afresh, which cuts the file back to _UNSYNCED_LOG_BYTES. Those
# pages take a little more room than those bytes. So while the log's file is no larger than
# _UNSYNCED_LOG_BYTES, a small commit syncs nothing.
_UNSYNCED_LOG_BYTES = 16_000_000
_CHECKPOINT_PAGES = 4000


class Database(sqlite3.Connection):
    """The open journal, as a `@transaction` function is given it."""

    state_dir: str
    generation: int  # goes up when the file is replaced, since row numbers then mean nothing


def code_of(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def is_damage(error: Exception) -> bool:
    return code_of(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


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
        self._pid = os.getpid()

    def open(self) -> None:
        """Connect, or connect afresh after JournalReplacedError."""
        self.close()
        try:
            self._make_folder()
            with locks.exclusively(f"{self.state_dir}/journal.lock"):
                try:
                    self._open_file()
                except sqlite3.DatabaseError as error:
                    if not is_damage(error):
                        raise
                    self._rename_damaged(error)
                    self._open_file()
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or error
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
            schema.refuse_if_newer(db, self.path)
            db.executescript("PRAGMA synchronous = NORMAL; PRAGMA journal_mode = WAL")
            schema.migrate(db)
            db.executescript(
                "PRAGMA foreign_keys = ON; PRAGMA busy_timeout = 0; PRAGMA temp_store = MEMORY;"
                "PRAGMA checkpoint_fullfsync = ON;"  # for macOS
                f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES};"
                f"PRAGMA journal_size_limit = {_UNSYNCED_LOG_BYTES}"
            )
        except BaseException:
            db.close()
            raise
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
        try:
            return os.stat(self.path).st_ino == self._inode
        except OSError:  # opening it afresh will then say what is wrong
            return False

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
            self._db = None

    def set_aside(self, error: Exception) -> None:
        with suppress(OSError), locks.exclusively(f"{self.state_dir}/journal.lock"):
            self._rename_damaged(error)
        self.close()

    def _rename_damaged(self, error: Exception) -> None:
        if self.is_in_place():  # else another process has done it
            kept = f"{self.path}.damaged-{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(2).hex()}"
            for suffix in ("-wal", "-shm", ""):
                with suppress(FileNotFoundError):
                    os.rename(self.path + suffix, kept + suffix)
            self._notices.publish(JournalSetAside(self.path, kept, str(error)))


_connections: WeakSet[Connection] = WeakSet()


def _disconnect_all() -> None:
    """SQLite remembers which locks its process holds, and a child inherits only the memory.

    The child would then write without them, even through a new connection, and corrupt the file.
    """
    for connection in list(_connections):
        connection.disconnect()


critical.before_fork(_disconnect_all)
