"""The record of what was imported, which lets an import be repeated after any crash.

A row is added before its entry is written, and names the file that is about to be renamed to the
inbox. As long as that file is still there, the entry has not arrived.
"""

import time
from collections.abc import Sequence

from inboxd.journal.connection import Database
from inboxd.journal.transactions import transaction


@transaction
def begin_import(
    db: Database, keys: Sequence[bytes], staging: str, never_renamed: Sequence[str]
) -> set[bytes]:
    """Returns the keys that are new."""
    db.executemany("DELETE FROM imports WHERE staging = ?", [(each,) for each in never_renamed])
    statement, now = "INSERT OR IGNORE INTO imports VALUES (?, ?, ?)", time.time()
    return {key for key in keys if db.execute(statement, (key, staging, now)).rowcount}
