"""The bridge's options: its flags, which are also the keys of the config's `[bridge]` table."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Annotated, Any
from urllib.parse import urlsplit

from inboxd.bridge.hub import invitation_in
from inboxd.mailbox.remotes import SUBSCRIPTION
from inboxd.mailbox.settings import Settings, absolute, configured
from inboxd.runtime.network import is_on_loopback, server_of
from inboxd.values import options
from inboxd.values.address import Address, require_our_name
from inboxd.values.errors import RefusedError, UsageError, missing_extra
from inboxd.values.options import Option
from inboxd.values.subscription import Subscription

HOW_TO_PROTECT = (
    "a server on another host needs TLS and a login, or others on the network can read your mail"
    " and prompt your agents. If you trust them all, give --trusted-network, or set"
    " trusted_network = true in [bridge]"
)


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


def _name(value: object) -> str:
    return require_our_name(options.string(value))


def _file(help: str) -> Option:
    return Option(options.string, "FILE", help)


@dataclass(frozen=True)
class BridgeConfig:
    members: Annotated[
        tuple[Address, ...], Option(_members, "ADDRESS", "Those that live here.", "")
    ]
    url: Annotated[
        tuple[str, ...],
        Option(_urls, "URL", "The server, or several with commas. Default: $INBOXD_NATS_URL."),
    ] = field(repr=False)
    host: Annotated[
        str | None, Option(_name, "NAME", "This machine's name. Default: its host name.")
    ] = None
    replicas: Annotated[
        int | None,
        Option(options.whole_number(1, 5), "N", "Servers that keep each message. Default: 1."),
    ] = None
    domain: Annotated[
        str | None, Option(_name, "NAME", "The hub's JetStream domain, for a leaf node.")
    ] = None
    credentials: Annotated[str | None, _file("A NATS .creds file.")] = None
    nkey: Annotated[str | None, _file("A file with an NKey seed.")] = None
    tls_ca: Annotated[str | None, _file("The authority that signed the server's certificate.")] = (
        None
    )
    tls_cert: Annotated[str | None, _file("Our own certificate, if the server asks for one.")] = (
        None
    )
    tls_key: Annotated[str | None, _file("Its key.")] = None
    trusted_network: Annotated[
        bool, Option(options.boolean, None, "Take a server on another host with no TLS or login.")
    ] = False
    hub_certificate: str | None = field(default=None, repr=False)  # from an invitation
    far_servers: tuple[str, ...] = ()  # those that are not on this machine's loopback

    @property
    def needs_protection(self) -> bool:
        """Whether every server must have TLS, and turn away whoever has no login."""
        return bool(self.far_servers) and not self.trusted_network

    @property
    def has_login(self) -> bool:
        in_a_url = any(urlsplit(each).username for each in self.url)
        return bool(in_a_url or self.credentials or self.nkey or self.tls_cert)

    @property
    def servers(self) -> str:
        """The servers' addresses without their logins, so that they can be shown."""
        return ", ".join(map(server_of, self.url))


BRIDGE_PARSERS = options.parsers_of(BridgeConfig)
_FILES = ("credentials", "nkey", "tls_ca", "tls_cert", "tls_key")


def bridge_config(given: Mapping[str, Any], start: str, settings: Settings) -> BridgeConfig:
    """Raises UsageError or RefusedError. Relative paths begin at `start`."""
    url = given.get("url") or os.environ.get("INBOXD_NATS_URL") or None
    keys = options.parse_options({**given, "url": url}, BRIDGE_PARSERS)
    if not keys.get("members"):
        raise UsageError("members: name those that live on this machine, such as pybot@demo")
    if not find_spec("nats"):
        raise missing_extra("the bridge", "nats")
    if not keys.get("url"):
        if not (invitation := invitation_in(settings)):
            raise UsageError(
                "url: name the NATS server, or set INBOXD_NATS_URL. Or else run `inboxd hub PORT`"
                " on one machine, and give its invitation to `inboxd bridge --join -` on the others"
            )
        keys |= {"url": _urls(invitation.url), "hub_certificate": invitation.certificate}
    if "tls_key" in keys and "tls_cert" not in keys:
        raise UsageError("tls_key: it only goes with tls_cert")
    for key in keys.keys() & _FILES:
        keys[key] = absolute(keys[key], start)
        if not (os.path.isfile(keys[key]) and os.access(keys[key], os.R_OK)):
            raise UsageError(f"{key}: it is not the path of a file that can be read")
    far_servers = tuple(server_of(each) for each in keys["url"] if not is_on_loopback(each))
    config = BridgeConfig(**keys, far_servers=far_servers)
    if config.needs_protection and not config.has_login:
        raise RefusedError(f"no login is given for {far_servers[0]}; {HOW_TO_PROTECT}")
    return config


def configured_bridge(settings: Settings, hooks: Sequence[Subscription]) -> BridgeConfig | None:
    """Raises ConfigError."""

    def parse(table: Mapping[str, Any]) -> BridgeConfig:
        if any(hook.name == SUBSCRIPTION for hook in hooks):
            raise UsageError("a hook has its name; rename that")
        return bridge_config(table, os.path.dirname(settings.config or ""), settings)

    return configured(settings, "bridge", parse)
