"""`inboxd send`."""

import click

from inboxd.cli import plain_send
from inboxd.cli.shared import as_option, complete_address, json_option, text_argument, where_options
from inboxd.mailbox.settings import Where


@click.command()
@click.argument("address", shell_complete=complete_address)
@click.argument("text")
@as_option
@click.option("--summary", metavar="TEXT", help="A few words that Claude Code shows as a preview.")
@json_option
@where_options
def send(address: str, text: str, sender: str, summary: str, as_json: bool, where: Where) -> None:
    """Send a message, and print its id.

    \b
    Examples:
      inboxd send worker-1@demo "Fix the login" --as lead
      inboxd send '*@demo' "Stand-up in five" --as lead
      git diff | inboxd send reviewer - --as lead@demo
    """
    text = text_argument(text, where)
    plain_send.send(as_json, address=address, text=text, sender=sender, summary=summary, **where)
