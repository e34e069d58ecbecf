"""Putting an explanation of every argument into a call's `help()`."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from inboxd.values.options import options_of

F = TypeVar("F", bound=Callable[..., Any])

ADDRESS = "member@team. A bare name means the team in a name@team sender."
ADDRESSES = "Each is member@team, and either side may be a glob. Default: all."
SENDER = "Who you are, as name or name@team. Default: INBOXD_AS."
MESSAGE = "An Event, its id, a unique prefix of that, or the entry's own id."
POLL = "Use no file events, and look this often, in seconds."
THREAD = "Join this thread: its id, or any of its messages."
TYPE = "Send a protocol message of this type, in the team's dialect and with a request id."
PAYLOAD = "More keys for that message."


def explained(**arguments: str) -> Callable[[F], F]:
    """The keys of an `Unpack[...]` carry their own explanations."""

    def decorate(call: F) -> F:
        unpacked = (get_args(each) for each in call.__annotations__.values())
        keys = [args[0] for args in unpacked if args and hasattr(args[0], "__total__")]
        lines = arguments | {name: o.help for each in keys for name, o in options_of(each).items()}
        table = "\n".join(f"    {name}: {text}" for name, text in lines.items())
        call.__doc__ = inspect.cleandoc(call.__doc__ or "") + f"\n\nArguments:\n{table}"
        return call

    return decorate
