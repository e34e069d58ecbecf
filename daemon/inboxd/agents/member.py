"""A coding agent as a member: holding its mail, and running its courier.

`launch` and a project's host both use this. They differ in how the agent was set up, and in which
process this runs.
"""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

import anyio

import inboxd
from inboxd.agents.approvals import Approvals
from inboxd.agents.clients.base import Client
from inboxd.agents.courier import Courier
from inboxd.agents.driver import Driver, Switchboard
from inboxd.agents.folder import SessionFolder
from inboxd.agents.waking import Waker
from inboxd.mailbox import speakers
from inboxd.runtime.log import safe_cause
from inboxd.runtime.threads import task_group
from inboxd.values.address import Address


def subscription_of(me: Address) -> str:
    """Whoever holds this name is the member."""
    return f"launch:{me}"


async def hold_mail(
    stack: AsyncExitStack, me: Address, where: inboxd.Where, rate_limit: int | None = None,
    max_hops: int | None = None,
) -> inboxd.Listener:  # fmt: skip
    name = subscription_of(me)
    listening = inboxd.listen(
        str(me), name=name, rate_limit=rate_limit, max_hops=max_hops, staged=True, **where
    )
    try:
        return await stack.enter_async_context(listening)
    except inboxd.RefusedError:
        for each in (await inboxd.astatus(str(me), **where)).subscriptions:
            if each.name == name and each.running:
                raise inboxd.RefusedError(
                    f"{me} is launched already, by process {each.pid}; use another name"
                ) from None
        raise


class Member:
    def __init__(
        self, me: Address, inbox: inboxd.Listener, courier: Courier, client: Client, waker: Waker,
        folder: SessionFolder, reporter: inboxd.Reporter, settings: inboxd.Settings,
        approver: str | None, *, is_one_shot: bool = False,
    ) -> None:  # fmt: skip
        self.me, self.courier, self._inbox, self._reporter = me, courier, inbox, reporter
        self.driver = Driver(
            str(me), courier, inbox, client, waker, reporter, settings, folder.mend
        )
        self.driver.approver = approver
        self._ancestor: speakers.Ancestor | None = None
        approvals = Approvals(str(me), approver, settings.where) if approver else None
        self.board = Switchboard(client, self.driver, waker, approvals, is_one_shot=is_one_shot)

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
            if approver := self.driver.approver:
                speakers.mark_person(ancestor.inbox._replace(member=approver))

    async def _keep_marked(self) -> None:
        """The team may be deleted and made again while the agent runs."""
        while True:
            await anyio.sleep(2)
            self._renew_marks()

    def vacate(self) -> None:
        ancestor, self._ancestor = self._ancestor, None
        if ancestor:
            ancestor.remove()
            speakers.vacate(ancestor.inbox)

    async def stage_the_unread(self) -> None:
        """Call this before the agent's first hook is answered, since it may have just one turn."""
        if unread := await self._inbox.take():
            await self.driver.stage(unread)

    async def run(self, say: Callable[[str], None], *more: Callable[[], Awaitable[None]]) -> None:
        """Until it is cancelled. If a task fails, the agent goes on, and its mail stays unread."""

        async def beside_the_agent(task: Callable[[], Awaitable[None]]) -> None:
            try:
                await task()
            except Exception as error:
                cause = f"mail for {self.me} has stopped, until its next start: {safe_cause(error)}"
                say(f"inboxd: {cause}")
                while True:  # the report is made again, in case the state folder is removed
                    self._reporter.report("tasks", cause)
                    await anyio.sleep(2)

        driver = self.driver
        tasks = driver.keep_staging, driver.keep_updating, driver.keep_waking, driver.keep_checking
        async with task_group() as group:
            for task in (*more, *tasks, self._keep_marked):
                group.start_soon(beside_the_agent, task)
