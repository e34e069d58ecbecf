"""One tmux pane: reading its screen, and getting one line submitted at an empty prompt."""

import os
import re
import subprocess
import time
import unicodedata
from collections.abc import Callable, Mapping
from typing import NamedTuple

from inboxd.runtime import cancel
from inboxd.runtime.children import child_environment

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
    is_a_hint: bool = False  # dim, or in italics as Grok's suggestions are
    background: str = ""


def _rows(screen: Screen) -> list[list[_Cell]]:
    """tmux writes a style only where it changes, so one line's carries on into the next."""
    rows, dim, italic, background = [], False, False, ""
    for line in screen.lines:
        cells: list[_Cell] = []
        for index, piece in enumerate(_STYLE.split(line)):
            if index % 2 == 0:
                for character in piece:
                    if not unicodedata.combining(character) and character != "\u200b":
                        wide = unicodedata.east_asian_width(character) in "WF"
                        cell = _Cell(character, dim or italic, background)
                        cells += [cell] + [cell._replace(character="")] * wide
            elif piece is not None:
                for code in _CODE.findall(piece) or ["0"]:
                    dim = code == "2" or (dim and code not in ("0", "22"))
                    italic = code == "3" or (italic and code not in ("0", "23"))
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
    return _DECORATION.sub("", _HINT.sub("", _text([cell for cell in cells if not cell.is_a_hint])))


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


_OBSTACLES = "#{pane_in_mode}#{pane_dead}#{pane_input_off}#{pane_synchronized}"
_SHELL_WITH_NO_SCRIPT = re.compile(r"(\S*/)?-?(ba|z|fi|da|k|t?c)?sh( -[il]+| --\S+)*")


class TmuxError(Exception):
    pass


def exact_target(pane: str) -> str:
    """tmux takes a name for a prefix, so `agent` would reach `agent-2` once `agent` has gone."""

    def exactly(name: str) -> str:
        return f"={name}" if re.match(r"[^=%@$!^{+.-]", name) else name

    session, colon, window = pane.partition(":")
    if not colon:
        if exactly(pane) == pane or re.fullmatch(r"\d+\.\d+", pane):  # no name in it
            return pane
        session, dot, index = pane.partition(".")
        window = dot + index
    return f"{exactly(session)}:{window if window[:1].isdigit() else exactly(window)}"


class Pane:
    def __init__(self, target: str, env: Mapping[str, str]) -> None:
        self.target, self._env = target, env
        self._chosen = ("", "", "")  # its id, its process and its terminal

    def find(self) -> None:
        """A session or a window means its only pane, and keeps meaning that one after a split.

        tmux itself would take whichever pane has the focus, which may be another agent's.
        """
        target, about = exact_target(self.target), "#{pane_id} #{pane_pid} #{pane_tty}"
        if self.target.startswith("%") or "." in self.target:
            self._tmux("capture-pane", "-p", "-t", target)  # unlike the next, it fails for no pane
            listed = self._tmux("display-message", "-p", "-t", target, about)
        else:
            whole_session = ["-s"] * target.endswith(":")
            listed = self._tmux("list-panes", *whole_session, "-t", target, "-F", about)
        panes = [(id_, pid, tty) for id_, pid, tty in map(str.split, listed.splitlines())]
        if self._chosen not in panes:
            if len(panes) > 1:
                ids = ", ".join(pane[0] for pane in panes)
                raise TmuxError(f"it has several panes ({ids}); name the agent's")
            (self._chosen,) = panes

    @property
    def terminal(self) -> str:
        return self._chosen[2]

    @property
    def name(self) -> str:
        """As tmux's status line and `tmux attach -t` know it."""
        return self._tmux("display-message", "-p", "-t", self._chosen[0], "#S:#I.#P").strip()

    def look(self) -> Screen:
        id_, state = self._chosen[0], _OBSTACLES + " #{cursor_x} #{cursor_y} #{cursor_flag}"
        *lines, status = self._tmux(
            "capture-pane", "-p", "-e", "-t", id_, ";", "display-message", "-p", "-t", id_, state
        ).removesuffix("\n").split("\n")  # fmt: skip
        obstacles, column, row, shows = status.split()
        return Screen(not obstacles.strip("0"), int(column), int(row), lines, shows == "1")

    def is_at_a_shell(self) -> bool:
        """The agent has ended, and the prompt is that of the shell which it was started from.

        psutil does not say which processes are in the foreground, and every system's `ps` does.
        """
        try:
            listed = self._run("ps", "-o", "stat=,args=", "-t", self.terminal.removeprefix("/dev/"))
        except TmuxError:
            return False  # there is no `ps`, so the prompt alone must tell
        rows = (line.split(maxsplit=1) for line in listed.splitlines())
        foreground = [args for state, args in rows if "+" in state]
        return bool(foreground) and all(map(_SHELL_WITH_NO_SCRIPT.fullmatch, foreground))

    def paste(self, text: str) -> None:
        """Pasted, it is text. Typed, its letters could be commands, as in vim's normal mode."""
        buffer = f"inboxd-{os.urandom(4).hex()}"
        self._tmux(
            "set-buffer", "-b", buffer, text, ";",
            "paste-buffer", "-p", "-d", "-b", buffer, "-t", self._chosen[0],
        )  # fmt: skip

    def press_enter(self, seen: Screen, word: str) -> bool:
        """Returns whether it did: only if the cursor is as it was `seen`, and `word` still shows.

        The server checks that and sends the key in one step, so no redraw can come between.
        """
        id_, state = self._chosen[0], _OBSTACLES + " #{cursor_x} #{cursor_y}"
        unmoved = f"#{{==:{state},0000 {seen.column} {seen.row}}}"
        condition = f"#{{&&:{unmoved},#{{C:{word}}}}}"
        press = f"send-keys -t '{id_}' Enter ; display-message -p pressed"
        return "pressed" in self._tmux("if-shell", "-F", "-t", id_, condition, press)

    def _tmux(self, *arguments: str) -> str:
        return self._run("tmux", "-u", *arguments)

    def _run(self, *argv: str) -> str:
        try:
            result = subprocess.run(
                argv, stdin=subprocess.DEVNULL, capture_output=True,
                env=child_environment(self._env), timeout=5, encoding="utf-8", errors="replace",
            )  # fmt: skip
        except (OSError, subprocess.TimeoutExpired) as error:
            raise TmuxError(getattr(error, "strerror", f"{argv[0]} does not answer")) from None
        if result.returncode:
            raise TmuxError(result.stderr.strip())
        return result.stdout


STILL_FOR = 0.6
_LOOK_AGAIN = 0.3
_TO_SHOW = 3.0  # how long an agent may take to draw what it was sent


class Typist:
    """A line must begin with eight letters or spaces, since tmux is asked to look for those."""

    def __init__(self, pane: Pane, prompt: re.Pattern[str] = DEFAULT_PROMPT) -> None:
        self.pane, self._prompt = pane, prompt
        self.saw_a_shell = False  # at the last look

    def _has_line(self, screen: Screen, line: str) -> bool:
        return screen.takes_keys and holds_only(screen, line, self._prompt)

    def still_screen(self, line: str) -> Screen | None:
        """The screen, if it stays the same with an empty prompt, or with our line left in it."""
        first = self.pane.look()
        is_empty = first.takes_keys and is_at_empty_prompt(first, self._prompt)
        is_ready = is_empty or self._has_line(first, line)
        self.saw_a_shell = is_ready and self._prompt is DEFAULT_PROMPT and self.pane.is_at_a_shell()
        if not is_ready or self.saw_a_shell:
            return None
        for _ in range(4):
            cancel.pause(STILL_FOR / 4)
            if self.pane.look() != first:
                return None
        return first

    def submit(self, line: str, screen: Screen) -> bool:
        """Enter goes only to a prompt that is seen to hold our line, and never to a dialog."""
        if not self._has_line(screen, line):
            self.pane.paste(line)
            self._wait_until(lambda shown: self._has_line(shown, line))
            cancel.pause(_LOOK_AGAIN)  # an Enter that comes sooner is taken for part of the paste
        if not self._has_line(screen := self.pane.look(), line):
            return False
        if not self.pane.press_enter(screen, line[:8]):
            return False
        return self._wait_until(lambda shown: not holds_only(shown, line, self._prompt))

    def _wait_until(self, condition: Callable[[Screen], bool]) -> bool:
        deadline = time.monotonic() + _TO_SHOW
        while not condition(self.pane.look()):
            if time.monotonic() > deadline:
                return False
            cancel.pause(0.05)
        return True
