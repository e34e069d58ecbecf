"""Asking: send a question, and wait for its answer."""

import math
import time
from contextlib import suppress
from typing import Unpack

from inboxd.api.ack import consume
from inboxd.api.mail_settings import mail_settings
from inboxd.api.send import deliver, identity
from inboxd.api.twins import twin
from inboxd.engine.core import Core, Mode
from inboxd.journal import Message, reports, store
from inboxd.journal.locks import exclusively
from inboxd.mailbox import inbox as inbox_file
from inboxd.mailbox import listing, lookup
from inboxd.mailbox.aliases import Aliases
from inboxd.mailbox.files import when_settled
from inboxd.mailbox.sending import compose
from inboxd.mailbox.settings import Where, with_poll
from inboxd.mailbox.stealing import would_steal
from inboxd.values import cancel, options
from inboxd.values.address import Address, Inbox, require_our_name
from inboxd.values.entry import message_id
from inboxd.values.errors import (
    FileError,
    NotFoundError,
    TeamNotFoundError,
    TimedOutError,
    UsageError,
)
from inboxd.values.event import Event
from inboxd.values.subscription import Selection
from inboxd.values.times import parse_duration

_LONGEST_CLAIM = 86400.0  # an asker that was killed must not be first in line for ever


def ask(
    address: str,
    text: str,
    *,
    sender: str | None = None,
    timeout: float | None = 60,
    poll: float | None = None,
    **where: Unpack[Where],
) -> Event:
    """Send `text` and return the answer, or raise TimedOutError. None waits for ever.

    The answer is the message whose `reply_to` names the question, which is marked read; or else
    that member's next plain message that answers nothing else, which is not.
    """
    name, team = identity(sender)
    seconds = options.parse_option("timeout", timeout, parse_duration, default=math.inf)
    parsed = Address.parse(address, team)
    with mail_settings(where) as settings:
        recipient, *others = lookup.find_recipients(settings.roots, parsed, name)
    settings = with_poll(settings, poll)
    if others or (parsed.is_glob and str(recipient) != str(parsed)):
        raise UsageError(f"ask one member, not {address!r}")
    source = compose(name, {"text": text, "ask": True}, settings.limits)
    try:
        mine = Aliases(settings.roots).name_of(lookup.find_member(*recipient[:2], name))
    except NotFoundError:
        mine = recipient._replace(member=require_our_name(name))
    inbox_file.create(mine, settings.limits)
    with Core(settings, Mode.WAITING_COMMAND, [Address(mine.member, mine.team)]) as core:
        core.start()
        question, number, inbox_id = _put(core, mine, recipient, source, seconds)
        try:
            answer = _wait(core, mine, inbox_id, number, seconds)
        finally:
            cancel.defer()
            with suppress(FileError):
                store.withdraw_question(core.journal, number)
        if not answer:
            raise TimedOutError(
                f"no answer from {recipient} in {seconds:g} s; `inboxd why {question.id}` says"
                " what became of the question"
            )
        event = reports.event_of(core.journal, answer)
        with suppress(FileError):  # the answer matters more than its flag
            if event.extra.get("reply_to") and not would_steal(Selection(mark_read=True), mine):
                consume(core, [answer], "ask")
        return event


def _put(
    core: Core, mine: Inbox, recipient: Inbox, source: bytes, timeout: float
) -> tuple[Event, int, int]:
    """Send the question. Under a lock, so that the journal numbers questions as they are sent."""
    with exclusively(f"{core.journal.state_dir}/ask-{message_id(recipient, b'')[:2]}.lock"):
        inbox_id = when_settled(lambda: core.scan(mine)).row.id
        after_seq = reports.last_seq(core.journal)
        question = deliver(recipient, source, core.settings)
        deadline = time.time() + min(timeout, _LONGEST_CLAIM)
        number = store.add_question(core.journal, inbox_id, question, after_seq, deadline)
    return question, number, inbox_id


def _wait(core: Core, mine: Inbox, inbox_id: int, number: int, timeout: float) -> Message | None:
    deadline, looked_at = time.monotonic() + timeout, None
    while True:
        if (scan := core.ingest.latest(mine)) and scan.row != looked_at:
            looked_at = scan.row
            if answer := store.answer_to(core.journal, inbox_id, number):
                return answer
            if not listing.is_team(mine.team_folder):
                raise TeamNotFoundError(f"team {mine.team!r} was deleted before an answer came")
        if (left := deadline - time.monotonic()) <= 0:
            return None
        core.step(min(left, cancel.SLICE))


aask = twin(ask)
