"""Moving deliveries on by hand: `retry`, and its opposite `drop`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Unpack

from inboxd.api import calls
from inboxd.api.calls import twin
from inboxd.api.oneshot import after_scan, find, id_of
from inboxd.engine.core import Core
from inboxd.journal import Journal, Message, reports, store
from inboxd.mailbox import doorbell, speakers
from inboxd.mailbox.settings import Where, resolve
from inboxd.values import options
from inboxd.values.address import EVERYONE
from inboxd.values.errors import UsageError
from inboxd.values.event import Event

_Verb = Callable[[Journal, Sequence[Message], str | None], list[tuple[str, str]]]


_explained = calls.explained(
    mail=f"The deliveries of these messages. {calls.MESSAGE}",
    name="Those of this subscription.",
    all="Those of every subscription.",
)


class Change(NamedTuple):
    deliveries: list[tuple[str, str]]  # message id and subscription
    running: set[str]


@_explained
def retry(
    *mail: Event | str, name: str | None = None, all: bool = False, **where: Unpack[Where]
) -> list[tuple[str, str]]:
    """Give dead deliveries their attempts again. Returns each message id and subscription.

    By id, this also revives a dropped delivery, and ends the backoff of a pending one.
    """
    return change("retry", mail, name, all, where).deliveries


@_explained
def drop(
    *mail: Event | str, name: str | None = None, all: bool = False, **where: Unpack[Where]
) -> list[tuple[str, str]]:
    """Give up pending and dead deliveries. Returns each message id and subscription.

    Their mail stays unread. By name alone, nothing more is queued for a subscription that is not
    running, until it runs again.
    """
    return change("drop", mail, name, all, where).deliveries


def change(
    verb: str, mail: Sequence[Event | str], name: str | None, all: bool, where: Where
) -> Change:
    if bool(mail or name) == bool(all):
        raise UsageError(f"say what to {verb}: ids, --name NAME, or else --all")
    name = options.parse_option("name", name or None, options.string)
    apply: _Verb = store.drop if verb == "drop" else store.retry

    def work(core: Core) -> Change:
        core.record_the_rest()
        found = [find(core, id_of(message)) for message in mail]
        if verb == "drop":
            _require_may_drop(core, found, name)
        changed = apply(core.journal, found, name)
        doorbell.ring(core.settings.state_dir)
        return Change(changed, reports.running_labels(core.journal))

    # Scanning first queues what came while nothing ran, so that it is dropped too.
    return after_scan(resolve(where), [EVERYONE] if verb == "drop" and not mail else (), work)


def _require_may_drop(core: Core, mail: Sequence[Message], name: str | None) -> None:
    """Dropping a consumer's delivery, or an alert, keeps the mail from its member."""
    overview = reports.overview(core.journal)
    readers = {
        each.id: each
        for each in overview.subscriptions.values()
        if name in (None, each.label) and (each.selection.mark_read or each.action == "notify")
    }
    owed = [each.inbox for each in overview.counts if each.subscription in readers]
    for inbox in {each.inbox for each in mail} or owed:
        if any(each.covers(inbox) for each in readers.values()):
            speakers.require(speakers.Deed.CONSUME, inbox)


aretry = twin(retry)
adrop = twin(drop)
