"""One member's mail as MCP tools, over standard input and output."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

import inboxd
from inboxd.mailbox.settings import Where
from inboxd.values.address import Address
from inboxd.values.errors import InboxdError, RefusedError
from inboxd.values.event import Event, inbox_of
from inboxd.values.text import encodable, json_line


@contextmanager
def _explained() -> Iterator[None]:
    """The SDK hides the text of any other exception from the model."""
    try:
        yield
    except InboxdError as error:
        raise ToolError(encodable(str(error))) from None


def _brief(event: Event) -> dict[str, Any]:
    keys = ("id", "from", "timestamp", "type", "text")
    return {key: value for key, value in event.to_dict().items() if key in keys}


def make_server(me: Address, where: Where) -> MCPServer:
    server = MCPServer(
        "inboxd",
        version=version("inboxd"),
        instructions=f"You are {me.member} in the team {me.team}. These tools carry your mail.",
        log_level="ERROR",
    )
    # Results are JSON text, which can carry the lone surrogates that inboxes hold.
    tool = server.tool(structured_output=False)

    @tool
    async def send_message(to: str, text: str) -> str:
        """Send text to a teammate's name, to member@team, or to * for your whole team."""
        with _explained():
            sent = await inboxd.asend(to, text, sender=str(me), **where)
        return json_line([{"id": event.id, "to": str(inbox_of(event))} for event in sent])

    @tool
    async def read_messages(wait: float = 0) -> str:
        """Take your unread messages and mark them read. With none, wait up to `wait` seconds."""
        with _explained():
            events = await inboxd.aread(str(me), wait=wait or None, **where)
        return json_line([_brief(event) for event in events])

    @tool
    async def ask(to: str, text: str, timeout: float = 60) -> str:
        """Send a question to one member, and wait up to `timeout` seconds for the answer."""
        with _explained():
            answer = await inboxd.aask(to, text, sender=str(me), timeout=timeout, **where)
        return json_line(_brief(answer))

    @tool
    async def reply(
        id: str, text: str | None = None, approve: bool = False, reject: bool = False
    ) -> str:
        """Answer a message of yours by its id. Approve or reject answers a request."""
        with _explained():
            message = await inboxd.ashow(id, **where)
            if not me.matches(inbox_of(message)):  # an agent must not approve its own request
                raise RefusedError(f"{message.id} was sent to {inbox_of(message)}, not to you")
            sent = await inboxd.areply(message, text, approve=approve, reject=reject, **where)
        return json_line({"id": sent.id, "to": str(inbox_of(sent))})

    @tool
    async def list_members(team: str | None = None) -> str:
        """List the members of your team, or of another."""
        with _explained():
            shown = await inboxd.ashow_team(team or me.team, **where)
        members = shown.members or tuple(shown.unread)
        return json_line({"team": shown.name, "leader": shown.leader, "members": members})

    @tool
    async def create_team(name: str, members: list[str] | None = None) -> str:
        """Create a team with you as its leader."""
        with _explained():
            made = await inboxd.acreate_team(name, me.member, members or (), **where)
        return json_line({"team": made.name, "leader": made.leader, "members": made.members})

    @tool
    async def delete_team(name: str, force: bool = False) -> str:
        """Delete a team and all its mail. Refused while it has unread mail, unless forced."""
        with _explained():
            await inboxd.adelete_team(name, force=force, **where)
        return json_line({"deleted": name})

    return server
