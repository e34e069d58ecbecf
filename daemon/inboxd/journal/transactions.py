"""How every verb runs: in a transaction that takes the write lock only if it writes.

SQLite takes that lock at a transaction's first write, and refuses if somebody has it or has
committed since the transaction's first read. The verb is then run again from its start. So a verb
does nothing outside the database before its first write, and looks before it changes anything.
"""

import glob
import random
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from typing import Concatenate, ParamSpec, Self, TypeVar

from inboxd.journal import locks
from inboxd.journal.connection import GARBLED, SET_ASIDE, Connection, code_of, is_damage
from inboxd.journal.rows import Database
from inboxd.runtime import cancel, critical, disk
from inboxd.runtime.processes import is_stopped
from inboxd.values.errors import JournalBusyError, JournalError, JournalReplacedError
from inboxd.values.notices import Notices

P = ParamSpec("P")
T = TypeVar("T")

_FIRST_NAP, _LONGEST_NAP = 0.001, 0.05


class WouldBlockError(Exception):
    """A quick transaction would have taken too long. Nothing was written."""


class _LockedOutError(Exception):
    pass


@dataclass(frozen=True)
class Journal:
    """A connection, and how long the verbs that are given it may wait."""

    connection: Connection
    patience: float = locks.PATIENCE  # for the write lock; then JournalBusyError
    quick: bool = False

    @classmethod
    def at(cls, state_dir: str, notices: Notices) -> Self:
        return cls(Connection(state_dir, notices))

    def within(self, seconds: float) -> Self:
        return type(self)(self.connection, seconds, self.quick)

    def quickly(self) -> Self:
        """For an event loop: verbs raise WouldBlockError rather than wait for a lock or a disk."""
        return type(self)(self.connection, self.patience, quick=True)

    @property
    def path(self) -> str:
        return self.connection.path

    @property
    def generation(self) -> int:
        """Goes up when the file is replaced, after which its earlier row numbers mean nothing."""
        return self.connection.generation

    @property
    def state_dir(self) -> str:
        return self.connection.state_dir

    def open(self) -> None:
        """Does nothing if it is open, so it is also the way on from JournalReplacedError."""
        if not (self.connection.is_open and self.connection.is_in_place()):
            self.connection.open()

    def close(self) -> None:
        self.connection.close()

    def changed_elsewhere(self) -> bool:
        """Whether another connection has committed since the last call."""
        connection = self.connection
        version = _data_version(self)
        earlier, connection.data_version = connection.data_version, version
        return version != earlier

    @property
    def failure(self) -> str | None:
        """Why the journal could not be used, unless a write has succeeded since."""
        return self.connection.failure

    @property
    def was_locked_out(self) -> bool:
        """Whether a write has had to wait since the last that succeeded."""
        return self.connection.was_locked_out

    def damage(self) -> str | None:
        """What a look at every page finds wrong, including those that nothing has read lately."""
        verdict = _run(self, lambda db: db.execute("PRAGMA integrity_check(1)").fetchone()[0])
        return None if verdict == "ok" else str(verdict).rpartition("\n")[2]

    def scrub(self) -> None:
        """Rewrite the file and empty its log, so that nothing that was deleted lingers in them."""

        def vacuum(db: Database) -> None:
            db.commit()
            db.execute("VACUUM")

        def empty_the_log(db: Database) -> None:
            db.commit()
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise _LockedOutError

        _run(self, vacuum)
        _run(self, empty_the_log)

    def set_aside(self, cause: str) -> None:
        self.connection.set_aside(JournalError(cause))

    def set_aside_earlier(self) -> list[str]:
        """The damaged journals that have been set aside, and not removed."""
        paths = glob.glob(glob.escape(self.path + SET_ASIDE) + "*")
        return sorted(path for path in paths if not path.endswith(("-wal", "-shm")))

    def obstruction(self, patience: float) -> str | None:
        """Who has the write lock and commits nothing in `patience` seconds. Takes no lock."""
        deadline, version = time.monotonic() + patience, _data_version(self)
        while (pid := locks.writer_of(self.path)) is not None and _data_version(self) == version:
            if is_stopped(pid) or time.monotonic() >= deadline:
                return locks.describe_writer(self.path, pid)
            cancel.pause(0.01)
        self.connection.was_locked_out = False
        return None


def _data_version(journal: Journal) -> int:
    return _run(journal, lambda db: int(db.execute("PRAGMA data_version").fetchone()[0]))


def transaction(
    verb: Callable[Concatenate[Database, P], T],
) -> Callable[Concatenate[Journal, P], T]:
    """Turns a function of a database into a verb, which takes a Journal."""

    @wraps(verb)
    def run(journal: Journal, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _run(journal, lambda db: verb(db, *args, **kwargs))

    return run


def _run(journal: Journal, work: Callable[[Database], T]) -> T:
    connection, nap = journal.connection, _FIRST_NAP
    if journal.quick and (critical.is_paused() or connection.could_touch_disk()):
        raise WouldBlockError
    if not connection.is_in_place():
        if journal.quick:
            raise WouldBlockError
        connection.close_if_replaced()
    deadline = time.monotonic() + journal.patience
    while True:
        started = time.monotonic()
        try:
            # A crowd that ran its verbs again at each try would starve whoever has the lock.
            return _try(journal, work, locks_first=nap > _FIRST_NAP)
        except _LockedOutError:
            connection.was_locked_out = True
        except (sqlite3.Error, *GARBLED) as error:
            raise (WouldBlockError if journal.quick else _explained(connection, error)) from error
        if journal.quick:
            raise WouldBlockError
        if (now := time.monotonic()) >= deadline:
            writer = locks.writer_of(journal.path)
            raise JournalBusyError(locks.describe_writer(journal.path, writer))
        # Naps grow, so that a waiting crowd leaves the CPU to the one that has the lock.
        cancel.pause(min(max(random.uniform(nap / 4, nap), now - started), deadline - now))
        nap = min(nap * 2, _LONGEST_NAP)


def _try(journal: Journal, work: Callable[[Database], T], *, locks_first: bool) -> T:
    connection = journal.connection
    with critical.section():
        while not connection.lock.acquire(timeout=0 if journal.quick else cancel.SLICE):
            if journal.quick:
                raise WouldBlockError
            cancel.before_waiting()
        try:
            # The second try locks first, so that a long verb is not overtaken for ever.
            for begin in ("BEGIN", "BEGIN IMMEDIATE")[locks_first:]:
                try:
                    return _commit(journal, begin, work)
                except sqlite3.OperationalError as error:
                    if code_of(error) != sqlite3.SQLITE_BUSY:
                        raise
            raise _LockedOutError
        finally:
            connection.lock.release()


def _commit(journal: Journal, begin: str, work: Callable[[Database], T]) -> T:
    connection = journal.connection
    db = connection.database()
    changes = db.total_changes
    try:
        db.execute(begin)
        result = work(db)
        wrote = db.total_changes != changes
        db.commit()
    except BaseException:
        with suppress(sqlite3.Error):
            db.rollback()
        raise
    if wrote:
        connection.was_locked_out, connection.failure = False, None
    return result


def _explained(connection: Connection, error: Exception) -> JournalError:
    if is_damage(error):
        connection.set_aside(error)
        return JournalReplacedError(f"{connection.path} was damaged and has been set aside")
    cause = disk.why_full([connection.state_dir]) or error
    connection.failure = f"cannot use the journal {connection.path}, so delivery waits: {cause}"
    return JournalError(connection.failure)
