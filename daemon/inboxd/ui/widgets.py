"""The dashboard's own widgets: a list of one-line rows, and a line in which to type."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from rich.style import Style
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.events import Click
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Input, Static

from inboxd import InboxdError
from inboxd.ui.words import line


class ListRow(NamedTuple):
    """`draw(value)` is called only while the row is on the screen."""

    key: Hashable  # the cursor stays with this key when the rows change
    value: Any
    draw: Callable[[Any], Text]


class Rows(ScrollView, can_focus=True):
    """A list whose cursor stays with its row, however the rows around it change.

    There is no cursor until the person moves it, and none once its row has gone. So a key press
    never acts on a row that has just slid into the place of the one that was meant.
    """

    BINDINGS: ClassVar = [
        Binding("enter", "choose", "open"),
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "move(-10)", show=False),
        Binding("pagedown", "move(10)", show=False),
        Binding("home", "move(-1000000)", show=False),
        Binding("end", "release", show=False),
    ]

    @dataclass
    class Chosen(Message):
        rows: "Rows"
        value: Any

    def __init__(self, id: str, *, follows: bool = False) -> None:
        """A list that `follows` scrolls to its last row whenever it has no cursor."""
        super().__init__(id=id)
        self.rows: Sequence[ListRow] = ()
        self._follows = follows
        self._cursor: int | None = None

    def show(self, rows: Sequence[ListRow]) -> None:
        before = self._cursor
        if before is not None:
            key = self.rows[before].key
            self._cursor = next((at for at, row in enumerate(rows) if row.key == key), None)
        resized, self.rows = len(rows) != len(self.rows), rows
        self.virtual_size = Size(0, len(rows))
        if before is not None and self._cursor is not None:
            self.scroll_to(y=self.scroll_y + self._cursor - before, animate=False)
        elif self._follows:
            self.scroll_end(animate=False)
        self.refresh(layout=resized and not self._follows)

    def on_resize(self) -> None:
        self.show(self.rows)

    def render_line(self, y: int) -> Strip:
        at, width = y + self.scroll_offset.y, self.scrollable_content_region.width
        if at >= len(self.rows):
            return Strip.blank(width, self.rich_style)
        text = self.rows[at].draw(self.rows[at].value)
        text.truncate(width, overflow="ellipsis", pad=True)
        if at == self._cursor and self.has_focus:
            text = Text(text.plain)
            text.stylize(Style(reverse=True))
        return Strip(text.render(self.app.console), width).apply_style(self.rich_style)

    def action_move(self, by: int) -> None:
        if self.rows:
            last = len(self.rows) - 1
            start = (last + 1 if self._follows else -1) if self._cursor is None else self._cursor
            self._cursor = min(max(start + by, 0), last)
            self.scroll_to_region(Region(0, self._cursor, 1, 1), animate=False, immediate=True)
            self.refresh()

    def action_release(self) -> None:
        self._cursor = None
        self.show(self.rows)

    def action_choose(self) -> None:
        if self._cursor is None:
            self.action_move(1)
        else:
            self.post_message(self.Chosen(self, self.rows[self._cursor].value))

    def on_click(self, event: Click) -> None:
        offset = event.get_content_offset(self)
        if offset and (at := offset.y + self.scroll_offset.y) < len(self.rows):
            self._cursor = at
            self.refresh()
            if event.chain > 1:
                self.action_choose()


OnSubmit = Callable[[str], Awaitable[object]]


class Form(Vertical):
    """Asks one question at the foot of a screen, and passes the answer to an action.

    If the action raises one of our errors, that is shown, and the text stays to be corrected.
    """

    DEFAULT_CSS = """
    Form { height: auto; display: none; border-top: solid ansi_default; }
    Form Input, Form Input:focus { border: none; height: 1; padding: 0; background: ansi_default; }
    """
    BINDINGS: ClassVar = [Binding("escape", "close", "cancel")]

    def __init__(self) -> None:
        super().__init__()
        self._label, self._input = Static(), Input(select_on_focus=False, disabled=True)
        self._input.cursor_blink = False
        self._question = Text()
        self._action: OnSubmit | None = None
        self._came_from: Widget | None = None

    def compose(self) -> ComposeResult:
        yield self._label
        yield self._input

    def ask(self, question: str, action: OnSubmit, text: str = "") -> None:
        self._came_from = self._came_from if self.display else self.screen.focused
        self._question, self._action = line((question, "bold")), action
        self._label.update(self._question)
        self._input.value, self._input.cursor_position = text, len(text)
        self.display, self._input.disabled = True, False
        self.screen.set_focus(self._input)

    def action_close(self) -> None:
        self.screen.set_focus(self._came_from)
        self.display, self._input.disabled, self._action = False, True, None

    async def on_input_submitted(self, event: Input.Submitted) -> None:
        if action := self._action:
            try:
                await action(event.value)
            except InboxdError as error:
                self._label.update(Text.assemble(self._question, "\n", line((str(error), "red"))))
            else:
                if self._action is action:  # otherwise the action has asked a further question
                    self.action_close()
