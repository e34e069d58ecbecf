"""The async shell around the core, which the service, `watch` and embedded use all run."""

import threading
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import anyio
from anyio.abc import TaskGroup, TaskStatus

from inboxd.engine.core import TICK, Core
from inboxd.engine.runner import Runner
from inboxd.engine.taking import Taker
from inboxd.engine.tasks import TELL_EVERY, tell_senders
from inboxd.journal.bulletins import BulletinWriter
from inboxd.journal.store import Claim
from inboxd.mailbox.lock import PATIENCE
from inboxd.mailbox.lookup import awaited
from inboxd.mailbox.readers import overlooked_teams
from inboxd.mailbox.settings import Settings
from inboxd.mailbox.stillness import SETTLED_BY
from inboxd.runtime.ownership import Home
from inboxd.runtime.threads import Bell, Workers, task_group
from inboxd.values.address import EVERYONE
from inboxd.values.errors import JournalError
from inboxd.values.notices import (
    Delivered,
    DeliveryDead,
    DeliveryFailed,
    MailUnattended,
    Notice,
    Ready,
    SubscriptionWaits,
)
from inboxd.values.outcome import ResidentHandler
from inboxd.values.subscription import Subscription

# How long the last flags may wait for a lock. Those that miss it are written at the next start.
_FLAGS_WHEN_CANCELLED = 0.05
_FLAGS_WHEN_STOPPED = 2.0
_LONGEST_STEP = 15.0  # slow handlers are announced between steps
_REST_WITH_NO_TASK = 8.0  # looking is a fifth of an idle process's cost, and our own mail ends this


@dataclass
class Totals:
    """The subscriber that counts how attempts ended."""

    delivered: int = 0
    failed: int = 0
    dead: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def count(self, notice: Notice) -> None:
        with self._lock:
            if isinstance(notice, Delivered):
                self.delivered += 1
            elif isinstance(notice, DeliveryFailed):
                self.failed += 1
            elif isinstance(notice, DeliveryDead):
                self.dead += 1


def obstacle_of(hook: Subscription, *, tries_it: bool = False) -> str | None:
    handler = hook.handler
    return handler.obstacle(tries_it=tries_it) if isinstance(handler, ResidentHandler) else None


def mistake_in(hook: Subscription, settings: Settings) -> str | None:
    handler = hook.handler
    return handler.mistake(settings.roots) if isinstance(handler, ResidentHandler) else None


class Engine:
    """Runs once, and belongs to the thread of the event loop that it is made in."""

    def __init__(
        self, settings: Settings, subscriptions: Sequence[Subscription], *,
        backlog_only: bool = False, is_service: bool = False,
    ) -> None:  # fmt: skip
        """With `backlog_only` it delivers what waits at its start, and then stops by itself."""
        self.core = Core(
            settings, [EVERYONE] if is_service else [], watches=not backlog_only, logs_faults=True,
            is_service=is_service,
        )  # fmt: skip
        self._backlog_only, self._is_service, self._home = backlog_only, is_service, Home()
        self.workers = Workers()
        self.mail = Bell()  # wakes a listener, which has no runner and fetches its own mail
        self.totals = Totals()
        self.core.notices.subscribe(self.totals.count)
        self.bulletin = BulletinWriter(settings.state_dir)
        self.core.notices.subscribe(self.bulletin.follow)
        self._subscriptions = subscriptions
        self._runners: dict[Taker, Runner] = {}
        self._group: TaskGroup | None = None
        self._grace: float | None = None
        self._stop = anyio.Event()
        self._changed, self._had_mail = Bell(), Bell()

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
        self._home.assert_here()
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
            await self.workers.run(partial(self._say_who_waits, subscriptions))
        finally:
            self._start_runners()

    def _say_who_waits(self, subscriptions: Sequence[Subscription]) -> None:
        """A subscription with a typo in its address would otherwise wait in silence."""
        settings = self.core.settings
        for each in subscriptions:
            causes = awaited(settings.roots, each), obstacle_of(each), mistake_in(each, settings)
            for cause in filter(None, causes):
                self.core.notices.publish(SubscriptionWaits(each.name, cause))

    @property
    def handlers_running(self) -> int:
        return sum(len(taker.windows) for taker in self.core.takers)

    def claims(self) -> list[Claim]:
        """The claims of the runs that are under way. Any thread may call it."""
        runs = [window.run for taker in self.core.takers for window in taker.windows.copy()]
        return [claim for run in runs if run for claim in run.claims]

    @property
    def left_work_undone(self) -> bool:
        """Whether a delivery died, a file could not be read or a fault held something up."""
        faults = self.core.faults
        return bool(
            self.totals.dead or faults.unreadable() or faults.causes("flags", "handler", "journal")
        )

    async def _run(self, task_status: TaskStatus[None]) -> None:
        self._home.assert_here()
        patience = _FLAGS_WHEN_CANCELLED
        try:
            ready = await self.workers.run(self._start)
            async with task_group() as self._group:
                self.core.notices.publish(ready)
                task_status.started()
                self._group.start_soon(self._turn_core)
                self._group.start_soon(self._keep_telling)
                self._start_runners()
                try:
                    while self._runners or not (self.is_stopping or self._backlog_only):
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
        self.bulletin.open()
        core.start(self._subscriptions, SETTLED_BY if self._backlog_only else 0.25)
        if overlooked := overlooked_teams(core.settings.roots):
            core.notices.publish(MailUnattended(overlooked))
        self._say_who_waits(self._subscriptions)
        with suppress(JournalError):  # the core reports it, and recovers by itself
            backlog = core.backlog()
        return Ready(list(core.settings.roots), len(core.inboxes), len(core.labels), backlog)

    def _close(self, patience: float) -> None:
        if self._backlog_only and self.totals.dead and self._tells_senders:
            tell_senders(self.core)
        self.core.close(patience)
        if self._backlog_only:
            self.core.faults.give_up_on("flags")
            self.core.faults.announce_lasting()
        self.bulletin.close()

    async def _turn_core(self) -> None:
        while True:
            await self.workers.run(partial(self.core.step, _LONGEST_STEP))
            for taker in self.core.takers:
                runner = self._runners.get(taker)
                if taker.is_woken:
                    (runner.bell if runner else self.mail).ring()
                    self._had_mail.ring()
                if runner:
                    runner.announce_slow_handlers()

    @property
    def _tells_senders(self) -> bool:
        """An observer writes nothing under a root."""
        return self._is_service or any(each.subscription.mark_read for each in self.core.takers)

    async def _keep_telling(self) -> None:
        def tell() -> tuple[bool, float]:
            started = time.thread_time()
            return tell_senders(self.core), time.thread_time() - started

        while self._tells_senders:
            is_pressing, cost = await self.workers.run(tell)
            if not is_pressing:
                await self._had_mail.wait(_REST_WITH_NO_TASK)
            await anyio.sleep(max(TELL_EVERY, 100 * cost))

    def _start_runners(self) -> None:
        for taker in self.core.takers:
            if taker in self._runners:
                self._runners[taker].bell.ring()
            elif taker.subscription.handler and self._group and not self.is_stopping:
                taker.backlog_only, has_grace = self._backlog_only, self._grace is not None
                self._runners[taker] = Runner(self.core, taker, self.workers, self._stop, has_grace)
                self._group.start_soon(self._keep_running, taker)

    async def _keep_running(self, taker: Taker) -> None:
        while True:
            await self._runners[taker].run()
            if self.is_stopping or self._backlog_only:
                break
            if await self.workers.run(partial(self.core.let_go, taker)):
                break
            # A reload has brought the subscription back, and the core will soon register it.
            await self._runners[taker].bell.wait(TICK)
        del self._runners[taker]
        self._changed.ring()
