"""Compacting inboxes on request."""

from dataclasses import dataclass
from typing import Unpack

from inboxd.api import calls
from inboxd.api.calls import twin
from inboxd.api.oneshot import after_scan, parse_addresses
from inboxd.engine.core import Core
from inboxd.mailbox import archive, lookup
from inboxd.mailbox.settings import Where, resolve
from inboxd.values import options
from inboxd.values.address import Inbox
from inboxd.values.errors import FileError, JournalError, UsageError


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
