"""`inboxd log`."""

from typing import Any

import click

import inboxd
from inboxd.cli import display, output
from inboxd.cli.shared import (
    complete_address,
    flags_for,
    json_option,
    where_options,
)
from inboxd.mailbox.settings import Where
from inboxd.values.subscription_options import FilterOptions


@click.command()
@click.argument("addresses", nargs=-1, metavar="[ADDRESS]...", shell_complete=complete_address)
@flags_for(FilterOptions)
@click.option("--grep", metavar="REGEX", help="Only matching text. Any case, if it has no capital.")
@click.option("--dead", is_flag=True, help="Only messages with a dead delivery.")
@click.option("--limit", default=50, metavar="N", help="The last N, or 0 for all. Default: 50.")
@json_option
@where_options
def log(addresses: tuple[str, ...], as_json: bool, where: Where, **options: Any) -> None:
    """Show the conversation, oldest first.

    It includes mail that has since left its inbox.

    \b
    Examples:
      inboxd log '*@demo' --since 2h
      inboxd log --grep login --limit 0 --json
    """
    for event in inboxd.log(*addresses, **where, **options):
        if as_json:
            output.say_json(event.to_dict())
        else:
            display.show_brief(event)
