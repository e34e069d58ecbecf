"""What is being done with each inbox's mail just now."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from inboxd.journal import rows
from inboxd.journal.connection import Database
from inboxd.journal.rows import IS_AS_GOOD_AS_SKIPPED, OPEN_DELIVERIES, Stored
from inboxd.journal.transactions import transaction
from inboxd.values.address import Inbox


@dataclass
class Presence:
    working_on: list[str] = field(default_factory=list)
    busy_since: float | None = None
    is_retrying: bool = False
    last_active: float | None = None


def _works_as(stored: Stored, inbox: Inbox) -> bool:
    """An observer of many inboxes, or one that only prints or alerts, is not the member."""
    is_named = any(each.member == inbox.member for each in stored.selection.scope.addresses)
    return stored.selection.mark_read or (is_named and stored.action in ("command", "callback"))


@transaction
def presence(
    db: Database, inboxes: Sequence[Inbox], running: Sequence[Stored]
) -> dict[Inbox, Presence]:
    names = {id_: inbox for inbox, id_ in rows.inboxes(db, with_missing=True).items()}
    found: dict[Inbox, Presence] = defaultdict(Presence)
    said = dict(db.execute("SELECT id, busy_since FROM subscriptions WHERE busy_since NOT NULL"))
    for stored in running:
        if (busy_since := said.get(stored.id)) == 0:  # it is idle, whatever mail it holds
            continue
        for inbox in filter(stored.covers, inboxes) if busy_since else ():
            found[inbox].busy_since = busy_since
        tried = db.execute(
            f"SELECT d.inbox, m.id, d.state, d.started_at FROM {OPEN_DELIVERIES}"
            " WHERE d.subscription = ? AND d.attempts AND d.state != 'dead'"
            f" AND NOT {IS_AS_GOOD_AS_SKIPPED}",
            (stored.id,),
        )
        for inbox_id, id_, state, started_at in tried.fetchall():
            if _works_as(stored, inbox := names[inbox_id]):
                each = found[inbox]
                each.last_active = max(each.last_active or 0, started_at)
                if state == "running":
                    each.working_on.append(id_)
                    each.busy_since = min(each.busy_since or started_at, started_at)
                else:
                    each.is_retrying = True
    activity = dict(db.execute("SELECT inbox, at FROM activity"))
    for inbox in inboxes:
        if at := activity.get(rows.activity_key(inbox)):
            found[inbox].last_active = max(found[inbox].last_active or 0, at)
    return found


@transaction
def messages_owed(db: Database, inbox: Inbox) -> tuple[int, int]:
    """How many of its messages have a delivery that is pending, and how many one that is dead."""
    row = rows.find_inbox(db, inbox)
    pending, dead = db.execute(
        "SELECT count(DISTINCT CASE WHEN d.state != 'dead' THEN d.message END),"
        f" count(DISTINCT CASE WHEN d.state = 'dead' THEN d.message END) FROM {OPEN_DELIVERIES}"
        " WHERE d.subscription IN (SELECT id FROM subscriptions) AND d.inbox = ?"
        f" AND NOT {IS_AS_GOOD_AS_SKIPPED}",
        (row.id if row else 0,),
    ).fetchone()
    return pending, dead
