"""Taking a message back, and erasing it."""

import glob
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Unpack

from inboxd.api import calls
from inboxd.api.calls import mail_settings, twin
from inboxd.api.oneshot import after_scan, find, find_archived, id_of
from inboxd.engine.core import Core
from inboxd.engine.tasks import tell_of_its_removal
from inboxd.journal import Message, reports, store
from inboxd.mailbox import archive, remotes, speakers
from inboxd.mailbox.inbox import empty_stagings
from inboxd.mailbox.settings import Where
from inboxd.runtime import disk
from inboxd.values.address import EVERYONE, Address
from inboxd.values.entry import could_be_id
from inboxd.values.errors import FileError, NotFoundError, RefusedError, UsageError
from inboxd.values.event import Event, inbox_of, is_erased, own_id, senders_inbox
from inboxd.values.lineage import id_for_export
from inboxd.values.quotes import Quotes


@dataclass(frozen=True)
class Unsending:
    """What `unsend` did about one message."""

    id: str
    address: str
    unsent: bool  # no consumer has had it, and none will
    had_by: tuple[str, ...] = ()  # the consumers that have
    seen_by: tuple[str, ...] = ()  # the observers that have
    erased: bool = False
    copies: tuple[str, ...] = ()  # where its text may still be, though it is erased


class TooLateError(RefusedError):
    """A consumer has had one of the messages. `results` tells of them all."""

    def __init__(self, results: list[Unsending]) -> None:
        late = (f"{r.id} was had by {' and '.join(r.had_by)}" for r in results if not r.unsent)
        super().__init__(f"too late to unsend: {'; '.join(late)}")
        self.results = results

    def __reduce__(self) -> tuple[object, ...]:
        """A process pool pickles it, and would otherwise rebuild it from its text alone."""
        return type(self), (self.results,)


@calls.explained(
    mail=f"The messages. {calls.MESSAGE} An own id means every copy of a broadcast.",
    erase="Also remove the text from the inbox, the archive and the journal, too late or not.",
)
def unsend(*mail: Event | str, erase: bool = False, **where: Unpack[Where]) -> list[Unsending]:
    """Take messages back. If it returns, no consumer has had any of them, and none will.

    Otherwise it raises TooLateError, having taken back those that it could.
    """
    if not mail:
        raise UsageError("say which messages to unsend")

    def work(core: Core) -> list[Unsending]:
        found = {each.id: each for given in mail for each in _find(core, id_of(given))}
        for each in found.values():
            event = each if isinstance(each, Event) else reports.event_of(core.journal, each)
            speakers.require_may_unsend(senders_inbox(event), inbox_of(event))
        results = [_unsend(core, each) for each in found.values()]
        for each, result in zip(found.values(), results, strict=True):
            if result.unsent and isinstance(each, Message):
                tell_of_its_removal(core, each)
        if erase:
            return _erase_all(core, list(found.values()), results)
        for problem in core.faults.unflagged():
            raise FileError(
                f"our consumers will pass it over, but another program may not: {problem}"
            )
        return results

    with mail_settings(where, by_id=True) as settings:
        results = after_scan(settings, [EVERYONE] if erase else (), work)
    if not all(each.unsent for each in results):
        raise TooLateError(results)
    return results


aunsend = twin(unsend)


def _find(core: Core, name: str) -> list[Message] | list[Event]:
    """One that is older than the journal's history is found as an event, in its archive."""
    if not could_be_id(name):
        core.widen(EVERYONE)
        if copies := reports.with_own_id(core.journal, name):
            return copies
    try:
        return [find(core, name)]
    except NotFoundError:
        if event := find_archived(core.settings, name):
            return [event]
        raise


def _unsend(core: Core, message: Message | Event) -> Unsending:
    if isinstance(message, Event):
        return Unsending(message.id, message.address, False, ("its reader, long ago",))
    consumers, observers = core.unsend(message)
    return Unsending(message.id, str(message.inbox), not consumers, (*consumers,), (*observers,))


def _erase_all(
    core: Core, mail: Sequence[Message | Event], results: Sequence[Unsending]
) -> list[Unsending]:
    journal = core.journal
    events = [each if isinstance(each, Event) else reports.event_of(journal, each) for each in mail]
    for message, event in zip(mail, events, strict=True):
        _erase(core, message, event)
    store.erase_quotes(journal, Quotes(events))
    journal.scrub()
    return [
        replace(result, erased=True, copies=tuple(_copies(core, result, message, event)))
        for result, message, event in zip(results, mail, events, strict=True)
    ]


def _erase(core: Core, message: Message | Event, event: Event) -> None:
    """The journal comes before the side files, so that nobody takes the mail and writes them."""
    name, settings = own_id(event), core.settings
    if isinstance(message, Event):
        archive.remove(inbox_of(event), event.id)
    else:
        core.erase(message)
        name = name or id_for_export(event, message.seq, message.seen_at)
    if name:
        remotes.erase_copies(settings.state_dir, name, Address(event.member, event.team))
    empty_stagings(inbox_of(event), settings.state_dir)
    folder, file_name = os.path.split(settings.text_file(event.id))
    for path in glob.glob(f"{glob.escape(folder)}/*{file_name}*", include_hidden=True):
        with disk.naming(path, "remove"), suppress(FileNotFoundError):
            os.unlink(path)


def _copies(core: Core, result: Unsending, message: Message | Event, event: Event) -> list[str]:
    journal = core.journal
    copies = [
        f"the server, and the machine of {result.address}"
        if name == remotes.SUBSCRIPTION
        else f"whatever was kept by {name}"
        for name in (*result.had_by, *result.seen_by)
    ]
    same = {
        other.id: other.inbox
        for other in reports.with_own_id(journal, own_id(event) or "")
        if not is_erased(reports.event_of(journal, other))
    }
    copies += (
        f"the same message to {inbox}: inboxd unsend --erase {id_}" for id_, inbox in same.items()
    )
    # One scan can see an answer before its question, so the question's own date counts too.
    since = 0 if isinstance(message, Event) else min(message.dated, message.seen_at)
    copies += (
        f"a message to {other.address} that seems to quote it: inboxd unsend --erase {other.id}"
        for other in reports.quoting(journal, Quotes([event]), since)
        if other.id not in same
    )
    if far := remotes.read(core.settings.state_dir).of(senders_inbox(event)):
        copies.append(f"the machine {far.host}, where it was sent")
    salvaged = glob.glob(glob.escape(inbox_of(event).path) + ".damaged-*")
    return copies + [f"the damaged file {path}" for path in salvaged + journal.set_aside_earlier()]
