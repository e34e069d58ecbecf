"""One attempt at one message, and what its outcome leads to."""

import time
from dataclasses import dataclass, field
from typing import Any

from inboxd.engine import log
from inboxd.engine.journal import deliveries, messages
from inboxd.engine.journal.database import Database
from inboxd.engine.journal.subscriptions import Stored
from inboxd.values.address import Inbox
from inboxd.values.event import Event
from inboxd.values.outcome import INTERRUPTED, Outcome
from inboxd.values.subscription import Subscription


@dataclass(eq=False, slots=True)
class Delivery:
    event: Event
    inbox: Inbox
    inbox_id: int
    seq: int
    subscription: Subscription  # as it was at the start, whatever a reload does meanwhile
    stored: Stored
    generation: int
    suspect: bool  # it has been running at more than one crash
    started: float = field(default_factory=time.monotonic)
    outcome: Outcome = INTERRUPTED
    duration: float = 0.0
    delay: float = 0.0

    def end(self, outcome: Outcome) -> None:
        self.outcome, self.duration = outcome, time.monotonic() - self.started
        if outcome.after is not None:
            self.delay = outcome.after
        elif outcome.kind == "failed":
            self.delay = self.subscription.delay_after(self.event.attempt)

    @property
    def is_dead(self) -> bool:
        out_of_attempts = self.event.attempt >= self.subscription.attempts
        return self.outcome.kind == "rejected" or (
            self.outcome.kind == "failed" and out_of_attempts
        )

    @property
    def is_consumed(self) -> bool:
        return self.outcome.kind == "done" and self.subscription.mark_read

    def record(self, db: Database, now: float) -> None:
        key = self.seq, self.stored.id
        if self.outcome.kind == "held":
            deliveries.hold(db, *key, now + self.delay, self.outcome)
        elif self.outcome.kind == "done":
            deliveries.succeed(db, *key, self.duration)
        else:
            deliveries.record_failure(db, *key, self.outcome, self.duration)
            if self.is_dead:
                deliveries.close(db, *key, "dead")
            else:
                deliveries.postpone(db, *key, now + self.delay)
        if self.is_consumed:
            messages.consume(db, [self.seq], self.stored.label)

    def log_fields(self) -> dict[str, Any]:
        event = self.event
        return {
            "subscription": self.stored.label, "id": event.id, "team": event.team,
            "member": event.member, "attempt": event.attempt,
        }  # fmt: skip

    def log_outcome(self) -> None:
        fields = self.log_fields() | {"duration": round(self.duration, 4)}
        if self.outcome.kind == "done":
            log.info("delivered", **fields)
        elif self.is_dead:
            log.error("delivery_dead", **fields, cause=self.outcome.reason)
        elif self.outcome.kind == "failed":
            retry_in = round(self.delay, 3)
            log.warning("delivery_failed", **fields, cause=self.outcome.reason, retry_in=retry_in)
