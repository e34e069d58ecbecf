"""What the bridge leaves in the state folder for `status`, `why` and `doctor` to read."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from inboxd.runtime import disk

SUBSCRIPTION = "bridge"  # the consumer that sends mail to other machines
FAULT_KIND = "bridge"
# A running bridge holds this file in `owners/`. Release 0.2 does too, so the name must not change.
LOCK_FILE = "named-c131919772005e2ae8c7fd37.lock"


@dataclass(frozen=True)
class Remote:
    """Where a member of another machine lives."""

    host: str
    last_seen: str | None  # when that machine's bridge was last heard from


@dataclass
class Remotes:
    """The content of `remotes.json`."""

    members: dict[str, dict[str, Remote]] = field(default_factory=dict)  # by team folder and inbox
    # The running bridge's faults. Release 0.2 has no `Reporter`, and writes and reads them here.
    problem: str | None = None


def read(state_dir: str) -> Remotes:
    """A file that is missing or damaged counts as empty, since the bridge writes it afresh."""
    with suppress(OSError, ValueError, TypeError, LookupError), open(_path(state_dir)) as file:
        found = json.load(file)
        members = {
            folder: {name: Remote(**each) for name, each in team.items()}
            for folder, team in found["members"].items()
        }
        return Remotes(members, found["problem"])
    return Remotes()


def write(state_dir: str, remotes: Remotes) -> None:
    disk.save_private(_path(state_dir), json.dumps(asdict(remotes)).encode())


def _path(state_dir: str) -> str:
    return os.path.join(state_dir, "remotes.json")
