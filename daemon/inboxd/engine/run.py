"""A run: one call of a handler on messages of one inbox, and what its outcome leads to."""

import threading
import time
from dataclasses import dataclass, field

from inboxd.journal import State, Stored
from inboxd.journal.store import Claim, Ending
from inboxd.values.address import Inbox
from inboxd.values.event import Event
from inboxd.values.notices import Delivered, DeliveryDead, DeliveryFailed, Notice, StillRunning
from inboxd.values.outcome import INTERRUPTED, Outcome
from inboxd.values.subscription import Subscription


@dataclass(eq=False, slots=True)
class Run:
    claims: list[Claim]
    inbox: Inbox
    inbox_id: int
    subscription: Subscription  # as it was at the start, whatever a reload does meanwhile
    stored: Stored
    started: float = field(default_factory=time.monotonic)
    outcome: Outcome = INTERRUPTED
    state: State = State.RUNNING
    duration: float = 0.0
    delay: float = 0.0  # until the next attempt
    suspects: "threading.Lock | None" = None  # held until this run is recorded, if it is a suspect

    @property
    def events(self) -> list[Event]:
        return [claim.event for claim in self.claims]

    def end(self, outcome: Outcome) -> None:
        self.outcome, self.duration = outcome, time.monotonic() - self.started
        if outcome.after is not None:
            self.delay = outcome.after
        elif outcome.kind == "failed":
            self.delay = self.subscription.delay_after(self.claims[0].event.attempt)
        self.state = self._state_after(outcome.kind)

    def _state_after(self, kind: str) -> State:
        """Several that failed together go again singly, so none of them is dead yet."""
        if kind == "done":
            return State.DONE
        is_last = self.claims[0].event.attempt >= self.subscription.attempts
        is_final = kind == "rejected" or (kind == "failed" and is_last)
        return State.DEAD if is_final and len(self.claims) == 1 else State.PENDING

    def endings(self) -> list[Ending]:
        ending = self.outcome, self.state, self.duration, self.delay
        return [Ending(self.stored, claim.seq, *ending) for claim in self.claims]

    def notices(self) -> list[Notice]:
        if self.outcome.kind == "held":
            return []
        about, cause = self._about(round(self.duration, 4)), self.outcome.reason
        if self.state is State.DONE:
            began = time.time() - (time.monotonic() - self.started)
            delays = (round(max(0, began - claim.sent_at), 4) for claim in self.claims)
            return [Delivered(*each, delay) for each, delay in zip(about, delays, strict=True)]
        if self.state is State.DEAD:
            return [DeliveryDead(*each, cause) for each in about]
        return [DeliveryFailed(*each, cause, round(self.delay, 3)) for each in about]

    def still_running(self) -> Notice:
        return StillRunning(*self._about(round(time.monotonic() - self.started, 1))[0])

    def _about(self, duration: float) -> list[tuple[str, str, str, str, int, float]]:
        label = self.stored.label
        return [(label, e.id, e.team, e.member, e.attempt, duration) for e in self.events]
