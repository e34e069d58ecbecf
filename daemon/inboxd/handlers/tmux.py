"""Waking a terminal agent, by typing one fixed line into its tmux pane when that is safe."""

import re
import shutil
import subprocess
import threading
import time
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from inboxd.engine.threads import in_thread
from inboxd.handlers.command import child_environment
from inboxd.mailbox.inbox import load
from inboxd.mailbox.settings import Limits
from inboxd.values import cancel
from inboxd.values.address import Inbox
from inboxd.values.entry import sender_of, text_key
from inboxd.values.errors import FileError, UsageError
from inboxd.values.event import Event, inbox_of
from inboxd.values.outcome import DONE, Job, Outcome

DEFAULT_PROMPT = r"^[\s│]*[>\u276f›]\s$"
STILL_FOR = 0.6
REMINDERS = 3
REMIND_AFTER = 60.0
_LOOK_AGAIN = 0.3
_SHELL_SAFE = re.compile(r"\w[\w.-]*")
_STYLE = re.compile(r"\x1b\[([\d;:]*)m|\x1b\].*?(?:\x07|\x1b\\)")

# Two subscriptions may name one pane, and must not type into it at once.
_typing: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


class Screen(NamedTuple):
    takes_keys: bool
    column: int
    row: int
    lines: list[str]
    pane_id: str = ""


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


def _cells(line: str) -> list[tuple[str, bool]]:
    """Each cell of a captured line, and whether it is dim."""
    cells: list[tuple[str, bool]] = []
    dim = False
    for index, piece in enumerate(_STYLE.split(line)):
        if index % 2 == 0:
            for character in piece:
                if not unicodedata.combining(character):
                    wide = unicodedata.east_asian_width(character) in "WF"
                    cells += [(character, dim), *[("", dim)] * wide]
        elif piece is not None:
            # Colours carry numbers of their own, which are not attributes.
            for code in re.sub(r"\b[345]8;(5;\d+|2;\d+;\d+;\d+)", "39", piece).split(";"):
                dim = code == "2" or (dim and code not in ("", "0", "22"))
    return cells


def is_at_empty_prompt(screen: Screen, prompt: re.Pattern[str]) -> bool:
    """The prompt ends at the cursor, and nothing follows but a dim hint or the edge of a box."""
    cells = _cells(screen.lines[screen.row]) if screen.row < len(screen.lines) else []
    cells += [(" ", False)] * (screen.column - len(cells))
    before = "".join(character for character, _ in cells[: screen.column])
    after = "".join(character for character, dim in cells[screen.column :] if not dim)
    at_cursor = any(found.end() == len(before) for found in prompt.finditer(before))
    return at_cursor and after.strip() in ("", "│")


class _TmuxError(Exception):
    pass


@dataclass
class _Nudge:
    covers: set[bytes]  # the mail that was unread then
    at: float
    reminders: int


class TmuxHandler:
    """A delivery stays pending until its mail is read, or the reminders are used up."""

    def __init__(
        self, pane: str, prompt: re.Pattern[str], env: Mapping[str, str], limits: Limits, once: bool
    ) -> None:
        if not shutil.which("tmux", path=env.get("PATH")):
            raise UsageError("tmux is not on the PATH")
        self._pane, self._prompt, self._env, self._limits = pane, prompt, env, limits
        self._reminders = 0 if once else REMINDERS
        self._nudges: dict[Inbox, _Nudge] = {}

    async def __call__(self, job: Job) -> Outcome:
        return await in_thread(partial(self._run, job.event))

    def _run(self, event: Event) -> Outcome:
        inbox = inbox_of(event)
        if not (_SHELL_SAFE.fullmatch(inbox.member) and _SHELL_SAFE.fullmatch(inbox.team)):
            return Outcome("rejected", "the inbox's address is not safe to type into a shell")
        try:
            return self._nudge_if_due(inbox, event)
        except FileError:
            return Outcome("held", "waiting until the inbox can be read", after=_LOOK_AGAIN)
        except _TmuxError as error:
            return Outcome("held", f"tmux pane {self._pane}: {error}", after=1, fault=True)

    def _unread(self, inbox: Inbox, event: Event) -> tuple[bytes | None, set[bytes]]:
        """The event's fingerprint if it is still unread, and those of all the unread mail."""
        document = load(inbox, self._limits).document
        unread = document.unread()
        fingerprints = {document.fingerprints[index] for index in unread}
        for index in unread:
            entry = document.entry(index)
            if (entry[text_key(entry)], sender_of(entry)) == (event.text, event.sender):
                return document.fingerprints[index], fingerprints
        return None, fingerprints

    def _nudge_if_due(self, inbox: Inbox, event: Event) -> Outcome:
        mine, unread = self._unread(inbox, event)
        if not unread:
            self._nudges.pop(inbox, None)
        if not mine:
            return DONE
        last = self._nudges.get(inbox)
        reminders = self._reminders
        if last and mine in last.covers:
            if not last.reminders:
                return DONE
            if time.monotonic() - last.at < REMIND_AFTER:
                return Outcome("held", "nudged; waiting for the agent to read", after=0.5)
            reminders = last.reminders - 1
        with _typing[self._pane]:
            if not (pane_id := self._ready_pane()):
                reason = f"waiting for pane {self._pane} to be still at an empty prompt"
                return Outcome("held", reason, after=_LOOK_AGAIN)
            mine, unread = self._unread(inbox, event)
            if not mine:
                return DONE
            # An Enter that comes with the text is taken for part of a paste. The server sends it,
            # so that our death cannot leave the line there as a draft.
            self._tmux(
                "send-keys", "-t", pane_id, "-l", f"You have mail. Run: inboxd read {inbox}", ";",
                "if-shell", "-b", "sleep 0.1", f"send-keys -t '{pane_id}' Enter",
            )  # fmt: skip
        self._nudges[inbox] = _Nudge(unread, time.monotonic(), reminders)
        return Outcome("held", "nudged; waiting for the agent to read", after=0)

    def _ready_pane(self) -> str | None:
        first = self._look()
        if not first.takes_keys or not is_at_empty_prompt(first, self._prompt):
            return None
        for _ in range(4):
            cancel.pause(STILL_FOR / 4)
            if self._look() != first:
                return None
        return first.pane_id

    def _look(self) -> Screen:
        state = "#{pane_in_mode}#{pane_dead}#{pane_input_off}#{pane_synchronized}"
        target = exact_target(self._pane)
        *lines, status = self._tmux(
            "capture-pane", "-p", "-e", "-t", target, ";",
            "display-message", "-p", "-t", target, state + " #{cursor_x} #{cursor_y} #{pane_id}",
        ).removesuffix("\n").split("\n")  # fmt: skip
        obstacles, column, row, pane_id = status.split()
        return Screen(not obstacles.strip("0"), int(column), int(row), lines, pane_id)

    def _tmux(self, *arguments: str) -> str:
        try:
            result = subprocess.run(
                ["tmux", "-u", *arguments], stdin=subprocess.DEVNULL, capture_output=True,
                env=child_environment(self._env), timeout=5, encoding="utf-8", errors="replace",
            )  # fmt: skip
        except (OSError, subprocess.TimeoutExpired) as error:
            raise _TmuxError(getattr(error, "strerror", "tmux does not answer")) from None
        if result.returncode:
            raise _TmuxError(result.stderr.strip())
        return result.stdout
