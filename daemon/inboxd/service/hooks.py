"""Building hooks: each gets a command, an agent, a notification or a nudge as its handler."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Unpack

from inboxd.api import calls
from inboxd.api.poller import CallbackPoller, flat
from inboxd.handlers.command import SHELL, CommandHandler, program_of_shell_line
from inboxd.handlers.hooks import AGENT_KEYS, HOOK_PARSERS, HookOptions, hook_tables, hook_terms
from inboxd.handlers.notify import NotifyHandler
from inboxd.handlers.nudge import TmuxHandler
from inboxd.handlers.tmux import DEFAULT_PROMPT
from inboxd.mailbox.settings import (
    CURRENT,
    TOP_LEVEL_KEYS,
    Settings,
    Where,
    absolute,
    find_config,
    read_config,
    resolve,
)
from inboxd.runtime.children import Echo
from inboxd.values import options
from inboxd.values.errors import ConfigError, InboxdError, UsageError, missing_extra
from inboxd.values.outcome import Handler, ResidentHandler
from inboxd.values.subscription import Action, Subscription


class Poller(CallbackPoller):
    """Raises new mail to the handlers that are registered before it starts.

    Its roots are fixed when it is made. To test one that is made at import, use `inboxd.testing`.
    """

    @calls.explained(inboxes=calls.ADDRESSES)
    def add_hook(self, *inboxes: str | Sequence[str], **options: Unpack[HookOptions]) -> None:
        """Subscribe a `command`, `agent`, `notify` URL or `tmux` pane, with the config's keys."""
        self._add(make_hook({"inboxes": flat(inboxes), **options}, self._settings, os.getcwd()))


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
    subscription = hook_terms(given, keys, once=once)
    action, env = subscription.action, keys.get("env", {})
    handler: Handler
    try:
        if action == Action.COMMAND:
            program, *arguments = _expanded(keys["command"], start)
            handler = CommandHandler(
                [program, *arguments],
                program if shell_line is None else program_of_shell_line(shell_line),
                absolute(keys.get("cwd", "."), start), env, keys.get("input", "json"),
                subscription.reply, echo,
            )  # fmt: skip
            handler.check()
        elif action == Action.AGENT:
            handler = _agent_handler(keys, subscription, settings, start)
            subscription = replace(subscription, staged=True)  # an agent is slow to start
        elif action == Action.NOTIFY:
            handler = NotifyHandler(keys["notify"])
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
    from inboxd.agents.headless.conversations import Staffing  # these need that extra
    from inboxd.agents.headless.handler import AgentHandler  # these need that extra

    staffing = Staffing(
        [str(each) for each in subscription.inboxes if not each.is_glob],
        _expanded(keys["agent"], start), absolute(keys.get("cwd", "."), start),
        keys.get("env", {}), subscription.concurrency,
        bool(subscription.name), "rate_limit" not in keys,
        **{key: keys[key] for key in AGENT_KEYS if key in keys},
    )  # fmt: skip
    return AgentHandler(staffing, lambda: CURRENT.get() or settings)


def load_config(where: Where) -> tuple[Settings, list[Subscription]]:
    """Everything in the config, checked. Raises ConfigError."""
    path = find_config(where.get("config"))
    keys = read_config(path) if path else {}
    settings = resolve(where, keys=keys)
    hooks: dict[str, Subscription] = {}
    for number, table in enumerate(hook_tables(keys), 1):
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
