"""The verbs that change the journal."""

from inboxd.journal.store.conversations import (
    Answer,
    add_question,
    answer_to,
    link_older,
    note_answer,
    withdraw_question,
)
from inboxd.journal.store.deliveries import (
    Claim,
    Ending,
    Offer,
    Pass,
    Terms,
    Want,
    consume,
    finish_and_claim,
    note_busy,
    note_progress,
)
from inboxd.journal.store.scans import Copy, Recorded, note_unreadable, record_removal, record_scan
from inboxd.journal.store.subscriptions import Applicant, Registered, register, sign_off, try_out
from inboxd.journal.store.upkeep import (
    begin_import,
    drop,
    follow_moved_roots,
    prune,
    rename_inbox,
    retry,
)

__all__ = [
    "Answer", "Applicant", "Claim", "Copy", "Ending", "Offer", "Pass", "Recorded",
    "Registered", "Terms", "Want", "add_question", "answer_to", "begin_import", "consume",
    "drop", "finish_and_claim", "follow_moved_roots", "link_older", "note_answer",
    "note_busy", "note_progress", "note_unreadable", "prune", "record_removal", "record_scan",
    "register", "rename_inbox", "retry", "sign_off", "try_out", "withdraw_question",
]  # fmt: skip
