"""The note that each session in a project has, of who it is and which MCP server hosts it.

An agent can outlive that server, as when its person reconnects it, and no hook then says that a
session has started. The next server learns of the session from the note. Until there is one, the
note tells `status` that mail cannot reach a running agent.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from inboxd.runtime.disk import save_private
from inboxd.runtime.processes import birth_of, is_running

_SUFFIX = ".seat"


class SeatNote(NamedTuple):
    member: str  # its address
    title: str  # what a sentence calls the agent
    agent_pid: int
    agent_birth: str | None
    host_pid: int
    env: dict[str, str]  # this and `facts` are those of a hook's call at the session's start
    facts: dict[str, Any]

    @property
    def has_its_agent(self) -> bool:
        return is_running(self.agent_pid) and birth_of(self.agent_pid) == self.agent_birth

    def save(self, folder: Path) -> None:
        """Beside the session's folder, which goes when its server ends."""
        save_private(f"{folder}{_SUFFIX}", json.dumps(self._asdict()).encode())


def of(folder: Path) -> SeatNote | None:
    with suppress(OSError, ValueError, TypeError):
        return SeatNote(**json.loads(Path(f"{folder}{_SUFFIX}").read_bytes()))
    return None


def _all(sessions: Path) -> Iterator[tuple[Path, SeatNote]]:
    with suppress(OSError):
        for path in sorted(sessions.glob(f"*{_SUFFIX}")):
            if note := of(path.with_suffix("")):
                yield path, note


def without_a_host(state_dir: str) -> list[SeatNote]:
    notes = (note for _, note in _all(Path(state_dir, "sessions")))
    return [note for note in notes if not is_running(note.host_pid) and note.has_its_agent]


def remove_the_ended(sessions: Path) -> None:
    for path, note in _all(sessions):
        if not note.has_its_agent:
            path.unlink(missing_ok=True)
