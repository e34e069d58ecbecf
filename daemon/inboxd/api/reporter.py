"""What running programs report, of their faults and of members; and finding that again."""

import os
import threading
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self, Unpack

from inboxd.api import calls
from inboxd.engine.core import Core
from inboxd.handlers.hooks import hook_names, load_config
from inboxd.journal import fault_files, locks, reports
from inboxd.journal.fault_files import Description
from inboxd.journal.reports import Overview
from inboxd.mailbox.settings import Where, resolve
from inboxd.runtime import log, remotes, seat_notes
from inboxd.runtime.processes import is_stopped
from inboxd.values import options
from inboxd.values.address import Address, Inbox, require_our_name
from inboxd.values.errors import ConfigError, FileError, UsageError
from inboxd.values.text import one_line

_SEEN_BY_ANY_PROCESS = ("inbox", "folder", "roster", "handler", "journal_lock")
_STATES = ("busy", "retrying", "idle", "unattended")
# Each reason for being blocked: what it means, and what a person can do.
REASONS = {
    "dialog": (
        "it waits for a person's answer",
        "See inboxd requests, or else answer it in the agent's own window.",
    ),
    "limit": (
        "its model's API refuses it",
        "It is tried again by itself. If that does not pass, see to the key or the quota.",
    ),
    "no_hooks": (
        "it runs none of inboxd's hooks, or refuses to be woken",
        "Mend that in its own window. If the cause is unclear, give it a prompt, and see whether a"
        " flag or a setting turns hooks off.",
    ),
    "loop": ("it is being slowed, as part of a loop", "End the loop, or: inboxd retry --all"),
    "away": ("its machine has not been heard from", "Start that machine's bridge."),
}


class Reporter:
    """Has `status`, `doctor` and `top` show a program's faults, and how its members are.

    What it has said ends with its `with` block, or with its process. It never waits for a lock or a
    disk sync, so async code may call it, as may any thread.
    """

    @calls.explained(kind="A word for the program, such as `mailer`.")
    def __init__(self, kind: str, **where: Unpack[Where]) -> None:
        """A fault is shown as "the KIND reports: CAUSE"."""
        self._kind, settings = require_our_name(kind), resolve(where)
        self._roots, self._state_dir = settings.roots, settings.state_dir
        self._owner = locks.Owner(self._state_dir, None)
        self._file = fault_files.FaultFile(self._state_dir, self._owner)
        self._faults: dict[str, str] = {}
        self._member_file = fault_files.MemberFile(self._state_dir, self._owner)
        self._members: dict[Inbox, Description] = {}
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
                self._faults, self._members, self._has_ended = {}, {}, True
                self._member_file.save({})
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
            self._hold_the_lock_if_needed()
            # The file is missing if it could not be written, or the state folder was removed.
            if is_change or (self._faults and not self._file.exists()):
                self._file.set(self._kind, subject, cause)
        if is_change and cause:
            log.error("fault", kind=self._kind, file=subject, cause=cause)
        elif is_change:
            log.info("fault_cleared", kind=self._kind, file=subject)

    @calls.explained(
        address="member@team.",
        reason=f"It is blocked: {', '.join(REASONS)}.",
        detail="A line on what blocks it, or with no reason on what it is doing.",
        state="Its state when it is not blocked, if the journal here cannot know that.",
        agent="The program that it is, such as `codex`.",
        folder="Where it works.",
        branch="The git branch there.",
        last_active="A timestamp, if the journal here cannot know it.",
    )
    def describe(
        self, address: str, *, reason: str | None = None, detail: str | None = None,
        state: str | None = None, agent: str | None = None, folder: str | None = None,
        branch: str | None = None, last_active: str | None = None,
    ) -> None:  # fmt: skip
        """Say all that is known of a member now, or with no keywords nothing. Cheap to repeat."""
        facts = Description(
            options.parse_option("state", state, options.choice("", *_STATES).parse),
            options.parse_option("reason", reason, options.choice("", *REASONS).parse),
            *(one_line(each, 1000) if each else None
              for each in (detail, agent, folder, branch, last_active)),
        )  # fmt: skip
        member, team = Address.parse(address)
        roots = [root for root in self._roots if os.path.isdir(f"{root}/{team}")]
        inbox = Inbox((roots or self._roots)[0], team, member)
        with self._changing:
            if self._has_ended:
                return
            facts = facts._replace(reported_by=self._kind) if any(facts) else facts
            is_change = self._members.pop(inbox, Description()) != facts
            if any(facts):
                self._members[inbox] = facts
            self._hold_the_lock_if_needed()
            if is_change or (self._members and not self._member_file.exists()):
                self._member_file.save(self._members)

    def _hold_the_lock_if_needed(self) -> None:
        if not (self._faults or self._members):
            self._owner.release()
            return
        with suppress(FileError, OSError):  # the log still gets a fault
            os.makedirs(self._state_dir, 0o700, exist_ok=True)
            self._owner.try_acquire()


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


def _bridge_has_stopped(state_dir: str, overview: Overview) -> bool:
    """One that has been given up with `drop` does not count."""
    stored = overview.subscriptions.values()
    is_wanted = any(each.name == remotes.SUBSCRIPTION and each.active for each in stored)
    return is_wanted and not bridge_is_running(state_dir)


def stopped_hooks(core: Core, overview: Overview) -> str | None:
    """Says so if mail waits for hooks of the config that do not run."""
    configured = {str(name) for name in hook_names(core.settings)}
    stopped = {
        name
        for count in overview.counts
        if count.pending and count.subscription not in overview.running
        if (name := overview.subscriptions[count.subscription].name)
    }
    new = configured - {each.name for each in overview.subscriptions.values()}
    if not (names := ", ".join(sorted(stopped & configured | _owed_mail(core, new)))):
        return None
    if any(overview.subscriptions[each].name in configured for each in overview.running):
        return f"the service runs only some of the config's hooks, and mail waits for {names}"
    return f"the service is not running, and mail waits for {names}"


def _owed_mail(core: Core, names: set[str]) -> set[str]:
    """Of hooks that have never run, and so have no queue to count, those that would get mail."""
    if not names:
        return set()
    try:
        settings, hooks = load_config({"config": core.settings.config})
    except ConfigError:  # `doctor` reports that by itself
        return set()
    if settings.state_dir != core.settings.state_dir:  # this journal is not the service's
        return set()
    has_mail, now = partial(reports.has_mail_to_take, core.journal), time.time()
    return {
        str(hook.name)
        for hook in hooks
        if hook.name in names and has_mail(hook.selection(settings.roots), hook.cutoff(now))
    }


def bridge_stalls(state_dir: str, overview: Overview) -> list[remotes.Stall]:
    """What no running bridge reports: that it has stopped, and what it has set aside."""
    found = remotes.set_aside(state_dir)
    # Mail that waits on the server shows nowhere here, so a stopped bridge is a fault at once.
    if _bridge_has_stopped(state_dir, overview) and remotes.read(state_dir).members:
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


class Block(NamedTuple):
    """Why mail cannot reach a member until something outside changes."""

    inbox: Inbox
    reason: str
    detail: str

    def __str__(self) -> str:
        return f"{self.inbox} is blocked ({self.reason}): {self.detail}"


def blocks(state_dir: str, overview: Overview) -> dict[Inbox, Block]:
    """The one source of `blocked`, so that `status`, `why` and `doctor` agree."""
    found: dict[Inbox, tuple[str, str | None]] = dict.fromkeys(overview.slowed, ("loop", None))
    if (elsewhere := remotes.read(state_dir).members) and _bridge_has_stopped(state_dir, overview):
        for folder, team in elsewhere.items():
            for member, remote in team.items() if os.path.isdir(folder) else ():
                detail = f"it lives on the machine {remote.host}, and the bridge is not running"
                found[Inbox(*os.path.split(folder), member)] = "away", detail
    owed = {each.inbox for each in overview.counts if each.pending}
    for note in seat_notes.without_a_host(state_dir):
        inbox = Inbox(note.root, *reversed(Address.parse(note.member)))
        runs = f"{note.title} runs, as process {note.agent_pid}, but"
        if not note.host_pid:
            found[inbox] = "no_hooks", (
                f"{runs} has run none of inboxd's hooks or has not started its MCP server; see"
                " whether a dialog is open, or a flag or a setting turns those off"
            )  # fmt: skip
        # An agent that is closing ends its server first, and is no fault.
        elif inbox in owed:
            found[inbox] = "no_hooks", (
                f"{runs} inboxd's MCP server in it has ended; reconnect that, as with /mcp, or"
                " restart the agent"
            )  # fmt: skip
    for inbox, each in fault_files.described(state_dir).items():
        if each.reason in REASONS and not (each.reason == "limit" and _rests(inbox, overview)):
            found[inbox] = each.reason, each.detail
    return {
        inbox: Block(inbox, reason, detail or REASONS[reason][0])
        for inbox, (reason, detail) in found.items()
    }


def _rests(inbox: Inbox, overview: Overview) -> bool:
    """Whether it is a member with no terminal, and is owed no mail.

    Its hook is not told when mail that the API refused is dropped or read, and so reports the
    refusal until its next turn.
    """
    running = (overview.subscriptions[id_] for id_ in overview.running)
    hooks = {each.id for each in running if each.action == "agent" and each.covers(inbox)}
    owed = (c.pending for c in overview.counts if c.inbox == inbox and c.subscription in hooks)
    return bool(hooks) and not any(owed)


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
        if is_stopped(pid):
            yield ProcessTrouble(pid, label, core.journal.path, None)
        for fault in fault_files.faults_of(core.journal.state_dir, pid):
            if fault.kind not in _SEEN_BY_ANY_PROCESS:
                yield ProcessTrouble(pid, label, fault.file, fault.cause)
