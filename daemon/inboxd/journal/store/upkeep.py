"""Keeping the journal in order: pruning, following moves, `retry` and `drop`, and imports."""

import os
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from inboxd.journal import locks, rows
from inboxd.journal.rows import (
    DELIVERIES,
    IS_AS_GOOD_AS_SKIPPED,
    IS_OPEN,
    OPEN_DELIVERIES,
    Database,
    Delivery,
    Message,
    Role,
    State,
    Stored,
)
from inboxd.journal.store.answering import forget_dead_askers
from inboxd.journal.store.deliveries import THIS_ONE, close
from inboxd.journal.store.scans import align
from inboxd.journal.store.subscriptions import forget_the_departed
from inboxd.journal.transactions import transaction
from inboxd.mailbox.spelling import known_name, real_path
from inboxd.values.address import Inbox
from inboxd.values.errors import NotFoundError, did_you_mean
from inboxd.values.outcome import SLOWED
from inboxd.values.subscription import Action

DEFAULT_HISTORY = 30 * 86400.0
_BATCH = 2000
_LEAST_AWAY = 60.0  # a folder that is moved away and back must not come back as new mail


@transaction
def prune(db: Database, history: float | None) -> bool:
    """Forget a batch of old messages that have left their files and are owed to nobody.

    Returns whether there may be more. `history` is remembered, so that a command that is run
    without the config does not cut it short.
    """
    remembered, now = rows.setting(db, "history", DEFAULT_HISTORY), time.time()
    if history is not None and history != remembered:
        db.execute("INSERT OR REPLACE INTO settings VALUES ('history', ?)", (history,))
    forget_the_departed(db)
    forget_dead_askers(db)
    cutoff = now - (remembered if history is None else history)
    missing_before = min(cutoff, now - _LEAST_AWAY)

    # Each change follows a look, because a statement takes the write lock even if no row fits.
    def change(statement: str, query: str, *parameters: float) -> int:
        if found := db.execute(query, parameters).fetchall():
            db.executemany(statement, found)
        return len(found)

    change(
        "UPDATE messages SET gone_at = ? WHERE inbox = ? AND gone_at IS NULL",
        "SELECT ?1, id FROM inboxes i WHERE missing AND away_since < ?1"
        " AND EXISTS (SELECT 1 FROM messages WHERE inbox = i.id AND gone_at IS NULL)",
        missing_before,
    )
    change(
        "DELETE FROM activity WHERE inbox = ?",
        "SELECT inbox FROM activity WHERE at < ?",
        now - DEFAULT_HISTORY,
    )
    change(
        "DELETE FROM imports WHERE key = ?",
        "SELECT key FROM imports WHERE at < ? LIMIT 20000",
        now - DEFAULT_HISTORY,
    )
    removed = change(
        "DELETE FROM messages WHERE seq = ?",
        "SELECT old.seq FROM inboxes i CROSS JOIN messages old INDEXED BY messages_by_inbox"
        f" ON old.inbox = i.id AND old.gone_at <= ? WHERE old.not_before IS NULL"
        f" AND NOT EXISTS (SELECT 1 FROM {DELIVERIES}"
        f"  WHERE d.message = old.seq AND {IS_OPEN} AND NOT {IS_AS_GOOD_AS_SKIPPED})"
        # An answer outlives its request, which would otherwise look open again.
        " AND NOT EXISTS (SELECT 1 FROM messages INDEXED BY messages_requests"
        "  WHERE role = 1 AND closed_by = old.seq AND seq != old.seq)"
        # So does the word that a task is unanswered, or its sender would be told again.
        f" AND NOT (old.role = {Role.UNANSWERED} AND"
        "  EXISTS (SELECT 1 FROM messages WHERE own_id = old.answers OR id = old.answers))"
        " AND NOT EXISTS (SELECT 1 FROM askers a"
        "  WHERE a.question = old.own_id OR a.inbox = i.id AND a.after_seq < old.seq) LIMIT ?",
        cutoff,
        _BATCH,
    )
    change(
        "DELETE FROM inboxes WHERE id = ?",
        "SELECT id FROM inboxes i WHERE missing AND away_since < ?"
        " AND NOT EXISTS (SELECT 1 FROM messages WHERE inbox = i.id)",
        missing_before,
    )
    return removed == _BATCH


@transaction
def follow_moved_roots(db: Database) -> None:
    """A root has moved if its stored path now leads somewhere else, as through a symlink."""
    subscriptions = rows.subscriptions(db)
    roots = {os.fsdecode(root) for (root,) in db.execute("SELECT DISTINCT root FROM inboxes")}
    roots.update(root for each in subscriptions for root in each.selection.scope.roots)
    names = {root: known_name(db.state_dir, real_path(root)) for root in roots}
    if not (moved := {root: name for root, name in names.items() if name != root}):
        return
    for inbox in rows.inboxes(db, with_missing=True):
        if inbox.root in moved:
            _rename(db, inbox, inbox._replace(root=moved[inbox.root]))
    for each in subscriptions:
        scope = each.selection.scope
        scope = scope._replace(roots=tuple({moved.get(root, root) for root in scope.roots}))
        db.execute(
            "UPDATE subscriptions SET selection = ? WHERE id = ?",
            (rows.encode_selection(each.selection._replace(scope=scope)), each.id),
        )


def _rename(db: Database, old: Inbox, new: Inbox) -> None:
    """If the journal knows both names, it has two copies of one inbox, and they become one."""
    if not (source := rows.find_inbox(db, old)):
        return
    if not (target := rows.find_inbox(db, new)):
        db.execute(
            "UPDATE inboxes SET root = ?, team = ?, member = ?, revision = revision + 1"
            " WHERE id = ?",
            (*rows.encode_inbox(new), source.id),
        )
        return
    in_file = (
        "SELECT fingerprint, read, seq FROM messages"
        " WHERE inbox = ? AND gone_at IS NULL ORDER BY seq"
    )
    copies, kept = (db.execute(in_file, (row.id,)).fetchall() for row in (source, target))
    matches = align([row[:2] for row in kept], [row[:2] for row in copies])
    for copy, index in zip(copies, matches, strict=True):
        if index is not None:
            _fold_into(db, copy[2], kept[index][2])
    for table in ("messages", "deliveries", "askers"):
        db.execute(f"UPDATE {table} SET inbox = ? WHERE inbox = ?", (target.id, source.id))
    db.execute("UPDATE inboxes SET revision = revision + 1 WHERE id = ?", (target.id,))
    db.execute("DELETE FROM inboxes WHERE id = ?", (source.id,))


rename_inbox = transaction(_rename)


def _fold_into(db: Database, copy: int, kept: int) -> None:
    """Merge two rows for one message into `kept`.

    What was done with either row counts for `kept`, and the id of `copy` leads to it from now on.
    """
    db.execute(
        "INSERT INTO deliveries (message, subscription, inbox, state, attempts, started_at, rank)"
        " SELECT ?2, subscription, inbox, replace(state, 'running', 'pending'), attempts,"
        " started_at, rank FROM deliveries WHERE message = ?1"
        " ON CONFLICT (message, subscription) DO UPDATE SET"
        " state = excluded.state, attempts = excluded.attempts, started_at = excluded.started_at"
        " WHERE state = 'pending'",
        (copy, kept),
    )
    db.execute(
        "UPDATE deliveries AS d SET state = 'skipped', claimed = 0"
        f" WHERE message = ? AND {IS_OPEN}",
        (copy,),
    )
    db.execute(
        "UPDATE messages SET consumed_by = (SELECT consumed_by FROM messages WHERE seq = ?)"
        " WHERE seq = ? AND consumed_by IS NULL",
        (copy, kept),
    )
    db.execute(
        "UPDATE messages SET gone_at = seen_at, same_as = ?, not_before = NULL, expires_at = NULL"
        " WHERE seq = ?",
        (kept, copy),
    )


@transaction
def forget_team(db: Database, team: str, roots: Sequence[str]) -> None:
    """Remove the stopped subscriptions that are to that team alone, which has been deleted.

    A hook's is kept while it is owed mail. A coding agent's has nobody left to give that to.
    """
    owed = {count.subscription for count in rows.counts(db)}
    for each in rows.subscriptions(db):
        scope = each.selection.scope
        if (
            all(address.team == team for address in scope.addresses)
            and set(scope.roots) <= set(roots)
            and (each.id not in owed or each.action == Action.SESSION)
            and not locks.is_alive(db.state_dir, each.owner)
        ):
            db.execute("DELETE FROM subscriptions WHERE id = ?", (each.id,))
            locks.remove_owner(db.state_dir, each.owner)


class _Chosen(NamedTuple):
    delivery: Delivery
    id: str
    label: str


@transaction
def retry(db: Database, mail: Sequence[Message], name: str | None) -> list[tuple[str, str]]:
    """Make dead deliveries due now, with their attempts reset.

    If `mail` is given, its dropped and pending deliveries become due too. A pending one keeps its
    count of attempts. One that a listener holds back as part of a loop is slowed no more.
    """
    states = (State.DEAD, State.DROPPED, State.PENDING) if mail else (State.DEAD,)

    def is_slowed(delivery: Delivery) -> bool:
        return delivery.state is State.RUNNING and delivery.note == SLOWED

    chosen = _choose(db, "retry", mail, name, lambda d, _: d.state in states or is_slowed(d))
    db.executemany(
        f"UPDATE deliveries SET note = NULL {THIS_ONE}",
        [each.delivery[:2] for each in chosen if is_slowed(each.delivery)],
    )
    db.executemany(
        "UPDATE deliveries SET attempts = CASE state WHEN 'pending' THEN attempts ELSE 0 END,"
        f" state = 'pending', crashes = 0, due_at = 0, insist = 1 {THIS_ONE}",
        [each.delivery[:2] for each in chosen if not is_slowed(each.delivery)],
    )
    return [(each.id, each.label) for each in chosen]


@transaction
def drop(db: Database, mail: Sequence[Message], name: str | None) -> list[tuple[str, str]]:
    """Give up deliveries that are pending or dead, or that a stopped process left running.

    With a `name` and no `mail`, no more is queued for that subscription if it is not running.
    """

    def is_stopped(stored: Stored) -> bool:
        return not locks.is_alive(db.state_dir, stored.owner)

    def can_drop(delivery: Delivery, stored: Stored) -> bool:
        if delivery.state is State.RUNNING:  # a listener only holds it, and asks before it begins
            return stored.action in (Action.LISTEN, Action.SESSION) or is_stopped(stored)
        return delivery.state in (State.PENDING, State.DEAD)

    chosen = _choose(db, "drop", mail, name, can_drop)
    for each in chosen:
        close(db, *each.delivery[:2], State.DROPPED)
    for stored in () if mail else rows.subscriptions(db):
        if stored.label == name and is_stopped(stored):
            db.execute("UPDATE subscriptions SET active = 0 WHERE id = ?", (stored.id,))
    return [(each.id, each.label) for each in chosen]


def _choose(
    db: Database,
    verb: str,
    mail: Sequence[Message],
    name: str | None,
    fits: Callable[[Delivery, Stored], bool],
) -> list[_Chosen]:
    """The deliveries of `mail` that `fits` accepts. With no `mail`, all open ones are tried."""
    forget_the_departed(db)
    stored = {each.id: each for each in rows.subscriptions(db)}
    labels = [each.label for each in stored.values()]
    if name and name not in labels:
        raise NotFoundError(f"no subscription {name!r}{did_you_mean(name, labels)}")
    of_mail = [each for message in mail for each in rows.deliveries_of(db, message.seq)]
    chosen = [
        _Chosen(each, rows.message(db, each.seq).id, stored[each.subscription].label)
        for each in (of_mail if mail else rows.deliveries(db, OPEN_DELIVERIES))
        if name in (None, stored[each.subscription].label) and fits(each, stored[each.subscription])
    ]
    found = {each.id for each in chosen}
    for message in mail:
        if message.id not in found:
            for each in of_mail:
                label = stored[each.subscription].label
                if (each.seq, each.state) == (message.seq, State.RUNNING) and name in (None, label):
                    raise NotFoundError(f"cannot {verb} {message.id} now: {label} is at work on it")
            raise NotFoundError(
                f"{message.id} has no delivery to {verb}; see `inboxd why {message.id}`"
            )
    return chosen


@transaction
def begin_import(
    db: Database, keys: Sequence[bytes], staging: str, never_renamed: Sequence[str]
) -> set[bytes]:
    """Record these keys before their entries are written, and return those that are new.

    Each row names the `staging` file that is about to be renamed to the inbox. While that file is
    still there the entry has not arrived, so an import can be repeated after any crash.
    """
    db.executemany("DELETE FROM imports WHERE staging = ?", [(each,) for each in never_renamed])
    statement, now = "INSERT OR IGNORE INTO imports VALUES (?, ?, ?)", time.time()
    return {key for key in keys if db.execute(statement, (key, staging, now)).rowcount}
