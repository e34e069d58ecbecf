"""Checking option values, the same whether they came as flags, config keys or arguments."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, NamedTuple, get_origin, get_type_hints

from inboxd.values.errors import UsageError, did_you_mean
from inboxd.values.times import parse_duration

Parser = Callable[[Any], Any]

_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmg])(i?))?b?")


class Option(NamedTuple):
    """How one option is checked and explained. It goes in the option's `Annotated`."""

    parse: Parser
    metavar: str | None  # None for a switch
    help: str
    flag: str | None = None  # where it is not the key with dashes; "" where there is none
    choices: tuple[str, ...] = ()
    default: Any = None

    @property
    def explanation(self) -> str:
        return self.help if self.default is None else f"{self.help} Default: {self.default:g}."


@cache
def options_of(keys: type) -> dict[str, Option]:
    hints = get_type_hints(keys, include_extras=True)
    return {
        key: hint.__metadata__[0] for key, hint in hints.items() if get_origin(hint) is Annotated
    }


def parsers_of(keys: type) -> dict[str, Parser]:
    return {key: option.parse for key, option in options_of(keys).items()}


def choice(help: str, *choices: str) -> Option:
    def parse(value: object) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise UsageError(f"{value!r} is not {', '.join(choices[:-1])} or {choices[-1]}")
        return word

    return Option(parse, f"[{'|'.join(choices)}]", help, choices=choices)


def parse_option(key: str, value: object, parser: Parser, default: Any = None) -> Any:
    """One option, or `default` if it is None."""
    return parse_options({key: value}, {key: parser}).get(key, default)


def parse_options(given: Mapping[str, Any], parsers: Mapping[str, Parser]) -> dict[str, Any]:
    """The options that are set, each checked. Errors name the key."""
    parsed = {}
    for key, value in given.items():
        if key not in parsers:
            raise UsageError(f"unknown key {key!r}{did_you_mean(key, parsers)}")
        if value is not None:
            try:
                parsed[key] = parsers[key](value)
            except UsageError as error:
                raise UsageError(f"{key}: {error}") from None
    return parsed


def boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _YES + _NO:
        raise UsageError(f"{value!r} is neither true nor false")
    return word in _YES


def string(value: object) -> str:
    # The value is not quoted, since it may be a URL with a secret.
    if isinstance(value, os.PathLike) or type(value) is int:
        return str(value)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise UsageError("expected a string that is not empty")
    try:
        os.fsencode(value)
    except UnicodeError:
        if (encoding := sys.getfilesystemencoding()) != "utf-8":
            raise UsageError(
                f"this locale's {encoding} cannot spell it; set LANG=C.UTF-8"
            ) from None
        raise UsageError("it holds half of a character (a lone surrogate)") from None
    return value


def strings(value: object) -> tuple[str, ...]:
    """A list of strings, where one alone may go without brackets."""
    several = isinstance(value, list | tuple | set | frozenset)
    return tuple(string(item) for item in (value if several else [value]))  # type: ignore[attr-defined]


def whole_number(least: int, most: int = 10**9) -> Parser:
    def parse(value: object) -> int:
        text = str(value).strip().removesuffix(".0")
        if not text.isdecimal() or len(text) > 20 or not least <= int(text) <= most:
            bounds = f"of {least} or more" if most == 10**9 else f"from {least} to {most}"
            raise UsageError(f"{value!r} is not a whole number {bounds}")
        return int(text)

    return parse


def positive_duration(value: object) -> float:
    if not (seconds := parse_duration(value)):
        raise UsageError("it must be more than 0 seconds")
    return seconds


def size(value: object) -> int:
    found = _SIZE.fullmatch(str(value).strip().lower())
    if not found or not float(found[1]):
        raise UsageError(f'{value!r} is not a size: write bytes, or "8 MiB"')
    power = "kmg".index(found[2]) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


def listening_address(value: object, usual_host: str = "127.0.0.1") -> tuple[str, int]:
    host, _, port = str(value).strip().rpartition(":")
    if not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536) or "/" in host:
        raise UsageError(f"{value!r} is not a port, or HOST:PORT")
    return host.strip("[]") or usual_host, int(port)


def pattern(value: object, flags: int = 0) -> re.Pattern[str]:
    try:
        return re.compile(value if isinstance(value, str) else string(value), flags)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"not a regular expression: {error}") from None
