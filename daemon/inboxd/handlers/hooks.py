"""A hook's keys, and the subscription that they come to. service/hooks.py gives it its handler."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

from inboxd.mailbox.settings import (
    PathArg,
    Settings,
    read_config,
)
from inboxd.values import options
from inboxd.values.address import is_our_name
from inboxd.values.errors import ConfigError, UsageError
from inboxd.values.event import Event, to_xml
from inboxd.values.options import Option
from inboxd.values.protocol import plain_text
from inboxd.values.subscription import (
    PARSERS,
    Action,
    Subscription,
    SubscriptionOptions,
    make_subscription,
)
from inboxd.values.text import encodable, json_for_programs
from inboxd.values.times import parse_duration

_ACTIONS = (Action.COMMAND, Action.AGENT, Action.NOTIFY, Action.TMUX)  # each is also a key
# What a command gets on standard input, for each value of `input`.
INPUT_FORMS: dict[str, Callable[[Sequence[Event]], str]] = {
    "json": lambda events: "".join(json_for_programs(each.to_dict()) + "\n" for each in events),
    "text": lambda events: "\n".join(
        encodable(plain_text(each)).removesuffix("\n") + "\n" for each in events
    ),
    "xml": lambda events: to_xml(events) + "\n",
}
AGENT_KEYS = ("role", "session", "mode", "approvals_to", "idle_exit", "interrupt")


def _command(value: object) -> tuple[str, ...]:
    """A list, or a string that is split as a shell would, though no shell runs."""
    if isinstance(value, str):
        try:
            words = list(shlex.shlex(value, posix=True, punctuation_chars="|&;<>"))
            needs_shell = "$" in value or any(word and not word.strip("|&;<>") for word in words)
            value = shlex.split(value)
        except ValueError as error:
            raise UsageError(str(error).lower()) from None
        if needs_shell:
            raise UsageError('no shell runs it; for one, write ["sh", "-c", "..."]')
    argv = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not argv:
        raise UsageError("it is empty")
    return (
        options.string(argv[0]),
        *(word if word == "" else options.string(word) for word in argv[1:]),
    )


def _env(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise UsageError('expected a table, such as { LEVEL = "debug" }')
    env = {}
    for key, item in value.items():
        text = str(item).lower() if isinstance(item, bool) else str(item)
        if not key or "=" in key or "\0" in key + text or isinstance(item, list | dict):
            raise UsageError(f"{key!r} is not a variable with a plain value")
        env[key] = text
    return env


class HookOptions(SubscriptionOptions, total=False):
    command: Annotated[
        Sequence[PathArg], Option(_command, "ARGS", "A program and its arguments to run.", "")
    ]
    notify: Annotated[str, Option(options.string, "URL", "Send an alert to this Apprise URL.")]
    tmux: Annotated[
        str, Option(options.string, "PANE", "Tell the agent in this pane to read its mail.")
    ]
    prompt: Annotated[
        str, Option(options.pattern, "REGEX", "What that pane's empty prompt looks like.")
    ]
    input: Annotated[
        str, options.choice("What the command gets on stdin. Default: json.", *INPUT_FORMS)
    ]
    cwd: Annotated[PathArg, Option(options.string, "PATH", "Where the command or agent runs.", "")]
    env: Annotated[Mapping[str, str], Option(_env, "TABLE", "More variables for what runs.", "")]
    agent: Annotated[
        str | Sequence[PathArg],
        Option(_command, "AGENT", "Run this coding agent, by its name or as an ACP command."),
    ]
    role: Annotated[str, Option(options.string, "TEXT", "What the agent is told that it is for.")]
    session: Annotated[
        str,
        options.choice(
            "What one conversation spans. Default: member.", "member", "thread", "message"
        ),
    ]
    mode: Annotated[
        str, Option(options.string, "MODE", "The agent's mode. Default: the one that asks.")
    ]
    approvals_to: Annotated[
        str, Option(options.string, "NAME", "Who answers the agent's permission requests.")
    ]
    idle_exit: Annotated[
        str | float,
        Option(parse_duration, "S", "The agent exits after this long with no mail. Default: 10m."),
    ]
    interrupt: Annotated[
        bool, Option(options.boolean, None, "Urgent mail cancels the agent's turn.")
    ]


HOOK_PARSERS = PARSERS | options.parsers_of(HookOptions)


def hook_tables(keys: Mapping[str, Any]) -> list[Any]:
    tables = keys.get("hook", [])
    return tables if isinstance(tables, list) else [tables]


def hook_terms(
    given: Mapping[str, Any], keys: Mapping[str, Any], *, once: bool = False
) -> Subscription:
    """A hook's subscription, with no handler yet. `keys` are the `given` ones, parsed."""
    actions = [action for action in _ACTIONS if action in keys]
    if len(actions) != 1:
        raise UsageError("it needs exactly one of command, agent, notify and tmux")
    action = actions[0]
    if "prompt" in keys and action != Action.TMUX:
        raise UsageError("prompt: it only goes with tmux")
    for key in ("reply", "input", "batch") if action != Action.COMMAND else ():
        if keys.get(key) and (key, action) != ("reply", "agent"):
            raise UsageError(f"{key}: it only goes with a command")
    for key in AGENT_KEYS if action != Action.AGENT else ():
        if keys.get(key):
            raise UsageError(f"{key}: it only goes with an agent")
    terms = {key: given[key] for key in keys if key in PARSERS}
    if action == Action.AGENT:
        if not keys.get("inboxes"):
            raise UsageError("an agent needs an explicit address, such as reviewer@demo")
        terms |= {"mark_read": True, "reply": True}
        if all(is_our_name(name) for address in keys["inboxes"] for name in address):
            terms.setdefault("join", True)  # an agent that is named in full is a new member
    if action == Action.NOTIFY and "since" not in keys and not once:
        terms["since"] = "now"  # old mail must not flood a phone
    return make_subscription(action, terms)


def configured_hooks(settings: Settings) -> dict[str, Subscription]:
    """What `inboxd run` would start, by name, as far as the config can be read."""
    found = {}
    with suppress(ConfigError):
        for table in hook_tables(read_config(settings.config)) if settings.config else ():
            with suppress(UsageError, AttributeError):
                hook = hook_terms(table, options.parse_options(table, HOOK_PARSERS))
                found[hook.name or ""] = hook
    return found
