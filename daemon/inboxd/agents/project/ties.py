"""Which project a folder is, and what `inboxd init` chooses for it where the user does not."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, count, takewhile
from pathlib import Path

import inboxd
from inboxd.agents.calls import Json
from inboxd.agents.clients import CLIENTS
from inboxd.agents.project import changes
from inboxd.journal.bulletins import SHARED_ROOT, is_shared
from inboxd.mailbox import lookup, projects, speakers
from inboxd.mailbox.projects import Projects, Tie
from inboxd.runtime.disk import naming, save_private
from inboxd.values.address import Inbox

# Agents hide most variables from their MCP servers, so those that choose our folders are kept.
KEPT_VARIABLES = (
    "INBOXD_ROOT", "INBOXD_STATE_DIR", "INBOXD_CONFIG", "XDG_CONFIG_HOME", "XDG_STATE_HOME",
    "CLAUDE_CONFIG_DIR",
)  # fmt: skip
_LAST_PROJECT = ".inboxd-project"  # in a team's folder, so that a project finds its team again
_LONGEST_WORD = 60  # two of them and a number must fit in a team's name
GIT = "git"  # in a record, where others have their agent


def project_at(folder: str) -> str:
    top = projects.top_of(folder)
    return projects.main_worktree(top) if top else os.path.realpath(folder)


def place_of(tie: Tie, ties: Sequence[Tie]) -> str:
    """Release 0.3 knew a bare clone by its folder `.bare`, and not by the one that holds that."""
    holder = os.path.dirname(tie.folder)
    is_free = all(each.folder != holder for each in ties)
    return holder if is_free and projects.git_folder(holder) == tie.folder else tie.folder


def homes_of(agent: str, tie: Tie, env: Mapping[str, str]) -> list[str]:
    """An agent may be run with several folders of its own, so that of `env` joins the others."""
    known = filter(os.path.isdir, tie.homes.get(agent, ()))
    return list(dict.fromkeys([*known, str(CLIENTS[agent].home(env))]))


def variables_now() -> dict[str, str]:
    """A relative path would mean another place in each folder that an agent is started in."""

    def absolute(name: str, value: str) -> str:
        is_a_list = name == "INBOXD_ROOT" and not os.path.isdir(value)
        paths = filter(None, value.split(os.pathsep)) if is_a_list else [value]
        return os.pathsep.join(os.path.abspath(os.path.expanduser(each)) for each in paths)

    return {
        name: value if name.startswith("XDG_") else absolute(name, value)
        for name in KEPT_VARIABLES
        if (value := os.environ.get(name))
    }


@contextmanager
def using(variables: dict[str, str]) -> Iterator[None]:
    """A project's teams are where its own variables say, whatever this shell has."""

    def put(values: Mapping[str, str]) -> None:
        for name in KEPT_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update({name: values[name] for name in KEPT_VARIABLES if name in values})

    earlier = dict(os.environ)
    put(variables)
    try:
        yield
    finally:
        put(earlier)


def _word(name: str) -> str:
    unaccented = (c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return re.sub(r"[^A-Za-z0-9_-]+", "-", "".join(unaccented))[:_LONGEST_WORD].strip("-")


def _names(folder: str) -> Iterator[str]:
    path = Path(folder)
    if path.name == ".bare":
        path = path.parent
    own, parent = _word(path.name.removesuffix(".git")) or "project", _word(path.parent.name)
    return chain([own], [f"{parent}-{own}"] * bool(parent), (f"{own}-{n}" for n in count(2)))


def default_team(folder: str, others: Sequence[Tie]) -> tuple[str, str | None]:
    """A team that is this project's alone, and a note if that is not named after the folder.

    Names that differ only in case count as one, as they do on a Mac's disk.
    """
    holders = {tie.team.lower(): (tie.team, f"belongs to {tie.folder}") for tie in others}
    for root in inboxd.settings().roots:
        with suppress(OSError):
            for team in Path(root).iterdir():
                if _last_project(team) != folder:
                    holders.setdefault(team.name.lower(), (team.name, f"is in {root} already"))
    name = next(each for each in _names(folder) if each.lower() not in holders)
    if not (holder := holders.get(next(_names(folder)).lower())):
        return name, None
    taken, how = holder
    return name, f"The team {taken} {how}. To share that one instead: inboxd init {taken}"


def _last_project(team_folder: Path) -> str | None:
    with suppress(OSError):
        return os.fsdecode((team_folder / _LAST_PROJECT).read_bytes())
    return None


def leave_word(tie: Tie) -> None:
    """The team outlasts `--undo`, and the next `init` here must know it for its own."""
    with suppress(OSError, inboxd.InboxdError), using(tie.variables):
        team = inboxd.show_team(tie.team)
        Path(team.root, team.name, _LAST_PROJECT).write_bytes(os.fsencode(tie.folder))


def make_team(tie: Tie) -> None:
    with using(tie.variables):
        with suppress(inboxd.RefusedError):  # it is there already
            inboxd.create_team(tie.team, tie.person)
            leave_word(tie)
        team = lookup.find_team(inboxd.settings().roots, tie.team)
        _keep_out_of_git(team[0] if is_shared(team[0]) else "/".join(team))
        _keep_out_of_git(inboxd.settings().state_dir)
        people = [Inbox(*team, name) for name in (tie.person, tie.approvals_to) if name]
        for each in people:
            speakers.require_may_approve(each)
        for each in people:
            inboxd.join_team(str(each))
            speakers.mark_person(each)


def _keep_out_of_git(folder: str) -> None:
    """A file in the folder itself works in any clone and container, and needs no undoing."""
    path = f"{folder}/.gitignore"
    if projects.top_of(folder) not in (None, os.path.realpath(folder)) and not os.path.exists(path):
        save_private(path, b"*\n")


def as_tied_elsewhere(blank: Tie, ties: Sequence[Tie]) -> Tie:
    """With the team that an inboxd out of our sight, as outside a container, gave this repository.

    Git's exclude file says that there is one. No clone brings that along, so a root that somebody
    has committed is never taken up.
    """
    lines = changes.lines_of(changes.exclude_file(top)) if (top := _any_top(blank.folder)) else []
    marks = {line for line in lines if line.startswith(birthplace_line("")[:-2])}
    if not marks or marks & {birthplace_line(each.folder) for each in ties}:
        return blank
    root = f"{blank.folder}/{SHARED_ROOT}"
    for team in inboxd.Rosters(roots=root).read():
        if _last_project(Path(root, team.team)) and team.leader:
            variables = blank.variables | {"INBOXD_ROOT": root}
            return blank._replace(team=team.team, person=team.leader, variables=variables)
    with using(blank.variables):
        teams = (team for root in inboxd.settings().roots for team in Path(root).glob("*"))
        if any(_last_project(each) == blank.folder for each in teams):
            return blank  # only our list of projects is gone
    raise inboxd.RefusedError(
        "this repository has a team that is out of reach here, as from inside a container. To share"
        f" it, run `inboxd init --root {SHARED_ROOT}` outside, and then this again. For a second"
        " team, name one: inboxd init TEAM"
    )


def shared_by_chance(ties: Sequence[Tie]) -> Iterator[tuple[Tie, Tie]]:
    """Release 0.3 put a project in any team that had its folder's name, even another project's."""
    for place, tie in enumerate(ties):
        if not tie.is_team_meant and tie.team == os.path.basename(tie.folder):
            for other in ties[:place]:
                roots = {each.variables.get("INBOXD_ROOT") for each in (tie, other)}
                if other.team == tie.team and len(roots) == 1:
                    yield tie, other
                    break


def birthplace_line(folder: str) -> str:
    """A comment for git's exclude file, which moves with the repository."""
    return f"# inboxd init, in {folder!a}"


def moved_here(folder: str, ties: Sequence[Tie], team: str | None) -> Tie | None:
    """The project that has moved to `folder`. Another that has gone may be on an absent disk."""
    gone = [tie for tie in ties if not os.path.isdir(tie.folder)]
    lines = changes.lines_of(changes.exclude_file(top)) if (top := _any_top(folder)) else []
    if found := [tie for tie in gone if birthplace_line(tie.folder) in lines]:
        return max(found, key=lambda tie: lines.index(birthplace_line(tie.folder)))
    if any(line.startswith(birthplace_line("")[:-2]) for line in lines):
        return None  # it is a copy of a project that is still there

    # Outside git, and for a project of release 0.3, our files and the folder's name must do.
    def likeness(tie: Tie) -> int:
        backwards = zip(*(Path(each).parts[::-1] for each in (tie.folder, folder)), strict=False)
        same = takewhile(lambda names: names[0] == names[1], backwards)
        return len(list(same)) + 100 * (tie.team == team)

    found = sorted(filter(likeness, (t for t in gone if _has_files_in(t, folder))), key=likeness)
    is_in_doubt = len(found) > 1 and likeness(found[-1]) == likeness(found[-2])
    return found[-1] if found and not is_in_doubt else None


def _any_top(folder: str) -> str | None:
    return projects.top_of(projects.worktrees(folder)[0])


def _has_files_in(tie: Tie, folder: str) -> bool:
    paths = (each["path"] for each in relocated(tie, folder).changes if each["agent"] != GIT)
    inside = (Path(each) for each in paths if each.startswith(f"{folder}/"))
    return any(each.is_file() and "inboxd" in (changes.read(each) or "") for each in inside)


def relocated(tie: Tie, folder: str) -> Tie:
    """With its records pointing at where its files are now."""

    def moved(path: str) -> str:
        is_inside = path.startswith(f"{tie.folder}/") and not os.path.isdir(tie.folder)
        return folder + path.removeprefix(tie.folder) if is_inside else path

    records = [
        each | {"path": moved(each["path"]), "new_folders": list(map(moved, each["new_folders"]))}
        for each in tie.changes
    ]
    return tie._replace(folder=folder, changes=records)


# Release 0.3 did not record whose each file was. The first of these that its path has says so.
_AGENTS_BY_PATH = {
    r"/info/exclude$": GIT,
    r"/(skills/inboxd/.*|settings\.local\.json)$": "claude",
    r"/\.gemini/(extensions|policies)/": "gemini",
    r"/opencode/plugins/inboxd\.js$": "opencode",
    r"/extensions/(inboxd-team/.*|extension-enablement\.json)$": "qwen",
    r"": "codex",
}


def merge_lists(paths: Sequence[str]) -> None:
    """Move the projects of the other lists into the first, which is the latest.

    On macOS, release 0.3 began a new list when a config was written in another folder.
    """
    for path in paths[1:]:
        new, old = load(paths[0]), load(path)
        by_folder = {tie.folder: tie for tie in old.projects}
        for tie in new.projects:
            earlier = by_folder[tie.folder].changes if tie.folder in by_folder else []
            by_folder[tie.folder] = tie._replace(changes=[*earlier, *tie.changes])
        both = new._replace(projects=[*by_folder.values()], changes=[*old.changes, *new.changes])
        save_private(paths[0], projects.encode(both))
        with naming(path, "remove"):
            os.unlink(path)


def load(path: str) -> Projects:
    """The list of projects, with what release 0.3 left unsaid filled in."""

    def with_agents(records: list[Json]) -> list[Json]:
        def agent_of(path: str) -> str:
            return next(agent for sign, agent in _AGENTS_BY_PATH.items() if re.search(sign, path))

        return [{"agent": agent_of(each["path"])} | each for each in records]

    def completed(tie: Tie) -> Tie:
        homes = {agent: [str(CLIENTS[agent].home(tie.variables))] for agent in tie.agents}
        # It did not keep the variables that move Gemini's and Qwen's folders.
        for each in shared:
            if each["agent"] in homes and each["path"].endswith("/extension-enablement.json"):
                homes[each["agent"]] = [str(Path(each["path"]).parents[1])]
        return tie._replace(homes=homes, needs=ties.needs, changes=with_agents(tie.changes))

    ties = projects.read(path)
    try:
        shared = with_agents(ties.changes)
        whole = [tie if tie.needs else completed(tie) for tie in ties.projects]
    except (LookupError, TypeError):
        raise projects.unreadable(path, "it is damaged") from None
    return ties._replace(projects=whole, changes=shared)
