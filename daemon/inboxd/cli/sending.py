"""The verbs that write a message: send, reply and ask."""

import click

import inboxd
from inboxd.cli import output, plain_send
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


@click.command()
@click.argument("message", metavar="ID")
@click.argument("text", required=False)
@click.option("--approve", is_flag=True, help="Grant a permission, plan or shutdown request.")
@click.option("--reject", is_flag=True, help="Deny one, with TEXT as the reason.")
@json_option
@where_options
def reply(
    message: str, text: str | None, approve: bool, reject: bool, as_json: bool, where: Where
) -> None:
    """Answer a message's sender.

    \b
    Examples:
      inboxd reply "$INBOXD_ID" "Done"
      inboxd reply 3f9a --reject "Add tests first"
    """
    text = text and text_argument(text, where)
    plain_send.report(
        [inboxd.reply(message, text, approve=approve, reject=reject, **where)], as_json
    )


@click.command()
@click.argument("address", shell_complete=complete_address)
@click.argument("text")
@as_option
@click.option("--timeout", default="60", metavar="S", help="Exit 4 after this long. Default: 60.")
@json_option
@where_options
def ask(address: str, text: str, sender: str, timeout: float, as_json: bool, where: Where) -> None:
    """Send a question, and print its answer.

    \b
    Example:
      inboxd ask worker-1@demo "Which tables hold the users?" --as lead
    """
    answer = inboxd.ask(
        address, text_argument(text, where), sender=sender, timeout=timeout, **where
    )
    if as_json:
        output.say_json(answer.to_dict())
    else:
        output.say(answer.text.removesuffix("\n"))
