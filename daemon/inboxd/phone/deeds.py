"""Doing what the person has tapped or typed.

A kill may come between a deed and the note that it is done. So what a deed sends has an id that
follows from the posting's own, and is not sent again if it is there already.
"""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import inboxd
from inboxd import Event, InboxdError, Request, Settings, UsageError
from inboxd.api.oneshot import find_event
from inboxd.api.person import Person
from inboxd.api.send import Draft, SendOptions
from inboxd.mailbox.sending import has_arrived, inbox_of_sender, post, post_reply
from inboxd.phone.alerts import APPROVE, REJECT, buttons_of, line_for, short_id
from inboxd.runtime.threads import in_thread
from inboxd.values.address import Address
from inboxd.values.entry import could_be_id
from inboxd.values.event import OWN_ID, TYPED
from inboxd.values.lineage import SENT_BY
from inboxd.values.protocol import choices_of, needs_verdict

HELP = "NAME: TEXT sends, ID: TEXT answers, and ? shows the open tasks."
_SHORTEST_ID = 4


def _own_id(*names: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, " ".join(("ntfy", *names))))


def _sentence(words: str) -> str:
    return words if words.endswith("?") else f"{words}."


class Deeds:
    """Each deed returns a word for the person, which says why if nothing was done."""

    def __init__(self, person: Person, settings: Settings) -> None:
        self._person, self._settings = person, settings

    async def tap(self, posting: str, said: str) -> str | None:
        """A tap that works needs no word, since its alert then goes."""
        id_, _, word = said.partition(" ")
        try:
            await in_thread(partial(self._tap, posting, id_, word))
        except InboxdError as error:
            return _sentence(f"Your tap did nothing: {error}")
        return None

    def _tap(self, posting: str, id_: str, word: str) -> None:
        if not (request := self._request(id_)):
            raise UsageError("there is no such request")
        if request.state in ("approved", "rejected") and request.state.startswith(word or "?"):
            return  # it is a second tap on the same button
        if word not in (each for _, each in buttons_of(request, self._person)):
            raise UsageError(request.obstacle or "the request has no such button")
        self._answer(
            posting, request, choices_of(request)[int(word) - 1] if word.isdigit() else word
        )

    async def typed(self, posting: str, line: str, shown: Iterable[str]) -> str:
        """`shown` are the keys of the alerts, since a short id is most likely one of theirs."""
        head, _, text = (each.strip() for each in line.replace("\uff1a", ":", 1).partition(":"))
        try:
            if line.strip() in ("?", "\uff1f"):
                return await in_thread(self._tasks)
            if not (head and text) or " " in head:
                return f"Nothing was sent. {HELP}"
            # A phone's keyboard begins each line with a capital.
            names = {name.casefold(): name for name in self._person.names()}
            name = names.get(lower := head.casefold())
            if name or not (could_be_id(lower) and len(head) >= _SHORTEST_ID):
                to = await self._person.recipient(name or lower)
                return await in_thread(partial(self._send, posting, to, text))
            ids = {key.partition(" ")[0] for key in shown if key.startswith(lower)}
            id_ = ids.pop() if len(ids) == 1 else lower
            return await in_thread(partial(self._answer_typed, posting, id_, text))
        except InboxdError as error:
            return _sentence(f"Nothing was sent: {error}")

    def _tasks(self) -> str:
        teams = (f"*@{each.team}" for each in self._person.own)
        found = inboxd.tasks(*teams, **self._settings.where)
        return "\n".join(map(line_for, found)) or "No task is open."

    def _send(self, posting: str, to: Address, text: str, thread: Event | None = None) -> str:
        SENT_BY.set("person")
        given = {"sender": self._person.address_in(to.team), "thread": thread}
        draft = Draft(str(to), {"text": text}, given | self._settings.where, SendOptions)
        for each in draft.recipients:
            if not has_arrived(each, own_id := _own_id(posting, str(each)), self._settings):
                post(each, draft.source_for(each, own_id), self._settings)
        rows = (self._person.members.get(str(each)) for each in draft.recipients)
        stalled = [
            f" {r.member} is {'blocked' if r.reason else 'not running'}."
            for r in rows
            if r and r.state in ("blocked", "unattended")
        ]
        return f"Sent to {', '.join(each.member for each in draft.recipients)}.{''.join(stalled)}"

    def _request(self, id_: str) -> Request | None:
        found = inboxd.requests(*map(str, self._person.own), all=True, **self._settings.where)
        return next((each for each in found if each.id == id_), None)

    def _answer_typed(self, posting: str, id_: str, text: str) -> str:
        event = find_event(self._settings, id_)
        if not self._person.has_address(event.address):
            _, to = self._person.route_of_reply(event)
            return self._send(posting, Address.parse(to), text, event)
        return self._answer(posting, self._request(event.id) or event, text)

    def _answer(self, posting: str, event: Event, text: str) -> str:
        settings, own_id = self._settings, _own_id(posting)
        if isinstance(event, Request) and needs_verdict(event):
            done = self._give_verdict(event, text)
        else:
            if not has_arrived(inbox_of_sender(event, settings), own_id, settings):
                if isinstance(event, Request) and event.obstacle and choices_of(event):
                    raise UsageError(event.obstacle)
                post_reply(event, {"text": text, TYPED: True, OWN_ID: own_id}, settings)
            done = "Answered"
        with suppress(InboxdError):  # the answer matters more than the flag
            inboxd.ack(event, **settings.where)
        return f"{done} {short_id(event)}."

    def _give_verdict(self, request: Request, text: str) -> str:
        first, *note = text.split(maxsplit=1)
        if (word := first.casefold().strip(".,:!")) not in (APPROVE, REJECT):
            raise UsageError(f"begin with {APPROVE} or {REJECT}, and put any note after that")
        offered = {each for _, each in buttons_of(request, self._person)}
        if word not in offered and request.answerable:
            raise UsageError("it is too long to show here, so approve it with `inboxd top`")
        inboxd.reply(
            request, *note, approve=word == APPROVE, reject=word == REJECT, **self._settings.where
        )
        return "Approved" if word == APPROVE else "Rejected"
