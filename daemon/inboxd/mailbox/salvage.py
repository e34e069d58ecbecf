"""Saving the whole entries of a damaged inbox."""

import os
import re
import time

from inboxd.mailbox import document, files
from inboxd.mailbox.document import ParseError, ValueReader, parse, to_utf8
from inboxd.mailbox.lock import locked
from inboxd.mailbox.settings import Limits
from inboxd.mailbox.stillness import may_be_in_mid_write
from inboxd.runtime import disk
from inboxd.values.address import Inbox
from inboxd.values.errors import FileError
from inboxd.values.jsontext import TooManyPartsError, end_of_value

_OBJECT_START = re.compile(r'\{\s*"')
_ENTRY_KEY = re.compile(r'"(?:from|text|content)"\s*:')
_MOST_FAILURES = 1000  # each may cost a pass over the rest of the file


def whole_entries(data: bytes) -> list[bytes]:
    """The objects that can be decoded and are not some key's value, in order."""
    text = data.decode("latin-1")
    sources, position, reader, failures = [], 0, ValueReader(data), 0
    while found := _OBJECT_START.search(text, position):
        start = found.start()
        try:
            try:
                value, position = reader.value_at(start)
            except RecursionError:
                position = end_of_value(data, start)
                continue
        except ValueError as error:
            position, failures = start + 1, failures + 1
            if failures > _MOST_FAILURES or isinstance(error, TooManyPartsError):
                raise FileError("it is too damaged to salvage; mend it by hand") from None
            continue
        assert isinstance(value, dict)
        if not any(key in value for key in ("from", "text", "content")):
            if _ENTRY_KEY.search(text, start, position):  # a wrapper around the entries
                position = start + 1
        elif not text[max(0, start - 80) : start].rstrip().endswith(":"):
            sources.append(data[start:position])
    return sources


def salvage(inbox: Inbox, limits: Limits) -> tuple[int, str]:
    """Rewrite the inbox from its whole entries. Returns their number and the original's path."""
    kept = f"{inbox.path}.damaged-{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(2).hex()}"
    with disk.naming(inbox.path, "repair"), locked(inbox.path) as lock:
        found = files.read_file(inbox.path, limits.max_inbox_bytes)
        if not found or may_be_in_mid_write(inbox.path, found[1]) or _parses(found[0], limits):
            raise FileError(f"{inbox.path} has changed since it was checked, so it was left alone")
        raw, status = found
        sources = whole_entries(to_utf8(raw, errors="replace").data)
        with open(kept, "xb") as original:
            disk.copy_access(original.fileno(), status)
            disk.write_all(original.fileno(), raw)
            disk.sync(original.fileno())
        files.sync_folder(kept)
        files.replace_file(lock, document.array_of(sources), status)
    files.sync_folder(inbox.path)
    return len(sources), kept


def _parses(raw: bytes, limits: Limits) -> bool:
    try:
        parse(raw, limits.max_depth)
    except ParseError:
        return False
    return True
