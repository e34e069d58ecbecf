"""Reading an inbox once, and marking read what was only peeked at."""

import math
import os
import time
from collections.abc import Callable, Container
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Unpack

from inboxd.api import calls
from inboxd.api.calls import mail_settings, split_where, twin
from inboxd.api.oneshot import FilterAndWhere, after_scan, find, for_waiting, id_of
from inboxd.engine.core import Core
from inboxd.engine.tasks import TELL_EVERY, tell_senders
from inboxd.health.problems import journal_trouble
from inboxd.journal import reports
from inboxd.mailbox import lookup, speakers
from inboxd.mailbox.readers import refuse_to_steal
from inboxd.mailbox.settings import Settings, Where, with_poll
from inboxd.runtime import cancel, log
from inboxd.values import options
from inboxd.values.address import Address
from inboxd.values.errors import FileError, JournalError, JournalReplacedError, UsageError
from inboxd.values.event import Event
from inboxd.values.outcome import DONE, RELEASED
from inboxd.values.subscription import Selection, Subscription, make_subscription
from inboxd.values.times import parse_duration


@dataclass(frozen=True)
class Reading:
    """One look at an inbox. The command line prints as it goes, and Python takes all at once."""

    settings: Settings
    subscription: Subscription
    all: bool
    wait: float | None

    @classmethod
    def of(
        cls,
        address: str | None,
        peek: bool,
        all: bool,
        force: bool,
        wait: object,
        poll: object,
        given: Any,
    ) -> "Reading":
        where, filters = split_where(given)
        me = os.environ.get("INBOXD_AS", "")
        if not address and "@" not in me and not peek:
            raise UsageError("say which inbox to read: give member@team, or set INBOXD_AS to it")
        team = me.rpartition("@")[2] if "@" in me else None
        parsed = Address.parse(address or (me if team else "*@*"), team)
        seconds = options.parse_option("wait", wait, parse_duration)
        with mail_settings(where) as settings:
            # Claude Code makes an inbox with its first message, so a waiter may be early.
            if seconds is None:
                lookup.require_exists(settings.roots, parsed)
        settings = with_poll(settings, poll)
        terms = {"inboxes": str(parsed), "mark_read": not peek, "force": force}
        subscription = lookup.checked_subscription(
            settings.roots, make_subscription("read", filters | terms)
        )
        lookup.require_may_run(settings.roots, subscription)
        return cls(settings, subscription, all, seconds)

    def run(self, hand_over: Callable[[Event], None], at_once: float) -> tuple[int, list[str]]:
        """Returns how many messages were handed over, and what went wrong beside that.

        If `hand_over` raises, that message and those after it stay unread.
        """
        cutoff, inboxes = self.subscription.cutoff(time.time()), self.subscription.inboxes
        settings = for_waiting(self.settings) if self.wait else self.settings
        with Core(settings, inboxes, watches=bool(self.wait)) as core:
            # Looking needs no write lock, so a subscription is made only to take or to wait.
            core.start([self.subscription] if self.wait else [])
            tell_at = self._tell(core)
            selection = self.subscription.selection(())._replace(scope=core.scope_of(inboxes))
            shown: dict[int, Event] = {}
            if self.all or not (selection.mark_read or self.wait):
                shown = reports.in_files(core.journal, selection, cutoff, read_too=self.all)
            events = list(shown.values())
            if not selection.mark_read and core.has_unrecorded:
                unrecorded = core.unrecorded(read_too=self.all)
                events += (each for each in unrecorded if not selection.filter.objection(each))
                if cause := journal_trouble(core):
                    log.warning("read_incomplete", cause=cause)
            if selection.mark_read and not self.wait:
                core.record_the_rest()
                core.adopt_flags(selection.scope)
                if reports.has_mail_to_take(core.journal, selection, cutoff):
                    core.subscribe(self.subscription)
            for event in events:
                hand_over(event)
            count = len(events) + self._take(core, shown, hand_over, at_once)
            deadline = time.monotonic() + (self.wait or 0)
            while not count and (left := deadline - time.monotonic()) > 0:
                core.step(min(left, cancel.SLICE))
                if time.monotonic() >= tell_at:
                    tell_at = self._tell(core)
                count = self._take(core, {}, hand_over, at_once)
            while any(each.awaits_a_roster for each in core.takers):
                cancel.pause(cancel.SLICE)
                count += self._take(core, shown, hand_over, at_once)
            core.finish_flags()
            return count, core.faults.unreadable() + core.faults.unflagged()

    def _tell(self, core: Core) -> float:
        """The reader may be a sender whom nobody else can tell. Returns when to look again."""
        if self.subscription.mark_read:
            tell_senders(core)
        return time.monotonic() + TELL_EVERY

    def _take(
        self, core: Core, shown: Container[int], hand_over: Callable[[Event], None], at_once: float
    ) -> int:
        """If the journal is replaced under it, the core's next step sets up in the new one."""
        if not core.takers:
            return 0
        count, taker = 0, core.taker
        with suppress(JournalReplacedError) if self.wait else nullcontext():
            while (taken := core.take_for(taker, at_once)) or not taker.seconds_to_wait():
                try:
                    cancel.checkpoint()
                except BaseException:
                    for window in taken:  # nobody has had these, so they can still be unsent
                        taker.finish(window, RELEASED._replace(is_unseen=True))
                    raise
                if taken:
                    cancel.defer()
                for window in taken:
                    assert window.run
                    if (claim := window.run.claims[0]).seq not in shown:
                        hand_over(claim.event)
                        count += 1
                    taker.finish(window, DONE)
                core.write_flags()
        return count


@calls.explained(
    address="member@team, or a glob. Default: INBOXD_AS.",
    peek="Mark nothing read.",
    all="Add the mail that is read already.",
    force="Even if Claude Code runs the member.",
    wait="Seconds to wait for some mail, before returning none.",
    poll=calls.POLL,
)
def read(
    address: str | None = None,
    *,
    peek: bool = False,
    all: bool = False,
    force: bool = False,
    wait: float | None = None,
    poll: float | None = None,
    **given: Unpack[FilterAndWhere],
) -> list[Event]:
    """Take an inbox's unread mail and mark it read; returning it counts as handling it.

    To lose nothing in a crash, use `listen`.
    """
    events: list[Event] = []
    reading = Reading.of(address, peek, all, force, wait, poll, given)
    try:
        problems = reading.run(events.append, math.inf)[1]
    except JournalError as error:
        if not events:
            raise
        problems = [str(error)]
    if problems and not events:
        raise FileError(problems[0])
    for problem in problems:  # raising would lose the mail that was consumed
        log.warning("read_incomplete", cause=problem)
    return events


aread = twin(read)


@calls.explained(
    mail=f"The messages. {calls.MESSAGE}", force="Even if Claude Code runs the member."
)
def ack(*mail: Event | str, force: bool = False, **where: Unpack[Where]) -> None:
    """Mark messages read, given as events or ids. If one is refused, none is marked."""

    def work(core: Core) -> None:
        found = [find(core, id_of(message)) for message in mail]
        for inbox in {message.inbox for message in found}:
            speakers.require(speakers.Deed.CONSUME, inbox)
            refuse_to_steal(Selection(mark_read=True, force=force), inbox)
        core.consume(found, "ack")
        for problem in core.faults.unflagged():
            raise FileError(problem)

    with mail_settings(where, by_id=True) as settings:
        after_scan(settings, (), work)


aack = twin(ack)
