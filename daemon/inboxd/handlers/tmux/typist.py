"""Getting one line of ours submitted at an agent's prompt, and touching nothing else."""

import re
import time
from collections.abc import Callable

from inboxd.handlers.tmux.pane import Pane
from inboxd.handlers.tmux.screen import DEFAULT_PROMPT, Screen, holds_only, is_at_empty_prompt
from inboxd.values import cancel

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
