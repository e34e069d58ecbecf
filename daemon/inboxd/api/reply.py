"""Answering a message."""

import time
from typing import Unpack

from inboxd.api.mail_settings import mail_settings
from inboxd.api.send import deliver
from inboxd.api.twins import twin
from inboxd.engine import log
from inboxd.mailbox import listing, lookup, roster
from inboxd.mailbox.aliases import Aliases
from inboxd.mailbox.readers import why_unanswerable
from inboxd.mailbox.sending import compose
from inboxd.mailbox.settings import Settings, Where
from inboxd.values import protocol
from inboxd.values.address import Inbox, is_our_name
from inboxd.values.entry import Entry
from inboxd.values.errors import (
    FileError,
    NotFoundError,
    RefusedError,
    TeamNotFoundError,
    UsageError,
)
from inboxd.values.event import Event, inbox_of
from inboxd.values.lineage import hops_of, own_id, thread_of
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
    with mail_settings(where, by_id=True) as settings:
        event = message if isinstance(message, Event) else _find(settings, message)
    recipient = Aliases(settings.roots).name_of(_inbox_of_sender(event))
    keys: Entry = {"text": text}
    if approve or reject:
        protocol.require_request(event)
        if cause := why_unanswerable(event):
            raise RefusedError(f"cannot answer {event.id} from here: {cause}")
        keys = protocol.answer(event, approve, text or "", format_timestamp(time.time()))
    keys |= {
        "reply_to": event.id,
        "reply_to_msg_id": own_id(event),
        "thread": thread_of(event),
        "hops": hops_of(event) or None,
    }
    # Unread, an answer to oneself would be handled and answered in its turn, for ever.
    source = compose(event.member, keys, settings.limits, read=recipient == inbox_of(event))
    sent = deliver(recipient, source, settings)
    if approve and event.type == "shutdown_request":
        _leave_if_joined(inbox_of(event))
    return sent


def _leave_if_joined(inbox: Inbox) -> None:
    """Claude Code takes only its own teammates off the roster when they shut down."""
    try:
        if inbox.member in roster.read_settled_roster(inbox.team_folder).outsiders:
            roster.remove_member(inbox.team_folder, inbox.member)
    except FileError as error:  # raising would invite a second answer
        log.warning("mail_unattended", cause=f"{inbox} shuts down, but is still listed: {error}")


def _find(settings: Settings, message_id: str) -> Event:
    from inboxd.api.oneshot import find_event  # an Event needs no journal

    return find_event(settings, message_id)


def _inbox_of_sender(event: Event) -> Inbox:
    if not listing.is_team(inbox_of(event).team_folder):
        raise TeamNotFoundError(f"cannot reply to {event.id}: team {event.team!r} is gone")
    name = event.sender.removesuffix(f"@{event.team}")
    try:
        return lookup.find_member(event.root, event.team, name)
    except (NotFoundError, UsageError):
        if is_our_name(name):  # an outsider wrote, and there is no typo to guard against
            return Inbox(event.root, event.team, name)
        raise NotFoundError(f"cannot reply to {event.id}: its sender has no inbox") from None


areply = twin(reply)
