"""Asking: send a question, and wait for its answer."""

import time
from contextlib import suppress
from typing import Unpack

from inboxd.api.reading import consume
from inboxd.api.sending import identity
from inboxd.api.twins import twin
from inboxd.engine.journal import inboxes, messages, questions
from inboxd.engine.journal.database import exclusively
from inboxd.engine.journal.messages import Message
from inboxd.engine.journal.reconcile import last_seq
from inboxd.engine.session import Session
from inboxd.mailbox import inbox as inbox_file
from inboxd.mailbox import lookup, roster
from inboxd.mailbox.files import when_settled
from inboxd.mailbox.sending import compose, post
from inboxd.mailbox.settings import Where, resolve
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
from inboxd.values.times import parse_duration


def ask(
    address: str,
    text: str,
    *,
    sender: str | None = None,
    timeout: float = 60,
    **where: Unpack[Where],
) -> Event:
    """Send `text` and return the answer, or raise TimedOutError.

    The answer is the message whose `reply_to` names the question, which is marked read; or else
    that member's next plain message that answers nothing else, which is not.
    """
    settings, (name, team) = resolve(where), identity(sender)
    timeout = options.parse_options({"timeout": timeout}, {"timeout": parse_duration})["timeout"]
    parsed = Address.parse(address, team)
    recipient, *others = lookup.find_recipients(settings.roots, parsed, name)
    if others or (parsed.is_glob and str(recipient) != str(parsed)):
        raise UsageError(f"ask one member, not {address!r}")
    source = compose(name, {"text": text, "ask": True}, settings.limits)
    try:
        mine = lookup.find_member(recipient.root, recipient.team, name)
    except NotFoundError:
        mine = recipient._replace(member=require_our_name(name))
    inbox_file.create(mine, settings.limits)
    with Session(settings, scope=[Address(mine.member, mine.team)], watch=True) as session:
        session.start()
        question, number, inbox_id = _put(session, mine, recipient, source, timeout)
        try:
            answer = _wait(session, mine, inbox_id, number, timeout)
        finally:
            cancel.defer()
            with suppress(FileError), session.journal.transaction() as db:
                questions.withdraw(db, number)
        if not answer:
            raise TimedOutError(
                f"no answer from {recipient} in {timeout:g} s; `inboxd why {question.id}` says"
                " what became of the question"
            )
        with session.journal.transaction(write=False) as db:
            event = messages.event_of(db, answer)
        with suppress(FileError):  # the answer matters more than its flag
            if event.extra.get("reply_to") and not roster.is_run_by_claude(mine):
                consume(session, [answer], "ask")
        return event


def _put(
    session: Session, mine: Inbox, recipient: Inbox, source: bytes, timeout: float
) -> tuple[Event, int, int]:
    """Send the question. Under a lock, so that the journal numbers questions as they are sent."""
    with exclusively(f"{session.journal.folder}/ask-{message_id(recipient, b'')[:2]}.lock"):
        inbox_id = when_settled(lambda: session.scanner.scan(mine)).inbox_id
        with session.journal.transaction(write=False) as db:
            after_seq = last_seq(db)
        question = post(recipient, source, session.settings.limits)
        with session.journal.transaction() as db:
            number = questions.add(db, inbox_id, question, after_seq, time.time() + timeout)
    return question, number, inbox_id


def _wait(
    session: Session, mine: Inbox, inbox_id: int, number: int, timeout: float
) -> Message | None:
    deadline, looked_at = time.monotonic() + timeout, None
    while True:
        with session.journal.transaction(write=False) as db:
            row = inboxes.find(db, mine)
        if row != looked_at:
            looked_at = row
            with session.journal.transaction() as db:
                if answer := questions.answer_to(db, inbox_id, number):
                    return answer
            if not lookup.is_team(mine.team_folder):
                raise TeamNotFoundError(f"team {mine.team!r} was deleted before an answer came")
        if (left := deadline - time.monotonic()) <= 0:
            return None
        session.step(min(left, cancel.SLICE))


aask = twin(ask)
