"""Scanning the inboxes that the detector says are due, and having the journal record each."""

import os
import threading
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from inboxd.engine.detect.detector import Detector
from inboxd.engine.faults import Faults
from inboxd.journal import Journal, reports, store
from inboxd.journal.store import Recorded
from inboxd.journal.store.scans import Sighting
from inboxd.mailbox.aliases import Aliases
from inboxd.mailbox.document import Document, decode_entry
from inboxd.mailbox.files import read_file
from inboxd.mailbox.inbox import LARGE, RECENT_INBOXES, checksum, load, within_memory
from inboxd.mailbox.settings import Limits, Settings, real_roots
from inboxd.mailbox.spelling import give_name, known_name, real_path
from inboxd.runtime import cancel
from inboxd.runtime.ownership import Guard
from inboxd.values.address import Inbox, Scope
from inboxd.values.entry import is_read, message_id
from inboxd.values.errors import (
    FileError,
    JournalBusyError,
    JournalError,
    JournalReplacedError,
    UnsettledError,
)
from inboxd.values.event import Event, make_event
from inboxd.values.notices import EntrySkipped, MailNotKept, MessageSeen, Notices
from inboxd.values.steering import timing_of
from inboxd.values.text import one_line

MOST_UNRECORDED_BYTES = 64 << 20
_OVERHEAD = 300  # bytes of memory for each entry, beside its own
_MOST_ANNOUNCED = 10  # the most skipped entries that one scan announces
_AGAIN_WHEN_BUSY, _AGAIN_WHEN_FAILING = 0.05, 0.5  # seconds until a refused scan is tried again


class Unrecorded:
    """Mail that was seen while the journal could not be written, kept until it can be.

    Claude Code removes an entry within a second, so waiting for the journal would lose it.
    """

    def __init__(self) -> None:
        self._kept: dict[Inbox, dict[tuple[bytes, int], Sighting]] = {}
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._kept)

    def keep(self, inbox: Inbox, document: Document, recorded: Counter[bytes]) -> bool:
        """Keep the entries that are not among those `recorded`. False if not all of them fit."""
        kept, repeats = self._kept.setdefault(inbox, {}), Counter[bytes]()
        for index, fingerprint in enumerate(document.fingerprints):
            key = fingerprint, repeats[fingerprint]
            repeats[fingerprint] += 1
            if not fingerprint or key[1] < recorded[fingerprint]:
                continue
            source, earlier = document.source(index), kept.get(key)
            growth = len(source) - len(earlier.source) if earlier else len(source) + _OVERHEAD
            if self._bytes + growth > MOST_UNRECORDED_BYTES:
                return False
            self._bytes += growth
            kept[key] = Sighting(*key, source, earlier.seen_at if earlier else time.time())
        return True

    def of(self, inbox: Inbox) -> list[Sighting]:
        return list(self._kept.get(inbox, {}).values())

    def forget(self, inbox: Inbox) -> None:
        self._bytes -= sum(len(each.source) + _OVERHEAD for each in self.of(inbox))
        self._kept.pop(inbox, None)

    @property
    def inboxes(self) -> list[Inbox]:
        return list(self._kept)

    def events(self, *, read_too: bool) -> list[Event]:
        events = (
            make_event(inbox, message_id(inbox, each.fingerprint, each.repeat), entry)
            for inbox in self._kept
            for each in self.of(inbox)
            if not is_read(entry := decode_entry(each.source)) or read_too
        )
        return [event for event in events if not timing_of(event).is_early(time.time())]


class _Recorder:
    """One scan: reading an inbox, and having the journal record it."""

    def __init__(self, notices: Notices, announce_mail: bool) -> None:
        self.unrecorded = Unrecorded()
        self._notices, self._announce_mail = notices, announce_mail
        self._latest: dict[Inbox, Recorded] = {}
        self._skipped: dict[Inbox, set[int]] = {}
        self._overflowing: set[Inbox] = set()

    def scan(self, journal: Journal, inbox: Inbox, limits: Limits) -> Recorded:
        """Raises FileError if the file cannot be read, and JournalError if it cannot be recorded.

        In the second case what was seen is kept, and the inbox's next scan records it too.
        """
        contents = load(inbox, limits)
        try:
            with within_memory(inbox):
                scan = store.record_scan(
                    journal, inbox, contents, limits, self.latest(inbox), self.unrecorded.of(inbox)
                )
        except JournalError:
            self._keep(journal, inbox, contents.document)
            self._announce_skipped(inbox, contents.document)
            raise
        self.unrecorded.forget(inbox)
        self._overflowing.discard(inbox)
        self._latest.pop(inbox, None)
        self._latest[inbox] = scan._replace(arrivals=[])
        if len(self._latest) > RECENT_INBOXES:
            del self._latest[next(iter(self._latest))]
        self._announce_skipped(inbox, scan.contents.document)
        if self._announce_mail:
            self._announce_arrivals(scan)
        return scan

    def latest(self, inbox: Inbox) -> Recorded | None:
        return self._latest.get(inbox)

    def unchanged(self, journal: Journal, inbox: Inbox, limits: Limits) -> os.stat_result | None:
        """The file's status, if it is large and its checksum shows that the journal has it all."""
        with suppress(OSError):
            if os.path.getsize(inbox.path) > LARGE:
                found = read_file(inbox.path, limits.max_inbox_bytes)
                if found and reports.is_recorded(
                    journal, inbox, checksum(zlib.crc32(found[0]), found[1])
                ):
                    return found[1]
        return None

    def _keep(self, journal: Journal, inbox: Inbox, document: Document) -> None:
        recorded = Counter[bytes]()
        with suppress(JournalError):
            recorded = reports.fingerprints_in_file(journal, inbox)
        if not self.unrecorded.keep(inbox, document, recorded) and inbox not in self._overflowing:
            self._overflowing.add(inbox)
            cause = (
                f"{MOST_UNRECORDED_BYTES >> 20} MiB of mail already waits for the journal, so"
                " what leaves this inbox before the journal can be written is lost"
            )
            self._notices.publish(MailNotKept(inbox.path, cause))

    def _announce_skipped(self, inbox: Inbox, document: Document) -> None:
        earlier = self._skipped.pop(inbox, set())
        if document.problems:
            self._skipped[inbox] = skipped = set()
            new = []
            for index, problem in document.problems.items():
                # A skipped entry is known by its content, since a rewrite changes its place and
                # its layout.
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
                    bool(arrival.read),
                )
            )


class Ingest:
    """Belongs to the thread that holds the core's guard."""

    def __init__(
        self, guard: Guard, settings: Settings, faults: Faults, announce_mail: bool
    ) -> None:
        self._guard = guard
        self.detector = Detector(settings, Scope((), ()), faults)
        self.aliases = Aliases(settings.roots)
        self._recorder = _Recorder(faults.notices, announce_mail)
        self._takes_turns = not announce_mail  # the service records all mail at once
        self.unrecorded, self.latest = self._recorder.unrecorded, self._recorder.latest
        self.has_new_names = False  # a root has moved, or a link is new or has a new target
        self.obstacle: JournalError | None = None  # why the last look was not recorded in full
        self._settings, self._faults = settings, faults
        self._unnamed_roots: set[str] = set()  # those that were not there at the last look

    def follow_roots(self, journal: Journal, settings: Settings) -> Settings:
        """Take on these settings. Returns them with the roots where they are now."""
        self._settings, self._unnamed_roots = settings, set()
        for root in real_roots(settings.roots, settings.state_dir):
            self._name_root(root, journal)
        self._settings = settings._replace(roots=real_roots(settings.roots, settings.state_dir))
        if self._settings.roots != self.aliases.roots:
            self.aliases = Aliases(self._settings.roots)
        with suppress(JournalBusyError):  # no harm, since a busy journal records no scan either
            store.follow_moved_roots(journal)
        return self._settings

    def _name_root(self, root: str, journal: Journal) -> str:
        """Returns the path under which every process of this state folder knows the root."""
        if not os.path.isdir(root):
            self._unnamed_roots.add(root)
            return root
        self._unnamed_roots.discard(root)
        name = give_name(journal.state_dir, root, reports.roots_consumed_elsewhere(journal))
        known = known_name(journal.state_dir, root)
        cause = (
            f"{root} is the folder that another consumer knows as {name}, so its mail may be"
            " handled twice; mount it at the same path for both"
        )
        self._faults.update("root", root, cause if real_path(name) != known else None, at_once=True)
        return known

    def aim(self, journal: Journal, scope: Scope, wake: threading.Event | None) -> None:
        """Begin afresh on `scope`. With `wake`, watch it too."""
        self._guard.assert_held()
        self.detector.close()
        self.detector = Detector(self._settings, scope, self._faults)
        if wake:
            self.detector.watch(wake)
        # An inbox that has gone since the last look is scanned too, so that this is recorded.
        for inbox in (*reports.known_inboxes(journal, scope), *self.unrecorded.inboxes):
            self.detector.scan_in(inbox, 0)

    def pass_over_unchanged(self, journal: Journal) -> None:
        """Spare a command the parse of each large file that the journal already has as it is."""
        for inbox in self.detector.due():
            with suppress(FileError):
                status = self._recorder.unchanged(journal, inbox, self._settings.limits)
                if status and self.aliases.name_of(inbox) == inbox:
                    self.detector.scanned(inbox, status)

    def look(self, journal: Journal, settle: float = 0) -> Iterator[Recorded]:
        """Scan what is due, and give files that are in mid-write `settle` seconds."""
        deadline, self.obstacle = time.monotonic() + settle, None
        while True:
            for inbox in self.detector.due():
                cancel.checkpoint()
                try:
                    yield self.scan(inbox, journal.within(0) if self.obstacle else journal)
                except JournalReplacedError:
                    raise
                except JournalError as error:
                    self.obstacle = error
                except FileError:
                    pass  # it is a fault now, and the other inboxes go on
            if not settle or self.obstacle or self.detector.next_scan >= deadline:
                return
            cancel.pause(self.detector.next_scan - time.monotonic())

    def scan(self, path: Inbox, journal: Journal) -> Recorded:
        """Raises FileError if the inbox cannot be read, or JournalError if it is not recorded."""
        self._guard.assert_held()
        try:
            scan = self._recorder.scan(journal, self._name_of(path, journal), self._settings.limits)
        except JournalError as error:
            is_busy = isinstance(error, JournalBusyError)
            self.detector.sweep.remember(path, None)
            self.detector.scan_in(path, _AGAIN_WHEN_BUSY if is_busy else _AGAIN_WHEN_FAILING)
            if is_busy and self._takes_turns:
                with suppress(JournalError):
                    self.detector.was_crowded_out(path, reports.consumers_of(journal, path))
            raise
        except FileError as error:
            self.detector.failed(path, error)
            raise
        self.detector.scanned(path, scan.contents.status, scan.consumers * self._takes_turns)
        return scan

    def _name_of(self, path: Inbox, journal: Journal) -> Inbox:
        name = (
            self._name_root(path.root, journal) if path.root in self._unnamed_roots else path.root
        )
        if os.path.realpath(name) != path.root:
            self.has_new_names = True
            raise UnsettledError(f"{path.root} has moved")
        earlier = self.aliases.known.get(path)
        if (inbox := self.aliases.name_of(path)) != path:
            store.rename_inbox(journal, path, inbox)
        self.has_new_names |= self.aliases.known.get(path) != earlier
        return inbox

    def record(self, inbox: Inbox, journal: Journal) -> Recorded:
        """Scan an inbox that need not be in the scope."""
        self._guard.assert_held()
        return self._recorder.scan(journal, inbox, self.limits)

    def note_unreadable(self, journal: Journal) -> None:
        unreadable = self._faults.causes("inbox")
        for inbox in self.inboxes if unreadable else ():
            if inbox.path in unreadable:
                store.note_unreadable(journal, inbox)

    @property
    def inboxes(self) -> list[Inbox]:
        """The inboxes in the scope that were there when last scanned, each once."""
        return [inbox for inbox in self.detector.sweep.known if inbox not in self.aliases.known]

    @property
    def limits(self) -> Limits:
        return self._settings.limits
