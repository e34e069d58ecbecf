"""One process's subscriptions: holding their names, registering them, and letting them go."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from inboxd.engine.faults import Faults
from inboxd.engine.loops import Loops
from inboxd.engine.taking import Standing, Taker
from inboxd.journal import Journal, State, Stored, reports, store
from inboxd.journal.locks import Owner
from inboxd.journal.store import Recorded
from inboxd.journal.store.subscriptions import CRASHED
from inboxd.mailbox import doorbell, lookup, readers
from inboxd.mailbox.aliases import Aliases
from inboxd.runtime.ownership import Guard
from inboxd.values.address import Address, Inbox, Scope
from inboxd.values.errors import JournalError
from inboxd.values.notices import (
    DeliveryDead,
    DeliveryFailed,
    InboxSkipped,
    StandingBy,
    TookOver,
    WindowCutShort,
)
from inboxd.values.subscription import Subscription


class Subscriptions:
    """Only the thread that holds the core's guard changes them. Any thread may list them."""

    def __init__(self, guard: Guard, state_dir: str, faults: Faults) -> None:
        self._guard, self._loops = guard, Loops(faults.notices)
        self.wanted: dict[Taker, Subscription] = {}  # addresses are spelt as their files are
        self._spellings: dict[Taker, dict[Address, Address]] = {}  # as given, to as on disk
        self._owners: dict[Taker, Owner] = {}  # has the retired takers too
        self._state_dir, self._faults = state_dir, faults
        self.standing_by: set[Taker] = set()
        self._suspects = threading.Lock()
        self._warned_of_stealing: set[Inbox] = set()

    def __iter__(self) -> Iterator[Taker]:
        return iter(self._owners.copy())

    def __len__(self) -> int:
        return len(self._owners)

    @property
    def addresses(self) -> tuple[Address, ...]:
        return tuple(address for each in self.wanted.values() for address in each.inboxes)

    def stored(self) -> dict[Taker, Stored]:
        return {each: each.registered.stored for each in self if each.registered}

    @property
    def consumed(self) -> list[Scope]:
        return [s.selection.scope for s in self.stored().values() if s.selection.mark_read]

    def want(self, roots: tuple[str, ...], subscriptions: Sequence[Subscription]) -> None:
        """Make these the subscriptions, and retire the others. A refusal changes nothing."""
        self._guard.assert_held()
        by_name = {each.subscription.name: each for each in self if each.subscription.name}
        wanted, spellings, owners = {}, {}, self._owners.copy()
        with ExitStack() as undo:
            for given, subscription in [
                (each, lookup.checked_subscription(roots, each)) for each in subscriptions
            ]:
                lookup.require_may_run(roots, subscription)
                if not (taker := by_name.get(subscription.name or "")):
                    taker = Taker(
                        subscription, self._faults, self._loops, self._suspects, self._state_dir
                    )
                    owners[taker] = owner = Owner(self._state_dir, subscription.name)
                    if not subscription.standby:
                        owner.acquire()
                    undo.callback(owner.release)
                wanted[taker] = subscription
                spellings[taker] = dict(zip(given.inboxes, subscription.inboxes, strict=True))
            undo.pop_all()
        self.wanted, self._spellings, self._owners = wanted, spellings, owners
        for taker in owners.keys() - wanted.keys():
            taker.standing = Standing.RETIRED

    def follow_names(self, aliases: Aliases) -> None:
        """How an address is spelt, and where its links lead, shows only once its team is there."""
        for taker, spellings in self._spellings.items():
            for given, last in spellings.items():
                spellings[given] = lookup.as_on_disk(aliases.roots, given) or last
            addresses = aliases.extend(tuple(spellings.values()))
            if set(addresses) != set(self.wanted[taker].inboxes):
                self.wanted[taker] = replace(self.wanted[taker], inboxes=addresses)

    @property
    def joining(self) -> list[Address]:
        return [a for s, each in self.wanted.items() if each.join for a in self._spellings[s]]

    def record_for_listeners(self, journal: Journal) -> list[Inbox]:
        """Record what they finished while the journal failed, since they may not take for hours.

        Returns the inboxes in which read flags are now owed.
        """
        consumed = []
        for taker in self:
            if taker.has_news_for_the_journal and not taker.subscription.handler:
                try:
                    taker.take(journal, 0)
                finally:
                    taker.wake_all()  # the take has used up the news that its listener waits for
                consumed += taker.take_consumed()
        return consumed

    def backlog(self, journal: Journal) -> int:
        ours = {stored.id: stored for stored in self.stored().values()}
        return sum(
            count.pending
            for count in reports.overview(journal).counts
            if count.subscription in ours and ours[count.subscription].covers(count.inbox)
        )

    def have_been_forgotten(self, journal: Journal) -> bool:
        """Whether a lock file or a row of ours has gone, so that no mail is queued for us."""
        ours = {taker: stored for taker, stored in self.stored().items() if taker in self.wanted}
        if not all(self._owners[taker].is_held for taker in ours):
            return True
        return not reports.are_active(journal, list(ours.values()))

    def can_take_over(self) -> bool:
        """Whether a name that was waited for is ours now, and needs registering."""
        return any(self._owners[each].try_acquire() for each in self.standing_by & set(self.wanted))

    def register(self, journal: Journal, roots: tuple[str, ...]) -> None:
        self._guard.assert_held()
        stored, applicants = self.stored(), {}
        for taker, subscription in self.wanted.items():
            # Even a running subscription locks its name again, since the state folder may have
            # been removed with the lock file in it.
            owner = self._owners[taker]
            if not (subscription.standby or taker in self.standing_by):
                owner.acquire()
            elif not owner.try_acquire():
                if taker not in self.standing_by:
                    self.standing_by.add(taker)
                    self._faults.notices.publish(StandingBy(subscription.name or ""))
                continue
            applicants[taker] = store.Applicant(
                subscription,
                owner.file_name,
                stored.get(taker),
                len(self._spellings[taker]),
            )
        results = store.register(journal, list(applicants.values()), roots) if applicants else []
        for (taker, (subscription, *_)), result in zip(applicants.items(), results, strict=True):
            if taker in self.standing_by:
                self.standing_by.remove(taker)
                self._faults.notices.publish(TookOver(result.stored.label))
            taker.activate(subscription, result)
            if reserved := sum(not each.attempt for each in result.crashes):
                self._faults.notices.publish(WindowCutShort(result.stored.label, reserved))
            for inbox, id_, attempt, state in (each for each in result.crashes if each.attempt):
                about = result.stored.label, id_, inbox.team, inbox.member, attempt, None
                self._faults.notices.publish(
                    DeliveryDead(*about, CRASHED.reason)
                    if state is State.DEAD
                    else DeliveryFailed(*about, CRASHED.reason, None)
                )

    def follow(self, scan: Recorded) -> None:
        """Wake those that have something pending in the inbox that was scanned."""
        for taker, stored in self.stored().items():
            if stored.id in scan.pending_for and stored.covers(scan.inbox):
                taker.wake(scan.inbox, scan.row.id)
        self._warn_if_stealing(scan.inbox, exists=bool(scan.contents.status))

    def _warn_if_stealing(self, inbox: Inbox, exists: bool) -> None:
        """A member that was named before its team existed could not be refused at the start."""
        if not exists:
            self._warned_of_stealing.discard(inbox)
            return
        for stored in self.stored().values():
            if (
                Address(inbox.member, inbox.team) in stored.selection.scope.addresses
                and inbox not in self._warned_of_stealing
                and readers.is_known_to_steal(stored.selection, inbox)
            ):
                self._warned_of_stealing.add(inbox)
                self._faults.notices.publish(
                    InboxSkipped(
                        stored.label, inbox.team, inbox.member, readers.why_it_is_stealing(inbox)
                    )
                )

    def let_go(self, journal: Journal, taker: Taker) -> None:
        """Close it and give its name up."""
        self._guard.assert_held()
        try:
            with suppress(JournalError):  # what is not recorded is delivered again
                taker.close(journal)
                if taker.registered:
                    store.sign_off(journal, taker.registered.stored)
        finally:
            self._owners.pop(taker).release()
            if taker.subscription.mark_read or taker.subscription.name:
                doorbell.ring(self._state_dir)  # its claims and its name are free
