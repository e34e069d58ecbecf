"""`inboxd show`."""

from contextlib import suppress

import click

import inboxd
from inboxd.cli import display, output
from inboxd.cli.shared import json_option, where_options
from inboxd.mailbox.settings import Where
from inboxd.ui import words


@click.command()
@click.argument("message", metavar="ID")
@json_option
@where_options
def show(message: str, as_json: bool, where: Where) -> None:
    """Show one message whole, and its thread. Nothing is marked read.

    \b
    Example:
      inboxd show 3f9a
    """
    event = inboxd.show(message, **where)
    if as_json:
        output.say_json(event.to_dict())
        return
    display.show_laid_out(event)
    with suppress(inboxd.NotFoundError):  # it is older than the journal's history
        if len(thread := inboxd.log(thread=event, limit=None, **where)) > 1:
            display.show(words.line(), words.line(("Its thread:", "bold")))
            display.show_tree(thread, whole=False)
