"""`inboxd top`: it keeps looking at the teams, takes keys in order, and rings for the person."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.screen import Screen
from textual.widgets import Footer

import inboxd
from inboxd.api.needs import Needs
from inboxd.api.person import Person
from inboxd.runtime.threads import in_thread
from inboxd.ui.home import LONGEST_KEPT, HomeScreen
from inboxd.ui.widgets import Form, Page, Paragraph
from inboxd.ui.words import line
from inboxd.values.address import Address

_SAVE_TITLE, _RESTORE_TITLE = "\x1b[22;2t", "\x1b[23;2t"
_HELP = """\
In the lists
  Enter        Open a message. Show one member's mail. Unfold a finished team.
  Tab, arrows  Go to the next list, and move in it.
  s            Send. Tab completes the name, and then chooses urgent or quiet.
  u            Unsend the last message that you sent.
  /            Search the conversation and the history.
  i            Show or fold the idle notices.
  Esc          Show everything, and follow new mail again.
  q            Quit.

In an open message
  a, x         Approve or reject a request, with a note.
  r            Reply. Tab chooses urgent or quiet.
  u            Unsend or erase it.
  c            Close a task, which needs no answer then.
  t, d         Retry or drop its dead deliveries.
  Space, Esc   Show the next page. Go back.

Rows that need you
  blocked      Mail cannot reach this member. Enter on it says why.
  ASKS         A request waits for an answer.
  STUCK        A task has stalled or failed.
  TASK         A task waits for your answer.
  DEAD         A handler has given up on this message.
  NEW          Unread mail of your own. Opening it marks it read."""


class HelpScreen(Screen[None]):
    BINDINGS: ClassVar = [Binding("escape,question_mark", "dismiss", "back")]

    def compose(self) -> ComposeResult:
        rows = (Text(each, "" if each.startswith(" ") else "bold") for each in _HELP.split("\n"))
        (page := Page()).show(list(map(Paragraph, rows)))
        yield from (page, Footer())


class Dashboard(App[object]):
    """It uses only the terminal's own colours, so that it suits a light one and a dark one."""

    ENABLE_COMMAND_PALETTE = False
    TITLE = "inboxd"
    CSS = """
    * { scrollbar-size-vertical: 1; scrollbar-background: ansi_default; }
    Page { height: 1fr; overflow-x: hidden; }
    Footer, FooterKey { background: ansi_default; }
    FooterKey .footer-key--key { color: ansi_default; background: ansi_default; text-style: bold; }
    Toast { background: ansi_default; color: ansi_default; border: solid ansi_default; }
    ToastRack Toast { padding: 0 1; }
    Input > .input--cursor { background: ansi_default; color: ansi_default; text-style: reverse; }
    """
    BINDINGS: ClassVar = [
        Binding("question_mark", "help", "help"),
        Binding("q", "quit", "quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(
        self, observer: inboxd.Observer, addresses: Sequence[str], person: Person, hint: str
    ) -> None:
        super().__init__(ansi_color=True)
        self.theme, self.animation_level = "ansi-dark", "none"
        self._observer, self._person = observer, person
        self._home = HomeScreen(addresses, person, hint)
        self._alarms: set[Hashable] | None = None

    async def on_mount(self) -> None:
        self._tell_the_terminal(_SAVE_TITLE)
        await self.push_screen(self._home)
        if await self._look(0):  # before the first key, which may be meant for what it finds
            self.run_worker(self._keep_looking())

    def on_app_blur(self) -> None:
        self._person.look_away()

    async def action_quit(self) -> None:
        self._person.look_away()
        self._tell_the_terminal(f"\x1b]2;\a{_RESTORE_TITLE}")  # not every terminal can restore
        await super().action_quit()

    async def action_help(self) -> None:
        if not isinstance(self.screen, HelpScreen):
            await self.push_screen(HelpScreen())

    async def _keep_looking(self) -> None:
        while await self._look(5):
            pass

    async def _look(self, wait: float) -> bool:
        try:
            snapshot = await in_thread(partial(self._observer.look, wait))
        except inboxd.InboxdError as error:
            self.exit(return_code=error.exit_code, message=line(f"inboxd: {error}"))
            return False
        if not self.is_running:  # it has been closed meanwhile, and its widgets are going
            return False
        if snapshot:
            self._person.look_at(snapshot)
            self._home.show(snapshot, needs := Needs.of(snapshot, self._person))
            self._alert(needs)
        else:
            self._home.show_members()  # their ages go on
        return True

    def _alert(self, needs: Needs) -> None:
        before, self._alarms = self._alarms, needs.alarms()
        if before is not None and self._alarms - before:
            self.bell()
        if (title := needs.title()) != self.title or before is None:
            self.title = title
            self._tell_the_terminal(f"\x1b]2;{title}\a")

    def _tell_the_terminal(self, sequence: str) -> None:
        """Textual has no call for the title, and a write beside its own could split a frame."""
        if self._driver:
            self._driver.write(sequence)

    async def on_event(self, event: events.Event) -> None:
        """Each key is dealt with to its end before the next.

        Textual would queue a key at whatever has the focus when it arrives. In a quick burst that
        is before the key ahead of it has opened a form, so a note would be taken for commands.
        """
        if not isinstance(event, events.Key | events.Paste):
            await super().on_event(event)
            return
        self.app_focus = True
        if isinstance(event, events.Paste):
            await self._press("", event.text)
        elif event.key.startswith("alt+") and event.is_printable:  # Esc, with a key right after it
            await self._press("escape", None)
            await self._press(str(event.character), event.character)
        else:
            await self._press(event.key, event.character if event.is_printable else None)

    async def _press(self, key: str, text: str | None) -> None:
        form = next((each for each in self.screen.query(Form) if each.question), None)
        if form:
            self.screen.set_focus(form.input)  # a click may have taken the focus elsewhere
        if form and text:
            form.type(text)
        elif bound := self.screen.active_bindings.get(key):
            await self.run_action(bound.binding.action, bound.node)


def show_dashboard(
    addresses: Sequence[str], own: Sequence[Address], where: inboxd.Where, hint: str
) -> int:
    """Returns the exit code."""
    with observer_for(addresses, own, where) as observer:
        (dashboard := Dashboard(observer, addresses, Person(own, where), hint)).run()
    return dashboard.return_code or 0


def observer_for(
    addresses: Sequence[str], own: Sequence[Address], where: inboxd.Where
) -> inboxd.Observer:
    return inboxd.Observer(*addresses, unread_of=[*map(str, own)], longest=LONGEST_KEPT, **where)
