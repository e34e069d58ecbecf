"""Whose turn it is: a subscription's lanes, its windows, and the runs in them.

This decides, and does no input or output. It is given the time, on the monotonic clock, and
belongs to the `Taker` that made it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from inboxd.journal import State, Stored
from inboxd.journal.rows import QUEUE_START, QueueKey
from inboxd.journal.store import Claim, Ending, Offer, Want
from inboxd.values.address import Inbox
from inboxd.values.event import Event
from inboxd.values.lineage import Origin
from inboxd.values.notices import Delivered, DeliveryDead, DeliveryFailed, Notice, StillRunning
from inboxd.values.outcome import RELEASED, Outcome
from inboxd.values.subscription import Subscription

LARGEST_WINDOW = 64
WINDOW_SECONDS = 0.005  # of handler time, which is about what a kill may cause to be repeated
COMMIT_AFTER = 0.02  # a window that is open this long has met a slow message
LAPSES_AFTER = 0.2  # mail that has counted as had this long may since have been erased
ASK_AGAIN = 0.25  # nothing announces that another's claim has ended, or that a roster is mended
_REST_FOR_EACH = 0.0002


@dataclass(eq=False, slots=True)
class Run:
    """One call of a handler, on messages of one inbox."""

    claims: Sequence[Claim]
    events: list[Event]
    started: float | None = None  # None while it is only reserved
    is_handed_over: bool = False  # to the handler, or to a listener's caller
    outcome: Outcome = RELEASED
    state: State = State.PENDING  # what the outcome leads to
    duration: float = 0.0
    delay: float = 0.0  # until the next attempt
    _origin: Origin | None = None

    @property
    def origin(self) -> Origin:
        self._origin = self._origin or Origin.of(self.events)
        return self._origin

    @property
    def has_sent(self) -> bool:
        return self._origin is not None and self._origin.has_sent

    @property
    def unseen(self) -> list[Claim]:
        """The claims on mail that this subscription has still never been given."""
        was_given = self.is_handed_over and not self.outcome.is_unseen
        return [] if was_given else [claim for claim in self.claims if claim.is_fresh]

    def end(self, outcome: Outcome, subscription: Subscription, now: float) -> None:
        self.outcome, self.duration = outcome, now - (self.started or now)
        if outcome.kind in ("done", "left"):
            self.state = State.DONE if outcome.kind == "done" else State.SKIPPED
            return
        attempt = self.events[0].attempt
        if outcome.after is not None:
            self.delay = outcome.after
        elif outcome.kind == "failed":
            self.delay = subscription.delay_after(attempt)
        is_last = outcome.kind == "failed" and attempt >= subscription.attempts
        # Several that failed together go again singly, so none of them is dead yet.
        if (is_last or outcome.kind == "rejected") and len(self.claims) == 1:
            self.state = State.DEAD


class Window:
    """Runs of one inbox that were claimed in one transaction, and are worked through in turn.

    Only a quick handler's window has several. Those are reserved: the journal counts no attempt
    until it hears how one ended, or that one is slow. Until then it takes them all to be had.
    Any other window of a handler is staged: the journal is told before its mail is handed over.
    """

    __slots__ = (
        "ended", "has_suspect", "inbox", "inbox_id", "is_reserved", "is_staged", "opened_at", "run",
        "seconds", "stored", "subscription", "successes", "waiting",
    )  # fmt: skip

    def __init__(
        self, claims: Sequence[Claim], want: Want, subscription: Subscription, stored: Stored,
        now: float,
    ) -> None:  # fmt: skip
        self.inbox, self.inbox_id, self.opened_at = want.inbox, want.inbox_id, now
        self.subscription, self.stored = subscription, stored  # a reload does not change these
        self.is_reserved = len(claims) > 1 and not subscription.batch
        self.is_staged = subscription.stages_claims and not self.is_reserved
        self.has_suspect = False
        if self.is_reserved:
            self.waiting = [Run((claim,), [claim.event]) for claim in reversed(claims)]
        else:
            self.waiting = [Run(claims, [claim.event for claim in claims])]
        self.run: Run | None = self.waiting.pop()  # None once the window has closed
        self.run.started, self.run.is_handed_over = now, not subscription.stages_claims
        self.ended: list[Run] = []  # those that the journal has yet to hear of
        self.successes, self.seconds = 0, 0.0  # and how long the handler took for its runs

    @property
    def events(self) -> list[Event]:
        """The messages of the run that is under way."""
        return self.run.events if self.run else []

    def runs(self) -> list[Run]:
        """All that the journal has not heard the end of."""
        return [*self.ended, *filter(None, [self.run]), *self.waiting]

    def hand_over(self, now: float) -> bool:
        """Count the run that is under way as had, unless it has ended or its claim is too old."""
        has_lapsed = not self.is_staged and now >= self.opened_at + LAPSES_AFTER
        if not self.run or has_lapsed:
            return False
        self.run.is_handed_over = True
        return True

    def finish(self, outcome: Outcome, now: float) -> None:
        """End the run that is under way. Begin the next if that was a quick success."""
        run = self.run
        assert run
        run.end(outcome, self.subscription, now)
        self.ended.append(run)
        self.successes += run.state is State.DONE
        self.seconds += run.duration
        if self.waiting and run.state is State.DONE and self.seconds < 2 * WINDOW_SECONDS:
            self.run = self.waiting.pop()
            self.run.started = now
        else:
            self.run = None
            self.release_the_rest()

    def release_the_rest(self) -> None:
        self.ended += reversed(self.waiting)
        self.waiting = []

    @property
    def commit_at(self) -> float:
        return self.opened_at + COMMIT_AFTER if self.is_reserved else math.inf

    def next_size(self, size: int) -> int:
        """After a failure it shrinks to what succeeded, so that few are reserved in vain."""
        has_failed = any(run.started and run.state is not State.DONE for run in self.ended)
        size = next_window_size(size, self.successes, self.seconds)
        return max(1, min(size, self.successes)) if has_failed else size

    def ending_of(self, run: Run, epoch: float) -> Ending:
        """`epoch` is the wall clock's time when the monotonic clock was at 0."""
        return Ending(
            self.stored, [claim.seq for claim in run.claims], run.events[0].attempt, run.outcome,
            run.state, run.started and epoch + run.started, run.duration, run.delay,
            {claim.seq for claim in run.unseen},
        )  # fmt: skip

    def notices_of(self, run: Run, epoch: float) -> list[Notice]:
        if run.started is None or run.outcome.kind in ("held", "released", "left"):
            return []
        label, duration, cause = self.stored.label, round(run.duration, 4), run.outcome.reason
        notices: list[Notice] = []
        for claim in run.claims:
            event = claim.event
            about = label, event.id, event.team, event.member, event.attempt, duration
            if run.state is State.DONE:
                delay = round(max(0, epoch + run.started - claim.sent_at), 4)
                notices.append(Delivered(*about, delay))
            elif run.state is State.DEAD:
                notices.append(DeliveryDead(*about, cause))
            else:
                notices.append(DeliveryFailed(*about, cause, round(run.delay, 3)))
        return notices

    def still_running(self, now: float) -> list[Notice]:
        label, duration = self.stored.label, round(now - self.opened_at, 1)
        return [
            StillRunning(label, event.id, event.team, event.member, event.attempt, duration)
            for event in self.events[:1]
        ]


def next_window_size(size: int, successes: int, seconds: float) -> int:
    """What fits in WINDOW_SECONDS at the pace of the last window, and at most twice its size."""
    fitting = WINDOW_SECONDS * successes / max(seconds, 1e-9)
    return max(1, int(min(fitting, size * 2, LARGEST_WINDOW)))


@dataclass(slots=True)
class Lane:
    """A subscription's queue in one inbox.

    Mail that cannot be taken yet is passed over, and not looked at again until `rewind_at`.
    Otherwise a long queue of it would be walked once for every message behind it.
    """

    inbox_id: int
    resting: bool = False  # nothing could be taken at the last look
    passed_through: QueueKey = QUEUE_START
    rewind_at: float = math.inf
    rewound_at: float = 0
    due: dict[int, float] = field(default_factory=dict)  # when each message's known wait ends

    def rewind_by(self, moment: float) -> None:
        """A rewind walks past all the mail that waits, so the more waits, the rarer rewinds are."""
        soonest = self.rewound_at + len(self.due) * _REST_FOR_EACH
        self.rewind_at = min(self.rewind_at, max(moment, soonest))

    def rest_until(self, moment: float) -> None:
        self.resting = True
        self.rewind_by(moment)


class Lanes:
    """The inboxes that may have something for a subscription, in the order of their turns."""

    def __init__(self) -> None:
        self._lanes: dict[Inbox, Lane] = {}
        self._names: dict[int, Inbox] = {}  # the latest name of each row, since an inbox can move

    def __len__(self) -> int:
        return len(self._lanes)

    def __contains__(self, inbox: Inbox) -> bool:
        return inbox in self._lanes

    def wake(self, inbox: Inbox, inbox_id: int) -> Lane:
        if (earlier := self._names.get(inbox_id, inbox)) != inbox:
            self._lanes.pop(earlier, None)
        self._names[inbox_id] = inbox
        lane = self._lanes.get(inbox) or self._lanes.setdefault(inbox, Lane(inbox_id))
        lane.inbox_id, lane.resting = inbox_id, False
        return lane

    def reset(self, pending: Mapping[Inbox, int]) -> None:
        """Look afresh at these inboxes, and forget the others."""
        self._lanes = {inbox: lane for inbox, lane in self._lanes.items() if inbox in pending}
        self._names = {lane.inbox_id: inbox for inbox, lane in self._lanes.items()}
        for inbox, inbox_id in pending.items():
            self.wake(inbox, inbox_id).rewind_at = 0

    def ready(self, now: float) -> Iterator[tuple[Inbox, Lane]]:
        for inbox, lane in self._lanes.items():
            if lane.rewind_at <= now:
                lane.resting, lane.passed_through, lane.rewind_at = False, QUEUE_START, math.inf
                lane.rewound_at = now
            if not lane.resting:
                yield inbox, lane

    def ended(self, window: Window, runs: Sequence[Run]) -> None:
        lane = self.wake(self._names.get(window.inbox_id, window.inbox), window.inbox_id)
        for run in runs:
            if run.outcome.kind == "released":
                lane.passed_through = QUEUE_START
            elif run.state is State.PENDING and run.started is not None:
                due = run.started + run.duration + run.delay
                lane.due.update((claim.seq, due) for claim in run.claims)
                lane.rewind_by(due)

    def offered(self, offer: Offer, now: float) -> None:
        lane = self._lanes.pop(offer.inbox)
        lane.passed_through, lane.resting = offer.passed_through, not offer.has_more
        for claims in offer.windows if lane.due else ():
            for claim in claims:
                lane.due.pop(claim.seq, None)
        for seq, wait in offer.waits.items():
            lane.rewind_by(lane.due.setdefault(seq, now + wait))
        if claimed := offer.claimed_by_others:  # the more there are, the longer a rewind's walk
            lane.rewind_by(now + ASK_AGAIN * min(1 + claimed / 250, 20))
        if not lane.resting or lane.rewind_at < math.inf:
            self._lanes[offer.inbox] = lane  # at the end, so that the others go first

    @property
    def next_due(self) -> float:
        resting = (lane.rewind_at for lane in list(self._lanes.values()) if lane.resting)
        return min(resting, default=math.inf)

    def hopeful(self) -> list[Inbox]:
        """The inboxes whose mail waits only for a time. Another's claim may never end."""
        return [
            inbox
            for inbox, lane in list(self._lanes.items())
            if not lane.resting or any(due > lane.rewound_at for due in lane.due.values())
        ]
