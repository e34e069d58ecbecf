"""What a running process does beside delivering: joining teams, compacting and pruning."""

import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from inboxd.engine.faults import Faults
from inboxd.journal import Journal, reports, store
from inboxd.journal.store import Recorded
from inboxd.mailbox import archive, files, inbox as inbox_file, lookup, receipts, roster
from inboxd.mailbox.document import Document, without
from inboxd.mailbox.inbox import load
from inboxd.mailbox.lock import PATIENCE, locked
from inboxd.mailbox.settings import Limits, Settings
from inboxd.mailbox.spelling import real_path
from inboxd.runtime import disk
from inboxd.runtime.ownership import Guard
from inboxd.values.address import Address, Inbox, name_matches
from inboxd.values.errors import (
    FileError,
    InboxdError,
    JournalBusyError,
    JournalError,
    TeamNotFoundError,
    UnsettledError,
)
from inboxd.values.notices import Compacted, Joined

_RETRY = 0.25
_PRUNE_EVERY = 60.0
_TEXTS_KEPT_FOR = 7 * 86400.0
# These two keep each hold of an inbox's lock short while it is compacted.
_BATCH = 2500
_JOURNAL_PATIENCE = 0.02


class Maintenance:
    """Belongs to the thread that holds the core's guard.

    Nothing here waits for a lock, since that would hold up every inbox.
    """

    def __init__(self, guard: Guard, journal: Journal, settings: Settings, faults: Faults) -> None:
        self._guard = guard
        self._journal, self._settings, self._faults = journal.within(0), settings, faults
        self._chores: dict[tuple[str, Inbox], Callable[[], None]] = {}
        self._joined: set[Inbox] = set()
        self._chores_at = math.inf
        self._prune_at = 0.0

    def reload(self, settings: Settings) -> None:
        """Take on new settings. `_joined` is kept, so that a member that has left stays out."""
        for kind, inbox in self._chores:
            self._faults.clear(kind, inbox.path)
        self._settings, self._chores, self._prune_at = settings, {}, 0

    @property
    def next_due(self) -> float:
        return min(self._chores_at, self._prune_at)

    def join(self, addresses: Iterable[Address], teams: list[tuple[str, str]]) -> None:
        self._guard.assert_held()
        # A team that has gone is forgotten, and is joined if it comes again. A root that has gone
        # may be on its way to another place, so its teams are kept.
        self._joined = {
            inbox
            for inbox in self._joined
            if os.path.isdir(inbox.team_folder) or not os.path.isdir(inbox.root)
        }
        for member, pattern in addresses:
            for root, team in teams:
                if name_matches(team, pattern):
                    inbox = Inbox(root, team, member)
                    self._chores["join", inbox] = partial(self._join, inbox)
                    self._chores_at = 0

    def compact_if_long(self, scan: Recorded) -> None:
        most_read = self._settings.compact_after
        if most_read and scan.contents.document.flags.count(1) >= most_read:
            self._chores["compact", scan.inbox] = partial(self._compact, scan)
            self._chores_at = min(self._chores_at, time.monotonic() + _RETRY)
        elif most_read:
            self._chores.pop(("compact", scan.inbox), None)
            self._faults.clear("compact", scan.inbox.path)

    def do_chores(self) -> None:
        self._guard.assert_held()
        if time.monotonic() < self._chores_at:
            return
        for (kind, inbox), chore in list(self._chores.items()):
            try:
                with suppress(TeamNotFoundError):
                    chore()
            except JournalError:
                raise
            except InboxdError as error:
                self._faults.report(kind, inbox.path, error)
                if isinstance(error, FileError):  # that may pass, so the chore is kept
                    continue
            else:
                self._faults.clear(kind, inbox.path)
            del self._chores[kind, inbox]
        self._chores_at = time.monotonic() + _RETRY if self._chores else math.inf

    def prune_if_due(self) -> None:
        if time.monotonic() >= self._prune_at:
            self._prune_at = time.monotonic() + 1
            receipts.remove_uncollected(self._journal.state_dir)
            disk.remove_older(os.path.dirname(self._settings.text_file("")), _TEXTS_KEPT_FOR)
            with suppress(JournalBusyError):
                more = store.prune(self._journal, self._settings.history)
                self._prune_at = time.monotonic() + (_RETRY if more else _PRUNE_EVERY)

    def _join(self, inbox: Inbox) -> None:
        # One that has left, as by approving its shutdown, stays out until the team is made anew.
        if self._has_joined(inbox) and os.path.lexists(inbox.path):
            return
        current = roster.read_roster(inbox.team_folder)
        inbox = lookup.spelt_as_known(wanted := inbox, current)
        if current.layout:
            # The inbox comes first, so that nothing can fail once the member is on the roster.
            if inbox.member not in current.members:
                inbox_file.create(inbox, self._settings.limits, patience=0)
                if roster.add_member(inbox, patience=0):
                    self._faults.notices.publish(Joined(inbox.team, inbox.member))
            self._joined.add(wanted)

    def _has_joined(self, inbox: Inbox) -> bool:
        """A root may have moved and left a link, so two paths can be one root."""
        return any(
            real_path(joined.root) == real_path(inbox.root)
            for joined in self._joined
            if (joined.team, joined.member) == (inbox.team, inbox.member)
        )

    def _compact(self, scan: Recorded) -> None:
        if moved := compact_batch(self._journal, scan, self._settings.limits, 0, 0):
            self._faults.notices.publish(Compacted(scan.inbox.team, scan.inbox.member, moved))


def movable(document: Document, keep: int) -> list[int]:
    read = [index for index, flag in enumerate(document.flags) if flag]
    return read[: max(0, len(read) - keep)]


def compact_batch(
    journal: Journal, scan: Recorded, limits: Limits, keep: int, patience: float
) -> int:
    """Move some of the entries that `scan` found read, and return how many.

    The scan has offered them to every subscription. The archive is written first. A crash before
    the inbox follows leaves lines that the next run writes again, and that readers count once.
    """
    inbox, seen = scan.inbox, scan.contents.document
    if not (indexes := movable(seen, keep)[: max(_BATCH, len(seen.ends) // 8)]):
        return 0
    seqs = [scan.copy.seqs[index] for index in indexes]
    rows = reports.messages_in_file(journal, scan.row.id)
    if not all(seq in rows for seq in seqs):
        raise _changed(inbox)
    lines = b"".join(
        archive.line_for(rows[seq].id, rows[seq].seen_at, seen.source(index))
        for index, seq in zip(indexes, seqs, strict=True)
    )
    _remove(journal, scan, indexes, limits, patience, partial(archive.add, inbox, lines))
    return len(indexes)


def erase_entry(journal: Journal, scan: Recorded, message_id: str, limits: Limits) -> None:
    """Take a message out of its inbox, and then out of the archive, where it may have gone."""
    rows = reports.messages_in_file(journal, scan.row.id)
    seqs = {seq for seq, row in rows.items() if row.id == message_id}
    if not seqs <= set(scan.copy.seqs):
        raise _changed(scan.inbox)
    if indexes := [index for index, seq in enumerate(scan.copy.seqs) if seq in seqs]:
        _remove(journal, scan, indexes, limits, PATIENCE, lambda _: None)
    archive.remove(scan.inbox, message_id)


def _remove(
    journal: Journal, scan: Recorded, indexes: list[int], limits: Limits, patience: float,
    first: Callable[[os.stat_result], None],
) -> None:  # fmt: skip
    """`first` is called under the inbox's lock, once the entries are known to be as scanned."""
    inbox, seen = scan.inbox, scan.contents.document
    remaining = without(seen, indexes)
    with disk.naming(inbox.path, "write"), locked(inbox.path, patience) as lock:
        document, status = load(inbox, limits)
        if document is not seen:
            if not document.starts_with(seen) or any(
                document.flags[i] != seen.flags[i] for i in indexes
            ):
                raise _changed(inbox)
            remaining = without(document, indexes)
        assert status

        def move() -> None:
            first(status)
            files.replace_file(lock, document.encode(remaining), status)

        try:
            seqs = [scan.copy.seqs[index] for index in indexes]
            store.record_removal(journal.within(_JOURNAL_PATIENCE), scan.row.id, seqs, move)
        except JournalBusyError as error:
            raise UnsettledError(str(error)) from None
    files.sync_folder(inbox.path)


def _changed(inbox: Inbox) -> UnsettledError:
    return UnsettledError(f"{inbox.path}: another program keeps rewriting it")
