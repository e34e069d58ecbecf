"""Long entries, whose slices wait in the stream until the last has come."""

import time
from dataclasses import dataclass, field

from nats.aio.msg import Msg

from inboxd.bridge.envelope import Label

_ABANDONED_AFTER = 600.0


@dataclass
class Slices:
    messages: list[Msg] = field(default_factory=list)  # without their data, to save memory
    spans: dict[tuple[int, int], int] = field(default_factory=dict)  # each one's stream number
    heard_at: float = 0

    def chain(self, size: int) -> list[tuple[int, int]] | None:
        """The start and stream number of slices that cover it all, if they are there."""
        end, chain = 0, []
        for (start, stop), number in sorted(self.spans.items()):
            if start <= end < stop:
                chain.append((start, number))
                end = stop
        return chain if end == size else None


class Unfinished:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, int], Slices] = {}

    def __len__(self) -> int:
        return sum(len(each.messages) for each in self._entries.values())

    def add(self, label: Label, length: int, message: Msg) -> Slices | None:
        """Returns them all, if this was the last."""
        slices = self._entries.setdefault(key := (label.digest, label.size), Slices())
        slices.spans[label.start, label.start + length] = message.metadata.sequence.stream
        slices.heard_at, message.data = time.monotonic(), b""
        slices.messages.append(message)
        return self._entries.pop(key) if slices.chain(label.size) else None

    def abandoned(self) -> list[Msg]:
        """Their sender has had no success for them, and will begin again if it still can."""
        old = time.monotonic() - _ABANDONED_AFTER
        keys = [key for key, each in self._entries.items() if each.heard_at < old]
        return [message for key in keys for message in self._entries.pop(key).messages]
