"""Starting a turn: through a monitor, by the agent's own means, or else by typing into tmux.

A monitor is a call from the agent that stays open. Each line that we send to it starts a turn.
"""

import math
import os
import time
from contextlib import suppress
from functools import partial

import anyio

from inboxd.agents.calls import GONE, Caller
from inboxd.agents.clients.base import Client, Plan, UnknownScreenError
from inboxd.agents.terminal.courier import Reach
from inboxd.handlers.tmux import Pane, TmuxError, Typist
from inboxd.runtime.processes import terminal_of
from inboxd.runtime.threads import Bell, in_abandonable_thread, in_thread

# An agent's settings may keep its monitor from starting. If none connects in time, we type.
_MONITOR_PATIENCE = 10.0
_PROMPT_IS_TAKEN = "its tmux pane shows no empty prompt, as with a draft, a dialog or copy mode"


def own_pane(terminal: str | None = None) -> str | None:
    """The tmux pane that is our terminal, or else this `terminal`, if any.

    TMUX_PANE alone does not say: a program in an editor's terminal inherits the editor's.
    """
    if target := os.environ.get("TMUX_PANE"):
        with suppress(TmuxError, ValueError, OSError):
            (pane := Pane(target, {})).find()
            return target if pane.terminal == (terminal or os.ttyname(0)) else None
    return None


class Waker:
    def __init__(self, client: Client, plan: Plan, pane: str | None) -> None:
        self.bell = Bell()  # rung when waking may have become due
        self._monitor: Caller | None = None
        self._monitors_reach = Reach.ANY_TIME
        self._type_from = math.inf
        self._client, self._plan, self._pane = client, plan, pane
        may_need_typing = client.wakes_by_monitor or not plan.can_be_woken
        self._spare_typist = Typist(Pane(pane, {})) if pane else None
        self._typist = self._spare_typist if may_need_typing else None

    def agent_has_called(self) -> None:
        """Allow typing. Until now, the screen may have been a dialog that looks like a prompt."""
        wait = _MONITOR_PATIENCE if self._plan.can_be_woken else 0
        self._type_from = min(self._type_from, time.monotonic() + wait)

    @property
    def has_agent_called(self) -> bool:
        return self._type_from < math.inf

    @property
    def reach(self) -> Reach:
        wakes_by_monitor = self._client.wakes_by_monitor
        if self._monitor:
            return self._monitors_reach
        if self._plan.is_one_shot:
            return Reach.NEVER
        if self._typist:
            return Reach.WHEN_IDLE if self.has_agent_called else Reach.NEVER
        return Reach.WHEN_IDLE if self._plan.can_be_woken and not wakes_by_monitor else Reach.NEVER

    def window(self) -> str:
        """Where a person finds the agent. Runs in a thread."""
        if target := self._pane or own_pane(terminal_of(os.getppid()) or "none"):
            with suppress(TmuxError, ValueError):
                (pane := Pane(target, {})).find()
                return f"the tmux pane {pane.name}"
        return f"its window, in {os.getcwd()}"

    @property
    def obstacle(self) -> str:
        """What keeps a wake from being sent, when one is."""
        return _PROMPT_IS_TAKEN if self._typist else self._client.wake_obstacle

    async def attach(self, monitor: Caller, *, only_when_idle: bool = False) -> None:
        """Wake the agent through this monitor. Returns when the monitor hangs up."""
        self._monitor = monitor
        self._monitors_reach = Reach.WHEN_IDLE if only_when_idle else Reach.ANY_TIME
        self.bell.ring()
        await monitor.stay()
        if self._monitor is monitor:
            self._monitor = None

    async def wake(self, text: str, title: str | None = None) -> bool:
        """Returns whether the text was sent, which does not prove that a turn has begun.

        `title` is for a conversation that this would be the first prompt of.
        """
        with suppress(*GONE, TmuxError, anyio.ClosedResourceError):
            if self._monitor:
                await self._monitor.push(text)
                return True
            if self._typist:
                is_due = time.monotonic() >= self._type_from
                return is_due and await in_thread(partial(_type, self._typist, text))
            try:
                return await in_abandonable_thread(partial(self._client.wake, text, title))
            except UnknownScreenError:
                if self._spare_typist and self.has_agent_called:
                    return await in_thread(partial(_type, self._spare_typist, text))
        return False


def _type(typist: Typist, line: str) -> bool:
    typist.pane.find()
    screen = typist.still_screen(line)
    return bool(screen and typist.submit(line, screen))
