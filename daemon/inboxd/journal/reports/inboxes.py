"""What the journal knows of inboxes, for the engine."""

from collections import Counter

from inboxd.journal import rows
from inboxd.journal.connection import Database
from inboxd.journal.rows import FLAGS_OWED, IS_PENDING, InboxRow, Stored
from inboxd.journal.transactions import transaction
from inboxd.values.address import Inbox, Scope


@transaction
def known_inboxes(db: Database, scope: Scope) -> list[Inbox]:
    return list(rows.inboxes(db, scope))


@transaction
def is_recorded(db: Database, inbox: Inbox, checksum: str) -> bool:
    """Whether the journal's copy was made from a file with this checksum."""
    row = rows.find_inbox(db, inbox)
    return bool(row and row.away_since is None and row.checksum == f"{row.revision}:{checksum}")


@transaction
def fingerprints_in_file(db: Database, inbox: Inbox) -> Counter[bytes]:
    row = rows.find_inbox(db, inbox)
    found = db.execute(
        "SELECT fingerprint FROM messages WHERE inbox = ? AND gone_at IS NULL",
        (row.id if row and not row.missing else 0,),
    )
    return Counter(fingerprint for (fingerprint,) in found)


@transaction
def inboxes_with_pending(db: Database, stored: Stored) -> dict[Inbox, int]:
    found = db.execute(
        "SELECT id, root, team, member FROM inboxes i WHERE EXISTS (SELECT 1 FROM deliveries d"
        f" INDEXED BY deliveries_pending WHERE {IS_PENDING} AND subscription = ? AND inbox = i.id)"
        " ORDER BY id",
        (stored.id,),
    )
    pending = {rows.decode_inbox(*names): inbox_id for inbox_id, *names in found}
    return {inbox: inbox_id for inbox, inbox_id in pending.items() if stored.covers(inbox)}


@transaction
def flags_owed(db: Database, inbox: Inbox) -> tuple[InboxRow | None, set[int]]:
    """The inbox's row, and its consumed messages that lack their read flag."""
    row = rows.find_inbox(db, inbox)
    return row, rows.flags_owed(db, row.id) if row else set()


@transaction
def inboxes_owed_flags(db: Database) -> dict[Inbox, set[int]]:
    found = db.execute(f"SELECT DISTINCT i.id, root, team, member FROM {FLAGS_OWED}").fetchall()
    return {rows.decode_inbox(*names): rows.flags_owed(db, id_) for id_, *names in found}
