"""Which message closes which request. This is the one matcher of answers.

A request's `closed_by` is what `requests`, `tasks`, `why` and a waiting `ask` all go by. A task
that needed no answer is closed by itself. The functions here run inside another verb's transaction,
or inside a migration.
"""

from collections.abc import Iterable, Sequence

from inboxd.journal import locks, rows
from inboxd.journal.rows import Database, Links, Message, Revoked, Role, TaskMark
from inboxd.values.address import Inbox, agent_cli_file_name
from inboxd.values.event import (
    PLAIN,
    Event,
    also_answered_ids,
    answered_id,
    inbox_of,
    is_progress,
    joins_a_thread,
    other_team_of,
    own_id,
)
from inboxd.values.protocol import QUESTION, UNANSWERED, WITHDRAWN, needs_verdict, request_id_of

_CLOCK_SLACK = 2.0  # how far before its request a verdict may be dated
_LEAVE_IT_OPEN = (Role.PROGRESS, Role.UNANSWERED)
AN_ASKER = "an `ask`"


def links_of(event: Event) -> Links:
    role, request, task = Role.REQUEST if event.is_request else Role.OTHER, None, TaskMark.NONE
    if event.is_task:
        role, task = Role.REQUEST, TaskMark.ASKED if role else TaskMark.TASK
    if event.type != PLAIN:
        role = role if event.approved is None else Role.VERDICT
        if role is Role.VERDICT or needs_verdict(event) or event.type in (QUESTION, WITHDRAWN):
            request = request_id_of(event)
    if (answers := answered_id(event)) and role is Role.OTHER:
        role = Role.PROGRESS if is_progress(event) else role
        role = Role.UNANSWERED if event.type == UNANSWERED else role
    thread = event.thread if joins_a_thread(event) else None
    return Links(role, own_id(event), thread, answers, request, task)


def close_requests(db: Database, linked: Iterable[tuple[int, Links]]) -> None:
    """For messages that have just arrived. A request and its answer come in either order."""
    requests = set()
    for seq, links in linked:
        if links.role is Role.REQUEST:
            requests.add(seq)
        if links.role in _LEAVE_IT_OPEN:
            continue
        if links.answers:
            others = also_answered_ids(rows.event_of(db, rows.message(db, seq)))
            db.executemany(
                "INSERT OR IGNORE INTO also_answers VALUES (?, ?)", [(each, seq) for each in others]
            )
            for name in (links.answers, *others):
                requests.update(_requests_named(db, ("own_id", "id"), name, seq))
        elif links.request and links.role is not Role.REQUEST:
            requests.update(_requests_named(db, ("request",), links.request, seq))
    for seq in requests:
        if answer := _closer(db, request := rows.message(db, seq)):
            close_with(db, request, answer)


def _requests_named(db: Database, columns: Sequence[str], name: str, answer: int) -> list[int]:
    named = rows.named(db, columns, name)
    requests = [seq for seq in named if rows.links(db, seq).role is Role.REQUEST]
    if not requests and _asker_of(db, name):
        # A quick answer can be seen before its question. No consumer may take it meanwhile.
        db.execute("UPDATE messages SET kept_for = ? WHERE seq = ?", (name, answer))
    return requests


def reopen_requests(db: Database, answer: int) -> None:
    """Undo what `answer` closed, since it has been revoked before anybody had it."""
    closed = db.execute(
        "SELECT seq FROM messages INDEXED BY messages_requests WHERE role = 1 AND closed_by = ?",
        (answer,),
    )
    for (seq,) in closed.fetchall():
        other = _closer(db, rows.message(db, seq))
        db.execute("UPDATE messages SET closed_by = ? WHERE seq = ?", (other and other.seq, seq))


def close_with(db: Database, request: Message, answer: Message, *, is_guess: bool = False) -> None:
    """If an `ask` waits for the answer, it is kept from consumers until that has ended."""
    db.execute("UPDATE messages SET closed_by = ? WHERE seq = ?", (answer.seq, request.seq))
    name = rows.links(db, request.seq).own_id
    if _asker_of(db, name) == answer.inbox_id:
        db.execute("UPDATE askers SET is_answered = 1 WHERE question = ?", (name,))
        db.execute(
            "UPDATE messages SET had_by = ?, kept_for = ? WHERE seq = ?",
            (AN_ASKER, None if is_guess else name, answer.seq),
        )


def close_as_handled(db: Database, seqs: Sequence[int]) -> None:
    """For the tasks among these. An answer that is seen later takes the task's own place."""
    for marks, some in rows.in_groups(seqs):
        db.execute(
            f"UPDATE messages SET closed_by = seq, task = {TaskMark.HANDLED}"
            f" WHERE seq IN ({marks}) AND task = {TaskMark.TASK} AND +closed_by IS NULL",
            some,
        )


def _asker_of(db: Database, own_id: str | None) -> int | None:
    """The inbox at which an `ask` waits for this question's answer, if one does."""
    row = db.execute("SELECT inbox, owner FROM askers WHERE question = ?", (own_id,)).fetchone()
    return row[0] if row and locks.is_alive(db.state_dir, row[1]) else None


def _closer(db: Database, request: Message) -> Message | None:
    """A protocol request's last verdict or its withdrawal; or else the first answer."""
    links = rows.links(db, request.seq)
    seqs = [seq for name in (request.id, links.own_id) for seq in rows.named(db, ["answers"], name)]
    shared = db.execute("SELECT message FROM also_answers WHERE request = ?", (links.own_id,))
    seqs += (seq for (seq,) in shared)
    by_request_id = {*rows.named(db, ["request"], links.request)} - {request.seq}
    seqs += (seq for seq in by_request_id if not rows.links(db, seq).answers)
    seqs = [seq for seq in seqs if rows.links(db, seq).role not in _LEAVE_IT_OPEN]
    found = [each for seq in sorted(seqs) if not is_held_back(each := rows.message(db, seq))]
    asker = _asker_of(db, links.own_id)
    answers = [each for each in found if asker in (None, each.inbox_id)]
    if not needs_verdict(rows.event_of(db, request)):
        closers = answers or [each for each in found if _withdraws(db, each, request)]
        return next(iter(closers), None)
    verdicts = [each for each in answers if _is_its_verdict(db, each, request)]
    closers = verdicts or [each for each in found if _withdraws(db, each, request)]
    return closers[-1] if closers else None


def is_held_back(answer: Message) -> bool:
    return bool(answer.not_before or answer.revoked in (Revoked.UNSENT, Revoked.EXPIRED))


def _withdraws(db: Database, message: Message, request: Message) -> bool:
    event = rows.event_of(db, message)
    is_from_the_asker = event.sender_address == rows.event_of(db, request).sender_address
    return event.type == WITHDRAWN and is_from_the_asker and message.inbox == request.inbox


def _is_its_verdict(db: Database, verdict: Message, request: Message) -> bool:
    """A broadcast's copies share their ids, and another program may use a request id twice."""
    links = rows.links(db, verdict.seq)
    return (
        links.role is Role.VERDICT
        and is_from_the_asked(rows.event_of(db, verdict), request.inbox)
        and (bool(links.answers) or verdict.dated >= request.dated - _CLOCK_SLACK)
    )


def is_from_the_asked(answer: Event, asked: Inbox) -> bool:
    team, is_near = other_team_of(answer), inbox_of(answer).team_folder == asked.team_folder
    names = answer.sender, agent_cli_file_name(answer.sender)
    return (team == asked.team if team else is_near) and asked.member in names
