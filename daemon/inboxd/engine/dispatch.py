"""Running one subscription's handler on the deliveries that its queue starts."""

import math
import time
from contextlib import suppress
from functools import partial

import anyio.lowlevel
from anyio.abc import TaskGroup

from inboxd.engine import log
from inboxd.engine.delivery import Delivery
from inboxd.engine.queue import Queue
from inboxd.engine.session import TICK
from inboxd.engine.threads import Bell, Workers, task_group
from inboxd.values.errors import JournalError
from inboxd.values.outcome import INTERRUPTED, Outcome

STILL_RUNNING_EVERY = 60.0


class Dispatcher:
    def __init__(self, queue: Queue, workers: Workers, roots_are_local: bool) -> None:
        self.bell = Bell()
        self.stopping = False
        self._queue, self._workers = queue, workers
        self._roots_are_local = roots_are_local  # on a network mount even a `stat` may be slow
        self._next_notices: dict[Delivery, float] = {}  # of each handler that is running

    async def run(self) -> None:
        """Returns once it is stopping, retired or done with its backlog, and no handler runs."""
        queue = self._queue
        async with task_group() as handlers:
            while True:
                try:
                    if (started := self._advance_quickly()) is None:
                        started = await self._workers.run(partial(queue.advance, self._most))
                except JournalError:
                    if self.stopping:
                        return  # closing the queue tries once more to record what has ended
                    await self.bell.wait(TICK)
                    continue
                for delivery in started:
                    handlers.start_soon(self._work, handlers, delivery)
                if not queue.running and (
                    self.stopping or queue.retired or (queue.backlog_only and queue.is_drained)
                ):
                    return
                await self.bell.wait(queue.seconds_to_wait())

    @property
    def _most(self) -> int | None:
        return 0 if self.stopping else None

    def _advance_quickly(self) -> list[Delivery] | None:
        return self._queue.advance_quickly(self._most) if self._roots_are_local else None

    async def _work(self, handlers: TaskGroup, first: Delivery) -> None:
        """Go on to the next delivery while that is quick: a task for each slows a backlog."""
        started: list[Delivery] | None = [first]
        while started:
            delivery, *others = started
            for other in others:
                handlers.start_soon(self._work, handlers, other)
            await self._handle(delivery)
            started = None
            with suppress(JournalError):
                started = self._advance_quickly()
            if not started or self._queue.seconds_to_wait() < math.inf:
                self.bell.ring()
            await (
                anyio.lowlevel.checkpoint()
            )  # a handler that never awaits must not starve the host

    async def _handle(self, delivery: Delivery) -> None:
        assert delivery.subscription.handler
        outcome = INTERRUPTED
        self._next_notices[delivery] = delivery.started + STILL_RUNNING_EVERY
        try:
            if not self.stopping:
                outcome = await delivery.subscription.handler(delivery.event)
        except SystemExit:  # counts, so that a message that ends the process every time dies
            outcome = Outcome("failed", "the handler ended the process")
            raise
        finally:
            del self._next_notices[delivery]
            self._queue.end(delivery, outcome)

    def log_slow_handlers(self) -> None:
        now = time.monotonic()
        for delivery, due in self._next_notices.items():
            if due <= now:
                self._next_notices[delivery] = now + (duration := now - delivery.started)
                log.info("still_running", **delivery.log_fields(), duration=round(duration, 1))
