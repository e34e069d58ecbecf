"""Hooks: subscriptions whose handler is a command, a notification or a nudge."""

import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

from inboxd.handlers.command import INPUT_FORMS, SHELL, CommandHandler, program_of_shell_line
from inboxd.handlers.notify import NotifyHandler
from inboxd.handlers.nudge import TmuxHandler
from inboxd.mailbox.settings import (
    TOP_LEVEL_KEYS,
    PathArg,
    Settings,
    Where,
    absolute,
    find_config,
    read_config,
    resolve,
)
from inboxd.runtime.children import Echo
from inboxd.runtime.screen import DEFAULT_PROMPT
from inboxd.values import options
from inboxd.values.errors import ConfigError, InboxdError, UsageError
from inboxd.values.options import Option
from inboxd.values.outcome import Handler
from inboxd.values.subscription import PARSERS, Subscription, SubscriptionOptions, make_subscription

_ACTIONS = ("command", "notify", "tmux")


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
    cwd: Annotated[PathArg, Option(options.string, "PATH", "Where the command runs.", "")]
    env: Annotated[
        Mapping[str, str], Option(_env, "TABLE", "More variables for the command or tmux.", "")
    ]


HOOK_PARSERS = PARSERS | options.parsers_of(HookOptions)


def make_hook(
    given: Mapping[str, Any],
    settings: Settings,
    start: str,
    *,
    once: bool = False,
    shell_line: str | None = None,
    echo: Echo | None = None,
) -> Subscription:
    """A subscription from a hook's keys. Relative paths begin at `start`."""
    keys = options.parse_options(given, HOOK_PARSERS)
    if shell_line is not None:
        keys["command"] = (SHELL, "-c", shell_line)
    actions = [action for action in _ACTIONS if action in keys]
    if len(actions) != 1:
        raise UsageError("it needs exactly one of command, notify and tmux")
    action, env = actions[0], keys.get("env", {})
    if "prompt" in keys and action != "tmux":
        raise UsageError("prompt: it only goes with tmux")
    for key in ("reply", "input", "batch") if action != "command" else ():
        if keys.get(key):
            raise UsageError(f"{key}: it only goes with a command")
    subscription = make_subscription(action, {key: given[key] for key in keys if key in PARSERS})
    handler: Handler
    try:
        if action == "command":
            program, *arguments = (os.path.expanduser(word) for word in keys["command"])
            if "/" in program:
                program = absolute(program, start)
            handler = CommandHandler(
                [program, *arguments],
                program if shell_line is None else program_of_shell_line(shell_line),
                absolute(keys.get("cwd", "."), start), env, keys.get("input", "json"),
                subscription.reply, echo,
            )  # fmt: skip
            handler.check()
        elif action == "notify":
            handler = NotifyHandler(keys["notify"])
            if "since" not in keys and not once:  # old mail must not flood a phone
                subscription = replace(subscription, since=0)
        else:
            if subscription.mark_read:
                raise UsageError("it cannot go with mark_read: the agent does the reading")
            prompt = keys.get("prompt") or DEFAULT_PROMPT
            handler = TmuxHandler(keys["tmux"], prompt, env, settings.limits, once)
    except InboxdError as error:
        raise type(error)(f"{action}: {error}") from None
    return subscription.handled_by(handler, keys.get("command"))


def _tables(keys: Mapping[str, Any]) -> list[Any]:
    tables = keys.get("hook", [])
    return tables if isinstance(tables, list) else [tables]


def hook_names(settings: Settings) -> list[object]:
    """The subscriptions that `inboxd run` would start, as far as the config can be read."""
    with suppress(ConfigError):
        tables = _tables(read_config(settings.config)) if settings.config else []
        return [table.get("name", "") for table in tables if isinstance(table, dict)]
    return []


def load_config(where: Where) -> tuple[Settings, list[Subscription]]:
    """Everything in the config, checked. Raises ConfigError."""
    path = find_config(where.get("config"))
    keys = read_config(path) if path else {}
    settings = resolve(where, keys=keys)
    hooks: dict[str, Subscription] = {}
    for number, table in enumerate(_tables(keys), 1):
        name = table.get("name") if isinstance(table, dict) else None
        try:
            if not isinstance(table, dict):
                raise UsageError("write each hook as a [[hook]] table")
            if misplaced := [key for key in table if key in TOP_LEVEL_KEYS]:
                raise UsageError(f"{misplaced[0]}: it must come before the first [[hook]]")
            hook = make_hook(table, settings, os.path.dirname(path or ""))
            if not hook.name:
                raise UsageError("name: every hook needs one, to resume where it stopped")
            if hooks.setdefault(hook.name, hook) is not hook:
                raise UsageError("name: another hook has it")
        except InboxdError as error:
            raise ConfigError(f"{path}: hook {name or number!r}: {error}") from None
    return settings, list(hooks.values())
