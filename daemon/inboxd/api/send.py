"""Sending a message."""

import os
from typing import Unpack

from inboxd.api.mail_settings import mail_settings
from inboxd.api.twins import twin
from inboxd.engine import log
from inboxd.mailbox import lookup
from inboxd.mailbox.readers import why_unread
from inboxd.mailbox.sending import compose, post
from inboxd.mailbox.settings import Settings, Where
from inboxd.values.address import Address, Inbox, is_file_name
from inboxd.values.errors import (
    FileError,
    InboxdError,
    UsageError,
)
from inboxd.values.event import Event


class PartlySentError(FileError):
    """A broadcast missed some members. `sent` is what reached the others."""

    def __init__(self, errors: list[InboxdError], sent: list[Event]) -> None:
        causes = "; ".join(map(str, errors))
        super().__init__(f"sent to {len(sent)} of {len(sent) + len(errors)}: {causes}")
        self.sent, self._errors = sent, errors

    def __reduce__(self) -> tuple[object, ...]:
        """A process pool pickles it, and would otherwise rebuild it from its text alone."""
        return type(self), (self._errors, self.sent), self.__dict__


def identity(sender: str | None) -> tuple[str, str | None]:
    """The name, and the team if one is given, in `sender` or else in INBOXD_AS."""
    who = sender or os.environ.get("INBOXD_AS")
    if not who:
        raise UsageError("say who you are, with --as NAME (sender= in Python) or INBOXD_AS")
    name, team = Address.parse(who) if "@" in str(who) else (who, None)
    if not is_file_name(name) or not name.isprintable():
        raise UsageError(f"bad sender {name!r}: an answer could not be sent to that name")
    return name, team


def deliver(recipient: Inbox, source: bytes, settings: Settings) -> Event:
    """Write the message, and warn if it is known that nobody will read it."""
    event = post(recipient, source, settings.limits)
    if cause := why_unread(recipient):
        log.warning("mail_unattended", cause=cause)
    return event


def send(
    address: str,
    text: str,
    *,
    sender: str | None = None,
    summary: str | None = None,
    **where: Unpack[Where],
) -> list[Event]:
    """Append a message to an inbox or, for `*@team`, to every member's but the sender's.

    Returns an event for each inbox. A bare name means the team in a `name@team` sender.
    """
    name, team = identity(sender)
    with mail_settings(where) as settings:
        recipients = lookup.find_recipients(settings.roots, Address.parse(address, team), name)
    source = compose(name, {"text": text, "summary": summary}, settings.limits)
    sent, errors = [], []
    for recipient in recipients:
        try:
            sent.append(deliver(recipient, source, settings))
        except InboxdError as error:
            errors.append(error)
    if errors:
        raise errors[0] if len(recipients) == 1 else PartlySentError(errors, sent)
    return sent


asend = twin(send)
