"""Keeping the journal bounded."""

import time

from inboxd.journal import rows
from inboxd.journal.connection import Database
from inboxd.journal.rows import DELIVERIES, IS_AS_GOOD_AS_SKIPPED, IS_OPEN
from inboxd.journal.store.questions import withdraw_abandoned
from inboxd.journal.store.subscriptions import forget_the_departed
from inboxd.journal.transactions import transaction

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
    withdraw_abandoned(db)
    cutoff = now - (remembered if history is None else history)
    missing_before = min(cutoff, now - _LEAST_AWAY)

    # Each change follows a look, because a statement takes the write lock even if no row fits.
    def change(statement: str, query: str, *parameters: float) -> int:
        if found := db.execute(query, parameters).fetchall():
            db.executemany(statement, found)
        return len(found)

    change(
        "DELETE FROM questions WHERE number = ?",
        "SELECT number FROM questions WHERE deadline < ?",
        now - 86400,
    )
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
        f" ON old.inbox = i.id AND old.gone_at <= ? WHERE NOT EXISTS (SELECT 1 FROM {DELIVERIES}"
        f"  WHERE d.message = old.seq AND {IS_OPEN} AND NOT {IS_AS_GOOD_AS_SKIPPED})"
        # An answer outlives its request, which would otherwise look open again.
        " AND NOT EXISTS (SELECT 1 FROM messages INDEXED BY messages_requests"
        "  WHERE role = 1 AND closed_by = old.seq)"
        " AND NOT EXISTS (SELECT 1 FROM questions q"
        "  WHERE q.inbox = i.id AND q.after_seq < old.seq AND q.deadline > ?) LIMIT ?",
        cutoff,
        now,
        _BATCH,
    )
    change(
        "DELETE FROM inboxes WHERE id = ?",
        "SELECT id FROM inboxes i WHERE missing AND away_since < ?"
        " AND NOT EXISTS (SELECT 1 FROM messages WHERE inbox = i.id)",
        missing_before,
    )
    return removed == _BATCH
