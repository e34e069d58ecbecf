"""What has been imported."""

from collections.abc import Sequence

from inboxd.journal.connection import Database
from inboxd.journal.transactions import transaction


@transaction
def imported(db: Database, keys: Sequence[bytes]) -> set[bytes]:
    query = "SELECT 1 FROM imports WHERE key = ?"
    return {key for key in keys if db.execute(query, (key,)).fetchone()}
