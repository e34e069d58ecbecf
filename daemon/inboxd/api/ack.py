"""Marking read what was only peeked at."""

from typing import Unpack

from inboxd.api import calls
from inboxd.api.calls import mail_settings, twin
from inboxd.api.oneshot import after_scan, find, id_of
from inboxd.engine.core import Core
from inboxd.journal import Message, store
from inboxd.mailbox.readers import refuse_to_steal
from inboxd.mailbox.settings import Where
from inboxd.values.errors import FileError
from inboxd.values.event import Event
from inboxd.values.subscription import Selection


@calls.explained(
    mail=f"The messages. {calls.MESSAGE}", force="Even if Claude Code runs the member."
)
def ack(*mail: Event | str, force: bool = False, **where: Unpack[Where]) -> None:
    """Mark messages read, given as events or ids. If one is refused, none is marked."""

    def work(core: Core) -> None:
        found = [find(core, id_of(message)) for message in mail]
        for inbox in {message.inbox for message in found}:
            refuse_to_steal(Selection(mark_read=True, force=force), inbox)
        consume(core, found, "ack")
        for problem in core.faults.unflagged():
            raise FileError(problem)

    with mail_settings(where, by_id=True) as settings:
        after_scan(settings, (), work)


def consume(core: Core, found: list[Message], consumer: str) -> None:
    store.consume(core.journal, [message.seq for message in found], consumer)
    for message in found:
        core.owe_flags(message.inbox)
    core.finish_flags()


aack = twin(ack)
