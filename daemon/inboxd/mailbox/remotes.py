"""What the bridge leaves in the state folder for `status`, `why` and `doctor` to read."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from inboxd.runtime import disk
from inboxd.values.address import Address, Inbox
from inboxd.values.entry import own_id_of
from inboxd.values.event import Event, answered_ids, is_an_answer
from inboxd.values.jsontext import decode_as

SUBSCRIPTION = "bridge"  # the consumer that sends mail to other machines
FAULT_KIND = "bridge"
VISITORS = "visitors.json"
SET_ASIDE = "set-aside"  # the folder for what the bridge took off the server and could not deliver
IN_TRANSIT = "in-transit"  # the folder for copies of what was sent, until its confirmation comes
ARRIVING = "arriving"  # the folder in which the slices of a long message are joined


@dataclass(frozen=True)
class Remote:
    """Where a member of another machine lives."""

    host: str
    last_seen: str | None  # when that machine's bridge was last heard from


@dataclass
class Remotes:
    """The content of `remotes.json`."""

    members: dict[str, dict[str, Remote]] = field(default_factory=dict)  # by team folder and inbox

    def of(self, inbox: Inbox) -> Remote | None:
        return self.members.get(inbox.team_folder, {}).get(inbox.member)


def read(state_dir: str) -> Remotes:
    """A file that is missing or damaged counts as empty, since the bridge writes it afresh."""
    with suppress(OSError, ValueError), open(path_in(state_dir), "rb") as file:
        return decode_as(Remotes, file.read())
    return Remotes()


def write(state_dir: str, remotes: Remotes) -> None:
    disk.save_private(path_in(state_dir), json.dumps(asdict(remotes)).encode())


def path_in(state_dir: str) -> str:
    return os.path.join(state_dir, "remotes.json")


@dataclass
class Visitor:
    """A sender on another machine that no machine announces."""

    is_stranger: bool  # nobody here had its name when it first wrote
    heard_at: float = 0
    messages: dict[str, str] = field(default_factory=dict)  # the host of each, by its own id
    recipients: dict[str, str] = field(default_factory=dict)  # the host that last wrote to each

    def host_for(self, event: Event) -> str | None:
        if is_an_answer(event):
            return next(filter(None, map(self.messages.get, answered_ids(event))), None)
        # Other programs answer with a plain message.
        return self.recipients.get(event.sender) if self.is_stranger else None


def read_visitors(state_dir: str) -> dict[Address, Visitor]:
    with suppress(OSError, ValueError), open(f"{state_dir}/{VISITORS}", "rb") as file:
        found = decode_as(dict[str, Visitor], file.read())
        return {Address.parse(name): each for name, each in found.items()}
    return {}


def is_for_a_visitor(state_dir: str, event: Event) -> bool:
    """Whether the bridge takes this message back to a sender who is on no roster here."""
    visitor = read_visitors(state_dir).get(Address(event.member, event.team))
    return bool(visitor and visitor.host_for(event))


def _names_in(folder: str, *, folders: bool) -> list[str]:
    with suppress(OSError):
        return sorted(each.name for each in list(os.scandir(folder)) if each.is_dir() == folders)
    return []


def files_in(folder: str) -> list[str]:
    """The paths of the whole files in one of the bridge's folders, oldest first."""
    names = _names_in(folder, folders=False)
    return [f"{folder}/{name}" for name in names if name[0] != "." and not name.endswith(".new")]


def erase_copies(state_dir: str, own_id: str, address: Address) -> None:
    """Remove the entry with this id from what the bridge keeps of mail for `address`."""
    for top in (IN_TRANSIT, ARRIVING, SET_ASIDE):
        for folder, _, names in os.walk(f"{state_dir}/{top}"):
            for path in (f"{folder}/{name}" for name in names):
                with disk.naming(path, "write"), suppress(FileNotFoundError):
                    _erase_from(path, top, own_id, address)


def _erase_from(path: str, top: str, own_id: str, address: Address) -> None:
    quoted = json.dumps(own_id, ensure_ascii=False).encode()
    with open(path, "r+b") as file:
        lines, start = file.read().split(b"\n"), 0
        # A broadcast's copies share their id, and one that is set aside is its member's only copy.
        if top == SET_ASIDE and _address_in(lines[0]) != address:
            return
        for line in lines:
            if quoted in line and _own_id_in(line) == own_id:
                if top == IN_TRANSIT:  # in place, since a running bridge may be appending to it
                    os.pwrite(file.fileno(), b" " * len(line), start)
                else:
                    os.unlink(path)
            start += len(line) + 1


def _address_in(label: bytes) -> Address | None:
    with suppress(ValueError, TypeError, LookupError):
        keys = json.loads(label)
        return Address(keys["member"], keys["team"])
    return None


def _own_id_in(line: bytes) -> object:
    with suppress(ValueError, TypeError):
        return own_id_of(json.loads(line))
    return None


def set_aside_for(state_dir: str) -> list[Address]:
    folder = f"{state_dir}/{SET_ASIDE}"
    return [
        Address(member, team)
        for team in _names_in(folder, folders=True)
        for member in _names_in(f"{folder}/{team}", folders=True)
    ]
