"""What the bridge keeps in the state folder, so that it can start while the server is away."""

import json
import os
import re
import socket
from dataclasses import dataclass, field

from inboxd import FileError
from inboxd.bridge.announcement import Announcement
from inboxd.mailbox import files


def _default_host() -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0]) or "host"


@dataclass
class KnownTeam:
    root: str
    mine: list[str] = field(default_factory=list)  # the members that we last announced
    former: list[str] = field(default_factory=list)  # all that we have announced before
    guests: dict[str, str] = field(default_factory=dict)  # each remote member's host
    seated: list[str] = field(default_factory=list)  # each is put on the roster only once
    added: list[str] = field(default_factory=list)  # those of them that were not on it before


@dataclass
class Memory:
    host: str = field(default_factory=_default_host)  # kept, as a laptop's changes with its network
    instance: str = field(default_factory=lambda: os.urandom(8).hex())
    ranks: dict[str, int] = field(default_factory=dict)  # of each address that has been announced
    others: dict[str, Announcement] = field(default_factory=dict)
    last_seen: dict[str, float] = field(default_factory=dict)
    teams: dict[str, KnownTeam] = field(default_factory=dict)
    ended: list[str] = field(default_factory=list)  # deleted here, and still announced elsewhere
    founded: list[str] = field(default_factory=list)  # named in our addresses, and seen to exist

    def encode(self) -> bytes:
        others = {host: each.encoded.decode() for host, each in self.others.items()}
        return json.dumps(vars(self) | {"others": others}, default=vars).encode()

    @classmethod
    def load(cls, path: str) -> "Memory":
        if not (found := files.read_file(path, 1 << 30)):
            return cls()
        try:
            keys = json.loads(found[0])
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
