"""The answers that a session owes: which it is to be reminded of, and when one has stalled."""

import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import anyio

import inboxd
from inboxd import Event, InboxdError, Settings
from inboxd.agents.terminal.courier import Courier
from inboxd.api.tasks import owed_by, report_stall
from inboxd.engine.tasks import WENT_IDLE, Verdict
from inboxd.runtime.threads import in_thread
from inboxd.values.protocol import needs_verdict

# With no reminder, as after Esc, its person may be about to tell it to go on.
UNREMINDED_PATIENCE = 20.0
_LOOK_EVERY = 10.0  # while it waits for other tasks, which may end with no mail to it
_JOURNAL_PATIENCE = 3.0  # a hook waits for 5 s


class Duties:
    def __init__(self, me: str, courier: Courier, settings: Settings) -> None:
        self._me, self._courier, self._settings = me, courier, settings
        self._may_owe = True  # an earlier host of this session may have given it tasks
        self._has_looked = False
        self._look_at = 0.0
        self._idle_since: dict[str, float] = {}  # by id, for the tasks that wait for nothing
        self._reminded: set[str] = set()
        self._last_words = ""

    def note_given(self, mail: Iterable[Event]) -> None:
        self._may_owe |= any(each.is_task for each in mail)

    async def _owed(self) -> list[Verdict]:
        owed = await in_thread(partial(owed_by, self._me, self._settings))
        if not self._has_looked:
            self._has_looked = True
            tasks = (each.record.event for each in owed if each.record.event.is_task)
            self._courier.questions |= {each.id: each for each in tasks}
        return owed

    async def on_turn_end(self, last_words: object, *, is_cut_short: bool) -> None:
        """Leave in the courier's `questions` only those that are open.

        An agent that its person has just stopped is reminded of none.
        """
        courier, owed, requests = self._courier, list[Verdict](), list[inboxd.Request]()
        self._look_at, self._idle_since = 0, {}
        words = last_words.strip() if isinstance(last_words, str) else ""
        is_reminded = bool(self._reminded)  # the words before a reminder may be the better answer
        self._last_words = (words or self._last_words * is_reminded) * courier.is_mails_turn
        if not (courier.questions or (self._may_owe and not self._has_looked)):
            return
        with suppress(InboxdError), anyio.move_on_after(_JOURNAL_PATIENCE):
            owed = await self._owed()
            if any(map(needs_verdict, courier.questions.values())):
                requests = await inboxd.arequests(self._me, **self._settings.where)
        still_open = {e.record.event.id for e in owed} | {e.id for e in requests if e.answerable}
        for id_ in courier.questions.keys() - (set() if is_cut_short else still_open):
            del courier.questions[id_]
        # What it has sent back to a task's own sender may be the answer, by the wrong tool.
        courier.deferred = {
            each.record.event.id
            for each in owed
            if any(child.address != each.record.event.sender_address for child in each.waits_for)
        }
        self._reminded |= courier.questions.keys() - courier.deferred

    async def check(self, *, is_cut_off: bool) -> None:
        """Call this often. An agent that `is_cut_off` cannot be woken for the mail that waits."""
        if not (self._may_owe and self._is_idle(is_cut_off)):
            self._idle_since = {}
        elif time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + _LOOK_EVERY
            with suppress(InboxdError):
                await self._tell_of_stalls(is_cut_off)

    def _is_idle(self, is_cut_off: bool) -> bool:
        courier = self._courier
        has_mail = courier.ledger.calls_for_a_turn or courier.chatter.held
        return not courier.phase.is_busy and (is_cut_off or not (has_mail or courier.is_waking))

    async def _tell_of_stalls(self, is_cut_off: bool) -> None:
        courier, now = self._courier, time.monotonic()
        owed = [each for each in await self._owed() if each.record.event.is_task]
        if not self._is_idle(is_cut_off):
            return
        self._reminded &= {each.record.event.id for each in owed}
        self._may_owe = bool(owed or courier.questions)
        idle = {each.record.event.id: each.record for each in owed if not each.waits_for}
        self._idle_since = {id_: self._idle_since.get(id_, now) for id_ in idle}
        for id_, task in idle.items():
            was_reminded = id_ in self._reminded and id_ not in courier.questions
            if was_reminded or now >= self._idle_since[id_] + UNREMINDED_PATIENCE:
                is_refused = courier.ledger.is_refused
                cause = "the API of its agent's model refuses it" if is_refused else WENT_IDLE
                words = self._last_words * was_reminded
                await in_thread(partial(report_stall, task, cause, words, self._settings))
                courier.questions.pop(id_, None)
                self._reminded.discard(id_)
