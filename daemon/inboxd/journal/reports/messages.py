"""Looking messages up."""

from collections.abc import Iterator
from dataclasses import replace

from inboxd.journal import owners, rows
from inboxd.journal.connection import Database
from inboxd.journal.rows import Message
from inboxd.journal.transactions import transaction
from inboxd.mailbox.stealing import is_known_to_steal
from inboxd.values.event import Event
from inboxd.values.subscription import Selection, is_since

event_of = transaction(rows.event_of)

_IN_FILE = "m.inbox = ? AND m.gone_at IS NULL AND NOT i.missing"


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
def messages_in_file(db: Database, inbox_id: int) -> dict[int, Message]:
    return {each.seq: each for each in rows.messages(db, _IN_FILE, (inbox_id,))}


@transaction
def in_files(
    db: Database, selection: Selection, cutoff: float, *, read_too: bool
) -> dict[int, Event]:
    """The selected messages that are in their files now, by row."""
    return {
        message.seq: event if read_too else replace(event, backlog=True)
        for message, event in _selected(db, selection, cutoff, read_too)
    }


@transaction
def has_mail_to_take(db: Database, selection: Selection, cutoff: float) -> bool:
    """Whether a new consumer would get anything."""
    return any(
        not is_known_to_steal(selection, message.inbox) and not _is_claimed(db, message.seq)
        for message, _ in _selected(db, selection, cutoff, read_too=False)
    )


def _selected(
    db: Database, selection: Selection, cutoff: float, read_too: bool
) -> Iterator[tuple[Message, Event]]:
    condition = _IN_FILE if read_too else f"{_IN_FILE} AND NOT m.read AND m.consumed_by IS NULL"
    for inbox_id in rows.inboxes(db, selection.scope).values():
        for message in list(rows.messages(db, condition, (inbox_id,))):
            if is_since(cutoff, message.dated, message.seen_at):
                event = rows.event_of(db, message)
                if not selection.filter.objection(event):
                    yield message, event


def _is_claimed(db: Database, seq: int) -> bool:
    claimants = db.execute(
        "SELECT owner FROM deliveries JOIN subscriptions s ON s.id = subscription"
        " WHERE message = ? AND claimed",
        (seq,),
    )
    return any(owners.is_alive(db.state_dir, owner) for (owner,) in claimants.fetchall())
