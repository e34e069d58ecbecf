"""Looking at mail in the files, the journal and the archive: the conversation, or one message."""

import math
import re
import time
from functools import partial
from typing import Unpack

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
from inboxd.journal import reports
from inboxd.mailbox import archive, lookup
from inboxd.mailbox.settings import Where, resolve
from inboxd.values import options
from inboxd.values.address import EVERYONE
from inboxd.values.entry import could_be_id
from inboxd.values.errors import NotFoundError, UsageError
from inboxd.values.event import Event
from inboxd.values.subscription import make_subscription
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
