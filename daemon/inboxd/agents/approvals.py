"""`--approvals-to`: what an agent's dialogs ask, put to a member as requests."""

import re
import uuid
from collections.abc import Sequence
from contextlib import suppress

import anyio

import inboxd
from inboxd.agents.calls import Json
from inboxd.values.address import Address
from inboxd.values.event import shown_sender
from inboxd.values.protocol import (
    DIALOGS,
    QUESTION,
    WINDOW,
    WITHDRAWN,
    note_of,
    request_id_of,
)

_AWAITED: set[str] = set()  # the ids of the requests that this process waits for


class Approvals:
    """A request whose wait is cancelled, or ends with no word from the approver, is withdrawn."""

    def __init__(self, me: str, approver: str, where: inboxd.Where) -> None:
        self._me, self.approver, self._where = me, approver, where

    async def verdict_on(self, tool: object, tool_input: object) -> inboxd.Event | None:
        return await self._ask("permission_request", None, {"tool_name": tool, "input": tool_input})

    async def verdict_on_plan(self, plan: str) -> inboxd.Event | None:
        return await self._ask("plan_approval_request", plan, {})

    async def answer_to(self, question: str, choices: Sequence[tuple[str, str]]) -> str | None:
        """Each choice is a label and what it means. Numbers in an answer stand for labels."""
        labels = {str(number): label for number, (label, _) in enumerate(choices, 1)}
        listed = (f"{n}. {': '.join(filter(None, each))}" for n, each in enumerate(choices, 1))
        text = "\n".join([question, *listed])
        if not (answer := await self._ask(QUESTION, text, {"choices": [*labels.values()]})):
            return None
        numbers = re.split(r"[\s,]+", answer.text.strip())
        is_of_numbers = set(numbers) <= labels.keys() and answer.text.strip() not in labels.values()
        return ", ".join(labels[each] for each in numbers) if is_of_numbers else answer.text

    async def tell_of(self, tool: object, tool_input: object, window: str) -> None:
        """For a dialog that takes no answer from us. Cancel this when it has closed."""
        payload = {"tool_name": tool, "input": tool_input, WINDOW: window}
        await self._ask("permission_request", None, payload)

    async def pass_on_note(self, verdict: inboxd.Event) -> None:
        """For a dialog that has no place for one. A rejection's must come before the next tool."""
        if note := note_of(verdict):
            deed = "approved" if verdict.approved else "refused"
            with suppress(inboxd.InboxdError):  # the verdict matters more, and `log` has the note
                await inboxd.asend(
                    self._me, f"{self.approver} {deed} what you asked, with this note: {note}",
                    sender="inboxd", task=False, priority=None if verdict.approved else "urgent",
                    **self._where,
                )  # fmt: skip

    async def _ask(self, type_: str, text: str | None, payload: Json) -> inboxd.Event | None:
        request_id, word = str(uuid.uuid4()), None
        _AWAITED.add(request_id)
        try:
            answer = await inboxd.aask(
                self.approver, text, sender=self._me, timeout=None, type=type_,
                payload={"requestId": request_id, **payload}, **self._where,
            )  # fmt: skip
            # The agent can send mail with no dialog, so it could otherwise approve its own request.
            # A namesake in another team is shown as name@team, and so is not the approver either.
            word = answer if shown_sender(answer) == self.approver else None
            return word
        finally:
            if not word:
                await self._withdraw(request_id)
            _AWAITED.discard(request_id)

    async def withdraw_abandoned(self) -> None:
        """A process that was killed has left its requests open, and an answer would do nothing."""
        approver = Address.parse(self.approver, Address.parse(self._me).team)
        with suppress(inboxd.InboxdError):
            for each in await inboxd.arequests(str(approver), **self._where):
                is_mine = each.sender_address == self._me and each.type in DIALOGS
                if is_mine and (request_id := request_id_of(each)) and request_id not in _AWAITED:
                    await self._withdraw(request_id)

    async def _withdraw(self, request_id: str) -> None:
        with anyio.CancelScope(shield=True), suppress(inboxd.InboxdError):
            await inboxd.asend(
                self.approver, "The dialog takes no answer from here any more.", sender=self._me,
                type=WITHDRAWN, payload={"requestId": request_id}, priority="quiet", **self._where,
            )  # fmt: skip
