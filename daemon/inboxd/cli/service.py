"""`inboxd service` and its verbs."""

import os
import sys
from collections.abc import Sequence

import click

from inboxd.cli import output
from inboxd.cli.shared import json_option, where_options
from inboxd.mailbox import lookup
from inboxd.mailbox.settings import Settings, Where, default_config, read_config
from inboxd.service import config
from inboxd.service.launchd import Launchd
from inboxd.service.managers import Manager, spec_for
from inboxd.service.systemd import Systemd
from inboxd.values.subscription import Subscription

_launchd_option = click.option("--launchd", is_flag=True, help="Use launchd, as macOS does anyway.")


def manager(launchd: bool) -> Manager:
    return Launchd() if launchd or sys.platform == "darwin" else Systemd()


def _keys_left_behind(settings: Settings, hooks: Sequence[Subscription]) -> list[str]:
    """These may hold secrets. Some agents pass the check without them, and fail at a prompt."""
    if not any(hook.action == "agent" for hook in hooks):
        return []
    written = str(read_config(settings.config or ""))
    endings = "_KEY", "_AUTH_TOKEN", "_OAUTH_TOKEN", "_BASE_URL", "HTTPS_PROXY"
    keys = (name for name in os.environ if name.upper().endswith(endings))
    return sorted(name for name in keys if name not in written)


@click.group()
def service() -> None:
    """Run in the background, under systemd or launchd."""


@service.command()
@click.option("--print", "only_print", is_flag=True, help="Only show the file.")
@_launchd_option
@where_options
def install(only_print: bool, launchd: bool, where: Where) -> int:
    """Write, enable and start the service. Safe to run again.

    \b
    Examples:
      inboxd service install
      inboxd service install --print --launchd
    """
    settings, hooks, _ = config.load(where)
    chosen, spec = manager(launchd), spec_for(settings, where, hooks)
    for warning in chosen.warnings(spec):
        output.complain(f"warning: {warning}")
    if only_print:
        output.write(chosen.text(spec))
        return 0
    for hook in hooks:  # an agent must not replace its person's service with one that is refused
        lookup.require_may_run(settings.roots, hook)
    checked = chosen.check(spec)
    output.write(checked.stdout)
    if checked.returncode:
        sys.stderr.write(checked.stderr)
        output.complain("the check fails with the service's variables, so nothing is installed")
        return max(checked.returncode, 1)
    if not hooks:
        where_to = settings.config or default_config()
        output.complain(f"warning: with no hook in {where_to}, the service only records mail")
    if lacking := _keys_left_behind(settings, hooks):
        output.complain(
            f"warning: the service does not get {', '.join(lacking)} from this shell; if an agent"
            " needs that, put it in its hook's `env`"
        )
    chosen.install(spec)
    output.say(f"Installed and started {chosen.path}\nLogs: {chosen.logs}")
    if advice := chosen.advice():
        output.say(advice)
    return 0


@service.command()
@_launchd_option
def uninstall(launchd: bool) -> None:
    """Stop and remove the service. Mail and journal stay.

    \b
    Example:
      inboxd service uninstall
    """
    chosen = manager(launchd)
    removed = chosen.uninstall()
    output.say(f"Removed {chosen.path}; mail and journal are kept" if removed else "Not installed")


@service.command()
@_launchd_option
@json_option
def status(launchd: bool, as_json: bool) -> int:
    """Say whether the service is running, and where its logs are.

    Exits 1 if it is stopped, and 3 if it is not installed.

    \b
    Example:
      inboxd service status
    """
    state = manager(launchd).status()
    detail = f": {state.detail}" if state.detail else ""
    if as_json:
        output.say_json(state._asdict())
    elif state.installed or state.running:
        output.say(
            f"Running as pid {state.pid}{detail}" if state.running else f"Not running{detail}"
        )
        output.say(f"File: {state.file}\nLogs: {state.logs}")
    else:
        output.say("Not installed; try `inboxd service install`")
    return 0 if state.running else 1 if state.installed else 3
