"""One scan: reading an inbox, and having the journal record it."""

import os
from collections import Counter
from contextlib import suppress

from inboxd.engine import unrecorded
from inboxd.journal import Journal, reports, store
from inboxd.journal.store import Recorded
from inboxd.mailbox.document import Document, decode_entry
from inboxd.mailbox.files import read_file
from inboxd.mailbox.inbox import LARGE, RECENT_INBOXES, checksum, load, within_memory
from inboxd.mailbox.settings import Limits
from inboxd.values.address import Inbox
from inboxd.values.errors import JournalError
from inboxd.values.event import make_event
from inboxd.values.notices import EntrySkipped, MailNotKept, MessageSeen, Notices
from inboxd.values.text import one_line

_MOST_ANNOUNCED = 10  # skipped entries, for each scan


class Recorder:
    """For one thread at a time."""

    def __init__(self, notices: Notices, announce_mail: bool) -> None:
        self.unrecorded = unrecorded.Unrecorded()
        self._notices, self._announce_mail = notices, announce_mail
        self._latest: dict[Inbox, Recorded] = {}
        self._skipped: dict[Inbox, set[int]] = {}
        self._overflowing: set[Inbox] = set()

    def scan(self, journal: Journal, inbox: Inbox, limits: Limits) -> Recorded:
        """Raises FileError if the file cannot be read, and JournalError if it cannot be recorded.

        In the second case what was seen is kept, and the inbox's next scan records it too.
        """
        snapshot = load(inbox, limits)
        try:
            with within_memory(inbox):
                scan = store.record_scan(
                    journal, inbox, snapshot, limits, self.latest(inbox), self.unrecorded.of(inbox)
                )
        except JournalError:
            self._keep(journal, inbox, snapshot.document)
            self._announce_skipped(inbox, snapshot.document)
            raise
        self.unrecorded.forget(inbox)
        self._overflowing.discard(inbox)
        self._latest.pop(inbox, None)
        self._latest[inbox] = scan._replace(arrivals=[])
        if len(self._latest) > RECENT_INBOXES:
            del self._latest[next(iter(self._latest))]
        self._announce_skipped(inbox, scan.snapshot.document)
        if self._announce_mail:
            self._announce_arrivals(scan)
        return scan

    def latest(self, inbox: Inbox) -> Recorded | None:
        return self._latest.get(inbox)

    def unchanged(self, journal: Journal, inbox: Inbox, limits: Limits) -> os.stat_result | None:
        """The status of a large file that the journal has as it is, found out with no parse."""
        with suppress(OSError):
            if os.path.getsize(inbox.path) > LARGE:
                found = read_file(inbox.path, limits.max_inbox_bytes)
                if found and reports.is_recorded(journal, inbox, checksum(*found)):
                    return found[1]
        return None

    def _keep(self, journal: Journal, inbox: Inbox, document: Document) -> None:
        recorded = Counter[bytes]()
        with suppress(JournalError):
            recorded = reports.fingerprints_in_file(journal, inbox)
        if not self.unrecorded.keep(inbox, document, recorded) and inbox not in self._overflowing:
            self._overflowing.add(inbox)
            cause = (
                f"{unrecorded.MOST_BYTES >> 20} MiB of mail already waits for the journal, so"
                " what leaves this inbox before the journal can be written is lost"
            )
            self._notices.publish(MailNotKept(inbox.path, cause))

    def _announce_skipped(self, inbox: Inbox, document: Document) -> None:
        earlier = self._skipped.pop(inbox, set())
        if document.problems:
            self._skipped[inbox] = skipped = set()
            new = []
            for index, problem in document.problems.items():
                # Known by its content, since its place and layout change when others rewrite.
                skipped.add(mark := hash(document.source(index).translate(None, b" \t\r\n")))
                if mark not in earlier:
                    new.append((index, problem))
            if (more := len(new) - _MOST_ANNOUNCED) > 0:
                index, problem = new[_MOST_ANNOUNCED - 1]
                new[_MOST_ANNOUNCED - 1 :] = [(index, f"{problem}; {more} more are skipped too")]
            for index, problem in new:
                self._notices.publish(EntrySkipped(inbox.path, index, problem))

    def _announce_arrivals(self, scan: Recorded) -> None:
        for arrival in scan.arrivals:
            event = make_event(scan.inbox, arrival.id, decode_entry(arrival.source))
            self._notices.publish(
                MessageSeen(
                    event.id,
                    event.team,
                    event.member,
                    one_line(event.sender, 200),
                    event.type,
                    arrival.read,
                )
            )
