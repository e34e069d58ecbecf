"""Running one subscription's handler on the deliveries that its queue starts."""

import time
from functools import partial

from inboxd.engine import log
from inboxd.engine.delivery import Delivery
from inboxd.engine.queue import Queue
from inboxd.engine.session import TICK
from inboxd.engine.threads import Bell, Workers, task_group
from inboxd.values.errors import JournalError
from inboxd.values.outcome import INTERRUPTED, Outcome

STILL_RUNNING_EVERY = 60.0


class Dispatcher:
    def __init__(self, queue: Queue, workers: Workers) -> None:
        self.bell = Bell()
        self.stopping = False
        self._queue, self._workers = queue, workers
        self._next_notices: dict[Delivery, float] = {}  # of each handler that is running

    async def run(self) -> None:
        """Returns once it is stopping, retired or done with its backlog, and no handler runs."""
        queue = self._queue
        async with task_group() as handlers:
            while True:
                most = 0 if self.stopping else None
                try:
                    started = await self._workers.run(partial(queue.advance, most))
                except JournalError:
                    if self.stopping and not self._next_notices:
                        return
                    await self.bell.wait(TICK)
                    continue
                for delivery in started:
                    self._next_notices[delivery] = delivery.started + STILL_RUNNING_EVERY
                    handlers.start_soon(self._handle, delivery)
                if not queue.running and (
                    self.stopping or queue.retired or (queue.backlog_only and queue.is_drained)
                ):
                    return
                await self.bell.wait(queue.seconds_to_wait())

    async def _handle(self, delivery: Delivery) -> None:
        assert delivery.subscription.handler
        outcome = INTERRUPTED
        try:
            if not self.stopping:
                outcome = await delivery.subscription.handler(delivery.event)
        except SystemExit:  # counts, so that a message that ends the process every time dies
            outcome = Outcome("failed", "the handler ended the process")
            raise
        finally:
            del self._next_notices[delivery]
            self._queue.end(delivery, outcome)
            self.bell.ring()

    def log_slow_handlers(self) -> None:
        now = time.monotonic()
        for delivery, due in self._next_notices.items():
            if due <= now:
                self._next_notices[delivery] = now + (duration := now - delivery.started)
                log.info("still_running", **delivery.log_fields(), duration=round(duration, 1))
