"""A staged handler's `Staging`: the quiet mail that goes along with a claim, and what stops it."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

import anyio

from inboxd.engine.core import TICK, Core
from inboxd.engine.schedule import Window
from inboxd.journal import store
from inboxd.journal.rows import Message, State
from inboxd.runtime.threads import in_thread
from inboxd.values.errors import JournalError
from inboxd.values.event import Event

_LOOK_EVERY = 0.1  # for urgent mail


class StagedRun:
    """For one call of a handler. `hand_over` has the journal count the run's own mail as had."""

    def __init__(
        self, core: Core, window: Window, events: Sequence[Event],
        hand_over: Callable[[], Awaitable[bool]],
    ) -> None:  # fmt: skip
        self._core, self._window, self._events, self._hand_over = core, window, events, hand_over
        self._stored = window.stored  # the rows below mean nothing in a later journal
        self._began_at, self._rows = time.time(), dict[str, int]()
        self._along: list[Message] = []

    async def quiet_mail(self) -> list[Event]:
        look = partial(store.quiet_mail, self._core.journal, self._stored, self._window.inbox_id)
        found = await in_thread(look)
        self._rows = {event.id: seq for seq, event in found.items()}
        return list(found.values())

    async def begin(self, quiet: Sequence[Event]) -> list[Event]:
        if not await self._hand_over():
            return []

        def bring() -> None:
            journal, seqs = self._core.journal.within(TICK), [self._rows[each.id] for each in quiet]
            with suppress(JournalError):  # the quiet mail then waits for another turn
                self._along = store.bring_along(journal, self._stored, self._window.inbox_id, seqs)

        if quiet:
            await in_thread(bring)
        brought = {each.id for each in self._along}
        return [*(each for each in quiet if each.id in brought), *self._events]

    async def mark_quiet_read(self) -> None:
        await self.end(State.DONE)

    async def end(self, state: State = State.SKIPPED) -> None:
        """What cannot be recorded stays claimed, and comes again after the next start."""
        along, self._along = self._along, []
        if along:
            with anyio.CancelScope(shield=True), suppress(JournalError):
                end = partial(store.end_along, self._core.journal, self._stored, along, state)
                await in_thread(end)
                self._core.owe_flags([self._window.inbox])

    async def until_urgent(self) -> None:
        journal, window = self._core.journal, self._window
        while True:
            with suppress(JournalError):
                place = window.stored, window.inbox_id
                if await in_thread(partial(store.has_urgent_mail, journal, *place, self._began_at)):
                    return
            await anyio.sleep(_LOOK_EVERY)

    async def until_closed(self) -> None:
        look = partial(store.is_closed_by_its_sender, self._core.journal, self._events[-1].id)
        while True:
            await anyio.sleep(5 * _LOOK_EVERY)
            with suppress(JournalError):
                if await in_thread(look):
                    return
