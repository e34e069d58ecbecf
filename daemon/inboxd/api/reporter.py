"""The lasting faults of running programs: reporting them, and finding them."""

import os
import threading
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import NamedTuple, Self, Unpack

from inboxd.api import calls
from inboxd.engine.core import Core
from inboxd.journal import fault_files, locks
from inboxd.journal.reports import Overview
from inboxd.mailbox.settings import Where, resolve
from inboxd.runtime import log, remotes
from inboxd.values import options
from inboxd.values.address import Inbox, require_our_name
from inboxd.values.errors import FileError, UsageError

_SEEN_BY_ANY_PROCESS = ("inbox", "folder", "roster", "handler", "journal_lock")


class Reporter:
    """Has `status`, `doctor`, `top` and the metrics show what keeps a program from its work.

    Its faults end with its `with` block, or with its process. It never waits for a lock or a disk
    sync, so async code may call it, as may any thread.
    """

    @calls.explained(kind="A word for the program, such as `mailer`.")
    def __init__(self, kind: str, **where: Unpack[Where]) -> None:
        """A fault is shown as "the KIND reports: CAUSE"."""
        self._kind, self._state_dir = require_our_name(kind), resolve(where).state_dir
        self._owner = locks.Owner(self._state_dir, None)
        self._file = fault_files.FaultFile(self._state_dir, self._owner)
        self._faults: dict[str, str] = {}
        self._changing, self._pid, self._has_ended = threading.Lock(), os.getpid(), False

    def __enter__(self) -> Self:
        self._has_ended = False
        fault_files.remove_abandoned(self._state_dir)
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() == self._pid:  # a forked child must leave its parent's faults alone
            with self._changing:
                for subject in self._faults:
                    self._file.set(self._kind, subject, None)
                self._faults, self._has_ended = {}, True
                self._owner.release()

    @property
    def faults(self) -> dict[str, str]:
        """The cause of each present fault, by its subject."""
        return self._faults.copy()

    @calls.explained(
        subject="The part of the program that is at fault. Each has one fault at a time.",
        cause="One line, which is also logged. None says that the fault has cleared.",
    )
    def report(self, subject: str, cause: str | None) -> None:
        """Say how `subject` is now. Only a change is logged, so it is cheap to repeat."""
        subject = options.string(subject)
        if not isinstance(cause, str | None):
            raise UsageError(f"cause must be a string or None, not {type(cause).__name__}")
        with self._changing:
            if self._has_ended:
                return
            is_change = (cause or None) != self._faults.get(subject)
            if cause:
                self._faults[subject] = cause
            else:
                self._faults.pop(subject, None)
            if self._faults:
                with suppress(FileError, OSError):  # the log still gets the fault
                    os.makedirs(self._state_dir, 0o700, exist_ok=True)
                    self._owner.try_acquire()
            # The file is missing if it could not be written, or the state folder was removed.
            if is_change or (self._faults and not self._file.exists()):
                self._file.set(self._kind, subject, cause)
            if not self._faults:
                self._owner.release()
        if is_change and cause:
            log.error("fault", kind=self._kind, file=subject, cause=cause)
        elif is_change:
            log.info("fault_cleared", kind=self._kind, file=subject)


class Complaint(NamedTuple):
    """All the faults of one running `Reporter`."""

    kind: str
    causes: str

    def __str__(self) -> str:
        return f"the {self.kind} reports: {self.causes}"


def complaints(state_dir: str, known: Container[str] = ()) -> list[Complaint]:
    """Those whose causes are `known`, as from a held delivery, are left out."""
    found = [
        Complaint(faults[0].kind, "; ".join(each.cause for each in faults))
        for faults in fault_files.reported(state_dir)
    ]
    # A bridge of release 0.2 has no Reporter, and tells its faults through remotes.json.
    if not any(each.kind == remotes.FAULT_KIND for each in found):
        problem = remotes.read(state_dir).problem
        if problem and bridge_is_running(state_dir):
            found.append(Complaint(remotes.FAULT_KIND, problem))
    return [each for each in found if each.causes not in known]


def bridge_is_running(state_dir: str) -> bool:
    return locks.is_alive(state_dir, remotes.LOCK_FILE)


def bridge_stalls(state_dir: str, overview: Overview) -> list[remotes.Stall]:
    """What no running bridge reports: that it has stopped, and what it has set aside."""
    found = remotes.set_aside(state_dir)
    is_wanted = any(
        each.name == remotes.SUBSCRIPTION and each.active
        for each in overview.subscriptions.values()
    )
    # Mail that waits on the server shows nowhere here, so a stopped bridge is a fault at once.
    if is_wanted and remotes.read(state_dir).members and not bridge_is_running(state_dir):
        problem = "the bridge is not running, so no mail comes from or goes to other machines"
        remedy = f"Start it again, or: inboxd drop --name {remotes.SUBSCRIPTION}"
        found.append(remotes.Stall(remotes.FAULT_KIND, state_dir, problem, remedy))
    return found


def why_no_answer(asked: Inbox, asker: Inbox, state_dir: str) -> str | None:
    """What keeps the answer of a member on another machine from reaching `asker`'s inbox here."""
    known = remotes.read(state_dir)
    if not (far := known.of(asked)):
        return None
    if home := known.of(asker):
        return f"{asker} lives on the machine {home.host}, so the answer goes there"
    if not bridge_is_running(state_dir):
        return f"it lives on the machine {far.host}, and the bridge is not running"
    if far.host in known.old_hosts and str(asker) in known.callers:
        return (
            f"the machine {far.host} runs release 0.2, and keeps the answer unless {asker} is"
            " among this bridge's members"
        )
    return known.problem and str(Complaint(remotes.FAULT_KIND, known.problem))


class ProcessTrouble(NamedTuple):
    """What is wrong with a process that runs a subscription."""

    pid: int
    label: str
    file: str
    cause: str | None  # None if it is stopped

    def __str__(self) -> str:
        trouble = f"reports: {self.cause}" if self.cause else "is stopped, as by Ctrl-Z"
        return f"process {self.pid}, which runs {self.label!r}, {trouble}"


def process_troubles(core: Core, overview: Overview) -> Iterator[ProcessTrouble]:
    running = [overview.subscriptions[each] for each in overview.running]
    for pid, label in {each.pid: each.label for each in running}.items():
        if locks.is_stopped(pid):
            yield ProcessTrouble(pid, label, core.journal.path, None)
        for fault in fault_files.faults_of(core.journal.state_dir, pid):
            if fault.kind not in _SEEN_BY_ANY_PROCESS:
                yield ProcessTrouble(pid, label, fault.file, fault.cause)
