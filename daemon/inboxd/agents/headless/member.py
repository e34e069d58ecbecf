"""One member with no terminal: its row in `status`, its requests, and its notes to senders."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import anyio

import inboxd
from inboxd import Event, FileError, InboxdError, Settings
from inboxd.agents.approvals import Approvals
from inboxd.agents.calls import Json
from inboxd.agents.chatter import Chatter
from inboxd.agents.clients.base import Program
from inboxd.agents.headless.turn import Turn, is_our_tool, request_for, title_of
from inboxd.agents.member_row import MemberRow
from inboxd.mailbox import sending
from inboxd.runtime import log
from inboxd.runtime.threads import in_thread
from inboxd.values.event import is_erased
from inboxd.values.lineage import HANDLING, Origin
from inboxd.values.outcome import may_be_answered
from inboxd.values.protocol import note_of
from inboxd.values.quotes import Quotes
from inboxd.values.text import one_line

_CUT = "\n\ninboxd: the rest is over max_text_bytes, and was cut off."
_LAST_NOTES_WAIT = 5.0


class HeadlessMember:
    def __init__(
        self,
        row: MemberRow,
        program: Program,
        approver: str | None,
        settings: Callable[[], Settings],
    ) -> None:
        self.row, self._approver, self._settings = row, approver, settings
        self._program = program
        self.chatter = Chatter()
        self.refused_quiet: set[str] = set()  # ids of that which no prompt may have
        self.latest_mail: list[Event] = []  # what the last turn to begin was given
        self.refusals = 0  # by its API, in a row
        self.given: set[str] = set()  # ids of mail whose turn failed, so that it comes again
        self._doing: dict[object, str] = {}  # by each turn's message, or by an agent's background
        self._dialogs = Counter[str]()  # open requests, by the call's title
        self._notes: set[asyncio.Task[None]] = set()  # those that are not sent yet
        self._in_order = asyncio.Lock()

    def note_doing(self, doer: object, doing: str) -> None:
        """An empty `doing` says that it has ended."""
        if self._doing.get(doer, "") != doing:
            self._doing = {key: text for key, text in (self._doing | {doer: doing}).items() if text}
            self.show()

    def note_refused(self, said: str) -> None:
        """The agent's words go in the row, which unlike a delivery's reason is never logged.

        The row is in a file that `unsend --erase` cannot change, so it must not quote mail.
        """
        self.refusals += 1
        self.row.refusal = one_line(Quotes(self.latest_mail).removed_from(said), 300)

    def show(self) -> None:
        calls = ", ".join(self._dialogs)
        dialog = calls and f"it waits for {self._approver} to permit {calls}; see `inboxd requests`"
        doing = "; ".join(self._doing.values())
        self.row.show(dialog=dialog, is_refused=bool(self.refusals), doing=doing)

    def answer_of(self, *paragraphs: str) -> str:
        """One that is too long is cut, since the turn would otherwise be run again and again."""
        text, most = "\n\n".join(filter(None, paragraphs)), self._settings().limits.max_text_bytes
        if len(data := text.encode(errors="replace")) <= most:
            return text
        return (data[: max(0, most - len(_CUT))].decode(errors="ignore") + _CUT)[:most]

    def tell(self, event: Event, *paragraphs: str, is_quiet: bool = False) -> None:
        """Write to the sender in that thread. It is no reply, so it ends no `ask`."""
        if any(paragraphs) and may_be_answered(event):
            self._notes.add(task := asyncio.create_task(self._send(event, paragraphs, is_quiet)))
            task.add_done_callback(self._notes.discard)

    async def _send(self, event: Event, paragraphs: tuple[str, ...], is_quiet: bool) -> None:
        HANDLING.set(Origin.of([event]))
        async with self._in_order:
            while True:
                try:
                    return await in_thread(partial(self._post, event, paragraphs, is_quiet))
                except InboxdError as error:
                    log.warning("note_not_sent", member=event.address, cause=str(error))
                    if not isinstance(error, FileError):
                        return None
                await anyio.sleep(_LAST_NOTES_WAIT)

    def _post(self, event: Event, paragraphs: tuple[str, ...], is_quiet: bool) -> None:
        settings, text = self._settings(), "\n\n".join(filter(None, paragraphs))
        with suppress(inboxd.NotFoundError):  # the journal has forgotten the thread
            kept = inboxd.log(event.address, thread=event, limit=None, **settings.where)
            if any(each.id == event.id and is_erased(each) for each in kept):
                text = Quotes([event]).removed_from(text)
        sending.post_note(event, self.answer_of(text), settings, is_quiet=is_quiet)

    async def finish_telling(self) -> None:
        if self._notes:
            for late in (await asyncio.wait(self._notes, timeout=_LAST_NOTES_WAIT))[1]:
                late.cancel()

    async def permit(self, event: Event, turn: Turn, news: Json) -> bool:
        """Whether the agent may make this call, in a turn for `event`."""
        if is_our_tool(call := turn.call_with(news)) or self._program.calls_our_tool(call):
            return True
        if cause := await self._objection_to(call, event):
            turn.rejections.append(f"inboxd: {title_of(call)} was not permitted: {cause}.")
        return not cause

    async def _objection_to(self, call: Json, event: Event) -> str | None:
        approver, title = (self._approver or "").removesuffix(f"@{event.team}"), title_of(call)
        if not approver:
            return "this member has no `approvals_to`"
        if approver == event.member:
            return "a member cannot approve its own requests"
        # This task comes from the SDK, and may have an older turn's origin.
        HANDLING.set(Origin.of([event]))
        self._dialogs[title] += 1
        self.show()
        try:
            approvals = Approvals(event.address, approver, self._settings().where)
            verdict = await approvals.verdict_on(*request_for(call))
        except InboxdError as error:
            return f"{approver} could not be asked: {error}"
        finally:
            self._dialogs -= Counter([title])
            self.show()
        if not verdict:
            return f"the verdict was not from {approver}"
        if not verdict.approved:
            return f"{approver} refused it: {note_of(verdict) or 'no reason was given'}"
        return None
