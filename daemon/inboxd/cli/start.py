"""The verbs under "Start here" other than `init`: `team`, `watch`, `launch` and `top`.

Each verb imports what is slow to load itself, so that it does not slow the others.
"""

import logging
import os
import shlex
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click

import inboxd
from inboxd.api.send import identity
from inboxd.cli import output
from inboxd.cli.shared import (
    AgentName,
    addresses_argument,
    as_option,
    complete_address,
    complete_team,
    flags_for,
    in_full,
    json_option,
    no_teams_hint,
    own_address,
    poll_option,
    team_here,
    where_options,
)
from inboxd.handlers.hooks import AGENT_KEYS, HookOptions
from inboxd.mailbox import listing, projects
from inboxd.mailbox.roster import Roster
from inboxd.mailbox.settings import (
    Settings,
    Where,
    projects_file,
    resolve,
    with_poll,
)
from inboxd.runtime import log
from inboxd.runtime.terminal import ending_with_the_screen, heed_hangups_if_on_screen
from inboxd.values.address import Address, is_glob
from inboxd.values.errors import ConfigError, FileError, NotFoundError, UsageError, missing_extra
from inboxd.values.subscription import PARSERS, Subscription, make_subscription

if TYPE_CHECKING:
    from inboxd.agents.clients.base import Plan


@click.group()
def team() -> None:
    """Create, show, join and delete teams."""


@team.command()
@click.argument("name", metavar="TEAM")
@click.argument("members", nargs=-1, metavar="[MEMBER]...")
@click.option("--leader", metavar="NAME", help="The member who leads it. Default: you.")
@json_option
@where_options
def create(
    name: str, members: tuple[str, ...], leader: str | None, as_json: bool, where: Where
) -> None:
    """Create a team in the first root.

    \b
    Example:
      inboxd team create demo --leader lead worker-1 worker-2
    """
    made = inboxd.create_team(name, leader, members, **where)
    if as_json:
        output.say_json(asdict(made))
    else:
        output.say(f"Created {made.name} ({', '.join(made.members)}) in {made.root}")


@team.command()
@click.argument("name", metavar="TEAM", shell_complete=complete_team)
@click.option("--force", is_flag=True, help="Even if it has unread mail.")
@where_options
def delete(name: str, force: bool, where: Where) -> None:
    """Delete a team with its inboxes and archive.

    \b
    Example:
      inboxd team delete demo
    """
    inboxd.delete_team(name, force=force, **where)
    output.say(f"Deleted {name}")


@team.command("list")
@json_option
@where_options
def list_(as_json: bool, where: Where) -> None:
    """List the teams in every root.

    \b
    Example:
      inboxd team list --json
    """
    from inboxd.cli import display

    teams = inboxd.list_teams(**where)
    if as_json:
        for each in teams:
            output.say_json(asdict(each))
    elif not teams:
        output.note(no_teams_hint(resolve(where).roots))
    else:
        rows = (
            (
                each.name,
                str(len(each.members or each.unread)),
                display.count(
                    None if each.errors else sum(filter(None, each.unread.values())), "bold"
                ),
                each.root,
            )
            for each in teams
        )
        display.show(display.table(("TEAM", "MEMBERS>", "UNREAD>", "ROOT"), rows))


@team.command()
@click.argument("name", metavar="TEAM", shell_complete=complete_team)
@json_option
@where_options
def show(name: str, as_json: bool, where: Where) -> None:
    """Show a team's members and their unread mail.

    \b
    Example:
      inboxd team show demo
    """
    from inboxd.cli import display
    from inboxd.ui import words

    shown = inboxd.show_team(name, **where)
    if as_json:
        output.say_json(asdict(shown))
    else:
        roster = Roster(shown.layout, members=shown.members)
        rows = [
            (
                member,
                display.count(
                    shown.unread.get(member, shown.unread.get(roster.file_name(member), 0)), "bold"
                ),
                _role(shown, member, roster),
            )
            for member in shown.members
        ] + [
            (member, display.count(unread, "bold"), "not on the roster" if shown.layout else "")
            for member, unread in shown.unread.items()
            if not roster.lists(member)
        ]
        title = f" ({shown.layout or 'no roster'}) in {shown.root}"
        display.show(
            words.line((shown.name, "bold"), title),
            display.table(("MEMBER", "UNREAD>", ""), rows),
        )
    if shown.errors:
        raise FileError("; ".join(shown.errors))


def _role(shown: inboxd.Team, member: str, roster: Roster) -> str:
    from inboxd.ui import words

    roles = ["leader"] * (member == shown.leader)
    if remote := shown.remote.get(member) or shown.remote.get(roster.file_name(member)):
        roles.append(words.whereabouts(remote.host, remote.last_seen))
    return ", ".join(roles)


@team.command()
@click.argument("address", callback=in_full)
@where_options
def join(address: str, where: Where) -> None:
    """Put a member on a team's roster.

    \b
    Example:
      inboxd team join pybot@session-d5f20b51
    """
    inboxd.join_team(address, **where)
    output.say(f"{address} has joined")


@team.command()
@click.argument("address", callback=in_full, shell_complete=complete_address)
@where_options
def leave(address: str, where: Where) -> None:
    """Take a member off the roster. Its mail stays.

    \b
    Example:
      inboxd team leave pybot@demo
    """
    inboxd.leave_team(address, **where)
    output.say(f"{address} has left")


@click.command()
@click.argument(
    "inboxes", nargs=-1, metavar="[ADDRESS]...", callback=in_full, shell_complete=complete_address
)
@click.option(
    "--exec", "shell_line", metavar="SHELL_LINE", help="Run this, with the event on stdin."
)
@flags_for(HookOptions)
@click.option("--once", is_flag=True, help="Deliver what is waiting, then exit.")
@poll_option
@json_option
@where_options
def watch(
    shell_line: str | None, once: bool, poll: str | None, as_json: bool, where: Where, **given: Any
) -> int:
    """Print each new message, or hand it to a command.

    \b
    Examples:
      inboxd watch
      inboxd watch '*@demo' --kind plain --json
      inboxd watch worker-1@demo --name worker --mark-read --input xml --reply --exec ./agent
      inboxd watch reviewer@demo --agent codex --role "Review each commit" --approvals-to lead
      inboxd watch --type permission_request --notify ntfy://my-topic
    """
    import anyio

    from inboxd.cli.printing import Echo, Printer
    from inboxd.engine.shell import Engine, mistake_in, obstacle_of
    from inboxd.service import logs
    from inboxd.service.hooks import make_hook
    from inboxd.service.lifecycle import Lifecycle

    settings, printer = with_poll(resolve(where), poll), Printer(as_json, given["mark_read"])
    others = given["agent"], given["notify"], given["tmux"]
    actions = [each for each in (shell_line, *others) if each is not None]
    if len(actions) > 1 or shell_line == "":
        raise UsageError(
            "give at most one of --exec, --agent, --notify and --tmux, and not an empty one"
        )
    if actions:
        given["join"] = given["join"] or None  # a flag that is left out is no `join = false`
        subscription = make_hook(
            given, settings, os.getcwd(), once=once, shell_line=shell_line, echo=Echo()
        )
        if cause := obstacle_of(subscription) or mistake_in(subscription, settings):
            raise NotFoundError(cause)
    elif given["prompt"]:
        raise UsageError("--prompt only goes with --tmux")
    elif misplaced := [key for key in AGENT_KEYS if given[key]]:
        raise UsageError(f"--{misplaced[0].replace('_', '-')} only goes with --agent")
    elif misplaced := [key for key in ("reply", "input", "batch") if given[key]]:
        raise UsageError(f"--{misplaced[0]} only goes with --exec")
    else:
        keys = {key: given[key] for key in PARSERS if given.get(key) is not None}
        subscription = make_subscription("print", keys)
        # One at a time, so that lines cannot mix and a closed pipe stops them all.
        subscription = replace(subscription, handler=printer, concurrency=1, timeout=None)
        heed_hangups_if_on_screen()
    # On a terminal the printed line says it all, and a log line for each would bury it.
    beside_events = not actions and os.isatty(1) and os.isatty(2)
    logs.configure(hidden=("delivered", "stopping", "stopped") if beside_events else ())
    _hint_if_there_are_no_teams(settings, subscription)

    async def main() -> int:
        engine = Engine(settings, [subscription], backlog_only=once)
        printer.stop = engine.stop
        if not actions:
            printer.stop_when_nobody_reads()
        await Lifecycle(engine).run()
        if printer.error:
            raise printer.error
        return int(once and engine.left_work_undone)

    return anyio.run(main)


def _hint_if_there_are_no_teams(settings: Settings, subscription: Subscription) -> None:
    with suppress(FileError):  # the engine reports it
        if listing.all_teams(settings.roots):
            return
        if os.isatty(2):
            output.note(no_teams_hint(settings.roots))
        elif all(is_glob(each.team) for each in subscription.inboxes):  # the engine names others
            log.warning("waiting", cause="no teams yet; try `inboxd init` or `inboxd team create`")


@click.command()
@click.argument("agent", type=AgentName())
@click.argument("args", nargs=-1, metavar="[-- ARGS...]")
@as_option
@click.option("--approvals-to", metavar="NAME", help="Copy the agent's dialogs there, as requests.")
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
        approvals_to = _approver(approvals_to, me)
    elif team_here() == me.team and (tie := projects.read(projects_file()).of(".")):
        approvals_to = tie.approvals_to
    if not (find_spec("mcp") and find_spec("websockets")):
        raise missing_extra("inboxd launch", "mcp")
    from inboxd.agents.clients import CLIENTS
    from inboxd.agents.launch.launcher import Launcher

    if not CLIENTS[agent].can_be_launched:
        raise UsageError(f"{CLIENTS[agent].title} cannot be set up for one run: use `inboxd init`")
    launcher = Launcher(agent, CLIENTS[agent](), me, approvals_to, settings, output.note)
    launcher.refuse_to_resume_another(args)
    args = (*launcher.resuming(), *args) if resume else args
    if only_print:
        _show_plan(launcher.plan(args))
        return
    _check_team(me.team, where)
    launcher.join()
    launcher.become_the_agent(args, rate_limit, max_hops)


def _who(
    agent: str, sender: str | None, resume: bool, only_print: bool, where: Where
) -> str | None:
    """In a project the default sender is the person, and an agent gets a name of its own."""
    if sender or not (team := team_here()):
        return sender
    if resume:
        raise UsageError("say whose session to resume, with --as NAME")
    from inboxd.agents.names import Names

    names = Names(inboxd.settings(**where).state_dir, team)
    name = f"{agent}-0000" if only_print else names.own_name(agent, "", os.getcwd())
    return f"{name}@{team}"


def _check_team(team: str, where: Where) -> None:
    """In a project, a team that is not there is more likely a slip than a wish."""
    if team_here() in (None, team) or any(
        each.team == team for each in inboxd.Rosters(**where).read()
    ):
        return
    output.note(f"There is no team {team!r}, and this project's team is {team_here()!r}.")
    if os.isatty(0) and not click.confirm(f"Make the team {team!r}?", err=True):
        raise inboxd.RefusedError("nothing was launched")


def _approver(given: str, me: Address) -> str:
    approver = Address.parse(given, me.team)
    if approver.is_glob or approver.team != me.team or approver.member.lower() == me.member.lower():
        raise UsageError(f"--approvals-to: name one other member of the team {me.team}")
    return approver.member


def _show_plan(plan: "Plan") -> None:
    from inboxd.agents.terminal.folder import text_of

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


@click.command()
@addresses_argument
@as_option
@where_options
@ending_with_the_screen()  # Textual would read a closed terminal for ever, at full speed
def top(addresses: tuple[str, ...], sender: str | None, where: Where) -> int:
    """Show who needs you, and talk to the team. Press ? there for its keys.

    \b
    Examples:
      inboxd top
      inboxd top '*@demo' --as lead
    """
    from inboxd.service import logs

    if not find_spec("textual"):
        raise missing_extra("inboxd top", "ui")
    if not (os.isatty(0) and os.isatty(1)):
        raise UsageError("top needs a terminal; for a pipe, use `inboxd watch` or `inboxd status`")
    from inboxd.ui.dashboard import show_dashboard

    hint = no_teams_hint((settings := resolve(where)).roots)
    if addresses:
        hint = f"No inbox matches {' '.join(addresses)} yet. `inboxd team list` shows the teams."
    own = _own_addresses(sender)
    logs.configure(logging.CRITICAL)  # a line would be written over the screen
    return show_dashboard(addresses, own, settings.where, hint)


def _own_addresses(sender: str | None) -> list[Address]:
    """Unless another name is given, the person is that of every project, this one first."""
    people = []
    with suppress(ConfigError):  # `doctor` reports a damaged file of projects
        people = [Address(tie.person, tie.team) for tie in projects.read(projects_file()).projects]
    if not (sender or os.environ.get("INBOXD_AS")):
        return people
    name, team = identity(sender)
    named = Address(name, team or "*")
    return [named, *people] if named in people else [named]
