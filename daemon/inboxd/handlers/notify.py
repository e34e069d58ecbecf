"""An alert to a phone, chat, desktop or webhook, through Apprise.

The URL holds secrets, so neither it nor anything that Apprise says about it is passed on.
"""

import re
from functools import partial

from inboxd.engine.threads import in_abandonable_thread
from inboxd.values.errors import UsageError, missing_extra
from inboxd.values.event import PLAIN, Event
from inboxd.values.outcome import DONE, Job, Outcome
from inboxd.values.protocol import gist
from inboxd.values.text import one_line

_BODY_LENGTH = 500


class NotifyHandler:
    def __init__(self, url: str) -> None:
        try:
            import apprise
        except ImportError:
            raise missing_extra("notify", "notify") from None
        self._apprise = apprise.Apprise()
        if not self._apprise.add(url):
            hint = "; a webhook is json://HOST/PATH or jsons://" if re.match("https?:", url) else ""
            raise UsageError(f"Apprise does not understand the URL{hint}")

    async def __call__(self, job: Job) -> Outcome:
        return await in_abandonable_thread(partial(self._send, job.event))

    def _send(self, event: Event) -> Outcome:
        what = "Message" if event.type == PLAIN else event.type.replace("_", " ").capitalize()
        title = f"{what} from {one_line(event.sender, 60) or '?'} to {event.member}@{event.team}"
        body = f"{gist(event, _BODY_LENGTH)}\nid {event.id}".lstrip()
        try:
            sent = self._apprise.notify(body=body, title=one_line(title), body_format="text")
        except Exception as error:  # its traceback, which `why` would show, may hold the URL
            return Outcome("failed", f"Apprise raised {type(error).__name__}")
        return DONE if sent else Outcome("failed", "the service was unreachable or refused it")
