"""Teams and their members."""

import getpass
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Unpack

from inboxd.api import calls
from inboxd.api.calls import twin
from inboxd.api.oneshot import after_scan
from inboxd.journal import store
from inboxd.mailbox import inbox, listing, lookup, roster, speakers, teams
from inboxd.mailbox.settings import JOURNAL, Settings, Where, resolve
from inboxd.mailbox.teams import Team
from inboxd.runtime import remotes
from inboxd.values import options
from inboxd.values.address import Address, Inbox, require_our_name
from inboxd.values.errors import FileError, NotFoundError, UsageError, did_you_mean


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
    return teams.create(resolve(where), name, leader, options.strings(members))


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
