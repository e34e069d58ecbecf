"""The verbs under "Look": `status`, `log`, `show` and `why`."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

import click
from rich.console import RenderableType

import inboxd
from inboxd.api.status import is_a_persons_row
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
from inboxd.values.subscription import SESSION_PREFIX, FilterOptions, spoken_name


@click.command()
@addresses_argument
@json_option
@where_options
def status(addresses: tuple[str, ...], as_json: bool, where: Where) -> None:
    """Show who is doing what, what waits for each member, and the subscriptions.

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
        if state.inboxes:
            _show_members(state.inboxes)
        elif inboxd.list_teams(**where):
            output.note("No inboxes.")
        else:
            output.note(no_teams_hint(resolve(where).roots))
        _show_subscriptions(state.subscriptions)
    for error in (*state.errors, *(inbox.error for inbox in state.inboxes if inbox.error)):
        output.complain(error)


def _show_members(inboxes: list[inboxd.InboxStatus]) -> None:
    headings = ("MEMBER", "STATE", "MAIL") + ("AGENT",) * any(map(words.workplace, inboxes))
    rows = [
        (f"{each.member}@{each.team}", _doing(each), _mail(each), words.workplace(each))
        for each in inboxes
    ]
    display.show(display.table(headings, (row[: len(headings)] for row in rows)))
    for each in (each for each in inboxes if each.detail):
        blocked = " is blocked" if each.reason else ""
        display.show(line(f"{each.member}@{each.team}{blocked}: {each.detail}."))


def _doing(row: inboxd.InboxStatus) -> tuple[str, str]:
    if is_a_persons_row(row):
        far = f", {words.whereabouts(row.host, row.last_seen)}" if row.host else ""
        return f"person{far}", "cyan"
    return words.doing(row)


def _mail(row: inboxd.InboxStatus) -> tuple[str, str]:
    if row.unread is None:
        unread = "unreadable"
    else:
        age = "" if row.oldest_age is None else f" for {words.age(row.oldest_age)}"
        unread = f"{row.unread} unread{age}" if row.unread else ""
    # Mail is usually both unread and pending, and is then counted once.
    pending = row.pending * (row.pending > (row.unread or 0))
    counts = (pending, "to deliver"), (row.dead, "dead"), (row.later, "for later")
    text = ", ".join(filter(None, (unread, *(f"{n} {what}" for n, what in counts if n))))
    return text or "-", "red" if row.dead or row.error else "bold" if row.unread else "dim"


def _show_subscriptions(subscriptions: list[inboxd.SubscriptionStatus]) -> None:
    """A coding agent's own is left out, since its member's row says it all."""
    headings = ("SUBSCRIPTION", "STATE", "INBOXES", "PENDING>", "DEAD>")
    rows = [
        (
            each.name,
            (f"running ({each.pid})", "green") if each.running else ("stopped", "yellow"),
            " ".join(each.inboxes[:4]) + f" +{len(each.inboxes) - 4}" * bool(each.inboxes[4:]),
            display.count(each.pending, "yellow"),
            display.count(each.dead, "red"),
        )
        for each in subscriptions
        if not each.name.startswith(SESSION_PREFIX)
    ]
    if rows:
        display.show(line(), display.table(headings, rows))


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
        items += (
            line(),
            line((spoken_name(each.subscription), "bold"), ": ", words.progress(each)),
        )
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
