"""Scanning the inboxes that the detector says are due, each under its one name."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from inboxd.engine.detect.detector import Detector
from inboxd.engine.faults import Faults
from inboxd.engine.recorder import Recorder
from inboxd.journal import Journal, reports, store
from inboxd.journal.store import Recorded
from inboxd.mailbox.aliases import Aliases
from inboxd.mailbox.files import when_settled
from inboxd.mailbox.settings import Settings, real_roots
from inboxd.runtime import cancel
from inboxd.values.address import Inbox, Scope
from inboxd.values.errors import (
    FileError,
    JournalBusyError,
    JournalError,
    JournalReplacedError,
    UnsettledError,
)

_AGAIN_WHEN_BUSY, _AGAIN_WHEN_FAILING = 0.05, 0.5  # seconds, for a scan that the journal refused


class Ingest:
    """For one thread at a time."""

    def __init__(self, settings: Settings, faults: Faults, announce_mail: bool) -> None:
        self.detector = Detector(settings, Scope((), ()), faults)
        self.aliases = Aliases(settings.roots)
        self.recorder = Recorder(faults.notices, announce_mail)
        self.has_new_names = False  # a root has moved, or a link was made or turned
        self.obstacle: JournalError | None = None  # why the last look was not recorded in full
        self._settings, self._faults = settings, faults

    def follow_roots(self, journal: Journal, settings: Settings) -> Settings:
        """Take on these settings. Returns them with the roots where they are now."""
        self._settings = settings._replace(roots=real_roots(settings.roots))
        if self._settings.roots != self.aliases.roots:
            self.aliases = Aliases(self._settings.roots)
        with suppress(JournalBusyError):  # then no scan is recorded either
            store.follow_moved_roots(journal)
        return self._settings

    def aim(self, journal: Journal, scope: Scope, wake: threading.Event | None) -> None:
        """Begin afresh on `scope`. With `wake`, watch it too."""
        self.detector.close()
        self.detector = Detector(self._settings, scope, self._faults)
        if wake:
            self.detector.watch(wake)
        # Those that have gone since the last look must be scanned too, to record that.
        for inbox in (*reports.known_inboxes(journal, scope), *self.unrecorded):
            self.detector.scan_in(inbox, 0)

    def pass_over_unchanged(self, journal: Journal) -> None:
        """For a command, which needs the journal to be up to date but has no use for the scans."""
        for inbox in self.detector.due():
            with suppress(FileError):
                status = self.recorder.unchanged(journal, inbox, self._settings.limits)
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
        try:
            scan = self.recorder.scan(journal, self._name_of(path, journal), self._settings.limits)
        except JournalError as error:
            is_busy = isinstance(error, JournalBusyError)
            self.detector.sweep.remember(path, None)
            self.detector.scan_in(path, _AGAIN_WHEN_BUSY if is_busy else _AGAIN_WHEN_FAILING)
            raise
        except FileError as error:
            self.detector.failed(path, error)
            raise
        self.detector.scanned(path, scan.snapshot.status, scan.consumers)
        return scan

    def _name_of(self, path: Inbox, journal: Journal) -> Inbox:
        if os.path.realpath(path.root) != path.root:
            self.has_new_names = True
            raise UnsettledError(f"{path.root} has moved")
        earlier = self.aliases.known.get(path)
        if (inbox := self.aliases.name_of(path)) != path:
            store.rename_inbox(journal, path, inbox)
        self.has_new_names |= self.aliases.known.get(path) != earlier
        return inbox

    def record(self, journal: Journal, inbox: Inbox) -> Recorded:
        """Scan an inbox that need not be in the scope, waiting for it if it is in mid-write."""
        return when_settled(lambda: self.recorder.scan(journal, inbox, self._settings.limits))

    def note_unreadable(self, journal: Journal) -> None:
        unreadable = self._faults.causes("inbox")
        for inbox in self.inboxes if unreadable else ():
            if inbox.path in unreadable:
                store.note_unreadable(journal, inbox)

    @property
    def inboxes(self) -> list[Inbox]:
        """Those in the scope that were there when last scanned, each once."""
        return [inbox for inbox in self.detector.sweep.known if inbox not in self.aliases.known]

    @property
    def unrecorded(self) -> list[Inbox]:
        """Those whose latest state the journal could not take."""
        return self.recorder.unrecorded.inboxes
