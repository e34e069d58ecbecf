"""`inboxd read`."""

import os
import signal
from typing import Any

import click

from inboxd.api.read import Reading
from inboxd.cli import output
from inboxd.cli.shared import (
    complete_address,
    flags_for,
    force_option,
    json_option,
    poll_option,
    where_options,
)
from inboxd.mailbox.settings import Where
from inboxd.runtime.terminal import ending_with_the_screen
from inboxd.values.errors import FileError, TimedOutError, UsageError
from inboxd.values.event import Event, to_xml
from inboxd.values.subscription import FilterOptions


@click.command()
@click.argument("address", required=False, shell_complete=complete_address)
@flags_for(FilterOptions)
@click.option("--team", metavar="TEAM", help="The team, if ADDRESS is a bare name.")
@click.option("--peek", is_flag=True, help="Mark nothing read.")
@click.option("--all", "everything", is_flag=True, help="Show read messages too.")
@force_option
@click.option("--wait", metavar="S", help="Wait this long for mail, then exit 4.")
@poll_option
@json_option
@click.option("--xml", "as_xml", is_flag=True, help="<teammate_message> blocks, for a prompt.")
@where_options
@ending_with_the_screen()
def read(
    address: str | None, team: str | None, peek: bool, everything: bool, force: bool,
    wait: str | None, poll: str | None, as_json: bool, as_xml: bool, where: Where, **filters: Any,
) -> None:  # fmt: skip
    """Print unread mail, and mark it read.

    ADDRESS defaults to $INBOXD_AS.

    \b
    Examples:
      inboxd read worker-1@demo
      inboxd read worker-1@demo --wait 60 --xml
      inboxd read '*@demo' --peek --type permission_request
    """
    if as_json and as_xml:
        raise UsageError("choose --json or --xml, not both")

    if team:
        if not address or "@" in address:
            raise UsageError("--team goes with a member's bare name")
        address = f"{address}@{team}"

    def show(event: Event) -> None:
        if as_json:
            output.say_json(event.to_dict())
        elif as_xml:
            output.say(to_xml(event))
        else:
            from inboxd.cli.display import show_whole  # scripts are spared rich

            show_whole(event)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what was printed is marked
    reading = Reading.of(address, peek, everything, force, wait, poll, {**where, **filters})
    count, problems = reading.run(show, at_once=1)
    if problems:
        raise FileError("; ".join(problems))
    if not count and wait is not None:
        raise TimedOutError(f"no mail came in {reading.wait:g} s")
    if not count and os.isatty(2):
        output.note("No unread mail.")
