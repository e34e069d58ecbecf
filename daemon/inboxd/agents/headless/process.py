"""One agent's process, with one conversation in it. The SDK speaks the protocol."""

import asyncio
import json
import os
import signal
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from subprocess import DEVNULL, PIPE
from typing import Any, Protocol, cast

import acp
import anyio
import psutil
from acp import schema

from inboxd import ConfigError
from inboxd.agents.calls import Json
from inboxd.agents.clients import program_calling_itself
from inboxd.agents.clients.base import LAUNCHED_MCP_COMMAND, MEMBER_SERVER_NAME, Program
from inboxd.agents.headless.turn import Turn, at
from inboxd.mailbox import speakers
from inboxd.runtime import log
from inboxd.runtime.children import OUTPUT_TAIL, child_environment
from inboxd.runtime.processes import birth_of
from inboxd.runtime.threads import in_thread
from inboxd.values.address import Inbox

LONGEST_START = 180.0
_LONGEST_LINE = 64 << 20
_TERM_GRACE = 2.0
_END_OF_REPLAY = 0.5  # seconds with no update, after which a loaded history has ended
# This outlives us. It reads lines of process groups, and ends the last of them when we have gone.
_GUARD = (
    'while read line; do groups=$line; done; [ "$groups" ] || exit;'
    " kill -s TERM -- $groups; sleep 2; kill -s KILL -- $groups"
)
# An adapter puts its warnings among the model's words, unless it may send them as notices.
_CAPABILITIES = schema.ClientCapabilities(
    session=schema.ClientSessionCapabilities(notices=schema.NoticeCapabilities())
)

Permit = Callable[[Json], Awaitable[bool]]


class CannotStartError(Exception):
    """The agent cannot be put in the mode that it must run in."""


class Follower(Protocol):
    """It is given what comes between prompts."""

    @property
    def has_jobs(self) -> bool: ...
    def on_prompts_end(self) -> None: ...
    def on_report(self, report: Json) -> None: ...
    def on_update(self, update: Json) -> None: ...
    async def permit(self, news: Json) -> bool: ...
    def on_exit(self) -> None: ...


def message_in(line: bytes) -> Json | None:
    """A stray print with no newline puts its text in front of the next message."""
    text = line.decode(errors="replace")
    for start in (0, text.find('{"jsonrpc"'), text.find("{")):
        with suppress(ValueError, RecursionError):
            message = json.JSONDecoder().raw_decode(text, max(0, start))[0]
            if at(message, "jsonrpc") and isinstance(message.get("id", 0), int | str):
                return cast(Json, message)
    return None


class AgentProcess:
    """Its calls raise ConnectionError once the agent has gone."""

    def __init__(
        self, program: Program, cwd: str, env: Mapping[str, str], variables: Mapping[str, str]
    ) -> None:
        """The `variables` are the member's, which the mail tools need too."""
        self.session = ""
        self.can_load = False  # it keeps conversations across exits
        self.is_primed = False
        self.tail = ""  # of its standard error, and of its stray lines
        self.stray_lines = 0  # on its standard output, which are not the protocol
        self.follower: Follower | None = None
        self.heard_at = 0.0
        self.receipt = variables.get("INBOXD_RECEIPT", "")
        self.program, self._cwd, self._variables = program, cwd, variables
        self._env = program.environment(child_environment({**variables, **env}))
        self._agent: asyncio.subprocess.Process | None = None
        self._guard: asyncio.subprocess.Process | None = None
        self._groups: set[int] = set()  # of its processes, as the guard knows them
        self._ancestor: speakers.Ancestor | None = None
        self._connection: Any = None
        self._pumps: list[asyncio.Task[None]] = []
        self._can_resume, self._own_name = False, ""
        self._turn: tuple[Turn, Permit, Callable[[], None]] | None = None
        self._requests: dict[anyio.CancelScope, tuple[Permit, asyncio.Task[str | None]]] = {}

    @property
    def pid(self) -> int | None:
        return self._agent.pid if self._agent else None

    @property
    def is_alive(self) -> bool:
        return bool(self._pumps) and not self._pumps[0].done()

    @property
    def is_prompted(self) -> bool:
        return bool(self._turn)

    @property
    def reports_its_jobs(self) -> bool:
        return program_calling_itself(self._own_name).reports_its_jobs

    async def start(self, member: Inbox | None = None) -> None:
        """Whatever the agent starts then speaks as `member`, and for no other."""
        if self.program.asking_variables:
            try:
                self._env |= await self.program.asking_variables(
                    self.program.argv[0], self._env, self._cwd
                )
            except ConfigError as error:
                raise CannotStartError(str(error)) from None
        with anyio.CancelScope(shield=True):  # so that `stop` knows of every process
            self._guard = await asyncio.create_subprocess_exec(
                "/bin/sh", "-c", _GUARD, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL,
                start_new_session=True,
            )  # fmt: skip
            self._agent = agent = await asyncio.create_subprocess_exec(
                *self.program.argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=self._cwd,
                env=self._env, limit=_LONGEST_LINE, start_new_session=True,
            )  # fmt: skip
        assert agent.stdout and agent.stderr
        self._guard_groups({agent.pid})
        if member:
            session = self._variables[speakers.SESSION_VARIABLE]
            speakers.remove_ended_ancestors(member.root)
            self._ancestor = speakers.Ancestor(
                member, agent.pid, birth_of(agent.pid), session, self.receipt
            )
            self._ancestor.save()
        checked = asyncio.StreamReader(_LONGEST_LINE)
        self._pumps = [
            asyncio.create_task(self._sort_output(agent.stdout, checked)),
            asyncio.create_task(self._keep_tail(agent.stderr)),
            asyncio.create_task(self._notice_exit(agent)),
        ]
        self._connection = acp.connect_to_agent(cast(acp.Client, self), agent.stdin, checked)
        us = schema.Implementation(name="inboxd", version=version("inboxd"))
        told = await self._connection.initialize(acp.PROTOCOL_VERSION, _CAPABILITIES, us)
        if able := told.agent_capabilities:
            sessions = able.session_capabilities
            self._can_resume = bool(sessions and sessions.resume is not None)
            self.can_load = self._can_resume or bool(able.load_session)
        self._own_name = told.agent_info.name.lower() if told.agent_info else ""

    async def _sort_output(
        self, output: asyncio.StreamReader, checked: asyncio.StreamReader
    ) -> None:
        """The SDK would log each stray line and unknown notification, which may quote mail."""
        try:
            while not output.at_eof():
                try:
                    line = await output.readline()
                except ValueError:
                    line = b"(a line that is too long)\n"
                if message := message_in(line):
                    self._on_message(message, checked)
                elif line.strip():
                    self._on_stray(line)
        finally:
            checked.feed_eof()
            self._part_from_follower()

    def _on_message(self, message: Json, checked: asyncio.StreamReader) -> None:
        self.heard_at, method = time.monotonic(), message.get("method")
        if "id" in message or method == "$/cancel_request":
            checked.feed_data(json.dumps(message).encode() + b"\n")
            # The next line may be read before `prompt` has its result, and is not that turn's.
            if self._turn and at(message, "result", "stopReason") == "end_turn":
                self._end_prompt()
        elif at(params := message.get("params"), "sessionId") != self.session:
            return
        elif method == "_claude/sdkMessage":
            if self.follower and isinstance(report := at(params, "message"), dict):
                self.follower.on_report(report)
        elif isinstance(update := at(params, "update"), dict):
            if self._turn:
                turn, _, on_news = self._turn
                turn.on_update(update)
                on_news()
            elif self.follower:
                self.follower.on_update(update)

    def _on_stray(self, line: bytes) -> None:
        """The log gets no text, since that may be a secret, and few lines however many come."""
        self.stray_lines += 1
        self._add_to_tail(line)
        if str(self.stray_lines).rstrip("0") == "1":
            log.warning("agent_stray_output", agent_pid=self.pid, lines=self.stray_lines)

    def _add_to_tail(self, chunk: bytes) -> None:
        self.tail = (self.tail + chunk[-OUTPUT_TAIL:].decode(errors="replace"))[-OUTPUT_TAIL:]

    async def _keep_tail(self, errors: asyncio.StreamReader) -> None:
        while chunk := await errors.read(1 << 16):
            self._add_to_tail(chunk)

    def _part_from_follower(self) -> None:
        if follower := self.follower:
            self.follower = None
            follower.on_exit()

    async def _notice_exit(self, agent: asyncio.subprocess.Process) -> None:
        """A child of the agent may keep its pipes open, and `wait` would wait for those too."""
        while agent.returncode is None:
            await asyncio.sleep(1)
            if len(self._groups) > 1 or (self._turn and self._turn[0].has_called):
                self._guard_groups(await in_thread(partial(_groups_of, agent.pid)))
        self._pumps[0].cancel()

    def _guard_groups(self, groups: set[int]) -> None:
        """An agent gives each command a process group of its own, and may not end that itself."""
        if groups != self._groups and self._guard and self._guard.stdin:
            self._guard.stdin.write(f"{' '.join(f'-{each}' for each in groups)}\n".encode())
        self._groups = groups

    def _session_arguments(self) -> Json:
        command, *args = LAUNCHED_MCP_COMMAND
        env = [schema.EnvVariable(name=key, value=value) for key, value in self._variables.items()]
        server = schema.McpServerStdio(name=MEMBER_SERVER_NAME, command=command, args=args, env=env)
        meta = program_calling_itself(self._own_name).session_keys
        return {"cwd": self._cwd, "mcp_servers": [server] if env else [], **meta}

    async def begin_conversation(self, mode: str | None) -> None:
        opened = await self._connection.new_session(**self._session_arguments())
        self.session = opened.session_id
        await self._set_mode(opened, mode)

    async def load_conversation(self, session: str, mode: str | None) -> None:
        """`self.session` is set once it is loaded, so a later error is about the mode."""
        load = (
            self._connection.resume_session if self._can_resume else self._connection.load_session
        )
        opened = await load(session_id=session, **self._session_arguments())
        if not self._can_resume:  # Gemini goes on replaying the history after it has answered
            self.heard_at = time.monotonic()
            while (left := self.heard_at + _END_OF_REPLAY - time.monotonic()) > 0:
                await anyio.sleep(left)
        self.session = session
        await self._set_mode(opened, mode)

    async def _set_mode(self, opened: Any, asked_for: str | None) -> None:
        required = asked_for or self.program.asking_mode
        modes = [each.id for each in opened.modes.available_modes] if opened.modes else []
        option = next((each for each in opened.config_options or () if each.id == "mode"), None)
        values = [getattr(each, "value", "") for each in getattr(option, "options", ())]
        if (mode := required or "default") in modes:
            await self._connection.set_session_mode(session_id=self.session, mode_id=mode)
        elif mode in values:
            await self._connection.set_config_option("mode", self.session, mode)
        elif required:
            offered = ", ".join(modes or values) or "none"
            raise CannotStartError(
                f"it has no mode {mode!r}; set `mode` to one of its own: {offered}"
            )

    def new_turn(self) -> Turn:
        return Turn(self._own_name)

    async def prompt(
        self, text: str, turn: Turn, permit: Permit, on_news: Callable[[], None]
    ) -> str:
        """Run one turn, and return the reason that it stopped for."""
        self._turn = turn, permit, on_news
        try:
            blocks = [schema.TextContentBlock(type="text", text=text)]
            ended = await self._connection.prompt(session_id=self.session, prompt=blocks)
            if self._turn and turn.rejections:
                self._end_prompt()
            return str(ended.stop_reason)
        finally:
            if not (self.follower and self.follower.has_jobs):  # a job's request outlasts the turn
                await self._withdraw_requests(permit)

    def _end_prompt(self) -> None:
        """A turn that ends in any other way than well stays the prompt's until the agent stops."""
        self._turn = None
        if self.follower:
            self.follower.on_prompts_end()

    async def cancel_turn(self) -> None:
        with suppress(ConnectionError):
            await self._connection.cancel(session_id=self.session)
        await self._withdraw_requests()

    async def _withdraw_requests(self, only_of: Permit | None = None) -> None:
        with anyio.CancelScope(shield=True):
            for scope, (permit, asking) in self._requests.copy().items():
                if only_of in (None, permit):
                    scope.cancel()
                    await asyncio.wait([asking])

    async def request_permission(
        self, session_id: str, tool_call: schema.ToolCallUpdate,
        options: list[schema.PermissionOption], **_: Any,
    ) -> schema.RequestPermissionResponse:  # fmt: skip
        """The SDK calls this. We never choose an option that holds beyond the one call."""
        kind = None
        if permit := self._turn[1] if self._turn else self.follower and self.follower.permit:
            call = tool_call.model_dump(mode="json", by_alias=True, exclude_none=True)
            scope = anyio.CancelScope()
            # The SDK cancels this task in a way that no shield stops, which would cut short the
            # withdrawal of the request. So the asking has a task of its own.
            asking = asyncio.create_task(self._ask(scope, permit, call))
            self._requests[scope] = permit, asking
            try:
                kind = await asyncio.shield(asking)
            finally:
                scope.cancel()
        if chosen := next((each.option_id for each in options if each.kind == kind), None):
            selected = schema.AllowedOutcome(outcome="selected", option_id=chosen)
            return schema.RequestPermissionResponse(outcome=selected)
        return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))

    async def _ask(self, scope: anyio.CancelScope, permit: Permit, call: Json) -> str | None:
        """The kind of option to choose, or None if `scope` is cancelled first."""
        try:
            with scope:
                return "allow_once" if await permit(call) else "reject_once"
            return None
        finally:
            del self._requests[scope]

    async def stop(self) -> int | None:
        """End the agent and all that it runs. Returns its exit status."""
        agent, guard, self._guard = self._agent, self._guard, None
        self._part_from_follower()
        with anyio.CancelScope(shield=True):
            await self._withdraw_requests()
            if agent and guard:
                assert agent.stdin
                groups = self._groups | await in_thread(partial(_groups_of, agent.pid))
                agent.stdin.close()
                for number, grace in ((signal.SIGTERM, _TERM_GRACE), (signal.SIGKILL, 1)):
                    for group in groups:
                        with suppress(ProcessLookupError, PermissionError):
                            os.killpg(group, number)
                    with anyio.move_on_after(grace):
                        await agent.wait()
            if guard:
                with suppress(ProcessLookupError):
                    guard.kill()
                await guard.wait()
            if self._ancestor:
                self._ancestor.remove()
            if self._connection:
                with suppress(ConnectionError):
                    await self._connection.close()
            for pump in self._pumps:
                pump.cancel()
        return agent.returncode if agent else None


def _groups_of(pid: int) -> set[int]:
    """The process groups of a process that leads one, and of all that descend from it."""
    groups = {pid}
    with suppress(psutil.Error):
        for each in psutil.Process(pid).children(recursive=True):
            with suppress(OSError):
                groups.add(os.getpgid(each.pid))
    return groups
