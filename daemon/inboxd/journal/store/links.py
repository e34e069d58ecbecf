"""Linking messages to their threads and requests to their answers, for the reports on those."""

import time
from collections.abc import Iterable, Sequence

from inboxd.journal import rows
from inboxd.journal.connection import Database
from inboxd.journal.rows import Link, Message, Role
from inboxd.journal.transactions import transaction
from inboxd.values.address import Inbox, agent_cli_file_name
from inboxd.values.event import Event
from inboxd.values.lineage import answered_id, own_id, thread_of
from inboxd.values.protocol import WITHDRAWN, is_request, request_id_of

_BATCH = 2000
_CLOCK_SLACK = 2.0  # how far before its request a verdict may be dated


def link_of(event: Event) -> Link:
    role = Role.OTHER
    if event.approved is not None:
        role = Role.VERDICT
    elif is_request(event) or event.extra.get("ask") is True:
        role = Role.REQUEST
    names_one = role is Role.VERDICT or is_request(event) or event.type == WITHDRAWN
    request = request_id_of(event) if names_one else None
    thread = thread_of(event) if event.extra.get("thread") else None
    return Link(role, own_id(event), thread, answered_id(event), request)


def close_requests(db: Database, linked: Iterable[tuple[int, Link]]) -> None:
    """For messages that have just been linked. A request and its answer come in either order."""
    requests = set()
    for seq, link in linked:
        if link.role is Role.REQUEST:
            requests.add(seq)
        elif name := link.answers or link.request:
            columns = ("own_id", "id") if link.answers else ("request",)
            requests.update(
                found
                for found in rows.named(db, columns, name)
                if rows.link(db, found).role is Role.REQUEST
            )
    for seq in requests:
        if answers := _answers_to(db, rows.message(db, seq)):
            db.execute("UPDATE messages SET closed_by = ? WHERE seq = ?", (max(answers), seq))


def _answers_to(db: Database, request: Message) -> list[int]:
    """A verdict or a withdrawal closes a protocol request, and all that names it an `ask`."""
    link = rows.link(db, request.seq)
    found = [seq for name in (request.id, link.own_id) for seq in rows.named(db, ["answers"], name)]
    if not is_request(rows.event_of(db, request)):
        return found
    found += (s for s in rows.named(db, ["request"], link.request) if not rows.link(db, s).answers)
    verdicts = [
        seq
        for seq in found
        if rows.link(db, seq).role is Role.VERDICT and _is_from_the_asked(db, seq, request)
    ]
    return verdicts or [seq for seq in found if _withdraws(db, seq, request)]


def _withdraws(db: Database, seq: int, request: Message) -> bool:
    event = rows.event_of(db, message := rows.message(db, seq))
    is_from_the_asker = event.sender == rows.event_of(db, request).sender
    return event.type == WITHDRAWN and is_from_the_asker and message.inbox == request.inbox


def _is_from_the_asked(db: Database, seq: int, request: Message) -> bool:
    """A broadcast's copies share their ids, and another program may use a request id twice."""
    verdict = rows.message(db, seq)
    sender = rows.event_of(db, verdict).sender
    return (
        verdict.inbox.team_folder == request.inbox.team_folder
        and request.inbox.member in (sender, agent_cli_file_name(sender))
        and (bool(rows.link(db, seq).answers) or verdict.dated >= request.dated - _CLOCK_SLACK)
    )


@transaction
def link_older(db: Database) -> bool:
    """Link a batch of what release 0.1 recorded. Returns whether there may be more."""
    found = db.execute(
        "SELECT seq FROM messages INDEXED BY messages_unlinked WHERE role IS NULL LIMIT ?",
        (_BATCH,),
    ).fetchall()
    linked = [(seq, link_of(rows.event_of(db, rows.message(db, seq)))) for (seq,) in found]
    if linked:
        columns = ", ".join(f"{name} = ?" for name in Link._fields)
        db.executemany(
            f"UPDATE messages SET {columns} WHERE seq = ?", [(*link, seq) for seq, link in linked]
        )
        close_requests(db, linked)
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
