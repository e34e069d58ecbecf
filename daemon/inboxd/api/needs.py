"""What needs the person: the list of it, when the bell rings, and the terminal's title."""

import time
from collections.abc import Hashable
from typing import NamedTuple

from inboxd import Event, InboxStatus, Request, Snapshot, Task
from inboxd.api.person import Person
from inboxd.engine.tasks import STUCK, UNDER_WAY
from inboxd.values.event import QUIET, URGENT
from inboxd.values.protocol import UNANSWERED, WITHDRAWN, needs_verdict
from inboxd.values.steering import timing_of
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
    stuck: list[Task]  # stalled or failed
    given: list[Task]  # to the person, who has yet to answer them

    @classmethod
    def of(cls, snapshot: Snapshot, person: Person) -> "Needs":
        """A question that a running member will answer by itself needs nobody."""

        def needs_a_person(request: Request) -> bool:
            row = person.members.get(request.address)
            return needs_verdict(request) or not row or row.state not in ("busy", "idle")

        tasks = [each for each in snapshot.tasks if each.is_task]
        stuck = [each for each in tasks if each.state in STUCK]
        given = [
            each
            for each in tasks
            if each.state in UNDER_WAY and not each.is_request
            if person.reads(person.members.get(each.address))
            if not timing_of(each).is_early(time.time())
        ]
        listed = {each.id for each in stuck}
        asked = {each.id for each in (*snapshot.requests, *given)}
        unread = [
            each
            for each in snapshot.unread
            if each.id not in asked and person.reads(person.members.get(each.address))
            if not (each.is_request or each.type == WITHDRAWN)  # those need nobody any more
            if each.type != UNANSWERED  # its task is listed, for as long as that is stuck
        ]
        return cls(
            [row for row in snapshot.status.inboxes if row.state == "blocked"],
            [each for each in snapshot.requests if needs_a_person(each) and each.id not in listed],
            [each for each in snapshot.dead if each.id not in listed],
            sorted(unread, key=lambda each: each.priority != URGENT),
            snapshot.faults,
            [row for row in snapshot.status.inboxes if row.pending and person.is_stranded(row)],
            stuck,
            given,
        )

    def alarms(self) -> set[Hashable]:
        """The bell rings whenever this gains something."""
        return {
            *((row.root, row.team, row.member, row.reason) for row in self.blocked),
            *(each.id for each in self.requests if each.priority != QUIET),
            *((each.id, each.state) for each in self.stuck),
            *(each.id for each in self.unread if each.priority == URGENT),
        }

    def mail_counts(self) -> list[str]:
        counts: tuple[tuple[int, str], ...] = (
            (len(self.requests), "open request"),
            *(
                (sum(each.state == state for each in self.stuck), f"{state} task")
                for state in STUCK
            ),
            (len(self.given), "unanswered task"),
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
