"""`inboxd ask`."""

from functools import partial
from typing import Any

import click

import inboxd
from inboxd.api.ask import SeveralAskedError
from inboxd.api.send import AskOptions
from inboxd.cli import output
from inboxd.cli.shared import (
    json_option,
    message_arguments,
    message_options,
    message_text,
    poll_option,
    where_options,
)
from inboxd.mailbox.settings import Where
from inboxd.runtime import receipts
from inboxd.runtime.terminal import ending_with_the_screen
from inboxd.values.keys import shown_sender
from inboxd.values.protocol import note_of, state_after
from inboxd.values.text import one_line


@click.command()
@message_arguments
@click.option("--timeout", default="60", metavar="S", help="Exit 4 after this long. Default: 60.")
@message_options(AskOptions)
@poll_option
@json_option
@where_options
@ending_with_the_screen()
def ask(text: str | None, as_json: bool, where: Where, **given: Any) -> int:
    """Send a question, and print its answer.

    For a request, it prints the verdict, and exits 1 if that is a rejection. With a glob it
    asks each member, and prints each answer under its sender as it comes.

    \b
    Examples:
      inboxd ask worker-1@demo "Which tables hold the users?" --as lead
      inboxd ask 'worker-*@demo' "What are you working on?" --as lead
      inboxd ask lead@demo "Drop the old table" --type plan_approval_request --as worker-1
    """
    arguments = {"text": message_text(text, given["type"], where), **given, **where}
    try:
        answers = [inboxd.ask(**arguments, give_way=receipts.is_in_an_agents_shell())]
        _show(answers[0], as_json)
    except SeveralAskedError:
        on_answer = partial(_show, as_json=as_json, is_one_of_many=True)
        answers = inboxd.ask_all(**arguments, on_answer=on_answer)
    return int(any(answer.approved is False for answer in answers))


def _show(answer: inboxd.Event, as_json: bool, is_one_of_many: bool = False) -> None:
    text = answer.text.removesuffix("\n")
    if answer.approved is not None:
        text = ": ".join(filter(None, (state_after(answer), note_of(answer))))
    if as_json:
        output.say_json(answer.to_dict())
    elif is_one_of_many:  # every line is indented, so that none can pass for a sender's
        output.say("\n  ".join([f"{one_line(shown_sender(answer), 200)}:", *text.splitlines()]))
    else:
        output.say(text)
