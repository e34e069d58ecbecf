"""Answering a message."""

import time
from typing import Unpack

from inboxd.api.twins import twin
from inboxd.mailbox import lookup
from inboxd.mailbox.sending import compose, post
from inboxd.mailbox.settings import Settings, Where, resolve
from inboxd.values import protocol
from inboxd.values.address import Inbox, is_our_name
from inboxd.values.entry import Entry
from inboxd.values.errors import (
    NotFoundError,
    TeamNotFoundError,
    UsageError,
)
from inboxd.values.event import Event, inbox_of
from inboxd.values.times import format_timestamp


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
    from inboxd.api.oneshot import find_event  # an Event needs no journal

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


areply = twin(reply)
