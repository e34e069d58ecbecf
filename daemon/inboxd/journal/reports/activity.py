"""What has happened lately, for whoever keeps looking."""

from typing import NamedTuple

from inboxd.journal import rows
from inboxd.journal.connection import Database
from inboxd.journal.transactions import transaction
from inboxd.values.address import Inbox, Scope
from inboxd.values.event import Event


class Place(NamedTuple):
    """How far somebody has looked."""

    generation: int
    seq: int


@transaction
def change_mark(db: Database) -> tuple[int, ...]:
    """Differs from the last whenever any process has written meanwhile."""
    return db.generation, db.total_changes, db.execute("PRAGMA data_version").fetchone()[0]


@transaction
def arrived_since(
    db: Database, scope: Scope, place: Place | None, limit: int
) -> tuple[list[Event], Place]:
    """The last `limit` of them, oldest first, and the place to go on from."""
    end, found = Place(db.generation, rows.last_seq(db)), []
    if place:
        after = place.seq if place.generation == db.generation else 0
        for message in rows.messages(db, "m.seq > ? AND m.same_as IS NULL", (after,), "m.seq DESC"):
            if scope.covers(message.inbox):
                found.append(rows.event_of(db, message))
                if len(found) == limit:
                    break
    return found[::-1], end


@transaction
def traffic(
    db: Database, scope: Scope, start: float, step: float, steps: int
) -> dict[Inbox, list[int]]:
    """How many messages each inbox was sent in each step of time."""
    found = {}
    for inbox, inbox_id in rows.inboxes(db, scope).items():
        counts = dict(
            db.execute(
                "SELECT CAST((dated - ?2) / ?3 AS INTEGER), count(*) FROM messages"
                " INDEXED BY messages_by_date WHERE inbox = ?1 AND dated >= ?2 GROUP BY 1",
                (inbox_id, start, step),
            )
        )
        found[inbox] = [counts.get(number, 0) for number in range(steps)]
    return found
