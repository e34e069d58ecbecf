"""What the phone shows of all that needs the person, and when. This does no input or output."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from inboxd import Event, Request, Task
from inboxd.api.needs import Needs
from inboxd.api.person import Person
from inboxd.values.event import PLAIN, QUIET, URGENT, is_an_answer, shown_sender
from inboxd.values.protocol import choices_of, gist, laid_out, needs_verdict, plain_text
from inboxd.values.text import counted, one_line, printable, spelt_out

MOST_BYTES = 3000  # of a text. ntfy takes 4,096, and a push has less room than that.
APPROVE, REJECT = "approve", "reject"
_MOST_BUTTONS = _MOST_APART = 3
_BURST_GAP, _LONGEST_BURST = 1.0, 10.0  # seconds
_ID_LENGTH = 6  # the person types it


class Alert(NamedTuple):
    key: str  # what it is about: a message's id, or else words with a space in them
    title: str
    text: str
    buttons: Sequence[tuple[str, str]] = ()  # each one's label, and what its tap says
    is_pressing: bool = False

    @property
    def id(self) -> str:
        """Sent again under this, it replaces itself on the phone."""
        return hashlib.sha256(self.key.encode(errors="replace")).hexdigest()[:24]


def fitted(text: str) -> str:
    raw = text.encode()
    cut = raw[: MOST_BYTES - 100].decode(errors="ignore")
    return text if len(raw) <= MOST_BYTES else f"{cut}… [too long to show whole]"


def short_id(event: Event) -> str:
    return event.id[:_ID_LENGTH]


def _whole_text(request: Event) -> str:
    """Each further line of a value is indented, so that none can pass for another's label."""
    if not needs_verdict(request):
        return spelt_out(str(dict(laid_out(request)).get("message") or request.text))
    lines = (f"{label}: {text}".removeprefix(": ") for label, text in laid_out(request))
    return "\n".join(spelt_out(each).replace("\n", "\n  ") for each in lines)


def buttons_of(request: Request, person: Person) -> list[tuple[str, str]]:
    if not (request.answerable and person.has_address(request.address)):
        return []
    is_whole = fitted(text := _whole_text(request)) == text
    if needs_verdict(request):
        return [*[("Approve", APPROVE)] * is_whole, ("Reject", REJECT)]
    choices = choices_of(request) if is_whole else []
    labelled = [(one_line(each, 30) or "?", str(n)) for n, each in enumerate(choices, 1)]
    return labelled if len(labelled) <= _MOST_BUTTONS else []


def _about(event: Event, what: str, text: str) -> Alert:
    title = f"{one_line(shown_sender(event), 40)} {what} ({event.team}, {short_id(event)})"
    return Alert(event.id, title, fitted(printable(text)), (), event.priority == URGENT)


def _for_request(request: Request, person: Person) -> Alert:
    kind = request.type.removesuffix("_request").replace("_", " ")
    what = f"asks for {kind}" if needs_verdict(request) else "asks"
    what += f" of {one_line(request.member, 40)}" * (not person.has_address(request.address))
    alert = _about(request, what, "")
    # The title has the obstacle, since the text may have no room left.
    title = ": ".join(filter(None, (alert.title, request.obstacle)))
    buttons = [(label, f"{request.id} {word}") for label, word in buttons_of(request, person)]
    return Alert(request.id, title, fitted(_whole_text(request)), buttons, True)


def line_for(task: Task) -> str:
    cause = f" ({task.cause})" if task.cause else ""
    return f"{short_id(task)} {one_line(task.member, 40)} {task.state}: {gist(task, 80)}{cause}"


def alerts_of(needs: Needs, person: Person) -> Iterator[Alert]:
    """In the order of `top`."""
    asking = {each.sender_address for each in needs.requests}
    for row in needs.blocked:
        name = f"{row.member}@{row.team}"
        if not (row.reason == "dialog" and name in asking):
            title = f"{name} is blocked ({row.reason})"
            yield Alert(title, title, row.detail or "", (), row.reason == "dialog")
    yield from (_for_request(each, person) for each in needs.requests if each.priority != QUIET)
    for task in needs.stuck:
        words = f"\nIts last words:\n{task.last_words}" if task.last_words else ""
        title = f"A task of {one_line(task.member, 40)} has {task.state} ({task.team})"
        yield Alert(f"{task.id} {task.state}", title, fitted(printable(line_for(task) + words)))
    yield from (_about(each, "gives you a task", each.text) for each in needs.given)
    for each in needs.dead:
        title = f"Mail for {each.address} could not be delivered"
        yield Alert(f"{each.id} dead", title, f"{short_id(each)}: {gist(each)}")
    for each in (each for each in needs.unread if each.priority != QUIET):
        text = plain_text(each) if each.type == PLAIN or is_an_answer(each) else gist(each, 500)
        yield _about(each, "answers" if is_an_answer(each) else "writes", text)
    for fault in (each for each in needs.faults if not each.startswith("the phone reports")):
        # A count or an age in a fault changes, and it is still the same fault.
        yield Alert(f"fault {re.sub(r'[0-9]+', '', fault)}", "inboxd has a fault", fitted(fault))
    for row in needs.stopped:
        title = f"{row.member}@{row.team} has stopped"
        yield Alert(title, title, f"{counted(row.pending, 'message')} waiting for it")


def _gathered(alerts: Sequence[Alert]) -> Alert:
    lines = (f"{one_line(each.title, 100)}: {one_line(each.text, 80)}" for each in alerts)
    key, is_pressing = " ".join(each.key for each in alerts), any(e.is_pressing for e in alerts)
    return Alert(key, f"{len(alerts)} things need you", fitted("\n".join(lines)), (), is_pressing)


class Timetable:
    """Holds each alert for the delay, and gathers those that are due together."""

    def __init__(self, delay: float) -> None:
        self._delay, self._due_at = delay, dict[str, float]()
        self._alerts: dict[str, Alert] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._alerts

    def want(self, alerts: Sequence[Alert], now: float) -> None:
        self._alerts = {each.key: each for each in alerts}
        self._due_at = {key: self._due_at.get(key, now + self._delay) for key in self._alerts}

    def next(self, shown: Mapping[str, str], now: float) -> tuple[Alert, list[str]] | None:
        """The alert to send now, if any, and the keys of those that it stands for."""
        waiting = {key: at for key, at in self._due_at.items() if key not in shown}
        due = [self._alerts[key] for key, at in waiting.items() if at <= now]
        is_amid_a_burst = any(abs(at - now) < _BURST_GAP for at in waiting.values())
        if due and (not is_amid_a_burst or now > min(waiting.values()) + _LONGEST_BURST):
            if len(due) > _MOST_APART:
                return _gathered(due), [each.key for each in due]
            return due[0], [due[0].key]
        # A gathered alert has no buttons, so its requests then come one after the other.
        asked = [each for each in self._alerts.values() if each.buttons and each.key in shown]
        if asked and all(shown[each.key] != each.id for each in asked):
            return asked[0], [asked[0].key]
        return None
