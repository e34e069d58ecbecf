"""An agent as a handler: a message begins a turn, and the way that turn ends is the outcome."""

import asyncio
import shlex
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import acp
import anyio

import inboxd
from inboxd import Event, InboxdError, Reporter, Settings
from inboxd.agents.approvals import Approvals
from inboxd.agents.chatter import Chatter
from inboxd.agents.clients import name_meant_by
from inboxd.agents.headless import failures
from inboxd.agents.headless.conversations import Conversation, Conversations, Staffing
from inboxd.agents.headless.failures import held
from inboxd.agents.headless.member import HeadlessMember
from inboxd.agents.headless.process import LONGEST_START, AgentProcess
from inboxd.agents.headless.prompts import Prompter
from inboxd.agents.headless.setbacks import Setbacks
from inboxd.agents.headless.turn import Turn
from inboxd.agents.member_row import MemberRow
from inboxd.agents.parcels import LAST_REMINDER
from inboxd.agents.terminal.ledger import rest_after_refusal
from inboxd.api.tasks import owed_by
from inboxd.engine.tasks import Verdict
from inboxd.mailbox import lookup, receipts, speakers
from inboxd.mailbox.sending import post_reply
from inboxd.runtime import log
from inboxd.runtime.children import child_environment
from inboxd.runtime.threads import in_thread, task_group
from inboxd.values.address import Address, Inbox
from inboxd.values.event import (
    AUTO_REPLY,
    QUIET,
    URGENT,
    answered_ids,
    awaits_an_answer,
    inbox_of,
    is_an_answer,
    is_ask,
    is_progress,
    own_id,
)
from inboxd.values.outcome import DONE, LEFT, RELEASED, SLOWED, Job, Outcome, ResidentHandler
from inboxd.values.quotes import Quotes

_OBSTACLE_STANDS = 60.0
_CANCEL_GRACE = 10.0
_OUTAGE_IS_BELIEVED = 5  # refusals in a row; one request can cause a 500 or a 429 for good
_SAID_NOTHING = "inboxd: the agent ended its turn with no answer."
_CUT_SHORT = "inboxd: urgent mail cut this turn short, and it will not be run again."
_QUIET_REFUSED = (
    "inboxd: your quiet message {id} stays unread, since the agent's turns failed until it was"
    " left out, along with the other quiet mail of that prompt."
)


@dataclass
class _Stop:
    """Urgent mail ends a turn early, and so does the closing of its task."""

    asked: anyio.Event = field(default_factory=anyio.Event)
    answer: str = ""  # for the sender of the turn's mail, unless that has closed it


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
        if missing and not self._program.package and (near := name_meant_by(self._staffing.argv)):
            return f"there is no agent {shlex.join(self._staffing.argv)!r}; did you mean {near!r}?"
        return missing or (anyio.run(self._try_a_start) if tries_it else None)

    def mistake(self, roots: Sequence[str]) -> str | None:
        approver = self._staffing.approvals_to
        for address in self._staffing.named if approver else ():
            try:
                member = Address.parse(address)
                lookup.require_exists(roots, Address("*", member.team))
            except InboxdError:  # the team may be made later, with the approver in it
                continue
            try:
                lookup.require_exists(roots, chosen := Address.parse(str(approver), member.team))
            except inboxd.NotFoundError as error:
                return f"approvals_to: {error}"
            except inboxd.FileError:  # the engine reports it
                continue
            if chosen == member:
                return f"approvals_to: {member} cannot approve its own requests"
        return None

    async def _try_a_start(self) -> str | None:
        agent = self._conversations.new_process({})
        try:
            with anyio.fail_after(LONGEST_START):
                await agent.start()
                await agent.begin_conversation(self._staffing.mode)
        except Exception as error:
            return (await failures.outcome_of(error, agent)).reason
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
        for member in self._members.values():
            await member.finish_telling()
        if reporter := self._reporter:
            self._reporter, self._members = None, {}
            reporter.__exit__()

    def _member_at(self, address: str) -> HeadlessMember:
        if address not in self._members:
            name, where = self._program.name, self._settings().where
            self._reporter = self._reporter or Reporter("agent", **where).__enter__()
            row = MemberRow(address, name, name, self._reporter, self._staffing.cwd)
            self._members[address] = HeadlessMember(
                row, self._program, self._staffing.approvals_to, self._settings
            )
        return self._members[address]

    async def __call__(self, job: Job) -> Outcome:
        event = job.event
        member = self._member_at(event.address)
        self._mark(inbox_of(event))
        if event.type == "permission_response":  # it came after its request was withdrawn
            return DONE
        if event.priority == QUIET:
            return LEFT
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return held("an agent needs asyncio, as its protocol's library does")
        if self._staffing.slows_chatter and (wait := _wait_for_chatter(member.chatter, event)):
            log.warning("chatter_slowed", member=event.address, id=event.id)
            return Outcome("held", SLOWED, after=wait)
        async with self._conversations.turn_in(event) as conversation:
            try:
                outcome = await self._attempt(job, member, conversation)
            finally:
                member.note_doing(event, "")
                member.show()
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
        event, keeps_agent = job.event, False
        try:
            async with self._watching_for_a_stop(job) as stop:
                await self._let_its_own_turn_end(event, conversation, stop)
                if conversation.agent and not conversation.agent.is_alive:
                    await conversation.agent.stop()
                    conversation.agent = None
                if not (agent := conversation.agent):
                    if cause := self.obstacle():
                        return held(cause)
                    if not await self._conversations.make_room():
                        cause = "as many agents as `concurrency` allows have work in the background"
                        return held(cause)
                    agent = await self._start(event, member, conversation)
                if stop.asked.is_set():  # this message has not been begun, so it just goes back
                    keeps_agent = not conversation.replaces
                    return Outcome("held", after=0)
                outcome = await self._run_turn(job, member, conversation, agent, stop)
                keeps_agent = outcome.kind in ("done", "released") and not conversation.replaces
                return outcome
        except Exception as error:
            if not conversation.agent or isinstance(error, InboxdError):
                raise
            return await failures.outcome_of(error, conversation.agent)
        finally:
            if agent := conversation.agent:
                job.output, agent.tail = agent.tail, ""  # it may quote mail that is erased later
                if not keeps_agent:
                    conversation.agent = None
                    await agent.stop()

    async def _let_its_own_turn_end(
        self, event: Event, conversation: Conversation, stop: _Stop
    ) -> None:
        agent, background = conversation.agent, conversation.background
        if not (agent and background and background.is_at_work):
            return
        interrupts = self._staffing.interrupt and event.priority == URGENT
        with anyio.move_on_after(1 if interrupts else None) as waiting:
            await background.wait_for_its_turn(unless=stop.asked)
        if waiting.cancelled_caught:
            await agent.stop()
            conversation.agent = None

    async def _start(
        self, event: Event, member: HeadlessMember, conversation: Conversation
    ) -> AgentProcess:
        member.note_doing(event, f"{self._program.name} is starting")
        await member.row.find_branch()
        return await self._conversations.start_agent(conversation, event, member, self._settings())

    @asynccontextmanager
    async def _watching_for_a_stop(self, job: Job) -> AsyncIterator[_Stop]:
        stop = _Stop()

        async def watch(until: Callable[[], Awaitable[None]], answer: str) -> None:
            await until()
            stop.answer = answer
            stop.asked.set()

        async with task_group() as group:
            assert job.staging
            if self._staffing.interrupt and job.event.priority != URGENT:
                group.start_soon(watch, job.staging.until_urgent, _CUT_SHORT)
            if awaits_an_answer(job.event):
                group.start_soon(watch, job.staging.until_closed, "")
            yield stop
            group.cancel_scope.cancel()

    async def _run_turn(
        self, job: Job, member: HeadlessMember, conversation: Conversation, agent: AgentProcess,
        stop: _Stop,
    ) -> Outcome:  # fmt: skip
        event, turn, settings = job.event, agent.new_turn(), self._settings()
        withheld = conversation.setbacks.withheld.get(event.id, ())
        prompter = Prompter(job, member, self._staffing, settings)
        assert conversation.background and job.staging
        if not (mail := await prompter.begin(is_alone=bool(withheld))):
            return RELEASED
        text = prompter.text_for(mail, is_primed=agent.is_primed)
        member.latest_mail = list(mail)
        member.given.add(event.id)
        conversation.background.before_prompt(event)
        async with task_group() as group:
            if not (agent.is_primed or conversation.replaces):
                group.start_soon(self._conversations.remember, agent, event, settings)
            ending = await self._prompt(job, member, agent, turn, text, stop)
        if is_cut_short := stop.asked.is_set() and (ending == "cancelled" or not stop.answer):
            await agent.stop()  # Codex leaves its tool running, and Gemini forgets the prompt
        elif _went_well(turn, ending):
            await job.staging.mark_quiet_read()
        else:
            return await self._failure_of(turn, ending, list(mail), member, conversation)
        agent.is_primed, member.refusals = True, 0
        member.given.discard(event.id)
        loss = ""
        if not is_cut_short:
            conversation.setbacks = Setbacks()
            loss = await self._conversations.replace_old(conversation, event, member, settings)
            for each in withheld:
                log.warning("quiet_mail_refused", member=event.address, id=each.id)
                member.refused_quiet.add(each.id)
                member.tell(each, _QUIET_REFUSED.format(id=each.id))
            if turn.has_run_a_command:
                await conversation.background.find_jobs()
        if is_cut_short:
            answer = stop.answer and member.answer_of(stop.answer, *turn.rejections)
            return Outcome("done", answer=answer)
        words = await self._settle_tasks(job, member, agent, turn, stop)
        return Outcome("done", answer=member.answer_of(words, *turn.rejections, loss))

    async def _settle_tasks(
        self, job: Job, member: HeadlessMember, agent: AgentProcess, turn: Turn,
        stop: _Stop,
    ) -> str:  # fmt: skip
        """Remind the agent, once, of each task that it has left open. Returns the job's answer."""
        event, settings, words = job.event, self._settings(), turn.words.strip()
        if job.origin.has_sent and await self._has_replied(event):
            words = ""
        elif is_ask(event) and not (words or turn.rejections or job.origin.has_sent):
            return _SAID_NOTHING  # its asker would wait for nothing
        if not (awaits_an_answer(event) or is_an_answer(event)):
            return words
        with suppress(InboxdError):
            for each in await in_thread(partial(owed_by, event.address, settings)):
                task, is_this = each.record.event, each.record.event.id == event.id
                if is_this and each.waits_for and task.is_task:
                    text, words = member.answer_of(words, *turn.rejections), ""
                    turn.rejections.clear()
                    if text:
                        await inboxd.areply(task, text, progress=True, **settings.where)
                elif is_this and is_ask(task):
                    words = words or ("" if turn.rejections else _SAID_NOTHING)
                elif is_this and not (words or turn.rejections):
                    words = await self._words_at_a_reminder(task, job, member, agent, stop)
                elif _is_free_to_answer(each, event) and (
                    text := await self._words_at_a_reminder(task, job, member, agent, stop)
                ):
                    keys = {"text": member.answer_of(text), AUTO_REPLY: True}
                    await in_thread(partial(post_reply, task, keys, settings))
        return words

    async def _words_at_a_reminder(
        self, task: Event, job: Job, member: HeadlessMember, agent: AgentProcess,
        stop: _Stop,
    ) -> str:  # fmt: skip
        turn, text = agent.new_turn(), LAST_REMINDER.format(id=task.id)
        ending = await self._prompt(job, member, agent, turn, text, stop)
        is_open = _went_well(turn, ending) and not await self._has_replied(task)
        return turn.words.strip() if is_open else ""

    async def _prompt(
        self, job: Job, member: HeadlessMember, agent: AgentProcess, turn: Turn, text: str,
        stop: _Stop,
    ) -> str | Exception:  # fmt: skip
        """Returns the reason that the turn stopped for, or the agent's error."""
        event = job.event
        ending: str | Exception = "cancelled"

        def note_progress() -> None:
            member.note_doing(event, turn.doing)
            if turn.has_begun:
                self._report_obstacle(None)

        async def cancel_at_a_stop() -> None:
            await stop.asked.wait()
            await agent.cancel_turn()
            await anyio.sleep(_CANCEL_GRACE)
            group.cancel_scope.cancel()

        member.chatter.saw_handover([event])
        receipts.leave_origin(agent.receipt, job.origin)
        permit = partial(member.permit, event, turn)
        try:
            async with task_group() as group:
                group.start_soon(cancel_at_a_stop)
                member.note_doing(event, turn.doing)
                try:
                    ending = await agent.prompt(text, turn, permit, note_progress)
                except (acp.RequestError, ConnectionError) as error:
                    if not stop.asked.is_set():  # some agents report a cancel as an error
                        ending = error
                group.cancel_scope.cancel()
        finally:
            job.origin.has_sent |= receipts.collect(agent.receipt)
            receipts.leave_origin(agent.receipt, None)
            if turn.has_worked:
                member.chatter.saw_work()
            member.chatter.saw_turn_end()
        return ending

    async def _failure_of(
        self, turn: Turn, ending: str | Exception, mail: Sequence[Event], member: HeadlessMember,
        conversation: Conversation,
    ) -> Outcome:  # fmt: skip
        """Whose fault it is: the API's, the conversation's, the quiet mail's or the message's."""
        name, (*quiet, event) = self._program.name, mail
        assert conversation.agent
        said = None
        if isinstance(ending, Exception):
            outcome = await failures.outcome_of(ending, conversation.agent)
            said = failures.words_of(ending) if isinstance(ending, acp.RequestError) else None
        elif turn.is_refused:
            said = turn.aside or turn.words
            outcome = Outcome("failed", f"the API of {name} refused this prompt", said)
        else:
            cause = f"{name} stopped its turn: {ending}"
            outcome = Outcome("rejected" if ending == "refusal" else "failed", cause, turn.words)
        if outcome.kind == "held":
            return outcome
        await conversation.agent.stop()
        if said is not None and await self._refuses_everything(said, event, mail, member):
            rest = rest_after_refusal(member.refusals)
            member.note_refused(said)
            return held(f"the API of {name} refuses it", rest)
        member.refusals = 0
        if conversation.setbacks.blames_another(event, quiet, was_at_once=not turn.has_called):
            return Outcome("held", after=0)
        return outcome

    async def _refuses_everything(
        self, said: str, event: Event, mail: Sequence[Event], member: HeadlessMember
    ) -> bool:
        """A status cannot tell: spent credit may be a 400 too, and OpenCode passes on none."""
        is_plain = failures.is_an_outage(Quotes(mail).removed_from(said))
        if is_plain and member.refusals < _OUTAGE_IS_BELIEVED:
            return True
        member.note_doing(event, "its turn has failed, so inboxd checks that its model answers")
        return not await self._conversations.answers_anything()

    async def _has_replied(self, event: Event) -> bool:
        with suppress(InboxdError):  # in doubt, two answers are better than none
            where = self._settings().where
            sent = await inboxd.alog(thread=event, senders=event.member, **where)
            answers = (each for each in sent if not is_progress(each))
            return any({event.id, own_id(event)} & set(answered_ids(each)) for each in answers)
        return False


def _is_free_to_answer(owed: Verdict, event: Event) -> bool:
    """Whether this turn has ended an earlier task's wait. Other threads are not its own."""
    task = owed.record
    is_earlier = task.event.is_task and task.is_settled and not owed.waits_for
    return is_earlier and task.event.thread == event.thread


def _went_well(turn: Turn, ending: str | Exception) -> bool:
    """Codex ends its turn as cancelled when a call is rejected."""
    has_ended = ending == "end_turn" or (ending == "cancelled" and bool(turn.rejections))
    return has_ended and not turn.is_refused


def _wait_for_chatter(chatter: Chatter, event: Event) -> float:
    """Seconds to hold it. The engine does the waiting, so one that is back has had its wait."""
    now = time.monotonic()
    if any(each.id == event.id for each in chatter.held):
        chatter.end_wait([event])
        chatter.take_due(now)
        return 0
    return max(0.001, chatter.next_due - now) if chatter.holds(event, now) else 0
