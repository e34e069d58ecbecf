"""Options that several verbs take, and completion of addresses."""

import codecs
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar

import click

from inboxd.api.calls import mail_settings
from inboxd.api.send import AskOptions, identity
from inboxd.mailbox import listing, lookup, speakers
from inboxd.mailbox.roster import read_roster
from inboxd.mailbox.settings import Settings, Where, resolve, resolve_despite_errors
from inboxd.values import options
from inboxd.values.address import Address
from inboxd.values.entry import too_long
from inboxd.values.errors import InboxdError, UsageError
from inboxd.values.event import QUIET, URGENT
from inboxd.values.lineage import SENT_BY

F = TypeVar("F", bound=Callable[..., Any])


def _stacked(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def team_here() -> str | None:
    """The team of the project that this command runs in."""
    team: str | None = click.get_current_context().obj
    return team


def in_full(context: click.Context, parameter: click.Parameter | None, given: Any) -> Any:
    """An argument's callback. In a project, a bare name means a member of its team."""
    if isinstance(given, tuple):
        return tuple(in_full(context, parameter, each) for each in given)
    return f"{given}@{context.obj}" if given and context.obj and "@" not in given else given


def where_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --root, --state-dir and --config, and passes them as `where`."""

    @wraps(command)
    def with_where(roots: tuple[str, ...], state_dir: str, config: str, **rest: Any) -> Any:
        return command(where=Where(roots=roots, state_dir=state_dir, config=config), **rest)

    path = click.Path(readable=False)
    return _stacked(
        click.option(
            "--root", "roots", multiple=True, type=path, help="A folder of teams. Repeatable."
        ),
        click.option("--state-dir", type=path, help="The journal's folder."),
        click.option("--config", type=path, help="The config file."),
    )(with_where)


def message_options(keys: type) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The flags of a TypedDict for `send`. --urgent and --quiet are passed as `priority`."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(command)
        def with_priority(urgent: bool, quiet: bool = False, **rest: Any) -> Any:
            if urgent and quiet:
                raise UsageError("a message is --urgent or --quiet, not both")
            _note_who_sends(Where(roots=rest["roots"], config=rest["config"]))
            return command(priority=URGENT if urgent else QUIET if quiet else None, **rest)

        urgent = click.option("--urgent", is_flag=True, help="Go before all other waiting mail.")
        quiet = click.option("--quiet", is_flag=True, help="Wake nobody; come with the next turn.")
        priorities = [urgent] if keys is AskOptions else [urgent, quiet]
        return _stacked(*priorities, flags_for(keys))(with_priority)

    return decorate


def _note_who_sends(where: Where) -> None:
    """A hook's command is a script, whoever started its runner."""
    if os.environ.get("INBOXD_THREAD"):
        return
    if speakers.enclosure(*resolve_despite_errors(where).roots):
        SENT_BY.set("agent")
    elif os.isatty(0):
        SENT_BY.set("person")


def flags_for(keys: type) -> Callable[[F], F]:
    """A flag for each key of a TypedDict of options. Values are passed on as they were typed."""
    return _stacked(
        *(
            click.option(
                option.flag or f"--{key.replace('_', '-')}",
                key,
                help=option.explanation + " Repeatable." * (option.parse is options.strings),
                multiple=option.parse is options.strings,
                callback=in_full if key == "sender" else None,
                **_kind_of_flag(option),
            )
            for key, option in options.options_of(keys).items()
            if option.flag != "" and key not in Where.__annotations__
        )
    )


def _kind_of_flag(option: options.Option) -> dict[str, Any]:
    if option.choices:
        return {"type": click.Choice(option.choices)}
    if "/" in (option.flag or ""):  # with neither flag of the pair, the option is not given
        return {"default": None}
    return {"metavar": option.metavar} if option.metavar else {"is_flag": True}


json_option = click.option("--json", "as_json", is_flag=True, help="One JSON object a line.")
as_option = click.option(
    "--as",
    "sender",
    callback=in_full,
    metavar="NAME",
    help="Who you are: name or name@team. Default: $INBOXD_AS.",
)
poll_option = click.option("--poll", metavar="S", help="Use no file events; look this often.")
force_option = click.option("--force", is_flag=True, help="Even if Claude Code runs the member.")


def text_argument(text: str, where: Where) -> str:
    """The text itself or, for `-`, standard input."""
    if text != "-":
        return text
    limits = resolve_despite_errors(where).limits
    most = limits.max_text_bytes + len(codecs.BOM_UTF8)
    raw = sys.stdin.buffer.read(most + 1) if sys.stdin else b""
    if not raw:  # most often, the command before the pipe has failed
        raise UsageError("standard input is empty, so nothing was sent")
    if len(raw) > most:
        raise too_long(limits.max_text_bytes)
    try:
        return raw.decode("utf-8-sig")
    except UnicodeError as error:
        raise UsageError(f"standard input is not UTF-8 text: {error}") from None


def _teams(context: click.Context) -> list[tuple[str, str]]:
    return listing.all_teams(resolve({"roots": context.params.get("roots")}).roots)


def complete_team(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    with suppress(InboxdError):
        return sorted({team for _, team in _teams(context) if team.startswith(typed)})
    return []


def complete_address(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    addresses: set[str] = set()
    with suppress(InboxdError):
        for root, team in _teams(context):
            with suppress(InboxdError):
                addresses.update(map(str, listing.inboxes_in(root, team)))
                addresses.update(f"{name}@{team}" for name in read_roster(f"{root}/{team}").members)
    return sorted(address for address in addresses if address.startswith(typed))


addresses_argument = click.argument(
    "addresses", nargs=-1, metavar="[ADDRESS]...", callback=in_full, shell_complete=complete_address
)
message_arguments = _stacked(
    click.argument("address", shell_complete=complete_address),
    click.argument("text", required=False),
)


def message_text(text: str | None, type_: str | None, where: Where) -> str | None:
    if text is None and type_ is None:
        raise click.MissingParameter(param_hint="'TEXT'", param_type="argument")
    return text and text_argument(text, where)


def no_teams_hint(roots: tuple[str, ...]) -> str:
    return (
        f"No teams yet in {' or '.join(roots)}.\n"
        "  For coding agents, run this in a repository: inboxd init\n"
        "  For scripts: inboxd team create demo --leader lead worker-1"
    )


def own_address(sender: str | None, where: Where) -> tuple[Address, Settings]:
    """The member that an agent is, as the files spell it."""
    name, team = identity(sender)
    if not team or (given := Address(name, team)).is_glob:
        raise UsageError("say who the agent is: --as member@team")
    with mail_settings(where) as settings:
        return lookup.as_on_disk(settings.roots, given) or given, settings


class AgentName(click.ParamType):  # type: ignore[type-arg]  # older clicks take none
    """A choice among the coding agents, whose modules load only when one is needed."""

    name = "agent"

    @property
    def _choice(self) -> "click.Choice[str]":
        from inboxd.agents.clients import CLIENTS

        return click.Choice(list(CLIENTS))

    def convert(self, *given: Any, **named: Any) -> Any:
        return self._choice.convert(*given, **named)

    def get_metavar(self, *given: Any, **named: Any) -> str | None:
        return self._choice.get_metavar(*given, **named)

    def shell_complete(self, *given: Any, **named: Any) -> Any:
        return self._choice.shell_complete(*given, **named)
