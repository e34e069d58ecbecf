"""What the dashboard's rows and pages say. All of it is `Text`, so none is ever read as markup."""

from collections.abc import Sequence

from rich.text import Text

from inboxd import Event, InboxStatus, Request, Story
from inboxd.ui import words
from inboxd.ui.words import line
from inboxd.values.lineage import as_tree
from inboxd.values.protocol import gist
from inboxd.values.text import counted, one_line

_BARS = " ▁▂▃▄▅▆▇█"
_MOST_IN_A_THREAD = 200


def _cell(text: Text, width: int) -> Text:
    text.truncate(width - 1, overflow="ellipsis", pad=True)
    return text.append(" ")


def team(name: str) -> Text:
    return line((one_line(name), "bold"))


def member(value: tuple[InboxStatus, Sequence[int], int]) -> Text:
    row, traffic, tallest = value
    bars = "".join(_BARS[-(-count * 8 // tallest)] for count in traffic)
    unread = ("unreadable", "bold red") if row.unread is None else (f"{row.unread} unread", "bold")
    return Text.assemble(
        _cell(line("  ", one_line(row.member)), 17),
        _cell(line(words.doing(row)), 28),
        _cell(line(unread) if row.unread != 0 else line(), 12),
        _cell(line((bars, "cyan")), 13),
        line((f"{row.dead} DEAD", "bold red")) if row.dead else line(),
    )


def _route(event: Event) -> Text:
    return line(words.sender(event, 16), " → ", (one_line(event.member, 16), "bold"))


def message(value: tuple[Event, bool]) -> Text:
    event, with_team = value
    where = line((f"@{one_line(event.team, 16)}" * with_team, "dim"))
    moment = line((f"{words.clock(event.timestamp)} ", "dim"))
    return Text.assemble(moment, _route(event), where, "  ", words.brief(event))


def request(event: Request) -> Text:
    return Text.assemble(line(("ASKS ", "bold yellow")), _route(event), "  ", gist(event))


def dead(event: Event) -> Text:
    return Text.assemble(line(("DEAD ", "bold red")), _route(event), "  ", gist(event))


def faults(causes: Sequence[str]) -> Text:
    shown = [line((f"! {one_line(cause, 156)}", "bold red")) for cause in causes[:2]]
    if causes[2:]:
        more = f"! and {counted(len(causes) - 2, 'more fault')}: see `inboxd doctor`"
        shown.append(line((more, "bold red")))
    return Text("\n").join(shown)


def thread(events: Sequence[Event], shown: Event) -> Text:
    rows = [line(("Its thread", "bold"))]
    for depth, event in as_tree(events[-_MOST_IN_A_THREAD:]):
        mark = "▸ " if event.id == shown.id else "  "
        rows.append(
            Text.assemble(mark, words.branch(depth), _route(event), "  ", words.brief(event))
        )
    return Text("\n").join(rows)


def story(told: Story) -> Text:
    rows = [line(("Why", "bold")), line(told.explanation)]
    for each in told.deliveries:
        state = each.state.replace("_", " "), words.STATE_STYLES.get(each.state, "dim")
        rows.append(line((each.subscription, "bold"), ": ", state, ". ", each.explanation))
        for attempt in each.attempts[-3:]:
            said = attempt.output.strip().rpartition("\n")[2]
            result = f"  attempt {attempt.number}: {attempt.reason or attempt.outcome}"
            rows.append(line(result, (f"  {one_line(said, 200)}", "dim")))
    return Text("\n").join(rows)
