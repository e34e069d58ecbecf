"""`inboxd mcp`."""

import logging
from contextlib import suppress
from importlib.util import find_spec

import click

from inboxd import NotFoundError, Settings, Where
from inboxd.api.calls import mail_settings
from inboxd.cli.shared import as_option, own_address, where_options
from inboxd.mailbox import lookup, speakers
from inboxd.mailbox.settings import projects_file
from inboxd.service import logs
from inboxd.values.address import Address, Inbox
from inboxd.values.errors import missing_extra


@click.command()
@as_option
@click.option("--launched", is_flag=True, help="For `--agent`: take no mail, and manage no teams.")
@click.option(
    "--agent", metavar="NAME", help="For `init` and `launch`: host this agent's sessions."
)
@click.option("--projects", metavar="FILE", help="For `init`: where the projects are listed.")
@click.option("--brief", metavar="FOLDER", help="For `launch`: which member the agent is.")
@where_options
def mcp(
    sender: str | None, launched: bool, agent: str | None, projects: str | None, brief: str | None,
    where: Where,
) -> None:  # fmt: skip
    """Serve one member's mail as MCP tools, over stdio.

    \b
    Example:
      inboxd mcp --as pybot@demo
    """
    if not find_spec("mcp"):
        raise missing_extra("inboxd mcp", "mcp")
    logs.configure(logging.WARNING)
    import anyio

    if agent:
        from inboxd.agents.project.host import serve

        anyio.run(serve, agent, projects or projects_file(), brief, _settings_for, _log_to)
        return
    me, settings = own_address(sender, where)
    for root in () if launched else settings.roots:  # its hook has made it that member already
        speakers.adopt(Inbox(root, me.team, me.member))
    from inboxd.agents.mcp import make_server

    anyio.run(make_server(me, where, launched=launched).run_stdio_async)


def _settings_for(team: str) -> Settings:
    """A broken config is raised only if the team cannot be found without it."""
    with suppress(NotFoundError), mail_settings({}) as settings:  # a deleted team is made anew
        lookup.require_exists(settings.roots, Address("*", team))
    return settings


def _log_to(file: str) -> None:
    logs.configure(file=file)
    logging.raiseExceptions = False
