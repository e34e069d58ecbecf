"""Starting a turn: through a monitor, by the agent's own means, or else by typing into tmux."""

import math
import os
import time
from contextlib import suppress
from functools import partial

import anyio

from inboxd.agents.launch.calls import GONE, Caller
from inboxd.agents.launch.client import Client, Plan
from inboxd.runtime.threads import Bell, in_abandonable_thread, in_thread
from inboxd.runtime.tmux import Pane, TmuxError, Typist

# Claude Code drops a monitor's lines that come faster than this.
_BURST, _SECONDS_A_LINE = 6, 2.3
_FOR_A_MONITOR = 10.0  # its settings may rule monitors out, which shows only in that none comes


def own_pane() -> str | None:
    """A program inherits TMUX_PANE even where it has a terminal of its own, as in an editor."""
    if (target := os.environ.get("TMUX_PANE")) and os.isatty(0):
        with suppress(TmuxError, ValueError):
            (pane := Pane(target, {})).find()
            return target if pane.terminal == os.ttyname(0) else None
    return None


class Waker:
    def __init__(self, client: Client, plan: Plan, pane: str | None) -> None:
        self.bell = Bell()  # rung when waking may have become due
        self.monitor: Caller | None = None
        self.is_headless = plan.is_headless
        self.has_had_monitor = False
        self._type_from = math.inf
        self._client, self._plan = client, plan
        may_need_it = client.wakes_mid_turn or not plan.can_be_woken
        self._typist = Typist(Pane(pane, {})) if pane and may_need_it else None
        self._paid_until = 0.0

    def agent_has_called(self) -> None:
        """Before that, its screen may be a dialog that looks like a prompt."""
        wait = _FOR_A_MONITOR if self._plan.can_be_woken else 0
        self._type_from = min(self._type_from, time.monotonic() + wait)

    @property
    def is_possible(self) -> bool:
        if self.monitor or self._plan.is_headless:
            return bool(self.monitor)
        if self._typist:
            return self._type_from < math.inf
        return self._plan.can_be_woken and not self._client.wakes_mid_turn

    async def attach(self, monitor: Caller) -> None:
        """Returns when it hangs up."""
        self.monitor, self.has_had_monitor = monitor, True
        self.bell.ring()
        await monitor.stay()
        if self.monitor is monitor:
            self.monitor = None

    async def wake(self, text: str) -> bool:
        if self.monitor:
            self._paid_until = max(self._paid_until, now := time.monotonic()) + _SECONDS_A_LINE
            await anyio.sleep(max(0, self._paid_until - now - _BURST * _SECONDS_A_LINE))
        with suppress(*GONE, TmuxError, anyio.ClosedResourceError):
            if self.monitor:
                await self.monitor.push(text)
                return True
            if self._typist:
                is_due = time.monotonic() >= self._type_from
                return is_due and await in_thread(partial(_type, self._typist, text))
            return await in_abandonable_thread(partial(self._client.wake, text))
        return False


def _type(typist: Typist, line: str) -> bool:
    typist.pane.find()
    screen = typist.still_screen(line)
    return bool(screen and typist.submit(line, screen))
