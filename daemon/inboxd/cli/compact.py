"""`inboxd compact`."""

from dataclasses import asdict

import click

import inboxd
from inboxd.cli import output
from inboxd.cli.shared import complete_address, json_option, where_options
from inboxd.mailbox.settings import Where
from inboxd.values.errors import FileError
from inboxd.values.text import counted


@click.command()
@click.argument(
    "addresses", nargs=-1, required=True, metavar="ADDRESS...", shell_complete=complete_address
)
@click.option("--keep", default=0, metavar="N", help="Leave the last N read entries. Default: 0.")
@click.option("--dry-run", is_flag=True, help="Only say what would move.")
@json_option
@where_options
def compact(
    addresses: tuple[str, ...], keep: int, dry_run: bool, as_json: bool, where: Where
) -> None:
    """Move read entries to the team's archive.

    \b
    Example:
      inboxd compact '*@demo' --keep 20
    """
    results = inboxd.compact(*addresses, keep=keep, dry_run=dry_run, **where)
    for each in results:
        if as_json:
            output.say_json(asdict(each))
        elif each.moved:
            entries = counted(each.moved, "entry", "entries")
            verb = "would move" if dry_run else "moved"
            output.say(f"{each.member}@{each.team}: {verb} {entries} to {each.archive}")
    if errors := [each.error for each in results if each.error]:
        raise FileError("; ".join(errors))
    if not as_json and not any(each.moved for each in results):
        output.say("Nothing to compact.")
