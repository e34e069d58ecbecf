"""`listen`: a consumer that fetches its own mail, for agents that are busy for minutes a turn."""

import math
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Self, Unpack

import anyio

from inboxd.api import help
from inboxd.api.oneshot import FilterAndWhere, id_of, split_where
from inboxd.engine.core import TICK
from inboxd.engine.run import Run
from inboxd.engine.scheduler import NOTHING, Limits, Standing
from inboxd.engine.shell import Engine
from inboxd.mailbox.settings import resolve, with_poll
from inboxd.values.errors import JournalError, NotFoundError, UsageError
from inboxd.values.event import Event
from inboxd.values.options import options_of
from inboxd.values.outcome import DONE
from inboxd.values.subscription_options import SubscriptionOptions, make_subscription

_OPTIONS = options_of(SubscriptionOptions)


class Listener:
    """Iterate over it for one event at a time, or over `batches()`; then `ack`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        (self._scheduler,) = engine.core.subscriptions
        # Claimed but not handed over, so that a cancelled wait drops nothing.
        self._claimed: deque[Run] = deque()
        self._handed_over: dict[str, list[Run]] = {}

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        return (await self._next(1))[0]

    def batches(self) -> AsyncIterator[list[Event]]:
        """Each batch is all the mail that came since the last, and is never empty."""
        return _Batches(self)

    async def ack(self, *mail: Event | str) -> None:
        """Record that `mail`, as events or ids, was handled. The read flags follow."""
        self._require_open()
        ids = [id_of(message) for message in mail]
        for message, id_ in zip(mail, ids, strict=True):
            if id_ not in self._handed_over and not isinstance(message, Event):
                raise NotFoundError(f"this listener holds no message with the id {id_!r}")
        for id_ in ids:
            if held := self._handed_over.get(id_):  # else it was acknowledged before
                self._scheduler.end(held.pop(0), DONE)
                if not held:
                    del self._handed_over[id_]
        with anyio.CancelScope(shield=True), suppress(JournalError):  # kept for the next write
            await self._engine.workers.run(
                partial(self._engine.core.advance, self._scheduler, NOTHING)
            )
        self._engine.mail.ring()  # that may have taken the news that another task waits for

    def _require_open(self) -> None:
        if self._scheduler.standing is Standing.CLOSED:
            raise UsageError("the listen block has ended")

    def _claim(self, most: float) -> None:
        self._claimed += self._engine.core.advance(self._scheduler, Limits(most))

    async def _next(self, most: float) -> list[Event]:
        while True:
            self._require_open()
            try:
                await self._engine.workers.run(partial(self._claim, most - len(self._claimed)))
                longest = self._scheduler.seconds_to_wait()
            except JournalError:
                longest = TICK
            if self._claimed:
                batch = [self._claimed.popleft() for _ in range(int(min(most, len(self._claimed))))]
                for run in batch:
                    self._handed_over.setdefault(run.events[0].id, []).append(run)
                return [run.events[0] for run in batch]
            await self._engine.mail.wait(longest)


class _Batches:
    """Not a generator, which a timeout around one wait would finish for good."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Event]:
        return await self._listener._next(math.inf)


@asynccontextmanager
@help.explained(
    inboxes="Each is member@team, and either side may be a glob.",
    poll=help.POLL,
    **{key: _OPTIONS[key].help for key in ("name", "force", "join", "attempts", "standby")},
)
async def listen(
    *inboxes: str,
    name: str | None = None,
    force: bool = False,
    join: bool = False,
    attempts: int | None = None,
    poll: float | None = None,
    standby: bool = False,
    **given: Unpack[FilterAndWhere],
) -> AsyncIterator[Listener]:
    """Consume these inboxes. What is never acknowledged is unread again when the block ends."""
    where, filters = split_where(given)
    terms = {"name": name, "force": force, "join": join, "attempts": attempts, "standby": standby}
    subscription = make_subscription(
        "listen", {**filters, **terms, "inboxes": inboxes, "mark_read": True}
    )
    engine = Engine(with_poll(resolve(where), poll), [subscription])
    async with engine.running():
        yield Listener(engine)
