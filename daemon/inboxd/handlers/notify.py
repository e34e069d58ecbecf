"""An alert to a phone, chat, desktop or webhook, through Apprise.

The URL holds secrets, so neither it nor anything that Apprise says about it is passed on.
"""

import re
from functools import partial
from typing import Any

from inboxd.runtime.threads import in_abandonable_thread
from inboxd.values.errors import UsageError, missing_extra
from inboxd.values.event import PLAIN, QUIET, URGENT, Event, shown_sender
from inboxd.values.outcome import DONE, Job, Outcome
from inboxd.values.protocol import gist
from inboxd.values.text import one_line

_BODY_LENGTH = 500
_SHORTEST_BODY = 60


def _plugins(names: str) -> frozenset[str]:
    return frozenset(f"Notify{name}" for name in names.split())


# These read markup in what Apprise calls text, and take a backslash to mean that there is none.
_TAKE_ESCAPES = _plugins("Discord Fluxer Guilded Mattermost Notifiarr")
# These read markup in it too, but have no escape, or none that all their apps honour.
_READ_MARKUP = _plugins(
    "AWSWhatsApp Bale CallMeBot DBus Feishu GLib Gnome HomeAssistant HumHub Jira Lark Misskey"
    " NextcloudTalk Opsgenie PagerTree QQ Revolt Ryver ServerChan Stackfield Synology Threema VK"
    " Viber WeChat WeComBot WhatsApp XBMC"
)
# These get no markup from a text, but may ring somebody for an `@name` or an `@all` in it.
_READ_MENTIONS = _plugins("BlueSky DingTalk Flock Mastodon Matrix Slack Telegram Twitter Zoom")
_ZULIP = "NotifyZulip"
# What can begin markup in any dialect. An underscore inside a word does not.
_MARKUP = re.compile(
    r"[*`~\[\]<>\\]|(?<![^\W_])_|_(?![^\W_])|\|(?=\|)|(?<=\|)\||^#|&(?=#?\w+;)|:(?=[\w+-]+:)"
)
_TO_FULL_WIDTH = 0xFEE0  # from an ASCII sign to its look-alike


class NotifyHandler:
    def __init__(self, url: str) -> None:
        try:
            import apprise
        except ImportError:
            raise missing_extra("notify", "notify") from None
        services = apprise.Apprise()
        if not services.add(url):
            hint = "; a webhook is json://HOST/PATH or jsons://" if re.match("https?:", url) else ""
            raise UsageError(f"Apprise does not understand the URL{hint}")
        self._services = [(service, apprise.Apprise(service)) for service in services]

    async def __call__(self, job: Job) -> Outcome:
        if job.event.priority == QUIET:
            return DONE
        return await in_abandonable_thread(partial(self._send, job.event))

    def _send(self, event: Event) -> Outcome:
        what = "Message" if event.type == PLAIN else event.type.replace("_", " ").capitalize()
        what = f"Urgent {what.lower()}" if event.priority == URGENT else what
        title = f"{what} from {one_line(shown_sender(event), 60) or '?'} to {event.address}"
        try:
            # A list, so that a service that fails does not keep the alert from the others.
            results = [
                sender.notify(**_alert(service, one_line(title), event))
                for service, sender in self._services
            ]
        except Exception as error:  # its traceback, which `why` would show, may hold the URL
            return Outcome("failed", f"Apprise raised {type(error).__name__}")
        return (
            DONE if all(results) else Outcome("failed", "the service was unreachable or refused it")
        )


def _alert(service: Any, title: str, event: Event) -> dict[str, Any]:
    """Short enough that the service need not cut it, since it would not mark the cut."""
    last_line = f"\nid {event.id}"
    room = service.body_maxlen - len(last_line) - (0 if service.title_maxlen else len(title) + 2)
    body = (gist(event, max(_SHORTEST_BODY, min(_BODY_LENGTH, room))) + last_line).lstrip()
    kind = type(service).__name__
    if kind == _ZULIP:  # it has no escapes, and reads nothing in a topic or a block of code
        fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", body)))
        return {"title": title, "body": f"{fence}text\n{body}\n{fence}", "body_format": None}
    if kind in _TAKE_ESCAPES:
        title, body = (re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", each) for each in (title, body))
    elif kind in _READ_MARKUP or "format=markdown" in service.url():
        # Apprise's escapes leave out the title, and Google Chat, Slack and others ignore them.
        title, body = map(_with_look_alikes, (title, body))
    elif kind not in _READ_MENTIONS:
        return {"title": title, "body": body, "body_format": "text"}
    # An `@all` rings everybody, escaped or not. A zero-width space breaks the word.
    title, body = (each.replace("@", "@\u200b") for each in (title, body))
    body_format = None if kind in _TAKE_ESCAPES else "text"  # with none, Apprise adds no escapes
    return {"title": title, "body": body, "body_format": body_format}


def _with_look_alikes(text: str) -> str:
    return _MARKUP.sub(lambda sign: chr(ord(sign[0]) + _TO_FULL_WIDTH), text)
