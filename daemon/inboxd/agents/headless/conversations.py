"""One hook's conversations: which has a running agent, and which an agent can load again."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import acp
import anyio

import inboxd
from inboxd import Event, FileError, InboxdError, Settings
from inboxd.agents.clients import program_of
from inboxd.agents.clients.base import variables_of
from inboxd.agents.headless import failures
from inboxd.agents.headless.background import Background
from inboxd.agents.headless.member import HeadlessMember
from inboxd.agents.headless.process import LONGEST_START, AgentProcess
from inboxd.agents.headless.setbacks import MOST_LOADS, Setbacks
from inboxd.agents.names import Holder, Names
from inboxd.agents.terminal.ledger import rest_after_refusal
from inboxd.mailbox import receipts, speakers
from inboxd.runtime import log
from inboxd.runtime.threads import in_thread
from inboxd.values.event import inbox_of
from inboxd.values.outcome import may_be_answered

LONGEST_LOAD = 90.0
_WORK_KEEPS_ITS_PLACE = 1800.0  # seconds after a turn, while other mail waits for room
_MOST_KEPT = 1000  # conversations of one member's threads or messages
_LOST = (
    "inboxd: {member} has begun a new conversation, and remembers no earlier mail. Its old one,"
    " {session}, {cause}."
)


class Staffing(NamedTuple):
    """The keys of a hook that has an `agent`."""

    named: Sequence[str]  # the addresses that are no globs
    argv: Sequence[str]
    cwd: str
    env: Mapping[str, str]
    concurrency: int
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
    subject: str  # the member, thread or message that it is for
    setbacks: Setbacks
    agent: AgentProcess | None = None
    background: Background | None = None  # the agent's
    # The conversation that the agent's replaces if a turn goes well, and what is wrong with it.
    replaces: tuple[str, str] | None = None
    turns: int = 0  # under way, or waiting for the lock
    lock: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))
    used_at: float = 0
    idle_timer: asyncio.TimerHandle | None = None

    @property
    def is_at_work(self) -> bool:
        return bool(self.background and self.background.is_at_work)


class Conversations:
    def __init__(self, staffing: Staffing) -> None:
        self.program = program_of(staffing.argv)
        self._staffing = staffing
        self._open: dict[tuple[str, str], Conversation] = {}
        self._setbacks: dict[tuple[str, str], Setbacks] = {}  # they outlast an agent's exit
        self._exits: set[asyncio.Task[int | None]] = set()

    def _subject_of(self, event: Event) -> str:
        subjects = {"member": event.member, "thread": event.thread, "message": event.id}
        return subjects[self._staffing.session]

    @asynccontextmanager
    async def turn_in(self, event: Event) -> AsyncIterator[Conversation]:
        """One at a time, since some agents cancel a turn when a second prompt comes."""
        key = event.address, self._subject_of(event)
        setbacks = self._setbacks.pop(key, None) or Setbacks()
        conversation = self._open.setdefault(key, Conversation(*key, setbacks))
        conversation.turns += 1
        if conversation.idle_timer:
            conversation.idle_timer.cancel()
        try:
            async with conversation.lock:
                yield conversation
        finally:
            conversation.turns, conversation.used_at = conversation.turns - 1, time.monotonic()
            self._rest(conversation)

    def _rest(self, conversation: Conversation) -> None:
        key = conversation.address, conversation.subject
        if conversation.turns or self._open.get(key) is not conversation:
            return
        if conversation.idle_timer:
            conversation.idle_timer.cancel()
        if conversation.is_at_work:  # its background calls this again
            return
        if not conversation.agent or self._staffing.session == "message":
            self._retire(key)
        elif conversation.agent.can_load:  # one that cannot would forget, so it stays
            later = asyncio.get_running_loop().call_later
            conversation.idle_timer = later(self._staffing.idle_exit, self._retire_if_idle, key)

    def _retire_if_idle(self, key: tuple[str, str]) -> None:
        if not self._open[key].is_at_work:  # it may have begun a turn by itself
            self._retire(key)

    def _retire(self, key: tuple[str, str]) -> None:
        conversation = self._open.pop(key)
        if conversation.idle_timer:
            conversation.idle_timer.cancel()
        if conversation.setbacks != Setbacks():
            self._setbacks[key] = conversation.setbacks
            if len(self._setbacks) > _MOST_KEPT:
                del self._setbacks[next(iter(self._setbacks))]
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

    async def make_room(self) -> bool:
        """Whether one more agent may start. The one that has rested longest goes first.

        One that would forget its conversation goes later, and last one whose work does not end.
        """
        long_ago = time.monotonic() - _WORK_KEEPS_ITS_PLACE
        idle = [
            (each.is_at_work, not each.agent.can_load, each.used_at, key)
            for key, each in self._open.items()
            if each.agent and not each.turns and (not each.is_at_work or each.used_at < long_ago)
        ]
        for *_, key in sorted(idle)[: max(0, len(self._open) - self._staffing.concurrency)]:
            self._retire(key)
        await self._wait_for_exits()
        return len(self._open) <= self._staffing.concurrency

    def new_process(self, variables: Mapping[str, str]) -> AgentProcess:
        env = {"INBOXD_NO_TERMINAL": "1", **self._staffing.env}  # keeps it out of its project
        return AgentProcess(self.program, self._staffing.cwd, env, variables)

    async def answers_anything(self) -> bool:
        """Whether the model answers a prompt with no mail in it, in a conversation of its own."""
        agent = self.new_process({})

        async def forbid(_: object) -> bool:
            return False

        try:
            with suppress(Exception), anyio.fail_after(LONGEST_START):
                await agent.start()
                await agent.begin_conversation(self._staffing.mode)
                turn = agent.new_turn()
                await agent.prompt("Use no tool, and say only: ok", turn, forbid, lambda: None)
                return not turn.is_refused
            return False
        finally:
            await agent.stop()

    def _names_for(self, event: Event, settings: Settings) -> Names:
        """A member's own conversation is kept where `launch --resume` looks for it."""
        is_for_life = self._staffing.session == "member"
        return Names(settings.state_dir, event.team if is_for_life else event.address)

    async def start_agent(
        self, conversation: Conversation, event: Event, member: HeadlessMember, settings: Settings
    ) -> AgentProcess:
        """`conversation.agent` is set before the start, so that a failed one can be stopped."""
        receipt = receipts.new_receipt(settings.state_dir)
        variables = variables_of(event.address, settings)
        variables |= {"INBOXD_RECEIPT": receipt, "INBOXD_THREAD": ""}
        variables[speakers.SESSION_VARIABLE] = os.urandom(8).hex()
        conversation.agent = agent = self.new_process(variables)
        try:
            known = (await in_thread(self._names_for(event, settings).load)).get(
                conversation.subject
            )
        except FileError as error:
            raise failures.CannotLoadError(f"while its id is unknown: {error}", 1) from None
        place = self.program.name, self._staffing.cwd
        earlier = known.session if known and (known.agent, known.folder) == place else ""
        with anyio.fail_after(LONGEST_START):
            await agent.start(inbox_of(event))
        cause = earlier and await self._load(agent, earlier, conversation.setbacks, event)
        conversation.replaces = (earlier, cause) if cause else None
        if not agent.session:
            with anyio.fail_after(LONGEST_START):
                await agent.begin_conversation(self._staffing.mode)
        background = Background(agent, member, partial(self._rest, conversation))
        await background.find_jobs()
        conversation.background = agent.follower = background
        log.info("agent_started", member=event.address, session=agent.session, agent_pid=agent.pid)
        return agent

    async def _load(
        self, agent: AgentProcess, session: str, setbacks: Setbacks, event: Event
    ) -> str | None:
        """Returns why the conversation must be replaced, or None once it is loaded."""
        if not agent.can_load:
            return "ended with the agent, which cannot load one"
        if event.id in setbacks.afresh:
            return "failed turn after turn"
        if setbacks.loads >= MOST_LOADS:
            return f"could not be loaded in {MOST_LOADS} tries"
        setbacks.loads += 1  # first, since the hook's `timeout` may end this try
        try:
            with anyio.fail_after(LONGEST_LOAD):
                await agent.load_conversation(session, self._staffing.mode)
        except Exception as error:
            code = error.code if isinstance(error, acp.RequestError) else None
            if agent.session or code == failures.LOGIN_NEEDED:
                setbacks.loads = 0
                raise
            if failures.is_gone(error):
                setbacks.loads = 0
                return "is gone"
            rest = rest_after_refusal(setbacks.loads - 1)
            if failures.is_open_elsewhere(error):
                setbacks.loads, cause = 0, "it is open in another program; close it there"
            else:
                what = f"the error {code}" if code else "no answer"
                cause = f"it gave {what}; after {MOST_LOADS} tries it begins a new one"
            raise failures.CannotLoadError(f"{session}: {cause}", rest) from None
        setbacks.loads = 0
        return None

    async def remember(self, agent: AgentProcess, event: Event, settings: Settings) -> None:
        """Not before its first prompt, since an agent saves no conversation that is empty."""
        holder = Holder(self.program.name, agent.session, self._staffing.cwd, is_role=True)
        most = None if self._staffing.session == "member" else _MOST_KEPT
        names = self._names_for(event, settings)
        with suppress(FileError), anyio.CancelScope(shield=True):  # the next start then begins anew
            await in_thread(partial(names.note, self._subject_of(event), holder, most))

    async def replace_old(
        self, conversation: Conversation, event: Event, member: HeadlessMember, settings: Settings
    ) -> str:
        """After a good turn. It tells the other senders, and returns the note for this one."""
        if not (conversation.replaces and conversation.agent):
            return ""
        (session, cause), conversation.replaces = conversation.replaces, None
        await self.remember(conversation.agent, event, settings)
        log.warning("conversation_lost", member=event.address, session=session, cause=cause)
        if self._staffing.session == "message":  # it had only earlier tries at this message
            return ""
        note = _LOST.format(member=event.member, session=session, cause=cause)
        thread = event if self._staffing.session == "thread" else None
        with suppress(InboxdError):
            mail = await inboxd.alog(event.address, thread=thread, limit=200, **settings.where)
            latest = {each.sender_address: each for each in mail if may_be_answered(each)}
            for sender in latest.keys() - {event.sender_address}:
                member.tell(latest[sender], note, is_quiet=True)
        return note
