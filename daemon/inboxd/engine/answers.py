"""The `reply` option: sending a handler's result as the answer, and only once.

An answer that cannot be sent is kept, so that its handler's work is not done again. It is kept in
memory, and in the journal too unless that is what fails.
"""

import uuid
from collections.abc import Sequence
from contextlib import suppress

from inboxd.engine.core import TICK, Core
from inboxd.engine.schedule import Run, Window
from inboxd.journal import reports, store
from inboxd.journal.store import Claim
from inboxd.mailbox.sending import has_arrived, inbox_of_sender, post_reply
from inboxd.runtime import cancel
from inboxd.values.entry import require_within_limit
from inboxd.values.errors import FileError, InboxdError, JournalError, NotFoundError, RefusedError
from inboxd.values.event import Event, for_auto_reply
from inboxd.values.outcome import DONE, Outcome, may_be_answered
from inboxd.values.quotes import Quotes


class Answers:
    """One subscription's. Any thread may use it, since no two runs share a message."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.kept: dict[str, str] = {}  # by the id of the message that each one answers
        self._saved_in: dict[str, int] = {}  # by the same, the generation of a journal that has it

    def owed(self, window: Window, run: Run) -> list[Claim]:
        """The run's messages, less those that an attempt answered before it was cut short."""
        journal, answerer = self._core.journal, _answerer(window)
        if window.stored.generation != journal.generation:  # its row numbers mean nothing there
            return list(run.claims)
        seqs = [claim.seq for claim in run.claims]
        earlier = reports.answers_given(journal, seqs, answerer)
        texts = reports.kept_answers(journal, seqs, answerer)
        owed, settings = [], self._core.settings
        for claim in run.claims:
            msg_id, is_sent = earlier.get(claim.seq, ("", False))
            if is_sent or (
                msg_id and has_arrived(inbox_of_sender(claim.event, settings), msg_id, settings)
            ):
                self._forget(claim.event)
                continue
            owed.append(claim)
            if claim.seq in texts:
                self.kept[claim.event.id] = texts[claim.seq]
                self._saved_in[claim.event.id] = journal.generation
            elif self._saved_in.get(claim.event.id) == journal.generation:
                self._forget(claim.event)  # it was erased, along with another message of its batch
        return owed

    def _forget(self, event: Event) -> None:
        self.kept.pop(event.id, None)
        self._saved_in.pop(event.id, None)

    def keep(self, events: Sequence[Event], text: str) -> None:
        """Raises RefusedError if it is too long ever to be sent, which is the handler's failure."""
        require_within_limit({"text": text}, self._core.settings.limits.max_text_bytes)
        self.kept |= {event.id: text for event in events}

    def send(self, window: Window, run: Run, owed: Sequence[Claim]) -> Outcome:
        """The run has one sender, who gets each kept text once, as the answer to its last mail."""
        groups: dict[str, list[Event]] = {}
        for event in (claim.event for claim in owed):
            if (text := self.kept[event.id]).strip() and may_be_answered(event):
                groups.setdefault(text, []).append(event)
        outcome, unsent = DONE, set[str]()
        for text, events in groups.items():
            try:
                self._post(window, run, events, self._less_erased(window, run, text))
            except NotFoundError as error:  # trying again is pointless, but the others go on
                outcome = outcome if unsent else Outcome("rejected", str(error))
            except (FileError, RefusedError) as error:
                outcome = held_by(error)
                unsent.update(event.id for event in events)
                with cancel.shielded(), suppress(JournalError):
                    self._save(window, run, events, self._less_erased(window, run, text))
        for claim in () if unsent else owed:
            self._forget(claim.event)
        return outcome

    def _less_erased(self, window: Window, run: Run, text: str) -> str:
        """An answer must not bring back the text of mail that was erased while its handler ran."""
        erased = reports.erased_among(self._core.journal, self._seqs(window, run, run.events))
        return Quotes(each.event for each in run.claims if each.seq in erased).removed_from(text)

    def _save(self, window: Window, run: Run, events: Sequence[Event], text: str) -> None:
        journal = self._core.journal.within(TICK)
        if seqs := self._seqs(window, run, events):
            store.keep_answer(journal, seqs, _answerer(window), text)
            self._saved_in |= {event.id: journal.generation for event in events}

    def _post(self, window: Window, run: Run, events: Sequence[Event], text: str) -> None:
        (*others, last), msg_id, journal = events, str(uuid.uuid4()), self._core.journal

        def note(is_sent: bool) -> None:
            seqs = self._seqs(window, run, events)
            store.note_answer(journal, seqs, _answerer(window), msg_id, is_sent=is_sent)

        note(is_sent=False)  # first, so that after a crash there is an id to look for
        post_reply(last, {"text": text} | for_auto_reply(msg_id, others), self._core.settings)
        with cancel.shielded(), suppress(JournalError):  # that id then shows that it was sent
            note(is_sent=True)

    def _seqs(self, window: Window, run: Run, events: Sequence[Event]) -> list[int]:
        """The messages' rows as they are now, since the journal may have been replaced."""
        ids = {event.id for event in events}
        is_current = window.stored.generation == self._core.journal.generation
        return [c.seq for c in run.claims if is_current and c.seq and c.event.id in ids]


def held_by(error: InboxdError) -> Outcome:
    return Outcome("held", f"an answer cannot be sent yet: {error}", after=1, fault=True)


def _answerer(window: Window) -> str:
    """Consumers take over from one another, so they count as one. Each observer counts apart."""
    terms = window.subscription
    return "" if terms.mark_read else terms.name or terms.handler_id
