"""One message whole, with its thread and its story. Only here can a request be answered."""

from contextlib import suppress
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll
from textual.screen import Screen
from textual.widgets import Footer, Static

import inboxd
from inboxd.ui import lines, words
from inboxd.ui.widgets import Form
from inboxd.ui.words import line
from inboxd.values.address import is_glob, literally
from inboxd.values.keys import other_team_of, shown_sender
from inboxd.values.protocol import needs_verdict

_LONGEST_SHOWN = 100_000  # characters; laying out more would freeze the screen


class MessageScreen(Screen[None]):
    DEFAULT_CSS = """
    MessageScreen #whole { height: auto; margin-bottom: 1; }
    MessageScreen .text { border-left: solid ansi_default; padding-left: 1; }
    MessageScreen #thread { text-wrap: nowrap; text-overflow: ellipsis; margin-bottom: 1; }
    """
    BINDINGS: ClassVar = [
        Binding("escape", "dismiss", "back"),
        Binding("a", "verdict(True)", "approve"),
        Binding("x", "verdict(False)", "reject"),
        Binding("r", "reply", "reply"),
        Binding("t", "move_on('retry')", "retry"),
        Binding("d", "move_on('drop')", "drop"),
    ]

    def __init__(self, event: inboxd.Event, me: str | None, where: inboxd.Where) -> None:
        super().__init__()
        self.event, self._me, self._where = event, me, where
        self._request: inboxd.Request | None = None
        self._dead: list[str] = []  # the subscriptions in which its delivery is dead
        self._parts = words.parts_of(event)
        self._is_cut = sum(len(label + text) for label, text in self._parts) > _LONGEST_SHOWN
        self._lines_seen = 0  # a request can be approved only once all its lines have been shown

    def compose(self) -> ComposeResult:
        yield Static(Text.assemble(words.heading(self.event), "  ", line(words.kind(self.event))))
        with VerticalScroll():
            with Vertical(id="whole"):
                room = _LONGEST_SHOWN
                for label, text in self._parts[:500]:
                    if label:
                        yield Static(line((f"{label}:", "bold")))
                    yield Static(Text(text[: max(room, 0)].expandtabs(4)), classes="text")
                    room -= len(text)
                self._is_cut |= len(self._parts) > 500
            yield Static(id="thread")
            yield Static(id="why")
        yield Static(id="advice")
        yield Form()
        yield Footer()

    def on_mount(self) -> None:
        scroll = self.query_one(VerticalScroll)
        self.watch(scroll, "scroll_y", self._note_what_shows)
        self.run_worker(self._load())

    def on_resize(self) -> None:
        self._lines_seen = 0  # the text wraps differently now, so the old count is void
        self.call_after_refresh(self._note_what_shows)

    def _note_what_shows(self) -> None:
        scroll = self.query_one(VerticalScroll)
        if scroll.scroll_y <= self._lines_seen:  # lines that were jumped over were not seen
            self._lines_seen = max(self._lines_seen, round(scroll.scroll_y) + scroll.size.height)
        self._advise()

    @property
    def _has_been_seen(self) -> bool:
        return not self._is_cut and 0 < self.query_one("#whole").size.height <= self._lines_seen

    async def _load(self) -> None:
        event, where = self.event, self._where
        try:
            story = await inboxd.awhy(event, **where)
            team = f"*@{literally(event.team)}"
            asked = await inboxd.arequests(team, **where) if event.is_request else []
        except inboxd.InboxdError as error:
            self.query_one("#why", Static).update(line((str(error), "red")))
            return
        self._request = next((each for each in asked if each.id == event.id), None)
        self._dead = [each.subscription for each in story.deliveries if each.state == "dead"]
        self.query_one("#why", Static).update(lines.story(story))
        self._note_what_shows()
        with suppress(inboxd.InboxdError):
            thread = await inboxd.alog(thread=event, limit=None, **where)
            self.query_one("#thread", Static).update(lines.thread(thread, event))

    def _advise(self) -> None:
        request, advice = self._request, ""
        if self._is_cut:
            advice = f"It is too long for this window; see `inboxd show {self.event.id}`."
        elif request and not request.answerable:
            advice = f"It cannot be answered from here: {request.obstacle}."
        elif request and needs_verdict(request) and not self._has_been_seen:
            advice = "There is more of it: scroll through to its end before you can approve."
        shown = self.query_one("#advice", Static)
        shown.display = bool(advice)
        shown.update(line((advice, "bold yellow")))
        self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        request = self._request
        if action == "verdict":
            if not (request and request.answerable and needs_verdict(request)):
                return False
            return self._has_been_seen or not parameters[0] or None
        return bool(self._dead) if action == "move_on" else True

    def action_verdict(self, approve: bool) -> None:
        verb = "Approve" if approve else "Reject"
        question = f"{verb} as {self.event.member}? Add a note if you like, and press Enter."
        self.query_one(Form).ask(question, partial(self._give_verdict, approve))

    async def _give_verdict(self, approve: bool, note: str) -> None:
        text = note.strip() or None
        await inboxd.areply(self.event, text, approve=approve, reject=not approve, **self._where)
        self._done(f"{'Approved' if approve else 'Rejected'} {self.event.id}.")

    def action_reply(self) -> None:
        me = self._me or self.event.member
        self.query_one(Form).ask(
            f"Reply to {shown_sender(self.event)} as {me}:", partial(self._reply, me)
        )

    async def _reply(self, me: str, text: str) -> None:
        event = self.event
        if not text.strip():
            raise inboxd.UsageError("There is no text yet.")
        if me == event.member:
            await inboxd.areply(event, text, **self._where)
        else:  # `reply` would speak as the recipient, so anyone else sends into the thread
            if is_glob(event.sender_address):
                raise inboxd.UsageError(f"Only {event.member} can reply to a name like that.")
            where = self._where if other_team_of(event) else self._where | {"roots": event.root}
            sender = f"{me}@{event.team}"
            await inboxd.asend(event.sender_address, text, sender=sender, thread=event, **where)
        self._done(f"Replied to {shown_sender(event)}.")

    async def action_move_on(self, verb: str) -> None:
        try:
            # Each subscription is named, or `drop` would drop the healthy deliveries too.
            for name in self._dead:
                call = inboxd.aretry if verb == "retry" else inboxd.adrop
                await call(self.event, name=name, **self._where)
        except inboxd.InboxdError as error:
            self.notify(line(str(error)).plain, severity="error", markup=False)
        else:
            self._done(f"{'Retrying' if verb == 'retry' else 'Dropped'} {self.event.id}.")

    def _done(self, news: str) -> None:
        self.notify(line(news).plain, markup=False, timeout=2)
        self.dismiss()
