"""Keeping an eye on teams, as a dashboard does."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Self, Unpack

from inboxd import Task
from inboxd.api import calls
from inboxd.api.answering import Request, requests_in
from inboxd.api.oneshot import parse_addresses
from inboxd.api.status import Status, status_of
from inboxd.api.tasks import tasks_in
from inboxd.engine.core import Core
from inboxd.journal import bulletins, reports, seat_notes
from inboxd.journal.reports import Place, Search
from inboxd.mailbox import remotes
from inboxd.mailbox.settings import Where, resolve
from inboxd.values import options
from inboxd.values.address import Address
from inboxd.values.errors import JournalError
from inboxd.values.event import Event, inbox_of, shortened

_MOST_EVENTS, _MOST_LISTED, _MOST_FOLLOWED = 500, 100, 2000
_TRAFFIC_STEP, _TRAFFIC_STEPS = 15, 12
_JOURNAL_EVERY = 0.25  # nothing announces that a handler has begun or ended
_THE_REST_EVERY = 2.0


@dataclass(frozen=True)
class Snapshot:
    status: Status
    events: list[Event]  # the last 500 at most that came since the last snapshot, oldest first
    requests: list[Request]  # the open ones
    dead: list[Event]  # the last 100 with a dead delivery
    faults: list[str]  # the errors in `status`, those of its inboxes included
    traffic: dict[tuple[str, str, str], list[int]]  # by root, team and member: mail in each 15 s
    unread: list[Event] = field(default_factory=list)  # the last 100 of each of `unread_of`
    # Any of the last 2,000 `events` that is newly unsent, expired or erased, as it is now.
    revoked: list[Event] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)  # up to 500 that are open, stalled or failed


class Observer:
    """Use it in a `with`, from one thread at a time. It marks nothing read."""

    @calls.explained(
        addresses=calls.ADDRESSES,
        unread_of="The members whose unread mail each snapshot lists.",
        longest="Cut each text to this many characters, so that long mail takes little memory.",
    )
    def __init__(
        self, *addresses: str, unread_of: Sequence[str] = (), longest: int | None = None,
        **where: Unpack[Where],
    ) -> None:  # fmt: skip
        """Watch these inboxes."""
        settings = resolve(where)
        self._named = parse_addresses(settings, addresses)
        self._unread_of = parse_addresses(settings, unread_of) if unread_of else []
        self._longest = options.parse_option("longest", longest, options.whole_number(1))
        # Answers, and what a member has sent, are in the others' inboxes.
        teams = [Address("*", each.team) for each in self._named]
        self._core = Core(settings, teams, watches=True)
        self._place: Place | None = None
        self._followed: dict[str, int | None] = {}  # by id, the marks of `reports.revoked_since`
        self._shown: Hashable = None
        self._rest: tuple[Hashable, float] = None, 0
        self._not_before = 0.0

    def __enter__(self) -> Self:
        try:
            self._core.start()
        except BaseException:
            self._core.close(0)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._core.close(0)

    @calls.explained(wait="Seconds to wait for a change.")
    def look(self, wait: float = 0) -> Snapshot | None:
        """How things stand, or None if that is as it was at the last look."""
        deadline = time.monotonic() + wait
        while True:
            self._core.step(0)
            try:
                if time.monotonic() >= self._not_before and (mark := self._mark()) != self._shown:
                    started, snapshot = time.monotonic(), self._snapshot()
                    # Under a flood, the processor is left to those who deliver.
                    rest = min(max(0.15, 3 * (time.monotonic() - started)), 2)
                    self._shown, self._not_before = mark, time.monotonic() + rest
                    return snapshot
            except JournalError:
                if not self._shown:  # later, the core recovers by itself
                    raise
            if (left := deadline - time.monotonic()) <= 0:
                return None
            resting = self._not_before - time.monotonic()
            self._core.step(min(left, resting if resting > 0 else _JOURNAL_EVERY))

    def _mark(self) -> Hashable:
        core, state_dir = self._core, self._core.settings.state_dir
        if time.monotonic() > self._rest[1]:
            running = reports.running_pids(core.journal)
            elsewhere = (
                repr(remotes.read(state_dir)),
                repr(bulletins.read_all(state_dir)),
                *bulletins.posted_in(core.settings.roots, state_dir),
                *(each.member for each in seat_notes.without_a_host(state_dir)),
                *sorted(seat_notes.running_members(state_dir)),
            )
            self._rest = (*running, *elsewhere), time.monotonic() + _THE_REST_EVERY
        faults = *core.faults.unreadable(), core.journal.failure
        step = time.time() // _TRAFFIC_STEP
        return reports.change_mark(core.journal), self._rest[0], faults, step

    def _snapshot(self) -> Snapshot:
        core, journal = self._core, self._core.journal
        scope, is_first = core.scope_of(self._named), not self._place
        search = Search(scope, lambda _: True, _MOST_EVENTS, longest=self._longest)
        events, place = reports.arrived_since(journal, search, self._place)
        if is_first:
            events = reports.history(journal, search, [], []) or []
        status = status_of(core, self._named, every_subscription=False)
        search, dead, unread = search._replace(limit=_MOST_LISTED), [], []
        if any(row.dead for row in status.inboxes):
            dead = reports.history(journal, search._replace(dead_only=True), [], []) or []
        if self._unread_of:
            theirs = search._replace(scope=core.scope_of(self._unread_of))
            unread = [e for e in reports.last_unread(journal, theirs) if scope.covers(inbox_of(e))]
        faults = [*status.errors, *(row.error for row in status.inboxes if row.error)]
        start = (time.time() // _TRAFFIC_STEP - _TRAFFIC_STEPS + 1) * _TRAFFIC_STEP
        traffic = reports.traffic(journal, scope, start, _TRAFFIC_STEP, _TRAFFIC_STEPS)
        asked = requests_in(core, scope, closed_too=False)
        requests = [shortened(each, self._longest) for each in asked]
        revoked = self._newly_revoked(events)
        tasks = tasks_in(core, scope, reports.tasks(journal, None, _MOST_EVENTS, self._longest))
        self._place = place
        by_name = {(root, team, member): n for (root, team, member), n in traffic.items()}
        return Snapshot(status, events, requests, dead, faults, by_name, unread, revoked, tasks)

    def _newly_revoked(self, arrived: list[Event]) -> list[Event]:
        followed = self._followed | dict.fromkeys(each.id for each in arrived)
        followed = dict(list(followed.items())[-_MOST_FOLLOWED:])
        found = reports.revoked_since(self._core.journal, followed, self._longest)
        self._followed = followed | {event.id: mark for event, mark in found}
        return [event for event, _ in found]
