"""What the bridge keeps in the state folder, so that it can start while the server is away."""

import json
import os
import re
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from inboxd import FileError
from inboxd.bridge.announcement import Announcement
from inboxd.runtime import disk
from inboxd.values.jsontext import decode_as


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
class Past:
    """The content of `bridge-past.json`."""

    started: float = 0  # when the last bridge that used this folder began
    hosts: dict[str, float] = field(default_factory=dict)  # our earlier names, and when each ended
    callers: dict[str, float] = field(default_factory=dict)  # when each address last sent mail

    @classmethod
    def load(cls, path: str) -> "Past":
        """A damaged file counts as empty. Mail is then sent again or set aside, and not lost."""
        with suppress(OSError, ValueError):
            return decode_as(cls, Path(path).read_bytes())
        return cls()


def files_in(state_dir: str) -> tuple[str, str]:
    return f"{state_dir}/bridge.json", f"{state_dir}/bridge-past.json"


@dataclass
class Memory:
    """The content of `bridge.json`, and in `past` that of `bridge-past.json`."""

    # The name is stored, since a laptop's host name changes with its network.
    host: str
    instance: str = field(default_factory=lambda: os.urandom(8).hex())
    ranks: dict[str, int] = field(default_factory=dict)  # of our own addresses
    others: dict[str, Announcement] = field(default_factory=dict)  # by host; stored as texts
    last_seen: dict[str, float] = field(default_factory=dict)  # by host
    teams: dict[str, KnownTeam] = field(default_factory=dict)
    # Teams that the user deleted here. They are not made again while others still announce them.
    ended: list[str] = field(default_factory=list)
    # Teams that our addresses name and that have existed here, so that we make each only once.
    # The same is noted of the other machines, as `team@host`.
    founded: list[str] = field(default_factory=list)
    past: Past = field(default_factory=Past)

    def encode(self) -> tuple[bytes, bytes]:
        """The content of each of `files_in`."""
        keys = vars(self) | {
            "others": {h: each.encoded.decode() for h, each in self.others.items()}
        }
        past = keys.pop("past")
        return json.dumps(keys, default=vars).encode(), json.dumps(vars(past)).encode()

    @classmethod
    def load(cls, state_dir: str, host: str | None) -> "Memory":
        """`host` is the name that this machine has from now on, if one was given."""
        path, past_path = files_in(state_dir)
        memory = cls._read(path) or cls(host or _default_host())
        past = memory.past = Past.load(past_path)
        past.hosts[memory.host] = time.time()
        memory.host = host or memory.host
        past.hosts.pop(memory.host, None)
        return memory

    @classmethod
    def _read(cls, path: str) -> "Memory | None":
        with disk.naming(path, "read"):
            if not Path(path).is_file():
                return None
            stored = Path(path).read_bytes()
        try:
            keys = decode_as(dict[str, Any], stored)
            others = msgspec.convert(keys.pop("others", None), dict[str, str])
            memory = msgspec.convert(keys, cls)
            memory.others = {h: Announcement.decode(h, raw.encode()) for h, raw in others.items()}
            return memory
        except (ValueError, msgspec.ValidationError):
            raise FileError(
                f"{path} is damaged; remove it, and start the bridge once with --force"
            ) from None
