"""A project's team, as its sessions come and go."""

import os
import time
from collections.abc import Container, Sequence
from contextlib import suppress
from functools import partial

import inboxd
from inboxd.agents.names import Names
from inboxd.agents.terminal.member import subscription_of
from inboxd.api.tasks import owed_by
from inboxd.mailbox import listing, lookup, speakers
from inboxd.mailbox.readers import has_gone
from inboxd.mailbox.sending import post_note
from inboxd.values.address import Address, Inbox, literally
from inboxd.values.event import QUIET, Event, as_entry, is_an_answer, revocation_of, senders_inbox
from inboxd.values.outcome import may_be_answered
from inboxd.values.steering import timing_of

KEPT_FOR = 86400.0  # an ended conversation's name, while mail waits for it
_MOST_READ = 200
_SMALLEST_ENTRY = 20  # bytes


class ProjectTeam:
    """Its methods block."""

    def __init__(
        self, name: str, person: str | None, approver: str | None, settings: inboxd.Settings
    ) -> None:
        """A launch knows of no `person`."""
        self.name, self.person, self.approver, self.settings = name, person, approver, settings
        self._forwarded: dict[str, int | None] = {}  # by role, its inbox's time when last looked at
        self.names = Names(settings.state_dir, name)
        self._people, self._where = [each for each in (person, approver) if each], settings.where

    def _address(self, name: str) -> str:
        return f"{name}@{self.name}"

    def inbox(self, name: str) -> Inbox:
        return Inbox(*lookup.find_team(self.settings.roots, self.name), name)

    def mark_people(self) -> None:
        """Mark them again, since their marks go if the team's folder is deleted."""
        for name in self._people:
            speakers.mark_person(self.inbox(name))

    def join(self, name: str) -> None:
        try:
            inboxd.join_team(self._address(name), **self._where)
        except inboxd.NotFoundError:  # the team was deleted
            with suppress(inboxd.RefusedError):  # another session was quicker
                inboxd.create_team(self.name, [*self._people, name][0], **self._where)
            inboxd.join_team(self._address(name), **self._where)
        self.mark_people()

    def rejoin_if_retired(self, name: str) -> None:
        """A host that is ending may retire the name just after its successor has joined.

        A member that was told to leave keeps its inbox, and so does not come back.
        """
        inbox = self.inbox(name)
        if os.path.isdir(inbox.team_folder) and not os.path.lexists(inbox.path):
            inboxd.join_team(self._address(name), **self._where)

    def require_free(self, role: str) -> None:
        """An agent that took its approver's name could approve its own requests."""
        holders = {name.lower(): each for name, each in self.names.read().items()}
        people = {name.lower() for name in self._people}
        with suppress(inboxd.NotFoundError):
            people |= {role.lower()} if speakers.is_person(self.inbox(role)) else set()
        if role.lower() in people:
            raise inboxd.RefusedError(f"{role} is a person's name")
        if (holder := holders.get(role.lower())) and not holder.is_role:
            raise inboxd.RefusedError(f"{role} is another session's own name")
        with suppress(inboxd.NotFoundError):
            for row in inboxd.status(self._address(role), **self._where).inboxes:
                if row.state != "unattended" or row.host:
                    raise inboxd.RefusedError(f"{role} is taken by {row.agent or 'another member'}")

    def forward(self, name: str, to: Address) -> None:
        """Move the unread mail of a conversation's own name to its role, later mail included."""
        with suppress(inboxd.InboxdError):  # it is tried again
            if self._stamp_of(name):
                self._move(self._waiting_for(name), to)
                self.retire(name)

    def forward_answers(self, role: str, to: Address) -> None:
        """From a role that the conversation has left. Its other mail waits for the next holder."""
        with suppress(inboxd.InboxdError):
            if (stamp := self._stamp_of(role)) != self._forwarded.get(role):
                self._move(list(filter(is_an_answer, self._waiting_for(role))), to)
                self._forwarded[role] = stamp

    def move_tasks(self, old: Address, name: str) -> None:
        """A conversation takes the tasks that it is at work on along to its new name."""
        with suppress(inboxd.InboxdError):  # they stall, and their senders are told
            owed = [each.record.event for each in owed_by(str(old), self.settings)]
            self._move([each for each in owed if each.is_task], Address(name, self.name))
            inboxd.status(self._address(name), **self._where)  # so that the journal has the copies

    def _stamp_of(self, name: str) -> int | None:
        with suppress(OSError):
            return os.stat(self.inbox(name).path).st_mtime_ns
        return None

    def _waiting_for(self, name: str) -> list[Event]:
        address = self._address(name)
        rows = inboxd.status(address, **self._where).inboxes
        if not (row := next((each for each in rows if each.state == "unattended"), None)):
            return []  # something runs under that name, and the mail is its own
        mail = inboxd.log(address, limit=None, **self._where) if row.later else []
        later = [each for each in mail if timing_of(each).is_early(time.time())]
        unread = inboxd.read(address, peek=True, **self._where)
        return unread + [each for each in later if not revocation_of(each)]

    def _move(self, mail: Sequence[Event], to: Address) -> None:
        if mail:
            with inboxd.Importer(**self._where) as importer:
                importer.add(str(to), [as_entry(each) for each in mail])
            inboxd.ack(*mail, **self._where)

    def retire(self, *names: str, overdue: Container[str] = ()) -> None:
        """Take own names off the roster, unless mail waits that the conversation may come back for.

        What was in their inboxes is archived. The `overdue` have had their time to come back.
        """
        rosters = inboxd.Rosters(**self._where)
        with suppress(inboxd.InboxdError):  # any session tries again
            # This scan also brings into the journal any task that has left no card.
            rows = inboxd.status(self._address("*"), **self._where).inboxes
            running = {row.member for row in rows if row.state != "unattended"}
            with_mail = {row.member for row in rows if row.unread or row.later}
            # Most stay, and one look spares each of those a `status`, which scans every inbox.
            seen: list[Event] = []
            with suppress(inboxd.InboxdError):  # each is then looked at by itself
                if len(with_mail.intersection(names)) > 1:
                    seen = inboxd.read(self._address("*"), peek=True, **self._where)
            staying = {e.member for e in seen if e.priority != QUIET and e.member not in overdue}
            for name in {*names} - running - staying:
                # A launch has marked its name before its host has started.
                if speakers.is_run_elsewhere(self.inbox(name)):
                    continue
                unread = self._waiting_for(name) if name in with_mail else []
                if name not in overdue and any(each.priority != QUIET for each in unread):
                    continue
                self._give_up(unread)
                inboxd.compact(self._address(name), **self._where)
                if all(rosters.retire(team, name) for team in rosters.read(self.name)):
                    with suppress(inboxd.NotFoundError):
                        inboxd.drop(name=subscription_of(Address(name, self.name)), **self._where)

    def _give_up(self, unread: Sequence[Event]) -> None:
        """A task's sender is told once its member has gone. The others are told here, quietly."""
        by_sender: dict[str, list[Event]] = {}
        for each in unread:
            if may_be_answered(each) and not (each.is_task or each.sender_address == each.address):
                by_sender.setdefault(each.sender_address, []).append(each)
        for mail in by_sender.values():
            ids = ", ".join(each.id for each in mail[:10]) + " and more" * bool(mail[10:])
            text = f"inboxd: this conversation has ended and left the team, and never had {ids}."
            with suppress(inboxd.NotFoundError):
                if not has_gone(senders_inbox(mail[-1])):
                    post_note(mail[-1], text, self.settings, is_quiet=True)
        if unread:
            inboxd.ack(*unread, **self._where)

    def tidy(self) -> None:
        """Retire the conversations that have ended, and archive read mail as it piles up."""
        ended = {name: e.at for name, e in self.names.read().items() if e.at and not e.is_role}
        overdue = {name for name, at in ended.items() if time.time() > at + KEPT_FOR}
        with suppress(inboxd.InboxdError):
            for team in inboxd.Rosters(**self._where).read(self.name):
                self.retire(*ended.keys() & team.members, overdue=overdue)
                for inbox in listing.listed_inboxes(f"{team.root}/{team.team}"):
                    with suppress(OSError, inboxd.InboxdError):
                        self._compact_if_long(inbox)

    def _compact_if_long(self, inbox: Inbox) -> None:
        most = self.settings.compact_after or _MOST_READ
        if os.path.getsize(inbox.path) >= most * _SMALLEST_ENTRY:  # the others need no reading
            compact = partial(inboxd.compact, self._address(literally(inbox.member)), **self._where)
            if any(each.moved >= most for each in compact(dry_run=True)):
                compact()
