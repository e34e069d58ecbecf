"""`inboxd reply`."""

from typing import Any

import click

import inboxd
from inboxd.api.send import ReplyOptions
from inboxd.cli import output
from inboxd.cli.shared import json_option, message_options, text_argument, where_options
from inboxd.mailbox.settings import Where
from inboxd.values.protocol import needs_verdict


@click.command()
@click.argument("message", metavar="ID")
@click.argument("text", required=False)
@click.option("--approve", is_flag=True, help="Grant a permission, plan or shutdown request.")
@click.option("--reject", is_flag=True, help="Deny one, with TEXT as the reason.")
@click.option("--force", is_flag=True, help="Even if it has had the opposite verdict.")
@message_options(ReplyOptions)
@json_option
@where_options
def reply(
    message: str,
    text: str | None,
    approve: bool,
    reject: bool,
    force: bool,
    as_json: bool,
    where: Where,
    **steering: Any,
) -> None:
    """Answer a message's sender.

    \b
    Examples:
      inboxd reply "$INBOXD_ID" "Done"
      inboxd reply 3f9a --reject "Add tests first"
    """
    text = text and text_argument(text, where)
    if text is None and not (approve or reject):
        raise click.MissingParameter(
            param_hint="'TEXT', --approve or --reject", param_type="argument"
        )
    event = inboxd.show(message, **where)
    sent = inboxd.reply(
        event, text, approve=approve, reject=reject, force=force, **steering, **where
    )
    output.say_sent([sent], as_json)
    if needs_verdict(event) and sent.approved is None:
        output.note("Words are no verdict: a request stays open until --approve or --reject.")
