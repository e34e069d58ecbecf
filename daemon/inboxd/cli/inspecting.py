"""The verbs that show where mail is: status, log and why."""

from dataclasses import asdict
from typing import Any

import click
from rich.console import RenderableType

import inboxd
from inboxd.api.story import Attempt
from inboxd.cli import display, output
from inboxd.cli.display import indented, line
from inboxd.cli.shared import (
    complete_address,
    filter_options,
    json_option,
    no_teams_hint,
    where_options,
)
from inboxd.mailbox.settings import Where, resolve

_STATE_STYLES = {"done": "green", "dead": "red", "pending": "yellow", "running": "yellow"}


@click.command()
@json_option
@where_options
def status(as_json: bool, where: Where) -> None:
    """Show the subscriptions, and what waits in each inbox.

    \b
    Example:
      inboxd status --json | jq 'select(.dead > 0)'
    """
    state = inboxd.status(**where)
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
            " ".join(each.inboxes),
            display.count(each.pending, "yellow"),
            display.count(each.dead, "red"),
        )
        for each in state.subscriptions
    ]
    display.show(display.table(headings, rows) if rows else line("No subscriptions."), line())


def _show_inboxes(state: inboxd.Status, where: Where) -> None:
    headings = ("TEAM", "MEMBER", "UNREAD>", "OLDEST>", "PENDING>", "DEAD>")
    rows = [
        (
            each.team,
            each.member,
            display.count(each.unread, "bold"),
            display.age(each.oldest_age),
            display.count(each.pending, "yellow"),
            display.count(each.dead, "red"),
        )
        for each in state.inboxes
    ]
    if rows:
        display.show(display.table(headings, rows))
    else:
        output.note(
            "No inboxes." if inboxd.list_teams(**where) else no_teams_hint(resolve(where).roots)
        )


@click.command()
@click.argument("addresses", nargs=-1, metavar="[ADDRESS]...", shell_complete=complete_address)
@filter_options
@click.option("--grep", metavar="REGEX", help="Only matching text. Any case, if it has no capital.")
@click.option("--dead", is_flag=True, help="Only messages with a dead delivery.")
@click.option("--limit", default=50, metavar="N", help="The last N, or 0 for all. Default: 50.")
@json_option
@where_options
def log(addresses: tuple[str, ...], as_json: bool, where: Where, **options: Any) -> None:
    """Show the conversation, oldest first.

    It includes mail that has since left its inbox.

    \b
    Examples:
      inboxd log '*@demo' --since 2h
      inboxd log --grep login --limit 0 --json
    """
    for event in inboxd.log(*addresses, **where, **options):
        if as_json:
            output.say_json(event.to_dict())
        else:
            display.show_brief(event)


@click.command()
@click.argument("message", metavar="ID")
@json_option
@where_options
def why(message: str, as_json: bool, where: Where) -> None:
    """Tell one message's story, and what would move it on.

    \b
    Example:
      inboxd why 3f9a
    """
    story = inboxd.why(message, **where)
    if as_json:
        output.say_json({"id": story.event.id, **asdict(story), "event": story.event.to_dict()})
        return
    display.show_brief(story.event)
    seen = f"First seen {display.clock(story.seen_at)}. " if story.seen_at else ""
    items: list[RenderableType] = [line(), line(seen, story.explanation)]
    for each in story.deliveries:
        state = each.state.replace("_", " "), _STATE_STYLES.get(each.state, "dim")
        items += (line(), line((each.subscription, "bold"), ": ", state))
        for attempt in each.attempts:
            items += _attempt(attempt)
        items.append(indented(line(each.explanation)))
    commands = dict.fromkeys(filter(None, (story.command, *(d.command for d in story.deliveries))))
    if commands:
        items += (line(), *(line("To move it on: ", (command, "bold")) for command in commands))
    display.show(*items)


def _attempt(attempt: Attempt) -> list[RenderableType]:
    took = "" if attempt.duration is None else f", {attempt.duration:.2f} s"
    result = attempt.reason or ("exit 0" if attempt.exit_status == 0 else attempt.outcome)
    head = line(f"attempt {attempt.number} at {display.clock(attempt.started_at)}{took}: {result}")
    tail = "\n".join(attempt.output.rstrip().splitlines()[-8:])
    return [indented(head), *([indented(line((tail, "dim")), 4)] if tail else [])]
