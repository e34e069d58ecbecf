"""Changes to a document, made by splicing so that every other byte stays."""

import re
from collections.abc import Iterable

from inboxd.mailbox.document import Document
from inboxd.values.jsontext import DECODER

_FLAG_COMES_LAST = re.compile(rb'[{,]\s*"read"\s*:\s*(false)\s*}\Z')
_PUNCTUATION = re.compile(r"[\s,:]*")


def appended(document: Document, source: bytes) -> bytes:
    data = memoryview(document.data)
    newline = b"\r\n" if b"\r\n" in document.data[:200] else b"\n"
    entry = (b"\n" + source).replace(b"\n", newline + b"  ")
    if not document.ends:
        return b"[" + entry + newline + b"]"
    return b"".join((data[: document.ends[-1]], b",", entry, data[document.ends[-1] :]))


def array_of(sources: Iterable[bytes]) -> bytes:
    body = b",\n  ".join(sources)
    return b"[\n  " + body + b"\n]" if body else b"[]"


def without(document: Document, indexes: Iterable[int]) -> bytes:
    dropped = set(indexes)
    return array_of(document.source(i) for i in range(len(document.ends)) if i not in dropped)


def marked_read(document: Document, indexes: Iterable[int]) -> bytes:
    """`false` becomes `true ` with a space, so that the file can be edited in place."""
    data = memoryview(document.data)
    pieces: list[bytes | memoryview] = []
    position = 0
    for index in sorted(set(indexes)):
        span = _flag_span(document, index)
        if span:
            start, end = span
            flag = b"true".ljust(end - start)
        else:
            start = end = document.starts[index] + len(document.source(index)[:-1].rstrip())
            flag = b', "read": true'
        pieces += (data[position:start], flag)
        position = end
    return b"".join((*pieces, data[position:]))


def _flag_span(document: Document, index: int) -> tuple[int, int] | None:
    """Where the entry's own `read` value lies: not one in its text or in a nested object."""
    start, end = document.starts[index], document.ends[index]
    if found := _FLAG_COMES_LAST.search(document.data, max(start, end - 48), end):
        return found.span(1)
    text = document.source(index).decode("latin-1")
    span, position = None, 1
    while text[position := _skip_punctuation(text, position)] != "}":
        key, position = DECODER.raw_decode(text, position)
        value_start = _skip_punctuation(text, position)
        position = DECODER.raw_decode(text, value_start)[1]
        if key == "read":  # of two, the last counts
            span = start + value_start, start + position
    return span


def _skip_punctuation(text: str, position: int) -> int:
    return _PUNCTUATION.match(text, position).end()  # type: ignore[union-attr]
