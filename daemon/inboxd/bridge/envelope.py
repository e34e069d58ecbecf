"""How an entry crosses as NATS messages, and how a long one is put together again.

Each message is a label, which is one line of JSON, followed by a slice of the entry. A short entry
is one slice.
"""

import hashlib
import json
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nats.aio.msg import Msg

from inboxd.bridge.announcement import name, team_name
from inboxd.values.address import is_our_name
from inboxd.values.jsontext import DECODER, affordable

_LABEL_BYTES = 8192


class Label(NamedTuple):
    """Where an entry goes, and which part of it this message holds."""

    team: str
    member: str
    host: str  # the machine that sent it
    version: str  # of that host's announcement, which the receiver may not have heard yet
    digest: str  # of the whole entry and its address
    size: int  # of the whole entry, in bytes
    start: int  # where in the entry this slice begins


def _digest(team: str, member: str, body: bytes) -> str:
    return hashlib.sha256(f"{team}/{member}/".encode() + body).hexdigest()[:32]


def pack(
    entry: dict[str, Any], team: str, member: str, host: str, version: str, most_bytes: int
) -> list[tuple[str, bytes]]:
    """The id and data of each message. The ids never vary, so a retry can skip what was sent."""
    body = json.dumps(entry, ensure_ascii=False).encode("utf-8", "backslashreplace")
    digest, step = _digest(team, member, body), most_bytes - _LABEL_BYTES
    labels = (
        Label(team, member, host, version, digest, len(body), at)
        for at in range(0, len(body), step)
    )
    return [
        (
            f"{digest}-{label.start}-{step}",
            json.dumps(label._asdict()).encode() + b"\n" + body[label.start : label.start + step],
        )
        for label in labels
    ]


def unpack(data: bytes) -> tuple[Label, bytes]:
    """The label and the slice. Raises ValueError, which never quotes the untrusted `data`."""
    line, _, piece = data.partition(b"\n")
    try:
        keys = json.loads(line[:_LABEL_BYTES])
        label = Label(*(keys[field] for field in Label._fields))
    except (ValueError, TypeError, LookupError, RecursionError):
        raise ValueError("it does not begin with a label") from None
    if [*map(type, label)] != [*Label.__annotations__.values()] or not is_our_name(label.host):
        raise ValueError("its label is malformed")
    if not 0 <= label.start < label.start + len(piece) <= label.size:
        raise ValueError("it is not the slice that its label says")
    return label._replace(team=team_name(label.team), member=name(label.member)), piece


def entry_in(label: Label, body: bytes) -> Any:
    if _digest(label.team, label.member, body) != label.digest:
        raise ValueError("it does not match its digest")
    try:
        return DECODER.decode(affordable(body).decode())
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON, or is too costly to read") from None


_ABANDONED_AFTER = 600.0


@dataclass
class Slices:
    """The slices of one entry that have come. Their bytes stay in the stream until all have."""

    messages: list[Msg] = field(default_factory=list)  # without their data, to save memory
    # The number in the stream of each slice, by its start and end in the entry.
    spans: dict[tuple[int, int], int] = field(default_factory=dict)
    heard_at: float = 0

    def chain(self, size: int) -> list[tuple[int, int]] | None:
        """The starts and stream numbers of slices that cover the entry; None if it has a gap."""
        end, chain = 0, []
        for (start, stop), number in sorted(self.spans.items()):
            if start <= end < stop:
                chain.append((start, number))
                end = stop
        return chain if end == size else None


class Unfinished:
    """The entries that still lack a slice. Its length is the number of slices that wait."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, int], Slices] = {}

    def __len__(self) -> int:
        return sum(len(each.messages) for each in self._entries.values())

    def add(self, label: Label, length: int, message: Msg) -> Slices | None:
        """Note one slice. Returns all of its entry's slices once none is missing."""
        slices = self._entries.setdefault(key := (label.digest, label.size), Slices())
        slices.spans[label.start, label.start + length] = message.metadata.sequence.stream
        slices.heard_at, message.data = time.monotonic(), b""
        slices.messages.append(message)
        return self._entries.pop(key) if slices.chain(label.size) else None

    def abandoned(self) -> list[Msg]:
        """Forget the entries that have had no new slice for a long time, and return their slices.

        No mail is lost: the sender has not marked such an entry read, and sends all of it again.
        """
        old = time.monotonic() - _ABANDONED_AFTER
        keys = [key for key, each in self._entries.items() if each.heard_at < old]
        return [message for key in keys for message in self._entries.pop(key).messages]
