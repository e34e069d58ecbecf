"""Taking a page of unread mail, so that a call that is cancelled loses none."""

import math
from typing import Any

import anyio
import anyio.lowlevel
from mcp.server.mcpserver import Context

import inboxd
from inboxd.agents.mcp.pages import page_of
from inboxd.agents.mcp.waits import Waits

_TO_CLAIM = 2.0  # for mail that was seen to be unread, in case another consumer has claimed it


class Reader:
    def __init__(self, address: str, where: inboxd.Where, waits: Waits) -> None:
        self._address, self._where, self._waits = address, where, waits
        self._undelivered: list[dict[str, Any]] = []
        self._one_at_a_time = anyio.Lock()

    async def take(self, wait: float, context: Context) -> tuple[list[dict[str, Any]], int]:
        """A page, which is now marked read, and how many more messages wait."""
        async with self._one_at_a_time:
            try:
                unread = len(await inboxd.aread(self._address, peek=True, **self._where))
            except inboxd.NotFoundError:
                if not wait:  # Claude Code makes an inbox only with its first message
                    raise
                unread = 0
            if not self._undelivered and (unread or wait):
                unread = await self._take(max(wait, _TO_CLAIM if unread else 0), context)
            # A page that is marked read as the call is cancelled stays here, for the next call.
            await anyio.lowlevel.checkpoint_if_cancelled()
            page, self._undelivered = self._undelivered, []
            return page, unread

    async def _take(self, wait: float, context: Context) -> int:
        batch: list[inboxd.Event] = []
        async with inboxd.listen(self._address, **self._where) as inbox:
            async with self._waits.waiting("read_messages", context) as scope:
                scope.deadline = anyio.current_time() + wait
                batch = await anext(inbox.batches())
                scope.deadline = math.inf
            await anyio.lowlevel.checkpoint_if_cancelled()
            self._undelivered = page_of(batch)
            await inbox.ack(*batch[: len(self._undelivered)])
        return len(batch) - len(self._undelivered)
