"""Text for people: coloured and fitted on a terminal, and plain in a pipe."""

import io
import os
import shutil
import time
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from inboxd.cli import output
from inboxd.values.event import PLAIN, Event
from inboxd.values.protocol import gist, is_request, laid_out
from inboxd.values.text import one_line, printable, spelt_out
from inboxd.values.threads import as_tree
from inboxd.values.times import format_duration, parse_timestamp

_SENDER_STYLES = ("cyan", "green", "blue", "magenta")
_DEEPEST = 12  # a loop's thread would otherwise run off the screen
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


def line(*parts: str | tuple[str, str]) -> Text:
    """Pieces of text, each with or without a style."""
    text = Text()
    for part in parts:
        words, style = (part, None) if isinstance(part, str) else part
        text.append(printable(words), style)
    return text


def indented(text: Text, columns: int = 2) -> Padding:
    return Padding(text, (0, 0, 0, columns), expand=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[str | tuple[str, str]]]) -> Table:
    """A heading that ends in `>` is that of a column of numbers."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        numbers = heading.endswith(">")
        result.add_column(
            heading.rstrip(">"),
            justify="right" if numbers else "left",
            no_wrap=numbers,
            overflow="fold",
        )
    for row in rows:
        result.add_row(*(line(cell) for cell in row))
    return result


def count(number: int | None, style: str) -> tuple[str, str]:
    return ("?", "red") if number is None else (str(number), style if number else "dim")


def age(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds)


def clock(timestamp: str | None) -> str:
    """Local time, with the date unless it is today's."""
    if (moment := parse_timestamp(timestamp)) is None:
        return "--:--:--"
    local = time.localtime(moment)
    return time.strftime(
        "%H:%M:%S" if local[:3] == time.localtime()[:3] else "%Y-%m-%d %H:%M", local
    )


def heading(event: Event) -> Text:
    sender = one_line(event.sender, 40) or "?"
    return line(
        (f"{clock(event.timestamp)} {event.id} ", "dim"),
        (sender, _SENDER_STYLES[sum(map(ord, sender)) % len(_SENDER_STYLES)]),
        " → ",
        (one_line(event.member), "bold"),
        (f"@{one_line(event.team)}", "dim"),
    )


def _type(event: Event) -> tuple[str, str]:
    style = "bold yellow" if event.type.endswith("_request") else "yellow"
    return ("", "") if event.type == PLAIN else (f"{event.type} ", style)


def show_brief(event: Event, depth: int = 0) -> None:
    """Who wrote to whom, then the gist: on one line in a pipe, or if that fits."""
    # A summary is the sender's own word, so it never stands in front of what a request asks for.
    summary = "" if is_request(event) else one_line(event.summary or "", 80)
    head = Text.assemble(_branch(depth), heading(event))
    body = line(_type(event), (summary and f"{summary} · ", "bold"), gist(event, 300))
    if not os.isatty(1) or head.cell_len + 2 + body.cell_len <= shutil.get_terminal_size().columns:
        show(Text.assemble(head, "  ", body))
    else:
        show(head, cut=True)
        show(Text.assemble(" " * (len(_branch(depth)) + 2), body), cut=not is_request(event))


def _branch(depth: int) -> str:
    return "  " * (min(depth, _DEEPEST) - 1) + "└ " if depth else ""


def show_laid_out(event: Event, *labels: tuple[str, str], depth: int = 0) -> None:
    """The whole message for a person. All of it is indented, so no text can pass for a heading."""
    show(Text.assemble(_branch(depth), heading(event), "  ", line(_type(event), *labels)))
    margin = " " * (len(_branch(depth)) + 2)
    parts = [("summary", event.summary)] if event.summary else []
    for label, text in parts + laid_out(event):
        name = f"{one_line(spelt_out(label), 100)}:" if label else ""
        lines = spelt_out(text).removesuffix("\n").split("\n")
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
    show(Text.assemble(heading(event), "  ", line(_type(event))))
    output.say(event.text.removesuffix("\n") + "\n")


def whereabouts(host: str, last_seen: str | None) -> str:
    moment = parse_timestamp(last_seen)
    return f"on {host}" + ("" if moment is None else f", seen {age(time.time() - moment)} ago")
