"""The bridge as a whole: its parts side by side, and a new session whenever the server is back."""

import os
from contextlib import ExitStack, suppress
from functools import partial

import anyio
from filelock import BaseFileLock, FileLock, Timeout

import inboxd
from inboxd import Settings
from inboxd.bridge.directory import Directory
from inboxd.bridge.inbound import Inbound
from inboxd.bridge.link import BUCKET, FAILURES, Link, cause_of
from inboxd.bridge.outbound import Outbound
from inboxd.runtime import disk, log, remotes
from inboxd.runtime.threads import in_thread, task_group
from inboxd.values.bridge_options import BridgeConfig

_AFTER_A_FAILURE, _AFTER_A_REFUSAL = 0.5, 5.0  # seconds until we connect again


async def run_bridge(
    config: BridgeConfig, settings: Settings, *, force: bool = False, gives_up: bool = False
) -> None:
    """Run until cancelled. With `gives_up`, a refusal before the first connection is raised."""
    # The settings are applied so that a config in mid-edit does not reach the calls that we make.
    with settings.applied(), ExitStack() as stack:
        path = f"{settings.state_dir}/owners/{remotes.LOCK_FILE}"
        lock = FileLock(path, mode=0o600, thread_local=False)
        stack.callback(lock.release)
        await in_thread(partial(_become_the_only_bridge, lock, settings.state_dir))
        importer = stack.enter_context(inboxd.Importer())
        reporter = stack.enter_context(inboxd.Reporter(remotes.FAULT_KIND))
        directory = Directory(config, settings, reporter, force)
        await _Bridge(config, directory, Inbound(directory, settings, importer), gives_up).run()


def _become_the_only_bridge(lock: BaseFileLock, state_dir: str) -> None:
    with disk.naming(lock.lock_file, "lock"):
        os.makedirs(os.path.dirname(lock.lock_file), 0o700, exist_ok=True)
        try:
            # `doctor` holds the lock for a moment when it checks whether a bridge runs.
            lock.acquire(timeout=0.25, poll_interval=0.01)
        except Timeout:
            raise inboxd.RefusedError(f"a bridge is running already for {state_dir}") from None


class _Bridge:
    def __init__(
        self, config: BridgeConfig, directory: Directory, inbound: Inbound, gives_up: bool
    ) -> None:
        self._config, self._gives_up = config, gives_up
        self._directory, self._inbound = directory, inbound
        self._link = Link(config, self._on_loss)
        self._outbound = Outbound(directory, self._link)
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
        self._outbound.note_tried()
        # An outage keeps its first cause, or each try that fails differently would be logged.
        earlier = self._directory.faults.get("server", "")
        if not self._is_closing and not (" is away" in earlier and " is away" in cause):
            self._directory.report("server", cause)

    async def _try_session(self) -> float:
        """Carry mail for as long as one connection lasts. Returns the wait before the next try."""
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
            directory.report("server", None)
            self._outbound.note_tried()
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
