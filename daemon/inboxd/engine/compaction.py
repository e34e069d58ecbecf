"""Moving read entries from an inbox to its archive."""

from inboxd.journal import Journal, reports, store
from inboxd.journal.store import Recorded
from inboxd.mailbox import archive, files
from inboxd.mailbox.document import Document, without
from inboxd.mailbox.inbox import load
from inboxd.mailbox.lock import locked
from inboxd.mailbox.settings import Limits
from inboxd.runtime import disk
from inboxd.values.address import Inbox
from inboxd.values.errors import JournalBusyError, UnsettledError

_BATCH = 2500  # keeps each hold of the lock short
_JOURNAL_PATIENCE = 0.02  # likewise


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
    inbox, seen = scan.inbox, scan.snapshot.document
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
    remaining = without(seen, indexes)
    with disk.naming(inbox.path, "write"), locked(inbox.path, patience) as lock:
        document, status = load(inbox, limits)
        if document is not seen:
            if not document.starts_with(seen) or not all(document.flags[i] for i in indexes):
                raise _changed(inbox)
            remaining = without(document, indexes)
        assert status

        def move() -> None:
            archive.add(inbox, lines, status)
            files.replace_file(lock, document.encode(remaining), status)

        try:
            store.record_removal(journal.within(_JOURNAL_PATIENCE), scan.row.id, seqs, move)
        except JournalBusyError as error:
            raise UnsettledError(str(error)) from None
    files.sync_folder(inbox.path)
    return len(indexes)


def _changed(inbox: Inbox) -> UnsettledError:
    return UnsettledError(f"{inbox.path}: another program keeps rewriting it")
