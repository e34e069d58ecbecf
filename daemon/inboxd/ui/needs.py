"""What needs the person: the list of it, when the bell rings, and the terminal's title."""

from collections.abc import Hashable
from typing import NamedTuple

from inboxd import Event, InboxStatus, Request, Snapshot
from inboxd.ui.person import Person
from inboxd.values.event import QUIET, URGENT
from inboxd.values.protocol import needs_verdict
from inboxd.values.text import counted, one_line


def _names_of(rows: list[InboxStatus]) -> str:
    more = f" and {len(rows) - 3} more" if rows[3:] else ""
    return ", ".join(one_line(row.member, 20) for row in rows[:3]) + more


class Needs(NamedTuple):
    blocked: list[InboxStatus]
    requests: list[Request]
    dead: list[Event]
    unread: list[Event]  # the person's own, less the requests
    faults: list[str]
    stopped: list[InboxStatus]  # members whose agent or hook has gone, and is owed mail

    @classmethod
    def of(cls, snapshot: Snapshot, person: Person) -> "Needs":
        """A question that a running member will answer by itself needs nobody."""

        def needs_a_person(request: Request) -> bool:
            row = person.members.get(request.address)
            return needs_verdict(request) or not row or row.state not in ("busy", "idle")

        asked = {each.id for each in snapshot.requests}
        unread = [
            each
            for each in snapshot.unread
            if each.id not in asked and person.reads(person.members.get(each.address))
        ]
        return cls(
            [row for row in snapshot.status.inboxes if row.state == "blocked"],
            list(filter(needs_a_person, snapshot.requests)),
            snapshot.dead,
            sorted(unread, key=lambda each: each.priority != URGENT),
            snapshot.faults,
            [row for row in snapshot.status.inboxes if row.pending and person.is_stranded(row)],
        )

    def alarms(self) -> set[Hashable]:
        """The bell rings whenever this gains something."""
        return {
            *((row.root, row.team, row.member, row.reason) for row in self.blocked),
            *(each.id for each in self.requests if each.priority != QUIET),
            *(each.id for each in self.unread if each.priority == URGENT),
        }

    def mail_counts(self) -> list[str]:
        counts = (
            (len(self.requests), "open request"),
            (len(self.dead), "dead message"),
            (len(self.unread), "unread message"),
        )
        return [counted(*each) for each in counts if each[0]]

    def title(self) -> str:
        members = (self.blocked, "blocked"), (self.stopped, "stopped")
        parts = [f"{_names_of(rows)} {state}" for rows, state in members if rows]
        parts += self.mail_counts()
        parts += [counted(len(self.faults), "fault")] if self.faults else []
        return f"inboxd: {', '.join(parts)}" if parts else "inboxd"
