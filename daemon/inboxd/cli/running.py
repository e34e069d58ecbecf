"""The verbs that keep running: watch, run and mcp."""

import logging
import os
import signal
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import click

from inboxd.api.sending import identity
from inboxd.api.status import Backlog, awaited, backlogs, check_hooks
from inboxd.cli import output
from inboxd.cli.printing import Echo, Printer
from inboxd.cli.shared import (
    as_option,
    complete_address,
    filter_options,
    force_option,
    json_option,
    no_teams_hint,
    where_options,
)
from inboxd.engine import log
from inboxd.engine.engine import Engine
from inboxd.handlers.hooks import load_config, make_hook
from inboxd.mailbox import lookup
from inboxd.mailbox.settings import Settings, Where, resolve, with_poll
from inboxd.service import logs, units
from inboxd.service.lifecycle import Lifecycle, Loader
from inboxd.values.address import Address
from inboxd.values.errors import (
    ConfigError,
    FileError,
    InboxdError,
    UsageError,
    missing_extra,
)
from inboxd.values.subscription import Subscription, make_subscription
from inboxd.values.text import counted
from inboxd.values.times import format_duration


@click.command()
@click.argument("inboxes", nargs=-1, metavar="[ADDRESS]...", shell_complete=complete_address)
@filter_options
@click.option(
    "--exec", "shell_line", metavar="SHELL_LINE", help="Run this, with the event on stdin."
)
@click.option("--notify", metavar="URL", help="Send an alert to this Apprise URL.")
@click.option("--tmux", metavar="PANE", help="Tell the agent in this pane to read its mail.")
@click.option("--prompt", metavar="REGEX", help="What that pane's empty prompt looks like.")
@click.option("--mark-read", is_flag=True, help="Mark each message read once it is handled.")
@force_option
@click.option("--join", is_flag=True, help="Join each matching team as it appears.")
@click.option("--name", metavar="NAME", help="Be durable: resume where this name stopped.")
@click.option("--attempts", metavar="N", help="Tries before a delivery is dead. Default: 8.")
@click.option("--backoff", metavar="S", help="The first delay, which doubles. Default: 1.")
@click.option("--timeout", metavar="S", help="End a handler after this long. Default: never.")
@click.option("--concurrency", metavar="N", help="Handlers at once, one an inbox. Default: 8.")
@click.option("--rate-limit", metavar="N", help="Back-and-forth rounds a minute. Default: 100.")
@click.option("--once", is_flag=True, help="Deliver what is waiting, then exit.")
@click.option("--poll", metavar="S", help="Use no file events; sweep this often.")
@json_option
@where_options
def watch(
    shell_line: str | None, once: bool, poll: str | None, as_json: bool, where: Where, **given: Any
) -> int:
    """Print each new message, or hand it to a command.

    \b
    Examples:
      inboxd watch
      inboxd watch '*@demo' --kind plain --json
      inboxd watch worker-1@demo --name worker --mark-read --exec ./handle
      inboxd watch --type permission_request --notify ntfy://my-topic
    """
    settings, printer = with_poll(resolve(where), poll), Printer(as_json)
    actions = [each for each in (shell_line, given["notify"], given["tmux"]) if each is not None]
    if len(actions) > 1 or shell_line == "":
        raise UsageError("give at most one of --exec, --notify and --tmux, and not an empty one")
    if actions:
        subscription = make_hook(
            given, settings, os.getcwd(), once=once, shell_line=shell_line, echo=Echo()
        )
    elif given["prompt"]:
        raise UsageError("--prompt only goes with --tmux")
    else:
        keys = {key: value for key, value in given.items() if value is not None}
        subscription = make_subscription("print", keys)
        # One at a time, so that lines cannot mix and a closed pipe stops them all.
        subscription = replace(subscription, handler=printer, concurrency=1, rate_limit=0)
    # On a terminal the printed line says it all, and a log line for each would bury it.
    beside_events = not actions and os.isatty(1) and os.isatty(2)
    logs.configure(hidden=("delivered", "stopping", "stopped") if beside_events else ())
    _hint_if_nothing_to_watch(settings, subscription)

    async def main() -> int:
        engine = Engine(settings, [subscription], once=once)
        printer.stop = engine.stop
        await Lifecycle(engine).run()
        if printer.error:
            raise printer.error
        return int(once and engine.left_work_undone)

    return anyio.run(main)


def _hint_if_nothing_to_watch(settings: Settings, subscription: Subscription) -> None:
    with suppress(FileError):  # the engine reports it
        if lookup.all_teams(settings.roots):
            if cause := awaited(settings, subscription):
                log.info("waiting", cause=cause)
        elif os.isatty(2):
            output.note(no_teams_hint(settings.roots))
        else:
            log.info("waiting", cause="no teams yet; try `inboxd team create`")


def _load(where: Where) -> tuple[Settings, Sequence[Subscription]]:
    settings, hooks = load_config(where)
    for hook in check_hooks(settings, hooks):
        if cause := awaited(settings, hook):
            log.info("waiting", subscription=hook.name, cause=cause)
    return settings, hooks


def show_backlogs(settings: Settings, rows: Sequence[Backlog]) -> None:
    checked = f"{settings.config} is good" if settings.config else "There is no config"
    output.say(f"{checked}: {counted(len(rows), 'hook')}, watching {', '.join(settings.roots)}")
    for row in rows:
        age = (
            "" if row.oldest_age is None else f", the oldest {format_duration(row.oldest_age)} old"
        )
        output.say(
            f"  {row.name} ({row.action}): a backlog of {counted(row.backlog, 'message')}{age}"
        )
        if row.waiting:
            output.say(f"    waiting: {row.waiting}")


@click.command()
@click.option("--check", is_flag=True, help="Only check the config, and show each hook's backlog.")
@json_option
@click.option("--launchd", is_flag=True, help="Log to a capped file, and exit 0 on a bad config.")
@where_options
def run(check: bool, as_json: bool, launchd: bool, where: Where) -> int:
    """Run the config's hooks, and log every message.

    SIGHUP loads the config again.

    \b
    Examples:
      inboxd run --check
      inboxd run --config ./inboxd.toml
    """
    if check:
        settings, hooks = load_config(where)
        rows = backlogs(settings, hooks)
        for row in rows if as_json else ():
            output.say_json(row._asdict())
        if not as_json:
            show_backlogs(settings, rows)
        return 0
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the engine is there to reload
    logs.configure(file=units.launchd_log() if launchd else None)
    try:
        anyio.run(_serve, partial(_load, where))
    except Exception as error:
        if not launchd and not logs.stderr_is_journald():
            raise
        ours = isinstance(error, InboxdError)
        log.error("exiting", cause=str(error) if ours else traceback.format_exc())
        if launchd and isinstance(error, ConfigError):
            return 0  # launchd restarts on any other status
        return error.exit_code if isinstance(error, InboxdError) else 1
    return 0


async def _serve(load: Loader) -> None:
    await Lifecycle(Engine(*load(), daemon=True), load).run()


@click.command()
@as_option
@where_options
def mcp(sender: str | None, where: Where) -> None:
    """Serve one member's mail as MCP tools, over stdio.

    \b
    Example:
      inboxd mcp --as pybot@demo
    """
    name, team = identity(sender)
    if not team or Address(name, team).is_glob:
        raise UsageError("say whose mail to serve: --as member@team")
    me = lookup.as_on_disk(resolve(where).roots, Address(name, team))
    try:
        from inboxd.service.mcp_server import make_server
    except ImportError:
        raise missing_extra("inboxd mcp", "mcp") from None
    logs.configure(logging.WARNING)
    make_server(me, where).run()
