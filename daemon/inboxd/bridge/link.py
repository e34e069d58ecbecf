"""The connection to NATS, and the stream and the bucket that all the bridges share."""

import ipaddress
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import anyio
from nats import errors
from nats.aio.client import Client
from nats.js import JetStreamContext, api
from nats.js.errors import APIError, NotFoundError, ServiceUnavailableError
from nats.js.kv import KeyValue

from inboxd import RefusedError, UsageError
from inboxd.runtime import log
from inboxd.values.bridge_options import BridgeConfig
from inboxd.values.text import one_line

STREAM, BUCKET = "INBOXD", "inboxd-hosts"
FAILURES = (errors.Error, OSError)  # what a call to the server may raise, time-outs included
PATIENCE = 5.0  # seconds to wait for the server's answer
FORGET_AFTER = 30 * 86400.0  # a host that has been silent for so long is forgotten
# Only so many messages may wait for one host, or a host that never wakes would fill the stream.
_MOST_FOR_A_HOST = 100_000
_LEAST_PAYLOAD = 16_000
_NO_LEADER_YET = 10008  # JetStream's error code while a cluster elects its leader


def subject_of(host: str) -> str:
    return f"inboxd.mail.{host}"


def cause_of(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "it does not answer"
    words = error.description if isinstance(error, APIError) else getattr(error, "strerror", None)
    return one_line(words or str(error).removeprefix("nats: ") or type(error).__name__, 200)


def _is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


def _tls_context(config: BridgeConfig) -> ssl.SSLContext | None:
    if not (config.tls_ca or config.tls_cert or any(u.startswith("tls:") for u in config.url)):
        for host in {urlsplit(each).hostname for each in config.url}:
            if not _is_loopback(host):
                cause = f"mail to {host} may go as plain text; write tls:// to insist on TLS"
                log.warning("bridge_unencrypted", cause=cause)
        return None
    try:
        context = ssl.create_default_context(cafile=config.tls_ca)
        if config.tls_cert:
            context.load_cert_chain(config.tls_cert, config.tls_key, password="")
    except OSError as error:
        raise UsageError(f"the bridge's TLS files cannot be used: {cause_of(error)}") from None
    return context


def _servers_and_login(config: BridgeConfig) -> dict[str, Any]:
    """The login is passed apart from the URLs, since nats-py would not undo its %-encoding."""
    urls = list(map(urlsplit, config.url))
    given: dict[str, Any] = {
        "servers": [f"{u.scheme}://{u.netloc.rpartition('@')[2]}" for u in urls]
    }
    for url in urls:
        if url.username and url.password is None:
            return given | {"token": unquote(url.username)}
        if url.username:
            return given | {"user": unquote(url.username), "password": unquote(url.password or "")}
    return given


class Link:
    """The connection. It calls `on_loss` with the cause whenever the server cannot be used."""

    def __init__(self, config: BridgeConfig, on_loss: Callable[[str], None]) -> None:
        self.client = Client()
        self._config, self._on_loss, self._tls = config, on_loss, _tls_context(config)
        self._refusal: str | None = None
        self._connecting: anyio.CancelScope | None = None

    @property
    def jetstream(self) -> JetStreamContext:
        return self.client.jetstream(timeout=PATIENCE)

    def away(self, cause: str) -> str:
        return f"the NATS server at {self._config.servers} is away: {cause}"

    async def connect(self) -> None:
        """Waits for as long as the server is away. Raises RefusedError if login or TLS fails."""
        while self.client.is_reconnecting:
            await anyio.sleep(0.05)
        if self.client.is_connected:
            self._refusal = None
            return
        await self.close()
        self.client, self._refusal, config = Client(), None, self._config
        with anyio.CancelScope() as self._connecting:
            try:
                await self.client.connect(
                    **_servers_and_login(config), name="inboxd", tls=self._tls,
                    user_credentials=config.credentials, nkeys_seed=config.nkey,
                    max_reconnect_attempts=-1, reconnect_time_wait=1, ping_interval=5,
                    error_cb=self._on_error, disconnected_cb=self._on_disconnect,
                )  # fmt: skip
            except FAILURES:
                raise
            except Exception:  # nkeys cannot parse the login file, and its error may quote it
                self._refusal = "cannot be given a login, since that file is not valid"
        self._connecting = None
        if self._refusal:
            raise RefusedError(f"the NATS server at {config.servers} {self._refusal}")

    async def _on_error(self, error: Exception) -> None:
        cause = cause_of(error)
        if "authoriz" in cause.lower() or "authenticat" in cause.lower():
            self._refusal = f"refused the login: {cause}"
        elif isinstance(error, ssl.SSLCertVerificationError | errors.SecureConnWantedError):
            self._refusal = f"cannot be reached safely: {cause}"
        else:
            if "permissions violation" in cause.lower() or not self.client.is_connected:
                self._on_loss(self.away(cause))
            return
        if self._connecting:
            self._connecting.cancel()
        else:
            self._on_loss(f"the NATS server at {self._config.servers} {self._refusal}")

    async def _on_disconnect(self) -> None:
        if not self._refusal:
            self._on_loss(self.away("the connection was lost"))

    async def close(self) -> None:
        with anyio.move_on_after(1, shield=True), suppress(*FAILURES):
            await self.client.close()

    async def prepare(self) -> KeyValue:
        """Make the stream and the bucket if they are missing. Existing ones keep their limits."""
        js, replicas = self.jetstream, self._config.replicas
        if self.client.max_payload < _LEAST_PAYLOAD:
            raise RefusedError("the NATS server's max_payload must be at least 16 KB")
        try:
            try:
                stream = (await js.stream_info(STREAM)).config
            except NotFoundError:
                stream = (await js.add_stream(_stream_config(replicas))).config
            try:
                bucket = await js.key_value(BUCKET)
            except NotFoundError:
                bucket = await js.create_key_value(
                    bucket=BUCKET, ttl=FORGET_AFTER, replicas=replicas or 1
                )
            for each in (stream, (await js.stream_info(f"KV_{BUCKET}")).config) if replicas else ():
                if each.num_replicas != replicas:
                    await js.update_stream(each, num_replicas=replicas)
        except APIError as error:
            if error.err_code == _NO_LEADER_YET:
                raise
            cause = f"cannot keep inboxd's stream: {cause_of(error)}"
            if isinstance(error, ServiceUnavailableError) and not error.err_code:
                cause = "has no JetStream; start it with -js"
            raise RefusedError(f"the NATS server at {self._config.servers} {cause}") from None
        drops_for_a_host = (
            stream.max_msgs_per_subject or 0
        ) > 0 and not stream.discard_new_per_subject
        if stream.discard != "new" or stream.max_age or drops_for_a_host:
            raise RefusedError(
                f"the stream {STREAM} is set to drop old mail: set `discard` to new, for each"
                " subject too, and no `max_age`"
            )
        return bucket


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
