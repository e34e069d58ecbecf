"""`inboxd top`."""

import logging
import os
from importlib.util import find_spec

import click

import inboxd
from inboxd.api.send import identity
from inboxd.cli.shared import addresses_argument, as_option, no_teams_hint, where_options
from inboxd.mailbox.settings import Where, resolve
from inboxd.service import logs
from inboxd.values.errors import UsageError, missing_extra


@click.command()
@addresses_argument
@as_option
@where_options
def top(addresses: tuple[str, ...], sender: str | None, where: Where) -> int:
    """Show the team live, and answer its requests. Looking marks nothing read.

    \b
    Example:
      inboxd top '*@demo' --as lead
    """
    if not find_spec("textual"):
        raise missing_extra("inboxd top", "ui")
    if not (os.isatty(0) and os.isatty(1)):
        raise UsageError("top needs a terminal; for a pipe, use `inboxd watch` or `inboxd status`")
    if me := sender or os.environ.get("INBOXD_AS"):
        identity(me)
    from inboxd.ui.dashboard import Dashboard

    hint = no_teams_hint(resolve(where).roots)
    if addresses:
        hint = f"No inbox matches {' '.join(addresses)} yet. `inboxd team list` shows the teams."
    logs.configure(logging.CRITICAL)  # a line would be written over the screen
    with inboxd.Observer(*addresses, **where) as observer:
        (dashboard := Dashboard(observer, addresses, me, where, hint)).run()
    return dashboard.return_code or 0
