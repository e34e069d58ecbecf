"""Reading an agent's command line, so that a flag's value is never taken for a flag or a verb."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from inboxd.runtime.processes import command_of


@dataclass
class Arguments:
    flags: list[tuple[str, str | None]] = field(default_factory=list)  # each with its value
    verb: str | None = None  # the first other word before any `--`: a subcommand, or a prompt
    end: int = 0  # the place of `--`, or else the number of arguments

    @classmethod
    def of(cls, args: Sequence[str], valued: Container[str]) -> "Arguments":
        """`valued` has the flags that take a value. Any other is taken to have none."""
        read, rest = cls(end=len(args)), list(reversed(args))
        while rest:
            word = rest.pop()
            if word == "--":
                read.end = len(args) - len(rest) - 1
                break
            if not _is_flag(word):
                read.verb = word if read.verb is None else read.verb
                continue
            *switches, (flag, value) = _flags_in(word, valued)
            if value is None and flag in valued and rest and not _is_flag(rest[-1]):
                value = rest.pop()
            read.flags += (*switches, (flag, value))
        return read

    def has(self, *names: str) -> bool:
        return any(flag in names for flag, _ in self.flags)

    def value_of(self, *names: str) -> str | None:
        return next((value for flag, value in reversed(self.flags) if flag in names), None)


def _is_flag(word: str) -> bool:
    """A text such as "- be polite" is none."""
    return bool(re.match(r"--$|--?[A-Za-z]", word))


def _flags_in(word: str, valued: Container[str]) -> list[tuple[str, str | None]]:
    """`--model=x` has one flag, and `-cp` two. In `-mfast`, the rest is the value of `-m`."""
    if word.startswith("--"):
        flag, equals, value = word.partition("=")
        return [(flag, value if equals else None)]
    found: list[tuple[str, str | None]] = []
    for place, letter in enumerate(word[1:], 2):
        if (flag := f"-{letter}") in valued or word[place:].startswith("="):
            return [*found, (flag, word[place:].removeprefix("=") or None)]
        found.append((flag, None))
    return found


def arguments_of_process(pid: int) -> list[str] | None:
    """What follows the program, or Node and its script. None if the process has gone."""
    if not (command := command_of(pid)):
        return None
    program, *args = command
    if Path(program).name in ("node", "nodejs", "bun"):
        script = next((place for place, word in enumerate(args) if word[:1] != "-"), len(args))
        return args[script + 1 :]
    return args
