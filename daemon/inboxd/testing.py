"""For testing programs that use inboxd: a scratch team, and events made by hand."""

import json
import os
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import inboxd
from inboxd.engine.shell import Engine
from inboxd.mailbox import settings as settings_module
from inboxd.mailbox.sending import event_for
from inboxd.mailbox.settings import Settings, real_roots
from inboxd.values.address import Address, Inbox
from inboxd.values.event import OWN_ID, Event
from inboxd.values.notices import DeliveryDead, Notice
from inboxd.values.protocol import Dialect, parse_payload, parse_type, protocol_entry
from inboxd.values.times import format_timestamp

__all__ = ["ScratchTeam", "make_event", "scratch_team"]


@dataclass(frozen=True)
class ScratchTeam:
    """A real team in a temporary folder."""

    name: str
    leader: str
    root: str
    state_dir: str

    def send(self, to: str, text: str | None = None, **options: Any) -> Event:
        """Send `text` to the member `to`, from the leader. `options` are those of `inboxd.send`."""
        return inboxd.send(f"{to}@{self.name}", text, **{"sender": self.leader, **options})[0]

    def unread(self, member: str) -> list[Event]:
        """The unread mail of `member`. Nothing is marked read."""
        return inboxd.read(f"{member}@{self.name}", peek=True)

    async def deliver(self, poller: inboxd.Poller, *, allow_failures: bool = False) -> None:
        """Run `poller` until it has dealt with the mail that waits now.

        A failed attempt raises AssertionError, with the handler's traceback. With
        `allow_failures` it is tried again instead, with no backoff.
        """
        failures: list[DeliveryDead] = []

        def note(notice: Notice) -> None:
            if isinstance(notice, DeliveryDead) and not allow_failures:
                failures.append(notice)

        # A subscription with no name takes its failures with it, so each is given one.
        subscriptions = [
            replace(each, backoff=0, name=each.name or each.handler_id)
            for each in poller._subscriptions
        ]
        if not allow_failures:
            subscriptions = [replace(each, attempts=1) for each in subscriptions]
        assert settings_module.confined, "the scratch team has been removed"
        engine = Engine(settings_module.confined, subscriptions, backlog_only=True)
        engine.core.notices.subscribe(note)
        await engine.run()
        for failure in failures:
            story = await inboxd.awhy(failure.id)
            told = next(d for d in story.deliveries if d.subscription == failure.subscription)
            raise AssertionError(f"a handler failed: {failure.cause}\n{told.attempts[-1].output}")


@contextmanager
def scratch_team(
    name: str = "demo", leader: str = "lead", members: Sequence[str] = ("worker-1",)
) -> Iterator[ScratchTeam]:
    """Make the team `name`, with its `leader` and `members`, and remove it afterwards.

    Meanwhile every inboxd call in this process uses the scratch folders and no config, whatever
    roots it is given. So does every Poller that is started, whenever it was made: one at a
    module's top level has fixed the real roots at import, and would otherwise consume real mail.
    Child processes get the folders through their environment.
    """
    ours = {key: value for key, value in os.environ.items() if key.startswith("INBOXD_")}
    outer = settings_module.confined
    with tempfile.TemporaryDirectory(prefix="inboxd-") as folder:
        roots, config = real_roots([f"{folder}/teams"], f"{folder}/state"), f"{folder}/config.toml"
        open(config, "w").close()
        settings = Settings(roots, f"{folder}/state", config)
        _set_variables(
            {
                "INBOXD_ROOT": roots[0],
                "INBOXD_STATE_DIR": settings.state_dir,
                "INBOXD_CONFIG": config,
            }
        )
        settings_module.confined = settings
        try:
            inboxd.create_team(name, leader, members)
            yield ScratchTeam(name, leader, roots[0], settings.state_dir)
        finally:
            settings_module.confined = outer
            _set_variables(ours)


def _set_variables(variables: Mapping[str, str]) -> None:
    for key in [key for key in os.environ if key.startswith("INBOXD_")]:
        del os.environ[key]
    os.environ.update(variables)


def make_event(
    text: str = "",
    *,
    to: str = "worker-1@demo",
    sender: str = "lead",
    type: str | None = None,
    payload: Mapping[str, Any] | None = None,
    **fields: Any,
) -> Event:
    """An event with `text`, from `sender` to the address `to`, for calling a handler with.

    `type` and `payload` make it a protocol message, and `fields` set others, such as `attempt=3`.
    No file is written. Inside `scratch_team` it can be replied to; outside, its root is nowhere.
    """
    confined, (member, team) = settings_module.confined, Address.parse(to)
    envelope = {"from": sender, "timestamp": format_timestamp(time.time())}
    entry = {"text": text, OWN_ID: str(uuid.uuid4())} | envelope
    if type:
        envelope["requestId"] = str(uuid.uuid4())
        keys = parse_payload(payload or {})
        entry |= protocol_entry(Dialect.AGENT_CLI, parse_type(type), text, keys, envelope)
    inbox = Inbox(confined.roots[0] if confined else os.devnull, team, member)
    return replace(event_for(inbox, json.dumps(entry).encode()), **fields)
