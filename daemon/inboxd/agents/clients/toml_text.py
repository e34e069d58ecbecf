"""A TOML text as its statements, for edits that must move whole lines."""

import re
import tomllib
from collections.abc import Iterator
from typing import NamedTuple

from inboxd.agents.calls import Json

BOM = "\ufeff"
_KEY = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|[^=])+""")  # all before the equals sign


class Statement(NamedTuple):
    """A table's header, a key with its value, or a line with neither."""

    text: str
    table: tuple[str, ...]
    key: tuple[str, ...] = ()
    is_header: bool = False

    @property
    def path(self) -> tuple[str, ...]:
        return self.table + self.key if self.key or self.is_header else ()


def parsed(text: str) -> Json | None:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return None


def _only_path(keys: object) -> tuple[str, ...]:
    if not (isinstance(keys, dict) and keys):
        return ()
    ((key, value),) = keys.items()
    return key, *_only_path(value)


def statements(text: str) -> Iterator[Statement]:
    """`text` must parse. A statement ends at the first line with which it parses alone."""
    pending, table = "", _only_path(None)
    for line in re.findall(r".*\n|.+", text):
        if (keys := parsed(pending := pending + line)) is None:
            continue
        if pending.lstrip().startswith("["):
            yield Statement(pending, table := _only_path(keys), is_header=True)
        elif keys and (key := _KEY.match(pending)):
            yield Statement(pending, table, _only_path(parsed(f"{key[0]}= 0")))
        else:
            yield Statement(pending, table)
        pending = ""
