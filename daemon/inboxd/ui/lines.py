"""What the dashboard's rows and pages say. All of it is `Text`, so none is ever read as markup."""

from collections.abc import Sequence

from rich.text import Text

from inboxd import Event, InboxStatus, Story, Task
from inboxd.ui import words
from inboxd.ui.words import line
from inboxd.values.lineage import as_tree
from inboxd.values.protocol import gist
from inboxd.values.subscription import spoken_name
from inboxd.values.text import counted, one_line

NEW_MARK = "▸"  # before the first message that has come since the person last looked
_NEED_STYLES = {
    "ASKS": "bold yellow", "STUCK": "bold red", "TASK": "bold yellow", "DEAD": "bold red",
    "NEW": "bold cyan",
}  # fmt: skip


def about(row: InboxStatus) -> Text:
    """All that is known of one member, which its row may have had no room for."""
    facts = words.workplace(row), row.detail, row.error
    return line(
        (one_line(f"{row.member}@{row.team}"), "bold"), " ", words.doing(row),
        *(f". {one_line(each)}" for each in facts if each),
    )  # fmt: skip


def message(with_team: bool, event: Event, *, is_first_new: bool = False) -> Text:
    mark = (f"{NEW_MARK} " * is_first_new, "bold cyan")
    start = line(mark, (f"{words.clock(event.timestamp)} ", "dim")) + words.route(event, with_team)
    return start + words.brief(event)


def need(kind: str, with_team: bool, event: Event) -> Text:
    said = words.brief(event) if kind == "NEW" else line(gist(event))
    if kind == "STUCK" and isinstance(event, Task):
        said = line(gist(event, 30), (f"  {event.state}: {words.outcome(event)}", "red"))
    return line((f"{kind:4} ", _NEED_STYLES[kind])) + words.route(event, with_team) + said


def faults(causes: Sequence[str]) -> Text:
    shown = [line((f"! {one_line(cause, 156)}", "bold red")) for cause in causes[:2]]
    if causes[2:]:
        more = f"! and {counted(len(causes) - 2, 'more fault')}: see `inboxd doctor`"
        shown.append(line((more, "bold red")))
    return Text("\n").join(shown)


def thread(events: Sequence[Event], shown: Event) -> list[Text]:
    rows = [line(("Its thread", "bold"))]
    for depth, event in as_tree(events):
        mark = "▸ " if event.id == shown.id else "  "
        rows.append(
            Text.assemble(mark, words.branch(depth), words.route(event), words.brief(event))
        )
    return rows


def story(told: Story) -> list[Text]:
    rows = [line(("Why", "bold")), line(told.explanation)]
    for each in told.deliveries:
        state = words.progress(each)
        rows.append(
            line((spoken_name(each.subscription), "bold"), ": ", state, ". ", each.explanation)
        )
        for attempt in each.attempts[-3:]:
            said = attempt.output.strip().rpartition("\n")[2]
            result = f"  attempt {attempt.number}: {attempt.reason or attempt.outcome}"
            rows.append(line(result, (f"  {one_line(said, 200)}", "dim")))
    return [each for row in rows for each in row.split()]
