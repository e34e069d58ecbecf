"""Threads, requests and answers."""

from collections.abc import Sequence
from typing import NamedTuple

from inboxd.journal import locks, rows
from inboxd.journal.reports.mail import Search
from inboxd.journal.rows import IS_WAITED_FOR, Database, Message, Revoked, Role, State
from inboxd.journal.transactions import transaction
from inboxd.runtime import cancel
from inboxd.values.address import Inbox, Scope
from inboxd.values.event import Event, answered_id
from inboxd.values.subscription import is_since

_UNIQUE_FROM = 12  # characters; a shorter id, such as "1", means something only within its team


class Asked(NamedTuple):
    request: Event
    answer: Event | None
    revoked: str | None


@transaction
def thread(db: Database, start: Message | str, search: Search) -> list[Event] | None:
    """What fits `search` of all that is linked to a message or a thread's id, in time order."""
    waiting = rows.named(db, ("thread", "own_id"), start) if isinstance(start, str) else [start.seq]
    found: dict[int, Message] = {}
    followed: set[object] = set()
    answers: set[int] = set()
    while waiting:
        if (seq := waiting.pop()) in found:
            continue
        cancel.checkpoint()
        found[seq] = message = rows.message(db, seq)
        links, team = rows.links(db, seq), message.inbox.team_folder
        if links.answers or links.role is Role.VERDICT:
            answers.add(seq)
        waiting += _other_ends(db, seq, links.request)
        for name in filter(None, (message.id, links.own_id, links.thread, links.answers)):
            is_unique = len(name) >= _UNIQUE_FROM
            if (key := name if is_unique else (name, team)) not in followed:
                followed.add(key)
                waiting += (
                    other
                    for other in rows.named(db, ("id", "own_id", "thread", "answers"), name)
                    if is_unique or rows.message(db, other).inbox.team_folder == team
                )
    # Within one millisecond, an answer comes after what it answers, whichever was seen first.
    ordered = sorted(found.values(), key=lambda m: (m.dated, m.seq in answers, m.seq))
    events = (rows.event_of(db, message) for message in ordered if _fits(db, message, search))
    return list(filter(search.wanted, events))[-search.limit :] if found else None


def _fits(db: Database, message: Message, search: Search) -> bool:
    return (
        search.scope.covers(message.inbox)
        and message.dated <= search.until
        and is_since(search.cutoff, message.dated, message.seen_at)
        and (
            not search.dead_only
            or any(each.state is State.DEAD for each in rows.deliveries_of(db, message.seq))
        )
    )


def _other_ends(db: Database, seq: int, request_id: str | None) -> list[int]:
    """What closed this request, or the request that this verdict closed."""
    found = db.execute(
        "SELECT a.seq FROM messages m JOIN messages a ON a.seq = m.closed_by WHERE m.seq = ?1"
        " UNION SELECT seq FROM messages WHERE request = ?2 AND closed_by = ?1",
        (seq, request_id),
    )
    return [other for (other,) in found]


@transaction
def requests(db: Database, scope: Scope, *, closed_too: bool) -> list[Asked]:
    """Oldest first. One in a team that has gone can no longer be answered, and is not open."""
    inboxes = set(rows.inboxes(db, scope, with_missing=closed_too).values())
    found = db.execute(
        "SELECT seq, inbox, revoked FROM messages INDEXED BY messages_requests"
        f" WHERE role = {Role.REQUEST} AND {IS_WAITED_FOR} AND same_as IS NULL"
        " AND not_before IS NULL"
        f" {'' if closed_too else 'AND closed_by IS NULL AND revoked IS NULL'} ORDER BY dated, seq"
    )
    return [
        Asked(rows.event_of(db, rows.message(db, seq)), _closer(db, seq), revoked)
        for seq, inbox, revoked in found.fetchall()
        if inbox in inboxes
    ]


def _closer(db: Database, seq: int) -> Event | None:
    found = rows.messages(
        db, "m.seq = (SELECT nullif(closed_by, seq) FROM messages WHERE seq = ?)", (seq,)
    )
    return next((rows.event_of(db, message) for message in list(found)), None)


def latest_answer(db: Database, message: Message) -> Event | None:
    """For a request, what closed it."""
    links = rows.links(db, message.seq)
    if links.role is Role.REQUEST:
        return _closer(db, message.seq)
    seqs = [seq for name in (message.id, links.own_id) for seq in rows.named(db, ["answers"], name)]
    answers = (rows.event_of(db, rows.message(db, seq)) for seq in sorted(seqs, reverse=True))
    return next((each for each in answers if each.sender_address == str(message.inbox)), None)


@transaction
def verdict_on(db: Database, request: Event) -> Event | None:
    seqs = rows.named(db, ["id"], request.id)
    return _closer(db, max(seqs)) if seqs else None


@transaction
def answers_given(db: Database, seqs: Sequence[int], answerer: str) -> dict[int, tuple[str, bool]]:
    """For each message that `reply` began to answer: the answer's own id, and whether it went."""
    query = (
        "SELECT message, msg_id, is_sent OR EXISTS (SELECT 1 FROM messages WHERE own_id = msg_id)"
        " FROM answers WHERE message = ? AND answerer = ?"
    )
    found = (row for seq in seqs for row in db.execute(query, (seq, answerer)).fetchall())
    return {seq: (msg_id, bool(is_sent)) for seq, msg_id, is_sent in found}


@transaction
def kept_answers(db: Database, seqs: Sequence[int], answerer: str) -> dict[int, str]:
    query = "SELECT message, text FROM kept_answers WHERE message = ? AND answerer = ?"
    found = (row for seq in seqs for row in db.execute(query, (seq, answerer)).fetchall())
    return {seq: text.decode("utf-8", "surrogatepass") for seq, text in found}


def _why_hopeless(db: Database, seq: int) -> str | None:
    if revoked := rows.message(db, seq).revoked:
        return f"the question {'has' if revoked == Revoked.EXPIRED else 'was'} {revoked}"
    return why_undeliverable(db, seq, (State.DEAD,))


def why_undeliverable(db: Database, seq: int, ends: Sequence[State]) -> str | None:
    """The cause, if its delivery came to one of these ends and no other consumer can take it."""
    consumers = {each.id: each for each in rows.subscriptions(db) if each.selection.mark_read}
    cause = None
    for each in rows.deliveries_of(db, seq):
        if stored := consumers.get(each.subscription):
            if each.state in ends:
                reason = db.execute(
                    "SELECT reason FROM failures WHERE message = ? AND subscription = ?"
                    " ORDER BY started_at DESC",
                    (seq, stored.id),
                ).fetchone()
                cause = f"its delivery to {stored.label} is {each.state}"
                cause += f" ({reason[0]})" if reason else ""
            elif each.state in (State.DONE, State.SKIPPED) or (
                each.state is not State.DROPPED and locks.is_alive(db.state_dir, stored.owner)
            ):
                return None
    return cause


@transaction
def question_of(db: Database, answer: Event) -> Event | None:
    """Of a broadcast's copies, the one that this answer's sender was given."""
    named = rows.named(db, ("own_id", "id"), answered_id(answer))
    copies = [rows.message(db, seq) for seq in named]
    chosen = min(copies, key=lambda each: str(each.inbox) != answer.sender_address, default=None)
    return chosen and rows.event_of(db, chosen)


@transaction
def hopeless_questions(db: Database, owner: str) -> dict[str, str]:
    """Why, by its own id, for each question that this process waits for in vain."""
    in_doubt = db.execute(
        "SELECT a.question, m.seq FROM askers a CROSS JOIN messages m ON m.own_id = a.question"
        " WHERE a.owner = ? AND NOT a.is_answered AND (m.revoked NOT NULL"
        " OR EXISTS (SELECT 1 FROM deliveries WHERE message = m.seq AND state = 'dead'))",
        (owner,),
    )
    causes = {question: _why_hopeless(db, seq) for question, seq in in_doubt.fetchall()}
    return {question: cause for question, cause in causes.items() if cause}


@transaction
def pressing_mail(db: Database, inbox: Inbox) -> list[Event]:
    """The open requests and the urgent mail there that none of its consumers has had yet."""
    row = rows.find_inbox(db, inbox)
    found = rows.messages(
        db,
        "m.seq IN (SELECT seq FROM messages INDEXED BY messages_requests"
        f"  WHERE role = {Role.REQUEST} AND closed_by IS NULL AND inbox = ?1 AND {IS_WAITED_FOR}"
        " UNION SELECT seq FROM messages INDEXED BY messages_urgent"
        "  WHERE rank < 0 AND inbox = ?1 AND gone_at IS NULL)"
        " AND NOT m.read AND m.consumed_by IS NULL AND m.gone_at IS NULL"
        " AND NOT EXISTS (SELECT 1 FROM askers WHERE question = m.kept_for)"
        f" AND {rows.IS_IN_ITS_TIME} AND NOT EXISTS (SELECT 1 FROM deliveries d"
        "  JOIN subscriptions s ON s.id = d.subscription WHERE d.message = m.seq AND s.consumer"
        f"  AND ({rows.WAS_HAD} OR d.state IN ('dead', 'dropped')))",
        (row.id if row else 0,),
    )
    return [rows.event_of(db, message) for message in list(found)]
