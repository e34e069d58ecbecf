"""The verbs that only read the journal. None takes the write lock, or waits for it."""

from inboxd.journal.reports.conversations import (
    answers_given,
    requests,
    thread,
    verdict_on,
    why_hopeless,
)
from inboxd.journal.reports.mail import (
    Place,
    Search,
    arrived_since,
    change_mark,
    event_of,
    fingerprints_in_file,
    flags_owed,
    has_mail_to_take,
    history,
    imported,
    in_files,
    inboxes_owed_flags,
    inboxes_with_pending,
    is_recorded,
    known_inboxes,
    messages_in_file,
    traffic,
    with_own_id,
    with_prefix,
)
from inboxd.journal.reports.status import (
    AttemptRow,
    Overview,
    Presence,
    Progress,
    Trace,
    messages_owed,
    overview,
    presence,
    running_labels,
    running_pids,
    trace,
)

__all__ = [
    "AttemptRow", "Overview", "Place", "Presence", "Progress", "Search", "Trace", "answers_given",
    "arrived_since", "change_mark", "event_of", "fingerprints_in_file", "flags_owed",
    "has_mail_to_take", "history", "imported", "in_files", "inboxes_owed_flags",
    "inboxes_with_pending", "is_recorded", "known_inboxes", "messages_in_file", "messages_owed",
    "overview", "presence", "requests", "running_labels", "running_pids", "thread", "trace",
    "traffic", "verdict_on", "why_hopeless", "with_own_id", "with_prefix",
]  # fmt: skip
