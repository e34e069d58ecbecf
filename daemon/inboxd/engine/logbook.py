"""The subscriber that writes notices to the log."""

from inboxd.runtime import log
from inboxd.values import notices
from inboxd.values.notices import Notice

EVENTS = {
    notices.Ready: (log.info, "ready"),
    notices.MessageSeen: (log.info, "message_seen"),
    notices.Delivered: (log.info, "delivered"),
    notices.StillRunning: (log.info, "still_running"),
    notices.DeliveryFailed: (log.warning, "delivery_failed"),
    notices.DeliveryDead: (log.error, "delivery_dead"),
    notices.RateLimited: (log.warning, "rate_limited"),
    notices.EntrySkipped: (log.warning, "entry_skipped"),
    notices.InboxSkipped: (log.warning, "inbox_skipped"),
    notices.MailNotKept: (log.error, "mail_not_kept"),
    notices.MailUnattended: (log.warning, "mail_unattended"),
    notices.FaultRaised: (log.error, "fault"),
    notices.FaultCleared: (log.info, "fault_cleared"),
    notices.JournalSetAside: (log.error, "journal_set_aside"),
    notices.StandingBy: (log.info, "standing_by"),
    notices.TookOver: (log.info, "took_over"),
    notices.Joined: (log.info, "joined"),
    notices.Compacted: (log.info, "compacted"),
}


def log_notice(notice: Notice) -> None:
    write, event = EVENTS[type(notice)]
    write(event, **{key: value for key, value in vars(notice).items() if value is not None})
