"""Mail that is claimed and not yet settled: handing it over, and saying how far it has got."""

import time
from collections.abc import Container, Sequence

from inboxd.journal import rows
from inboxd.journal.rows import IS_PENDING, WAS_HAD, Database, State, Stored
from inboxd.journal.store.deliveries import THIS_ONE, close
from inboxd.journal.store.revoking import expire
from inboxd.journal.transactions import transaction
from inboxd.values.errors import JournalReplacedError
from inboxd.values.event import Event
from inboxd.values.outcome import SLOWED
from inboxd.values.text import encodable


@transaction
def note_progress(db: Database, stored: Stored, seqs: Sequence[int], note: str) -> None:
    """What a listener says of its own work, for `why` in other processes."""
    if stored.generation == db.generation:
        db.executemany(
            f"UPDATE deliveries SET note = ? {THIS_ONE} AND state = 'running'",
            [(encodable(note), seq, stored.id) for seq in seqs],
        )


@transaction
def note_busy(db: Database, stored: Stored, is_busy: bool) -> None:
    db.execute(
        "UPDATE subscriptions SET busy_since = ? WHERE owner = ?",
        (time.time() if is_busy else 0, stored.owner),
    )


def _expire_the_late(db: Database, marks: str, seqs: Sequence[int]) -> None:
    late = rows.messages(db, f"m.expires_at <= ? AND m.seq IN ({marks})", (time.time(), *seqs))
    for message in list(late):
        expire(db, message)


@transaction
def begin(db: Database, stored: Stored, seqs: Sequence[int]) -> bool:
    """A handler has had these from now on; or none of them, if any was revoked since its claim."""
    if stored.generation != db.generation:
        return False
    unseen = list[int]()
    for marks, some in rows.in_groups(seqs):
        _expire_the_late(db, marks, some)
        running = db.execute(
            f"SELECT message, {WAS_HAD} FROM deliveries d"
            f" WHERE subscription = ? AND message IN ({marks}) AND state = 'running'",
            (stored.id, *some),
        ).fetchall()
        if len(running) < len(some):
            return False
        unseen += (seq for seq, was_had in running if not was_had)
    for marks, some in rows.in_groups(unseen):
        db.execute(
            "UPDATE deliveries SET unseen_at = NULL"
            f" WHERE subscription = ? AND message IN ({marks})",
            (stored.id, *some),
        )
    return True


@transaction
def count_as_unseen(db: Database, stored: Stored, seqs: Sequence[int]) -> None:
    """A listener had begun on these, and then could not show them to anybody."""
    if stored.generation == db.generation:
        db.executemany(
            f"UPDATE deliveries SET unseen_at = started_at {THIS_ONE} AND state = 'running'",
            [(seq, stored.id) for seq in seqs],
        )


@transaction
def withdrawn(db: Database, stored: Stored, seqs: Sequence[int], *, begins: bool) -> set[int]:
    """Of a listener's running deliveries, those that were read, dropped or revoked meanwhile.

    One that a person has retried is wanted whatever its flag says. With `begins`, the listener
    has had the others from now on.
    """
    found: set[int] = set()
    for marks, some in rows.in_groups(seqs) if stored.generation == db.generation else ():
        _expire_the_late(db, marks, some)
        ours = f"d.subscription = ? AND d.message IN ({marks})"
        query = (
            f"SELECT d.message, d.state FROM {rows.DELIVERIES} WHERE {ours} AND (d.state IN"
            " ('dropped', 'skipped') OR m.consumed_by NOT NULL OR m.read AND NOT d.insist)"
        )
        for seq, state in db.execute(query, (stored.id, *some)).fetchall():
            found.add(seq)
            if state == State.RUNNING:
                close(db, seq, stored.id, State.SKIPPED)
        if begins:
            db.execute(
                f"UPDATE deliveries AS d SET unseen_at = NULL WHERE {ours} AND state = 'running'",
                (stored.id, *some),
            )
    return found


@transaction
def slowed(db: Database, stored: Stored) -> set[int]:
    """The running deliveries that a listener has noted as SLOWED, and nobody has retried since."""
    found = db.execute(
        "SELECT message FROM deliveries INDEXED BY deliveries_noted"
        " WHERE subscription = ? AND state = 'running' AND note = ?",
        (stored.id, SLOWED),
    )
    return {seq for (seq,) in found}


@transaction
def reclaim(
    db: Database, stored: Stored, events: Sequence[Event], unseen: Container[str]
) -> dict[str, tuple[int, int]]:
    """Claim in a new journal the mail that is being handled. Returns each one's seq and inbox.

    `unseen` has the ids of those that have not been handed over yet.
    """
    if stored.generation != db.generation:
        raise JournalReplacedError("the journal was replaced")
    found = {}
    for event in events:
        row = db.execute(
            "SELECT d.message, d.inbox FROM messages m CROSS JOIN deliveries d ON d.message = m.seq"
            f" WHERE m.id = ? AND d.subscription = ? AND {IS_PENDING} ORDER BY m.seq",
            (event.id, stored.id),
        ).fetchone()
        if row:
            found[event.id] = row
            facts = event.attempt, stored.selection.mark_read, time.time(), event.id in unseen
            db.execute(
                "UPDATE deliveries SET state = 'running', attempts = ?1, claimed = ?2,"
                f" started_at = ?3, unseen_at = CASE WHEN ?4 THEN ?3 END {THIS_ONE}",
                (*facts, row[0], stored.id),
            )
    return found
