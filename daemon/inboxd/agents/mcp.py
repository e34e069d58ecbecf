"""One member's mail as MCP tools, over standard input and output."""

import json
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial, wraps
from importlib.metadata import version
from typing import Any, Literal, TypeVar

import anyio
import anyio.lowlevel
from anyio.streams.memory import MemoryObjectSendStream
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.stdio import stdio_server
from mcp.types import CallToolResult, TextContent, Tool, ToolAnnotations

import inboxd
from inboxd import Event
from inboxd.agents.mcp_reading import (
    CALLER,
    MORE_THAN_A_PAGE,
    PageReader,
    Waits,
    notes_on_cuts,
    page_entry,
    page_of,
)
from inboxd.api.ask import StillOpenError
from inboxd.api.status import is_a_persons_row
from inboxd.mailbox.remotes import is_for_a_visitor
from inboxd.runtime.threads import in_thread, task_group
from inboxd.values.address import Address
from inboxd.values.event import inbox_of, own_id, shown_sender
from inboxd.values.lineage import SENT_BY
from inboxd.values.protocol import gist
from inboxd.values.text import counted, encodable, json_line

T = TypeVar("T", bound=Callable[..., Awaitable[CallToolResult]])
_ARRIVES_BY_ITSELF = "Your mail arrives by itself: if there is any, it follows this result."
# What an error tells a person to run, and what a model is told in its place.
_TOOLS_FOR_COMMANDS = {
    r"`inboxd team show [^`]*`": "list_members",
    r"`inboxd log`": "fetch_messages",
    r"; `inboxd (why|doctor)[^`]*` [^;]*": "",
    r"[;,] (see|or try|try) `inboxd [^`]*`": "",
    r"; --force [^;]*": "",
    r"(`inboxd team join [^`]*`) lets": r"ask your user to run \1, which lets",
}
_STILL_OPEN = (
    "The question is still open, so do not ask again. Its answer will come as mail: go on with"
    " other work, or end your turn."
)
LONGEST_WAIT = 50.0  # clients commonly give up after 60 s
_MOST_NOTES, _MOST_TASKS = 10, 20
_IF_KNOWN = ("reason", "detail", "agent", "folder", "branch", "host")
Priority = Literal["urgent", "quiet"]


# For a call's `_meta`: the member that makes it. It may also set the variables of the call's task.
Who = Callable[[Mapping[str, Any]], Awaitable[Address]]


class AgentsServer(MCPServer):
    async def run_stdio_async(self) -> None:
        """A client's probe for the newer protocol has a connection of its own.

        The SDK holds a connection to the protocol of its first request. But Copilot gives its probe
        up when we are slow to start, and its handshake in the older protocol would then be refused.
        """
        server = self._lowlevel_server
        async with stdio_server() as (incoming, outgoing), outgoing, task_group() as group:

            def connect() -> MemoryObjectSendStream[Any]:
                ours, its = anyio.create_memory_object_stream[Any]()
                options = server.create_initialization_options()
                group.start_soon(server.run, its, outgoing.clone(), options)
                return ours

            with connect() as probes, connect() as the_rest:
                async for each in incoming:
                    method = getattr(getattr(each, "message", None), "method", None)
                    await (probes if method == "server/discover" else the_rest).send(each)

    async def list_tools(self) -> list[Tool]:
        """Our tools are in every request to the model, so their schemas say nothing twice."""
        tools = await super().list_tools()
        for tool in tools:
            tool.description = " ".join((tool.description or "").split())
            schema = {key: value for key, value in tool.input_schema.items() if key != "title"}
            properties = {name: _terse(each) for name, each in schema["properties"].items()}
            tool.input_schema = schema | {"properties": properties}
        return tools


def _terse(schema: dict[str, Any]) -> dict[str, Any]:
    """An argument that may be left out need not also say that it may be null."""
    kind = next(iter(schema.get("anyOf", ())), schema)
    default = {"default": schema["default"]} if schema.get("default") else {}
    return {key: value for key, value in kind.items() if key not in ("title", "default")} | default


def _for_a_model(error: Exception) -> str:
    text = encodable(str(error))
    for command, tool in _TOOLS_FOR_COMMANDS.items():
        text = re.sub(command, tool, text)
    return text


def make_server(
    member: Address | Who, where: inboxd.Where, *, launched: bool = False,
    is_one_shot: bool = False,
    take_name: Callable[[Mapping[str, Any], str], Awaitable[Address]] | None = None,
) -> MCPServer:  # fmt: skip
    """A `launched` agent gets its mail from a courier, and every tool here is pre-approved.

    In a project, one server may serve several sessions, whose names can change.
    """
    fixed = member if isinstance(member, Address) else None
    you = f"You are {fixed.member} in the team {fixed.team}. " if fixed else ""
    server = AgentsServer(
        "inboxd",
        version=version("inboxd"),
        instructions=f"{you}These tools carry your mail.",
        log_level="ERROR",
    )
    waits = Waits()
    reader = PageReader(str(fixed), where, waits)

    def tool(*, read_only: bool = False, destructive: bool = False) -> Callable[[T], T]:
        """A tool with no annotations counts as destructive, and clients then ask their user."""
        hints = ToolAnnotations(
            read_only_hint=read_only, destructive_hint=destructive, open_world_hint=False
        )

        def register(call: T) -> T:
            @wraps(call)
            async def run(**arguments: Any) -> CallToolResult:
                try:
                    meta = _meta_of(arguments["context"])
                    CALLER.set(member if isinstance(member, Address) else await member(meta))
                    SENT_BY.set("agent")
                    waits.end_earlier(call.__name__)
                    return await call(**arguments)
                except inboxd.InboxdError as error:  # the SDK hides the text of other exceptions
                    raise ToolError(_for_a_model(error)) from None

            server.tool(annotations=hints, structured_output=False)(run)
            return call

        return register

    async def report_on(events: Sequence[Event]) -> tuple[list[dict[str, Any]], list[str]]:
        addresses = await in_thread(partial(_recipients_here, events, where))
        states, notes = await in_thread(partial(look_at_recipients, addresses, where))
        return [{"id": e.id, "to": e.address, **states.get(e.address, {})} for e in events], notes

    async def owed_to(address: str) -> list[inboxd.Task]:
        with suppress(inboxd.InboxdError):
            me, found = str(CALLER.get()), await inboxd.atasks(str(CALLER.get()), **where)
            had = (each for each in found if each.state in ("working", "stalled"))
            return [each for each in had if (each.address, each.sender_address) == (me, address)]
        return []

    @tool()
    async def send_message(
        context: Context, to: str, text: str, task: bool | None = None,
        priority: Priority | None = None, after: str | None = None, expires: str | None = None,
    ) -> CallToolResult:  # fmt: skip
        """Send text to a teammate's name, to member@team, or to * for your whole team.

        Mail to one other member, with no priority, is a task: its answer comes as mail, or you are
        told that none did. Set task=false if you need no answer. An urgent message stops the
        recipient before its next tool, and a quiet one does not wake it. `after` delays it, and at
        `expires` it is dropped if unread. Give each as 20m or 14:30.
        """
        events = await inboxd.asend(
            to, text, sender=str(CALLER.get()), task=task, priority=priority, after=after,
            expires=expires, **where,
        )  # fmt: skip
        sent, notes = await report_on(events)
        if not events[1:] and (owed := await owed_to(events[0].address)):
            new = "This is a new task, and" if events[0].is_task else "This"
            notes.append(f"{new} does not answer their task {owed[-1].id}: only reply does.")
        return result(sent, {"sent": sent}, notes)

    @tool()
    async def unsend(context: Context, id: str, erase: bool = False) -> CallToolResult:
        """Take back a message that you sent, unless its recipient has had it. A task of yours is
        closed even then. With `erase`, the text is also removed from what is stored.
        """
        message = await inboxd.ashow(id, **where)
        if message.sender_address != str(CALLER.get()):
            raise inboxd.RefusedError(
                f"{message.id} is from {message.sender_address}, not from you"
            )
        try:
            (done,) = await inboxd.aunsend(message, erase=erase, **where)
        except inboxd.TooLateError as error:
            if not (erase or message.is_task):
                raise
            if not erase:
                await inboxd.aclose_tasks(message, **where)
            note = f"It is {'erased' if erase else 'closed'}, but {error}."
            return result(asdict(error.results[0]), notes=[note])
        return result(asdict(done))

    async def read_messages(context: Context, wait: float = 0) -> CallToolResult:
        """Take a page of your unread messages, and mark those read. It says how many more wait.

        With none, wait up to `wait` seconds, and 50 at most.
        """
        page, more = await reader.take(_seconds_of(wait), context)
        notes = notes_on_cuts(page)
        if more:
            notes.append(f"{counted(more, 'more message')} unread: call read_messages again.")
        return result(page, {"messages": page, "more": more}, notes)

    async def wait_for_mail(context: Context, wait: float = 0) -> CallToolResult:
        """Wait up to `wait` seconds, and 50 at most, for mail. It then arrives by itself."""
        # A subagent has this tool too, and must not take the mail with it.
        async with waits.waiting("read_messages", context):
            await inboxd.aread(str(CALLER.get()), peek=True, wait=_seconds_of(wait), **where)
        return result([], {"messages": [], "more": 0}, [_ARRIVES_BY_ITSELF])

    if not launched:
        tool()(read_messages)
    elif is_one_shot:  # it cannot wait by ending its turn
        wait_for_mail.__name__ = "read_messages"
        tool()(wait_for_mail)

    @tool(read_only=True)
    async def fetch_messages(
        context: Context, id: str | None = None, offset: int = 0, thread: bool = False
    ) -> CallToolResult:
        """Look at mail again, read or not, and mark nothing.

        With `id`, that message's text from character `offset` on. With `id` and `thread`, its
        thread from message number `offset` on. With no `id`, your own mail, newest first, from
        number `offset` on.
        """
        if offset < 0:
            raise inboxd.UsageError("offset must be 0 or more")
        if id and not thread:
            page, more = [page_entry(await inboxd.ashow(id, **where), offset)], 0
        else:
            if id:
                events = (await inboxd.alog(thread=id, limit=None, **where))[offset:]
            else:
                limit = offset + MORE_THAN_A_PAGE
                events = (await inboxd.alog(str(CALLER.get()), limit=limit, **where))[::-1][offset:]
            page = page_of(events)
            more = len(events) - len(page)
        notes = notes_on_cuts(page)
        if more:
            notes.append(f"There are more: call again with offset={offset + len(page)}.")
        return result(page, {"messages": page}, notes)

    @tool()
    async def ask(
        context: Context, to: str, text: str, timeout: float = LONGEST_WAIT,
        priority: Literal["urgent"] | None = None, expires: str | None = None,
    ) -> CallToolResult:  # fmt: skip
        """Send a question to a member, or with * to each, and wait for the answer.

        The wait ends after `timeout` seconds, and 50 at most, or when a question or urgent mail
        comes for you. The question then stays open, and its answer comes as mail.
        """
        address, seconds = Address.parse(to, CALLER.get().team), min(timeout, LONGEST_WAIT)
        terms: Any = {
            "sender": str(CALLER.get()),
            "timeout": seconds,
            "priority": priority,
            "expires": expires,
        }
        answers, notes, is_open = list[Event](), list[str](), not address.is_glob
        try:
            async with waits.waiting("ask", context):
                if address.is_glob:
                    await inboxd.aask_all(to, text, on_answer=answers.append, **terms, **where)
                else:
                    answers.append(await inboxd.aask(to, text, give_way=True, **terms, **where))
        except inboxd.TimedOutError as error:
            notes = [
                _for_a_model(error),
                *(await in_thread(partial(look_at_recipients, [str(address)], where)))[1],
            ]
            is_open = isinstance(error, StillOpenError)
        if not answers and is_open:  # an error would have the model ask again
            return result({"answered": False}, notes=[*notes, _STILL_OPEN])
        if not answers:
            raise inboxd.TimedOutError("\n".join(notes))
        if not address.is_glob:
            return result(message := page_entry(answers[0]), notes=notes_on_cuts([message]))
        page = page_of(answers)
        notes += (f"Call fetch_messages for the answer {each.id}." for each in answers[len(page) :])
        return result(page, {"answers": page}, [*notes, *notes_on_cuts(page)])

    @tool()
    async def reply(
        context: Context, id: str, text: str | None = None, progress: bool = False,
        approve: bool = False, reject: bool = False, priority: Priority | None = None,
        after: str | None = None, expires: str | None = None,
    ) -> CallToolResult:  # fmt: skip
        """Answer a message, by its id. That ends a task, unless you set `progress`.

        Approve or reject answers a permission, plan or shutdown request. The other options are
        those of send_message.
        """
        message, me = await inboxd.ashow(id, **where), CALLER.get()
        if not me.matches(inbox_of(message)):  # an agent must not approve its own request
            # A task follows its conversation to a new name, where it has another id.
            mine = await inboxd.alog(str(me), thread=message, limit=None, **where)
            moved = (e for e in mine if e.is_task and own_id(e) == own_id(message))
            if not (copy := next(moved, None)):
                raise inboxd.RefusedError(f"{message.id} was sent to {message.address}, not to you")
            message = copy
        event = await inboxd.areply(
            message, text, progress=progress, approve=approve, reject=reject, priority=priority,
            after=after, expires=expires, **where,
        )  # fmt: skip
        (sent,), notes = await report_on([event])
        return result(sent, notes=notes)

    @tool(read_only=True)
    async def list_members(context: Context, team: str | None = None) -> CallToolResult:
        """List the members of your team or another, what each is doing, and your open tasks."""
        shown = await inboxd.ashow_team(team or CALLER.get().team, **where)
        rows = (await inboxd.astatus(f"*@{shown.name}", **where)).inboxes
        presence = {
            row.member: {"state": row.state, "unread": row.unread, "last_active": row.last_active}
            | {key: getattr(row, key) for key in _IF_KNOWN if getattr(row, key)}
            for row in rows
        }
        for row in filter(is_a_persons_row, rows):
            presence[row.member]["state"] = "person"
        for name in presence.keys() - shown.members if shown.members else ():
            presence[name]["is_on_the_roster"] = False
        mine = []
        with suppress(inboxd.NotFoundError):  # it is on no roster
            mine = await inboxd.atasks(str(CALLER.get()), **where)
        roster = {"leader": shown.leader, "members": shown.members or tuple(shown.unread)}
        tasks = {"tasks": [_brief_task(each) for each in mine[-_MOST_TASKS:]]} if mine else {}
        return result({"team": shown.name, **roster, "presence": presence, **tasks})

    async def name_myself(context: Context, name: str) -> CallToolResult:
        """Take a role's name, such as reviewer, when your user asks you to.

        Teammates then reach you under it, and you get the mail that waits for that role.
        """
        assert take_name
        return result({"name": str(await take_name(_meta_of(context), name))})

    if take_name:
        name_myself.__name__ = "take_name"
        tool()(name_myself)
    if launched:
        return server

    @tool()
    async def create_team(
        context: Context, name: str, members: list[str] | None = None
    ) -> CallToolResult:
        """Create a team with you as its leader."""
        made = await inboxd.acreate_team(name, CALLER.get().member, members or (), **where)
        return result({"team": made.name, "leader": made.leader, "members": made.members})

    @tool(destructive=True)
    async def delete_team(context: Context, name: str, force: bool = False) -> CallToolResult:
        """Delete a team and all its mail. Refused while it has unread mail, unless forced."""
        await inboxd.adelete_team(name, force=force, **where)
        return result({"deleted": name})

    return server


def _seconds_of(wait: float) -> float:
    if not wait >= 0:
        raise inboxd.UsageError("wait must be 0 or more seconds")
    return min(wait, LONGEST_WAIT)


def _brief_task(task: inboxd.Task) -> dict[str, str]:
    facts = {
        "id": task.id,
        "from": shown_sender(task)[:300],
        "to": task.member,
        "state": task.state,
    }
    return facts | {"text": gist(task, 80)} | ({"cause": task.cause} if task.cause else {})


def _meta_of(context: Context) -> Mapping[str, Any]:
    return context.request_context.meta or {}


def _recipients_here(events: Sequence[Event], where: inboxd.Where) -> list[str]:
    """Nothing is known here of a sender on another machine that is on no roster."""
    with suppress(inboxd.InboxdError):
        state_dir = inboxd.settings(**where).state_dir
        return [each.address for each in events if not is_for_a_visitor(state_dir, each)]
    return []


def look_at_recipients(
    addresses: Sequence[str], where: inboxd.Where
) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Each one's state, and notes on who will not read. A model sees none of our warnings."""
    if not addresses:  # to `status` that would mean everybody
        return {}, []
    states, notes = {}, []
    with suppress(inboxd.InboxdError):  # the mail was sent, and an error would have it sent again
        status = inboxd.status(*addresses, **where)
        teams = {each.team: each for each in inboxd.Rosters(**where).read()}
        for row in status.inboxes:
            name, team = f"{row.member}@{row.team}", teams.get(row.team)
            states[name] = {"state": row.state} | ({"reason": row.reason} if row.reason else {})
            if team and team.members and not team.lists(row.member):
                notes.append(f"{name} has left the team or never joined it, so may not read this.")
            elif is_a_persons_row(row):
                states[name] = {"state": "person"}
            elif row.state == "unattended":
                notes.append(f"Nobody is reading the mail of {name} now, so this waits unread.")
            elif row.reason:
                notes.append(f"{name} is blocked, so this waits: {row.detail}.")
            else:
                notes += (each for each in status.errors if f"mail for {name} " in each)
    if rest := notes[_MOST_NOTES:]:
        notes[_MOST_NOTES:] = [f"So it is with {len(rest)} more: see list_members."]
    return states, notes


def result(
    value: object, structured: dict[str, Any] | None = None, notes: Iterable[str] = ()
) -> CallToolResult:
    """A tool's result: `value` as JSON text, and then the notes.

    If `value` is a list, give an object as `structured` too, since Gemini fails without one.
    """
    said = list(notes)
    whole = (structured or value) | ({"notes": said} if said else {})  # type: ignore[operator]
    # The SDK fails on a lone surrogate in structured content. The JSON text keeps it, as an escape.
    sendable = json.loads(encodable(json.dumps(whole, ensure_ascii=False)))
    texts = [TextContent(type="text", text=text) for text in (json_line(value), *said)]
    return CallToolResult(content=list(texts), structured_content=sendable)
