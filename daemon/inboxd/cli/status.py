"""`inboxd status`."""

from dataclasses import asdict

import click

import inboxd
from inboxd.cli import display, output
from inboxd.cli.shared import (
    addresses_argument,
    json_option,
    no_teams_hint,
    where_options,
)
from inboxd.mailbox.settings import Where, resolve
from inboxd.ui import words
from inboxd.ui.words import line


@click.command()
@addresses_argument
@json_option
@where_options
def status(addresses: tuple[str, ...], as_json: bool, where: Where) -> None:
    """Show the subscriptions, who is doing what, and what waits in each inbox.

    \b
    Example:
      inboxd status '*@demo'
    """
    state = inboxd.status(*addresses, **where)
    if as_json:
        for kind, rows in (("inbox", state.inboxes), ("subscription", state.subscriptions)):
            for row in rows:
                output.say_json({"kind": kind, **asdict(row)})
    else:
        _show_subscriptions(state)
        _show_inboxes(state, where)
    for error in (*state.errors, *(inbox.error for inbox in state.inboxes if inbox.error)):
        output.complain(error)


def _show_subscriptions(state: inboxd.Status) -> None:
    headings = ("SUBSCRIPTION", "STATE", "INBOXES", "PENDING>", "DEAD>")
    rows = [
        (
            each.name,
            (f"running ({each.pid})", "green") if each.running else ("stopped", "yellow"),
            " ".join(each.inboxes[:4]) + f" +{len(each.inboxes) - 4}" * bool(each.inboxes[4:]),
            display.count(each.pending, "yellow"),
            display.count(each.dead, "red"),
        )
        for each in state.subscriptions
    ]
    display.show(display.table(headings, rows) if rows else line("No subscriptions."), line())


def _show_inboxes(state: inboxd.Status, where: Where) -> None:
    headings: tuple[str, ...] = (
        "TEAM",
        "MEMBER",
        "UNREAD>",
        "OLDEST>",
        "PENDING>",
        "DEAD>",
        "STATE",
    )
    has_later = any(each.later for each in state.inboxes)
    has_agents = any(map(words.workplace, state.inboxes))
    headings += ("LATER>",) * has_later + ("AGENT",) * has_agents
    rows: list[tuple[str | tuple[str, str], ...]] = [
        (
            each.team,
            each.member,
            display.count(each.unread, "bold"),
            words.age(each.oldest_age),
            display.count(each.pending, "yellow"),
            display.count(each.dead, "red"),
            words.doing(each),
            *([display.count(each.later, "cyan")] if has_later else []),
            *([(words.workplace(each), "")] if has_agents else []),
        )
        for each in state.inboxes
    ]
    if rows:
        display.show(display.table(headings, rows))
        for each in state.inboxes:
            if each.detail:
                blocked = " is blocked" if each.reason else ""
                display.show(line(f"{each.member}@{each.team}{blocked}: {each.detail}."))
    else:
        output.note(
            "No inboxes." if inboxd.list_teams(**where) else no_teams_hint(resolve(where).roots)
        )
