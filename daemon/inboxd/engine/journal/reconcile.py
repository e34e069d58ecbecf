"""Bringing the journal's copy of an inbox into line with the file."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from inboxd.engine.journal.alignment import align
from inboxd.engine.journal.database import Database
from inboxd.mailbox.document import Document
from inboxd.values import cancel
from inboxd.values.address import Inbox
from inboxd.values.entry import has_own_id, message_id
from inboxd.values.times import parse_timestamp


class Arrival(NamedTuple):
    seq: int
    id: str
    source: bytes
    read: bool
    dated: float
    has_date: bool


@dataclass
class Copy:
    """The journal's rows in the order of the file's entries. An entry that is no message has 0."""

    fingerprints: list[bytes] = field(default_factory=list)
    flags: bytearray = field(default_factory=bytearray)
    seqs: list[int] = field(default_factory=list)
    ids: set[str] = field(default_factory=set)


class Reconciliation:
    """One pass over one inbox. `copy` is spoilt if the transaction does not commit."""

    def __init__(
        self, db: Database, inbox: Inbox, inbox_id: int, document: Document, now: float
    ) -> None:
        self.arrivals: list[Arrival] = []
        self.changed = self.some_returned = False
        self._db, self._inbox, self._inbox_id = db, inbox, inbox_id
        self._document, self._now = document, now

    def run(self, copy: Copy | None) -> Copy:
        """`copy`, the result of the last pass, saves reading the rows if the file only grew."""
        document = self._document
        if copy and document.fingerprints[: len(copy.seqs)] == copy.fingerprints:
            known = len(copy.seqs)
            if not document.flags.startswith(copy.flags):
                pairs = zip(copy.seqs, copy.flags, document.flags, strict=False)
                self._set_flags([(now, seq) for seq, before, now in pairs if before != now])
            seqs, ids = copy.seqs + [0] * (len(document.flags) - known), copy.ids
            new: Iterable[int] = range(known, len(seqs))
        else:
            seqs, ids = self._match_rows()
            new = [index for index, seq in enumerate(seqs) if not seq]
        self._add([index for index in new if document.fingerprints[index]], seqs, ids)
        return Copy(document.fingerprints, document.flags, seqs, ids)

    def _match_rows(self) -> tuple[list[int], set[str]]:
        document = self._document
        rows = self._db.execute(
            "SELECT fingerprint, read, seq, id FROM messages"
            " WHERE inbox = ? AND gone_at IS NULL ORDER BY seq",
            (self._inbox_id,),
        ).fetchall()
        entries = list(zip(document.fingerprints, map(bool, document.flags), strict=True))
        matched = [None if i is None else rows[i] for i in align([r[:2] for r in rows], entries)]
        seqs = [row[2] if row else 0 for row in matched]
        pairs = zip(matched, document.flags, strict=True)
        self._set_flags([(flag, row[2]) for row, flag in pairs if row and row[1] != flag])
        if gone := {row[2] for row in rows}.difference(seqs):
            mark_gone(self._db, gone, self._now)
            self.changed = True
        return seqs, {row[3] for row in matched if row}

    def _set_flags(self, flags: list[tuple[int, int]]) -> None:
        self._db.executemany("UPDATE messages SET read = ? WHERE seq = ?", flags)
        self.changed |= bool(flags)

    def _add(self, indexes: list[int], seqs: list[int], ids: set[str]) -> None:
        if not indexes:
            return
        self.changed = True
        document, rows, seq = self._document, [], last_seq(self._db)
        repeats: dict[bytes, int] = {}
        some_have_left = self._db.execute(
            "SELECT 1 FROM messages WHERE inbox = ? AND gone_at IS NOT NULL", (self._inbox_id,)
        ).fetchone()
        for count, index in enumerate(indexes, 1):
            fingerprint, read = document.fingerprints[index], bool(document.flags[index])
            repeat = repeats.get(fingerprint, 0)
            while (id_ := message_id(self._inbox, fingerprint, repeat)) in ids:
                repeat += 1
            repeats[fingerprint] = repeat + 1
            ids.add(id_)
            if (
                some_have_left
                and has_own_id(fingerprint)
                and (returned := self._bring_back(id_, read))
            ):
                seqs[index], self.some_returned = returned, True
                continue
            seqs[index] = seq = seq + 1
            date = parse_timestamp(document.entry(index).get("timestamp"))
            dated = self._now if date is None else date
            rows.append((seq, self._inbox_id, id_, fingerprint, self._now, dated, read))
            source = document.source(index)
            self.arrivals.append(Arrival(seq, id_, source, read, dated, date is not None))
            if not count % 512:
                cancel.checkpoint()
        for start in range(0, len(rows), 2048):
            self._db.executemany(
                "INSERT INTO messages (seq, inbox, id, fingerprint, seen_at, dated, read)"
                " VALUES (?, ?, ?, ?, ?, ?, ?)",
                rows[start : start + 2048],
            )
            self._db.executemany(
                "INSERT INTO entries VALUES (?, ?)",
                [(each.seq, each.source) for each in self.arrivals[start : start + 2048]],
            )
            cancel.checkpoint()

    def _bring_back(self, id_: str, read: bool) -> int | None:
        """An entry with an id of its own is the same message when it returns."""
        row = self._db.execute(
            "SELECT seq FROM messages INDEXED BY messages_by_id WHERE id = ? AND inbox = ?",
            (id_, self._inbox_id),
        ).fetchone()
        if row:
            self._db.execute(
                "UPDATE messages SET gone_at = NULL, read = ? WHERE seq = ?", (read, row[0])
            )
        return row[0] if row else None


def last_seq(db: Database) -> int:
    row = db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'messages'").fetchone()
    return int(row[0]) if row else 0


def mark_gone(db: Database, seqs: Iterable[int], now: float) -> None:
    db.executemany("UPDATE messages SET gone_at = ? WHERE seq = ?", ((now, seq) for seq in seqs))


def mark_all_gone(db: Database, inbox_id: int, now: float) -> None:
    db.execute(
        "UPDATE messages SET gone_at = ? WHERE inbox = ? AND gone_at IS NULL", (now, inbox_id)
    )
