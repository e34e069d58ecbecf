"""The courier's input and output: the member's mail, the hooks' calls, the transcript, the clock.

What to hand over and when to wake the agent is decided in courier.py.
"""

import json
import math
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import ByteStream

from inboxd import Event, FileError, Listener, Reporter
from inboxd.agents.approvals import Approvals
from inboxd.agents.calls import GONE, Call, Caller, Json
from inboxd.agents.clients.arguments import arguments_of_process
from inboxd.agents.clients.base import Client
from inboxd.agents.courier import Courier, Decision, Moment, StallReason
from inboxd.agents.ledger import MOST_TRIES
from inboxd.agents.waking import Waker
from inboxd.runtime import log
from inboxd.runtime.log import safe_cause
from inboxd.runtime.threads import Bell, in_thread

_LOOK_EVERY = 0.2  # at the transcript, while a turn runs or mail lacks its receipt
_CHECK_EVERY = 2.0  # that the hooks can reach us, and that no mail is stalled
_CAUSES = {
    StallReason.NO_HOOKS: (
        "{title} has run none of inboxd's hooks; give it a prompt, and if that brings no mail, see"
        " whether a flag, a setting or a wrapper script turns hooks off"
    ),
    StallReason.OUT_OF_REACH: "{title} is idle and cannot be woken here; give it a prompt",
    StallReason.WAKE_NOT_SENT: "{title} cannot be woken, since {obstacle}; give it a prompt",
    StallReason.WAKE_IGNORED: "{title} starts no turn when it is woken{refusal}; give it a prompt",
    StallReason.CUT_SHORT: (
        f"{MOST_TRIES} turns of {{title}} in a row were interrupted or failed; give it a prompt"
    ),
}


class Transcript:
    """Follows the file in which an agent records its session, one JSON object to a line."""

    def __init__(self, path: str) -> None:
        self.path, self._offset = path, 0
        with suppress(OSError):  # a resumed session's earlier rows say nothing about our mail
            self._offset = os.path.getsize(path)

    @property
    def exists(self) -> bool:
        return os.path.exists(self.path)

    def new_rows(self) -> Iterator[tuple[str, Json]]:
        """Each row that has been finished since the last call, as it is written and as parsed."""
        with suppress(OSError), open(self.path, "rb") as file:
            if os.fstat(file.fileno()).st_size < self._offset:  # the agent has rewritten the file
                self._offset = 0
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
        reporter: Reporter, mend: Callable[[], Awaitable[bool]],
    ) -> None:  # fmt: skip
        """`mend` puts back what the hooks need to call us, and says whether any of it had gone."""
        self._me, self._reporter, self._mend = me, reporter, mend
        self._courier, self._inbox, self._client, self._waker = courier, inbox, client, waker
        self._changed = Bell()  # rung when `update` has something to do
        self._transcript: Transcript | None = None
        self._last_at_work = 0.0  # by the wall clock, to compare with the agent's own times
        self._shown_busy: bool | None = None  # what `status` was last told
        self._notes: dict[str, tuple[Event, str]] = {}  # for `why`, and not yet in the journal
        self._outage: str | None = None  # why the hooks cannot call us
        self._stalled_by: str | None = None

    async def stage(self, events: list[Event]) -> None:
        # A journal that was replaced gives us our mail again, and the earlier claims are void.
        held = self._courier.ledger.events
        self._courier.ledger.stage(event for event in events if event.id not in held)
        if again := [event for event in events if event.id in held]:
            self._shown_busy = None
            await self._inbox.release(*again)
        self._note_waiting(events)

    async def keep_staging(self) -> None:
        async for batch in self._inbox.batches():
            await self.stage(batch)

    async def answer_hook(self, moment: Moment, call: Call, caller: Caller) -> None:
        await self._drop_withdrawn()
        is_on_screen = moment not in (Moment.TOOL, Moment.END) or (
            bool(self._courier.ledger.staged)
            and await in_thread(partial(self._client.is_on_screen, call))
        )
        self._read_transcript()
        self._switch_transcript(call.input.get("transcript_path"))
        if moment in (Moment.PROMPT, Moment.TOOL, Moment.END):
            self._last_at_work = time.time()
        text = str(call.input.get("text" if moment is Moment.RECEIPT else "prompt"))
        decision = self._courier.on_hook(
            moment, time.monotonic(), self._waker.reach, text, is_on_screen=is_on_screen
        )
        self._record(decision)
        self._changed.ring()
        if decision.text is not None:
            answer = json.dumps(self._client.answer(call, decision.text))
            if not await caller.tell(answer):
                self._courier.on_hook_failed(decision)

    async def keep_waking(self) -> None:
        courier, waker = self._courier, self._waker
        while True:
            if self._wake_at <= time.monotonic():
                await self._check_hooks_can_call()
                await self._drop_withdrawn()
            if (due := self._wake_at) > (now := time.monotonic()):
                await waker.bell.wait(due - now)
                continue
            self._record(decision := courier.begin_wake(now), is_wake=True)
            assert decision.text
            if await waker.wake(decision.text):
                courier.on_wake_sent()
            else:
                courier.on_wake_failed(decision, time.monotonic())

    @property
    def _wake_at(self) -> float:
        """A wake that no hook can follow would give the model an empty turn."""
        return math.inf if self._outage else self._courier.wake_at(self._waker.reach)

    async def _check_hooks_can_call(self) -> None:
        try:
            was_mended = await self._mend()
        except FileError as error:
            self._outage = f"{self._client.title} cannot reach its launcher: {error}"
            return
        if (was_mended or self._outage) and self._courier.phase.is_busy:
            self._read_transcript()
            self._courier.on_idle(time.monotonic())  # the call that ended the turn may be lost
        self._outage = None

    async def _drop_withdrawn(self) -> None:
        if self._courier.ledger.staged or self._courier.ledger.out:
            self._courier.ledger.withdraw(await self._inbox.withdrawn())

    async def keep_checking(self) -> None:
        """Find what stalls the mail, and have `status`, `doctor` and `why` show it."""
        while True:
            await self._check_hooks_can_call()
            await self._drop_withdrawn()
            stall = self._courier.stall(time.monotonic(), self._waker.reach)
            cause = self._outage or (self._explain(stall) if stall else None)
            self._reporter.report(self._me, cause and f"mail for {self._me} waits: {cause}")
            if cause != self._stalled_by:
                self._stalled_by = cause
                ledger = self._courier.ledger
                waiting = ledger.events.values() if cause else (p.event for p in ledger.staged)
                self._note_waiting(waiting)
            self._waker.bell.ring()
            await anyio.sleep(_CHECK_EVERY)

    def _explain(self, stall: StallReason) -> str:
        client = self._client
        refusal = client.wake_refusal and f", as {client.wake_refusal}"
        return _CAUSES[stall].format(
            title=client.title, obstacle=self._waker.obstacle, refusal=refusal
        )

    async def keep_updating(self) -> None:
        courier = self._courier
        while True:
            await self.update()
            self._waker.bell.ring()
            must_look = courier.phase.is_busy or courier.ledger.out
            await self._changed.wait(_LOOK_EVERY if must_look else math.inf)

    async def update(self, *, agent_has_exited: bool = False) -> None:
        """Look for receipts and for the end of the turn, and tell the journal what has changed."""
        courier, client = self._courier, self._client
        self._read_transcript()
        if courier.phase.is_busy and client.is_idle_since(self._last_at_work):
            courier.on_idle(time.monotonic())
        has_transcript = bool(self._transcript and self._transcript.exists)
        courier.ledger.judge(
            math.inf if agent_has_exited else time.monotonic(),
            has_receipts=client.traits.reports_receipts or has_transcript,
        )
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
            self._inbox.follow(*events)
            title = self._client.title
            if not (self._stalled_by and is_wake):  # that wake is likely to fail as the last did
                self._note(events, f"{title} has it, and the model has not yet been seen to get it")
        elif decision.leaves_thread:
            self._inbox.follow()

    def _note_waiting(self, events: Iterable[Event], *, is_again: bool = False) -> None:
        if self._stalled_by:
            self._note(events, f"it is stalled: {self._stalled_by}")
        elif is_again:
            self._note(
                events, f"it did not reach the model, and will go to {self._client.title} again"
            )
        else:
            self._note(events, f"it waits to be handed to {self._client.title}")

    def _note(self, events: Iterable[Event], note: str) -> None:
        self._notes.update((event.id, (event, note)) for event in events)
        self._changed.ring()

    def _read_transcript(self) -> None:
        for text, row in self._transcript.new_rows() if self._transcript else ():
            try:
                kind = self._client.kind_of(row)
            except (LookupError, TypeError, AttributeError):  # we do not know this row's shape
                continue
            if kind:
                self._courier.on_row(kind, text, time.monotonic())

    def _switch_transcript(self, path: object) -> None:
        if path and isinstance(path, str) and path != (self._transcript and self._transcript.path):
            self._transcript = Transcript(path)
            self._courier.on_new_session()


class Switchboard:
    """Takes the calls on the socket, and turns away all but those of the member's own agent."""

    def __init__(
        self, client: Client, driver: Driver, waker: Waker, approvals: Approvals | None, *,
        is_headless: bool,
    ) -> None:  # fmt: skip
        self._client, self._driver, self._waker = client, driver, waker
        self._approvals, self._is_headless = approvals, is_headless
        self.agent_pid: int | None = None  # None until a hook has called

    async def serve(self, stream: ByteStream) -> None:
        async with stream:
            try:
                caller = Caller(stream)
                if self._is_from_the_agent(call := await caller.read()):
                    await self._route(call, caller)
            except GONE:
                pass
            except Exception as error:  # the hook then prints nothing, and the turn goes on
                log.error("hook_failed", cause=safe_cause(error))

    def _is_from_the_agent(self, call: Call) -> bool:
        """Teammates and nested runs inherit our hooks, but the agent always calls before they do.

        Some agents restart themselves. So once the first process has gone, the next one that
        starts a session takes its place.
        """
        pid, is_start = self._client.process_of(call), call.name in ("SessionStart", "Monitor")
        is_vacant = self.agent_pid is None or (is_start and not _is_running(self.agent_pid))
        if is_vacant and not self._is_an_errand(pid):
            self.agent_pid = pid
        return pid == self.agent_pid

    def _is_an_errand(self, pid: int) -> bool:
        """Whether it is a one-shot run that a wrapper script makes beside the person's session."""
        if self._is_headless or (args := arguments_of_process(pid)) is None:
            return False
        is_piped_to = os.isatty(0) and Path(f"/proc/{pid}/fd/0").is_fifo()
        return is_piped_to or self._client.is_headless(args)

    async def _route(self, call: Call, caller: Caller) -> None:
        self._waker.agent_has_called()
        if call.name == "Monitor":
            await self._waker.attach(caller)
            return
        if self._approvals:
            self._approvals.close_answered(call)
        if (moment := self._client.moment_of(call)) is Moment.PERMISSION:
            if self._approvals:
                await self._approvals.relay(call, caller)
        elif moment:
            await self._driver.answer_hook(moment, call, caller)


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
