"""Sending a message."""

import os
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Unpack

from inboxd.api import calls
from inboxd.api.calls import mail_settings, twin
from inboxd.mailbox import lookup, speakers
from inboxd.mailbox.readers import why_answer_would_stray, why_not_a_member, why_unread
from inboxd.mailbox.roster import read_settled_roster
from inboxd.mailbox.sending import compose, post
from inboxd.mailbox.settings import Limits, Settings, Where, projects_file
from inboxd.runtime import log
from inboxd.values import address as addresses
from inboxd.values import options
from inboxd.values.address import AGENT_KINDS, Address, Inbox, is_file_name, is_glob
from inboxd.values.entry import Entry, could_be_id
from inboxd.values.errors import (
    ConfigError,
    FileError,
    InboxdError,
    NotFoundError,
    RefusedError,
    TeamNotFoundError,
    UsageError,
)
from inboxd.values.event import Event, inbox_of
from inboxd.values.keys import (
    EXPIRES_AT,
    FROM_TEAM,
    NOT_BEFORE,
    OWN_ID,
    PRIORITY,
    THREAD,
    for_steering,
    usable_id,
)
from inboxd.values.protocol import Dialect, parse_payload, parse_type, protocol_entry
from inboxd.values.times import When, format_timestamp


class PartlySentError(FileError):
    """A broadcast missed some members. `sent` is what reached the others."""

    def __init__(self, errors: list[InboxdError], sent: list[Event]) -> None:
        causes = "; ".join(map(str, errors))
        super().__init__(f"sent to {len(sent)} of {len(sent) + len(errors)}: {causes}")
        self.sent, self._errors = sent, errors

    def __reduce__(self) -> tuple[object, ...]:
        """A process pool pickles it, and would otherwise rebuild it from its text alone."""
        return type(self), (self._errors, self.sent), self.__dict__


def identity(sender: str | None) -> tuple[str, str | None]:
    """The name, and the team if one is given, in `sender` or else in INBOXD_AS."""
    who = sender or os.environ.get("INBOXD_AS")
    if not who:
        inside = speakers.enclosure()
        why = f"; {inside}, and so does not speak for a project's person" if inside else ""
        raise UsageError(f"say who you are, with --as NAME (sender= in Python) or INBOXD_AS{why}")
    name, team = Address.parse(who) if "@" in str(who) else (who, addresses.project_team)
    if not is_file_name(name) or not name.isprintable():
        raise UsageError(f"bad sender {name!r}: an answer could not be sent to that name")
    return name, team


def find_recipients(
    settings: Settings, address: Address, sender: str, senders_team: str | None
) -> list[Inbox]:
    """Raises RefusedError if this process may not write to them as `sender`."""
    recipients = _members_meant(settings, address, sender, senders_team)
    for each in {each.team_folder: each for each in recipients}.values():
        home = lookup.return_inbox_of(settings.roots, sender, senders_team, each)
        speakers.require_may_send(home, each)
    return recipients


def _members_meant(
    settings: Settings, address: Address, sender: str, senders_team: str | None
) -> list[Inbox]:
    """If no member has the name, an agent's kind means the one such session that runs."""
    try:
        return lookup.find_recipients(settings.roots, address, sender, senders_team)
    except TeamNotFoundError:
        raise
    except NotFoundError:
        from inboxd.journal.fault_files import described  # most sends are spared it

        running = [
            inbox
            for inbox, each in described(settings.state_dir).items()
            if (each.agent, inbox.team) == address and inbox.root in settings.roots
            if (inbox.member, inbox.team) != (sender, senders_team or inbox.team)
            if each.reported_by != "agent"  # a hook's agent is no session, and goes by its name
        ]
        if running[1:]:
            names = ", ".join(sorted(each.member for each in running))
            raise NotFoundError(
                f"several sessions of {address.member} run: name one of {names}"
            ) from None
        if not running and address.member in AGENT_KINDS:
            raise NotFoundError(
                f"no session of {address.member} runs in team {address.team!r}, and no member has"
                f" that name; `inboxd team show {address.team}` lists the members"
                + _why_not_joined(address)
            ) from None
        if not running:
            raise
        return running


def _why_not_joined(kind: Address) -> str:
    """What may keep a session that runs from being a member."""
    from inboxd.runtime import projects

    with suppress(ConfigError):
        for tie in projects.read(projects_file()).projects:
            if tie.team == kind.team and kind.member in tie.agents:
                if tie.is_outdated:
                    return ". Another release set its project up: run `inboxd init --all`"
                if new := [
                    each for each in projects.worktrees(tie.folder) if each not in tie.worktrees
                ]:
                    return f". If one runs in the new worktree {new[0]}, run `inboxd init` there"
    return ""


def warn_if_mistyped(return_inbox: Inbox, team: str | None, settings: Settings) -> None:
    """`team` is the one that the sender gave."""
    cause = why_answer_would_stray(return_inbox)
    is_elsewhere = team and team != return_inbox.team and not is_glob(team)
    if team and is_elsewhere and not lookup.find_team_near(settings.roots, return_inbox.root, team):
        cause = f"there is no team {team!r}, so an answer would go to {return_inbox}"
    if cause:
        log.warning("mail_unattended", cause=cause)


def check_steering(recipient: Inbox, keys: Entry) -> None:
    """Another program knows none of our keys, and would deliver later mail at once."""
    asked = [key for key in (NOT_BEFORE, EXPIRES_AT, PRIORITY) if keys.get(key)]
    if asked and recipient.member in read_settled_roster(recipient.team_folder).run_by_claude:
        cause = f"{recipient} is run by a program that reads the inbox itself"
        if NOT_BEFORE in asked:
            raise RefusedError(f"{cause}, and would deliver later mail at once")
        log.warning("mail_unattended", cause=f"{cause}, and ignores {' and '.join(asked)}")


def warn_if_unattended(sent: Event, state_dir: str) -> None:
    if cause := why_unread(inbox_of(sent)) or why_not_a_member(inbox_of(sent)):
        from inboxd.runtime.remotes import is_for_a_visitor  # most sends are spared it

        if not is_for_a_visitor(state_dir, sent):
            log.warning("mail_unattended", cause=cause)


@calls.explained(
    address=f"{calls.ADDRESS} With a glob, every matching member but the sender.",
    text="The message.",
    sender=calls.SENDER,
    summary="A few words that `log` and Claude Code show as a preview.",
    thread=calls.THREAD,
    type=calls.TYPE,
    payload=calls.PAYLOAD,
    priority=calls.PRIORITY,
    after=calls.AFTER,
    expires=calls.EXPIRES,
)
def send(
    address: str,
    text: str | None = None,
    *,
    sender: str | None = None,
    summary: str | None = None,
    thread: Event | str | None = None,
    type: str | None = None,
    payload: Mapping[str, Any] | None = None,
    priority: str | None = None,
    after: When | None = None,
    expires: When | None = None,
    **where: Unpack[Where],
) -> list[Event]:
    """Append a message to an inbox, or to several. Returns an event for each."""
    name, team = identity(sender)
    keys = {"text": text, "summary": summary} | for_steering(priority, after, expires)
    with mail_settings(where) as settings:
        recipients = find_recipients(settings, Address.parse(address, team), name, team)
    for recipient in recipients:
        check_steering(recipient, keys)
    draft = Draft.of(name, keys, thread, type, payload, settings)
    return_inboxes = {
        each: lookup.return_inbox_of(settings.roots, name, team, each) for each in recipients
    }
    warn_if_mistyped(return_inboxes[recipients[0]], team, settings)
    sent, errors = [], []
    for recipient, source in [
        (each, draft.source_for(each, return_inboxes[each])) for each in recipients
    ]:
        try:
            sent.append(post(recipient, source, settings))
            warn_if_unattended(sent[-1], settings.state_dir)
        except InboxdError as error:
            errors.append(error)
    if errors:
        raise errors[0] if len(recipients) == 1 else PartlySentError(errors, sent)
    return sent


asend = twin(send)


class Draft:
    """A message that has been checked, and is written out once for each form that it takes."""

    def __init__(
        self, sender: str, keys: Entry, type_: str | None, payload: Entry, limits: Limits
    ) -> None:
        self._sender, self._keys, self._limits = sender, keys, limits
        self._type, self._payload = type_, payload
        self._sources: dict[tuple[Dialect | None, str | None], bytes] = {}

    @classmethod
    def of(
        cls, sender: str, keys: Entry, thread: object, type_: object, payload: object,
        settings: Settings,
    ) -> "Draft":  # fmt: skip
        if type_ is None and (payload is not None or keys["text"] is None):
            raise UsageError("give a text, or a type for a protocol message and its payload")
        if not isinstance(keys["text"], str | None):
            raise UsageError(f"text must be a string, not {type(keys['text']).__name__}")
        return cls(
            sender,
            keys | {THREAD: _thread_id(thread, settings), OWN_ID: str(uuid.uuid4())},
            options.parse_option("type", type_, parse_type),
            options.parse_option("payload", payload, parse_payload, default={}),
            settings.limits,
        )

    def source_for(self, recipient: Inbox, return_inbox: Inbox) -> bytes:
        dialect = read_settled_roster(recipient.team_folder).dialect if self._type else None
        from_team = None if return_inbox[:2] == recipient[:2] else return_inbox.team
        if (dialect, from_team) not in self._sources:
            keys: Entry = self._keys | {FROM_TEAM: from_team}
            if self._type and dialect:
                now, text = format_timestamp(time.time()), keys["text"] or ""
                envelope = {"requestId": keys[OWN_ID], "from": self._sender, "timestamp": now}
                keys = keys | protocol_entry(dialect, self._type, text, self._payload, envelope)
            self._sources[dialect, from_team] = compose(self._sender, keys, self._limits)
        return self._sources[dialect, from_team]


def _thread_id(thread: object, settings: Settings) -> str | None:
    if isinstance(thread, str) and could_be_id(thread):
        from inboxd.api.oneshot import find_event  # most sends are spared the journal

        thread = find_event(settings, thread)
    if isinstance(thread, Event):
        return thread.thread
    if thread is not None and not usable_id(thread):
        raise UsageError("thread: give a message's id, or up to 200 printable characters")
    return usable_id(thread)
