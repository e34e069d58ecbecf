"""Where each part of the mail is on its way to the model, and the proof that it got there.

    staged ──hand over──▶ out ──proof────▶ had
       ▲                   │
       └── the turn ended with no proof

The proof is that the transcript has a parcel's last line as input, and then the model's answer to
a later request. The answer that the `ask` tool returns needs the same proof, with its id for that
line. The ledger decides, and does no input or output. Times are on the monotonic clock.
"""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import count, takewhile

from inboxd import Event
from inboxd.agents.parcels import NO_ANNEX, Annex, Parcel, Part, split
from inboxd.values.event import QUIET, URGENT

MOST_TRIES = 3
TO_RECORD = 2.0  # the agent may write a turn's last rows this long after the turn has ended
REST_AFTER_INTERRUPTION = 5.0  # no wake for this long, so that whoever pressed Esc can type
LONGEST_REST = 300.0  # while the API refuses, the rest doubles up to this


def rest_after_refusal(earlier_tries: int) -> float:
    return min(REST_AFTER_INTERRUPTION * 2.0 ** min(earlier_tries, 10), LONGEST_REST)


def _starts_urgent_mail(parts: Iterable[Part]) -> bool:
    urgent = takewhile(lambda part: part.event.priority == URGENT, parts)  # these come first
    return any(part.number == 1 for part in urgent)


@dataclass(eq=False)
class Handover:
    """A parcel that the agent has been given, and that has no proof yet."""

    parcel: Parcel
    can_be_recorded: bool  # False if the agent leaves it out of the transcript
    is_recorded: bool = False  # the transcript has it as input for the model
    judge_at: float = math.inf  # when to stop waiting for proof; set when its turn ends
    turn_finished: bool = False  # the model ended the turn; nobody interrupted it
    # A later prompt came while it was out, so the turn that ends may be one that never had it.
    is_overtaken: bool = False
    is_wake: bool = False  # it was sent as a wake, which the agent itself retries with its API
    is_amid_calls: bool = False  # calls that the model made without it may be waiting to run
    is_had: bool = False


@dataclass
class News:
    """The messages whose fate has changed since the last `take_news`."""

    had: list[Event] = field(default_factory=list)
    undeliverable: list[Event] = field(default_factory=list)
    restaged: list[Event] = field(default_factory=list)


class Ledger:
    def __init__(self, transcript_lag: float = 0.0) -> None:
        self._transcript_lag = transcript_lag
        self.staged: list[Part] = []
        self.out: list[Handover] = []
        self.returned: dict[str, Handover] = {}  # answers to `ask` that are yet to be staged, by id
        self.gives_proof: bool | None = None  # None until proof has come, or we have given up
        self._news = News()
        self._has_seen_output = False  # so we can read this transcript
        self._parts_left = Counter[int]()  # with no proof yet, by their message's place
        self._places = count()
        self._rest_until = 0.0  # until then, the agent is not woken for what is staged
        self._interruptions = 0  # in a row
        self.is_refused = False  # by the model's API, which has not answered since
        self._refused_tries = 0

    def take_news(self) -> News:
        news, self._news = self._news, News()
        return news

    def stage(self, event: Event, annex: Annex = NO_ANNEX) -> None:
        parts = split(event, place := next(self._places), annex)
        self._parts_left[place] = len(parts)
        if returned := self.returned.pop(event.id, None):
            for part in parts:
                part.tries = 1
            returned.parcel = replace(returned.parcel, parts=parts)
            if returned.is_had:
                self._confirm(returned)
            if returned.is_had or returned in self.out:
                return
        at = bisect(self.staged, parts[0].order, key=lambda part: part.order)
        self.staged[at:at] = parts
        if event.priority != QUIET and not self.is_refused:
            self._rest_until = 0

    def saw_returned(self, answer: Event) -> None:
        """The journal lets us stage the answer only afterwards, and its proof may come first."""
        self.returned[answer.id] = Handover(Parcel((), "", answer.id), can_be_recorded=True)
        self.out.append(self.returned[answer.id])

    @property
    def calls_for_a_turn(self) -> bool:
        return any(part.event.priority != QUIET for part in self.staged)

    @property
    def has_urgent(self) -> bool:
        """Whether the agent has yet to be given the start of some urgent mail."""
        return _starts_urgent_mail(self.staged)

    @property
    def has_unproved_urgent(self) -> bool:
        return self.has_urgent or any(_starts_urgent_mail(each.parcel.parts) for each in self.out)

    @property
    def has_urgent_behind_calls(self) -> bool:
        """Whether the model may have made its next call before it had urgent mail that is out."""
        return any(e.is_amid_calls and _starts_urgent_mail(e.parcel.parts) for e in self.out)

    def saw_the_last_call(self) -> None:
        """Any later call comes from a request that has all that is out now."""
        for each in self.out:
            each.is_amid_calls = False

    @property
    def events(self) -> dict[str, Event]:
        """The messages that are staged or out, by id."""
        parts = (part for part in self._parts if part.place in self._parts_left)
        return {part.event.id: part.event for part in parts}

    @property
    def _parts(self) -> list[Part]:
        return [*(part for each in self.out for part in each.parcel.parts), *self.staged]

    def never_handed_over(self, events: Iterable[Event]) -> list[Event]:
        """The `events` that are staged, and of which the agent has been given no part."""
        ids = {part.event.id for part in self.staged if part.number == 1 and not part.tries}
        return [event for event in events if event.id in ids]

    def withdraw(self, events: Iterable[Event]) -> None:
        """Hand over no more of these, since somebody else has dealt with them."""
        if ids := {event.id for event in events}:
            for part in self._parts:
                if part.event.id in ids:
                    self._parts_left.pop(part.place, None)
            self.staged = [part for part in self.staged if part.event.id not in ids]

    @property
    def wake_at(self) -> float:
        """When the staged mail calls for a wake. Infinity means never."""
        # Mail of an interrupted turn may have to go again first, so wait until it has been judged.
        if any(each.judge_at < math.inf and not each.turn_finished for each in self.out):
            return math.inf
        return self._rest_until if self.calls_for_a_turn else math.inf

    @property
    def has_given_up_waking(self) -> bool:
        return self._rest_until == math.inf

    def rest(self, now: float) -> None:
        """Put wakes off after an interruption; after several in a row, until new mail comes.

        An outage passes by itself, so that is never given up on.
        """
        if self.is_refused:
            wait = rest_after_refusal(self._refused_tries)
        else:
            wait = math.inf if self._interruptions >= MOST_TRIES else REST_AFTER_INTERRUPTION
        self._rest_until = now + wait

    def saw_the_api_answer(self) -> None:
        """A wake that the agent has been retrying is in a turn again, so it is not judged yet."""
        if self.is_refused:
            self.is_refused, self._refused_tries, self._rest_until = False, 0, 0
            for each in self.out:
                each.judge_at = math.inf if each.is_wake and each.is_recorded else each.judge_at

    def hand_over(self, *, can_be_recorded: bool = True, refuses_a_tool: bool = False) -> Handover:
        """The refusal of a tool carries only urgent mail."""
        offered = [p for p in self.staged if not refuses_a_tool or p.event.priority == URGENT]
        parcel = Parcel.of(offered, refuses_a_tool=refuses_a_tool)
        self._refused_tries += self.is_refused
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
            each.is_recorded |= each.parcel.last_line.rstrip(".") in text  # Codex may drop the stop

    def saw_output(self) -> None:
        self._has_seen_output = True
        self.saw_the_api_answer()
        for each in [each for each in self.out if each.is_recorded]:
            self.gives_proof = True
            self.out.remove(each)
            self._confirm(each)

    def saw_rewind(self) -> None:
        """The agent may have dropped its recent input, so later output is no proof for that."""
        for each in self.out:
            each.is_recorded = False

    def saw_prompt(self) -> None:
        for each in self.out:
            each.is_overtaken |= each.judge_at == math.inf

    def turn_ended(self, now: float, *, finished: bool) -> None:
        self.saw_the_last_call()
        for each in self.out:
            if each.judge_at == math.inf:
                each.judge_at, each.turn_finished = now + TO_RECORD, finished

    def turn_failed(self) -> None:
        """Some agents report a turn's end first, and its failure only after that."""
        for each in self.out:
            each.turn_finished = False

    def judge(self, now: float, *, can_be_proved: bool) -> None:
        """Deal with the parcels whose turn has ended with no proof.

        `can_be_proved` is False if none can come, as when the agent writes no transcript.
        """

        def is_due(each: Handover) -> bool:
            if each.is_wake and each.is_recorded and self.is_refused:
                return False
            expects_proof = each.turn_finished and each.can_be_recorded and can_be_proved
            return now >= each.judge_at + self._transcript_lag * expects_proof

        due = list(filter(is_due, self.out))
        if not all(each.turn_finished for each in due):
            self._interruptions += not self.is_refused
            self.rest(now)
        for each in due:
            self.out.remove(each)
            if each.turn_finished and not each.is_overtaken:
                self._judge_finished(each, can_be_proved)
            else:
                self._restage(each.parcel.parts)

    def _judge_finished(self, handover: Handover, can_be_proved: bool) -> None:
        parts = handover.parcel.parts
        # If no row was ever the model's, a second drop means that we cannot read this transcript.
        # From then on a finished turn counts as proof, or every message would repeat and die.
        is_unknown = not self._has_seen_output and any(part.drops for part in parts)
        if handover.can_be_recorded and (is_unknown or not can_be_proved):
            self.gives_proof = False
        if self.gives_proof is False or not handover.can_be_recorded:
            self._confirm(handover)
            return
        self._restage(parts)
        for part in parts:
            part.drops += 1
            if part.drops >= MOST_TRIES:
                self._give_up(part)

    def _confirm(self, handover: Handover) -> None:
        self._interruptions, self._rest_until, handover.is_had = 0, 0, True
        for part in handover.parcel.parts:
            if self._parts_left[place := part.place] == 1:
                del self._parts_left[place]
                self._news.had.append(part.event)
            elif place in self._parts_left:
                self._parts_left[place] -= 1

    def _restage(self, parts: Iterable[Part]) -> None:
        wanted = [part for part in parts if part.place in self._parts_left]
        self.staged = sorted([*wanted, *self.staged], key=lambda part: part.order)
        self._news.restaged += (part.event for part in wanted)

    def _give_up(self, part: Part) -> None:
        if self._parts_left.pop(place := part.place, None):
            self.staged = [each for each in self.staged if each.place != place]
            self._news.undeliverable.append(part.event)
