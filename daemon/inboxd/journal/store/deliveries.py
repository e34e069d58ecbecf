"""Claiming deliveries, and recording how their attempts ended.

A claimed delivery is `running`. If it also has no attempts, it is only reserved: it is one of a
window, and nobody has said that its handler began.
"""

import math
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from inboxd.journal import locks, rows
from inboxd.journal.closing import close_as_handled
from inboxd.journal.rows import (
    IS_IDLE,
    IS_PENDING,
    IS_READ_BY_OTHERS,
    WAS_HAD,
    Database,
    QueueKey,
    State,
    Stored,
)
from inboxd.journal.store.revoking import OUTPUT_ERASED, expire, has_erased_since
from inboxd.journal.transactions import WouldBlockError, transaction
from inboxd.mailbox.document import decode_entry
from inboxd.runtime import cancel
from inboxd.runtime.children import OUTPUT_TAIL
from inboxd.values.address import Inbox
from inboxd.values.entry import Entry
from inboxd.values.errors import JournalReplacedError
from inboxd.values.event import Event, make_event
from inboxd.values.outcome import Outcome
from inboxd.values.steering import Timing, timing_of
from inboxd.values.text import encodable

THIS_ONE = "WHERE message = ? AND subscription = ?"
SUSPECT_AFTER = 2  # crashes; one alone is far more often a power cut or a kill
_BYTES_A_STEP = 8192
_LARGEST_PAGE = 256


class Quota(NamedTuple):
    """How much one transaction may claim. A window is the messages that go to one task."""

    stored: Stored
    windows: float
    window_size: int = 1
    reserves: bool = False  # a window of several is reserved; otherwise it is one run's batch
    in_order: bool = True  # a delivery that waits for a retry holds up those behind it
    backlog_through: int = 0  # the last message that was there at the start
    backlog_only: bool = False
    takes_suspects: bool = False
    is_staged: bool = False  # a claim alone does not count as had, unless it is reserved
    has_one_sender: bool = False  # a batch's answer goes to its sender, and may quote any of it
    steps: float = math.inf  # a step is a row, or _BYTES_A_STEP to decode; then WouldBlockError


class Want(NamedTuple):
    """What is wanted from one inbox."""

    inbox: Inbox
    inbox_id: int
    windows: float
    after: QueueKey  # earlier messages were passed over a moment ago
    due: Mapping[int, float]  # when the waits that are known end, on the monotonic clock
    steals: bool  # its mail is not ours to take


class Claim(NamedTuple):
    seq: int
    event: Event
    seen_at: float
    sent_at: float  # its timestamp, unless that is missing or lies ahead
    entry: Entry
    is_fresh: bool = True  # this subscription has never had it


@dataclass(slots=True)
class Offer:
    """What one inbox gave."""

    inbox: Inbox
    passed_through: QueueKey
    windows: list[list[Claim]] = field(default_factory=list)
    has_more: bool = False  # the walk stopped before the queue's end, and not to wait
    stopped_at_suspect: bool = False  # the next message may be what kills the process
    waits: dict[int, float] = field(default_factory=dict)  # seconds, for those that are not due
    claimed_by_others: int = 0
    has_moved_timetable: bool = False  # it met mail that is early, or has expired


class Ending(NamedTuple):
    """How one run ended or, with the state `running`, that a reserved one has begun."""

    stored: Stored  # as it was when the run was claimed
    seqs: Sequence[int]
    attempt: int
    outcome: Outcome
    state: State  # what the outcome leads to
    started_at: float | None  # None leaves it as the claim set it
    duration: float | None
    delay: float = 0  # until the next attempt
    unseen: Container[int] = ()  # those that the handler has still never been given


@transaction
def settle_and_claim(
    db: Database, endings: Sequence[Ending], quota: Quota, wants: Sequence[Want]
) -> list[Offer]:
    """The attempts count from here, so a message that kills the process runs out of them."""
    if quota.stored.generation != db.generation:
        raise JournalReplacedError("the journal was replaced")
    claimer = _Claimer(db, quota)
    claimer.spend(sum(len(ending.seqs) for ending in endings))
    settle(db, [ending for ending in endings if ending.stored.generation == db.generation])
    offers, left = [], quota.windows
    for want in wants:
        if left < 1:
            break
        offers.append(claimer.claim(want, min(left, want.windows)))
        left -= len(offers[-1].windows)
    return offers


def settle(db: Database, endings: Sequence[Ending]) -> None:
    consumed: dict[str, list[int]] = {}
    done = (
        "UPDATE deliveries SET state = 'done', claimed = 0, attempts = ?, started_at = ?,"
        " duration = ?"
    )
    singles, handled = [], list[int]()
    for ending in endings:
        if ending.state is not State.DONE:
            _settle_unfinished(db, ending)
            continue
        stored = ending.stored
        facts = ending.attempt, ending.started_at, ending.duration, stored.id
        if len(ending.seqs) == 1:
            singles.append((*facts, *ending.seqs))
        else:
            for marks, some in rows.in_groups(ending.seqs):
                db.execute(
                    f"{done} WHERE subscription = ? AND message IN ({marks})", (*facts, *some)
                )
        if stored.selection.mark_read:
            consumed.setdefault(stored.label, []).extend(ending.seqs)
            handled += ending.seqs if stored.ends_tasks else ()
    if singles:
        db.executemany(f"{done} WHERE subscription = ? AND message = ?", singles)
    for consumer, seqs in consumed.items():
        mark_consumed(db, seqs, consumer)
    close_as_handled(db, handled)


def _settle_unfinished(db: Database, ending: Ending) -> None:
    outcome, due_at = ending.outcome, time.time() + ending.delay if ending.delay else 0

    def update(changes: str, *values: object) -> None:
        db.executemany(
            "UPDATE deliveries AS d SET started_at = coalesce(?1, started_at),"
            f" unseen_at = CASE WHEN ?2 OR NOT {WAS_HAD} THEN coalesce(?1, started_at) END,"
            f" {changes} {THIS_ONE} AND state = 'running'",
            [
                (ending.started_at, seq in ending.unseen, *values, seq, ending.stored.id)
                for seq in ending.seqs
            ],
        )

    if ending.state is State.RUNNING:
        update("attempts = ?", ending.attempt)
    elif ending.state is State.SKIPPED:
        update("state = 'skipped', attempts = ?, claimed = 0", ending.attempt - 1)
    elif outcome.kind in ("held", "released"):
        update(
            "state = 'pending', attempts = ?, claimed = claimed AND ?, due_at = ?, delay = ?,"
            " note = ?, fault = ?",
            *(ending.attempt - 1, outcome.kind == "held", due_at, ending.delay),
            *(encodable(outcome.reason) or None, outcome.fault),
        )
    else:
        # A consumer keeps its claim until the last attempt.
        update(
            "state = ?, attempts = ?, claimed = claimed AND ?, due_at = ?, delay = ?",
            *(ending.state, ending.attempt, ending.state is State.PENDING, due_at, ending.delay),
        )
        output = outcome.output[-OUTPUT_TAIL:]
        if output and has_erased_since(db, ending.started_at):
            output = OUTPUT_ERASED
        facts = (
            ending.duration, outcome.kind, outcome.exit_status, encodable(outcome.reason),
            encodable(output),
        )  # fmt: skip
        db.executemany(
            "INSERT OR IGNORE INTO failures SELECT message, subscription, started_at, attempts,"
            f" ?, ?, ?, ?, ? FROM deliveries {THIS_ONE} AND state != 'skipped'",
            [(*facts, seq, ending.stored.id) for seq in ending.seqs],
        )


def close(db: Database, seq: int, subscription: int, state: State) -> None:
    db.execute(
        f"UPDATE deliveries SET state = ?, claimed = 0 {THIS_ONE}", (state, seq, subscription)
    )


def mark_consumed(db: Database, seqs: Sequence[int], consumer: str) -> None:
    """From here on the read flags are owed, and any consumer of the inbox will set them."""
    for marks, some in rows.in_groups(seqs):
        db.execute(
            f"UPDATE messages SET consumed_by = ? WHERE seq IN ({marks}) AND consumed_by IS NULL",
            (consumer, *some),
        )
        # Skipping them for the other consumers here saves each of those a write of its own.
        db.execute(
            "UPDATE deliveries AS d SET state = 'skipped', claimed = 0"
            f" WHERE message IN ({marks}) AND {IS_IDLE}"
            " AND (SELECT consumer FROM subscriptions WHERE id = d.subscription)",
            some,
        )


consume = transaction(mark_consumed)


class _Waiting(NamedTuple):
    rank: int
    seq: int
    id: str
    seen_at: float
    sent_at: float
    attempts: int
    crashes: int
    due_at: float
    delay: float | None  # the length of the wait that ends at `due_at`
    size: int
    source: bytes | None  # only if it is small, since it may not be wanted
    was_had: bool
    expires: bool
    read_by_others: bool
    claimant: str | None  # another consumer, or the asker that it answers


def _queue_query(index: str, condition: str, order: str) -> str:
    return (
        "SELECT d.rank, m.seq, m.id, m.seen_at, min(m.dated, m.seen_at), d.attempts, d.crashes,"
        " d.due_at, d.delay,"
        f" length(source), CASE WHEN length(source) < {_BYTES_A_STEP} THEN source END,"
        f" {WAS_HAD}, m.expires_at NOT NULL, {IS_READ_BY_OTHERS},"
        " coalesce((SELECT s.owner FROM deliveries o JOIN subscriptions s"
        "  ON s.id = o.subscription WHERE o.message = d.message AND o.claimed"
        "  AND o.subscription != d.subscription),"
        " (SELECT owner FROM askers WHERE question = m.kept_for))"
        f" FROM deliveries d INDEXED BY {index} CROSS JOIN messages m ON m.seq = d.message"
        f" CROSS JOIN entries e ON e.message = d.message WHERE {IS_PENDING}"
        f" AND d.subscription = ?1 AND d.inbox = ?2 AND {condition} AND d.message <= ?5"
        f" ORDER BY {order} LIMIT ?6"
    )


# The few ranked deliveries have an index of their own, so that the main one need not hold a rank.
_RANKED = _queue_query(
    "deliveries_ranked", "d.rank < 0 AND (d.rank, d.message) > (?3, ?4)", "d.rank, d.message"
)
_ORDINARY = _queue_query("deliveries_pending", "d.rank = ?3 AND d.message > ?4", "d.message")
_BEFORE_EVERY_RANK = QueueKey(-(1 << 62), 0)


class _Claimer:
    def __init__(self, db: Database, quota: Quota) -> None:
        self._db, self._quota, self._steps = db, quota, quota.steps
        self._selection = quota.stored.selection
        self._alive: dict[str, bool] = {}
        self._has_moved_timetable = False

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise WouldBlockError

    def claim(self, want: Want, most_windows: float) -> Offer:
        offer, quota = Offer(want.inbox, want.after), self._quota
        consumes = self._selection.mark_read
        room = 0  # in the last window
        for waiting in self._queue(want, most_windows * quota.window_size):
            # One that has failed or was in a crash goes alone, so that only the guilty one dies.
            # So does one that expires: after a kill, all of a reserved window counts as had.
            goes_alone = waiting.attempts or waiting.crashes or (waiting.expires and quota.reserves)
            if consumes and waiting.read_by_others:
                close(self._db, waiting.seq, quota.stored.id, State.SKIPPED)
            elif consumes and waiting.claimant and self._is_alive(waiting.claimant):
                offer.claimed_by_others += 1
                offer.passed_through = max(offer.passed_through, QueueKey(*waiting[:2]))
            elif waiting.due_at and (wait := _wait_of(waiting, want)) > 0:
                offer.waits[waiting.seq] = wait
                if quota.in_order:
                    break
                offer.passed_through = max(offer.passed_through, QueueKey(*waiting[:2]))
            elif waiting.crashes >= SUSPECT_AFTER and not quota.takes_suspects:
                offer.has_more = offer.stopped_at_suspect = True
                break
            elif goes_alone and len(offer.windows) >= most_windows:
                offer.has_more = True
                break
            elif claim := self._read(waiting, want):
                if room and quota.has_one_sender and _has_another_sender(offer.windows[-1], claim):
                    room = 0
                    if len(offer.windows) >= most_windows:
                        offer.has_more = True
                        break
                if goes_alone or not room:
                    offer.windows.append([])
                    room = 1 if goes_alone else quota.window_size
                offer.windows[-1].append(claim)
                room -= 1
                if not room and len(offer.windows) >= most_windows:
                    offer.has_more = True
                    break
        self._mark_running(offer.windows)
        offer.has_moved_timetable = self._has_moved_timetable
        return offer

    def _queue(self, want: Want, needed: float) -> Iterator[_Waiting]:
        """An inbox's queue in order, a page at a time, since the caller changes the rows.

        Ranked mail can come in ahead of `want.after`, so all of that is looked at every time.
        """
        quota = self._quota
        last = quota.backlog_through if quota.backlog_only else 1 << 62
        for query, after in ((_RANKED, _BEFORE_EVERY_RANK), (_ORDINARY, want.after)):
            page = int(min(needed, _LARGEST_PAGE))
            while True:
                # One row too many is enough to refuse a quick transaction.
                page = int(min(page, self._steps + 1))
                values = quota.stored.id, want.inbox_id, *after, last, page
                found = self._db.execute(query, values).fetchall()
                self.spend(len(found))
                yield from map(_Waiting._make, found)
                if len(found) < page:
                    break
                after, page = QueueKey(*found[-1][:2]), min(page * 2, _LARGEST_PAGE)
                cancel.checkpoint()

    def _is_alive(self, owner: str) -> bool:
        if owner not in self._alive:
            self._alive[owner] = locks.is_alive(self._db.state_dir, owner)
        return self._alive[owner]

    def _read(self, waiting: _Waiting, want: Want) -> Claim | None:
        db, seq, selection = self._db, waiting.seq, self._selection
        if not (source := waiting.source):
            self.spend(waiting.size // _BYTES_A_STEP)
            source = rows.source_of(db, seq)
        entry, backlog = decode_entry(source), seq <= self._quota.backlog_through
        event = make_event(want.inbox, waiting.id, entry, waiting.attempts + 1, backlog)
        # The roster or the filters may have changed since it was queued.
        if want.steals or selection.filter.objection(event):
            db.execute(f"DELETE FROM deliveries {THIS_ONE}", (seq, self._quota.stored.id))
            if waiting.was_had and selection.mark_read:
                label = self._quota.stored.label
                db.execute("UPDATE messages SET had_by = ? WHERE seq = ?", (label, seq))
            return None
        if waiting.expires and not waiting.was_had and self._has_expired(seq, timing_of(event)):
            return None
        if selection.mark_read and waiting.claimant:  # whose process has died
            db.execute("UPDATE deliveries SET claimed = 0 WHERE message = ?", (seq,))
        return Claim(seq, event, waiting.seen_at, waiting.sent_at, entry, not waiting.was_had)

    def _has_expired(self, seq: int, timing: Timing) -> bool:
        """Its time may have run out since any process last kept the time."""
        if not timing.is_late(time.time()):
            return False
        expire(self._db, rows.message(self._db, seq))
        self._has_moved_timetable = True
        query = f"SELECT 1 FROM deliveries d {THIS_ONE} AND {IS_PENDING}"
        return not self._db.execute(query, (seq, self._quota.stored.id)).fetchone()

    def _mark_running(self, windows: Sequence[Sequence[Claim]]) -> None:
        reserved, begun = list[int](), list[int]()
        for claims in windows:
            seqs = reserved if self._quota.reserves and len(claims) > 1 else begun
            seqs += [claim.seq for claim in claims]
        quota = self._quota
        for attempts, seqs in enumerate((reserved, begun)):
            is_staged = quota.is_staged and seqs is begun
            facts = self._selection.mark_read, time.time(), is_staged, quota.stored.id
            for marks, some in rows.in_groups(seqs):
                self._db.execute(
                    "UPDATE deliveries AS d SET state = 'running', attempts = attempts + ?1,"
                    " claimed = ?2, started_at = ?3, note = NULL,"
                    f" unseen_at = CASE WHEN ?4 AND NOT {WAS_HAD} THEN ?3 END"
                    f" WHERE subscription = ?5 AND message IN ({marks})",
                    (attempts, *facts, *some),
                )


def _has_another_sender(batch: Sequence[Claim], claim: Claim) -> bool:
    return batch[-1].event.sender_address != claim.event.sender_address


def _wait_of(waiting: _Waiting, want: Want) -> float:
    """Seconds until it is due. The wall clock may have been set, so it is the last resort."""
    if waiting.seq in want.due:
        return want.due[waiting.seq] - time.monotonic()
    return min(waiting.due_at - time.time(), waiting.delay or math.inf)
