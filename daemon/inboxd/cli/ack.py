"""`inboxd ack`."""

import click

import inboxd
from inboxd.cli.shared import (
    force_option,
    where_options,
)
from inboxd.mailbox.settings import Where


@click.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@force_option
@where_options
def ack(ids: tuple[str, ...], force: bool, where: Where) -> None:
    """Mark messages read after a peek.

    \b
    Example:
      inboxd ack 3f9a1c0b77de 91be
    """
    inboxd.ack(*ids, force=force, **where)
