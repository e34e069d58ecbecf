"""Moving read entries from an inbox to its archive."""

import time

from inboxd.engine.journal import inboxes, messages
from inboxd.engine.journal.reconcile import mark_gone
from inboxd.engine.scanner import Scanner
from inboxd.mailbox import archive, edits, files
from inboxd.mailbox.document import Document
from inboxd.mailbox.inbox import load
from inboxd.mailbox.lock import locked
from inboxd.values.address import Inbox
from inboxd.values.errors import UnsettledError

_BATCH = 2500  # keeps each hold of the lock short
_JOURNAL_PATIENCE = 0.02  # likewise


def movable(document: Document, keep: int) -> list[int]:
    read = [index for index, flag in enumerate(document.flags) if flag]
    return read[: max(0, len(read) - keep)]


def compact_batch(scanner: Scanner, inbox: Inbox, keep: int, patience: float) -> int:
    """Move some of the read entries, and return how many.

    The archive is written first. A crash before the inbox follows leaves lines that the next
    run writes again, and that readers count once.
    """
    scan = scanner.scan(inbox)  # so that every subscription has been offered what is moved
    seen, indexes = scan.document, movable(scan.document, keep)
    indexes = indexes[: max(_BATCH, len(seen.ends) // 8)]
    if not indexes:
        return 0
    with scanner.journal.transaction(write=False) as db:
        rows = {message.seq: message for message in messages.in_file(db, scan.inbox_id)}
    if not all(scan.seqs[index] in rows for index in indexes):
        raise _changed(inbox)
    moved = [rows[scan.seqs[index]] for index in indexes]
    lines = b"".join(
        archive.line_for(message.id, message.seen_at, seen.source(index))
        for index, message in zip(indexes, moved, strict=True)
    )
    remaining = edits.without(seen, indexes)
    with files.naming(inbox.path, "write"), locked(inbox.path, patience) as lock:
        document, status = load(inbox, scanner.limits)
        if document is not seen:
            if not document.starts_with(seen) or not all(document.flags[i] for i in indexes):
                raise _changed(inbox)
            remaining = edits.without(document, indexes)
        assert status
        # The rows go with the entries, or a twin sent next would look like a flag set back.
        with scanner.journal.transaction(patience=_JOURNAL_PATIENCE) as db:
            archive.add(inbox, lines, status)
            files.replace_file(lock, document.encode(remaining), status)
            mark_gone(db, (message.seq for message in moved), time.time())
            if row := inboxes.find(db, inbox):
                inboxes.save(db, row._replace(revision=row.revision + 1))
    files.sync_folder(inbox.path)
    return len(indexes)


def _changed(inbox: Inbox) -> UnsettledError:
    return UnsettledError(f"{inbox.path}: another program keeps rewriting it")
