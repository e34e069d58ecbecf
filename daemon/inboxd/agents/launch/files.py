"""The files that a launch writes, and their removal."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from inboxd.agents.launch.client import Json, Plan
from inboxd.runtime.disk import naming

_LONGEST_FOLDER = 90  # bytes; a socket's whole path has 104 on macOS


def new_folder(state_dir: str, address: str) -> Path:
    """In the state folder if it fits, since agents' sandboxes can write to the temporary one.

    The name is new each time, so that an agent whose launcher was killed cannot call the next.
    """
    member = hashlib.sha256(os.fsencode(f"{state_dir}/{address}")).hexdigest()[:8]
    name = f"{member}-{os.urandom(3).hex()}"
    if len(os.fsencode(folder := Path(state_dir, "launch", name))) <= _LONGEST_FOLDER:
        return folder
    return Path(tempfile.gettempdir(), f"inboxd-{name}")


@contextmanager
def made(folder: Path) -> Iterator[None]:
    """For the launcher that has the member's name, so any other folder of its is left over."""
    for leftover in folder.parent.glob(f"{folder.name.rpartition('-')[0]}-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    with naming(str(folder), "create"):
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def text_of(content: str | Json) -> str:
    return content if isinstance(content, str) else json.dumps(content, indent=2) + "\n"


def write(plan: Plan) -> list[Path]:
    """Returns those that were new or have changed."""
    written = []
    for path, content in plan.files.items():
        with naming(str(path), "write"):
            data = os.fsencode(text_of(content))
            if not (path.exists() and path.read_bytes() == data):
                path.parent.mkdir(parents=True, exist_ok=True)
                # Another launch's agent may be reading it.
                (new := path.with_name(f".{path.name}.{os.getpid()}")).write_bytes(data)
                written.append(new.replace(path))
    return written
