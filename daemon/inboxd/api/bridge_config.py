"""The bridge's flags, which are also the keys of the config's `[bridge]` table."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Annotated, Any, TypedDict
from urllib.parse import urlsplit

from inboxd.mailbox.remotes import SUBSCRIPTION
from inboxd.mailbox.settings import TOP_LEVEL_KEYS, Settings, absolute, read_config
from inboxd.values import options
from inboxd.values.address import Address, require_our_name
from inboxd.values.errors import ConfigError, InboxdError, UsageError, missing_extra
from inboxd.values.options import Option
from inboxd.values.subscription import Subscription

_FILES = ("credentials", "nkey", "tls_ca", "tls_cert", "tls_key")


def _members(value: object) -> tuple[Address, ...]:
    return tuple(dict.fromkeys(Address.parse(text.strip()) for text in options.strings(value)))


def _urls(value: object) -> tuple[str, ...]:
    """No error quotes a URL, since it may hold a password."""
    urls = []
    for text in (each.strip() for listed in options.strings(value) for each in listed.split(",")):
        try:
            parts = urlsplit(text if "://" in text else f"nats://{text}")
            is_good = parts.scheme in ("nats", "tls") and parts.hostname and parts.path in ("", "/")
            if not is_good or parts.query or parts.fragment:
                raise ValueError
            port = "" if parts.port else ":4222"
        except ValueError:
            raise UsageError(
                "write nats://HOST:PORT or tls://HOST:PORT, with any password %-encoded"
            ) from None
        urls.append(f"{parts.scheme}://{parts.netloc}{port}")
    return tuple(urls)


def _host(value: object) -> str:
    return require_our_name(options.string(value))


def _file(help: str) -> Option:
    return Option(options.string, "FILE", help)


class BridgeOptions(TypedDict, total=False):
    members: Annotated[list[str], Option(_members, "ADDRESS", "Those that live here.", "")]
    url: Annotated[
        str, Option(_urls, "URL", "The server, or several with commas. Default: $INBOXD_NATS_URL.")
    ]
    host: Annotated[str, Option(_host, "NAME", "This machine's name. Default: its host name.")]
    replicas: Annotated[
        int, Option(options.whole_number(1, 5), "N", "Servers that keep each message. Default: 1.")
    ]
    credentials: Annotated[str, _file("A NATS .creds file.")]
    nkey: Annotated[str, _file("A file with an NKey seed.")]
    tls_ca: Annotated[str, _file("The authority that signed the server's certificate.")]
    tls_cert: Annotated[str, _file("Our own certificate, if the server asks for one.")]
    tls_key: Annotated[str, _file("Its key.")]


BRIDGE_PARSERS = options.parsers_of(BridgeOptions)


@dataclass(frozen=True)
class BridgeConfig:
    members: tuple[Address, ...]
    url: tuple[str, ...] = field(repr=False)
    host: str | None = None
    replicas: int | None = None
    credentials: str | None = None
    nkey: str | None = None
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any], start: str) -> "BridgeConfig":
        """Relative paths begin at `start`."""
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
        return cls(**keys)

    @property
    def servers(self) -> str:
        """For people: with no credentials."""
        return ", ".join(urlsplit(each).netloc.rpartition("@")[2] for each in self.url)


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
        return BridgeConfig.of(table, os.path.dirname(settings.config or ""))
    except InboxdError as error:
        raise ConfigError(f"{settings.config}: bridge: {error}") from None
