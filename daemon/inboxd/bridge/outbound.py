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
from inboxd.mailbox import inbox as inbox_file
from inboxd.mailbox.remotes import SUBSCRIPTION
from inboxd.mailbox.sending import require_within_limits
from inboxd.mailbox.settings import Limits
from inboxd.runtime.threads import in_thread
from inboxd.values.address import NOBODY, Inbox, is_our_name, literally
from inboxd.values.event import inbox_of

_SLICE_BYTES = 256 << 10
_LONGEST_GAP = 300.0  # less than a receiver waits for the rest of an entry's slices


@dataclass
class _Taken:
    ids: set[str] = field(default_factory=set)
    last_at: float = 0


class Outbound:
    def __init__(self, directory: Directory, link: Link, limits: Limits) -> None:
        self._directory, self._link, self._limits = directory, link, limits
        self._has_tried = anyio.Event()
        # What the server took of a batch that it then refused, so that each try gets further.
        self._taken: dict[tuple[Inbox, str], _Taken] = {}

    def release(self) -> None:
        """The first try to connect has ended, so mail is now either sent or said to be held."""
        self._has_tried.set()

    async def run(self) -> None:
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
            raise inboxd.Hold(directory.problems.get("server", "the bridge is connecting"))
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
        """One at a time, so that none is stored ahead of one that was refused.

        They have no Nats-Msg-Id. When nats-server 2.9 drops a repeat and a replica then restarts,
        the replicas number their messages differently, and an acknowledgement deletes another.
        """
        taken = self._taken.setdefault((inbox, host), _Taken())
        for id_, data in messages:
            if id_ not in taken.ids:
                await self._link.jetstream.publish(subject_of(host), data)
                # By the wall clock, which goes on while a laptop sleeps.
                if taken.ids and abs(time.time() - taken.last_at) > _LONGEST_GAP:
                    del self._taken[inbox, host]
                    raise inboxd.Hold("it begins again after a long pause")
                taken.ids.add(id_)
                taken.last_at = time.time()
        del self._taken[inbox, host]

    async def _make_answerable(self, sender: Inbox) -> None:
        """A newcomer that a glob covers must be announced first, or the answer would not return."""
        view = self._directory.view
        listing = view.announcement.teams.get(sender.team)
        if (
            listing
            and sender.member not in listing.members
            and sender not in view.guests
            and is_our_name(sender.member)
            and view.announcement.covers(sender.member, sender.team)
        ):
            with suppress(inboxd.InboxdError):
                await in_thread(partial(inbox_file.create, sender, self._limits))
            await self._directory.refresh()


def _check(entry: dict[str, Any], host: str, max_text_bytes: int) -> None:
    try:
        require_within_limits(entry, Limits(max_text_bytes=max_text_bytes))
    except inboxd.RefusedError as error:
        raise inboxd.Reject(f"{host} would refuse it: {error}") from None
