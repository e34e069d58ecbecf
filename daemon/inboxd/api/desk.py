"""Waiting for answers. All of a process's questions share one `Desk`.

So a thousand at once cost one engine and one thread.
"""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import ClassVar

from inboxd.api.oneshot import record_if_possible
from inboxd.engine.core import Core
from inboxd.journal import Journal, fault_files, reports, store
from inboxd.journal.locks import Owner
from inboxd.journal.store import Answer
from inboxd.mailbox import inbox as inbox_file
from inboxd.mailbox import listing
from inboxd.mailbox.roster import read_roster, was_removed
from inboxd.mailbox.settings import Settings
from inboxd.runtime import remotes
from inboxd.runtime.ownership import Guard
from inboxd.values.address import Address, Inbox
from inboxd.values.errors import (
    FileError,
    InboxdError,
    JournalBusyError,
    JournalReplacedError,
    TeamNotFoundError,
)
from inboxd.values.event import Event
from inboxd.values.keys import shown_sender, timing_of
from inboxd.values.text import one_line

_LOOK_EVERY = 0.1  # nothing announces that a question's delivery has died
_STATE_KNOWN_WITHIN = 5.0  # seconds until we hear that a remote member has begun work
_LAST_WORDS_WITHIN = 1.0  # the bridge may bring word that a member has left before its answer


class Asker(ABC):
    """One question, as the desk knows it. The desk sets `answer` or `error`, and calls `wake`."""

    question: Event
    recipient: Inbox
    mine: Inbox  # where the answer will come

    def __init__(self, wake: Callable[[], None], gives_way: bool) -> None:
        self.wake, self.gives_way = wake, gives_way
        self.answer: Answer | None = None
        self.error: Exception | None = None
        self.number = 0
        self.listed_at: float | None = None  # when the recipient was last seen on its roster

    @abstractmethod
    def failure(self, cause: str | None = None) -> Exception: ...


def nothing() -> None:
    pass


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

    Its own thread turns the core, and closes that when the last asker has left.
    """

    _lock: ClassVar = threading.Lock()  # for the open desks, and for the askers of each
    _open: ClassVar[dict[Settings, "Desk"]] = {}

    @classmethod
    def join(cls, settings: Settings, asking: Asker) -> "Desk":
        with cls._lock:
            desk = cls._open[settings] = cls._open.get(settings) or cls(settings)
            desk._askers.add(asking)
        return desk

    @classmethod
    def forget_all(cls) -> None:
        """A forked child has the desks' memory, but not their threads."""
        cls._lock, cls._open = threading.Lock(), {}

    def __init__(self, settings: Settings) -> None:
        self.core, self._settings = Core(settings, watches=True), settings
        self._owner = Owner(settings.state_dir, None)
        self._askers: set[Asker] = set()
        self._waiting: dict[int, Asker] = {}  # those with no answer yet, by question
        self._to_withdraw: list[int] = []
        self._first_askers: dict[str, str] = {}  # by team, the name of its first asker
        self._looked_through: int | None = None
        self._numbering = Guard()  # a question's number holds only in one generation of the journal
        self._generation = 0
        self._has_work = threading.Event()
        self._thread = threading.Thread(target=self._run, name="inboxd asks", daemon=True)
        self._thread.start()

    def watch(self, mine: Inbox) -> None:
        """Each widening starts the watch afresh, so a team's second asker brings in all of it."""
        is_first = self._first_askers.setdefault(mine.team, mine.member) == mine.member
        self.core.widen(Address(mine.member if is_first else "*", mine.team), settle=0)

    def expect(self, asking: Asker) -> None:
        # A wait for an inbox in mid-write happens here, where it holds up no other asker.
        inbox_file.load_settled(asking.mine, self._settings.limits)
        with self._numbering:
            self._follow_the_journal()
            self._withdraw(self.core.journal)  # or a question that is over could take our answer
            number = self._add(asking)
            with self._lock:
                asking.number, self._waiting[number] = number, asking
        self._has_work.set()

    def _add(self, asking: Asker) -> int:
        inbox_id, owner = self.core.record(asking.mine), self._owner.file_name
        return store.add_question(self.core.journal, inbox_id, asking.question, owner)

    def _follow_the_journal(self) -> None:
        """Enter the open questions again if the journal was replaced, or our lock file removed."""
        self._numbering.assert_held()
        self.core.journal.open()
        is_same = (generation := self.core.journal.generation) == self._generation
        if is_same and self._owner.is_held:
            return
        self._generation = 0  # so that this is tried again if it fails
        self._owner.acquire()
        if is_same:
            store.withdraw_questions(self.core.journal, [*self._unanswered(), *self._to_withdraw])
        numbers = {asking: self._add(asking) for asking in self._unanswered().values()}
        with self._lock:
            self._to_withdraw = [n for each, n in numbers.items() if each not in self._askers]
            self._waiting = {n: each for each, n in numbers.items() if each in self._askers}
            for each in self._askers:
                each.number = numbers.get(each, 0)
        self._generation, self._looked_through = generation, 0 if numbers else None

    def consume(self, asking: Asker, answer: Answer) -> None:
        """Under a new journal the answer's row is another message's, so it is left unread."""
        # The verdict on an agent's dialog is for the host that asked, and no model is to have it.
        is_for_a_model = asking.question.type != "permission_request"
        if is_for_a_model and (host := _hosts.get(str(asking.mine))):
            host(answer.event)
        elif asking.number and self.core.journal.generation == self._generation:
            self.core.consume([answer.message], "ask")

    def leave(self, asking: Asker) -> Callable[[], None]:
        with self._lock:
            self._askers.remove(asking)
            was_waiting = self._waiting.pop(asking.number, None)
            self._to_withdraw += [asking.number] * bool(asking.number)
            if is_last := not self._askers:
                del self._open[self._settings]
                self._has_work.set()
        if was_waiting or is_last:
            self.core.wake()
        return self._thread.join if is_last else nothing

    def _run(self) -> None:
        check_at, journal = 0.0, self.core.journal.within(_LOOK_EVERY)
        self._has_work.wait()
        try:
            while self._askers:
                with self._failing_everyone():
                    self.core.step(_LOOK_EVERY)
                    with self._numbering, suppress(JournalBusyError, JournalReplacedError):
                        self._follow_the_journal()
                        self._withdraw(journal)
                        if time.monotonic() >= check_at:
                            check_at = time.monotonic() + _LOOK_EVERY
                            self._end_the_hopeless(journal)
                        self._hand_out(journal)
            with suppress(InboxdError):  # else pruning does it, once our lock file has gone
                self._withdraw(journal)
        finally:
            self._owner.release()
            self.core.close(0)

    @contextmanager
    def _failing_everyone(self) -> Iterator[None]:
        """An error in the desk's thread would otherwise leave its askers waiting."""
        try:
            yield
        except Exception as error:
            for number in self._unanswered():
                self._end(number, error)
            time.sleep(_LOOK_EVERY)

    def _unanswered(self) -> dict[int, Asker]:
        with self._lock:
            return self._waiting.copy()

    def _withdraw(self, journal: Journal) -> None:
        if (numbers := self._to_withdraw.copy()) and journal.generation == self._generation:
            store.withdraw_questions(journal, numbers)
            with self._lock:
                del self._to_withdraw[: len(numbers)]

    def _hand_out(self, journal: Journal) -> None:
        if waiting := self._unanswered():
            answers, self._looked_through = store.answers_to(journal, waiting, self._looked_through)
            for number, answer in answers.items():
                self._end(number, answer)

    def _end_the_hopeless(self, journal: Journal) -> None:
        if not (waiting := self._unanswered()):
            return
        causes = reports.hopeless_questions(journal, min(waiting))
        causes = self._pressed(journal, waiting) | self._left(journal, waiting) | causes
        causes = self._expired_afar(waiting) | causes
        endings = {n: waiting[n].failure(cause) for n, cause in causes.items() if n in waiting}
        for mine in {asking.mine for asking in waiting.values()}:
            if not listing.is_team(mine.team_folder):
                gone = TeamNotFoundError(f"team {mine.team!r} was deleted before an answer came")
                endings |= {n: gone for n, asking in waiting.items() if asking.mine == mine}
        for mine in {waiting[number].mine for number in endings}:
            record_if_possible(self.core, mine)  # a handler may have answered before it failed
        if endings:
            self._hand_out(journal)
        for number, error in endings.items():
            self._end(number, error)

    def _pressed(self, journal: Journal, waiting: dict[int, Asker]) -> dict[int, str]:
        """The askers that give way, and have mail that should not wait for their answer."""
        givers = {number: each for number, each in waiting.items() if each.gives_way}
        inboxes = {each.mine for each in givers.values()}
        pressing = {inbox: reports.pressing_mail(journal, inbox) for inbox in inboxes}
        return {
            number: f"{'a question' if event.is_request else 'urgent mail'} from"
            f" {one_line(shown_sender(event), 60)} has come for you, in {event.id}. See to that"
            " first; your own question stays open, and its answer will come as mail"
            for number, each in givers.items()
            for event in reversed(pressing[each.mine])
            if event.id != each.question.id
        }

    def _left(self, journal: Journal, waiting: dict[int, Asker]) -> dict[int, str]:
        """The questions to members that have left their teams, and whose mail nobody takes."""
        now, causes = time.monotonic(), {}
        listed = {each: _is_listed(each) for each in {a.recipient for a in waiting.values()}}
        is_consumed = cache(partial(reports.is_consumed, journal))
        for number, each in waiting.items():
            if listed[each.recipient]:
                each.listed_at = now
                continue
            if each.listed_at is None:
                has_left = was_removed(each.recipient)
            else:
                has_left = now > each.listed_at + _LAST_WORDS_WITHIN
            if has_left and not is_consumed(each.recipient):
                causes[number] = "it has left the team"
        return causes

    def _expired_afar(self, waiting: dict[int, Asker]) -> dict[int, str]:
        """The expired questions to members on other machines who are not at work.

        A machine sends no word of an expiry, so its members' states are all that we can go by.
        """
        moment, state_dir = time.time() - _STATE_KNOWN_WITHIN, self._settings.state_dir
        late = {n: a.recipient for n, a in waiting.items() if timing_of(a.question).is_late(moment)}
        if not late:
            return {}
        elsewhere, described = remotes.read(state_dir), fault_files.described(state_dir)
        return {
            number: "the question has expired, and that member is not at work on it"
            for number, inbox in late.items()
            if elsewhere.of(inbox)
            and (told := described.get(inbox))
            and (told.reason == "away" or told.state in ("idle", "unattended"))
        }

    def _end(self, number: int, result: Answer | Exception) -> None:
        with self._lock:
            asking = self._waiting.pop(number, None)
        if asking:
            if isinstance(result, Answer):
                asking.answer = result
            else:
                asking.error = result
            asking.wake()


def _is_listed(inbox: Inbox) -> bool:
    """True too where there is no roster, or none that can be read now."""
    try:
        roster = read_roster(inbox.team_folder)
    except FileError:
        return True
    return not roster.layout or roster.lists(inbox.member)


os.register_at_fork(after_in_child=Desk.forget_all)
