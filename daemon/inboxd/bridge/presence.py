"""What each machine's members are doing: telling the others of ours, and showing theirs here.

It travels in a machine's announcement, under a key that is no part of the announcement's version.
"""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import anyio

import inboxd
from inboxd.bridge.announcement import Announcement
from inboxd.bridge.reconciler import View
from inboxd.mailbox import speakers
from inboxd.runtime.threads import in_thread
from inboxd.values.address import Address, Inbox, literally
from inboxd.values.jsontext import affordable

ANNOUNCE_EVERY = 30.0
_AWAY_AFTER = 2.5  # announcements that were missed
_LOOK_EVERY = 2.0
_REST_PER_SECOND = 50  # seconds of rest for each of looking, so a large team costs no more
_KEY, _STOPPED, _IS_PERSON = "presence", "stopped", "is_person"
_FACTS = ("state", "reason", "detail", "agent", "folder", "branch")

_Facts = dict[str, str]


class MemberStates:
    """It belongs to the event loop's thread."""

    def __init__(self, reporter: inboxd.Reporter) -> None:
        self._reporter = reporter
        self.ours: dict[str, _Facts] = {}  # by address; when this changes we announce at once
        self._last_active: dict[str, str] = {}  # each message changes this, so it is not news
        self._theirs: dict[str, Mapping[str, Any]] = {}  # by host, and then by address
        self._stopped: set[str] = set()
        self._shown: set[str] = set()

    async def look(self, me: Announcement) -> None:
        teams = [f"*@{literally(team)}" for team, each in me.teams.items() if each.members]
        rows = []
        with suppress(inboxd.InboxdError):  # the other machines are then told nothing
            rows = (await in_thread(lambda: inboxd.status(*teams))).inboxes if teams else []
        by_address = {
            f"{row.member}@{row.team}": row for row in rows if row.team in me.teams and not row.host
        }
        self._last_active = {a: row.last_active for a, row in by_address.items() if row.last_active}
        self.ours = {
            address: {key: getattr(row, key) for key in _FACTS if getattr(row, key)}
            | (
                {_IS_PERSON: "yes"}
                if speakers.is_person(Inbox(row.root, row.team, row.member))
                else {}
            )
            for address, row in by_address.items()
        }

    async def keep_looking(self, view: Callable[[], View]) -> None:
        while True:
            started = time.monotonic()
            await self.look(view().announcement)
            await anyio.sleep(max(_LOOK_EVERY, (time.monotonic() - started) * _REST_PER_SECOND))

    def added_to(self, me: Announcement, most_bytes: int, *, is_stopping: bool = False) -> bytes:
        """The bucket's entry. It says nothing of members if that would make it too large."""
        told = {
            address: facts | ({"last_active": at} if (at := self._last_active.get(address)) else {})
            for address, facts in self.ours.items()
        }
        more = {_STOPPED: True} if is_stopping else {_KEY: told}
        raw = json.dumps(json.loads(me.encoded) | more).encode()
        return raw if len(raw) <= most_bytes else me.encoded

    def hear(self, host: str, raw: bytes) -> None:
        """`raw` is an announcement that has been decoded without error."""
        keys = json.loads(affordable(raw))
        self._theirs[host] = told if isinstance(told := keys.get(_KEY), dict) else {}
        (self._stopped.add if keys.get(_STOPPED) else self._stopped.discard)(host)

    def show(self, view: View, last_seen: Mapping[str, float], outage: str | None) -> None:
        """Describe each guest. `outage` is why this machine can hear no other."""
        described = {
            str(inbox): self._facts(inbox, name, host, last_seen.get(host), outage)
            for inbox, (name, host) in view.guests.items()
        }
        for address in self._shown | described.keys():
            try:
                self._reporter.describe(address, **described.get(address, {}))
            except inboxd.UsageError:  # a later release may know more states and reasons
                with suppress(inboxd.UsageError):
                    self._reporter.describe(address)
        self._shown = set(described)
        for inbox, (name, host) in view.guests.items():
            told = self._told_of(inbox, name, host)
            if told.get("agent"):
                speakers.mark_agent(inbox)
            if told.get(_IS_PERSON):
                speakers.mark_person(inbox)

    def _told_of(self, inbox: Inbox, name: str, host: str) -> Mapping[str, Any]:
        by_address = self._theirs.get(host, {})
        told = by_address.get(str(Address(name, inbox.team))) or by_address.get(str(inbox))
        return told if isinstance(told, dict) else {}

    def _facts(
        self, inbox: Inbox, name: str, host: str, last_seen: float | None, outage: str | None
    ) -> _Facts:
        told = self._told_of(inbox, name, host)
        facts = {
            key: told[key] for key in (*_FACTS, "last_active") if isinstance(told.get(key), str)
        }
        if facts.get("state") == "blocked":
            del facts["state"]
        if outage:
            away = f"it lives on the machine {host}, and {outage}"
        elif host in self._stopped:
            away = f"the bridge of its machine, {host}, has stopped"
        elif not last_seen or time.time() - last_seen > _AWAY_AFTER * ANNOUNCE_EVERY:
            away = f"its machine, {host}, has not been heard from"
        else:
            # With no word of it, the bridge's own consumer of its inbox would make it look idle.
            return facts if told or not self._theirs.get(host) else {"state": "unattended"}
        return facts | {"reason": "away", "detail": away}
