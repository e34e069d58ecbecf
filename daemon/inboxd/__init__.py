"""inboxd watches the JSON inboxes of agent teams and delivers each new message, at least once.

Only the names in __init__.pyi are public. Each is imported on first use, so that `send` starts
quickly.
"""

from functools import cache
from importlib import import_module


@cache
def _homes() -> dict[str, str]:
    import ast

    with open(f"{__path__[0]}/__init__.pyi", "rb") as file:
        lines = [each for each in ast.parse(file.read()).body if isinstance(each, ast.ImportFrom)]
    return {alias.name: str(line.module) for line in lines for alias in line.names}


def __dir__() -> list[str]:
    return sorted(_homes())


def __getattr__(name: str) -> object:
    if name == "__all__":
        return __dir__()
    if name not in _homes():
        raise AttributeError(f"module 'inboxd' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_homes()[name]), name)
    return value
