"""Fetching one host's messages from the stream, in order, and no faster than the link carries them.

nats-py's own fetch cannot be limited in bytes, and takes a refusal for a time-out.
"""

import json
import math
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream
from nats import errors
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import APIError, NotFoundError

from inboxd import RefusedError
from inboxd.bridge.link import FAILURES, Link, cause_of, subject_of
from inboxd.bridge.stream import STREAM, is_refusal

_MOST_MESSAGES = 64
_LEAST_BYTES, _MOST_BYTES = 48 << 10, 1 << 20  # for one fetch
_QUICK, _SLOW = 0.25, 1.0  # seconds; after such a fetch we ask for more bytes, or for fewer
_OVER_THE_STREAMS_LIMITS = (10121, 10153)  # error codes for max_ack_pending and inactive_threshold


class OutOfStepError(Exception):
    """A message may have been lost on its way to us."""


class Fetcher:
    """One JetStream consumer.

    JetStream would resend a lost message behind newer ones, and so out of order. Whenever one may
    have been lost, the caller must therefore make a new consumer, which starts from the oldest
    message in the stream. The Importer drops the repeats.
    """

    def __init__(
        self, link: Link, host: str, reply: str, arrivals: MemoryObjectReceiveStream[Msg]
    ) -> None:
        self._link, self._host, self._reply, self._arrivals = link, host, reply, arrivals
        self.waiting = 0  # how many more messages the server had for us, when it last said
        self._count, self._most_messages, self._most_bytes = 0, _MOST_MESSAGES, _LEAST_BYTES

    async def fetch(self, longest: float) -> list[Msg]:
        """Returns none if `longest` seconds bring none. Raises OutOfStepError."""
        began = time.monotonic()
        messages = []
        if (wanted := min(self.waiting, self._most_messages)) > 1:
            messages = await self._ask(wanted, longest, max_bytes=self._most_bytes, no_wait=True)
            took = time.monotonic() - began
            factor = 2 if took < _QUICK else 0.5 if took > _SLOW else 1
            self._most_bytes = int(min(max(self._most_bytes * factor, _LEAST_BYTES), _MOST_BYTES))
        # A stored message may be larger than our limit, so one is asked for without it.
        return messages or await self._ask(1, longest, expires=int(longest * 1e9))

    async def _ask(self, batch: int, longest: float, **terms: object) -> list[Msg]:
        domain, messages = self._link.config.domain, list[Msg]()
        prefix = f"$JS.{domain}.API" if domain else api.DEFAULT_PREFIX
        request = json.dumps({"batch": batch, **terms}).encode()
        subject = f"{prefix}.CONSUMER.MSG.NEXT.{STREAM}.{self._host}"
        await self._link.client.publish(subject, request, self._reply)
        with anyio.move_on_after(longest + 1):
            while len(messages) < batch:
                message = await self._arrivals.receive()
                if not message.reply:  # it is the server's word on why the fetch has ended
                    self._heed(message)
                    break
                self._count, facts = self._count + 1, message.metadata
                if facts.sequence.consumer != self._count or facts.num_delivered > 1:
                    raise OutOfStepError
                self.waiting = facts.num_pending
                messages.append(message)
        return messages

    def _heed(self, status: Msg) -> None:
        words = (status.headers or {}).get(api.Header.DESCRIPTION, "")
        if found := re.fullmatch(r"Exceeded MaxRequestBatch of (\d+)", words):
            self._most_messages = int(found[1])
        elif words.startswith("Exceeded") or words == "Consumer Deleted":
            raise errors.Error(f"it ended our fetch: {words}")

    async def is_idle(self, all_acknowledged: bool) -> bool:
        """After a fetch that brought nothing: whether the stream has nothing more for us.

        Raises OutOfStepError unless we have had all that the server has sent, and it has had our
        acknowledgements.
        """
        info = await self._link.jetstream.consumer_info(STREAM, self._host)
        if self._arrivals.statistics().current_buffer_used:  # the answer came behind a slow message
            return False
        if not info.delivered or info.delivered.consumer_seq != self._count:
            raise OutOfStepError
        if all_acknowledged and info.num_ack_pending:
            raise OutOfStepError
        self.waiting = 0
        return not info.num_pending


@asynccontextmanager
async def fetcher(link: Link, host: str) -> AsyncIterator[Fetcher]:
    """Replace the consumer of `host`'s mail. Raises RefusedError if the server allows none."""
    js = link.jetstream
    with suppress(NotFoundError):
        await js.delete_consumer(STREAM, host)
    config = api.ConsumerConfig(
        name=host, durable_name=host, filter_subject=subject_of(host),
        ack_policy=api.AckPolicy.EXPLICIT, ack_wait=86400,
    )  # fmt: skip
    try:
        try:
            made = await js.add_consumer(
                STREAM, config, max_ack_pending=-1, inactive_threshold=3600
            )
        except APIError as error:
            if error.err_code not in _OVER_THE_STREAMS_LIMITS:
                raise
            made = await js.add_consumer(STREAM, config)
    except APIError as error:
        if not is_refusal(error):
            raise
        raise RefusedError(link.says(f"will not let us fetch mail: {cause_of(error)}")) from None
    sender, arrivals = anyio.create_memory_object_stream[Msg](math.inf)

    async def on_message(message: Msg) -> None:
        with suppress(anyio.ClosedResourceError):
            sender.send_nowait(message)

    with sender, arrivals:
        subscription = await link.client.subscribe(link.client.new_inbox(), cb=on_message)
        try:
            found = Fetcher(link, host, subscription.subject, arrivals)
            found.waiting = made.num_pending or 0
            yield found
        finally:
            with anyio.move_on_after(1, shield=True), suppress(*FAILURES):
                await subscription.unsubscribe()
