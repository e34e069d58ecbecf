"""The async engine that the service, foreground mode and embedded use all run."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

import anyio
from anyio.abc import TaskGroup, TaskStatus

from inboxd.engine import log
from inboxd.engine.dispatch import Dispatcher
from inboxd.engine.journal import deliveries
from inboxd.engine.queue import Queue
from inboxd.engine.session import Session
from inboxd.engine.threads import Bell, Workers, task_group
from inboxd.mailbox.files import SETTLED_BY
from inboxd.mailbox.lock import PATIENCE
from inboxd.mailbox.settings import Settings
from inboxd.values.address import EVERYONE
from inboxd.values.errors import JournalError
from inboxd.values.subscription import Subscription

# How long the last flags may wait for a lock. Those that miss it are written at the next start.
_FLAGS_WHEN_CANCELLED = 0.05
_FLAGS_WHEN_STOPPED = 2.0


class Engine:
    """Runs once. With `once`, it delivers the backlog and stops by itself."""

    def __init__(
        self,
        settings: Settings,
        subscriptions: Sequence[Subscription],
        *,
        once: bool = False,
        daemon: bool = False,
    ) -> None:
        scope = [EVERYONE] if daemon else []
        self.session = Session(settings, scope=scope, watch=not once, quiet=False, daemon=daemon)
        self.workers = Workers()
        self.mail = Bell()  # for a subscription whose owner fetches its mail
        self._subscriptions, self._once = subscriptions, once
        self._dispatchers: dict[Queue, Dispatcher] = {}
        self._group: TaskGroup | None = None
        self._stopping = False
        self._changed = Bell()
        self._released_totals: Counter[str] = Counter()

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        # In a child task, whose clean-up asyncio's own `Task.cancel()` cannot cut short.
        async with task_group() as group:
            group.start_soon(self._run, task_status)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        error = None
        async with task_group() as group:
            await group.start(self._run)
            try:
                yield
            except Exception as raised:  # handlers finish first, as on any other way out
                error = raised
            self.stop()
        if error:
            raise error

    def stop(self) -> None:
        """Start nothing new, and end when the running handlers have."""
        self._stopping = True
        self._changed.ring()
        for dispatcher in self._dispatchers.values():
            dispatcher.stopping = True
            dispatcher.bell.ring()

    async def reload(self, settings: Settings, subscriptions: Sequence[Subscription]) -> None:
        try:
            await self.workers.run(partial(self.session.configure, settings, subscriptions))
        finally:
            self._dispatch_all()

    @property
    def totals(self) -> Counter[str]:
        totals = sum((queue.totals for queue in self.session.queues), self._released_totals.copy())
        totals["running"] = sum(len(queue.running) for queue in self.session.queues)
        return totals

    @property
    def left_work_undone(self) -> bool:
        """Whether a delivery died, a file could not be read or a fault held something up."""
        session = self.session
        faults = session.unreadable() or session.faults.causes("flags", "handler", "journal")
        return bool(faults or self.totals["dead"])

    async def _run(self, task_status: TaskStatus[None]) -> None:
        patience = _FLAGS_WHEN_CANCELLED
        try:
            ready = await self.workers.run(self._start)
            async with task_group() as self._group:
                log.info("ready", **ready)
                task_status.started()
                self._group.start_soon(self._turn_session)
                self._dispatch_all()
                try:
                    while self._dispatchers or not (self._stopping or self._once):
                        await self._changed.wait()
                finally:
                    self._group.cancel_scope.cancel()
                    self.session.wake()
            patience = _FLAGS_WHEN_STOPPED if self._stopping else PATIENCE
        finally:
            self._group = None
            with anyio.CancelScope(shield=True):
                await self.workers.run(partial(self._close, patience))

    def _start(self) -> dict[str, object]:
        session = self.session
        session.start(self._subscriptions, settle=SETTLED_BY if self._once else 0.25)
        ours = {queue.stored.id: queue.stored for queue in session.queues if queue.stored}
        try:
            with session.journal.transaction() as db:
                counts = deliveries.counts(db)
        except JournalError:  # already logged; the session recovers by itself
            counts = []
        return {
            "roots": list(session.settings.roots),
            "inboxes": len(session.intake.survey.known),
            "subscriptions": len(ours),
            "backlog": sum(
                count.pending
                for count in counts
                if count.subscription in ours and ours[count.subscription].covers(count.inbox)
            ),
        }

    def _close(self, patience: float) -> None:
        self.session.close(patience)
        if self._once:
            self.session.faults.log_lasting(final=True)

    async def _turn_session(self) -> None:
        while True:
            await self.workers.run(partial(self.session.step, 5))
            for queue in self.session.queues:
                dispatcher = self._dispatchers.get(queue)
                if queue.is_woken:
                    (dispatcher.bell if dispatcher else self.mail).ring()
                if dispatcher:
                    dispatcher.log_slow_handlers()

    def _dispatch_all(self) -> None:
        for queue in self.session.queues:
            if queue in self._dispatchers:
                self._dispatchers[queue].bell.ring()
            elif queue.subscription.handler and self._group and not self._stopping:
                queue.backlog_only = self._once
                local = not self.session.settings.poll
                self._dispatchers[queue] = Dispatcher(queue, self.workers, local)
                self._group.start_soon(self._dispatch, queue)

    async def _dispatch(self, queue: Queue) -> None:
        while True:
            await self._dispatchers[queue].run()
            if self._stopping or self._once:
                break
            if await self.workers.run(partial(self.session.release, queue)):
                self._released_totals += queue.totals
                break
        del self._dispatchers[queue]
        self._changed.ring()
