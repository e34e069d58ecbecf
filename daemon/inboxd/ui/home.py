"""The dashboard's first screen: the members, what needs the person, and the conversation."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.screen import Screen
from textual.widgets import Footer, Static

import inboxd
from inboxd import Event, InboxStatus
from inboxd.api.needs import Needs
from inboxd.api.person import Person
from inboxd.ui import lines, members, questions, words
from inboxd.ui.message import MessageScreen
from inboxd.ui.widgets import Form, ListRow, Rows, plain_question, tell
from inboxd.ui.words import line
from inboxd.values.address import Address
from inboxd.values.event import CUT_MARK, protocol_fields, shortened
from inboxd.values.text import counted, one_line
from inboxd.values.times import format_timestamp, parse_timestamp

LONGEST_KEPT = 500  # characters of each text; a message is read whole when it is opened
_MOST_KEPT = 2000


def _is_idle_notice(event: Event) -> bool:
    """Whether to fold it away. A notice with a `result` holds a teammate's answer, and stays."""
    return event.type == "idle_notification" and not protocol_fields(event).get("result")


class HomeScreen(Screen[None]):
    AUTO_FOCUS = "#conversation"
    DEFAULT_CSS = """
    HomeScreen Rows {
        border-top: solid ansi_default; border-title-style: bold; overflow-x: hidden;
    }
    HomeScreen Rows:focus { border-top: double ansi_default; }
    HomeScreen #members { height: auto; max-height: 58%; }
    HomeScreen #needs { height: auto; max-height: 25%; display: none; }
    HomeScreen #conversation { height: 1fr; }
    HomeScreen #faults, HomeScreen #hint, HomeScreen #chosen { display: none; max-height: 4; }
    """
    BINDINGS: ClassVar = [
        Binding("tab", "next_list(1)", "next list"),
        Binding("shift+tab", "next_list(-1)", show=False),
        Binding("s", "send", "send"),
        Binding("u", "unsend", "unsend"),
        Binding("slash", "search", "search"),
        Binding("i", "toggle_idle", show=False),
        Binding("escape", "show_all", show=False),
    ]

    def __init__(self, addresses: Sequence[str], person: Person, hint: str) -> None:
        super().__init__()
        self._addresses, self._person, self._hint = addresses, person, hint
        self._members, self._needs = Rows("members", self._choose), Rows("needs", self._open)
        self._conversation, self._form = Rows("conversation", self._open, follows=True), Form()
        self._snapshot: inboxd.Snapshot | None = None
        self._events: dict[str, Event] = {}
        self._unfolded: set[tuple[str, str]] = set()
        self._has_several_teams = self._shows_idle = False
        self._chosen = ""  # the address of the member whose mail alone is shown
        self._search, self._found = "", dict[str, Event]()

    def compose(self) -> ComposeResult:
        yield Static(id="faults")
        yield Static(line(self._hint), id="hint")
        yield Vertical(self._members, self._needs, Static(id="chosen"), self._conversation)
        yield from (self._form, Footer())

    def on_mount(self) -> None:
        self._show_conversation()

    def on_resize(self) -> None:
        self.show_members()

    def show(self, snapshot: inboxd.Snapshot, needs: Needs) -> None:
        self._snapshot = snapshot
        faults = self.query_one("#faults", Static)
        if snapshot.faults or faults.display:
            faults.display = bool(snapshot.faults)
            faults.update(lines.faults(snapshot.faults))
        self.query_one("#hint").display = not snapshot.status.inboxes
        had_several_teams = self._has_several_teams
        self._has_several_teams = len(members.teams_of(snapshot)) > 1
        self.show_members()
        self._show_needs(needs)
        self._events |= {each.id: each for each in snapshot.events}
        for id_ in list(self._events)[:-_MOST_KEPT]:
            del self._events[id_]
        for kept in (self._events, self._found):
            kept |= {each.id: each for each in snapshot.revoked if each.id in kept}
        if snapshot.events or snapshot.revoked or had_several_teams != self._has_several_teams:
            self._show_conversation()
        if self._search and (cut := [e for e in snapshot.events if e.text.endswith(CUT_MARK)]):
            self.run_worker(self._search_whole_texts(cut), group="search")

    def show_members(self) -> None:
        if self._snapshot:
            title, rows = members.listed(
                self._snapshot, self._person, self._unfolded, self.size.width - 1
            )
            self._members.show(rows)
            self._members.entitle(title)
        about, row = self.query_one("#chosen", Static), self._person.members.get(self._chosen)
        if row or about.display:
            about.display = bool(row)
            about.update(lines.about(row) if row else "")

    def _show_needs(self, needs: Needs) -> None:
        kinds = (
            ("ASKS", needs.requests), ("STUCK", needs.stuck), ("TASK", needs.given),
            ("DEAD", needs.dead), ("NEW", needs.unread),
        )  # fmt: skip
        rows = [
            ListRow((kind, each.id), each, partial(lines.need, kind, self._has_several_teams))
            for kind, events in kinds
            for each in events
        ]
        self._needs.border_title = ", ".join(needs.mail_counts())
        self._needs.display = bool(rows)
        self._needs.show(rows)
        self._focus_on_needs()

    def _focus_on_needs(self) -> None:
        """So that Enter opens what needs the person, unless they are busy with something else."""
        is_free = self.focused in (None, self._conversation) and self._conversation.is_at_rest
        if not self._needs.rows and self.focused is self._needs:
            self.set_focus(self._conversation)
        elif self._needs.rows and is_free and not (self._form.question or self._search):
            self.set_focus(self._needs)

    def _fits(self, event: Event) -> bool:
        if self._chosen and self._chosen not in (event.address, event.sender_address):
            return False
        if not self._search or event.id in self._found:
            return True
        return self._search.casefold() in f"{event.text}\n{event.summary or ''}".casefold()

    def _show_conversation(self) -> None:
        older = (each for each in self._found.values() if each.id not in self._events)
        fitting = list(filter(self._fits, [*older, *self._events.values()]))
        shown = [each for each in fitting if self._shows_idle or not _is_idle_notice(each)]
        draw = partial(lines.message, self._has_several_teams)
        last_look = self._person.last_look
        news = (each for each in shown if (parse_timestamp(each.timestamp) or 0) > last_look)
        first_new = next(news, None) if last_look else None
        marked = partial(lines.message, self._has_several_teams, is_first_new=True)
        self._conversation.show(
            [ListRow(each.id, each, marked if each is first_new else draw) for each in shown]
        )
        title = "Conversation"
        title += f" of {one_line(self._chosen.rpartition('@')[0], 20)}" if self._chosen else ""
        title += f' with "{one_line(self._search, 20)}"' if self._search else ""
        if first_new:
            since = words.clock(format_timestamp(last_look))
            title += f" ({len(shown) - shown.index(first_new)} from {lines.NEW_MARK} since {since})"
        if folded := len(fitting) - len(shown):
            title += f" ({counted(folded, 'idle notice')} folded)"
        self._conversation.border_title = line(title)

    async def _choose(self, row: InboxStatus | members.TeamRows) -> None:
        if isinstance(row, members.TeamRows):
            self._unfolded ^= {row[:2]}
        else:
            address = f"{row.member}@{row.team}"
            self._chosen = "" if address == self._chosen else address
            self._show_conversation()
        self.show_members()

    async def _open(self, event: Event) -> None:
        await MessageScreen(event, self._person, self._strike_off).open(self.app)

    def _strike_off(self, event: Event) -> None:
        """The person has dealt with it, so the next Enter opens the next without delay."""
        self._needs.rest()
        self._needs.show([row for row in self._needs.rows if row.value.id != event.id])
        if self._found.pop(event.id, None):  # it may be too old for a snapshot to tell of it
            self.run_worker(self._search_history(), group="search", exclusive=True)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not self._form.question

    def action_next_list(self, step: int) -> None:
        lists = [each for each in (self._members, self._needs, self._conversation) if each.display]
        at = next((at for at, each in enumerate(lists) if each is self.focused), len(lists) - 1)
        lists[at].rest()
        self.set_focus(chosen := lists[(at + step) % len(lists)])
        chosen.action_move(1 if chosen.is_at_rest else 0)

    def action_toggle_idle(self) -> None:
        self._shows_idle = not self._shows_idle
        self._show_conversation()

    def action_show_all(self) -> None:
        self.workers.cancel_group(self, "search")
        self._search, self._chosen, self._found = "", "", {}
        self.show_members()
        self._show_conversation()
        for each in (self._members, self._needs, self._conversation):
            each.rest()
        self.set_focus(self._conversation)
        self._focus_on_needs()

    def action_search(self) -> None:
        self._form.ask(plain_question("Search for:", self._start_search), self._search)

    async def _start_search(self, text: str) -> None:
        self._search, self._found = text.strip(), {}
        self._show_conversation()
        self.run_worker(self._search_history(), group="search", exclusive=True)

    async def _search_history(self) -> None:
        if self._search:
            with suppress(inboxd.InboxdError):  # the matches among recent mail still show
                grep, where = f"(?i){re.escape(self._search)}", self._person.where
                found = await inboxd.alog(*self._addresses, grep=grep, limit=200, **where)
                self._found = {e.id: shortened(e, LONGEST_KEPT) for e in found} | self._found
                self._show_conversation()

    async def _search_whole_texts(self, events: list[Event]) -> None:
        for each in events:
            with suppress(inboxd.InboxdError):
                whole = await inboxd.ashow(each, **self._person.where)
                if self._search.casefold() in whole.text.casefold():
                    self._found[each.id] = each
        self._show_conversation()

    def action_send(self) -> None:
        if self._person.own:
            self._form.ask(questions.recipient(self._person, self._ask_for_text), self._chosen)
        else:
            self.notify("To send, say who you are: inboxd top --as NAME", severity="warning")

    def _ask_for_text(self, to: Address) -> None:
        route = f"To {to}, as {self._person.address_in(to.team)}"
        send = partial(self._person.send, to)
        self._form.ask(questions.text(self._person, route, send, self._tell))

    def action_unsend(self) -> None:
        if event := self._person.last_sent:
            self._form.ask(questions.unsending(self._person, event, self._tell))
        else:
            self.notify("You have sent nothing yet. To unsend another's message, open it first.")

    async def _tell(self, news: str, is_good: bool) -> None:
        tell(self, news, is_good)
