"""Waiting inside a tool call, for clients that may give the call up without saying so."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count

import anyio
from mcp.server.mcpserver import Context

from inboxd.runtime.threads import task_group

LONGEST_WAIT = 50.0  # clients commonly give up after 60 s
PROGRESS_EVERY = 5.0


class Waits:
    """A wait that its client has given up would take mail and hand it to nobody."""

    def __init__(self) -> None:
        self._waits: dict[anyio.CancelScope, str] = {}

    def end_earlier(self, tool: str) -> None:
        """A new call shows that the client has moved on. Only asks are made side by side."""
        for scope, waiting in list(self._waits.items()):
            if not waiting == tool == "ask":
                scope.cancel()

    @asynccontextmanager
    async def waiting(self, tool: str, context: Context) -> AsyncIterator[anyio.CancelScope]:
        """The block is cancelled by the client's next call, and sends progress meanwhile."""
        async with task_group() as group:
            self._waits[group.cancel_scope] = tool
            group.start_soon(_send_progress, context)
            try:
                yield group.cancel_scope
            finally:
                del self._waits[group.cancel_scope]
                group.cancel_scope.cancel()


async def _send_progress(context: Context) -> None:
    for beat in count(1):
        await anyio.sleep(PROGRESS_EVERY)
        await context.report_progress(beat * PROGRESS_EVERY, message="waiting for mail")
