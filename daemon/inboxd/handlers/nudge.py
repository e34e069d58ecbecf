"""A nudge as a handler: one fixed line, pasted into an agent's tmux pane when that is safe."""

import re
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from inboxd.handlers.tmux import Pane, TmuxError, Typist
from inboxd.mailbox.inbox import load
from inboxd.mailbox.settings import Limits
from inboxd.runtime.threads import in_thread
from inboxd.values.address import Inbox
from inboxd.values.errors import FileError, UsageError
from inboxd.values.event import QUIET, Event, inbox_of, make_event
from inboxd.values.outcome import DONE, Job, Outcome
from inboxd.values.steering import timing_of

REMINDERS = 3
REMIND_AFTER = 60.0
_LOOK_AGAIN = 0.3
_SHELL_SAFE = re.compile(r"\w[\w.-]*")

# Two subscriptions may name one pane, and must not type into it at once.
_typing: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


@dataclass
class _Nudge:
    covers: set[bytes]  # the mail that was unread then
    at: float
    reminders: int


class TmuxHandler:
    """A delivery stays pending until its mail is read, or the reminders are used up."""

    def __init__(
        self, pane: str, prompt: re.Pattern[str], env: Mapping[str, str], limits: Limits, once: bool
    ) -> None:
        if not shutil.which("tmux", path=env.get("PATH")):
            raise UsageError("tmux is not on the PATH")
        self._pane, self._limits = Pane(pane, env), limits
        self._typist = Typist(self._pane, prompt)
        with suppress(TmuxError, ValueError):  # now, before anybody splits its window
            self._pane.find()
        self._reminders = 0 if once else REMINDERS
        self._nudges: dict[Inbox, _Nudge] = {}

    async def __call__(self, job: Job) -> Outcome:
        if job.event.priority == QUIET:
            return DONE
        return await in_thread(partial(self._run, job.event))

    def _run(self, event: Event) -> Outcome:
        inbox = inbox_of(event)
        if not (_SHELL_SAFE.fullmatch(inbox.member) and _SHELL_SAFE.fullmatch(inbox.team)):
            return Outcome("rejected", "the inbox's address is not safe to type into a shell")
        try:
            return self._nudge_if_due(inbox, event)
        except FileError:
            return Outcome("held", "waiting until the inbox can be read", after=_LOOK_AGAIN)
        except TmuxError as error:
            return Outcome("held", f"tmux pane {self._pane.target}: {error}", after=1, fault=True)

    def _unread(self, inbox: Inbox, event: Event) -> tuple[bytes | None, set[bytes]]:
        """The event's fingerprint if it is still unread, and those of all the unread mail."""
        document = load(inbox, self._limits).document
        events = {
            index: make_event(inbox, "", document.entry(index)) for index in document.unread()
        }
        # A nudge does not cover later mail, since `read` will not show that yet.
        unread = [
            index for index, each in events.items() if not timing_of(each).is_early(time.time())
        ]
        fingerprints = {document.fingerprints[index] for index in unread}
        for index in unread:
            if (events[index].text, events[index].sender) == (event.text, event.sender):
                return document.fingerprints[index], fingerprints
        return None, fingerprints

    def _nudge_if_due(self, inbox: Inbox, event: Event) -> Outcome:
        mine, unread = self._unread(inbox, event)
        if not unread:
            self._nudges.pop(inbox, None)
        if not mine:
            return DONE
        last = self._nudges.get(inbox)
        reminders = self._reminders
        if last and mine in last.covers:
            if not last.reminders:
                return DONE
            if time.monotonic() - last.at < REMIND_AFTER:
                return Outcome("held", "nudged; waiting for the agent to read", after=0.5)
            reminders = last.reminders - 1
        # With no `@`, which several agents take for the start of a file's name.
        line = (
            f"You have mail. You are {inbox.member}: run inboxd read {inbox.member} --team"
            f" {inbox.team}, and answer with inboxd reply ID TEXT"
        )
        with _typing[self._pane.target]:
            self._pane.find()
            screen = self._typist.still_screen(line)
            if not screen:
                awaited = "be still at an empty prompt"
                if self._typist.saw_a_shell:
                    awaited = "run an agent; a bare shell is typed into only with --prompt"
                reason = f"waiting for pane {self._pane.target} to {awaited}"
                return Outcome("held", reason, after=_LOOK_AGAIN)
            mine, unread = self._unread(inbox, event)
            if not mine:
                return DONE
            if not self._typist.submit(line, screen):
                return Outcome("held", "pasted the nudge, but it is not submitted yet", after=1)
        self._nudges[inbox] = _Nudge(unread, time.monotonic(), reminders)
        return Outcome("held", "nudged; waiting for the agent to read", after=0)
