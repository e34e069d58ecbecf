"""The `reply` option: sending a handler's result as the answer, and only once."""

import uuid

from inboxd.engine.run import Run
from inboxd.journal import Journal, reports, store
from inboxd.journal.store import Claim
from inboxd.mailbox.sending import has_arrived, post_reply
from inboxd.mailbox.settings import Settings
from inboxd.runtime import cancel
from inboxd.values.errors import NotFoundError
from inboxd.values.event import PLAIN, Event
from inboxd.values.keys import for_auto_reply, is_auto_reply
from inboxd.values.outcome import DONE, Outcome


def _answerer(run: Run) -> str:
    """Consumers take over from one another, so they count as one. Each observer counts apart."""
    subscription = run.subscription
    return "" if subscription.mark_read else subscription.name or subscription.handler_id


def _may_be_answered(event: Event) -> bool:
    """Words are no answer to a protocol message, and two workers must not talk for ever."""
    return event.type in (PLAIN, "task_assignment") and not is_auto_reply(event)


def unanswered(journal: Journal, run: Run, settings: Settings) -> list[Claim]:
    """The run's messages, less those that an attempt answered before it was cut short."""
    earlier = reports.answers_given(journal, [claim.seq for claim in run.claims], _answerer(run))

    def is_answered(claim: Claim) -> bool:
        msg_id, is_sent = earlier.get(claim.seq, ("", False))
        return is_sent or bool(msg_id and has_arrived(claim.event, msg_id, settings))

    return [claim for claim in run.claims if not is_answered(claim)]


def answer(
    journal: Journal, run: Run, claims: list[Claim], text: str, settings: Settings
) -> Outcome:
    """Send `text` to each sender, as the answer to that sender's last message."""
    by_sender: dict[str, list[Claim]] = {}
    for claim in claims:
        if _may_be_answered(claim.event):
            by_sender.setdefault(claim.event.sender, []).append(claim)
    outcome = DONE
    for theirs in by_sender.values():
        *others, last = (claim.event for claim in theirs)
        seqs, msg_id = [claim.seq for claim in theirs], str(uuid.uuid4())
        keys = {"text": text} | for_auto_reply(msg_id, others)
        # Noted first, so that after a crash there is an id to look for.
        store.note_answer(journal, seqs, _answerer(run), msg_id, is_sent=False)
        try:
            post_reply(last, keys, settings)
        except NotFoundError as error:  # trying again is pointless, but the others go on
            outcome = Outcome("rejected", str(error))
            continue
        with cancel.shielded():
            store.note_answer(journal, seqs, _answerer(run), msg_id, is_sent=True)
    return outcome
