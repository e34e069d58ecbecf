"""Looking messages up, and recording that they were consumed."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from inboxd.engine.journal import inboxes
from inboxd.engine.journal.database import Database
from inboxd.mailbox.document import decode_entry
from inboxd.values.address import Inbox
from inboxd.values.event import Event, make_event


class Message(NamedTuple):
    inbox: Inbox
    inbox_id: int
    seq: int
    id: str
    seen_at: float
    dated: float
    read: bool
    consumed_by: str | None
    gone_at: float | None  # set too if its inbox is missing

    @property
    def is_unread(self) -> bool:
        return not self.read and self.consumed_by is None and self.gone_at is None


def _select(db: Database, condition: str, parameters: Sequence[Any]) -> list[Message]:
    rows = db.execute(
        "SELECT i.root, i.team, i.member, i.id, m.seq, m.id, m.seen_at, m.dated, m.read,"
        " m.consumed_by, coalesce(m.gone_at, CASE WHEN i.missing THEN i.away_since END)"
        f" FROM messages m JOIN inboxes i ON i.id = m.inbox WHERE {condition} ORDER BY m.seq",
        parameters,
    )
    return [Message(inboxes.decode(*row[:3]), *row[3:]) for row in rows]


def with_prefix(db: Database, prefix: str) -> list[Message]:
    return _select(db, "m.id >= ? AND m.id < ?", (prefix, prefix + "g"))


def in_file(db: Database, inbox_id: int) -> list[Message]:
    return _select(db, "m.inbox = ? AND m.gone_at IS NULL AND NOT i.missing", (inbox_id,))


def read_fingerprints(db: Database, inbox_id: int) -> set[bytes]:
    rows = db.execute(
        "SELECT fingerprint FROM messages WHERE inbox = ? AND gone_at IS NULL AND read", (inbox_id,)
    )
    return {fingerprint for (fingerprint,) in rows}


def unread_counts(db: Database) -> dict[int, tuple[int, float]]:
    """For each inbox with unread mail, how much there is and the date of the oldest."""
    rows = db.execute(
        "SELECT inbox, count(*), min(dated) FROM messages"
        " WHERE gone_at IS NULL AND NOT read GROUP BY inbox"
    )
    return {inbox_id: (count, oldest) for inbox_id, count, oldest in rows}


def ever_in(db: Database, inbox_id: int, after_seq: int = 0) -> list[Message]:
    inbox = "+m.inbox" if after_seq else "m.inbox"  # the plus makes SQLite go by seq
    return _select(db, f"{inbox} = ? AND m.seq > ?", (inbox_id, after_seq))


def by_seq(db: Database, seq: int) -> Message:
    return _select(db, "m.seq = ?", (seq,))[0]


def source_of(db: Database, seq: int) -> bytes:
    source: bytes = db.execute("SELECT source FROM entries WHERE message = ?", (seq,)).fetchone()[0]
    return source


def event_of(db: Database, message: Message) -> Event:
    return make_event(message.inbox, message.id, decode_entry(source_of(db, message.seq)))


def consume(db: Database, seqs: Iterable[int], consumer: str) -> None:
    """From here on the read flag is owed, and any consumer of the inbox will set it."""
    db.executemany(
        "UPDATE messages SET consumed_by = ? WHERE seq = ? AND consumed_by IS NULL",
        [(consumer, seq) for seq in seqs],
    )


_OWED = (
    "FROM messages m INDEXED BY flags_owed JOIN inboxes i ON i.id = m.inbox"
    " WHERE consumed_by IS NOT NULL AND NOT read AND gone_at IS NULL AND NOT missing"
)


def flags_owed(db: Database, inbox_id: int) -> set[int]:
    return {seq for (seq,) in db.execute(f"SELECT seq {_OWED} AND inbox = ?", (inbox_id,))}


def inboxes_owed_flags(db: Database) -> list[Inbox]:
    return [
        inboxes.decode(*row) for row in db.execute(f"SELECT DISTINCT root, team, member {_OWED}")
    ]
