"""Taking a message back before a consumer has had it: by expiry, or by `unsend`. And erasing one.

A handover and a revocation are both transactions, so one of them comes first and the other sees it.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from inboxd.journal import rows
from inboxd.journal.closing import reopen_requests
from inboxd.journal.rows import DELIVERIES, WAS_HAD, Arrival, Database, Message, Revoked
from inboxd.journal.transactions import Journal, transaction
from inboxd.mailbox import remotes
from inboxd.mailbox.readers import is_known_to_steal
from inboxd.runtime import cancel
from inboxd.values.event import erased
from inboxd.values.jsontext import encode_json
from inboxd.values.protocol import WITHDRAWN
from inboxd.values.quotes import Quotes
from inboxd.values.subscription import Action, Selection

ANOTHER_PROGRAM = "another program"
CLAUDE_CODE = "Claude Code, which reads that inbox itself"
OUTPUT_ERASED = "inboxd: the output is not kept, since it may have quoted a message that is erased."
# Mail that counts as had this soon after its claim may yet come back unseen: the rest of a window
# does, and so does mail whose command is missing.
IN_DOUBT_FOR = 0.3


class Recipients(NamedTuple):
    """Who has had a message."""

    consumers: list[str]
    observers: list[str]


def _recipients(db: Database, message: Message) -> Recipients:
    found = db.execute(
        f"SELECT coalesce(s.name, s.action), s.consumer FROM {DELIVERIES}"
        f" WHERE d.message = ? AND ({WAS_HAD} OR d.state = 'done') ORDER BY s.id",
        (message.seq,),
    ).fetchall()
    others = list(
        db.execute("SELECT had_by FROM messages WHERE seq = ?", (message.seq,)).fetchone()
    )
    if message.consumed_by not in (None, *Revoked):
        others.append(str(message.consumed_by).partition("#")[0])
    consumers = [*(name for name, is_consumer in found if is_consumer), *filter(None, others)]
    if not consumers and message.revoked not in (Revoked.UNSENT, Revoked.EXPIRED):
        if is_known_to_steal(Selection(mark_read=True), message.inbox):
            consumers = [CLAUDE_CODE]
        elif message.read or message.gone_at or message.revoked:
            consumers = [ANOTHER_PROGRAM]
    observers = [name for name, is_consumer in found if not is_consumer]
    return Recipients(list(dict.fromkeys(consumers)), list(dict.fromkeys(observers)))


def _skip(db: Database, seq: int, condition: str) -> None:
    db.execute(
        "UPDATE deliveries AS d SET state = 'skipped', claimed = 0"
        f" WHERE message = ? AND state != 'done' AND {condition}",
        (seq,),
    )


def _revoke(db: Database, message: Message, why: Revoked) -> None:
    """A revoked message counts as consumed, so its read flag is owed."""
    db.execute(
        "UPDATE messages SET revoked = coalesce(revoked, ?1), not_before = NULL, expires_at = NULL,"
        " consumed_by = coalesce(consumed_by, ?1) WHERE seq = ?2",
        (str(why), message.seq),
    )
    if why is not Revoked.ERASED:
        reopen_requests(db, message.seq)


def expire(db: Database, message: Message) -> None:
    """The message has expired. Whoever has begun on it goes on, and nobody else begins."""
    consumers = _recipients(db, message).consumers
    # Once a consumer has begun, only observers are skipped: another may have to finish its work.
    is_observers = "NOT (SELECT consumer FROM subscriptions WHERE id = d.subscription)"
    is_begun = consumers and consumers not in ([ANOTHER_PROGRAM], [CLAUDE_CODE])
    _skip(db, message.seq, f"NOT {WAS_HAD} AND {is_observers if is_begun else 1}")
    if not consumers:
        _revoke(db, message, Revoked.EXPIRED)
    db.execute("UPDATE messages SET expires_at = NULL WHERE seq = ?", (message.seq,))


def heed_withdrawals(db: Database, arrivals: Sequence[Arrival]) -> list[int]:
    """A task that its sender has closed is handed over no more, on whichever machine it is.

    The withdrawal is news only to a member that can stop. A command would take it for more work.
    Returns the tasks and withdrawals that no consumer is to have.
    """
    unwanted: list[int] = []
    for each in (each for each in arrivals if each.links.request and each.links.answers):
        closed = db.execute(
            "SELECT seq FROM messages INDEXED BY messages_requests"
            " WHERE role = 1 AND closed_by = ? AND request IS NULL",
            (each.seq,),
        ).fetchone()
        if not closed or rows.event_of(db, rows.message(db, each.seq)).type != WITHDRAWN:
            continue
        consumers = _recipients(db, task := rows.message(db, closed[0])).consumers
        if remotes.SUBSCRIPTION in consumers:  # the withdrawal has to follow it
            continue
        actions = db.execute(
            f"SELECT s.action FROM {DELIVERIES} WHERE d.message = ? AND s.consumer AND {WAS_HAD}",
            closed,
        ).fetchall()
        can_stop = any(action not in (Action.COMMAND, Action.CALLBACK) for (action,) in actions)
        is_news = can_stop or (consumers and not actions)
        _skip(db, task.seq, "state = 'dead'" if consumers else "1")
        if not consumers:
            _revoke(db, task, Revoked.UNSENT)
        unwanted += [task.seq] * task.is_unread + [each.seq] * (not (is_news or each.read))
    return unwanted


@transaction
def is_closed_by_its_sender(db: Database, id_: str) -> bool:
    found = db.execute("SELECT closed_by FROM messages WHERE id = ? AND closed_by != seq", (id_,))
    closers = (rows.event_of(db, rows.message(db, seq)) for (seq,) in found.fetchall())
    return any(each.type == WITHDRAWN for each in closers)


def _latest(db: Database, message: Message) -> Message:
    """Its row as it is now, which may have a new number if it has ripened."""
    return max(rows.messages(db, "m.id = ?", (message.id,)), key=lambda m: m.seq, default=message)


def unsend(journal: Journal, message: Message) -> Recipients:
    """It is revoked, unless the result names a consumer."""
    deadline = time.monotonic() + IN_DOUBT_FOR
    while True:
        recipients, is_in_doubt = _try_to_unsend(journal, message)
        if not is_in_doubt or time.monotonic() >= deadline:
            return recipients
        cancel.pause(0.005)


@transaction
def _try_to_unsend(db: Database, message: Message) -> tuple[Recipients, bool]:
    """Also returns whether it is too late only by a claim that is still in doubt."""
    recipients = _recipients(db, message := _latest(db, message))
    if not recipients.consumers:
        _skip(db, message.seq, "1")  # an observer that is at work on it is given it no more
        _revoke(db, message, Revoked.UNSENT)
        return recipients, False
    recent = db.execute(
        "SELECT 1 FROM deliveries WHERE message = ? AND state = 'running' AND started_at > ?",
        (message.seq, time.time() - IN_DOUBT_FOR),
    )
    return recipients, bool(recent.fetchall())


@transaction
def erase(db: Database, message: Message) -> None:
    """Remove its text, and what handlers made of it. `erase_quotes` and a scrub must follow."""
    for each in list(rows.messages(db, "m.id = ?1 OR m.same_as = ?2", (message.id, message.seq))):
        if any(_recipients(db, each)):
            # A batch fails under every id in it, and an agent remembers mail in its later turns.
            db.execute(
                "UPDATE failures SET output = ? WHERE output != '' AND started_at + duration >= ?"
                " AND message IN (SELECT seq FROM messages WHERE inbox = ?)",
                (OUTPUT_ERASED, each.seen_at, each.inbox_id),
            )
        source = encode_json(erased(rows.event_of(db, each)))
        db.execute("UPDATE entries SET source = ? WHERE message = ?", (source, each.seq))
        db.execute("UPDATE failures SET reason = '', output = '' WHERE message = ?", (each.seq,))
        db.execute(
            "DELETE FROM kept_answers WHERE message IN (SELECT seq FROM messages WHERE inbox = ?)"
            " AND text IN (SELECT text FROM kept_answers WHERE message = ?)",  # as a batch shares
            (each.inbox_id, each.seq),
        )
        db.execute("UPDATE deliveries SET note = NULL WHERE message = ?", (each.seq,))
        _skip(db, each.seq, "1")
        _revoke(db, each, Revoked.ERASED)
    db.execute("INSERT OR REPLACE INTO settings VALUES ('erased_at', ?)", (time.time(),))


def has_erased_since(db: Database, moment: float | None) -> bool:
    """An attempt that was under way at an erasure may have had the text, and may print it."""
    return moment is not None and moment <= rows.setting(db, "erased_at", 0) <= time.time()


@transaction
def erase_quotes(db: Database, quotes: Quotes) -> None:
    """From all that handlers and listeners have said, whichever message that was about."""

    def less_quotes(value: str | bytes) -> str | bytes:
        if isinstance(value, str):
            return quotes.removed_from(value)
        text = quotes.removed_from(value.decode("utf-8", "surrogatepass"))
        return text.encode("utf-8", "surrogatepass")

    db.create_function("less_quotes", 1, less_quotes)
    for table, column in (
        ("failures", "reason"), ("failures", "output"), ("deliveries", "note"),
        ("kept_answers", "text"),
    ):  # fmt: skip
        db.execute(
            f"UPDATE {table} SET {column} = less_quotes({column})"
            f" WHERE {column} NOT NULL AND {column} != less_quotes({column})"
        )
