"""The scan: read one inbox, copy what is new to the journal and queue it, all or nothing."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from inboxd.engine import log
from inboxd.engine.journal import inboxes, messages, subscriptions
from inboxd.engine.journal.database import Database, Journal
from inboxd.engine.journal.inboxes import InboxRow
from inboxd.engine.journal.reconcile import Arrival, Copy, Reconciliation, mark_all_gone
from inboxd.mailbox.document import Document, decode_entry
from inboxd.mailbox.inbox import RECENT_INBOXES, Snapshot, load
from inboxd.mailbox.settings import Limits
from inboxd.values.address import Inbox
from inboxd.values.event import make_event

_BLINK = 0.2  # an editor that saves by renaming leaves the file missing for less than this


class Scan(NamedTuple):
    document: Document
    status: os.stat_result | None  # None if there is no file
    inbox_id: int
    seqs: list[int]  # each entry's row


def _was_blink(db: Database, row: InboxRow, document: Document, now: float) -> bool:
    """In doubt it was not: a repeat does less harm than new mail taken for old."""
    unread = (document.fingerprints[index] for index in document.unread())
    brief = now - (row.away_since or 0) <= _BLINK
    return brief and messages.read_fingerprints(db, row.id).isdisjoint(unread)


class Scanner:
    """For one thread at a time."""

    def __init__(
        self,
        journal: Journal,
        limits: Limits,
        on_mail: Callable[[Inbox, int], None],
        log_mail: bool,
    ) -> None:
        self.journal = journal
        self.limits = limits
        self._on_mail, self._log_mail = on_mail, log_mail
        self._copies: dict[Inbox, tuple[InboxRow, Copy]] = {}
        self._reported: dict[Inbox, set[int]] = {}

    def scan(self, inbox: Inbox) -> Scan:
        """Raises FileError, and records nothing, if the file cannot be read."""
        with self.journal.transaction(write=False) as db:
            before = inboxes.find(db, inbox)
        snapshot = load(inbox, self.limits)
        with self.journal.transaction() as db:
            row = inboxes.find(db, inbox)
            if row != before:
                # Another process has scanned meanwhile, and may have seen a later file. Ours
                # would then make its newest mail seem to leave and come back.
                snapshot = load(inbox, self.limits)
            if not snapshot.status:
                self._copies.pop(inbox, None)
                self._reported.pop(inbox, None)
                if row and not row.missing:
                    inboxes.save(db, row._replace(away_since=time.time(), missing=True))
                return Scan(*snapshot, row.id if row else 0, [])
            row, copy, arrivals = self._record(db, inbox, row or inboxes.add(db, inbox), snapshot)
        self._copies[inbox] = row, copy
        if len(self._copies) > RECENT_INBOXES:
            del self._copies[next(iter(self._copies))]
        if arrivals:
            self._on_mail(inbox, row.id)
        self._report(inbox, snapshot.document, arrivals)
        return Scan(*snapshot, row.id, copy.seqs)

    def _record(
        self, db: Database, inbox: Inbox, row: InboxRow, snapshot: Snapshot
    ) -> tuple[InboxRow, Copy, list[Arrival]]:
        assert snapshot.status
        now, file = time.time(), f"{snapshot.status.st_ino}:{snapshot.status.st_mtime_ns}"
        copied_at, copy = self._copies.pop(inbox, (None, None))
        before = row
        if row.missing and row.file != file and not _was_blink(db, row, snapshot.document, now):
            mark_all_gone(db, row.id, now)  # this is another file, not the old one come back
            before = row._replace(away_since=None)
        work = Reconciliation(db, inbox, row.id, snapshot.document, now)
        current = copied_at and copied_at[:2] == row[:2] and not row.missing
        copy = work.run(copy if current else None)
        subscriptions.offer(db, inbox, before, work.arrivals, work.some_returned)
        after = InboxRow(row.id, row.revision + (work.changed or row.missing), file)
        if after != row:
            inboxes.save(db, after)
        return after, copy, work.arrivals

    def note_unreadable(self, inbox: Inbox) -> None:
        """So that a subscription that starts now takes what is in there as backlog, not news."""
        with self.journal.transaction() as db:
            row = inboxes.find(db, inbox) or inboxes.add(db, inbox)
            if row.away_since is None:
                inboxes.save(db, row._replace(away_since=time.time()))

    def _report(self, inbox: Inbox, document: Document, arrivals: list[Arrival]) -> None:
        earlier = self._reported.pop(inbox, set())
        if document.problems:
            self._reported[inbox] = reported = set()
            for index, problem in document.problems.items():
                # Not by index or layout, which change when others prune or reformat.
                mark = hash(b"".join(document.source(index).split()))
                reported.add(mark)
                if mark not in earlier:
                    log.warning("entry_skipped", file=inbox.path, index=index, cause=problem)
        for arrival in arrivals if self._log_mail else ():
            event = make_event(inbox, arrival.id, decode_entry(arrival.source))
            log.info(
                "message_seen", id=event.id, team=event.team, member=event.member,
                sender=event.sender[:200], type=event.type, read=arrival.read,
            )  # fmt: skip
