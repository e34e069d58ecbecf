"""`inboxd launch`."""

import os
import shlex
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

import inboxd
from inboxd import Where
from inboxd.cli import output
from inboxd.cli.shared import as_option, own_address, where_options
from inboxd.values import address
from inboxd.values.address import AGENT_KINDS, Address
from inboxd.values.errors import UsageError, missing_extra

if TYPE_CHECKING:
    from inboxd.agents.clients.base import Plan


@click.command()
@click.argument("agent", type=click.Choice(AGENT_KINDS))
@click.argument("args", nargs=-1, metavar="[-- ARGS...]")
@as_option
@click.option("--approvals-to", metavar="NAME", help="Copy Claude Code's permission dialogs there.")
@click.option(
    "--rate-limit",
    type=click.IntRange(0),
    metavar="N",
    help="Turns a minute that a loop may take, in place of the slowing of chatter.",
)
@click.option(
    "--max-hops",
    type=click.IntRange(0),
    metavar="N",
    help="End a loop: mail that has come through more agents is dead.",
)
@click.option("--resume", is_flag=True, help="Resume the session that last had this address.")
@click.option("--print", "only_print", is_flag=True, help="Show what would be run and written.")
@where_options
def launch(
    agent: str, args: tuple[str, ...], sender: str | None, approvals_to: str | None,
    rate_limit: int | None, max_hops: int | None, resume: bool, only_print: bool, where: Where,
) -> None:  # fmt: skip
    """Run a coding agent here, as a member whose mail reaches it by itself.

    ARGS go to the agent, which takes the place of this command.

    \b
    Examples:
      inboxd launch claude --as lead@demo
      inboxd launch codex --as reviewer@demo -- exec "Answer your mail"
    """
    me, settings = own_address(_who(agent, sender, resume, only_print, where), where)
    if approvals_to is not None:
        approvals_to = _approver(approvals_to, agent, me)
    if not (find_spec("mcp") and find_spec("websockets")):
        raise missing_extra("inboxd launch", "mcp")
    from inboxd.agents.clients import CLIENTS
    from inboxd.agents.launch.launcher import Launcher

    launcher = Launcher(agent, CLIENTS[agent](), me, approvals_to, settings, output.note)
    launcher.refuse_to_resume_another(args)
    args = (*launcher.resuming(), *args) if resume else args
    if only_print:
        _show(launcher.plan(args))
        return
    _check_team(me.team, where)
    launcher.join()
    launcher.become_the_agent(args, rate_limit, max_hops)


def _who(
    agent: str, sender: str | None, resume: bool, only_print: bool, where: Where
) -> str | None:
    """In a project the default sender is the person, and an agent gets a name of its own."""
    if sender or not (team := address.project_team):
        return sender
    if resume:
        raise UsageError("say whose session to resume, with --as NAME")
    from inboxd.agents.names import Names

    names = Names(inboxd.settings(**where).state_dir, team)
    return f"{agent}-0000" if only_print else names.own_name(agent, "", os.getcwd())


def _check_team(team: str, where: Where) -> None:
    """In a project, a team that is not there is more likely a slip than a wish."""
    if address.project_team in (None, team) or any(
        each.team == team for each in inboxd.Rosters(**where).read()
    ):
        return
    output.note(f"There is no team {team!r}, and this project's team is {address.project_team!r}.")
    if os.isatty(0) and not click.confirm(f"Make the team {team!r}?", err=True):
        raise inboxd.RefusedError("nothing was launched")


def _approver(given: str, agent: str, me: Address) -> str:
    approver = Address.parse(given, me.team)
    if agent != "claude":
        raise UsageError("--approvals-to works only with claude")
    if approver.is_glob or approver.team != me.team or approver.member.lower() == me.member.lower():
        raise UsageError(f"--approvals-to: name one other member of the team {me.team}")
    return approver.member


def _show(plan: "Plan") -> None:
    from inboxd.agents.folder import text_of

    for path, content in plan.files.items():
        output.say(f"# Would write {path}:\n{text_of(content).rstrip()}\n")
    output.say("# Would run:")
    for name, value in plan.variables.items():
        output.say(f"export {name}={shlex.quote(value)}")
    if plan.server:
        output.say(f"{shlex.join(plan.server)} &")
    output.say(shlex.join(plan.argv))
    for note in plan.notes:
        output.note(note)
