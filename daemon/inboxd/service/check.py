"""Checking a config's hooks, and telling what each would start with."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from inboxd.api.oneshot import after_scan
from inboxd.engine.core import Core
from inboxd.engine.shell import mistake_in, obstacle_of
from inboxd.journal import store
from inboxd.journal.locks import Owner
from inboxd.mailbox import lookup
from inboxd.mailbox.settings import Settings
from inboxd.values.errors import (
    ConfigError,
    RefusedError,
)
from inboxd.values.subscription import Subscription


class Backlog(NamedTuple):
    name: str
    action: str
    backlog: int
    oldest_age: float | None
    waiting: str | None


def check_hooks(settings: Settings, hooks: Sequence[Subscription]) -> list[Subscription]:
    """Raises ConfigError for a hook that would be refused at the start."""
    result = []
    for hook in hooks:
        try:
            result.append(lookup.checked_subscription(settings.roots, hook))
        except RefusedError as error:
            raise ConfigError(f"{settings.config}: hook {hook.name!r}: inboxes: {error}") from None
    return result


def backlogs(settings: Settings, hooks: Sequence[Subscription]) -> list[Backlog]:
    """What each hook would be given if it started now. No subscription is changed."""
    hooks = check_hooks(settings, hooks)
    for hook in hooks:
        if mistake := mistake_in(hook, settings):
            raise ConfigError(f"{settings.config}: hook {hook.name!r}: {mistake}")
    waiting = {
        hook.name: lookup.awaited(settings.roots, hook) or obstacle_of(hook, tries_it=True)
        for hook in hooks
    }

    def work(core: Core) -> list[Backlog]:
        core.record_the_rest()
        applicants = [
            store.Applicant(h, Owner(settings.state_dir, h.name).file_name) for h in hooks
        ]
        owed, now, rows = store.try_out(core.journal, applicants, settings.roots), time.time(), []
        for hook, counts in zip(hooks, owed, strict=True):
            oldest = min((c.oldest for c in counts if c.oldest is not None), default=None)
            age = None if oldest is None else round(max(0, now - oldest), 3)
            size = sum(count.pending for count in counts)
            rows.append(Backlog(hook.name or "", hook.action, size, age, waiting[hook.name]))
        return rows

    return after_scan(settings, [address for hook in hooks for address in hook.inboxes], work)
