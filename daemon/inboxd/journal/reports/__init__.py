"""The verbs that only read the journal. None takes the write lock, or waits for it."""

from inboxd.journal.reports.activity import Place, arrived_since, change_mark, traffic
from inboxd.journal.reports.conversations import (
    answers_given,
    requests,
    thread,
    verdict_on,
    why_hopeless,
)
from inboxd.journal.reports.counts import Overview, overview, running_labels, running_pids
from inboxd.journal.reports.deliveries import Attempt, Progress, Trace, trace
from inboxd.journal.reports.history import Search, history
from inboxd.journal.reports.imports import imported
from inboxd.journal.reports.inboxes import (
    fingerprints_in_file,
    flags_owed,
    inboxes_owed_flags,
    inboxes_with_pending,
    is_recorded,
    known_inboxes,
)
from inboxd.journal.reports.messages import (
    event_of,
    has_mail_to_take,
    in_files,
    messages_in_file,
    with_own_id,
    with_prefix,
)
from inboxd.journal.reports.presence import Presence, messages_owed, presence

__all__ = [
    "Attempt", "Overview", "Place", "Presence", "Progress", "Search", "Trace", "answers_given",
    "arrived_since", "change_mark", "event_of", "fingerprints_in_file", "flags_owed",
    "has_mail_to_take", "history", "imported", "in_files", "inboxes_owed_flags",
    "inboxes_with_pending", "is_recorded", "known_inboxes", "messages_in_file", "messages_owed",
    "overview", "presence", "requests", "running_labels", "running_pids", "thread", "trace",
    "traffic", "verdict_on", "why_hopeless", "with_own_id", "with_prefix",
]  # fmt: skip
