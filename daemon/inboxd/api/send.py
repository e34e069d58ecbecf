"""Sending a message."""

import os
from collections.abc import Mapping
from typing import Any, Unpack

from inboxd.api import help
from inboxd.api.draft import Draft
from inboxd.api.mail_settings import mail_settings
from inboxd.api.twins import twin
from inboxd.engine import log
from inboxd.mailbox import lookup
from inboxd.mailbox.readers import why_answer_would_stray, why_unread
from inboxd.mailbox.sending import post
from inboxd.mailbox.settings import Where
from inboxd.values.address import Address, Inbox, is_file_name
from inboxd.values.errors import (
    FileError,
    InboxdError,
    UsageError,
)
from inboxd.values.event import Event, inbox_of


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


def warn_if_mistyped(sender: str, recipient: Inbox) -> None:
    if cause := why_answer_would_stray(recipient._replace(member=sender)):
        log.warning("mail_unattended", cause=cause)


def warn_if_unattended(sent: Event) -> None:
    if cause := why_unread(inbox_of(sent)):
        log.warning("mail_unattended", cause=cause)


@help.explained(
    address=f"{help.ADDRESS} With a glob, every matching member but the sender.",
    text="The message.",
    sender=help.SENDER,
    summary="A few words that `log` and Claude Code show as a preview.",
    thread=help.THREAD,
    type=help.TYPE,
    payload=help.PAYLOAD,
)
def send(
    address: str,
    text: str | None = None,
    *,
    sender: str | None = None,
    summary: str | None = None,
    thread: Event | str | None = None,
    type: str | None = None,
    payload: Mapping[str, Any] | None = None,
    **where: Unpack[Where],
) -> list[Event]:
    """Append a message to an inbox, or to several. Returns an event for each."""
    name, team = identity(sender)
    with mail_settings(where) as settings:
        recipients = lookup.find_recipients(settings.roots, Address.parse(address, team), name)
    draft = Draft.of(name, {"text": text, "summary": summary}, thread, type, payload, settings)
    warn_if_mistyped(name, recipients[0])
    sent, errors = [], []
    for recipient, source in [(each, draft.source_for(each)) for each in recipients]:
        try:
            sent.append(post(recipient, source, settings))
            warn_if_unattended(sent[-1])
        except InboxdError as error:
            errors.append(error)
    if errors:
        raise errors[0] if len(recipients) == 1 else PartlySentError(errors, sent)
    return sent


asend = twin(send)
