"""The dashboard's own widgets: a list of one-line rows, a page of text, and a line to type in."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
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


def _strip(widget: ScrollView, text: Text) -> Strip:
    width = widget.scrollable_content_region.width
    text = Text.assemble(text)  # a copy, whose own style has become a span, which `render` needs
    text.truncate(width, overflow="ellipsis", pad=True)
    return Strip(text.render(widget.app.console), width).apply_style(widget.rich_style)


def tell(widget: Widget, news: str, is_good: bool = True) -> None:
    """Bad news stays for longer."""
    widget.notify(line(news).plain, markup=False, timeout=2 if is_good else 8)


class ListRow(NamedTuple):
    """`draw(value)` is called only while the row is on the screen."""

    key: Hashable  # the cursor stays with this key when the rows change
    value: Any
    draw: Callable[[Any], Text]


class Rows(ScrollView, can_focus=True):
    """A list whose cursor stays with its row, however the rows around it change.

    When that row goes, so does the cursor. A key press therefore never acts on a row that has just
    slid into the place of the one that was meant.
    """

    BINDINGS: ClassVar = [
        Binding("enter", "choose", "open"),
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "move(-10)", show=False),
        Binding("pagedown", "move(10)", show=False),
        Binding("home", "move(-1000000)", show=False),
        Binding("end", "end", show=False),
    ]

    def __init__(
        self, id: str, on_choice: Callable[[Any], Awaitable[None]], *, follows: bool = False
    ) -> None:
        """With no cursor a list shows its first rows or, if it `follows`, its last."""
        super().__init__(id=id)
        self.rows: Sequence[ListRow] = ()
        self._on_choice, self._follows = on_choice, follows
        self._cursor: int | None = None
        self._has_lost_its_row, self._title = False, ""

    @property
    def is_at_rest(self) -> bool:
        return self._cursor is None

    def show(self, rows: Sequence[ListRow]) -> None:
        before = self._cursor
        if before is not None:
            key = self.rows[before].key
            self._cursor = next((at for at, row in enumerate(rows) if row.key == key), None)
            self._has_lost_its_row = self._cursor is None
        self._has_lost_its_row &= bool(rows)
        resized, self.rows = len(rows) != len(self.rows), rows
        self.virtual_size = Size(0, len(rows))
        if before is not None and self._cursor is not None:
            self.scroll_to(y=self.scroll_y + self._cursor - before, animate=False)
        elif self._follows:
            self.scroll_end(animate=False)
        self.refresh(layout=resized and not self._follows)

    def entitle(self, title: str) -> None:
        """The title also counts the rows that there is no room for."""
        self._title = title
        hidden = len(self.rows) - self.size.height if self.size.height else 0
        self.border_title = line(f"↓{hidden} more. " * (hidden > 0) + title)

    def on_resize(self) -> None:
        self.show(self.rows)
        if self._title:
            self.entitle(self._title)

    def render_line(self, y: int) -> Strip:
        if (at := y + self.scroll_offset.y) >= len(self.rows):
            return _strip(self, Text())
        text = self.rows[at].draw(self.rows[at].value)
        if at == self._cursor and self.has_focus:
            text = Text(text.plain.ljust(self.size.width - text.cell_len + len(text)))
            text.stylize(Style(reverse=True))
        return _strip(self, text)

    def action_move(self, by: int) -> None:
        self._has_lost_its_row = False
        if self.rows:
            last = len(self.rows) - 1
            start = (last + 1 if self._follows else -1) if self._cursor is None else self._cursor
            self._cursor = min(max(start + by, 0), last)
            self.scroll_to_region(Region(0, self._cursor, 1, 1), animate=False, immediate=True)
            self.refresh()

    def action_end(self) -> None:
        if self._follows:
            self.rest()
        else:
            self.action_move(len(self.rows))

    def rest(self) -> None:
        self._cursor, self._has_lost_its_row = None, False
        self.scroll_home(animate=False, immediate=True)
        self.show(self.rows)

    async def action_choose(self) -> None:
        """With no cursor it chooses the first row, or the last of a list that follows."""
        has_lost_its_row, was_following = self._has_lost_its_row, self._follows and self.is_at_rest
        self.action_move(0 if self._cursor is not None else 1)
        if has_lost_its_row:
            self.notify("What you had chosen has gone. Enter again opens this one.")
        elif self._cursor is not None:
            value = self.rows[self._cursor].value
            if was_following:
                self.rest()
            await self._on_choice(value)

    def on_click(self, event: Click) -> None:
        offset = event.get_content_offset(self)
        if offset and (at := offset.y + self.scroll_offset.y) < len(self.rows):
            self._cursor, self._has_lost_its_row = at, False
            self.refresh()
            if event.chain > 1:
                self.app.simulate_key("enter")


class Paragraph(NamedTuple):
    text: Text | str  # with no newline; a string costs far less, and is never read as markup
    margin: str = ""  # goes before each of its lines, so that no text can pass for a label
    wraps: bool = True


class Page(ScrollView, can_focus=True):
    """Text that scrolls. Only the lines on the screen are drawn, so its length costs little."""

    class Moved(Message):
        pass

    def __init__(self) -> None:
        super().__init__()
        self._paragraphs: Sequence[Paragraph] = ()
        self._lines: list[tuple[str, Text | str]] = []
        self._ends: list[int] = []  # for each paragraph, the number of lines up to its end
        self._width = 0
        self._lines_seen = 0

    def show(self, paragraphs: Sequence[Paragraph]) -> None:
        self._paragraphs, self._lines, self._ends = paragraphs, [], []
        for text, margin, wraps in paragraphs if self._width else ():
            room = max(self._width - len(margin), 2)
            may_overflow = wraps and 2 * len(text) > room  # a character takes two cells at most
            if may_overflow and (styled := Text.assemble(text)).cell_len > room:
                self._lines += ((margin, each) for each in styled.wrap(self.app.console, room))
            else:
                self._lines.append((margin, text))
            self._ends.append(len(self._lines))
        self.virtual_size = Size(0, len(self._lines))
        self.refresh()

    def has_shown(self, count: int) -> bool:
        """Whether every line of the first `count` paragraphs has been on the screen."""
        return 0 < count <= len(self._ends) and self._ends[count - 1] <= self._lines_seen

    def on_resize(self) -> None:
        width = self.size.width - 1  # the last column is for the scroll bar
        if width != self._width:  # the text wraps differently now, so the old count is void
            self._width, self._lines_seen = width, 0
            self.show(self._paragraphs)
        self._note_what_shows()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self._note_what_shows()

    def _note_what_shows(self) -> None:
        if self.scroll_y <= self._lines_seen:  # lines that were jumped over were not seen
            self._lines_seen = max(self._lines_seen, round(self.scroll_y) + self.size.height)
        self.post_message(self.Moved())

    def turn(self, pages: int) -> None:
        self.scroll_to(y=self.scroll_y + pages * self.size.height, animate=False, immediate=True)

    def render_line(self, y: int) -> Strip:
        at = y + self.scroll_offset.y
        return _strip(self, Text.assemble(*self._lines[at]) if at < len(self._lines) else Text())


class FormQuestion(NamedTuple):
    """What a form asks. `on_tab` gets the text so far, and gives the text to go on with."""

    words: Callable[[str], Text]  # from the text so far
    on_enter: Callable[[str], Awaitable[object]]
    on_tab: Callable[[str], str] = str


def plain_question(words: str, on_enter: Callable[[str], Awaitable[object]]) -> FormQuestion:
    return FormQuestion(lambda _: line((words, "bold")), on_enter)


# The input has one line, so a pasted newline or tab stands in it as its symbol.
_TO_SYMBOLS, _FROM_SYMBOLS = str.maketrans("\n\t", "␊␉"), str.maketrans("␊␉", "\n\t")


class Form(Vertical):
    """Asks one question at the foot of a screen, and passes the answer to an action.

    If the action raises one of our errors, that is shown, and the text stays to be corrected.
    """

    DEFAULT_CSS = """
    Form { height: auto; display: none; border-top: solid ansi_default; }
    Form Static { max-height: 5; }
    Form Input, Form Input:focus { border: none; height: 1; padding: 0; background: ansi_default; }
    """
    BINDINGS: ClassVar = [
        Binding("escape", "close", "cancel"),
        Binding("enter", "answer", show=False, priority=True),
        Binding("tab,shift+tab", "tab", show=False),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._label, self.input = Static(), Input(select_on_focus=False, disabled=True)
        self.input.cursor_blink = False
        self.question: FormQuestion | None = None
        self._came_from: Widget | None = None
        self._complaint = ""

    def compose(self) -> ComposeResult:
        yield self._label
        yield self.input

    def ask(self, question: FormQuestion, text: str = "") -> None:
        self._came_from = self._came_from if self.question else self.screen.focused
        self.question, self._complaint = question, ""
        self.app.clear_notifications()  # they would cover the question
        self.display, self.input.disabled = True, False
        self._put(text)
        self.screen.set_focus(self.input)

    def type(self, text: str) -> None:
        text = line(text.replace("\r\n", "\n").replace("\r", "\n")).plain
        self.input.insert_text_at_cursor(text.translate(_TO_SYMBOLS))

    def _put(self, text: str) -> None:
        self.input.value, self.input.cursor_position = text, len(text)
        self.on_input_changed()

    def on_input_changed(self) -> None:
        if self.question:
            words = self.question.words(self.input.value)
            words += line((f"\n{self._complaint}", "red")) if self._complaint else ""
            if words != self._label.content:
                self._label.update(words)

    def action_tab(self) -> None:
        if self.question:
            self._put(self.question.on_tab(self.input.value))

    def action_close(self) -> None:
        self.display, self.input.disabled, self.question = False, True, None
        shown = self.screen.focus_chain  # a list that has emptied meanwhile is not among them
        self.screen.set_focus(self._came_from if self._came_from in shown else shown[-1])

    async def action_answer(self) -> None:
        if question := self.question:
            try:
                await question.on_enter(self.input.value.translate(_FROM_SYMBOLS))
            except InboxdError as error:
                self._complaint = str(error)
                self.on_input_changed()
            else:
                if self.question is question:  # otherwise the action has asked a further question
                    self.action_close()
