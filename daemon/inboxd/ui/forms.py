"""The line at the foot of a screen in which a person types something."""

from collections.abc import Awaitable, Callable
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.widget import Widget
from textual.widgets import Input, Static

from inboxd import InboxdError
from inboxd.ui.words import line

Action = Callable[[str], Awaitable[object]]


class Form(Vertical):
    """If the action is refused, the cause is shown and the text stays, to be corrected."""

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
        self._action: Action | None = None
        self._came_from: Widget | None = None

    def compose(self) -> ComposeResult:
        yield self._label
        yield self._input

    def ask(self, question: str, action: Action, text: str = "") -> None:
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
                if self._action is action:  # else it has asked the next question
                    self.action_close()
