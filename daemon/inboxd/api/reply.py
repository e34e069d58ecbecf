"""Answering a message."""

import time
from typing import Unpack

from inboxd.api import calls
from inboxd.api.calls import mail_settings, split_where, twin
from inboxd.api.oneshot import after_scan, find_event, one_at_a_time, record_if_possible
from inboxd.api.send import ReplyOptions, check_steering, warn_if_unattended
from inboxd.engine.core import Core
from inboxd.journal import reports
from inboxd.mailbox import roster, speakers
from inboxd.mailbox.readers import why_unanswerable, why_unread
from inboxd.mailbox.sending import inbox_of_sender, post_reply
from inboxd.mailbox.settings import Settings
from inboxd.runtime import log
from inboxd.values import options, protocol
from inboxd.values.address import Inbox
from inboxd.values.entry import Entry
from inboxd.values.errors import FileError, RefusedError, UsageError
from inboxd.values.event import Event, inbox_of
from inboxd.values.keys import for_steering
from inboxd.values.times import format_timestamp


@calls.explained(
    message=calls.MESSAGE,
    text="The answer or, with a verdict, its note.",
    approve="Grant a permission, plan or shutdown request.",
    reject="Deny one.",
    force="Send a verdict even if the request has had the opposite one.",
)
def reply(
    message: Event | str,
    text: str | None = None,
    *,
    approve: bool = False,
    reject: bool = False,
    force: bool = False,
    **given: Unpack[ReplyOptions],
) -> Event:
    """Answer a message's sender, in the name of the member that it was sent to.

    A verdict that the request has had already is not sent again; the earlier one is returned.
    """
    if approve and reject:
        raise UsageError("approve or reject, not both")
    if text is None and not (approve or reject):
        raise UsageError("give a text, or approve or reject")
    where, terms = split_where(options.parse_options(given, options.parsers_of(ReplyOptions)))
    steering = for_steering(terms)
    with mail_settings(where, by_id=True) as settings:
        event = message if isinstance(message, Event) else find_event(settings, message)
    if any(steering.values()):
        check_steering(inbox_of_sender(event, settings), steering)
    if approve or reject:
        sent = _give_verdict(event, bool(approve), text or "", force, steering, settings)
    else:
        sent = post_reply(event, {"text": text} | steering, settings)
    if not event.is_request:  # whoever waits for an answer need not be a member
        warn_if_unattended(sent, settings.state_dir)
    elif cause := why_unread(inbox_of(sent)):
        log.warning("mail_unattended", cause=cause)
    return sent


def _give_verdict(
    request: Event, approve: bool, note: str, force: bool, steering: Entry, settings: Settings
) -> Event:
    protocol.require_request(request)
    speakers.require(speakers.Deed.ANSWER, inbox_of(request))  # even if it has had this verdict
    asker = inbox_of_sender(request, settings)
    if cause := why_unanswerable(request):
        raise RefusedError(f"cannot answer {request.id} from here: {cause}")
    keys = protocol.answer(request, approve, note, format_timestamp(time.time()))

    def work(core: Core) -> Event:
        with one_at_a_time(core, asker):
            for inbox in (inbox_of(request), asker):
                core.record(inbox)
            if earlier := reports.verdict_on(core.journal, request):
                if earlier.approved == approve:
                    return earlier
                if earlier.type == protocol.WITHDRAWN and not force:
                    raise RefusedError(f"{request.id} was withdrawn, so nobody waits for a verdict")
                if not force:
                    raise RefusedError(
                        f"{request.id} was already {protocol.state_after(earlier)}, by"
                        f" {earlier.id}; --force sends the opposite verdict too"
                    )
            sent = post_reply(request, keys | steering, settings)
            record_if_possible(core, asker)  # before the asker can remove it
            return sent

    sent = after_scan(settings, (), work)
    if approve and request.type == "shutdown_request":
        _leave_if_joined(inbox_of(request))
    return sent


def _leave_if_joined(inbox: Inbox) -> None:
    """Claude Code takes only its own teammates off the roster when they shut down."""
    try:
        if inbox.member in roster.read_settled_roster(inbox.team_folder).outsiders:
            roster.remove_member(inbox.team_folder, inbox.member)
    except FileError as error:  # raising would invite a second answer
        log.warning("mail_unattended", cause=f"{inbox} shuts down, but is still listed: {error}")


areply = twin(reply)
