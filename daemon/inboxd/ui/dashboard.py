"""`inboxd top`: the members, what needs a person, and the conversation."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import ClassVar

from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.screen import Screen
from textual.widgets import Footer, Static

import inboxd
from inboxd.runtime.threads import in_thread
from inboxd.ui import lines
from inboxd.ui.message import MessageScreen
from inboxd.ui.widgets import Form, ListRow, Rows
from inboxd.ui.words import line
from inboxd.values.event import protocol_fields
from inboxd.values.text import counted, one_line

_MOST_KEPT = 2000


def _is_idle_notice(event: inboxd.Event) -> bool:
    """Whether to fold it away. A notice with a `result` holds a teammate's answer, and stays."""
    return event.type == "idle_notification" and not protocol_fields(event).get("result")


class HomeScreen(Screen[None]):
    AUTO_FOCUS = "#conversation"
    DEFAULT_CSS = """
    HomeScreen Rows {
        border-top: solid ansi_default; border-title-style: bold; overflow-x: hidden;
    }
    HomeScreen Rows:focus { border-top: double ansi_default; }
    HomeScreen #members { height: auto; max-height: 38%; }
    HomeScreen #attention { height: auto; max-height: 25%; display: none; }
    HomeScreen #conversation { height: 1fr; }
    HomeScreen #faults, HomeScreen #hint { display: none; }
    """
    BINDINGS: ClassVar = [
        Binding("tab", "app.focus_next", "next list"),
        Binding("s", "send", "send"),
        Binding("slash", "search", "search"),
        Binding("i", "toggle_idle", "idle notices"),
        Binding("escape", "show_all", "show all"),
    ]

    def __init__(
        self, addresses: Sequence[str], me: str | None, where: inboxd.Where, hint: str
    ) -> None:
        super().__init__()
        self._addresses, self._me, self._where, self._hint = addresses, me, where, hint
        self.members, self.attention = Rows("members"), Rows("attention")
        self.conversation = Rows("conversation", follows=True)
        self._events: dict[str, inboxd.Event] = {}
        self._older: list[inboxd.Event] = []  # search results from further back than `_events`
        self._teams: list[str] = []
        self._search, self._shows_idle = "", False
        self._member: inboxd.InboxStatus | None = None

    def compose(self) -> ComposeResult:
        yield Static(id="faults")
        yield Static(line(self._hint), id="hint")
        yield from (self.members, self.attention, self.conversation, Form(), Footer())

    def on_mount(self) -> None:
        self.members.border_title = "Members"
        self._show_conversation()

    def show(self, snapshot: inboxd.Snapshot) -> None:
        faults = self.query_one("#faults", Static)
        if snapshot.faults or faults.display:
            faults.display = bool(snapshot.faults)
            faults.update(lines.faults(snapshot.faults))
        self.query_one("#hint").display = not snapshot.status.inboxes
        self._show_members(snapshot)
        rows = [ListRow(("request", each.id), each, lines.request) for each in snapshot.requests]
        rows += (ListRow(("dead", each.id), each, lines.dead) for each in snapshot.dead)
        counts = (len(snapshot.requests), "open request"), (len(snapshot.dead), "dead message")
        self.attention.border_title = ", ".join(counted(*each) for each in counts if each[0])
        if not rows and self.attention.has_focus:
            self.conversation.focus()
        self.attention.display = bool(rows)
        self.attention.show(rows)
        self._events |= {each.id: each for each in snapshot.events}
        for id_ in list(self._events)[:-_MOST_KEPT]:
            del self._events[id_]
        if snapshot.events:
            self._show_conversation()

    def _show_members(self, snapshot: inboxd.Snapshot) -> None:
        tallest = max(4, *map(max, snapshot.traffic.values()), 0)
        rows, self._teams = [], []
        for (root, team), members in groupby(snapshot.status.inboxes, lambda m: (m.root, m.team)):
            self._teams.append(team)
            rows.append(ListRow((root, team), team, lines.team))
            for each in members:
                key = root, team, each.member
                rows.append(
                    ListRow(key, (each, snapshot.traffic.get(key, ()), tallest), lines.member)
                )
        self.members.show(rows)

    def _fits(self, event: inboxd.Event) -> bool:
        member, search = self._member, self._search.casefold()
        if member and f"{member.member}@{member.team}" not in (event.address, event.sender_address):
            return False
        return not search or search in f"{event.text}\n{event.summary or ''}".casefold()

    def _show_conversation(self) -> None:
        older = (each for each in self._older if each.id not in self._events)
        fitting = list(filter(self._fits, [*older, *self._events.values()]))
        shown = [each for each in fitting if self._shows_idle or not _is_idle_notice(each)]
        with_team = len(self._teams) > 1
        self.conversation.show(
            [ListRow(each.id, (each, with_team), lines.message) for each in shown]
        )
        title = "Conversation"
        title += f" of {one_line(self._member.member, 20)}" if self._member else ""
        title += f' with "{one_line(self._search, 20)}"' if self._search else ""
        if folded := len(fitting) - len(shown):
            title += f" ({counted(folded, 'idle notice')} folded)"
        self.conversation.border_title = line(title)

    def on_rows_chosen(self, chosen: Rows.Chosen) -> None:
        value = chosen.value[0] if isinstance(chosen.value, tuple) else chosen.value
        if isinstance(value, inboxd.Event):
            self.app.push_screen(
                MessageScreen(value, self._me and self._me.partition("@")[0], self._where)
            )
        else:
            is_new = isinstance(value, inboxd.InboxStatus) and (
                not self._member
                or (value.team, value.member) != (self._member.team, self._member.member)
            )
            self._member = value if is_new else None
            self._show_conversation()

    def action_toggle_idle(self) -> None:
        self._shows_idle = not self._shows_idle
        self._show_conversation()

    def action_show_all(self) -> None:
        self.workers.cancel_group(self, "search")
        self._search, self._member, self._older = "", None, []
        self._show_conversation()
        self.conversation.action_release()

    def action_search(self) -> None:
        self.query_one(Form).ask("Search for:", self._start_search, self._search)

    async def _start_search(self, text: str) -> None:
        self._search, self._older = text.strip(), []
        self._show_conversation()
        self.run_worker(self._search_history(), group="search", exclusive=True)

    async def _search_history(self) -> None:
        if self._search:
            with suppress(inboxd.InboxdError):  # the matches among recent mail still show
                grep = f"(?i){re.escape(self._search)}"
                self._older = await inboxd.alog(
                    *self._addresses, grep=grep, limit=200, **self._where
                )
                self._show_conversation()

    def action_send(self) -> None:
        if not self._me:
            self.notify("To send, say who you are: inboxd top --as NAME", severity="warning")
            return
        to = f"{self._member.member}@{self._member.team}" if self._member else ""
        self.query_one(Form).ask("Send to (member@team, or * for all):", self._ask_for_text, to)

    async def _ask_for_text(self, to: str) -> None:
        if not (to := to.strip()):
            raise inboxd.UsageError("There is no name yet.")
        team = str(self._me).partition("@")[2] or (self._teams[0] if len(self._teams) == 1 else "")
        to = f"{to}@{team}" if team and "@" not in to else to
        # This raises for an unknown member, so a typo is refused before the text is typed.
        await inboxd.astatus(to, **self._where)
        self.query_one(Form).ask(f"To {to}, as {self._me}:", partial(self._send, to))

    async def _send(self, to: str, text: str) -> None:
        if not text.strip():
            raise inboxd.UsageError("There is no text yet.")
        await inboxd.asend(to, text, sender=self._me, **self._where)


class Dashboard(App[None]):
    """It uses only the terminal's own colours, so that it suits a light one and a dark one."""

    ENABLE_COMMAND_PALETTE = False
    TITLE = "inboxd"
    CSS = """
    * { scrollbar-size-vertical: 1; scrollbar-background: ansi_default; }
    Footer, FooterKey { background: ansi_default; }
    FooterKey .footer-key--key { color: ansi_default; background: ansi_default; text-style: bold; }
    Toast { background: ansi_default; color: ansi_default; border: solid ansi_default; }
    ToastRack Toast { padding: 0 1; }
    Input > .input--cursor { background: ansi_default; color: ansi_default; text-style: reverse; }
    """
    BINDINGS: ClassVar = [Binding("q", "quit", "quit"), Binding("ctrl+c", "quit", show=False)]

    def __init__(
        self, observer: inboxd.Observer, addresses: Sequence[str], me: str | None,
        where: inboxd.Where, hint: str,
    ) -> None:  # fmt: skip
        super().__init__(ansi_color=True)
        self.theme, self.animation_level = "ansi-dark", "none"
        self.overview, self._observer = HomeScreen(addresses, me, where, hint), observer

    async def on_mount(self) -> None:
        await self.push_screen(self.overview)
        self.run_worker(self._keep_looking())

    async def _keep_looking(self) -> None:
        try:
            while True:
                # After 5 s with no change we redraw the members anyway, since their ages go on.
                if snapshot := await in_thread(partial(self._observer.look, 5)):
                    self.overview.show(snapshot)
                else:
                    self.overview.members.refresh()
        except inboxd.InboxdError as error:
            self.exit(return_code=error.exit_code, message=line(f"inboxd: {error}"))
