"""What mail there is: by id, by inbox, and the latest across inboxes and archives."""

import heapq
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from operator import itemgetter
from typing import NamedTuple

from inboxd.journal import rows
from inboxd.journal.rows import FLAGS_OWED, IS_OPEN, IS_PENDING, Database, InboxRow, Message, Stored
from inboxd.journal.transactions import transaction
from inboxd.mailbox import archive
from inboxd.mailbox.archive import Archived
from inboxd.mailbox.readers import is_known_to_steal
from inboxd.runtime import cancel
from inboxd.values.address import Inbox, Scope
from inboxd.values.entry import fingerprint, has_own_id
from inboxd.values.event import URGENT, Event, is_erased, make_event, shortened
from inboxd.values.quotes import Quotes
from inboxd.values.steering import timing_of
from inboxd.values.subscription import Selection, is_since
from inboxd.values.times import parse_timestamp

event_of = transaction(rows.event_of)

_IN_FILE = "m.inbox = ? AND m.gone_at IS NULL AND NOT i.missing"
_IS_THE_LATEST = "m.seq = (SELECT max(seq) FROM messages WHERE id = m.id AND same_as IS NULL)"


@transaction
def with_prefix(db: Database, prefix: str) -> list[Message]:
    """The latest message under each id that begins so."""
    found = db.execute(
        "SELECT m.id, coalesce(kept.seq, m.seq) FROM messages m LEFT JOIN messages kept"
        " ON kept.seq = m.same_as WHERE m.id >= ? AND m.id < ? ORDER BY +m.seq",
        (prefix, prefix + "g"),
    )
    latest = {id_: seq for id_, seq in found.fetchall() if id_.startswith(prefix)}
    return [rows.message(db, seq) for seq in set(latest.values())]


@transaction
def with_own_id(db: Database, own_id: str) -> list[Message]:
    return [rows.message(db, seq) for seq in rows.named(db, ["own_id"], own_id)]


@transaction
def quoting(db: Database, quotes: Quotes, since: float) -> list[Event]:
    """The messages with one of `quotes` that were first seen at `since` or later."""
    later = rows.messages(db, "m.seen_at >= ? AND m.same_as IS NULL", (since,))
    events = (rows.event_of(db, message) for message in later)
    return [each for each in events if quotes.are_in(f"{each.text}\n{each.summary or ''}")]


@transaction
def erased_among(db: Database, seqs: Sequence[int]) -> set[int]:
    return {
        message.seq
        for marks, some in rows.in_groups(seqs)
        for message in rows.messages(db, f"m.revoked NOT NULL AND m.seq IN ({marks})", some)
        if is_erased(rows.event_of(db, message))
    }


@transaction
def messages_in_file(db: Database, inbox_id: int) -> dict[int, Message]:
    return {each.seq: each for each in rows.messages(db, _IN_FILE, (inbox_id,))}


@transaction
def in_files(
    db: Database, selection: Selection, cutoff: float, *, read_too: bool
) -> dict[int, Event]:
    """The selected messages that are in their files now, by row, in the order of delivery."""
    found = list(_selected(db, selection, cutoff, read_too))
    found.sort(key=lambda each: not (each[0].is_unread and each[1].priority == URGENT))
    return {m.seq: event if read_too else replace(event, backlog=True) for m, event in found}


@transaction
def has_mail_to_take(db: Database, selection: Selection, cutoff: float) -> bool:
    """Whether a new consumer would get anything."""
    return any(
        not is_known_to_steal(selection, message.inbox) and not rows.is_claimed(db, message.seq)
        for message, _ in _selected(db, selection, cutoff, read_too=False)
    )


def _selected(
    db: Database, selection: Selection, cutoff: float, read_too: bool
) -> Iterator[tuple[Message, Event]]:
    condition = _IN_FILE if read_too else f"{_IN_FILE} AND NOT m.read AND m.consumed_by IS NULL"
    condition, now = f"{condition} AND m.not_before IS NULL", time.time()
    for inbox_id in rows.inboxes(db, selection.scope).values():
        for message in list(rows.messages(db, condition, (inbox_id,))):
            if is_since(cutoff, message.dated, message.seen_at) and not message.revoked:
                event = rows.event_of(db, message)
                if not (selection.filter.objection(event) or timing_of(event).is_early(now)):
                    yield message, event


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
def inboxes_with_expiring(db: Database, now: float) -> list[Inbox]:
    found = db.execute(
        "SELECT root, team, member FROM inboxes WHERE id IN"
        " (SELECT inbox FROM messages WHERE expires_at <= ?)",
        (now,),
    )
    return [rows.decode_inbox(*names) for names in found]


@transaction
def flags_owed(db: Database, inbox: Inbox) -> tuple[InboxRow | None, set[int]]:
    """The inbox's row, and its consumed messages that lack their read flag."""
    row = rows.find_inbox(db, inbox)
    return row, rows.flags_owed(db, row.id) if row else set()


@transaction
def inboxes_owed_flags(db: Database) -> dict[Inbox, set[int]]:
    found = db.execute(f"SELECT DISTINCT i.id, root, team, member FROM {FLAGS_OWED}").fetchall()
    return {rows.decode_inbox(*names): rows.flags_owed(db, id_) for id_, *names in found}


# A message's date, when it was seen, and a number that orders those that are equal in both.
_Place = tuple[float, float, float]
_Line = tuple[_Place, Message | Event | None]

_NEWEST_FIRST = "m.dated DESC, m.seen_at DESC, m.seq DESC"
_ARCHIVE_WINDOW = 100  # an archive is only roughly in time order, so this many lines are sorted


class Search(NamedTuple):
    scope: Scope
    wanted: Callable[[Event], bool]
    limit: int  # 0 for all
    cutoff: float = 0
    dead_only: bool = False
    until: float = math.inf
    longest: int | None = None  # characters; each longer text is cut as soon as it is read


@transaction
def history(
    db: Database, search: Search, archives: Sequence[Inbox], unrecorded: Sequence[Event]
) -> list[Event] | None:
    """The last messages that fit, oldest first. None if nothing at all is known of the scope."""
    inboxes = rows.inboxes(db, search.scope, with_missing=True)
    if not (inboxes or archives or unrecorded):
        return None
    sources = [_recorded(db, search, inbox_id) for inbox_id in inboxes.values()]
    if not search.dead_only:
        sources += (_only_archived(db, inbox) for inbox in archives)
        sources.append(_unrecorded(unrecorded))
    found: list[tuple[_Place, Event]] = []
    for place, item in heapq.merge(*sources, key=itemgetter(0), reverse=True):
        if place[0] < search.cutoff:
            break
        cancel.checkpoint()
        if item and place[0] <= search.until and is_since(search.cutoff, *place[:2]):
            event = item if isinstance(item, Event) else rows.event_of(db, item)
            if search.wanted(event):
                found.append((place, shortened(event, search.longest)))
                if len(found) == search.limit:
                    break
    return [event for _, event in sorted(found, key=itemgetter(0))]


def _recorded(db: Database, search: Search, inbox_id: int) -> Iterable[_Line]:
    condition = "m.inbox = ?1 AND m.same_as IS NULL"
    if search.dead_only:
        condition = (
            "m.seq IN (SELECT message FROM subscriptions s CROSS JOIN deliveries d"
            " INDEXED BY deliveries_open ON d.subscription = s.id AND d.inbox = ?1"
            f" WHERE {IS_OPEN} AND d.state = 'dead')"
        )
    for message in rows.messages(
        db, f"{condition} AND m.dated <= ?2", (inbox_id, search.until), _NEWEST_FIRST
    ):
        yield (message.dated, message.seen_at, message.seq), message


def _unrecorded(events: Sequence[Event]) -> Iterable[_Line]:
    lines = [
        ((parse_timestamp(event.timestamp) or math.inf, math.inf, number), event)
        for number, event in enumerate(events)
    ]
    return sorted(lines, key=itemgetter(0), reverse=True)


def _only_archived(db: Database, inbox: Inbox) -> Iterable[_Line]:
    """The archived messages that the journal has forgotten or never saw, newest first."""
    # Nothing in it is newer than its last write, so it stays closed until the search is that far.
    yield (archive.written_at(inbox), math.inf, math.inf), None
    window: list[tuple[tuple[float, ...], _Line]] = []
    matched: set[int] = set()
    for number, each in enumerate(archive.read_backwards(inbox)):
        place = parse_timestamp(each.entry.get("timestamp")) or each.seen_at, each.seen_at, -number
        # One that the journal has still moves the search on, so that the rest need not be read.
        event = None if _is_known(db, each, matched) else make_event(inbox, each.id, each.entry)
        heapq.heappush(window, (tuple(-part for part in place), (place, event)))
        if len(window) > _ARCHIVE_WINDOW:
            yield heapq.heappop(window)[1]
    yield from (line for _, line in sorted(window))


def _is_known(db: Database, archived: Archived, matched: set[int]) -> bool:
    """Whether a row stands for this line. Each row does so for one line, and joins `matched`."""
    found = db.execute(
        "SELECT seq, seen_at FROM messages WHERE id = ? ORDER BY seen_at != ?", archived[:2]
    ).fetchall()
    if found and has_own_id(fingerprint(archived.entry)):
        return True
    for seq, seen_at in found:
        # Another journal may have done the archiving, and has then given it another `seen_at`.
        if seen_at == archived.seen_at or (archived.entry.get("timestamp") and seq not in matched):
            matched.add(seq)
            return True
    return False


class Place(NamedTuple):
    """How far somebody has looked."""

    generation: int
    seq: int


@transaction
def change_mark(db: Database) -> tuple[int, ...]:
    """Differs from the last whenever any process has written meanwhile."""
    return db.generation, db.total_changes, db.execute("PRAGMA data_version").fetchone()[0]


@transaction
def arrived_since(db: Database, search: Search, place: Place | None) -> tuple[list[Event], Place]:
    """The last of them, oldest first, and the place to go on from."""
    end, found = Place(db.generation, rows.last_seq(db)), []
    if place:
        after = place.seq if place.generation == db.generation else 0
        arrived = rows.messages(db, "m.seq > ? AND m.same_as IS NULL", (after,), "m.seq DESC")
        found = _last_of(db, (each for each in arrived if search.scope.covers(each.inbox)), search)
    return found, end


@transaction
def revoked_since(
    db: Database, marks: Mapping[str, int | None], longest: int | None
) -> list[tuple[Event, int]]:
    """Of the ids in `marks`, the revoked messages whose mark has changed, each with its new one.

    A mark covers the entry too, since mail that is already revoked can still be erased.
    """
    found = []
    for places, ids in rows.in_groups(list(marks)):
        condition = f"m.id IN ({places}) AND m.revoked IS NOT NULL AND {_IS_THE_LATEST}"
        for each in rows.messages(db, condition, ids):
            if (mark := hash((each.revoked, rows.source_of(db, each.seq)))) != marks[each.id]:
                found.append((shortened(rows.event_of(db, each), longest), mark))
    return found


@transaction
def last_unread(db: Database, search: Search) -> list[Event]:
    """The last of each inbox, oldest first."""
    unread = f"{_IN_FILE} AND NOT m.read AND m.consumed_by IS NULL AND {rows.IS_IN_ITS_TIME}"
    return [
        event
        for inbox_id in rows.inboxes(db, search.scope).values()
        for event in _last_of(db, rows.messages(db, unread, (inbox_id,), "m.seq DESC"), search)
    ]


def _last_of(db: Database, newest_first: Iterable[Message], search: Search) -> list[Event]:
    last = list(islice(newest_first, search.limit))
    return [shortened(rows.event_of(db, each), search.longest) for each in reversed(last)]


@transaction
def traffic(
    db: Database, scope: Scope, start: float, step: float, steps: int
) -> dict[Inbox, list[int]]:
    """How many messages each inbox was sent in each step of time."""
    found = {}
    for inbox, inbox_id in rows.inboxes(db, scope).items():
        counts = dict(
            db.execute(
                "SELECT CAST((dated - ?2) / ?3 AS INTEGER), count(*) FROM messages"
                " INDEXED BY messages_by_date WHERE inbox = ?1 AND dated >= ?2 GROUP BY 1",
                (inbox_id, start, step),
            )
        )
        found[inbox] = [counts.get(number, 0) for number in range(steps)]
    return found


@transaction
def imported(db: Database, keys: Sequence[bytes]) -> set[bytes]:
    query = "SELECT 1 FROM imports WHERE key = ?"
    return {key for key in keys if db.execute(query, (key,)).fetchone()}
