"""The note that each session has, of who it is and which MCP server hosts it.

An agent can outlive that server, as when its person reconnects it, and no hook then says that a
session has started. The next server learns of the session from the note. Until there is one, the
note tells `status` that mail cannot reach a running agent.
"""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inboxd.runtime.disk import save_private
from inboxd.runtime.processes import birth_of
from inboxd.values.jsontext import decode_as

_SUFFIX = ".seat"
_HOST_STARTS_WITHIN = 15.0


@dataclass(frozen=True)
class SeatNote:
    member: str  # its address
    title: str  # what a sentence calls the agent
    agent_pid: int  # for Codex in a project, this and `host_pid` are those of its server's guard
    agent_birth: str | None
    host_pid: int  # 0 until a launched agent has started its MCP server
    env: dict[str, str]  # this and `facts` are those of a hook's call at the session's start
    facts: dict[str, Any]
    root: str

    @property
    def has_its_agent(self) -> bool:
        return bool(self.agent_birth) and birth_of(self.agent_pid) == self.agent_birth

    def save(self, folder: Path) -> None:
        """Beside the session's folder, which goes when its server ends."""
        if of(folder) != self:
            save_private(f"{folder}{_SUFFIX}", json.dumps(vars(self)).encode())


def folder_in(state_dir: str) -> Path:
    return Path(state_dir, "sessions")


def of(folder: Path) -> SeatNote | None:
    with suppress(OSError, ValueError):
        return decode_as(SeatNote, Path(f"{folder}{_SUFFIX}").read_bytes())
    return None


def remove(folder: Path) -> None:
    Path(f"{folder}{_SUFFIX}").unlink(missing_ok=True)


def _all(sessions: Path) -> Iterator[tuple[Path, SeatNote]]:
    with suppress(OSError):
        for path in sorted(sessions.glob(f"*{_SUFFIX}")):
            if note := of(path.with_suffix("")):
                yield path, note


def without_a_host(state_dir: str) -> list[SeatNote]:
    def lacks_one(path: Path, note: SeatNote) -> bool:
        with suppress(OSError):
            is_overdue = time.time() > path.stat().st_mtime + _HOST_STARTS_WITHIN
            return birth_of(note.host_pid) is None if note.host_pid else is_overdue
        return False

    notes = _all(folder_in(state_dir))
    return [note for path, note in notes if lacks_one(path, note) and note.has_its_agent]


def running_members(state_dir: str) -> set[str]:
    """The addresses of the sessions whose agents run, with or without a host."""
    return {note.member for _, note in _all(folder_in(state_dir)) if note.has_its_agent}


def remove_the_ended(sessions: Path) -> None:
    """A launch's note is filed under its first process, which may start the agent again."""
    for path, note in _all(sessions):
        is_a_launchs = path.stem.isdecimal() and path.stem != str(note.agent_pid)
        may_start_again = is_a_launchs and birth_of(int(path.stem))
        if not (note.has_its_agent or may_start_again):
            path.unlink(missing_ok=True)
