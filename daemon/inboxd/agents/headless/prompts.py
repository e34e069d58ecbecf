"""A turn's prompt: its message, and as much quiet mail as may go along."""

from collections.abc import Sequence

from inboxd import Event, Settings
from inboxd.agents.headless.conversations import Staffing
from inboxd.agents.headless.member import HeadlessMember
from inboxd.agents.parcels import (
    NO_TERMINAL,
    ONE_IS_ANSWERED,
    Annex,
    Parcel,
    Part,
    annex_for,
    primer_for,
    remove_files,
    split,
)
from inboxd.values.event import inbox_of
from inboxd.values.outcome import Job

QUIET_BYTES = 64_000  # in one prompt; `split` cuts each single message to about half of this

Mail = dict[Event, Annex]  # a turn's messages


class Prompter:
    """For one job."""

    def __init__(
        self, job: Job, member: HeadlessMember, staffing: Staffing, settings: Settings
    ) -> None:
        self._job, self._member, self._staffing, self._settings = job, member, staffing, settings

    async def begin(self, *, is_alone: bool) -> Mail:
        """What the agent may be given, which counts as had from now on, with the job's mail last.

        It is empty if that was taken back. Nothing slow may come between this and the prompt.
        """
        staging = self._job.staging
        assert staging
        waiting = [] if is_alone else await staging.quiet_mail()
        quiet = _as_many_as_fit(list(filter(self._may_join, waiting)))
        annexes = {
            each: await annex_for(each, self._settings) for each in (*quiet, self._job.event)
        }
        begun = await staging.begin(quiet)
        remove_files(annexes.keys() - begun, self._settings)
        return {each: annexes[each] for each in begun}

    def _may_join(self, quiet: Event) -> bool:
        """Where conversations are kept apart, no answer is written from a stranger's mail."""
        if quiet.id in self._member.refused_quiet:
            return False
        session, event = self._staffing.session, self._job.event
        is_same_conversation = session == "member" or (
            session == "thread" and quiet.thread == event.thread
        )
        return is_same_conversation or quiet.sender_address == event.sender_address

    def text_for(self, mail: Mail, *, is_primed: bool) -> str:
        """It begins with our words, so that mail is never a slash command."""
        *quiet, last = mail
        texts, parts = list[str](), list[Part]()
        if not is_primed:
            primer = primer_for(inbox_of(last))
            role = self._staffing.role and f"Your role: {self._staffing.role}"
            texts += filter(None, [primer, NO_TERMINAL, role])
        for place, (event, annex) in enumerate(mail.items()):
            parts += split(event, place, annex)
        for part in parts:
            part.tries = part.event.id in self._member.given
        texts += _rendered(parts)
        if quiet:
            texts.append(ONE_IS_ANSWERED.format(id=last.id))
        return "\n\n".join(texts)


def _rendered(parts: list[Part]) -> list[str]:
    texts = []
    while parts:
        parcel = Parcel.of(parts)
        texts.append(parcel.text.replace("@", "&#64;"))  # an agent would attach `@file`
        parts = parts[len(parcel.parts) :]
    return texts


def _as_many_as_fit(quiet: Sequence[Event]) -> Sequence[Event]:
    """The oldest, and at least one. Each is measured as if it had a parcel to itself."""
    room = QUIET_BYTES
    for count, event in enumerate(quiet):
        room -= sum(len(text.encode()) for text in _rendered(split(event, 0)))
        if room < 0 and count:
            return quiet[:count]
    return quiet
