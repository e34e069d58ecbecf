"""The entry point: finds the verb and runs it."""

import gc
import os
import sys
from importlib import import_module

import click

from inboxd.cli import output
from inboxd.runtime import log
from inboxd.runtime.critical import defer_ctrl_z
from inboxd.values.errors import ConfigError, did_you_mean

# `--help` shows this, and so needs no verb's module. Each is imported only when it is used.
_GROUPS = {
    "Start here": {
        "init": "Make the coding agents in this project a team.",
        "team": "Create, show, join and delete teams.",
        "send": "Send a message.",
        "watch": "Print each new message, or hand it to a command.",
        "launch": "Run a coding agent as a member.",
        "top": "Show who needs you, and talk to the team.",
    },
    "Talk": {
        "ask": "Send a question, and wait for its answer.",
        "reply": "Answer a message, or approve or reject a request.",
        "unsend": "Take a message back.",
        "read": "Print unread mail, and mark it read.",
        "ack": "Mark read what was only peeked at.",
        "requests": "List what waits for an answer.",
        "tasks": "List the work that is open, stuck or done.",
    },
    "Look": {
        "status": "Who is doing what, and what waits.",
        "log": "The conversation so far.",
        "show": "One message whole, and its thread.",
        "why": "What became of one message.",
    },
    "Mend": {
        "doctor": "Find what keeps mail from arriving.",
        "retry": "Try dead deliveries again.",
        "drop": "Give deliveries up.",
        "compact": "Move read mail to the archive.",
    },
    "Keep running": {
        "run": "Run the config's hooks.",
        "service": "Install that under systemd or launchd.",
        "phone": "Be alerted on your phone, and answer from there.",
        "hub": "Run the server that bridges meet at.",
        "bridge": "Carry mail to and from other machines.",
        "mcp": "Serve one member's mail as MCP tools.",
    },
}
_FILES = "start", "talk", "look", "mend", "keep_running"  # one for each group
_VERBS = {
    verb: file for file, verbs in zip(_FILES, _GROUPS.values(), strict=True) for verb in verbs
}
_VERBS |= {"init": "init", "send": "send"}  # `send` starts more quickly from a file of its own
# What these do must not depend on the folder that they happen to be started in.
_NOT_IN_A_PROJECT = ("run", "service", "phone", "mcp", "init")


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _VERBS:
            return None
        module = import_module(f"inboxd.cli.{_VERBS[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        is_typo = args[0] not in _VERBS and not ctx.resilient_parsing  # that is shell completion
        if is_typo and (hint := did_you_mean(args[0], _VERBS)):
            ctx.fail(f"No such command {args[0]!r}{hint}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, verbs in _GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(verb.ljust(8), text) for verb, text in verbs.items()])


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="inboxd", prog_name="inboxd")
@click.pass_context
def cli(context: click.Context) -> None:
    """Watch the inboxes of agent teams, and deliver each new message at least once.

    \b
    Examples:
      inboxd init                        # in a repository; then start your agents
      inboxd send codex "Fix the login"
      inboxd top

    \b
    Shell completion (or zsh_source, fish_source):
      eval "$(_INBOXD_COMPLETE=bash_source inboxd)"
    """
    if context.invoked_subcommand not in _NOT_IN_A_PROJECT:
        context.obj = _enter_project()
    gc.freeze()
    gc.enable()


def _enter_project() -> str | None:
    """In a project, its team and whoever is speaking become the defaults. Returns the team."""
    from inboxd.mailbox.settings import projects_file

    if not os.path.exists(path := projects_file()):
        return None
    from inboxd.mailbox import projects

    try:
        ties = projects.read(path)
        tie = ties.of(".")
    except (ConfigError, OSError) as error:  # a command that names everything still works
        log.warning("config_ignored", cause=str(error))
        return None
    if not tie:
        return None
    for name, value in tie.variables.items():
        if name.startswith("INBOXD_") and not os.environ.get(name):
            os.environ[name] = value
    if not (speaker := os.environ.get("INBOXD_AS")):
        os.environ.update(_speaker(f"{tie.person}@{tie.team}"))
    elif "@" not in speaker:
        os.environ["INBOXD_AS"] = f"{speaker}@{tie.team}"
    return tie.team


def _speaker(person: str) -> dict[str, str]:
    """The variables that say who runs a command: none, inside an agent that is not known."""
    from inboxd.mailbox import settings, speakers

    if not (inside := speakers.enclosure(*settings.resolve_despite_errors({}).roots)):
        return {"INBOXD_AS": person}
    known = inside.ancestor
    return {"INBOXD_AS": str(known.inbox), "INBOXD_RECEIPT": known.receipt} if known else {}


def _with_hint(error: click.ClickException) -> str | None:
    """Better words than click's for the commonest slips."""
    context, message = getattr(error, "ctx", None), error.format_message()
    names = {each.name for each in context.command.params} if context else set()
    if getattr(error, "option_name", None) == "--from" and "sender" in names:
        return "No such option: --from. Say who you are with --as"
    if "extra argument" in message and "text" in names:
        return "The text must be one argument, so put quotes around it"
    return None


def _run() -> int:
    try:
        code = cli.main(prog_name="inboxd", standalone_mode=False)
    except click.ClickException as error:
        message, context = error.format_message(), getattr(error, "ctx", None)
        if message.startswith("Usage:"):  # no verb at all
            click.echo(message, err=True)
        else:
            message = _with_hint(error) or message
            message += "" if message.endswith((".", "?", "?)")) else "."
            output.complain(message + (f" See `{context.command_path} --help`." if context else ""))
        return error.exit_code
    except click.Abort:
        raise KeyboardInterrupt from None
    return code if isinstance(code, int) else 0


def _configure_logs() -> None:
    from inboxd.service import logs

    logs.configure(log.WARNING)


def main() -> None:
    defer_ctrl_z()
    log.on_first_warning = _configure_logs
    code = output.exit_code_of(_run)
    if sys.argv[1:2] == ["send"] and "structlog" not in sys.modules:
        # Its output is unbuffered and its files are closed, so tidying up would only take time.
        os._exit(code)
    sys.exit(code)
