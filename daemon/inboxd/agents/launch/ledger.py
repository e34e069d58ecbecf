"""Where each piece of mail is, on its way to the model, and the evidence that it got there.

    staged ──hand over──▶ out ──receipt──▶ had
       ▲                   │
       └── the turn ended with no receipt

This decides, and does no input or output. Times are on the monotonic clock.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from inboxd import Event
from inboxd.agents.launch.parcels import Parcel, Piece, split

MOST_TRIES = 3
TO_RECORD = 2.0  # how long after a turn its last rows may reach the transcript
REST_AFTER_INTERRUPTION = 5.0  # whoever pressed Esc gets the first word


@dataclass(eq=False)
class Handover:
    parcel: Parcel
    can_be_recorded: bool
    is_recorded: bool = False  # as input for the model
    judge_at: float = math.inf
    turn_finished: bool = False  # the model ended the turn; nobody interrupted it


@dataclass
class News:
    had: list[Event] = field(default_factory=list)
    undeliverable: list[Event] = field(default_factory=list)
    restaged: list[Event] = field(default_factory=list)


class Ledger:
    def __init__(self) -> None:
        self.staged: list[Piece] = []
        self.out: list[Handover] = []
        self.receipts_work: bool | None = None  # None until they are seen to, or not to
        self._news = News()
        self._pieces_left = Counter[int]()
        self._places = itertools.count()
        self._rest_until = 0.0  # until then, the agent is not woken for what is staged
        self._interruptions = 0  # in a row

    def take_news(self) -> News:
        news, self._news = self._news, News()
        return news

    def stage(self, events: Iterable[Event]) -> None:
        for event in events:
            self.staged += (pieces := split(event, place := next(self._places)))
            self._pieces_left[place] = len(pieces)
            self._rest_until = 0

    @property
    def wake_at(self) -> float:
        return self._rest_until if self.staged else math.inf

    def rest(self, now: float) -> None:
        """A turn was cut short. After a few in a row, only new mail starts another."""
        is_hopeless = self._interruptions >= MOST_TRIES
        self._rest_until = math.inf if is_hopeless else now + REST_AFTER_INTERRUPTION

    def hand_over(self, *, can_be_recorded: bool = True) -> Handover:
        parcel = Parcel.of(self.staged)
        del self.staged[: len(parcel.pieces)]
        for piece in parcel.pieces:
            piece.tries += 1
        self.out.append(handover := Handover(parcel, can_be_recorded))
        return handover

    def take_back(self, handover: Handover) -> None:
        """It never reached the agent."""
        if handover in self.out:
            self.out.remove(handover)
            for piece in handover.parcel.pieces:
                piece.tries -= 1
            self._restage(handover.parcel.pieces)

    def saw_input(self, text: str) -> None:
        for each in self.out:
            each.is_recorded |= each.parcel.last_line in text

    def saw_output(self) -> None:
        for each in [each for each in self.out if each.is_recorded]:
            self.receipts_work = True
            self.out.remove(each)
            self._settle(each.parcel.pieces)

    def saw_rewind(self) -> None:
        """The agent may have dropped the input again, so later output proves nothing of it."""
        for each in self.out:
            each.is_recorded = False

    def turn_ended(self, now: float, *, finished: bool) -> None:
        for each in self.out:
            if each.judge_at == math.inf:
                each.judge_at, each.turn_finished = now + TO_RECORD, finished

    def judge(self, now: float, has_receipts: Callable[[], bool]) -> None:
        """Deal with what has had no receipt by the end of its turn."""
        due = [each for each in self.out if each.judge_at <= now]
        if not all(each.turn_finished for each in due):
            self._interruptions += 1
            self.rest(now)
        for each in due:
            self.out.remove(each)
            if each.turn_finished:
                self._judge_finished(each, has_receipts())
            else:
                self._restage(each.parcel.pieces)

    def _judge_finished(self, handover: Handover, has_receipts: bool) -> None:
        pieces = handover.parcel.pieces
        # If no receipt has ever come, a second drop shows that the transcript is not as we know it.
        is_unknown = self.receipts_work is None and any(piece.drops for piece in pieces)
        if handover.can_be_recorded and (is_unknown or not has_receipts):
            self.receipts_work = False
        if self.receipts_work is False or not handover.can_be_recorded:
            self._settle(pieces)
            return
        self._restage(pieces)
        for piece in pieces:
            piece.drops += 1
            if piece.drops >= MOST_TRIES:
                self._give_up(piece)

    def _settle(self, pieces: Iterable[Piece]) -> None:
        self._interruptions, self._rest_until = 0, 0
        for piece in pieces:
            if self._pieces_left[place := piece.order[0]] == 1:
                del self._pieces_left[place]
                self._news.had.append(piece.event)
            elif place in self._pieces_left:
                self._pieces_left[place] -= 1

    def _restage(self, pieces: Iterable[Piece]) -> None:
        wanted = [piece for piece in pieces if piece.order[0] in self._pieces_left]
        self.staged = sorted([*wanted, *self.staged], key=lambda piece: piece.order)
        self._news.restaged += (piece.event for piece in wanted)

    def _give_up(self, piece: Piece) -> None:
        if self._pieces_left.pop(place := piece.order[0], None):
            self.staged = [each for each in self.staged if each.order[0] != place]
            self._news.undeliverable.append(piece.event)
