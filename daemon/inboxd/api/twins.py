"""Async twins of the synchronous calls."""

from collections.abc import Callable, Coroutine
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def twin(call: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """`call` in a worker thread. Cancelling it ends any wait for a lock or for mail."""

    @wraps(call)
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        from inboxd.engine.threads import in_thread  # synchronous callers are spared anyio

        return await in_thread(partial(call, *args, **kwargs))

    run.__name__ = run.__qualname__ = f"a{call.__name__}"
    return run
