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
    headings = ("TEAM", "MEMBER", "UNREAD>", "OLDEST>", "PENDING>", "DEAD>", "STATE")
    rows = [
        (
            each.team,
            each.member,
            display.count(each.unread, "bold"),
            words.age(each.oldest_age),
            display.count(each.pending, "yellow"),
            display.count(each.dead, "red"),
            words.doing(each),
        )
        for each in state.inboxes
    ]
    if rows:
        display.show(display.table(headings, rows))
    else:
        output.note(
            "No inboxes." if inboxd.list_teams(**where) else no_teams_hint(resolve(where).roots)
        )
