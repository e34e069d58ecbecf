"""What the public calls have in common: their help, their async twins, and their settings."""

import inspect
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar, Unpack, get_args

from inboxd.mailbox.settings import Settings, Where, resolve, resolve_despite_errors
from inboxd.runtime import log
from inboxd.values.errors import ConfigError, NotFoundError, TeamNotFoundError
from inboxd.values.options import options_of

F = TypeVar("F", bound=Callable[..., Any])

ADDRESS = "member@team. A bare name means the team in a name@team sender."
ADDRESSES = "Each is member@team, and either side may be a glob. Default: all."
MESSAGE = "An Event, its id, a unique prefix of that, or the entry's own id."
POLL = "Use no file events, and look this often, in seconds."


def explained(**arguments: str) -> Callable[[F], F]:
    """The keys of an `Unpack[...]` carry their own explanations."""

    def decorate(call: F) -> F:
        unpacked = (get_args(each) for each in call.__annotations__.values())
        keys = [args[0] for args in unpacked if args and hasattr(args[0], "__total__")]
        lines = arguments | {
            name: o.explanation for each in keys for name, o in options_of(each).items()
        }
        table = "\n".join(f"    {name}: {text}" for name, text in lines.items())
        call.__doc__ = inspect.cleandoc(call.__doc__ or "") + f"\n\nArguments:\n{table}"
        return call

    return decorate


P = ParamSpec("P")
T = TypeVar("T")


def twin(
    call: Callable[P, T], instead: Callable[..., Coroutine[Any, Any, T]] | None = None
) -> Callable[P, Coroutine[Any, Any, T]]:
    """`call` in a worker thread, where cancelling ends any wait; or else `instead`, in its name."""

    @wraps(call)
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        from inboxd.runtime.threads import in_thread  # synchronous callers are spared anyio

        if instead:
            return await instead(*args, **kwargs)
        return await in_thread(partial(call, *args, **kwargs))

    run.__name__ = run.__qualname__ = f"a{call.__name__}"
    return run


@contextmanager
def mail_settings(where: Where, *, by_id: bool = False) -> Iterator[Settings]:
    """With a broken config, what is right in it is used, and the defaults for the rest.

    If the team or the message is then not found, the config is the likely cause, and is raised.
    """
    broken = None
    try:
        resolved = resolve(where)
    except ConfigError as error:
        if where.get("config"):
            raise
        resolved, broken = resolve_despite_errors(where), error
    try:
        yield resolved
    except NotFoundError as error:
        if broken and (by_id or isinstance(error, TeamNotFoundError)):
            raise broken from None
        raise
    if broken:
        log.warning("config_ignored", cause=str(broken))


@explained()
def settings(**where: Unpack[Where]) -> Settings:
    """The roots, state folder, config and limits that a call with these arguments would use."""
    return resolve(where)


asettings = twin(settings)


def split_where(given: Any) -> tuple[Where, dict[str, Any]]:
    where: Any = {key: value for key, value in given.items() if key in Where.__annotations__}
    return where, {key: value for key, value in given.items() if key not in where}
