"""Mail for the members that live here: from JetStream into their inboxes, once and in order."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import anyio
from nats.aio.msg import Msg

import inboxd
from inboxd.bridge import envelope
from inboxd.bridge.directory import Directory
from inboxd.bridge.envelope import Label
from inboxd.bridge.fetching import Fetcher, OutOfStepError, fetcher
from inboxd.bridge.landing import Landing, Letter
from inboxd.bridge.link import FAILURES, PATIENCE, Link, subject_of
from inboxd.bridge.stream import STREAM
from inboxd.bridge.transit import Transit
from inboxd.runtime.threads import Bell, in_thread
from inboxd.values.address import NOBODY, Address

T = TypeVar("T")

# We wait this long before acknowledging, so that the mail's recipient gets the processor first.
_RECIPIENT_FIRST = 0.005
_FIRST_RETRY, _LONGEST_RETRY = 1.0, 30.0
_BETWEEN_CONFIRMATIONS = 0.25


class Inbound:
    """Fetches this host's mail from the stream, and acknowledges it once it is on disk here."""

    def __init__(
        self, directory: Directory, link: Link, landing: Landing, transit: Transit
    ) -> None:
        self._directory, self._link = directory, link
        self._landing, self._transit, self._turn = landing, transit, anyio.Lock(fast_acquire=True)
        # Each inbox that cannot be written, with the cause. All its mail stays in the stream, to
        # keep its order, until the next consumer tries again.
        self._stuck: dict[Address, str] = {}
        self._retry_at, self._retry_after = 0.0, _FIRST_RETRY
        self._confirmations: dict[str, list[str]] = {}  # the digests that each host is owed one for
        self._confirmation_due = Bell()

    async def _on_disk(self, work: Callable[[], T]) -> T:
        async with self._turn:
            return await in_thread(work)

    async def keep_putting_back(self) -> None:
        """This needs no server, so it runs for as long as the bridge does."""
        has_tried_the_rest = False
        while True:
            try:
                if not has_tried_the_rest:
                    await self._on_disk(self._landing.try_the_rest_again)
                    has_tried_the_rest = True
                await self._on_disk(self._landing.put_back)
                await self._on_disk(self._directory.visitors.keep_up)
                cause = None
            except inboxd.InboxdError as error:
                cause = f"what was set aside cannot be put back: {error}"
            self._directory.report("set-aside", cause)
            await anyio.sleep(1)

    async def keep_telling_senders(self) -> None:
        told: set[str] = set()
        while True:
            await anyio.sleep(1)
            if self._directory.bucket:
                with suppress(inboxd.InboxdError, inboxd.Hold):  # the rest is told at the next try
                    notices = await self._on_disk(partial(self._landing.notices, told))
                    for path, sender, host, entry in notices:
                        await self._transit.send(sender, host, [entry])
                        told.add(path)

    async def run(self, is_fetching: anyio.Event) -> None:
        """It sets the event once the server has let it fetch."""
        while True:
            self._stuck, self._transit.has_all_confirmations = {}, False
            with suppress(OutOfStepError):
                # What waits under our earlier names is older, so it goes first.
                for host in await self._under_earlier_names():
                    async with fetcher(self._link, host) as fetching:
                        is_fetching.set()
                        await self._drain(fetching)
                    await self._link.jetstream.delete_consumer(STREAM, host)
                async with fetcher(self._link, self._directory.host) as fetching:
                    is_fetching.set()
                    await self._consume(fetching)

    async def _under_earlier_names(self) -> list[str]:
        if not (ended := self._directory.memory.past.hosts):
            return []
        info = await self._link.jetstream.stream_info(STREAM, subject_of("*"))
        waiting = info.state.subjects or {}
        return [
            host for host in sorted(ended, key=ended.__getitem__) if subject_of(host) in waiting
        ]

    async def _drain(self, fetching: Fetcher) -> None:
        while True:
            if messages := await fetching.fetch(_FIRST_RETRY if fetching.waiting else 0.1):
                await self._take(messages, is_last=False)
            elif await fetching.is_idle(all_acknowledged=not self._stuck):
                return

    async def _consume(self, fetching: Fetcher) -> None:
        """Returns when the consumer must be made afresh."""
        look_back_at = time.monotonic() + PATIENCE
        while fetching.waiting or not self._stuck or time.monotonic() < self._retry_at:
            self._transit.has_all_confirmations = not fetching.waiting
            if not fetching.waiting:
                self._directory.report("inboxes", "; ".join(self._stuck.values()) or None)
                self._retry_after = self._retry_after if self._stuck else _FIRST_RETRY
            if messages := await fetching.fetch(_FIRST_RETRY if self._stuck else PATIENCE):
                await self._take(messages, is_last=not fetching.waiting)
            elif await fetching.is_idle(all_acknowledged=not self._stuck) and not self._stuck:
                await self._on_disk(self._landing.remove_old_slices)
            if self._stuck and time.monotonic() > self._retry_at + _LONGEST_RETRY:
                return  # retry the stuck inboxes, even if other mail never pauses
            if not self._stuck and time.monotonic() > look_back_at:
                look_back_at = time.monotonic() + PATIENCE
                if await self._under_earlier_names():  # a sender had not heard of the new name
                    return

    async def _take(self, messages: list[Msg], *, is_last: bool) -> None:
        done: list[Msg] = []
        by_inbox: dict[Address, list[tuple[Letter, Msg]]] = {}
        for message in messages:
            opened = await self._open(message)
            if isinstance(opened, Letter):
                by_inbox.setdefault(opened.label.address, []).append((opened, message))
            elif opened:
                done.append(message)
        for address, theirs in by_inbox.items():
            letters = [letter for letter, _ in theirs]
            if await self._tries(address, partial(self._landing.land, address, letters)):
                done += (message for _, message in theirs)
                for letter in letters:
                    self._owe_confirmation(letter.label)
        self._directory.visitors_changed.ring()
        if by_inbox and is_last:
            await anyio.sleep(_RECIPIENT_FIRST)
        for message in done:
            await message.ack()
        self._confirmation_due.ring()

    async def _open(self, message: Msg) -> Letter | bool:
        """The letter that `message` completes, or else whether we are done with the message."""
        if (digests := envelope.digests_in(message.data)) is not None:
            self._transit.note_confirmation(digests)
            return True
        label, landing = None, self._landing
        try:
            label, piece = envelope.unpack(message.data)
            if label.address in self._stuck:
                return False
            await self._catch_up(label)
            if len(piece) == label.size:
                return landing.open(label, piece) or True
            return await self._on_disk(partial(landing.open, label, piece)) or True
        except ValueError as error:
            address = label.address if label else NOBODY
            is_kept = await self._tries(
                address, partial(landing.set_aside, message.data, str(error))
            )
            if is_kept and label and label.start + len(piece) == label.size:
                self._owe_confirmation(label)
            return is_kept
        except inboxd.FileError as error:
            self._note_stuck(label.address if label else NOBODY, error)
            return False

    async def _catch_up(self, label: Label) -> None:
        """Mail may be quicker than the news of its sender, or of a member that is new here."""
        directory = self._directory
        await directory.catch_up_with(label.host, label.version)
        is_known = label.team in directory.view.announcement.teams
        if not label.start and not (is_known and self._landing.is_wanted(label.address)):
            await directory.refresh()

    async def _tries(self, address: Address, write: Callable[[], None]) -> bool:
        if address not in self._stuck:
            try:
                await self._on_disk(write)
            except inboxd.InboxdError as error:
                self._note_stuck(address, error)
        return address not in self._stuck

    def _note_stuck(self, address: Address, error: Exception) -> None:
        if not self._stuck:
            self._retry_at = time.monotonic() + self._retry_after
            self._retry_after = min(self._retry_after * 2, _LONGEST_RETRY)
        what = "a malformed message" if address == NOBODY else f"mail for {address}"
        self._stuck[address] = f"{what} waits in the stream: {error}"
        if "inboxes" not in self._directory.faults:
            self._directory.report("inboxes", self._stuck[address])

    def _owe_confirmation(self, label: Label) -> None:
        self._confirmations.setdefault(label.host, []).append(label.digest)

    async def keep_giving_confirmations(self) -> None:
        try:
            while True:
                await self._give_confirmations()
                await anyio.sleep(_BETWEEN_CONFIRMATIONS)
                if not self._confirmations:
                    await self._confirmation_due.wait()
        finally:
            if self._link.client.is_connected:
                with anyio.move_on_after(1, shield=True):
                    await self._give_confirmations()

    async def _give_confirmations(self) -> None:
        """One that is never given costs only a repeat, which we drop and give another for."""
        for host, owed in list(self._confirmations.items()):
            with suppress(*FAILURES):  # as when the stream is full
                count = len(owed)
                for confirmation in envelope.confirmations(owed[:count], self._link.most_bytes):
                    await self._link.publish(host, confirmation)
                del owed[:count]
                if not owed:
                    del self._confirmations[host]
