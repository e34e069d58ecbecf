"""One hook's conversations: which has a running agent, and which an agent can load again."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import acp
import anyio

from inboxd import Event, FileError, Settings
from inboxd.agents.clients.base import variables_of
from inboxd.agents.headless.process import LOGIN_NEEDED, AgentProcess
from inboxd.agents.headless.programs import program_of
from inboxd.agents.names import Holder, Names
from inboxd.mailbox import speakers
from inboxd.runtime import log, receipts
from inboxd.runtime.threads import in_thread
from inboxd.values.event import inbox_of

LONGEST_START = 180.0
_MOST_KEPT = 1000  # conversations of one member's threads or messages


class Staffing(NamedTuple):
    """The keys of a hook that has an `agent`."""

    named: Sequence[str]  # the addresses that are no globs
    argv: Sequence[str]
    cwd: str
    env: Mapping[str, str]
    concurrency: int
    filters: Mapping[str, Any]  # they hold for quiet and urgent mail too
    is_alone: bool  # it has a name, so no other process runs the same hook
    slows_chatter: bool  # a `rate_limit` that is given replaces that rule
    role: str = ""
    session: str = "member"
    mode: str | None = None
    approvals_to: str | None = None
    idle_exit: float = 600.0
    interrupt: bool = False


@dataclass
class Conversation:
    address: str
    agent: AgentProcess | None = None
    turns: int = 0  # under way, or waiting for the lock
    lock: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))
    used_at: float = 0
    idle_timer: asyncio.TimerHandle | None = None


class Conversations:
    def __init__(self, staffing: Staffing) -> None:
        self.program = program_of(staffing.argv)
        self._staffing = staffing
        self._open: dict[tuple[str, str], Conversation] = {}
        self._exits: set[asyncio.Task[int | None]] = set()

    def _subject_of(self, event: Event) -> str:
        subjects = {"member": event.member, "thread": event.thread, "message": event.id}
        return subjects[self._staffing.session]

    @asynccontextmanager
    async def turn_in(self, event: Event) -> AsyncIterator[Conversation]:
        """One at a time, since some agents cancel a turn when a second prompt comes."""
        key = event.address, self._subject_of(event)
        conversation = self._open.setdefault(key, Conversation(event.address))
        conversation.turns += 1
        if conversation.idle_timer:
            conversation.idle_timer.cancel()
        try:
            async with conversation.lock:
                yield conversation
        finally:
            conversation.turns, conversation.used_at = conversation.turns - 1, time.monotonic()
            if not conversation.turns:
                self._rest(key)

    def _rest(self, key: tuple[str, str]) -> None:
        conversation = self._open[key]
        if not conversation.agent or self._staffing.session == "message":
            self._retire(key)
        elif conversation.agent.can_load:  # one that cannot would forget, so it stays
            later = asyncio.get_running_loop().call_later
            conversation.idle_timer = later(self._staffing.idle_exit, self._retire, key)

    def _retire(self, key: tuple[str, str]) -> None:
        conversation = self._open.pop(key)
        if conversation.idle_timer:
            conversation.idle_timer.cancel()
        if agent := conversation.agent:
            log.info("agent_stopped", member=conversation.address, session=agent.session)
            self._exits.add(task := asyncio.create_task(agent.stop()))
            task.add_done_callback(self._exits.discard)

    async def _wait_for_exits(self) -> None:
        if self._exits:
            await asyncio.wait(self._exits)

    async def close(self) -> None:
        for key in list(self._open):
            self._retire(key)
        with anyio.CancelScope(shield=True):
            await self._wait_for_exits()

    async def _make_room(self) -> None:
        """The agent that has rested longest goes first, unless it would forget its conversation."""
        idle = [
            (not each.agent.can_load, each.used_at, key)
            for key, each in self._open.items()
            if each.agent and not each.turns
        ]
        for *_, key in sorted(idle)[: max(0, len(self._open) - self._staffing.concurrency)]:
            self._retire(key)
        await self._wait_for_exits()

    def new_process(self, variables: Mapping[str, str]) -> AgentProcess:
        env = {"INBOXD_NO_TERMINAL": "1", **self._staffing.env}  # keeps it out of its project
        return AgentProcess(self.program, self._staffing.cwd, env, variables)

    async def start_agent(
        self, conversation: Conversation, event: Event, settings: Settings
    ) -> AgentProcess:
        """`conversation.agent` is set before the start, so that a failed one can be stopped."""
        await self._make_room()
        receipt = receipts.new_receipt(settings.state_dir)
        variables = variables_of(event.address, settings)
        variables |= {"INBOXD_RECEIPT": receipt, "INBOXD_THREAD": ""}
        variables[speakers.SESSION_VARIABLE] = os.urandom(8).hex()
        conversation.agent = agent = self.new_process(variables)
        # A member's own conversation is kept where `launch --resume` looks for it.
        is_for_life = self._staffing.session == "member"
        names = Names(settings.state_dir, event.team if is_for_life else event.address)
        subject, place = self._subject_of(event), (self.program.name, self._staffing.cwd)
        known = (await in_thread(names.read)).get(subject)
        earlier = known.session if known and (known.agent, known.folder) == place else ""
        with anyio.fail_after(LONGEST_START):
            await agent.start(inbox_of(event))
            if earlier and agent.can_load:
                try:
                    await agent.load_conversation(earlier, self._staffing.mode)
                except acp.RequestError as error:
                    if error.code == LOGIN_NEEDED or agent.session:
                        raise
            if not agent.session:
                await agent.begin_conversation(self._staffing.mode)
                if earlier:
                    log.warning("conversation_lost", member=event.address, session=earlier)
        holder = Holder(self.program.name, agent.session, self._staffing.cwd, is_role=True)
        with suppress(FileError):  # the next start then begins anew
            await in_thread(
                partial(names.note, subject, holder, None if is_for_life else _MOST_KEPT)
            )
        log.info("agent_started", member=event.address, session=agent.session, agent_pid=agent.pid)
        return agent
