"""Following an inbox or a root to its new name. Messages keep their ids and their deliveries."""

import os

from inboxd.journal import rows, selection
from inboxd.journal.connection import Database
from inboxd.journal.rows import IS_OPEN
from inboxd.journal.store.alignment import align
from inboxd.journal.transactions import transaction
from inboxd.mailbox.spelling import real_path
from inboxd.values.address import Inbox


@transaction
def follow_moved_roots(db: Database) -> None:
    """A root has moved if its stored path now leads somewhere else, as through a symlink."""
    subscriptions = rows.subscriptions(db)
    roots = {os.fsdecode(root) for (root,) in db.execute("SELECT DISTINCT root FROM inboxes")}
    roots.update(root for each in subscriptions for root in each.selection.scope.roots)
    if not (moved := {root: new for root in roots if (new := real_path(root)) != root}):
        return
    for inbox in rows.inboxes(db, with_missing=True):
        if inbox.root in moved:
            _rename(db, inbox, inbox._replace(root=moved[inbox.root]))
    for each in subscriptions:
        scope = each.selection.scope
        scope = scope._replace(roots=tuple({moved.get(root, root) for root in scope.roots}))
        db.execute(
            "UPDATE subscriptions SET selection = ? WHERE id = ?",
            (selection.encode(each.selection._replace(scope=scope)), each.id),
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
    for table in ("messages", "deliveries", "questions"):
        db.execute(f"UPDATE {table} SET inbox = ? WHERE inbox = ?", (target.id, source.id))
    db.execute("UPDATE inboxes SET revision = revision + 1 WHERE id = ?", (target.id,))
    db.execute("DELETE FROM inboxes WHERE id = ?", (source.id,))


rename_inbox = transaction(_rename)


def _fold_into(db: Database, copy: int, kept: int) -> None:
    """What was done with either counts for the one that is kept. The other's id leads to it."""
    db.execute(
        "INSERT INTO deliveries (message, subscription, inbox, state, attempts, started_at)"
        " SELECT ?2, subscription, inbox, replace(state, 'running', 'pending'), attempts,"
        " started_at FROM deliveries WHERE message = ?1"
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
    db.execute("UPDATE messages SET gone_at = seen_at, same_as = ? WHERE seq = ?", (kept, copy))
