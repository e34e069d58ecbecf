"""Reading an inbox once, and acknowledging what was only peeked at."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Unpack

from inboxd.api.oneshot import find, id_of, in_session
from inboxd.api.twins import twin
from inboxd.engine import log
from inboxd.engine.journal import inboxes, messages
from inboxd.engine.queue import Queue
from inboxd.engine.session import Session
from inboxd.mailbox import lookup, roster
from inboxd.mailbox.settings import Settings, Where, resolve
from inboxd.values import cancel, options
from inboxd.values.address import Address
from inboxd.values.errors import FileError, UsageError
from inboxd.values.event import Event
from inboxd.values.outcome import DONE
from inboxd.values.subscription import FilterOptions, Subscription, make_subscription
from inboxd.values.times import parse_duration


class FilterAndWhere(FilterOptions, Where, total=False):
    pass


def split_where(given: Any) -> tuple[Where, dict[str, Any]]:
    where: Any = {key: value for key, value in given.items() if key in Where.__annotations__}
    return where, {key: value for key, value in given.items() if key not in where}


@dataclass(frozen=True)
class Reading:
    """One look at an inbox. The command line prints as it goes, and Python takes all at once."""

    settings: Settings
    subscription: Subscription
    all: bool
    wait: float | None

    @classmethod
    def of(
        cls, address: str | None, peek: bool, all: bool, force: bool, wait: object, given: Any
    ) -> "Reading":
        where, filters = split_where(given)
        settings, me = resolve(where), os.environ.get("INBOXD_AS", "")
        if not address and "@" not in me and not peek:
            raise UsageError("say which inbox to read: give member@team, or set INBOXD_AS to it")
        team = me.rpartition("@")[2] if "@" in me else None
        parsed = Address.parse(address or (me if team else "*@*"), team)
        seconds = options.parse_options({"wait": wait}, {"wait": parse_duration}).get("wait")
        # Claude Code makes an inbox with its first message, so a waiter may be early.
        if seconds is None:
            lookup.require_exists(settings.roots, parsed)
        terms = {"inboxes": str(parsed), "mark_read": not peek, "force": force, "rate_limit": 0}
        return cls(settings, make_subscription("read", filters | terms), all, seconds)

    def run(self, hand_over: Callable[[Event], None], at_once: float) -> tuple[int, list[str]]:
        """Returns how many messages were handed over, and what went wrong beside that.

        If `hand_over` raises, that message and those after it stay unread.
        """
        with Session(self.settings, watch=bool(self.wait)) as session:
            session.start([self.subscription])
            queue, deadline = session.queues[0], time.monotonic() + (self.wait or 0)
            everything = self._everything(session, queue) if self.all else {}
            count = self._drain(session, queue, everything, hand_over, at_once)
            while not count and (left := deadline - time.monotonic()) > 0:
                session.step(min(left, cancel.SLICE))
                if queue.is_woken or not queue.seconds_to_wait():
                    count = self._drain(session, queue, {}, hand_over, at_once)
            session.finish_flags()
            return count, session.unreadable() + session.unflagged()

    def _everything(self, session: Session, queue: Queue) -> dict[int, Event]:
        """Every matching message in the files, read or not, by row."""
        assert queue.stored
        with session.journal.transaction(write=False) as db:
            events = {
                message.seq: messages.event_of(db, message)
                for inbox, inbox_id in inboxes.known(db).items()
                if queue.stored.covers(inbox)
                for message in messages.in_file(db, inbox_id)
                if min(message.dated, message.seen_at) >= queue.stored.cutoff
            }
        filter_ = self.subscription.filter
        return {seq: event for seq, event in events.items() if not filter_.objection(event)}

    def _drain(
        self,
        session: Session,
        queue: Queue,
        everything: dict[int, Event],
        hand_over: Callable[[Event], None],
        at_once: float,
    ) -> int:
        count = len(everything)
        for event in everything.values():
            hand_over(event)
        while taken := queue.advance(at_once):
            cancel.checkpoint()
            cancel.defer()
            for delivery in taken:
                if delivery.seq not in everything:
                    hand_over(delivery.event)
                    count += 1
                queue.end(delivery, DONE)
            session.flagger.write_due(session.scanner)
        return count


def read(
    address: str | None = None,
    *,
    peek: bool = False,
    all: bool = False,
    force: bool = False,
    wait: float | None = None,
    **given: Unpack[FilterAndWhere],
) -> list[Event]:
    """Take an inbox's unread mail and mark it read; returning it counts as handling it.

    `peek` marks nothing, `all` adds what is read already, and `wait` waits that many seconds
    for some mail before returning none. To lose nothing in a crash, use `listen`.
    """
    events: list[Event] = []
    _, problems = Reading.of(address, peek, all, force, wait, given).run(events.append, math.inf)
    if problems and not events:
        raise FileError(problems[0])
    for problem in problems:  # raising would lose the mail that was consumed
        log.warning("read_incomplete", cause=problem)
    return events


def ack(*mail: Event | str, force: bool = False, **where: Unpack[Where]) -> None:
    """Mark messages read, given as events or ids. If one is refused, none is marked."""

    def work(session: Session) -> None:
        found = [find(session, id_of(message)) for message in mail]
        for inbox in () if force else {message.inbox for message in found}:
            roster.refuse_to_steal(inbox)
        consume(session, found, "ack")
        for problem in session.unflagged():
            raise FileError(problem)

    in_session(resolve(where), (), work)


def consume(session: Session, found: list[messages.Message], consumer: str) -> None:
    with session.journal.transaction() as db:
        messages.consume(db, (message.seq for message in found), consumer)
    for message in found:
        session.owe_flags(message.inbox)
    session.finish_flags()


aread = twin(read)
aack = twin(ack)
