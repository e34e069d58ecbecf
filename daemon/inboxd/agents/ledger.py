"""Where each part of the mail is on its way to the model, and the evidence that it got there.

    staged ──hand over──▶ out ──receipt──▶ had
       ▲                   │
       └── the turn ended with no receipt

A receipt is the evidence: the transcript has a parcel's last line as input, and then output from
the model. The ledger decides, and does no input or output. Times are on the monotonic clock.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from inboxd import Event
from inboxd.agents.parcels import Parcel, Part, split

MOST_TRIES = 3
TO_RECORD = 2.0  # the agent may write a turn's last rows this long after the turn has ended
REST_AFTER_INTERRUPTION = 5.0  # no wake for this long, so that whoever pressed Esc can type


@dataclass(eq=False)
class Handover:
    """A parcel that the agent has been given, and that has no receipt yet."""

    parcel: Parcel
    can_be_recorded: bool  # False if the agent leaves it out of the transcript
    is_recorded: bool = False  # the transcript has it as input for the model
    judge_at: float = math.inf  # when to stop waiting for a receipt; set when its turn ends
    turn_finished: bool = False  # the model ended the turn; nobody interrupted it
    # A later prompt came while it was out, so the turn that ends may be one that never had it.
    is_overtaken: bool = False


@dataclass
class News:
    """The messages whose fate has changed since the last `take_news`."""

    had: list[Event] = field(default_factory=list)
    undeliverable: list[Event] = field(default_factory=list)
    restaged: list[Event] = field(default_factory=list)


class Ledger:
    def __init__(self) -> None:
        self.staged: list[Part] = []
        self.out: list[Handover] = []
        self.receipts_work: bool | None = None  # None until a receipt has come, or we have given up
        self._news = News()
        self._has_seen_output = False  # so we can read this transcript
        self._parts_left = Counter[int]()  # with no receipt yet, by their message's place
        self._places = itertools.count()
        self._rest_until = 0.0  # until then, the agent is not woken for what is staged
        self._interruptions = 0  # in a row

    def take_news(self) -> News:
        news, self._news = self._news, News()
        return news

    def stage(self, events: Iterable[Event]) -> None:
        for event in events:
            self.staged += (parts := split(event, place := next(self._places)))
            self._parts_left[place] = len(parts)
            self._rest_until = 0

    @property
    def events(self) -> dict[str, Event]:
        """The messages that are staged or out, by id."""
        parts = (part for part in self._parts if part.order[0] in self._parts_left)
        return {part.event.id: part.event for part in parts}

    @property
    def _parts(self) -> list[Part]:
        return [*(part for each in self.out for part in each.parcel.parts), *self.staged]

    def withdraw(self, events: Iterable[Event]) -> None:
        """Hand over no more of these, since somebody else has dealt with them."""
        if ids := {event.id for event in events}:
            for part in self._parts:
                if part.event.id in ids:
                    self._parts_left.pop(part.order[0], None)
            self.staged = [part for part in self.staged if part.event.id not in ids]

    @property
    def wake_at(self) -> float:
        """When the staged mail calls for a wake. Infinity means never."""
        # Mail of an interrupted turn may have to go again first, so wait until it has been judged.
        if any(each.judge_at < math.inf and not each.turn_finished for each in self.out):
            return math.inf
        return self._rest_until if self.staged else math.inf

    @property
    def has_given_up_waking(self) -> bool:
        return self._rest_until == math.inf

    def rest(self, now: float) -> None:
        """Put wakes off after an interruption; after several in a row, until new mail comes."""
        is_hopeless = self._interruptions >= MOST_TRIES
        self._rest_until = math.inf if is_hopeless else now + REST_AFTER_INTERRUPTION

    def hand_over(self, *, can_be_recorded: bool = True) -> Handover:
        parcel = Parcel.of(self.staged)
        del self.staged[: len(parcel.parts)]
        for part in parcel.parts:
            part.tries += 1
        self.out.append(handover := Handover(parcel, can_be_recorded))
        return handover

    def take_back(self, handover: Handover, *, is_try: bool = False) -> None:
        """Stage a parcel again. One that certainly never reached the agent was not a try."""
        if handover in self.out:
            self.out.remove(handover)
            for part in handover.parcel.parts:
                part.tries -= not is_try
            self._restage(handover.parcel.parts)

    def saw_input(self, text: str) -> None:
        for each in self.out:
            each.is_recorded |= each.parcel.last_line in text

    def saw_output(self) -> None:
        self._has_seen_output = True
        for each in [each for each in self.out if each.is_recorded]:
            self.receipts_work = True
            self.out.remove(each)
            self._confirm(each.parcel.parts)

    def saw_rewind(self) -> None:
        """The agent may have dropped its recent input, so later output is no receipt for that."""
        for each in self.out:
            each.is_recorded = False

    def saw_prompt(self) -> None:
        for each in self.out:
            each.is_overtaken |= each.judge_at == math.inf

    def turn_ended(self, now: float, *, finished: bool) -> None:
        for each in self.out:
            if each.judge_at == math.inf:
                each.judge_at, each.turn_finished = now + TO_RECORD, finished

    def judge(self, now: float, *, has_receipts: bool) -> None:
        """Deal with the parcels whose turn has ended with no receipt.

        `has_receipts` is False if none can come, as when the agent writes no transcript.
        """
        due = [each for each in self.out if each.judge_at <= now]
        if not all(each.turn_finished for each in due):
            self._interruptions += 1
            self.rest(now)
        for each in due:
            self.out.remove(each)
            if each.turn_finished and not each.is_overtaken:
                self._judge_finished(each, has_receipts)
            else:
                self._restage(each.parcel.parts)

    def _judge_finished(self, handover: Handover, has_receipts: bool) -> None:
        parts = handover.parcel.parts
        # If no row was ever the model's, a second drop means that we cannot read this transcript.
        # From then on a finished turn counts as a receipt, or every message would repeat and die.
        is_unknown = not self._has_seen_output and any(part.drops for part in parts)
        if handover.can_be_recorded and (is_unknown or not has_receipts):
            self.receipts_work = False
        if self.receipts_work is False or not handover.can_be_recorded:
            self._confirm(parts)
            return
        self._restage(parts)
        for part in parts:
            part.drops += 1
            if part.drops >= MOST_TRIES:
                self._give_up(part)

    def _confirm(self, parts: Iterable[Part]) -> None:
        self._interruptions, self._rest_until = 0, 0
        for part in parts:
            if self._parts_left[place := part.order[0]] == 1:
                del self._parts_left[place]
                self._news.had.append(part.event)
            elif place in self._parts_left:
                self._parts_left[place] -= 1

    def _restage(self, parts: Iterable[Part]) -> None:
        wanted = [part for part in parts if part.order[0] in self._parts_left]
        self.staged = sorted([*wanted, *self.staged], key=lambda part: part.order)
        self._news.restaged += (part.event for part in wanted)

    def _give_up(self, part: Part) -> None:
        if self._parts_left.pop(place := part.order[0], None):
            self.staged = [each for each in self.staged if each.order[0] != place]
            self._news.undeliverable.append(part.event)
