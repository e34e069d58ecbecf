"""What each machine tells the others, and who holds a member when several announce it."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from inboxd.values.address import (
    Address,
    is_file_name,
    is_glob,
    is_our_name,
    literally,
    name_matches,
)
from inboxd.values.jsontext import decode_as

PROTOCOL = 4  # a machine that announces another number is sent no mail


@dataclass(frozen=True)
class AnnouncedTeam:
    """One team, as it is on one machine."""

    members: tuple[str, ...]  # those that live on that machine
    leader: str | None
    is_claudes: bool  # Claude Code's layout, which decides the dialect of protocol messages
    is_mirror: bool  # a mirror must not keep other machines' mirrors alive


@dataclass
class _Wire:
    """An announcement as the server and bridge.json have it. Older ones lack the last two keys."""

    instance: str
    claims: list[tuple[str, str, int]]
    teams: dict[str, AnnouncedTeam]
    max_text_bytes: int
    started: float = 0.0
    protocol: int = 0


@dataclass(frozen=True)
class Announcement:
    """One machine's entry in the server's bucket."""

    host: str
    instance: str  # random, to tell apart two machines that have the same host name
    # An address has rank 0 at first. `--force` gives it one more than its rival has.
    addresses: Mapping[Address, int]  # those that live there, each with its rank
    teams: Mapping[str, AnnouncedTeam]
    max_text_bytes: int
    started: float  # when its process began, which tells a machine from its copy
    protocol: int = PROTOCOL

    @cached_property
    def encoded(self) -> bytes:
        claims = [(*address, rank) for address, rank in self.addresses.items()]
        rest = self.max_text_bytes, self.started, self.protocol
        wire = _Wire(self.instance, claims, dict(self.teams), *rest)
        return json.dumps(wire, default=vars, sort_keys=True).encode()

    @cached_property
    def version(self) -> str:
        return hashlib.sha256(self.encoded).hexdigest()[:12]

    @classmethod
    def decode(cls, host: str, raw: bytes) -> "Announcement":
        """Raises ValueError. It never quotes `raw`, which is untrusted and would reach the log."""
        wire = decode_as(_Wire, raw)
        addresses = {Address(name(member), name(team)): rank for member, team, rank in wire.claims}
        for team, each in wire.teams.items():
            team_name(team)
            for member in (*each.members, *filter(None, [each.leader])):
                name(member)
        if not is_our_name(host):
            raise ValueError("its host has a bad name")
        rest = wire.max_text_bytes, wire.started, wire.protocol
        return cls(host, wire.instance, addresses, wire.teams, *rest)

    def shares(self, team: str) -> bool:
        """Whether any of this machine's addresses is in `team`, by name or by a glob."""
        return any(name_matches(team, each.team) for each in self.addresses)

    @property
    def named_teams(self) -> set[str]:
        """The teams that its addresses name outright. It makes one once another shares that."""
        return {
            each.team for each in self.addresses if not is_glob(each.team) and is_name(each.team)
        }

    def covers(self, member: str, team: str) -> bool:
        return any(name_matches(team, t) and name_matches(member, m) for m, t in self.addresses)

    def named_in(self, team: str) -> dict[str, int]:
        """The rank of each member of `team` that is announced by name, and not by a glob."""
        found = sorted(self._named, key=lambda each: self.addresses[each])
        return {
            each.member: self.addresses[each] for each in found if name_matches(team, each.team)
        }

    @cached_property
    def _named(self) -> list[Address]:
        return [each for each in self.addresses if not is_glob(each.member)]


def is_name(value: object) -> bool:
    return isinstance(value, str) and value.isprintable() and is_file_name(literally(value))


def name(value: Any) -> str:
    if not is_name(value):
        raise ValueError("it has a bad name in it")
    return str(value)


def team_name(value: Any) -> str:
    """A team's name may hold no `@`, since no address could then name it."""
    return name(None if "@" in name(value) else value)


def holders(team: str, announcements: Iterable[Announcement]) -> dict[str, str]:
    """The host of each member of `team`. Machines with the same announcements agree on it.

    A name beats a glob, and a higher rank beats a lower. Between equals, the host that
    comes first in the alphabet wins.
    """
    ranked = []
    for each in announcements:
        listed = each.teams[team].members if team in each.teams else ()
        ranks = dict.fromkeys(listed, -1) | each.named_in(team)
        ranked += [(-rank, each.host, member) for member, rank in ranks.items()]
    return {member: host for _, host, member in sorted(ranked, reverse=True)}


def rivals(address: Address, others: Iterable[Announcement]) -> list[tuple[int, str]]:
    """The rank and host of each machine that names `address`'s member in an overlapping team."""
    return [
        (rank, other.host)
        for other in others
        for (member, team), rank in other.addresses.items()
        if member == address.member
        and not is_glob(member)
        and (name_matches(team, address.team) or name_matches(address.team, team))
    ]
