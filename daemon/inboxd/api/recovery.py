"""Moving deliveries on by hand: trying them again, or giving them up."""

from collections.abc import Callable, Sequence
from typing import Unpack

from inboxd.api.oneshot import find, id_of, in_session
from inboxd.api.twins import twin
from inboxd.engine.journal import deliveries, messages, owners, subscriptions
from inboxd.engine.journal.database import Database
from inboxd.engine.session import Session
from inboxd.mailbox.settings import Where, resolve
from inboxd.values.address import EVERYONE
from inboxd.values.errors import NotFoundError, UsageError, did_you_mean
from inboxd.values.event import Event


def retry(
    *mail: Event | str, name: str | None = None, all: bool = False, **where: Unpack[Where]
) -> list[tuple[str, str]]:
    """Give dead deliveries their attempts again. Returns each message id and subscription.

    By id, this also revives a dropped delivery, and ends the backoff of a pending one.
    """

    def revive(db: Database, row: deliveries.Row, running: bool) -> bool:
        if chosen := row.state in (("dead", "dropped", "pending") if mail else ("dead",)):
            deliveries.revive(db, row.seq, row.subscription)
        return chosen

    return _change("retry", revive, mail, name, all, where)


def drop(
    *mail: Event | str, name: str | None = None, all: bool = False, **where: Unpack[Where]
) -> list[tuple[str, str]]:
    """Give up pending and dead deliveries. Returns each message id and subscription.

    Their mail stays unread. By name alone, nothing more is queued for a subscription that is not
    running, until it runs again.
    """

    def give_up(db: Database, row: deliveries.Row, running: bool) -> bool:
        if chosen := row.state in ("pending", "dead") or (row.state == "running" and not running):
            deliveries.close(db, row.seq, row.subscription, "dropped")
        return chosen

    return _change("drop", give_up, mail, name, all, where)


def _change(
    verb: str,
    change: Callable[[Database, deliveries.Row, bool], bool],
    mail: Sequence[Event | str],
    name: str | None,
    everything: bool,
    where: Where,
) -> list[tuple[str, str]]:
    if bool(mail or name) == everything:
        raise UsageError(f"say what to {verb}: ids, --name NAME, or else --all")

    def work(session: Session) -> list[tuple[str, str]]:
        found = [find(session, id_of(message)) for message in mail]
        with session.journal.transaction() as db:
            stored = {each.id: each for each in subscriptions.stored(db)}
            labels = [each.label for each in stored.values()]
            if name and name not in labels:
                raise NotFoundError(f"no subscription {name!r}{did_you_mean(name, labels)}")
            running = {
                i: owners.is_alive(session.journal.folder, s.owner) for i, s in stored.items()
            }
            deliveries.skip_moot(db)
            rows = [row for message in found for row in deliveries.of_message(db, message.seq)]
            changed = [
                (messages.by_seq(db, row.seq).id, stored[row.subscription].label)
                for row in (rows if mail else deliveries.open_ones(db))
                if name in (None, stored[row.subscription].label)
                and change(db, row, running[row.subscription])
            ]
            for message in found:
                if not any(message.id == id_ for id_, _ in changed):
                    raise NotFoundError(
                        f"{message.id} has no delivery to {verb}; see `inboxd why {message.id}`"
                    )
            for each in stored.values():
                if verb == "drop" and each.label == name and not mail and not running[each.id]:
                    subscriptions.deactivate(db, each.id)
            return changed

    # Scanning first queues what came while nothing ran, so that it is dropped too.
    return in_session(resolve(where), [EVERYONE] if verb == "drop" and not mail else (), work)


aretry = twin(retry)
adrop = twin(drop)
