"""Reading an inbox once."""

import math
import os
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, Unpack

from inboxd.api import calls
from inboxd.api.calls import mail_settings, twin
from inboxd.api.oneshot import FilterAndWhere, journal_trouble, record_the_rest, split_where
from inboxd.engine.core import Core, Mode
from inboxd.engine.scheduler import Limits
from inboxd.engine.subscriptions import checked
from inboxd.journal import reports
from inboxd.mailbox import lookup
from inboxd.mailbox.settings import Settings, with_poll
from inboxd.runtime import cancel, log
from inboxd.values import options
from inboxd.values.address import Address
from inboxd.values.errors import FileError, JournalError, UsageError
from inboxd.values.event import Event
from inboxd.values.outcome import DONE
from inboxd.values.subscription import Subscription, make_subscription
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
        subscription = checked(settings.roots, make_subscription("read", filters | terms))
        return cls(settings, subscription, all, seconds)

    def run(self, hand_over: Callable[[Event], None], at_once: float) -> tuple[int, list[str]]:
        """Returns how many messages were handed over, and what went wrong beside that.

        If `hand_over` raises, that message and those after it stay unread.
        """
        mode = Mode.WAITING_COMMAND if self.wait else Mode.COMMAND
        cutoff = self.subscription.cutoff(time.time())
        with Core(self.settings, mode, self.subscription.inboxes) as core:
            # Looking needs no write lock, so a subscription is made only to take or to wait.
            core.start([self.subscription] if self.wait else [])
            selection = self.subscription.selection(())._replace(scope=core.ingest.detector.scope)
            shown: dict[int, Event] = {}
            if self.all or not (selection.mark_read or self.wait):
                shown = reports.in_files(core.journal, selection, cutoff, read_too=self.all)
            events = list(shown.values())
            if not selection.mark_read and core.ingest.unrecorded:
                unrecorded = core.ingest.recorder.unrecorded.events(read_too=self.all)
                events += (each for each in unrecorded if not selection.filter.objection(each))
                for cause in journal_trouble(core):
                    log.warning("read_incomplete", cause=cause)
            if selection.mark_read and not self.wait:
                record_the_rest(core)
                core.adopt_flags(selection.scope)
                if reports.has_mail_to_take(core.journal, selection, cutoff):
                    core.subscribe(self.subscription)
            for event in events:
                hand_over(event)
            count = len(events) + self._take(core, shown, hand_over, at_once)
            deadline = time.monotonic() + (self.wait or 0)
            while not count and (left := deadline - time.monotonic()) > 0:
                core.step(min(left, cancel.SLICE))
                count = self._take(core, {}, hand_over, at_once)
            while any(scheduler.awaits_a_roster for scheduler in core.subscriptions):
                cancel.pause(cancel.SLICE)
                count += self._take(core, shown, hand_over, at_once)
            core.finish_flags()
            return count, core.faults.unreadable() + core.faults.unflagged()

    def _take(
        self, core: Core, shown: Container[int], hand_over: Callable[[Event], None], at_once: float
    ) -> int:
        count, limits = 0, Limits(at_once)
        for scheduler in core.subscriptions:
            while (taken := core.advance(scheduler, limits)) or not scheduler.seconds_to_wait():
                cancel.checkpoint()
                if taken:
                    cancel.defer()
                for run in taken:
                    if run.claims[0].seq not in shown:
                        hand_over(run.events[0])
                        count += 1
                    scheduler.end(run, DONE)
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
