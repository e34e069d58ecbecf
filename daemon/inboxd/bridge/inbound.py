"""Mail for the members that live here: from JetStream into their inboxes, once and in order."""

import os
import time
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import anyio
from nats.aio.msg import Msg
from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

import inboxd
from inboxd import Settings
from inboxd.bridge import envelope
from inboxd.bridge.directory import Directory
from inboxd.bridge.envelope import Label, Unfinished
from inboxd.bridge.link import FAILURES, PATIENCE, STREAM, subject_of
from inboxd.runtime import disk, log
from inboxd.runtime.threads import in_thread

_BATCH = 64
# We wait this long before acknowledging, so that the mail's recipient gets the processor first.
_RECIPIENT_FIRST = 0.005
_FIRST_RETRY, _LONGEST_RETRY = 1.0, 30.0
_MOST_SET_ASIDE = 200


class _Incoming(NamedTuple):
    """A whole entry, with the NATS messages to acknowledge once it is in its inbox."""

    address: str
    entry: dict[str, Any]
    messages: list[Msg]


class Inbound:
    """Fetches this host's mail from the stream, and acknowledges it once it is in its inbox.

    JetStream would resend a lost message behind newer ones, and so out of order. Whenever one may
    have been lost, we therefore make a new JetStream consumer, which starts from the oldest message
    in the stream. The Importer drops the repeats.
    """

    def __init__(self, directory: Directory, settings: Settings, importer: inboxd.Importer) -> None:
        self._directory, self._settings, self._importer = directory, settings, importer
        # Each inbox that cannot be written, with the cause. All its mail stays in the stream, to
        # keep its order, until the next consumer tries again.
        self._stuck: dict[str, str] = {}
        self._unfinished = Unfinished()
        self._retry_at, self._retry_after = 0.0, _FIRST_RETRY

    async def run(self, js: JetStreamContext) -> None:
        while True:
            subscription = await self._fresh_consumer(js)
            try:
                await self._consume(js, subscription)
            finally:
                with anyio.move_on_after(1, shield=True), suppress(*FAILURES):
                    await subscription.unsubscribe()

    async def _fresh_consumer(self, js: JetStreamContext) -> JetStreamContext.PullSubscription:
        host = self._directory.host
        with suppress(NotFoundError):
            await js.delete_consumer(STREAM, host)
        config = api.ConsumerConfig(
            name=host, durable_name=host, filter_subject=subject_of(host), max_ack_pending=-1,
            ack_policy=api.AckPolicy.EXPLICIT, ack_wait=86400, inactive_threshold=3600,
        )  # fmt: skip
        await js.add_consumer(STREAM, config)
        self._stuck, self._unfinished = {}, Unfinished()
        return await js.pull_subscribe_bind(host, STREAM)

    async def _consume(self, js: JetStreamContext, pull: JetStreamContext.PullSubscription) -> None:
        """Returns when the consumer must be made afresh."""
        count = waiting = 0
        while waiting or not self._stuck or time.monotonic() < self._retry_at:
            try:
                # A fetch waits until it has all that it asked for, so we ask only for what waits.
                wanted = min(waiting, _BATCH) or 1
                messages = await pull.fetch(wanted, _FIRST_RETRY if self._stuck else PATIENCE)
            except TimeoutError:
                if not self._agrees_with(await pull.consumer_info(), count):
                    return
                if abandoned := self._unfinished.abandoned():
                    log.info("slices_dropped", count=len(abandoned))
                    await _acknowledge(abandoned)
                messages, waiting = [], 0
            for message in messages:
                count, facts = count + 1, message.metadata
                if facts.sequence.consumer != count or facts.num_delivered > 1:
                    return
                waiting = facts.num_pending
            incoming = [each for m in messages if (each := await self._open(js, m))]
            written = await self._deliver(incoming)
            if written and not waiting:
                await anyio.sleep(_RECIPIENT_FIRST)
            await _acknowledge(written)
            if not waiting:
                self._directory.report("inboxes", "; ".join(self._stuck.values()) or None)
                self._retry_after = self._retry_after if self._stuck else _FIRST_RETRY
            elif self._stuck and time.monotonic() > self._retry_at + _LONGEST_RETRY:
                return  # retry the stuck inboxes, even if other mail never pauses

    def _agrees_with(self, info: api.ConsumerInfo, count: int) -> bool:
        """Whether we have had all that the server has sent, and it has had our acknowledgements."""
        has_acks = self._stuck or (info.num_ack_pending or 0) <= len(self._unfinished)
        return bool(has_acks and info.delivered and info.delivered.consumer_seq == count)

    async def _open(self, js: JetStreamContext, message: Msg) -> _Incoming | None:
        """The entry that `message` completes. None if slices are missing, or it is set aside."""
        messages, data, limits = [message], message.data, self._settings.limits
        try:
            label, body = envelope.unpack(data)
            if label.size > limits.max_inbox_bytes:
                raise ValueError("it is larger than max_inbox_bytes")
            await self._require_ours(label)
            if len(body) < label.size:
                if not (slices := self._unfinished.add(label, len(body), message)):
                    return None
                messages, whole = slices.messages, bytearray()
                for start, number in slices.chain(label.size) or ():
                    stored = await js.get_msg(STREAM, number)
                    whole[start:] = envelope.unpack(stored.data or b"")[1]
                data = body = bytes(whole)
            self._importer.check(entry := envelope.entry_in(label, body))
        except ValueError as error:
            number = message.metadata.sequence.stream
            await in_thread(partial(self._set_aside, number, data, str(error)))
            await _acknowledge(messages)
            return None
        return _Incoming(f"{label.member}@{label.team}", entry, messages)

    async def _require_ours(self, label: Label) -> None:
        """Raises ValueError unless the mail is for a member that this machine announced."""

        def is_ours() -> bool:
            ours = self._directory.view.announcement
            if not (team := ours.teams.get(label.team)):
                return ours.covers(label.member, label.team)  # the team was deleted here
            known = self._directory.memory.teams.get(label.team)
            # Mail may have been on its way when the member moved to another machine. We accept it,
            # and `outbound` passes it on.
            has_moved = known and label.member in known.former and label.member in known.guests
            return bool(has_moved) or label.member in team.members

        await self._directory.catch_up_with(label.host, label.version)
        if label.team not in self._directory.view.announcement.teams or not is_ours():
            await self._directory.refresh()
        if not is_ours():
            raise ValueError("it is for a member that this machine did not announce")

    async def _deliver(self, incoming: list[_Incoming]) -> list[Msg]:
        """Returns the messages that are now in their inboxes."""
        written: list[Msg] = []
        by_inbox: dict[str, list[_Incoming]] = {}
        for each in incoming:
            by_inbox.setdefault(each.address, []).append(each)
        for address, theirs in by_inbox.items():
            if address in self._stuck:
                continue
            try:
                await in_thread(
                    partial(self._importer.add, address, [each.entry for each in theirs])
                )
            except inboxd.InboxdError as error:
                if not self._stuck:
                    self._retry_at = time.monotonic() + self._retry_after
                    self._retry_after = min(self._retry_after * 2, _LONGEST_RETRY)
                self._stuck[address] = f"mail for {address} waits in the stream: {error}"
            else:
                written += (message for each in theirs for message in each.messages)
        return written

    def _set_aside(self, number: int, data: bytes, cause: str) -> None:
        folder = f"{self._settings.state_dir}/set-aside"
        path = f"{folder}/{time.strftime('%Y%m%dT%H%M%S')}-{number}"
        with suppress(inboxd.FileError, OSError):  # a full disk must not stop the other mail
            disk.save_private(path, data)
            for name in sorted(os.listdir(folder))[:-_MOST_SET_ASIDE]:
                os.unlink(f"{folder}/{name}")
        log.warning("set_aside", file=path, cause=cause)


async def _acknowledge(messages: list[Msg]) -> None:
    for message in messages:
        await message.ack()
