"""Which conversation has which name in a team, so that a resumed one gets its own back.

A role is a name that somebody chose, and belongs to the conversation that took it last. An own name
is made from a conversation's id, and is never given to another.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from filelock import FileLock

from inboxd.runtime.disk import naming, save_private
from inboxd.values.errors import FileError
from inboxd.values.jsontext import decode_as

_SHORTEST_SUFFIX = 4


class Holder(NamedTuple):
    agent: str
    session: str  # empty until the agent has begun a conversation
    folder: str
    is_role: bool
    at: float = 0  # when it was last seen under this name
    title: str | None = None  # the conversation's own name, when it was last seen


class Names:
    """Its methods block, briefly."""

    def __init__(self, state_dir: str, team: str) -> None:
        self._path = f"{state_dir}/names/{team}.json"

    @property
    def exists(self) -> bool:
        return os.path.exists(self._path)

    def load(self) -> dict[str, Holder]:
        """A damaged file counts as empty: own names come out the same, and roles are taken anew.

        Raises FileError if the file cannot be read, which may pass.
        """
        absent_or_damaged = FileNotFoundError, ValueError
        with (
            naming(self._path, "read"),
            suppress(*absent_or_damaged),
            open(self._path, "rb") as file,
        ):
            return decode_as(dict[str, Holder], file.read())
        return {}

    def read(self) -> dict[str, Holder]:
        with suppress(FileError):
            return self.load()
        return {}

    @contextmanager
    def _editing(self) -> Iterator[dict[str, Holder]]:
        with naming(self._path, "write"):
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            with FileLock(f"{self._path}.lock", mode=0o600):
                yield (holders := self.load())
                save_private(self._path, json.dumps(holders).encode())

    def of(self, agent: str, session: str) -> dict[str, Holder]:
        """The conversation's names, the latest first."""
        found = [(n, h) for n, h in self.read().items() if session and h[:2] == (agent, session)]
        return dict(sorted(found, key=lambda each: -each[1].at))

    def own_name(self, agent: str, session: str, folder: str) -> str:
        with self._editing() as holders:
            for name, holder in holders.items():
                if session and holder[:2] == (agent, session) and not holder.is_role:
                    return name
            suffix = hashlib.sha256(session.encode() or os.urandom(16)).hexdigest()
            names = (f"{agent}-{suffix[:n]}" for n in range(_SHORTEST_SUFFIX, len(suffix)))
            name = next(each for each in names if each not in holders)
            holders[name] = Holder(agent, session, folder, is_role=False)
        return name

    def note(self, name: str, holder: Holder, most: int | None = None) -> None:
        """With `most`, only that many names are kept: those that were seen last."""
        with self._editing() as holders:
            holders[name] = holder._replace(at=time.time())
            for old in sorted(holders, key=lambda each: holders[each].at)[:-most] if most else ():
                del holders[old]

    def note_seen(self, name: str) -> None:
        """Only for an own name, since a conversation's roles are kept in the order of theirs."""
        if (holder := self.read().get(name)) and holder.at and not holder.is_role:
            self.note(name, holder)
