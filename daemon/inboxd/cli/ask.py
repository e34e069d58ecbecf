"""`inboxd ask`."""

from typing import Any

import click

import inboxd
from inboxd.cli import output
from inboxd.cli.shared import (
    json_option,
    message_options,
    message_text,
    poll_option,
    where_options,
)
from inboxd.mailbox.settings import Where
from inboxd.values.protocol import note_of, state_after


@click.command()
@message_options
@click.option("--timeout", default="60", metavar="S", help="Exit 4 after this long. Default: 60.")
@poll_option
@json_option
@where_options
def ask(text: str | None, as_json: bool, where: Where, **given: Any) -> int:
    """Send a question, and print its answer.

    For a request, it prints the verdict, and exits 1 if that is a rejection.

    \b
    Examples:
      inboxd ask worker-1@demo "Which tables hold the users?" --as lead
      inboxd ask lead@demo "Drop the old table" --type plan_approval_request --as worker-1
    """
    answer = inboxd.ask(text=message_text(text, given["type"], where), **given, **where)
    if as_json:
        output.say_json(answer.to_dict())
    elif answer.approved is None:
        output.say(answer.text.removesuffix("\n"))
    else:
        output.say(": ".join(filter(None, (state_after(answer), note_of(answer)))))
    return int(answer.approved is False)
