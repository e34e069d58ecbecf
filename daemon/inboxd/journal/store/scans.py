"""Recording a scan: bringing the journal's copy of an inbox into line with the file."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from inboxd.journal import locks, rows
from inboxd.journal.closing import close_requests, links_of
from inboxd.journal.rows import CLOSER, IS_PENDING, Arrival, Database, InboxRow, last_seq, source_of
from inboxd.journal.store.deliveries import mark_consumed
from inboxd.journal.store.revoking import heed_withdrawals
from inboxd.journal.store.subscriptions import queue_arrivals
from inboxd.journal.store.timetable import next_moment, note_steering
from inboxd.journal.transactions import transaction
from inboxd.mailbox import remotes
from inboxd.mailbox.document import Document, array_of, decode_entry, parse
from inboxd.mailbox.inbox import Contents, checksum, load
from inboxd.mailbox.settings import Limits
from inboxd.runtime import cancel
from inboxd.values.address import Inbox
from inboxd.values.entry import fingerprint, has_own_id, message_id, without_own_id
from inboxd.values.event import URGENT, Event, as_entry, inbox_of, make_event, other_team_of, own_id
from inboxd.values.jsontext import encode_json
from inboxd.values.steering import ANY_TIME, timing_of
from inboxd.values.times import parse_timestamp

_Row = tuple[bytes, bool, int, str]  # fingerprint, read, seq and id


class Sighting(NamedTuple):
    """An entry that was seen while the journal could not be written."""

    fingerprint: bytes
    repeat: int  # how many identical entries came before it in the file
    source: bytes
    seen_at: float


@dataclass(frozen=True)
class Copy:
    """The journal's rows in the order of the file's entries. A skipped entry's seq is 0."""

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
            for value in (0, 1):
                for marks, seqs in rows.in_groups([seq for flag, seq in flags if flag == value]):
                    self._db.execute(
                        f"UPDATE messages SET read = ? WHERE seq IN ({marks})", (value, *seqs)
                    )
            self.some_were_read = any(
                flag and self._was_read_by_its_member(seq) for flag, seq in flags
            )
            self.changed = True

    def _was_read_by_its_member(self, seq: int) -> bool:
        """Mail is also marked read when it is revoked, or leaves for another machine."""
        query = "SELECT revoked IS NULL AND consumed_by IS NOT ? FROM messages WHERE seq = ?"
        return bool(self._db.execute(query, (remotes.SUBSCRIPTION, seq)).fetchone()[0])

    def _add(
        self, document: Document, new: Iterable[int], seqs: list[int], taken: frozenset[str]
    ) -> frozenset[str]:
        """Give the new entries rows, and fill in `seqs`. Returns the ids that are now taken."""
        if not (indexes := [index for index in new if document.fingerprints[index]]):
            return taken
        self.changed = True
        db, inbox, now, first = self._db, self._inbox, self._now, len(self.arrivals)
        ids, seq, repeats = set(), last_seq(db), dict[bytes, int]()
        some_have_left = db.execute(
            "SELECT 1 FROM messages WHERE inbox = ? AND gone_at IS NOT NULL", (self._inbox_id,)
        ).fetchone()
        for count, index in enumerate(indexes, 1):
            identity, read = document.fingerprints[index], document.flags[index]
            repeat = repeats.get(identity, 0)
            while (id_ := message_id(inbox, identity, repeat)) in taken:
                repeat += 1
            repeats[identity] = repeat + 1
            ids.add(id_)
            if some_have_left and has_own_id(identity) and (old := self._bring_back(id_, read)):
                seqs[index], self.some_returned = old, True
                continue
            seqs[index] = seq = seq + 1
            entry = decode_entry(source := document.source(index))
            event, date = make_event(inbox, id_, entry), parse_timestamp(entry.get("timestamp"))
            dated = now if date is None else date
            self.arrivals.append(
                Arrival(
                    seq, id_, identity, source, read, dated, date is not None,
                    (other_team_of(event), event.sender), links_of(event),
                    event.priority == URGENT, timing_of(event),
                )
            )  # fmt: skip
            if not count % 512:
                cancel.checkpoint()
        for start in range(first, len(self.arrivals), 2048):
            self._insert(self.arrivals[start : start + 2048])
            cancel.checkpoint()
        return taken | ids

    def _insert(self, arrivals: Sequence[Arrival]) -> None:
        """sqlite3 looks for an adapter for each None, enum and bytes, so it is given none."""
        self._db.executemany(
            "INSERT INTO messages (seq, inbox, id, fingerprint, seen_at, dated, read, role, own_id,"
            " thread, answers, request) VALUES (?, ?, ?, ?, ?, ?, ?, ?, nullif(?, 0),"
            " nullif(?, 0), nullif(?, 0), nullif(?, 0))",
            (
                (
                    seq, self._inbox_id, id_, bytearray(identity), self._now, dated, read,
                    int(role), own_id or 0, thread or 0, answers or 0, request or 0,
                )
                for seq, id_, identity, _, read, dated, _, _, (
                    role, own_id, thread, answers, request, _,
                ), _, _ in arrivals
            ),
        )  # fmt: skip
        sources = ((each.seq, bytearray(each.source)) for each in arrivals)
        self._db.executemany("INSERT INTO entries VALUES (?, ?)", sources)
        if tasks := [(each.links.task, each.seq) for each in arrivals if each.links.task]:
            self._db.executemany("UPDATE messages SET task = ? WHERE seq = ?", tasks)
        if steered := [each for each in arrivals if each.is_urgent or each.timing is not ANY_TIME]:
            note_steering(self._db, steered, self._now)

    def _bring_back(self, id_: str, read: int) -> int | None:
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


def align(
    rows: Sequence[tuple[bytes, bool]], entries: Sequence[tuple[bytes, bool]]
) -> list[int | None]:
    """For each entry the index of its row, or None if it is new. Items are (fingerprint, read).

    Twins pair off in order. When some have gone, those are taken to be the read ones and then
    the oldest, since that is how every known program prunes.
    """
    candidates: dict[bytes, list[int]] = defaultdict(list)
    for index, (identity, _) in enumerate(rows):
        candidates[identity].append(index)
    twins: dict[bytes, list[int]] = defaultdict(list)
    for index, (identity, _) in enumerate(entries):
        twins[identity].append(index)
    matches: list[int | None] = [None] * len(entries)
    for identity, present in twins.items():
        remaining = candidates.get(identity, [])
        if (gone := len(remaining) - len(present)) > 0:
            read = [index for index in remaining if rows[index][1]]
            fewer_read = len(read) - sum(entries[index][1] for index in present)
            pruned = set(read[: max(0, min(gone, fewer_read))])
            unread = (index for index in remaining if not rows[index][1])
            pruned.update(next(unread) for _ in range(gone - len(pruned)))
            remaining = [index for index in remaining if index not in pruned]
        for entry, row in zip(present, remaining, strict=False):
            matches[entry] = row
    return matches


def mark_gone(db: Database, seqs: Iterable[int], now: float) -> None:
    db.executemany("UPDATE messages SET gone_at = ? WHERE seq = ?", ((now, seq) for seq in seqs))


_BLINK = 0.2  # an editor that saves by renaming leaves the file missing for less than this


class Recorded(NamedTuple):
    inbox: Inbox
    contents: Contents
    generation: int
    row: InboxRow  # its id is 0 for an inbox that has never been there
    copy: Copy
    arrivals: list[Arrival]
    pending_for: set[int]  # the subscriptions that have deliveries pending here
    flags_owed: set[int]
    consumers: int = 0  # if several run that the file's last message was queued for
    next_moment: float = math.inf  # when some message, of any inbox, next ripens or expires


@transaction
def record_scan(
    db: Database,
    inbox: Inbox,
    contents: Contents,
    limits: Limits,
    last: Recorded | None,
    sightings: Sequence[Sighting] = (),
) -> Recorded:
    """`last` is what this returned before `contents` was taken.

    `sightings` are entries that were seen while the journal could not be written.
    """
    row = rows.find_inbox(db, inbox)
    is_last_current = bool(last and row and last.generation == db.generation and last.row == row)
    if row and not is_last_current and row.checksum != _checksum(row.revision, contents):
        # Another process has scanned, and may have seen a later file than ours. Recording ours
        # would make the newest mail seem to leave, and then come back.
        contents = load(inbox, limits)
    if not row and not contents.status and not sightings:
        return Recorded(inbox, contents, db.generation, InboxRow(0), Copy(), [], set(), set())
    row = before = row or _add_inbox(db, inbox)
    now, file = time.time(), _file_of(contents)
    if row.missing and file not in (None, row.file) and not _was_blink(db, row, contents.document):
        # This is another file, and not the old one come back.
        db.execute(
            "UPDATE messages SET gone_at = ? WHERE inbox = ? AND gone_at IS NULL", (now, row.id)
        )
        before = row._replace(away_since=None)
    work = Reconciliation(db, inbox, row.id, now)
    work.add_sightings(sightings, limits)
    if contents.status:
        reusable = last and is_last_current and not row.missing and not sightings
        copy = work.align_with(contents.document, last.copy if last and reusable else None)
        revision = row.revision + (work.changed or row.missing)
        after = InboxRow(row.id, revision, file, checksum=_checksum(revision, contents))
    else:
        copy, before = Copy(), row._replace(away_since=None)
        after = row if row.missing else row._replace(away_since=now, missing=True)
    due = [each for each in work.arrivals if not each.timing.is_early(now)]
    queue_arrivals(db, inbox, before, due, work.some_returned)
    _note_activity(db, inbox, work, now)
    close_requests(db, [(each.seq, each.links) for each in due])
    mark_consumed(db, heed_withdrawals(db, due), CLOSER)
    if after[:-1] == row[:-1]:
        after = row  # a new checksum alone is not worth the write lock
    else:
        _save(db, after)
    news = _pending_for(db, row.id), rows.flags_owed(db, row.id), _consumers_of_last(db, copy)
    return Recorded(
        inbox, contents, db.generation, after, copy, work.arrivals, *news, next_moment(db)
    )


@transaction
def record_departed(db: Database, question: Event, limits: Limits) -> None:
    """Record a question that its reader has taken out of the inbox before any scan saw it."""
    if rows.named(db, ["own_id"], own_id(question)):
        return
    inbox, entry, now = inbox_of(question), as_entry(question) | {"read": True}, time.time()
    work = Reconciliation(db, inbox, (rows.find_inbox(db, inbox) or _add_inbox(db, inbox)).id, now)
    work.add_sightings([Sighting(fingerprint(entry), 0, encode_json(entry), now)], limits)
    for each in work.arrivals:
        db.execute("UPDATE messages SET gone_at = ? WHERE seq = ?", (now, each.seq))
        close_requests(db, [(each.seq, each.links)])


def _note_activity(db: Database, inbox: Inbox, work: Reconciliation, now: float) -> None:
    active = {inbox: now} if work.some_were_read else {}
    last_sent: dict[tuple[str | None, str], float] = {}
    for each in work.arrivals:
        if each.dated > last_sent.get(each.sender, -1):
            last_sent[each.sender] = each.dated
    for (team, name), dated in last_sent.items():
        sender = Inbox(inbox.root, team or inbox.team, name[:200])
        active[sender] = max(active.get(sender, 0), dated)
    if active:
        _save_activity(db, active)


def _file_of(contents: Contents) -> str | None:
    return contents.status and f"{contents.status.st_ino}:{contents.status.st_mtime_ns}"


def _checksum(revision: int, contents: Contents) -> str | None:
    """The file's checksum, joined to the revision of the inbox's rows.

    Ripening and compacting change the rows with no scan, and the checksum must then stop matching.
    """
    document, status = contents
    if not status or document.problems:  # with no checksum it is parsed, and problems are reported
        return None
    return f"{revision}:{checksum(document.crc(), status)}"


def _was_blink(db: Database, row: InboxRow, document: Document) -> bool:
    """Whether the file was gone only for a moment, and has no read message unread again.

    In doubt the answer is no: a repeat does less harm than new mail that is taken for old.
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
        "SELECT owner FROM deliveries JOIN subscriptions s ON s.id = subscription"
        " WHERE message = ? AND consumer",
        (copy.seqs[-1] if copy.seqs else 0,),
    ).fetchall()
    return sum(locks.is_alive(db.state_dir, owner) for (owner,) in found) if found[1:] else 0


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


def _save_activity(db: Database, moments: dict[Inbox, float]) -> None:
    """A member is active when it sends mail, and when its mail is marked read."""
    db.executemany(
        "INSERT INTO activity VALUES (?, ?) ON CONFLICT (inbox)"
        " DO UPDATE SET at = max(at, excluded.at)",
        [(rows.activity_key(inbox), min(at, time.time())) for inbox, at in moments.items()],
    )
