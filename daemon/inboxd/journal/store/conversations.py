"""Linking messages to their threads, requests to their verdicts, and questions to their answers."""

import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from inboxd.journal import locks, rows
from inboxd.journal.connection import Database
from inboxd.journal.rows import Message, Revoked, Role, State, Ties
from inboxd.journal.transactions import transaction
from inboxd.values import keys
from inboxd.values.address import Inbox, agent_cli_file_name
from inboxd.values.event import PLAIN, Event
from inboxd.values.keys import answered_id, own_id
from inboxd.values.protocol import WITHDRAWN, needs_verdict, request_id_of

_BATCH = 2000
_LOOK_BACK = 200  # how much of a member's latest mail shows whether it marks its answers
_CLOCK_SLACK = 2.0  # how far before its request a verdict may be dated


def ties_of(event: Event) -> Ties:
    role, request = Role.REQUEST if event.is_request else Role.OTHER, None
    if event.type != PLAIN:
        role = role if event.approved is None else Role.VERDICT
        if role is Role.VERDICT or needs_verdict(event) or event.type == WITHDRAWN:
            request = request_id_of(event)
    thread = event.thread if keys.joins_a_thread(event) else None
    return Ties(role, own_id(event), thread, answered_id(event), request)


def follow_arrivals(db: Database, inbox_id: int, linked: Sequence[tuple[int, Ties]]) -> None:
    """An inbox's new messages may close requests, and answer the questions that wait there."""
    if linked:
        _close_requests(db, linked)
        hand_out(db, inbox_id, [seq for seq, _ in linked])


def _close_requests(db: Database, linked: Iterable[tuple[int, Ties]]) -> None:
    """For messages that have just been linked. A request and its answer come in either order."""
    requests = set()
    for seq, ties in linked:
        if ties.role is Role.REQUEST:
            requests.add(seq)
        elif name := ties.answers or ties.request:
            columns = ("own_id", "id") if ties.answers else ("request",)
            requests.update(
                found
                for found in rows.named(db, columns, name)
                if rows.ties(db, found).role is Role.REQUEST
            )
    for seq in requests:
        if answers := _answers_to(db, rows.message(db, seq)):
            db.execute("UPDATE messages SET closed_by = ? WHERE seq = ?", (max(answers), seq))


def reopen_requests(db: Database, answer: int) -> None:
    """That answer has been revoked before anybody had it."""
    closed = db.execute(
        "SELECT seq FROM messages INDEXED BY messages_requests WHERE role = 1 AND closed_by = ?",
        (answer,),
    )
    for (seq,) in closed.fetchall():
        other = max(_answers_to(db, rows.message(db, seq)), default=None)
        db.execute("UPDATE messages SET closed_by = ? WHERE seq = ?", (other, seq))


def _answers_to(db: Database, request: Message) -> list[int]:
    """A verdict or a withdrawal closes a protocol request, and all that names it an `ask`."""
    ties = rows.ties(db, request.seq)
    found = [seq for name in (request.id, ties.own_id) for seq in rows.named(db, ["answers"], name)]
    found = [seq for seq in found if not _is_held_back(rows.message(db, seq))]
    if not needs_verdict(rows.event_of(db, request)):
        return found
    found += (
        seq
        for seq in rows.named(db, ["request"], ties.request)
        if not (rows.ties(db, seq).answers or _is_held_back(rows.message(db, seq)))
    )
    verdicts = [
        seq
        for seq in found
        if rows.ties(db, seq).role is Role.VERDICT and _is_from_the_asked(db, seq, request)
    ]
    return verdicts or [seq for seq in found if _withdraws(db, seq, request)]


def _is_held_back(answer: Message) -> bool:
    return bool(answer.not_before or answer.revoked in (Revoked.UNSENT, Revoked.EXPIRED))


def _withdraws(db: Database, seq: int, request: Message) -> bool:
    event = rows.event_of(db, message := rows.message(db, seq))
    is_from_the_asker = event.sender_address == rows.event_of(db, request).sender_address
    return event.type == WITHDRAWN and is_from_the_asker and message.inbox == request.inbox


def _is_from_the_asked(db: Database, seq: int, request: Message) -> bool:
    """A broadcast's copies share their ids, and another program may use a request id twice."""
    verdict = rows.message(db, seq)
    event = rows.event_of(db, verdict)
    sender, is_near = event.sender, verdict.inbox.team_folder == request.inbox.team_folder
    return (
        (team == request.inbox.team if (team := keys.other_team_of(event)) else is_near)
        and request.inbox.member in (sender, agent_cli_file_name(sender))
        and (bool(rows.ties(db, seq).answers) or verdict.dated >= request.dated - _CLOCK_SLACK)
    )


@transaction
def link_older(db: Database) -> bool:
    """Ties a batch of what release 0.1 recorded. Returns whether there may be more."""
    found = db.execute(
        "SELECT seq FROM messages INDEXED BY messages_unlinked WHERE role IS NULL LIMIT ?",
        (_BATCH,),
    ).fetchall()
    linked = [(seq, ties_of(rows.event_of(db, rows.message(db, seq)))) for (seq,) in found]
    if linked:
        columns = ", ".join(f"{name} = ?" for name in Ties._fields)
        db.executemany(
            f"UPDATE messages SET {columns} WHERE seq = ?", [(*ties, seq) for seq, ties in linked]
        )
        _close_requests(db, linked)
    return len(linked) == _BATCH


def note_activity(db: Database, moments: dict[Inbox, float]) -> None:
    """A member is active when it sends mail, and when its mail is marked read."""
    db.executemany(
        "INSERT INTO activity VALUES (?, ?) ON CONFLICT (inbox)"
        " DO UPDATE SET at = max(at, excluded.at)",
        [(rows.activity_key(inbox), min(at, time.time())) for inbox, at in moments.items()],
    )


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
        [(answerer, _encoded(text), seq) for seq in seqs],
    )


class _Question(NamedTuple):
    number: int
    member: bytes  # who was asked, with the team if that is not the asker's
    id: str
    own_id: str
    after_seq: int
    request: str | None  # its request id, if only a verdict answers it
    owner: str | None  # the asker's lock file; None if release 0.1 asks

    def is_answered_by(self, event: Event) -> bool:
        # An outside agent sees only the entry, so it may quote the entry's own id.
        named = keys.answered_ids(event)
        is_named = self.id in named or self.own_id in named
        if self.request is None:
            return is_named or self.shares(event)
        return event.approved is not None and (is_named or request_id_of(event) == self.request)

    def shares(self, event: Event) -> bool:
        """One answer to a batch is for each question in it."""
        return self.own_id in keys.also_answered_ids(event)


_QUESTION = ", ".join(_Question._fields)


class Answer(NamedTuple):
    message: Message
    event: Event
    is_guess: bool  # it names no question, and is only the next that the asked member sent


@transaction
def add_question(db: Database, inbox_id: int, question: Event, owner: str) -> int:
    """Call before the question is sent, so that whoever first sees the answer knows whose it is."""
    asked = question.address if keys.other_team_of(question) else question.member
    inserted = db.execute(
        "INSERT INTO questions (inbox, member, id, own_id, after_seq, deadline, request, owner)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (
            inbox_id, _encoded(asked), question.id,
            own_id(question), rows.last_seq(db), math.inf,
            request_id_of(question) if needs_verdict(question) else None, owner,
        ),
    )  # fmt: skip
    return inserted.lastrowid or 0


def _withdraw(db: Database, numbers: Sequence[int]) -> None:
    """Their askers have stopped waiting, so an answer that was kept for one is ordinary mail."""
    for number in numbers:
        # The row stays, so that its answer is not guessed to be another's.
        db.execute("UPDATE questions SET deadline = ? WHERE number = ?", (time.time(), number))
        db.execute(
            "UPDATE messages SET kept_for = NULL"
            " WHERE seq = (SELECT answer FROM questions WHERE number = ?)",
            (number,),
        )


withdraw_questions = transaction(_withdraw)


def withdraw_abandoned(db: Database) -> None:
    found = db.execute(
        "SELECT number, owner FROM questions WHERE deadline > ? AND owner IS NOT NULL",
        (time.time(),),
    )
    for number, owner in found.fetchall():
        if not locks.is_alive(db.state_dir, owner):
            _withdraw(db, [number])
            locks.remove_owner(db.state_dir, owner)


@transaction
def answers_to(
    db: Database, numbers: Collection[int], looked_through: int | None
) -> tuple[dict[int, Answer], int]:
    """The answers that these questions have, and the `looked_through` for the next call.

    A scan hands answers out, unless release 0.1 made it or a guess had to wait. So new messages
    are offered here too.
    """
    ours, first, answers = "FROM questions WHERE number >= ?1", min(numbers), {}
    if looked_through is None:
        (looked_through,) = db.execute(f"SELECT min(after_seq) {ours}", (first,)).fetchone()
    new = db.execute(
        f"SELECT inbox, seq FROM messages WHERE seq > ?2 AND +inbox IN (SELECT inbox {ours})",
        (first, looked_through),
    )
    undecided = []
    for inbox_id, seqs in groupby(sorted(new), itemgetter(0)):
        undecided += hand_out(db, inbox_id, [seq for _, seq in seqs])
    answered = db.execute(
        f"SELECT answer, {_QUESTION} {ours} AND +answer NOT NULL AND deadline > ?2",
        (first, time.time()),
    )
    for seq, *facts in answered.fetchall():
        if (question := _Question(*facts)).number in numbers:
            event = rows.event_of(db, message := rows.message(db, seq))
            answers[question.number] = Answer(message, event, not question.is_answered_by(event))
    return answers, min(undecided) - 1 if undecided else rows.last_seq(db)


def hand_out(db: Database, inbox_id: int, seqs: Sequence[int]) -> list[int]:
    """Offer an inbox's new messages to the questions that wait there. Returns those to offer again.

    Each is looked up by the ids that it names, so the cost grows with neither the number of
    questions nor the mail that has come since they were asked.
    """

    def waiting(index: str, condition: str, *values: object) -> Iterator[_Question]:
        found = db.execute(
            f"SELECT {_QUESTION} FROM questions q INDEXED BY questions_{index}"
            f" WHERE answer IS NULL AND deadline > ? AND {condition}",
            (time.time(), *values),
        )
        asked = map(_Question._make, found)
        return (q for q in asked if not q.owner or locks.is_alive(db.state_dir, q.owner))

    # An answer from release 0.2 goes to the asker's name in the team of the member who was asked.
    by_name = "(SELECT count(DISTINCT member) FROM inboxes WHERE id IN (q.inbox, ?)) = 1"
    if not next(waiting("open", by_name, inbox_id), None):
        return []
    new = [rows.message(db, seq) for seq in seqs]
    events = {each.seq: rows.event_of(db, each) for each in new if not _is_held_back(each)}
    for seq, event in events.items():
        ids = *keys.answered_ids(event), *keys.also_answered_ids(event)
        names = [(column, id_) for id_ in ids for column in ("own_id", "id")]
        if event.approved is not None:
            names.append(("request", request_id_of(event) or ""))
        for column, name in names:
            where = "inbox = ?" if column == "request" else by_name
            for question in list(
                waiting(f"by_{column}", f"{column} = ? AND {where}", name, inbox_id)
            ):
                # Request ids recur, and anybody who can send a text can write one into it.
                is_credible = column != "request" or (
                    seq > question.after_seq and question.member in _names_of_sender(event)
                )
                if is_credible and question.is_answered_by(event):
                    _give(db, question, seq, is_guess=False)
    undecided = []
    # Mail in a question's own thread is the better guess, so it is offered first.
    for seq, event in sorted(events.items(), key=lambda item: not keys.joins_a_thread(item[1])):
        if event.type != PLAIN or keys.is_an_answer(event) or keys.is_ask(event):
            continue
        condition = (
            "inbox = ? AND request IS NULL AND member IN (?, ?) AND after_seq < ?"
            " AND NOT EXISTS (SELECT 1 FROM questions WHERE answer = ?) ORDER BY number"
        )
        asked = waiting("open", condition, inbox_id, *_names_of_sender(event), seq, seq)
        if not (oldest := next((q for q in asked if _fits_its_thread(db, event, q)), None)):
            continue
        sent = next(rows.messages(db, "m.id = ?", (oldest.id,), "m.seq DESC"), None)
        if sent and _marks_its_answers(db, sent, event):
            continue
        if sent and _is_with_a_handler(db, sent):
            undecided.append(seq)
        else:
            _give(db, oldest, seq, is_guess=True)
    return undecided


def _names_of_sender(event: Event) -> list[bytes]:
    """Its two spellings, as a question names the member who was asked."""
    team = f"@{other}" if (other := keys.other_team_of(event)) else ""
    return [_encoded(name + team) for name in (event.sender, agent_cli_file_name(event.sender))]


def _fits_its_thread(db: Database, event: Event, question: _Question) -> bool:
    """What a handler sends joins the thread of the mail that it is handling."""
    if not keys.joins_a_thread(event) or event.thread == question.own_id:
        return True
    query = "SELECT 1 FROM messages WHERE id = ? AND thread = ?"
    return bool(db.execute(query, (question.id, event.thread)).fetchone())


def _marks_its_answers(db: Database, question: Message, unmarked: Event) -> bool:
    """Whether the writer of `unmarked` has lately named the mail that it answered.

    One name may be used both through inboxd and by another program, and each is judged alone.
    """
    is_foreign = keys.is_from_another_program(unmarked)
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
            is_alike = keys.is_from_another_program(answer) == is_foreign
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


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _give(db: Database, question: _Question, seq: int, is_guess: bool) -> None:
    db.execute("UPDATE questions SET answer = ? WHERE number = ?", (seq, question.number))
    db.execute(
        "UPDATE messages SET closed_by = ? WHERE own_id = ? AND closed_by IS NULL",
        (seq, question.own_id),
    )
    if not is_guess:
        # Like a claim, this ends with the asker's process, so an asker that dies loses nothing.
        db.execute("UPDATE messages SET kept_for = ? WHERE seq = ?", (question.owner, seq))
