"""The verbs under "Talk": `ask`, `reply`, `unsend`, `read`, `ack`, `requests` and `tasks`."""

import os
import signal
from dataclasses import asdict
from functools import partial
from typing import Any

import click

import inboxd
from inboxd.api.ask import SeveralAskedError
from inboxd.api.read import Reading
from inboxd.api.send import AskOptions, ReplyOptions
from inboxd.cli import output
from inboxd.cli.shared import (
    addresses_argument,
    complete_address,
    flags_for,
    force_option,
    in_full,
    json_option,
    message_arguments,
    message_options,
    message_text,
    poll_option,
    team_here,
    text_argument,
    where_options,
)
from inboxd.mailbox import receipts
from inboxd.mailbox.settings import Where
from inboxd.runtime.terminal import ending_with_the_screen
from inboxd.values.errors import FileError, TimedOutError, UsageError
from inboxd.values.event import Event, shown_sender, to_xml
from inboxd.values.protocol import needs_verdict, note_of, state_after
from inboxd.values.subscription import FilterOptions
from inboxd.values.text import one_line


@click.command()
@message_arguments
@click.option("--timeout", default="60", metavar="S", help="Exit 4 after this long. Default: 60.")
@message_options(AskOptions)
@poll_option
@json_option
@where_options
@ending_with_the_screen()
def ask(text: str | None, as_json: bool, where: Where, **given: Any) -> int:
    """Send a question, and print its answer.

    For a request, it prints the verdict, and exits 1 if that is a rejection. With a glob it
    asks each member, and prints each answer under its sender as it comes.

    \b
    Examples:
      inboxd ask worker-1@demo "Which tables hold the users?" --as lead
      inboxd ask 'worker-*@demo' "What are you working on?" --as lead
      inboxd ask lead@demo "Drop the old table" --type plan_approval_request --as worker-1
    """
    arguments = {"text": message_text(text, given["type"], where), **given, **where}
    try:
        answers = [inboxd.ask(**arguments, give_way=receipts.is_in_an_agents_shell())]
        _show_answer(answers[0], as_json)
    except SeveralAskedError:
        on_answer = partial(_show_answer, as_json=as_json, is_one_of_many=True)
        answers = inboxd.ask_all(**arguments, on_answer=on_answer)
    return int(any(answer.approved is False for answer in answers))


def _show_answer(answer: inboxd.Event, as_json: bool, is_one_of_many: bool = False) -> None:
    text = answer.text.removesuffix("\n")
    if answer.approved is not None:
        text = ": ".join(filter(None, (state_after(answer), note_of(answer))))
    if as_json:
        output.say_json(answer.to_dict())
    elif is_one_of_many:  # every line is indented, so that none can pass for a sender's
        output.say("\n  ".join([f"{one_line(shown_sender(answer), 200)}:", *text.splitlines()]))
    else:
        output.say(text)


@click.command()
@click.argument("message", metavar="ID")
@click.argument("text", required=False)
@click.option("--approve", is_flag=True, help="Grant a permission, plan or shutdown request.")
@click.option("--reject", is_flag=True, help="Deny one, with TEXT as the reason.")
@click.option("--progress", is_flag=True, help="Report on a task, and leave it open.")
@click.option("--force", is_flag=True, help="Even if it has had the opposite verdict.")
@message_options(ReplyOptions)
@json_option
@where_options
def reply(
    message: str, text: str | None, approve: bool, reject: bool, as_json: bool, where: Where,
    **given: Any,
) -> None:  # fmt: skip
    """Answer a message's sender.

    \b
    Examples:
      inboxd reply "$INBOXD_ID" "Done"
      inboxd reply 3f9a --reject "Add tests first"
    """
    text = text and text_argument(text, where)
    if text is None and not (approve or reject):
        raise click.MissingParameter(
            param_hint="'TEXT', --approve or --reject", param_type="argument"
        )
    event = inboxd.show(message, **where)
    sent = inboxd.reply(event, text, approve=approve, reject=reject, **given, **where)
    output.say_sent([sent], as_json)
    if needs_verdict(event) and sent.approved is None:
        output.note("Words are no verdict: a request stays open until --approve or --reject.")


@click.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@click.option("--erase", is_flag=True, help="Also remove its text from all that is stored here.")
@json_option
@where_options
def unsend(ids: tuple[str, ...], erase: bool, as_json: bool, where: Where) -> None:
    """Take messages back.

    It exits 0 only if no consumer has had them, and none will.

    \b
    Examples:
      inboxd unsend 3f9a
      inboxd unsend 3f9a --erase
    """
    try:
        _show(inboxd.unsend(*ids, erase=erase, **where), as_json)
    except inboxd.TooLateError as error:
        _show(error.results, as_json)
        raise


def _show(results: list[inboxd.Unsending], as_json: bool) -> None:
    for each in results:
        if as_json:
            output.say_json(asdict(each))
        elif done := ["unsent"] * each.unsent + ["erased"] * each.erased:
            output.say(f"{' and '.join(done).capitalize()} {each.id}, to {each.address}")
            for copy in each.copies:
                output.say(f"  out of reach: {copy}")
            if each.seen_by and not each.erased:
                output.note(f"It was seen by {' and '.join(each.seen_by)}, and not consumed.")


@click.command()
@click.argument("address", required=False, shell_complete=complete_address)
@flags_for(FilterOptions)
@click.option("--team", metavar="TEAM", help="The team, if ADDRESS is a bare name.")
@click.option("--peek", is_flag=True, help="Mark nothing read.")
@click.option("--all", "everything", is_flag=True, help="Show read messages too.")
@force_option
@click.option("--wait", metavar="S", help="Wait this long for mail, then exit 4.")
@poll_option
@json_option
@click.option("--xml", "as_xml", is_flag=True, help="<teammate_message> blocks, for a prompt.")
@where_options
@ending_with_the_screen()
def read(
    address: str | None, team: str | None, peek: bool, everything: bool, force: bool,
    wait: str | None, poll: str | None, as_json: bool, as_xml: bool, where: Where, **filters: Any,
) -> None:  # fmt: skip
    """Print unread mail, and mark it read.

    ADDRESS defaults to $INBOXD_AS.

    \b
    Examples:
      inboxd read worker-1@demo
      inboxd read worker-1@demo --wait 60 --xml
      inboxd read '*@demo' --peek --type permission_request
    """
    if as_json and as_xml:
        raise UsageError("choose --json or --xml, not both")

    if team:
        if not address or "@" in address:
            raise UsageError("--team goes with a member's bare name")
        address = f"{address}@{team}"

    def show(event: Event) -> None:
        if as_json:
            output.say_json(event.to_dict())
        elif as_xml:
            output.say(to_xml(event))
        else:
            from inboxd.cli.display import show_whole  # scripts are spared rich

            show_whole(event)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what was printed is marked
    if address and "@" not in address + os.environ.get("INBOXD_AS", "") and team_here():
        address = f"{address}@{team_here()}"
    reading = Reading.of(address, peek, everything, force, wait, poll, {**where, **filters})
    count, problems = reading.run(show, at_once=1)
    if problems:
        raise FileError("; ".join(problems))
    if not count and wait is not None:
        raise TimedOutError(f"no mail came in {reading.wait:g} s")
    if not count and os.isatty(2):
        output.note("No unread mail.")


@click.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@force_option
@where_options
def ack(ids: tuple[str, ...], force: bool, where: Where) -> None:
    """Mark messages read after a peek.

    \b
    Example:
      inboxd ack 3f9a1c0b77de 91be
    """
    inboxd.ack(*ids, force=force, **where)


_STATE_STYLES = {"open": "bold yellow", "rejected": "red"}


@click.command()
@addresses_argument
@click.option("--all", "all", is_flag=True, help="Those that are closed too.")
@json_option
@where_options
def requests(addresses: tuple[str, ...], all: bool, as_json: bool, where: Where) -> None:
    """Show the open requests and questions, and how to answer them.

    \b
    Examples:
      inboxd requests
      inboxd requests lead@demo --all
    """
    from inboxd.cli import display
    from inboxd.cli.display import indented
    from inboxd.ui.words import line

    found = inboxd.requests(*addresses, all=all, **where)
    for request in found:
        if as_json:
            output.say_json(request.to_dict())
        else:
            display.show_laid_out(
                request, (request.state, _STATE_STYLES.get(request.state, "green"))
            )
            display.show(*(indented(line(each)) for each in _next_steps(request)), line())
    if not found and not as_json:
        output.say("No requests." if all else "No open requests.")


def _next_steps(request: inboxd.Request) -> list[tuple[str, str]]:
    if request.answer_id:
        return [(f"The answer: inboxd show {request.answer_id}", "dim")]
    if not request.answerable:
        return [(f"It cannot be answered from here: {request.obstacle}.", "yellow")]
    ways = ("--approve", '--reject "WHY"') if needs_verdict(request) else ('"ANSWER"',)
    return [(f"inboxd reply {request.id} {way}", "bold") for way in ways]


@click.command()
@click.argument("names", nargs=-1, metavar="[ADDRESS]...", shell_complete=complete_address)
@click.option("--all", "all", is_flag=True, help="Those that have ended too.")
@click.option("--since", metavar="WHEN", help="And those that have ended since: 2h, yesterday.")
@click.option("--close", is_flag=True, help="Give up the tasks with these ids.")
@json_option
@where_options
def tasks(
    names: tuple[str, ...], all: bool, since: str | None, close: bool, as_json: bool, where: Where
) -> None:
    """Show the tasks that are open or stuck, each under the one that it was handed out for.

    An ADDRESS is that of their member or their sender.

    \b
    Examples:
      inboxd tasks
      inboxd tasks coder@shop --since 2h
      inboxd tasks --close 3f9a
    """
    from inboxd.cli import display

    if close and (all or since):
        raise UsageError("--close takes ids, and neither --all nor --since")
    if close:
        found = inboxd.close_tasks(*names, **where)
    else:
        addresses = in_full(click.get_current_context(), None, names)
        found = inboxd.tasks(*addresses, all=all, since=since, **where)
    if as_json:
        for task in found:
            output.say_json(task.to_dict())
    elif found:
        display.show_tasks(found)
    else:
        output.say("No tasks." if all or since else "No open tasks.")
