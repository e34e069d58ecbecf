"""Queueing mail for the subscriptions that select it.

Whichever process first sees a message queues it for every subscription, running or not. So
nobody keeps a position, and mail that leaves its file early is still delivered.
"""

import math
from collections.abc import Callable

from inboxd.journal import rows
from inboxd.journal.connection import Database
from inboxd.journal.rows import InboxRow, Stored
from inboxd.journal.store.reconcile import Arrival
from inboxd.mailbox.document import decode_entry
from inboxd.mailbox.stealing import is_known_to_steal
from inboxd.values import cancel
from inboxd.values.address import Inbox
from inboxd.values.event import make_event
from inboxd.values.subscription import is_since


def queue_backlog(db: Database, subscription: Stored, inbox: Inbox, inbox_id: int) -> None:
    unread = db.execute(
        "SELECT seq, dated, seen_at FROM messages WHERE inbox = ? AND gone_at IS NULL"
        " AND NOT read AND consumed_by IS NULL",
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
    for start in range(0, len(seqs), 1024):
        db.executemany(
            "INSERT OR IGNORE INTO deliveries (message, subscription, inbox) VALUES (?, ?, ?)",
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
