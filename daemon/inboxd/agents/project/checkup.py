"""Whether each project's agents would run our hooks. `doctor` reports this, and so does `init`."""

import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from inboxd import InboxdError
from inboxd.agents.calls import Json
from inboxd.agents.clients import CLIENTS
from inboxd.agents.project import changes
from inboxd.agents.project.documents import has_ours, meaning
from inboxd.agents.project.setup import Setup, unserved_versions
from inboxd.agents.project.ties import GIT, shared_by_chance
from inboxd.health.problems import Problem
from inboxd.mailbox import projects
from inboxd.mailbox.projects import Tie

_AGAIN = "Run this in the project again: inboxd init"


def troubles(path: str) -> Iterator[Problem]:
    """The problems of the projects that are listed at `path`."""
    ties = Setup(path).ties
    for tie, other in shared_by_chance(ties.projects):
        problem = (
            f"This project shares the team {tie.team} with {other.folder}, perhaps only because of"
            " its folder's name. Each gets the other's mail."
        )
        remedy = (
            "In this project, part them with `inboxd init OTHER-NAME`, or keep them together with"
            f" `inboxd init {tie.team}`."
        )
        yield Problem("project", tie.folder, problem, remedy)
    unserved = unserved_versions([*{agent for tie in ties.projects for agent in tie.agents}])
    for tie in ties.projects:
        if not os.path.isdir(tie.folder):
            remedy = (
                "Run `inboxd init` in its new place, or forget it:"
                f" inboxd init --undo {shlex.quote(tie.folder)}"
            )
            yield Problem("project", tie.folder, "This project has been moved or removed.", remedy)
            continue
        found = list(_harm_done(tie))
        if tie.is_outdated:
            problem = "This project needs setting up again: another release of inboxd set it up."
            found.append((problem, "Run this anywhere: inboxd init --all"))
        elif cause := next(_lost(tie, ties.changes), None):
            found.append((f"This project needs setting up again: {cause}.", _AGAIN))
        else:
            found += hindrances(path, tie)
        for agent in filter(unserved.__contains__, tie.agents):
            rest = tie._replace(agents=[each for each in tie.agents if each != agent])
            problem = f"{CLIENTS[agent].title} may get no mail, because {unserved[agent]}."
            found.append((problem, f"Upgrade inboxd. {_leaving_out(rest)}".strip()))
        for agent, cause in tie.left_out.items():
            problem = f"{CLIENTS[agent].title} could not be set up, because {cause}."
            found.append(
                (problem, f"Mend that, and run `inboxd init`. {_leaving_out(tie)}".strip())
            )
        yield from (Problem("project", tie.folder, *each) for each in found)


def _leaving_out(tie: Tie) -> str:
    rest = " ".join(f"--agent {each}" for each in tie.agents)
    return f"Or do without it: inboxd init {rest}" if rest else ""


def _harm_done(tie: Tie) -> Iterator[tuple[str, str]]:
    """What release 0.3 did to the user's files, or a commit has done with ours since."""
    for path in dict.fromkeys(Path(each["path"]) for each in tie.changes if each["agent"] != GIT):
        try:
            text = changes.read(path)
        except InboxdError:
            continue  # `_lost` names it
        tracked = changes.why_tracked(path) if text else None
        if changes.mended(path, text) != text:
            problem = f"In {path}, a table of inboxd's has swallowed your keys below it."
            remedy = "Run this in the project: inboxd init" + " --undo" * bool(tracked)
            yield f"{problem} Codex ignores those, even sandbox_mode.", remedy
        elif tracked:
            remedy = "Untrack it, or run this in the project: inboxd init --undo && inboxd init"
            yield f"inboxd's keys are for this machine alone, but {tracked}.", remedy


def _lost(tie: Tie, shared: Sequence[Json]) -> Iterator[str]:
    """What `init` set up, and is no longer so."""
    for path in tie.needs if tie.agents else ():
        if not os.path.exists(path):
            yield f"{path}, which its agents run, has gone"
    for agent in tie.agents:
        for home in tie.homes[agent]:
            ours = [e for e in shared if e["agent"] == agent and e["path"].startswith(f"{home}/")]
            if not ours and CLIENTS[agent].is_set_up_for_the_user:
                yield f"inboxd's files for {agent} in {home} have gone"
            yield from filter(None, map(_how_undone, ours))
    removed = tuple(f"{each}/" for each in tie.worktrees if not os.path.isdir(each))
    for record in tie.changes:
        if record["agent"] != GIT and not record["path"].startswith(removed):
            yield from filter(None, [_how_undone(record)])
    has_a_main_worktree = os.path.isdir(f"{tie.folder}/.git")
    by_path = [a for a in tie.agents if not (CLIENTS[a].follows_worktrees and has_a_main_worktree)]
    for each in projects.worktrees(tie.folder) if by_path else ():
        if each not in tie.worktrees:
            yield f"{' and '.join(by_path)} will not join in the new worktree {each}"


def _how_undone(record: Json) -> str | None:
    """A file of ours must be as it was written, and one of the user's must still have our keys."""
    try:
        if (text := changes.read(path := Path(record["path"]))) is None:
            return f"{path} has gone"
        if record["keys"] is None:
            is_intact = changes.digest(text) == record["digest"]
        else:
            is_intact = has_ours(meaning(path, changes.mended(path, text)), record["keys"])
    except InboxdError as error:
        return str(error)
    return None if is_intact else f"{path} has been changed"


def hindrances(path: str, tie: Tie) -> Iterator[tuple[str, str]]:
    """Why an agent that is set up would still not run our hooks, and the remedy."""
    setup = Setup(path)
    tie = tie._replace(worktrees=list(filter(os.path.isdir, tie.worktrees)))
    for agent in tie.agents if tie.worktrees else ():
        client = CLIENTS[agent]()
        try:
            setup.draft.undo([each for each in tie.changes if each["agent"] == agent])
            for home in tie.homes[agent]:
                if found := client.hindrance(setup.site(agent, [tie]), Path(home)):
                    yield f"{client.title} {found.problem}.", found.remedy
        except InboxdError as error:
            yield f"{client.title} cannot be checked: {error}.", "Mend that."
