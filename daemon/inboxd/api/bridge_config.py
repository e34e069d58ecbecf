"""The bridge's options, gathered from the flags, the config and the environment, and checked.

This is not in `bridge/`, since `doctor` checks the config too.
"""

import ipaddress
import os
import socket
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from inboxd.mailbox.settings import TOP_LEVEL_KEYS, Settings, absolute, read_config
from inboxd.runtime.remotes import SUBSCRIPTION
from inboxd.values import options
from inboxd.values.bridge_options import BRIDGE_PARSERS, HOW_TO_PROTECT, BridgeConfig, server_of
from inboxd.values.errors import ConfigError, InboxdError, RefusedError, UsageError, missing_extra
from inboxd.values.subscription import Subscription

_FILES = ("credentials", "nkey", "tls_ca", "tls_cert", "tls_key")


def _is_on_loopback(url: str) -> bool:
    """Whether every address of its host is. A name that does not resolve is another host's."""
    try:
        found = socket.getaddrinfo(urlsplit(url).hostname, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    addresses = (ipaddress.ip_address(each[4][0]) for each in found)
    plain = (getattr(each, "ipv4_mapped", None) or each for each in addresses)
    return all(each.is_loopback or each.is_unspecified for each in plain)


def bridge_config(given: Mapping[str, Any], start: str) -> BridgeConfig:
    """Raises UsageError or RefusedError. Relative paths begin at `start`."""
    url = given.get("url") or os.environ.get("INBOXD_NATS_URL") or None
    keys = options.parse_options({**given, "url": url}, BRIDGE_PARSERS)
    if not keys.get("members"):
        raise UsageError("members: name those that live on this machine, such as pybot@demo")
    if not keys.get("url"):
        raise UsageError("url: name the NATS server, or set INBOXD_NATS_URL")
    if "tls_key" in keys and "tls_cert" not in keys:
        raise UsageError("tls_key: it only goes with tls_cert")
    for key in keys.keys() & _FILES:
        keys[key] = absolute(keys[key], start)
        if not (os.path.isfile(keys[key]) and os.access(keys[key], os.R_OK)):
            raise UsageError(f"{key}: it is not the path of a file that can be read")
    if not find_spec("nats"):
        raise missing_extra("the bridge", "nats")
    far_servers = tuple(server_of(each) for each in keys["url"] if not _is_on_loopback(each))
    config = BridgeConfig(**keys, far_servers=far_servers)
    if config.needs_protection and not config.has_login:
        raise RefusedError(f"no login is given for {far_servers[0]}; {HOW_TO_PROTECT}")
    return config


def bridge_table(settings: Settings) -> dict[str, Any] | None:
    table = read_config(settings.config).get("bridge") if settings.config else None
    if table is not None and not isinstance(table, dict):
        raise ConfigError(f"{settings.config}: bridge: write it as one [bridge] table")
    return table


def configured_bridge(settings: Settings, hooks: Sequence[Subscription]) -> BridgeConfig | None:
    """Raises ConfigError."""
    if (table := bridge_table(settings)) is None:
        return None
    try:
        if any(hook.name == SUBSCRIPTION for hook in hooks):
            raise UsageError("a hook has its name; rename that")
        if misplaced := table.keys() & TOP_LEVEL_KEYS:
            raise UsageError(f"{min(misplaced)}: it must come before the first table")
        return bridge_config(table, os.path.dirname(settings.config or ""))
    except InboxdError as error:
        raise ConfigError(f"{settings.config}: bridge: {error}") from None
