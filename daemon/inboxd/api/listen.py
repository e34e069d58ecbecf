"""`listen`: a consumer that fetches its own mail, for agents that are busy for minutes a turn."""

import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Self, Unpack

import anyio

from inboxd.api import calls
from inboxd.api.calls import split_where
from inboxd.api.oneshot import id_of
from inboxd.engine.core import TICK, Window
from inboxd.engine.shell import Engine
from inboxd.journal.locks import PATIENCE
from inboxd.mailbox.settings import Settings, Where, resolve, with_poll
from inboxd.runtime import cancel
from inboxd.values import options
from inboxd.values.errors import JournalError, JournalReplacedError, NotFoundError, UsageError
from inboxd.values.event import Event
from inboxd.values.lineage import HANDLING
from inboxd.values.options import parse_option, whole_number
from inboxd.values.outcome import DONE, RELEASED, SLOWED, Outcome
from inboxd.values.subscription import (
    Action,
    ListenOptions,
    Subscription,
    make_subscription,
)


class _ListenAndWhere(ListenOptions, Where, total=False):
    pass


class Listener:
    """Iterate over it for one event at a time, or over `batches()`; then `ack`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._taker = engine, engine.core.taker
        self._journal = engine.core.journal.within(TICK)
        self._claim = partial(engine.core.take_for, self._taker)
        # Claimed but not handed over, so that a cancelled wait drops nothing.
        self._claimed: deque[Window] = deque()
        self._handed_over: dict[str, list[Window]] = {}
        self._is_shared = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        return (await self._next(1))[0]

    def batches(self) -> AsyncIterator[list[Event]]:
        """Each batch is all the mail that came since the last, and is never empty."""
        return _Batches(self)

    async def take(self, most: int | None = None) -> list[Event]:
        """The mail that can be had now, up to `most` messages. It does not wait for any."""
        limit = parse_option("most", most, whole_number(1), default=math.inf)
        deadline = anyio.current_time() + PATIENCE
        try:
            while True:
                try:
                    if (events := await self._take(limit)) or not self._taker.awaits_a_roster:
                        return events
                except JournalReplacedError:  # the engine is now setting up in the new one
                    if anyio.current_time() > deadline:
                        raise
                await anyio.sleep(cancel.SLICE)
        finally:
            self._engine.mail.ring()  # this may have used up the news that another task waits for

    async def release(self, *mail: Event | str) -> None:
        """Put `mail` back unhandled, using up no attempt. Any consumer may then take it."""
        await self._end(mail, RELEASED)

    async def ack(self, *mail: Event | str) -> None:
        """Record that `mail`, as events or ids, was handled. The read flags follow."""
        await self._end(mail, DONE)

    async def reject(self, *mail: Event | str, reason: str) -> None:
        """Make the deliveries of `mail` dead. The `reason` goes to the log and to `why`."""
        await self._end(mail, Outcome("rejected", reason))

    async def withdrawn(self) -> list[Event]:
        """The mail that this listener held, and that has since been read, dropped or revoked.

        It is held no longer. Call this before beginning on mail that was taken a while ago.
        """
        self._require_open()
        with suppress(JournalError):  # in doubt the mail is still wanted
            return await self._release_withdrawn(self._held(), begins=False)
        return []

    async def begin(self, *mail: Event | str) -> list[Event]:
        """With `staged`: call this just before anybody is shown `mail`. Returns what may be shown.

        From here on it cannot be unsent, and does not expire. The rest is withdrawn, and held no
        longer. Raises FileError if the journal cannot be written, and nothing may be shown then.
        """
        held = {window: window.events[0] for window in self._windows_of(mail)}
        await self._release_withdrawn(list(held), begins=True)
        return [event for window, event in held.items() if window.run]

    async def _count_as_unseen(self, *mail: Event) -> None:
        """For our own driver: `mail` was given to `begin`, and then reached nobody after all."""
        with suppress(JournalError):  # in doubt it has been had
            undo = partial(self._taker.count_as_unseen, self._journal, self._windows_of(mail))
            await self._engine.workers.run(undo)

    async def slow(self, *mail: Event | str) -> None:
        """Say that `mail` is held back as part of a loop. `status` shows the member as blocked."""
        await self.report(*mail, note=SLOWED)

    async def slowed(self) -> list[Event]:
        """The mail that was given to `slow`, and not since to `report` or to `inboxd retry`."""
        self._require_open()
        windows = await self._engine.workers.run(
            partial(self._taker.slowed, self._engine.core.journal, self._held())
        )
        return [event for window in windows for event in window.events]

    def _held(self) -> list[Window]:
        return [window for windows in self._handed_over.values() for window in windows]

    async def _release_withdrawn(self, windows: list[Window], *, begins: bool) -> list[Event]:
        events = {window: window.events[0] for window in windows}
        release = partial(self._taker.release_withdrawn, self._journal, windows, begins=begins)
        for window in (gone := await self._engine.workers.run(release)):
            id_ = events[window].id
            if rest := [each for each in self._handed_over.pop(id_, []) if each is not window]:
                self._handed_over[id_] = rest
        if gone:
            self._engine.mail.ring()
        return [events[window] for window in gone]

    async def report(self, *mail: Event | str, note: str) -> None:
        """Say how far `mail` has got, in a `note` that `why` shows until it is acknowledged."""
        await self._show(
            partial(self._taker.note_progress, self._journal, self._windows_of(mail), note)
        )

    async def set_busy(self, busy: bool) -> None:
        """Have `status` show the member as `busy` or else idle, whatever mail it holds."""
        await self._show(partial(self._taker.note_busy, self._journal, busy))

    def share(self) -> dict[str, str]:
        """Variables for another program that answers this mail, such as a child process.

        What it sends through inboxd then follows from the mail last given to `follow`.
        """
        return {"INBOXD_RECEIPT": self._share(None), "INBOXD_THREAD": ""}

    def _share(self, receipt: str | None) -> str:
        """A launched agent was given its `receipt` before this listener began."""
        self._is_shared = True
        return self._taker.following.share(receipt)

    def follow(self, *mail: Event | str) -> None:
        """After `share`: what is sent from now on joins the thread of `mail`, or of none."""
        self._taker.following.follow(self._windows_of(mail))

    def _windows_of(self, mail: Sequence[Event | str]) -> list[Window]:
        """An event that is not held was acknowledged before, but an id may be a typo."""
        self._require_open()
        windows = []
        for message in mail:
            held = self._handed_over.get(id_ := id_of(message), [])
            if not held and not isinstance(message, Event):
                raise NotFoundError(f"this listener holds no message with the id {id_!r}")
            windows += held[:1]
        return windows

    async def _end(self, mail: Sequence[Event | str], outcome: Outcome) -> None:
        self._windows_of(mail)  # so that a bad id ends none of the others
        for id_ in map(id_of, mail):
            if held := self._handed_over.get(id_):
                self._taker.finish(held.pop(0), outcome)
                if not held:
                    del self._handed_over[id_]
        with anyio.CancelScope(shield=True), suppress(JournalError):  # kept for the next write
            await self._engine.workers.run(partial(self._claim, 0))
        self._engine.mail.ring()  # that take may have used up the news that another task waits for

    async def _show(self, note: Callable[[], None]) -> None:
        with suppress(JournalError):  # no delivery depends on what `status` and `why` show
            await self._engine.workers.run(note)

    def _require_open(self) -> None:
        if not self._taker.is_open:
            raise UsageError("the listen block has ended")

    async def _take(self, most: float) -> list[Event]:
        self._require_open()
        await self._engine.workers.run(
            lambda: self._claimed.extend(self._claim(most - len(self._claimed)))
        )
        batch = [self._claimed.popleft() for _ in range(int(min(most, len(self._claimed))))]
        for window in batch:
            self._handed_over.setdefault(window.events[0].id, []).append(window)
        if batch and not self._is_shared:
            self._taker.following.follow(batch)
            HANDLING.set(self._taker.following.origin)  # in the caller's own task
        return [window.events[0] for window in batch]

    async def _next(self, most: float) -> list[Event]:
        while True:
            try:
                if events := await self._take(most):
                    return events
                longest = self._taker.seconds_to_wait()
            except JournalError:
                longest = TICK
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
@calls.explained(
    inboxes="Each is member@team, and either side may be a glob.",
    poll=calls.POLL,
    staged="Mail that is held can be unsent, and expires, until it is given to `begin`.",
)
async def listen(
    *inboxes: str, poll: float | None = None, staged: bool = False, **given: Unpack[_ListenAndWhere]
) -> AsyncIterator[Listener]:
    """Consume these inboxes. What is never acknowledged is unread again when the block ends."""
    where, terms = split_where(given)
    options.parse_options(terms, options.parsers_of(ListenOptions))  # which refuses any others
    subscription = make_subscription(Action.LISTEN, terms | {"inboxes": inboxes, "mark_read": True})
    settings = with_poll(resolve(where), poll)
    async with listening(settings, replace(subscription, staged=bool(staged))) as listener:
        yield listener


@asynccontextmanager
async def listening(settings: Settings, subscription: Subscription) -> AsyncIterator[Listener]:
    engine = Engine(settings, [subscription])
    async with engine.running():
        listener, outer = Listener(engine), HANDLING.get()
        try:
            yield listener
        finally:
            engine.core.taker.following.follow([])
            HANDLING.set(outer)
