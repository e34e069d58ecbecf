"""`inboxd unsend`."""

from dataclasses import asdict

import click

import inboxd
from inboxd.cli import output
from inboxd.cli.shared import json_option, where_options
from inboxd.mailbox.settings import Where


@click.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@click.option("--erase", is_flag=True, help="Also remove its text from all that is stored here.")
@json_option
@where_options
def unsend(ids: tuple[str, ...], erase: bool, as_json: bool, where: Where) -> None:
    """Take messages back.

    It exits 0 only if no consumer has had them, and none will.

    \b
    Examples:
      inboxd unsend 3f9a
      inboxd unsend 3f9a --erase
    """
    try:
        _show(inboxd.unsend(*ids, erase=erase, **where), as_json)
    except inboxd.TooLateError as error:
        _show(error.results, as_json)
        raise


def _show(results: list[inboxd.Unsending], as_json: bool) -> None:
    for each in results:
        if as_json:
            output.say_json(asdict(each))
        elif done := ["unsent"] * each.unsent + ["erased"] * each.erased:
            output.say(f"{' and '.join(done).capitalize()} {each.id}, to {each.address}")
            for copy in each.copies:
                output.say(f"  out of reach: {copy}")
            if each.seen_by and not each.erased:
                output.note(f"It was seen by {' and '.join(each.seen_by)}, and not consumed.")
