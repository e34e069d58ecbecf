"""Mail that has a time: later mail ripens, and mail that waits too long expires.

Later mail has no deliveries until it is ripe, so it holds up nothing and costs nothing meanwhile.
Whichever process looks first after its time queues it for every subscription.
"""

import math
import time
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from inboxd.journal import rows
from inboxd.journal.closing import close_requests
from inboxd.journal.rows import URGENT_RANK, Arrival, Database, Message
from inboxd.journal.store.revoking import expire
from inboxd.journal.store.subscriptions import queue_ripened
from inboxd.journal.transactions import transaction
from inboxd.runtime import cancel


def note_steering(db: Database, arrivals: Sequence[Arrival], now: float) -> None:
    db.executemany(
        "UPDATE messages SET rank = ?, not_before = ?, expires_at = ? WHERE seq = ?",
        (
            (
                URGENT_RANK if each.is_urgent else 0,
                each.timing.not_before if each.timing.is_early(now) else None,
                each.timing.expires_at,
                each.seq,
            )
            for each in arrivals
        ),
    )


def next_moment(db: Database) -> float:
    """When some message next ripens or expires, by the wall clock."""
    moments = db.execute(
        "SELECT (SELECT min(not_before) FROM messages WHERE not_before IS NOT NULL),"
        " (SELECT min(expires_at) FROM messages WHERE expires_at IS NOT NULL)"
    ).fetchone()
    return float(min(filter(None, moments), default=math.inf))


@transaction
def keep_time(db: Database) -> float:
    """Ripen and expire whatever is due, in every inbox. Returns the `next_moment`."""
    if (moment := next_moment(db)) > (now := time.time()):
        return moment
    ripe = rows.messages(db, "m.not_before <= ?", (now,), "+m.inbox, m.not_before, +m.seq")
    for inbox_id, group in groupby(list(ripe), attrgetter("inbox_id")):
        messages = [_ripen(db, each) for each in group]
        db.execute("UPDATE inboxes SET revision = revision + 1 WHERE id = ?", (inbox_id,))
        queue_ripened(db, messages[0].inbox, inbox_id, messages)
        close_requests(db, [(each.seq, rows.links(db, each.seq)) for each in messages])
    for message in list(rows.messages(db, "m.expires_at <= ?", (now,), "m.expires_at")):
        expire(db, message)
        cancel.checkpoint()
    return next_moment(db)


def _ripen(db: Database, message: Message) -> Message:
    """It gets a new row number, and with that its place behind the mail that waits already."""
    seq = rows.last_seq(db) + 1
    db.execute("PRAGMA defer_foreign_keys = ON")
    db.execute("UPDATE sqlite_sequence SET seq = ? WHERE name = 'messages'", (seq,))
    db.execute("UPDATE entries SET message = ? WHERE message = ?", (seq, message.seq))
    db.execute("UPDATE messages SET seq = ?, not_before = NULL WHERE seq = ?", (seq, message.seq))
    cancel.checkpoint()
    return message._replace(seq=seq, not_before=None)
