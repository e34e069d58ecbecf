"""A subscription's lanes: the inboxes that may have something for it, and when to look at each."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from inboxd.engine.run import Run
from inboxd.journal import State
from inboxd.journal.store import Offer, Pass
from inboxd.values.address import Inbox

ASK_AGAIN = 0.25  # nothing announces that another's claim has ended, or that a roster is mended
_REST_FOR_EACH = 0.0002


@dataclass(slots=True)
class Lane:
    inbox_id: int
    resting: bool = False  # nothing could be taken at the last look
    # What was passed over is not looked at again until `rewind_at`, or a long queue of it
    # would be walked for every message behind it.
    passed_through: int = 0
    rewind_at: float = math.inf
    rewound_at: float = 0
    due: dict[int, float] = field(default_factory=dict)  # when each known wait ends

    def rewind_by(self, moment: float) -> None:
        """Each rewind walks past all that waits, so the more does, the rarer they are."""
        soonest = self.rewound_at + len(self.due) * _REST_FOR_EACH
        self.rewind_at = min(self.rewind_at, max(moment, soonest))

    def rest(self, seconds: float) -> None:
        self.resting = True
        self.rewind_by(time.monotonic() + seconds)


class Lanes:
    """In the order of their turns. All times are on the monotonic clock."""

    def __init__(self) -> None:
        self._lanes: dict[Inbox, Lane] = {}
        self._names: dict[int, Inbox] = {}  # the latest of each row, since an inbox can move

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

    def ready(self) -> Iterator[tuple[Inbox, Lane]]:
        now = time.monotonic()
        for inbox, lane in self._lanes.items():
            if lane.rewind_at <= now:
                lane.resting, lane.passed_through, lane.rewind_at = False, 0, math.inf
                lane.rewound_at = now
            if not lane.resting:
                yield inbox, lane

    def ended(self, run: Run) -> None:
        lane = self.wake(self._names.get(run.inbox_id, run.inbox), run.inbox_id)
        if run.state is State.PENDING:
            due = run.started + run.duration + run.delay
            lane.due.update((claim.seq, due) for claim in run.claims)
            lane.rewind_by(due)

    def offered(self, offer: Offer) -> None:
        lane, now = self._lanes.pop(offer.inbox), time.monotonic()
        lane.passed_through, lane.resting = offer.passed_through, offer.end is Pass.DRY
        for run in offer.runs if lane.due else ():
            for claim in run:
                lane.due.pop(claim.seq, None)
        for seq, wait in offer.waits.items():
            lane.rewind_by(lane.due.setdefault(seq, now + wait))
        if claimed := offer.claimed_by_others:  # the more there are, the longer the walk
            lane.rewind_by(now + ASK_AGAIN * min(1 + claimed / 250, 20))
        if not lane.resting or lane.rewind_at < math.inf:
            self._lanes[offer.inbox] = lane  # at the end, so that the others go first

    @property
    def next_due(self) -> float:
        resting = (lane.rewind_at for lane in list(self._lanes.values()) if lane.resting)
        return min(resting, default=math.inf)

    def hopeful(self) -> list[Inbox]:
        """Those that time alone will move on. A claim or an unreadable roster may never end."""
        return [
            inbox
            for inbox, lane in list(self._lanes.items())
            if not lane.resting or any(due > lane.rewound_at for due in lane.due.values())
        ]
