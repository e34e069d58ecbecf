"""A project's team, as its sessions come and go."""

import os
from contextlib import suppress

import inboxd
from inboxd.agents.names import Names
from inboxd.agents.terminal.member import subscription_of
from inboxd.mailbox import lookup, speakers
from inboxd.values.address import Address, Inbox
from inboxd.values.event import as_entry


class ProjectTeam:
    """Its methods block."""

    def __init__(
        self, name: str, person: str | None, approver: str | None, settings: inboxd.Settings
    ) -> None:
        """A launch knows of no `person`."""
        self.name, self.approver, self.settings = name, approver, settings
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
        paths = (f"{root}/{self.name}/inboxes/{name}.json" for root in self.settings.roots)
        if not any(map(os.path.exists, paths)):
            return
        with suppress(inboxd.InboxdError):  # it is tried again
            mail = inboxd.log(self._address(name), limit=None, **self._where)
            states = ((each, inboxd.why(each, **self._where).state) for each in mail)
            if waiting := [each for each, state in states if state in ("unread", "later")]:
                with inboxd.Importer(**self._where) as importer:
                    importer.add(str(to), [as_entry(each) for each in waiting])
                inboxd.ack(*waiting, **self._where)
            self.retire(name)

    def retire(self, *names: str) -> None:
        """Take own names with no unread mail off the roster. What was read is archived."""
        rosters = inboxd.Rosters(**self._where)
        with suppress(inboxd.InboxdError):  # the next session that starts tries again
            rows = inboxd.status(self._address("*"), **self._where).inboxes if names else []
            kept = {r.member for r in rows if r.state != "unattended" or r.unread or r.later}
            # A launch has marked its name before its host has started.
            gone = [n for n in {*names} - kept if not speakers.is_run_elsewhere(self.inbox(n))]
            if not gone:
                return
            inboxd.compact(*map(self._address, gone), **self._where)
            teams = rosters.read(self.name)
            for name in gone:
                if all(rosters.retire(team, name) for team in teams):
                    with suppress(inboxd.NotFoundError):
                        inboxd.drop(name=subscription_of(Address(name, self.name)), **self._where)

    def retire_the_ended(self) -> None:
        """Retire the sessions that were killed, or whose mail has been read since they ended."""
        ended = {name for name, each in self.names.read().items() if each.at and not each.is_role}
        with suppress(inboxd.InboxdError):
            for team in inboxd.Rosters(**self._where).read(self.name):
                self.retire(*ended.intersection(team.members))
