"""What the bridge keeps in the state folder, so that it can start while the server is away."""

import json
import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path

from inboxd import FileError
from inboxd.bridge.announcement import Announcement
from inboxd.runtime import disk


def _default_host() -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0]) or "host"


@dataclass
class KnownTeam:
    """What the bridge has done in one team. The field names are keys of `bridge.json`."""

    root: str
    mine: list[str] = field(default_factory=list)  # the members that we last announced
    former: list[str] = field(default_factory=list)  # every member that we ever announced
    guests: dict[str, str] = field(default_factory=dict)  # each guest's host
    # Members that we have seen onto the roster. One that its user then takes off is not put back.
    seated: list[str] = field(default_factory=list)
    # The seated members that we added ourselves. We take no others off the roster.
    added: list[str] = field(default_factory=list)


@dataclass
class Memory:
    """The content of `bridge.json`."""

    # The name is stored, since a laptop's host name changes with its network.
    host: str = field(default_factory=_default_host)
    instance: str = field(default_factory=lambda: os.urandom(8).hex())
    ranks: dict[str, int] = field(default_factory=dict)  # of our own addresses
    others: dict[str, Announcement] = field(default_factory=dict)  # by host
    last_seen: dict[str, float] = field(default_factory=dict)  # by host
    teams: dict[str, KnownTeam] = field(default_factory=dict)
    # Teams that the user deleted here. They are not made again while others still announce them.
    ended: list[str] = field(default_factory=list)
    # Teams that our addresses name and that have existed here, so that we make each only once.
    founded: list[str] = field(default_factory=list)

    def encode(self) -> bytes:
        others = {host: each.encoded.decode() for host, each in self.others.items()}
        return json.dumps(vars(self) | {"others": others}, default=vars).encode()

    @classmethod
    def load(cls, path: str) -> "Memory":
        with disk.naming(path, "read"):
            if not Path(path).is_file():
                return cls()
            stored = Path(path).read_bytes()
        try:
            keys = json.loads(stored)
            keys["others"] = {
                host: Announcement.decode(host, raw.encode())
                for host, raw in keys["others"].items()
            }
            keys["teams"] = {name: KnownTeam(**each) for name, each in keys["teams"].items()}
            return cls(**keys)
        except (ValueError, TypeError, LookupError, AttributeError):
            raise FileError(
                f"{path} is damaged; remove it, and start the bridge once with --force"
            ) from None
