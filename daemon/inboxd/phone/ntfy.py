"""Speaking to an ntfy server. No error of ours names the topic or the login."""

import base64
import json
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

import httpx2

from inboxd.phone.alerts import Alert
from inboxd.phone.pairing import Pairing
from inboxd.values.jsontext import decode_as
from inboxd.values.text import one_line

# All that we post has this tag, which the app shows as a picture. It comes back to us in the
# topic's stream, and the tag is how we know that the person did not type it.
_OURS = "incoming_envelope"
_PATIENCE, _SILENCE = 15.0, 100.0  # seconds; a stream has a keep-alive every 45
_CAUSES = {
    401: "it wants a login: write https://USER:PASSWORD@HOST, or https://:TOKEN@HOST",
    403: "it does not let us use the topic: write https://USER:PASSWORD@HOST, or grant access",
    429: "it takes no more from us for now (429)",
}

for _name in ("httpx2", "httpcore2"):  # they log each URL, and that has the topic
    logging.getLogger(_name).setLevel(logging.WARNING)


class NtfyError(Exception):
    pass


@dataclass
class Posting:
    """One line of a stream."""

    event: str
    id: str = ""
    time: int = 0
    topic: str = ""
    message: str = ""
    tags: list[str] = field(default_factory=list)

    @property
    def is_the_persons(self) -> bool:
        return self.event == "message" and _OURS not in self.tags


class Ntfy:
    """Its calls raise NtfyError."""

    def __init__(self, pairing: Pairing) -> None:
        self._server, self._topic = pairing.server, pairing.topic
        self.taps = f"{pairing.topic}-taps"  # a topic of their own, or each would ring the phone
        parts, self._login = urlsplit(pairing.url), {}
        if parts.username or parts.password:
            pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
            self._login = {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
        self.http = httpx2.AsyncClient(
            base_url=self._server, headers=self._login, timeout=_PATIENCE
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except httpx2.HTTPStatusError as error:
            status = error.response.status_code
            cause = _CAUSES.get(status, f"it answers with the status {status}")
            raise NtfyError(f"the ntfy server at {self._server} refuses us: {cause}") from None
        except httpx2.HTTPError as error:
            cause = one_line(str(error).replace(self._topic, "TOPIC"), 200) or "it does not answer"
            raise NtfyError(f"the ntfy server at {self._server} is away: {cause}") from None

    async def show(self, alert: Alert, *, is_silent: bool = False) -> None:
        """As JSON, in which no text can become a header, a button or markup."""
        tap = {"action": "http", "url": f"{self._server}/{self.taps}", "clear": True}
        tap |= {"headers": self._login} if self._login else {}
        keys = {
            "topic": self._topic, "sequence_id": alert.id, "tags": [_OURS],
            "title": one_line(alert.title, 200), "message": alert.text.strip() or "(no text)",
            "priority": 2 if is_silent else 4 if alert.is_pressing else 3,
            "actions": [tap | {"label": label, "body": body} for label, body in alert.buttons],
        }  # fmt: skip
        with self._explained():
            content = json.dumps(keys, ensure_ascii=False).encode(errors="replace")
            (await self.http.post("/", content=content)).raise_for_status()

    async def take_off(self, alert_id: str) -> None:
        with self._explained():
            answer = await self.http.delete(f"/{self._topic}/{alert_id}")
            if answer.status_code not in (404, 405):  # an older server cannot do this
                answer.raise_for_status()

    @asynccontextmanager
    async def postings(self, since: int) -> AsyncIterator[AsyncIterator[Posting]]:
        """By time, since for an id that it has forgotten the server sends all that it has.

        A posting may come twice.
        """

        async def in_order(answer: httpx2.Response, typed: list[Posting]) -> AsyncIterator[Posting]:
            async for each in _postings_in(answer):
                while each in typed[1:]:
                    yield typed.pop(0)
                yield each
            raise httpx2.ReadError("it has ended the stream")

        path, timeout = f"/{self._topic},{self.taps}/json", httpx2.Timeout(_PATIENCE, read=_SILENCE)
        with self._explained():
            terms = {"since": since or "all"}
            # The server shuffles the stored postings of one second, if it is asked for two topics.
            stored = await self.http.get(f"/{self._topic}/json", params=terms | {"poll": 1})
            typed = [each async for each in _postings_in(stored) if each.is_the_persons]
            async with self.http.stream("GET", path, params=terms, timeout=timeout) as answer:
                yield in_order(answer.raise_for_status(), typed)


async def _postings_in(answer: httpx2.Response) -> AsyncIterator[Posting]:
    pending = ""
    async for text in answer.raise_for_status().aiter_text():
        # Only a newline ends a line here, and not every character that Unicode says does.
        *whole, pending = (pending + text).split("\n")
        for line in whole:
            with suppress(ValueError):
                yield decode_as(Posting, line.encode())
