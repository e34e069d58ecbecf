"""A delivery's life in the journal: pending, running, then done, dead, dropped or skipped."""

from collections.abc import Iterator
from typing import NamedTuple

from inboxd.engine.journal import inboxes
from inboxd.engine.journal.database import Database
from inboxd.values.address import Inbox
from inboxd.values.outcome import OUTPUT_TAIL, Outcome
from inboxd.values.text import encodable

# Spelt as in the index, so that SQLite uses it.
OPEN = "d.state != 'done' AND d.state != 'dropped' AND d.state != 'skipped'"
_OPEN_ONES = (
    f"deliveries d INDEXED BY deliveries_open JOIN messages m ON m.seq = d.message AND {OPEN}"
)
_THIS_ONE = "WHERE message = ? AND subscription = ?"
# A consumer has no business with mail that is consumed, or that was read before it began on it.
_MOOT = "(m.consumed_by IS NOT NULL OR (m.read AND NOT d.attempts AND NOT d.insist))"


class Waiting(NamedTuple):
    seq: int
    id: str
    attempts: int
    crashes: int
    due_at: float
    size: int
    moot: bool  # for a consumer
    claimant: str | None  # the owner of another consumer's claim


class Count(NamedTuple):
    subscription: int
    inbox: Inbox
    pending: int
    dead: int
    oldest: float | None  # the date of the oldest that is pending


def pending(db: Database, subscription: int, inbox_id: int, through: int) -> Iterator[Waiting]:
    """An inbox's queue, in order. Stop iterating before changing anything."""
    cursor = db.execute(
        f"SELECT m.seq, m.id, d.attempts, d.crashes, d.due_at,"
        f" (SELECT length(source) FROM entries WHERE message = m.seq), {_MOOT},"
        " (SELECT s.owner FROM deliveries o JOIN subscriptions s ON s.id = o.subscription"
        "  WHERE o.message = d.message AND o.claimed AND o.subscription != d.subscription)"
        f" FROM {_OPEN_ONES} WHERE d.subscription = ? AND d.inbox = ? AND d.message <= ?"
        " AND d.state = 'pending' ORDER BY d.message",
        (subscription, inbox_id, through),
    )
    return map(Waiting._make, cursor)


def inboxes_with_pending(db: Database, subscription: int) -> dict[Inbox, int]:
    rows = db.execute(
        "SELECT id, root, team, member FROM inboxes i WHERE EXISTS (SELECT 1 FROM deliveries d"
        f" INDEXED BY deliveries_open WHERE {OPEN} AND d.subscription = ? AND d.inbox = i.id"
        " AND d.state = 'pending') ORDER BY id",
        (subscription,),
    )
    return {inboxes.decode(*names): inbox_id for inbox_id, *names in rows}


def begin(db: Database, seq: int, subscription: int, claim: bool, now: float) -> None:
    """The attempt counts from here, so a message that kills the process runs out of them."""
    db.execute(
        "UPDATE deliveries SET state = 'running', attempts = attempts + 1, claimed = ?,"
        f" started_at = ?, note = NULL {_THIS_ONE}",
        (claim, now, seq, subscription),
    )


def end_claims(db: Database, seq: int) -> None:
    db.execute("UPDATE deliveries SET claimed = 0 WHERE message = ?", (seq,))


def close(db: Database, seq: int, subscription: int, state: str) -> None:
    db.execute(
        f"UPDATE deliveries SET state = ?, claimed = 0 {_THIS_ONE}", (state, seq, subscription)
    )


def succeed(db: Database, seq: int, subscription: int, duration: float) -> None:
    db.execute(
        f"UPDATE deliveries SET state = 'done', claimed = 0, duration = ? {_THIS_ONE}",
        (duration, seq, subscription),
    )


def remove(db: Database, seq: int, subscription: int) -> None:
    db.execute(f"DELETE FROM deliveries {_THIS_ONE}", (seq, subscription))


def postpone(db: Database, seq: int, subscription: int, due_at: float) -> None:
    db.execute(
        f"UPDATE deliveries SET state = 'pending', due_at = ? {_THIS_ONE}",
        (due_at, seq, subscription),
    )


def hold(db: Database, seq: int, subscription: int, due_at: float, why: Outcome) -> None:
    db.execute(
        "UPDATE deliveries SET state = 'pending', attempts = attempts - 1, due_at = ?, note = ?,"
        f" fault = ? {_THIS_ONE} AND state = 'running'",
        (due_at, encodable(why.reason) or None, why.fault, seq, subscription),
    )


def held_by_fault(db: Database) -> dict[int, str]:
    """Why each subscription that cannot run its handler cannot."""
    return dict(
        db.execute(
            "SELECT subscription, note FROM deliveries d INDEXED BY deliveries_open"
            f" WHERE {OPEN} AND fault AND note IS NOT NULL"
        )
    )


def record_failure(
    db: Database, seq: int, subscription: int, outcome: Outcome, duration: float | None
) -> None:
    db.execute(
        "INSERT OR IGNORE INTO failures SELECT message, subscription, started_at, attempts,"
        f" ?, ?, ?, ?, ? FROM deliveries {_THIS_ONE}",
        (
            duration, outcome.kind, outcome.exit_status, encodable(outcome.reason),
            encodable(outcome.output[-OUTPUT_TAIL:]), seq, subscription,
        ),
    )  # fmt: skip


class Crashed(NamedTuple):
    inbox: Inbox
    id: str
    attempt: int
    dead: bool


def recover(db: Database, subscription: int, most_attempts: int) -> list[Crashed]:
    """Account for what was running when the subscription's last process died."""
    rows = db.execute(
        f"SELECT i.root, i.team, i.member, m.id, m.seq, d.attempts, d.crashes FROM {_OPEN_ONES}"
        " JOIN inboxes i ON i.id = d.inbox WHERE d.subscription = ? AND d.state = 'running'",
        (subscription,),
    ).fetchall()
    crashed = []
    for *names, id_, seq, attempts, crashes in rows:
        dead = attempts >= most_attempts and crashes > 0  # one crash proves nothing against it
        record_failure(db, seq, subscription, Outcome("failed", "the process died"), None)
        db.execute(
            f"UPDATE deliveries SET state = ?, crashes = crashes + 1, due_at = 0 {_THIS_ONE}",
            ("dead" if dead else "pending", seq, subscription),
        )
        crashed.append(Crashed(inboxes.decode(*names), id_, attempts, dead))
    release_claims(db, subscription)
    return crashed


def release_claims(db: Database, subscription: int) -> None:
    db.execute(
        "UPDATE deliveries AS d INDEXED BY deliveries_open SET claimed = 0"
        f" WHERE {OPEN} AND subscription = ? AND claimed",
        (subscription,),
    )


def skip_moot(db: Database) -> None:
    """Close what consumers would skip anyway, so that it neither counts nor stays for ever."""
    db.execute(
        "UPDATE deliveries AS d INDEXED BY deliveries_open SET state = 'skipped', claimed = 0"
        # One that is running with no claim belongs to a dead process, and was taken over.
        f" WHERE {OPEN} AND (state = 'pending' OR state = 'running' AND NOT claimed)"
        " AND subscription IN (SELECT id FROM subscriptions WHERE consumer)"
        f" AND EXISTS (SELECT 1 FROM messages m WHERE m.seq = d.message AND {_MOOT})"
    )


def counts(db: Database) -> list[Count]:
    skip_moot(db)
    rows = db.execute(
        "SELECT d.subscription, i.root, i.team, i.member, sum(d.state != 'dead'),"
        " sum(d.state = 'dead'), min(CASE WHEN d.state != 'dead' THEN m.dated END)"
        f" FROM {_OPEN_ONES} JOIN inboxes i ON i.id = d.inbox GROUP BY d.subscription, d.inbox"
    )
    return [Count(row[0], inboxes.decode(*row[1:4]), *row[4:]) for row in rows]


class Row(NamedTuple):
    seq: int
    subscription: int
    state: str
    attempts: int
    claimed: bool
    due_at: float
    note: str | None


_ROW = "SELECT message, subscription, state, attempts, claimed, due_at, note FROM deliveries d"


def of_message(db: Database, seq: int) -> list[Row]:
    return [Row(*row) for row in db.execute(f"{_ROW} WHERE message = ?", (seq,))]


def open_ones(db: Database) -> list[Row]:
    rows = db.execute(f"{_ROW} INDEXED BY deliveries_open WHERE {OPEN}")
    return sorted(Row(*row) for row in rows)


def ahead_of(db: Database, seq: int, subscription: int, inbox_id: int) -> list[Row]:
    rows = db.execute(
        f"{_ROW} WHERE {OPEN} AND subscription = ? AND inbox = ? AND message != ?"
        " AND (state = 'running' OR state = 'pending' AND message < ?) ORDER BY message",
        (subscription, inbox_id, seq, seq),
    )
    return [Row(*row) for row in rows]


class Attempt(NamedTuple):
    number: int
    started_at: float
    duration: float | None
    outcome: str
    exit_status: int | None
    reason: str
    output: str


def attempts_of(db: Database, seq: int, subscription: int) -> list[Attempt]:
    rows = db.execute(
        f"SELECT {', '.join(Attempt._fields)} FROM failures {_THIS_ONE} UNION ALL"
        " SELECT attempts, d.started_at, duration, 'done', CASE action WHEN 'command' THEN 0 END,"
        " '', '' FROM deliveries d JOIN subscriptions s ON s.id = subscription"
        f" {_THIS_ONE} AND state = 'done' ORDER BY 2",
        (seq, subscription) * 2,
    )
    return [Attempt(*row) for row in rows]


def revive(db: Database, seq: int, subscription: int) -> None:
    """Make it due now. One that was dead or dropped gets all its attempts again."""
    db.execute(
        "UPDATE deliveries SET attempts = CASE state WHEN 'pending' THEN attempts ELSE 0 END,"
        f" state = 'pending', crashes = 0, due_at = 0, insist = 1 {_THIS_ONE}",
        (seq, subscription),
    )
