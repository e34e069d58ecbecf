"""Laying a thread's messages out as a tree."""

from collections import defaultdict
from collections.abc import Sequence

from inboxd.values.event import Event
from inboxd.values.lineage import answered_id, hops_of, own_id
from inboxd.values.protocol import is_request, request_id_of


def as_tree(events: Sequence[Event]) -> list[tuple[int, Event]]:
    """Each message with its depth, after the one that it comes from. `events` are in time order."""
    children: dict[int | None, list[int]] = defaultdict(list)
    earlier: dict[object, int] = {}
    for index, event in enumerate(events):
        children[_parent(event, earlier)].append(index)
        names = event.id, own_id(event), is_request(event) and request_id_of(event)
        for name in filter(None, names):
            earlier[name] = earlier[name, event.member] = index  # a broadcast has many copies
        earlier[event.member, hops_of(event)] = index
        if not event.extra.get("thread"):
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
    if event.extra.get("thread"):
        keys += (event.sender, hops_of(event) - 1), None
    return next((earlier[key] for key in keys if key in earlier), None)
