"""What the dashboard asks before it sends or unsends, on either of its screens."""

from collections.abc import Awaitable, Callable
from itertools import cycle

from rich.text import Text

import inboxd
from inboxd import Event
from inboxd.api.person import Person
from inboxd.ui import words
from inboxd.ui.widgets import FormQuestion, plain_question
from inboxd.ui.words import line
from inboxd.values.address import Address
from inboxd.values.event import QUIET, URGENT
from inboxd.values.protocol import gist
from inboxd.values.text import counted, one_line

Tell = Callable[[str, bool], Awaitable[None]]  # is given the outcome, and whether all went well


def recipient(person: Person, then: Callable[[Address], None]) -> FormQuestion:
    """Tab completes a name, and goes on to the next that fits what was typed."""
    names, offered = person.names(), list[str]()

    def fitting(text: str) -> list[str]:
        start = text.strip().casefold()
        return offered if text in offered else [n for n in names if n.casefold().startswith(start)]

    def complete(text: str) -> str:
        if text in offered:
            return offered[(offered.index(text) + 1) % len(offered)]
        offered[:] = fitting(text)
        return offered[0] if offered else text

    def ask(text: str) -> Text:
        choices = one_line(" ".join(fitting(text)[:20]), 150)
        return line(("Send to", "bold"), " (Tab completes; * is all): ", (choices, "dim"))

    async def accept(text: str) -> None:
        then(await person.recipient(text))

    return FormQuestion(ask, accept, complete)


def text(
    person: Person, route: str, send: Callable[[str, str | None], Awaitable[list[Event]]],
    tell: Tell,
) -> FormQuestion:  # fmt: skip
    """Tab goes round the priorities."""
    priorities = cycle((URGENT, QUIET, None))
    priority: str | None = None

    def change_priority(typed: str) -> str:
        nonlocal priority
        priority = next(priorities)
        return typed

    def ask(_: str) -> Text:
        mark = (f" [{priority}]" if priority else "", "bold red" if priority == URGENT else "bold")
        return line((route, "bold"), mark, (" (Tab: urgent, quiet)", "dim"))

    async def accept(typed: str) -> None:
        if not typed.strip():
            raise inboxd.UsageError("There is no text yet.")
        try:
            sent = await send(typed, priority)
        except inboxd.PartlySentError as error:  # left in the form, it would be sent twice
            await tell(str(error), False)
        else:
            await tell(*_news_of(sent, person))

    return FormQuestion(ask, accept, change_priority)


def _news_of(sent: list[Event], person: Person) -> tuple[str, bool]:
    rows = filter(None, (person.members.get(each.address) for each in sent))
    stalled = [
        f" {row.member} is {words.state(row)[0] if row.reason else words.state_name(row.state)}."
        for row in rows
        if row.state in ("blocked", "unattended") and not person.reads(row)
    ]
    whom = counted(len(sent), "member") if sent[1:] else sent[0].member
    return f"Sent to {whom}.{''.join(stalled[:3])}", not stalled


def unsending(person: Person, event: Event, tell: Tell) -> FormQuestion:
    async def accept(typed: str) -> None:
        if typed.strip() not in ("", "erase"):
            raise inboxd.UsageError("Press Enter with no text to unsend, or Esc to leave it.")
        results = await person.unsend(event, erase=bool(typed.strip()))
        late = [f"{each.address} has had it" for each in results if not each.unsent]
        news = f"Too late to unsend: {'; '.join(late[:3])}." if late else "Unsent."
        if late and len(late) < len(results):
            news += " The others will not get it."
        if copies := [copy for each in results for copy in each.copies]:
            news += f" Erased here, but out of reach: {'; '.join(copies[:3])}."
        elif results[0].erased:
            news += " Erased."
        await tell(news, not (late or copies))

    return plain_question(
        f'Unsend "{gist(event, 40)}" to {one_line(event.member, 20)}? Press Enter.\n'
        "Type erase first to remove its text too.",
        accept,
    )
