"""An alert to a phone, chat, desktop or webhook, through Apprise.

The URL holds secrets, so neither it nor anything that Apprise says about it is passed on.
"""

import re
from functools import partial

import anyio
import anyio.to_thread

from inboxd.values.errors import UsageError, missing_extra
from inboxd.values.event import PLAIN, Event
from inboxd.values.outcome import DONE, Outcome
from inboxd.values.protocol import gist
from inboxd.values.text import one_line

_BODY_LENGTH = 500


class NotifyHandler:
    def __init__(self, url: str, timeout: float | None) -> None:
        try:
            import apprise
        except ImportError:
            raise missing_extra("notify", "notify") from None
        self._apprise, self._timeout = apprise.Apprise(), timeout
        if not self._apprise.add(url):
            hint = "; a webhook is json://HOST/PATH or jsons://" if re.match("https?:", url) else ""
            raise UsageError(f"Apprise does not understand the URL{hint}")

    async def __call__(self, event: Event) -> Outcome:
        with anyio.move_on_after(self._timeout):
            return await anyio.to_thread.run_sync(
                partial(self._send, event), abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
            )
        return Outcome("failed", f"timed out after {self._timeout:g} s")

    def _send(self, event: Event) -> Outcome:
        what = "Message" if event.type == PLAIN else event.type.replace("_", " ").capitalize()
        title = f"{what} from {one_line(event.sender, 60) or '?'} to {event.member}@{event.team}"
        body = f"{gist(event, _BODY_LENGTH)}\nid {event.id}".lstrip()
        try:
            sent = self._apprise.notify(body=body, title=one_line(title), body_format="text")
        except Exception as error:
            return Outcome("failed", f"Apprise raised {type(error).__name__}")
        return DONE if sent else Outcome("failed", "the service was unreachable or refused it")
