"""How much waits where."""

from typing import NamedTuple

from inboxd.journal import owners, rows
from inboxd.journal.connection import Database
from inboxd.journal.rows import IS_PENDING, Count, Stored
from inboxd.journal.transactions import transaction
from inboxd.values.address import Inbox, Scope


class Overview(NamedTuple):
    subscriptions: dict[int, Stored]
    running: set[int]
    held: dict[int, str]  # why each running subscription that cannot deliver cannot
    counts: list[Count]
    unread: dict[Inbox, tuple[int, float]]  # how many, and the date of the oldest


def living_subscriptions(db: Database) -> tuple[dict[int, Stored], set[int]]:
    """Those that have a name or a process, and which of them are running."""
    stored = rows.subscriptions(db)
    running = {each.id for each in stored if owners.is_alive(db.state_dir, each.owner)}
    return {each.id: each for each in stored if each.name or each.id in running}, running


@transaction
def running_labels(db: Database) -> set[str]:
    stored, running = living_subscriptions(db)
    return {stored[id_].label for id_ in running}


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
    unread = {}
    for inbox, inbox_id in rows.inboxes(db, scope).items() if scope else ():
        count, oldest = db.execute(
            "SELECT count(*), min(dated) FROM messages"
            " WHERE inbox = ? AND gone_at IS NULL AND NOT read",
            (inbox_id,),
        ).fetchone()
        if count:
            unread[inbox] = count, oldest
    counts = [each for each in rows.counts(db) if each.subscription in stored]
    return Overview(stored, running, {i: note for i, note in held if i in running}, counts, unread)
