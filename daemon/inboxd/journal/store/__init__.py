"""The verbs that change the journal."""

from inboxd.journal.store.conversations import (
    Answer,
    add_question,
    answers_to,
    keep_answer,
    link_older,
    note_answer,
    withdraw_questions,
)
from inboxd.journal.store.deliveries import (
    Claim,
    Ending,
    Offer,
    Quota,
    Want,
    consume,
    settle_and_claim,
)
from inboxd.journal.store.holding import (
    begin,
    count_as_unseen,
    note_busy,
    note_progress,
    reclaim,
    slowed,
    withdrawn,
)
from inboxd.journal.store.revoking import Recipients, erase, erase_quotes, unsend
from inboxd.journal.store.scans import Copy, Recorded, note_unreadable, record_removal, record_scan
from inboxd.journal.store.subscriptions import Applicant, Registered, register, sign_off, try_out
from inboxd.journal.store.timetable import keep_time
from inboxd.journal.store.upkeep import (
    begin_import,
    drop,
    follow_moved_roots,
    forget_team,
    prune,
    rename_inbox,
    retry,
)

__all__ = [
    "Answer", "Applicant", "Claim", "Copy", "Ending", "Offer", "Quota", "Recipients", "Recorded",
    "Registered", "Want", "add_question", "answers_to", "begin", "begin_import", "consume",
    "count_as_unseen", "drop", "erase", "erase_quotes", "follow_moved_roots", "forget_team",
    "keep_answer", "keep_time", "link_older", "note_answer", "note_busy", "note_progress",
    "note_unreadable", "prune", "reclaim", "record_removal", "record_scan", "register",
    "rename_inbox", "retry", "settle_and_claim", "sign_off", "slowed", "try_out", "unsend",
    "withdraw_questions", "withdrawn",
]  # fmt: skip
