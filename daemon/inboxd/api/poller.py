"""Embedded mode: the engine as a task inside the host's own event loop."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Self, TypeVar, Unpack

import anyio
from anyio.abc import TaskStatus

from inboxd.api import calls
from inboxd.engine.shell import Engine
from inboxd.handlers.callback import Callback, handler_for
from inboxd.journal.store import Claim
from inboxd.mailbox import settings
from inboxd.mailbox.settings import Where, resolve, with_poll
from inboxd.values.entry import own_id_of
from inboxd.values.errors import UsageError
from inboxd.values.event import OWN_ID, THREAD, Event
from inboxd.values.lineage import id_for_export
from inboxd.values.options import parse_option
from inboxd.values.subscription import Action, Subscription, SubscriptionOptions, make_subscription
from inboxd.values.times import parse_duration

C = TypeVar("C", bound=Callback)


class CallbackPoller:
    """All of `Poller` but its hooks, which a higher layer builds."""

    @calls.explained(poll=calls.POLL)
    def __init__(self, *, poll: float | None = None, **where: Unpack[Where]) -> None:
        """Make a poller with no handlers."""
        self._settings = with_poll(resolve(where), poll)
        self._subscriptions: list[Subscription] = []
        self._running: Engine | None = None

    @calls.explained(inboxes=calls.ADDRESSES)
    def on_message(
        self, *inboxes: str | Sequence[str], **options: Unpack[SubscriptionOptions]
    ) -> Callable[[C], C]:
        """Decorate a function of one event or, with `batch`, of a list of them.

        Returning is success, and raising is a failed attempt. A plain `def` runs in a thread.
        """
        subscription = make_subscription(Action.CALLBACK, {"inboxes": flat(inboxes), **options})

        def register(callback: C) -> C:
            where = getattr(callback, "__qualname__", ""), len(self._subscriptions)
            self._add(subscription.handled_by(handler_for(callback, subscription), where))
            return callback

        return register

    def _add(self, subscription: Subscription) -> None:
        if self._running:
            raise UsageError("register handlers before the poller starts")
        if subscription.name and any(subscription.name == s.name for s in self._subscriptions):
            raise UsageError(f"this poller already has a subscription named {subscription.name!r}")
        self._subscriptions.append(subscription)

    @contextmanager
    def _engine(self) -> Iterator[Engine]:
        if self._running:
            raise UsageError("this poller is already running")
        self._running = Engine(settings.confined or self._settings, self._subscriptions)
        try:
            yield self._running
        finally:
            self._running = None

    @calls.explained(events="Those that a callback of this poller is handling.")
    def export(self, events: Sequence[Event]) -> list[dict[str, Any]]:
        """Their entries as they were written, for an `Importer` elsewhere.

        One that has no id is given one, which is the same at every attempt.
        """
        claims = {id(each.event): each for each in self._running.claims()} if self._running else {}
        if not all(id(event) in claims for event in events):
            raise UsageError("only the events that a callback is handling can be exported")
        return [_with_own_id(claims[id(event)]) for event in events]

    @calls.explained(task_status="anyio's, for `await task_group.start(poller.run)`.")
    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Deliver until cancelled. Handlers that are cut short use up no attempt."""
        with self._engine() as engine:
            await engine.run(task_status=task_status)

    @asynccontextmanager
    @calls.explained(
        grace="Seconds that running handlers then get, before they are cancelled and their mail is"
        " put back. A plain `def` is left to its thread. Default: as long as they take."
    )
    async def running(self, *, grace: float | None = None) -> AsyncIterator[Self]:
        """Deliver beside the block. On the way out, handlers finish and flags are written."""
        seconds = parse_option("grace", grace, parse_duration)
        with self._engine() as engine:
            async with engine.running(seconds):
                yield self


def _with_own_id(claim: Claim) -> dict[str, Any]:
    if own_id_of(claim.entry) is not None:
        return dict(claim.entry)
    made = id_for_export(claim.event, claim.seq, claim.seen_at)
    return {**claim.entry, THREAD: claim.event.thread, OWN_ID: made}


def flat(inboxes: Sequence[str | Sequence[str]]) -> list[str]:
    if any(callable(each) for each in inboxes):
        raise UsageError("write @poller.on_message() with its brackets")
    return [text for each in inboxes for text in ([each] if isinstance(each, str) else each)]
