"""Keeping the engine's companions running, so that the fault of one stops no hook."""

from collections.abc import Sequence

import anyio
from anyio.abc import TaskGroup

from inboxd.engine.failures import safe_cause
from inboxd.engine.shell import Engine
from inboxd.service.config import Companion

_AGAIN_AFTER = 5.0


class Companions:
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
        faults, kind = self._engine.core.faults, type(companion).__name__.strip("_").lower()
        with scope:
            while True:
                try:
                    async with anyio.create_task_group() as group:
                        group.start_soon(self._clear_if_it_lasts, kind)
                        await companion.run(self._engine)
                except* Exception as errors:
                    faults.report(kind, "", safe_cause(errors.exceptions[0]), at_once=True)
                await anyio.sleep(_AGAIN_AFTER)
        faults.clear(kind, "")
        ended.set()

    async def _clear_if_it_lasts(self, kind: str) -> None:
        await anyio.sleep(_AGAIN_AFTER)
        self._engine.core.faults.clear(kind, "")
