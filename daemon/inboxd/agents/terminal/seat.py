"""One terminal's place in the team: its socket, and the member that it is just now.

The member changes with the conversation on the screen, and when that is given a name.
"""

import os
import time
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio.abc import TaskStatus

import inboxd
from inboxd.agents.calls import Call, Caller
from inboxd.agents.clients.base import Client, Plan
from inboxd.agents.launch.brief import Brief
from inboxd.agents.names import Holder
from inboxd.agents.parcels import primer_for
from inboxd.agents.terminal.courier import Moment
from inboxd.agents.terminal.folder import SessionFolder
from inboxd.agents.terminal.member import Member, hold_mail
from inboxd.agents.terminal.team import ProjectTeam
from inboxd.agents.terminal.waking import Waker
from inboxd.journal import seat_notes
from inboxd.journal.seat_notes import SeatNote
from inboxd.mailbox.speakers import Ancestor
from inboxd.runtime import log
from inboxd.runtime.processes import birth_of
from inboxd.runtime.threads import in_thread, task_group
from inboxd.values.address import Address, Inbox, is_our_name, require_our_name

_LOOK_EVERY, _NOTE_EVERY = 2.0, 600.0


class _Tenure(NamedTuple):
    """A seat's time under one name."""

    member: Member
    receipt: str
    is_role: bool
    scope: anyio.CancelScope
    has_ended: anyio.Event


class Seat:
    def __init__(
        self, folder: SessionFolder, client: Client, plan: Plan, pane: str | None,
        team: ProjectTeam, brief: Brief | None,
    ) -> None:  # fmt: skip
        """With a launch's `brief`, it is always the member that the launch named."""
        self._brief = brief
        self._client, self._team, self._names = client, team, team.names
        self._folder, self._waker = folder, Waker(client, plan, pane)
        self._tenure: _Tenure | None = None
        self._session = ""
        self._title: str | None = None
        self._last_call: Call | None = None
        self._resumable: str | None = None  # the conversation that `launch --resume` would open
        self._former: str | None = None  # the conversation's own name, while it has a role
        self._former_roles: list[str] = []  # those that nobody has taken since
        self.conversations: set[str] = set()  # those that it has shown under its present name
        self.has_ended, self._seen_at = False, time.time()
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
                    with suppress(OSError, inboxd.InboxdError):  # it is tried again
                        await self._keep_guarded()
                    await anyio.sleep(_LOOK_EVERY)
                    with suppress(inboxd.InboxdError):
                        await self._keep_up()
        if not self._agent_is_the_sessions_own:
            seat_notes.remove(self._place_of_the_note)
        self.has_ended = True

    async def _keep_guarded(self) -> None:
        """In a project, the guard's note keeps the session's tasks from stalling at a restart."""
        if (guard := self._client.guard_the_host()) and self._tenure and not self._brief:
            await in_thread(partial(self._leave_the_guards_note, self._tenure.member.me, guard))

    def _leave_the_guards_note(self, me: Address, guard: int) -> None:
        root, title = self._team.inbox(me.member).root, self._client.title
        note = SeatNote(str(me), title, guard, birth_of(guard), guard, {}, {}, root)
        note.save(self._place_of_the_note)

    async def _keep_up(self) -> None:
        """Mail may still come for the former name, and the state folder may have been removed."""
        async with self._changing:
            if self._tenure and time.time() > self._seen_at + _NOTE_EVERY:
                self._seen_at = time.time()  # a kill would leave no word of when it ended
                await in_thread(partial(self._names.note_seen, self._tenure.member.me.member))
            if self._brief:
                await self._make_known()
            elif (tenure := self._tenure) and not self._names.exists:
                await self._become(tenure.member.me.member, is_role=tenure.is_role)
            elif tenure and (self._former or self._former_roles):
                await in_thread(partial(self._forward, tenure.member.me))
            if not self._brief and (tenure := self._tenure):
                await in_thread(partial(self._team.rejoin_if_retired, tenure.member.me.member))

    def _forward(self, to: Address) -> None:
        if self._former:
            self._team.forward(self._former, to)
        for role in self._names.of(self._client.name, self._session).keys() & self._former_roles:
            self._team.forward_answers(role, to)

    @property
    def is_busy(self) -> bool:
        return bool(self._tenure and self._tenure.member.courier.phase.is_busy)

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
            await tenure.member.route(call, caller)
        if call.input.get("holds_the_seat") and not self._brief:  # and it has now hung up
            seat_notes.remove(self._place_of_the_note)
            self.scope.cancel()

    async def _follow_call(self, call: Call) -> None:
        moment, facts = self._client.moments.get(call.name), call.input
        if moment in (Moment.START, Moment.PROMPT) and not facts.get("agent_id"):
            self._last_call = call
            named = facts.get("session_id")  # empty on a screen that has no conversation yet
            session = self._session if named is None else str(named)
            title = facts.get("session_title") or (
                self._title if session == self._session else None
            )
            await self.follow(session, title, is_cleared=facts.get("source") == "clear")
            # A conversation with no prompt cannot be resumed, and must not replace one that can.
            if self._brief and moment is Moment.PROMPT and session != self._resumable:
                self._resumable = session
                with suppress(inboxd.FileError):  # it can then not be resumed by name
                    await self._note_launched(self._brief.me.member, session)

    async def _note_launched(self, name: str, session: str) -> None:
        known = (await in_thread(self._names.read)).get(name)
        await self._note(name, session, is_role=known is None or known.is_role)

    async def follow(self, session: str, title: str | None, *, is_cleared: bool = False) -> None:
        """Be the member that this conversation is. A role outlasts a clearing of the screen."""
        async with self._changing:
            if not self._tenure or (session, title) != (self._session, self._title):
                await self._follow(session, title, is_cleared)

    async def _follow(self, session: str, title: str | None, is_cleared: bool) -> None:
        tenure = self._tenure
        if self._brief:
            self._session, self._title = session, title
            self._tenure = tenure or await self._group.start(self._be, self._brief.me.member, True)
            return await self._make_known()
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
            is_renamed = self._session in self.conversations
            self.conversations.clear()
            if old and is_renamed:  # while the old name still runs, so that no task looks stalled
                await in_thread(partial(self._team.move_tasks, old.member.me, name))
            if old:
                old.scope.cancel()
                await old.has_ended.wait()
        self.conversations |= {self._session} - {""}
        await self._note(name, self._session, is_role=is_role)
        known = await in_thread(partial(self._names.of, self._client.name, self._session))
        own = next((each for each, holder in known.items() if not holder.is_role), None)
        if old and not (old.is_role or self._session):  # the own name has no conversation yet
            own = old.member.me.member
        self._former = own if is_role else None
        self._former_roles = [each for each in known if known[each].is_role and each != name]
        assert self._tenure
        await in_thread(partial(self._forward, self._tenure.member.me))
        await self._make_known()

    async def _note(self, name: str, session: str, *, is_role: bool) -> None:
        holder = Holder(self._client.name, session, os.getcwd(), is_role, title=self._title)
        await in_thread(partial(self._names.note, name, holder))

    async def _make_known(self) -> None:
        """From this, `inboxd` in the agent's shell learns who it is, and `status` that it runs."""
        assert self._tenure
        member, receipt, brief = self._tenure.member, self._tenure.receipt, self._brief
        pid, inbox = os.getppid(), brief.inbox if brief else self._team.inbox(member.me.member)
        if brief:
            member.runs_as(Ancestor(inbox, brief.pid, brief.birth, str(brief.pid), receipt))
        else:
            is_shared = self._folder.path.name != str(pid)
            member.runs_as(Ancestor(inbox, pid, birth_of(pid), self._session, receipt, is_shared))
        if self._agent_is_the_sessions_own:
            await in_thread(partial(self._leave_a_note, inbox))

    @property
    def _agent_is_the_sessions_own(self) -> bool:
        """Codex's daemon outlives a conversation, so that it runs proves nothing of one."""
        return bool(self._brief) or not self._client.keys_by_thread

    @property
    def _place_of_the_note(self) -> Path:
        name = str(self._brief.pid) if self._brief else self._folder.path.name
        return seat_notes.folder_in(self._team.settings.state_dir) / name

    def _leave_a_note(self, inbox: Inbox) -> None:
        pid, call = int(self._folder.path.name), self._last_call
        facts = call and {
            "hook_event_name": "SessionStart", "session_id": self._session,
            "session_title": self._title, "transcript_path": call.input.get("transcript_path"),
        }  # fmt: skip
        note = SeatNote(
            str(inbox), self._client.title, pid, birth_of(pid), os.getpid(),
            {**call.env} if call else {}, facts or {}, inbox.root,
        )  # fmt: skip
        note.save(self._place_of_the_note)

    async def _be(self, name: str, is_role: bool, *, task_status: TaskStatus[_Tenure]) -> None:
        client, team, has_ended = self._client, self._team, anyio.Event()
        me, settings, brief = Address(name, team.name), team.settings, self._brief
        async with AsyncExitStack() as stack:
            stack.callback(has_ended.set)
            if not brief:
                await in_thread(partial(team.join, name))
            if not is_role:
                stack.push_async_callback(self._leave, name)
            rate_limit, max_hops = (brief.rate_limit, brief.max_hops) if brief else (None, None)
            inbox = await hold_mail(stack, me, settings, rate_limit, max_hops)
            reporter = stack.enter_context(inboxd.Reporter("session", **settings.where))
            home = brief.inbox if brief else team.inbox(name)
            courier = client.courier(
                primer_for(home, client.tool_prefix, team.person),
                is_one_shot=bool(brief and brief.is_one_shot), slows_chatter=rate_limit is None,
                has_missed_the_start=True,
            )  # fmt: skip
            if self._tenure and self.is_busy:
                courier.phase = self._tenure.member.courier.phase
            member = Member(
                me, inbox, courier, client, self._waker, self._folder, reporter, settings,
                team.approver,
            )  # fmt: skip
            stack.callback(member.vacate, keeps_name=bool(brief))
            if self._last_call:
                member.driver.catch_up_with(self._last_call)
            await member.stage_the_unread()
            try:
                with anyio.CancelScope() as scope:
                    receipt = inbox._share(brief.receipt if brief else None)
                    task_status.started(_Tenure(member, receipt, is_role, scope, has_ended))
                    await member.run()
            finally:
                with anyio.CancelScope(shield=True):
                    await member.driver.update(agent_has_exited=True)

    async def _leave(self, name: str) -> None:
        with anyio.CancelScope(shield=True):
            with suppress(inboxd.FileError):
                await in_thread(partial(self._names.note_seen, name))
            await in_thread(partial(self._team.retire, name))
