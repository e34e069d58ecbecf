"""All that the journal knows of one message's deliveries."""

from typing import NamedTuple

from inboxd.journal import rows
from inboxd.journal.connection import Database
from inboxd.journal.reports.conversations import latest_answer
from inboxd.journal.reports.counts import living_subscriptions
from inboxd.journal.rows import (
    IS_AS_GOOD_AS_SKIPPED,
    OPEN_DELIVERIES,
    Delivery,
    Message,
    State,
    Stored,
)
from inboxd.journal.transactions import transaction
from inboxd.values.event import Event


class Attempt(NamedTuple):
    number: int
    started_at: float
    duration: float | None
    outcome: str
    exit_status: int | None
    reason: str
    output: str


class Ahead(NamedTuple):
    """What a pending delivery waits behind."""

    number: int
    first: Delivery
    first_id: str


class Progress(NamedTuple):
    stored: Stored
    running: bool
    delivery: Delivery | None  # None if the message was never queued for this subscription
    attempts: list[Attempt]
    ahead: Ahead | None


class Trace(NamedTuple):
    message: Message
    event: Event
    progress: list[Progress]
    answer: Event | None


@transaction
def trace(db: Database, message: Message) -> Trace:
    stored, running = living_subscriptions(db)
    deliveries = {each.subscription: each for each in rows.deliveries_of(db, message.seq)}
    progress = []
    for each in stored.values():
        delivery = deliveries.get(each.id)
        if delivery or (each.active and each.covers(message.inbox)):
            waits = delivery and delivery.state is State.PENDING
            ahead = _ahead_of(db, message, each.id) if waits else None
            attempts = _attempts(db, message.seq, each.id)
            progress.append(Progress(each, each.id in running, delivery, attempts, ahead))
    return Trace(message, rows.event_of(db, message), progress, latest_answer(db, message))


def _ahead_of(db: Database, message: Message, subscription: int) -> Ahead | None:
    number, seq = db.execute(
        f"SELECT count(*), min(d.message) FROM {OPEN_DELIVERIES} WHERE d.subscription = ?"
        " AND d.inbox = ? AND (d.state = 'running' OR d.state = 'pending' AND d.message < ?)"
        f" AND NOT {IS_AS_GOOD_AS_SKIPPED}",
        (subscription, message.inbox_id, message.seq),
    ).fetchone()
    if not number:
        return None
    first = next(each for each in rows.deliveries_of(db, seq) if each.subscription == subscription)
    return Ahead(number, first, rows.message(db, seq).id)


def _attempts(db: Database, seq: int, subscription: int) -> list[Attempt]:
    found = db.execute(
        f"SELECT {', '.join(Attempt._fields)} FROM failures"
        " WHERE message = ?1 AND subscription = ?2 UNION ALL"
        " SELECT attempts, d.started_at, duration, 'done', CASE action WHEN 'command' THEN 0 END,"
        " '', '' FROM deliveries d JOIN subscriptions s ON s.id = subscription"
        " WHERE message = ?1 AND subscription = ?2 AND state = 'done' ORDER BY 2",
        (seq, subscription),
    )
    return [Attempt(*row) for row in found]
