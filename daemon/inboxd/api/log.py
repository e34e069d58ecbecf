"""The conversation across inboxes: from the files, the journal and the archive."""

import re
import time
from functools import partial
from typing import Unpack

from inboxd.api.oneshot import (
    FilterAndWhere,
    after_scan,
    journal_trouble,
    parse_addresses,
    split_where,
)
from inboxd.api.twins import twin
from inboxd.engine import log as engine_log
from inboxd.engine.core import Core
from inboxd.journal import reports
from inboxd.mailbox import archive, lookup
from inboxd.mailbox.settings import resolve
from inboxd.values import options
from inboxd.values.event import Event
from inboxd.values.subscription_options import make_subscription


def log(
    *addresses: str,
    grep: str | None = None,
    dead: bool = False,
    limit: int | None = 50,
    **given: Unpack[FilterAndWhere],
) -> list[Event]:
    """The last `limit` matching messages (0 or None for all), oldest first, each once.

    `grep` is a regular expression for the text and summary, which ignores case unless it has a
    capital. `dead` keeps only messages with a dead delivery.
    """
    where, filters = split_where(given)
    settings, selection = resolve(where), make_subscription("log", filters)
    named = parse_addresses(settings, addresses)
    most = options.parse_option("limit", limit, options.whole_number(0), default=0)
    flags = re.IGNORECASE if str(grep).islower() else 0
    pattern = options.parse_option("grep", grep, partial(options.pattern, flags=flags))

    def wanted(event: Event) -> bool:
        found = not pattern or pattern.search(event.text) or pattern.search(event.summary or "")
        return bool(found) and not selection.filter.objection(event)

    def work(core: Core) -> list[Event]:
        for cause in core.faults.unreadable() + journal_trouble(core):
            engine_log.warning("read_incomplete", cause=cause)
        scope, teams = core.detector.scope, core.detector.sweep.teams
        archives = [each for team in teams for each in archive.archives_in(*team)]
        events = reports.history(
            core.journal,
            reports.Search(scope, wanted, most, selection.cutoff(time.time()), dead),
            list(filter(scope.covers, archives)),
            core.ingest.unrecorded.events(read_too=True),
        )
        for address in named if events is None else ():
            lookup.require_exists(settings.roots, address)
        return events or []

    return after_scan(settings, named, work)


alog = twin(log)
