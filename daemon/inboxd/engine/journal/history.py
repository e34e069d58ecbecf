"""Keeping the journal bounded."""

import time

from inboxd.engine.journal import deliveries, owners, subscriptions
from inboxd.engine.journal.database import Database, Journal

DEFAULT_HISTORY = 30 * 86400.0
_BATCH = 2000
_LEAST_AWAY = 60.0  # a folder that is moved away and back must not come back as new mail


def forget_the_departed(db: Database, state_dir: str) -> None:
    """A subscription without a name ends with its process, however that ended."""
    for subscription in subscriptions.stored(db):
        if not subscription.name and not owners.is_alive(state_dir, subscription.owner):
            subscriptions.forget(db, subscription.id)
            owners.remove(state_dir, subscription.owner)


def set_length(db: Database, seconds: float) -> None:
    """Kept in the journal, so that a command run without the config does not cut it short."""
    if seconds != length(db):
        db.execute("INSERT OR REPLACE INTO settings VALUES ('history', ?)", (seconds,))


def length(db: Database) -> float:
    row = db.execute("SELECT value FROM settings WHERE key = 'history'").fetchone()
    return float(row[0]) if row else DEFAULT_HISTORY


def prune(journal: Journal) -> bool:
    """Forget old messages that have left their files and are owed to nobody.

    Does one batch, and returns whether there may be more.
    """
    now = time.time()
    with journal.transaction() as db:
        forget_the_departed(db, journal.folder)
        deliveries.skip_moot(db)
        cutoff = now - length(db)
        missing_before = min(cutoff, now - _LEAST_AWAY)
        db.execute("DELETE FROM questions WHERE deadline < ?", (now - 86400,))
        db.execute(
            "UPDATE messages SET gone_at = ?1 WHERE gone_at IS NULL"
            " AND inbox IN (SELECT id FROM inboxes WHERE missing AND away_since < ?1)",
            (missing_before,),
        )
        removed = db.execute(
            "DELETE FROM messages WHERE seq IN (SELECT m.seq FROM inboxes i"
            " CROSS JOIN messages m ON m.inbox = i.id AND m.gone_at <= ?1 WHERE NOT EXISTS"
            f" (SELECT 1 FROM deliveries d WHERE d.message = m.seq AND {deliveries.OPEN})"
            " AND NOT EXISTS (SELECT 1 FROM questions q WHERE q.inbox = i.id"
            "  AND q.after_seq < m.seq AND q.deadline > ?2) LIMIT ?3)",
            (cutoff, now, _BATCH),
        ).rowcount
        db.execute(
            "DELETE FROM inboxes WHERE missing AND away_since < ?"
            " AND NOT EXISTS (SELECT 1 FROM messages WHERE inbox = inboxes.id)",
            (missing_before,),
        )
    return removed == _BATCH
