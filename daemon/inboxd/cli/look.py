"""The verbs under "Look": `status`, `log`, `show` and `why`."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

import click
from rich.console import RenderableType

import inboxd
from inboxd.api.why import Attempt
from inboxd.cli import display, output
from inboxd.cli.display import indented
from inboxd.cli.shared import (
    addresses_argument,
    flags_for,
    json_option,
    no_teams_hint,
    where_options,
)
from inboxd.mailbox.settings import Where, resolve
from inboxd.runtime.children import OUTPUT_TAIL
from inboxd.ui import words
from inboxd.ui.words import line
from inboxd.values.subscription import FilterOptions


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


@click.command()
@addresses_argument
@flags_for(FilterOptions)
@click.option("--grep", metavar="REGEX", help="Only matching text. Any case, if it has no capital.")
@click.option("--dead", is_flag=True, help="Only messages with a dead delivery.")
@click.option("--until", metavar="WHEN", help="Nothing later than this.")
@click.option("--thread", metavar="ID", help="Only this thread, or this message's, as a tree.")
@click.option("--full", is_flag=True, help="Each message whole.")
@click.option(
    "--limit", metavar="N", help="The last N, or 0 for all. Default: 50, or a whole thread."
)
@json_option
@where_options
def log(
    addresses: tuple[str, ...], full: bool, as_json: bool, where: Where, **options: Any
) -> None:
    """Show the conversation, oldest first.

    It includes mail that has since left its inbox.

    \b
    Examples:
      inboxd log '*@demo' --since 2h
      inboxd log --grep login --limit 0 --json
      inboxd log --since yesterday --until 09:00 --full
      inboxd log --thread 3f9a
    """
    if options["limit"] is None and options["thread"] is None:
        del options["limit"]
    events = inboxd.log(*addresses, **where, **options)
    if as_json:
        for event in events:
            output.say_json(event.to_dict())
    elif options["thread"] is not None:
        display.show_tree(events, whole=full)
    else:
        for event in events:
            (display.show_laid_out if full else display.show_brief)(event)


@click.command()
@click.argument("message", metavar="ID")
@json_option
@where_options
def show(message: str, as_json: bool, where: Where) -> None:
    """Show one message whole, and its thread. Nothing is marked read.

    \b
    Example:
      inboxd show 3f9a
    """
    event = inboxd.show(message, **where)
    if as_json:
        output.say_json(event.to_dict())
        return
    display.show_laid_out(event)
    with suppress(inboxd.NotFoundError):  # it is older than the journal's history
        if len(thread := inboxd.log(thread=event, limit=None, **where)) > 1:
            display.show(words.line(), words.line(("Its thread:", "bold")))
            display.show_tree(thread, whole=False)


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
        events = {"event": story.event.to_dict(), "answer": story.answer and story.answer.to_dict()}
        output.say_json({"id": story.event.id, **asdict(story), **events})
        return
    display.show_brief(story.event)
    seen = f"First seen {words.clock(story.seen_at)}. " if story.seen_at else ""
    items: list[RenderableType] = [line(), line(seen, story.explanation)]
    for each in story.deliveries:
        items += (line(), line((each.subscription, "bold"), ": ", words.progress(each)))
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
    head = line(f"attempt {attempt.number} at {words.clock(attempt.started_at)}{took}: {result}")
    lines = attempt.output.rstrip().splitlines()
    is_cut = len(lines) > 8 or len(attempt.output.encode()) >= OUTPUT_TAIL
    tail = "\n".join(["…"] * is_cut + lines[-8:])
    return [indented(head), *([indented(line((tail, "dim")), 4)] if tail else [])]
