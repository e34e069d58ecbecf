"""`/metrics` and `/healthz`. Counters follow the engine's notices, and gauges read the journal."""

import socket
import socketserver
import threading
import time
from collections import Counter as Tally
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, make_wsgi_app
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from inboxd.engine.shell import Engine
from inboxd.health.problems import BLOCKED, DEAD, problems
from inboxd.journal import Journal, reports
from inboxd.values import notices
from inboxd.values.address import EVERYONE, Scope
from inboxd.values.errors import ConfigError, JournalError
from inboxd.values.text import encodable

_OUTCOMES = {
    notices.Delivered: "delivered",
    notices.DeliveryFailed: "failed",
    notices.DeliveryDead: "dead",
}
# From a callback's milliseconds to an agent's long turn.
_BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300, 1800)


class _Quiet(WSGIRequestHandler):
    timeout = 10  # or a client that says nothing would keep its thread for ever

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingWSGIServer):
    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Quiet)

    def server_bind(self) -> None:
        """HTTPServer's own looks the host's name up, which can take half a minute on a Mac."""
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = str(self.server_address[0]), self.server_address[1]
        self.setup_environ()

    def handle_error(self, request: Any, client_address: Any) -> None:
        pass  # a client that hangs up is no news, and a traceback would break the log's format


class Metrics(Collector):
    def __init__(self, engine: Engine, is_healthy: Callable[[], bool]) -> None:
        self._engine, self._is_healthy = engine, is_healthy
        self._server: _Server | None = None
        # A connection of its own, so that a scrape holds up no step of the engine.
        self._journal = Journal.at(engine.core.settings.state_dir, notices.Notices())
        self._scraping = threading.Lock()
        self._registry = registry = CollectorRegistry()
        self._deliveries = Counter(
            "inboxd_deliveries", "Attempts, by how they ended.", ["subscription", "outcome"],
            registry=registry,
        )  # fmt: skip
        self._duration, self._delay = (
            Histogram(name, meaning, ["subscription"], buckets=_BUCKETS, registry=registry)
            for name, meaning in (
                ("inboxd_handler_duration_seconds", "How long each attempt took."),
                ("inboxd_delivery_delay_seconds", "From sending until the attempt that succeeded."),
            )
        )
        ProcessCollector(registry=registry)
        registry.register(self)
        engine.core.notices.subscribe(self._count)

    def _count(self, notice: notices.Notice) -> None:
        if isinstance(notice, notices.AboutAttempt) and (outcome := _OUTCOMES.get(type(notice))):
            self._deliveries.labels(notice.subscription, outcome).inc()
            if notice.duration is not None:
                self._duration.labels(notice.subscription).observe(notice.duration)
            if isinstance(notice, notices.Delivered):
                self._delay.labels(notice.subscription).observe(notice.delay)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        core = self._engine.core
        scope = Scope(core.settings.roots, (EVERYONE,))
        faults = 1  # if the journal cannot be read
        with self._scraping, suppress(JournalError):
            self._journal.open()
            overview = reports.overview(self._journal, scope)
            found = problems(core, overview, self._journal)
            faults = sum(each.kind not in (BLOCKED, DEAD) for each in found)
            unread = Tally[tuple[str, str]]()
            for inbox in reports.known_inboxes(self._journal, scope):
                count = overview.unread.get(inbox, (0, 0))[0]
                unread[encodable(inbox.team), encodable(inbox.member)] += count
            family = GaugeMetricFamily(
                "inboxd_unread_messages", "Unread mail in each inbox.", labels=["team", "member"]
            )
            for labels, count in unread.items():
                family.add_metric(labels, count)
            oldest = min((dated for _, dated in overview.unread.values()), default=time.time())
            age, dead = max(0, time.time() - oldest), sum(each.dead for each in overview.counts)
            yield family
            yield GaugeMetricFamily("inboxd_oldest_unread_seconds", "The age of the oldest.", age)
            yield GaugeMetricFamily("inboxd_dead_deliveries", "Those not retried or dropped.", dead)
        yield GaugeMetricFamily("inboxd_faults", "The errors that `status` shows.", faults)

    def _answer(self, environ: dict[str, Any], respond: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            for label in self._engine.core.labels:
                for outcome in _OUTCOMES.values():  # from 0, or `increase` would miss the first
                    self._deliveries.labels(label, outcome)
            answer: Iterable[bytes] = make_wsgi_app(self._registry)(environ, respond)
            return answer
        status = "404 Not Found"
        if environ["PATH_INFO"] == "/healthz":
            status = "200 OK" if self._is_healthy() else "503 Service Unavailable"
        respond(status, [("Content-Type", "text/plain")])
        return [status[4:].encode() + b"\n"]

    def serve_at(self, address: tuple[str, int] | None) -> None:
        """Serve at `address` from now on, or with None stop serving. Raises ConfigError."""
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None
        if address:
            try:
                self._server = server = _Server(*address)
            except (OSError, UnicodeError) as error:
                cause = getattr(error, "strerror", None) or error
                raise ConfigError(
                    f"metrics: cannot listen on {address[0]}:{address[1]}: {cause}"
                ) from None
            server.set_app(self._answer)
            threading.Thread(
                target=server.serve_forever, name="inboxd metrics", daemon=True
            ).start()
