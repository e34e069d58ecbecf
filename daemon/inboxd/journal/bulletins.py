"""A running process's bulletin: its faults and its members' states, for other processes to show.

It is a file of its own, since being unable to write the journal is a fault to tell of. It counts
while its writer holds the lock of the same name.
"""

import glob
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from inboxd.journal import locks
from inboxd.runtime import disk
from inboxd.values.address import Inbox
from inboxd.values.errors import FileError
from inboxd.values.jsontext import decode_as
from inboxd.values.notices import FaultCleared, FaultRaised, Notice

K = TypeVar("K")
V = TypeVar("V")
_SUFFIX = ".bulletin"
SHARED_ROOT = ".inboxd"  # the name of a root inside a project, which a container mounts with that
_POSTED, _POSTED_FOR = ".inboxd-doing-", 20.0  # the start of a file's name, and seconds


@dataclass(frozen=True)
class MemberState:
    """A member, as the program that runs it or carries its mail knows it."""

    state: str | None = None
    reason: str | None = None
    detail: str | None = None
    agent: str | None = None
    folder: str | None = None
    branch: str | None = None
    last_active: str | None = None

    @property
    def doing(self) -> str | None:
        return None if self.reason else self.detail


@dataclass
class Bulletin:
    pid: int
    reporter: str | None  # the kind of the `Reporter` that wrote it, or None for an engine
    faults: list[FaultRaised]
    members: list[tuple[Inbox, MemberState]]


class BulletinWriter:
    """For any thread. It never waits for a lock or a disk sync, and repeating a call is cheap."""

    def __init__(self, state_dir: str, reporter: str | None = None) -> None:
        self._state_dir, self._reporter, self._pid = state_dir, reporter, os.getpid()
        self._owner = locks.Owner(state_dir, None)
        self._path = f"{state_dir}/owners/{self._owner.file_name}{_SUFFIX}"
        self._faults: dict[tuple[str, str], FaultRaised] = {}
        self._members: dict[Inbox, MemberState] = {}
        self._changing, self._is_open = threading.Lock(), True

    @property
    def faults(self) -> list[FaultRaised]:
        return list(self._faults.copy().values())

    def follow(self, notice: Notice) -> None:
        """An engine subscribes this to its notices."""
        if isinstance(notice, FaultRaised | FaultCleared):
            self.set_fault(notice.kind, notice.file, getattr(notice, "cause", None))

    def set_fault(self, kind: str, subject: str, cause: str | None) -> bool:
        """Returns whether that is a change."""
        fault = FaultRaised(kind, subject, cause) if cause else None
        return self._set(self._faults, (kind, subject), fault)

    def set_member(self, inbox: Inbox, state: MemberState) -> None:
        self._set(self._members, inbox, state if state != MemberState() else None)

    def _set(self, table: dict[K, V], key: K, value: V | None) -> bool:
        with self._changing:
            if not self._is_open:
                return False
            is_change = table.get(key) != value
            if value:
                table[key] = value
            else:
                table.pop(key, None)
            # The file is missing if it could not be written, or the state folder was removed.
            if is_change or not (self._owner.is_held and os.path.exists(self._path)):
                self._save()
            return is_change

    def _save(self) -> None:
        if self._faults or self._members:
            bulletin = Bulletin(self._pid, self._reporter, self.faults, [*self._members.items()])
            with suppress(FileError, OSError):  # the log still gets a fault
                self._owner.try_acquire()
                disk.save(self._path, json.dumps(bulletin, default=vars).encode(), is_synced=False)
                return
        disk.remove(self._path)  # it may name a fault that has cleared
        self._owner.release()

    def open(self) -> None:
        """Also removes the files of writers that were killed."""
        self._is_open = True
        for path, lock in _files_in(self._state_dir):
            if not locks.is_alive(self._state_dir, lock):
                locks.remove_owner(self._state_dir, lock)
                disk.remove(path)

    def close(self) -> None:
        if os.getpid() == self._pid:  # a forked child must leave its parent's bulletin alone
            with self._changing:
                self._faults, self._members, self._is_open = {}, {}, False
                self._save()


def _files_in(state_dir: str) -> Iterator[tuple[str, str]]:
    """The path of each bulletin, and the name of its lock."""
    for path in sorted(glob.glob(f"{glob.escape(state_dir)}/owners/*{_SUFFIX}")):
        yield path, os.path.basename(path).removesuffix(_SUFFIX)


def read_all(state_dir: str) -> list[Bulletin]:
    found = []
    for path, lock in _files_in(state_dir):
        if locks.is_alive(state_dir, lock):
            with suppress(OSError, ValueError), open(path, "rb") as file:
                found.append(decode_as(Bulletin, file.read()))
    return found


def described(state_dir: str, roots: Sequence[str] = ()) -> dict[Inbox, MemberState]:
    """With `roots`, also the sessions that share those and have other state folders."""
    own = {inbox: state for each in read_all(state_dir) for inbox, state in each.members}
    return dict(posted_in(roots, state_dir)) | own


def is_shared(root: str) -> bool:
    return os.path.basename(root) == SHARED_ROOT


def _identity_of(state_dir: str) -> str:
    """Two state folders can have one path, when one of them is in a container."""
    with suppress(OSError):
        status = os.stat(state_dir)
        return f"{status.st_dev}-{status.st_ino}"
    return ""


def post(inbox: Inbox, state: MemberState | None, state_dir: str) -> None:
    """Leave a member's state in its shared root. Call this every few seconds, or it lapses.

    Neither a lock nor a process id reaches out of every container, but a file's time does.
    """
    if not is_shared(inbox.root):
        return
    path = f"{inbox.team_folder}/{_POSTED}{inbox.member}"
    if not state:
        disk.remove(path)
        return
    raw = json.dumps([_identity_of(state_dir), vars(state)]).encode()
    with suppress(OSError), open(path, "rb") as file:
        if file.read() == raw and time.time() < os.path.getmtime(path) + _POSTED_FOR / 4:
            return
    with suppress(FileError):
        disk.save(path, raw, mode=0o666, is_synced=False)


def posted_in(roots: Sequence[str], state_dir: str) -> Iterator[tuple[Inbox, MemberState]]:
    for root in filter(is_shared, roots):
        for path in sorted(glob.glob(f"{glob.escape(root)}/*/{_POSTED}*")):
            with suppress(OSError, ValueError), open(path, "rb") as file:
                poster, state = decode_as(tuple[str, MemberState], file.read())
                is_fresh = time.time() < os.path.getmtime(path) + _POSTED_FOR
                if is_fresh and poster != _identity_of(state_dir):
                    folder, name = os.path.split(path)
                    yield Inbox(root, os.path.basename(folder), name.removeprefix(_POSTED)), state
