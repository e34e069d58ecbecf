"""A coding agent as a member: holding its mail, running its courier, and routing its hooks."""

import json
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace

import anyio

import inboxd
from inboxd.agents.approvals import Approvals
from inboxd.agents.calls import Call, Caller
from inboxd.agents.clients.base import Answered, Client
from inboxd.agents.terminal.courier import Courier
from inboxd.agents.terminal.dialogs import Dialogs
from inboxd.agents.terminal.driver import Driver
from inboxd.agents.terminal.folder import SessionFolder
from inboxd.agents.terminal.waking import Waker
from inboxd.api.listen import listening
from inboxd.journal import bulletins
from inboxd.mailbox import speakers
from inboxd.runtime.log import safe_cause
from inboxd.runtime.threads import task_group
from inboxd.values.address import Address
from inboxd.values.subscription import SESSION_PREFIX, Action, make_subscription


class NameInUseError(inboxd.RefusedError):
    """Another session's host holds that member's mail."""


def subscription_of(me: Address) -> str:
    """Whoever holds this name is the member."""
    return f"{SESSION_PREFIX}{me}"


async def hold_mail(
    stack: AsyncExitStack, me: Address, settings: inboxd.Settings, rate_limit: int | None = None,
    max_hops: int | None = None,
) -> inboxd.Listener:  # fmt: skip
    name = subscription_of(me)
    terms = {"inboxes": str(me), "name": name, "rate_limit": rate_limit, "max_hops": max_hops}
    subscription = make_subscription(Action.SESSION, terms | {"mark_read": True})
    try:
        return await stack.enter_async_context(
            listening(settings, replace(subscription, staged=True))
        )
    except inboxd.RefusedError:
        for each in (await inboxd.astatus(str(me), config=settings)).subscriptions:
            if each.name == name and each.running:
                raise NameInUseError(
                    f"another session is {me} already, with its host in process {each.pid}; use"
                    " another name"
                ) from None
        raise


class Member:
    def __init__(
        self, me: Address, inbox: inboxd.Listener, courier: Courier, client: Client, waker: Waker,
        folder: SessionFolder, reporter: inboxd.Reporter, settings: inboxd.Settings,
        approver: str | None,
    ) -> None:  # fmt: skip
        self.me, self.courier, self._inbox, self._reporter = me, courier, inbox, reporter
        approvals = Approvals(str(me), approver, settings.where) if approver else None
        self._approver, self._dialogs = approver, Dialogs(client, approvals, waker.window)
        self.driver = Driver(
            str(me), courier, inbox, client, waker, reporter, settings, folder, self._dialogs
        )
        self._ancestor: speakers.Ancestor | None = None
        self._client, self._waker, self._state_dir = client, waker, settings.state_dir

    async def route(self, call: Call, caller: Caller) -> None:
        self._waker.agent_has_called()
        self.driver.note_call(call)
        if call.name == "Monitor":
            await self._waker.attach(caller, only_when_idle=bool(call.input.get("only_when_idle")))
            return
        moment, dialog = self._client.moment_of(call), self._client.dialog_at(call)
        if dialog and dialog.answered is Answered.BY_A_CALLER:
            await self._dialogs.relay(call, caller)
        elif moment:
            await self.driver.answer_hook(moment, call, caller)
        elif not call.name and (approval := self._client.approval_of(call)):
            await caller.tell(json.dumps(approval))  # Copilot's PermissionRequest has no name

    def runs_as(self, ancestor: speakers.Ancestor) -> None:
        """From now on, what descends from that process speaks as this member and for no other."""
        earlier, self._ancestor = self._ancestor, ancestor
        speakers.remove_ended_ancestors(ancestor.inbox.root)
        if earlier and earlier != ancestor:
            earlier.remove()
        self._renew_marks()

    def _renew_marks(self) -> None:
        if ancestor := self._ancestor:
            speakers.mark_agent(ancestor.inbox)
            ancestor.save()
            bulletins.post(ancestor.inbox, self.driver.state, self._state_dir)
            if approver := self._approver:
                speakers.mark_person(ancestor.inbox._replace(member=approver))

    async def _keep_up(self) -> None:
        """The team and the state folder may be removed and made again while the agent runs."""
        while True:
            await anyio.sleep(2)
            self._renew_marks()
            cause = (
                f"{self._client.title} gives no proof that its model has had the mail for"
                f" {self.me}, so that is marked read when a turn ends"
            )
            self._reporter.report(
                "proof", cause if self.courier.ledger.gives_proof is False else None
            )

    def vacate(self, *, keeps_name: bool) -> None:
        """A launched agent `keeps_name` for as long as it runs, even with no host."""
        ancestor, self._ancestor = self._ancestor, None
        if ancestor:
            if not keeps_name:
                ancestor.remove()
            speakers.vacate(ancestor.inbox)
            bulletins.post(ancestor.inbox, None, self._state_dir)

    async def stage_the_unread(self) -> None:
        """Call this before the agent's first hook is answered, since it may have just one turn."""
        if unread := await self._inbox.take():
            await self.driver.stage(unread)

    async def run(self) -> None:
        """Until it is cancelled. If a task fails, the agent goes on, and its mail stays unread."""

        async def beside_the_agent(task: Callable[[], Awaitable[None]]) -> None:
            try:
                await task()
            except Exception as error:
                cause = f"mail for {self.me} has stopped, until its next start: {safe_cause(error)}"
                while True:  # the report is made again, in case the state folder is removed
                    self._reporter.report("tasks", cause)
                    await anyio.sleep(2)

        driver = self.driver
        tasks = driver.keep_staging, driver.keep_updating, driver.keep_waking, driver.keep_checking
        async with task_group() as group:
            for task in (*tasks, self._dialogs.keep_copying, self._keep_up):
                group.start_soon(beside_the_agent, task)
