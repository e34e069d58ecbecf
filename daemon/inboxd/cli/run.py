"""`inboxd run`."""

import signal
import traceback
from collections.abc import Sequence
from functools import partial

import anyio
import click

from inboxd.api.check import Backlog, awaited, backlogs, check_hooks
from inboxd.cli import output
from inboxd.cli.shared import (
    json_option,
    where_options,
)
from inboxd.engine.shell import Engine
from inboxd.mailbox.settings import Settings, Where
from inboxd.runtime import log
from inboxd.runtime.terminal import Terminal
from inboxd.service import config, logs, units
from inboxd.service.lifecycle import Lifecycle, Loader
from inboxd.values import options
from inboxd.values.errors import (
    ConfigError,
    InboxdError,
)
from inboxd.values.text import counted
from inboxd.values.times import format_duration


def _load(where: Where, metrics: tuple[str, int] | None) -> config.Loaded:
    loaded = config.load(where, metrics)
    for hook in check_hooks(loaded.settings, loaded.hooks):
        if cause := awaited(loaded.settings, hook):
            log.info("waiting", subscription=hook.name, cause=cause)
    return loaded


def _show_backlogs(settings: Settings, rows: Sequence[Backlog]) -> None:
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
@click.option("--metrics", metavar="[HOST:]PORT", help="Serve /metrics and /healthz there.")
@where_options
def run(check: bool, as_json: bool, launchd: bool, metrics: str | None, where: Where) -> int:
    """Run the config's hooks, and log every message.

    SIGHUP loads the config again. Closing the terminal stops it.

    \b
    Examples:
      inboxd run --check
      inboxd run --config ./inboxd.toml
    """
    address = options.parse_option("metrics", metrics, options.listening_address)
    if check:
        settings, hooks, companions = config.load(where, address)
        rows = backlogs(settings, hooks)
        for row in rows if as_json else ():
            output.say_json(row._asdict())
        if not as_json:
            _show_backlogs(settings, rows)
            for companion in companions:
                output.say(f"  {companion}")
            if settings.metrics:
                output.say("  metrics on {}:{}".format(*settings.metrics))
        return 0
    terminal = Terminal()  # before the next line hides whether we were started under nohup
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the engine is there to reload
    logs.configure(file=units.launchd_log() if launchd else None)
    try:
        anyio.run(_serve, partial(_load, where, address), terminal)
    except Exception as error:
        if not launchd and not logs.stderr_is_journald():
            raise
        ours = isinstance(error, InboxdError)
        log.error("exiting", cause=str(error) if ours else traceback.format_exc())
        if launchd and isinstance(error, ConfigError):
            return 0  # launchd restarts on any other status
        return error.exit_code if isinstance(error, InboxdError) else 1
    return 0


async def _serve(load: Loader, terminal: Terminal) -> None:
    settings, hooks, companions = load()
    await Lifecycle(Engine(settings, hooks, is_service=True), load, companions, terminal).run()
