"""Running one subscription's handler. Every handler is timed out and caught here."""

import math
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import TypeVar

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from inboxd.engine.answers import Answers, held_by
from inboxd.engine.core import TICK, Core
from inboxd.engine.schedule import LAPSES_AFTER, Run, Window
from inboxd.engine.staging import StagedRun
from inboxd.engine.taking import Standing, Taker
from inboxd.journal import WouldBlockError
from inboxd.mailbox.settings import CURRENT
from inboxd.runtime import disk
from inboxd.runtime.log import safe_cause
from inboxd.runtime.ownership import Home
from inboxd.runtime.threads import (
    Bell,
    Workers,
    in_abandonable_thread,
    in_context,
    in_thread,
    is_being_cancelled,
    run_to_its_end,
    task_group,
)
from inboxd.values.address import Inbox
from inboxd.values.errors import (
    FileError,
    Hold,
    JournalError,
    RefusedError,
    Reject,
    Retry,
    TeamNotFoundError,
)
from inboxd.values.event import Event
from inboxd.values.lineage import HANDLING
from inboxd.values.outcome import (
    DONE,
    INTERRUPTED,
    RELEASED,
    BlockingHandler,
    Job,
    Outcome,
    ResidentHandler,
)

T = TypeVar("T")

STILL_RUNNING_EVERY = 60.0
_AFTER_OUR_OWN_TROUBLE = 30.0
_YIELD_EVERY = 0.001  # a handler that never awaits must not starve the host


class Runner:
    """Belongs to the event loop's thread."""

    def __init__(
        self, core: Core, taker: Taker, workers: Workers, stop: anyio.Event, has_grace: bool
    ) -> None:
        """Once `stop` is set, nothing new starts. With `has_grace`, a stop may abandon threads."""
        self.bell = Bell()
        self._core, self._taker, self._workers = core, taker, workers
        self._stop, self._has_grace, self._home = stop, has_grace, Home()
        self._answers = Answers(core)
        self._waits_for_room = False  # a handler has failed on a full disk
        self._next_notices: dict[Window, float] = {}  # of each that is being worked on
        self._lapsed: set[Inbox] = set()  # their last handover was given up, as it took too long
        self._residents: set[ResidentHandler] = set()  # those that are in use, and not closed
        self._opened: ResidentHandler | None = None

    async def run(self) -> None:
        """Returns once it is stopped, retired or done with its backlog, and no handler runs."""
        self._home.assert_here()
        try:
            await self._hand_out_windows()
        finally:
            with anyio.CancelScope(shield=True):
                self._opened = None
                while self._residents:
                    await self._residents.pop().close()

    async def _hand_out_windows(self) -> None:
        taker = self._taker
        async with task_group() as handlers:
            while True:
                try:
                    opened = await self._take()
                except JournalError:
                    if self._is_leaving:
                        return  # closing the taker tries once more to record what has ended
                    await self.bell.wait(TICK)
                    continue
                for window in opened:
                    handlers.start_soon(self._work, window)
                    if isinstance(handler := window.subscription.handler, ResidentHandler):
                        self._residents.add(handler)
                is_taking = taker.standing is Standing.ACTIVE and not self._stop.is_set()
                if is_taking and await self._open_resident():
                    continue  # a stop may have come meanwhile
                if self._residents:
                    self._close_replaced_residents(handlers)
                is_done = self._is_leaving or (taker.backlog_only and taker.is_drained)
                if is_done and not taker.windows:
                    return
                has_room = is_taking and len(taker.windows) < taker.subscription.concurrency
                await self.bell.wait(taker.seconds_to_wait(has_room))

    async def _open_resident(self) -> bool:
        """Whether there was one to open: at the start, or after a reload."""
        handler = self._taker.subscription.handler
        if not isinstance(handler, ResidentHandler) or handler is self._opened:
            return False
        CURRENT.set(self._core.settings)
        self._opened = handler
        self._residents.add(handler)
        await handler.open()
        return True

    def _close_replaced_residents(self, group: TaskGroup) -> None:
        in_use = [each.subscription.handler for each in self._taker.windows]
        for handler in self._residents.copy():
            if handler is not self._taker.subscription.handler and handler not in in_use:
                self._residents.remove(handler)
                group.start_soon(handler.close)

    @property
    def _is_leaving(self) -> bool:
        return self._stop.is_set() or self._taker.standing is Standing.RETIRED

    async def _take(self) -> list[Window]:
        most = 0 if self._stop.is_set() else math.inf
        return await self._transact(partial(self._core.take_for, self._taker, most))

    async def _transact(self, verb: Callable[..., T]) -> T:
        """On the event loop if that is quick, which saves a thread hop."""
        if not self._core.settings.poll:  # on a network mount even a `stat` may be slow
            with suppress(WouldBlockError):
                return verb(quick=True)
        return await self._workers.run(verb)

    async def _work(self, window: Window) -> None:
        CURRENT.set(self._core.settings)  # this task is ours, so the host never sees it
        self._next_notices[window] = window.opened_at + STILL_RUNNING_EVERY
        last_outcome = INTERRUPTED
        yield_at = time.monotonic() + _YIELD_EVERY
        try:
            while (run := window.run) and not self._stop.is_set():
                run.started = time.monotonic()  # waiting for the loop is not the handler's time
                self._taker.finish(window, await self._attempt_if_there_is_room(window, run))
                if window.run and time.monotonic() >= yield_at:
                    await anyio.lowlevel.checkpoint()
                    yield_at = time.monotonic() + _YIELD_EVERY
        except SystemExit:  # it counts, so that a message that ends the process every time dies
            last_outcome = Outcome("failed", "the handler ended the process")
            raise
        finally:
            del self._next_notices[window]
            self._taker.finish(window, last_outcome)
            self.bell.ring()

    async def _attempt_if_there_is_room(self, window: Window, run: Run) -> Outcome:
        """A failure on a full disk is not held against the handler, nor is it run there again."""
        outcome = None if self._waits_for_room else await self._attempt(window, run)
        if outcome and outcome.kind != "failed":
            return outcome
        settings = self._core.settings
        cause = await in_thread(partial(disk.why_full, (settings.state_dir, *settings.roots)))
        self._waits_for_room = bool(cause)
        if cause:
            return Outcome("held", cause, after=1, fault=True)
        return outcome or await self._attempt(window, run)

    async def _attempt(self, window: Window, run: Run) -> Outcome:
        terms, handler = window.subscription, window.subscription.handler
        try:
            if terms.reply:
                return await in_context(_context_for(run), self._call_and_answer(window, run))
            if isinstance(handler, BlockingHandler) and window.waiting and terms.timeout is None:
                in_a_thread = in_abandonable_thread if self._has_grace else run_to_its_end
                context, result = await in_a_thread(partial(self._call_in_turn, window, handler))
                return result if isinstance(result, Outcome) else await in_context(context, result)
            return await in_context(_context_for(run), self._call(window, run, run.events))
        except Exception as error:
            return outcome_of(error)
        except anyio.get_cancelled_exc_class() as error:
            if is_being_cancelled():
                raise
            return outcome_of(error)  # the handler awaited a task of its own that was cancelled

    def _call_in_turn(
        self, window: Window, handler: BlockingHandler
    ) -> tuple[Context, Outcome | Awaitable[Outcome]]:
        """In a worker thread, since a hop for each message costs more than a quick handler does.

        It finishes the successes, and returns anything else for the window's run.
        """
        while run := window.run:
            context = _context_for(run)
            result = context.run(self._call_here, window, handler, Job(run.events, run.origin))
            if result is not DONE or self._stop.is_set():
                return context, result
            self._taker.finish(window, DONE)
        return copy_context(), DONE

    def _call_here(
        self, window: Window, handler: BlockingHandler, job: Job
    ) -> Outcome | Awaitable[Outcome]:
        """The mail is handed over in the thread, since a stop can come before that starts."""
        return handler.call(job) if self._taker.hand_over(window) else RELEASED

    async def _call(self, window: Window, run: Run, events: list[Event]) -> Outcome:
        terms, job, staging = window.subscription, Job(events, run.origin), None
        if terms.staged:
            hand_over = partial(self._begin, window)
            job.staging = staging = StagedRun(self._core, window, events, hand_over)
        elif window.is_staged and not await self._record_handover(window):
            return RELEASED
        try:
            if terms.timeout is None:  # a cancel scope for each message would slow a backlog
                return await self._give(window, job, may_abandon=self._has_grace)
            job.deadline = time.monotonic() + terms.timeout
            with anyio.move_on_after(terms.timeout):
                return await self._give(window, job, may_abandon=True)
            return Outcome("failed", f"timed out after {terms.timeout:g} s", job.output)
        finally:
            if staging:
                await staging.end()

    async def _give(self, window: Window, job: Job, *, may_abandon: bool) -> Outcome:
        """With `may_abandon`, a cancellation does not wait for a thread that cannot be stopped."""
        handler = window.subscription.handler
        assert handler
        if isinstance(handler, BlockingHandler):
            in_a_thread = in_abandonable_thread if may_abandon else run_to_its_end
            result = await in_a_thread(partial(self._call_here, window, handler, job))
            return result if isinstance(result, Outcome) else await result
        return await handler(job) if job.staging or self._taker.hand_over(window) else RELEASED

    async def _record_handover(self, window: Window) -> bool:
        """If the event loop was blocked meanwhile, the mail goes back, but never twice in a row."""
        deadline = time.monotonic() + LAPSES_AFTER
        is_recorded = await self._transact(partial(self._core.record_handover, self._taker, window))
        if time.monotonic() > deadline and window.inbox not in self._lapsed:
            self._lapsed.add(window.inbox)
            return False
        self._lapsed.discard(window.inbox)
        return is_recorded

    async def _begin(self, window: Window) -> bool:
        return await self._record_handover(window) and self._taker.hand_over(window)

    async def _call_and_answer(self, window: Window, run: Run) -> Outcome:
        """The handler gets only the mail that has no answer yet, sent or kept."""
        answers = self._answers
        try:
            claims = await in_thread(partial(answers.owed, window, run))
        except (FileError, RefusedError) as error:
            return held_by(error)
        if not claims:
            return DONE
        if events := [claim.event for claim in claims if claim.event.id not in answers.kept]:
            outcome = await self._call(window, run, events)
            if outcome.kind != "done":
                return outcome
            answers.keep(events, outcome.answer)
        return await in_thread(partial(answers.send, window, run, claims))

    def announce_slow_handlers(self) -> None:
        self._home.assert_here()
        now = time.monotonic()
        for window, due in self._next_notices.items():
            if due <= now:
                self._next_notices[window] = now + (now - window.opened_at)
                for notice in window.still_running(now):
                    self._core.notices.publish(notice)


def _context_for(run: Run) -> Context:
    """Each run has context variables of its own, so that none sees what another has set."""
    context = copy_context()
    context.run(HANDLING.set, run.origin)
    return context


def outcome_of(error: BaseException) -> Outcome:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if isinstance(error, Hold):
        cause = str(error) or "its handler holds it"
        return Outcome("held", cause, after=1, fault=True, is_unseen=error.unseen)
    if isinstance(error, JournalError) or (
        isinstance(error, FileError) and disk.is_for_lack_of_room(error)
    ):  # a call of ours failed inside the handler, which may be costly to run again
        return Outcome("held", str(error), after=_AFTER_OUR_OWN_TROUBLE, fault=True)
    reason, output = safe_cause(error), "".join(traceback.format_exception(error))
    if isinstance(error, Reject | TeamNotFoundError):
        return Outcome("rejected", reason, output)
    return Outcome(
        "failed", reason, output, after=error.after if isinstance(error, Retry) else None
    )
