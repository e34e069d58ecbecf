"""What the one-shot calls share: starting a core, and finding a message by its id."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from inboxd.engine.core import Core
from inboxd.health.problems import journal_trouble
from inboxd.journal import Message, reports
from inboxd.mailbox import archive, listing, lookup
from inboxd.mailbox.settings import Settings, Where
from inboxd.runtime import log
from inboxd.values import options
from inboxd.values.address import EVERYONE, Address, Inbox
from inboxd.values.entry import ID_LENGTH, could_be_id
from inboxd.values.errors import (
    FileError,
    JournalReplacedError,
    NotFoundError,
    UsageError,
)
from inboxd.values.event import Event, make_event
from inboxd.values.subscription import FilterOptions

T = TypeVar("T")


class FilterAndWhere(FilterOptions, Where, total=False):
    pass


def after_scan(settings: Settings, scope: Sequence[Address], work: Callable[[Core], T]) -> T:
    """Scan `scope`, then do `work`; once more if the journal proves damaged on the way."""

    def attempt() -> T:
        with Core(settings, scope) as core:
            core.start()
            return work(core)

    try:
        return attempt()
    except JournalReplacedError:
        return attempt()


def warn_if_incomplete(core: Core) -> None:
    for cause in filter(None, (*core.faults.unreadable(), journal_trouble(core))):
        log.warning("read_incomplete", cause=cause)


def record_if_possible(core: Core, inbox: Inbox) -> None:
    with suppress(FileError):
        core.record(inbox, patience=1)


def parse_addresses(settings: Settings, texts: str | Sequence[str] | None) -> list[Address]:
    addresses = [Address.parse(text) for text in options.strings(texts or ())]
    return [lookup.as_on_disk(settings.roots, each) or each for each in addresses] or [EVERYONE]


def id_of(message: Event | str) -> str:
    if isinstance(message, Event):
        return message.id
    given = options.string(message).strip()
    return given.lower() if could_be_id(given.lower()) else given


def _only(core: Core, name: str) -> Message | None:
    is_ours = could_be_id(name)
    found = (reports.with_prefix if is_ours else reports.with_own_id)(core.journal, name)
    if len(found) > 1:
        examples = ", ".join(sorted(message.id for message in found)[:3])
        if is_ours:
            raise UsageError(f"{len(found)} ids begin with {name!r} ({examples}): give more of it")
        raise UsageError(f"{len(found)} messages have the id {name!r} ({examples}): choose one")
    return next(iter(found), None)


def find(core: Core, name: str) -> Message:
    """The latest message with this id, unique prefix or own id, in the journal or the files."""
    message = _only(core, name) if could_be_id(name) and len(name) == ID_LENGTH else None
    if not message:
        core.widen(EVERYONE)
        message = _only(core, name)
    if not message and core.has_unrecorded:
        core.record_the_rest()
        message = _only(core, name)
    if message:
        return message
    hint = f" (but {causes[0]})" if (causes := core.faults.unreadable()) else ""
    raise NotFoundError(f"no message has the id {name!r}{hint}; `inboxd log` lists them")


def find_archived(settings: Settings, prefix: str) -> Event | None:
    found = {
        archived.id: make_event(inbox, archived.id, archived.entry)
        for team in listing.all_teams(settings.roots)
        for inbox in archive.archives_in(*team)
        for archived in archive.read_backwards(inbox, f'"{prefix}'.encode(errors="replace"))
        if archived.id.startswith(prefix)
    }
    return next(iter(found.values())) if len(found) == 1 else None


def find_event(settings: Settings, message: str) -> Event:
    prefix = id_of(message)
    try:
        return after_scan(
            settings, (), lambda core: reports.event_of(core.journal, find(core, prefix))
        )
    except NotFoundError:
        if event := find_archived(settings, prefix):
            return event
        raise


def for_waiting(settings: Settings) -> Settings:
    """Agents run waiting commands in sandboxes, where on macOS a watch fails without saying so."""
    return settings._replace(poll=settings.poll or 0.1) if sys.platform == "darwin" else settings
