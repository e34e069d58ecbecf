"""Running one subscription's handler. Every handler is timed out and caught here."""

import math
import time
from contextlib import suppress
from functools import cache, partial

import anyio.lowlevel
from anyio.abc import TaskGroup

from inboxd.engine import answering
from inboxd.engine.core import TICK, Core, Mode
from inboxd.engine.failures import outcome_of
from inboxd.engine.pacing import Pacer
from inboxd.engine.run import Run
from inboxd.engine.scheduler import NOTHING, Limits, Scheduler, Standing
from inboxd.journal import WouldBlockError
from inboxd.mailbox.settings import CURRENT
from inboxd.runtime.threads import Bell, Workers, in_thread, is_being_cancelled, task_group
from inboxd.values.errors import JournalError
from inboxd.values.event import Event
from inboxd.values.lineage import HANDLING, Origin
from inboxd.values.outcome import DONE, INTERRUPTED, Job, Outcome

STILL_RUNNING_EVERY = 60.0


class Runner:
    def __init__(
        self, core: Core, scheduler: Scheduler, workers: Workers, pacer: Pacer, stop: anyio.Event
    ) -> None:
        """Once `stop` is set, nothing new is started."""
        self.bell = Bell()
        self.has_grace = False  # whether a stop waits only so long for the handlers
        self._core, self._scheduler, self._workers = core, scheduler, workers
        self._pacer, self._stop = pacer, stop
        self._next_notices: dict[Run, float] = {}  # of each handler that is running

    async def run(self) -> None:
        """Returns once it is stopped, retired or done with its backlog, and no handler runs."""
        scheduler = self._scheduler
        async with task_group() as handlers:
            while True:
                try:
                    if (started := self._advance_quickly()) is None:
                        advance = partial(self._core.advance, scheduler, self._limits)
                        started = await self._workers.run(advance)
                except JournalError:
                    if self._stop.is_set() or scheduler.standing is Standing.RETIRED:
                        return  # closing the scheduler tries once more to record what has ended
                    await self.bell.wait(TICK)
                    continue
                for run in started:
                    handlers.start_soon(self._work, handlers, run)
                if not scheduler.running and self._is_finished:
                    return
                await self.bell.wait(self._seconds_to_wait())

    @property
    def _is_finished(self) -> bool:
        if self._stop.is_set() or self._scheduler.standing is Standing.RETIRED:
            return True
        return self._core.mode is Mode.ONCE and self._scheduler.is_drained

    @property
    def _limits(self) -> Limits:
        if self._stop.is_set():
            return NOTHING
        terms = self._scheduler.subscription
        return _limits_for(terms.concurrency, terms.unordered, terms.batch, self._core.mode)

    def _seconds_to_wait(self) -> float:
        """With no room to start anything, only a run's end or a reload is worth waking for."""
        scheduler = self._scheduler
        has_room = (
            scheduler.standing is Standing.ACTIVE and len(scheduler.running) < self._limits.runs
        )
        return scheduler.seconds_to_wait() if has_room else math.inf

    def _advance_quickly(self) -> list[Run] | None:
        """On the event loop, which saves a thread hop. None if that could take long."""
        if not self._core.settings.poll:  # on a network mount even a `stat` may be slow
            with suppress(WouldBlockError):
                return self._core.advance(self._scheduler, self._limits, quick=True)
        return None

    async def _work(self, handlers: TaskGroup, first: Run) -> None:
        """Go on to the next run while that is quick, since a task for each slows a backlog."""
        started: list[Run] | None = [first]
        while started:
            run, *others = started
            for other in others:
                handlers.start_soon(self._work, handlers, other)
            await self._handle(run)
            started = None
            with suppress(JournalError):
                started = self._advance_quickly()
            if not started or self._scheduler.seconds_to_wait() < math.inf:
                self.bell.ring()
            # A handler that never awaits must not starve the host.
            await anyio.lowlevel.checkpoint()

    async def _handle(self, run: Run) -> None:
        outcome, origin = INTERRUPTED, Origin.of(run.events)
        self._next_notices[run] = run.started + STILL_RUNNING_EVERY
        try:
            if not self._stop.is_set():
                outcome = self._pacer.objection(run, origin) or await self._attempt(run, origin)
                if origin.has_sent:
                    self._pacer.has_sent(run, origin)
        except SystemExit:  # it counts, so that a message that ends the process every time dies
            outcome = Outcome("failed", "the handler ended the process")
            raise
        finally:
            del self._next_notices[run]
            self._scheduler.end(run, outcome)

    async def _attempt(self, run: Run, origin: Origin) -> Outcome:
        # These are set in a task of ours, so the host never sees them.
        CURRENT.set(settings := self._core.settings)
        HANDLING.set(origin)
        try:
            if not run.subscription.reply:
                return await self._call(run, run.events, origin)
            journal = self._core.journal
            claims = await in_thread(partial(answering.unanswered, journal, run, settings))
            if not claims:
                return DONE
            outcome = await self._call(run, [claim.event for claim in claims], origin)
            if outcome.kind != "done" or not outcome.answer.strip():
                return outcome
            return await in_thread(
                partial(answering.answer, journal, run, claims, outcome.answer, settings)
            )
        except Exception as error:
            return outcome_of(error)
        except anyio.get_cancelled_exc_class() as error:
            if is_being_cancelled():
                raise
            return outcome_of(error)  # the handler awaited a task of its own that was cancelled

    async def _call(self, run: Run, events: list[Event], origin: Origin) -> Outcome:
        handler, timeout = run.subscription.handler, run.subscription.timeout
        assert handler
        if timeout is None:  # a cancel scope for each message would slow a backlog
            return await handler(Job(events, origin, may_abandon=self.has_grace))
        job = Job(events, origin, time.monotonic() + timeout, may_abandon=True)
        with anyio.move_on_after(timeout):
            return await handler(job)
        return Outcome("failed", f"timed out after {timeout:g} s", job.output)

    def announce_slow_handlers(self) -> None:
        now = time.monotonic()
        for run, due in self._next_notices.items():
            if due <= now:
                self._next_notices[run] = now + (now - run.started)
                self._core.notices.publish(run.still_running())


@cache
def _limits_for(concurrency: int, unordered: bool, batch: int | None, mode: Mode) -> Limits:
    return Limits(
        runs=concurrency,
        runs_an_inbox=concurrency if unordered else 1,
        run_size=batch or 1,
        in_order=not unordered,
        backlog_only=mode is Mode.ONCE,
        counts_running=True,
    )
