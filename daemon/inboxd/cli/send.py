"""`inboxd send`."""

from typing import Any

import click

from inboxd.api import send as sending
from inboxd.cli import output
from inboxd.cli.shared import (
    json_option,
    message_arguments,
    message_options,
    message_text,
    where_options,
)
from inboxd.mailbox.settings import Where


@click.command()
@message_arguments
@message_options(sending.SendOptions)
@json_option
@where_options
def send(text: str | None, as_json: bool, where: Where, **given: Any) -> None:
    """Send a message, and print its id.

    \b
    Examples:
      inboxd send worker-1@demo "Fix the login" --as lead
      inboxd send '*@demo' "Stand-up in five" --as lead
      inboxd send worker-1@demo "Stop, do not push" --urgent --as lead
      inboxd send lead@demo "Look at the build" --after 20m --as lead
      git diff | inboxd send reviewer - --as lead@demo
      inboxd send worker-1@demo "We are done" --type shutdown_request --as lead
    """
    try:
        sent = sending.send(text=message_text(text, given["type"], where), **given, **where)
    except sending.PartlySentError as error:
        output.say_sent(error.sent, as_json)
        raise
    output.say_sent(sent, as_json)
