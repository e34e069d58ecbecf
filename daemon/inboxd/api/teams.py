"""Teams and their members: the team calls, and `Rosters` for editing a roster step by step."""

import getpass
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Unpack

from inboxd.api import calls
from inboxd.api.calls import twin
from inboxd.api.oneshot import after_scan
from inboxd.engine.tasks import record_new_tasks
from inboxd.journal import store
from inboxd.mailbox import (
    doorbell,
    inbox,
    inbox as inbox_file,
    listing,
    lookup,
    remotes,
    roster,
    speakers,
    teams,
)
from inboxd.mailbox.lock import PATIENCE
from inboxd.mailbox.settings import JOURNAL, Settings, Where, resolve
from inboxd.mailbox.teams import Team
from inboxd.values import options
from inboxd.values.address import (
    Address,
    Inbox,
    is_file_name,
    name_matches,
    require_file_name,
    require_our_name,
)
from inboxd.values.errors import FileError, InboxdError, NotFoundError, UsageError, did_you_mean
from inboxd.values.times import parse_duration


@calls.explained(
    name="The team.",
    leader="The member who leads it. Default: the name in INBOXD_AS, or else the login name.",
    members="The others.",
)
def create_team(
    name: str, leader: str | None = None, members: Sequence[str] = (), **where: Unpack[Where]
) -> Team:
    """Make a team in the first root, with an empty inbox for each member."""
    if leader is None:
        leader = os.environ.get("INBOXD_AS", "").partition("@")[0] or login_name()
    names = tuple(dict.fromkeys(map(require_our_name, (leader, *options.strings(members)))))
    teams.create(settings := resolve(where), require_our_name(name), leader, names)
    return Team(name, settings.roots[0], roster.AGENT_CLI, leader, names, dict.fromkeys(names, 0))


def login_name() -> str:
    try:
        return require_our_name(getpass.getuser())
    except (KeyError, OSError, UsageError):
        raise UsageError("your login name cannot be a member's, so give one") from None


@calls.explained(name="The team.", force="Even if it has unread mail.")
def delete_team(name: str, *, force: bool = False, **where: Unpack[Where]) -> None:
    """Remove a team's folder, archive included. Refused while it has unread mail.

    Its stopped subscriptions go too, but for hooks that are still owed mail.
    """
    root, folder = lookup.find_team((settings := resolve(where)).roots, name)
    speakers.require_for_each(speakers.Deed.REMOVE, [root], Address("*", folder))
    if force and doorbell.cards(settings.state_dir):  # a sender in another team is owed word
        with suppress(FileError):
            after_scan(settings, (), record_new_tasks)
    teams.delete(settings, name, force)
    if os.path.exists(f"{settings.state_dir}/{JOURNAL}"):
        with suppress(FileError):  # the team has gone, whatever the journal does
            after_scan(
                settings, (), lambda core: store.forget_team(core.journal, name, settings.roots)
            )


@calls.explained()
def list_teams(**where: Unpack[Where]) -> list[Team]:
    """Every team in every root."""
    settings = resolve(where)
    return _described(listing.all_teams(settings.roots), settings)


@calls.explained(name="The team.")
def show_team(name: str, **where: Unpack[Where]) -> Team:
    """One team, with its roster and unread counts."""
    settings = resolve(where)
    return _described([lookup.find_team(settings.roots, name)], settings)[0]


def _described(found: list[tuple[str, str]], settings: Settings) -> list[Team]:
    remote = remotes.read(settings.state_dir).members
    return [
        replace(teams.describe(*team, settings.limits), remote=remote.get("/".join(team), {}))
        for team in found
    ]


@calls.explained(address="member@team.")
def join_team(address: str, **where: Unpack[Where]) -> None:
    """Put a member on the roster of a team that exists, and give it an inbox. Safe to repeat."""
    settings, (member, team) = resolve(where), Address.parse(address)
    joining = Inbox(*lookup.find_team(settings.roots, team), require_our_name(member))
    listing.refuse_foreign_layout(joining.team_folder)
    joining = lookup.spelt_as_known(joining, roster.read_settled_roster(joining.team_folder))
    roster.add_member(joining)
    inbox.create(joining, settings.limits)


@calls.explained(address="member@team.")
def leave_team(address: str, **where: Unpack[Where]) -> None:
    """Take a member off the roster. Its inbox and mail stay."""
    settings, (member, team) = resolve(where), Address.parse(address)
    leaving = Inbox(*lookup.find_team(settings.roots, team), member)
    listed = roster.read_settled_roster(leaving.team_folder)
    if member not in listed.members:
        member = lookup.spelt_as_known(leaving, listed).member
    speakers.require(speakers.Deed.REMOVE, leaving)
    if not roster.remove_member(leaving.team_folder, member):
        hint = did_you_mean(member, listed.members)
        raise NotFoundError(f"{member!r} is not on the roster of {team!r}{hint}")
    speakers.unmark(leaving)


acreate_team = twin(create_team)
adelete_team = twin(delete_team)
alist_teams = twin(list_teams)
ashow_team = twin(show_team)
ajoin_team = twin(join_team)
aleave_team = twin(leave_team)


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
        return self._roster.lists(member)

    @cached_property
    def _roster(self) -> roster.Roster:
        return roster.Roster(self.layout, members=self.members)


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
        leader = require_file_name(leader) if leader else None
        teams.create(
            self._settings, require_file_name(team), leader, (), _LAYOUT.parse(layout), marks
        )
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
