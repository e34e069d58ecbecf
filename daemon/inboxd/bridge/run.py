"""The bridge as a whole: its parts side by side, and a new session whenever the server is back."""

from contextlib import ExitStack, suppress

import anyio

import inboxd
from inboxd.api.bridge_config import BridgeConfig
from inboxd.bridge.directory import Directory
from inboxd.bridge.inbound import Inbound
from inboxd.bridge.link import BUCKET, FAILURES, Link, cause_of
from inboxd.bridge.outbound import Outbound
from inboxd.journal.locks import Owner
from inboxd.mailbox import remotes
from inboxd.mailbox.settings import CURRENT, Settings
from inboxd.runtime import log
from inboxd.runtime.threads import in_thread, task_group

_AFTER_A_FAILURE, _AFTER_A_REFUSAL = 0.5, 5.0


async def run_bridge(
    config: BridgeConfig, settings: Settings, *, force: bool = False, gives_up: bool = False
) -> None:
    """Until cancelled. If it `gives_up`, a refusal before its first success is raised."""
    CURRENT.set(settings)  # for every call of the API from here
    with ExitStack() as stack:
        owner = Owner(settings.state_dir, remotes.OWNER)
        if not await in_thread(lambda: owner.try_acquire(0.25)):
            raise inboxd.RefusedError(f"a bridge is running already for {settings.state_dir}")
        stack.callback(owner.release)
        importer = stack.enter_context(inboxd.Importer())
        await _Bridge(config, settings, importer, force, gives_up).run()


class _Bridge:
    def __init__(
        self, config: BridgeConfig, settings: Settings, importer: inboxd.Importer, force: bool,
        gives_up: bool,
    ) -> None:  # fmt: skip
        self._config, self._gives_up = config, gives_up
        self._link = Link(config, self._on_loss)
        self._directory = Directory(config, settings, force)
        self._outbound = Outbound(self._directory, self._link, settings.limits)
        self._inbound = Inbound(self._directory, settings, importer)
        self._session = anyio.CancelScope()
        self._is_closing = False

    async def run(self) -> None:
        await self._directory.refresh()
        try:
            async with task_group() as group:
                group.start_soon(self._directory.keep_fresh)
                group.start_soon(self._outbound.run)
                while True:
                    await anyio.sleep(await self._try_session())
        finally:
            self._is_closing = True
            await self._link.close()

    def _on_loss(self, cause: str) -> None:
        self._session.cancel()
        self._outbound.release()
        # One line for an outage, though each try may fail in another way.
        earlier = self._directory.problems.get("server", "")
        if not self._is_closing and not (" is away" in earlier and " is away" in cause):
            self._directory.set_problem("server", cause)

    async def _try_session(self) -> float:
        """Returns how long to wait before the next."""
        try:
            await self._link.connect()
            with anyio.CancelScope() as self._session:
                await self._run_session()
        except* inboxd.RefusedError as errors:
            refusal = errors.exceptions[0]
        except* FAILURES as errors:
            self._on_loss(self._link.away(cause_of(errors.exceptions[0])))
            refusal = None
        else:
            refusal = None
        if refusal and self._gives_up:
            raise refusal
        if refusal:
            self._on_loss(str(refusal))
        return _AFTER_A_REFUSAL if refusal else _AFTER_A_FAILURE

    async def _run_session(self) -> None:
        link, directory = self._link, self._directory
        # A plain subscription hears each change to the bucket, and costs the server no consumer.
        news = await link.client.subscribe(f"$KV.{BUCKET}.*", cb=directory.on_announcement)
        try:
            await directory.join(link)
            directory.set_problem("server", None)
            self._outbound.release()
            self._gives_up = False
            log.info("bridge_ready", host=directory.host, server=self._config.servers)
            for cause in directory.teams_awaited():
                log.info("waiting", cause=cause)
            async with task_group() as group:
                group.start_soon(self._inbound.run, link.jetstream)
                await directory.keep_announcing()
                group.cancel_scope.cancel()
        finally:
            directory.bucket = None
            with anyio.move_on_after(1, shield=True), suppress(*FAILURES):
                await news.unsubscribe()
