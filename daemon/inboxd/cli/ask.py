"""`inboxd ask`."""

import click

import inboxd
from inboxd.cli import output
from inboxd.cli.shared import (
    as_option,
    complete_address,
    json_option,
    poll_option,
    text_argument,
    where_options,
)
from inboxd.mailbox.settings import Where


@click.command()
@click.argument("address", shell_complete=complete_address)
@click.argument("text")
@as_option
@click.option("--timeout", default="60", metavar="S", help="Exit 4 after this long. Default: 60.")
@poll_option
@json_option
@where_options
def ask(
    address: str, text: str, sender: str, timeout: float, poll: float, as_json: bool, where: Where
) -> None:
    """Send a question, and print its answer.

    \b
    Example:
      inboxd ask worker-1@demo "Which tables hold the users?" --as lead
    """
    answer = inboxd.ask(
        address, text_argument(text, where), sender=sender, timeout=timeout, poll=poll, **where
    )
    if as_json:
        output.say_json(answer.to_dict())
    else:
        output.say(answer.text.removesuffix("\n"))
