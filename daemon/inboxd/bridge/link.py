"""The connection to NATS: logging in, TLS, and keeping within what a slow link can carry."""

import errno
import logging
import os
import ssl
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

import anyio
from nats import errors
from nats.aio.client import Client
from nats.js import JetStreamContext
from nats.js.errors import APIError

from inboxd import RefusedError, UsageError
from inboxd.bridge import probing
from inboxd.bridge.config import HOW_TO_PROTECT, BridgeConfig
from inboxd.runtime import log
from inboxd.runtime.network import server_of
from inboxd.runtime.threads import in_abandonable_thread, task_group
from inboxd.values.text import one_line

FAILURES = (errors.Error, OSError)  # what a call to the server may raise, time-outs included
PATIENCE = 5.0  # seconds to wait for the server's answer, on a link that has not proved slow
LEAST_MESSAGE = 1024  # bytes; a server that takes less cannot be used
# Every answer from the server queues behind the data on the link, so we keep little data there.
_MOST_MESSAGE, _SMALL_MESSAGE, _LARGE_AT_ONCE = 32 << 10, 2 << 10, 4
_MOST_PATIENCE, _SLOW_FOR = 80.0, 300.0
_PING_EVERY = 5
_TOO_LARGE = 10054  # JetStream's error code for a message over the stream's max_msg_size
_SYSTEM_AUTHORITIES = "/etc/ssl/cert.pem"

# The way that nats-py begins TLS makes asyncio warn on stderr when such a connection ends.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received()" not in str(record.msg))


def subject_of(host: str) -> str:
    return f"inboxd.mail.{host}"


def cause_of(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "it does not answer"
    words = error.description if isinstance(error, APIError) else getattr(error, "strerror", None)
    cause = one_line(
        words or str(error).removeprefix("nats: ").strip("'") or type(error).__name__, 200
    )
    if sys.platform == "darwin" and getattr(error, "errno", None) == errno.EHOSTUNREACH:
        cause += "; macOS may be keeping Python from the local network (Privacy & Security)"
    return cause


def _has_authorities() -> bool:
    """python.org's Python for macOS has none, until its `Install Certificates.command` is run."""
    paths = ssl.get_default_verify_paths()
    return bool(paths.cafile or (paths.capath and os.listdir(paths.capath)))


def _tls_context(config: BridgeConfig) -> ssl.SSLContext | None:
    """With a context, nats-py insists on TLS for every server, before it sends the login."""
    if config.hub_certificate:  # only that hub has it, so the name that we know it by is no matter
        pinned = ssl.create_default_context(cadata=config.hub_certificate)
        pinned.check_hostname = False
        return pinned
    is_wanted = config.tls_ca or config.tls_cert or any(u.startswith("tls:") for u in config.url)
    if not (is_wanted or config.needs_protection):
        for server in config.far_servers:
            cause = f"mail to {server} may go as plain text; write tls:// to insist on TLS"
            log.warning("bridge_unencrypted", cause=cause)
        return None
    try:
        context = ssl.create_default_context(cafile=config.tls_ca)
        if config.tls_ca:
            # Python 3.13 would refuse an authority with no key usage, as `openssl req` makes it.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        elif not _has_authorities() and os.path.isfile(_SYSTEM_AUTHORITIES):
            context.load_verify_locations(_SYSTEM_AUTHORITIES)
        if config.tls_cert:
            context.load_cert_chain(config.tls_cert, config.tls_key, password="")
    except OSError as error:
        raise UsageError(f"the bridge's TLS files cannot be used: {cause_of(error)}") from None
    return context


def _servers_and_login(config: BridgeConfig) -> dict[str, Any]:
    """The login is passed apart from the URLs, since nats-py would not undo its %-encoding."""
    urls = list(map(urlsplit, config.url))
    given: dict[str, Any] = {"servers": [f"{u.scheme}://{server_of(u.geturl())}" for u in urls]}
    for url in urls:
        if url.username and url.password is None:
            return given | {"token": unquote(url.username)}
        if url.username:
            return given | {"user": unquote(url.username), "password": unquote(url.password or "")}
    return given


class Link:
    """The connection. It calls `on_loss` with the cause whenever the server cannot be used."""

    def __init__(self, config: BridgeConfig, on_loss: Callable[[str], None]) -> None:
        self.client, self.config = Client(), config
        self._on_loss, self._tls = on_loss, _tls_context(config)
        self._refusal: str | None = None
        self._connecting: anyio.CancelScope | None = None
        self._shakes_hands_first = False
        self._is_checked = False  # this connection's server has been found protected
        self._patience, self._slowed_at = PATIENCE, 0.0
        self._most_bytes, self._largest_sent = _MOST_MESSAGE, 0
        self._large = anyio.Semaphore(_LARGE_AT_ONCE)
        self._publishing: set[anyio.CancelScope] = set()

    @property
    def patience(self) -> float:
        return self._patience if time.monotonic() < self._slowed_at + _SLOW_FOR else PATIENCE

    def note_failure(self, error: BaseException) -> None:
        """A time-out may mean that the link is slow, so for a while we wait twice as long."""
        if isinstance(error, TimeoutError) and time.monotonic() > self._slowed_at + self.patience:
            self._patience = min(self.patience * 2, _MOST_PATIENCE)
            self._slowed_at = time.monotonic()
            self.client.options["max_outstanding_pings"] = self._most_pings

    @property
    def _most_pings(self) -> int:
        """So many that a call times out, which makes us more patient, before the pings do."""
        return int(self.patience // _PING_EVERY) + 2

    @property
    def jetstream(self) -> JetStreamContext:
        return self.client.jetstream(timeout=self.patience, domain=self.config.domain)

    @property
    def most_bytes(self) -> int:
        """The size of the largest message that we send."""
        return min(self._most_bytes, self.client.max_payload)

    def keep_under(self, size: int) -> None:
        self._most_bytes = max(LEAST_MESSAGE, min(self._most_bytes, size))

    async def publish(self, host: str, data: bytes) -> int:
        """Returns the message's number in the stream.

        We do not have the server drop repeats by Nats-Msg-Id. When nats-server 2.9 drops one and a
        replica then restarts, the replicas number their messages differently, and acknowledging
        one message deletes another.
        """
        async with self._large if len(data) > _SMALL_MESSAGE else nullcontext():
            self._largest_sent = max(self._largest_sent, len(data))
            try:
                with anyio.CancelScope() as waiting:
                    self._publishing.add(waiting)
                    if self._is_usable:  # else nats-py would send it later, out of turn
                        return (await self.jetstream.publish(subject_of(host), data)).seq
            except FAILURES as error:
                self.note_failure(error)
                if isinstance(error, APIError) and error.err_code == _TOO_LARGE:
                    self.keep_under(len(data) // 2)
                raise
            finally:
                self._publishing.remove(waiting)
        raise ConnectionError("the connection was lost")

    @property
    def _is_usable(self) -> bool:
        return self.client.is_connected and (self._is_checked or not self.config.needs_protection)

    def says(self, words: str) -> str:
        return f"the NATS server at {self.config.servers} {words}"

    def away(self, cause: str) -> str:
        return self.says(f"is away: {cause}")

    async def connect(self) -> None:
        """Waits for as long as the server is away. Raises RefusedError if it will not have us."""
        while self.client.is_reconnecting:
            await anyio.sleep(0.05)
        self._refusal = None
        if not self.client.is_connected:
            await self._connect_afresh()
        if self.config.needs_protection and not self._is_checked:
            await self._check_connection()

    async def _refuse_unprotected(self, urls: Sequence[str]) -> dict[str, OSError]:
        """Raises RefusedError if a server lacks TLS or a login. Returns those that did not say."""
        lacks: dict[str, str | None] = {}
        silent: dict[str, OSError] = {}

        async def probe(url: str) -> None:
            ask = partial(probing.missing_protection, url, self._shakes_hands_first, self.patience)
            try:
                lacks[url] = await in_abandonable_thread(ask)
            except OSError as error:
                silent[url] = error

        async with task_group() as group:
            for url in urls:
                group.start_soon(probe, url)
        if url := next(filter(lacks.get, urls), ""):
            raise RefusedError(
                f"the NATS server at {server_of(url)} {lacks[url]}; {HOW_TO_PROTECT}"
            )
        return silent

    async def _check_connection(self) -> None:
        """nats-py may have gone on to a server that was away, was restarted or is the cluster's."""
        if not (url := self.client.connected_url):
            raise ConnectionError("the connection was lost")
        self._is_checked = True  # a loss in the meantime sets this back
        try:
            for error in (await self._refuse_unprotected([url.geturl()])).values():
                raise error
            if not self._is_checked:
                raise ConnectionError("the connection was lost")
        except BaseException:
            self._is_checked = False
            raise

    def _forget_learnt_servers(self) -> None:
        """A server on this machine may name others of its cluster, which nobody has checked."""
        if not (self.config.far_servers or self.config.trusted_network or self.client.is_closed):
            named = set(map(server_of, self.config.url))
            pool = [each.geturl() for each in self.client.servers]
            if (kept := [url for url in pool if server_of(url) in named]) != pool:
                self.client.set_server_pool(kept)

    async def _connect_afresh(self) -> None:
        await self.close()
        self.client, self._is_checked, config = Client(), False, self.config
        if config.needs_protection:
            await self._refuse_unprotected(config.url)
        self._shakes_hands_first &= bool(self._tls)
        with anyio.CancelScope() as self._connecting:
            try:
                await self.client.connect(
                    **_servers_and_login(config), name="inboxd", tls=self._tls,
                    tls_handshake_first=self._shakes_hands_first,
                    user_credentials=config.credentials, nkeys_seed=config.nkey,
                    max_reconnect_attempts=-1, reconnect_time_wait=1, connect_timeout=4,
                    ping_interval=_PING_EVERY, max_outstanding_pings=self._most_pings,
                    error_cb=self._on_error, disconnected_cb=self._on_disconnect,
                )  # fmt: skip
            except FAILURES:
                raise
            except Exception:  # nkeys cannot parse the login file, and its error may quote it
                self._refusal = "cannot be given a login, since that file is not valid"
        self._connecting = None
        if self._refusal:
            raise RefusedError(self.says(self._refusal))

    async def _on_error(self, error: Exception) -> None:
        cause = cause_of(error)
        self._forget_learnt_servers()
        if self._tries_the_other_handshake(error):
            return
        if "authoriz" in cause.lower() or "authenticat" in cause.lower():
            self._refusal = f"refused the login: {cause}"
        elif isinstance(error, errors.SecureConnWantedError) and self.config.needs_protection:
            self._refusal = f"has no TLS; {HOW_TO_PROTECT}"
        elif isinstance(error, ssl.SSLCertVerificationError | errors.SecureConnWantedError):
            self._refusal = f"cannot be reached safely: {cause}; if it is a hub, join it again"
        elif "permissions violation" in cause.lower() or "exceeded" in cause.lower():
            self._refusal = f"refuses us: {cause}"
        elif self.client.is_connecting and (said := await self._why_it_hung_up(error)):
            self._refusal = f"refuses us: {said}"
        else:
            if not self.client.is_connected:
                self._on_loss(self.away(cause))
            return
        if self._connecting:
            self._connecting.cancel()
        else:
            self._on_loss(self.says(self._refusal))

    async def _why_it_hung_up(self, error: Exception) -> str | None:
        if not isinstance(
            error, ConnectionResetError | BrokenPipeError | ssl.SSLError | errors.Error
        ):
            return None
        ask = partial(
            probing.last_words, tls=self._tls, shakes_hands_first=self._shakes_hands_first
        )
        said = [await in_abandonable_thread(partial(ask, url)) for url in self.config.url]
        return said[0] if all(said) else None

    def _tries_the_other_handshake(self, error: Exception) -> bool:
        """A server with `handshake_first` takes our call and says nothing until TLS has begun."""
        if self._shakes_hands_first:
            is_wrong = isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER"
            is_wrong |= isinstance(error, TimeoutError | ConnectionAbortedError)
        else:
            # Either side may be the first to tire of waiting for the other.
            is_silent = isinstance(error, TimeoutError) or "empty response" in str(error)
            is_wrong = is_silent and self.client.is_connecting
        if is_wrong:
            self._shakes_hands_first = not self._shakes_hands_first
            self.client.options["tls_handshake_first"] = self._shakes_hands_first
            if not self._shakes_hands_first:
                self._on_loss(self.away("it does not answer"))
        return is_wrong

    async def _on_disconnect(self) -> None:
        error, self._is_checked = self.client.last_error, False
        self._forget_learnt_servers()
        for waiting in self._publishing:  # their answers will never come
            waiting.cancel()
        if self._refusal:
            return
        if type(error) is not errors.Error or not self.client.is_closed:
            self._on_loss(self.away("the connection was lost"))
            return
        # An account's own max_payload is not the one that the server gave when we connected.
        if "maximum payload" in str(error).lower() and self._largest_sent > LEAST_MESSAGE:
            self.keep_under(self._largest_sent // 2)
            self._largest_sent = 0
        else:
            self._refusal = f"refuses us: {cause_of(error)}"
        self._on_loss(self.says(f"refuses us: {cause_of(error)}"))

    @property
    def refusal(self) -> RefusedError | None:
        """Why the server ended the last connection, if it did so on purpose."""
        return RefusedError(self.says(self._refusal)) if self._refusal else None

    async def close(self) -> None:
        with anyio.move_on_after(1, shield=True), suppress(*FAILURES):
            await self.client.close()
