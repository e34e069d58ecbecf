"""What a person does to deliveries: trying them again, and giving them up."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from inboxd.journal import owners, rows
from inboxd.journal.connection import Database
from inboxd.journal.rows import OPEN_DELIVERIES, Delivery, Message, State, Stored
from inboxd.journal.store.endings import THIS_ONE, close
from inboxd.journal.store.subscriptions import forget_the_departed
from inboxd.journal.transactions import transaction
from inboxd.values.errors import NotFoundError, did_you_mean


class _Chosen(NamedTuple):
    delivery: Delivery
    id: str
    label: str


@transaction
def retry(db: Database, mail: Sequence[Message], name: str | None) -> list[tuple[str, str]]:
    """Make dead deliveries due now, with all their attempts; for given mail, others too."""
    states = (State.DEAD, State.DROPPED, State.PENDING) if mail else (State.DEAD,)
    chosen = _choose(db, "retry", mail, name, lambda delivery, _: delivery.state in states)
    db.executemany(
        "UPDATE deliveries SET attempts = CASE state WHEN 'pending' THEN attempts ELSE 0 END,"
        f" state = 'pending', crashes = 0, due_at = 0, insist = 1 {THIS_ONE}",
        [each.delivery[:2] for each in chosen],
    )
    return [(each.id, each.label) for each in chosen]


@transaction
def drop(db: Database, mail: Sequence[Message], name: str | None) -> list[tuple[str, str]]:
    """Give up what is pending or dead. By name alone, stop queueing for one that is not running."""

    def is_stopped(stored: Stored) -> bool:
        return not owners.is_alive(db.state_dir, stored.owner)

    def can_drop(delivery: Delivery, stored: Stored) -> bool:
        was_cut_short = delivery.state is State.RUNNING and is_stopped(stored)
        return was_cut_short or delivery.state in (State.PENDING, State.DEAD)

    chosen = _choose(db, "drop", mail, name, can_drop)
    for each in chosen:
        close(db, *each.delivery[:2], State.DROPPED)
    for stored in () if mail else rows.subscriptions(db):
        if stored.label == name and is_stopped(stored):
            db.execute("UPDATE subscriptions SET active = 0 WHERE id = ?", (stored.id,))
    return [(each.id, each.label) for each in chosen]


def _choose(
    db: Database,
    verb: str,
    mail: Sequence[Message],
    name: str | None,
    fits: Callable[[Delivery, Stored], bool],
) -> list[_Chosen]:
    """Among the deliveries of `mail` or, with none, all the open ones."""
    forget_the_departed(db)
    stored = {each.id: each for each in rows.subscriptions(db)}
    labels = [each.label for each in stored.values()]
    if name and name not in labels:
        raise NotFoundError(f"no subscription {name!r}{did_you_mean(name, labels)}")
    of_mail = [each for message in mail for each in rows.deliveries_of(db, message.seq)]
    chosen = [
        _Chosen(each, rows.message(db, each.seq).id, stored[each.subscription].label)
        for each in (of_mail if mail else rows.deliveries(db, OPEN_DELIVERIES))
        if name in (None, stored[each.subscription].label) and fits(each, stored[each.subscription])
    ]
    found = {each.id for each in chosen}
    for message in mail:
        if message.id not in found:
            raise NotFoundError(
                f"{message.id} has no delivery to {verb}; see `inboxd why {message.id}`"
            )
    return chosen
