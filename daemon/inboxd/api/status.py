"""The state of every subscription and inbox, and the `Reporter` that adds to it."""

import os
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Self, Unpack

from inboxd.api import calls
from inboxd.api.calls import twin
from inboxd.api.oneshot import after_scan, parse_addresses
from inboxd.engine.core import Core
from inboxd.health.members import REASONS, member_states
from inboxd.health.problems import DEAD, problems
from inboxd.journal import Stored, reports
from inboxd.journal.bulletins import BulletinWriter, MemberState
from inboxd.journal.reports import Overview, Presence
from inboxd.mailbox import lookup, remotes, speakers
from inboxd.mailbox.readers import is_known_to_steal, why_unread
from inboxd.mailbox.settings import Where, resolve
from inboxd.runtime import log
from inboxd.values import options
from inboxd.values.address import NOBODY, Address, Inbox, require_our_name
from inboxd.values.errors import UsageError
from inboxd.values.event import inbox_of
from inboxd.values.subscription import Action, Selection
from inboxd.values.text import one_line
from inboxd.values.times import format_timestamp, parse_timestamp


@dataclass(frozen=True)
class SubscriptionStatus:
    name: str
    action: str
    inboxes: tuple[str, ...]
    mark_read: bool
    running: bool
    pid: int | None
    pending: int
    dead: int


@dataclass(frozen=True)
class InboxStatus:
    root: str
    team: str
    member: str
    unread: int | None  # None if the file cannot be read
    oldest_age: float | None  # seconds since the oldest unread message was sent
    pending: int  # messages, however many subscriptions each is owed to
    dead: int
    error: str | None
    state: str = "unattended"  # or busy, retrying, idle or blocked
    working_on: tuple[str, ...] = ()  # ids
    last_active: str | None = None  # when it last sent, read or began on a message
    busy_for: float | None = None  # seconds
    host: str | None = None  # if it lives on another machine
    last_seen: str | None = None  # when that machine was last heard from
    reason: str | None = None  # why it is blocked: dialog, limit, no_hooks, loop or away
    detail: str | None = None  # the same in words, or else what an agent with no terminal is doing
    agent: str | None = None
    folder: str | None = None
    branch: str | None = None
    later: int = 0  # messages that wait for their time, and do not count as unread yet


def is_a_persons_row(row: InboxStatus) -> bool:
    """Nothing runs for this member, and that is as it should be."""
    return row.state == "unattended" and speakers.is_person(Inbox(row.root, row.team, row.member))


@dataclass(frozen=True)
class Status:
    subscriptions: list[SubscriptionStatus]
    inboxes: list[InboxStatus]
    errors: list[str]  # a folder that cannot be listed, a hook that cannot run, a stuck journal


@calls.explained(addresses=calls.ADDRESSES)
def status(*addresses: str, **where: Unpack[Where]) -> Status:
    """Which subscriptions are running, who is doing what, and how much mail waits."""
    settings = resolve(where)
    named = parse_addresses(settings, addresses)

    def work(core: Core) -> Status:
        found = status_of(core, named, every_subscription=not addresses)
        for address in () if found.inboxes else named:
            lookup.require_exists(settings.roots, address)
        return found

    # What a member has sent is in the others' inboxes, so whole teams are scanned.
    return after_scan(settings, [Address("*", each.team) for each in named], work)


def status_of(core: Core, named: list[Address], *, every_subscription: bool) -> Status:
    overview = reports.overview(core.journal, core.scope_of(named))
    inboxes = _inbox_rows(core, overview, named)
    shown = [
        each
        for each in overview.subscriptions.values()
        if every_subscription or any(each.covers(Inbox(r.root, r.team, r.member)) for r in inboxes)
    ]
    ids = {None, *(each.id for each in shown)}
    errors = [
        each.cause
        for each in problems(core, overview)
        if each.subscription in ids and not each.inbox and each.kind != DEAD
    ]
    return Status(_subscription_rows(overview, shown), inboxes, errors)


def _subscription_rows(overview: Overview, shown: list[Stored]) -> list[SubscriptionStatus]:
    pending, dead = Counter[int](), Counter[int]()
    for count in overview.counts:
        pending[count.subscription] += count.pending
        dead[count.subscription] += count.dead
    return [
        SubscriptionStatus(
            each.label, each.action,
            tuple(str(address) for address in each.selection.scope.addresses if address != NOBODY),
            each.selection.mark_read, each.id in overview.running,
            each.pid if each.id in overview.running else None, pending[each.id], dead[each.id],
        )
        for each in shown
        if each.active or pending[each.id] or dead[each.id]
    ]  # fmt: skip


def _inbox_rows(core: Core, overview: Overview, named: list[Address]) -> list[InboxStatus]:
    errors, now = core.faults.lasting("inbox"), time.time()
    unrecorded = Counter(map(inbox_of, core.unrecorded(read_too=False)))
    owed = defaultdict(list)
    for count in overview.counts:
        owed[count.inbox].append((count.pending, count.dead))
    scope = core.scope_of(named)
    inboxes = sorted(filter(scope.covers, {*core.inboxes, *owed}))
    running = [overview.subscriptions[each] for each in overview.running]
    # What the bridge does with a member's mail is not that member's work.
    workers = [each for each in running if each.name != remotes.SUBSCRIPTION]
    presence, rows = reports.presence(core.journal, inboxes, workers), []
    state_dir = core.settings.state_dir
    elsewhere, states = remotes.read(state_dir), member_states(core.settings, overview)
    for inbox in inboxes:
        remote = elsewhere.of(inbox)
        error, doing, counts = errors.get(inbox.path), presence[inbox], owed[inbox] or [(0, 0)]
        pending, dead = reports.messages_owed(core.journal, inbox) if counts[1:] else counts[0]
        number, oldest = overview.unread.get(inbox, (0, None))
        told = states.get(inbox, MemberState())
        last_active = max(doing.last_active or 0, parse_timestamp(told.last_active) or 0)
        rows.append(
            InboxStatus(
                *inbox,
                unread=None if error else number + unrecorded[inbox],
                oldest_age=None if error else _seconds_since(oldest, now),
                pending=pending,
                dead=dead,
                error=error,
                state="blocked" if told.reason else told.state or _state(inbox, doing, running),
                working_on=tuple(dict.fromkeys(doing.working_on)),
                last_active=format_timestamp(last_active) if last_active else None,
                busy_for=_seconds_since(doing.busy_since, now),
                host=remote.host if remote else None,
                last_seen=remote.last_seen if remote else None,
                reason=told.reason,
                detail=told.detail,
                agent=told.agent,
                folder=told.folder,
                branch=told.branch,
                later=overview.later.get(inbox, 0),
            )
        )
    return rows


def _seconds_since(moment: float | None, now: float) -> float | None:
    return None if moment is None else round(max(0, now - moment), 3)


def _state(inbox: Inbox, doing: Presence, running: list[Stored]) -> str:
    if doing.busy_since or doing.is_retrying:
        return "busy" if doing.busy_since else "retrying"
    if is_known_to_steal(Selection(mark_read=True), inbox):  # so its own program reads it
        return "unattended" if why_unread(inbox) else "idle"
    readers = (each for each in running if each.selection.mark_read or each.action == Action.TMUX)
    return "idle" if any(each.covers(inbox) for each in readers) else "unattended"


astatus = twin(status)


_STATES = ("busy", "retrying", "idle", "unattended")


class Reporter:
    """Has `status`, `doctor` and `top` show a program's faults, and how its members are.

    What it has said ends with its `with` block, or with its process. It never waits for a lock or a
    disk sync, so async code may call it, as may any thread.
    """

    @calls.explained(kind="A word for the program, such as `mailer`.")
    def __init__(self, kind: str, **where: Unpack[Where]) -> None:
        """A fault is shown as "the KIND reports: CAUSE"."""
        self._kind, settings = require_our_name(kind), resolve(where)
        self._roots, self._bulletin = settings.roots, BulletinWriter(settings.state_dir, kind)

    def __enter__(self) -> Self:
        self._bulletin.open()
        return self

    def __exit__(self, *_: object) -> None:
        self._bulletin.close()

    @property
    def faults(self) -> dict[str, str]:
        """The cause of each present fault, by its subject."""
        return {each.file: each.cause for each in self._bulletin.faults}

    @calls.explained(
        subject="The part of the program that is at fault. Each has one fault at a time.",
        cause="One line, which is also logged. None says that the fault has cleared.",
    )
    def report(self, subject: str, cause: str | None) -> None:
        """Say how `subject` is now. Only a change is logged, so it is cheap to repeat."""
        subject = options.string(subject)
        if not isinstance(cause, str | None):
            raise UsageError(f"cause must be a string or None, not {type(cause).__name__}")
        is_change = self._bulletin.set_fault(self._kind, subject, cause)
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
        facts = MemberState(
            options.parse_option("state", state, options.choice("", *_STATES).parse),
            options.parse_option("reason", reason, options.choice("", *REASONS).parse),
            *(one_line(each, 1000) if each else None
              for each in (detail, agent, folder, branch, last_active)),
        )  # fmt: skip
        member, team = Address.parse(address)
        roots = [root for root in self._roots if os.path.isdir(f"{root}/{team}")]
        inbox = Inbox((roots or self._roots)[0], team, member)
        self._bulletin.set_member(inbox, facts)
