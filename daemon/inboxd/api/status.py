"""The state of every subscription and inbox."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Unpack

from inboxd.api.oneshot import after_scan, journal_trouble
from inboxd.api.twins import twin
from inboxd.engine.core import Core
from inboxd.journal import reports
from inboxd.mailbox.settings import Where, resolve
from inboxd.values.address import EVERYONE, Inbox
from inboxd.values.event import inbox_of


@dataclass(frozen=True)
class SubscriptionStatus:
    name: str
    action: str
    inboxes: tuple[str, ...]
    mark_read: bool
    running: bool
    pid: int | None
    pending: int
    dead: int


@dataclass(frozen=True)
class InboxStatus:
    root: str
    team: str
    member: str
    unread: int | None  # None if the file cannot be read
    oldest_age: float | None  # seconds since the oldest unread message was sent
    pending: int
    dead: int
    error: str | None


@dataclass(frozen=True)
class Status:
    subscriptions: list[SubscriptionStatus]
    inboxes: list[InboxStatus]
    errors: list[str]  # a folder that cannot be listed, a hook that cannot run, a stuck journal


def status(**where: Unpack[Where]) -> Status:
    """Which subscriptions are running, and how much mail waits in each inbox."""
    return after_scan(resolve(where), [EVERYONE], _status)


def _status(core: Core) -> Status:
    errors, now = core.faults.causes("inbox"), time.time()
    overview = reports.overview(core.journal, core.detector.scope)
    unrecorded = Counter(map(inbox_of, core.ingest.unrecorded.events(read_too=False)))
    pending: Counter[Inbox | int] = Counter()
    dead: Counter[Inbox | int] = Counter()
    for count in overview.counts:
        for key in (count.inbox, count.subscription):
            pending[key] += count.pending
            dead[key] += count.dead
    subscription_rows, faults = [], [*core.faults.causes("folder").values(), *journal_trouble(core)]
    for each in overview.subscriptions.values():
        running = each.id in overview.running
        if each.id in overview.held:
            faults.append(f"{each.label} cannot deliver: {overview.held[each.id]}")
        if each.active or pending[each.id] or dead[each.id]:
            subscription_rows.append(
                SubscriptionStatus(
                    each.label, each.action, tuple(map(str, each.selection.scope.addresses)),
                    each.selection.mark_read, running, each.pid if running else None,
                    pending[each.id], dead[each.id],
                )
            )  # fmt: skip
    inbox_rows = []
    owed = (count.inbox for count in overview.counts if core.detector.scope.covers(count.inbox))
    for inbox in sorted({*core.inboxes, *owed}):
        error = errors.get(inbox.path)
        number, oldest = overview.unread.get(inbox, (0, None))
        unread = None if error else number + unrecorded[inbox]
        age = None if error or oldest is None else round(max(0, now - oldest), 3)
        inbox_rows.append(InboxStatus(*inbox, unread, age, pending[inbox], dead[inbox], error))
    return Status(subscription_rows, inbox_rows, faults)


astatus = twin(status)
