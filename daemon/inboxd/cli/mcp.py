"""`inboxd mcp`."""

import logging

import click

from inboxd.api.mail_settings import mail_settings
from inboxd.api.send import identity
from inboxd.cli.shared import (
    as_option,
    where_options,
)
from inboxd.mailbox import lookup
from inboxd.mailbox.settings import Where
from inboxd.service import logs
from inboxd.values.address import Address
from inboxd.values.errors import (
    UsageError,
    missing_extra,
)


@click.command()
@as_option
@click.option("--launched", is_flag=True, help="For `launch`: take no mail, and manage no teams.")
@where_options
def mcp(sender: str | None, launched: bool, where: Where) -> None:
    """Serve one member's mail as MCP tools, over stdio.

    \b
    Example:
      inboxd mcp --as pybot@demo
    """
    name, team = identity(sender)
    if not team or Address(name, team).is_glob:
        raise UsageError("say whose mail to serve: --as member@team")
    with mail_settings(where) as settings:
        me = lookup.as_on_disk(settings.roots, Address(name, team)) or Address(name, team)
    try:
        from inboxd.agents.mcp.server import make_server
    except ImportError:
        raise missing_extra("inboxd mcp", "mcp") from None
    logs.configure(logging.WARNING)
    make_server(me, where, launched=launched).run()
