"""Mail that has come: looking at it, compacting it, and moving its deliveries on by hand."""

import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Unpack

from inboxd.api import calls
from inboxd.api.calls import mail_settings, split_where, twin
from inboxd.api.oneshot import (
    FilterAndWhere,
    after_scan,
    find,
    find_event,
    id_of,
    parse_addresses,
    warn_if_incomplete,
)
from inboxd.engine.core import Core
from inboxd.journal import Journal, Message, reports, store
from inboxd.mailbox import archive, doorbell, lookup, speakers
from inboxd.mailbox.settings import Where, resolve
from inboxd.values import options
from inboxd.values.address import EVERYONE, Inbox
from inboxd.values.entry import could_be_id
from inboxd.values.errors import FileError, JournalError, NotFoundError, UsageError
from inboxd.values.event import Event
from inboxd.values.subscription import Action, make_subscription
from inboxd.values.times import moment_of, parse_until


@calls.explained(
    addresses=calls.ADDRESSES,
    grep="A regular expression for the text or summary. Any case, if it has no capital.",
    dead="Only messages with a dead delivery.",
    limit="The last so many; 0 or None for all.",
    until="Nothing later than this, in the forms of `since`. A day includes its end.",
    thread="Only this thread: its id, or any of its messages.",
)
def log(
    *addresses: str,
    grep: str | None = None,
    dead: bool = False,
    limit: int | None = 50,
    until: str | float | None = None,
    thread: Event | str | None = None,
    **given: Unpack[FilterAndWhere],
) -> list[Event]:
    """The last messages that fit, oldest first, each once. Nothing is marked read."""
    where, filters = split_where(given)
    settings, selection = resolve(where), make_subscription("log", filters)
    named = parse_addresses(settings, addresses)
    most = options.parse_option("limit", limit, options.whole_number(0), default=0)
    end, now = options.parse_option("until", until, parse_until), time.time()
    last = math.inf if end is None else moment_of(end, now)
    if last < selection.cutoff(now):
        raise UsageError("until is before since, so nothing can fit")
    flags = re.IGNORECASE if str(grep).islower() else 0
    pattern = options.parse_option("grep", grep, partial(options.pattern, flags=flags))

    def wanted(event: Event) -> bool:
        found = not pattern or pattern.search(event.text) or pattern.search(event.summary or "")
        return bool(found) and not selection.filter.objection(event)

    def work(core: Core) -> list[Event]:
        warn_if_incomplete(core)
        scope = core.scope_of(named)
        search = reports.Search(scope, wanted, most, selection.cutoff(now), dead, last)
        if thread is not None:
            return _in_thread(core, thread, search)
        archives = [a for team in core.teams for a in archive.archives_in(*team)]
        events = reports.history(
            core.journal,
            search,
            list(filter(scope.covers, archives)),
            core.unrecorded(read_too=True),
        )
        for address in named if events is None else ():
            lookup.require_exists(settings.roots, address)
        return events or []

    return after_scan(settings, named if thread is None else [EVERYONE], work)


def _in_thread(core: Core, thread: Event | str, search: reports.Search) -> list[Event]:
    name = thread.id if isinstance(thread, Event) else options.string(thread).strip()
    start = find(core, name) if could_be_id(name) else name
    if (events := reports.thread(core.journal, start, search)) is None:
        raise NotFoundError(f"no thread has the id {name!r}; any of its messages' ids will do")
    return events


alog = twin(log)


@calls.explained(message=calls.MESSAGE)
def show(message: Event | str, **where: Unpack[Where]) -> Event:
    """A message from the files, the journal or the archive. Nothing is marked read."""
    with mail_settings(where, by_id=True) as settings:
        return find_event(settings, id_of(message))


ashow = twin(show)


@dataclass(frozen=True)
class Compaction:
    team: str
    member: str
    moved: int
    archive: str
    error: str | None


@calls.explained(
    addresses="The inboxes, each member@team or a glob.",
    keep="Leave the last so many read entries.",
    dry_run="Only say what would move.",
)
def compact(
    *addresses: str, keep: int = 0, dry_run: bool = False, **where: Unpack[Where]
) -> list[Compaction]:
    """Move each inbox's read entries, but for the last `keep`, to its archive.

    An inbox that cannot be compacted has an `error`, and does not stop the others.
    """
    if not addresses:
        raise UsageError("say which inboxes to compact, such as '*@demo'")
    settings = resolve(where)
    scope = parse_addresses(settings, addresses)
    keep = options.parse_option("keep", keep, options.whole_number(0), default=0)
    for address in scope:
        lookup.require_exists(settings.roots, address)

    def work(core: Core) -> list[Compaction]:
        known = sorted(core.inboxes)
        return [_compact(core, inbox, keep, dry_run) for inbox in known]

    return after_scan(settings, scope, work)


def _compact(core: Core, inbox: Inbox, keep: int, dry_run: bool) -> Compaction:
    moved, error = 0, None
    try:
        to_move = core.compactable(inbox, keep)
        while not dry_run and moved < to_move and (count := core.compact(inbox, keep)):
            moved += count
        moved = to_move if dry_run else moved
    except JournalError:
        raise
    except FileError as cause:
        error = str(cause)
    return Compaction(inbox.team, inbox.member, moved, archive.path_of(inbox), error)


acompact = twin(compact)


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
        if name in (None, each.label) and (each.selection.mark_read or each.action == Action.NOTIFY)
    }
    owed = [each.inbox for each in overview.counts if each.subscription in readers]
    for inbox in {each.inbox for each in mail} or owed:
        if any(each.covers(inbox) for each in readers.values()):
            speakers.require(speakers.Deed.CONSUME, inbox)


aretry = twin(retry)
adrop = twin(drop)
