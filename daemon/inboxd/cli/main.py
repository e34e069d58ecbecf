"""The entry point: finds the verb and runs it."""

import gc
import sys
from importlib import import_module

import click

from inboxd.cli import output

# A verb's module is imported only when it is used, so that `send` starts quickly.
_VERBS = (
    "watch", "run", "launch", "bridge", "mcp", "service", "send", "reply", "ask", "read", "ack",
    "team", "top", "status", "requests", "log", "show", "why", "doctor", "compact", "retry", "drop",
)  # fmt: skip
_SHARED_MODULES = {"drop": "retry"}


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _VERBS:
            return None
        module = import_module(f"inboxd.cli.{_SHARED_MODULES.get(cmd_name, cmd_name)}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="inboxd", prog_name="inboxd")
def cli() -> None:
    """Watch the inboxes of agent teams, and deliver each new message at least once.

    \b
    Examples:
      inboxd team create demo --leader lead worker-1
      inboxd send worker-1@demo "Fix the login" --as lead
      inboxd watch worker-1@demo --mark-read --exec ./handle

    \b
    Shell completion (or zsh_source, fish_source):
      eval "$(_INBOXD_COMPLETE=bash_source inboxd)"
    """
    gc.freeze()
    gc.enable()


def _run() -> int:
    try:
        code = cli.main(prog_name="inboxd", standalone_mode=False)
    except click.ClickException as error:
        message, context = error.format_message(), getattr(error, "ctx", None)
        if message.startswith("Usage:"):  # no verb at all
            click.echo(message, err=True)
        else:
            message += "" if message.endswith((".", "?", "?)")) else "."
            output.complain(message + (f" See `{context.command_path} --help`." if context else ""))
        return error.exit_code
    except click.Abort:
        raise KeyboardInterrupt from None
    return code if isinstance(code, int) else 0


def main() -> None:
    sys.exit(output.exit_code_of(_run))
