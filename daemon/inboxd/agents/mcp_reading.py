"""How the MCP tools wait for mail, and hand it over in pages that every client takes whole."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import replace
from itertools import count
from typing import Any

import anyio.lowlevel
from mcp.server.mcpserver import Context

import inboxd
from inboxd.api.listen import listening
from inboxd.runtime.threads import task_group
from inboxd.values.address import Address
from inboxd.values.event import Event, answered_ids, is_ask, is_progress, shown_sender
from inboxd.values.subscription import make_subscription
from inboxd.values.text import json_line

PROGRESS_EVERY = 5.0
# Codex is reported to cut a result at 10 KiB, and Claude Code turns a large one into a file's path.
PAGE_BYTES = 8000
PARALLEL_WITHIN = 10.0  # the calls that a model makes in one answer reach us this close together
MORE_THAN_A_PAGE = PAGE_BYTES // 64  # messages; even an empty one takes more than 64 bytes
CALLER: ContextVar[Address] = ContextVar("inboxd_member")  # of the present tool call


class Waits:
    """The tool calls that are waiting for mail.

    A client may give a call up without saying so. Its wait would then take mail and hand it to
    nobody, so the client's next call ends it. An ask is meant to run beside other calls, and is
    ended only by a later `read_messages`, which shows that the model looks for the answer there.
    """

    def __init__(self) -> None:
        self._waits: dict[anyio.CancelScope, tuple[Address, str, float]] = {}  # who, what, since

    def end_earlier(self, tool: str) -> None:
        """End the waits from before this call of `tool`."""
        for scope, (who, waiting, since) in list(self._waits.items()):
            is_later = anyio.current_time() > since + PARALLEL_WITHIN
            if who == CALLER.get() and (waiting != "ask" or (tool == "read_messages" and is_later)):
                scope.cancel()

    @asynccontextmanager
    async def waiting(self, tool: str, context: Context) -> AsyncIterator[anyio.CancelScope]:
        """The block is cancelled by a later call. It sends progress."""
        async with task_group() as group:
            self._waits[group.cancel_scope] = CALLER.get(), tool, anyio.current_time()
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


class PageReader:
    """Takes unread mail a page at a time, so that a call that is cancelled loses none."""

    def __init__(self, address: str, where: inboxd.Where, waits: Waits) -> None:
        self._address, self._where, self._waits = address, where, waits
        self._undelivered: list[dict[str, Any]] = []
        self._one_at_a_time = anyio.Lock()

    async def take(self, wait: float, context: Context) -> tuple[list[dict[str, Any]], int]:
        """A page, which is now marked read, and how many more messages wait."""
        async with self._one_at_a_time:
            try:
                unread = await self._count_unread()
            except inboxd.NotFoundError:
                if not wait:  # Claude Code makes an inbox only with its first message
                    raise
                unread = 0
            if not self._undelivered and (unread or wait):
                unread = await self._fill_page(unread, wait, context)
            # A page that is marked read as the call is cancelled stays here, for the next call.
            await anyio.lowlevel.checkpoint_if_cancelled()
            page, self._undelivered = self._undelivered, []
            return page, unread

    async def _count_unread(self) -> int:
        return len(await inboxd.aread(self._address, peek=True, **self._where))

    async def _fill_page(self, unread: int, wait: float, context: Context) -> int:
        """Returns how many messages are left. Those that were taken and do not fit go back."""
        # This is no `listen`, whose acknowledgement would say that a task is done.
        reading = make_subscription("mcp", {"inboxes": self._address, "mark_read": True})
        async with listening(
            inboxd.settings(**self._where), replace(reading, staged=True)
        ) as inbox:
            batch = await inbox.take(MORE_THAN_A_PAGE)
            if wait and not batch:
                async with self._waits.waiting("read_messages", context) as scope:
                    scope.deadline = anyio.current_time() + wait
                    batch = [await anext(inbox)]
                if batch:
                    batch += await inbox.take(MORE_THAN_A_PAGE - 1)
            # A short batch is all that we can have, and `unread` includes what others hold.
            if len(batch) < MORE_THAN_A_PAGE:
                unread = len(batch)
            elif unread < len(batch):  # mail has come since it was counted
                unread = max(len(batch), await self._count_unread())
            await anyio.lowlevel.checkpoint_if_cancelled()
            fitting = batch[: len(page_of(batch))]
            with anyio.CancelScope(shield=True):
                self._undelivered = page_of(begun := await inbox.begin(*fitting))
            await inbox.ack(*begun)
        return unread - len(fitting)


def _size(value: object) -> int:
    return len(json_line(value).encode())


def page_entry(event: Event, offset: int = 0) -> dict[str, Any]:
    """A text that is too long for a page is cut, and `next_offset` says where its rest begins."""
    message: dict[str, Any] = {
        "id": event.id,
        "from": shown_sender(event)[:300],
        "text": "",
        "timestamp": event.timestamp and event.timestamp[:100],
        "type": event.type,
        **({"priority": event.priority} if event.priority else {}),
        **({"awaits": "reply"} if is_ask(event) or event.is_task else {}),
        **({"progress": True} if is_progress(event) else {}),
        **({"re": answered_ids(event)[-1]} if answered_ids(event) else {}),
    }
    room, text = PAGE_BYTES - _size(message) - 100, event.text[offset : offset + PAGE_BYTES]
    while _size(text) > room:
        text = text[: min(len(text) - 1, len(text) * room // _size(text))]
    if offset + len(text) < len(event.text):
        message |= {"next_offset": offset + len(text), "length": len(event.text)}
    return message | {"text": text}


def page_of(events: Iterable[Event]) -> list[dict[str, Any]]:
    """As many messages as fit a page, from the front of `events`, and at least one."""
    page: list[dict[str, Any]] = []
    for event in events:
        if _size([*page, message := page_entry(event)]) > PAGE_BYTES and page:
            break
        page.append(message)
    return page


def notes_on_cuts(messages: Iterable[dict[str, Any]]) -> list[str]:
    return [
        f"The text of {each['id']} goes on: call fetch_messages with that id and"
        f" offset={each['next_offset']}."
        for each in messages
        if "next_offset" in each
    ]
