"""An inbox file's bytes, split into entries, and the edits that are spliced into them.

Knowing where each entry lies lets a write leave every other byte alone, and lets the next parse
skip what has not changed.
"""

import codecs
import json
import re
import zlib
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import cast

from inboxd.runtime.cancel import checkpoint
from inboxd.values.entry import Entry, NotAMessageError, fingerprint, is_read
from inboxd.values.jsontext import (
    DECODER,
    MOST_PARTS,
    SMALL_VALUE,
    TooManyPartsError,
    end_of_value,
    is_deeper_than,
)

_BOMS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_SPACE = re.compile(rb"[ \t\r\n]*")
_AFTER_ENTRY = re.compile(rb"[ \t\r\n]*(?:(,)[ \t\r\n]*)?")
MOST_ENTRIES = 1_000_000
MOST_SKIPPED = 1000  # entries that are no message
NO_MESSAGE = b""
_CRC_BLOCK = 1 << 16
_LARGEST_OUTLINED = 8 << 20  # an outline takes memory for all of the file at once


class ParseError(ValueError):
    """The file is not a JSON array. The text says where, and never quotes the file."""


class OverLimitError(ParseError):
    """The file may be valid, but is refused for what parsing it would cost."""


class ValueReader:
    """Decodes values through a window, so that no one call can take long or fill the memory."""

    def __init__(self, data: bytes) -> None:
        self._data, self._start, self._text = data, 0, ""

    def value_at(self, start: int) -> tuple[object, int]:
        """The value and its end. Raises JSONDecodeError with a `pos` in the data."""
        if not self._start <= start < self._start + len(self._text):
            self._move(start, start + SMALL_VALUE)
        if not (found := self._try(start)) and self._start < start:
            self._move(start, start + SMALL_VALUE)
            found = self._try(start)
        if not found:
            self._move(start, end_of_value(self._data, start) + 1)
            found = self._try(start, is_whole=True)
        assert found
        return found

    def _move(self, start: int, end: int) -> None:
        # In Latin-1 a character is a byte, so the decoder's offsets are the file's.
        self._start, self._text = start, str(memoryview(self._data)[start:end], "latin-1")

    def _try(self, start: int, is_whole: bool = False) -> tuple[object, int] | None:
        """None if the window's edge may have cut the value."""
        is_whole = is_whole or self._start + len(self._text) == len(self._data)
        try:
            value, end = DECODER.raw_decode(self._text, start - self._start)
        except json.JSONDecodeError as error:
            if not is_whole:
                return None
            error.pos += self._start
            raise
        # Room for an exponent, which would belong to a number that seems to have ended.
        return (value, self._start + end) if is_whole or end + 2 < len(self._text) else None


@dataclass
class Document:
    """A parsed inbox, which is never changed. Item N of each list is about entry N."""

    data: bytes  # UTF-8, whatever the file is in
    bom: bytes = b""
    codec: str = "utf-8"
    starts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    fingerprints: list[bytes] = field(default_factory=list)
    flags: bytearray = field(default_factory=bytearray)  # 1 for read
    problems: dict[int, str] = field(default_factory=dict)  # entries that are no message
    # The CRC of `data` up to the end of each block, as far as that has been worked out.
    running_crcs: list[int] = field(default_factory=list, init=False, compare=False)

    def crc(self) -> int:
        """Of the file's bytes. Only the blocks that the last parse did not share are read."""
        if self.bom or self.codec != "utf-8":
            return zlib.crc32(self.encode(self.data))
        crcs, view = [0, *self.running_crcs], memoryview(self.data)
        for end in range(len(crcs) * _CRC_BLOCK, len(view) + 1, _CRC_BLOCK):
            crcs.append(zlib.crc32(view[end - _CRC_BLOCK : end], crcs[-1]))
        self.running_crcs = crcs[1:]
        return zlib.crc32(view[(len(crcs) - 1) * _CRC_BLOCK :], crcs[-1])

    def source(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.ends[index]]

    def entry(self, index: int) -> Entry:
        return decode_entry(self.source(index))

    def unread(self) -> list[int]:
        return [i for i, read in enumerate(self.flags) if not read and i not in self.problems]

    def starts_with(self, other: "Document") -> bool:
        """Whether the same messages come first here, whatever their flags."""
        return self.fingerprints[: len(other.fingerprints)] == other.fingerprints

    def encode(self, data: bytes) -> bytes:
        """Edited `data` in the file's own encoding."""
        if self.codec != "utf-8":
            data = data.decode("utf-8", "surrogatepass").encode(self.codec, "surrogatepass")
        return self.bom + data


def decode_entry(source: bytes) -> Entry:
    entry: Entry = DECODER.raw_decode(source.decode("utf-8", "surrogatepass"))[0]
    return entry


def _encoding_of(raw: bytes) -> tuple[bytes, str]:
    """The byte-order mark, which may be empty, and the codec. A write must keep both."""
    for bom, codec in _BOMS:
        if raw.startswith(bom):
            return bom, codec
    return b"", json.detect_encoding(raw[:4]) if raw[:4].strip(b"\0") else "utf-8"


def to_utf8(raw: bytes, errors: str = "surrogatepass") -> Document:
    """A document with the file's content as UTF-8, whose entries are not parsed yet."""
    bom, codec = _encoding_of(raw)
    data = raw[len(bom) :]
    if codec != "utf-8":
        try:
            data = data.decode(codec, errors).encode("utf-8", "surrogatepass")
        except UnicodeError:
            raise ParseError(f"it is not whole {codec.upper()} text") from None
    return Document(data, bom, codec)


def parse(raw: bytes, max_depth: int, previous: Document | None = None) -> Document:
    """`previous`, an earlier parse with the same `max_depth`, only ever saves time."""
    document = to_utf8(raw)
    data = document.data
    if previous is None or (previous.bom, previous.codec) != (document.bom, document.codec):
        previous = Document(b"")
    elif previous.data == data:
        return previous
    _keep_unchanged(document, previous, 0)
    if document.ends:
        document.running_crcs = previous.running_crcs[: document.ends[-1] // _CRC_BLOCK]
        position, more = _after_entry(data, document.ends[-1])
    else:
        position = _skip_space(data, 0)
        if position == len(data):
            return document
        if data[position : position + 1] != b"[":
            raise _error(data, position, "it is not a JSON array")
        position = _skip_space(data, position + 1)
        more = data[position : position + 1] != b"]"
    position = _read_entries(document, previous, position, max_depth) if more else position
    if data[position : position + 1] != b"]":
        raise _error(data, position, "expected , or ]")
    if (position := _skip_space(data, position + 1)) != len(data):
        raise _error(data, position, "there is more after the array")
    return document


def outline(raw: bytes) -> Document | None:
    """Just enough for `appended`, in a quarter of the time of `parse`: where the last entry ends.

    None unless the file is plainly an array of objects, and `parse` must then judge it.
    """
    is_cheap = raw.count(b"{") + raw.count(b"[") <= MOST_PARTS and raw.count(b",") <= MOST_ENTRIES
    if not (is_cheap and raw.startswith(b"[") and len(raw) <= _LARGEST_OUTLINED):
        return None
    try:
        are_messages = json.loads(raw.decode("latin-1"), object_hook=_has_text, strict=False)
    except (ValueError, RecursionError):
        return None
    if not are_messages or any(each is not _has_text for each in are_messages):
        return None
    return Document(raw, ends=[raw.rindex(b"}") + 1])


def _has_text(entry: Entry) -> object:
    """Stands in for each decoded object, so that none is kept. No JSON value can pass for it."""
    return _has_text if type(entry.get("text")) is str else None


def _keep_unchanged(document: Document, previous: Document, position: int) -> None:
    """Take over the run of entries that both files have, byte for byte, from `position` on."""
    first = len(document.ends)
    # An entry is kept only if it ends strictly before the first difference. One that ends right
    # there may be a number that has grown a digit.
    last = bisect_left(previous.ends, _first_difference(document.data, previous.data, position))
    document.starts += previous.starts[first:last]
    document.ends += previous.ends[first:last]
    document.fingerprints += previous.fingerprints[first:last]
    document.flags += previous.flags[first:last]
    document.problems |= {i: text for i, text in previous.problems.items() if first <= i < last}


def _first_difference(new: bytes, old: bytes, start: int) -> int:
    view = memoryview(old)
    for chunk in (1 << 18, 1 << 13, 1 << 9, 1 << 6, 1 << 3, 1):
        while start + chunk <= len(old) and new.startswith(view[start : start + chunk], start):
            start += chunk
    return start


def _read_entries(document: Document, previous: Document, position: int, max_depth: int) -> int:
    data, old = document.data, memoryview(previous.data)
    reader = ValueReader(data)
    known, more, in_a_row = len(previous.ends), True, 0
    while more:
        index = len(document.ends)
        if (
            index < known
            and previous.fingerprints[index]
            and data.startswith(old[previous.starts[index] : previous.ends[index]], position)
        ):
            end = position + previous.ends[index] - previous.starts[index]
            document.fingerprints.append(previous.fingerprints[index])
            document.flags.append(previous.flags[index])
            in_a_row += 1
        else:
            end, in_a_row = _read_entry(document, reader, position, max_depth), 0
        document.starts.append(position)
        document.ends.append(end)
        # Two unchanged entries at their old offsets suggest that the edits, such as flags that were
        # set in place, are behind us. What follows is then compared in bulk.
        if in_a_row == 2 and end == previous.ends[index]:
            _keep_unchanged(document, previous, end)
        position, more = _after_entry(data, document.ends[-1])
        if len(document.ends) > MOST_ENTRIES:
            raise OverLimitError(f"it has more than {MOST_ENTRIES:,} entries")
        if len(document.problems) > MOST_SKIPPED:
            raise OverLimitError(f"more than {MOST_SKIPPED:,} of its entries are no message")
        if index % 1024 == 1023:
            checkpoint()
    return position


def _read_entry(document: Document, reader: ValueReader, start: int, max_depth: int) -> int:
    """Note what the entry at `start` is, and return where it ends."""
    too_deep = False
    try:
        try:
            value, end = reader.value_at(start)
        except RecursionError:
            value, end, too_deep = None, end_of_value(document.data, start), True
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        raise _error(document.data, error.pos, cause) from None
    except TooManyPartsError as error:
        raise OverLimitError(f"at index {len(document.ends)}, {error}") from None
    source = document.data[start:end]
    try:
        if too_deep or (
            (source.find(b"{", 1) > 0 or b"[" in source)
            and isinstance(value, dict)
            and is_deeper_than(value, max_depth)
        ):
            raise NotAMessageError(f"it nests deeper than {max_depth} (max_depth in the config)")
        if not source.isascii():
            value = decode_entry(source)
        identity, read = fingerprint(value), is_read(cast(Entry, value))
    except (NotAMessageError, UnicodeError) as error:
        problem = "its text is not UTF-8" if isinstance(error, UnicodeError) else str(error)
        document.problems[len(document.flags)] = problem
        identity, read = NO_MESSAGE, False
    document.fingerprints.append(identity)
    document.flags.append(read)
    return end


def _skip_space(data: bytes, position: int) -> int:
    return _SPACE.match(data, position).end()  # type: ignore[union-attr]


def _after_entry(data: bytes, end: int) -> tuple[int, bool]:
    found = _AFTER_ENTRY.match(data, end)
    assert found
    return found.end(), found.lastindex is not None


def _error(data: bytes, position: int, cause: str) -> ParseError:
    if position >= len(data):
        cause = "it is cut short"
    elif data[position : position + 1] in (b"]", b"}") and data[:position].rstrip()[-1:] == b",":
        cause = "a comma before the closing bracket"
    elif data.startswith((b"//", b"/*", b"#"), position):
        cause = "a comment, which JSON does not have"
    elif data.startswith(b"```", position):
        cause = "a Markdown fence"
    line = data.count(b"\n", 0, position) + 1
    column = position - data.rfind(b"\n", 0, position)
    return ParseError(f"not a valid inbox: {cause} (line {line}, column {column})")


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


def with_flags_set(document: Document, indexes: Iterable[int], data: bytes) -> Document | None:
    """What parsing `data`, the result of `marked_read`, would give. None if an entry has moved."""
    if len(data) != len(document.data):  # no entry shrinks, so then none has grown either
        return None
    flags = document.flags.copy()
    for index in indexes:
        flags[index] = 1
    return replace(document, data=data, flags=flags)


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
