"""Mail that was seen while the journal could not be written, kept until it can be.

Claude Code removes an entry within a second, so waiting for the journal would lose it.
"""

import time
from collections import Counter

from inboxd.journal.store.scans import Sighting
from inboxd.mailbox.document import Document, decode_entry
from inboxd.values.address import Inbox
from inboxd.values.entry import is_read, message_id
from inboxd.values.event import Event, make_event

MOST_BYTES = 64 << 20
_OVERHEAD = 300  # bytes of memory for each entry, beside its own


class Unrecorded:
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
            if self._bytes + growth > MOST_BYTES:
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
        return [
            make_event(inbox, message_id(inbox, each.fingerprint, each.repeat), entry)
            for inbox in self._kept
            for each in self.of(inbox)
            if not is_read(entry := decode_entry(each.source)) or read_too
        ]
