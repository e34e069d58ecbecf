"""Subscriptions in the journal, and queueing mail for them.

Whichever process first sees a message queues it for every subscription, running or not. So
nobody keeps a position, and mail that leaves its file early is still delivered.
"""

import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import lru_cache
from typing import NamedTuple

from inboxd.engine.journal import inboxes, messages
from inboxd.engine.journal.database import Database
from inboxd.engine.journal.reconcile import Arrival
from inboxd.mailbox.document import decode_entry
from inboxd.mailbox.roster import is_run_by_claude
from inboxd.values import cancel
from inboxd.values.address import Address, Inbox
from inboxd.values.errors import FileError
from inboxd.values.event import make_event
from inboxd.values.subscription import Filter, Subscription

_QUEUE = "INSERT OR IGNORE INTO deliveries (message, subscription, inbox) VALUES (?, ?, ?)"


class Stored(NamedTuple):
    """A subscription as any process can know it: what it selects, but not its handler."""

    roots: tuple[str, ...]
    selection: Subscription
    id: int
    name: str | None
    action: str
    started_at: float
    cutoff: float
    active: bool
    owner: str
    pid: int

    @property
    def label(self) -> str:
        return self.name or f"{self.action}#{self.id}"

    def covers(self, inbox: Inbox) -> bool:
        return inbox.root in self.roots and self.selection.covers(inbox)

    def would_steal(self, inbox: Inbox) -> bool:
        try:
            return self.selection.mark_read and not self.selection.force and is_run_by_claude(inbox)
        except FileError:
            return False  # queued for now; the queue asks again before it delivers


def _encode(roots: Sequence[str], subscription: Subscription) -> str:
    return json.dumps(
        {
            "roots": sorted(roots),
            "inboxes": subscription.inboxes,
            "filter": astuple(subscription.filter),
            "mark_read": subscription.mark_read,
            "force": subscription.force,
        }
    )


@lru_cache(maxsize=256)
def _decode(selection: str) -> tuple[tuple[str, ...], Subscription]:
    keys = json.loads(selection)
    types, skip_types, senders, kind = keys["filter"]
    return tuple(keys["roots"]), Subscription(
        tuple(Address(*address) for address in keys["inboxes"]),
        Filter(tuple(types), tuple(skip_types), tuple(senders), kind),
        mark_read=keys["mark_read"],
        force=keys["force"],
    )


def stored(db: Database) -> list[Stored]:
    rows = db.execute(
        "SELECT selection, id, name, action, started_at, cutoff, active, owner, pid"
        " FROM subscriptions ORDER BY id"
    )
    return [Stored(*_decode(row[0]), *row[1:]) for row in rows]


def register(
    db: Database, subscription: Subscription, roots: Sequence[str], owner: str, now: float
) -> Stored:
    """Start or resume. One that is new, or now selects other mail, is given its backlog."""
    selection = _encode(roots, subscription)
    earlier = db.execute(
        "SELECT id, active AND selection = ? FROM subscriptions WHERE owner = ?", (selection, owner)
    ).fetchone()
    cutoff = 0 if subscription.since is None else now - subscription.since
    terms = (
        selection,
        subscription.mark_read,
        now,
        cutoff,
        subscription.action,
        os.getpid(),
        owner,
    )
    if not earlier:
        db.execute(
            "INSERT INTO subscriptions (selection, consumer, started_at, cutoff, action, pid,"
            " owner, name, active) VALUES (?, ?, ?, ?, ?, ?, ?, ?, 1)",
            (*terms, subscription.name),
        )
    elif earlier[1]:
        db.execute("UPDATE subscriptions SET action = ?, pid = ? WHERE owner = ?", terms[4:])
    else:
        db.execute(
            "UPDATE subscriptions SET selection = ?, consumer = ?, started_at = ?, cutoff = ?,"
            " action = ?, pid = ?, active = 1 WHERE owner = ?",
            terms,
        )
    registered = next(each for each in stored(db) if each.owner == owner)
    # A consumer may have passed over a member that Claude Code has since stopped running.
    if not (earlier and earlier[1]) or subscription.mark_read:
        for inbox, inbox_id in inboxes.known(db).items():
            if registered.covers(inbox):
                _queue_backlog(db, registered, inbox, inbox_id)
    return registered


def _queue_backlog(db: Database, subscription: Stored, inbox: Inbox, inbox_id: int) -> None:
    seqs = [
        seq
        for (seq,) in db.execute(
            "SELECT seq FROM messages WHERE inbox = ? AND gone_at IS NULL AND NOT read"
            " AND consumed_by IS NULL AND min(dated, seen_at) >= ?",
            (inbox_id, subscription.cutoff),
        )
    ]
    _queue(db, subscription, inbox, inbox_id, seqs, lambda seq: messages.source_of(db, seq))


def _queue(
    db: Database,
    subscription: Stored,
    inbox: Inbox,
    inbox_id: int,
    seqs: list[int],
    source_of: Callable[[int], bytes],
) -> None:
    if not seqs or subscription.would_steal(inbox):
        return
    filter_ = subscription.selection.filter
    for start in range(0, len(seqs), 1024):
        db.executemany(
            _QUEUE,
            [
                (seq, subscription.id, inbox_id)
                for seq in seqs[start : start + 1024]
                if not (
                    filter_
                    and filter_.objection(make_event(inbox, "", decode_entry(source_of(seq))))
                )
            ],
        )
        cancel.checkpoint()


def offer(
    db: Database, inbox: Inbox, row: inboxes.InboxRow, arrivals: list[Arrival], some_returned: bool
) -> None:
    """Queue what has just arrived. `row` is the inbox as it was before."""
    if not arrivals and not some_returned and row.away_since is None:
        return
    sources = {arrival.seq: arrival.source for arrival in arrivals}
    for subscription in stored(db):
        if not subscription.active or not subscription.covers(inbox):
            continue
        if row.away_since is not None and row.away_since <= subscription.started_at:
            # It could not be read when the subscription began, so this is its backlog.
            _queue_backlog(db, subscription, inbox, row.id)
            continue
        if some_returned:  # they may have been away when it began
            _queue_backlog(db, subscription, inbox, row.id)
        # Some writers give whole seconds only.
        start = math.inf if subscription.selection.mark_read else int(subscription.started_at)
        seqs = [a.seq for a in arrivals if not a.read or (a.has_date and a.dated >= start)]
        _queue(db, subscription, inbox, row.id, seqs, sources.__getitem__)


def forget(db: Database, subscription_id: int) -> None:
    db.execute("DELETE FROM subscriptions WHERE id = ?", (subscription_id,))


def deactivate(db: Database, subscription_id: int) -> None:
    db.execute("UPDATE subscriptions SET active = 0 WHERE id = ?", (subscription_id,))
