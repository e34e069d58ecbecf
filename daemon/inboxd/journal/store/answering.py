"""The askers that wait for an answer, and the answers that we owe or have sent for a handler.

An asker has a row for as long as it waits. Like a claim, the row counts only while its process
runs, so an asker that dies loses nothing.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from inboxd.journal import locks, rows
from inboxd.journal.closing import (
    close_as_handled,
    close_requests,
    close_with,
    is_from_the_asked,
    is_held_back,
)
from inboxd.journal.rows import Database, Message, Role, State, TaskMark
from inboxd.journal.transactions import transaction
from inboxd.values.address import agent_cli_file_name
from inboxd.values.event import PLAIN, Event, is_an_answer, is_from_another_program, joins_a_thread

_LOOK_BACK = 200  # how much of a member's latest mail shows whether it marks its answers


class Answer(NamedTuple):
    message: Message
    event: Event
    is_guess: bool  # it names no question, and is only the next that the asked member sent


@transaction
def begin_waiting(db: Database, question: str, inbox_id: int, owner: str) -> int:
    """Call this with the question's own id before it is sent. Its answer is due at `inbox_id`.

    Returns the last row, since only a message after that can be guessed to be the answer.
    """
    after = rows.last_seq(db)
    db.execute(
        "INSERT OR REPLACE INTO askers VALUES (?, ?, ?, ?, 0)", (question, inbox_id, after, owner)
    )
    close_requests(db, [(seq, rows.links(db, seq)) for seq in rows.named(db, ["own_id"], question)])
    return after


@transaction
def end_waiting(db: Database, questions: Sequence[str]) -> None:
    """An answer that was kept for one of these is ordinary mail again."""
    db.executemany("DELETE FROM askers WHERE question = ?", [(each,) for each in questions])


def forget_dead_askers(db: Database) -> None:
    for (owner,) in db.execute("SELECT DISTINCT owner FROM askers").fetchall():
        if not locks.is_alive(db.state_dir, owner):
            db.execute("DELETE FROM askers WHERE owner = ?", (owner,))
            locks.remove_owner(db.state_dir, owner)


@transaction
def answers_for(db: Database, owner: str, looked_through: int) -> tuple[dict[str, Answer], int]:
    """The answers to a process's questions, by their own ids; and the next `looked_through`."""
    looked_through, answers = _guess(db, owner, looked_through), {}
    found = db.execute(
        "SELECT a.question, m.seq FROM askers a CROSS JOIN messages q ON q.own_id = a.question"
        " CROSS JOIN messages m ON m.seq = q.closed_by AND m.inbox = a.inbox"
        " WHERE a.owner = ? AND a.is_answered",
        (owner,),
    )
    for question, seq in found.fetchall():
        links, message = rows.links(db, seq), rows.message(db, seq)
        is_guess = not links.answers and links.role is not Role.VERDICT
        answers[question] = Answer(message, rows.event_of(db, message), is_guess)
    return answers, looked_through


def _guess(db: Database, owner: str, after: int) -> int:
    """Close questions with new plain messages that name none. Returns the row to go on from."""
    unmarked = rows.messages(
        db,
        f"m.seq > ? AND (+m.role = {Role.OTHER} OR m.task = {TaskMark.TASK}) AND m.answers IS NULL"
        " AND +m.inbox IN (SELECT inbox FROM askers WHERE owner = ? AND NOT is_answered)"
        " AND NOT EXISTS (SELECT 1 FROM messages INDEXED BY messages_requests"
        "  WHERE role = 1 AND closed_by = m.seq)",
        (after, owner),
        "m.thread IS NULL, +m.seq",  # mail in a question's own thread is the better guess
    )
    undecided = []
    for message in list(unmarked):
        event = rows.event_of(db, message)
        if event.type != PLAIN or is_an_answer(event) or is_held_back(message):
            continue
        question = next(_questions_that_fit(db, message, event), None)
        if question and not _marks_its_answers(db, question, event):
            if _is_with_a_handler(db, question):
                undecided.append(message.seq)
            else:
                close_with(db, question, message, is_guess=True)
                close_as_handled(db, [message.seq])  # an answer is owed none of its own
    return min(undecided) - 1 if undecided else rows.last_seq(db)


def _questions_that_fit(db: Database, message: Message, event: Event) -> Iterator[Message]:
    """Oldest first. What a handler sends joins the thread of the mail that it is handling."""
    found = db.execute(
        "SELECT q.seq, a.owner, a.question, q.thread FROM askers a"
        " CROSS JOIN messages q ON q.own_id = a.question CROSS JOIN inboxes i ON i.id = q.inbox"
        " WHERE a.inbox = ? AND a.after_seq < ? AND NOT a.is_answered AND q.request IS NULL"
        " AND i.member IN (?, ?) ORDER BY q.seq",
        (
            message.inbox_id, message.seq,
            *(name.encode("utf-8", "surrogatepass")
              for name in (event.sender, agent_cli_file_name(event.sender))),
        ),
    )  # fmt: skip
    for seq, owner, *threads in found.fetchall():
        question = rows.message(db, seq)
        if (
            (not joins_a_thread(event) or event.thread in threads)
            and is_from_the_asked(event, question.inbox)
            and locks.is_alive(db.state_dir, owner)
        ):
            yield question


def _marks_its_answers(db: Database, question: Message, unmarked: Event) -> bool:
    """Whether the writer of `unmarked` has lately named the mail that it answered.

    One name may be used both through inboxd and by another program, and each is judged alone.
    """
    is_foreign = is_from_another_program(unmarked)
    latest = db.execute(
        "SELECT m.id, m.own_id, EXISTS (SELECT 1 FROM answers WHERE message = m.seq)"
        " FROM messages m INDEXED BY messages_by_date WHERE inbox = ? ORDER BY dated DESC LIMIT ?",
        (question.inbox_id, _LOOK_BACK),
    )
    for *names, was_answered_by_a_worker in latest.fetchall():
        if was_answered_by_a_worker and not is_foreign:
            return True
        for seq in (seq for name in names for seq in rows.named(db, ["answers"], name)):
            answer = rows.event_of(db, rows.message(db, seq))
            is_alike = is_from_another_program(answer) == is_foreign
            if is_alike and answer.type == PLAIN and answer.sender == unmarked.sender:
                return True
    return False


def _is_with_a_handler(db: Database, question: Message) -> bool:
    """Whether a consumer has yet to succeed with it. That one may still send a marked answer."""
    owners = {each.id: each.owner for each in rows.subscriptions(db) if each.selection.mark_read}
    states = {
        each.state
        for each in rows.deliveries_of(db, question.seq)
        if (owner := owners.get(each.subscription)) and locks.is_alive(db.state_dir, owner)
    }
    return State.DONE not in states and bool(states & {State.PENDING, State.RUNNING, State.DEAD})


@transaction
def note_answer(
    db: Database, seqs: Sequence[int], answerer: str, msg_id: str, *, is_sent: bool
) -> None:
    db.executemany(
        "INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?)",
        [(seq, answerer, msg_id, is_sent) for seq in seqs],
    )
    if is_sent:
        sent = [(seq, answerer) for seq in seqs]
        db.executemany("DELETE FROM kept_answers WHERE message = ? AND answerer = ?", sent)


@transaction
def keep_answer(db: Database, seqs: Sequence[int], answerer: str, text: str) -> None:
    db.executemany(
        "INSERT OR IGNORE INTO kept_answers SELECT seq, ?, ? FROM messages WHERE seq = ?",
        [(answerer, text.encode("utf-8", "surrogatepass"), seq) for seq in seqs],
    )


@transaction
def note_reported(db: Database, seqs: Sequence[int]) -> None:
    """The senders of these handled tasks know of that now, or can see it for themselves."""
    db.executemany(
        f"UPDATE messages SET task = {TaskMark.TASK} WHERE seq = ?", [(seq,) for seq in seqs]
    )
