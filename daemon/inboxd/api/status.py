"""The state of every subscription and inbox, and what a config's hooks would start with."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Unpack

from inboxd.api.oneshot import in_session
from inboxd.api.twins import twin
from inboxd.engine.journal import deliveries, inboxes, messages, owners, subscriptions
from inboxd.engine.session import Session, checked
from inboxd.mailbox import lookup
from inboxd.mailbox.settings import Settings, Where, resolve
from inboxd.values.address import EVERYONE, Address, Inbox
from inboxd.values.errors import ConfigError, FileError, NotFoundError, RefusedError
from inboxd.values.subscription import Subscription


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
    errors: list[str]  # folders that cannot be listed, and hooks that cannot run


def status(**where: Unpack[Where]) -> Status:
    """Which subscriptions are running, and how much mail waits in each inbox."""
    return in_session(resolve(where), [EVERYONE], _status)


def _status(session: Session) -> Status:
    errors, now = session.faults.causes("inbox"), time.time()
    with session.journal.transaction() as db:
        stored, counts, known = subscriptions.stored(db), deliveries.counts(db), inboxes.known(db)
        unread, held = messages.unread_counts(db), deliveries.held_by_fault(db)
    pending: Counter[Inbox | int] = Counter()
    dead: Counter[Inbox | int] = Counter()
    for count in counts:
        for key in (count.inbox, count.subscription):
            pending[key] += count.pending
            dead[key] += count.dead
    subscription_rows, faults = [], list(session.faults.causes("folder").values())
    for each in stored:
        running = owners.is_alive(session.journal.folder, each.owner)
        if running and each.id in held:
            faults.append(f"{each.label} cannot deliver: {held[each.id]}")
        if each.active or pending[each.id] or dead[each.id]:
            subscription_rows.append(
                SubscriptionStatus(
                    each.label, each.action, tuple(map(str, each.selection.inboxes)),
                    each.selection.mark_read, running, each.pid if running else None,
                    pending[each.id], dead[each.id],
                )
            )  # fmt: skip
    inbox_rows = []
    owed = (count.inbox for count in counts if count.inbox.root in session.settings.roots)
    for inbox in sorted({*session.intake.survey.known, *owed}):
        error = errors.get(inbox.path)
        number, oldest = unread.get(known.get(inbox, 0), (0, None))
        age = None if error or oldest is None else round(max(0, now - oldest), 3)
        inbox_rows.append(
            InboxStatus(*inbox, None if error else number, age, pending[inbox], dead[inbox], error)
        )
    return Status(subscription_rows, inbox_rows, faults)


class Backlog(NamedTuple):
    name: str
    action: str
    backlog: int
    oldest_age: float | None
    waiting: str | None


def awaited(settings: Settings, subscription: Subscription) -> str | None:
    """A team or member that it names and that is not there: not made yet, or a typo."""
    try:
        for member, team in subscription.inboxes:
            lookup.require_exists(
                settings.roots, Address("*" if subscription.join else member, team)
            )
    except NotFoundError as error:
        return str(error)
    except FileError:
        pass  # the engine reports it
    return None


def check_hooks(settings: Settings, hooks: Sequence[Subscription]) -> list[Subscription]:
    """Raises ConfigError for a hook that would be refused at the start."""
    result = []
    for hook in hooks:
        try:
            result.append(checked(settings, hook))
        except RefusedError as error:
            raise ConfigError(f"{settings.config}: hook {hook.name!r}: inboxes: {error}") from None
    return result


def backlogs(settings: Settings, hooks: Sequence[Subscription]) -> list[Backlog]:
    """What each hook would be given if it started now. No subscription is changed."""
    hooks = check_hooks(settings, hooks)
    waiting = {hook.name: awaited(settings, hook) for hook in hooks}

    def work(session: Session) -> list[Backlog]:
        now, rows = time.time(), []
        with session.journal.transaction() as db:
            for hook in hooks:
                owner = owners.Owner(settings.state_dir, hook.name).file_name
                stored = subscriptions.register(db, hook, settings.roots, owner, now)
                mine = [
                    count
                    for count in deliveries.counts(db)
                    if count.subscription == stored.id and stored.covers(count.inbox)
                ]
                oldest = min((c.oldest for c in mine if c.oldest is not None), default=None)
                age = None if oldest is None else round(max(0, now - oldest), 3)
                size = sum(count.pending for count in mine)
                rows.append(Backlog(stored.label, hook.action, size, age, waiting[hook.name]))
            db.rollback()
        return rows

    return in_session(settings, [address for hook in hooks for address in hook.inboxes], work)


astatus = twin(status)
