"""Carrying one member's mail into its agent: at each hook, and by waking the agent when idle."""

import json
import math
import time
from collections.abc import Iterable
from contextlib import suppress

from inboxd import Event, Listener
from inboxd.agents.launch.calls import Call, Caller
from inboxd.agents.launch.client import WAKE_LINE, Client, Moment, Row
from inboxd.agents.launch.ledger import MOST_TRIES, Handover, Ledger
from inboxd.agents.launch.transcript import Transcript
from inboxd.agents.launch.waking import Waker
from inboxd.runtime.threads import Bell

# Claude Code and Qwen Code drop the eighth, and a headless run must end however much mail comes.
MOST_CONTINUATIONS = 7
_LOOK_EVERY = 0.2
_TO_FALL_IDLE = 5.0  # an IDLE follows an END, and must not pass for the end of the next turn
_WAKE_PATIENCE = 10.0
_MOST_LOST_WAKES = 3  # each may cost a turn of the model, so after these we wait for a hook's call


class Courier:
    def __init__(self, inbox: Listener, client: Client, waker: Waker, primer: str) -> None:
        self.ledger, self.bell = Ledger(), Bell()
        self._inbox, self._client, self._waker, self._primer = inbox, client, waker, primer
        self._transcript: Transcript | None = None
        self._busy_since: float | None = None  # by the wall clock, as agents give their times
        self._shown_busy: bool | None = None
        self._continuations = 0
        self._next_wake, self._is_awaiting_wake = 0.0, False
        self._wakes = self._wakes_since_a_call = 0
        self._notes: dict[str, tuple[Event, str]] = {}  # for `why`, and not yet written

    def stage(self, events: list[Event]) -> None:
        self.ledger.stage(events)
        self._note(events, f"it waits to be handed to {self._client.title}")

    async def collect(self) -> None:
        async for batch in self._inbox.batches():
            self.stage(batch)

    async def on_hook(self, moment: Moment, call: Call, caller: Caller) -> None:
        self._read_transcript(call.input.get("transcript_path"))
        self._follow_turn(moment, call)
        self._wakes_since_a_call = 0
        self.bell.ring()
        if moment is Moment.START:
            await caller.tell(json.dumps(self._client.answer(call, self._primer)))
        elif self._may_hand_over(moment):
            if moment is Moment.END:
                self._continuations += 1
                self._busy_since = time.time()
            if moment is Moment.END and self._client.prompts_again_at_end:
                await caller.tell(json.dumps(self._client.answer(call, WAKE_LINE)))
                return
            handover = self._hand_over(moment is not Moment.END or self._client.records_mail_at_end)
            if not await caller.tell(json.dumps(self._client.answer(call, handover.parcel.text))):
                self.ledger.take_back(handover)
        elif moment is Moment.END:
            self._continuations = 0

    def _follow_turn(self, moment: Moment, call: Call) -> None:
        if moment is Moment.RECEIPT:
            self.ledger.saw_input(str(call.input.get("text")))
            self.ledger.saw_output()
        elif moment in (Moment.END, Moment.IDLE):
            self._end_turn(finished=moment is Moment.END)
        elif moment in (Moment.PROMPT, Moment.TOOL):
            if moment is Moment.PROMPT and WAKE_LINE in str(call.input.get("prompt")):
                self._next_wake, self._is_awaiting_wake = 0, False
            elif moment is Moment.PROMPT and not (self._busy_since or self.ledger.out):
                self._inbox.follow()  # the user has begun on something else
            self._busy_since = time.time()

    def _end_turn(self, *, finished: bool) -> None:
        now, client = time.monotonic(), self._client
        if self._busy_since and not (finished or client.reports_receipts):
            self.ledger.rest(now)
        self._busy_since = None
        self.ledger.turn_ended(now, finished=finished)
        if not finished:
            self._continuations = 0
        if client.wake_carries_mail:
            self._next_wake = now + _TO_FALL_IDLE if finished else 0
        elif self._is_awaiting_wake:  # it was waiting for this, however long the turn took
            self._next_wake = now + _WAKE_PATIENCE

    def _may_hand_over(self, moment: Moment) -> bool:
        if not self.ledger.staged or moment not in (Moment.PROMPT, Moment.TOOL, Moment.END):
            return False
        if moment is not Moment.PROMPT and self._is_awaiting_wake and self._wakes_mid_turn:
            return False  # that wake is about to fire a PROMPT, and would find nothing
        return moment is not Moment.END or self._continuations < MOST_CONTINUATIONS

    @property
    def _wakes_mid_turn(self) -> bool:
        return self._client.wakes_mid_turn and bool(self._waker.monitor)

    def _hand_over(self, can_be_recorded: bool = True) -> Handover:
        handover = self.ledger.hand_over(can_be_recorded=can_be_recorded)
        events = [piece.event for piece in handover.parcel.pieces]
        self._inbox.follow(*events)
        title = self._client.title
        self._note(events, f"{title} has it, and the model has not yet been seen to get it")
        return handover

    def _read_transcript(self, path: object = None) -> None:
        for text, row in self._transcript.new_rows() if self._transcript else ():
            kind = None
            with suppress(LookupError, TypeError, AttributeError):  # a row of a shape that is new
                kind = self._client.kind_of(row)
            if kind in (Row.REWIND, Row.INTERRUPTION):
                self.ledger.saw_rewind()
            if kind in (Row.INPUT, Row.REWIND):
                self.ledger.saw_input(text)
            elif kind is Row.OUTPUT:
                self.ledger.saw_output()
            elif kind is Row.INTERRUPTION:
                self._end_turn(finished=False)
        if path and isinstance(path, str) and path != (self._transcript and self._transcript.path):
            self._transcript = Transcript(path)

    def _has_receipts(self) -> bool:
        return self._client.reports_receipts or bool(self._transcript and self._transcript.exists)

    def _note(self, events: Iterable[Event], note: str) -> None:
        self._notes.update((event.id, (event, note)) for event in events)
        self.bell.ring()

    async def settle(self, now: float) -> None:
        """Look for evidence, and tell the journal what has changed."""
        self._read_transcript()
        if self._busy_since and self._client.is_idle_since(self._busy_since):
            self._end_turn(finished=False)
        self.ledger.judge(now, self._has_receipts)
        news, title = self.ledger.take_news(), self._client.title
        if news.had:
            await self._inbox.ack(*news.had)
        if news.undeliverable:
            reason = f"{title} was given it {MOST_TRIES} times, and never passed it to the model"
            await self._inbox.reject(*news.undeliverable, reason=reason)
        if news.restaged:
            self._note(news.restaged, f"it did not reach the model, and will go to {title} again")
        notes, self._notes = self._notes.values(), {}
        for note in {note for _, note in notes}:
            await self._inbox.report(*(event for event, its in notes if its == note), note=note)
        if self._shown_busy != (is_busy := bool(self._busy_since)):
            self._shown_busy = is_busy
            await self._inbox.set_busy(is_busy)

    async def keep_settling(self) -> None:
        while True:
            await self.settle(time.monotonic())
            self._waker.bell.ring()
            await self.bell.wait(_LOOK_EVERY if self._busy_since or self.ledger.out else math.inf)

    async def keep_waking(self) -> None:
        while True:
            if (left := self._wake_due() - time.monotonic()) > 0:
                await self._waker.bell.wait(left)
            elif not await self._wake():
                self._next_wake = time.monotonic() + _LOOK_EVERY * 2.5

    def _wake_due(self) -> float:
        if not self._waker.is_possible or self._wakes_since_a_call >= _MOST_LOST_WAKES:
            return math.inf
        if self._waker.is_headless and self._wakes >= MOST_CONTINUATIONS:
            return math.inf
        if self._busy_since and (self._is_awaiting_wake or not self._wakes_mid_turn):
            return math.inf
        # What was interrupted goes first, and its fate is known only once it has been judged.
        if any(each.judge_at < math.inf and not each.turn_finished for each in self.ledger.out):
            return math.inf
        return max(self.ledger.wake_at, self._next_wake)

    async def _wake(self) -> bool:
        if self._client.wake_carries_mail:
            handover, self._busy_since = self._hand_over(), time.time()
            if not (is_sent := await self._waker.wake(handover.parcel.text)):
                self.ledger.take_back(handover)
                self._busy_since = None
            return is_sent
        # Set first, since the hook may call before `wake` returns.
        self._is_awaiting_wake = True
        self._next_wake = time.monotonic() + _WAKE_PATIENCE
        if not await self._waker.wake(WAKE_LINE):
            self._is_awaiting_wake = False
            return False
        self._wakes += 1
        self._wakes_since_a_call += self._is_awaiting_wake
        return True
