"""Requests: what somebody waits for an answer to."""

from dataclasses import dataclass, fields
from typing import Unpack

from inboxd.api import calls
from inboxd.api.calls import twin
from inboxd.api.oneshot import after_scan, parse_addresses, warn_if_incomplete
from inboxd.engine.core import Core
from inboxd.journal import reports
from inboxd.mailbox import lookup
from inboxd.mailbox.readers import why_unanswerable
from inboxd.mailbox.sending import inbox_of_sender
from inboxd.mailbox.settings import Settings, Where, resolve
from inboxd.values.address import Address, Scope, literally
from inboxd.values.errors import InboxdError
from inboxd.values.event import Event
from inboxd.values.keys import other_team_of
from inboxd.values.protocol import needs_verdict, request_id_of, state_after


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
