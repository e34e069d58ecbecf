"""The dialogs that stop a session: which are open, and their copies with its approver.

A dialog stays on the screen while it is copied, and the first answer wins.
"""

import json
import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial

import anyio

from inboxd import InboxdError
from inboxd.agents.approvals import Approvals
from inboxd.agents.calls import Call, Caller
from inboxd.agents.clients.base import Answered, Client, Dialog
from inboxd.agents.terminal.courier import Moment
from inboxd.runtime.threads import Bell, in_thread, task_group
from inboxd.values.text import one_line

# A call with one of these names shows that its agent or subagent has no dialog open any more.
_MOVED_ON = ("PostToolBatch", "Stop", "SubagentStop", "StopFailure")
_ASK_AGAIN_AFTER = 2.0  # when the approver's inbox cannot be written


def _use_of(call: Call) -> Dialog:
    return Dialog(str(call.input.get("tool_name", "")), call.input.get("tool_input"))


class Dialogs:
    def __init__(
        self, client: Client, approvals: Approvals | None, find_window: Callable[[], str]
    ) -> None:
        self._client, self._approvals, self._find_window = client, approvals, find_window
        # By the id of a subagent or of the dialog, or else by None. It is replaced, never changed.
        self.open: Mapping[object, Dialog] = {}
        self._next_use = Dialog()  # the tool that is about to run, for a dialog that names none
        self._window = "its window"
        self._relayed: dict[anyio.CancelScope, Call] = {}
        self._looked = Bell()

    def note_call(self, call: Call) -> None:
        """Any call, a subagent's too, may show that a dialog has opened or closed."""
        client, key = self._client, call.input.get("agent_id")
        if (moment := client.moments.get(call.name)) and call.name != "Notification":
            self._next_use = _use_of(call) if moment is Moment.BEFORE_TOOL else Dialog()
        if has_dialog := client.has_dialog_at(call):
            dialog = client.dialog_at(call) or self.open.get(key) or self._next_use
            self.open = {**self.open, key: dialog}
        elif has_dialog is False and key in self.open:
            self.open = {its: each for its, each in self.open.items() if its != key}
        # A Yes in the terminal leaves our hook running, so only the calls that follow show it.
        for scope, asked in self._relayed.items():
            has_run = call.name == "PostToolUse" and _use_of(call) == _use_of(asked)
            if key == asked.input.get("agent_id") and (has_run or call.name in _MOVED_ON):
                scope.cancel()

    def note_turn_end(self) -> None:
        """Some agents give no other sign of an Esc."""
        self.open, self._next_use = {}, Dialog()

    async def look(self) -> None:
        known = self.open
        found = await in_thread(partial(self._client.dialogs_now, known))
        if found:
            self._window = await in_thread(self._find_window)
        if self.open is known:
            self.open = found
        self._looked.ring()

    @property
    def detail(self) -> str | None:
        """For `status`: what is asked, and where it can be answered."""
        if not self.open:
            return None
        dialog = next((each for each in self.open.values() if each.tool), self._next_use)
        detail = f"{self._client.title} waits for an answer in {self._window}"
        if self._approvals and (self._relayed or dialog.answered is Answered.BY_THE_CLIENT):
            detail += f", or from {self._approvals.approver}: see `inboxd requests`"
        terms = json.dumps(dialog.input, ensure_ascii=False) if dialog.input else ""
        return detail + (dialog.tool and f". It asks: {one_line(f'{dialog.tool} {terms}', 300)}")

    async def relay(self, call: Call, caller: Caller) -> None:
        """Give the approver's answer to a caller that waits for it, unless that hangs up first."""
        if not self._approvals:
            return
        decision = None

        async def until_hung_up() -> None:
            await caller.stay()
            group.cancel_scope.cancel()

        try:
            async with anyio.create_task_group() as group:
                self._relayed[group.cancel_scope] = call
                group.start_soon(until_hung_up)
                decision = await self._client.decide(call, self._approvals)
                group.cancel_scope.cancel()
        finally:
            del self._relayed[group.cancel_scope]
        if decision:
            await caller.tell(json.dumps(decision))

    async def keep_copying(self) -> None:
        """Copy the dialogs that have no caller waiting, once a look has found them open."""
        if not (approvals := self._approvals):
            return
        await approvals.withdraw_abandoned()
        copies: dict[object, tuple[Dialog, anyio.CancelScope]] = {}
        async with task_group() as group:
            while True:
                await self._looked.wait(_ASK_AGAIN_AFTER if copies else math.inf)
                for key in [key for key in copies if self.open.get(key) != copies[key][0]]:
                    copies.pop(key)[1].cancel()
                for key, dialog in self.open.items():
                    is_ours_to_copy = dialog.tool and dialog.answered is not Answered.BY_A_CALLER
                    if is_ours_to_copy and key not in copies:
                        copies[key] = dialog, anyio.CancelScope()
                        copy = partial(self._copy, approvals, key, dialog)
                        group.start_soon(_keep_trying, copy, copies[key][1])

    async def _copy(self, approvals: Approvals, key: object, dialog: Dialog) -> None:
        if dialog.answered is Answered.IN_ITS_WINDOW:
            await approvals.tell_of(dialog.tool, dialog.input, self._window)
        elif verdict := await approvals.verdict_on(dialog.tool, dialog.input):
            await approvals.pass_on_note(verdict)
            answer = partial(self._client.answer_dialog, key, bool(verdict.approved))
            while not await in_thread(answer):
                await anyio.sleep(_ASK_AGAIN_AFTER)


async def _keep_trying(copy: Callable[[], Awaitable[None]], scope: anyio.CancelScope) -> None:
    with scope:
        while True:
            with suppress(InboxdError):  # `doctor` shows what is wrong with that inbox
                return await copy()
            await anyio.sleep(_ASK_AGAIN_AFTER)
