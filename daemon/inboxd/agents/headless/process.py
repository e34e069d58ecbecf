"""One agent's process, with one conversation in it. The SDK speaks the protocol."""

import asyncio
import json
import os
import signal
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from subprocess import DEVNULL, PIPE
from typing import Any, cast

import acp
import anyio
from acp import schema

from inboxd import ConfigError
from inboxd.agents.calls import Json
from inboxd.agents.clients.base import LAUNCHED_MCP_COMMAND
from inboxd.agents.headless.programs import Program
from inboxd.agents.headless.turn import MEMBER_SERVER_NAME, Turn, at, is_our_tool
from inboxd.mailbox import speakers
from inboxd.runtime.children import child_environment
from inboxd.runtime.processes import birth_of
from inboxd.values.address import Inbox
from inboxd.values.outcome import OUTPUT_TAIL

LOGIN_NEEDED = -32000  # the protocol's error code
_LONGEST_LINE = 64 << 20
_TERM_GRACE = 2.0
_END_OF_REPLAY = 0.5  # seconds with no update, after which a loaded history has ended
# The guard reads the agent's process group, and ends that once its pipe closes, as at our SIGKILL.
_GUARD = "read group || exit; read _; kill -TERM -$group && sleep 2 && kill -KILL -$group"
# An adapter puts its warnings among the model's words, unless it may send them as notices.
_CAPABILITIES = schema.ClientCapabilities(
    session=schema.ClientSessionCapabilities(notices=schema.NoticeCapabilities())
)
_CODEX_WAITS_FOR_TOOLS: Json = {"mcpStartupAwaitTimeoutMs": 30_000}

Permit = Callable[[Json], Awaitable[bool]]


class CannotStartError(Exception):
    """The agent cannot be put in the mode that it must run in."""


class AgentProcess:
    """Its calls raise ConnectionError once the agent has gone, or has broken the protocol."""

    def __init__(
        self, program: Program, cwd: str, env: Mapping[str, str], variables: Mapping[str, str]
    ) -> None:
        """The `variables` are the member's, which the mail tools need too."""
        self.session = ""
        self.can_load = False  # it keeps conversations across exits
        self.is_primed = False
        self.tail = ""  # of its standard error
        self.has_sent_garbage = False
        self.receipt = variables.get("INBOXD_RECEIPT", "")
        self._program, self._cwd, self._variables = program, cwd, variables
        self._env = program.environment(child_environment({**variables, **env}))
        self._agent: asyncio.subprocess.Process | None = None
        self._guard: asyncio.subprocess.Process | None = None
        self._ancestor: speakers.Ancestor | None = None
        self._connection: Any = None
        self._pumps: list[asyncio.Task[None]] = []
        self._can_resume, self._own_name = False, ""
        self._heard_at = 0.0
        self._turn: tuple[Turn, Permit, Callable[[], None]] | None = None
        self._requests: dict[anyio.CancelScope, asyncio.Task[str | None]] = {}

    @property
    def pid(self) -> int | None:
        return self._agent.pid if self._agent else None

    @property
    def is_alive(self) -> bool:
        return bool(self._pumps) and not self._pumps[0].done()

    async def start(self, member: Inbox | None = None) -> None:
        """Whatever the agent starts then speaks as `member`, and for no other."""
        if self._program.asking_variables:
            try:
                self._env |= await self._program.asking_variables(self._env, self._cwd)
            except ConfigError as error:
                raise CannotStartError(str(error)) from None
        with anyio.CancelScope(shield=True):  # so that `stop` knows of every process
            self._guard = guard = await asyncio.create_subprocess_exec(
                "/bin/sh", "-c", _GUARD, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL,
                start_new_session=True,
            )  # fmt: skip
            self._agent = agent = await asyncio.create_subprocess_exec(
                *self._program.argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=self._cwd,
                env=self._env, limit=_LONGEST_LINE, start_new_session=True,
            )  # fmt: skip
        assert guard.stdin and agent.stdout and agent.stderr
        guard.stdin.write(f"{agent.pid}\n".encode())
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
        """The SDK would skip garbage, and log each notification that it does not know."""
        try:
            while (line := await output.readline()).endswith(b"\n"):
                if not line.strip():
                    continue
                if not isinstance(message := json.loads(line), dict) or "jsonrpc" not in message:
                    raise ValueError
                if "id" in message or message.get("method") == "$/cancel_request":
                    checked.feed_data(line)
                elif message.get("method") == acp.CLIENT_METHODS["session_update"]:
                    self._on_update(message.get("params"))
        except (ValueError, RecursionError):
            self.has_sent_garbage = True
        finally:
            checked.feed_eof()

    def _on_update(self, params: object) -> None:
        self._heard_at, update = time.monotonic(), at(params, "update")
        if self._turn and at(params, "sessionId") == self.session and isinstance(update, dict):
            turn, _, on_news = self._turn
            turn.on_update(update)
            on_news()

    async def _keep_tail(self, errors: asyncio.StreamReader) -> None:
        while chunk := await errors.read(OUTPUT_TAIL):
            self.tail = (self.tail + chunk.decode(errors="replace"))[-OUTPUT_TAIL:]

    async def _notice_exit(self, agent: asyncio.subprocess.Process) -> None:
        """A child of the agent may keep its pipes open, and `wait` would wait for those too."""
        while agent.returncode is None:
            await asyncio.sleep(1)
        self._pumps[0].cancel()

    def _session_arguments(self) -> Json:
        command, *args = LAUNCHED_MCP_COMMAND
        env = [schema.EnvVariable(name=key, value=value) for key, value in self._variables.items()]
        server = schema.McpServerStdio(name=MEMBER_SERVER_NAME, command=command, args=args, env=env)
        meta = _CODEX_WAITS_FOR_TOOLS if "codex" in self._own_name else {}
        return {"cwd": self._cwd, "mcp_servers": [server] if env else [], **meta}

    async def begin_conversation(self, mode: str | None) -> None:
        opened = await self._connection.new_session(**self._session_arguments())
        self.session = opened.session_id
        await self._set_mode(opened, mode)

    async def load_conversation(self, session: str, mode: str | None) -> None:
        load = (
            self._connection.resume_session if self._can_resume else self._connection.load_session
        )
        opened = await load(session_id=session, **self._session_arguments())
        if not self._can_resume:  # Gemini goes on replaying the history after it has answered
            self._heard_at = time.monotonic()
            while (left := self._heard_at + _END_OF_REPLAY - time.monotonic()) > 0:
                await anyio.sleep(left)
        self.session = session
        await self._set_mode(opened, mode)

    async def _set_mode(self, opened: Any, asked_for: str | None) -> None:
        required = asked_for or self._program.asking_mode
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
            return str(ended.stop_reason)
        finally:
            self._turn = None
            await self._withdraw_requests()

    async def cancel_turn(self) -> None:
        with suppress(ConnectionError):
            await self._connection.cancel(session_id=self.session)
        await self._withdraw_requests()

    async def _withdraw_requests(self) -> None:
        with anyio.CancelScope(shield=True):
            for scope, asking in self._requests.copy().items():
                scope.cancel()
                await asyncio.wait([asking])

    async def request_permission(
        self, session_id: str, tool_call: schema.ToolCallUpdate,
        options: list[schema.PermissionOption], **_: Any,
    ) -> schema.RequestPermissionResponse:  # fmt: skip
        """The SDK calls this. We never choose an option that holds beyond the one call."""
        kind = None
        if self._turn:
            turn, permit = self._turn[:2]
            call = turn.call_with(
                tool_call.model_dump(mode="json", by_alias=True, exclude_none=True)
            )
            scope = anyio.CancelScope()
            # The SDK cancels this task in a way that no shield stops, which would cut short the
            # withdrawal of the request. So the asking has a task of its own.
            self._requests[scope] = asking = asyncio.create_task(self._ask(scope, permit, call))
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
                return "allow_once" if is_our_tool(call) or await permit(call) else "reject_once"
            return None
        finally:
            del self._requests[scope]

    async def stop(self) -> int | None:
        """End the agent and all that is in its process group. Returns its exit status."""
        agent, guard, self._guard = self._agent, self._guard, None
        with anyio.CancelScope(shield=True):
            if agent and guard:
                assert agent.stdin
                agent.stdin.close()
                for number, grace in ((signal.SIGTERM, _TERM_GRACE), (signal.SIGKILL, 1)):
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(agent.pid, number)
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
