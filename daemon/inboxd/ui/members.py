"""The list of members: their order, which teams are folded, and the columns that fit the screen."""

import time
from collections import Counter
from collections.abc import Container, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from inboxd import InboxStatus, Snapshot
from inboxd.api.person import Person
from inboxd.ui import words
from inboxd.ui.widgets import ListRow
from inboxd.ui.words import line
from inboxd.values.protocol import gist
from inboxd.values.text import counted, one_line
from inboxd.values.times import parse_timestamp

_BY_NEED = ("blocked", "retrying", "busy", "idle", "unattended")
_STILL_AWAITED = 3600  # seconds for which unread mail keeps a team from counting as finished
_BARS = " ▁▂▃▄▅▆▇█"
_GAP = 2


class TeamRows(NamedTuple):
    root: str
    name: str
    members: tuple[InboxStatus, ...]


class _Cells(NamedTuple):
    """Each is a text and its style."""

    name: tuple[str, str]
    state: tuple[str, str]
    mail: tuple[str, str]
    agent: tuple[str, str]
    folder: tuple[str, str]
    branch: tuple[str, str]


# When the screen is too narrow, the column that is furthest above its width here gives way.
_FAIR_WIDTHS = (20, 17, 12, 8, 10, 8)
_FOLDER = _Cells._fields.index("folder")


def teams_of(snapshot: Snapshot) -> list[TeamRows]:
    grouped = groupby(snapshot.status.inboxes, lambda row: (row.root, row.team))
    return [TeamRows(*key, tuple(rows)) for key, rows in grouped]


def _is_finished(team: TeamRows, now: float) -> bool:
    """Nobody runs in it, nothing is wrong in it, and no recent mail waits there."""
    if not team.members[1:]:  # such as a new project, which folding would only hide
        return False
    if any(row.state != "unattended" or row.dead or row.error for row in team.members):
        return False
    ages = [row.oldest_age for row in team.members if row.oldest_age is not None]
    if ages:
        ages += (now - (parse_timestamp(row.last_active) or 0) for row in team.members)
    return not ages or min(ages) > _STILL_AWAITED


def _need(person: Person, row: InboxStatus) -> tuple[bool, int, bool, bool]:
    return person.reads(row), _BY_NEED.index(row.state), not (row.dead or row.error), not row.unread


def listed(
    snapshot: Snapshot, person: Person, unfolded: Container[tuple[str, str]], width: int
) -> tuple[str, list[ListRow]]:
    """The list's title and rows. Their values are members, and finished teams."""
    teams, now = teams_of(snapshot), time.time()
    finished = {team[:2]: team for team in teams if teams[1:] and _is_finished(team, now)}
    live = [row for team in teams if team[:2] not in finished for row in team.members]
    shown: list[InboxStatus | TeamRows] = [*sorted(live, key=partial(_need, person))]
    for key, team in finished.items():
        shown += [team, *team.members] if key in unfolded else [team]
    cells = {
        (row.root, row.team, row.member): _cells(row, person, with_team=bool(teams[1:]))
        for row in shown
        if isinstance(row, InboxStatus)
    }
    widths = _widths(list(cells.values()), width)
    working = {each.address: each for each in snapshot.tasks if each.state == "working"}
    tallest = max(4, *map(max, snapshot.traffic.values()), 0)

    def draw(row: InboxStatus) -> Text:
        key = row.root, row.team, row.member
        bars = "".join(_BARS[-(-each * 8 // tallest)] for each in snapshot.traffic.get(key, ()))
        task = working.get(f"{row.member}@{row.team}") if row.state == "busy" else None
        detail = " · ".join(filter(None, (gist(task) if task else None, row.detail)))
        return _member(cells[key], widths, bars, detail, width)

    return _title(live, len(finished), person), [
        ListRow(each[:2], each, partial(_folded, is_open=each[:2] in unfolded))
        if isinstance(each, TeamRows)
        else ListRow((each.root, each.team, each.member), each, draw)
        for each in shown
    ]


def _title(live: Sequence[InboxStatus], finished: int, person: Person) -> str:
    states = Counter(row.state for row in live if not person.reads(row))
    counts = [f"{states[state]} {words.state_name(state)}" for state in _BY_NEED if states[state]]
    if with_mail := sum(map(person.is_stranded, live)):
        counts[-1] += f" ({with_mail} with mail)"
    counts += [f"{counted(finished, 'team')} folded"] if finished else []
    return f"Members: {', '.join(counts)}" if counts else "Members"


def _state(row: InboxStatus) -> tuple[str, str]:
    """The column has no room for when a member that is not running was last active."""
    text, style = words.state(row)
    return text.partition(",")[0], style


def _cells(row: InboxStatus, person: Person, *, with_team: bool) -> _Cells:
    mail = (f"{row.unread} unread" if row.unread else "", "bold")
    if row.unread is None or row.dead:
        mail = (f"{row.dead} DEAD" if row.dead else "unreadable", "bold red")
    folder = ":".join(filter(None, (row.host, words.folder(row))))
    return _Cells(
        (one_line(row.member + f"@{row.team}" * with_team, 100), ""),
        ("you", "cyan") if person.reads(row) else _state(row),
        mail,
        (one_line(row.agent or "", 100), ""),
        (one_line(folder), "dim"),
        (one_line(row.branch or "", 100), "magenta"),
    )


def _widths(rows: Sequence[_Cells], room: int) -> list[int]:
    widths = [max(cell_len(text) for text, _ in column) for column in zip(*rows, strict=True)]
    while sum(each + _GAP for each in widths if each) - _GAP > room and max(widths) > 1:
        widths[max(range(len(widths)), key=lambda at: widths[at] / _FAIR_WIDTHS[at])] -= 1
    return widths


def _member(cells: _Cells, widths: Sequence[int], bars: str, detail: str, room: int) -> Text:
    row = Text()
    for at, ((text, style), width) in enumerate(zip(cells, widths, strict=True)):
        if at == _FOLDER and len(text) > width:  # a path's end tells the most
            text = "…" + text[len(text) - width + 1 :]
        if width:
            (cell := line((text, style))).truncate(width, overflow="ellipsis", pad=True)
            row += cell + " " * _GAP
    row.rstrip_end(room)
    left = room - row.cell_len
    if detail and left >= len(bars):
        return row + line((one_line(detail), cells.state[1].removeprefix("bold ")))
    return row + line((bars, "cyan")) if left >= len(bars) else row


def _folded(team: TeamRows, *, is_open: bool) -> Text:
    unread = sum(row.unread or 0 for row in team.members)
    return line(
        (f"{'▾' if is_open else '▸'} {one_line(team.name, 40)}", "dim"),
        (f"  finished, {counted(len(team.members), 'member')}", "dim"),
        (f", {unread} unread" if unread else "", "yellow"),
    )
