"""The tools."""

from collections.abc import Awaitable, Callable
from functools import wraps
from importlib.metadata import version
from typing import Any, TypeVar

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ToolAnnotations

import inboxd
from inboxd.agents.mcp.pages import brief, notes_on_cuts, page_of, result
from inboxd.agents.mcp.reading import Reader
from inboxd.agents.mcp.waits import LONGEST_WAIT, Waits
from inboxd.values.address import Address
from inboxd.values.event import inbox_of
from inboxd.values.text import counted, encodable

T = TypeVar("T", bound=Callable[..., Awaitable[CallToolResult]])
_ARRIVES_BY_ITSELF = "Your mail arrives by itself: if there is any, it follows this result."


def make_server(me: Address, where: inboxd.Where, *, launched: bool = False) -> MCPServer:
    """A `launched` agent gets its mail from `launch`, which pre-approves every tool here."""
    server = MCPServer(
        "inboxd",
        version=version("inboxd"),
        instructions=f"You are {me.member} in the team {me.team}. These tools carry your mail.",
        log_level="ERROR",
    )
    waits = Waits()
    reader = Reader(str(me), where, waits)

    def tool(*, read_only: bool = False, destructive: bool = False) -> Callable[[T], T]:
        """A tool with no annotations counts as destructive, and clients then ask their user."""
        hints = ToolAnnotations(
            read_only_hint=read_only, destructive_hint=destructive, open_world_hint=False
        )

        def register(call: T) -> T:
            @wraps(call)
            async def run(**arguments: Any) -> CallToolResult:
                waits.end_earlier(call.__name__)
                try:
                    return await call(**arguments)
                except inboxd.InboxdError as error:  # the SDK hides the text of other exceptions
                    raise ToolError(encodable(str(error))) from None

            server.tool(annotations=hints, structured_output=False)(run)
            return call

        return register

    @tool()
    async def send_message(to: str, text: str) -> CallToolResult:
        """Send text to a teammate's name, to member@team, or to * for your whole team."""
        events = await inboxd.asend(to, text, sender=str(me), **where)
        sent = [{"id": event.id, "to": event.address} for event in events]
        return result(sent, {"sent": sent})

    @tool()
    async def read_messages(context: Context, wait: float = 0) -> CallToolResult:
        """Take a page of your unread messages, and mark those read. It says how many more wait.

        With none, wait up to `wait` seconds, and 50 at most.
        """
        if not wait >= 0:
            raise inboxd.UsageError("wait must be 0 or more seconds")
        if launched:  # a subagent has this tool too, and must not take the mail with it
            async with waits.waiting("read_messages", context):
                await inboxd.aread(str(me), peek=True, wait=min(wait, LONGEST_WAIT), **where)
            return result([], {"messages": [], "more": 0}, [_ARRIVES_BY_ITSELF])
        page, more = await reader.take(min(wait, LONGEST_WAIT), context)
        notes = notes_on_cuts(page)
        if more:
            notes.append(f"{counted(more, 'more message')} unread: call read_messages again.")
        return result(page, {"messages": page, "more": more}, notes)

    @tool(read_only=True)
    async def fetch_messages(
        id: str | None = None, offset: int = 0, thread: bool = False
    ) -> CallToolResult:
        """Look at mail again, read or not, and mark nothing.

        With `id`, that message's text from character `offset` on. With `id` and `thread`, its
        thread from message number `offset` on. With no `id`, your own mail, newest first, from
        number `offset` on.
        """
        if offset < 0:
            raise inboxd.UsageError("offset must be 0 or more")
        if id and not thread:
            page, more = [brief(await inboxd.ashow(id, **where), offset)], 0
        else:
            if id:
                events = (await inboxd.alog(thread=id, limit=None, **where))[offset:]
            else:  # more than a page can hold
                events = (await inboxd.alog(str(me), limit=offset + 200, **where))[::-1][offset:]
            page = page_of(events)
            more = len(events) - len(page)
        notes = notes_on_cuts(page)
        if more:
            notes.append(f"There are more: call again with offset={offset + len(page)}.")
        return result(page, {"messages": page}, notes)

    @tool()
    async def ask(context: Context, to: str, text: str, timeout: float = 60) -> CallToolResult:
        """Send a question to one member, and wait up to `timeout` seconds, and 50 at most.

        An answer that comes later is ordinary mail, for read_messages.
        """
        answer, seconds = None, min(timeout, LONGEST_WAIT)
        async with waits.waiting("ask", context):
            answer = await inboxd.aask(to, text, sender=str(me), timeout=seconds, **where)
        if not answer:
            raise inboxd.TimedOutError("another call ended the wait; read_messages gets the answer")
        return result(message := brief(answer), notes=notes_on_cuts([message]))

    @tool()
    async def reply(
        id: str, text: str | None = None, approve: bool = False, reject: bool = False
    ) -> CallToolResult:
        """Answer a message of yours by its id. Approve or reject answers a request."""
        message = await inboxd.ashow(id, **where)
        if not me.matches(inbox_of(message)):  # an agent must not approve its own request
            raise inboxd.RefusedError(f"{message.id} was sent to {inbox_of(message)}, not to you")
        sent = await inboxd.areply(message, text, approve=approve, reject=reject, **where)
        return result({"id": sent.id, "to": sent.address})

    @tool(read_only=True)
    async def list_members(team: str | None = None) -> CallToolResult:
        """List the members of your team, or of another, with what each is doing."""
        shown = await inboxd.ashow_team(team or me.team, **where)
        rows = (await inboxd.astatus(f"*@{shown.name}", **where)).inboxes
        presence = {
            row.member: {"state": row.state, "unread": row.unread, "last_active": row.last_active}
            for row in rows
        }
        members = shown.members or tuple(shown.unread)
        return result(
            {"team": shown.name, "leader": shown.leader, "members": members, "presence": presence}
        )

    if launched:
        return server

    @tool()
    async def create_team(name: str, members: list[str] | None = None) -> CallToolResult:
        """Create a team with you as its leader."""
        made = await inboxd.acreate_team(name, me.member, members or (), **where)
        return result({"team": made.name, "leader": made.leader, "members": made.members})

    @tool(destructive=True)
    async def delete_team(name: str, force: bool = False) -> CallToolResult:
        """Delete a team and all its mail. Refused while it has unread mail, unless forced."""
        await inboxd.adelete_team(name, force=force, **where)
        return result({"deleted": name})

    return server
