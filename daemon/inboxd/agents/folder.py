"""A session's own folder: the agent's files, and the socket that its hooks call.

The folder may be removed under a running agent, as with the rest of the state folder or by a
cleaner of temporary files. The agent keeps the paths, so everything is put back in the same place.
"""

import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import SocketListener

from inboxd import FileError
from inboxd.agents.calls import Call, Caller, Json, take_call
from inboxd.agents.clients.base import SOCKET_NAME
from inboxd.runtime.disk import naming

LONGEST_PATH = 90  # bytes; a socket's whole path has 104 on macOS


def text_of(content: str | Json) -> str:
    return content if isinstance(content, str) else json.dumps(content, indent=2) + "\n"


def new_launch_path(state_dir: str, address: str) -> Path:
    """It is in the state folder if that is short enough, since an agent's sandbox can write to the
    temporary folder. The name is new each time, so that an agent whose launcher was killed cannot
    call the next launcher.
    """
    member = hashlib.sha256(os.fsencode(f"{state_dir}/{address}")).hexdigest()[:8]
    name = f"{member}-{os.urandom(3).hex()}"
    if len(os.fsencode(path := Path(state_dir, "launch", name))) <= LONGEST_PATH:
        return path
    return Path(tempfile.gettempdir(), f"inboxd-{name}")


def remove_earlier_launches(path: Path) -> None:
    """The caller holds the member's subscription, so its other folders are leftovers."""
    for leftover in path.parent.glob(f"{path.name.rpartition('-')[0]}-*"):
        shutil.rmtree(leftover, ignore_errors=True)


def write_if_changed(path: Path, content: str | Json) -> bool:
    data = os.fsencode(text_of(content))
    with naming(str(path), "write"):
        if path.exists() and path.read_bytes() == data:
            return False
        _replace_whole(path, data)
    return True


def _replace_whole(path: Path, data: bytes) -> None:
    """In one step, since an agent may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class SessionFolder:
    def __init__(self, path: Path, needs: Sequence[str]) -> None:
        """`needs` has the installed files that the hooks run, which we cannot put back."""
        self.path, self._needs = path, needs
        self._socket = self.path / SOCKET_NAME
        self._files: dict[Path, str | Json] = {}
        self._listener: SocketListener | None = None
        self._bound: os.stat_result | None = None  # the socket's file, as we made it

    @asynccontextmanager
    async def made(self) -> AsyncIterator[None]:
        self._mending, self._serving = anyio.Lock(), anyio.CancelScope()
        try:
            await self.mend()
            yield
        finally:
            shutil.rmtree(self.path, ignore_errors=True)
            if self._listener:
                await anyio.aclose_forcefully(self._listener)

    def write(self, files: Mapping[Path, str | Json]) -> list[Path]:
        """Returns those of the files outside this folder that were new or have changed."""
        self._files = {path: each for path, each in files.items() if path.is_relative_to(self.path)}
        written = [path for path, content in files.items() if write_if_changed(path, content)]
        return [path for path in written if path not in self._files]

    async def serve(self, answer: Callable[[Call, Caller], Awaitable[None]]) -> None:
        """Calls that are under way, such as a monitor's, outlast a change of socket."""
        async with anyio.create_task_group() as calls:
            while listener := self._listener:
                with anyio.CancelScope() as self._serving:
                    await listener.serve(partial(take_call, answer=answer), calls)
                await listener.aclose()

    async def mend(self) -> bool:
        """Put back what has gone, and return whether anything had.

        Raises FileError for as long as the agent's hooks cannot reach us.
        """
        for path in self._needs:
            if not os.path.exists(path):
                raise FileError(f"its hooks need {path}, which has gone; install inboxd again")
        async with self._mending:
            if self._has_our_socket() and all(map(os.path.exists, self._files)):
                return False
            self._make_private()
            self.write(self._files)
            if not self._has_our_socket():
                await self._bind()
            return True

    def _has_our_socket(self) -> bool:
        with suppress(OSError):
            return self._bound is not None and os.path.samestat(self._socket.lstat(), self._bound)
        return False

    def _make_private(self) -> None:
        with naming(str(self.path), "create"):
            for folder in (self.path.parent.parent, self.path.parent, self.path):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            # In the temporary folder, another user could have taken the name once it was free.
            found = self.path.lstat()
            if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
                raise FileError(f"{self.path} is no longer a folder of this user's")
            self.path.chmod(0o700)

    async def _bind(self) -> None:
        with naming(str(self._socket), "listen on"):
            self._socket.unlink(missing_ok=True)
            self._listener = await anyio.create_unix_listener(self._socket)
            self._serving.cancel()
            self._bound = self._socket.lstat()
