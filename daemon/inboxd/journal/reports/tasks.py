"""What the journal knows of each task and `ask`. engine/tasks.py makes a state of it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from inboxd.journal import rows
from inboxd.journal.reports.conversations import why_undeliverable
from inboxd.journal.rows import DELIVERIES, WAS_HAD, Database, Message, Role, State, TaskMark
from inboxd.journal.transactions import transaction
from inboxd.mailbox import remotes
from inboxd.runtime import cancel
from inboxd.values.address import Inbox
from inboxd.values.event import Event, joins_a_thread, senders_inbox, shortened
from inboxd.values.subscription import SESSION_PREFIX, Action

_LOOK_BACK = 200  # how much of its sender's earlier mail is searched for a task's parent
# Mail that has followed its member to another name has a copy under each, and the last one counts.
_TASKS = (
    f"FROM messages t INDEXED BY messages_requests WHERE role = {Role.REQUEST} AND request IS NULL"
    " AND same_as IS NULL AND NOT (task AND length(own_id) > 30 AND EXISTS"
    "  (SELECT 1 FROM messages WHERE own_id = t.own_id AND seq > t.seq AND task))"
)
_OPEN = "closed_by IS NULL AND coalesce(revoked, '') NOT IN ('unsent', 'erased')"


class TaskRecord(NamedTuple):
    message: Message
    event: Event
    closer: Event | None  # the task itself, if it needed no answer
    closed_at: float | None
    holder: str | None  # the action of the consumer that has had it, or "" for any other reader
    is_settled: bool  # its holder's work on the delivery has ended
    is_queued: bool  # for some subscription of this journal's
    failure: str | None
    progress: Event | None  # the latest
    notice: Event | None  # the `task_unanswered` that nothing has outdated
    notices: int
    parent: str | None

    @property
    def has_crossed(self) -> bool:
        return self.message.consumed_by == remotes.SUBSCRIPTION


@transaction
def tasks(
    db: Database, since: float | None, most: int | None = None, longest: int | None = None
) -> list[TaskRecord]:
    """The open ones and those that have ended `since`, oldest first.

    With `most`, the rest of a long queue is left out. `longest` cuts the texts.
    """
    seqs = _select(db, f"{_OPEN} ORDER BY NOT read, dated LIMIT ?", -1 if most is None else most)
    if since is not None:
        ended = (
            "max(coalesce((SELECT seen_at FROM messages WHERE seq = t.closed_by), seen_at),"
            " coalesce((SELECT max(started_at) FROM deliveries WHERE message = t.seq), 0))"
        )
        seqs += _select(db, f"NOT ({_OPEN}) AND {ended} >= ?", since)
    return _records(db, seqs, longest)


@transaction
def tasks_in_motion(db: Database, gone: Sequence[Inbox]) -> list[TaskRecord]:
    """The open ones that may have stalled or failed, or that another may be waiting for."""
    ids = [row.id for inbox in gone if (row := rows.find_inbox(db, inbox))]
    is_in_motion = (
        "(read OR consumed_by NOT NULL OR gone_at NOT NULL OR thread NOT NULL"
        f" OR inbox IN ({','.join(map(str, ids))})"
        " OR EXISTS (SELECT 1 FROM deliveries d WHERE message = t.seq"
        f"  AND (state != 'pending' OR {WAS_HAD})))"
    )
    return _records(db, _select(db, f"{_OPEN} AND {is_in_motion}"))


@transaction
def inboxes_with_tasks(db: Database) -> list[Inbox]:
    found = db.execute(
        "SELECT root, team, member FROM inboxes WHERE id IN (SELECT inbox FROM messages"
        f" INDEXED BY messages_requests WHERE role = {Role.REQUEST} AND task AND {_OPEN})"
    )
    return [rows.decode_inbox(*names) for names in found]


@transaction
def task_at(db: Database, message: Message) -> TaskRecord | None:
    """None if it is neither a task nor an `ask`. An earlier copy leads to the last."""
    links = rows.links(db, message.seq)
    if links.role is not Role.REQUEST or links.request:
        return None
    copies = rows.named(db, ["own_id"], links.own_id) if links.task else []
    is_unique = len(links.own_id or "") > 30
    return _record(db, max(copies) if copies and is_unique else message.seq, None)


@transaction
def unreported_tasks(db: Database) -> list[TaskRecord]:
    """Some of those that a handler has closed since the last `note_reported`."""
    query = f"SELECT seq FROM messages WHERE task = {TaskMark.HANDLED} LIMIT 500"
    return _records(db, [seq for (seq,) in db.execute(query).fetchall()])


def _select(db: Database, condition: str, *values: Any) -> list[int]:
    return [seq for (seq,) in db.execute(f"SELECT seq {_TASKS} AND {condition}", values)]


def _records(db: Database, seqs: Iterable[int], longest: int | None = None) -> list[TaskRecord]:
    records = [_record(db, seq, longest) for seq in seqs]
    return sorted(records, key=lambda each: (each.message.dated, each.message.seq))


def _record(db: Database, seq: int, longest: int | None) -> TaskRecord:
    def event_of(message: Message | None) -> Event | None:
        return message and shortened(rows.event_of(db, message), longest)

    cancel.checkpoint()
    message, links = rows.message(db, seq), rows.links(db, seq)
    event = shortened(rows.event_of(db, message), longest)
    closed_by, had_by = db.execute(
        "SELECT closed_by, had_by FROM messages WHERE seq = ?", (seq,)
    ).fetchone()
    closer = next(rows.messages(db, "m.seq = ?", (closed_by,)), None)
    action, state, started_at = db.execute(
        f"SELECT s.action, d.state, d.started_at FROM {DELIVERIES} WHERE d.message = ?"
        f" AND s.consumer AND ({WAS_HAD} OR d.state = 'done') ORDER BY d.started_at DESC",
        (seq,),
    ).fetchone() or (None, None, 0)
    if not action and (reader := message.consumed_by or had_by or "").startswith(SESSION_PREFIX):
        action = Action.SESSION  # whose subscription has been forgotten
    elif not action and (message.consumed_by or not message.is_unread):
        action = "" if reader not in rows.Revoked.__members__.values() else None
    reports = {
        role: list(
            rows.messages(
                db,
                "m.answers IN (?, ?) AND +m.role = ? AND m.same_as IS NULL",
                (links.own_id, message.id, role),
                "+m.seq",
            )
        )
        for role in (Role.PROGRESS, Role.UNANSWERED)
    }
    progress, notice = (next(reversed(each), None) for each in reports.values())
    # A report of progress, or another try at delivering it, shows that the work has gone on.
    is_tried_again = notice and message.consumed_by != remotes.SUBSCRIPTION
    if notice and (
        (progress and progress.seq > notice.seq)
        or (is_tried_again and (started_at or 0) > notice.seen_at)
    ):
        notice = None
    return TaskRecord(
        message, event, event_of(closer), closer and max(closer.seen_at, started_at or 0), action,
        state == State.DONE or not message.is_unread, bool(rows.deliveries_of(db, seq)),
        None if closer else why_undeliverable(db, seq, (State.DEAD, State.DROPPED)),
        event_of(progress), event_of(notice), len(reports[Role.UNANSWERED]),
        _parent_of(db, message, event),
    )  # fmt: skip


def _parent_of(db: Database, child: Message, event: Event) -> str | None:
    """The task that its sender was at work on: in the same thread, or else its latest.

    What an agent sends at its person's prompt begins a thread, and so has no parent.
    """
    if not (joins_a_thread(event) and (home := rows.find_inbox(db, senders_inbox(event)))):
        return None
    row = db.execute(
        "SELECT id, coalesce(thread, own_id) = ?5 AS is_in_its_thread, read OR EXISTS"
        f" (SELECT 1 FROM deliveries d WHERE message = p.seq AND {WAS_HAD}) AS was_had"
        " FROM (SELECT * FROM messages INDEXED BY messages_by_date"
        "  WHERE inbox = ?1 AND dated <= ?2 ORDER BY dated DESC LIMIT ?3) p"
        f" WHERE role = {Role.REQUEST} AND request IS NULL AND seq != ?4 AND revoked IS NULL"
        " AND NOT EXISTS (SELECT 1 FROM messages"
        "  WHERE seq = p.closed_by AND seq != p.seq AND dated < ?2)"
        " AND (is_in_its_thread OR was_had AND closed_by IS NOT seq AND NOT EXISTS"
        f"  (SELECT 1 FROM messages WHERE answers = p.own_id AND +role = {Role.UNANSWERED}))"
        " ORDER BY is_in_its_thread DESC, was_had DESC, dated DESC",
        (home.id, child.dated, _LOOK_BACK, child.seq, event.thread),
    ).fetchone()
    return row[0] if row else None
