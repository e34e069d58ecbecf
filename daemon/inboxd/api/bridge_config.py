"""The bridge's options, gathered from the flags, the config and the environment, and checked.

This is not in `bridge/`, since `doctor` checks the config too.
"""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from inboxd.mailbox.settings import TOP_LEVEL_KEYS, Settings, absolute, read_config
from inboxd.runtime.remotes import SUBSCRIPTION
from inboxd.values import options
from inboxd.values.bridge_options import BRIDGE_PARSERS, BridgeConfig
from inboxd.values.errors import ConfigError, InboxdError, UsageError, missing_extra
from inboxd.values.subscription import Subscription

_FILES = ("credentials", "nkey", "tls_ca", "tls_cert", "tls_key")


def bridge_config(given: Mapping[str, Any], start: str) -> BridgeConfig:
    """Raises UsageError. Relative paths begin at `start`."""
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
    return BridgeConfig(**keys)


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
