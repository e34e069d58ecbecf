"""`inboxd bridge`."""

import os
import signal
from typing import Any

import anyio
import click

from inboxd.api.bridge_config import bridge_config, bridge_table
from inboxd.cli.shared import addresses_argument, flags_for, where_options
from inboxd.mailbox.settings import Settings, Where, resolve
from inboxd.runtime.terminal import Terminal
from inboxd.runtime.threads import task_group
from inboxd.service import logs
from inboxd.values.bridge_options import BridgeConfig, BridgeOptions


@click.command()
@addresses_argument
@flags_for(BridgeOptions)
@click.option("--force", is_flag=True, help="Take names that another machine holds.")
@where_options
def bridge(addresses: tuple[str, ...], force: bool, where: Where, **flags: Any) -> None:
    """Carry mail to and from other machines, through a NATS server.

    Each ADDRESS is a member that lives on this machine. With none, the config's [bridge] table is
    used. A server on another host must have TLS and require a login.

    \b
    Examples:
      inboxd bridge lead@demo --url tls://hub:4222 --credentials lead.creds
      INBOXD_NATS_URL=tls://TOKEN@hub:4222 inboxd bridge 'pybot@*' --tls-ca hub.crt
    """
    settings, start = resolve(where), os.getcwd()
    # A switch that is left out must not undo the table's key.
    given = {key: value for key, value in flags.items() if value not in (None, False)}
    if addresses:
        given["members"] = addresses
    elif table := bridge_table(settings):
        given, start = table | given, os.path.dirname(settings.config or "")
    config = bridge_config(given, start)
    # The bridge's consumer starts afresh whenever the members change, and logs `ready` each time.
    logs.configure(hidden=("ready",))
    anyio.run(_until_signalled, config, settings, force, Terminal())


async def _until_signalled(
    config: BridgeConfig, settings: Settings, force: bool, terminal: Terminal
) -> None:
    from inboxd.bridge.run import run_bridge

    async def run() -> None:
        await run_bridge(config, settings, force=force, gives_up=True)

    hangup = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # nohup
    with (
        anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, *hangup) as signals,
        terminal.watched(),
    ):
        async with task_group() as group:
            group.start_soon(run)
            await anext(signals)
            group.cancel_scope.cancel()
