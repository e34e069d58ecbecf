"""Asking: send a question, and wait for its answer at the process's `Desk`.

An async caller of `aask` holds no thread while it waits.
"""

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Unpack

from inboxd.api import calls
from inboxd.api.desk import Desk, Question
from inboxd.api.oneshot import for_waiting
from inboxd.api.send import (
    AskOptions,
    Draft,
    warn_if_unattended,
)
from inboxd.api.unsend import TooLateError, unsend
from inboxd.health.members import why_no_answer
from inboxd.mailbox import inbox as inbox_file, lookup, receipts
from inboxd.mailbox.aliases import Aliases
from inboxd.mailbox.sending import event_for, post
from inboxd.mailbox.settings import Settings, with_poll
from inboxd.runtime import cancel
from inboxd.values import options
from inboxd.values.address import Inbox, require_our_name
from inboxd.values.errors import (
    FileError,
    InboxdError,
    NotFoundError,
    RefusedError,
    TimedOutError,
    UsageError,
)
from inboxd.values.event import ASK, PRIORITY, QUIET, Event, inbox_of
from inboxd.values.steering import for_steering
from inboxd.values.times import parse_duration

_LEAST_PATIENCE = 0.5  # for sending, and for the answer's flag, however short the timeout is


class SeveralAskedError(UsageError):
    """`ask` was given a glob. Nothing was sent."""


class StillOpenError(TimedOutError):
    """The wait has ended, and the answer may still come."""


class PartlyAnsweredError(TimedOutError):
    """Some members did not answer `ask_all`. `unanswered` has the cause for each address."""

    def __init__(self, answers: list[Event], unanswered: dict[str, str]) -> None:
        causes = "; ".join(f"{address} ({cause})" for address, cause in unanswered.items())
        super().__init__(f"no answer from {causes}")
        self.answers, self.unanswered = answers, unanswered

    def __reduce__(self) -> tuple[object, ...]:
        """A process pool pickles it, and would otherwise rebuild it from its text alone."""
        return type(self), (self.answers, self.unanswered)


_ARGUMENTS = {
    "text": "The question. A request, sent with `type`, is answered only by a verdict.",
    "timeout": "Seconds for all of it, the sending included, or None for ever.",
    "poll": calls.POLL,
}


@calls.explained(
    address=calls.ADDRESS,
    **_ARGUMENTS,
    give_way="Stop waiting when the asker has a question or urgent mail that it has not had yet.",
)
def ask(
    address: str, text: str | None = None, *, timeout: float | None = 60, poll: float | None = None,
    give_way: bool = False, **given: Unpack[AskOptions],
) -> Event:  # fmt: skip
    """Send a question and return its answer.

    The answer is the message that names the question, which is marked read; or else that member's
    next plain message that answers nothing else, which is not. Raises TimedOutError if none comes.
    It does so at once if the member has left, or the question has expired, was unsent, or is dead
    with no other consumer there to take it.
    """
    asking = _Asking(address, text, timeout, poll, given, gives_way=give_way)
    asking.wait()
    return asking.only_answer()


async def _aask(
    address: str, text: str | None = None, *, timeout: float | None = 60, poll: float | None = None,
    give_way: bool = False, **given: Unpack[AskOptions],
) -> Event:  # fmt: skip
    """The steps of `_Asking.wait`, with no thread held between them."""
    import anyio  # synchronous callers are spared it

    from inboxd.runtime.threads import from_any_thread, in_thread, in_turn

    asking, woken = _Asking(address, text, timeout, poll, given, gives_way=give_way), anyio.Event()
    try:
        # Questions to one inbox go one at a time anyway, and a thread each would only spin.
        send = partial(asking.send, from_any_thread(woken.set))
        await in_turn(("send", str(address)), send, asking.send_by)
        with anyio.move_on_after(asking.deadline - time.monotonic()):
            await woken.wait()
        if (question := asking.open[0]).answer:
            await in_turn(("collect", question.mine), asking.collect, asking.deadline)
        return asking.only_answer()
    except BaseException:
        if wait_for_the_desk := asking.leave():
            with anyio.CancelScope(shield=True):
                await in_thread(wait_for_the_desk)
        raise


aask = calls.twin(ask, _aask)


@calls.explained(
    address="A glob, such as `worker-*@demo`. The sender is left out.",
    **_ARGUMENTS,
    on_answer="Is called with each answer as it comes.",
)
def ask_all(
    address: str, text: str | None = None, *, timeout: float | None = 60, poll: float | None = None,
    on_answer: Callable[[Event], object] | None = None, **given: Unpack[AskOptions],
) -> list[Event]:  # fmt: skip
    """Ask each member, and return their answers in the order that they came.

    If some do not answer, it unsends their questions and raises PartlyAnsweredError.
    """
    asking = _Asking(address, text, timeout, poll, given, asks_several=True)
    asking.wait(on_answer)
    if causes := asking.unasked | _unsend_unanswered(asking.open, asking.settings):
        raise PartlyAnsweredError(asking.answers, causes)
    return asking.answers


aask_all = calls.twin(ask_all)


def _unsend_unanswered(rest: Sequence[Question], settings: Settings) -> dict[str, str]:
    """Returns how each member's question stands."""
    try:
        results = unsend(*(each.event for each in rest), config=settings) if rest else []
    except TooLateError as error:
        results = error.results
    except InboxdError as error:
        return {each.event.address: f"could not unsend the question: {error}" for each in rest}
    fates = {
        each.id: f"{each.id} is unsent" if each.unsent else f"it has had {each.id}, and may answer"
        for each in results
    }
    return {
        each.event.address: ", and ".join(filter(None, (each.cause, fates[each.event.id])))
        for each in rest
    }


class _Asking:
    """One call's questions. Its steps may run in different threads, one after the other."""

    def __init__(
        self, address: str, text: str | None, timeout: object, poll: object, given: AskOptions, *,
        gives_way: bool = False, asks_several: bool = False,
    ) -> None:  # fmt: skip
        if for_steering(given)[PRIORITY] == QUIET:
            raise UsageError("a question cannot be quiet, since its asker waits")
        self._timeout = options.parse_option("timeout", timeout, parse_duration, default=math.inf)
        self.deadline = (now := time.monotonic()) + self._timeout
        self.send_by = now + max(self._timeout, _LEAST_PATIENCE)
        self._draft = partial(Draft, address, {"text": text, ASK: True}, given, AskOptions)
        self._address, self._poll = address, poll
        self._gives_way, self._asks_several = gives_way, asks_several
        self._desk: Desk | None = None
        self.open: list[Question] = []  # those whose answers have not been collected
        self.answers: list[Event] = []
        self.unasked: dict[str, str] = {}  # the cause, by address

    def wait(self, on_answer: Callable[[Event], object] | None = None) -> None:
        """Send, and collect answers until each question has ended or the time is up."""
        woken, is_over = threading.Event(), False
        try:
            self.send(woken.set)
            while not is_over:
                cancel.wait(woken, self.deadline - time.monotonic() if self.open else 0)
                woken.clear()
                is_over = time.monotonic() >= self.deadline or all(q.has_ended for q in self.open)
                for answer in self.collect():
                    if on_answer:
                        on_answer(answer)
        finally:
            if wait_for_the_desk := self.leave():
                wait_for_the_desk()

    def send(self, wake: Callable[[], None]) -> None:
        """`wake` is called, in any thread, whenever a question ends."""
        self._obstacle = "other questions to it were still being sent"
        with self._in_time():
            cancel.before_waiting()
            self._obstacle = "a file of its team was locked or in mid-write"
            draft = self._draft()
        is_several = list(map(str, draft.recipients)) != [given := str(draft.address)]
        if is_several and draft.address.is_glob and not self._asks_several:
            raise SeveralAskedError(f"ask one member, not {given!r}; ask_all asks several")
        self.settings = draft.settings
        self._desk = desk = Desk.join(for_waiting(with_poll(self.settings, self._poll)))
        for recipient in draft.recipients:
            try:
                with self._in_time():
                    if self.open or self.unasked:
                        cancel.before_waiting()
                    question = self._post(desk, draft, recipient, wake)
            except (FileError, RefusedError, TimedOutError) as error:
                if not self._asks_several:
                    raise
                self.unasked[str(recipient)] = f"not asked: {error}"
                continue
            with cancel.deadline(self.deadline), suppress(cancel.OverdueError):
                desk.record(question)
            warn_if_unattended(question.event, self.settings.state_dir)

    @contextmanager
    def _in_time(self) -> Iterator[None]:
        try:
            with cancel.deadline(self.send_by):
                yield
        except cancel.OverdueError:
            raise TimedOutError(
                f"the question to {self._address} was not sent in {self._timeout:g} s:"
                f" {self._obstacle}; `inboxd doctor` may say more"
            ) from None

    def _post(
        self, desk: Desk, draft: Draft, recipient: Inbox, wake: Callable[[], None]
    ) -> Question:
        source = draft.source_for(recipient, name := str(uuid.uuid4()))
        mine = _own_inbox(draft.return_inbox(recipient), self.settings)
        question = Question(name, event_for(recipient, source), mine, self._gives_way, wake)
        try:
            self._obstacle = "the journal was locked, or the asker's inbox was in mid-write"
            desk.expect(question)
            self._obstacle = f"{recipient.path} was locked or in mid-write"
            post(recipient, source, self.settings)
        except BaseException:
            desk.forget([question])
            raise
        question.is_sent = True
        self.open.append(question)
        return question

    def collect(self) -> list[Event]:
        """Take the answers that have come, and mark read those that name their questions."""
        answered = {each: each.answer for each in self.open if each.answer}
        if not (self._desk and answered):
            return []
        cancel.defer()
        with (
            cancel.deadline(max(self.deadline, time.monotonic() + _LEAST_PATIENCE)),
            suppress(FileError, cancel.OverdueError),  # an answer matters more than its flag
        ):
            self._desk.consume(answered)
        self._desk.forget(answered)
        self.open = [each for each in self.open if each not in answered]
        events = [each.event for each in sorted(answered.values(), key=lambda a: a.message.seq)]
        self.answers += events
        receipts.carry_on_from(events[-1])
        if not self.open and (wait_for_the_desk := self.leave()):
            wait_for_the_desk()
        return events

    def only_answer(self) -> Event:
        if self.answers:
            return self.answers[0]
        (question,) = self.open
        outcome = f": {question.cause}" if question.cause else f" in {self._timeout:g} s"
        asked, state_dir = inbox_of(question.event), self.settings.state_dir
        if not question.cause and (far := why_no_answer(asked, question.mine, state_dir)):
            outcome += f": {far}"
        kind = TimedOutError if question.cause and not question.has_given_way else StillOpenError
        raise question.error or kind(
            f"no answer from {asked}{outcome};"
            f" `inboxd why {question.event.id}` says what became of the question"
        )

    def leave(self) -> Callable[[], None] | None:
        """This never blocks. If it closes the desk, it returns a function that waits for that."""
        desk, self._desk = self._desk, None
        return desk.leave(self.open) if desk else None


def _own_inbox(return_inbox: Inbox, settings: Settings) -> Inbox:
    try:
        mine = Aliases(settings.roots).name_of(lookup.find_member(*return_inbox))
    except NotFoundError:
        mine = return_inbox._replace(member=require_our_name(return_inbox.member))
    inbox_file.create(mine, settings.limits)
    return mine
