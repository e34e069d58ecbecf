"""From names and addresses to the folders and files that they mean."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

from inboxd.mailbox import files
from inboxd.mailbox.roster import FILE_NAMES, read_roster, read_settled_roster
from inboxd.values.address import (
    INBOXES,
    Address,
    Inbox,
    agent_cli_file_name,
    inbox_at,
    inboxes_folder,
    is_file_name,
    is_glob,
    is_our_name,
    name_matches,
    require_file_name,
)
from inboxd.values.errors import (
    FileError,
    NotFoundError,
    RefusedError,
    TeamNotFoundError,
    did_you_mean,
)

TEAM_PARTS = (INBOXES, *FILE_NAMES.values())  # a folder with any of these is a team


def visible_names(folder: str) -> list[str]:
    """A folder's names in order, without hidden ones. A folder that is not there has none."""
    with files.naming(folder, "list"):
        try:
            return sorted(name for name in os.listdir(folder) if not name.startswith("."))
        except OSError as error:
            if files.is_absent(error):
                return []
            raise


def is_team(folder: str) -> bool:
    if os.path.isdir(folder) and not os.access(folder, os.X_OK):
        return True  # whoever reads it will say why it cannot
    return any(os.path.exists(f"{folder}/{name}") for name in TEAM_PARTS)


def all_teams(roots: Iterable[str]) -> list[tuple[str, str]]:
    """Each team's root and name."""
    return [
        (root, team) for root in roots for team in visible_names(root) if is_team(f"{root}/{team}")
    ]


def listed_inboxes(team_folder: str) -> list[Inbox]:
    """Whatever has an inbox's name there, be it a file or not."""
    folder = inboxes_folder(team_folder)
    return [inbox for name in visible_names(folder) if (inbox := inbox_at(f"{folder}/{name}"))]


def inboxes_in(root: str, team: str) -> list[Inbox]:
    return [inbox for inbox in listed_inboxes(f"{root}/{team}") if os.path.isfile(inbox.path)]


def _folder_of(root: str, team: str) -> str | None:
    if is_team(f"{root}/{team}"):
        return team
    folder = agent_cli_file_name(team)
    with suppress(FileError):
        if folder != team and read_roster(f"{root}/{folder}").name == team:
            return folder
    return None


def find_teams(roots: Sequence[str], team: str) -> list[tuple[str, str]]:
    """The root and folder name of each team that `team` names or, as a glob, matches."""
    require_file_name(team)
    found = [(root, folder) for root in roots if (folder := _folder_of(root, team))]
    if not found and is_glob(team):
        found = [(root, name) for root, name in all_teams(roots) if name_matches(name, team)]
    if not found:
        hint = did_you_mean(team, (name for _, name in all_teams(roots)))
        raise TeamNotFoundError(f"no team {team!r} in {' or '.join(roots)}{hint}")
    return found


def require_one_root(teams: Sequence[tuple[str, str]]) -> None:
    roots: dict[str, str] = {}
    for root, team in teams:
        if roots.setdefault(team, root) != root:
            raise RefusedError(
                f"team {team!r} is in both {roots[team]} and {root}: choose one with --root"
            )


def find_team(roots: Sequence[str], team: str) -> tuple[str, str]:
    teams = find_teams(roots, team)
    require_one_root(teams)
    if teams[0][1] not in (team, agent_cli_file_name(team)):
        raise TeamNotFoundError(f"no team {team!r}: name one team, not a glob")
    return teams[0]


def find_member(root: str, team: str, member: str) -> Inbox:
    """The inbox of a member who has a file or a place on the roster."""
    inbox = Inbox(root, team, require_file_name(member))
    if os.path.lexists(inbox.path):
        return inbox
    roster = read_settled_roster(inbox.team_folder)
    if member in roster.members:
        return Inbox(root, team, roster.file_name(member))
    known = {*roster.members, *(inbox.member for inbox in inboxes_in(root, team))}
    hint = did_you_mean(member, known) or f"; `inboxd team show {team}` lists them"
    raise NotFoundError(f"no member {member!r} in team {team!r}{hint}")


def find_recipients(roots: Sequence[str], address: Address, sender: str) -> list[Inbox]:
    """One member's inbox or, for a glob, that of every matching member but the sender."""
    teams = find_teams(roots, address.team)
    require_one_root(teams)
    named = not address.is_glob or os.path.lexists(Inbox(*teams[0], address.member).path)
    if named and len(teams) == 1:
        return [find_member(*teams[0], address.member)]
    recipients = [
        find_member(root, team, member)
        for root, team in teams
        for member in read_settled_roster(f"{root}/{team}").members
        or [inbox.member for inbox in inboxes_in(root, team)]
        if member != sender and name_matches(member, address.member) and is_file_name(member)
    ]
    if not recipients:
        raise NotFoundError(f"{address} matches no member but the sender")
    return list(dict.fromkeys(recipients))


def require_exists(roots: Sequence[str], address: Address) -> None:
    """Refuse an address that names a team or a member who is not there."""
    if is_glob(address.team):
        return
    teams = find_teams(roots, address.team)
    if not is_glob(address.member):
        for root, team in teams[1:]:
            with suppress(NotFoundError):
                find_member(root, team, address.member)
                return
        find_member(*teams[0], address.member)


def as_on_disk(roots: Sequence[str], address: Address) -> Address:
    """agent-cli's roster keeps raw names, and its files have underscores in their place."""
    if all(is_glob(name) or is_our_name(name) for name in address):
        return address
    with suppress(NotFoundError, FileError):
        if not is_glob(address.team):
            root, team = find_teams(roots, address.team)[0]
            address = Address(address.member, team)
            if (
                not is_glob(address.member)
                and agent_cli_file_name(address.member) != address.member
            ):
                address = Address(find_member(root, team, address.member).member, team)
    return address
