"""`inboxd requests`."""

import click

import inboxd
from inboxd.cli import display, output
from inboxd.cli.display import indented
from inboxd.cli.shared import addresses_argument, json_option, where_options
from inboxd.mailbox.settings import Where
from inboxd.ui.words import line
from inboxd.values.protocol import needs_verdict

_STATE_STYLES = {"open": "bold yellow", "rejected": "red"}


@click.command()
@addresses_argument
@click.option("--all", "all", is_flag=True, help="Those that are closed too.")
@json_option
@where_options
def requests(addresses: tuple[str, ...], all: bool, as_json: bool, where: Where) -> None:
    """Show the open requests and questions, and how to answer them.

    \b
    Examples:
      inboxd requests
      inboxd requests lead@demo --all
    """
    found = inboxd.requests(*addresses, all=all, **where)
    for request in found:
        if as_json:
            output.say_json(request.to_dict())
        else:
            display.show_laid_out(
                request, (request.state, _STATE_STYLES.get(request.state, "green"))
            )
            display.show(*(indented(line(each)) for each in _next_steps(request)), line())
    if not found and not as_json:
        output.say("No requests." if all else "No open requests.")


def _next_steps(request: inboxd.Request) -> list[tuple[str, str]]:
    if request.answer_id:
        return [(f"The answer: inboxd show {request.answer_id}", "dim")]
    if not request.answerable:
        return [(f"It cannot be answered from here: {request.obstacle}.", "yellow")]
    ways = ("--approve", '--reject "WHY"') if needs_verdict(request) else ('"ANSWER"',)
    return [(f"inboxd reply {request.id} {way}", "bold") for way in ways]
