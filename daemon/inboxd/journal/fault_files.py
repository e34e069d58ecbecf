"""A running process's lasting faults, in a file of their own, for `doctor` in another process.

They are not in the journal, since being unable to write that is one of them.
"""

import glob
import itertools
import json
import os
from contextlib import suppress

from inboxd.values.notices import FaultCleared, FaultRaised, Notice

_serials = itertools.count()  # a process may run several engines


def _paths(state_dir: str, pid: int) -> list[str]:
    return glob.glob(f"{glob.escape(state_dir)}/owners/faults-{pid}-*.json")


class FaultFile:
    """A subscriber to notices."""

    def __init__(self, state_dir: str) -> None:
        self._path = f"{state_dir}/owners/faults-{os.getpid()}-{next(_serials)}.json"
        self._faults: dict[tuple[str, str], str] = {}

    def update(self, notice: Notice) -> None:
        if isinstance(notice, FaultRaised):
            self.set(notice.kind, notice.file, notice.cause)
        elif isinstance(notice, FaultCleared):
            self.set(notice.kind, notice.file, None)

    def set(self, kind: str, file: str, cause: str | None) -> None:
        if cause:
            self._faults[kind, file] = cause
        else:
            self._faults.pop((kind, file), None)
        self.remove()
        with suppress(OSError):
            if faults := [(*key, cause) for key, cause in self._faults.copy().items()]:
                with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as out:
                    json.dump(faults, out)

    def remove(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)


def faults_of(state_dir: str, pid: int) -> list[FaultRaised]:
    found: list[FaultRaised] = []
    for path in _paths(state_dir, pid):
        with suppress(OSError, ValueError, TypeError), open(path) as file:
            found += (FaultRaised(*fault) for fault in json.load(file))
    return found
