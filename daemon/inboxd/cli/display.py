"""Text for people: coloured and fitted on a terminal, and plain in a pipe."""

import io
import os
import shutil
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from inboxd.cli import output
from inboxd.ui import words
from inboxd.ui.words import branch, brief, heading, kind, line, parts_of
from inboxd.values.event import Event
from inboxd.values.lineage import as_tree
from inboxd.values.protocol import gist, needs_verdict, text_to_read

if TYPE_CHECKING:
    from inboxd import Task

_UNLIMITED = 100_000
_MEASURER = Console(file=io.StringIO())


def show(*items: RenderableType, cut: bool = False) -> None:
    """Strings are never passed to rich, which would read markup in them."""
    terminal = os.isatty(1)
    colour = terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    buffer = io.StringIO()
    console = Console(
        file=buffer, force_terminal=False, color_system="standard" if colour else None,
        width=shutil.get_terminal_size().columns if terminal else _UNLIMITED,
    )  # fmt: skip
    for item in items:
        console.print(item, no_wrap=cut, overflow="ellipsis" if cut else "fold")
    output.write("".join(line.rstrip() + "\n" for line in buffer.getvalue().split("\n")[:-1]))


def indented(text: Text, columns: int = 2) -> Padding:
    return Padding(text, (0, 0, 0, columns), expand=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[str | tuple[str, str]]]) -> Table:
    """A heading that ends in `>` is that of a column of numbers."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for title in headings:
        numbers = title.endswith(">")
        result.add_column(
            title.rstrip(">"),
            justify="right" if numbers else "left",
            no_wrap=numbers,
            overflow="fold",
        )
    for row in rows:
        result.add_row(*(line(cell) for cell in row))
    return result


def count(number: int | None, style: str) -> tuple[str, str]:
    return ("?", "red") if number is None else (str(number), style if number else "dim")


def show_brief(event: Event, depth: int = 0) -> None:
    """Who wrote to whom, then the gist: on one line in a pipe, or if that fits."""
    head = Text.assemble(branch(depth), heading(event))
    body = brief(event)
    if not os.isatty(1) or head.cell_len + 2 + body.cell_len <= shutil.get_terminal_size().columns:
        show(Text.assemble(head, "  ", body))
    else:
        show(head, cut=True)
        show(Text.assemble(" " * (len(branch(depth)) + 2), body), cut=not needs_verdict(event))


def show_laid_out(event: Event, *labels: tuple[str, str], depth: int = 0) -> None:
    """The whole message for a person. All of it is indented, so no text can pass for a heading."""
    show(Text.assemble(branch(depth), heading(event), "  ", line(kind(event), *labels)))
    margin = " " * (len(branch(depth)) + 2)
    for label, text in parts_of(event):
        name, lines = label and f"{label}:", text.removesuffix("\n").split("\n")
        if name and len(lines) == 1 and len(_wrapped(f"{name} {lines[0]}", len(margin))) == 1:
            output.say(f"{margin}{name} {lines[0]}")
        else:
            pieces = (piece for each in lines for piece in _wrapped(each, len(margin) + 2))
            quoted = [f"{margin}│ {each}".rstrip() for each in pieces]
            output.say("\n".join([margin + name] * bool(name) + quoted))


def _wrapped(text: str, margin: int) -> list[str]:
    """A terminal's own wrapping would start at the left edge, where a heading does."""
    if not os.isatty(1):
        return [text]
    width = max(20, shutil.get_terminal_size().columns - margin)
    return [each.plain for each in Text(text).wrap(_MEASURER, width, overflow="fold")]


def show_tree(events: Sequence[Event], *, whole: bool) -> None:
    for depth, event in as_tree(events):
        (show_laid_out if whole else show_brief)(event, depth=depth)


def show_whole(event: Event) -> None:
    show(Text.assemble(heading(event), "  ", line(kind(event))))
    output.say(text_to_read(event).removesuffix("\n") + "\n")


def show_tasks(tasks: Sequence["Task"]) -> None:
    """A child comes under its parent, if that is listed."""
    children: dict[str | None, list[Task]] = {}
    listed = {each.id for each in tasks}
    for each in tasks:
        children.setdefault(each.parent if each.parent in listed else None, []).append(each)
    has_teams = len({each.team for each in tasks}) > 1
    stack = [(0, each) for each in reversed(children.pop(None, []))]
    while stack:
        depth, task = stack.pop()
        head = line((f"{task.id} ", "dim"), *words.task_state(task), branch(depth))
        rows = [head + words.route(task, has_teams) + line(gist(task))]
        if outcome := words.outcome(task):
            rows.append(line(" " * head.cell_len, (outcome, "dim")))
        show(*rows, cut=True)
        stack += ((depth + 1, each) for each in reversed(children.pop(task.id, [])))
