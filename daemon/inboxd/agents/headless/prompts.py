"""A turn's prompt: its message, and as much quiet mail as may go along."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import anyio.lowlevel

import inboxd
from inboxd import Event, FileError, Listener, Settings
from inboxd.agents.calls import Json
from inboxd.agents.headless.conversations import Staffing
from inboxd.agents.headless.member import HeadlessMember
from inboxd.agents.parcels import (
    NO_TERMINAL,
    ONE_IS_ANSWERED,
    PRIMER,
    Parcel,
    Part,
    file_for,
    remove_files,
    split,
)
from inboxd.runtime import log
from inboxd.values.keys import QUIET
from inboxd.values.outcome import Job
from inboxd.values.times import parse_timestamp

QUIET_BYTES = 64_000  # in one prompt; `split` cuts each single message to about half of this

Mail = dict[Event, str | None]  # a turn's messages, and for a long one the file that has its text


class Prompter:
    """For one job."""

    def __init__(
        self, job: Job, member: HeadlessMember, staffing: Staffing, settings: Settings
    ) -> None:
        self._job, self._member, self._staffing, self._settings = job, member, staffing, settings

    @asynccontextmanager
    async def handed_over(
        self, cutoff: float, *, is_alone: bool
    ) -> AsyncIterator[tuple[Mail, Callable[[], Awaitable[None]]]]:
        """Yields the turn's mail, and a call without which the quiet mail in it stays unread."""
        member = self._member
        if is_alone or not member.may_have_quiet_mail:
            yield await self._begin(None, []), anyio.lowlevel.checkpoint_if_cancelled
            return
        member.may_have_quiet_mail, is_all_read = False, False

        async def mark_read() -> None:
            nonlocal is_all_read
            await inbox.ack(*(given := list(mail)[:-1]))
            member.left_quiet -= {each.id for each in given}
            is_all_read = len(given) == len(quiet)

        address = self._job.event.address
        terms: Json = {**self._staffing.filters, **self._settings.where}
        try:
            async with AsyncExitStack() as stack:
                with log.without_routine():
                    listening = inboxd.listen(address, staged=True, force=True, **terms)
                    inbox = await stack.enter_async_context(listening)
                waiting = await inbox.take()
                quiet = [each for each in waiting if self._is_quiet_mail(each, cutoff)]
                wanted = _as_many_as_fit([each for each in quiet if self._may_join(each)])
                await inbox.release(*{*waiting}.difference(wanted))
                yield (mail := await self._begin(inbox, wanted)), mark_read
        finally:
            member.may_have_quiet_mail |= not is_all_read

    async def _begin(self, inbox: Listener | None, quiet: Sequence[Event]) -> Mail:
        """What the agent may be given, which counts as had from now on, with the job's mail last.

        It is empty if that was taken back. Nothing slow may come between this and the prompt.
        """
        job, begun = self._job, list[Event]()
        assert job.begin
        files = {each: await file_for(each, self._settings) for each in (*quiet, job.event)}
        if await job.begin():
            with suppress(FileError):  # the quiet mail then waits for another turn
                begun += await inbox.begin(*quiet) if inbox else []
            begun.append(job.event)
        remove_files(files.keys() - begun, self._settings)
        return {each: files[each] for each in begun}

    def _is_quiet_mail(self, event: Event, cutoff: float) -> bool:
        """`since` holds only for the backlog, so mail that the hook was given goes at any age."""
        if event.priority != QUIET or event.id in self._member.refused_quiet:
            return False
        is_recent = (parse_timestamp(event.timestamp) or math.inf) >= cutoff
        return is_recent or event.id in self._member.left_quiet

    def _may_join(self, quiet: Event) -> bool:
        """Where conversations are kept apart, no answer is written from a stranger's mail."""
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
            primer = PRIMER.format(member=last.member, team=last.team)
            role = self._staffing.role and f"Your role: {self._staffing.role}"
            texts += filter(None, [primer, NO_TERMINAL, role])
        for place, (event, file) in enumerate(mail.items()):
            parts += split(event, place, file)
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
