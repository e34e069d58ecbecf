"""Finding a message by its id, and opening a session for a one-shot command."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from inboxd.engine.journal import messages
from inboxd.engine.journal.messages import Message
from inboxd.engine.session import Session
from inboxd.mailbox import archive, lookup
from inboxd.mailbox.settings import Settings
from inboxd.values import options
from inboxd.values.address import EVERYONE, Address
from inboxd.values.entry import ID_LENGTH
from inboxd.values.errors import JournalReplacedError, NotFoundError, UsageError
from inboxd.values.event import Event, make_event

T = TypeVar("T")


def in_session(settings: Settings, scope: Sequence[Address], work: Callable[[Session], T]) -> T:
    """Scan `scope`, then do `work`; once more if the journal proves damaged on the way."""

    def attempt() -> T:
        with Session(settings, scope=scope) as session:
            session.start()
            return work(session)

    try:
        return attempt()
    except JournalReplacedError:
        return attempt()


def parse_addresses(settings: Settings, texts: str | Sequence[str] | None) -> list[Address]:
    addresses = [Address.parse(text) for text in options.strings(texts or ())]
    return [lookup.as_on_disk(settings.roots, address) for address in addresses] or [EVERYONE]


def id_of(message: Event | str) -> str:
    return message.id if isinstance(message, Event) else options.string(message).strip().lower()


def _latest(session: Session, prefix: str) -> Message | None:
    with session.journal.transaction(write=False) as db:
        latest = {message.id: message for message in messages.with_prefix(db, prefix)}
    latest = {id_: message for id_, message in latest.items() if id_.startswith(prefix)}
    if len(latest) > 1:
        examples = ", ".join(sorted(latest)[:3])
        raise UsageError(f"{len(latest)} ids begin with {prefix!r} ({examples}): give more of it")
    return next(iter(latest.values()), None)


def find(session: Session, prefix: str) -> Message:
    """The latest message with this id or unique prefix, in the journal or the files."""
    if re.fullmatch("[0-9a-f]+", prefix):
        message = _latest(session, prefix) if len(prefix) == ID_LENGTH else None
        if not message:
            session.widen(EVERYONE)
            message = _latest(session, prefix)
        if message:
            return message
    hint = f" (but {causes[0]})" if (causes := session.unreadable()) else ""
    raise NotFoundError(f"no message has the id {prefix!r}{hint}; `inboxd log` lists them")


def find_archived(settings: Settings, prefix: str) -> Event | None:
    found = {
        archived.id: make_event(inbox, archived.id, archived.entry)
        for team in lookup.all_teams(settings.roots)
        for inbox in archive.archives_in(*team)
        for archived in archive.read(inbox)
        if archived.id.startswith(prefix)
    }
    return next(iter(found.values())) if len(found) == 1 else None


def find_event(settings: Settings, message_id: str) -> Event:
    def work(session: Session) -> Event:
        message = find(session, id_of(message_id))
        with session.journal.transaction(write=False) as db:
            return messages.event_of(db, message)

    try:
        return in_session(settings, (), work)
    except NotFoundError:
        if event := find_archived(settings, id_of(message_id)):
            return event
        raise
