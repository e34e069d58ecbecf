"""How each task stands, and telling its sender when it has stalled or failed.

No state is stored. It follows from the mail, in which `task_unanswered` is the one record that a
sender has been told. So any process can tell, a kill repeats nothing, and the bridge carries it.
"""

import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from enum import StrEnum
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from inboxd.engine.core import Core
from inboxd.journal import Message, bulletins, locks, reports, seat_notes, store
from inboxd.journal.reports import TaskRecord
from inboxd.journal.rows import Revoked
from inboxd.mailbox import doorbell, inbox as inbox_file, remotes, speakers
from inboxd.mailbox.readers import has_gone
from inboxd.mailbox.roster import read_settled_roster
from inboxd.mailbox.sending import compose, has_arrived, inbox_of_sender
from inboxd.mailbox.settings import Settings
from inboxd.values.address import Inbox
from inboxd.values.entry import Entry
from inboxd.values.errors import InboxdError, NotFoundError
from inboxd.values.event import (
    FROM_TEAM,
    OWN_ID,
    PRIORITY,
    QUIET,
    Event,
    for_reply_to,
    inbox_of,
    other_team_of,
    own_id,
    protocol_fields,
    senders_inbox,
)
from inboxd.values.protocol import HANDLED, UNANSWERED, WITHDRAWN, Dialect, protocol_entry
from inboxd.values.subscription import Action
from inboxd.values.text import one_line
from inboxd.values.times import format_timestamp

TELL_EVERY = 2.0
WENT_IDLE = "its agent went idle with no answer"
_ENDED = "its agent ended with no answer"
_LEFT = "has left the team"
_MOST_WORDS = 2000  # characters, from the end of a turn's last words


class TaskState(StrEnum):
    WAITING = "waiting"
    WORKING = "working"
    STALLED = "stalled"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


UNDER_WAY = (TaskState.WAITING, TaskState.WORKING)
STUCK = (TaskState.STALLED, TaskState.FAILED)


class Verdict(NamedTuple):
    record: TaskRecord
    state: TaskState
    cause: str | None = None
    waits_for: Sequence[Event] = ()  # its children that are under way

    @property
    def is_untold(self) -> bool:
        notice = self.record.notice
        is_told = notice is not None and _state_in(notice) in (self.state, TaskState.FAILED)
        is_ours = self.record.event.is_task and not self.record.has_crossed
        return self.state in STUCK and is_ours and not is_told


def _state_in(notice: Event) -> TaskState:
    has_failed = protocol_fields(notice).get("state") == TaskState.FAILED
    return TaskState.FAILED if has_failed else TaskState.STALLED


class Judge:
    """For one look at the tasks, since it remembers what it has learnt of their members."""

    def __init__(self, core: Core) -> None:
        self._journal, self._state_dir = core.journal, core.settings.state_dir
        self._roots = core.settings.roots
        self._is_consumed = cache(partial(reports.is_consumed, core.journal))
        self.has_gone = cache(lambda inbox: has_gone(inbox) and not self._is_consumed(inbox))

    def all_of(self, records: Sequence[TaskRecord]) -> list[Verdict]:
        """`records` are oldest first, and so each child comes after its parent."""
        judged, children = [], dict[str | None, list[Event]]()
        for record in reversed(records):
            waits_for = children.get(record.message.id, [])
            judged.append(Verdict(record, *self._state_of(record, bool(waits_for)), waits_for))
            if judged[-1].state in UNDER_WAY:
                children.setdefault(record.parent, []).append(record.event)
        return judged[::-1]

    def in_motion(self) -> list[Verdict]:
        gone = list(filter(self.has_gone, reports.inboxes_with_tasks(self._journal)))
        return self.all_of(reports.tasks_in_motion(self._journal, gone))

    def one(self, message: Message) -> Verdict | None:
        """None if it is neither a task nor an `ask`."""
        if not (record := reports.task_at(self._journal, message)):
            return None
        others = self.in_motion() if record.holder in (Action.SESSION, Action.AGENT) else []
        same = (each for each in others if each.record.message.seq == record.message.seq)
        return next(same, None) or self.all_of([record])[0]

    def _state_of(self, record: TaskRecord, has_children: bool) -> tuple[TaskState, str | None]:
        message, notice = record.message, record.notice
        if record.closer and record.closer.type != WITHDRAWN:
            return TaskState.DONE, None
        if record.closer or message.revoked in (Revoked.UNSENT, Revoked.ERASED):
            return TaskState.CANCELLED, f"it was {'closed' if record.closer else message.revoked}"
        # The member's own machine knows best, so its word stands even when that member has left.
        if not (notice and record.has_crossed) and (cause := self._failure_of(record)):
            return TaskState.FAILED, cause
        if notice:
            cause = one_line(str(protocol_fields(notice).get("cause", "")), 300)
            # A worker in a container has a journal of its own, so only its word shows a failure.
            is_anothers = record.holder is None and not (record.is_queued or cause.endswith(_LEFT))
            if record.has_crossed or is_anothers or _state_in(notice) is TaskState.STALLED:
                return _state_in(notice), cause
        if record.has_crossed:
            return self._state_afar(record), None
        if record.holder is None:  # its member may have peeked at it
            return TaskState.WORKING if record.progress else TaskState.WAITING, None
        if cause := self._stall_of(record, has_children):
            return TaskState.STALLED, cause
        is_left = not (record.is_settled or self._is_consumed(message.inbox))
        return TaskState.WAITING if is_left else TaskState.WORKING, None

    def _failure_of(self, record: TaskRecord) -> str | None:
        if record.message.revoked == Revoked.EXPIRED:
            return "it expired unread"
        # A session that has had it may be resumed, and is a member again then.
        if record.holder != Action.SESSION and self.has_gone(record.message.inbox):
            return f"{record.event.member} {_LEFT}"
        return record.failure

    def _stall_of(self, record: TaskRecord, has_children: bool) -> str | None:
        """A session that is idle is left to its host, which reminds it first."""
        inbox = record.message.inbox
        if record.holder == Action.SESSION:
            is_running = self._is_consumed(inbox) or str(inbox) in self._sessions
            return None if is_running else _ENDED
        # An agent in a container has a journal of its own, so here only the flag shows its work.
        if not record.holder and bulletins.is_shared(inbox.root) and speakers.is_agent(inbox):
            return None if inbox in self._described or self._is_consumed(inbox) else _ENDED
        if record.holder == Action.AGENT and record.is_settled and not has_children:
            return None if reports.messages_owed(self._journal, inbox)[0] else WENT_IDLE
        return None

    def _state_afar(self, record: TaskRecord) -> TaskState:
        """Its machine sends no word that it has been had, so its member's state stands in."""
        inbox = record.message.inbox
        told = self._described.get(inbox)
        is_at_work = told and (told.state == "busy" or told.reason == "dialog")
        is_had = record.progress or is_at_work or speakers.is_person(inbox)
        return TaskState.WORKING if is_had else TaskState.WAITING

    @cached_property
    def _sessions(self) -> set[str]:
        return seat_notes.running_members(self._state_dir)

    @cached_property
    def _described(self) -> dict[Inbox, bulletins.MemberState]:
        return bulletins.described(self._state_dir, self._roots)


def tell_senders(core: Core) -> bool:
    """Of each task in our roots that has stalled or failed. Returns whether to look again soon."""
    may_have_tasks = True
    with suppress(InboxdError):  # `status` shows what is wrong with the journal
        record_new_tasks(core)
        may_have_tasks = bool(reports.inboxes_with_tasks(core.journal))
        for each in Judge(core).in_motion() if may_have_tasks else ():
            if each.is_untold and each.record.event.root in core.settings.roots:
                with suppress(InboxdError):  # one sender's inbox must not hold up the others
                    tell_sender(core, each.record)
        if remotes.SUBSCRIPTION in core.labels:
            _report_the_handled(core)
            return True  # a task from afar can come and be handled between two looks
    return may_have_tasks


def record_new_tasks(core: Core) -> None:
    state_dir = core.settings.state_dir
    for inbox in doorbell.take_cards(state_dir, core.settings.roots):
        with suppress(InboxdError), ExitStack() as unless_recorded:
            unless_recorded.callback(doorbell.leave_card, state_dir, inbox)
            core.record(inbox)
            unless_recorded.pop_all()
            store.keep_time(core.journal)  # it may have expired already


def unanswered(task: Event, state: TaskState, cause: str | None) -> tuple[str, dict[str, Any]]:
    """The text and the payload of a `task_unanswered`."""
    return f"Your task to {task.member} has {state}: {cause}.", {"state": state, "cause": cause}


def tell_sender(core: Core, task: TaskRecord, stall: str | None = None, words: str = "") -> None:
    """Unless it was answered or told of meanwhile. A host gives the `stall` that it has seen."""
    judge, settings, event = Judge(core), core.settings, task.event
    if judge.has_gone(sender := inbox_of_sender(event, settings)):
        return
    with locks.for_writing_to(settings.state_dir, sender):
        core.record(sender)
        now = judge.one(task.message)
        if now and stall and now.state is TaskState.WORKING and not now.waits_for:
            now = now._replace(state=TaskState.STALLED, cause=stall)
        if not (now and now.is_untold):
            return
        text, payload = unanswered(event, now.state, now.cause)
        payload |= {"last_words": words[-_MOST_WORDS:]} if words else {}
        keys = word_on(event, sender, UNANSWERED, text, payload, now.record.notices)
        inbox_file.append(sender, [compose(event.member, keys, settings.limits)], settings)
        core.record(sender)  # before its reader can remove it


def tell_of_its_removal(core: Core, message: Message) -> None:
    """A sender on another machine cannot see that its task was closed or unsent on this one."""
    settings, now = core.settings, Judge(core).one(message)
    if not (now and now.state is TaskState.CANCELLED and _from_afar([now.record], settings)):
        return
    event = now.record.event
    cause = f"{now.cause} on the machine of {event.member}"
    text, payload = unanswered(event, TaskState.FAILED, cause)
    with suppress(NotFoundError):
        sender = inbox_of_sender(event, settings)
        keys = word_on(event, sender, UNANSWERED, text, payload, -1)
        if not has_arrived(sender, keys[OWN_ID], settings):
            inbox_file.append(sender, [compose(event.member, keys, settings.limits)], settings)


def _from_afar(tasks: Sequence[TaskRecord], settings: Settings) -> list[TaskRecord]:
    """Those whose senders are on other machines."""
    far = remotes.read(settings.state_dir)
    visitors = {str(each) for each in remotes.read_visitors(settings.state_dir)}
    return [
        each
        for each in tasks
        if far.of(senders_inbox(each.event)) or each.event.sender_address in visitors
    ]


def word_on(
    task: Event, to: Inbox, type_: str, text: str, payload: dict[str, Any], number: int = 0
) -> Entry:
    """The keys of a protocol message that names the task. Its id is the same in every process."""
    name = own_id(task) or task.id
    its_id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{name} {type_} {number}"))
    dialect = read_settled_roster(to.team_folder).dialect
    dialect = Dialect.CLAUDE_CODE if dialect is Dialect.QWEN_CODE else dialect  # it has a payload
    is_to_its_member = to == inbox_of(task)
    author = senders_inbox(task) if is_to_its_member else inbox_of(task)
    envelope = {
        "requestId": name,
        "from": author.member,
        "timestamp": format_timestamp(time.time()),
    }
    ours = {OWN_ID: its_id, FROM_TEAM: author.team if other_team_of(task) else None}
    return protocol_entry(dialect, type_, text, payload, envelope) | for_reply_to(task) | ours


def _report_the_handled(core: Core) -> None:
    """A sender on another machine cannot see that a handler here has ended its task."""
    settings = core.settings
    while handled := reports.unreported_tasks(core.journal):
        for each in _from_afar(handled, settings):
            with suppress(NotFoundError):
                _report_if_silent(core, each, settings)
        store.note_reported(core.journal, [each.message.seq for each in handled])


def _report_if_silent(core: Core, task: TaskRecord, settings: Settings) -> None:
    core.record(sender := inbox_of_sender(event := task.event, settings))
    now = reports.task_at(core.journal, task.message)
    if now and now.closer and now.closer.id == event.id:
        text = f"{event.member} has handled your task, and gave no answer."
        keys = word_on(event, sender, HANDLED, text, {}) | {PRIORITY: QUIET}
        inbox_file.append(sender, [compose(event.member, keys, settings.limits)], settings)
