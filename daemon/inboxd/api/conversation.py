"""The conversation across inboxes: from the files, the journal and the archive."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from typing import Unpack

from inboxd.api.oneshot import in_session, parse_addresses
from inboxd.api.reading import FilterAndWhere, split_where
from inboxd.api.twins import twin
from inboxd.engine import log as engine_log
from inboxd.engine.journal import deliveries, inboxes, messages
from inboxd.engine.journal.messages import Message
from inboxd.engine.session import Session
from inboxd.mailbox import archive, lookup
from inboxd.mailbox.settings import resolve
from inboxd.values import options
from inboxd.values.entry import fingerprint, has_own_id
from inboxd.values.errors import UsageError
from inboxd.values.event import Event, make_event
from inboxd.values.subscription import make_subscription
from inboxd.values.times import parse_timestamp

# A message's date, then what orders those of one date.
_Line = tuple[tuple[float, float, int], Message | Event]


def log(
    *addresses: str,
    grep: str | None = None,
    dead: bool = False,
    limit: int = 50,
    **given: Unpack[FilterAndWhere],
) -> list[Event]:
    """The last `limit` matching messages (0 for all), oldest first, each once.

    `grep` is a regular expression for the text and summary, which ignores case unless it has a
    capital. `dead` keeps only messages with a dead delivery.
    """
    where, filters = split_where(given)
    settings, selection = resolve(where), make_subscription("log", filters)
    scope = parse_addresses(settings, addresses)
    limit = options.parse_options({"limit": limit}, {"limit": options.whole_number(0)})["limit"]
    cutoff = 0 if selection.since is None else time.time() - selection.since
    try:
        pattern = re.compile(grep or "", re.IGNORECASE if (grep or "").islower() else 0)
    except re.error as error:
        raise UsageError(f"grep: not a regular expression: {error}") from None

    def work(session: Session) -> list[Event]:
        for cause in session.unreadable():
            engine_log.warning("read_incomplete", cause=cause)
        events: list[Event] = []
        with session.journal.transaction(write=False) as db:
            known = [
                message
                for inbox, inbox_id in inboxes.known(db, with_missing=True).items()
                if session.intake.survey.covers(inbox)
                for message in messages.ever_in(db, inbox_id)
            ]
            if dead:
                seqs = {row.seq for row in deliveries.open_ones(db) if row.state == "dead"}
                known = [message for message in known if message.seq in seqs]
            lines: list[_Line] = [((m.dated, m.seen_at, m.seq), m) for m in known]
            lines += () if dead else _only_archived(session, known)
            if not lines:
                for address in scope:
                    lookup.require_exists(settings.roots, address)
            for (dated, _, _), item in sorted(lines, key=lambda line: line[0], reverse=True):
                if dated < cutoff or len(events) == limit > 0:
                    break
                event = item if isinstance(item, Event) else messages.event_of(db, item)
                found = pattern.search(event.text) or pattern.search(event.summary or "")
                if found and not selection.filter.objection(event):
                    events.append(event)
        return events[::-1]

    return in_session(settings, scope, work)


def _only_archived(session: Session, known: Sequence[Message]) -> list[_Line]:
    """Archived messages that the journal has forgotten or never saw."""
    sightings = {(message.id, message.seen_at) for message in known}
    archived = [
        (inbox, each)
        for team in session.intake.survey.teams
        for inbox in archive.archives_in(*team)
        if session.intake.survey.covers(inbox)
        for each in archive.read(inbox)
    ]
    # Another journal may have done the archiving, so rows that no line matches cancel by id.
    in_archive = {(each.id, each.seen_at) for _, each in archived}
    spare = Counter(id_ for id_, seen_at in sightings - in_archive)
    ids = {message.id for message in known}
    lines: list[_Line] = []
    for number, (inbox, each) in enumerate(archived):
        if (each.id, each.seen_at) in sightings:
            continue
        if each.id in ids and has_own_id(fingerprint(each.entry)):
            continue
        if spare[each.id] and each.entry.get("timestamp"):
            spare[each.id] -= 1
            continue
        ids.add(each.id)
        dated = parse_timestamp(each.entry.get("timestamp")) or each.seen_at
        lines.append(((dated, each.seen_at, number), make_event(inbox, each.id, each.entry)))
    return lines


alog = twin(log)
