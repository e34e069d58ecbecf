"""How deliveries stand: how much waits where, who is at work, and one message's whole story."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from inboxd.journal import locks, rows
from inboxd.journal.reports.conversations import latest_answer
from inboxd.journal.rows import (
    IS_AS_GOOD_AS_SKIPPED,
    IS_PENDING,
    OPEN_DELIVERIES,
    WAS_HAD,
    Count,
    Database,
    Delivery,
    Message,
    State,
    Stored,
)
from inboxd.journal.transactions import transaction
from inboxd.values.address import Inbox, Scope
from inboxd.values.event import Event
from inboxd.values.outcome import SLOWED
from inboxd.values.subscription import Action


class Overview(NamedTuple):
    subscriptions: dict[int, Stored]
    running: set[int]
    held: dict[int, str]  # why each running subscription that cannot deliver cannot
    counts: list[Count]
    unread: dict[Inbox, tuple[int, float]]  # how many, and the date of the oldest
    later: dict[Inbox, int]  # how many wait for their time; they do not count as unread
    slowed: set[Inbox]  # where a running subscription holds a loop's mail back


def living_subscriptions(db: Database) -> tuple[dict[int, Stored], set[int]]:
    """The subscriptions that have a name or a process, and the ids of the running ones."""
    stored = rows.subscriptions(db)
    running = {each.id for each in stored if locks.is_alive(db.state_dir, each.owner)}
    return {each.id: each for each in stored if each.name or each.id in running}, running


@transaction
def running_labels(db: Database) -> set[str]:
    stored, running = living_subscriptions(db)
    return {stored[id_].label for id_ in running}


@transaction
def is_consumed(db: Database, inbox: Inbox) -> bool:
    """Whether a running subscription works as that member."""
    stored, running = living_subscriptions(db)
    return any(stored[id_].covers(inbox) and _works_as(stored[id_], inbox) for id_ in running)


@transaction
def consumers_of(db: Database, inbox: Inbox) -> int:
    """How many consumers of that inbox are running."""
    stored, running = living_subscriptions(db)
    return sum(stored[id_].selection.mark_read and stored[id_].covers(inbox) for id_ in running)


@transaction
def roots_consumed_elsewhere(db: Database) -> set[str]:
    """The roots of the consumers that run in other processes."""
    stored, running = living_subscriptions(db)
    selections = (stored[id_].selection for id_ in running if stored[id_].pid != os.getpid())
    return {root for each in selections if each.mark_read for root in each.scope.roots}


@transaction
def are_active(db: Database, subscriptions: Sequence[Stored]) -> bool:
    active = set(db.execute("SELECT id, owner FROM subscriptions WHERE active"))
    return all((each.id, each.owner) in active for each in subscriptions)


@transaction
def running_pids(db: Database) -> list[int]:
    stored, running = living_subscriptions(db)
    return sorted({stored[id_].pid for id_ in running})


@transaction
def overview(db: Database, scope: Scope | None = None) -> Overview:
    """Unread mail is counted only in `scope`."""
    stored, running = living_subscriptions(db)
    held = db.execute(
        "SELECT subscription, note FROM deliveries d INDEXED BY deliveries_held"
        f" WHERE {IS_PENDING} AND fault AND note IS NOT NULL"
    ).fetchall()
    unread, later = {}, {}
    for inbox, inbox_id in rows.inboxes(db, scope).items() if scope else ():
        total, later[inbox], oldest = db.execute(
            "SELECT count(*), count(not_before), min(CASE WHEN not_before IS NULL THEN dated END)"
            " FROM messages WHERE inbox = ? AND gone_at IS NULL AND NOT read AND revoked IS NULL"
            " AND consumed_by IS NOT ?",
            (inbox_id, rows.CLOSER),
        ).fetchone()
        if total > later[inbox]:
            unread[inbox] = total - later[inbox], oldest
    counts = [each for each in rows.counts(db) if each.subscription in stored]
    causes = {id_: note for id_, note in held if id_ in running}
    return Overview(stored, running, causes, counts, unread, later, _slowed(db, running))


def _slowed(db: Database, running: set[int]) -> set[Inbox]:
    found = db.execute(
        "SELECT subscription, root, team, member FROM deliveries d INDEXED BY deliveries_noted"
        " JOIN inboxes i ON i.id = d.inbox WHERE note = ? AND state IN ('pending', 'running')",
        (SLOWED,),
    )
    return {rows.decode_inbox(*names) for id_, *names in found if id_ in running}


@dataclass
class Presence:
    working_on: list[str] = field(default_factory=list)
    busy_since: float | None = None
    is_retrying: bool = False
    last_active: float | None = None


def _works_as(stored: Stored, inbox: Inbox) -> bool:
    """An observer of many inboxes, or one that only prints or alerts, is not the member."""
    is_named = any(each.member == inbox.member for each in stored.selection.scope.addresses)
    return stored.selection.mark_read or (
        is_named and stored.action in (Action.COMMAND, Action.CALLBACK)
    )


@transaction
def presence(
    db: Database, inboxes: Sequence[Inbox], running: Sequence[Stored]
) -> dict[Inbox, Presence]:
    names = {id_: inbox for inbox, id_ in rows.inboxes(db, with_missing=True).items()}
    found: dict[Inbox, Presence] = defaultdict(Presence)
    said = dict(db.execute("SELECT id, busy_since FROM subscriptions WHERE busy_since NOT NULL"))
    for stored in running:
        if (busy_since := said.get(stored.id)) == 0:  # it is idle, whatever mail it holds
            continue
        for inbox in filter(stored.covers, inboxes) if busy_since else ():
            found[inbox].busy_since = busy_since
        tried = db.execute(
            f"SELECT d.inbox, m.id, d.state, d.started_at, {WAS_HAD} FROM {OPEN_DELIVERIES}"
            " WHERE d.subscription = ? AND d.state != 'dead'"
            " AND (d.attempts OR d.fault OR d.state = 'running')"
            f" AND NOT {IS_AS_GOOD_AS_SKIPPED}",
            (stored.id,),
        )
        for inbox_id, id_, state, started_at, was_had in tried.fetchall():
            if _works_as(stored, inbox := names[inbox_id]):
                each = found[inbox]
                each.last_active = max(each.last_active or 0, started_at or 0)
                if state == "running":
                    if was_had or not busy_since:  # an agent may be busy with something else
                        each.working_on.append(id_)
                    each.busy_since = min(each.busy_since or started_at, started_at)
                else:
                    each.is_retrying = True
    activity = dict(db.execute("SELECT inbox, at FROM activity"))
    for inbox in inboxes:
        if at := activity.get(rows.activity_key(inbox)):
            found[inbox].last_active = max(found[inbox].last_active or 0, at)
    return found


@transaction
def messages_owed(db: Database, inbox: Inbox) -> tuple[int, int]:
    """How many of its messages have a delivery that is pending, and how many one that is dead."""
    row = rows.find_inbox(db, inbox)
    pending, dead = db.execute(
        "SELECT count(DISTINCT CASE WHEN d.state != 'dead' THEN d.message END),"
        f" count(DISTINCT CASE WHEN d.state = 'dead' THEN d.message END) FROM {OPEN_DELIVERIES}"
        " WHERE d.subscription IN (SELECT id FROM subscriptions) AND d.inbox = ?"
        f" AND NOT {IS_AS_GOOD_AS_SKIPPED}",
        (row.id if row else 0,),
    ).fetchone()
    return pending, dead


class AttemptRow(NamedTuple):
    number: int
    started_at: float
    duration: float | None
    outcome: str
    exit_status: int | None
    reason: str
    output: str


class Ahead(NamedTuple):
    """What a pending delivery waits behind."""

    number: int
    first: Delivery
    first_id: str


class Progress(NamedTuple):
    stored: Stored
    running: bool
    delivery: Delivery | None  # None if the message was never queued for this subscription
    attempts: list[AttemptRow]
    ahead: Ahead | None


class Trace(NamedTuple):
    message: Message
    event: Event
    progress: list[Progress]
    answer: Event | None


@transaction
def trace(db: Database, message: Message) -> Trace:
    stored, running = living_subscriptions(db)
    deliveries = {each.subscription: each for each in rows.deliveries_of(db, message.seq)}
    progress = []
    for each in stored.values():
        delivery = deliveries.get(each.id)
        if delivery or (each.active and each.covers(message.inbox)):
            waits = delivery and delivery.state is State.PENDING
            ahead = _ahead_of(db, message, each.id) if waits else None
            attempts = _attempts(db, message.seq, each.id)
            progress.append(Progress(each, each.id in running, delivery, attempts, ahead))
    return Trace(message, rows.event_of(db, message), progress, latest_answer(db, message))


def _ahead_of(db: Database, message: Message, subscription: int) -> Ahead | None:
    ahead = (
        f"FROM {OPEN_DELIVERIES} WHERE d.subscription = ?1 AND d.inbox = ?2"
        " AND (d.state = 'running' OR d.state = 'pending'"
        "  AND (d.rank, d.message) < (SELECT rank, message FROM deliveries"
        f"  WHERE subscription = ?1 AND message = ?3)) AND NOT {IS_AS_GOOD_AS_SKIPPED}"
    )
    values = subscription, message.inbox_id, message.seq
    if not (number := db.execute(f"SELECT count(*) {ahead}", values).fetchone()[0]):
        return None
    (seq,) = db.execute(f"SELECT d.message {ahead} ORDER BY d.rank, d.message", values).fetchone()
    first = next(each for each in rows.deliveries_of(db, seq) if each.subscription == subscription)
    return Ahead(number, first, rows.message(db, seq).id)


def _attempts(db: Database, seq: int, subscription: int) -> list[AttemptRow]:
    found = db.execute(
        f"SELECT {', '.join(AttemptRow._fields)} FROM failures"
        " WHERE message = ?1 AND subscription = ?2 UNION ALL"
        " SELECT attempts, d.started_at, duration, 'done', CASE action WHEN 'command' THEN 0 END,"
        " '', '' FROM deliveries d JOIN subscriptions s ON s.id = subscription"
        " WHERE message = ?1 AND subscription = ?2 AND state = 'done' ORDER BY 2",
        (seq, subscription),
    )
    return [AttemptRow(*row) for row in found]
