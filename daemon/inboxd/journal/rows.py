"""The journal's rows as values, and the look-ups that `store` and `reports` both need."""

import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from enum import IntEnum, StrEnum
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from inboxd.journal import locks
from inboxd.mailbox import remotes
from inboxd.mailbox.document import decode_entry
from inboxd.values.address import Address, Inbox, Scope
from inboxd.values.event import REVOKED, Event, Revocation, make_event
from inboxd.values.steering import Timing
from inboxd.values.subscription import Action, Filter, Selection


class Database(sqlite3.Connection):
    """The open journal, as a `@transaction` function is given it."""

    state_dir: str
    generation: int  # goes up when the file is replaced, since row numbers then mean nothing


class State(StrEnum):
    """A delivery's state. It goes between the first two until it reaches one of the others."""

    PENDING = "pending"
    RUNNING = "running"
    DONE = "done"
    DEAD = "dead"  # out of attempts, until a person retries or drops it
    DROPPED = "dropped"  # given up by a person
    SKIPPED = "skipped"  # somebody else read it first, it was revoked, or its handler left it


class Revoked(StrEnum):
    """Why a message is delivered no more."""

    UNSENT = "unsent"
    EXPIRED = "expired"
    ERASED = "erased"  # too late to be unsent


# Conditions on deliveries `d`, their messages `m` and their subscriptions `s`. The first two are
# spelt as in their indexes, or SQLite could not use those.
IS_OPEN = "d.state != 'done' AND d.state != 'dropped' AND d.state != 'skipped'"
IS_PENDING = "d.state = 'pending'"
# A running delivery with no claim was left by a process that died, and another took it over.
IS_IDLE = f"({IS_PENDING} OR d.state = 'running' AND NOT d.claimed)"
# A consumer leaves alone what is consumed, and what was marked read before its first attempt.
IS_READ_BY_OTHERS = "(m.consumed_by IS NOT NULL OR m.read AND NOT d.attempts AND NOT d.insist)"
# A consumer that is not running has not yet skipped these, but they are no longer owed to it.
IS_AS_GOOD_AS_SKIPPED = f"(s.consumer AND {IS_IDLE} AND {IS_READ_BY_OTHERS})"
# A claim sets `started_at`, and `unseen_at` stays the same until a handler is given the message.
WAS_HAD = "d.started_at IS NOT d.unseen_at"
CLOSER = "close"  # what has consumed a closed task, and a withdrawal that nobody need read
IS_IN_ITS_TIME = "m.not_before IS NULL AND m.revoked IS NULL"
_JOINS = "CROSS JOIN messages m ON m.seq = d.message JOIN subscriptions s ON s.id = d.subscription"
DELIVERIES = f"deliveries d {_JOINS}"
OPEN_DELIVERIES = f"deliveries d INDEXED BY deliveries_open {_JOINS} AND {IS_OPEN}"


class QueueKey(NamedTuple):
    """A delivery's place in its subscription's queue for one inbox. The least goes first."""

    rank: int  # 0, or less for mail that goes ahead of what came before it
    seq: int  # the order of arrival


T = TypeVar("T")

QUEUE_START = QueueKey(0, 0)
URGENT_RANK = -1
_LARGEST_GROUP = 512  # old releases of SQLite take 999 parameters at most


def in_groups(values: Sequence[T]) -> Iterator[tuple[str, Sequence[T]]]:
    """The marks and the values for an `IN (...)`, which costs less than a statement for each."""
    for start in range(0, len(values), _LARGEST_GROUP):
        yield ",".join("?" * len(group := values[start : start + _LARGEST_GROUP])), group


class InboxRow(NamedTuple):
    id: int
    revision: int = 0
    file: str | None = None
    away_since: float | None = None
    missing: bool = False
    checksum: str | None = None


def decode_inbox(root: bytes, team: bytes, member: bytes) -> Inbox:
    return Inbox(os.fsdecode(root), os.fsdecode(team), os.fsdecode(member))


def encode_inbox(inbox: Inbox) -> list[bytes]:
    return [os.fsencode(name) for name in inbox]


def find_inbox(db: Database, inbox: Inbox) -> InboxRow | None:
    row = db.execute(
        f"SELECT {', '.join(InboxRow._fields)} FROM inboxes"
        " WHERE root = ? AND team = ? AND member = ?",
        encode_inbox(inbox),
    ).fetchone()
    return InboxRow(*row) if row else None


def inboxes(
    db: Database, scope: Scope | None = None, *, with_missing: bool = False
) -> dict[Inbox, int]:
    rows = db.execute(
        "SELECT id, root, team, member FROM inboxes WHERE NOT missing OR ? ORDER BY id",
        (with_missing,),
    )
    found = {decode_inbox(*names): inbox_id for inbox_id, *names in rows}
    return {inbox: id_ for inbox, id_ in found.items() if not scope or scope.covers(inbox)}


class Message(NamedTuple):
    inbox: Inbox
    inbox_id: int
    seq: int
    id: str
    seen_at: float
    dated: float
    read: bool
    consumed_by: str | None
    gone_at: float | None  # set too if its inbox is missing
    not_before: float | None  # set while it waits for its time
    revoked: str | None

    @property
    def is_unread(self) -> bool:
        return not self.read and self.consumed_by is None and self.gone_at is None


def messages(
    db: Database, condition: str, parameters: Sequence[Any] = (), order: str = "m.seq"
) -> Iterator[Message]:
    rows = db.execute(
        "SELECT i.root, i.team, i.member, i.id, m.seq, m.id, m.seen_at, m.dated, m.read,"
        " m.consumed_by, coalesce(m.gone_at, CASE WHEN i.missing THEN i.away_since END),"
        " m.not_before, m.revoked"
        f" FROM messages m CROSS JOIN inboxes i ON i.id = m.inbox WHERE {condition}"
        f" ORDER BY {order}",
        parameters,
    )
    return (Message(decode_inbox(*row[:3]), *row[3:]) for row in rows)


def message(db: Database, seq: int) -> Message:
    (found,) = messages(db, "m.seq = ?", (seq,))
    return found


def source_of(db: Database, seq: int) -> bytes:
    source: bytes = db.execute("SELECT source FROM entries WHERE message = ?", (seq,)).fetchone()[0]
    return source


def event_of(db: Database, message: Message) -> Event:
    entry = decode_entry(source_of(db, message.seq))
    if message.revoked in (Revoked.UNSENT, Revoked.EXPIRED):
        entry = entry | {REVOKED: Revocation(message.revoked)}
    return make_event(message.inbox, message.id, entry)


class Role(IntEnum):
    OTHER = 0
    REQUEST = 1  # a protocol request, an `ask` or a task
    VERDICT = 2
    # These two name a task, and leave it open.
    PROGRESS = 3
    UNANSWERED = 4


class TaskMark(IntEnum):
    NONE = 0
    TASK = 1
    HANDLED = 2  # a handler has closed it, which its sender's machine may not know yet
    ASKED = 3  # an `ask` that is a task too


# Of a request: its sender waits for it, or once did.
IS_WAITED_FOR = f"task IN ({TaskMark.NONE}, {TaskMark.ASKED})"


class Links(NamedTuple):
    role: Role
    own_id: str | None
    thread: str | None  # None for a thread's first message
    answers: str | None  # the id or own id of the message that it answers
    request: str | None  # the request id of a request, or of a verdict
    task: int  # a TaskMark


def links(db: Database, seq: int) -> Links:
    query = f"SELECT {', '.join(Links._fields)} FROM messages WHERE seq = ?"
    role, *names = db.execute(query, (seq,)).fetchone()
    return Links(Role(role or 0), *names)


class Arrival(NamedTuple):
    """A message that a scan has just added."""

    seq: int
    id: str
    fingerprint: bytes
    source: bytes
    read: int
    dated: float
    has_date: bool
    sender: tuple[str | None, str]  # its team, if that is another, and its name
    links: Links
    is_urgent: bool
    timing: Timing


def named(db: Database, columns: Sequence[str], name: str | None) -> list[int]:
    """The messages that have `name` in one of these columns."""
    queries = (f"SELECT seq FROM messages WHERE {c} = ?1 AND same_as IS NULL" for c in columns)
    return [seq for (seq,) in db.execute(" UNION ".join(queries), (name,))] if name else []


def activity_key(inbox: Inbox) -> bytes:
    return inbox.path.encode("utf-8", "surrogatepass")


def last_seq(db: Database) -> int:
    row = db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'messages'").fetchone()
    return int(row[0]) if row else 0


# Messages `m` that are consumed and still lack their read flag.
FLAGS_OWED = (
    "messages m INDEXED BY flags_owed JOIN inboxes i ON i.id = m.inbox"
    " WHERE consumed_by IS NOT NULL AND NOT read AND gone_at IS NULL AND NOT missing"
)


def flags_owed(db: Database, inbox_id: int) -> set[int]:
    return {
        seq for (seq,) in db.execute(f"SELECT seq FROM {FLAGS_OWED} AND inbox = ?", (inbox_id,))
    }


def encode_selection(selected: Selection) -> str:
    """Stored texts are compared to tell whether a subscription has changed, so keep this form."""
    filter_ = selected.filter
    return json.dumps(
        {
            "roots": sorted(selected.scope.roots),
            "inboxes": [[each.member, each.team] for each in selected.scope.addresses],
            "filter": [filter_.types, filter_.skip_types, filter_.senders, filter_.kind],
            "mark_read": selected.mark_read,
            "force": selected.force,
        }
    )


@lru_cache(maxsize=256)
def decode_selection(text: str) -> Selection:
    keys = json.loads(text)
    types, skip_types, senders, kind = keys["filter"]
    return Selection(
        Scope(tuple(keys["roots"]), tuple(Address(*each) for each in keys["inboxes"])),
        Filter(tuple(types), tuple(skip_types), tuple(senders), kind),
        keys["mark_read"],
        keys["force"],
    )


class Stored(NamedTuple):
    """A subscription as any process can know it: what it selects, but not its handler."""

    selection: Selection
    generation: int
    id: int
    name: str | None
    action: str
    started_at: float
    cutoff: float
    active: bool
    owner: str
    pid: int

    @property
    def label(self) -> str:
        return self.name or f"{self.action}#{self.id}"

    @property
    def ends_tasks(self) -> bool:
        """Whether its success is the work done. An agent or a reader has then only been told."""
        is_a_worker = self.action in (Action.COMMAND, Action.CALLBACK, Action.LISTEN)
        return is_a_worker and self.selection.mark_read and self.name != remotes.SUBSCRIPTION

    def covers(self, inbox: Inbox) -> bool:
        return self.selection.scope.covers(inbox)


def subscriptions(db: Database) -> list[Stored]:
    rows = db.execute(
        f"SELECT selection, {', '.join(Stored._fields[2:])} FROM subscriptions ORDER BY id"
    )
    return [Stored(decode_selection(row[0]), db.generation, *row[1:]) for row in rows]


class Delivery(NamedTuple):
    seq: int
    subscription: int
    state: State
    attempts: int
    claimed: bool
    due_at: float
    note: str | None


def deliveries(
    db: Database, tables: str, condition: str = "1", parameters: Sequence[Any] = ()
) -> list[Delivery]:
    rows = db.execute(
        f"SELECT d.message, d.subscription, CASE WHEN {IS_AS_GOOD_AS_SKIPPED} THEN 'skipped'"
        f" ELSE d.state END, d.attempts, d.claimed, d.due_at, d.note FROM {tables}"
        f" WHERE {condition}",
        parameters,
    )
    return sorted(Delivery(row[0], row[1], State(row[2]), *row[3:]) for row in rows)


def deliveries_of(db: Database, seq: int) -> list[Delivery]:
    return deliveries(db, DELIVERIES, "d.message = ?", (seq,))


class Count(NamedTuple):
    subscription: int
    inbox: Inbox
    pending: int  # running ones included
    dead: int
    oldest: float | None  # the date of the oldest that is pending


def counts(db: Database) -> list[Count]:
    rows = db.execute(
        "SELECT d.subscription, d.inbox, sum(d.state != 'dead'), sum(d.state = 'dead'),"
        f" min(CASE WHEN d.state != 'dead' THEN m.dated END) FROM {OPEN_DELIVERIES}"
        f" WHERE NOT {IS_AS_GOOD_AS_SKIPPED} GROUP BY d.subscription, d.inbox"
    ).fetchall()
    names = {id_: inbox for inbox, id_ in inboxes(db, with_missing=True).items()} if rows else {}
    return [Count(row[0], names[row[1]], *row[2:]) for row in rows]


def setting(db: Database, key: str, default: float) -> float:
    row = db.execute("SELECT value FROM settings WHERE key = ?", (key,)).fetchone()
    return float(row[0]) if row else default


def is_claimed(db: Database, seq: int) -> bool:
    claimants = db.execute(
        "SELECT owner FROM deliveries JOIN subscriptions s ON s.id = subscription"
        " WHERE message = ? AND claimed",
        (seq,),
    )
    return any(locks.is_alive(db.state_dir, owner) for (owner,) in claimants.fetchall())
