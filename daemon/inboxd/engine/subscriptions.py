"""One process's subscriptions: holding their names, registering them, and letting them go."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from inboxd.engine.faults import Faults
from inboxd.engine.scheduler import Scheduler, Standing
from inboxd.journal import Journal, State, Stored, store
from inboxd.journal.locks import Owner
from inboxd.journal.store.subscriptions import CRASHED
from inboxd.mailbox import doorbell, lookup, readers
from inboxd.mailbox.aliases import Aliases
from inboxd.values.address import Address, Inbox, Scope
from inboxd.values.errors import FileError, JournalError
from inboxd.values.notices import DeliveryDead, DeliveryFailed, InboxSkipped, StandingBy, TookOver
from inboxd.values.subscription import Subscription


def checked(roots: tuple[str, ...], subscription: Subscription) -> Subscription:
    """The subscription with the names that the files have. Refused if it would steal mail."""
    addresses = tuple(lookup.as_on_disk(roots, each) or each for each in subscription.inboxes)
    subscription = replace(subscription, inboxes=addresses)
    for address in subscription.inboxes:
        for root in () if address.is_glob else roots:
            with suppress(FileError):  # the scheduler waits until the roster can be read
                inbox = Inbox(root, address.team, address.member)
                readers.refuse_to_steal(subscription.selection(roots), inbox)
    return subscription


class Subscriptions:
    def __init__(self, state_dir: str, faults: Faults) -> None:
        self.wanted: dict[Scheduler, Subscription] = {}  # with the names that the files have
        self._spellings: dict[Scheduler, dict[Address, Address]] = {}  # of each that was given
        self._owners: dict[Scheduler, Owner] = {}  # the retired ones too
        self._state_dir, self._faults = state_dir, faults
        self.standing_by: set[Scheduler] = set()
        self._suspects = threading.Lock()
        self._warned_of_stealing: set[Inbox] = set()

    def __iter__(self) -> Iterator[Scheduler]:
        return iter(self._owners.copy())

    def __len__(self) -> int:
        return len(self._owners)

    @property
    def addresses(self) -> tuple[Address, ...]:
        return tuple(address for each in self.wanted.values() for address in each.inboxes)

    def stored(self) -> dict[Scheduler, Stored]:
        return {each: each.registered.stored for each in self if each.registered}

    @property
    def consumed(self) -> list[Scope]:
        return [s.selection.scope for s in self.stored().values() if s.selection.mark_read]

    def want(self, roots: tuple[str, ...], subscriptions: Sequence[Subscription]) -> None:
        """Make these the subscriptions, and retire the others. A refusal changes nothing."""
        by_name = {each.subscription.name: each for each in self if each.subscription.name}
        wanted, spellings, owners = {}, {}, self._owners.copy()
        with ExitStack() as undo:
            for given, subscription in [(each, checked(roots, each)) for each in subscriptions]:
                if not (scheduler := by_name.get(subscription.name or "")):
                    scheduler = Scheduler(subscription, self._faults, self._suspects)
                    owners[scheduler] = owner = Owner(self._state_dir, subscription.name)
                    if not subscription.standby:
                        owner.acquire()
                    undo.callback(owner.release)
                wanted[scheduler] = subscription
                spellings[scheduler] = dict(zip(given.inboxes, subscription.inboxes, strict=True))
            undo.pop_all()
        self.wanted, self._spellings, self._owners = wanted, spellings, owners
        for scheduler in owners.keys() - wanted.keys():
            scheduler.standing = Standing.RETIRED

    def follow_names(self, aliases: Aliases) -> None:
        """How an address is spelt, and where its links lead, shows only once its team is there."""
        for scheduler, spellings in self._spellings.items():
            for given, last in spellings.items():
                spellings[given] = lookup.as_on_disk(aliases.roots, given) or last
            addresses = aliases.extend(tuple(spellings.values()))
            if set(addresses) != set(self.wanted[scheduler].inboxes):
                self.wanted[scheduler] = replace(self.wanted[scheduler], inboxes=addresses)

    @property
    def joining(self) -> list[Address]:
        return [a for s, each in self.wanted.items() if each.join for a in self._spellings[s]]

    def can_take_over(self) -> bool:
        """Whether a name that was waited for is ours now, and needs registering."""
        return any(self._owners[each].try_acquire() for each in self.standing_by & set(self.wanted))

    def register(self, journal: Journal, roots: tuple[str, ...]) -> None:
        stored, applicants = self.stored(), {}
        for scheduler, subscription in self.wanted.items():
            # Again for one that is running, since the state folder may have been removed.
            owner = self._owners[scheduler]
            if not (subscription.standby or scheduler in self.standing_by):
                owner.acquire()
            elif not owner.try_acquire():
                if scheduler not in self.standing_by:
                    self.standing_by.add(scheduler)
                    self._faults.notices.publish(StandingBy(subscription.name or ""))
                continue
            applicants[scheduler] = store.Applicant(
                subscription,
                owner.file_name,
                stored.get(scheduler),
                len(self._spellings[scheduler]),
            )
        results = store.register(journal, list(applicants.values()), roots) if applicants else []
        for (scheduler, (subscription, *_)), result in zip(
            applicants.items(), results, strict=True
        ):
            if scheduler in self.standing_by:
                self.standing_by.remove(scheduler)
                self._faults.notices.publish(TookOver(result.stored.label))
            scheduler.activate(subscription, result)
            for inbox, id_, attempt, state in result.crashes:
                about = result.stored.label, id_, inbox.team, inbox.member, attempt, None
                self._faults.notices.publish(
                    DeliveryDead(*about, CRASHED.reason)
                    if state is State.DEAD
                    else DeliveryFailed(*about, CRASHED.reason, None)
                )

    def warn_if_stealing(self, inbox: Inbox, exists: bool) -> None:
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

    def release(self, journal: Journal, scheduler: Scheduler) -> set[Inbox]:
        """Close it and give its name up. Returns the inboxes in which flags are now owed."""
        consumed: set[Inbox] = set()
        try:
            with suppress(JournalError):  # what is not recorded is delivered again
                consumed = scheduler.close(journal).consumed
                if scheduler.registered:
                    store.sign_off(journal, scheduler.registered.stored)
        finally:
            self._owners.pop(scheduler).release()
            if scheduler.subscription.mark_read or scheduler.subscription.name:
                doorbell.ring(self._state_dir)  # its claims and its name are free
        return consumed
