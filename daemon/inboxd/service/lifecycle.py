"""An engine as the whole process: signals, reloads, companions and the watchdog."""

import ctypes
import os
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup

from inboxd.engine.shell import Engine
from inboxd.runtime import log
from inboxd.runtime.log import safe_cause
from inboxd.runtime.terminal import Terminal
from inboxd.runtime.threads import Bell, in_thread, task_group
from inboxd.service.config import Companion, Loaded
from inboxd.values.errors import InboxdError
from inboxd.values.text import counted

if TYPE_CHECKING:
    from inboxd.service.metrics import Metrics

_USUAL_WATCHDOG = 30.0  # as in the unit
_AGAIN_AFTER = 5.0
_M_ARENA_MAX = -8
Loader = Callable[[], Loaded]


def share_one_heap() -> None:
    """Scans move among worker threads, and each thread's own heap would grow to hold an inbox.

    Call it before any thread starts.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)


class Supervisor:
    """Tells systemd how the daemon is doing. Does nothing when systemd did not start it."""

    def __init__(self) -> None:
        path = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + path[1:] if path.startswith("@") else path
        microseconds = os.environ.get("WATCHDOG_USEC", "")
        ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self.watchdog = int(microseconds) / 1e6 if ours and microseconds.isdecimal() else None

    def __bool__(self) -> bool:
        return bool(self._address)

    def tell(self, *assignments: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.setblocking(False)
                sender.sendto("\n".join(assignments).encode(), self._address)


class Companions:
    """Keeps the engine's companions running, so that the fault of one stops no hook."""

    def __init__(self, engine: Engine, group: TaskGroup) -> None:
        self._engine, self._group = engine, group
        self._running: dict[Companion, tuple[anyio.CancelScope, anyio.Event]] = {}

    async def want(self, wanted: Sequence[Companion]) -> None:
        for companion in self._running.keys() - {*wanted}:
            scope, ended = self._running.pop(companion)
            scope.cancel()
            await ended.wait()  # its successor needs its locks and its port
        for companion in {*wanted} - self._running.keys():
            self._running[companion] = anyio.CancelScope(), anyio.Event()
            self._group.start_soon(self._keep_running, companion, *self._running[companion])

    async def _keep_running(
        self, companion: Companion, scope: anyio.CancelScope, ended: anyio.Event
    ) -> None:
        faults, kind = self._engine.core.faults, companion.kind
        with scope:
            while True:
                try:
                    async with anyio.create_task_group() as group:
                        group.start_soon(self._clear_if_it_lasts, kind)
                        await companion.run()
                except* Exception as errors:
                    faults.report(kind, "", safe_cause(errors.exceptions[0]), at_once=True)
                await anyio.sleep(_AGAIN_AFTER)
        faults.clear(kind, "")
        ended.set()

    async def _clear_if_it_lasts(self, kind: str) -> None:
        await anyio.sleep(_AGAIN_AFTER)
        self._engine.core.faults.clear(kind, "")


class Lifecycle:
    def __init__(
        self, engine: Engine, load: Loader | None = None, companions: Sequence[Companion] = (),
        terminal: Terminal | None = None,
    ) -> None:  # fmt: skip
        """With `load`, SIGHUP reloads unless it is the terminal's. Else it stops like SIGTERM."""
        self._terminal = terminal or Terminal()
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
        with anyio.open_signal_receiver(*wanted) as signals, self._terminal.watched():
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
            if number == signal.SIGHUP and self._engine.is_stopping:
                continue  # one closed terminal may send several, and that is no call to hurry
            if number == signal.SIGHUP and self._load and not self._terminal.explains_a_hangup:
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
                self._tell_doctor(
                    f"its last reload failed, so the old config runs until the next: {error}"
                )
                log.error("reload_failed", cause=str(error))
            if not self._engine.is_stopping:
                self._supervisor.tell("READY=1", self._status())

    def _serve_metrics(self, address: tuple[str, int] | None) -> None:
        if address != self._metrics_address:
            from inboxd.service.metrics import Metrics

            self._metrics = self._metrics or Metrics(self._engine, self._is_healthy)
            self._metrics_address = None  # nothing is served if the new address is refused
            self._metrics.serve_at(address)
            self._metrics_address = address

    def _is_healthy(self) -> bool:
        """Handlers are not the engine's workers, so a long hook is no stall."""
        longest = (self._supervisor.watchdog or _USUAL_WATCHDOG) / 2
        return self._engine.is_ready and self._engine.workers.stalled_for() < longest

    def _tell_doctor(self, reload_failure: str | None) -> None:
        self._reload_failed = bool(reload_failure)
        self._engine.bulletin.set_fault(
            "reload", self._engine.core.settings.config or "", reload_failure
        )

    def _status(self) -> str:
        engine, totals = self._engine, self._engine.totals
        return (
            f"STATUS={counted(len(engine.core.takers), 'subscription')},"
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
