"""`inboxd mcp`."""

import logging

import click

from inboxd import Where
from inboxd.cli.shared import as_option, own_address, where_options
from inboxd.service import logs
from inboxd.values.errors import missing_extra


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
    me, _ = own_address(sender, where)
    try:
        from inboxd.agents.mcp import make_server
    except ImportError:
        raise missing_extra("inboxd mcp", "mcp") from None
    logs.configure(logging.WARNING)
    make_server(me, where, launched=launched).run()
