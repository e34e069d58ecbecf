"""What a listener says of its own work, for `status` and `why` in other processes."""

import time
from collections.abc import Mapping

from inboxd.journal.connection import Database
from inboxd.journal.rows import Stored
from inboxd.journal.store.endings import THIS_ONE
from inboxd.journal.transactions import transaction
from inboxd.values.text import encodable


@transaction
def note_progress(db: Database, stored: Stored, notes: Mapping[int, str]) -> None:
    if stored.generation == db.generation:
        db.executemany(
            f"UPDATE deliveries SET note = ? {THIS_ONE} AND state = 'running'",
            [(encodable(note), seq, stored.id) for seq, note in notes.items()],
        )


@transaction
def note_busy(db: Database, stored: Stored, is_busy: bool) -> None:
    db.execute(
        "UPDATE subscriptions SET busy_since = ? WHERE owner = ?",
        (time.time() if is_busy else 0, stored.owner),
    )
