"""The async shell around the core, which the service, `watch` and embedded use all run."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio
from anyio.abc import TaskGroup, TaskStatus

from inboxd.engine.core import TICK, Core, Mode
from inboxd.engine.pacing import Pacer
from inboxd.engine.runner import Runner
from inboxd.engine.scheduler import Scheduler
from inboxd.engine.totals import Totals
from inboxd.journal import reports
from inboxd.journal.fault_files import FaultFile
from inboxd.mailbox.lock import PATIENCE
from inboxd.mailbox.readers import overlooked_teams
from inboxd.mailbox.settings import Settings
from inboxd.mailbox.stillness import SETTLED_BY
from inboxd.runtime.threads import Bell, Workers, task_group
from inboxd.values.address import EVERYONE
from inboxd.values.errors import JournalError
from inboxd.values.notices import MailUnattended, Ready
from inboxd.values.subscription import Subscription

# How long the last flags may wait for a lock. Those that miss it are written at the next start.
_FLAGS_WHEN_CANCELLED = 0.05
_FLAGS_WHEN_STOPPED = 2.0
_LONGEST_STEP = 15.0  # between two, slow handlers are announced


class Engine:
    """Runs once. In Mode.ONCE it delivers the backlog and stops by itself."""

    def __init__(
        self, settings: Settings, subscriptions: Sequence[Subscription], mode: Mode = Mode.LIVE
    ) -> None:
        self.core = Core(settings, mode, [EVERYONE] if mode is Mode.SERVICE else [])
        self.workers = Workers()
        self.mail = Bell()  # for a subscription whose owner fetches its mail
        self.totals = Totals()
        self.core.notices.subscribe(self.totals.count)
        self.fault_file = FaultFile(settings.state_dir)
        self.core.notices.subscribe(self.fault_file.update)
        self._subscriptions = subscriptions
        self._runners: dict[Scheduler, Runner] = {}
        self.pacer = Pacer(self.core.notices)
        self._group: TaskGroup | None = None
        self._grace: float | None = None
        self._stop = anyio.Event()
        self._changed = Bell()

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        # In a child task, whose clean-up asyncio's own `Task.cancel()` cannot cut short.
        async with task_group() as group:
            group.start_soon(self._run, task_status)

    @asynccontextmanager
    async def running(self, grace: float | None = None) -> AsyncIterator[None]:
        """On the way out, handlers get `grace` seconds to finish, or as long as they take."""
        error, self._grace = None, grace
        async with task_group() as group:
            await group.start(self._run)
            try:
                yield
            except Exception as raised:  # handlers finish first, as on any other way out
                error = raised
            self.stop()
            if grace is not None:
                group.cancel_scope.deadline = anyio.current_time() + grace
        if error:
            raise error

    def stop(self) -> None:
        """Start nothing new, and end when the running handlers have."""
        self._stop.set()
        self._changed.ring()
        for runner in self._runners.values():
            runner.bell.ring()

    @property
    def is_ready(self) -> bool:
        return self._group is not None

    @property
    def is_stopping(self) -> bool:
        return self._stop.is_set()

    async def reload(self, settings: Settings, subscriptions: Sequence[Subscription]) -> None:
        try:
            await self.workers.run(partial(self.core.reload, settings, subscriptions))
        finally:
            self._start_runners()

    @property
    def handlers_running(self) -> int:
        return sum(len(scheduler.running) for scheduler in self.core.subscriptions)

    @property
    def left_work_undone(self) -> bool:
        """Whether a delivery died, a file could not be read or a fault held something up."""
        faults = self.core.faults
        return bool(
            self.totals.dead or faults.unreadable() or faults.causes("flags", "handler", "journal")
        )

    async def _run(self, task_status: TaskStatus[None]) -> None:
        patience, once = _FLAGS_WHEN_CANCELLED, self.core.mode is Mode.ONCE
        try:
            ready = await self.workers.run(self._start)
            async with task_group() as self._group:
                self.core.notices.publish(ready)
                task_status.started()
                self._group.start_soon(self._turn_core)
                self._start_runners()
                try:
                    while self._runners or not (self.is_stopping or once):
                        await self._changed.wait()
                finally:
                    self._group.cancel_scope.cancel()
                    self.core.wake()
            patience = _FLAGS_WHEN_STOPPED if self.is_stopping else PATIENCE
        finally:
            self._group = None
            with anyio.CancelScope(shield=True):
                await self.workers.run(partial(self._close, patience))

    def _start(self) -> Ready:
        core, backlog = self.core, 0
        self.fault_file.remove()  # a process that died may have had this process id
        core.start(self._subscriptions, SETTLED_BY if core.mode is Mode.ONCE else 0.25)
        if overlooked := overlooked_teams(core.settings.roots):
            core.notices.publish(MailUnattended(overlooked))
        ours = {stored.id: stored for stored in core.subscriptions.stored().values()}
        with suppress(JournalError):  # the core reports it, and recovers by itself
            for count in reports.overview(core.journal).counts:
                if count.subscription in ours and ours[count.subscription].covers(count.inbox):
                    backlog += count.pending
        return Ready(list(core.settings.roots), len(core.ingest.inboxes), len(ours), backlog)

    def _close(self, patience: float) -> None:
        self.core.close(patience)
        if self.core.mode is Mode.ONCE:
            self.core.faults.give_up_on("flags")
            self.core.faults.announce_lasting()
        self.fault_file.remove()

    async def _turn_core(self) -> None:
        while True:
            await self.workers.run(partial(self.core.step, _LONGEST_STEP))
            for scheduler in self.core.subscriptions:
                runner = self._runners.get(scheduler)
                if scheduler.is_woken:
                    (runner.bell if runner else self.mail).ring()
                if runner:
                    runner.announce_slow_handlers()

    def _start_runners(self) -> None:
        for scheduler in self.core.subscriptions:
            if scheduler in self._runners:
                self._runners[scheduler].bell.ring()
            elif scheduler.subscription.handler and self._group and not self.is_stopping:
                runner = Runner(self.core, scheduler, self.workers, self.pacer, self._stop)
                runner.has_grace = self._grace is not None
                self._runners[scheduler] = runner
                self._group.start_soon(self._keep_running, scheduler)

    async def _keep_running(self, scheduler: Scheduler) -> None:
        while True:
            await self._runners[scheduler].run()
            if self.is_stopping or self.core.mode is Mode.ONCE:
                break
            if await self.workers.run(partial(self.core.release, scheduler)):
                break
            await self._runners[scheduler].bell.wait(TICK)  # wanted back, and soon registered
        del self._runners[scheduler]
        self._changed.ring()
