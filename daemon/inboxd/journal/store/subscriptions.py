"""Registering subscriptions, queueing mail for them, and accounting for their crashes.

Whichever process first sees a message queues it for every subscription, running or not. So
nobody keeps a position, and mail that leaves its file early is still delivered.
"""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from inboxd.journal import locks, rows
from inboxd.journal.rows import (
    IS_OPEN,
    OPEN_DELIVERIES,
    Arrival,
    Count,
    Database,
    InboxRow,
    Message,
    State,
    Stored,
)
from inboxd.journal.store.deliveries import SUSPECT_AFTER, THIS_ONE, Ending, settle
from inboxd.journal.transactions import transaction
from inboxd.mailbox.document import decode_entry
from inboxd.mailbox.readers import is_known_to_steal
from inboxd.runtime import cancel
from inboxd.values.address import Inbox, Scope
from inboxd.values.event import make_event
from inboxd.values.outcome import RELEASED, Outcome
from inboxd.values.subscription import Selection, Subscription, is_since

CRASHED = Outcome("failed", "the process died")


class Applicant(NamedTuple):
    subscription: Subscription
    owner: str
    stored: Stored | None = None  # from this process's last registration
    given: int = 0  # how many of its addresses the user gave; the rest are where links lead


class Crash(NamedTuple):
    inbox: Inbox
    id: str
    attempt: int  # 0 if it was only reserved
    state: State


class Registered(NamedTuple):
    stored: Stored
    last_seq: int
    crashes: list[Crash]


@transaction
def register(
    db: Database, applicants: Sequence[Applicant], roots: tuple[str, ...]
) -> list[Registered]:
    """Start or resume. One that is new, or now selects other mail, is given its backlog."""
    crashes = _account_for_crashes(db, applicants)
    return [
        Registered(_register(db, each, roots), rows.last_seq(db), crashes[each.owner])
        for each in applicants
    ]


@transaction
def try_out(
    db: Database, applicants: Sequence[Applicant], roots: tuple[str, ...]
) -> list[list[Count]]:
    """What each would be owed if it registered now. Nothing is changed."""
    registered = [_register(db, each, roots) for each in applicants]
    counts = rows.counts(db)
    db.rollback()
    return [
        [each for each in counts if each.subscription == stored.id and stored.covers(each.inbox)]
        for stored in registered
    ]


def _register(db: Database, applicant: Applicant, roots: tuple[str, ...]) -> Stored:
    subscription, owner, now = applicant.subscription, applicant.owner, time.time()
    selected = rows.encode_selection(subscription.selection(roots))
    earlier = db.execute(
        "SELECT active AND selection = ?, active, selection, started_at, cutoff FROM subscriptions"
        " WHERE owner = ?",
        (selected, owner),
    ).fetchone()
    resumes = bool(earlier and earlier[0])
    terms = selected, subscription.mark_read, now, subscription.cutoff(now)
    if earlier and earlier[1] and _differ_only_by_links(earlier[2], selected, applicant.given):
        terms = selected, subscription.mark_read, earlier[3], earlier[4]  # `since` stands
    process = subscription.action, os.getpid(), owner
    if not earlier:
        db.execute(
            "INSERT INTO subscriptions (selection, consumer, started_at, cutoff, action, pid,"
            " owner, name, active) VALUES (?, ?, ?, ?, ?, ?, ?, ?, 1)",
            (*terms, *process, subscription.name),
        )
    elif resumes:
        db.execute("UPDATE subscriptions SET action = ?, pid = ? WHERE owner = ?", process)
    else:
        db.execute(
            "UPDATE subscriptions SET selection = ?, consumer = ?, started_at = ?, cutoff = ?,"
            " action = ?, pid = ?, active = 1 WHERE owner = ?",
            (*terms, *process),
        )
    stored = next(each for each in rows.subscriptions(db) if each.owner == owner)
    # A consumer may have passed over a member that Claude Code has since stopped running.
    if not resumes or subscription.mark_read:
        for inbox, inbox_id in rows.inboxes(db, stored.selection.scope).items():
            queue_backlog(db, stored, inbox, inbox_id)
    return stored


def _differ_only_by_links(old: str, new: str, given: int) -> bool:
    def as_given(text: str) -> Selection:
        stored = rows.decode_selection(text)
        return stored._replace(scope=Scope(stored.scope.roots, stored.scope.addresses[:given]))

    return bool(given) and as_given(old) == as_given(new)


class _Interrupted(NamedTuple):
    stored: Stored
    most_attempts: int
    seq: int
    attempts: int
    crashes: int  # before this one


def _account_for_crashes(db: Database, applicants: Sequence[Applicant]) -> dict[str, list[Crash]]:
    """What is running at a subscription's first registration was cut short by a crash."""
    by_process: dict[int, list[_Interrupted]] = defaultdict(list)
    by_owner = {stored.owner: stored for stored in rows.subscriptions(db)}
    for subscription, owner, ours, _ in applicants:
        if (stored := by_owner.get(owner)) and not (ours and ours.generation == db.generation):
            running = db.execute(
                f"SELECT m.seq, d.attempts, d.crashes FROM {OPEN_DELIVERIES}"
                " WHERE d.subscription = ? AND d.state = 'running'",
                (stored.id,),
            )
            cut_short = [_Interrupted(stored, subscription.attempts, *row) for row in running]
            if ours:  # the journal was replaced under a process that lives, so nothing crashed
                for each in cut_short:
                    attempt = each.attempts or 1
                    settle(
                        db,
                        [Ending(stored, [each.seq], attempt, RELEASED, State.PENDING, None, None)],
                    )
            else:
                by_process[stored.pid] += cut_short
            _release_claims(db, stored.id)
            db.execute("UPDATE subscriptions SET busy_since = NULL WHERE id = ?", (stored.id,))
    crashes: dict[str, list[Crash]] = defaultdict(list)
    for together in by_process.values():
        ranking = sorted((each.crashes for each in together), reverse=True)
        for each in together:
            key = each.seq, each.stored.id
            db.execute(f"UPDATE deliveries SET crashes = crashes + 1 {THIS_ONE}", key)
            if each.attempts:
                state = State.DEAD if _is_to_blame(each, ranking) else State.PENDING
                ending = Ending(each.stored, [each.seq], each.attempts, CRASHED, state, None, None)
            else:  # it was only reserved, and the crash that is counted makes it go singly now
                state = State.PENDING
                ending = Ending(each.stored, [each.seq], 1, RELEASED, state, None, None)
            settle(db, [ending])
            message = rows.message(db, each.seq)
            crashes[each.stored.owner].append(
                Crash(message.inbox, message.id, each.attempts, state)
            )
    return crashes


def _is_to_blame(each: _Interrupted, ranking: list[int]) -> bool:
    """Whether it is out of attempts, and was at more crashes than anything else that was running.

    One crash in an attempt is never enough. Suspects run one at a time, which breaks a tie. A
    listener that holds several and acknowledges none would keep a tie for ever, so a tie ends too.
    """
    if each.attempts < max(each.most_attempts, 2) or not each.crashes:
        return False
    stands_out = len(ranking) == 1 or each.crashes > ranking[1]
    return stands_out or each.crashes >= each.most_attempts + SUSPECT_AFTER


def _release_claims(db: Database, subscription: int) -> None:
    db.execute(
        "UPDATE deliveries AS d INDEXED BY deliveries_open SET claimed = 0"
        f" WHERE {IS_OPEN} AND subscription = ? AND claimed",
        (subscription,),
    )


@transaction
def sign_off(db: Database, stored: Stored) -> None:
    """A named subscription stays, with no claims. One without a name is forgotten."""
    if stored.generation != db.generation:
        return
    if stored.name:
        _release_claims(db, stored.id)
    else:
        db.execute("DELETE FROM subscriptions WHERE id = ?", (stored.id,))


def forget_the_departed(db: Database) -> None:
    """A subscription without a name ends with its process, however that ended."""
    for stored in rows.subscriptions(db):
        if not stored.name and not locks.is_alive(db.state_dir, stored.owner):
            db.execute("DELETE FROM subscriptions WHERE id = ?", (stored.id,))
            locks.remove_owner(db.state_dir, stored.owner)


def queue_backlog(db: Database, subscription: Stored, inbox: Inbox, inbox_id: int) -> None:
    unread = db.execute(
        "SELECT seq, dated, seen_at FROM messages m WHERE inbox = ? AND gone_at IS NULL"
        f" AND NOT read AND consumed_by IS NULL AND {rows.IS_IN_ITS_TIME}",
        (inbox_id,),
    )
    seqs = [seq for seq, dated, seen_at in unread if is_since(subscription.cutoff, dated, seen_at)]
    _queue(db, subscription, inbox, inbox_id, seqs, lambda seq: rows.source_of(db, seq))


def queue_arrivals(
    db: Database, inbox: Inbox, before: InboxRow, arrivals: list[Arrival], some_returned: bool
) -> None:
    """`before` is the inbox's row as it was before the scan."""
    if not arrivals and not some_returned and before.away_since is None:
        return
    sources = {arrival.seq: arrival.source for arrival in arrivals}
    for subscription in rows.subscriptions(db):
        if not subscription.active or not subscription.covers(inbox):
            continue
        if before.away_since is not None and before.away_since <= subscription.started_at:
            # The inbox could not be read when the subscription began, so this is its backlog.
            queue_backlog(db, subscription, inbox, before.id)
            continue
        if some_returned:  # they may have been away when it began
            queue_backlog(db, subscription, inbox, before.id)
        # An observer also gets mail that somebody read before we saw it, if it was sent since the
        # observer began. That moment is rounded down, since some writers give whole seconds.
        start = math.inf if subscription.selection.mark_read else int(subscription.started_at)
        seqs = [a.seq for a in arrivals if not a.read or (a.has_date and a.dated >= start)]
        _queue(db, subscription, inbox, before.id, seqs, sources.__getitem__)


def queue_ripened(db: Database, inbox: Inbox, inbox_id: int, ripe: Sequence[Message]) -> None:
    """Later mail is news when its time comes, whatever a subscription's `since` is."""
    for each in rows.subscriptions(db):
        if each.active and each.covers(inbox):
            is_consumer = each.selection.mark_read
            seqs = [m.seq for m in ripe if not (is_consumer and (m.read or m.consumed_by))]
            _queue(db, each, inbox, inbox_id, seqs, lambda seq: rows.source_of(db, seq))


def _queue(
    db: Database,
    subscription: Stored,
    inbox: Inbox,
    inbox_id: int,
    seqs: list[int],
    source_of: Callable[[int], bytes],
) -> None:
    if not seqs or is_known_to_steal(subscription.selection, inbox):
        return
    filter_ = subscription.selection.filter
    for marks, some in rows.in_groups(seqs):
        if filter_:
            events = ((seq, make_event(inbox, "", decode_entry(source_of(seq)))) for seq in some)
            some = [0 if filter_.objection(event) else seq for seq, event in events]
        if any(some):  # a statement takes the write lock even if it changes nothing
            db.execute(
                "INSERT OR IGNORE INTO deliveries (message, subscription, inbox, rank)"
                f" SELECT seq, ?, ?, rank FROM messages WHERE seq IN ({marks})",
                (subscription.id, inbox_id, *some),
            )
        cancel.checkpoint()
