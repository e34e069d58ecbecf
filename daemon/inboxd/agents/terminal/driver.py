"""The courier's input and output: the member's mail, the hooks' calls, the transcript, the clock.

What to hand over and when to wake the agent is decided in courier.py.
"""

import json
import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

import anyio

from inboxd import Event, FileError, Listener, Reporter, Settings
from inboxd.agents.calls import Call, Caller, Json
from inboxd.agents.clients.base import Client
from inboxd.agents.member_row import MemberRow, explain
from inboxd.agents.parcels import annex_for, line_for, remove_files
from inboxd.agents.terminal.courier import Courier, Decision, Moment, RowKind
from inboxd.agents.terminal.dialogs import Dialogs
from inboxd.agents.terminal.duties import Duties
from inboxd.agents.terminal.folder import SessionFolder
from inboxd.agents.terminal.ledger import MOST_TRIES
from inboxd.agents.terminal.waking import Waker
from inboxd.api.desk import answers_left_to
from inboxd.journal.bulletins import MemberState
from inboxd.runtime import log
from inboxd.runtime.processes import has_a_screen_open, terminal_of
from inboxd.runtime.threads import Bell, from_any_thread, in_thread
from inboxd.values.event import awaits_an_answer

_LOOK_EVERY = 0.2  # at the transcript, while a turn runs or mail lacks its proof
_CHECK_EVERY = 2.0  # that the hooks can reach us, and that no mail is stalled
_JOURNAL_PATIENCE = 3.0  # a hook waits for 5 s
_PROOF_PATIENCE = 1.0
_MOST_LINES = 50  # for the person, at one time
_DRAWN_WITHIN = 12.0  # Linux renews the time of a terminal's last output only every 8 s


class Transcript:
    """Follows the file in which an agent records its session, one JSON object to a line."""

    def __init__(self, path: str) -> None:
        self.path, self._offset = path, 0
        with suppress(OSError):  # a resumed session's earlier rows say nothing about our mail
            self._offset = os.path.getsize(path)

    @property
    def exists(self) -> bool:
        return os.path.exists(self.path)

    def start_over(self) -> bool:
        """Returns whether the agent has rewritten the file, which is then read from its start."""
        with suppress(OSError):
            if os.path.getsize(self.path) < self._offset:
                self._offset = 0
                return True
        return False

    def new_rows(self) -> Iterator[tuple[str, Json]]:
        """Each row that has been finished since the last call, as it is written and as parsed."""
        with suppress(OSError), open(self.path, "rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                text = line.decode(errors="replace")
                with suppress(ValueError, RecursionError):
                    if isinstance(row := json.loads(text), dict):
                        yield text, row


class Driver:
    """Tells a courier what happens, and does what it decides. Each `keep_` method is one task."""

    def __init__(
        self, me: str, courier: Courier, inbox: Listener, client: Client, waker: Waker,
        reporter: Reporter, settings: Settings, folder: SessionFolder, dialogs: Dialogs,
    ) -> None:  # fmt: skip
        self._me, self._settings, self._folder = me, settings, folder
        self._row = MemberRow(me, client.name, client.title, reporter, os.getcwd())
        self._dialogs = dialogs
        self._branch_found_at = -1.0  # the value of `_last_at_work` when we last asked git
        self._slowed: set[str] = set()  # the held mail that the journal knows to be slowed
        self._courier, self._inbox, self._client, self._waker = courier, inbox, client, waker
        self._duties = Duties(me, courier, settings)
        self._changed = Bell()  # rung when `update` has something to do
        self._transcript: Transcript | None = None
        self._last_at_work = 0.0  # by the wall clock, to compare with the agent's own times
        self._shown_busy: bool | None = None  # what `status` was last told
        self._notes: dict[str, tuple[Event, str]] = {}  # for `why`, and not yet in the journal
        self._outage: str | None = None  # why the hooks cannot call us

    async def stage(self, events: list[Event]) -> None:
        # After its file is replaced, the journal gives us mail that we hold already. That mail
        # is not staged twice, and the earlier claim on it, which is void, is released.
        courier = self._courier
        held = {*courier.ledger.events, *(event.id for event in courier.chatter.held)}
        new = [event for event in events if event.id not in held]
        annexes = {each.id: await annex_for(each, self._settings) for each in new}
        for event in new:
            courier.stage(event, time.monotonic(), annexes[event.id])
        if again := [event for event in events if event.id in held]:
            self._shown_busy = None  # so that the new journal is told too
            await self._inbox.release(*again)
        self._note_waiting(events)
        if slowed := [each for each in courier.chatter.held if each.id not in self._slowed]:
            log.warning("chatter_slowed", member=self._me, id=slowed[0].id)
            await self._inbox.slow(*slowed)
            self._slowed.update(event.id for event in slowed)

    async def keep_staging(self) -> None:
        answers = SimpleQueue[Event]()
        take_one = from_any_thread(lambda: self._courier.on_answer_returned(answers.get()))

        def on_answer(answer: Event) -> None:
            answers.put(answer)
            take_one()

        with answers_left_to(self._me, on_answer):
            async for batch in self._inbox.batches():
                await self.stage(batch)

    def note_call(self, call: Call) -> None:
        self._read_transcript()  # the client may need the latest rows to understand the call
        self._dialogs.note_call(call)
        self._changed.ring()

    def catch_up_with(self, call: Call) -> None:
        """Learn from a call that was made before this courier ran."""
        self._client.moment_of(call)
        self._waker.agent_has_called()
        self._courier.has_heard_a_hook |= not call.input.get("is_the_hosts")
        self._switch_transcript(self._client.transcript_of(call))

    async def answer_hook(self, moment: Moment, call: Call, caller: Caller) -> None:
        courier = self._courier
        await self._drop_withdrawn()
        if moment in (Moment.END, Moment.IDLE):
            await self._duties.on_turn_end(
                self._client.last_words_at(call),
                is_cut_short=bool(call.input.get("is_cut_short")),
            )
        is_on_screen = await self._is_on_screen(moment, call)
        self._read_transcript()
        self._switch_transcript(self._client.transcript_of(call))
        if moment is Moment.BEFORE_TOOL:
            await self._wait_for_late_proof()
        if moment in (Moment.PROMPT, Moment.BEFORE_TOOL, Moment.TOOL, Moment.END):
            self._last_at_work = time.time()
        if moment is Moment.PROMPT and isinstance(folder := call.input.get("cwd"), str):
            self._row.folder = folder
        key = {Moment.PROOF: "text", Moment.BEFORE_TOOL: "tool_name"}.get(moment, "prompt")
        decision = courier.on_hook(
            moment, time.monotonic(), self._waker.reach, str(call.input.get(key)),
            is_on_screen=is_on_screen,
        )  # fmt: skip
        self._record(decision := await self._begin(decision, moment))
        self._changed.ring()
        answer = {} if decision.text is None else self._client.answer(call, decision.text)
        if moment is Moment.BEFORE_TOOL and not answer:
            answer = self._client.approval_of(call)
        if lines := courier.take_lines(moment, decision):
            more = [f"And {len(lines) - _MOST_LINES} more."] * (len(lines) > _MOST_LINES)
            answer["systemMessage"] = "\n".join([*lines[:_MOST_LINES], *more])
        if moment in (Moment.END, Moment.IDLE) and not answer:
            await self.update()  # the agent may end its MCP server, and so us, right after this
            with anyio.move_on_after(min(courier.transcript_lag, _PROOF_PATIENCE)):
                while courier.is_one_shot and courier.ledger.out:
                    await anyio.sleep(0.05)
                    with anyio.CancelScope(shield=True):
                        await self.update()
        if answer and not await caller.tell(json.dumps(answer)):
            courier.on_hook_failed(decision)

    async def _wait_for_late_proof(self) -> None:
        """A tool is refused until urgent mail has its proof, which an agent may write late."""
        with anyio.move_on_after(min(self._courier.transcript_lag, _PROOF_PATIENCE)):
            while self._courier.ledger.has_urgent_behind_calls:
                await anyio.sleep(0.05)
                self._read_transcript()

    async def _is_on_screen(self, moment: Moment, call: Call) -> bool:
        """Asking the agent takes time, so it is asked only if there is something to give it."""
        courier = self._courier
        to_give = {
            Moment.BEFORE_TOOL: courier.ledger.has_urgent,
            Moment.TOOL: courier.ledger.staged,
            Moment.END: courier.ledger.staged or courier.questions,
        }
        if not to_give.get(moment):
            return moment not in to_give
        return await in_thread(partial(self._client.is_on_screen, call))

    async def _begin(self, decision: Decision, moment: Moment) -> Decision:
        """Have the journal count the mail as had, or else leave out what was unsent just now."""
        deadline = time.monotonic() + _JOURNAL_PATIENCE
        while decision.handover:
            events = {part.event.id: part.event for part in decision.handover.parcel.parts}
            try:
                begun = {event.id for event in await self._inbox.begin(*events.values())}
            except FileError:
                if time.monotonic() > deadline:
                    return self._courier.put_off(decision, moment, time.monotonic())
                await anyio.sleep(0.1)
                continue
            if not (gone := [event for event in events.values() if event.id not in begun]):
                break
            remove_files(gone, self._settings)
            decision = self._courier.without(decision, gone, moment)
            await self._count_as_unseen(events.values())
        self._courier.on_given(decision)
        return decision

    async def _count_as_unseen(self, begun: Iterable[Event]) -> None:
        """Mail that was begun and has gone back to wait can be unsent again, and expires."""
        if unseen := self._courier.ledger.never_handed_over(begun):
            await self._inbox._count_as_unseen(*unseen)

    async def keep_waking(self) -> None:
        courier, waker = self._courier, self._waker
        while True:
            if self._wake_at <= time.monotonic():
                await self._check_hooks_can_call()
                await self._drop_withdrawn()
            if (due := self._wake_at) > (now := time.monotonic()):
                await waker.bell.wait(due - now)
                continue
            decision = await self._begin(courier.begin_wake(now), Moment.IDLE)
            self._record(decision, is_wake=True)
            title = next((line_for(part.event) for part in courier.ledger.staged), None)
            if decision.text and await waker.wake(decision.text, title):
                courier.on_wake_sent()
            else:
                courier.on_wake_failed(decision, time.monotonic())
                if decision.handover:
                    await self._count_as_unseen(p.event for p in decision.handover.parcel.parts)

    @property
    def _wake_at(self) -> float:
        """A wake that no hook can follow would give the model an empty turn."""
        return math.inf if self._outage else self._courier.wake_at(self._waker.reach)

    async def _check_hooks_can_call(self) -> None:
        try:
            was_mended = await self._folder.mend()
        except FileError as error:
            self._outage = f"{self._client.title} cannot reach inboxd: {error}"
            return
        if (was_mended or self._outage) and self._courier.phase.is_busy:
            self._read_transcript()
            self._courier.on_idle(time.monotonic())  # the call that ended the turn may be lost
        self._outage = None

    async def _drop_withdrawn(self) -> None:
        courier = self._courier
        if courier.ledger.staged or courier.ledger.out or courier.chatter.held:
            gone = await self._inbox.withdrawn()
            slowed = [event for event in courier.chatter.held if event in gone]
            remove_files([*courier.ledger.never_handed_over(gone), *slowed], self._settings)
            courier.withdraw(gone)

    async def keep_checking(self) -> None:
        """Find what blocks the member, and have `status`, `doctor` and `why` show it."""
        courier, row, waker, dialogs = self._courier, self._row, self._waker, self._dialogs
        await dialogs.look()  # one may have opened under an earlier host
        while True:
            await self._check_hooks_can_call()
            await self._drop_withdrawn()
            await self._end_waits()
            if courier.phase.is_busy or dialogs.open or courier.ledger.staged:
                await dialogs.look()
            if courier.phase.is_busy:
                is_at_work = bool(dialogs.open) or await in_thread(self._is_at_work)
                courier.on_look(time.monotonic(), is_at_work=is_at_work)
                self._changed.ring()
            stall = courier.stall(time.monotonic(), waker.reach, waker.has_agent_called)
            if dialogs.open:  # an open dialog or menu is why it takes no mail
                stall = None
            cause = self._outage or (stall and explain(stall, self._client, waker.obstacle))
            if cause != row.stalled_by:
                row.stalled_by, ledger = cause, courier.ledger
                waiting = ledger.events.values() if cause else (p.event for p in ledger.staged)
                self._note_waiting(waiting)
            if self._branch_found_at != self._last_at_work:
                self._branch_found_at = self._last_at_work
                await row.find_branch()
            self._show_row()
            waker.bell.ring()
            if not dialogs.open:
                await self._duties.check(is_cut_off=bool(cause) or courier.ledger.is_refused)
            await anyio.sleep(_CHECK_EVERY)

    def _is_at_work(self) -> bool:
        """By its own word, or else by its screen, on which a clock runs for as long as it works.

        With neither, as in a one-shot run, there is only the word of its hooks. Runs in a thread.
        """
        if (is_at_work := self._client.is_at_work()) is not None:
            return is_at_work
        if not self._courier.is_one_shot and has_a_screen_open(agent := self._folder.agent_pid):
            with suppress(OSError):
                return time.time() < os.stat(terminal_of(agent) or "").st_mtime + _DRAWN_WITHIN
        return True

    @property
    def state(self) -> MemberState:
        """For those who do not have our journal."""
        return replace(self._row.shown, state="busy" if self._courier.phase.is_busy else "idle")

    def _show_row(self) -> None:
        self._row.show(dialog=self._dialogs.detail, is_refused=self._courier.ledger.is_refused)

    async def _end_waits(self) -> None:
        """Stage the slowed mail whose time is up, or that `inboxd retry` has freed."""
        chatter = self._courier.chatter
        if marked := [event for event in chatter.held if event.id in self._slowed]:
            with suppress(FileError):
                still = {event.id for event in await self._inbox.slowed()}
                chatter.end_wait(event for event in marked if event.id not in still)
        self._courier.end_waits(time.monotonic())
        freed = self._slowed - {event.id for event in chatter.held}
        self._slowed -= freed
        self._note_waiting(p.event for p in self._courier.ledger.staged if p.event.id in freed)

    async def keep_updating(self) -> None:
        courier = self._courier
        while True:
            await self.update()
            self._waker.bell.ring()
            must_look = courier.phase.is_busy or courier.ledger.out
            await self._changed.wait(_LOOK_EVERY if must_look else math.inf)

    async def update(self, *, agent_has_exited: bool = False) -> None:
        """Look for proof and for the end of the turn, and tell the journal what has changed."""
        courier, client = self._courier, self._client
        self._read_transcript()
        if courier.phase.is_busy and client.is_idle_since(self._last_at_work):
            courier.on_idle(time.monotonic())
        has_transcript = bool(self._transcript and self._transcript.exists)
        courier.ledger.judge(
            math.inf if agent_has_exited else time.monotonic(),
            can_be_proved=has_transcript or Moment.PROOF in client.moments.values(),
        )
        if self._shown_busy and not courier.phase.is_busy:
            self._dialogs.note_turn_end()
        self._show_row()
        await self._write_news()

    async def _write_news(self) -> None:
        news, title = self._courier.ledger.take_news(), self._client.title
        if news.had:
            await self._inbox.ack(*news.had)
        if news.undeliverable:
            reason = f"{title} was given it {MOST_TRIES} times, and never passed it to the model"
            await self._inbox.reject(*news.undeliverable, reason=reason)
        if news.restaged:
            self._note_waiting(news.restaged, is_again=True)
        notes, self._notes = self._notes.values(), {}
        for note in {note for _, note in notes}:
            await self._inbox.report(*(event for event, its in notes if its == note), note=note)
        if self._shown_busy != (is_busy := self._courier.phase.is_busy):
            self._shown_busy = is_busy
            await self._inbox.set_busy(is_busy)

    def _record(self, decision: Decision, *, is_wake: bool = False) -> None:
        """Call this before the agent gets the text, so that its answers join the right thread."""
        if decision.handover:
            events = [part.event for part in decision.handover.parcel.parts]
            self._duties.note_given(events)
            self._inbox.follow(*sorted(events, key=awaits_an_answer))  # the last gives the thread
            title = self._client.title
            # While mail is stalled, a wake is likely to fail again, so `why` keeps saying so.
            if not (self._row.stalled_by and is_wake):
                self._note(events, f"{title} has it, and the model has not yet been seen to get it")
        elif decision.leaves_thread:
            self._inbox.follow()

    def _note_waiting(self, events: Iterable[Event], *, is_again: bool = False) -> None:
        if self._row.stalled_by:
            self._note(events, f"it is stalled: {self._row.stalled_by}")
        elif is_again:
            self._note(
                events, f"it did not reach the model, and will go to {self._client.title} again"
            )
        else:
            self._note(events, f"it waits to be handed to {self._client.title}")

    def _note(self, events: Iterable[Event], note: str) -> None:
        slowed = {event.id for event in self._courier.chatter.held}  # these keep their own note
        self._notes.update((each.id, (each, note)) for each in events if each.id not in slowed)
        self._changed.ring()

    def _read_transcript(self) -> None:
        if not self._transcript:
            return
        if is_again := self._transcript.start_over():  # or its old answers would prove new mail
            self._courier.on_row(self._client.kind_of_a_rewrite, "", time.monotonic())
        for text, row in self._transcript.new_rows():
            try:
                kind = self._client.kind_of(row)
            except (LookupError, TypeError, AttributeError):  # we do not know this row's shape
                continue
            if kind and (not is_again or kind in (RowKind.INPUT, RowKind.OUTPUT)):
                self._courier.on_row(kind, text, time.monotonic())

    def _switch_transcript(self, path: object) -> None:
        if path and isinstance(path, str) and path != (self._transcript and self._transcript.path):
            self._transcript = Transcript(path)
            self._courier.on_new_session()
