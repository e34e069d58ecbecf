"""Writing to standard output, unbuffered, so that a line that was printed has really gone out."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress

from inboxd.values.errors import FileError, InboxdError
from inboxd.values.event import Event
from inboxd.values.text import encodable, json_for_programs, one_line, printable


class ClosedError(Exception):
    """Nobody reads standard output any more."""


def write(text: str) -> None:
    from inboxd.runtime.disk import write_all  # `--help` is spared it

    if sys.stdout is None:
        raise ClosedError
    try:
        write_all(1, encodable(text).encode())
    except BrokenPipeError:
        raise ClosedError from None
    except OSError as error:
        raise FileError(f"cannot write to standard output: {error.strerror}") from None


def say(text: str) -> None:
    """A line that may hold other people's words."""
    write((printable(text) if os.isatty(1) else text) + "\n")


def say_json(value: object) -> None:
    write(json_for_programs(value) + "\n")


def say_sent(sent: Iterable[Event], as_json: bool) -> None:
    for event in sent:
        if as_json:
            say_json(event.to_dict())
        else:
            say(event.id)


def note(text: str) -> None:
    """A remark for the person at the keyboard, which is not data."""
    line = printable(text)
    if logs := sys.modules.get("inboxd.service.logs"):  # after the log lines, and never stuck
        logs.write_line(line)
    else:
        with suppress(OSError):
            os.write(2, line.encode() + b"\n")


def complain(text: str) -> None:
    note(f"inboxd: {one_line(text, 2000)}")


def exit_code_of(command: Callable[[], int | None]) -> int:
    """Run it, and turn every error into one line and an exit code."""
    try:
        return command() or 0
    except KeyboardInterrupt:
        return 130
    except ClosedError:
        return 0
    except InboxdError as error:
        complain(str(error))
        return error.exit_code
