"""An agent as a handler: a message begins a turn, and the way that turn ends is the outcome."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import acp
import anyio
import anyio.lowlevel

import inboxd
from inboxd import Event, FileError, InboxdError, Listener, Reporter, Settings
from inboxd.agents.approvals import Approvals
from inboxd.agents.calls import Json
from inboxd.agents.chatter import Chatter
from inboxd.agents.headless.conversations import (
    LONGEST_START,
    Conversation,
    Conversations,
    Staffing,
)
from inboxd.agents.headless.member import HeadlessMember
from inboxd.agents.headless.process import LOGIN_NEEDED, AgentProcess, CannotStartError
from inboxd.agents.headless.turn import Turn, is_from_an_api
from inboxd.agents.ledger import rest_after_refusal
from inboxd.agents.member_row import MemberRow
from inboxd.agents.parcels import (
    NO_TERMINAL,
    ONE_IS_ANSWERED,
    PRIMER,
    Parcel,
    file_for,
    remove_files,
    split,
)
from inboxd.mailbox import speakers
from inboxd.runtime import log, receipts
from inboxd.runtime.children import child_environment
from inboxd.runtime.threads import task_group
from inboxd.values.address import Address, Inbox
from inboxd.values.event import inbox_of
from inboxd.values.keys import QUIET, URGENT, answered_ids, is_ask, own_id
from inboxd.values.outcome import DONE, LEFT, RELEASED, SLOWED, Job, Outcome, ResidentHandler
from inboxd.values.times import parse_timestamp

_AFTER_A_REFUSED_START = 15.0
_OBSTACLE_STANDS = 60.0
_CANCEL_GRACE = 10.0
_SAID_NOTHING = "inboxd: the agent ended its turn with no answer."
_CUT_SHORT = "inboxd: urgent mail cut this turn short, and it will not be run again."

_Mail = dict[Event, str | None]  # a turn's messages, and for a long one the file that has its text


class AgentHandler(ResidentHandler):
    def __init__(self, staffing: Staffing, settings: Callable[[], Settings]) -> None:
        self._staffing, self._settings = staffing, settings
        self._conversations = Conversations(staffing)
        self._program = self._conversations.program
        self._members: dict[str, HeadlessMember] = {}  # by address
        self._marked: set[Inbox] = set()
        self._reporter: Reporter | None = None
        self._obstacle_lapses: asyncio.TimerHandle | None = None

    def obstacle(self, *, tries_it: bool = False) -> str | None:
        missing = self._program.missing(child_environment(self._staffing.env), self._staffing.cwd)
        return missing or (anyio.run(self._try_a_start) if tries_it else None)

    async def _try_a_start(self) -> str | None:
        agent = self._conversations.new_process({})
        try:
            with anyio.fail_after(LONGEST_START):
                await agent.start()
                await agent.begin_conversation(self._staffing.mode)
        except Exception as error:
            return (await self._outcome_of(error, agent, None)).reason
        await agent.stop()
        return None

    async def open(self) -> None:
        staffing = self._staffing
        for address in staffing.named:
            name, team = Address.parse(address)
            for root in self._settings().roots:
                self._mark(Inbox(root, team, name))
            await (member := self._member_at(address)).row.find_branch()
            member.show()
            if staffing.approvals_to and staffing.is_alone:
                where = self._settings().where
                await Approvals(address, staffing.approvals_to, where).withdraw_abandoned()

    def _mark(self, inbox: Inbox) -> None:
        """Each turn does this again, since the team may have been made meanwhile."""
        if self._staffing.approvals_to:
            name, team = Address.parse(self._staffing.approvals_to, inbox.team)
            speakers.require_may_approve(approver := Inbox(inbox.root, team, name))
            speakers.mark_person(approver)
        speakers.adopt(inbox)
        speakers.mark_agent(inbox)
        self._marked.add(inbox)

    async def close(self) -> None:
        while self._marked:
            speakers.vacate(self._marked.pop())
        await self._conversations.close()
        if reporter := self._reporter:
            self._reporter, self._members = None, {}
            reporter.__exit__()

    def _member_at(self, address: str) -> HeadlessMember:
        if address not in self._members:
            name, where = self._program.name, self._settings().where
            self._reporter = self._reporter or Reporter("agent", **where).__enter__()
            row = MemberRow(address, name, name, self._reporter, self._staffing.cwd)
            self._members[address] = HeadlessMember(row, self._staffing.approvals_to, where)
        return self._members[address]

    async def __call__(self, job: Job) -> Outcome:
        event = job.event
        member = self._member_at(event.address)
        self._mark(inbox_of(event))
        if event.type == "permission_response":  # it came after its request was withdrawn
            return DONE
        if event.priority == QUIET:
            member.may_have_quiet_mail = True
            member.left_quiet.add(event.id)
            return LEFT
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return _held("an agent needs asyncio, as its protocol's library does")
        if self._staffing.slows_chatter and (wait := _wait_for_chatter(member.chatter, event)):
            log.warning("chatter_slowed", member=event.address, id=event.id)
            return Outcome("held", SLOWED, after=wait)
        if event.priority == URGENT:
            recent = {id_: at for id_, at in member.urgent_at.items() if at > time.time() - 60}
            member.urgent_at = recent | {event.id: time.time()}
        async with self._conversations.turn_in(event) as conversation:
            try:
                outcome = await self._attempt(job, member, conversation)
            finally:
                member.note_ended(event)
        self._report_obstacle(outcome.reason if outcome.fault and not member.refusals else None)
        return outcome

    def _report_obstacle(self, cause: str | None) -> None:
        """The journal forgets why mail is held while it is tried again, so the cause stands here.

        It lapses if no further try comes, as when that mail has been dropped.
        """
        if self._obstacle_lapses:
            self._obstacle_lapses.cancel()
        if self._reporter:
            self._reporter.report(self._program.name, cause)
        later = asyncio.get_running_loop().call_later
        self._obstacle_lapses = (
            later(_OBSTACLE_STANDS, self._report_obstacle, None) if cause else None
        )

    async def _attempt(
        self, job: Job, member: HeadlessMember, conversation: Conversation
    ) -> Outcome:
        """Unless the turn ends well, the agent is stopped, and the next starts it afresh."""
        agent, keeps_agent = conversation.agent, False
        try:
            async with self._watching_for_urgent_mail(job.event, member) as urgent:
                if agent and not agent.is_alive:
                    await agent.stop()
                    agent = conversation.agent = None
                if not agent:
                    if cause := self.obstacle():
                        return _held(cause)
                    agent = await self._start(job.event, member, conversation)
                if urgent.is_set():  # it goes first, and this message has not been begun
                    keeps_agent = True
                    return Outcome("held", after=0)
                outcome = await self._run_turn(job, member, agent, urgent)
                keeps_agent = outcome.kind in ("done", "released")
                return outcome
        except Exception as error:
            if not conversation.agent or isinstance(error, InboxdError):
                raise
            return await self._outcome_of(error, conversation.agent, member)
        finally:
            if agent := conversation.agent:
                job.output, agent.tail = agent.tail, ""  # it may quote mail that is erased later
                if not keeps_agent:
                    conversation.agent = None
                    await agent.stop()

    async def _start(
        self, event: Event, member: HeadlessMember, conversation: Conversation
    ) -> AgentProcess:
        member.note_doing(event, f"{self._program.name} is starting")
        await member.row.find_branch()
        return await self._conversations.start_agent(conversation, event, self._settings())

    async def _outcome_of(
        self, error: Exception, agent: AgentProcess, member: HeadlessMember | None
    ) -> Outcome:
        """The agent's own words may quote mail, so they go in the output and not in the reason."""
        name, status = self._program.name, await agent.stop()
        if isinstance(error, CannotStartError):
            return _held(f"{name} cannot start: {error}", _AFTER_A_REFUSED_START)
        if isinstance(error, acp.RequestError):
            said = f"{error.code}: {error} {error.data or ''}"
            if error.code == LOGIN_NEEDED:
                cause = (
                    f"{name} is not logged in; to mend that: {self._program.login}, or put its API"
                    " key in the hook's `env`"
                )
                return _held(cause, _AFTER_A_REFUSED_START)
            if is_from_an_api(said):
                return self._refused(member, said)
            return Outcome("failed", f"{name} gave the error {error.code}", f"{agent.tail}\n{said}")
        if agent.has_sent_garbage:
            cause = f"{name} wrote something on stdout that is not the Agent Client Protocol"
        elif isinstance(error, TimeoutError):
            cause = f"{name} did not start within {LONGEST_START:g} s"
        elif isinstance(error, ConnectionError):
            cause = f"{name} ended with status {status}"
        elif isinstance(error, OSError):
            return _held(
                f"cannot run {name}: {error.strerror}; if it is a script, check its #! line"
            )
        else:
            cause = f"{name} gave an answer that breaks the protocol ({type(error).__name__})"
        return Outcome("failed", cause, agent.tail)

    def _refused(self, member: HeadlessMember | None, said: str) -> Outcome:
        """There is no member while `run --check` tries a start."""
        cause, rest = f"the API of {self._program.name} refuses it", None
        if member:
            rest = rest_after_refusal(member.refusals)
            member.note_refused(said)
        return Outcome("held", cause, after=rest, fault=True)

    @asynccontextmanager
    async def _watching_for_urgent_mail(
        self, event: Event, member: HeadlessMember
    ) -> AsyncIterator[anyio.Event]:
        urgent = anyio.Event()
        if not self._staffing.interrupt or event.priority == URGENT:
            yield urgent
            return
        poller, earlier = inboxd.Poller(**self._settings().where), set(member.urgent_at)

        # It looks a little way back, for mail that has come since this message was claimed.
        @poller.on_message(event.address, since=1, **self._staffing.filters)
        async def look_at(new: Event) -> None:
            if new.priority == URGENT and new.id not in earlier:
                urgent.set()

        async with task_group() as group:
            with log.without_routine():
                group.start_soon(poller.run)
            yield urgent
            group.cancel_scope.cancel()

    async def _run_turn(
        self, job: Job, member: HeadlessMember, agent: AgentProcess, urgent: anyio.Event
    ) -> Outcome:
        event, turn, stop_reason = job.event, agent.new_turn(), "cancelled"

        def note_progress() -> None:
            member.note_doing(event, turn.doing)
            if turn.has_begun:
                self._report_obstacle(None)

        async def cancel_at_urgent_mail() -> None:
            await urgent.wait()
            await agent.cancel_turn()
            await anyio.sleep(_CANCEL_GRACE)
            group.cancel_scope.cancel()

        async with self._handed_over(job, member) as (mail, mark_read):
            if not mail:
                return RELEASED
            text = self._prompt_for(mail, member, agent)
            member.latest_mail = list(mail)
            member.given.add(event.id)
            member.chatter.saw_handover([event])
            receipts.leave_origin(agent.receipt, job.origin)
            permit = partial(member.permit, event, turn)
            try:
                async with task_group() as group:
                    group.start_soon(cancel_at_urgent_mail)
                    member.note_doing(event, turn.doing)
                    try:
                        stop_reason = await agent.prompt(text, turn, permit, note_progress)
                    except acp.RequestError:
                        if not urgent.is_set():  # some agents report a cancel as an error
                            raise
                    group.cancel_scope.cancel()
            finally:
                job.origin.has_sent |= receipts.collect(agent.receipt)
                receipts.leave_origin(agent.receipt, None)
                if turn.has_worked:
                    member.chatter.saw_work()
                member.chatter.saw_turn_end()
            is_cut_short = urgent.is_set() and stop_reason == "cancelled"
            if is_cut_short:  # Codex leaves its tool running, and Gemini forgets the prompt
                await agent.stop()
            elif failure := self._failure_of(turn, stop_reason, member):
                return failure
            else:
                await mark_read()
        agent.is_primed, member.refusals = True, 0
        member.given.discard(event.id)
        has_replied = job.origin.has_sent and await self._has_replied(event)
        words = _CUT_SHORT if is_cut_short else "" if has_replied else turn.words.strip()
        answer = "\n\n".join(filter(None, [words, *turn.rejections]))
        if is_ask(event) and not (answer or has_replied):  # its asker would wait for nothing
            answer = _SAID_NOTHING
        return Outcome("done", answer=answer)

    def _failure_of(self, turn: Turn, stop_reason: str, member: HeadlessMember) -> Outcome | None:
        if turn.is_refused:
            return self._refused(member, turn.aside or turn.words)
        # Codex ends its turn as cancelled when a call is rejected.
        if stop_reason == "end_turn" or (stop_reason == "cancelled" and turn.rejections):
            return None
        cause = f"{self._program.name} stopped its turn: {stop_reason}"
        return Outcome("rejected" if stop_reason == "refusal" else "failed", cause, turn.words)

    @asynccontextmanager
    async def _handed_over(
        self, job: Job, member: HeadlessMember
    ) -> AsyncIterator[tuple[_Mail, Callable[[], Awaitable[None]]]]:
        """Yields the turn's mail, and a call without which the quiet mail in it stays unread."""
        if not member.may_have_quiet_mail:
            yield await self._begin(job, None, []), anyio.lowlevel.checkpoint_if_cancelled
            return
        member.may_have_quiet_mail, is_all_read = False, False

        async def mark_read() -> None:
            nonlocal is_all_read
            await inbox.ack(*(given := list(mail)[:-1]))
            member.left_quiet -= {each.id for each in given}
            is_all_read = len(given) == len(quiet)

        terms: Json = {**self._staffing.filters, **self._settings().where}
        try:
            async with AsyncExitStack() as stack:
                with log.without_routine():
                    listening = inboxd.listen(job.event.address, staged=True, force=True, **terms)
                    inbox = await stack.enter_async_context(listening)
                waiting = await inbox.take()
                quiet = [each for each in waiting if self._is_quiet_for(member, each)]
                wanted = [each for each in quiet if self._may_join(each, job.event)]
                await inbox.release(*{*waiting}.difference(wanted))
                yield (mail := await self._begin(job, inbox, wanted)), mark_read
        finally:
            member.may_have_quiet_mail |= not is_all_read

    async def _begin(self, job: Job, inbox: Listener | None, quiet: Sequence[Event]) -> _Mail:
        """What the agent may be given, which counts as had from now on, with the job's mail last.

        It is empty if that was taken back. Nothing slow may come between this and the prompt.
        """
        assert job.begin
        settings, begun = self._settings(), list[Event]()
        files = {each: await file_for(each, settings) for each in (*quiet, job.event)}
        if await job.begin():
            with suppress(FileError):  # the quiet mail then waits for another turn
                begun += await inbox.begin(*quiet) if inbox else []
            begun.append(job.event)
        remove_files(files.keys() - begun, settings)
        return {each: files[each] for each in begun}

    def _is_quiet_for(self, member: HeadlessMember, event: Event) -> bool:
        """`since` holds only for the backlog, so mail that the hook was given goes at any age."""
        is_recent = (parse_timestamp(event.timestamp) or math.inf) >= self.cutoff
        return event.priority == QUIET and (is_recent or event.id in member.left_quiet)

    def _may_join(self, quiet: Event, event: Event) -> bool:
        """Where conversations are kept apart, no answer is written from a stranger's mail."""
        session = self._staffing.session
        is_same_conversation = session == "member" or (
            session == "thread" and quiet.thread == event.thread
        )
        return is_same_conversation or quiet.sender_address == event.sender_address

    def _prompt_for(self, mail: _Mail, member: HeadlessMember, agent: AgentProcess) -> str:
        """It begins with our words, so that mail is never a slash command."""
        *quiet, last = mail
        texts, parts = list[str](), []
        if not agent.is_primed:
            primer = PRIMER.format(member=last.member, team=last.team)
            role = self._staffing.role and f"Your role: {self._staffing.role}"
            texts += filter(None, [primer, NO_TERMINAL, role])
        for place, (event, file) in enumerate(mail.items()):
            parts += split(event, place, file)
        for part in parts:
            part.tries = part.event.id in member.given
        while parts:
            parcel = Parcel.of(parts)
            texts.append(parcel.text.replace("@", "&#64;"))  # an agent would attach `@file`
            del parts[: len(parcel.parts)]
        if quiet:
            texts.append(ONE_IS_ANSWERED.format(id=last.id))
        return "\n\n".join(texts)

    async def _has_replied(self, event: Event) -> bool:
        with suppress(InboxdError):  # in doubt, two answers are better than none
            where = self._settings().where
            sent = await inboxd.alog(thread=event, senders=event.member, **where)
            return any({event.id, own_id(event)} & set(answered_ids(each)) for each in sent)
        return False


def _held(cause: str, after: float = 1.0) -> Outcome:
    return Outcome("held", cause, after=after, fault=True)


def _wait_for_chatter(chatter: Chatter, event: Event) -> float:
    """Seconds to hold it. The engine does the waiting, so one that is back has had its wait."""
    now = time.monotonic()
    if any(each.id == event.id for each in chatter.held):
        chatter.end_wait([event])
        chatter.take_due(now)
        return 0
    return max(0.001, chatter.next_due - now) if chatter.holds(event, now) else 0
