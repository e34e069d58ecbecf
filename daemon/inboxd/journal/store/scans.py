"""Recording a scan: copying what is new in an inbox and queueing it, all or nothing."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from inboxd.journal import rows
from inboxd.journal.connection import Database
from inboxd.journal.rows import IS_PENDING, InboxRow
from inboxd.journal.store.links import close_requests, note_activity
from inboxd.journal.store.questions import hand_out
from inboxd.journal.store.queueing import queue_arrivals
from inboxd.journal.store.reconcile import Arrival, Copy, Reconciliation, Sighting, mark_gone
from inboxd.journal.transactions import transaction
from inboxd.mailbox.document import Document
from inboxd.mailbox.inbox import Snapshot, checksum, load
from inboxd.mailbox.settings import Limits
from inboxd.values.address import Inbox

_BLINK = 0.2  # an editor that saves by renaming leaves the file missing for less than this


class Recorded(NamedTuple):
    inbox: Inbox
    snapshot: Snapshot
    generation: int
    row: InboxRow  # its id is 0 for an inbox that has never been there
    copy: Copy
    arrivals: list[Arrival]
    pending_for: set[int]  # the subscriptions that have deliveries pending here
    flags_owed: set[int]
    consumers: int = 0  # that the file's last message was queued for


@transaction
def record_scan(
    db: Database,
    inbox: Inbox,
    snapshot: Snapshot,
    limits: Limits,
    last: Recorded | None,
    sightings: Sequence[Sighting] = (),
) -> Recorded:
    """`last` is what this returned before `snapshot` was taken.

    `sightings` are entries that were seen while the journal could not be written.
    """
    row = rows.find_inbox(db, inbox)
    is_last_current = bool(last and row and last.generation == db.generation and last.row == row)
    if row and not is_last_current and row.checksum != _checksum(row.revision, snapshot):
        # Another process has scanned, and may have seen a later file than ours. Recording ours
        # would make the newest mail seem to leave, and then come back.
        snapshot = load(inbox, limits)
    if not row and not snapshot.status and not sightings:
        return Recorded(inbox, snapshot, db.generation, InboxRow(0), Copy(), [], set(), set())
    row = before = row or _add_inbox(db, inbox)
    now, file = time.time(), _file_of(snapshot)
    if row.missing and file not in (None, row.file) and not _was_blink(db, row, snapshot.document):
        # This is another file, and not the old one come back.
        db.execute(
            "UPDATE messages SET gone_at = ? WHERE inbox = ? AND gone_at IS NULL", (now, row.id)
        )
        before = row._replace(away_since=None)
    work = Reconciliation(db, inbox, row.id, now)
    work.add_sightings(sightings, limits)
    if snapshot.status:
        reusable = last and is_last_current and not row.missing and not sightings
        copy = work.align_with(snapshot.document, last.copy if last and reusable else None)
        revision = row.revision + (work.changed or row.missing)
        after = InboxRow(row.id, revision, file, checksum=_checksum(revision, snapshot))
    else:
        copy, before = Copy(), row._replace(away_since=None)
        after = row if row.missing else row._replace(away_since=now, missing=True)
    queue_arrivals(db, inbox, before, work.arrivals, work.some_returned)
    _follow_conversation(db, inbox, row.id, work, now)
    if after[:-1] == row[:-1]:
        after = row  # a new checksum alone is not worth the write lock
    else:
        _save(db, after)
    news = _pending_for(db, row.id), rows.flags_owed(db, row.id), _consumers_of_last(db, copy)
    return Recorded(inbox, snapshot, db.generation, after, copy, work.arrivals, *news)


def _follow_conversation(
    db: Database, inbox: Inbox, inbox_id: int, work: Reconciliation, now: float
) -> None:
    active = {inbox: now} if work.some_were_read else {}
    for each in work.arrivals:
        sender = inbox._replace(member=each.sender[:200])
        active[sender] = max(active.get(sender, 0), each.dated)
    if active:
        note_activity(db, active)
    if work.arrivals:
        close_requests(db, ((each.seq, each.link) for each in work.arrivals))
        hand_out(db, inbox_id)


def _file_of(snapshot: Snapshot) -> str | None:
    return snapshot.status and f"{snapshot.status.st_ino}:{snapshot.status.st_mtime_ns}"


def _checksum(revision: int, snapshot: Snapshot) -> str | None:
    """It names the revision, because release 0.1 changes rows and leaves this column as it was."""
    document, status = snapshot
    if not status or document.problems:  # those are reported by whoever parses the file
        return None
    return f"{revision}:{checksum(document.encode(document.data), status)}"


def _was_blink(db: Database, row: InboxRow, document: Document) -> bool:
    """Whether the file was gone only for a moment, and has no read message unread again.

    In doubt it was not, since a repeat does less harm than new mail that is taken for old.
    """
    if not 0 <= time.time() - (row.away_since or 0) <= _BLINK:
        return False
    read = db.execute(
        "SELECT fingerprint FROM messages WHERE inbox = ? AND gone_at IS NULL AND read", (row.id,)
    )
    unread = {document.fingerprints[index] for index in document.unread()}
    return not any(fingerprint in unread for (fingerprint,) in read.fetchall())


def _pending_for(db: Database, inbox_id: int) -> set[int]:
    found = db.execute(
        "SELECT id FROM subscriptions s WHERE EXISTS (SELECT 1 FROM deliveries d"
        f" INDEXED BY deliveries_pending WHERE {IS_PENDING} AND subscription = s.id AND inbox = ?)",
        (inbox_id,),
    )
    return {subscription for (subscription,) in found}


def _consumers_of_last(db: Database, copy: Copy) -> int:
    found = db.execute(
        "SELECT count(*) FROM deliveries JOIN subscriptions s ON s.id = subscription"
        " WHERE message = ? AND consumer",
        (copy.seqs[-1] if copy.seqs else 0,),
    )
    return int(found.fetchone()[0])


def _add_inbox(db: Database, inbox: Inbox) -> InboxRow:
    inserted = db.execute(
        "INSERT INTO inboxes (root, team, member) VALUES (?, ?, ?)", rows.encode_inbox(inbox)
    )
    return InboxRow(inserted.lastrowid or 0)


def _save(db: Database, row: InboxRow) -> None:
    db.execute(
        "UPDATE inboxes SET revision = ?, file = ?, away_since = ?, missing = ?, checksum = ?"
        " WHERE id = ?",
        (*row[1:], row.id),
    )


@transaction
def note_unreadable(db: Database, inbox: Inbox) -> None:
    """A subscription that starts now then takes the inbox's mail as backlog, and not as news."""
    row = rows.find_inbox(db, inbox) or _add_inbox(db, inbox)
    if row.away_since is None:
        _save(db, row._replace(away_since=time.time()))


@transaction
def record_removal(
    db: Database, inbox_id: int, seqs: Sequence[int], remove: Callable[[], None]
) -> None:
    """Call `remove`, which takes these messages out of their file, and record that they left.

    No scan can come between the two. It could take an identical entry that was sent next for a
    removed one whose read flag had been set back.
    """
    mark_gone(db, seqs, time.time())
    db.execute("UPDATE inboxes SET revision = revision + 1 WHERE id = ?", (inbox_id,))
    remove()
