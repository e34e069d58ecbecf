"""Publishing mail, and sending it again if the server loses it or its recipient moves.

A copy of each batch is kept in `in-transit/` until the other machine confirms it. Sending one again
to the same machine is safe, since it drops repeats. A member's new machine cannot know them.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import anyio
from nats.js import api
from nats.js.errors import NotFoundError

import inboxd
from inboxd.bridge import envelope, stream
from inboxd.bridge.directory import Directory
from inboxd.bridge.link import FAILURES, Link, cause_of, subject_of
from inboxd.mailbox import remotes
from inboxd.runtime import disk, log
from inboxd.runtime.threads import in_thread
from inboxd.values.address import Address
from inboxd.values.jsontext import decode_as
from inboxd.values.text import counted

_AUDIT_EVERY = 1.0
# We wait this long for a confirmation that may be on its way, before we send the mail again.
_AFTER_IT_WENT, _AFTER_A_MOVE = 5.0, 1.0
_OVERDUE_AFTER = 3600.0
# A receiver drops an unfinished entry after 600 s, so after this long a pause we resend it all.
_LONGEST_GAP = 300.0
_MOST_EARLY_CONFIRMATIONS = 10_000


class _Head(NamedTuple):
    """The first line of a kept batch's file."""

    address: Address
    host: str
    stream: str
    numbers: dict[str, int]
    sent_at: float


@dataclass(eq=False)
class _KeptBatch:
    """One batch for one member.

    Its file has a line of JSON, a line for each entry, and then one for each confirmation so far.
    """

    path: str
    address: Address
    host: str
    stream: str  # the identity of the stream that it is in
    numbers: dict[str, int]  # by digest, the last slice's number of each unconfirmed entry
    sent_at: float
    doubted_at: float | None = None  # on the monotonic clock

    def save(self, bodies: Iterable[bytes]) -> None:
        """It is not synced, since it is needed only if the server loses the mail as well."""
        head = json.dumps([self.address, self.host, self.stream, self.numbers, self.sent_at])
        disk.save_private(self.path, b"\n".join([head.encode(), *bodies]), is_synced=False)

    def save_confirmation(self, digests: Sequence[str]) -> None:
        """Without this, a restart would send again what has arrived."""
        with suppress(OSError), open(os.open(self.path, os.O_WRONLY | os.O_APPEND), "wb") as file:
            file.write(b"\n" + envelope.confirmation(digests))

    @classmethod
    def load(cls, path: str) -> "_KeptBatch | None":
        with suppress(OSError, ValueError), open(path, "rb") as file:
            address, host, identity, numbers, sent_at = decode_as(_Head, file.readline())
            arrived = {digest for line in file for digest in envelope.digests_in(line) or ()}
            numbers = {digest: n for digest, n in numbers.items() if digest not in arrived}
            return cls(path, address, host, identity, numbers, sent_at)
        log.warning("copy_damaged", file=path)
        return None

    def bodies(self) -> list[bytes]:
        """The entries that have no confirmation, less any that were removed or damaged on disk."""
        with suppress(FileNotFoundError):
            lines = Path(self.path).read_bytes().split(b"\n")[1:]
            return [
                each for each in lines if envelope.digest_of(self.address, each) in self.numbers
            ]
        return []


@dataclass
class _Published:
    """How much of a batch the server has stored, so that a retry can go on from there."""

    stream: str
    last_at: float  # on the wall clock, since the monotonic one stops while a laptop sleeps
    ends: dict[str, int] = field(default_factory=dict)  # by digest
    numbers: dict[str, int] = field(default_factory=dict)


class Transit:
    """It belongs to the event loop's thread."""

    def __init__(self, directory: Directory, link: Link, state_dir: str) -> None:
        self._directory, self._link = directory, link
        self._folder = f"{state_dir}/{remotes.IN_TRANSIT}"
        self.has_all_confirmations = False  # true while nothing waits for us on the server
        self._copies: dict[Address, dict[_KeptBatch, None]] = {}  # each member's, oldest first
        self._by_digest: dict[str, _KeptBatch] = {}
        self._early: dict[str, None] = {}  # confirmations that came while their batch was sent
        self._progress: dict[tuple[Address, str], _Published] = {}  # by member and host
        self._behind: set[Address] | None = None  # those with mail to send again; None if unknown
        self._last_name = 0

    def load(self) -> None:
        """This blocks, so call it from a thread before all else."""
        for copy in filter(None, map(_KeptBatch.load, remotes.files_in(self._folder))):
            self._add(copy)
            if not copy.numbers:
                self._remove(copy)

    def _add(self, copy: _KeptBatch) -> None:
        self._copies.setdefault(copy.address, {})[copy] = None
        self._by_digest |= dict.fromkeys(copy.numbers, copy)

    def _remove(self, copy: _KeptBatch) -> None:
        for digest in copy.numbers:
            if self._by_digest.get(digest) is copy:
                del self._by_digest[digest]
        copy.numbers = {}
        (theirs := self._copies.get(copy.address, {})).pop(copy, None)
        if not theirs:
            self._copies.pop(copy.address, None)
        with suppress(OSError):
            os.unlink(copy.path)

    def note_confirmation(self, digests: Iterable[str]) -> None:
        arrived: dict[_KeptBatch, list[str]] = {}
        for digest in digests:
            if copy := self._by_digest.pop(digest, None):
                copy.numbers.pop(digest, None)
                arrived.setdefault(copy, []).append(digest)
            else:
                self._early[digest] = None
                if len(self._early) > _MOST_EARLY_CONFIRMATIONS:
                    del self._early[next(iter(self._early))]
        for copy, theirs in arrived.items():
            if copy.numbers:
                copy.save_confirmation(theirs)
            else:
                self._remove(copy)

    async def send(self, address: Address, host: str, entries: Sequence[object]) -> None:
        """Returns when the server has the entries and we have a copy. Raises Hold otherwise."""
        with anyio.move_on_after(2 * _AFTER_IT_WENT):
            while self._must_wait(address, host) and self._directory.bucket:
                await anyio.sleep(0.05)
        if self._must_wait(address, host):
            raise inboxd.Hold(f"earlier mail for {address} must be sent again first", unseen=True)
        if mismatch := self._directory.mismatch_with(host):
            raise inboxd.Hold(mismatch, unseen=True)
        bodies = list(map(envelope.body_of, entries))
        try:
            sent = await self._publish(address, host, bodies)
            # An entry that is sent twice, as after a crash, keeps the copy that it has.
            numbers = {
                digest: number
                for digest, number in sent.numbers.items()
                if digest not in self._early and digest not in self._by_digest
            }
            if numbers:
                self._last_name = max(self._last_name + 1, time.time_ns())
                path = f"{self._folder}/{self._last_name}"
                copy = _KeptBatch(path, address, host, sent.stream, numbers, time.time())
                copy.save(bodies)
                self._add(copy)
            self._progress.pop((address, host), None)
        except FAILURES as error:
            raise inboxd.Hold(f"the NATS server has not taken it: {cause_of(error)}") from None
        except inboxd.FileError as error:
            raise inboxd.Hold(f"no copy of it can be kept: {error}") from None

    def _must_wait(self, address: Address, host: str) -> bool:
        """Whether new mail might overtake some that has to be sent again."""
        if not (theirs := self._copies.get(address)):
            return False
        oldest = next(iter(theirs))
        return self._behind is None or address in self._behind or oldest.host != host

    async def _publish(self, address: Address, host: str, bodies: Sequence[bytes]) -> _Published:
        """Publish one message at a time, so that none is stored ahead of one that is refused."""
        directory, link = self._directory, self._link
        version = await directory.announce()
        sent = self._progress.get((address, host))
        if not sent or sent.stream != directory.stream or _is_long_ago(sent.last_at):
            sent = self._progress[address, host] = _Published(directory.stream, time.time())
        digests = []
        for body in bodies:
            label = envelope.label_for(address, body, directory.host, version)
            digests.append(label.digest)
            while (start := sent.ends.get(label.digest, 0)) < len(body):
                data, end = envelope.pack(label, body, start, link.most_bytes)
                sent.numbers[label.digest] = await link.publish(host, data)
                sent.ends[label.digest] = 0 if start and _is_long_ago(sent.last_at) else end
                sent.last_at = time.time()
        return _Published(sent.stream, 0, numbers={each: sent.numbers[each] for each in digests})

    def begin_connection(self) -> None:
        self._behind = None

    async def keep_auditing(self) -> None:
        """Compare the copies with the stream, for as long as the connection lasts."""
        rewound = await self._rewound_hosts()
        while True:
            cause = None
            if self._copies:
                due = await self._due(rewound)
                self._behind = {copy.address for copy in due}
                cause, rewound = await self._send_again(due), set()
            else:
                self._behind, rewound = set(), set()
            self._directory.report("in-transit", cause or self._overdue())
            await anyio.sleep(_AUDIT_EVERY)

    def _all(self) -> list[_KeptBatch]:
        return [copy for theirs in self._copies.values() for copy in theirs]

    async def _rewound_hosts(self) -> set[str]:
        """The hosts whose last number is now another message's, as on a restored server."""
        newest: dict[str, tuple[int, str]] = {}
        for copy in self._all():
            if copy.stream == self._directory.stream:
                last = max((number, digest) for digest, number in copy.numbers.items())
                newest[copy.host] = max(newest.get(copy.host, last), last)
        rewound = set()
        for host, (number, digest) in newest.items():
            with suppress(NotFoundError):
                found = await self._link.jetstream.get_msg(stream.STREAM, number)
                if digest.encode() not in (found.data or b"").partition(b"\n")[0]:
                    rewound.add(host)
        return rewound

    async def _due(self, rewound: set[str]) -> list[_KeptBatch]:
        """The copies to send again now."""
        directory, copies = self._directory, self._all()  # so that all are older than `info`
        info = await self._link.jetstream.stream_info(stream.STREAM, subject_of("*"))
        stream.require_safe(info.config)
        identity = directory.stream = stream.identity_of(info)
        homes = {address: directory.home_of(address) for address in self._copies}
        # A machine that is running passes a moved member's mail on by itself.
        left = {copy.host for copy in copies if homes.get(copy.address) not in (None, copy.host)}
        silent = {host for host in left if not await stream.is_fetching(self._link, host)}
        due, now = [], time.monotonic()
        for copy in (each for each in copies if each.numbers):
            numbers = copy.numbers.values()
            has_moved = copy.host in silent and homes.get(copy.address) not in (None, copy.host)
            is_lost = copy.stream != identity or copy.host in rewound
            if is_lost or max(numbers) > info.state.last_seq:
                copy.stream = ""  # so that it stays due until it has been sent
                due.append(copy)
            elif has_moved or _has_left(info, copy.host, min(numbers)):
                # Its confirmation may be waiting for us, so the wait counts only while none is.
                copy.doubted_at = (copy.doubted_at or now) if self.has_all_confirmations else now
                if now > copy.doubted_at + (_AFTER_A_MOVE if has_moved else _AFTER_IT_WENT):
                    due.append(copy)
            else:
                copy.doubted_at = None
        return due

    async def _send_again(self, due: Sequence[_KeptBatch]) -> str | None:
        """Returns why some could not be sent."""
        failures: dict[Address, str] = {}
        sent = Counter[str]()
        for copy in (each for each in due if each.numbers and each.address not in failures):
            host = self._directory.home_of(copy.address) or copy.host
            if mismatch := self._directory.mismatch_with(host):
                failures[copy.address] = mismatch
                continue
            try:
                sent[host] += await self._send_copy(copy, host)
            except (*FAILURES, inboxd.FileError) as error:
                failures[copy.address] = (
                    f"mail for {copy.address} cannot be sent again: {cause_of(error)}"
                )
        self._behind = set(failures)
        for host, count in (+sent).items():
            log.warning("sent_again", host=host, count=count)
        return next(iter(failures.values()), None)

    async def _send_copy(self, copy: _KeptBatch, host: str) -> int:
        bodies = await in_thread(copy.bodies)
        sent = await self._publish(copy.address, host, bodies)
        self._progress.pop((copy.address, host), None)
        if lost := copy.numbers.keys() - sent.numbers.keys():
            cause = (
                f"{counted(len(lost), 'message')} for {copy.address} may be lost, since the server"
                f" no longer has that mail and the copy here is gone; see `inboxd log`"
            )
            log.error("mail_lost", cause=cause)
            self._directory.report(f"lost {copy.address}", cause)
            self.note_confirmation(lost)
        if copy.numbers:
            copy.numbers = {digest: sent.numbers[digest] for digest in copy.numbers}
            copy.host, copy.stream, copy.doubted_at = host, sent.stream, None
            copy.save(bodies)
        return len(bodies)

    def _overdue(self) -> str | None:
        old, counts = time.time() - _OVERDUE_AFTER, Counter[str]()
        for copy in self._all():
            counts[copy.host] += len(copy.numbers) * (copy.sent_at < old)
        return (
            "; ".join(
                f"the machine {host} has not fetched {counted(count, 'message')} for over an hour"
                for host, count in sorted((+counts).items())
            )
            or None
        )


def _is_long_ago(moment: float) -> bool:
    return abs(time.time() - moment) > _LONGEST_GAP


def _has_left(info: api.StreamInfo, host: str, number: int) -> bool:
    """Whether the message with this number is surely no longer in the stream."""
    return number < info.state.first_seq or subject_of(host) not in (info.state.subjects or {})
