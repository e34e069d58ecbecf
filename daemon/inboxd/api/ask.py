"""Asking: send a question, and wait for its answer.

All of a process's questions share one `_Desk`, so a thousand at once cost one engine and one
thread. An async caller holds no thread while it waits.
"""

import inspect
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar, Unpack

from inboxd.api import calls
from inboxd.api.calls import mail_settings
from inboxd.api.oneshot import for_waiting, one_at_a_time, record_if_possible
from inboxd.api.reporter import why_no_answer
from inboxd.api.send import Draft, identity, warn_if_mistyped, warn_if_unattended
from inboxd.engine.core import Core
from inboxd.journal import Journal, reports, store
from inboxd.journal.locks import Owner
from inboxd.journal.store import Answer
from inboxd.mailbox import inbox as inbox_file
from inboxd.mailbox import listing, lookup
from inboxd.mailbox.aliases import Aliases
from inboxd.mailbox.readers import would_steal
from inboxd.mailbox.sending import event_for, post
from inboxd.mailbox.settings import Settings, Where, with_poll
from inboxd.runtime import cancel
from inboxd.runtime.ownership import Guard
from inboxd.values import options
from inboxd.values.address import Address, Inbox, require_our_name
from inboxd.values.errors import (
    FileError,
    InboxdError,
    JournalBusyError,
    JournalReplacedError,
    NotFoundError,
    TeamNotFoundError,
    TimedOutError,
    UsageError,
)
from inboxd.values.event import Event
from inboxd.values.keys import ASK
from inboxd.values.subscription import Selection
from inboxd.values.times import parse_duration

_LOOK_EVERY = 0.1  # nothing announces that a question's delivery has died
_LEAST_PATIENCE = 0.5  # for sending, and for the answer's flag, however short the timeout is


@calls.explained(
    address=calls.ADDRESS,
    text="The question.",
    sender=calls.SENDER,
    timeout="Seconds for all of it, the sending included, or None for ever.",
    poll=calls.POLL,
    thread=calls.THREAD,
    type=f"{calls.TYPE} A request is answered only by a verdict: see `Event.approved`.",
    payload=calls.PAYLOAD,
)
def ask(
    address: str,
    text: str | None = None,
    *,
    sender: str | None = None,
    timeout: float | None = 60,
    poll: float | None = None,
    thread: Event | str | None = None,
    type: str | None = None,
    payload: Mapping[str, Any] | None = None,
    **where: Unpack[Where],
) -> Event:
    """Send a question and return its answer.

    The answer is the message that names the question, which is marked read; or else that member's
    next plain message that answers nothing else, which is not. Raises TimedOutError if none comes,
    and at once if the question's delivery dies with no other consumer there to take it.
    """
    woken = threading.Event()
    asking = _Asking(woken.set, address, text, sender, timeout, poll, thread, type, payload, where)
    try:
        asking.send()
        woken.wait(min(asking.deadline - time.monotonic(), threading.TIMEOUT_MAX))
        return asking.collect()
    finally:
        asking.leave()()


async def _aask(*args: Any, **keywords: Any) -> Event:
    import anyio  # synchronous callers are spared it

    from inboxd.runtime.threads import from_any_thread, in_thread, in_turn

    (given := inspect.signature(ask).bind(*args, **keywords)).apply_defaults()
    woken = anyio.Event()
    asking = _Asking(from_any_thread(woken.set), **given.arguments)
    try:
        # Questions to one inbox go one at a time anyway, and a thread each would only spin.
        await in_turn(("send", str(asking.address)), asking.send, asking.send_by)
        with anyio.move_on_after(asking.deadline - time.monotonic()):
            await woken.wait()
        if not asking.answer:
            raise asking.failure()
        return await in_turn(("collect", asking.mine), asking.collect, asking.deadline)
    except BaseException:
        if (wait_for_the_desk := asking.leave()) is not _nothing:
            with anyio.CancelScope(shield=True):
                await in_thread(wait_for_the_desk)
        raise


aask = calls.twin(ask, _aask)


def _nothing() -> None:
    pass


class _Asking:
    """One call of `ask`. Its steps may run in different threads, one after the other."""

    def __init__(
        self, wake: Callable[[], None], address: str, text: str | None, sender: str | None,
        timeout: object, poll: object, thread: object, type: object, payload: object, where: Where,
    ) -> None:  # fmt: skip
        self._name, self._team = identity(sender)
        self._timeout = options.parse_option("timeout", timeout, parse_duration, default=math.inf)
        self.address, self._where, self._poll = Address.parse(address, self._team), where, poll
        self._draft = partial(
            Draft.of, self._name, {"text": text, ASK: True}, thread, type, payload
        )
        self.wake, now = wake, time.monotonic()
        self.deadline, self.send_by = now + self._timeout, now + max(self._timeout, _LEAST_PATIENCE)
        self.answer: Answer | None = None  # the desk sets one of these two, and then calls `wake`
        self.error: Exception | None = None
        self.number = 0
        self._desk: _Desk | None = None

    def send(self) -> None:
        """Raises TimedOutError if the time runs out before the question is sent."""
        self._obstacle = "other questions to it were still being sent"
        try:
            with cancel.deadline(self.send_by):
                cancel.before_waiting()
                desk = self._post()
        except cancel.OverdueError:
            raise TimedOutError(
                f"the question to {self.address} was not sent in {self._timeout:g} s:"
                f" {self._obstacle}; `inboxd doctor` may say more"
            ) from None
        with cancel.deadline(self.deadline), suppress(cancel.OverdueError):
            # This is for `requests`, and must come before the question's reader can remove it.
            record_if_possible(desk.core, self._recipient)
        warn_if_unattended(self.question)

    def _post(self) -> "_Desk":
        self._obstacle = "a file of its team was locked or in mid-write"
        with mail_settings(self._where) as settings:
            recipient, *others = lookup.find_recipients(
                settings.roots, self.address, self._name, self._team
            )
        if others or (self.address.is_glob and str(recipient) != str(self.address)):
            raise UsageError(f"ask one member, not {str(self.address)!r}")
        seat = lookup.seat_of(settings.roots, self._name, self._team, recipient)
        source = self._draft(settings).source_for(recipient, seat)
        warn_if_mistyped(seat, self._team, settings)
        self._recipient, self.question = recipient, event_for(recipient, source)
        self.mine, self._state_dir = _own_inbox(seat, settings), settings.state_dir
        self._obstacle = "the journal was locked, or the asker's inbox was in mid-write"
        self._desk = desk = _Desk.join(for_waiting(with_poll(settings, self._poll)), self)
        desk.watch(self.mine)
        if seat.team != recipient.team:  # release 0.2 would answer in the recipient's own team
            desk.watch(recipient._replace(member=seat.member))
        with one_at_a_time(desk.core, recipient):  # so that questions are numbered as they are sent
            desk.expect(self)
            self._obstacle = f"{recipient.path} was locked or in mid-write"
            post(recipient, source, settings)
        return desk

    def failure(self, cause: str | None = None) -> Exception:
        outcome = f": {cause}" if cause else f" in {self._timeout:g} s"
        if not cause and (far := why_no_answer(self._recipient, self.mine, self._state_dir)):
            outcome += f": {far}"
        return self.error or TimedOutError(
            f"no answer from {self.question.address}{outcome};"
            f" `inboxd why {self.question.id}` says what became of the question"
        )

    def collect(self) -> Event:
        if not (self._desk and (answer := self.answer)):
            raise self.failure()
        cancel.defer()
        with (
            cancel.deadline(max(self.deadline, time.monotonic() + _LEAST_PATIENCE)),
            suppress(FileError, cancel.OverdueError),  # the answer matters more than its flag
        ):
            if not answer.is_guess and not would_steal(
                Selection(mark_read=True), answer.message.inbox
            ):
                self._desk.consume(self, answer)
        self.leave()()
        return answer.event

    def leave(self) -> Callable[[], None]:
        """It does not block, but returns what waits for the desk to close, if that is due."""
        desk, self._desk = self._desk, None
        return desk.leave(self) if desk else _nothing


def _own_inbox(seat: Inbox, settings: Settings) -> Inbox:
    try:
        mine = Aliases(settings.roots).name_of(lookup.find_member(*seat))
    except NotFoundError:
        mine = seat._replace(member=require_our_name(seat.member))
    inbox_file.create(mine, settings.limits)
    return mine


class _Desk:
    """Watches for the answers to a process's questions. Any thread may call its methods.

    Its own thread turns the core, and closes that when the last asker has left.
    """

    _lock: ClassVar = threading.Lock()  # for the open desks, and for the askers of each
    _open: ClassVar[dict[Settings, "_Desk"]] = {}

    @classmethod
    def join(cls, settings: Settings, asking: _Asking) -> "_Desk":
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
        self._askers: set[_Asking] = set()
        self._waiting: dict[int, _Asking] = {}  # those with no answer yet, by question
        self._to_withdraw: list[int] = []
        self._first_askers: dict[str, str] = {}  # in each team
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

    def expect(self, asking: _Asking) -> None:
        inbox_file.load_settled(
            asking.mine, self._settings.limits
        )  # any wait for that holds up no other
        with self._numbering:
            self._follow_the_journal()
            self._withdraw(self.core.journal)  # or a question that is over could take our answer
            number = self._add(asking)
            with self._lock:
                asking.number, self._waiting[number] = number, asking
        self._has_work.set()

    def _add(self, asking: _Asking) -> int:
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

    def consume(self, asking: _Asking, answer: Answer) -> None:
        """Under a new journal the answer's row is another message's, so it is left unread."""
        if asking.number and self.core.journal.generation == self._generation:
            self.core.consume([answer.message], "ask")

    def leave(self, asking: _Asking) -> Callable[[], None]:
        with self._lock:
            self._askers.remove(asking)
            was_waiting = self._waiting.pop(asking.number, None)
            self._to_withdraw += [asking.number] * bool(asking.number)
            if is_last := not self._askers:
                del self._open[self._settings]
                self._has_work.set()
        if was_waiting or is_last:
            self.core.wake()
        return self._thread.join if is_last else _nothing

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

    def _unanswered(self) -> dict[int, _Asking]:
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

    def _end(self, number: int, result: Answer | Exception) -> None:
        with self._lock:
            asking = self._waiting.pop(number, None)
        if asking:
            if isinstance(result, Answer):
                asking.answer = result
            else:
                asking.error = result
            asking.wake()


os.register_at_fork(after_in_child=_Desk.forget_all)
