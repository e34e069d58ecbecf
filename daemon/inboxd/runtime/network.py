"""What this machine's network addresses are."""

import ipaddress
import os
import socket
from urllib.parse import urlsplit


def is_on_loopback(url: str) -> bool:
    """Whether every address of its host is. A name that does not resolve is another host's."""
    try:
        found = socket.getaddrinfo(urlsplit(url).hostname, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    addresses = (ipaddress.ip_address(each[4][0]) for each in found)
    plain = (getattr(each, "ipv4_mapped", None) or each for each in addresses)
    return all(each.is_loopback or each.is_unspecified for each in plain)


def server_of(url: str) -> str:
    """The URL's host and port. It leaves out the login, so that it can be shown."""
    return urlsplit(url).netloc.rpartition("@")[2]


def own_address() -> str:
    """The one that its user has come in by, or else the first that another machine could reach."""
    import psutil

    by_ssh = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    listed = (each for card in psutil.net_if_addrs().values() for each in card)
    found = [*by_ssh, *(each.address for each in listed if each.family == socket.AF_INET)]
    return next((each for each in found if not each.startswith(("127.", "::1"))), "127.0.0.1")
