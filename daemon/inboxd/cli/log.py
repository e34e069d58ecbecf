"""`inboxd log`."""

from typing import Any

import click

import inboxd
from inboxd.cli import display, output
from inboxd.cli.shared import (
    addresses_argument,
    flags_for,
    json_option,
    where_options,
)
from inboxd.mailbox.settings import Where
from inboxd.values.subscription import FilterOptions


@click.command()
@addresses_argument
@flags_for(FilterOptions)
@click.option("--grep", metavar="REGEX", help="Only matching text. Any case, if it has no capital.")
@click.option("--dead", is_flag=True, help="Only messages with a dead delivery.")
@click.option("--until", metavar="WHEN", help="Nothing later than this.")
@click.option("--thread", metavar="ID", help="Only this thread, or this message's, as a tree.")
@click.option("--full", is_flag=True, help="Each message whole.")
@click.option(
    "--limit", metavar="N", help="The last N, or 0 for all. Default: 50, or a whole thread."
)
@json_option
@where_options
def log(
    addresses: tuple[str, ...], full: bool, as_json: bool, where: Where, **options: Any
) -> None:
    """Show the conversation, oldest first.

    It includes mail that has since left its inbox.

    \b
    Examples:
      inboxd log '*@demo' --since 2h
      inboxd log --grep login --limit 0 --json
      inboxd log --since yesterday --until 09:00 --full
      inboxd log --thread 3f9a
    """
    if options["limit"] is None and options["thread"] is None:
        del options["limit"]
    events = inboxd.log(*addresses, **where, **options)
    if as_json:
        for event in events:
            output.say_json(event.to_dict())
    elif options["thread"] is not None:
        display.show_tree(events, whole=full)
    else:
        for event in events:
            (display.show_laid_out if full else display.show_brief)(event)
