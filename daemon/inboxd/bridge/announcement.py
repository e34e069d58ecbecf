"""What each machine tells the others, and who holds a member when several claim it."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from inboxd.values.address import (
    Address,
    is_file_name,
    is_glob,
    is_our_name,
    literally,
    name_matches,
)
from inboxd.values.jsontext import affordable


class Listing(NamedTuple):
    """One team, as it is on one machine."""

    members: tuple[str, ...]  # those that live there
    leader: str | None
    is_claudes: bool  # which decides the dialect of its protocol messages
    is_mirror: bool  # the bridge made it, and removes it when no machine has the original


@dataclass(frozen=True)
class Announcement:
    host: str
    instance: str  # tells two machines of one name apart
    claims: Mapping[Address, int]  # each address, with how often it has been taken by force
    teams: Mapping[str, Listing]
    max_text_bytes: int

    @cached_property
    def encoded(self) -> bytes:
        claims = [[*address, rank] for address, rank in self.claims.items()]
        teams = {name: listing._asdict() for name, listing in self.teams.items()}
        keys = {"instance": self.instance, "claims": claims, "teams": teams}
        return json.dumps(keys | {"max_text_bytes": self.max_text_bytes}, sort_keys=True).encode()

    @cached_property
    def version(self) -> str:
        return hashlib.sha256(self.encoded).hexdigest()[:12]

    @classmethod
    def decode(cls, host: str, raw: bytes) -> "Announcement":
        """Raises ValueError, which quotes nothing, since this comes from another machine."""
        try:
            keys = json.loads(affordable(raw))
            claims = {Address(name(m), name(t)): _typed(n, int) for m, t, n in keys["claims"]}
            teams = {team_name(team): _listing(each) for team, each in keys["teams"].items()}
            instance, most = _typed(keys["instance"], str), _typed(keys["max_text_bytes"], int)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise ValueError("it is not an announcement, or has a bad name in it") from None
        if not is_our_name(host):
            raise ValueError("its host has a bad name")
        return cls(host, instance, claims, teams, most)

    def shares(self, team: str) -> bool:
        return any(name_matches(team, each.team) for each in self.claims)

    def covers(self, member: str, team: str) -> bool:
        return any(name_matches(team, t) and name_matches(member, m) for m, t in self.claims)

    def named_in(self, team: str) -> dict[str, int]:
        found = sorted(self._named, key=lambda each: self.claims[each])
        return {each.member: self.claims[each] for each in found if name_matches(team, each.team)}

    @cached_property
    def _named(self) -> list[Address]:
        return [each for each in self.claims if not is_glob(each.member)]


def is_name(value: object) -> bool:
    return isinstance(value, str) and value.isprintable() and is_file_name(literally(value))


def name(value: Any) -> str:
    if not is_name(value):
        raise ValueError("it has a bad name in it")
    return str(value)


def team_name(value: Any) -> str:
    """With an `@` in it, no address could name the team."""
    return name(None if "@" in name(value) else value)


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError
    return value


def _listing(keys: Mapping[str, Any]) -> Listing:
    members, leader = tuple(map(name, _typed(keys["members"], list))), keys["leader"]
    return Listing(
        members, leader and name(leader), bool(keys["is_claudes"]), bool(keys["is_mirror"])
    )


def holders(team: str, announcements: Iterable[Announcement]) -> dict[str, str]:
    """The host of each member. Every machine that has heard the same comes to the same answer.

    A name beats a glob, a name that was forced later beats another, and then the first host by
    the alphabet wins.
    """
    ranked = []
    for each in announcements:
        listed = each.teams[team].members if team in each.teams else ()
        ranks = dict.fromkeys(listed, -1) | each.named_in(team)
        ranked += [(-rank, each.host, member) for member, rank in ranks.items()]
    return {member: host for _, host, member in sorted(ranked, reverse=True)}


def rivals(address: Address, others: Iterable[Announcement]) -> list[tuple[int, str]]:
    """The rank and host of each claim that names the same member in a team that may be the same."""
    return [
        (rank, other.host)
        for other in others
        for (member, team), rank in other.claims.items()
        if member == address.member
        and not is_glob(member)
        and (name_matches(team, address.team) or name_matches(address.team, team))
    ]
