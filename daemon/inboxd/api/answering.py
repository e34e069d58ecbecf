"""Answering a message, and listing the requests that wait for an answer."""

import time
from dataclasses import dataclass, fields
from typing import Unpack

from inboxd.api import calls
from inboxd.api.calls import mail_settings, split_where, twin
from inboxd.api.oneshot import (
    after_scan,
    find_event,
    parse_addresses,
    record_if_possible,
    warn_if_incomplete,
)
from inboxd.api.send import ReplyOptions, check_steering, for_typing, warn_if_unattended
from inboxd.engine.core import Core
from inboxd.journal import locks, reports
from inboxd.mailbox import lookup, roster, speakers
from inboxd.mailbox.readers import why_unanswerable, why_unread
from inboxd.mailbox.sending import inbox_of_sender, post_reply
from inboxd.mailbox.settings import Settings, Where, resolve
from inboxd.runtime import log
from inboxd.values import options, protocol
from inboxd.values.address import Address, Inbox, Scope, literally
from inboxd.values.entry import Entry
from inboxd.values.errors import FileError, InboxdError, RefusedError, UsageError
from inboxd.values.event import (
    PRIORITY,
    PROGRESS,
    QUIET,
    Event,
    awaits_an_answer,
    inbox_of,
    other_team_of,
)
from inboxd.values.protocol import needs_verdict, request_id_of, state_after
from inboxd.values.steering import for_steering
from inboxd.values.times import format_timestamp


@calls.explained(
    message=calls.MESSAGE,
    text="The answer or, with a verdict, its note.",
    approve="Grant a permission, plan or shutdown request.",
    reject="Deny one.",
    progress="Report on a task, and leave it open. This is quiet, unless it has a priority.",
    force="Send a verdict even if the request has had the opposite one.",
)
def reply(
    message: Event | str,
    text: str | None = None,
    *,
    approve: bool = False,
    reject: bool = False,
    progress: bool = False,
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
    if progress and (approve or reject):
        raise UsageError("a verdict ends its request, so it is no report of progress")
    where, terms = split_where(options.parse_options(given, options.parsers_of(ReplyOptions)))
    steering = for_steering(terms)
    with mail_settings(where, by_id=True) as settings:
        event = message if isinstance(message, Event) else find_event(settings, message)
    if progress and (needs_verdict(event) or not awaits_an_answer(event)):
        raise UsageError(f"{event.id} is no task, so it has no progress; send a plain reply")
    if any(steering.values()):
        check_steering(inbox_of_sender(event, settings), steering)
    if progress:
        steering |= {PROGRESS: True, PRIORITY: steering[PRIORITY] or QUIET}
    if approve or reject:
        sent = _give_verdict(event, bool(approve), text or "", force, steering, settings)
    else:
        sent = post_reply(event, {"text": text} | steering | for_typing(), settings)
    if not awaits_an_answer(event):  # whoever waits for an answer need not be a member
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
        with locks.for_writing_to(settings.state_dir, asker):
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


@dataclass(frozen=True, slots=True)
class Request(Event):
    """A permission, plan or shutdown request, or an `ask`. `reply` takes it like any event."""

    state: str = "open"  # or approved, rejected, answered, unsent, expired or erased
    answerable: bool = True  # whether `reply` can answer it
    obstacle: str | None = None  # why not, and where it can be answered
    answer_id: str | None = None


@calls.explained(
    addresses=f"The members who were asked. {calls.ADDRESSES}", all="Those that are closed too."
)
def requests(*addresses: str, all: bool = False, **where: Unpack[Where]) -> list[Request]:
    """The open requests, oldest first. An answer closes one, whichever program wrote it."""
    settings = resolve(where)
    named = parse_addresses(settings, addresses)

    def work(core: Core) -> list[Request]:
        warn_if_incomplete(core)
        found = requests_in(core, core.scope_of(named), closed_too=all)
        if teams := set(filter(None, map(other_team_of, found))):  # their answers are there
            for team in teams:
                core.widen(Address("*", literally(team)))
            found = requests_in(core, core.scope_of(named), closed_too=all)
        for address in () if found else named:
            lookup.require_exists(settings.roots, address)
        return found

    # The answers are in the askers' inboxes, so whole teams are scanned.
    return after_scan(settings, [Address("*", each.team) for each in named], work)


def requests_in(core: Core, scope: Scope, *, closed_too: bool) -> list[Request]:
    found = reports.requests(core.journal, scope, closed_too=closed_too)
    return [_describe(*each, core.settings) for each in found]


def _describe(
    request: Event, answer: Event | None, revoked: str | None, settings: Settings
) -> Request:
    state = revoked if revoked and not answer else state_after(answer)
    closure = "it has been answered" if answer else revoked and f"it is {revoked}"
    obstacle = closure or _obstacle(request, settings)
    return Request(
        **{each.name: getattr(request, each.name) for each in fields(Event)},
        state=state,
        answerable=not obstacle,
        obstacle=obstacle,
        answer_id=answer.id if answer else None,
    )


def _obstacle(request: Event, settings: Settings) -> str | None:
    try:
        inbox_of_sender(request, settings)
        if needs_verdict(request) and (cause := why_unanswerable(request)):
            return cause
    except InboxdError as error:
        return str(error)
    if needs_verdict(request) and not request_id_of(request):
        return "it carries no request id"
    return None


arequests = twin(requests)
