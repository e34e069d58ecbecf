"""`--approvals-to`: an agent's permission dialogs, copied to a member as requests."""

import json
import uuid
from contextlib import suppress

import anyio

import inboxd
from inboxd.agents.calls import Call, Caller, Json
from inboxd.values.address import Address
from inboxd.values.event import shown_sender
from inboxd.values.protocol import WITHDRAWN, note_of, request_id_of

# A call with one of these names shows that its agent or subagent has no dialog open any more.
_MOVED_ON = ("PostToolBatch", "Stop", "SubagentStop", "StopFailure")
_AWAITED: set[str] = set()  # the ids of the requests that this process waits for


class Approvals:
    def __init__(self, me: str, approver: str, where: inboxd.Where) -> None:
        self._me, self._approver, self._where = me, approver, where
        self._open: dict[anyio.CancelScope, Call] = {}

    def close_answered(self, call: Call) -> None:
        """End the requests whose dialogs this call shows to have been answered in the terminal.

        A Yes there leaves our hook running, so we learn of it only from the calls that follow.
        """
        for scope, asked in self._open.items():
            if call.input.get("agent_id") == asked.input.get("agent_id") and (
                call.name in _MOVED_ON
                or (call.name == "PostToolUse" and _use_of(call) == _use_of(asked))
            ):
                scope.cancel()

    async def relay(self, call: Call, caller: Caller) -> None:
        """Ask the approver, and give the verdict to the hook unless the terminal answers first."""
        if call.input.get("tool_name") == "AskUserQuestion":  # a verdict cannot answer a question
            return
        verdict = None

        async def until_hung_up() -> None:
            await caller.stay()
            group.cancel_scope.cancel()

        try:
            async with anyio.create_task_group() as group:
                self._open[group.cancel_scope] = call
                group.start_soon(until_hung_up)
                verdict = await self.verdict_on(*_use_of(call))
                group.cancel_scope.cancel()
        finally:
            del self._open[group.cancel_scope]
        if verdict:
            await caller.tell(json.dumps(_decision(verdict)))

    async def verdict_on(self, tool: object, tool_input: object) -> inboxd.Event | None:
        """The approver's. If this is cancelled or there is none, the request is withdrawn."""
        request_id, verdict = str(uuid.uuid4()), None
        _AWAITED.add(request_id)
        try:
            answer = await inboxd.aask(
                self._approver, sender=self._me, timeout=None, type="permission_request",
                payload={"requestId": request_id, "tool_name": tool, "input": tool_input},
                **self._where,
            )  # fmt: skip
            # The agent can send mail with no dialog, so it could otherwise approve its own request.
            # A namesake in another team is shown as name@team, and so is not the approver either.
            verdict = answer if shown_sender(answer) == self._approver else None
            return verdict
        finally:
            if not verdict:
                await self._withdraw(request_id)
            _AWAITED.discard(request_id)

    async def withdraw_abandoned(self) -> None:
        """A process that was killed has left its requests open, and a verdict would do nothing."""
        approver = Address.parse(self._approver, Address.parse(self._me).team)
        with suppress(inboxd.InboxdError):
            for each in await inboxd.arequests(str(approver), **self._where):
                is_mine = (each.sender_address, each.type) == (self._me, "permission_request")
                if is_mine and (request_id := request_id_of(each)) and request_id not in _AWAITED:
                    await self._withdraw(request_id)

    async def _withdraw(self, request_id: str) -> None:
        with anyio.CancelScope(shield=True), suppress(inboxd.InboxdError):
            await inboxd.asend(
                self._approver, "The dialog takes no answer from here any more.", sender=self._me,
                type=WITHDRAWN, payload={"requestId": request_id}, **self._where,
            )  # fmt: skip


def _use_of(call: Call) -> tuple[object, object]:
    return call.input.get("tool_name"), call.input.get("tool_input")


def _decision(verdict: inboxd.Event) -> Json:
    decision = {"behavior": "allow"}
    if not verdict.approved:
        reason = note_of(verdict) or "no reason was given"
        decision = {"behavior": "deny", "message": f"{verdict.sender} refused this: {reason}"}
    return {"hookSpecificOutput": {"hookEventName": "PermissionRequest", "decision": decision}}
