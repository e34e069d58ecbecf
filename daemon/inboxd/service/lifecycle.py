"""An engine as the whole process: signals, the grace period, reloads and the watchdog."""

import signal
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import anyio

from inboxd.engine import log
from inboxd.engine.shell import Engine
from inboxd.engine.threads import Bell, in_thread, task_group
from inboxd.service.companions import Companions
from inboxd.service.config import Companion, Loaded
from inboxd.service.memory import share_one_heap
from inboxd.service.supervisor import Supervisor
from inboxd.values.errors import InboxdError

if TYPE_CHECKING:
    from inboxd.service.metrics import Metrics

_USUAL_WATCHDOG = 30.0  # as in the unit
Loader = Callable[[], Loaded]


class Lifecycle:
    def __init__(
        self, engine: Engine, load: Loader | None = None, companions: Sequence[Companion] = ()
    ) -> None:
        """With `load`, SIGHUP reloads; without, it stops like SIGTERM."""
        self._engine, self._load, self._first_companions = engine, load, companions
        self._supervisor = Supervisor()
        self._scope = anyio.CancelScope()
        self._reload_wanted = Bell()
        self._reload_failed = False
        self._metrics: Metrics | None = None
        self._metrics_address: tuple[str, int] | None = None

    async def run(self) -> None:
        share_one_heap()
        if watchdog := self._supervisor.watchdog:
            self._engine.core.calm_tick = min(self._engine.core.calm_tick, watchdog / 8)
        if self._load:
            self._serve_metrics(self._engine.core.settings.metrics)
        wanted = [signal.SIGTERM, signal.SIGINT]
        if self._load or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            wanted.append(signal.SIGHUP)
        with anyio.open_signal_receiver(*wanted) as signals:
            async with task_group() as helpers:
                helpers.start_soon(self._obey, signals)
                with self._scope:
                    async with task_group() as group:
                        await group.start(self._engine.run)
                        self._supervisor.tell("READY=1", self._status())
                        helpers.start_soon(self._report)
                        companions = Companions(self._engine, helpers)
                        await companions.want(self._first_companions)
                        helpers.start_soon(self._reload, companions)
                helpers.cancel_scope.cancel()
        totals = self._engine.totals
        log.info("stopped", delivered=totals.delivered, failed=totals.failed, dead=totals.dead)

    async def _obey(self, signals: AsyncIterator[signal.Signals]) -> None:
        async for number in signals:
            if number == signal.SIGHUP and self._load:
                self._reload_wanted.ring()
            elif self._engine.is_stopping or not self._engine.is_ready:
                self._scope.cancel()
            else:
                grace = self._engine.core.settings.grace
                self._supervisor.tell("STOPPING=1")
                running = self._engine.handlers_running
                log.info("stopping", signal=number.name, running=running, grace=grace)
                self._engine.stop()
                self._scope.deadline = anyio.current_time() + grace

    async def _reload(self, companions: Companions) -> None:
        while self._load:
            await self._reload_wanted.wait()
            if self._engine.is_stopping:
                return
            self._supervisor.tell("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
            try:
                settings, subscriptions, wanted = await in_thread(self._load)
                await in_thread(partial(self._serve_metrics, settings.metrics))
                await self._engine.reload(settings, subscriptions)
                await companions.want(wanted)
                log.info("reloaded", subscriptions=len(subscriptions))
                self._tell_doctor(None)
            except InboxdError as error:
                with suppress(InboxdError):
                    await in_thread(
                        partial(self._serve_metrics, self._engine.core.settings.metrics)
                    )
                self._tell_doctor(f"its last reload failed, so the old config runs: {error}")
                log.error("reload_failed", cause=str(error))
            if not self._engine.is_stopping:
                self._supervisor.tell("READY=1", self._status())

    def _serve_metrics(self, address: tuple[str, int] | None) -> None:
        if address != self._metrics_address:
            from inboxd.service.metrics import Metrics

            self._metrics = self._metrics or Metrics(self._engine, self._is_healthy)
            self._metrics_address = None  # as it is if the new one is refused
            self._metrics.serve_at(address)
            self._metrics_address = address

    def _is_healthy(self) -> bool:
        """Handlers are not the engine's workers, so a long hook is no stall."""
        longest = (self._supervisor.watchdog or _USUAL_WATCHDOG) / 2
        return self._engine.is_ready and self._engine.workers.stalled_for() < longest

    def _tell_doctor(self, reload_failure: str | None) -> None:
        self._reload_failed = bool(reload_failure)
        self._engine.fault_file.set(
            "reload", self._engine.core.settings.config or "", reload_failure
        )

    def _status(self) -> str:
        engine, totals = self._engine, self._engine.totals
        return (
            f"STATUS={len(engine.core.subscriptions)} subscriptions,"
            f" {engine.handlers_running} running, {totals.delivered} delivered,"
            f" {totals.failed} failed, {totals.dead} dead"
        ) + ("; the last reload failed, so the old config runs" if self._reload_failed else "")

    async def _report(self) -> None:
        watchdog, status = self._supervisor.watchdog, self._status()
        while self._supervisor:
            if watchdog and self._is_healthy():
                self._supervisor.tell("WATCHDOG=1")
            if status != (status := self._status()):
                self._supervisor.tell(status)
            await anyio.sleep(min(1, (watchdog or 4) / 4))
