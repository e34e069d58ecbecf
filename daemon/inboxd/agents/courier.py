"""When a member's mail is handed to its agent, and when the agent is woken for it.

The courier decides, is given the time, and does no input or output: driver.py does that. Times are
on the monotonic clock. `Phase` has its states, and the tables below it the moves between them.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

from inboxd.agents.ledger import Handover, Ledger
from inboxd.agents.parcels import WAKE_LINE

# How often mail may prolong one turn. Claude Code and Qwen Code ignore an eighth time, and a
# headless run must end however much mail comes.
MOST_CONTINUATIONS = 7
MOST_LOST_WAKES = 3  # a wake that fires no hook may still cost a turn of the model
WAKE_PATIENCE = 10.0  # a wake that has started no turn after this long is sent again
WAKE_RETRY = 0.5  # after a wake that could not be sent
# Qwen Code reports IDLE shortly after END. If a wake came between the two, that IDLE would look
# like the end of the new turn, so we wait this long for it.
IDLE_PATIENCE = 5.0


class Moment(Enum):
    """What a hook's call means."""

    START = auto()  # a session has begun
    PROMPT = auto()  # a prompt is about to go to the model
    TOOL = auto()  # a tool's result is about to go to the model
    END = auto()  # the model has finished its turn
    IDLE = auto()  # the turn is over, perhaps by an interruption or an error
    RECEIPT = auto()  # the model has begun to answer the `text` in the hook's input
    PERMISSION = auto()  # a permission dialog has opened


class RowKind(Enum):
    """What a row of the agent's transcript means."""

    INPUT = auto()  # text for the model
    OUTPUT = auto()  # text by the model, which has therefore had all the input before it
    REWIND = auto()  # input, before which the agent may have dropped input that had no answer
    INTERRUPTION = auto()  # the turn was cut short, and input with no answer may be dropped


class Reach(Enum):
    """When the agent can be woken. This changes, as when Claude Code's monitor connects."""

    NEVER = auto()
    WHEN_IDLE = auto()
    ANY_TIME = auto()  # a wake in mid-turn fires a PROMPT after the running tool


@dataclass(frozen=True)
class Traits:
    """The ways in which coding agents differ that matter to the delivery of mail."""

    wakes_by_monitor: bool = False  # it keeps a call open, through which it is woken at any time
    wake_carries_mail: bool = False  # its wake fires no hook, so the mail is sent as the wake
    records_mail_at_end: bool = True  # mail that is handed over at END shows in its transcript
    prompts_again_at_end: bool = False  # prolonging a turn fires a PROMPT, which takes the mail
    reports_receipts: bool = False  # it calls with RECEIPT, and has no transcript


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


# Where each happening leads. It leaves a phase that its table does not list as it is.
_Moves = dict[Phase, Phase]
_HOOK_CALLED: _Moves = {Phase.UNRESPONSIVE: Phase.WAKING}
_TURN_RUNS: _Moves = {Phase.IDLE: Phase.BUSY, Phase.WAKING: Phase.WAKE_QUEUED}
_TURN_ENDED: _Moves = {Phase.BUSY: Phase.IDLE, Phase.WAKE_QUEUED: Phase.WAKING}
_WAKE_BEGUN: _Moves = {Phase.IDLE: Phase.WAKING, Phase.BUSY: Phase.WAKE_QUEUED}
_WAKE_OVER: _Moves = {Phase.WAKING: Phase.IDLE, Phase.WAKE_QUEUED: Phase.BUSY}  # arrived, or failed
_WAKES_LOST: _Moves = {Phase.WAKING: Phase.UNRESPONSIVE}


@dataclass(frozen=True)
class Decision:
    """What the driver is to do about a hook's call, or as a wake."""

    text: str | None = None  # to give to the agent
    handover: Handover | None = None  # the mail in `text`, if it has any
    leaves_thread: bool = False  # what the agent sends next does not follow from earlier mail


class Courier:
    def __init__(self, traits: Traits, primer: str, *, is_headless: bool = False) -> None:
        self.phase, self.ledger = Phase.IDLE, Ledger()
        self._traits, self._primer = traits, primer
        self._no_wake_before = 0.0
        self._wakes_left = MOST_CONTINUATIONS if is_headless else math.inf
        self._lost_wakes = 0  # since a hook last called
        self._continuations = 0  # of this turn

    def _move(self, moves: _Moves) -> None:
        self.phase = moves.get(self.phase, self.phase)

    def on_hook(self, moment: Moment, now: float, reach: Reach, text: str = "") -> Decision:
        """`text` is the prompt of a PROMPT, or the input that a RECEIPT is for."""
        self._lost_wakes = 0
        self._move(_HOOK_CALLED)
        match moment:
            case Moment.START:
                return Decision(self._primer)
            case Moment.PROMPT:
                return self._on_prompt(text)
            case Moment.TOOL:
                self._move(_TURN_RUNS)
                return self._hand_over() if self._has_mail_to_offer(reach) else Decision()
            case Moment.END:
                return self._on_end(now, reach)
            case Moment.IDLE:
                self.on_idle(now)
            case Moment.RECEIPT:
                self.ledger.saw_input(text)
                self.ledger.saw_output()
        return Decision()

    def _on_prompt(self, prompt: str) -> Decision:
        is_our_wake = WAKE_LINE in prompt
        is_new_task = not (is_our_wake or self.phase.is_busy or self.ledger.out)
        if is_our_wake:
            self._no_wake_before = 0
            self._move(_WAKE_OVER)
        self._move(_TURN_RUNS)
        return self._hand_over() if self.ledger.staged else Decision(leaves_thread=is_new_task)

    def _on_end(self, now: float, reach: Reach) -> Decision:
        """Mail that waits prolongs the turn."""
        self._end_turn(now, finished=True)
        if not self._has_mail_to_offer(reach) or self._continuations >= MOST_CONTINUATIONS:
            self._continuations = 0
            return Decision()
        self._continuations += 1
        self._move(_TURN_RUNS)
        if self._traits.prompts_again_at_end:
            return Decision(WAKE_LINE)
        return self._hand_over(can_be_recorded=self._traits.records_mail_at_end)

    def _has_mail_to_offer(self, reach: Reach) -> bool:
        """Mail is kept for a wake that is about to fire a PROMPT, or that prompt would be empty."""
        is_wake_coming = reach is Reach.ANY_TIME and self.phase in (Phase.WAKING, Phase.WAKE_QUEUED)
        return bool(self.ledger.staged) and not is_wake_coming

    def _hand_over(self, *, can_be_recorded: bool = True) -> Decision:
        handover = self.ledger.hand_over(can_be_recorded=can_be_recorded)
        return Decision(handover.parcel.text, handover)

    def on_hook_failed(self, decision: Decision) -> None:
        """The hook ended before it had passed the decision's text to the agent."""
        if decision.handover:
            self.ledger.take_back(decision.handover)

    def on_row(self, kind: RowKind, text: str, now: float) -> None:
        """The agent has added a row to its transcript."""
        if kind in (RowKind.REWIND, RowKind.INTERRUPTION):
            self.ledger.saw_rewind()
        if kind is RowKind.OUTPUT:
            self.ledger.saw_output()
        elif kind is RowKind.INTERRUPTION:
            self.on_idle(now)
        else:
            self.ledger.saw_input(text)

    def on_idle(self, now: float) -> None:
        """The agent is idle. If a turn was running, it was cut short, since no END came."""
        # An agent that reports receipts has no END, so for it this is how every turn ends.
        if self.phase.is_busy and not self._traits.reports_receipts:
            self.ledger.rest(now)
        self._continuations = 0
        self._end_turn(now, finished=False)

    def _end_turn(self, now: float, *, finished: bool) -> None:
        self._move(_TURN_ENDED)
        self.ledger.turn_ended(now, finished=finished)
        if self._traits.wake_carries_mail:
            self._no_wake_before = now + IDLE_PATIENCE if finished else 0
        elif self.phase is not Phase.IDLE:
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
        return max(self.ledger.wake_at, self._no_wake_before)

    def begin_wake(self, now: float) -> Decision:
        """The phase changes before the wake is sent, since a hook may call while it is sent."""
        if self._traits.wake_carries_mail:
            self._move(_TURN_RUNS)
            return self._hand_over()
        self._move(_WAKE_BEGUN)
        self._no_wake_before = now + WAKE_PATIENCE
        return Decision(WAKE_LINE)

    def on_wake_sent(self) -> None:
        if self._traits.wake_carries_mail:
            return
        self._wakes_left -= 1
        if self.phase in (Phase.WAKING, Phase.WAKE_QUEUED):  # it counts as lost until a hook calls
            self._lost_wakes += 1
        if self._lost_wakes >= MOST_LOST_WAKES:
            self._move(_WAKES_LOST)

    def on_wake_failed(self, decision: Decision, now: float) -> None:
        self._no_wake_before = now + WAKE_RETRY
        if decision.handover:
            self.ledger.take_back(decision.handover)
        self._move(_TURN_ENDED if decision.handover else _WAKE_OVER)
