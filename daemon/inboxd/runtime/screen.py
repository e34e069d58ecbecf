"""Reading a pane's screen: is its prompt empty, or does it hold exactly our line?"""

import re
import unicodedata
from typing import NamedTuple

# What comes before the cursor at an empty prompt. Gemini and Qwen show `*` in their yolo mode,
# and OpenCode has only the edge of its box.
DEFAULT_PROMPT = re.compile(r"^[\s│]*[>\u276f›*]\s$|^\s*┃  $")
# The hints that are grey instead of dim, and so could pass for a draft.
_HINT = re.compile(r'Type your message or @path/to/file|Ask anything(…|\.\.\.) "[^"]*"')
_STYLE = re.compile(r"\x1b\[([\d;:]*)m|\x1b\].*?(?:\x07|\x1b\\)")
_CODE = re.compile(r"[345]8;(?:5;\d+|2;\d+;\d+;\d+)|[^;]+")
_DECORATION = re.compile(r"[\s│┃\u200b]")
_MOST_ROWS = 6  # that our line may be wrapped over


class Screen(NamedTuple):
    takes_keys: bool
    column: int
    row: int
    lines: list[str]
    cursor_shows: bool = True


class _Cell(NamedTuple):
    character: str
    dim: bool = False
    background: str = ""


def _rows(screen: Screen) -> list[list[_Cell]]:
    """tmux writes a style only where it changes, so one line's carries on into the next."""
    rows, dim, background = [], False, ""
    for line in screen.lines:
        cells: list[_Cell] = []
        for index, piece in enumerate(_STYLE.split(line)):
            if index % 2 == 0:
                for character in piece:
                    if not unicodedata.combining(character) and character != "\u200b":
                        wide = unicodedata.east_asian_width(character) in "WF"
                        cells += [
                            _Cell(each, dim, background) for each in [character] + [""] * wide
                        ]
            elif piece is not None:
                for code in _CODE.findall(piece) or ["0"]:
                    dim = code == "2" or (dim and code not in ("0", "22"))
                    if code.startswith("48") or code in ("0", "49"):
                        background = code if code.startswith("48") else ""
        rows.append(cells + [_Cell(" ", dim, background)] * (screen.column + 1 - len(cells)))
    return rows


def _text(cells: list[_Cell]) -> str:
    return "".join(cell.character for cell in cells)


def _typed(cells: list[_Cell], in_a_box: bool) -> str:
    """The text that was typed in these cells, without any hint that the agent shows there.

    OpenCode's box ends where its background does, and a sidebar may follow.
    """
    if in_a_box:
        end = next(
            (i for i, cell in enumerate(cells) if cell.background != cells[0].background), None
        )
        cells = cells[:end]
    return _DECORATION.sub("", _HINT.sub("", _text([cell for cell in cells if not cell.dim])))


def _input_from(screen: Screen, row: int, column: int, prompt: re.Pattern[str]) -> str | None:
    """What is in the input field, without spaces, if one begins there and has the cursor."""
    rows = _rows(screen)
    before = _text(rows[row][:column])
    if not any(found.end() == len(before) for found in prompt.finditer(before)):
        return None
    edge = before.rfind("┃")
    first, last, in_a_box = row, screen.row, edge >= 0
    if in_a_box:
        if not screen.cursor_shows:  # a dialog is drawn in the same box
            return None
        # Every line of a draft begins like the first, so its neighbours are read too.
        while first and _text(rows[first - 1][edge : edge + 1]) == "┃":
            first -= 1
        last += 1
    starts = (column if each == row or in_a_box else 0 for each in range(first, last + 1))
    return "".join(
        _typed(cells[start:], in_a_box) for cells, start in zip(rows[first:], starts, strict=False)
    )


def is_at_empty_prompt(screen: Screen, prompt: re.Pattern[str]) -> bool:
    return (
        screen.row < len(screen.lines)
        and _input_from(screen, screen.row, screen.column, prompt) == ""
    )


def holds_only(screen: Screen, line: str, prompt: re.Pattern[str]) -> bool:
    """Whether the input field has `line` and nothing else, with the cursor at its end."""
    rows = _rows(screen)
    if screen.row >= len(rows):
        return False
    wanted = _DECORATION.sub("", line)
    last_piece = _DECORATION.sub("", _text(rows[screen.row][: screen.column]))[-2:]
    return bool(last_piece and wanted.endswith(last_piece)) and any(
        _input_from(screen, row, _text(rows[row]).find(line[:8]), prompt) == wanted
        for row in range(max(0, screen.row - _MOST_ROWS), screen.row + 1)
        if line[:8] in _text(rows[row])
    )
