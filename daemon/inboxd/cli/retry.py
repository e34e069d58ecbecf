"""`inboxd retry`, and its opposite `inboxd drop`."""

from collections.abc import Callable
from typing import Any

import click

from inboxd.api.retry import change
from inboxd.cli import output
from inboxd.cli.shared import json_option, where_options
from inboxd.mailbox.settings import Where


def _choosing_deliveries(command: Callable[..., Any]) -> Callable[..., Any]:
    command = json_option(where_options(command))
    command = click.option("--all", "all", is_flag=True, help="Those of every subscription.")(
        command
    )
    command = click.option("--name", metavar="NAME", help="Those of this subscription.")(command)
    return click.argument("ids", nargs=-1, metavar="[ID]...")(command)


def _report(changed: list[tuple[str, str]], verb: str, as_json: bool) -> None:
    for message_id, subscription in changed:
        if as_json:
            output.say_json({"id": message_id, "subscription": subscription})
        else:
            output.say(f"{verb} {message_id} for {subscription}")
    if not changed and not as_json:
        output.say(f"{verb} no deliveries.")


@click.command()
@_choosing_deliveries
def retry(ids: tuple[str, ...], name: str | None, all: bool, as_json: bool, where: Where) -> None:
    """Try dead deliveries again.

    A running subscription notices within a second; a stopped one, when it starts.

    \b
    Examples:
      inboxd retry 3f9a
      inboxd retry --name worker-1
    """
    changed, running = change("retry", ids, name, all, where)
    _report(changed, "Queued", as_json)
    for stopped in sorted({label for _, label in changed} - running):
        output.note(f"{stopped} is not running, and gets its mail when it starts.")


@click.command()
@_choosing_deliveries
def drop(ids: tuple[str, ...], name: str | None, all: bool, as_json: bool, where: Where) -> None:
    """Give up pending and dead deliveries.

    Their mail stays unread.

    \b
    Examples:
      inboxd drop 3f9a
      inboxd drop --name removed-hook
    """
    changed, running = change("drop", ids, name, all, where)
    _report(changed, "Dropped", as_json)
    if name and not ids and name not in running:
        output.note(f"No more mail is queued for {name} until it runs again.")
