"""What a launch leaves for the host in its agent's MCP server, and the folder that holds it.

The launch's process becomes the agent, so nobody is left to remove the folder. A later launch does.
"""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from inboxd.agents.calls import Json
from inboxd.agents.terminal.folder import LONGEST_PATH
from inboxd.runtime.processes import birth_of
from inboxd.values.address import Address, Inbox
from inboxd.values.errors import FileError

FILE_NAME = "brief.json"
STARTING = "starting"  # while this file is there, hook.py waits for the host
_LONGEST_KEY = len("/4194304")  # each session's folder is named after its process
_SERVER_ENDS_WITHIN = 10.0


class Brief(NamedTuple):
    root: str
    address: str
    pid: int  # the launch's, and so the agent's
    birth: str | None
    receipt: str
    is_one_shot: bool
    has_a_terminal: bool
    approver: str | None
    rate_limit: int | None
    max_hops: int | None
    pane: str | None  # an agent may hide its tmux pane from its MCP server
    files: dict[str, str | Json]  # the agent's, which the host puts back if they are removed
    needs: Sequence[str]  # the installed files that its hooks run
    server: tuple[int, str | None] | None = None  # the id and birth of one that runs beside it

    @property
    def me(self) -> Address:
        return Address.parse(self.address)

    @property
    def inbox(self) -> Inbox:
        return Inbox(self.root, self.me.team, self.me.member)

    @property
    def is_running(self) -> bool:
        return birth_of(self.pid) == self.birth

    def files_in(self, folder: Path) -> dict[Path, str | Json]:
        """The agent's files, and this brief's own."""
        files = {Path(path): content for path, content in self.files.items()}
        return files | {folder / FILE_NAME: self._asdict()}

    @classmethod
    def read(cls, folder: Path) -> "Brief":
        try:
            return cls(**json.loads((folder / FILE_NAME).read_bytes()))
        except (OSError, ValueError, TypeError):
            raise FileError(f"{folder} has no launch in it: launch the agent again") from None


def new_folder(state_dir: str, address: str) -> Path:
    """It is in the state folder if that is short enough, since an agent's sandbox can write to the
    temporary folder. The name is new each time, so that a nested agent that outlives one launch
    cannot call the next.
    """
    member = hashlib.sha256(os.fsencode(f"{state_dir}/{address}")).hexdigest()[:8]
    name = f"{member}-{os.urandom(3).hex()}"
    if len(os.fsencode(path := Path(state_dir, "launch", name))) + _LONGEST_KEY <= LONGEST_PATH:
        return path
    return Path(tempfile.gettempdir(), f"inboxd-{name}")


def lock_for(folder: Path) -> str:
    """It is the same for every launch of one member."""
    return f"{str(folder).rpartition('-')[0]}.lock"


def _beside(folder: Path, *, is_same_member: bool) -> Iterator[tuple[Path, Brief]]:
    is_shared = folder.parent.name != "launch"  # the temporary folder has other users' launches
    member = folder.name.rpartition("-")[0]
    for each in folder.parent.glob(f"{member}-*" if is_same_member or is_shared else "*"):
        with suppress(FileError):
            yield each, Brief.read(each)


def running_as_the_same_member(folder: Path) -> Brief | None:
    earlier = (brief for _, brief in _beside(folder, is_same_member=True))
    return next((brief for brief in earlier if brief.is_running), None)


def remove_the_ended(folder: Path) -> None:
    """Until an earlier launch's server has gone, Codex will not resume its conversation."""
    deadline = time.monotonic() + _SERVER_ENDS_WITHIN
    for path, brief in _beside(folder, is_same_member=False):
        if not brief.is_running:
            pid, birth = brief.server or (0, None)
            while birth and birth_of(pid) == birth and time.monotonic() < deadline:
                time.sleep(0.02)
            shutil.rmtree(path, ignore_errors=True)
