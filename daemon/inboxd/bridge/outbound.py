"""Mail for other machines: ordinary subscriptions, whose handlers publish to JetStream."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

import anyio

import inboxd
from inboxd import Settings
from inboxd.api.poller import CallbackPoller
from inboxd.bridge.directory import Directory
from inboxd.bridge.landing import via_of
from inboxd.bridge.transit import Transit
from inboxd.bridge.visitors import return_address_of
from inboxd.mailbox.remotes import SUBSCRIPTION
from inboxd.runtime.threads import Bell, in_thread
from inboxd.values.address import NOBODY, Address, Inbox, is_our_name, literally
from inboxd.values.entry import require_within_limit
from inboxd.values.event import VIA, inbox_of

_MOST_MOVES = 50  # two machines that each took the other for a member's home would never stop

_Handler = Callable[[CallbackPoller, list[inboxd.Event]], Awaitable[None]]


class Outbound:
    def __init__(self, directory: Directory, settings: Settings, transit: Transit) -> None:
        self._directory, self._settings, self._transit = directory, settings, transit
        self._rosters, self._has_tried = inboxd.Rosters(), anyio.Event()

    def note_tried(self) -> None:
        """Sending waits for the first try to connect, so that held mail has a cause to show."""
        self._has_tried.set()

    async def serve_guests(self) -> None:
        """Consume the guests' inboxes."""
        directory = self._directory
        await self._poll(
            lambda: directory.view.guests.keys(), directory.guests_changed, self._send, SUBSCRIPTION
        )

    async def serve_visitors(self) -> None:
        """Observe the visitors' inboxes, since not all that is in them is theirs."""
        directory = self._directory

        def addresses() -> set[Address]:
            return {each for each in directory.visitors.addresses if not directory.home_of(each)}

        await self._poll(addresses, directory.visitors_changed, self._send_back, None)

    async def _poll(
        self, wanted: Callable[[], Iterable[Inbox | Address]], changed: Bell, handler: _Handler,
        name: str | None,
    ) -> None:  # fmt: skip
        """Run a poller on the `wanted` inboxes, and a new one whenever they change."""

        part = "sending" if name else "sending back"
        await self._has_tried.wait()  # here, since mail that a handler waits with cannot be unsent

        async def until_changed(inboxes: set[Inbox | Address]) -> None:
            self._directory.report(part, None)
            while {*wanted()} == inboxes:
                await changed.wait()

        while True:
            if not (inboxes := {*wanted()}) and not name:
                await until_changed(inboxes)
                continue
            addresses = sorted({f"{literally(i.member)}@{literally(i.team)}" for i in inboxes})
            try:
                poller = CallbackPoller()
                poller.on_message(
                    addresses or str(NOBODY), name=name, mark_read=bool(name), batch=64,
                    concurrency=16, attempts=100, rate_limit=0,
                )(partial(handler, poller))  # fmt: skip
                async with poller.running(grace=1):
                    await until_changed(inboxes)
            except inboxd.FileError as error:  # as on a full disk
                self._directory.report(part, f"no mail can be sent: {error}")
                await anyio.sleep(1)

    async def _send(self, poller: CallbackPoller, events: list[inboxd.Event]) -> None:
        self._require_server()
        directory, inbox = self._directory, inbox_of(events[0])
        guest = directory.view.guests.get(inbox)
        if not (guest and (other := directory.memory.others.get(guest.host))):
            raise inboxd.Hold(f"no machine announces {inbox} now", unseen=True)
        entries = poller.export(events)
        known = directory.memory.teams.get(inbox.team)
        if known and guest.name in known.former:
            entries = [each | {VIA: [*via_of(each), directory.host]} for each in entries]
        for entry in entries:
            _check(entry, guest.host, other.max_text_bytes)
        await self._carry(Address(guest.name, inbox.team), guest.host, entries)

    async def _send_back(self, poller: CallbackPoller, events: list[inboxd.Event]) -> None:
        """A dead delivery of ours would show nowhere, so the far machine judges the size."""
        directory, settings = self._directory, self._settings
        for host, group in groupby(events, directory.visitors.host_for):
            if host:
                self._require_server()
                answers = list(group)
                address = Address(answers[0].member, answers[0].team)
                await self._carry(address, host, poller.export(answers))
                with suppress(inboxd.RefusedError):  # Claude Code runs a member of this name
                    await inboxd.aack(*answers, roots=settings.roots, state_dir=settings.state_dir)

    def _require_server(self) -> None:
        if not self._directory.bucket:
            raise inboxd.Hold(
                self._directory.faults.get("server", "the bridge is connecting"), unseen=True
            )

    async def _carry(self, address: Address, host: str, entries: list[dict[str, Any]]) -> None:
        directory = self._directory
        for sender in filter(None, {return_address_of(each, address.team) for each in entries}):
            if directory.home_of(sender) != directory.host:
                await self._make_answerable(sender)
        await self._transit.send(address, host, entries)

    async def _make_answerable(self, sender: Address) -> None:
        """Announce a new sender if one of our globs covers it, and note any other as a caller."""
        directory = self._directory
        if (
            (known := directory.memory.teams.get(sender.team))
            and not directory.home_of(sender)
            and sender not in directory.visitors.addresses
            and is_our_name(sender.member)
            and directory.view.announcement.covers(*sender)
        ):
            with suppress(inboxd.InboxdError):
                inbox = Inbox(known.root, sender.team, sender.member)
                await in_thread(partial(self._make_inbox, inbox))
            await directory.refresh()
        if directory.home_of(sender) != directory.host:
            await directory.note_caller(sender)

    def _make_inbox(self, inbox: Inbox) -> None:
        for team in self._rosters.read(literally(inbox.team)):
            if (team.root, team.team) == (inbox.root, inbox.team):
                self._rosters.make_inbox(team, inbox.member)


def _check(entry: dict[str, Any], host: str, max_text_bytes: int) -> None:
    if len(via_of(entry)) > _MOST_MOVES:
        raise inboxd.Reject(f"it has been passed on {_MOST_MOVES} times, and found no home")
    try:
        require_within_limit(entry, max_text_bytes)
    except inboxd.RefusedError as error:
        raise inboxd.Reject(f"{host} would refuse it: {error}") from None
