"""A session's own folder: the socket that its agent's hooks call.

The folder may be removed under a running agent, as with the rest of the state folder or by a
cleaner of temporary files. The agent keeps the paths, so everything is put back in the same place.
"""

import json
import os
import shutil
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import SocketListener

from inboxd import FileError
from inboxd.agents.calls import Call, Caller, Json, take_call
from inboxd.agents.clients.base import SOCKET_NAME
from inboxd.mailbox.projects import KEY_LENGTH
from inboxd.runtime import disk
from inboxd.runtime.disk import naming

LONGEST_PATH = 90  # bytes; a socket's whole path has 104 on macOS


def text_of(content: str | Json) -> str:
    return content if isinstance(content, str) else json.dumps(content, indent=2) + "\n"


def write_if_changed(path: Path, content: str | Json) -> bool:
    data = os.fsencode(text_of(content))
    with naming(str(path), "write"):
        if path.exists() and path.read_bytes() == data:
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
    disk.save(str(path), data, mode=0o666, is_synced=False)
    return True


def make_private(path: Path) -> None:
    """The folder, and any that are missing above it, such as the state folder."""
    with naming(str(path), "create"):
        for folder in reversed((path, *path.parents[:3])):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        # In the temporary folder, another user could have taken the name once it was free.
        if not stat.S_ISDIR((found := path.lstat()).st_mode) or found.st_uid != os.geteuid():
            raise FileError(f"{path} is no longer a folder of this user's")
        path.chmod(0o700)


class SessionFolder:
    def __init__(self, path: Path, needs: Sequence[str], files: Mapping[Path, str | Json]) -> None:
        """`needs` has the installed files that the hooks run, which we cannot put back.

        `files` are those that a launch has written beside this folder, which we can.
        """
        self.path, self._needs = path, needs
        self._socket = self.path / SOCKET_NAME
        self._files = files
        self._listener: SocketListener | None = None
        self._bound: os.stat_result | None = None  # the socket's file, as we made it

    @property
    def agent_pid(self) -> int:
        """The process on the terminal. A folder is named after that, or else after a thread."""
        name = self.path.name
        return int(name) if name.isdecimal() and len(name) < KEY_LENGTH else os.getppid()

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
            for folder in (self.path.parent, self.path):
                make_private(folder)
            for file, content in self._files.items():
                write_if_changed(file, content)
            if not self._has_our_socket():
                await self._bind()
            return True

    def _has_our_socket(self) -> bool:
        with suppress(OSError):
            return self._bound is not None and os.path.samestat(self._socket.lstat(), self._bound)
        return False

    async def _bind(self) -> None:
        with naming(str(self._socket), "listen on"):
            self._socket.unlink(missing_ok=True)
            self._listener = await anyio.create_unix_listener(self._socket)
            self._serving.cancel()
            self._bound = self._socket.lstat()
