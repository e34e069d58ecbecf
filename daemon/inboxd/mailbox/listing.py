"""Listing the teams in a root, and the inboxes in a team."""

import os
from collections.abc import Iterable
from contextlib import suppress

from inboxd.mailbox import files
from inboxd.mailbox.roster import FILE_NAMES, read_roster
from inboxd.runtime import disk
from inboxd.values.address import INBOXES, Inbox, inbox_at, inboxes_folder
from inboxd.values.errors import FileError, ForeignLayoutError

TEAM_PARTS = (INBOXES, *FILE_NAMES.values())  # a folder with any of these is a team


def visible_names(folder: str) -> list[str]:
    """A folder's names in order, without hidden ones. A folder that is not there has none."""
    with disk.naming(folder, "list"):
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
    inboxes = [inbox for name in visible_names(folder) if (inbox := inbox_at(f"{folder}/{name}"))]
    if not inboxes:
        refuse_foreign_layout(team_folder)
    return inboxes


def refuse_foreign_layout(team_folder: str) -> None:
    """ClawTeam keeps a folder for each member, which must not pass for a team with no mail."""
    folder = inboxes_folder(team_folder)
    for name in visible_names(folder):
        if ".json" not in name and os.path.isdir(path := f"{folder}/{name}"):
            is_members = False
            with suppress(FileError):
                is_members = any(each.startswith("msg-") for each in visible_names(path))
                is_members = is_members or name in read_roster(team_folder).members
            if is_members:
                raise ForeignLayoutError(
                    f"{folder} has a folder for each member, as ClawTeam makes; inboxd works only"
                    " with a MEMBER.json for each"
                )


def inboxes_in(root: str, team: str) -> list[Inbox]:
    return [inbox for inbox in listed_inboxes(f"{root}/{team}") if os.path.isfile(inbox.path)]
