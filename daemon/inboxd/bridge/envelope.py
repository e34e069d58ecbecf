"""An entry as NATS messages: a line of JSON that says where it goes, and then a slice of it."""

import hashlib
import json
from typing import Any, NamedTuple

from inboxd.bridge.announcement import name, team_name
from inboxd.values.address import is_our_name
from inboxd.values.jsontext import DECODER, affordable

_LABEL_BYTES = 8192


class Label(NamedTuple):
    team: str
    member: str
    host: str  # that sent it
    version: str  # of that host's announcement, which the receiver may not have heard yet
    digest: str  # of the whole entry and its address
    size: int
    start: int  # of this slice


def _digest(team: str, member: str, body: bytes) -> str:
    return hashlib.sha256(f"{team}/{member}/".encode() + body).hexdigest()[:32]


def pack(
    entry: dict[str, Any], team: str, member: str, host: str, version: str, most_bytes: int
) -> list[tuple[str, bytes]]:
    """Each message with an id that is the same at every try."""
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
    """Raises ValueError, which quotes nothing, since this comes from another machine."""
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
