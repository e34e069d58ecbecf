"""Claiming deliveries, and recording how their attempts ended."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from inboxd.journal import locks, rows
from inboxd.journal.connection import Database
from inboxd.journal.rows import IS_IDLE, IS_PENDING, IS_READ_BY_OTHERS, State, Stored
from inboxd.journal.transactions import WouldBlockError, transaction
from inboxd.mailbox.document import decode_entry
from inboxd.runtime import cancel
from inboxd.values.address import Inbox
from inboxd.values.entry import Entry
from inboxd.values.errors import JournalReplacedError
from inboxd.values.event import Event, make_event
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


SUSPECT_AFTER = 2  # crashes; one alone is far more often a power cut or a kill
_BYTES_A_STEP = 8192


class Terms(NamedTuple):
    """A run is the messages that one call of a handler gets."""

    stored: Stored
    runs: float  # the most to start, in all
    run_size: int = 1
    in_order: bool = True  # a delivery that waits for a retry holds up those behind it
    backlog_through: int = 0  # the last message that was there at the start
    backlog_only: bool = False
    take_suspects: bool = False
    steps: float = math.inf  # a step is a row, or _BYTES_A_STEP to decode; then WouldBlockError


class Want(NamedTuple):
    """What is wanted from one inbox."""

    inbox: Inbox
    inbox_id: int
    runs: float
    after: int  # earlier messages were passed over a moment ago
    due: Mapping[int, float]  # when the waits that are known end, on the monotonic clock
    steals: bool  # its mail is not ours to take


class Claim(NamedTuple):
    seq: int
    event: Event
    seen_at: float
    sent_at: float  # its timestamp, unless that is missing or lies ahead
    entry: Entry


class Pass(Enum):
    """Why no more was claimed from an inbox."""

    FULL = auto()  # a limit was reached, so there may be more
    DRY = auto()  # nothing more can be taken now
    SUSPECT = auto()  # the next one may be what kills the process


@dataclass(slots=True)
class Offer:
    """What one inbox gave."""

    inbox: Inbox
    passed_through: int
    end: Pass = Pass.DRY
    runs: list[list[Claim]] = field(default_factory=list)
    waits: dict[int, float] = field(default_factory=dict)  # seconds, for those that are not due
    claimed_by_others: int = 0


class _Waiting(NamedTuple):
    seq: int
    id: str
    seen_at: float
    sent_at: float
    attempts: int
    crashes: int
    due_at: float
    delay: float | None  # None if release 0.1 set `due_at`
    size: int
    source: bytes | None  # only if it is small, since it may not be wanted
    read_by_others: bool
    claimant: str | None  # another consumer, or the asker that it answers


@transaction
def finish_and_claim(
    db: Database, endings: Sequence[Ending], terms: Terms, wants: Sequence[Want]
) -> list[Offer]:
    """One transaction does both, which halves their number in a backlog.

    The attempts count from here, so a message that kills the process runs out of them.
    """
    if terms.stored.generation != db.generation:
        raise JournalReplacedError("the journal was replaced")
    claimer = _Claimer(db, terms)
    claimer.spend(len(endings))
    for ending in endings:
        if ending.stored.generation == db.generation:
            finish(db, ending)
    offers, left = [], terms.runs
    for want in wants:
        if left < 1:
            break
        offers.append(claimer.claim(want, min(left, want.runs)))
        left -= len(offers[-1].runs)
    return offers


class _Claimer:
    def __init__(self, db: Database, terms: Terms) -> None:
        self._db, self._terms, self._steps = db, terms, terms.steps
        self._selection = terms.stored.selection
        self._alive: dict[str, bool] = {}

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise WouldBlockError

    def claim(self, want: Want, most_runs: float) -> Offer:
        offer, room = Offer(want.inbox, want.after), 0  # room in the last run
        for waiting in self._pending(want, most_runs * self._terms.run_size):
            key = waiting.seq, self._terms.stored.id
            if self._selection.mark_read and waiting.read_by_others:
                close(self._db, *key, State.SKIPPED)
            elif self._is_claimed(waiting):
                offer.claimed_by_others += 1
                offer.passed_through = waiting.seq
            elif (wait := _wait_of(waiting, want)) > 0:
                offer.waits[waiting.seq] = wait
                if self._terms.in_order:
                    break
                offer.passed_through = waiting.seq
            elif waiting.crashes >= SUSPECT_AFTER and not self._terms.take_suspects:
                offer.end = Pass.SUSPECT
                break
            elif waiting.attempts and len(offer.runs) >= most_runs:
                offer.end = Pass.FULL
                break
            elif claim := self._begin(waiting, want):
                # One that has failed goes alone, so that only the guilty run out of attempts.
                if waiting.attempts or not room:
                    offer.runs.append([])
                    room = 1 if waiting.attempts else self._terms.run_size
                offer.runs[-1].append(claim)
                room -= 1
                if not room and len(offer.runs) >= most_runs:
                    offer.end = Pass.FULL
                    break
        return offer

    def _pending(self, want: Want, needed: float) -> Iterator[_Waiting]:
        """An inbox's queue in order, a page at a time, since the caller changes the rows."""
        terms, after, page = self._terms, want.after, int(min(needed, 256))
        while True:
            found = self._db.execute(
                "SELECT m.seq, m.id, m.seen_at, min(m.dated, m.seen_at), d.attempts, d.crashes,"
                " d.due_at, d.delay,"
                f" length(source), CASE WHEN length(source) < {_BYTES_A_STEP} THEN source END,"
                f" {IS_READ_BY_OTHERS},"
                " coalesce((SELECT s.owner FROM deliveries o JOIN subscriptions s"
                "  ON s.id = o.subscription WHERE o.message = d.message AND o.claimed"
                "  AND o.subscription != d.subscription), m.kept_for)"
                " FROM deliveries d INDEXED BY deliveries_pending"
                " CROSS JOIN messages m ON m.seq = d.message"
                f" CROSS JOIN entries e ON e.message = d.message WHERE {IS_PENDING}"
                " AND d.subscription = ? AND d.inbox = ? AND d.message > ? AND d.message <= ?"
                " ORDER BY d.message LIMIT ?",
                (
                    terms.stored.id, want.inbox_id, after,
                    terms.backlog_through if terms.backlog_only else 1 << 62, page,
                ),
            ).fetchall()  # fmt: skip
            self.spend(len(found))
            yield from map(_Waiting._make, found)
            if len(found) < page:
                return
            after, page = found[-1][0], min(page * 2, 256)
            cancel.checkpoint()

    def _is_claimed(self, waiting: _Waiting) -> bool:
        if not (self._selection.mark_read and (owner := waiting.claimant)):
            return False
        if owner not in self._alive:
            self._alive[owner] = locks.is_alive(self._db.state_dir, owner)
        return self._alive[owner]

    def _begin(self, waiting: _Waiting, want: Want) -> Claim | None:
        db, key = self._db, (waiting.seq, self._terms.stored.id)
        self.spend(waiting.size // _BYTES_A_STEP)
        entry = decode_entry(waiting.source or rows.source_of(db, waiting.seq))
        backlog = waiting.seq <= self._terms.backlog_through
        event = make_event(want.inbox, waiting.id, entry, waiting.attempts + 1, backlog)
        # The roster or the filters may have changed since it was queued.
        if want.steals or self._selection.filter.objection(event):
            db.execute(f"DELETE FROM deliveries {THIS_ONE}", key)
            return None
        if self._selection.mark_read and waiting.claimant:  # whose process has died
            db.execute("UPDATE deliveries SET claimed = 0 WHERE message = ?", (waiting.seq,))
        db.execute(
            "UPDATE deliveries SET state = 'running', attempts = attempts + 1, claimed = ?,"
            f" started_at = ?, note = NULL {THIS_ONE}",
            (self._selection.mark_read, time.time(), *key),
        )
        return Claim(waiting.seq, event, waiting.seen_at, waiting.sent_at, entry)


def _wait_of(waiting: _Waiting, want: Want) -> float:
    """Seconds until it is due. The wall clock may have been set, so it is the last resort."""
    if not waiting.due_at:
        return 0
    if waiting.seq in want.due:
        return want.due[waiting.seq] - time.monotonic()
    return min(waiting.due_at - time.time(), waiting.delay or math.inf)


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
