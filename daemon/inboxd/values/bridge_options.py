"""The bridge's flags, which are also the keys of the config's `[bridge]` table."""

from dataclasses import dataclass, field
from typing import Annotated, TypedDict
from urllib.parse import urlsplit

from inboxd.values import options
from inboxd.values.address import Address, require_our_name
from inboxd.values.errors import UsageError
from inboxd.values.options import Option

HOW_TO_PROTECT = (
    "a server on another host needs TLS and a login, or others on the network can read your mail"
    " and prompt your agents. If you trust them all, give --trusted-network, or set"
    " trusted_network = true in [bridge]"
)


def server_of(url: str) -> str:
    """The URL's host and port. It leaves out the login, so that it can be shown."""
    return urlsplit(url).netloc.rpartition("@")[2]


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


class BridgeOptions(TypedDict, total=False):
    members: Annotated[list[str], Option(_members, "ADDRESS", "Those that live here.", "")]
    url: Annotated[
        str, Option(_urls, "URL", "The server, or several with commas. Default: $INBOXD_NATS_URL.")
    ]
    host: Annotated[str, Option(_name, "NAME", "This machine's name. Default: its host name.")]
    replicas: Annotated[
        int, Option(options.whole_number(1, 5), "N", "Servers that keep each message. Default: 1.")
    ]
    domain: Annotated[str, Option(_name, "NAME", "The hub's JetStream domain, for a leaf node.")]
    credentials: Annotated[str, _file("A NATS .creds file.")]
    nkey: Annotated[str, _file("A file with an NKey seed.")]
    tls_ca: Annotated[str, _file("The authority that signed the server's certificate.")]
    tls_cert: Annotated[str, _file("Our own certificate, if the server asks for one.")]
    tls_key: Annotated[str, _file("Its key.")]
    trusted_network: Annotated[
        bool, Option(options.boolean, None, "Take a server on another host with no TLS or login.")
    ]


BRIDGE_PARSERS = options.parsers_of(BridgeOptions)


@dataclass(frozen=True)
class BridgeConfig:
    members: tuple[Address, ...]
    url: tuple[str, ...] = field(repr=False)
    host: str | None = None
    replicas: int | None = None
    domain: str | None = None
    credentials: str | None = None
    nkey: str | None = None
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    trusted_network: bool = False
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
