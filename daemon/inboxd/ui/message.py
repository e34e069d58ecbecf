"""One message whole, with its thread and its story. Only here can a request be answered."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.screen import Screen
from textual.widgets import Footer, Static

import inboxd
from inboxd import Event
from inboxd.api.person import Person
from inboxd.ui import lines, questions, words
from inboxd.ui.widgets import Form, Page, Paragraph, plain_question, tell
from inboxd.ui.words import line
from inboxd.values.address import literally
from inboxd.values.event import awaits_an_answer, shortened
from inboxd.values.protocol import needs_verdict

_LONGEST_SHOWN = 100_000  # characters; wrapping more would hold up the screen
_MOST_IN_A_THREAD = 200
_BLANK = Paragraph("")
_UNSEEN = "There is more of it: scroll through to its end before you can approve."


def _paragraphs(event: Event) -> tuple[list[Paragraph], bool]:
    """Also whether that is all of it."""
    paragraphs, room = [], _LONGEST_SHOWN
    for label, text in words.parts_of(shortened(event, _LONGEST_SHOWN)):
        if label:
            paragraphs.append(Paragraph(line((f"{label}:", "bold"))))
        shown = text[:room].expandtabs(4).split("\n")
        paragraphs += (Paragraph(each, "│ ") for each in shown)
        if (room := room - len(label) - len(text) - 1) < 0:
            return paragraphs, False
    return paragraphs, True


class MessageScreen(Screen[None]):
    AUTO_FOCUS = "Page"
    BINDINGS: ClassVar = [
        Binding("escape", "dismiss", "back"),
        Binding("a", "verdict(True)", "approve"),
        Binding("x", "verdict(False)", "reject"),
        Binding("r", "reply", "reply"),
        Binding("u", "unsend", "unsend"),
        Binding("c", "close_task", "close task"),
        Binding("t", "move_on('retry')", "retry"),
        Binding("d", "move_on('drop')", "drop"),
        # These two have priority, so that they work while a note is typed.
        Binding("pagedown,space", "turn(1)", show=False, priority=True),
        Binding("pageup", "turn(-1)", show=False, priority=True),
    ]

    def __init__(
        self, event: Event, person: Person, on_dealt_with: Callable[[Event], None]
    ) -> None:
        super().__init__()
        self._event, self._person, self._on_dealt_with = event, person, on_dealt_with
        self._page, self._advice, self._form = Page(), Static(), Form()
        self._text: list[Paragraph] = []
        self._is_whole = False
        self._story: list[Text] = []
        self._request: inboxd.Request | None = None
        self._dead: list[str] = []  # the subscriptions in which its delivery is dead

    async def open(self, app: App[object]) -> None:
        """Returns once it is on the screen and knows its keys, so that the next key can be one."""
        where, trouble = self._person.where, None
        try:
            self._event = event = await inboxd.ashow(self._event, **where)
            self._text, self._is_whole = _paragraphs(event)
            if await self._person.mark_read(event) and not awaits_an_answer(event):
                self._on_dealt_with(event)
            story = await inboxd.awhy(event, **where)
            team = f"*@{literally(event.team)}"
            asked = await inboxd.arequests(team, **where) if event.is_request else []
            self._request = next((each for each in asked if each.id == event.id), None)
            self._dead = [each.subscription for each in story.deliveries if each.state == "dead"]
            self._story = lines.story(story)
        except inboxd.InboxdError as error:
            trouble = str(error)
        self._text = self._text or _paragraphs(self._event)[0]
        self._show([])
        await app.push_screen(self)
        await self._page.wait_for_refresh()
        if trouble:
            tell(self, trouble, is_good=False)
        self._advise()
        self.run_worker(self._show_thread())

    def compose(self) -> ComposeResult:
        yield Static(Text.assemble(words.heading(self._event), "  ", line(words.kind(self._event))))
        yield from (self._page, self._advice, self._form, Footer())

    def _show(self, thread: list[Text]) -> None:
        rows = [Paragraph(each, wraps=False) for each in thread] + [_BLANK] * bool(thread)
        self._page.show([*self._text, _BLANK, *rows, *map(Paragraph, self._story)])

    async def _show_thread(self) -> None:
        with suppress(inboxd.InboxdError):
            event, where = self._event, self._person.where
            thread = await inboxd.alog(thread=event, limit=_MOST_IN_A_THREAD, **where)
            self._show(lines.thread(thread, event))

    def _why_not_approve(self) -> str:
        if not self._is_whole:
            return f"It is too long for this window; see `inboxd show {self._event.id}`."
        if self._request and not self._request.answerable:
            return f"It cannot be answered from here: {self._request.obstacle}."
        is_unseen = self._takes_a_verdict and not self._page.has_shown(len(self._text))
        return _UNSEEN if is_unseen else ""

    def on_page_moved(self) -> None:
        self._advise()

    def _advise(self) -> None:
        advice = self._why_not_approve()
        self._advice.display = bool(advice)
        self._advice.update(line((advice, "bold yellow")))

    @property
    def _takes_a_verdict(self) -> bool:
        return bool(self._request and self._request.answerable and needs_verdict(self._request))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return {
            "verdict": self._takes_a_verdict, "move_on": bool(self._dead),
            "close_task": self._event.is_task,
        }.get(action, True)  # fmt: skip

    def action_turn(self, pages: int) -> None:
        self._page.turn(pages)

    def action_verdict(self, approve: bool) -> None:
        """The form opens even if the approval must wait, or the note would be taken for keys."""
        verb = "Approve" if approve else "Reject"
        question = f"{verb} as {self._event.member}? Add a note if you like, and press Enter."
        self._form.ask(plain_question(question, partial(self._give_verdict, approve)))

    async def _give_verdict(self, approve: bool, note: str) -> None:
        if approve and (cause := self._why_not_approve()):
            raise inboxd.RefusedError(
                "Not yet: PageDown shows more." if cause == _UNSEEN else cause
            )
        event, where = self._event, self._person.where
        await inboxd.areply(
            event, note.strip() or None, approve=approve, reject=not approve, **where
        )
        await self._close(f"{'Approved' if approve else 'Rejected'} {event.id}.")

    def action_reply(self) -> None:
        sender, to = self._person.route_of_reply(self._event)
        reply = partial(self._person.reply, self._event)
        route = f"Reply to {to}, as {sender}"
        self._form.ask(questions.text(self._person, route, reply, self._close))

    def action_unsend(self) -> None:
        self._form.ask(questions.unsending(self._person, self._event, self._close))

    async def action_close_task(self) -> None:
        try:
            await inboxd.aclose_tasks(self._event, **self._person.where)
        except inboxd.InboxdError as error:
            tell(self, str(error), is_good=False)
        else:
            await self._close(f"Closed {self._event.id}.")

    async def action_move_on(self, verb: str) -> None:
        try:
            # Each subscription is named, or `drop` would drop the healthy deliveries too.
            for name in self._dead:
                call = inboxd.aretry if verb == "retry" else inboxd.adrop
                await call(self._event, name=name, **self._person.where)
        except inboxd.InboxdError as error:
            tell(self, str(error), is_good=False)
        else:
            await self._close(f"{'Retrying' if verb == 'retry' else 'Dropped'} {self._event.id}.")

    async def _close(self, news: str, is_good: bool = True) -> None:
        self._on_dealt_with(self._event)
        tell(self, news, is_good)
        self._form.action_close()
        await self.dismiss()
