"""Which members live on other machines: a file that the bridge writes, for `status` and others."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from inboxd.runtime import disk

OWNER = "the bridge's process"  # the name that a running bridge holds
SUBSCRIPTION = "bridge"


@dataclass(frozen=True)
class Remote:
    host: str
    last_seen: str | None  # when that machine's bridge was last heard from


@dataclass
class Remotes:
    members: dict[str, dict[str, Remote]] = field(default_factory=dict)  # by team folder and inbox
    problem: str | None = None  # why mail cannot cross, as long as that bridge runs


def read(state_dir: str) -> Remotes:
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
