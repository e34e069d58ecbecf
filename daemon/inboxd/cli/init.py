"""The verb `init`. It imports what needs an extra once that is known to be there."""

import os
import shutil
from contextlib import nullcontext
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

import click

import inboxd
from inboxd.api.teams import login_name
from inboxd.cli import output
from inboxd.cli.shared import (
    AgentName,
    where_options,
)
from inboxd.mailbox import projects, speakers
from inboxd.mailbox.projects import Tie
from inboxd.mailbox.settings import (
    Where,
    projects_file,
    projects_files,
)
from inboxd.values.address import require_our_name
from inboxd.values.errors import InboxdError, UsageError, missing_extra

if TYPE_CHECKING:  # it needs an extra, so it is imported once that is known to be there
    from inboxd.agents.project.setup import Setup


class _Choices(NamedTuple):
    """What the user has said in this run. All else stays as it was."""

    team: str | None
    person: str | None
    agents: tuple[str, ...]
    approvals_to: str | None
    variables: dict[str, str]


@click.command()
@click.argument("team", required=False)
@click.option("--as", "person", metavar="NAME", help="Who you are. Default: your login name.")
@click.option(
    "--agent", "agents", multiple=True, help="Only this one. Repeatable.",
    type=AgentName(),
)  # fmt: skip
@click.option("--approvals-to", metavar="NAME", help="Copy the agents' dialogs there, as requests.")
@click.option("--print", "only_print", is_flag=True, help="Show what would be changed.")
@click.option("--undo", is_flag=True, help="Put this project's files back, or those of FOLDER.")
@click.option("--all", "everywhere", is_flag=True, help="Mend every project, or undo every one.")
@where_options
def init(
    team: str | None, person: str | None, agents: tuple[str, ...], approvals_to: str | None,
    only_print: bool, undo: bool, everywhere: bool, where: Where,
) -> int:  # fmt: skip
    """Tie this repository to a team, which the coding agents that you start in it then join.

    By default the team is a new one, named after the folder. Name a TEAM to share it. Running it
    again mends and upgrades.

    \b
    Examples:
      inboxd init
      inboxd init shop --as ada --agent claude --agent codex
      inboxd init --all
      inboxd init --undo [FOLDER]
    """
    if everywhere and any((team, person, agents, approvals_to, not undo and any(where.values()))):
        raise UsageError(
            "--all keeps each project's choices, so only --undo and --print go with it"
        )
    if undo and any((person, agents, approvals_to)):
        raise UsageError("only a folder, --all and --print go with --undo")
    if not all(map(find_spec, ("mcp", "websockets", "tomlkit"))):
        raise missing_extra("inboxd init", "mcp")
    from inboxd.agents.project.setup import Setup, locked
    from inboxd.agents.project.ties import merge_lists

    path = projects_file()
    with nullcontext() if only_print else locked(path):
        if everywhere and not only_print:
            merge_lists(projects_files())
        if undo:
            return _undo(Setup(path), None if everywhere else team or ".", only_print)
        if everywhere:
            return _mend_all(path, only_print)
        choices = _Choices(team, person, agents, approvals_to, _variables(where))
        tie, earlier = _tie_here(setup := Setup(path), choices)
        return _set_up(setup, tie, earlier, only_print)


def _variables(where: Where) -> dict[str, str]:
    settings = inboxd.settings(**where)
    given = {
        "INBOXD_ROOT": where.get("roots") and os.pathsep.join(settings.roots),
        "INBOXD_STATE_DIR": where.get("state_dir") and settings.state_dir,
        "INBOXD_CONFIG": where.get("config") and settings.config,
    }
    return {name: str(value) for name, value in given.items() if value}


def _tie_here(setup: "Setup", choices: _Choices) -> tuple[Tie, Tie | None]:
    """The tie that is wanted for the current folder, and the one that it has had."""
    from inboxd.agents.clients import CLIENTS
    from inboxd.agents.project import ties

    folder, listed = ties.project_at("."), setup.ties.projects
    earlier = setup.ties.of(".") or ties.moved_here(folder, listed, choices.team)
    if earlier and os.path.isdir(earlier.folder):
        folder = ties.place_of(earlier, listed)
    if folder in ("/", os.path.realpath(os.path.expanduser("~"))):
        raise inboxd.RefusedError(
            f"{folder} holds the agents' own settings, so run this in a project"
        )
    if missing := [name for name in choices.agents if not shutil.which(name)]:
        raise inboxd.NotFoundError(f"{missing[0]!r} is not on the PATH: install it first")
    was = earlier or Tie(folder, "", "", [], [], None, ties.variables_now(), [], [])
    if not (earlier or choices.team or "INBOXD_ROOT" in choices.variables):
        was = ties.as_tied_elsewhere(was, listed)
    variables, team = was.variables | choices.variables, choices.team or was.team
    if not team:
        with ties.using(variables):
            team, note = ties.default_team(folder, listed)
        setup.notes += filter(None, [note])
    named = list(choices.agents) or was.named
    agents = named or [each for each in CLIENTS if each in was.agents or shutil.which(each)]
    person = choices.person or was.person or login_name()
    approver = choices.approvals_to or was.approvals_to
    if (inside := speakers.enclosure()) and (
        person != (was.person or login_name()) or approver not in (was.approvals_to, person)
    ):
        raise inboxd.RefusedError(
            f"{inside}, so it may not choose the project's person or approver; leave out --as and"
            " --approvals-to, or ask your user to run this"
        )
    tie = Tie(
        folder, require_our_name(team), require_our_name(person), agents, named,
        approver and require_our_name(approver), variables, projects.worktrees(folder), [],
        {each: ties.homes_of(each, was, os.environ) for each in agents},
        is_team_meant=bool(choices.team) or not earlier or earlier.is_team_meant,
    )  # fmt: skip
    return tie, earlier


def _mend_all(path: str, only_print: bool) -> int:
    """Each project is a transaction of its own, so one that fails does not hold up the rest."""
    from inboxd.agents.project import ties
    from inboxd.agents.project.setup import Setup

    code, listed = 0, Setup(path).ties.projects
    if not listed:
        output.say("There are no projects yet. Run `inboxd init` in one.")
    for place, folder in enumerate(each.folder for each in listed):
        if not os.path.isdir(folder):
            output.say(f"{folder} has been moved or removed: see `inboxd doctor`.")
            continue
        was = (setup := Setup(path)).ties.projects[place]
        agents = [*was.agents, *filter(shutil.which, was.left_out)]
        homes = {
            each: [*filter(os.path.isdir, was.homes.get(each, ()))]
            or ties.homes_of(each, was, was.variables)
            for each in agents
        }
        now = ties.place_of(was, listed)
        tie = was._replace(
            folder=now, agents=agents, homes=homes, worktrees=projects.worktrees(now)
        )
        try:
            code |= _set_up(setup, tie, was, only_print)
        except InboxdError as error:
            output.complain(f"{folder}: {error}")
            code = 1
    for tie, other in ties.shared_by_chance(listed):
        output.say(f"{tie.folder} shares its team with {other.folder}: see `inboxd doctor`.")
    return code


def _set_up(setup: "Setup", tie: Tie, earlier: Tie | None, only_print: bool) -> int:
    from inboxd.agents.clients import CLIENTS
    from inboxd.agents.project.checkup import hindrances

    tie = setup.init(tie, earlier)
    _finish(setup, "Changed", only_print)
    verb = "would be" if only_print else "is"
    output.say(f"{tie.folder} {verb} tied to the team {tie.team}, in which you are {tie.person}.")
    for note in setup.notes:
        output.say(note)
    for agent, cause in setup.failures.items():
        title = CLIENTS[agent].title
        if agent in tie.agents:
            output.say(f"{title} is left as it was set up before, because {cause}.")
        else:
            output.say(f"{title} cannot be set up, because {cause}.")
            other_way = f", or start it here with: inboxd launch {agent}"
            output.say(
                f"  Mend that and run this again{other_way * CLIENTS[agent].can_be_launched}"
            )
    if not only_print:
        for problem, remedy in hindrances(projects_file(), tie):
            output.say(f"{problem}\n  {remedy}")
        for advice in filter(None, (CLIENTS[agent].advice for agent in tie.agents)):
            output.say(advice)
        if tie.agents:
            agents = " or ".join(tie.agents)
            output.say(f"Start {agents} here as usual; one that is running must restart.")
            if not earlier:
                output.say(
                    f'Then give it a task with `inboxd send {tie.agents[0]} "…"`, and watch the'
                    " team with `inboxd top`."
                )
    if not (tie.agents or setup.failures):
        output.say("No coding agent is on the PATH. Run this again once one is.")
    return int(any(agent in tie.named or not tie.agents for agent in tie.left_out))


def _undo(setup: "Setup", folder: str | None, only_print: bool) -> int:
    """With no folder, every project is undone."""
    from inboxd.agents.project import ties

    chosen = setup.ties.projects
    if folder:
        place = os.path.realpath(folder)
        tie = next((each for each in chosen if each.folder == place), None)
        if not tie and os.path.isdir(place):
            tie = setup.ties.of(place) or setup.follow(ties.project_at(place))
        if not tie:
            raise inboxd.NotFoundError(f"{place} is no project; --all undoes every one")
        chosen = [tie]
    setup.undo(chosen)
    _finish(setup, "Put back", only_print)
    output.say("Teams and their mail are kept.")
    return 0


def _finish(setup: "Setup", verb: str, only_print: bool) -> None:
    import difflib

    from inboxd.agents.project.changes import mended

    draft = setup.draft
    if only_print:
        for path in draft.changed():
            old, new = ((each(path) or "").splitlines() for each in (draft.found, draft.text))
            _, _, *lines = [*difflib.unified_diff(old, new, n=1, lineterm="")] or ["", ""]
            action = "remove" if draft.text(path) is None else "change"
            output.say("\n".join([f"# Would {action} {path}:", *lines, ""]))
        return
    if paths := setup.carry_out():
        output.say("\n  ".join([f"{verb}:", *paths]))
    for path in draft.changed():
        if draft.text(path) and mended(path, draft.found(path)) != draft.found(path):
            output.say(f"In {path}, your keys that inboxd's table had swallowed count again.")
