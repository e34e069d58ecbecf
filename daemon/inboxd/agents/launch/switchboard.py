"""Taking the calls on the launcher's socket, and turning away all but the launched agent's."""

import os

from anyio.abc import ByteStream

from inboxd.agents.launch.approvals import Approvals
from inboxd.agents.launch.calls import GONE, Call, Caller
from inboxd.agents.launch.client import Client, Moment
from inboxd.agents.launch.courier import Courier
from inboxd.agents.launch.waking import Waker
from inboxd.runtime import log
from inboxd.runtime.log import safe_cause


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


class Switchboard:
    def __init__(
        self, client: Client, courier: Courier, waker: Waker, approvals: Approvals | None
    ) -> None:
        self._client, self._courier, self._waker = client, courier, waker
        self._approvals = approvals
        self.agent: int | None = None  # the process whose calls count

    async def take(self, stream: ByteStream) -> None:
        async with stream:
            try:
                caller = Caller(stream)
                if self._is_the_agents(call := await caller.read()):
                    await self._route(call, caller)
            except GONE:
                pass
            except Exception as error:  # the hook then prints nothing, and the turn goes on
                log.error("hook_failed", cause=safe_cause(error))

    def _is_the_agents(self, call: Call) -> bool:
        """Teammates and nested runs inherit our hooks, but none can call before the agent has.

        Some agents restart themselves, so once that process has gone a new session may follow it.
        """
        pid, is_start = self._client.process_of(call), call.event == "SessionStart"
        if self.agent is None or (is_start and not _is_running(self.agent)):
            self.agent = pid
        return pid == self.agent

    async def _route(self, call: Call, caller: Caller) -> None:
        self._waker.agent_has_called()
        if call.event == "Monitor":
            await self._waker.attach(caller)
            return
        if self._approvals:
            self._approvals.notice(call)
        if (moment := self._client.moment_of(call)) is Moment.PERMISSION:
            if self._approvals:
                await self._approvals.relay(call, caller)
        elif moment:
            await self._courier.on_hook(moment, call, caller)
