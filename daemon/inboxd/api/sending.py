"""Sending and replying."""

import os
import time
from typing import Unpack

from inboxd.api.twins import twin
from inboxd.mailbox import lookup
from inboxd.mailbox.sending import compose, post
from inboxd.mailbox.settings import Settings, Where, resolve
from inboxd.values import protocol
from inboxd.values.address import Address, Inbox, is_file_name, is_our_name
from inboxd.values.entry import Entry
from inboxd.values.errors import (
    FileError,
    InboxdError,
    NotFoundError,
    TeamNotFoundError,
    UsageError,
)
from inboxd.values.event import Event, inbox_of
from inboxd.values.times import format_timestamp


class PartlySentError(FileError):
    """A broadcast missed some members. `sent` is what reached the others."""

    def __init__(self, errors: list[InboxdError], sent: list[Event]) -> None:
        causes = "; ".join(map(str, errors))
        super().__init__(f"sent to {len(sent)} of {len(sent) + len(errors)}: {causes}")
        self.sent = sent


def identity(sender: str | None) -> tuple[str, str | None]:
    """The name, and the team if one is given, in `sender` or else in INBOXD_AS."""
    who = sender or os.environ.get("INBOXD_AS")
    if not who:
        raise UsageError("say who you are, with --as NAME (sender= in Python) or INBOXD_AS")
    name, team = Address.parse(who) if "@" in who else (who, None)
    if not is_file_name(name) or not name.isprintable():
        raise UsageError(f"bad sender {name!r}: an answer could not be sent to that name")
    return name, team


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
    settings = resolve(where)
    name, team = identity(sender)
    recipients = lookup.find_recipients(settings.roots, Address.parse(address, team), name)
    source = compose(name, {"text": text, "summary": summary}, settings.limits)
    sent, errors = [], []
    for recipient in recipients:
        try:
            sent.append(post(recipient, source, settings.limits))
        except InboxdError as error:
            errors.append(error)
    if errors:
        raise errors[0] if len(recipients) == 1 else PartlySentError(errors, sent)
    return sent


def reply(
    message: Event | str,
    text: str | None = None,
    *,
    approve: bool = False,
    reject: bool = False,
    **where: Unpack[Where],
) -> Event:
    """Answer a message's sender, in the name of the member that it was sent to.

    `approve` or `reject` answers a permission, plan or shutdown request, with `text` as the note.
    """
    if approve and reject:
        raise UsageError("approve or reject, not both")
    if text is None and not (approve or reject):
        raise UsageError("give a text, or approve or reject")
    settings = resolve(where)
    event = message if isinstance(message, Event) else _find(settings, message)
    keys: Entry = {"text": text}
    if approve or reject:
        keys = protocol.answer(event, approve, text or "", format_timestamp(time.time()))
    source = compose(event.member, keys | {"reply_to": event.id}, settings.limits)
    return post(_inbox_of_sender(event), source, settings.limits)


def _find(settings: Settings, message_id: str) -> Event:
    from inboxd.api.oneshot import find_event  # `send` is spared the journal

    return find_event(settings, message_id)


def _inbox_of_sender(event: Event) -> Inbox:
    if not lookup.is_team(inbox_of(event).team_folder):
        raise TeamNotFoundError(f"cannot reply to {event.id}: team {event.team!r} is gone")
    name = event.sender.removesuffix(f"@{event.team}")
    try:
        return lookup.find_member(event.root, event.team, name)
    except (NotFoundError, UsageError):
        if is_our_name(name):  # an outsider wrote, and there is no typo to guard against
            return Inbox(event.root, event.team, name)
        raise NotFoundError(f"cannot reply to {event.id}: its sender has no inbox") from None


asend = twin(send)
areply = twin(reply)
