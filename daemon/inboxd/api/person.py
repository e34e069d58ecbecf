"""The person at the dashboard or the phone: their mail, and what is done in their name."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

import inboxd
from inboxd import Event, InboxStatus
from inboxd.mailbox import speakers
from inboxd.runtime.disk import save_private
from inboxd.values.address import Address, is_glob, name_matches
from inboxd.values.event import other_team_of, own_id
from inboxd.values.lineage import SENT_BY
from inboxd.values.steering import timing_of
from inboxd.values.times import parse_timestamp


def _note_typing() -> None:
    SENT_BY.set("agent" if speakers.enclosure() else "person")


class Person:
    def __init__(self, own: Sequence[Address], where: inboxd.Where) -> None:
        """`own` is the person's address in each of their teams, the nearest first."""
        self.own, self.where = own, where
        self.members: dict[str, InboxStatus] = {}  # by address, as last seen
        self.last_sent: Event | None = None
        self._look_file = f"{inboxd.settings(**where).state_dir}/last-look"
        self.last_look = 0.0  # when they last closed the dashboard, or left its window
        with suppress(OSError):
            self.last_look = os.path.getmtime(self._look_file)

    def look_away(self) -> None:
        self.last_look = time.time()
        with suppress(inboxd.FileError):
            save_private(self._look_file, b"", is_synced=False)

    def look_at(self, snapshot: inboxd.Snapshot) -> None:
        self.members = {f"{row.member}@{row.team}": row for row in snapshot.status.inboxes}
        self._note_sent([each for each in snapshot.events if self.has_address(each.sender_address)])
        if last := self.last_sent:
            self.last_sent = next((each for each in snapshot.revoked if each.id == last.id), last)

    def _note_sent(self, sent: list[Event]) -> list[Event]:
        """A snapshot can be older than the last send, so the timestamps decide."""
        known = [self.last_sent] if self.last_sent else []
        self.last_sent = max(
            reversed(known + sent), key=lambda each: parse_timestamp(each.timestamp) or 0,
            default=None,
        )  # fmt: skip
        return sent

    def has_address(self, address: str) -> bool:
        member, _, team = address.rpartition("@")
        return any(each.member == member and name_matches(team, each.team) for each in self.own)

    def reads(self, row: InboxStatus | None) -> bool:
        """An inbox that a program consumes is that program's, even under the person's name."""
        if not row or row.state != "unattended":
            return False
        return self.has_address(f"{row.member}@{row.team}")

    def is_stranded(self, row: InboxStatus) -> bool:
        """Whether mail waits for another member that nothing runs, as after a crash."""
        return bool(row.unread) and row.state == "unattended" and not self.reads(row)

    def address_in(self, team: str) -> str:
        """Who the person is to that team: a member of it, or else a visitor from their own."""
        for each in self.own:
            if name_matches(team, each.team) and not is_glob(team):
                return f"{each.member}@{team}"
        return self.own[0].member if is_glob(self.own[0].team) else str(self.own[0])

    def names(self) -> list[str]:
        """Whom the person can write to, each in its shortest form, the running ones first."""
        home = self._home()
        others = [row for row in self.members.values() if not self.reads(row)]
        others.sort(key=lambda row: (row.state == "unattended", row.team != home))
        return [row.member + f"@{row.team}" * (row.team != home) for row in others]

    def _home(self) -> str | None:
        teams = {row.team for row in self.members.values()}
        if self.own and not is_glob(team := self.own[0].team) and (team in teams or not teams):
            return team
        return teams.pop() if len(teams) == 1 else None

    async def recipient(self, typed: str) -> Address:
        """Raises for an unknown member, so that a typo is refused before the text is typed."""
        if not (typed := typed.strip()):
            raise inboxd.UsageError("There is no name yet.")
        teams = {row.team for row in self.members.values() if row.member == typed}
        address = Address.parse(typed, teams.pop() if len(teams) == 1 else self._home())
        if not any((row.agent, row.team) == address for row in self.members.values()):
            await inboxd.astatus(str(address), **self.where)
        return address

    async def send(self, to: Address, text: str, priority: str | None) -> list[Event]:
        sender = self.address_in(to.team)
        _note_typing()
        sent = await inboxd.asend(str(to), text, sender=sender, priority=priority, **self.where)
        return self._note_sent(sent)

    def route_of_reply(self, event: Event) -> tuple[str, str]:
        """From whom and to whom. A reply to what the person sent goes on to its recipient."""
        if not self.own or self.has_address(event.address):
            return event.address, event.sender_address
        to = event.address if self.has_address(event.sender_address) else event.sender_address
        return self.address_in(event.team), to

    async def reply(self, event: Event, text: str, priority: str | None) -> list[Event]:
        sender, to = self.route_of_reply(event)
        _note_typing()
        if sender == event.address:
            answer = await inboxd.areply(event, text, priority=priority, **self.where)
            return self._note_sent([answer])
        # `reply` would speak as the recipient, so anyone else sends into the thread.
        if is_glob(to):
            raise inboxd.UsageError(f"Only {event.member} can reply to a name like that.")
        where = self.where if other_team_of(event) else self.where | {"roots": event.root}
        sent = await inboxd.asend(to, text, sender=sender, thread=event, priority=priority, **where)
        return self._note_sent(sent)

    async def mark_read(self, event: Event) -> bool:
        """Other members' mail is left alone, and so is a reminder before its time."""
        is_due = not timing_of(event).is_early(time.time())
        if is_due and self.reads(self.members.get(event.address)):
            with suppress(inboxd.RefusedError):  # Claude Code reads this inbox itself
                await inboxd.aack(event, **self.where)
                return True
        return False

    async def unsend(self, event: Event, *, erase: bool) -> list[inboxd.Unsending]:
        """The person's own broadcast is taken back from all who were sent it."""
        name = (self.has_address(event.sender_address) and own_id(event)) or event.id
        try:
            return await inboxd.aunsend(name, erase=erase, **self.where)
        except inboxd.TooLateError as error:
            return error.results
