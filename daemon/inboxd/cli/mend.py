"""The verbs under "Mend": `doctor`, `retry`, `drop` and `compact`."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import click

import inboxd
from inboxd.api.history import change
from inboxd.cli import output
from inboxd.cli.shared import complete_address, in_full, json_option, where_options
from inboxd.mailbox.settings import Where
from inboxd.values.errors import FileError
from inboxd.values.subscription import spoken_name
from inboxd.values.text import counted


@click.command()
@click.option("--fix", is_flag=True, help="Clear leftover locks and salvage damaged inboxes.")
@json_option
@where_options
def doctor(fix: bool, as_json: bool, where: Where) -> int:
    """Look for what keeps mail from arriving.

    Exits 1 if anything is left to mend.

    \b
    Example:
      inboxd doctor --fix
    """
    from inboxd.cli import display
    from inboxd.cli.display import indented
    from inboxd.ui.words import line

    findings = inboxd.doctor(fix=fix, **where)
    for finding in findings:
        if as_json:
            output.say_json(asdict(finding))
        else:
            kind = finding.kind.replace("_", " "), "green" if finding.fixed else "bold red"
            display.show(
                line(kind, ": ", finding.file),
                indented(line(finding.problem)),
                indented(
                    line(("Fixed: " if finding.fixed else "Remedy: ", "bold"), finding.remedy)
                ),
            )
    if not findings and not as_json:
        output.say("No problems found.")
    return int(any(not finding.fixed for finding in findings))


def _choosing_deliveries(command: Callable[..., Any]) -> Callable[..., Any]:
    command = json_option(where_options(command))
    command = click.option("--all", "all", is_flag=True, help="Those of every subscription.")(
        command
    )
    command = click.option("--name", metavar="NAME", help="Those of this subscription.")(command)
    return click.argument("ids", nargs=-1, metavar="[ID]...")(command)


def _report(changed: list[tuple[str, str]], verb: str, as_json: bool) -> None:
    for message_id, subscription in changed:
        if as_json:
            output.say_json({"id": message_id, "subscription": subscription})
        else:
            output.say(f"{verb} {message_id} for {spoken_name(subscription)}")
    if not changed and not as_json:
        output.say(f"{verb} no deliveries.")


@click.command()
@_choosing_deliveries
def retry(ids: tuple[str, ...], name: str | None, all: bool, as_json: bool, where: Where) -> None:
    """Try dead deliveries again.

    A running subscription notices within a second; a stopped one, when it starts.

    \b
    Examples:
      inboxd retry 3f9a
      inboxd retry --name worker-1
    """
    changed, running = change("retry", ids, name, all, where)
    _report(changed, "Queued", as_json)
    for stopped in sorted({label for _, label in changed} - running):
        output.note(f"{spoken_name(stopped)} is not running, and gets its mail when it starts.")


@click.command()
@_choosing_deliveries
def drop(ids: tuple[str, ...], name: str | None, all: bool, as_json: bool, where: Where) -> None:
    """Give up pending and dead deliveries.

    Their mail stays unread.

    \b
    Examples:
      inboxd drop 3f9a
      inboxd drop --name removed-hook
    """
    changed, running = change("drop", ids, name, all, where)
    _report(changed, "Dropped", as_json)
    if name and not ids and name not in running:
        output.note(f"No more mail is queued for {name} until it runs again.")


@click.command()
@click.argument(
    "addresses",
    nargs=-1,
    required=True,
    metavar="ADDRESS...",
    callback=in_full,
    shell_complete=complete_address,
)
@click.option("--keep", default=0, metavar="N", help="Leave the last N read entries. Default: 0.")
@click.option("--dry-run", is_flag=True, help="Only say what would move.")
@json_option
@where_options
def compact(
    addresses: tuple[str, ...], keep: int, dry_run: bool, as_json: bool, where: Where
) -> None:
    """Move read entries to the team's archive.

    \b
    Example:
      inboxd compact '*@demo' --keep 20
    """
    results = inboxd.compact(*addresses, keep=keep, dry_run=dry_run, **where)
    for each in results:
        if as_json:
            output.say_json(asdict(each))
        elif each.moved:
            entries = counted(each.moved, "entry", "entries")
            verb = "would move" if dry_run else "moved"
            output.say(f"{each.member}@{each.team}: {verb} {entries} to {each.archive}")
    if errors := [each.error for each in results if each.error]:
        raise FileError("; ".join(errors))
    if not as_json and not any(each.moved for each in results):
        output.say("Nothing to compact.")
