"""Sending a message."""

import os
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Unpack

from inboxd.api import calls
from inboxd.api.calls import mail_settings, split_where, twin
from inboxd.mailbox import lookup, speakers
from inboxd.mailbox.readers import why_answer_would_stray, why_not_a_member, why_unread
from inboxd.mailbox.roster import read_settled_roster
from inboxd.mailbox.sending import compose, post
from inboxd.mailbox.settings import Settings, Where, projects_file
from inboxd.runtime import log
from inboxd.values import options
from inboxd.values.address import Address, Inbox, is_file_name, is_glob, is_our_name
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
from inboxd.values.event import (
    ASK,
    EXPIRES_AT,
    FROM_TEAM,
    NOT_BEFORE,
    OWN_ID,
    PRIORITY,
    QUIET,
    TASK,
    THREAD,
    TYPED,
    Event,
    inbox_of,
    usable_id,
)
from inboxd.values.lineage import SENT_BY
from inboxd.values.options import Option
from inboxd.values.protocol import Dialect, parse_payload, parse_type, protocol_entry
from inboxd.values.steering import for_steering
from inboxd.values.times import When, format_timestamp


def _as_given(value: object) -> object:
    """For the options that are checked together, or against the clock or the journal."""
    return value


class _Steering(Where, total=False):
    priority: Annotated[
        str | None,
        Option(
            _as_given, None, "urgent goes before all other waiting mail. quiet wakes nobody.", ""
        ),
    ]
    expires: Annotated[
        When | None,
        Option(_as_given, "WHEN", "Begin on it no later than this: 20m, 14:30, a date."),
    ]


class ReplyOptions(_Steering, total=False):
    after: Annotated[
        When | None, Option(_as_given, "WHEN", "Deliver no sooner: 20m, 14:30, a date.")
    ]


class AskOptions(_Steering, total=False):
    sender: Annotated[
        str | None,
        Option(_as_given, "NAME", "Who you are: name or name@team. Default: $INBOXD_AS.", "--as"),
    ]
    thread: Annotated[
        Event | str | None, Option(_as_given, "ID", "Join this thread, or this message's.")
    ]
    type: Annotated[
        str | None, Option(parse_type, "T", "Send a protocol message, such as shutdown_request.")
    ]
    payload: Annotated[
        Mapping[str, Any] | None,
        Option(parse_payload, "JSON", "More keys for that message, as an object."),
    ]


class SendOptions(AskOptions, ReplyOptions, total=False):
    summary: Annotated[
        str | None, Option(_as_given, "TEXT", "A few words that Claude Code shows as a preview.")
    ]
    task: Annotated[
        bool | None,
        Option(
            options.boolean, None,
            "Have it answered, or be told. Default: if an agent sends it, or you type it.",
            "--task/--no-task",
        ),
    ]  # fmt: skip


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
    name, team = Address.parse(who) if "@" in str(who) else (who, None)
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
    except NotFoundError as error:
        from inboxd.journal import bulletins  # most sends are spared these
        from inboxd.values.subscription import Action

        sessions = [*bulletins.posted_in(settings.roots, settings.state_dir)]
        for bulletin in bulletins.read_all(settings.state_dir):
            sessions += bulletin.members * (bulletin.reporter != Action.AGENT)  # a hook's is none
        running = [
            inbox
            for inbox, each in dict(sessions).items()
            if (each.agent, inbox.team) == address and inbox.root in settings.roots
            if (inbox.member, inbox.team) != (sender, senders_team or inbox.team)
        ]
        if running[1:]:
            names = ", ".join(sorted(each.member for each in running))
            raise NotFoundError(
                f"several sessions of {address.member} run: name one of {names}"
            ) from None
        if not running and (hint := _why_not_joined(address)) is not None:
            raise NotFoundError(
                f"no session of {address.member} runs in team {address.team!r}, and no member has"
                f" that name; `inboxd team show {address.team}` lists the members{hint}"
            ) from None
        if not running and (hint := _how_to_make_a_role(address)):
            raise NotFoundError(f"{error}{'' if str(error)[-1] == '?' else '.'} {hint}") from None
        if not running:
            raise
        return running


def _how_to_make_a_role(address: Address) -> str:
    from inboxd.mailbox import projects

    with suppress(ConfigError):
        ties = projects.read(projects_file()).projects
        if is_our_name(address.member) and any(tie.team == address.team for tie in ties):
            return f"If it is a new role, `inboxd team join {address}` lets mail wait for it"
    return ""


def _why_not_joined(kind: Address) -> str | None:
    """What may keep a running session from being a member. None if no project has that agent."""
    from inboxd.mailbox import projects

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
    return None


def warn_if_mistyped(return_inbox: Inbox, team: str | None, settings: Settings) -> None:
    """`team` is the one that the sender gave."""
    cause = why_answer_would_stray(return_inbox)
    is_elsewhere = team and team != return_inbox.team and not is_glob(team)
    if team and is_elsewhere and not lookup.find_team_near(settings.roots, return_inbox.root, team):
        cause = f"there is no team {team!r}, so an answer would go to {return_inbox}"
    if cause:
        log.warning("mail_unattended", cause=cause)


def for_typing() -> Entry:
    return {TYPED: SENT_BY.get() == "person" or None}


def _is_claudes(inbox: Inbox) -> bool:
    return inbox.member in read_settled_roster(inbox.team_folder).run_by_claude


def check_steering(recipient: Inbox, keys: Entry) -> None:
    """Another program knows none of our keys, and would deliver later mail at once."""
    asked = [key for key in (NOT_BEFORE, EXPIRES_AT, PRIORITY) if keys.get(key)]
    if asked and _is_claudes(recipient):
        cause = f"{recipient} is run by a program that reads the inbox itself"
        if NOT_BEFORE in asked:
            raise RefusedError(f"{cause}, and would deliver later mail at once")
        log.warning("mail_unattended", cause=f"{cause}, and ignores {' and '.join(asked)}")


def warn_if_unattended(sent: Event, state_dir: str) -> None:
    if cause := why_unread(inbox_of(sent)) or why_not_a_member(inbox_of(sent)):
        from inboxd.mailbox.remotes import is_for_a_visitor  # most sends are spared it

        if not is_for_a_visitor(state_dir, sent):
            log.warning("mail_unattended", cause=cause)


@calls.explained(
    address=f"{calls.ADDRESS} With a glob, every matching member but the sender.",
    text="The message.",
)
def send(address: str, text: str | None = None, **given: Unpack[SendOptions]) -> list[Event]:
    """Append a message to an inbox, or to several. Returns an event for each."""
    draft, own_id = Draft(address, {"text": text}, given, SendOptions), str(uuid.uuid4())
    sent, errors, settings = [], [], draft.settings
    # An answer names its task by this id, so each member's copy of a task has its own.
    ids = {each: str(uuid.uuid4()) if draft.is_task else own_id for each in draft.recipients}
    for recipient, source in [(each, draft.source_for(each, ids[each])) for each in ids]:
        try:
            sent.append(post(recipient, source, settings))
            warn_if_unattended(sent[-1], settings.state_dir)
        except InboxdError as error:
            errors.append(error)
    if errors:
        raise errors[0] if len(draft.recipients) == 1 else PartlySentError(errors, sent)
    return sent


asend = twin(send)


class Draft:
    """A message that has been checked, and whose recipients have been found."""

    def __init__(self, address: str, keys: Entry, given: Mapping[str, Any], allowed: type) -> None:
        """`keys` are the entry's own, and `given` are options of the TypedDict `allowed`."""
        where, terms = split_where(options.parse_options(given, options.parsers_of(allowed)))
        self._sender, self._team = name, team = identity(terms.get("sender"))
        self._type, self._payload = terms.get("type"), terms.get("payload")
        keys = keys | {"summary": terms.get("summary")} | for_steering(terms)
        if self._type is None and (self._payload is not None or keys["text"] is None):
            raise UsageError("give a text, or a type for a protocol message and its payload")
        if not isinstance(keys["text"], str | None):
            raise UsageError(f"text must be a string, not {type(keys['text']).__name__}")
        self.address = Address.parse(address, team)
        with mail_settings(where) as self.settings:
            self.recipients = find_recipients(self.settings, self.address, name, team)
        for recipient in self.recipients:
            check_steering(recipient, keys)
        self.is_task = self._is_a_task(terms.get("task"), keys)
        self._keys = keys | for_typing() | {TASK: self.is_task or None}
        self._keys[THREAD] = _thread_id(terms.get("thread"), self.settings)
        self._sources: dict[tuple[Dialect | None, str | None, str], bytes] = {}
        warn_if_mistyped(self.return_inbox(self.recipients[0]), team, self.settings)

    def _is_a_task(self, wanted: bool | None, keys: Entry) -> bool:
        recipient = self.recipients[0]
        if wanted is None:
            is_plain = not (self._type or keys[PRIORITY] or self.address.is_glob)
            sent_by, home = SENT_BY.get(), self.return_inbox(recipient)
            if keys.get(ASK) and sent_by == "person":  # who sees for themselves how it ends
                return False
            is_wanted = bool(sent_by or speakers.is_agent(home))
            return is_plain and is_wanted and home != recipient and not _is_claudes(recipient)
        if wanted and keys[PRIORITY] == QUIET:
            raise UsageError("a task cannot be quiet, since nobody would be woken to answer it")
        if wanted and self._type:
            raise UsageError("a task is plain text, so it has no type; for a verdict, use ask")
        for each in filter(_is_claudes, self.recipients if wanted else ()):
            raise RefusedError(
                f"{each} is run by a program that reads the inbox itself, and whose answers name no"
                " task; send a plain message, or use ask"
            )
        return wanted

    def return_inbox(self, recipient: Inbox) -> Inbox:
        return lookup.return_inbox_of(self.settings.roots, self._sender, self._team, recipient)

    def source_for(self, recipient: Inbox, own_id: str) -> bytes:
        """A broadcast is written out once for each form that it takes."""
        dialect = read_settled_roster(recipient.team_folder).dialect if self._type else None
        home = self.return_inbox(recipient)
        from_team = None if home[:2] == recipient[:2] else home.team
        if (form := (dialect, from_team, own_id)) not in self._sources:
            keys: Entry = self._keys | {OWN_ID: own_id, FROM_TEAM: from_team}
            if self._type and dialect:
                now, text = format_timestamp(time.time()), keys["text"] or ""
                envelope = {"requestId": own_id, "from": self._sender, "timestamp": now}
                keys |= protocol_entry(dialect, self._type, text, self._payload or {}, envelope)
            self._sources[form] = compose(self._sender, keys, self.settings.limits)
        return self._sources[form]


def _thread_id(thread: object, settings: Settings) -> str | None:
    if isinstance(thread, str) and could_be_id(thread):
        from inboxd.api.oneshot import find_event  # most sends are spared the journal

        thread = find_event(settings, thread)
    if isinstance(thread, Event):
        return thread.thread
    if thread is not None and not usable_id(thread):
        raise UsageError("thread: give a message's id, or up to 200 printable characters")
    return usable_id(thread)
