"""`inboxd top`."""

import logging
import os
from contextlib import suppress
from importlib.util import find_spec

import click

from inboxd.api.send import identity
from inboxd.cli.shared import addresses_argument, as_option, no_teams_hint, where_options
from inboxd.mailbox.settings import Where, projects_file, resolve
from inboxd.runtime import projects
from inboxd.runtime.terminal import ending_with_the_screen
from inboxd.service import logs
from inboxd.values.address import Address
from inboxd.values.errors import ConfigError, UsageError, missing_extra


@click.command()
@addresses_argument
@as_option
@where_options
@ending_with_the_screen()  # Textual would read a closed terminal for ever, at full speed
def top(addresses: tuple[str, ...], sender: str | None, where: Where) -> int:
    """Show who needs you, and talk to the team. Press ? there for its keys.

    \b
    Examples:
      inboxd top
      inboxd top '*@demo' --as lead
    """
    if not find_spec("textual"):
        raise missing_extra("inboxd top", "ui")
    if not (os.isatty(0) and os.isatty(1)):
        raise UsageError("top needs a terminal; for a pipe, use `inboxd watch` or `inboxd status`")
    from inboxd.ui.dashboard import show_dashboard

    hint = no_teams_hint((settings := resolve(where)).roots)
    if addresses:
        hint = f"No inbox matches {' '.join(addresses)} yet. `inboxd team list` shows the teams."
    own = _own_addresses(sender)
    logs.configure(logging.CRITICAL)  # a line would be written over the screen
    return show_dashboard(addresses, own, settings.where, hint)


def _own_addresses(sender: str | None) -> list[Address]:
    """Unless another name is given, the person is that of every project, this one first."""
    people = []
    with suppress(ConfigError):  # `doctor` reports a damaged file of projects
        people = [Address(tie.person, tie.team) for tie in projects.read(projects_file()).projects]
    if not (sender or os.environ.get("INBOXD_AS")):
        return people
    name, team = identity(sender)
    named = Address(name, team or "*")
    return [named, *people] if named in people else [named]
