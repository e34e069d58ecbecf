"""Reading and editing rosters step by step, for a program that keeps teams in step with others."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Unpack

from inboxd.api import calls
from inboxd.mailbox import inbox as inbox_file
from inboxd.mailbox import listing, lookup, roster, speakers, teams
from inboxd.mailbox.lock import PATIENCE
from inboxd.mailbox.settings import Where, resolve
from inboxd.values import options
from inboxd.values.address import Inbox, is_file_name, name_matches, require_file_name
from inboxd.values.errors import FileError, InboxdError, RefusedError, UsageError
from inboxd.values.times import parse_duration

_TEAM = "A Membership, from `read` or `create`."
_MEMBER = "Any name that a file can have. It is never taken for a glob."
_TIMEOUT = "Seconds to wait for a lock, before FileError is raised. Default: 15."
_LAYOUT = options.choice("", *roster.FILE_NAMES)


@dataclass(frozen=True)
class Membership:
    """Who is in one team. If that cannot be read, `error` says why, and nobody is listed."""

    root: str
    team: str  # its folder's name
    name: str | None = None  # what its roster calls it, which differs in a copied folder
    layout: str | None = None  # agent-cli or claude-code; None if it has no roster
    leader: str | None = None
    members: tuple[str, ...] = ()  # those on the roster
    unlisted: tuple[str, ...] = ()  # those that have an inbox, and are not on the roster
    managed: frozenset[str] = frozenset()  # those that Claude Code runs itself
    error: str | None = None

    def lists(self, member: str) -> bool:
        """Whether `member` is on the roster, by its own name or by that of its inbox."""
        spelling = roster.Roster(self.layout).file_name
        return member in self.members or member in map(spelling, self.members)


class Rosters:
    """Unlike the team calls, it opens no inbox, and takes the names that other programs choose.

    Its methods block, so call them from a thread. Each edit of a member is safe to repeat.
    """

    @calls.explained()
    def __init__(self, **where: Unpack[Where]) -> None:
        """The roots are fixed from here on."""
        self._settings = resolve(where)

    @calls.explained(teams="Names or globs. Default: all.")
    def read(self, *teams: str) -> list[Membership]:
        """Each matching team, root by root. Raises FileError if a root cannot be listed."""
        patterns = options.strings(teams) or ("*",)
        return [
            _membership(root, team)
            for root, team in listing.all_teams(self._settings.roots)
            if any(name_matches(team, each) for each in patterns)
        ]

    @calls.explained(
        team="Its name.",
        leader="Its leader, who is not made a member by this.",
        layout="agent-cli or claude-code.",
        marks="Hidden empty files to make in its folder, by which to know it again.",
    )
    def create(
        self, team: str, *, leader: str | None = None, layout: str = roster.AGENT_CLI,
        marks: Sequence[str] = (),
    ) -> Membership:  # fmt: skip
        """Make a team with no members in the first root. It appears whole, marks included."""
        root, marks = self._settings.roots[0], options.strings(marks)
        for mark in marks:
            if not (mark.startswith(".") and is_file_name(mark[1:])):
                raise UsageError(f"bad mark {mark!r}: it must be a file name with a leading dot")
        require_file_name(team)
        for other in self._settings.roots:
            if listing.is_team(os.path.join(other, team)):
                raise RefusedError(f"team {team!r} already exists in {other}")
        leader = require_file_name(leader) if leader else None
        teams.create_empty(root, team, leader, _LAYOUT.parse(layout), marks)
        return _membership(root, team)

    @calls.explained(team=_TEAM, member=_MEMBER, timeout=_TIMEOUT)
    def make_inbox(self, team: Membership, member: str, *, timeout: float | None = None) -> None:
        """Give `member` an empty inbox, unless it has one. The roster is left as it is."""
        inbox_file.create(_inbox(team, member), self._settings.limits, _patience(timeout))

    @calls.explained(team=_TEAM, member=_MEMBER, timeout=_TIMEOUT)
    def add(self, team: Membership, member: str, *, timeout: float | None = None) -> None:
        """Put `member` on the roster, if the team has one. It is given no inbox."""
        roster.add_member(_inbox(team, member), _patience(timeout))

    @calls.explained(team=_TEAM, member=_MEMBER)
    def remove(self, team: Membership, member: str) -> None:
        """Take `member` off the roster. Refused for the leader, and for one that is `managed`."""
        speakers.require(speakers.Deed.REMOVE, inbox := _inbox(team, member))
        roster.remove_member(inbox.team_folder, member)

    @calls.explained(team=_TEAM, member=_MEMBER)
    def retire(self, team: Membership, member: str) -> bool:
        """Remove `member` and its inbox, if that is empty. Returns whether it did."""
        speakers.require(speakers.Deed.REMOVE, inbox := _inbox(team, member))
        if is_gone := inbox_file.remove_if_empty(inbox, self._settings.limits):
            roster.remove_member(inbox.team_folder, member, leaves_inbox=False)
            speakers.unmark(inbox)
        return is_gone

    @calls.explained(team=_TEAM, member=_MEMBER)
    def inbox_name(self, team: Membership, member: str) -> str:
        """The name of `member`'s inbox, which agent-cli or a disk that ignores case may respell."""
        inbox = _inbox(team, member)
        with suppress(InboxdError):
            inbox = lookup.find_member(*inbox)
        return inbox.member


def _membership(root: str, team: str) -> Membership:
    try:
        found = roster.read_settled_roster(f"{root}/{team}")
        inboxes = listing.listed_inboxes(f"{root}/{team}")
    except FileError as error:
        return Membership(root, team, error=str(error))
    unlisted = tuple(each.member for each in inboxes if not found.lists(each.member))
    return Membership(
        root, team, found.name, found.layout, found.leader, found.members, unlisted,
        found.run_by_claude,
    )  # fmt: skip


def _inbox(team: Membership, member: str) -> Inbox:
    if not isinstance(team, Membership):
        raise UsageError(f"team must be a Membership from `read`, not {type(team).__name__}")
    return Inbox(team.root, require_file_name(team.team), require_file_name(member))


def _patience(timeout: float | None) -> float:
    return float(options.parse_option("timeout", timeout, parse_duration, PATIENCE))
