"""Reading JSON as other programs really write it."""

import json
import math
import re
from typing import Any, AnyStr, TypeVar

T = TypeVar("T")
_MOST_DIGITS = 4000  # Python refuses to convert integers of over 4,300


def _integer(digits: str) -> int | str:
    return int(digits) if len(digits) < _MOST_DIGITS else digits


def _number(digits: str) -> float | str:
    value = float(digits)
    return value if math.isfinite(value) else digits


# Not strict, because shell scripts leave raw newlines in strings. Numbers that could not be
# written out again as JSON become strings.
DECODER = json.JSONDecoder(
    strict=False, parse_int=_integer, parse_float=_number, parse_constant=str
)


# Decoding takes some 25 times a value's size in memory if it is all brackets, and no other thread
# runs meanwhile. So a value over SMALL_VALUE bytes is first checked for how many parts it has.
SMALL_VALUE = 1 << 20
MOST_PARTS = 100_000
# The closing quote is optional, or a string that never ends would be tried again at each `\"`.
_TOKEN = r'"(?:[^"\\]++|\\.)*+"?|([\[{]+)|([\]}]+)|,'


class TooManyPartsError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"a value of over 1 MiB has more than {MOST_PARTS:,} parts")


def end_of_value(text: AnyStr, start: int) -> int:
    """Found without decoding; the text's end if it never closes. Raises TooManyPartsError."""
    depth = parts = 0
    pattern: Any = _TOKEN if isinstance(text, str) else _TOKEN.encode()
    for token in re.compile(pattern, re.DOTALL).finditer(text, start):
        opened, closed = token.end(1) - token.start(1), token.end(2) - token.start(2)
        depth, parts = depth + opened - closed, parts + (opened or 1)
        if parts > MOST_PARTS and token.end() - start > SMALL_VALUE:
            raise TooManyPartsError
        if depth <= 0:
            return int(token.end() + depth)
    return len(text)


def affordable(text: AnyStr) -> AnyStr:
    """The text, unless decoding it would cost too much."""
    if len(text) > SMALL_VALUE:
        end_of_value(text, 0)
    return text


def encode_json(value: object) -> bytes:
    """Indent 2 and UTF-8, as the other writers have it. Lone surrogates stay escapes."""
    return json.dumps(value, indent=2, ensure_ascii=False).encode("utf-8", "backslashreplace")


def is_deeper_than(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return False
    return True


def decode_as(kind: type[T], raw: bytes) -> T:
    """JSON of our own, checked against `kind`. Raises ValueError, which never quotes `raw`.

    msgspec's own parser would refuse the lone surrogates that a file's name can have.
    """
    import msgspec  # `send` is spared it

    try:
        return msgspec.convert(json.loads(affordable(raw)), kind)
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise ValueError("it is not JSON of the right shape") from None
