"""Names, `member@team` addresses, and the inbox that one stands for."""

import os
import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from inboxd.values.errors import UsageError

_OUR_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
_GLOB = re.compile(r"[*?[]")
INBOXES = "inboxes"
_SUFFIX = ".json"


class Inbox(NamedTuple):
    """One member's file. `root` is a real path, so every process spells it alike."""

    root: str
    team: str
    member: str

    @property
    def team_folder(self) -> str:
        return f"{self.root}/{self.team}"

    @property
    def path(self) -> str:
        return f"{self.root}/{self.team}/{INBOXES}/{self.member}{_SUFFIX}"

    def __str__(self) -> str:
        return f"{self.member}@{self.team}"


def inboxes_folder(team_folder: str) -> str:
    return f"{team_folder}/{INBOXES}"


def inbox_at(path: str) -> Inbox | None:
    """The inbox that a file with this path would be, if it would be one."""
    root, team, folder, name = ("///" + path).rsplit("/", 3)
    if folder != INBOXES or not name.endswith(_SUFFIX) or "." in (team[:1], name[:1]):
        return None
    return Inbox(root[3:], team, name.removesuffix(_SUFFIX))


class Address(NamedTuple):
    """`member@team`, where either side may be a glob."""

    member: str
    team: str

    @classmethod
    def parse(cls, text: str, default_team: str | None = None) -> "Address":
        member, at, team = text.rpartition("@") if isinstance(text, str) else ("", "", "")
        if team and not at and default_team:
            member, team = text, default_team
        if not member or not team:
            raise UsageError(f"{text!r} is not an address: write member@team")
        return cls(require_file_name(member), require_file_name(team))

    @property
    def is_glob(self) -> bool:
        return is_glob(self.member) or is_glob(self.team)

    def matches(self, inbox: Inbox) -> bool:
        return name_matches(inbox.team, self.team) and name_matches(inbox.member, self.member)

    def __str__(self) -> str:
        return f"{self.member}@{self.team}"


EVERYONE = Address("*", "*")
NOBODY = Address("[.]none", "[.]none")  # no inbox has a hidden name


class Scope(NamedTuple):
    """The inboxes that some addresses mean in some roots."""

    roots: tuple[str, ...]
    addresses: tuple[Address, ...]

    def covers(self, inbox: Inbox) -> bool:
        return inbox.root in self.roots and any(each.matches(inbox) for each in self.addresses)

    def covers_team(self, team: str) -> bool:
        return any(name_matches(team, each.team) for each in self.addresses)


def is_glob(name: str) -> bool:
    return _GLOB.search(name) is not None


def literally(name: str) -> str:
    """`name` with its glob characters escaped, so that in an address it matches only itself."""
    return re.sub(r"[*?[\s]", r"[\g<0>]", name)


def name_matches(name: str, pattern: str) -> bool:
    # Equality comes first, since others may put brackets in a name.
    return pattern == "*" or name == pattern or fnmatchcase(name, pattern)


def is_file_name(name: str) -> bool:
    """Whether `name` stays inside the folder that it is joined to, and is not hidden."""
    try:
        size = len(os.fsencode(name)) if isinstance(name, str) else 0
    except UnicodeError:
        return False
    return 0 < size <= 250 and name[0] != "." and "/" not in name and "\0" not in name


def require_file_name(name: str) -> str:
    if not is_file_name(name):
        raise UsageError(f"bad name {name!r}: it must be a plain file name, with no leading dot")
    return name


def is_our_name(name: str) -> bool:
    return isinstance(name, str) and _OUR_NAME.fullmatch(name) is not None


def require_our_name(name: str) -> str:
    """Names that we create are ones that every other program spells the same way."""
    if not is_our_name(name):
        raise UsageError(f"bad name {name!r}: use 1 to 128 of A-Z, a-z, 0-9, _ and -")
    return name


def agent_cli_file_name(name: str) -> str:
    """agent-cli writes `_` for every other UTF-16 unit, so an emoji becomes two."""
    return re.sub(r"[^A-Za-z0-9_-]", lambda found: "__" if found[0] > "\uffff" else "_", name)
