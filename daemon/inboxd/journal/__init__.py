"""Who has been given what: one SQLite file that every inboxd process shares.

`store` has the verbs that change it, and `reports` those that only read. Each verb takes a
`Journal` and is one transaction. No transaction is opened outside this package.
"""

from inboxd.journal.rows import Message, State, Stored
from inboxd.journal.transactions import Journal, WouldBlockError
