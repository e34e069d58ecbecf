"""One message, whole."""

from typing import Unpack

from inboxd.api import calls
from inboxd.api.calls import mail_settings, twin
from inboxd.api.oneshot import find_event, id_of
from inboxd.mailbox.settings import Where
from inboxd.values.event import Event


@calls.explained(message=calls.MESSAGE)
def show(message: Event | str, **where: Unpack[Where]) -> Event:
    """A message from the files, the journal or the archive. Nothing is marked read."""
    with mail_settings(where, by_id=True) as settings:
        return find_event(settings, id_of(message))


ashow = twin(show)
