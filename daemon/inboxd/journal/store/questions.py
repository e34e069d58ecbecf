"""Open questions, so that askers in any process each get their own answer."""

import time
from typing import NamedTuple

from inboxd.journal import rows
from inboxd.journal.connection import Database
from inboxd.journal.rows import Message
from inboxd.journal.transactions import transaction
from inboxd.values.address import agent_cli_file_name
from inboxd.values.event import PLAIN, Event


class _Question(NamedTuple):
    number: int
    member: bytes
    id: str
    own_id: str
    after_seq: int

    def is_answered_by(self, event: Event) -> bool:
        # An outside agent sees only the entry, so it may quote the entry's own id.
        return event.extra.get("reply_to") in (self.id, self.own_id)

    def may_be_answered_by(self, event: Event) -> bool:
        member = self.member.decode("utf-8", "surrogatepass")
        return (
            member in (event.sender, agent_cli_file_name(event.sender))
            and event.type == PLAIN
            and not event.extra.get("reply_to")
            and not event.extra.get("ask")
        )


@transaction
def add_question(
    db: Database, inbox_id: int, question: Event, after_seq: int, deadline: float
) -> int:
    member = question.member.encode("utf-8", "surrogatepass")
    inserted = db.execute(
        "INSERT INTO questions (inbox, member, id, own_id, after_seq, deadline)"
        " VALUES (?, ?, ?, ?, ?, ?)",
        (inbox_id, member, question.id, question.extra["msg_id"], after_seq, deadline),
    )
    return inserted.lastrowid or 0


@transaction
def withdraw_question(db: Database, number: int) -> None:
    # The row stays, so that its answer is not guessed to be another's.
    db.execute("UPDATE questions SET deadline = ? WHERE number = ?", (time.time(), number))


@transaction
def answer_to(db: Database, inbox_id: int, number: int) -> Message | None:
    """Hand out the inbox's answers, oldest question first, and return this question's."""
    found = db.execute(
        f"SELECT {', '.join(_Question._fields)} FROM questions WHERE inbox = ?"
        " AND answer IS NULL AND (deadline > ? OR number = ?) ORDER BY number",
        (inbox_id, time.time(), number),
    )
    if waiting := [_Question(*row) for row in found]:
        _hand_out(db, inbox_id, waiting)
    row = db.execute("SELECT answer FROM questions WHERE number = ?", (number,)).fetchone()
    return rows.message(db, row[0]) if row and row[0] else None


def _hand_out(db: Database, inbox_id: int, waiting: list[_Question]) -> None:
    taken = {
        seq for (seq,) in db.execute("SELECT answer FROM questions WHERE inbox = ?", (inbox_id,))
    }
    since = min(question.after_seq for question in waiting)
    # The plus makes SQLite go by seq, and not through the inbox's whole history.
    free = {
        message.seq: rows.event_of(db, message)
        for message in rows.messages(db, "+m.inbox = ? AND m.seq > ?", (inbox_id, since))
        if message.seq not in taken
    }
    for fits in (_Question.is_answered_by, _Question.may_be_answered_by):
        for question in list(waiting):
            fitting = (
                s for s, event in free.items() if s > question.after_seq and fits(question, event)
            )
            if seq := next(fitting, None):
                db.execute(
                    "UPDATE questions SET answer = ? WHERE number = ?", (seq, question.number)
                )
                waiting.remove(question)
                del free[seq]
