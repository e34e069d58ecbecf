"""One message's story: where it is, and what would move it on."""

import shlex
import time
from dataclasses import dataclass
from typing import Unpack

from inboxd.api.oneshot import find, find_archived, id_of, in_session
from inboxd.api.twins import twin
from inboxd.engine.journal import deliveries, messages, owners, subscriptions
from inboxd.engine.journal.database import Database
from inboxd.engine.journal.messages import Message
from inboxd.engine.journal.subscriptions import Stored
from inboxd.engine.session import Session
from inboxd.handlers.hooks import hook_names
from inboxd.mailbox import roster
from inboxd.mailbox.settings import Settings, Where, resolve
from inboxd.values.address import EVERYONE
from inboxd.values.errors import FileError, NotFoundError
from inboxd.values.event import Event, inbox_of
from inboxd.values.text import counted
from inboxd.values.times import format_duration, format_timestamp

_UNDER_WAY = ("pending", "running")


@dataclass(frozen=True)
class Attempt:
    number: int
    started_at: str
    duration: float | None  # None if the process died
    outcome: str
    exit_status: int | None
    reason: str
    output: str


@dataclass(frozen=True)
class DeliveryStory:
    subscription: str
    running: bool
    state: str  # pending, running, done, dead, dropped, skipped, filtered or not_taken
    explanation: str
    command: str | None
    behind: str | None  # the id of the message that it waits behind
    attempts: list[Attempt]


@dataclass(frozen=True)
class Story:
    event: Event
    seen_at: str | None
    state: str  # unread, read, gone or archived
    explanation: str
    command: str | None
    deliveries: list[DeliveryStory]


def why(message: Event | str, **where: Unpack[Where]) -> Story:
    """What has happened to a message, given as an event, an id or a unique prefix."""
    settings, prefix = resolve(where), id_of(message)
    try:
        return in_session(settings, [EVERYONE], lambda session: _story(session, prefix))
    except NotFoundError:
        if event := find_archived(settings, prefix):
            explanation = "It was read and archived, and is older than the journal's history."
            return Story(event, None, "archived", explanation, None, [])
        raise


def _story(session: Session, prefix: str) -> Story:
    message = find(session, prefix)
    with session.journal.transaction() as db:
        deliveries.skip_moot(db)
        event = messages.event_of(db, message)
        teller = _Teller(db, message, event, session.settings)
        told = teller.tell_all()
    state = "gone" if message.gone_at else "read" if message.read else "unread"
    sentences = [_whereabouts(message, session.faults.causes("inbox").get(message.inbox.path))]
    read_it = f"inboxd read {shlex.quote(str(message.inbox))}"
    command = next((each.command for each in told if each.command), None)
    if not told:
        sentences.append("Nothing is subscribed to this inbox.")
    if message.is_unread and _is_run_by_claude(event):
        sentences.append("Claude Code runs this member, and reads the inbox itself.")
    elif state == "unread" and not command and not any(e.state in _UNDER_WAY for e in told):
        command = read_it
    return Story(
        event, format_timestamp(message.seen_at), state, " ".join(sentences), command, told
    )


def _is_run_by_claude(event: Event) -> bool:
    try:
        return roster.is_run_by_claude(inbox_of(event))
    except FileError:
        return False


def _whereabouts(message: Message, error: str | None) -> str:
    consumed = f"It was consumed by {message.consumed_by}" if message.consumed_by else ""
    if error:
        return f"Its inbox cannot be read now: {error}."
    if message.gone_at:
        subject = f"{consumed}, and" if consumed else "It"
        return f"{subject} has left its inbox; the journal has a copy."
    if message.read:
        return f"{consumed} and is marked read." if consumed else "Another program marked it read."
    if consumed:
        return f"{consumed}, but its read flag is not set yet; any consumer will set it."
    return "It is unread."


class _Teller:
    def __init__(self, db: Database, message: Message, event: Event, settings: Settings) -> None:
        state_dir, self._hooks = settings.state_dir, hook_names(settings)
        self._db, self._message, self._event = db, message, event
        self._stored = {each.id: each for each in subscriptions.stored(db)}
        self._running = {i: owners.is_alive(state_dir, s.owner) for i, s in self._stored.items()}
        self._rows = {row.subscription: row for row in deliveries.of_message(db, message.seq)}

    def tell_all(self) -> list[DeliveryStory]:
        return [
            self._tell(each)
            for each in self._stored.values()
            if each.id in self._rows or (each.active and each.covers(self._message.inbox))
        ]

    def _tell(self, stored: Stored) -> DeliveryStory:
        message, command, behind = self._message, None, None
        if not (row := self._rows.get(stored.id)):
            state, explanation = self._why_not_queued(stored)
        elif (state := row.state) in _UNDER_WAY:
            explanation, command, behind = self._why_waiting(stored, row)
        else:
            explanation = {
                "done": "The handler succeeded.",
                "dead": f"It failed for good after {counted(row.attempts, 'attempt')}.",
                "dropped": "It was given up with `inboxd drop`.",
                "skipped": "Somebody else read it first.",
            }[state]
            if state == "dead" and not (stored.selection.mark_read and message.consumed_by):
                command = f"inboxd retry {message.id}"
            elif state == "dead":
                command = f"inboxd drop {message.id}"
        attempts = [
            Attempt(each.number, format_timestamp(each.started_at), *each[2:])
            for each in deliveries.attempts_of(self._db, message.seq, stored.id)
        ]
        running = self._running[stored.id]
        return DeliveryStory(stored.label, running, state, explanation, command, behind, attempts)

    def _why_not_queued(self, stored: Stored) -> tuple[str, str]:
        message = self._message
        if option := stored.selection.filter.objection(self._event):
            value = getattr(stored.selection.filter, option)
            shown = value if isinstance(value, str) else ", ".join(value)
            return "filtered", f"It was filtered out by {option} = {shown}."
        if stored.would_steal(message.inbox):
            return "not_taken", "Claude Code runs this member, and the consumer has no force."
        if min(message.dated, message.seen_at) < stored.cutoff:
            return "not_taken", "It is older than the subscription's `since`."
        return "not_taken", "It was read or gone before this subscription could take it."

    def _why_waiting(
        self, stored: Stored, row: deliveries.Row
    ) -> tuple[str, str | None, str | None]:
        """The explanation, the command that would help, and the message that is in the way."""
        message, name = self._message, shlex.quote(stored.label)
        if not stored.covers(message.inbox):
            command = f"inboxd drop {message.id} --name {name}"
            return "The subscription no longer includes this inbox.", command, None
        if not self._running[stored.id]:
            died = "Its process died during an attempt. " if row.state == "running" else ""
            explanation = (
                f"{died}The subscription is not running. Start it again, or give it up with"
                f" `inboxd drop --name {name}`."
            )
            return explanation, "inboxd run" if stored.name in self._hooks else None, None
        if row.state == "running":
            return f"Attempt {row.attempts} is running.", None, None
        for other in self._rows.values():
            if stored.selection.mark_read and other.claimed and other is not row:
                return f"{self._stored[other.subscription].label} has claimed it.", None, None
        if ahead := deliveries.ahead_of(self._db, message.seq, stored.id, message.inbox_id):
            first = messages.by_seq(self._db, ahead[0].seq).id
            failing = ahead[0].state == "pending" and ahead[0].attempts
            doing = "is waiting to be retried" if failing else f"is {ahead[0].state}"
            explanation = (
                f"It waits behind {counted(len(ahead), 'message')}; the first, {first}, {doing}."
            )
            return explanation, f"inboxd {'drop' if failing else 'why'} {first}", first
        if row.note:
            return f"It is held, using up no attempts: {row.note}.", None, None
        if (left := row.due_at - time.time()) > 0:
            explanation = f"Attempt {row.attempts + 1} is due in {format_duration(left + 1)}."
            return explanation, f"inboxd retry {message.id}", None
        return "It is next, once a handler is free and the rate limit allows.", None, None


awhy = twin(why)
