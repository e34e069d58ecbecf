"""A list of one-line rows that draws only what shows, and whose cursor stays with its row."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from rich.style import Style
from rich.text import Text
from textual.binding import Binding
from textual.events import Click
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip


class Row(NamedTuple):
    key: Hashable
    value: Any
    draw: Callable[[Any], Text]


class Rows(ScrollView, can_focus=True):
    """The cursor is on nothing until a key puts it somewhere, and again when its row has gone.

    So no row can slip under it, and take a key that was meant for another.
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
        """One that `follows` shows its last row, as long as the cursor is on nothing."""
        super().__init__(id=id)
        self.rows: Sequence[Row] = ()
        self._follows = follows
        self._cursor: int | None = None

    def show(self, rows: Sequence[Row]) -> None:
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
