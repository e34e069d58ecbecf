"""`inboxd watch`."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import anyio
import click

from inboxd.api.check import awaited
from inboxd.cli import output
from inboxd.cli.printing import Echo, Printer
from inboxd.cli.shared import (
    complete_address,
    flags_for,
    json_option,
    no_teams_hint,
    poll_option,
    where_options,
)
from inboxd.engine.shell import Engine
from inboxd.handlers.hooks import AGENT_KEYS, HookOptions, make_hook
from inboxd.mailbox import listing
from inboxd.mailbox.settings import Settings, Where, resolve, with_poll
from inboxd.runtime import log
from inboxd.runtime.terminal import heed_hangups_if_on_screen
from inboxd.service import logs
from inboxd.service.lifecycle import Lifecycle
from inboxd.values.errors import (
    FileError,
    UsageError,
)
from inboxd.values.subscription import PARSERS, Subscription, make_subscription


@click.command()
@click.argument("inboxes", nargs=-1, metavar="[ADDRESS]...", shell_complete=complete_address)
@click.option(
    "--exec", "shell_line", metavar="SHELL_LINE", help="Run this, with the event on stdin."
)
@flags_for(HookOptions)
@click.option("--once", is_flag=True, help="Deliver what is waiting, then exit.")
@poll_option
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
      inboxd watch worker-1@demo --name worker --mark-read --input xml --reply --exec ./agent
      inboxd watch reviewer@demo --agent codex --role "Review each commit" --approvals-to lead
      inboxd watch --type permission_request --notify ntfy://my-topic
    """
    settings, printer = with_poll(resolve(where), poll), Printer(as_json, given["mark_read"])
    others = given["agent"], given["notify"], given["tmux"]
    actions = [each for each in (shell_line, *others) if each is not None]
    if len(actions) > 1 or shell_line == "":
        raise UsageError(
            "give at most one of --exec, --agent, --notify and --tmux, and not an empty one"
        )
    if actions:
        given["join"] = given["join"] or None  # a flag that is left out is no `join = false`
        subscription = make_hook(
            given, settings, os.getcwd(), once=once, shell_line=shell_line, echo=Echo()
        )
    elif given["prompt"]:
        raise UsageError("--prompt only goes with --tmux")
    elif misplaced := [key for key in AGENT_KEYS if given[key]]:
        raise UsageError(f"--{misplaced[0].replace('_', '-')} only goes with --agent")
    elif misplaced := [key for key in ("reply", "input", "batch") if given[key]]:
        raise UsageError(f"--{misplaced[0]} only goes with --exec")
    else:
        keys = {key: given[key] for key in PARSERS if given.get(key) is not None}
        subscription = make_subscription("print", keys)
        # One at a time, so that lines cannot mix and a closed pipe stops them all.
        subscription = replace(subscription, handler=printer, concurrency=1, timeout=None)
        heed_hangups_if_on_screen()
    # On a terminal the printed line says it all, and a log line for each would bury it.
    beside_events = not actions and os.isatty(1) and os.isatty(2)
    logs.configure(hidden=("delivered", "stopping", "stopped") if beside_events else ())
    _hint_if_nothing_to_watch(settings, subscription)

    async def main() -> int:
        engine = Engine(settings, [subscription], backlog_only=once)
        printer.stop = engine.stop
        if not actions:
            printer.stop_when_nobody_reads()
        await Lifecycle(engine).run()
        if printer.error:
            raise printer.error
        return int(once and engine.left_work_undone)

    return anyio.run(main)


def _hint_if_nothing_to_watch(settings: Settings, subscription: Subscription) -> None:
    with suppress(FileError):  # the engine reports it
        if listing.all_teams(settings.roots):
            if cause := awaited(settings, subscription):
                log.info("waiting", cause=cause)
        elif os.isatty(2):
            output.note(no_teams_hint(settings.roots))
        else:
            log.info("waiting", cause="no teams yet; try `inboxd team create`")
