"""The verbs under "Keep running": `run`, `service`, `phone`, `hub`, `bridge` and `mcp`."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

import anyio
import click

from inboxd.api.calls import mail_settings
from inboxd.bridge.config import BridgeConfig, bridge_config
from inboxd.bridge.hub import HUB_PARSERS, Hub, Invitation, configured_hub
from inboxd.cli import output
from inboxd.cli.shared import (
    addresses_argument,
    as_option,
    flags_for,
    json_option,
    own_address,
    text_argument,
    where_options,
)
from inboxd.engine.shell import Engine
from inboxd.journal import locks
from inboxd.mailbox import lookup, speakers
from inboxd.mailbox.settings import (
    Settings,
    Where,
    configured,
    default_config,
    projects_file,
    read_config,
    resolve,
)
from inboxd.phone import pairing as pairings
from inboxd.phone.pairing import Pairing, Phone
from inboxd.runtime import log
from inboxd.runtime.network import server_of
from inboxd.runtime.terminal import Terminal
from inboxd.runtime.threads import task_group
from inboxd.service import config, logs, units
from inboxd.service.check import Backlog, backlogs, check_hooks
from inboxd.service.launchd import Launchd
from inboxd.service.lifecycle import Lifecycle, Loader
from inboxd.service.managers import Manager, spec_for
from inboxd.service.systemd import Systemd
from inboxd.values import options
from inboxd.values.address import Address, Inbox
from inboxd.values.errors import (
    ConfigError,
    InboxdError,
    NotFoundError,
    RefusedError,
    UsageError,
    missing_extra,
)
from inboxd.values.subscription import Action, Subscription
from inboxd.values.text import counted
from inboxd.values.times import format_duration


def _load(where: Where, metrics: tuple[str, int] | None) -> config.Loaded:
    loaded = config.load(where, metrics)
    check_hooks(loaded.settings, loaded.hooks)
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
        try:
            if paired := pairings.configured_phone(settings):
                paired.require_people()
        except (UsageError, NotFoundError) as error:
            raise ConfigError(f"{settings.config}: phone: {error}") from None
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


_launchd_option = click.option("--launchd", is_flag=True, help="Use launchd, as macOS does anyway.")


def manager(launchd: bool) -> Manager:
    return Launchd() if launchd or sys.platform == "darwin" else Systemd()


def _keys_left_behind(settings: Settings, hooks: Sequence[Subscription]) -> list[str]:
    """These may hold secrets. Some agents pass the check without them, and fail at a prompt."""
    if not any(hook.action == Action.AGENT for hook in hooks):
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


@click.command()
@click.argument("url", required=False)
@as_option
@click.option("--delay", metavar="S", help="Alert once a thing has waited so long. Default: 30.")
@click.option("--trusted-network", is_flag=True, help="Take a server on another host with no TLS.")
@click.option(
    "--forget", is_flag=True, help="Make the topic useless. A running phone gets another."
)
@where_options
def phone(
    url: str | None, sender: str | None, delay: str | None, trusted_network: bool, forget: bool,
    where: Where,
) -> None:  # fmt: skip
    """Send what needs you to the ntfy app, and take your taps and answers from there.

    Whoever runs the server at URL sees the text, and can answer for you. After the first time, URL
    can be left out.

    \b
    Examples:
      inboxd phone https://ntfy.sh
      inboxd phone --forget
    """
    settings = resolve(where)
    if forget:
        _forget_the_phone(settings, has_other_options=bool(url or sender or delay))
        return
    given = {"url": url, "as": sender, "delay": delay, "trusted_network": trusted_network or None}
    table = configured(settings, "phone", dict) or {}
    chosen = Phone.of(table | {k: v for k, v in given.items() if v is not None}, settings)
    is_running = locks.is_running(settings.state_dir, Phone.kind)
    people = chosen.require_people()
    pairing = Pairing.load(settings.state_dir) if is_running else chosen.pairing()
    if not pairing or server_of(pairing.url) != server_of(chosen.url):
        raise RefusedError("the phone is running with another server; stop that first")
    _show_pairing(pairing, people)
    if is_running:
        output.say("It is running already.")
        return
    from inboxd.phone.run import run_phone

    logs.configure()
    anyio.run(_until_signalled, partial(run_phone, chosen), Terminal())


def _forget_the_phone(settings: Settings, *, has_other_options: bool) -> None:
    if has_other_options:
        raise UsageError("--forget goes alone")
    if inside := speakers.enclosure(*settings.roots):
        raise RefusedError(f"{inside}, and the phone is a person's: ask your user")
    output.say(pairings.forget(settings))


def _show_pairing(pairing: Pairing, people: Sequence[Address]) -> None:
    """Under a service manager the output is a log, which must not get the topic."""
    import segno

    if logs.stderr_is_journald():
        return
    output.say(f"In the ntfy app, subscribe to {pairing.server}/{pairing.topic}")
    if os.isatty(1):  # Android opens this form in the app
        plain = "?secure=false" * pairing.server.startswith("http:")
        segno.make(f"ntfy://{server_of(pairing.url)}/{pairing.topic}{plain}").terminal(compact=True)
        sys.stdout.flush()
    output.say(f"Keep that secret: whoever has it speaks as {', '.join(map(str, people))}.")


@click.command()
@click.argument("listen", metavar="[[HOST:]PORT]", required=False)
@click.option("--invite", is_flag=True, help="Print the line that lets another machine in.")
@where_options
def hub(listen: str | None, invite: bool, where: Where) -> None:
    """Run a NATS server for the bridges, with TLS and a login.

    With no HOST it listens on every address. With --invite, HOST is how the others reach it.

    \b
    Examples:
      inboxd hub 4222
      inboxd hub --invite | ssh laptop inboxd bridge --join -
    """
    settings = resolve(where)
    if address := options.parse_option("listen", listen, HUB_PARSERS["listen"]):
        chosen = Hub(address[0], address[1], settings.state_dir)
    elif known := configured_hub(settings) or Hub.last_run_in(settings.state_dir):
        chosen = known
    else:
        raise UsageError("give the hub's port, as in: inboxd hub 4222")
    if not invite:
        logs.configure()
        anyio.run(_until_signalled, chosen.checked().run, Terminal())
    elif inside := speakers.enclosure(*settings.roots):
        raise RefusedError(f"{inside}, and an invitation lets its holder speak as anybody")
    else:
        output.say((invitation := chosen.checked().invitation()).line)
        output.note(
            f"Keep this secret. It names {invitation.address}; for another address, add HOST:PORT."
        )


@click.command()
@addresses_argument
@flags_for(BridgeConfig)
@click.option("--join", metavar="-", help="Keep the hub's invitation on stdin, and exit.")
@click.option("--force", is_flag=True, help="Take names that another machine holds.")
@where_options
def bridge(
    addresses: tuple[str, ...], join: str | None, force: bool, where: Where, **flags: Any
) -> None:
    """Carry mail to and from other machines, through a NATS server.

    Each ADDRESS is a member that lives on this machine. With none, the config's [bridge] table is
    used. With no URL, the server is the hub that was last joined or run here. One on another host
    must have TLS and require a login.

    \b
    Examples:
      inboxd bridge '*@shop'
      inboxd bridge lead@demo --url tls://hub:4222 --credentials lead.creds
      INBOXD_NATS_URL=tls://TOKEN@hub:4222 inboxd bridge 'pybot@*' --tls-ca hub.crt
    """
    settings, start = resolve(where), os.getcwd()
    # A switch that is left out must not undo the table's key.
    given = {key: value for key, value in flags.items() if value not in (None, False)}
    if join is not None:
        if join != "-" or addresses or given or force:
            raise UsageError("write `--join -` alone, and give the invitation on standard input")
        if os.isatty(0):
            output.note("Paste the line from `inboxd hub --invite`, and press Enter:")
        text = sys.stdin.readline() if os.isatty(0) else text_argument("-", where)
        (invitation := Invitation.parse(text)).save_in(settings.state_dir)
        output.say(f"Joined the hub at {invitation.address}. Now run: inboxd bridge '*@TEAM'")
        return
    if addresses:
        given["members"] = addresses
    elif table := configured(settings, "bridge", dict):
        given, start = table | given, os.path.dirname(settings.config or "")
    config = bridge_config(given, start, settings)
    # The bridge's consumer starts afresh whenever the members change, and logs `ready` each time.
    logs.configure(hidden=("ready",))
    from inboxd.bridge.run import run_bridge

    run = partial(run_bridge, config, settings, force=force, gives_up=True)
    anyio.run(_until_signalled, run, Terminal())


async def _until_signalled(
    run: Callable[[], Coroutine[Any, Any, None]], terminal: Terminal
) -> None:
    hangup = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # nohup
    with (
        anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, *hangup) as signals,
        terminal.watched(),
    ):
        async with task_group() as group:
            group.start_soon(run)
            await anext(signals)
            group.cancel_scope.cancel()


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
        from inboxd.agents.terminal.host import serve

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
