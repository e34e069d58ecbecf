"""The phone as a whole: looking at the teams, alerting, and listening, side by side."""

import os
import time
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from inboxd import InboxdError, Observer, Reporter
from inboxd.api.needs import Needs
from inboxd.api.person import Person
from inboxd.journal.locks import as_the_only
from inboxd.phone.alerts import MOST_BYTES, Alert, Timetable, alerts_of, fitted
from inboxd.phone.deeds import Deeds
from inboxd.phone.ntfy import Ntfy, NtfyError, Posting
from inboxd.phone.pairing import Pairing, Phone
from inboxd.runtime import log
from inboxd.runtime.threads import in_thread, task_group

_LOOK_EVERY = 0.25
_PROJECTS_EVERY = 5.0
_FIRST_RETRY, _LONGEST_RETRY = 1.0, 10.0  # ntfy allows one more request every 5 s
_OVERLAP = 60  # seconds that a new stream goes back, as postings need not be stored in their order


async def run_phone(phone: Phone) -> None:
    """Until it is cancelled."""
    settings = phone.settings
    with (
        settings.applied(),
        as_the_only(settings.state_dir, phone.kind),
        Reporter(phone.kind) as reporter,
    ):
        while True:
            line = _Line(phone, await in_thread(phone.pairing), reporter)
            parts = {"teams": line.look, "alerts": line.alert, "taps": line.listen}
            async with line.ntfy.http, task_group() as group:
                for part, work in parts.items():
                    group.start_soon(line.keep_up, part, work)
                while await line.is_current():
                    await anyio.sleep(1)
                group.cancel_scope.cancel()


class _Line:
    def __init__(self, phone: Phone, pairing: Pairing, reporter: Reporter) -> None:
        self._phone, self._pairing, self._reporter = phone, pairing, reporter
        self.ntfy, self._timetable = Ntfy(pairing), Timetable(phone.delay)
        self._deeds: Deeds | None = None
        self._has_looked, self._saving = anyio.Event(), anyio.Lock()

    async def keep_up(self, part: str, work: Callable[[], Awaitable[None]]) -> None:
        """`work` clears its own fault, once it has got as far as it can."""
        wait = _FIRST_RETRY
        while True:
            try:
                await work()
            except (NtfyError, InboxdError) as error:
                has_failed_before = part in self._reporter.faults
                wait = min(wait * 2, _LONGEST_RETRY) if has_failed_before else _FIRST_RETRY
                self._reporter.report(part, str(error))
                await anyio.sleep(wait)

    async def is_current(self) -> bool:
        return await in_thread(partial(self._pairing.is_current, self._phone.settings.state_dir))

    async def _save(self) -> None:
        async with self._saving:
            await in_thread(partial(self._pairing.save_if_current, self._phone.settings.state_dir))

    async def look(self) -> None:
        """Returns when a project has come or gone."""
        people, settings = found = await in_thread(self._phone.people)
        person, teams = Person(people, settings.where), (f"*@{each.team}" for each in people)
        observer = Observer(
            *teams, unread_of=list(map(str, people)), longest=MOST_BYTES + 1, **settings.where
        )
        await in_thread(observer.__enter__)
        try:
            while found == await in_thread(self._phone.people):
                until = time.monotonic() + _PROJECTS_EVERY
                while time.monotonic() < until:
                    if snapshot := await in_thread(partial(observer.look, 1)):
                        person.look_at(snapshot)
                        alerts = alerts_of(Needs.of(snapshot, person), person)
                        self._timetable.want(list(alerts), time.monotonic())
                        self._deeds = Deeds(person, settings)
                        self._has_looked.set()
                        self._reporter.report("teams", _why_deaf(person))
                if not os.path.exists(Pairing.path_in(settings.state_dir)):
                    await self._save()  # the state folder has been removed
        finally:
            observer.__exit__()

    async def alert(self) -> None:
        """One step. Each is noted once it is done, and doing it again changes nothing."""
        await self._has_looked.wait()
        pairing, timetable = self._pairing, self._timetable
        live = {key: id_ for key, id_ in pairing.shown.items() if key in timetable}
        if due := timetable.next(live, time.monotonic()):
            if not await self.is_current():
                await anyio.sleep_forever()  # this line is about to be replaced
            alert, keys = due
            await self.ntfy.show(alert)
            # A gathered alert that this replaces is kept under its own id, until it is taken off.
            earlier = {id_: id_ for key in keys if (id_ := live.get(key))}
            pairing.shown = pairing.shown | earlier | dict.fromkeys(keys, alert.id)
        elif pairing.words:
            posting, word = pairing.words[0]
            await self.ntfy.show(Alert(posting, "inboxd", fitted(word)), is_silent=True)
            pairing.words = pairing.words[1:]
        elif settled := next(
            (each for key, each in pairing.shown.items() if key not in live), None
        ):
            if settled not in live.values():
                await self.ntfy.take_off(settled)
            pairing.shown = {
                k: id_ for k, id_ in pairing.shown.items() if id_ != settled or k in live
            }
        else:
            self._reporter.report("alerts", None)
            return await anyio.sleep(_LOOK_EVERY)
        await self._save()
        return self._reporter.report("alerts", None)

    async def listen(self) -> None:
        await self._has_looked.wait()
        async with self.ntfy.postings(self._since) as postings:
            self._reporter.report("taps", None)
            log.info("phone_ready", server=self._pairing.server)
            async for each in postings:
                is_new = each.id not in self._pairing.heard and each.time >= self._since
                if each.is_the_persons and is_new and await self.is_current():
                    await self._act_on(each)

    @property
    def _since(self) -> int:
        return max(self._pairing.heard.values(), default=_OVERLAP) - _OVERLAP

    async def _act_on(self, posting: Posting) -> None:
        pairing = self._pairing
        assert self._deeds
        if posting.topic == self.ntfy.taps:
            word = await self._deeds.tap(posting.id, posting.message)
        else:
            word = await self._deeds.typed(posting.id, posting.message, list(pairing.shown))
        pairing.heard = pairing.heard | {posting.id: posting.time}
        pairing.heard = {id_: at for id_, at in pairing.heard.items() if at >= self._since}
        pairing.words = pairing.words + ([(posting.id, word)] if word else [])
        await self._save()


def _why_deaf(person: Person) -> str | None:
    rows = [row for address, row in person.members.items() if person.has_address(address)]
    if far := next((row for row in rows if row.host), None):
        return (
            f"{far.member}@{far.team} lives on the machine {far.host}, so its mail does not come"
            " here; name it among the members of this machine's bridge"
        )
    return None if rows else f"no team has the member {person.own[0]}"
