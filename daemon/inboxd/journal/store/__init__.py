"""The verbs that change the journal."""

from inboxd.journal.store.answering import (
    Answer,
    answers_for,
    begin_waiting,
    end_waiting,
    keep_answer,
    note_answer,
    note_reported,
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
    bring_along,
    count_as_unseen,
    end_along,
    has_urgent_mail,
    note_busy,
    note_progress,
    quiet_mail,
    reclaim,
    slowed,
    withdrawn,
)
from inboxd.journal.store.revoking import (
    Recipients,
    erase,
    erase_quotes,
    is_closed_by_its_sender,
    unsend,
)
from inboxd.journal.store.scans import (
    Copy,
    Recorded,
    note_unreadable,
    record_departed,
    record_removal,
    record_scan,
)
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
