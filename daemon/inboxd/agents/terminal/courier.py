"""When a member's mail is handed to its agent, and when the agent is woken for it.

The courier decides, is given the time, and does no input or output: driver.py does that. Times are
on the monotonic clock. `Phase` has its states, and the tables below it the moves between them.

Three rules hold for every agent. A module in clients/ says what they mean for its calls and rows.

1. A hook's call counts only for the turn that it names, and a turn that has ended stays ended.
2. Proof is a model's answer to a request that began after the handover. What lacks it comes again.
3. After urgent mail, every tool is refused until the model can have had it.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from inboxd import Event
from inboxd.agents.chatter import Chatter
from inboxd.agents.parcels import (
    NO_ANNEX,
    NOT_RUN,
    NOTHING_ATTACHED,
    WAKE_LINE,
    Annex,
    is_our_prompt,
    line_for,
    reminder_of,
)
from inboxd.agents.terminal.ledger import Handover, Ledger
from inboxd.values.event import awaits_an_answer

# How often mail may prolong one turn. Claude Code and Qwen Code ignore an eighth time, and a
# one-shot run must end however much mail comes.
MOST_CONTINUATIONS = 7
MOST_LOST_WAKES = 3  # a wake that fires no hook may still cost a turn of the model
WAKE_PATIENCE = 10.0  # a wake that has started no turn after this long is sent again
WAKE_RETRY = 0.5  # after a wake that could not be sent
STALL_PATIENCE = 15.0  # mail that has waited this long for an idle agent is reported as stalled
SILENCE_PATIENCE = 20.0  # a turn that has shown no sign of work for this long is taken to be over


class Moment(Enum):
    """What a hook's call means."""

    START = auto()  # a session has begun
    PROMPT = auto()  # a prompt is about to go to the model
    BEFORE_TOOL = auto()  # a tool is about to run, and the hook can refuse that
    # The same for work that has outlasted its turn or its answer. Our text would reach no model.
    BEFORE_BACKGROUND_TOOL = auto()
    TOOL = auto()  # a tool's result is about to go to the model
    END = auto()  # the model has finished its turn
    IDLE = auto()  # the turn is over, perhaps by an interruption or an error
    REFUSAL = auto()  # the turn is over, because the model's API refused it
    RETRY = auto()  # the API has refused a request, and the agent will make it again
    PROOF = auto()  # the model has begun to answer the `text` in the hook's input


class RowKind(Enum):
    """What a row of the agent's transcript means."""

    INPUT = auto()  # text for the model
    OUTPUT = auto()  # text by the model, which has therefore had all the input before it
    REWIND = auto()  # input, before which the agent may have dropped input that had no answer
    INTERRUPTION = auto()  # the turn was cut short, and input with no answer may be dropped
    REFUSAL = auto()  # it was cut short because the model's API refused it
    RETRY = auto()  # the API has refused a request, and the agent will make it again


class Reach(Enum):
    """When the agent can be woken. This changes, as when its monitor connects."""

    NEVER = auto()
    WHEN_IDLE = auto()
    ANY_TIME = auto()  # a wake in mid-turn fires a PROMPT after the running tool


class StallReason(Enum):
    """Why mail does not get to an idle agent."""

    NO_HOOKS = auto()  # none of our hooks has ever called
    OUT_OF_REACH = auto()  # there is no way to wake it
    WAKE_NOT_SENT = auto()  # there is a way, but something blocks it
    WAKE_IGNORED = auto()  # it takes our wake, and starts no turn
    CUT_SHORT = auto()  # the turns that had the mail kept being interrupted, or failing
    SILENT = auto()  # it began a turn, and then showed neither work nor the turn's end


class Phase(Enum):
    """What the agent is doing, as far as the courier knows."""

    IDLE = auto()
    WAKING = auto()  # it is idle, and the PROMPT that our wake should fire has not come yet
    UNRESPONSIVE = auto()  # several wakes fired no hook, so none is sent until a hook calls
    BUSY = auto()  # it is in a turn
    WAKE_QUEUED = auto()  # it is in a turn, and holds a wake of ours for its next pause

    @property
    def is_busy(self) -> bool:
        return self in (Phase.BUSY, Phase.WAKE_QUEUED)


# Each table gives the next phase after one thing happens. A phase that it does not list stays.
_Moves = dict[Phase, Phase]
_HOOK_CALLED: _Moves = {Phase.UNRESPONSIVE: Phase.WAKING}
TURN_RUNS: _Moves = {Phase.IDLE: Phase.BUSY, Phase.WAKING: Phase.WAKE_QUEUED}
_TURN_ENDED: _Moves = {Phase.BUSY: Phase.IDLE, Phase.WAKE_QUEUED: Phase.WAKING}
_WAKE_BEGUN: _Moves = {Phase.IDLE: Phase.WAKING, Phase.BUSY: Phase.WAKE_QUEUED}
WAKE_OVER: _Moves = {Phase.WAKING: Phase.IDLE, Phase.WAKE_QUEUED: Phase.BUSY}  # arrived, or failed
_WAKES_LOST: _Moves = {Phase.WAKING: Phase.UNRESPONSIVE}


@dataclass(frozen=True)
class Decision:
    """What the driver is to do about a hook's call, or as a wake."""

    text: str | None = None  # to give to the agent
    handover: Handover | None = None  # the mail in `text`, if it has any
    leaves_thread: bool = False  # what the agent sends next does not follow from earlier mail


def is_mail_tool(name: str) -> bool:
    """Each agent spells our server's name into a tool's in its own way."""
    return bool(re.match(r"(mcp_+)?(plugin_)?inboxd[-_](mail|team)", name))


class Courier:
    """An agent that differs has a subclass in its own module."""

    reports_batches = False  # its TOOL comes once, after all the calls of one answer
    shows_lines_at: Sequence[Moment] = (Moment.END,)  # when a hook can show its person a line
    transcript_lag = 0.0  # how much later than others it may write a finished turn's rows

    def __init__(
        self, primer: str, *, is_one_shot: bool = False, slows_chatter: bool = True,
        has_missed_the_start: bool = False,
    ) -> None:  # fmt: skip
        self.phase, self.ledger, self.chatter = Phase.IDLE, Ledger(self.transcript_lag), Chatter()
        self.is_one_shot, self._slows_chatter, self._primer = is_one_shot, slows_chatter, primer
        self._no_wake_before = 0.0
        self._wakes_left = MOST_CONTINUATIONS if is_one_shot else math.inf
        self._lost_wakes = 0  # since a hook last called
        self._continuations = 0  # of this turn
        self._waiting_since = math.inf  # when mail began to wait for an idle agent
        self._was_wake_sent = False  # at the last try
        self._owes_primer = has_missed_the_start
        self.has_heard_a_hook = False
        self.questions: dict[str, Event] = {}  # given to the model, and not yet reminded of
        self.deferred: set[str] = set()  # of those, the ids whose answers wait for other tasks
        self.is_mails_turn = False  # its person has had no part in the latest turn
        self._annexes: dict[str, Annex] = {}  # by id, of the mail that the chatter holds
        self._unshown: dict[str, str] = {}  # the person's line for each message, by its id
        self._worked_at = 0.0  # when the agent last showed a sign of work
        self._fell_silent = False  # while mail waited, and it has done no work since
        self._has_turn_failed = False

    def stage(self, event: Event, now: float, annex: Annex = NO_ANNEX) -> None:
        may_be_slowed = self._slows_chatter and event.id not in self.ledger.returned
        if may_be_slowed and self.chatter.holds(event, now):
            self._annexes[event.id] = annex
        else:
            self.ledger.stage(event, annex)

    def on_answer_returned(self, answer: Event) -> None:
        """The `ask` tool is about to return this. After its turn, that would reach no model."""
        if self.phase.is_busy:
            self.ledger.saw_returned(answer)

    def end_waits(self, now: float) -> list[Event]:
        """Stage the mail that has been slowed for long enough, and return it."""
        for event in (due := self.chatter.take_due(now)):
            self.ledger.stage(event, self._annexes.pop(event.id, NO_ANNEX))
        return due

    def withdraw(self, events: Sequence[Event]) -> None:
        self.ledger.withdraw(events)
        self.chatter.withdraw({event.id for event in events})

    def _move(self, moves: _Moves) -> None:
        self.phase = moves.get(self.phase, self.phase)

    def on_hook(
        self, moment: Moment, now: float, reach: Reach, text: str = "", *, is_on_screen: bool = True
    ) -> Decision:
        """`text` is the prompt of a PROMPT, the tool of a BEFORE_TOOL, or a PROOF's input."""
        if moment is Moment.BEFORE_BACKGROUND_TOOL:
            return Decision(NOT_RUN if self.ledger.has_unproved_urgent else None)
        self._lost_wakes, self._waiting_since, self.has_heard_a_hook = 0, math.inf, True
        self._worked_at = now
        self._fell_silent &= moment in (Moment.START, Moment.PROMPT, Moment.IDLE)
        self._on_call(moment, now)
        if moment in (Moment.BEFORE_TOOL, Moment.TOOL):
            self._move(TURN_RUNS)
            self.ledger.saw_the_api_answer()
        if moment is Moment.TOOL and self.reports_batches:
            self.ledger.saw_the_last_call()
        match moment:
            case Moment.START:
                return self._on_start()
            case Moment.PROMPT:
                return self._on_prompt(text, now)
            case Moment.BEFORE_TOOL:
                return self._before_tool(text, is_on_screen)
            case Moment.TOOL:
                if not self._can_offer(reach, is_on_screen):
                    return self._with_primer(Decision())
                return self._with_primer(self._hand_over(is_amid_calls=self._may_be_amid_calls))
            case Moment.END if not self._has_turn_failed:
                return self._on_end(now, reach, is_on_screen)
            case Moment.IDLE | Moment.END:
                self._on_turn_over(now)
            case Moment.REFUSAL | Moment.RETRY:
                self._on_api_refusal(now, ends_the_turn=moment is Moment.REFUSAL)
            case Moment.PROOF:
                self.ledger.saw_input(text)
                self.ledger.saw_output()
        return Decision()

    def _on_call(self, moment: Moment, now: float) -> None:
        self._move(_HOOK_CALLED)

    def _on_start(self) -> Decision:
        self._owes_primer = False
        return Decision(self._primer)

    def _on_turn_over(self, now: float) -> None:
        self.on_idle(now)

    def on_given(self, decision: Decision) -> None:
        """Nothing can take the decision's mail back now."""
        parts = decision.handover.parcel.parts if decision.handover else ()
        events = [part.event for part in parts if part.number == 1]
        self.chatter.saw_handover(p.event for p in parts if (p.number, p.tries) == (1, 1))
        self.questions |= {event.id: event for event in events if awaits_an_answer(event)}
        self._unshown |= {event.id: line_for(event) for event in events}

    def take_lines(self, moment: Moment, decision: Decision) -> list[str]:
        """What the person is to be shown now, of the mail that the agent was given."""
        if moment not in self.shows_lines_at:
            return []
        lines, self._unshown = list(self._unshown.values()), {}
        return lines

    def without(self, decision: Decision, withdrawn: Sequence[Event], moment: Moment) -> Decision:
        """The decision again, since some of its mail was withdrawn at the last moment."""
        handover = decision.handover
        assert handover
        self.ledger.take_back(handover)
        self.withdraw(withdrawn)
        if moment is Moment.BEFORE_TOOL:
            return self._refuse_tool() if self.ledger.has_urgent else Decision()
        if handover.is_wake:  # the wake fails, and another follows if it is needed
            return Decision()
        if self.ledger.staged:
            return self._hand_over(
                can_be_recorded=handover.can_be_recorded, is_amid_calls=handover.is_amid_calls
            )
        return Decision(None if moment is Moment.TOOL else NOTHING_ATTACHED)

    def put_off(self, decision: Decision, moment: Moment, now: float) -> Decision:
        """The journal cannot record that the agent has the mail, so the agent is not given it."""
        self.on_hook_failed(decision)
        if moment is Moment.END:
            self.on_idle(now)
        self._no_wake_before = now + 3 * WAKE_PATIENCE
        return Decision()

    def _before_tool(self, tool: str, is_on_screen: bool) -> Decision:
        if not is_mail_tool(tool):
            self.chatter.saw_work()
        if self.ledger.has_urgent and is_on_screen:
            return self._refuse_tool()
        return Decision(NOT_RUN if self.ledger.has_urgent_behind_calls else None)

    def _refuse_tool(self) -> Decision:
        handover = self.ledger.hand_over(refuses_a_tool=True)
        handover.is_amid_calls = True
        return Decision(handover.parcel.text, handover)

    def _on_api_refusal(self, now: float, *, ends_the_turn: bool) -> None:
        self.ledger.is_refused = True
        if ends_the_turn:
            self._has_turn_failed = True
            self.ledger.turn_failed()
            self.ledger.rest(now)
            self.on_idle(now)

    def _take_reminder(self) -> str | None:
        """`Duties` has just taken the answered ones out of `questions`."""
        waiting = {part.event.id for part in self.ledger.staged} | self.deferred
        if not (due := [each for each in self.questions.values() if each.id not in waiting]):
            return None
        self.questions = {id_: each for id_, each in self.questions.items() if id_ in waiting}
        return reminder_of(due)

    def _with_primer(self, decision: Decision) -> Decision:
        if not self._owes_primer:
            return decision
        self._owes_primer = False
        return replace(decision, text="\n\n".join(filter(None, (self._primer, decision.text))))

    def on_new_session(self) -> None:
        """The agent has gone to another conversation, whose model has had nothing of the last."""
        self.ledger.saw_rewind()

    def _on_prompt(self, prompt: str, now: float) -> Decision:
        is_our_wake, self._has_turn_failed = is_our_prompt(prompt), False
        is_new_task = not (is_our_wake or self.phase.is_busy or self.ledger.out)
        is_amid_calls = self._may_be_amid_calls
        if is_our_wake:
            self._no_wake_before = 0
            self._move(WAKE_OVER)
        else:
            self.is_mails_turn = False
            self.ledger.saw_prompt()
            self.chatter.saw_person()
            self.end_waits(now)
        self._move(TURN_RUNS)
        offer = self._offer_with_prompt(prompt, is_amid_calls=is_amid_calls)
        return replace(offer, leaves_thread=is_new_task and not offer.handover)

    def _offer_with_prompt(self, prompt: str, *, is_amid_calls: bool) -> Decision:
        if self.ledger.staged:
            return self._with_primer(self._hand_over(is_amid_calls=is_amid_calls))
        return self._with_primer(Decision(NOTHING_ATTACHED if WAKE_LINE in prompt else None))

    def _on_end(self, now: float, reach: Reach, is_on_screen: bool) -> Decision:
        """Mail that waits prolongs the turn, and so does a question that has no answer, once."""
        self.ledger.saw_the_api_answer()
        self._end_turn(now, finished=True)
        has_mail = self.ledger.calls_for_a_turn
        can_go_on = is_on_screen and self._continuations < MOST_CONTINUATIONS
        reminder = self._take_reminder() if can_go_on and not has_mail else None
        if not (reminder or (can_go_on and has_mail and self._can_offer(reach, is_on_screen))):
            self._continuations = 0
            return Decision()
        self._continuations += 1
        self._move(TURN_RUNS)
        return Decision(reminder) if reminder else self._prolong_with_mail()

    def _prolong_with_mail(self) -> Decision:
        return self._hand_over()

    def _can_offer(self, reach: Reach, is_on_screen: bool) -> bool:
        """Mail is kept for a wake that is about to fire a PROMPT, or that prompt would be empty."""
        is_wake_coming = reach is Reach.ANY_TIME and self.phase in (Phase.WAKING, Phase.WAKE_QUEUED)
        return bool(self.ledger.staged) and is_on_screen and not is_wake_coming

    @property
    def _may_be_amid_calls(self) -> bool:
        """Whether calls that the model has already made may still be waiting to run."""
        return self.phase.is_busy and not self.reports_batches

    def _hand_over(self, *, can_be_recorded: bool = True, is_amid_calls: bool = False) -> Decision:
        handover = self.ledger.hand_over(can_be_recorded=can_be_recorded)
        handover.is_amid_calls = is_amid_calls
        return Decision(handover.parcel.text, handover)

    def on_hook_failed(self, decision: Decision) -> None:
        """The hook ended before it had passed the decision's text to the agent."""
        self._owes_primer |= (decision.text or "").startswith(self._primer)
        if decision.handover:
            self.ledger.take_back(decision.handover)

    def on_row(self, kind: RowKind, text: str, now: float) -> None:
        """The agent has added a row to its transcript."""
        if kind in (RowKind.REWIND, RowKind.INTERRUPTION, RowKind.REFUSAL):
            self.ledger.saw_rewind()
        if kind is RowKind.OUTPUT:
            self._has_turn_failed, self._fell_silent, self._worked_at = False, False, now
            self.ledger.saw_output()
        elif kind is RowKind.INTERRUPTION:
            self.on_idle(now)
        elif kind in (RowKind.REFUSAL, RowKind.RETRY):
            self._on_api_refusal(now, ends_the_turn=kind is RowKind.REFUSAL)
        else:
            self.ledger.saw_input(text)

    def on_idle(self, now: float) -> None:
        """The agent is idle. If a turn was running, it was cut short, since no END came."""
        if self.phase.is_busy:
            self._rest_after_a_cut(now)
        self._continuations = 0
        self._end_turn(now, finished=False)

    def _rest_after_a_cut(self, now: float) -> None:
        self.ledger.rest(now)

    def on_look(self, now: float, *, is_at_work: bool) -> None:
        """Call this often during a turn, whose end may come in a way that we do not know of."""
        if is_at_work:
            self._worked_at, self._fell_silent = now, False
        elif self.phase.is_busy and now >= self._worked_at + SILENCE_PATIENCE:
            self._fell_silent = True
            self.on_idle(now)

    def _end_turn(self, now: float, *, finished: bool) -> None:
        self._move(_TURN_ENDED)
        self.chatter.saw_turn_end()
        self.ledger.turn_ended(now, finished=finished)
        if self.phase is not Phase.IDLE:
            # The agent may have held our wake until now, so the wait for it starts again.
            self._no_wake_before = now + WAKE_PATIENCE

    def wake_at(self, reach: Reach) -> float:
        """When to call `begin_wake`, unless something happens first. Infinity means never."""
        if reach is Reach.NEVER or self._wakes_left <= 0:
            return math.inf
        if self.phase in (Phase.UNRESPONSIVE, Phase.WAKE_QUEUED):
            return math.inf
        if self.phase is Phase.BUSY and reach is not Reach.ANY_TIME:
            return math.inf
        return max(self._wake_wanted_at, self._no_wake_before)

    @property
    def is_waking(self) -> bool:
        """Whether a turn is about to begin."""
        return self.phase is Phase.WAKING or self._wake_wanted_at < math.inf

    @property
    def _wake_wanted_at(self) -> float:
        return self.ledger.wake_at

    def begin_wake(self, now: float) -> Decision:
        """The phase changes before the wake is sent, since a hook may call while it is sent."""
        self.is_mails_turn |= not self.phase.is_busy and self.ledger.calls_for_a_turn
        self._move(_WAKE_BEGUN)
        self._no_wake_before = now + WAKE_PATIENCE
        self._has_turn_failed = False
        return Decision(WAKE_LINE)

    def on_wake_sent(self) -> None:
        self._was_wake_sent = True
        self._wakes_left -= 1
        if self.phase in (Phase.WAKING, Phase.WAKE_QUEUED):  # it counts as lost until a hook calls
            self._lost_wakes += 1
        if self._lost_wakes >= MOST_LOST_WAKES:
            self._move(_WAKES_LOST)

    def on_wake_failed(self, decision: Decision, now: float) -> None:
        self._no_wake_before, self._was_wake_sent = now + WAKE_RETRY, False
        self.on_hook_failed(decision)
        self._move(WAKE_OVER)

    def stall(self, now: float, reach: Reach, has_called: bool = True) -> StallReason | None:
        """Why mail is stalled, or would be. Call it often, since it times the wait."""
        has_no_hooks, has_mail = self._lacks_hooks(has_called), self._has_mail_waiting
        self._fell_silent &= bool(has_mail or self.ledger.out) and not self.ledger.is_refused
        if self.phase.is_busy or self.ledger.is_refused or not (has_mail or has_no_hooks):
            self._waiting_since = math.inf
        else:
            self._waiting_since = min(self._waiting_since, now)
        if now < self._waiting_since + STALL_PATIENCE:
            return StallReason.SILENT if self._fell_silent else None
        if not self.has_heard_a_hook:
            return StallReason.NO_HOOKS
        if reach is Reach.NEVER or self._wakes_left <= 0:
            return StallReason.OUT_OF_REACH
        if self.ledger.has_given_up_waking:
            return StallReason.CUT_SHORT
        return StallReason.WAKE_IGNORED if self._was_wake_sent else StallReason.WAKE_NOT_SENT

    def _lacks_hooks(self, has_called: bool) -> bool:
        """An agent makes some call at its start, so one that has made none runs no hook of ours."""
        return not has_called

    @property
    def _has_mail_waiting(self) -> bool:
        return self.ledger.calls_for_a_turn
