"""Hooks: subscriptions whose handler is a command, an agent, a notification or a nudge."""

import os
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import import_module
from importlib.util import find_spec
from typing import Annotated, Any, cast

from inboxd.handlers.command import INPUT_FORMS, SHELL, CommandHandler, program_of_shell_line
from inboxd.handlers.notify import NotifyHandler
from inboxd.handlers.nudge import TmuxHandler
from inboxd.mailbox.settings import (
    CURRENT,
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
from inboxd.values.address import is_our_name
from inboxd.values.errors import ConfigError, InboxdError, UsageError, missing_extra
from inboxd.values.options import Option
from inboxd.values.outcome import Handler, ResidentHandler
from inboxd.values.subscription import PARSERS, Subscription, SubscriptionOptions, make_subscription
from inboxd.values.times import parse_duration

_ACTIONS = ("command", "agent", "notify", "tmux")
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
        Option(_command, "AGENT", "Run claude, codex, gemini, opencode, qwen or an ACP command."),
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
        raise UsageError("it needs exactly one of command, agent, notify and tmux")
    action, env = actions[0], keys.get("env", {})
    if "prompt" in keys and action != "tmux":
        raise UsageError("prompt: it only goes with tmux")
    for key in ("reply", "input", "batch") if action != "command" else ():
        if keys.get(key) and (key, action) != ("reply", "agent"):
            raise UsageError(f"{key}: it only goes with a command")
    for key in AGENT_KEYS if action != "agent" else ():
        if keys.get(key):
            raise UsageError(f"{key}: it only goes with an agent")
    terms = {key: given[key] for key in keys if key in PARSERS}
    if action == "agent":
        if not keys.get("inboxes"):
            raise UsageError("an agent needs an explicit address, such as reviewer@demo")
        terms |= {"mark_read": True, "reply": True}
        if all(is_our_name(name) for address in keys["inboxes"] for name in address):
            terms.setdefault("join", True)  # an agent that is named in full is a new member
    subscription = make_subscription(action, terms)
    handler: Handler
    try:
        if action == "command":
            program, *arguments = _expanded(keys["command"], start)
            handler = CommandHandler(
                [program, *arguments],
                program if shell_line is None else program_of_shell_line(shell_line),
                absolute(keys.get("cwd", "."), start), env, keys.get("input", "json"),
                subscription.reply, echo,
            )  # fmt: skip
            handler.check()
        elif action == "agent":
            handler = _agent_handler(keys, subscription, settings, start)
            subscription = replace(subscription, staged=True)  # an agent is slow to start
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


def _expanded(command: Sequence[str], start: str) -> list[str]:
    program, *arguments = map(os.path.expanduser, command)
    return [absolute(program, start) if "/" in program else program, *arguments]


def _agent_handler(
    keys: Mapping[str, Any], subscription: Subscription, settings: Settings, start: str
) -> ResidentHandler:
    if not (find_spec("acp") and find_spec("mcp")):
        raise missing_extra("an agent", "acp")
    if subscription.unordered and keys.get("session", "member") == "member":
        raise UsageError("one conversation takes one turn at a time: for a pool, set session too")
    # That layer is built on the public API, which imports this module. So it is found by name.
    layer = import_module("inboxd.agents.headless.handler")
    staffing = layer.Staffing(
        [str(each) for each in subscription.inboxes if not each.is_glob],
        _expanded(keys["agent"], start), absolute(keys.get("cwd", "."), start),
        keys.get("env", {}), subscription.concurrency,
        {key: value for key, value in asdict(subscription.filter).items() if value},
        bool(subscription.name), "rate_limit" not in keys,
        **{key: keys[key] for key in AGENT_KEYS if key in keys},
    )  # fmt: skip
    return cast(ResidentHandler, layer.AgentHandler(staffing, lambda: CURRENT.get() or settings))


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
