"""A command as a handler: the event on standard input, and the exit status as the outcome."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from inboxd.handlers.hooks import INPUT_FORMS
from inboxd.mailbox import lookup, receipts
from inboxd.mailbox.settings import CURRENT, Settings, absolute
from inboxd.runtime.children import Child, Echo, TooMuchOutputError, child_environment
from inboxd.runtime.threads import in_thread
from inboxd.values.errors import InboxdError, NotFoundError, UsageError
from inboxd.values.event import Event, inbox_of, other_team_of, shown_sender
from inboxd.values.outcome import Job, Outcome
from inboxd.values.text import encodable

EXIT_DEAD = 65
SHELL = "/bin/sh"
_SHELL_CANNOT_RUN = (126, 127)
_HOLD = 1.0
_SHELL_WORDS = frozenset(
    ". : [ [[ ! alias break case cd command continue declare echo eval exec exit export false for"  # noqa: SIM905
    " function getopts hash if kill let local printf pwd read readonly return set shift source test"
    " time times trap true type ulimit umask unalias unset until wait while".split()
)


def _as_variable(value: str) -> str:
    """`value`, cut and cleaned to fit in the environment. Standard input has it exactly."""
    return encodable(value[:1024]).replace("\0", "\ufffd")


def _roots_for(event: Event, settings: Settings) -> str:
    """The inbox's root, and the sender's if a reply has to go to another."""
    with suppress(InboxdError):
        team = other_team_of(event)
        if team and (home := lookup.find_team_near(settings.roots, event.root, team)):
            return os.pathsep.join(dict.fromkeys((event.root, home[0])))
    return event.root


def program_of_shell_line(line: str) -> str | None:
    """The program that a shell line begins with, where that is plain to see."""
    with suppress(ValueError):
        first = next(iter(shlex.shlex(line, posix=True, punctuation_chars=True)), "")
        plain = re.match(rf"\s*{re.escape(first)}(?![^\s;|&<>])(?!\s*\()(?![<>])", line)
        if plain and re.fullmatch(r"[\w./~+-]+", first) and first not in _SHELL_WORDS:
            return os.path.expanduser(first)
    return None


@dataclass
class CommandHandler:
    argv: Sequence[str]
    program: str | None  # what must exist for the command to run
    cwd: str
    env: Mapping[str, str]
    input: str = "json"
    replies: bool = False  # standard output is the answer
    echo: Echo | None = None

    def missing(self) -> str | None:
        """Why the command cannot run, if it cannot."""
        if not os.path.isdir(self.cwd):
            return f"the folder {self.cwd} does not exist"
        if self.program is None:
            return None
        if "/" not in self.program:
            found = shutil.which(self.program, path=self.env.get("PATH"))
            return None if found else f"the program {self.program!r} is not on the PATH"
        path = absolute(self.program, self.cwd)
        if not os.path.isfile(path):
            return f"the program {path} does not exist"
        return None if os.access(path, os.X_OK) else f"{path} is not executable; try chmod +x"

    def check(self) -> None:
        if cause := self.missing():
            raise UsageError(cause)

    async def __call__(self, job: Job) -> Outcome:
        return await in_thread(partial(self._run, job))

    def _run(self, job: Job) -> Outcome:
        event, settings = job.event, CURRENT.get()
        assert settings
        receipt = receipts.new_receipt(settings.state_dir)
        most = settings.limits.max_text_bytes if self.replies else None
        env = self._environment(job, settings, receipt)
        try:
            child = Child(list(self.argv), self.cwd, env, self.echo, most)
        except OSError as error:
            cause = self.missing() or (
                f"cannot run {self.argv[0]}: {error.strerror}; if it is a script, check its #! line"
            )
            return Outcome("held", cause, after=_HOLD, fault=True, is_unseen=True)
        try:
            status = child.finish(INPUT_FORMS[self.input](job.events).encode(), job.deadline)
        except TooMuchOutputError:
            cause = f"its output is over the limit of {most:,} bytes (max_text_bytes in the config)"
            return Outcome("failed", cause, child.tail.decode(errors="replace"))
        finally:
            job.origin.has_sent |= receipts.collect(receipt)
            job.output = output = child.tail.decode(errors="replace")
        if status == 0:
            return Outcome("done", answer=child.stdout.decode(errors="replace").rstrip("\r\n"))
        if status in _SHELL_CANNOT_RUN and (gone := self.missing()):
            return Outcome("held", gone, after=_HOLD, fault=True, is_unseen=True)
        if status == NotFoundError.exit_code and not os.path.isdir(inbox_of(event).team_folder):
            return Outcome("rejected", f"exit {status}, and the team is gone", output, status)
        reason = f"exit {status}" if status > 0 else f"killed by signal {-status}"
        return Outcome("rejected" if status == EXIT_DEAD else "failed", reason, output, status)

    def _environment(self, job: Job, settings: Settings, receipt: str) -> dict[str, str]:
        event = job.event
        variables = receipts.variables_for(job.origin, receipt) | {
            "INBOXD_ID": event.id,
            "INBOXD_TEAM": event.team,
            "INBOXD_MEMBER": event.member,
            "INBOXD_FROM": _as_variable(shown_sender(event)),
            "INBOXD_TYPE": event.type,
            "INBOXD_ATTEMPT": str(event.attempt),
            "INBOXD_ROOT": _roots_for(event, settings),
            "INBOXD_STATE_DIR": settings.state_dir,
            "INBOXD_AS": event.address,
        }
        if settings.config:
            variables["INBOXD_CONFIG"] = settings.config
        return child_environment({**variables, **self.env})
