"""One message's story: where it is, and what would move it on."""

import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Unpack

from inboxd.api import calls
from inboxd.api.calls import twin
from inboxd.api.oneshot import after_scan, find, find_archived, id_of
from inboxd.engine.core import Core
from inboxd.engine.tasks import STUCK, Judge
from inboxd.handlers.hooks import configured_hooks
from inboxd.health.problems import BLOCKED, Problem, problems
from inboxd.journal import Message, State, Stored, bulletins, reports, seat_notes
from inboxd.journal.reports import Progress, Trace
from inboxd.journal.rows import CLOSER, Revoked
from inboxd.mailbox import remotes
from inboxd.mailbox.readers import is_known_to_steal, why_not_a_member
from inboxd.mailbox.settings import Settings, Where, resolve
from inboxd.values.address import EVERYONE
from inboxd.values.errors import NotFoundError
from inboxd.values.event import QUIET, Event, is_erased, own_id, shown_sender
from inboxd.values.lineage import id_for_export
from inboxd.values.outcome import SLOWED
from inboxd.values.protocol import WITHDRAWN, needs_verdict, state_after
from inboxd.values.steering import timing_of
from inboxd.values.subscription import Action, Selection, is_since, spoken_name
from inboxd.values.text import counted, one_line
from inboxd.values.times import format_duration, format_timestamp, parse_timestamp

_UNDER_WAY = (State.PENDING, State.RUNNING)
_DONE: dict[str, str] = {
    Action.SESSION: "The agent's model has had it.",
    Action.AGENT: "The agent has had a turn on it.",
}
_REVOKED: dict[str, str] = {
    Revoked.UNSENT: "It was unsent before any consumer had it.",
    Revoked.EXPIRED: "It expired before any consumer began on it, and counts as read.",
    Revoked.ERASED: "It was erased, too late to be unsent.",
}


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
    state: str  # unread, read, gone, archived, later, unsent, expired or erased
    explanation: str
    command: str | None
    deliveries: list[DeliveryStory]
    answer: Event | None = None  # the latest; for a request, the one that closed it


@calls.explained(message=calls.MESSAGE)
def why(message: Event | str, **where: Unpack[Where]) -> Story:
    """What has happened to a message, and what would move it on."""
    settings, prefix = resolve(where), id_of(message)
    try:
        return after_scan(settings, [EVERYONE], lambda core: _story(core, prefix))
    except NotFoundError:
        if event := find_archived(settings, prefix):
            explanation = "It was read and archived, and is older than the journal's history."
            return Story(event, None, "archived", explanation, None, [])
        raise


def _find(core: Core, prefix: str) -> Message:
    """An id that is unknown here may be that of mail which the bridge has not brought in."""
    try:
        return find(core, prefix)
    except NotFoundError as error:
        found = problems(core, reports.overview(core.journal))
        causes = (each.cause for each in _of_the_bridge(found))
        raise NotFoundError("; meanwhile, ".join([str(error), *causes])) from None


def _of_the_bridge(found: Sequence[Problem]) -> list[Problem]:
    return [each for each in found if each.kind in (remotes.FAULT_KIND, "set_aside")]


def _story(core: Core, prefix: str) -> Story:
    trace = reports.trace(core.journal, message := _find(core, prefix))
    event, teller = trace.event, _Teller(trace, core.settings)
    told = [teller.tell(each) for each in trace.progress]
    state = "gone" if message.gone_at else "read" if message.read else "unread"
    state = message.revoked or ("later" if message.not_before else state)
    error = core.faults.lasting("inbox").get(message.inbox.path)
    sentences = [_whereabouts(message, error), *_steering(message, event)]
    if onward := _onward(message, event, core.settings):
        sentences.append(onward)
    read_it = f"inboxd read {shlex.quote(str(message.inbox))}"
    command = next((each.command for each in told if each.command), None)
    task = Judge(core).one(message) if event.is_task else None
    if task:
        stands = f"{'has' if task.state in STUCK else 'is'} {task.state}"
        sentences.append(f"As a task it {stands}{f': {task.cause}' if task.cause else ''}.")
        sentences += (f"It waits for {e.id}, a task to {e.member}." for e in task.waits_for)
        command = command or (f"inboxd tasks --close {event.id}" if task.state in STUCK else None)
    if answer := trace.answer:
        did = "withdrew" if answer.type == WITHDRAWN else state_after(answer)
        sentences.append(f"{one_line(shown_sender(answer), 40)} {did} it in {answer.id}.")
    elif event.is_request and state not in ("later", *Revoked):
        sentences.append(f"It has had no {'verdict' if needs_verdict(event) else 'answer'}.")
        command = command or f"inboxd requests {shlex.quote(str(message.inbox))}"
    if message.is_unread and remotes.is_for_a_visitor(core.settings.state_dir, event):
        sentences.append("The bridge takes it to the machine that its recipient wrote from.")
    elif message.is_unread and (cause := why_not_a_member(message.inbox)):
        sentences.append(f"{cause}.")
    if not told:
        sentences.append("Nothing is subscribed to this inbox.")
    if message.is_unread and is_known_to_steal(Selection(mark_read=True), message.inbox):
        sentences.append("Claude Code runs this member, and reads the inbox itself.")
    elif state == "unread" and not command and not any(e.state in _UNDER_WAY for e in told):
        command = read_it
    is_waiting = state == "unread" or any(each.state in _UNDER_WAY for each in told)
    if is_waiting or (onward and not answer):
        found = problems(core, reports.overview(core.journal))
        own = [each for each in found if each.inbox == message.inbox and each.kind == BLOCKED]
        # Once it has gone onward, only the bridge can keep the other machine from fetching it.
        general = (
            [each for each in found if each.is_general] if is_waiting else _of_the_bridge(found)
        )
        sentences += (f"Meanwhile, {each.cause}." for each in (*own, *general))
    seen_at, explanation = format_timestamp(message.seen_at), " ".join(sentences)
    return Story(event, seen_at, state, explanation, command, told, answer)


_MARKED_BY = {CLOSER: "It was set aside when the task was closed", "ack": "It was acknowledged"}


def _whereabouts(message: Message, error: str | None) -> str:
    consumer = message.consumed_by and spoken_name(message.consumed_by)
    consumed = _MARKED_BY.get(consumer or "", consumer and f"It was consumed by {consumer}")
    if error:
        return f"Its inbox cannot be read now: {error}."
    if message.revoked:
        return _REVOKED[message.revoked]
    if message.not_before:
        left = format_duration(message.not_before - time.time())
        return f"It waits for its time, {format_timestamp(message.not_before)}, which is in {left}."
    if message.gone_at:
        subject = f"{consumed}, and" if consumed else "It"
        return f"{subject} has left its inbox; the journal has a copy."
    if message.read:
        return f"{consumed} and is marked read." if consumed else "Another program marked it read."
    if consumed:
        return f"{consumed}, but its read flag is not set yet; any consumer will set it."
    return "It is unread."


def _steering(message: Message, event: Event) -> Iterator[str]:
    if message.revoked and message.revoked != Revoked.ERASED and is_erased(event):
        yield "Its text is erased."
    if message.is_unread and event.priority == QUIET:
        yield "It is quiet, so it wakes no agent, and comes with the next turn."
    timing = timing_of(event)
    if message.is_unread and timing.expires_at and not timing.is_late(time.time()):
        left = format_duration(timing.expires_at - time.time())
        yield f"Unless it is begun, it expires in {left}."


def _onward(message: Message, event: Event, settings: Settings) -> str | None:
    """Where the story goes on, once the bridge has sent it."""
    if message.consumed_by != remotes.SUBSCRIPTION:
        return None
    if not (remote := remotes.read(settings.state_dir).of(message.inbox)):
        return None
    heard = parse_timestamp(remote.last_seen)
    since = "" if heard is None else f", last heard from {format_duration(time.time() - heard)} ago"
    name = own_id(event) or id_for_export(event, message.seq, message.seen_at)
    return (
        f"That means only that the server took it, for the machine {remote.host}{since}."
        f" There, `inboxd why {shlex.quote(name)}` tells the rest."
    )


class _Teller:
    def __init__(self, trace: Trace, settings: Settings) -> None:
        self._message, self._event, self._progress, _ = trace
        self._hooks = configured_hooks(settings)
        self._sessions = seat_notes.running_members(settings.state_dir)
        told = bulletins.described(settings.state_dir, settings.roots).get(self._message.inbox)
        self._doing = told.doing if told else None

    def tell(self, progress: Progress) -> DeliveryStory:
        message, stored, command, behind = self._message, progress.stored, None, None
        if not (row := progress.delivery):
            state, explanation = self._why_not_queued(stored)
        elif (state := row.state.value) in _UNDER_WAY:
            explanation, command, behind = self._why_waiting(progress)
        else:
            explanation = {
                "done": _DONE.get(stored.action, "The handler succeeded."),
                "dead": f"It failed for good after {counted(row.attempts, 'attempt')}.",
                "dropped": "It was given up with `inboxd drop`.",
                "skipped": self._why_skipped(),
            }[state]
            if state == "dead" and not (stored.selection.mark_read and message.consumed_by):
                command = f"inboxd retry {message.id}"
            elif state == "dead":
                command = f"inboxd drop {message.id}"
        attempts = [
            Attempt(each.number, format_timestamp(each.started_at), *each[2:])
            for each in progress.attempts
        ]
        running = progress.running
        return DeliveryStory(stored.label, running, state, explanation, command, behind, attempts)

    def _why_skipped(self) -> str:
        if revoked := self._message.revoked:
            return "It expired first." if revoked == Revoked.EXPIRED else f"It was {revoked} first."
        if self._message.consumed_by == CLOSER:
            return "The task was closed first."
        is_late = timing_of(self._event).is_late(time.time())
        if is_late and not (self._message.read or self._message.consumed_by):
            return "It expired first."
        if self._event.priority == QUIET:
            if not (self._message.read or self._message.consumed_by):
                return "It is quiet, so it goes along with the agent's next turn."
            return "It went along with another message's turn, or somebody else read it first."
        return "Somebody else read it first."

    def _why_not_queued(self, stored: Stored) -> tuple[str, str]:
        if self._message.not_before:
            return "not_taken", "Its time has not come."
        if self._message.revoked:
            return "not_taken", self._why_skipped()
        message = self._message
        if option := stored.selection.filter.objection(self._event):
            value = getattr(stored.selection.filter, option)
            shown = value if isinstance(value, str) else ", ".join(value)
            return "filtered", f"It was filtered out by {option} = {shown}."
        if is_known_to_steal(stored.selection, message.inbox):
            return "not_taken", "Claude Code runs this member, and the consumer has no force."
        if not is_since(stored.cutoff, message.dated, message.seen_at):
            return "not_taken", "It is older than the subscription's `since`."
        return "not_taken", "It was read or gone before this subscription could take it."

    def _why_waiting(self, progress: Progress) -> tuple[str, str | None, str | None]:
        """The explanation, the command that would help, and the message that is in the way."""
        stored, row = progress.stored, progress.delivery
        assert row
        message, name = self._message, shlex.quote(stored.label)
        if not stored.covers(message.inbox):
            command = f"inboxd drop {message.id} --name {name}"
            return (
                "The subscription no longer includes this inbox; watch it again to get this.",
                command,
                None,
            )
        if not progress.running:
            is_cut_short = row.state is State.RUNNING and row.attempts
            died = "Its process died during an attempt. " if is_cut_short else ""
            if stored.action == Action.SESSION and str(message.inbox) in self._sessions:
                return f"{died}The agent runs, but inboxd's MCP server in it does not.", None, None
            if stored.action == Action.SESSION:
                member = shlex.quote(str(message.inbox))
                again = f"Resume its agent, as with `inboxd launch AGENT --as {member} --resume`"
                return f"{died}The agent is not running. {again}.", None, None
            explanation = (
                f"{died}The subscription is not running. Start it again, or give it up with"
                f" `inboxd drop --name {name}`."
            )
            return explanation, "inboxd run" if stored.name in self._hooks else None, None
        if row.state is State.RUNNING and not row.attempts:
            return "It is reserved, and its handler comes to it within a moment.", None, None
        if row.state is State.RUNNING and row.note == SLOWED:
            return f"It is {SLOWED}.", f"inboxd retry {message.id}", None
        if row.state is State.RUNNING:
            progress_note = f": {note}" if (note := row.note or self._doing) else ""
            return f"Attempt {row.attempts} is running{progress_note}.", None, None
        for other in self._progress if stored.selection.mark_read else ():
            if other.delivery and other.delivery.claimed and other is not progress:
                return f"{spoken_name(other.stored.label)} has claimed it.", None, None
        if ahead := progress.ahead:
            first = ahead.first_id
            failing = ahead.first.state is State.PENDING and ahead.first.attempts
            doing = "is waiting to be retried" if failing else f"is {ahead.first.state}"
            explanation = (
                f"It waits behind {counted(ahead.number, 'message')}; the first, {first}, {doing}."
            )
            return explanation, f"inboxd {'drop' if failing else 'why'} {first}", first
        if row.note:
            return f"It is held, using up no attempts: {row.note}.", None, None
        if (left := row.due_at - time.time()) > 0:
            explanation = f"Attempt {row.attempts + 1} is due in {format_duration(left + 1)}."
            return explanation, f"inboxd retry {message.id}", None
        return "It is next, once a handler is free.", None, None


awhy = twin(why)
