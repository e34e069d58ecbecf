"""`inboxd team` and its verbs."""

from dataclasses import asdict

import click

import inboxd
from inboxd.cli import display, output
from inboxd.cli.shared import (
    complete_address,
    complete_team,
    json_option,
    no_teams_hint,
    where_options,
)
from inboxd.mailbox.roster import Roster
from inboxd.mailbox.settings import Where, resolve
from inboxd.ui import words
from inboxd.values.errors import FileError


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
    roles = ["leader"] * (member == shown.leader)
    if remote := shown.remote.get(member) or shown.remote.get(roster.file_name(member)):
        roles.append(words.whereabouts(remote.host, remote.last_seen))
    return ", ".join(roles)


@team.command()
@click.argument("address")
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
@click.argument("address", shell_complete=complete_address)
@where_options
def leave(address: str, where: Where) -> None:
    """Take a member off the roster. Its mail stays.

    \b
    Example:
      inboxd team leave pybot@demo
    """
    inboxd.leave_team(address, **where)
    output.say(f"{address} has left")
