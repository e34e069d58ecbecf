"""The verbs that change the journal."""

from inboxd.journal.store.by_hand import drop, retry
from inboxd.journal.store.claims import Claim, Offer, Pass, Terms, Want, finish_and_claim
from inboxd.journal.store.endings import Ending, consume
from inboxd.journal.store.imports import begin_import
from inboxd.journal.store.links import link_older, note_answer
from inboxd.journal.store.moves import follow_moved_roots, rename_inbox
from inboxd.journal.store.progress import note_busy, note_progress
from inboxd.journal.store.pruning import prune
from inboxd.journal.store.questions import Answer, add_question, answer_to, withdraw_question
from inboxd.journal.store.reconcile import Arrival, Copy
from inboxd.journal.store.scans import Recorded, note_unreadable, record_removal, record_scan
from inboxd.journal.store.subscriptions import Applicant, Registered, register, sign_off, try_out

__all__ = [
    "Answer", "Applicant", "Arrival", "Claim", "Copy", "Ending", "Offer", "Pass", "Recorded",
    "Registered", "Terms", "Want", "add_question", "answer_to", "begin_import", "consume",
    "drop", "finish_and_claim", "follow_moved_roots", "link_older", "note_answer",
    "note_busy", "note_progress", "note_unreadable", "prune", "record_removal", "record_scan",
    "register", "rename_inbox", "retry", "sign_off", "try_out", "withdraw_question",
]  # fmt: skip
