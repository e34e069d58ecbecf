"""The journal's row for each inbox."""

import os
from typing import NamedTuple

from inboxd.engine.journal.database import Database
from inboxd.values.address import Inbox


class InboxRow(NamedTuple):
    id: int
    revision: int = 0
    file: str | None = None
    away_since: float | None = None
    missing: bool = False


def decode(root: bytes, team: bytes, member: bytes) -> Inbox:
    return Inbox(os.fsdecode(root), os.fsdecode(team), os.fsdecode(member))


def find(db: Database, inbox: Inbox) -> InboxRow | None:
    row = db.execute(
        "SELECT id, revision, file, away_since, missing FROM inboxes"
        " WHERE root = ? AND team = ? AND member = ?",
        [os.fsencode(name) for name in inbox],
    ).fetchone()
    return InboxRow(*row) if row else None


def add(db: Database, inbox: Inbox) -> InboxRow:
    inserted = db.execute(
        "INSERT INTO inboxes (root, team, member) VALUES (?, ?, ?)",
        [os.fsencode(name) for name in inbox],
    )
    return InboxRow(inserted.lastrowid or 0)


def save(db: Database, row: InboxRow) -> None:
    db.execute(
        "UPDATE inboxes SET revision = ?, file = ?, away_since = ?, missing = ? WHERE id = ?",
        (*row[1:], row.id),
    )


def known(db: Database, *, with_missing: bool = False) -> dict[Inbox, int]:
    rows = db.execute(
        "SELECT id, root, team, member FROM inboxes WHERE NOT missing OR ?", (with_missing,)
    )
    return {decode(*names): inbox_id for inbox_id, *names in rows}
