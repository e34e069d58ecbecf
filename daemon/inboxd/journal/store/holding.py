"""Mail that is claimed and not yet settled: handing it over, and saying how far it has got."""

import time
from collections.abc import Container, Sequence

from inboxd.journal import rows
from inboxd.journal.rows import IS_PENDING, WAS_HAD, Database, Message, State, Stored
from inboxd.journal.store.deliveries import THIS_ONE, close, mark_consumed
from inboxd.journal.store.revoking import expire
from inboxd.journal.transactions import transaction
from inboxd.values.errors import JournalReplacedError
from inboxd.values.event import QUIET, Event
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


# Deliveries `d` of one subscription and inbox, whose messages may go along with another's.
_MAY_GO_ALONG = (
    "m.inbox = ?2 AND m.gone_at IS NULL AND NOT m.read AND m.consumed_by IS NULL"
    f" AND {rows.IS_IN_ITS_TIME} AND EXISTS (SELECT 1 FROM deliveries d WHERE d.message = m.seq"
    " AND d.subscription = ?1 AND d.state IN ('skipped', 'pending'))"
)


@transaction
def quiet_mail(db: Database, stored: Stored, inbox_id: int) -> dict[int, Event]:
    """By row, the unread quiet mail that this subscription has left, or has not come to yet."""
    unread = rows.messages(db, _MAY_GO_ALONG, (stored.id, inbox_id))
    events = {each.seq: rows.event_of(db, each) for each in list(unread)}
    return {seq: event for seq, event in events.items() if event.priority == QUIET}


@transaction
def bring_along(db: Database, stored: Stored, inbox_id: int, seqs: Sequence[int]) -> list[Message]:
    """Claim and begin those that are still to be had, and that no other consumer holds."""
    brought = list[Message]()
    for marks, some in rows.in_groups(seqs if stored.generation == db.generation else ()):
        _expire_the_late(db, marks, some)
        condition = f"{_MAY_GO_ALONG} AND m.seq IN ({marks})"
        found = list(rows.messages(db, condition, (stored.id, inbox_id, *some)))
        brought += (each for each in found if not rows.is_claimed(db, each.seq))
    db.executemany(
        "UPDATE deliveries SET state = 'running', claimed = 1, attempts = 1, started_at = ?,"
        f" unseen_at = NULL {THIS_ONE}",
        [(time.time(), each.seq, stored.id) for each in brought],
    )
    return brought


@transaction
def end_along(db: Database, stored: Stored, mail: Sequence[Message], state: State) -> None:
    for each in mail if stored.generation == db.generation else ():
        close(db, each.seq, stored.id, state)
        if state is State.DONE:
            mark_consumed(db, [each.seq], stored.label)


@transaction
def has_urgent_mail(db: Database, stored: Stored, inbox_id: int, since: float) -> bool:
    """Whether some waits for this subscription there, or has been claimed by it since then."""
    found = db.execute(
        "SELECT 1 FROM messages m INDEXED BY messages_urgent CROSS JOIN deliveries d"
        " ON d.message = m.seq AND d.subscription = ? WHERE m.rank < 0 AND m.inbox = ?"
        f" AND (d.started_at > ? OR {rows.IS_PENDING} AND NOT d.due_at"
        f"  AND NOT {rows.IS_READ_BY_OTHERS})",
        (stored.id, inbox_id, since),
    )
    return bool(found.fetchone())
