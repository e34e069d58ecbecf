"""Mail for remote members: an ordinary consumer, whose handler publishes to JetStream."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio

import inboxd
from inboxd.bridge import envelope
from inboxd.bridge.directory import Directory
from inboxd.bridge.link import FAILURES, Link, cause_of, subject_of
from inboxd.runtime.remotes import SUBSCRIPTION
from inboxd.runtime.threads import in_thread
from inboxd.values.address import NOBODY, Inbox, is_our_name, literally
from inboxd.values.entry import require_within_limit
from inboxd.values.event import inbox_of

_SLICE_BYTES = 256 << 10
# A receiver drops an unfinished entry after 600 s, so after this long a pause we resend it all.
_LONGEST_GAP = 300.0


@dataclass
class _Published:
    """The messages of one batch that the server has stored so far."""

    ids: set[str] = field(default_factory=set)
    last_at: float = 0


class Outbound:
    def __init__(self, directory: Directory, link: Link) -> None:
        self._directory, self._link, self._rosters = directory, link, inboxd.Rosters()
        self._has_tried = anyio.Event()
        # By inbox and host. If the server refuses the rest of a batch, the retry goes on from here.
        self._published: dict[tuple[Inbox, str], _Published] = {}

    def note_tried(self) -> None:
        """Sending waits for the first try to connect, so that held mail has a cause to show."""
        self._has_tried.set()

    async def run(self) -> None:
        """Consume the guests' inboxes, with a new poller whenever the guests change."""
        while True:
            guests = self._directory.view.guests
            addresses = sorted({f"{literally(g.member)}@{literally(g.team)}" for g in guests})
            poller = inboxd.Poller()
            poller.on_message(
                addresses or str(NOBODY), name=SUBSCRIPTION, mark_read=True, batch=64,
                concurrency=16, attempts=100, rate_limit=0,
            )(partial(self._send, poller))  # fmt: skip
            async with poller.running(grace=1):
                while self._directory.view.guests.keys() == guests.keys():
                    await self._directory.guests_changed.wait()

    async def _send(self, poller: inboxd.Poller, events: list[inboxd.Event]) -> None:
        await self._has_tried.wait()
        directory, inbox = self._directory, inbox_of(events[0])
        if not directory.bucket:
            raise inboxd.Hold(directory.faults.get("server", "the bridge is connecting"))
        guest = directory.view.guests.get(inbox)
        if not guest or not (other := directory.memory.others.get(guest.host)):
            raise inboxd.Hold(f"no machine announces {inbox} now")
        entries = poller.export(events)
        for entry in entries:
            _check(entry, guest.host, other.max_text_bytes)
        for sender in {event.sender for event in events}:
            await self._make_answerable(inbox._replace(member=sender))
        try:
            address = inbox.team, guest.name, directory.host, await directory.announce()
            most = min(_SLICE_BYTES, self._link.client.max_payload)
            messages = (each for entry in entries for each in envelope.pack(entry, *address, most))
            await self._publish(inbox, guest.host, messages)
        except FAILURES as error:
            raise inboxd.Hold(f"the NATS server has not taken it: {cause_of(error)}") from None

    async def _publish(
        self, inbox: Inbox, host: str, messages: Iterable[tuple[str, bytes]]
    ) -> None:
        """Publish the messages one at a time, so that none is stored ahead of one that is refused.

        We do not have the server drop repeats by Nats-Msg-Id. When nats-server 2.9 drops one and a
        replica then restarts, the replicas number their messages differently, and acknowledging
        one message deletes another.
        """
        published = self._published.setdefault((inbox, host), _Published())
        for id_, data in messages:
            if id_ not in published.ids:
                await self._link.jetstream.publish(subject_of(host), data)
                # This uses the wall clock, since the monotonic one stops while a laptop sleeps.
                if published.ids and abs(time.time() - published.last_at) > _LONGEST_GAP:
                    del self._published[inbox, host]
                    raise inboxd.Hold("it begins again after a long pause")
                published.ids.add(id_)
                published.last_at = time.time()
        del self._published[inbox, host]

    async def _make_answerable(self, sender: Inbox) -> None:
        """Give an inbox to a new sender that one of our globs covers, so that it is announced.

        The other machine would otherwise not know where to send the answer.
        """
        view = self._directory.view
        team = view.announcement.teams.get(sender.team)
        if (
            team
            and sender.member not in team.members
            and sender not in view.guests
            and is_our_name(sender.member)
            and view.announcement.covers(sender.member, sender.team)
        ):
            with suppress(inboxd.InboxdError):
                await in_thread(partial(self._make_inbox, sender))
            await self._directory.refresh()

    def _make_inbox(self, inbox: Inbox) -> None:
        for team in self._rosters.read(literally(inbox.team)):
            if (team.root, team.team) == (inbox.root, inbox.team):
                self._rosters.make_inbox(team, inbox.member)


def _check(entry: dict[str, Any], host: str, max_text_bytes: int) -> None:
    try:
        require_within_limit(entry, max_text_bytes)
    except inboxd.RefusedError as error:
        raise inboxd.Reject(f"{host} would refuse it: {error}") from None
