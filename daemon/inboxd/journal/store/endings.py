"""Recording how attempts ended, and that messages were consumed."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from inboxd.journal.connection import Database
from inboxd.journal.rows import IS_IDLE, State, Stored
from inboxd.journal.transactions import transaction
from inboxd.values.outcome import OUTPUT_TAIL, Outcome
from inboxd.values.text import encodable

THIS_ONE = "WHERE message = ? AND subscription = ?"


class Ending(NamedTuple):
    stored: Stored  # as it was when the attempt began
    seq: int
    outcome: Outcome
    state: State  # what the outcome leads to
    duration: float | None
    delay: float = 0  # until the next attempt


def finish(db: Database, ending: Ending) -> None:
    outcome, key = ending.outcome, (ending.seq, ending.stored.id)
    due_at = time.time() + ending.delay if ending.delay else 0
    if ending.state is State.DONE:
        db.execute(
            f"UPDATE deliveries SET state = 'done', claimed = 0, duration = ? {THIS_ONE}",
            (ending.duration, *key),
        )
        if ending.stored.selection.mark_read:
            _consume(db, ending.seq, ending.stored.label)
    elif outcome.kind == "held":
        db.execute(
            "UPDATE deliveries SET state = 'pending', attempts = attempts - 1, due_at = ?,"
            f" delay = ?, note = ?, fault = ? {THIS_ONE} AND state = 'running'",
            (due_at, ending.delay, encodable(outcome.reason) or None, outcome.fault, *key),
        )
    else:
        db.execute(
            "INSERT OR IGNORE INTO failures SELECT message, subscription, started_at, attempts,"
            f" ?, ?, ?, ?, ? FROM deliveries {THIS_ONE}",
            (
                ending.duration, outcome.kind, outcome.exit_status, encodable(outcome.reason),
                encodable(outcome.output[-OUTPUT_TAIL:]), *key,
            ),
        )  # fmt: skip
        # A consumer keeps its claim until the last attempt.
        db.execute(
            f"UPDATE deliveries SET state = ?, claimed = claimed AND ?, due_at = ?, delay = ?"
            f" {THIS_ONE}",
            (ending.state, ending.state is State.PENDING, due_at, ending.delay, *key),
        )


def close(db: Database, seq: int, subscription: int, state: State) -> None:
    db.execute(
        f"UPDATE deliveries SET state = ?, claimed = 0 {THIS_ONE}", (state, seq, subscription)
    )


@transaction
def consume(db: Database, seqs: Iterable[int], consumer: str) -> None:
    """From here on the read flags are owed, and any consumer of the inbox will set them."""
    for seq in seqs:
        _consume(db, seq, consumer)


def _consume(db: Database, seq: int, consumer: str) -> None:
    db.execute(
        "UPDATE messages SET consumed_by = ? WHERE seq = ? AND consumed_by IS NULL", (consumer, seq)
    )
    # Skipping it for the other consumers here saves each of them a write of its own.
    others = db.execute(
        "SELECT message, subscription FROM deliveries d JOIN subscriptions s ON s.id = subscription"
        f" WHERE message = ? AND {IS_IDLE} AND consumer",
        (seq,),
    )
    for _, subscription in others.fetchall():
        close(db, seq, subscription, State.SKIPPED)
