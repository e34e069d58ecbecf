"""The stream and the bucket that all the bridges share: making them, and judging their settings."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from nats.js import JetStreamContext, api
from nats.js.errors import APIError, NotFoundError, ServiceUnavailableError
from nats.js.kv import KeyValue

from inboxd import RefusedError
from inboxd.bridge.link import FAILURES, LEAST_MESSAGE, PATIENCE, Link, cause_of, subject_of

STREAM, BUCKET = "INBOXD", "inboxd-hosts"
FORGET_AFTER = 30 * 86400.0  # a host that has been silent for so long is forgotten
# Only so many messages may wait for one host, or a host that never wakes would fill the stream.
_MOST_FOR_A_HOST = 100_000
# If the account requires a max_bytes, we ask for these, or for as much less as it can spare.
_STREAM_BYTES, _BUCKET_BYTES, _LEAST_BYTES = 256 << 20, 1 << 20, 32 << 10
# JetStream's error codes.
_NEEDS_MAX_BYTES, _NO_ROOM = 10113, (10002, 10005, 10047, 10122)
_PASSING = (10008, 10058)  # a cluster has no leader yet; another bridge has just made the stream


def is_refusal(error: BaseException) -> bool:
    """Whether the server has answered with a no, which trying again is unlikely to change."""
    return (
        isinstance(error, APIError)
        and not isinstance(error, NotFoundError)
        and error.err_code not in (None, *_PASSING)
    )


async def prepare(link: Link) -> tuple[KeyValue, str]:
    """Make what is missing, and return the bucket and `identity_of` the stream.

    Raises RefusedError if the server will not keep them, or the stream could lose mail.
    """
    js, replicas, domain = link.jetstream, link.config.replicas, link.config.domain
    if link.client.max_payload < LEAST_MESSAGE:
        raise RefusedError(link.says(f"needs a max_payload of at least {LEAST_MESSAGE} bytes"))
    try:
        try:
            bucket = await js.key_value(BUCKET)
        except NotFoundError:
            room = _room(await js.account_info())
            await _make(js, _bucket_config(replicas), min(_BUCKET_BYTES, room // 8))
            bucket = await js.key_value(BUCKET)
        try:
            info = await js.stream_info(STREAM)
        except NotFoundError:
            await _make(js, _stream_config(replicas), _STREAM_BYTES)
            info = await js.stream_info(STREAM)
        require_safe(info.config)
        for each in (
            (info.config, (await js.stream_info(f"KV_{BUCKET}")).config) if replicas else ()
        ):
            if each.num_replicas != replicas:
                await js.update_stream(each, num_replicas=replicas)
    except APIError as error:
        if error.err_code in _PASSING:
            raise
        cause = f"cannot keep inboxd's stream: {cause_of(error)}"
        if isinstance(error, ServiceUnavailableError) and not error.err_code:
            cause = (
                f"reaches no JetStream of the domain {domain}"
                if domain
                else "has no JetStream; start it with -js, or give a leaf node's hub as --domain"
            )
        raise RefusedError(link.says(cause)) from None
    for limit in (info.config.max_msg_size or 0, (info.config.max_bytes or 0) // 4):
        if limit > 0:
            link.keep_under(limit)
    return bucket, identity_of(info)


def identity_of(info: api.StreamInfo) -> str:
    """It differs for a stream that was made anew, in which the old numbers mean other messages."""
    return str(info.created)


def _room(account: api.AccountInfo) -> int:
    most = account.limits.max_storage
    return most if most > 0 else _STREAM_BYTES


async def _make(js: JetStreamContext, config: api.StreamConfig, size: int) -> api.StreamInfo:
    """Make a stream or a bucket. It gets a max_bytes only if the account requires one."""
    try:
        return await js.add_stream(config)
    except APIError as error:
        if error.err_code != _NEEDS_MAX_BYTES:
            raise
    while True:
        try:
            return await js.add_stream(config, max_bytes=size)
        except APIError as error:
            if error.err_code not in _NO_ROOM or (size := size // 2) < _LEAST_BYTES:
                raise


def _bucket_config(replicas: int | None) -> api.StreamConfig:
    """nats-py would insist on a duplicate window, and its own may be over the server's limit."""
    return api.StreamConfig(
        name=f"KV_{BUCKET}",
        subjects=[f"$KV.{BUCKET}.>"],
        discard=api.DiscardPolicy.NEW,
        max_age=FORGET_AFTER,
        max_msgs_per_subject=1,
        allow_rollup_hdrs=True,
        deny_delete=True,
        num_replicas=replicas or 1,
    )


def _stream_config(replicas: int | None) -> api.StreamConfig:
    return api.StreamConfig(
        name=STREAM,
        subjects=[subject_of("*")],
        retention=api.RetentionPolicy.WORK_QUEUE,
        discard=api.DiscardPolicy.NEW,
        max_msgs_per_subject=_MOST_FOR_A_HOST,
        discard_new_per_subject=True,
        num_replicas=replicas or 1,
    )


def require_safe(stream: api.StreamConfig) -> None:
    """Raises RefusedError if these settings would lose mail, or never let it through."""
    drops_for_a_host = stream.max_msgs_per_subject > 0 and not stream.discard_new_per_subject
    ours = {subject_of("*"), subject_of(">"), "inboxd.>", "inboxd.*.*", "inboxd.*.>"}
    if stream.sealed:
        fault = "is sealed, so it takes no mail: remove it"
    elif stream.retention != api.RetentionPolicy.WORK_QUEUE:
        harm = "drops a sleeping machine's mail"
        if stream.retention == api.RetentionPolicy.LIMITS:
            harm = "delivers old mail again"
        fault = f"has a `retention` that {harm}: make it anew, with workqueue"
    elif stream.discard != "new" or stream.max_age or drops_for_a_host:
        fault = (
            "is set to drop old mail: set `discard` to new, for each subject too, and no `max_age`"
        )
    elif not ours.intersection(stream.subjects or ()) or stream.subject_transform:
        fault = f"must take the subjects {subject_of('*')}, with no `subject_transform`"
    elif stream.no_ack:
        fault = "does not say when it has stored a message: turn `no_ack` off"
    elif any(0 < (each or 0) < LEAST_MESSAGE for each in (stream.max_msg_size, stream.max_bytes)):
        fault = f"needs a `max_msg_size` and a `max_bytes` of at least {LEAST_MESSAGE}"
    else:
        return
    raise RefusedError(f"the stream {STREAM} {fault}")


@asynccontextmanager
async def watching(bucket: KeyValue) -> AsyncIterator[Any]:
    watcher: Any = await bucket.watchall(inactive_threshold=PATIENCE)
    try:
        yield watcher
    finally:
        with anyio.move_on_after(1, shield=True), suppress(*FAILURES):
            await watcher.stop()


async def entries_in(bucket: KeyValue, patience: float) -> list[Any]:
    """All that the bucket holds now.

    nats-py marks the end with a None, but may do so while the entries are still on their way. We
    would then take a name that another machine holds. So we read until one says that it is last.
    """
    entries: list[Any] = []
    if (await bucket.status()).values:
        async with watching(bucket) as watcher:
            while not entries or entries[-1].delta:
                if entry := await watcher.updates(patience):
                    entries.append(entry)
    return entries


async def is_fetching(link: Link, host: str) -> bool:
    """Whether a bridge waits for `host`'s mail at this moment."""
    with suppress(NotFoundError):
        return bool((await link.jetstream.consumer_info(STREAM, host)).num_waiting)
    return False


async def keeps_fetching(link: Link, host: str) -> bool:
    """Whether a bridge goes on fetching `host`'s mail. A dead one's last fetch soon ends."""
    until = time.monotonic() + PATIENCE + 1
    # We ask twice, since there is a moment between one fetch and the next.
    while await is_fetching(link, host) or await is_fetching(link, host):
        if time.monotonic() > until:
            return True
        await anyio.sleep(0.3)
    return False
