"""Projects: which folders `inboxd init` has tied to which teams.

Every command reads this, so it imports nothing slow and runs no program, not even git.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from inboxd.values.errors import ConfigError

KEY_LENGTH = 12  # a socket's path must be short
LAYOUT = 1  # of the files that `init` gives to agents; raise it when earlier ones must be renewed

Json = dict[str, Any]


class Tie(NamedTuple):
    folder: str  # the repository's main worktree; outside git, the folder itself
    team: str
    person: str
    agents: list[str]
    named: list[str]  # those that the user chose; with none, all that are installed
    approvals_to: str | None
    variables: dict[str, str]  # those that say where the teams and the journal are
    worktrees: list[str]  # those that were set up
    changes: list[Json]  # to this project's files, for undoing
    # Release 0.3 wrote none of the rest.
    homes: Mapping[str, Sequence[str]] = {}  # each agent's own folders, such as ~/.claude
    needs: Sequence[str] = ()  # the installed files that this project's agents were told to run
    left_out: Mapping[str, str] = {}  # why each agent that could not be set up could not
    is_team_meant: bool = False  # the user named it, or it was made for this project
    layout: int = 0  # the LAYOUT of the inboxd that set it up

    @property
    def is_outdated(self) -> bool:
        return bool(self.agents) and self.layout != LAYOUT


class Projects(NamedTuple):
    projects: list[Tie]
    sessions: str  # the folder in which each running session has a socket
    needs: list[str]  # the installed files that the agents were told to run
    changes: list[Json]  # to the files that all projects share

    def of(self, folder: str) -> Tie | None:
        """The nearest tie at or above `folder`. A repository inside a project is not part of it."""
        by_folder = {tie.folder: tie for tie in self.projects}
        for each in _upwards(folder) if by_folder else ():
            if _is_a_worktree(each):
                return by_folder.get(each) or self._of_repository(each)
            if each in by_folder:
                return by_folder[each]
        return None

    def _of_repository(self, top: str) -> Tie | None:
        """The tie may be at any folder that stands for the repository which `top` belongs to."""
        if os.path.isdir(f"{top}/.git"):
            return None
        shared = git_folder(top)
        return next((t for t in self.projects if shared in (t.folder, git_folder(t.folder))), None)


def read(path: str) -> Projects:
    try:
        with open(path, "rb") as file:
            keys = json.load(file)
        projects = [
            Tie(**{key: each[key] for key in Tie._fields if key in each})
            for each in keys["projects"]
        ]
        return Projects(projects, *(keys[key] for key in Projects._fields[1:]))
    except (FileNotFoundError, NotADirectoryError):
        return Projects([], "", [], [])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise unreadable(path, getattr(error, "strerror", None) or "it is damaged") from None


def unreadable(path: str, cause: str) -> ConfigError:
    return ConfigError(f"{path}: {cause}; remove it, and run `inboxd init` again")


def encode(ties: Projects) -> bytes:
    keys = ties._asdict() | {"projects": [tie._asdict() for tie in ties.projects]}
    return json.dumps(keys, indent=2).encode()


def _upwards(folder: str) -> Iterator[str]:
    yield (folder := os.path.realpath(folder))
    while folder != (folder := os.path.dirname(folder)):
        yield folder


def _is_a_worktree(folder: str) -> bool:
    """A `.git` alone does not make one: Codex's sandbox leaves empty ones behind, as in /tmp."""
    if not os.path.lexists(f"{folder}/.git"):
        return False
    shared = git_folder(folder)
    return all(os.path.lexists(f"{shared}/{part}") for part in ("HEAD", "objects", "refs"))


def top_of(folder: str) -> str | None:
    """The top of the git worktree that `folder` is in."""
    return next((each for each in _upwards(folder) if _is_a_worktree(each)), None)


def git_folder(top: str) -> str:
    """The one that all of a repository's worktrees share."""
    with suppress(OSError, UnicodeError), open(f"{top}/.git") as file:
        own = os.path.join(top, file.read().removeprefix("gitdir:").strip())
        with suppress(OSError), open(f"{own}/commondir") as common:
            own = os.path.join(own, common.read().strip())
        return os.path.realpath(own)
    return f"{top}/.git"


def main_worktree(top: str) -> str:
    """A submodule is its own. A bare repository has none, and its folder stands in.

    For a bare clone in `shop/.bare`, to which a file `shop/.git` points, that is `shop`.
    """
    shared = git_folder(top)
    if git_folder(holder := os.path.dirname(shared)) == shared:
        return holder
    return shared if top in _linked(shared) else top


def _linked(shared: str) -> list[str]:
    found = []
    with suppress(OSError):
        for name in sorted(os.listdir(f"{shared}/worktrees")):
            own = f"{shared}/worktrees/{name}"
            with suppress(OSError, UnicodeError), open(f"{own}/gitdir") as file:
                found.append(
                    os.path.dirname(os.path.realpath(os.path.join(own, file.read().strip())))
                )
    return [each for each in found if os.path.isdir(each)]


def worktrees(folder: str) -> list[str]:
    """Every place where the project at `folder` is checked out."""
    if _is_a_worktree(folder):
        return [folder, *_linked(git_folder(folder))]
    return _linked(folder) or [folder]


def key_of(session: str) -> str:
    """The name of a session's folder, from its agent's process id or its own id. hook.py agrees."""
    return session[-KEY_LENGTH:]
