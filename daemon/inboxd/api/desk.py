"""Waiting for answers. All of a process's questions share one `Desk`.

So a thousand at once cost one engine and one thread.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar

from inboxd.api.oneshot import record_if_possible
from inboxd.engine.core import Core
from inboxd.journal import Journal, bulletins, reports, store
from inboxd.journal.locks import Owner
from inboxd.journal.store import Answer
from inboxd.mailbox import inbox as inbox_file, listing, remotes
from inboxd.mailbox.readers import would_steal
from inboxd.mailbox.roster import Roster, read_roster, was_removed
from inboxd.mailbox.settings import Settings
from inboxd.runtime.ownership import Guard
from inboxd.values.address import Address, Inbox
from inboxd.values.errors import (
    FileError,
    InboxdError,
    JournalBusyError,
    JournalReplacedError,
    TeamNotFoundError,
)
from inboxd.values.event import Event, inbox_of, shown_sender
from inboxd.values.protocol import DIALOGS
from inboxd.values.steering import timing_of
from inboxd.values.subscription import Selection
from inboxd.values.text import one_line

_LOOK_EVERY = 0.1  # nothing announces that a question's delivery has died
_STATE_KNOWN_WITHIN = 5.0  # seconds until we hear that a remote member has begun work
_LAST_WORDS_WITHIN = 1.0  # the bridge may bring word that a member has left before its answer


@dataclass(eq=False)
class Question:
    """The desk ends it by setting `answer`, `cause` or `error`, and then calls `wake`."""

    name: str  # its own id
    event: Event
    mine: Inbox  # where the answer will come
    gives_way: bool
    wake: Callable[[], None]
    is_sent: bool = False
    is_recorded: bool = False
    after_seq: int = 0  # the journal's last row before it was sent
    listed_at: float | None = None  # when the recipient was last seen on its roster
    answer: Answer | None = None
    cause: str | None = None  # why no answer will come
    has_given_way: bool = False  # that cause is only that other mail has come
    error: Exception | None = None

    @property
    def has_ended(self) -> bool:
        return bool(self.answer or self.cause or self.error)


# By address, the hosts in this process that mark a member's mail read once its model has had it.
_hosts: dict[str, Callable[[Event], None]] = {}


@contextmanager
def answers_left_to(address: str, host: Callable[[Event], None]) -> Iterator[None]:
    """Meanwhile that member's `ask` leaves each answer unread, and tells `host`, in any thread."""
    _hosts[address] = host
    try:
        yield
    finally:
        del _hosts[address]


class Desk:
    """Watches for the answers to a process's questions. Any thread may call its methods.

    Its own thread turns the core, and closes that when the last caller has left.
    """

    _lock: ClassVar = threading.Lock()  # for the open desks, and for the questions of each
    _open: ClassVar[dict[Settings, "Desk"]] = {}

    @classmethod
    def join(cls, settings: Settings) -> "Desk":
        with cls._lock:
            desk = cls._open[settings] = cls._open.get(settings) or cls(settings)
            desk._callers += 1
        return desk

    @classmethod
    def forget_all(cls) -> None:
        """A forked child has the desks' memory, but not their threads."""
        cls._lock, cls._open = threading.Lock(), {}

    def __init__(self, settings: Settings) -> None:
        self._core, self._settings = Core(settings, watches=True), settings
        self._owner = Owner(settings.state_dir, None)
        self._callers = 0
        self._questions: dict[str, Question] = {}
        self._forgotten: list[str] = []  # until the journal has been told
        self._first_askers: dict[str, str] = {}  # by team, the name of its first asker
        self._rows = Guard()  # for the next two, and for each question's place in the journal
        self._generation = 0
        self._looked_through = sys.maxsize
        self._has_work = threading.Event()
        self._thread = threading.Thread(target=self._run, name="inboxd asks", daemon=True)
        self._thread.start()

    def expect(self, question: Question) -> None:
        """Call this before the question is sent, so that no consumer takes its answer."""
        # Each widening starts the watch afresh, so a team's second asker brings in all of it.
        _, team, member = question.mine
        is_first = self._first_askers.setdefault(team, member) == member
        self._core.widen(Address(member if is_first else "*", team), settle=0)
        # A wait for an inbox in mid-write happens here, where it holds up no other asker.
        inbox_file.load_settled(question.mine, self._settings.limits)
        with self._rows:
            self._follow_the_journal()
            self._end_waiting(self._core.journal)  # or a question that is over takes our answer
            self._begin_waiting(question)
            with self._lock:
                self._questions[question.name] = question
        self._has_work.set()

    def record(self, question: Question) -> None:
        """An answer closes only a question that the journal has, so the desk tries this again."""
        with suppress(FileError):
            generation, journal = self._generation, self._core.journal.within(1)
            self._core.record(inbox_of(question.event), patience=1)
            store.record_departed(journal, question.event, self._settings.limits)
            with self._rows:
                question.is_recorded = generation == self._generation
                self._looked_through = min(self._looked_through, question.after_seq)

    def consume(self, answers: Mapping[Question, Answer]) -> None:
        to_mark = []
        for question, (message, event, is_guess) in answers.items():
            if is_guess or would_steal(Selection(mark_read=True), message.inbox):
                continue
            # The answer to an agent's dialog is for the host that asked, and not for its model.
            is_for_a_model = question.event.type not in DIALOGS
            if is_for_a_model and (host := _hosts.get(str(question.mine))):
                host(event)
            elif question.is_recorded and self._core.journal.generation == self._generation:
                to_mark.append(message)  # in another journal, its row is another message's
        if to_mark:
            self._core.consume(to_mark, "ask")

    def forget(self, questions: Iterable[Question]) -> None:
        with self._lock:
            for each in questions:
                self._questions.pop(each.name, None)
                self._forgotten.append(each.name)

    def leave(self, questions: Sequence[Question]) -> Callable[[], None] | None:
        self.forget(questions)
        with self._lock:
            self._callers -= 1
            if is_last := not self._callers:
                del self._open[self._settings]
                self._has_work.set()
        if questions or is_last:
            self._core.wake()
        return self._thread.join if is_last else None

    def _begin_waiting(self, question: Question) -> None:
        journal, inbox_id = self._core.journal, self._core.record(question.mine)
        owner = self._owner.file_name
        question.after_seq = store.begin_waiting(journal, question.name, inbox_id, owner)

    def _end_waiting(self, journal: Journal) -> None:
        if names := self._forgotten.copy():
            store.end_waiting(journal, names)
            with self._lock:
                del self._forgotten[: len(names)]

    def _follow_the_journal(self) -> None:
        """Enter the questions again if the journal was replaced, or our lock file removed."""
        self._rows.assert_held()
        self._core.journal.open()
        generation = self._core.journal.generation
        if generation != self._generation or not self._owner.is_held:
            self._generation = 0  # so that this is tried again if it fails
            self._owner.acquire()
            for each in self._all():
                each.is_recorded = False
                if not each.has_ended:
                    self._begin_waiting(each)
            self._generation = generation

    def _run(self) -> None:
        check_at, journal = 0.0, self._core.journal.within(_LOOK_EVERY)
        self._has_work.wait()
        try:
            while self._callers:
                with self._failing_everyone():
                    self._core.step(_LOOK_EVERY)
                    with self._rows, suppress(JournalBusyError, JournalReplacedError):
                        self._follow_the_journal()
                        self._end_waiting(journal)
                        if time.monotonic() >= check_at:
                            self._end_the_hopeless(journal)
                            check_at = time.monotonic() + _LOOK_EVERY
                        self._end_the_answered(journal)
            with suppress(InboxdError):  # else pruning does it, once our lock file has gone
                self._end_waiting(journal)
        finally:
            self._owner.release()
            self._core.close(0)

    @contextmanager
    def _failing_everyone(self) -> Iterator[None]:
        """An error in the desk's thread would otherwise leave its askers waiting."""
        try:
            yield
        except Exception as error:
            for each in self._unanswered():
                each.error = error
                each.wake()
            time.sleep(_LOOK_EVERY)

    def _all(self) -> list[Question]:
        with self._lock:
            return list(self._questions.values())

    def _unanswered(self) -> list[Question]:
        return [each for each in self._all() if not each.has_ended]

    def _end_the_answered(self, journal: Journal) -> None:
        owner = self._owner.file_name
        answers, self._looked_through = store.answers_for(journal, owner, self._looked_through)
        for name, answer in answers.items():
            if (question := self._questions.get(name)) and not question.has_ended:
                question.answer, question.is_recorded = answer, True
                question.wake()

    def _end_the_hopeless(self, journal: Journal) -> None:
        if not (waiting := [each for each in self._unanswered() if each.is_sent]):
            return
        for each in waiting:
            if not each.is_recorded:
                self.record(each)
        dead = reports.hopeless_questions(journal, self._owner.file_name)
        pressed = _pressed(journal, waiting)
        causes = self._expired_afar(waiting) | pressed | _left(journal, waiting)
        causes |= {each: dead[each.name] for each in waiting if each.name in dead}
        gone = {mine for mine in {q.mine for q in waiting} if not listing.is_team(mine.team_folder)}
        if ending := [each for each in waiting if each in causes or each.mine in gone]:
            for mine in {each.mine for each in ending}:
                record_if_possible(self._core, mine)  # a handler may have answered before it failed
            self._end_the_answered(journal)
        for each in (each for each in ending if not each.answer):
            if each.mine in gone:
                cause = f"team {each.mine.team!r} was deleted before an answer came"
                each.error = TeamNotFoundError(cause)
            each.has_given_way = each in pressed and causes[each] == pressed[each]
            each.cause = causes.get(each)
            each.wake()

    def _expired_afar(self, waiting: Sequence[Question]) -> dict[Question, str]:
        """The expired questions to members on other machines who are not at work.

        A machine sends no word of an expiry, so its members' states are all that we can go by.
        """
        moment, state_dir = time.time() - _STATE_KNOWN_WITHIN, self._settings.state_dir
        if not (late := [each for each in waiting if timing_of(each.event).is_late(moment)]):
            return {}
        elsewhere, described = remotes.read(state_dir), bulletins.described(state_dir)
        return {
            each: "the question has expired, and that member is not at work on it"
            for each in late
            if elsewhere.of(inbox := inbox_of(each.event))
            and (told := described.get(inbox))
            and (told.reason == "away" or told.state in ("idle", "unattended"))
        }


def _pressed(journal: Journal, waiting: Sequence[Question]) -> dict[Question, str]:
    """The askers that give way, and have mail that should not wait for their answer."""
    givers = [each for each in waiting if each.gives_way]
    pressing = {mine: reports.pressing_mail(journal, mine) for mine in {q.mine for q in givers}}
    return {
        each: f"{'a question' if event.is_request else 'urgent mail'} from"
        f" {one_line(shown_sender(event), 60)} has come for you, in {event.id}. See to that"
        " first; your own question stays open, and its answer will come as mail"
        for each in givers
        for event in reversed(pressing[each.mine])
        if event.id != each.event.id
    }


def _left(journal: Journal, waiting: Sequence[Question]) -> dict[Question, str]:
    """The questions to members that have left their teams, and whose mail nobody takes."""
    now, causes = time.monotonic(), {}
    roster_of, is_consumed = (
        cache(_roster_if_readable),
        cache(partial(reports.is_consumed, journal)),
    )
    for each in waiting:
        recipient = inbox_of(each.event)
        roster = roster_of(recipient.team_folder)
        if not roster.layout or roster.lists(recipient.member):
            each.listed_at = now
            continue
        if each.listed_at is None:
            has_left = was_removed(recipient)
        else:
            has_left = now > each.listed_at + _LAST_WORDS_WITHIN
        if has_left and not is_consumed(recipient):
            causes[each] = "it has left the team"
    return causes


def _roster_if_readable(team_folder: str) -> Roster:
    try:
        return read_roster(team_folder)
    except FileError:
        return Roster()


os.register_at_fork(after_in_child=Desk.forget_all)
