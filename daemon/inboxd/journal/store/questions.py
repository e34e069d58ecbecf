"""Open questions, so that askers in any process each get their own answer."""

import math
import time
from typing import NamedTuple

from inboxd.journal import owners, rows
from inboxd.journal.connection import Database
from inboxd.journal.rows import Message
from inboxd.journal.transactions import transaction
from inboxd.values.address import agent_cli_file_name
from inboxd.values.event import PLAIN, Event
from inboxd.values.protocol import is_request, request_id_of


class _Question(NamedTuple):
    number: int
    member: bytes
    id: str
    own_id: str
    after_seq: int
    request: str | None  # its request id, if only a verdict answers it
    owner: str | None  # the asker's lock file; None if release 0.1 asks

    def is_answered_by(self, event: Event) -> bool:
        # An outside agent sees only the entry, so it may quote the entry's own id.
        named = event.extra.get("reply_to_msg_id"), event.extra.get("reply_to")
        is_named = self.id in named or self.own_id in named
        if self.request is None:
            return is_named or self.shares(event)
        return event.approved is not None and (is_named or request_id_of(event) == self.request)

    def shares(self, event: Event) -> bool:
        """One answer to a batch is for each question in it."""
        others = event.extra.get("also_reply_to")
        return isinstance(others, list) and self.own_id in others

    def may_be_answered_by(self, event: Event) -> bool:
        member = self.member.decode("utf-8", "surrogatepass")
        return (
            self.request is None
            and member in (event.sender, agent_cli_file_name(event.sender))
            and event.type == PLAIN
            and not any(event.extra.get(key) for key in ("reply_to", "reply_to_msg_id", "ask"))
        )


class Answer(NamedTuple):
    message: Message
    event: Event
    is_guess: bool


@transaction
def add_question(db: Database, inbox_id: int, question: Event, owner: str) -> int:
    """Call before the question is sent, so that whoever first sees the answer knows whose it is."""
    inserted = db.execute(
        "INSERT INTO questions (inbox, member, id, own_id, after_seq, deadline, request, owner)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (
            inbox_id, question.member.encode("utf-8", "surrogatepass"), question.id,
            question.extra["msg_id"], rows.last_seq(db), math.inf,
            request_id_of(question) if is_request(question) else None, owner,
        ),
    )  # fmt: skip
    return inserted.lastrowid or 0


def _withdraw(db: Database, number: int) -> None:
    # The row stays, so that its answer is not guessed to be another's.
    db.execute("UPDATE questions SET deadline = ? WHERE number = ?", (time.time(), number))


withdraw_question = transaction(_withdraw)


def withdraw_abandoned(db: Database) -> None:
    found = db.execute(
        "SELECT number, owner FROM questions WHERE deadline > ? AND owner IS NOT NULL",
        (time.time(),),
    )
    for number, owner in found.fetchall():
        if not owners.is_alive(db.state_dir, owner):
            _withdraw(db, number)
            owners.remove(db.state_dir, owner)


@transaction
def answer_to(db: Database, inbox_id: int, number: int) -> Answer | None:
    hand_out(db, inbox_id)  # the scan has done it, unless release 0.1 did the scan
    row = db.execute(
        f"SELECT answer, {', '.join(_Question._fields)} FROM questions WHERE number = ?", (number,)
    ).fetchone()
    if not row or not row[0]:
        return None
    event = rows.event_of(db, message := rows.message(db, row[0]))
    return Answer(message, event, is_guess=not _Question(*row[1:]).is_answered_by(event))


def hand_out(db: Database, inbox_id: int) -> None:
    """Give each waiting question its answer, the oldest question first."""
    found = db.execute(
        f"SELECT {', '.join(_Question._fields)} FROM questions INDEXED BY questions_open"
        " WHERE inbox = ? AND answer IS NULL AND deadline > ? ORDER BY number",
        (inbox_id, time.time()),
    )
    asked = map(_Question._make, found.fetchall())
    waiting = [q for q in asked if not q.owner or owners.is_alive(db.state_dir, q.owner)]
    if not waiting:
        return
    since = min(question.after_seq for question in waiting)
    # The plus makes SQLite go by seq, and not through the inbox's whole history.
    messages = list(rows.messages(db, "+m.inbox = ? AND m.seq > ?", (inbox_id, since)))
    events = {message.seq: rows.event_of(db, message) for message in messages}
    taken = {
        seq for (seq,) in db.execute("SELECT answer FROM questions WHERE answer > ?", (since,))
    }
    for is_guess in (False, True):
        for question in list(waiting):
            fitting = (
                seq
                for seq, event in events.items()
                if seq > question.after_seq
                and (
                    seq not in taken and question.may_be_answered_by(event)
                    if is_guess
                    else question.is_answered_by(event)
                )
            )
            if seq := next(fitting, None):
                _give(db, question, seq, is_guess)
                waiting.remove(question)
                taken.add(seq)


def _give(db: Database, question: _Question, seq: int, is_guess: bool) -> None:
    db.execute("UPDATE questions SET answer = ? WHERE number = ?", (seq, question.number))
    db.execute(
        "UPDATE messages SET closed_by = ? WHERE own_id = ? AND closed_by IS NULL",
        (seq, question.own_id),
    )
    if not is_guess:
        # Like a claim, this ends with the asker's process, so an asker that dies loses nothing.
        db.execute("UPDATE messages SET kept_for = ? WHERE seq = ?", (question.owner, seq))
