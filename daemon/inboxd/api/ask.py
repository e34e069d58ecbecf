"""Asking: send a question, and wait for its answer."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, Unpack

from inboxd.api import calls
from inboxd.api.ack import consume
from inboxd.api.calls import mail_settings, twin
from inboxd.api.oneshot import one_at_a_time, record_if_possible
from inboxd.api.send import Draft, identity, warn_if_mistyped, warn_if_unattended
from inboxd.engine.core import Core, Mode
from inboxd.journal import reports, store
from inboxd.journal.locks import Owner
from inboxd.journal.store import Answer
from inboxd.mailbox import inbox as inbox_file
from inboxd.mailbox import listing, lookup
from inboxd.mailbox.aliases import Aliases
from inboxd.mailbox.readers import would_steal
from inboxd.mailbox.sending import event_for, post
from inboxd.mailbox.settings import Settings, Where, with_poll
from inboxd.runtime import cancel
from inboxd.values import options
from inboxd.values.address import Address, Inbox, require_our_name
from inboxd.values.errors import (
    FileError,
    NotFoundError,
    TeamNotFoundError,
    TimedOutError,
    UsageError,
)
from inboxd.values.event import Event
from inboxd.values.keys import ASK
from inboxd.values.subscription import Selection
from inboxd.values.times import parse_duration

_CHECK_DELIVERY_EVERY = 0.1


@calls.explained(
    address=calls.ADDRESS,
    text="The question.",
    sender=calls.SENDER,
    timeout="Seconds to wait, or None for ever.",
    poll=calls.POLL,
    thread=calls.THREAD,
    type=f"{calls.TYPE} A request is answered only by a verdict: see `Event.approved`.",
    payload=calls.PAYLOAD,
)
def ask(
    address: str,
    text: str | None = None,
    *,
    sender: str | None = None,
    timeout: float | None = 60,
    poll: float | None = None,
    thread: Event | str | None = None,
    type: str | None = None,
    payload: Mapping[str, Any] | None = None,
    **where: Unpack[Where],
) -> Event:
    """Send a question and return its answer.

    The answer is the message that names the question, which is marked read; or else that member's
    next plain message that answers nothing else, which is not. Raises TimedOutError if none comes,
    and at once if the question's delivery dies with no other consumer there to take it.
    """
    name, team = identity(sender)
    seconds = options.parse_option("timeout", timeout, parse_duration, default=math.inf)
    parsed = Address.parse(address, team)
    with mail_settings(where) as settings:
        recipient, *others = lookup.find_recipients(settings.roots, parsed, name)
    if others or (parsed.is_glob and str(recipient) != str(parsed)):
        raise UsageError(f"ask one member, not {address!r}")
    draft = Draft.of(name, {"text": text, ASK: True}, thread, type, payload, settings)
    warn_if_mistyped(name, recipient)
    source, mine = draft.source_for(recipient), _own_inbox(recipient, name, settings)
    scope = [Address(mine.member, mine.team)]
    with Core(with_poll(settings, poll), Mode.WAITING_COMMAND, scope) as core, ExitStack() as undo:
        core.start()
        owner, question = Owner(settings.state_dir, None), event_for(recipient, source)
        owner.acquire()
        undo.callback(owner.release)
        with one_at_a_time(core, recipient):  # so that questions are numbered as they are sent
            inbox_id = core.ingest.record(core.journal, mine).row.id
            number = store.add_question(core.journal, inbox_id, question, owner.file_name)
            undo.callback(_withdraw, core, number)
            post(recipient, source, settings)
        record_if_possible(core, recipient)  # for `requests`, before its reader can remove it
        warn_if_unattended(question)
        answer = _wait(core, mine, question, number, seconds)
        cancel.defer()
        with suppress(FileError):  # the answer matters more than its flag
            if not answer.is_guess and not would_steal(Selection(mark_read=True), mine):
                consume(core, [answer.message], "ask")
        return answer.event


def _own_inbox(recipient: Inbox, name: str, settings: Settings) -> Inbox:
    try:
        mine = Aliases(settings.roots).name_of(lookup.find_member(*recipient[:2], name))
    except NotFoundError:
        mine = recipient._replace(member=require_our_name(name))
    inbox_file.create(mine, settings.limits)
    return mine


def _withdraw(core: Core, number: int) -> None:
    with cancel.shielded(), suppress(FileError):  # else pruning does it, once we have gone
        store.withdraw_question(core.journal.within(1), number)


def _wait(core: Core, mine: Inbox, question: Event, number: int, timeout: float) -> Answer:
    deadline, looked_at, check_at = time.monotonic() + timeout, None, 0.0
    while True:
        now, cause = time.monotonic(), None
        if now >= check_at:
            check_at = now + _CHECK_DELIVERY_EVERY
            if cause := reports.why_hopeless(core.journal, question):
                record_if_possible(core, mine)  # the handler may have answered before it failed
        if (scan := core.ingest.recorder.latest(mine)) and scan.row != looked_at:
            looked_at = scan.row
            if answer := store.answer_to(core.journal, scan.row.id, number):
                return answer
            if not listing.is_team(mine.team_folder):
                raise TeamNotFoundError(f"team {mine.team!r} was deleted before an answer came")
        if cause or now >= deadline:
            outcome = f": {cause}" if cause else f" in {timeout:g} s"
            raise TimedOutError(
                f"no answer from {question.member}@{question.team}{outcome};"
                f" `inboxd why {question.id}` says what became of the question"
            )
        core.step(min(deadline - now, cancel.SLICE))


aask = twin(ask)
