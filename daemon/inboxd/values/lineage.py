"""What a message comes from: its thread, its hops, and its place in the thread's tree."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Literal

from inboxd.values.event import Event, answered_id, hops_of, joins_a_thread, own_id
from inboxd.values.protocol import needs_verdict, request_id_of


def id_for_export(event: Event, seq: int, seen_at: float) -> str:
    """The own id that an entry with none is given as it leaves this machine.

    The inboxd id would not do: an identical entry that comes after this one has left has it too.
    """
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{event.id} {seq} {seen_at}"))


class Origin:
    """What a handler's messages inherit from the mail that it is handling."""

    def __init__(self, thread: str, hops: int) -> None:
        self.thread = thread
        self.hops = hops  # of that mail; what the handler sends has one more
        self.has_sent = False

    @classmethod
    def of(cls, events: Sequence[Event]) -> "Origin":
        return cls(events[-1].thread, max(map(hops_of, events)))


# Set while a handler runs. A command gets the same in its environment.
HANDLING: ContextVar[Origin | None] = ContextVar("inboxd_origin", default=None)
# Who is sending, where a front end knows that better than the sender's name shows.
SENT_BY: ContextVar[Literal["person", "agent"] | None] = ContextVar("inboxd_sent_by", default=None)
# Stands in for INBOXD_RECEIPT, in a process that sends for several agents.
RECEIPT: ContextVar[str | None] = ContextVar("inboxd_receipt", default=None)


def as_tree(events: Sequence[Event]) -> list[tuple[int, Event]]:
    """Each message with its depth, after the one that it comes from. `events` are in time order."""
    children: dict[int | None, list[int]] = defaultdict(list)
    earlier: dict[object, int] = {}
    for index, event in enumerate(events):
        children[_parent(event, earlier)].append(index)
        names = event.id, own_id(event), needs_verdict(event) and request_id_of(event)
        for name in filter(None, names):
            earlier[name] = earlier[name, event.member] = index  # a broadcast has many copies
        earlier[event.member, hops_of(event)] = index
        if not joins_a_thread(event):
            earlier.setdefault(None, index)
    tree, stack = [], [(0, index) for index in reversed(children[None])]
    while stack:
        depth, index = stack.pop()
        tree.append((depth, events[index]))
        stack += ((depth + 1, child) for child in reversed(children[index]))
    return tree


def _parent(event: Event, earlier: dict[object, int]) -> int | None:
    """What it answers; else the mail that its sender was handling; else the thread's first."""
    name = answered_id(event) or (event.approved is not None and request_id_of(event))
    keys: list[object] = [(name, event.sender), name] if name else []
    if joins_a_thread(event):
        keys += (event.sender, hops_of(event) - 1), None
    return next((earlier[key] for key in keys if key in earlier), None)
