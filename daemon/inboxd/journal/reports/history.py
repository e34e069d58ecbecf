"""The latest messages across inboxes and archives, at a cost that follows what is shown."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from inboxd.journal import rows
from inboxd.journal.connection import Database
from inboxd.journal.rows import IS_OPEN, Message
from inboxd.journal.transactions import transaction
from inboxd.mailbox import archive
from inboxd.mailbox.archive import Archived
from inboxd.values import cancel
from inboxd.values.address import Inbox, Scope
from inboxd.values.entry import fingerprint, has_own_id
from inboxd.values.event import Event, make_event
from inboxd.values.subscription import is_since
from inboxd.values.times import parse_timestamp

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
                found.append((place, event))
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
