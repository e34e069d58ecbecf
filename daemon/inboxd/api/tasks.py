"""Listing tasks, and giving one up."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, Unpack

from inboxd.api import calls
from inboxd.api.calls import mail_settings, twin
from inboxd.api.oneshot import after_scan, find, id_of, parse_addresses, warn_if_incomplete
from inboxd.engine.core import Core
from inboxd.engine.tasks import (
    UNDER_WAY,
    Judge,
    TaskState,
    Verdict,
    tell_of_its_removal,
    tell_sender,
    word_on,
)
from inboxd.journal import reports, store
from inboxd.journal.reports import TaskRecord
from inboxd.journal.rows import CLOSER
from inboxd.mailbox import listing, lookup, speakers
from inboxd.mailbox.sending import compose, inbox_of_sender, post
from inboxd.mailbox.settings import Settings, Where, resolve
from inboxd.values import options
from inboxd.values.address import EVERYONE, Scope
from inboxd.values.errors import NotFoundError, RefusedError, UsageError
from inboxd.values.event import PRIORITY, QUIET, Event, inbox_of, protocol_fields, senders_inbox
from inboxd.values.protocol import HANDLED, WITHDRAWN
from inboxd.values.subscription import Action
from inboxd.values.times import format_timestamp, moment_of, parse_since


@dataclass(frozen=True, slots=True)
class Task(Event):
    """A task or an `ask`. `reply` takes it like any event."""

    state: str = "waiting"  # or working, stalled, done, failed or cancelled
    cause: str | None = None  # why it has no answer
    parent: str | None = None  # the id of the task that it was handed out for
    answer: Event | None = None
    progress: Event | None = None  # the latest
    last_words: str | None = None  # of the turn after which it stalled
    ended_at: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, in which `sender` is `from`."""
        keys = Event.to_dict(self)
        return {k: v.to_dict() if isinstance(v, Event) else v for k, v in keys.items()}


def describe(standing: Verdict) -> Task:
    record, closer = standing.record, standing.record.closer
    is_answered = (
        closer and closer.id != record.event.id and closer.type not in (WITHDRAWN, HANDLED)
    )
    words = record.notice and standing.cause and protocol_fields(record.notice).get("last_words")
    return Task(
        **{each.name: getattr(record.event, each.name) for each in fields(Event)},
        state=standing.state.value, cause=standing.cause, parent=record.parent,
        answer=closer if is_answered else None, progress=record.progress,
        last_words=words if words and isinstance(words, str) else None,
        ended_at=format_timestamp(record.closed_at) if record.closed_at else None,
    )  # fmt: skip


@calls.explained(
    addresses=f"Their members or their senders. {calls.ADDRESSES}",
    all="Those that are done or cancelled too.",
    since="Those that were done or cancelled since then too: 2h, yesterday or 14:30.",
)
def tasks(
    *addresses: str, all: bool = False, since: str | float | None = None, **where: Unpack[Where]
) -> list[Task]:
    """The tasks and asks that are open, stalled or failed, oldest first."""
    settings = resolve(where)
    named = parse_addresses(settings, addresses)
    span, cutoff = options.parse_option("since", since, parse_since), None
    if all or since is not None:
        cutoff = 0 if all or span is None else moment_of(span, time.time())

    def work(core: Core) -> list[Task]:
        warn_if_incomplete(core)
        found = tasks_in(core, core.scope_of(named), reports.tasks(core.journal, cutoff))
        for address in () if found else named:
            lookup.require_exists(settings.roots, address)
        return found

    # A task's answer and its children may be in any team.
    return after_scan(settings, [EVERYONE], work)


atasks = twin(tasks)


def tasks_in(core: Core, scope: Scope, records: Sequence[TaskRecord]) -> list[Task]:
    """One whose team has gone, and whose sender's too, concerns nobody any more."""

    def is_wanted(record: TaskRecord) -> bool:
        ends = inbox_of(record.event), senders_inbox(record.event)
        is_live = record.closer or any(listing.is_team(each.team_folder) for each in ends)
        return bool(is_live) and any(map(scope.covers, ends))

    return [describe(each) for each in Judge(core).all_of(records) if is_wanted(each.record)]


@calls.explained(mail=f"The tasks. {calls.MESSAGE}")
def close_tasks(*mail: Event | str, **where: Unpack[Where]) -> list[Task]:
    """Give tasks up, in their senders' names. If one is refused, none is closed.

    One that its member has not had is unsent. A member that is at work on one is told, quietly.
    """
    if not mail:
        raise UsageError("say which tasks to close, by their ids")

    def work(core: Core) -> list[Task]:
        found = {each.record.message.id: each for each in (_closable(core, e) for e in mail)}
        for each in found.values():
            if each.state is not TaskState.CANCELLED:
                _close(core, each)
                tell_of_its_removal(core, each.record.message)
        closed = (Judge(core).one(each.record.message) for each in found.values())
        return [describe(each) for each in closed if each]

    with mail_settings(where, by_id=True) as settings:
        return after_scan(settings, [EVERYONE], work)


aclose_tasks = twin(close_tasks)


def _closable(core: Core, name: Event | str) -> Verdict:
    message = find(core, id_of(name))
    if not (standing := Judge(core).one(message)):
        raise UsageError(f"{message.id} is no task, so there is nothing to close")
    speakers.require_may_close(senders_inbox(event := standing.record.event), inbox_of(event))
    if standing.state is TaskState.DONE:
        raise RefusedError(f"{message.id} is done already")
    return standing


def _close(core: Core, standing: Verdict) -> None:
    record, settings = standing.record, core.settings
    task, to = record.event, record.message.inbox
    is_there = not Judge(core).has_gone(to)
    may_be_unseen = is_there and not (record.message.revoked or record.progress)
    if may_be_unseen and not core.unsend(record.message).consumers:
        return
    if record.failure:
        with suppress(NotFoundError):  # it has been dropped already
            store.drop(core.journal, [record.message], None)
    if is_there and record.message.is_unread:  # or it would be given to its member again
        core.consume([record.message], CLOSER)
    # The withdrawal is the record of the closing, so it is written even if nobody need read it.
    is_news = is_there and (standing.state in UNDER_WAY or record.has_crossed)
    to = to if is_there else inbox_of_sender(task, settings)
    text = f"{task.sender} has closed this task: stop work on it, and send no answer."
    keys = word_on(task, to, WITHDRAWN, text, {}) | {PRIORITY: QUIET}
    post(to, compose(senders_inbox(task).member, keys, settings.limits, read=not is_news), settings)
    core.record(to)
    core.finish_flags(waits_for={to})  # the journal may have found that nobody need read it


def owed_by(member: str, settings: Settings) -> list[Verdict]:
    """The tasks and asks that an agent has had, and whose senders still count on it."""

    def is_owed(each: Verdict) -> bool:
        record = each.record
        is_counted_on = not (record.notice or record.closer or record.failure)
        is_its = record.event.address == member and record.holder in (Action.SESSION, Action.AGENT)
        return is_counted_on and is_its

    return after_scan(
        settings, [EVERYONE], lambda core: [*filter(is_owed, Judge(core).in_motion())]
    )


def report_stall(task: TaskRecord, cause: str, last_words: str, settings: Settings) -> None:
    with suppress(NotFoundError):  # its sender has gone
        after_scan(settings, (), lambda core: tell_sender(core, task, cause, last_words))
