"""One terminal's place in the team: its socket, and the member that it is just now.

The member changes with the conversation on the screen, and when that is given a name.
"""

import os
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import NamedTuple

import anyio
from anyio.abc import TaskStatus

import inboxd
from inboxd.agents.calls import Call, Caller
from inboxd.agents.clients.base import Client, Plan
from inboxd.agents.courier import Courier, Moment
from inboxd.agents.folder import SessionFolder
from inboxd.agents.member import Member, hold_mail
from inboxd.agents.names import Holder
from inboxd.agents.parcels import PRIMER
from inboxd.agents.project.roster import ProjectTeam
from inboxd.agents.waking import Waker
from inboxd.mailbox.speakers import Ancestor
from inboxd.runtime import log
from inboxd.runtime.processes import birth_of
from inboxd.runtime.seat_notes import SeatNote
from inboxd.runtime.threads import in_thread, task_group
from inboxd.values.address import Address, is_our_name, require_our_name

_LOOK_EVERY = 2.0


class _Tenure(NamedTuple):
    """A seat's time under one name."""

    member: Member
    receipt: str
    is_role: bool
    scope: anyio.CancelScope
    has_ended: anyio.Event


class Seat:
    def __init__(
        self, folder: SessionFolder, client: Client, plan: Plan, pane: str | None, team: ProjectTeam
    ) -> None:
        self._client, self._team, self._names = client, team, team.names
        self._folder, self._waker = folder, Waker(client, plan, pane)
        self._tenure: _Tenure | None = None
        self._session = ""
        self._title: str | None = None
        self._last_call: Call | None = None
        self._former: str | None = None  # the conversation's own name, while it has a role
        self._changing = anyio.Lock()
        self.scope = anyio.CancelScope()

    async def run(
        self, session: str, title: str | None, start: Call | None, *, task_status: TaskStatus[None]
    ) -> None:
        """Until `scope` is cancelled."""
        self._last_call = start
        with self.scope:
            async with self._folder.made(), task_group() as self._group:
                await self.follow(session, title)
                self._group.start_soon(self._folder.serve, self._serve)
                task_status.started()
                while True:
                    await anyio.sleep(_LOOK_EVERY)
                    with suppress(inboxd.InboxdError):
                        await self._keep_up()

    async def _keep_up(self) -> None:
        """Mail may still come for the former name, and the state folder may have been removed."""
        async with self._changing:
            if (tenure := self._tenure) and not self._names.exists:
                await self._become(tenure.member.me.member, is_role=tenure.is_role)
            elif tenure and self._former:
                await in_thread(partial(self._team.forward, self._former, tenure.member.me))

    async def identity(self) -> tuple[Address, str]:
        """The member, and the receipt through which its sends follow its mail."""
        async with self._changing:
            if not self._tenure:
                raise inboxd.RefusedError("this session is no member now; see `inboxd doctor`")
            return self._tenure.member.me, self._tenure.receipt

    async def overhear(self, start: Call) -> None:
        """A session's start, whose hook did not find us."""
        self._last_call = start
        await self._follow_call(start)
        if self._tenure:
            self._tenure.member.driver.catch_up_with(start)

    async def _serve(self, call: Call, caller: Caller) -> None:
        await self._follow_call(call)
        async with self._changing:
            tenure = self._tenure
        if tenure:
            await tenure.member.board.route(call, caller)

    async def _follow_call(self, call: Call) -> None:
        moment, facts = self._client.moments.get(call.name), call.input
        if moment in (Moment.START, Moment.PROMPT) and not facts.get("agent_id"):
            self._last_call = call
            session = str(facts.get("session_id") or self._session)
            title = facts.get("session_title") or (
                self._title if session == self._session else None
            )
            await self.follow(session, title, is_cleared=facts.get("source") == "clear")

    async def follow(self, session: str, title: str | None, *, is_cleared: bool = False) -> None:
        """Be the member that this conversation is. A role outlasts a clearing of the screen."""
        async with self._changing:
            if not self._tenure or (session, title) != (self._session, self._title):
                await self._follow(session, title, is_cleared)

    async def _follow(self, session: str, title: str | None, is_cleared: bool) -> None:
        tenure = self._tenure
        known = await in_thread(partial(self._names.of, self._client.name, session))
        # The roles to try, best first: the conversation's new title, the role that outlasts a
        # clearing of the screen, and the last role that this conversation had.
        is_renamed = not known or next(iter(known.values())).title != title
        roles = [title] if title and is_renamed and is_our_name(title) else []
        goes_on = tenure and not known and (is_cleared or not self._session)
        roles += [tenure.member.me.member] if tenure and goes_on and tenure.is_role else []
        roles += [name for name, holder in known.items() if holder.is_role][:1]
        if tenure and goes_on and not (self._session or tenure.is_role):
            await self._note(tenure.member.me.member, session, is_role=False)
        self._session, self._title = session, title
        for role in roles:
            try:
                return await self._become(role, is_role=True)
            except inboxd.RefusedError as error:
                log.warning("name_refused", cause=str(error))
        own = partial(self._names.own_name, self._client.name, session, os.getcwd())
        return await self._become(await in_thread(own), is_role=False)

    async def take_name(self, name: str) -> Address:
        async with self._changing:
            await self._become(
                require_our_name(name.removesuffix(f"@{self._team.name}")), is_role=True
            )
        return (await self.identity())[0]

    async def _become(self, name: str, *, is_role: bool) -> None:
        """If the name is refused, the seat keeps the one that it has."""
        old = self._tenure
        if not old or old.member.me.member != name:
            if is_role:
                await in_thread(partial(self._team.require_free, name))
            self._tenure = await self._group.start(self._be, name, is_role)
            if old:
                old.scope.cancel()
                await old.has_ended.wait()
        await self._note(name, self._session, is_role=is_role)
        known = await in_thread(partial(self._names.of, self._client.name, self._session))
        own = next((each for each, holder in known.items() if not holder.is_role), None)
        if old and not (old.is_role or self._session):  # the own name has no conversation yet
            own = old.member.me.member
        self._former = own if is_role else None
        assert self._tenure
        if self._former:
            await in_thread(partial(self._team.forward, self._former, self._tenure.member.me))
        self._announce(self._tenure)
        await in_thread(partial(self._leave_a_note, self._tenure.member.me))

    async def _note(self, name: str, session: str, *, is_role: bool) -> None:
        holder = Holder(self._client.name, session, os.getcwd(), is_role, title=self._title)
        await in_thread(partial(self._names.note, name, holder))

    def _announce(self, tenure: _Tenure) -> None:
        """From this, `inboxd` in the agent's shell learns who it is."""
        pid, inbox = os.getppid(), self._team.inbox(tenure.member.me.member)
        is_shared = self._client.keys_by_thread
        tenure.member.runs_as(
            Ancestor(inbox, pid, birth_of(pid), self._session, tenure.receipt, is_shared)
        )

    def _leave_a_note(self, me: Address) -> None:
        """Codex gets none: its process outlives a conversation, and so proves nothing of one."""
        if (call := self._last_call) and not self._client.keys_by_thread:
            agent, title = int(self._folder.path.name), self._client.title
            facts = {
                "hook_event_name": "SessionStart", "session_id": self._session,
                "session_title": self._title, "transcript_path": call.input.get("transcript_path"),
            }  # fmt: skip
            note = SeatNote(
                str(me), title, agent, birth_of(agent), os.getpid(), {**call.env}, facts
            )
            note.save(self._folder.path)

    async def _be(self, name: str, is_role: bool, *, task_status: TaskStatus[_Tenure]) -> None:
        client, team, has_ended = self._client, self._team, anyio.Event()
        me, settings = Address(name, team.name), team.settings
        async with AsyncExitStack() as stack:
            stack.callback(has_ended.set)
            await in_thread(partial(team.join, name))
            if not is_role:
                stack.push_async_callback(self._leave, name)
            inbox = await hold_mail(stack, me, settings.where)
            reporter = stack.enter_context(inboxd.Reporter("session", **settings.where))
            courier = Courier(
                client.traits, PRIMER.format(**me._asdict()), has_missed_the_start=True
            )
            if self._tenure and self._tenure.member.courier.phase.is_busy:
                courier.phase = self._tenure.member.courier.phase
            member = Member(
                me, inbox, courier, client, self._waker, self._folder, reporter, settings,
                team.approver,
            )  # fmt: skip
            stack.callback(member.vacate)
            if self._last_call:
                member.driver.catch_up_with(self._last_call)
            await member.stage_the_unread()
            try:
                with anyio.CancelScope() as scope:
                    receipt = inbox.share()["INBOXD_RECEIPT"]
                    task_status.started(_Tenure(member, receipt, is_role, scope, has_ended))
                    await member.run(lambda line: log.error("hook_failed", cause=line))
            finally:
                with anyio.CancelScope(shield=True):
                    await member.driver.update(agent_has_exited=True)

    async def _leave(self, name: str) -> None:
        with anyio.CancelScope(shield=True):
            await in_thread(partial(self._team.retire, name))
