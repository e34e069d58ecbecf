"""The bridge as a whole: its parts side by side, connecting again whenever the server is back."""

from contextlib import ExitStack, suppress
from functools import partial

import anyio

import inboxd
from inboxd import Settings
from inboxd.api.oneshot import after_scan
from inboxd.bridge.config import BridgeConfig
from inboxd.bridge.directory import Directory
from inboxd.bridge.inbound import Inbound
from inboxd.bridge.landing import Landing
from inboxd.bridge.link import FAILURES, Link, cause_of
from inboxd.bridge.outbound import Outbound
from inboxd.bridge.stream import BUCKET, is_refusal
from inboxd.bridge.transit import Transit
from inboxd.journal.locks import Owner, as_the_only
from inboxd.mailbox import remotes
from inboxd.runtime import log
from inboxd.runtime.threads import in_thread, task_group

_AFTER_A_FAILURE, _AFTER_A_REFUSAL = 0.5, 5.0  # seconds until we connect again


async def run_bridge(
    config: BridgeConfig, settings: Settings, *, force: bool = False, gives_up: bool = False
) -> None:
    """Run until cancelled. With `gives_up`, a refusal before the first connection is raised."""
    # The settings are applied so that a config in mid-edit does not reach the calls that we make.
    with settings.applied(), ExitStack() as stack:
        # This fails while an older inboxd has the journal open, as its bridge would.
        await in_thread(partial(after_scan, settings, (), lambda _: None))
        lock = stack.enter_context(as_the_only(settings.state_dir, remotes.FAULT_KIND))
        importer = stack.enter_context(inboxd.Importer())
        reporter = stack.enter_context(inboxd.Reporter(remotes.FAULT_KIND))
        directory = Directory(config, settings, reporter, force)
        async with task_group() as group:
            group.start_soon(_keep, lock)
            await _Bridge(config, settings, directory, importer, gives_up).run()


async def _keep(lock: Owner) -> None:
    """Lock the file again whenever it has been removed or replaced."""
    while True:
        await anyio.sleep(1)
        if not lock.is_held:
            with suppress(inboxd.FileError):
                await in_thread(lock.try_acquire)


class _Bridge:
    def __init__(
        self, config: BridgeConfig, settings: Settings, directory: Directory,
        importer: inboxd.Importer, gives_up: bool,
    ) -> None:  # fmt: skip
        self._config, self._gives_up, self._directory = config, gives_up, directory
        self._link = link = Link(config, self._on_loss)
        self._transit = transit = Transit(directory, link, settings.state_dir)
        self._inbound = Inbound(directory, link, Landing(directory, settings, importer), transit)
        self._outbound = Outbound(directory, settings, transit)
        self._connected = anyio.CancelScope()
        self._is_closing = False

    async def run(self) -> None:
        await self._directory.refresh()
        await in_thread(self._transit.load)
        try:
            async with task_group() as group:
                group.start_soon(self._directory.keep_fresh)
                group.start_soon(
                    self._directory.presence.keep_looking, lambda: self._directory.view
                )
                group.start_soon(self._inbound.keep_putting_back)
                group.start_soon(self._inbound.keep_telling_senders)
                group.start_soon(self._outbound.serve_guests)
                group.start_soon(self._outbound.serve_visitors)
                while True:
                    await anyio.sleep(await self._try_connection())
        finally:
            self._is_closing = True
            await self._link.close()

    def _on_loss(self, cause: str) -> None:
        self._connected.cancel()
        self._outbound.note_tried()
        # An outage keeps its first cause, or each try that fails differently would be logged.
        earlier = self._directory.faults.get("server", "")
        if (
            not self._is_closing
            and not (self._gives_up and self._link.refusal)
            and not (" is away" in earlier and " is away" in cause)
        ):
            self._directory.report("server", cause)

    async def _try_connection(self) -> float:
        """Carry mail for as long as one connection lasts. Returns the wait before the next try."""
        link = self._link
        refusal: BaseException | None = None
        try:
            await link.connect()
            with anyio.CancelScope() as self._connected:
                await self._run_connection()
        except* inboxd.RefusedError as errors:
            refusal = errors.exceptions[0]
        except* FAILURES as errors:
            link.note_failure(error := errors.exceptions[0])
            if is_refusal(error):
                refusal = inboxd.RefusedError(link.says(f"refuses us: {cause_of(error)}"))
            elif not link.refusal:
                self._on_loss(link.away(cause_of(error)))
        refusal = refusal or link.refusal
        if refusal and self._gives_up:
            raise refusal
        if refusal:
            self._on_loss(str(refusal))
        return _AFTER_A_REFUSAL if refusal else _AFTER_A_FAILURE

    async def _run_connection(self) -> None:
        link, directory = self._link, self._directory
        # A plain subscription hears each change to the bucket, and costs the server no consumer.
        news = await link.client.subscribe(f"$KV.{BUCKET}.*", cb=directory.on_announcement)
        try:
            self._transit.begin_connection()
            await directory.join(link)
            async with task_group() as group:
                if self._config.domain:
                    group.start_soon(directory.keep_watching)
                group.start_soon(self._inbound.run, is_fetching := anyio.Event())
                await is_fetching.wait()
                group.start_soon(self._inbound.keep_giving_confirmations)
                group.start_soon(self._transit.keep_auditing)
                self._note_ready()
                await directory.keep_announcing()
                group.cancel_scope.cancel()
        finally:
            if anyio.current_effective_deadline() < 0 and not self._connected.cancel_called:
                with anyio.move_on_after(1, shield=True), suppress(*FAILURES):
                    await directory.say_goodbye()  # the whole bridge is being stopped
            directory.bucket = None
            with anyio.move_on_after(1, shield=True), suppress(*FAILURES):
                await news.unsubscribe()

    def _note_ready(self) -> None:
        self._directory.report("server", None)
        self._outbound.note_tried()
        self._gives_up = False
        log.info("bridge_ready", host=self._directory.host, server=self._config.servers)
        for cause in self._directory.teams_awaited():
            log.warning("waiting", cause=cause)
