"""Bringing the journal's copy of an inbox into line with the file."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from inboxd.journal.connection import Database
from inboxd.journal.rows import Link, last_seq, source_of
from inboxd.journal.store.alignment import align
from inboxd.journal.store.links import link_of
from inboxd.mailbox.document import Document, decode_entry, parse
from inboxd.mailbox.edits import array_of
from inboxd.mailbox.settings import Limits
from inboxd.values import cancel
from inboxd.values.address import Inbox
from inboxd.values.entry import fingerprint, has_own_id, message_id, without_own_id
from inboxd.values.event import make_event
from inboxd.values.times import parse_timestamp

_Row = tuple[bytes, bool, int, str]  # fingerprint, read, seq and id


class Arrival(NamedTuple):
    seq: int
    id: str
    source: bytes
    read: bool
    dated: float
    has_date: bool
    sender: str
    link: Link


class Sighting(NamedTuple):
    """An entry that was seen while the journal could not be written."""

    fingerprint: bytes
    repeat: int  # how many identical entries came before it in the file
    source: bytes
    seen_at: float


@dataclass(frozen=True)
class Copy:
    """The journal's rows in the order of the file's entries. An entry that is no message has 0."""

    fingerprints: list[bytes] = field(default_factory=list)
    flags: bytearray = field(default_factory=bytearray)
    seqs: list[int] = field(default_factory=list)
    ids: frozenset[str] = frozenset()


class Reconciliation:
    """One pass over one inbox."""

    def __init__(self, db: Database, inbox: Inbox, inbox_id: int, now: float) -> None:
        self.arrivals: list[Arrival] = []
        self.changed = self.some_returned = self.some_were_read = False
        self._db, self._inbox, self._inbox_id, self._now = db, inbox, inbox_id, now

    def add_sightings(self, sightings: Sequence[Sighting], limits: Limits) -> None:
        """Add those that no other process has recorded meanwhile, as if they were in the file."""
        if not sightings:
            return
        found = self._db.execute(
            "SELECT fingerprint, id FROM messages WHERE inbox = ?1 AND gone_at IS NULL UNION ALL"
            " SELECT fingerprint, id FROM messages WHERE inbox = ?1 AND gone_at >= ?2",
            (self._inbox_id, min(each.seen_at for each in sightings)),
        ).fetchall()
        known = Counter(row[0] for row in found)
        new = [each.source for each in sightings if each.repeat >= known[each.fingerprint]]
        document = parse(array_of(new), limits.max_depth)
        self._add(document, range(len(new)), [0] * len(new), frozenset(id_ for _, id_ in found))

    def align_with(self, document: Document, copy: Copy | None) -> Copy:
        """`copy`, the result of the last pass, saves reading the rows if the file only grew."""
        if copy and document.fingerprints[: len(copy.seqs)] == copy.fingerprints:
            known = len(copy.seqs)
            if not document.flags.startswith(copy.flags):
                pairs = zip(copy.seqs, copy.flags, document.flags, strict=False)
                self._set_flags([(now, seq) for seq, before, now in pairs if before != now])
            seqs, ids = copy.seqs + [0] * (len(document.flags) - known), copy.ids
            new: Iterable[int] = range(known, len(seqs))
        else:
            seqs, ids = self._match_rows(document)
            new = [index for index, seq in enumerate(seqs) if not seq]
        ids = self._add(document, new, seqs, ids)
        return Copy(document.fingerprints, document.flags, seqs, ids)

    def _match_rows(self, document: Document) -> tuple[list[int], frozenset[str]]:
        rows = self._db.execute(
            "SELECT fingerprint, read, seq, id FROM messages"
            " WHERE inbox = ? AND gone_at IS NULL ORDER BY seq",
            (self._inbox_id,),
        ).fetchall()
        entries = list(zip(document.fingerprints, map(bool, document.flags), strict=True))
        matched = [None if i is None else rows[i] for i in align([r[:2] for r in rows], entries)]
        self._match_across_a_lost_id(document, rows, matched)
        seqs = [row[2] if row else 0 for row in matched]
        pairs = zip(matched, document.flags, strict=True)
        self._set_flags([(flag, row[2]) for row, flag in pairs if row and row[1] != flag])
        if gone := {row[2] for row in rows}.difference(seqs):
            mark_gone(self._db, gone, self._now)
            self.changed = True
        return seqs, frozenset(row[3] for row in matched if row)

    def _match_across_a_lost_id(
        self, document: Document, rows: list[_Row], matched: list[_Row | None]
    ) -> None:
        """Some readers rewrite an entry without its id. It is still the same message.

        Its timestamp must vouch for that, or a new message with the same words would pass for it.
        """
        new = [i for i, row in enumerate(matched) if not row and document.fingerprints[i]]
        kinds = {has_own_id(document.fingerprints[index]) for index in new}
        taken = {row[2] for row in matched if row} if new else set()
        lost = defaultdict(list)
        for row in rows if new else ():
            if row[2] not in taken and (not has_own_id(row[0])) in kinds:
                entry = decode_entry(source_of(self._db, row[2]))
                if entry.get("timestamp"):
                    lost[fingerprint(without_own_id(entry)), has_own_id(row[0])].append(row)
        for index in new if lost else ():
            now = document.fingerprints[index]
            bare = fingerprint(without_own_id(document.entry(index)))
            if candidates := lost.get((bare, not has_own_id(now))):
                matched[index] = row = candidates.pop(0)
                self._db.execute("UPDATE messages SET fingerprint = ? WHERE seq = ?", (now, row[2]))
                self.changed = True

    def _set_flags(self, flags: list[tuple[int, int]]) -> None:
        if flags:
            self._db.executemany("UPDATE messages SET read = ? WHERE seq = ?", flags)
            self.some_were_read = any(flag for flag, _ in flags)
            self.changed = True

    def _add(
        self, document: Document, new: Iterable[int], seqs: list[int], taken: frozenset[str]
    ) -> frozenset[str]:
        """Give the new entries rows, and fill in `seqs`. Returns the ids that are now taken."""
        if not (indexes := [index for index in new if document.fingerprints[index]]):
            return taken
        self.changed = True
        rows, sources, ids, seq = [], [], set(), last_seq(self._db)
        repeats: dict[bytes, int] = {}
        some_have_left = self._db.execute(
            "SELECT 1 FROM messages WHERE inbox = ? AND gone_at IS NOT NULL", (self._inbox_id,)
        ).fetchone()
        for count, index in enumerate(indexes, 1):
            identity, read = document.fingerprints[index], bool(document.flags[index])
            repeat = repeats.get(identity, 0)
            while (id_ := message_id(self._inbox, identity, repeat)) in taken:
                repeat += 1
            repeats[identity] = repeat + 1
            ids.add(id_)
            if (
                some_have_left
                and has_own_id(identity)
                and (returned := self._bring_back(id_, read))
            ):
                seqs[index], self.some_returned = returned, True
                continue
            seqs[index] = seq = seq + 1
            event = make_event(self._inbox, id_, entry := document.entry(index))
            date, link = parse_timestamp(entry.get("timestamp")), link_of(event)
            dated = self._now if date is None else date
            rows.append((seq, self._inbox_id, id_, identity, self._now, dated, read, *link))
            sources.append((seq, source := document.source(index)))
            self.arrivals.append(
                Arrival(seq, id_, source, read, dated, date is not None, event.sender, link)
            )
            if not count % 512:
                cancel.checkpoint()
        for start in range(0, len(rows), 2048):
            self._db.executemany(
                "INSERT INTO messages (seq, inbox, id, fingerprint, seen_at, dated, read,"
                f" {', '.join(Link._fields)}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                rows[start : start + 2048],
            )
            self._db.executemany("INSERT INTO entries VALUES (?, ?)", sources[start : start + 2048])
            cancel.checkpoint()
        return taken | ids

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


def mark_gone(db: Database, seqs: Iterable[int], now: float) -> None:
    db.executemany("UPDATE messages SET gone_at = ? WHERE seq = ?", ((now, seq) for seq in seqs))
