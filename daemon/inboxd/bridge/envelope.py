"""How an entry, and the confirmation for it, cross as NATS messages.

A message of mail is a label, which is one line of JSON, followed by a slice of the entry. A short
entry is one slice.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from inboxd.bridge.announcement import name, team_name
from inboxd.values.address import Address, is_our_name
from inboxd.values.jsontext import DECODER, affordable, decode_as

_LABEL_BYTES = 8192
_LEAST_SLICE = 256
_CONFIRMS = b"receipt for "  # a confirmation begins so, on the server and in kept copies
DIGEST_LENGTH = 32


@dataclass(frozen=True)
class Label:
    """Where an entry goes, and which part of it this message holds."""

    team: str
    member: str
    host: str  # the machine that sent it
    version: str  # of that host's announcement, which the receiver may not have heard yet
    digest: str  # of the whole entry and its address
    size: int  # of the whole entry, in bytes
    start: int  # where in the entry this slice begins

    @property
    def address(self) -> Address:
        return Address(self.member, self.team)

    def on(self, piece: bytes) -> bytes:
        return json.dumps(vars(self)).encode() + b"\n" + piece


def digest_of(address: Address, body: bytes) -> str:
    place = f"{address.team}/{address.member}/".encode()
    return hashlib.sha256(place + body).hexdigest()[:DIGEST_LENGTH]


def body_of(entry: object) -> bytes:
    """It is one line, since JSON escapes every line break."""
    return json.dumps(entry, ensure_ascii=False).encode("utf-8", "backslashreplace")


def label_for(address: Address, body: bytes, host: str, version: str) -> Label:
    digest = digest_of(address, body)
    return Label(address.team, address.member, host, version, digest, len(body), 0)


def pack(label: Label, body: bytes, start: int, most_bytes: int) -> tuple[bytes, int]:
    """The message whose slice begins at `start`, and where that slice ends."""
    head = replace(label, start=start).on(b"")
    end = min(len(body), start + max(most_bytes - len(head), _LEAST_SLICE))
    return head + body[start:end], end


def unpack(data: bytes) -> tuple[Label, bytes]:
    """The label and the slice. Raises ValueError, which never quotes the untrusted `data`."""
    line, _, piece = data.partition(b"\n")
    try:
        label = decode_as(Label, line[:_LABEL_BYTES])
    except ValueError:
        raise ValueError("it does not begin with a label") from None
    if not (is_our_name(label.host) and is_our_name(label.digest)):
        raise ValueError("its label is malformed")
    if not 0 <= label.start < label.start + len(piece) <= label.size:
        raise ValueError("it is not the slice that its label says")
    return replace(label, team=team_name(label.team), member=name(label.member)), piece


def entry_in(label: Label, body: bytes) -> Any:
    if digest_of(label.address, body) != label.digest:
        raise ValueError("it does not match its digest")
    try:
        return DECODER.decode(affordable(body).decode())
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON, or is too costly to read") from None


def confirmation(digests: Sequence[str]) -> bytes:
    return _CONFIRMS + " ".join(digests).encode()


def confirmations(digests: Sequence[str], most_bytes: int) -> Iterator[bytes]:
    step = (most_bytes - len(_CONFIRMS)) // (DIGEST_LENGTH + 1)
    for at in range(0, len(digests), step):
        yield confirmation(digests[at : at + step])


def digests_in(data: bytes) -> list[str] | None:
    """What a confirmation is for. None if `data` is not a confirmation."""
    if not data.startswith(_CONFIRMS):
        return None
    return data.removeprefix(_CONFIRMS).decode(errors="replace").split()
