"""The archive: `TEAM/archive/MEMBER.jsonl`, a line for each entry that compaction moved out."""

import json
import os
import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from inboxd.mailbox import files, listing
from inboxd.mailbox.document import decode_entry
from inboxd.mailbox.lock import PATIENCE, locked
from inboxd.runtime import disk
from inboxd.values.address import Inbox
from inboxd.values.entry import Entry, fingerprint
from inboxd.values.jsontext import affordable

_STRING_OR_SPACE = re.compile(r'("(?:[^"\\]++|\\.)*+")|\s+', re.DOTALL)
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)}


class Archived(NamedTuple):
    id: str
    seen_at: float
    entry: Entry


def path_of(inbox: Inbox) -> str:
    return f"{inbox.team_folder}/archive/{inbox.member}.jsonl"


def archives_in(root: str, team: str) -> list[Inbox]:
    names = listing.visible_names(f"{root}/{team}/archive")
    return [Inbox(root, team, name[:-6]) for name in names if name.endswith(".jsonl")]


def line_for(message_id: str, seen_at: float, source: bytes) -> bytes:
    """The entry goes in as it was written, less its line breaks, so that no number is respelt."""
    text = source.decode("utf-8", "surrogatepass")
    entry = _STRING_OR_SPACE.sub(lambda found: (found[1] or "").translate(_ESCAPES), text)
    head = f'{{"id":"{message_id}","seen_at":{json.dumps(seen_at)},"entry":'
    return f"{head}{entry}}}\n".encode("utf-8", "backslashreplace")


def add(inbox: Inbox, lines: bytes, like: os.stat_result) -> None:
    """Append durably. The caller holds the inbox's lock."""
    path = path_of(inbox)
    with disk.naming(path, "write"):
        files.make_folder(os.path.dirname(path))
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        try:
            size = os.fstat(descriptor).st_size
            if not size:
                disk.copy_access(descriptor, like)
                files.sync_folder(path)
            elif os.pread(descriptor, 1, size - 1) != b"\n":  # a crash cut the last line short
                lines = b"\n" + lines
            disk.write_all(descriptor, lines)
            disk.sync(descriptor)
        finally:
            os.close(descriptor)


def remove(inbox: Inbox, message_id: str) -> None:
    """Rewrite the archive without a message's lines, those that a crash cut short included."""
    path, head = os.path.realpath(path_of(inbox)), f'{{"id":"{message_id}"'.encode()
    if not os.path.isfile(path) or not any(head in line for line in _lines_backwards(path)):
        return
    with (
        disk.naming(path, "write"),
        locked(inbox.path, PATIENCE) as lock,
        open(path, "rb") as old,
        open(files.temp_path_of(path), "wb", opener=partial(os.open, mode=0o600)) as new,
    ):
        try:
            disk.copy_access(new.fileno(), os.fstat(old.fileno()))
            new.writelines(line for line in old if not line.startswith(head))
            new.flush()
            disk.sync(new.fileno())
            lock.confirm()
            os.rename(new.name, path)
        except BaseException:
            os.unlink(new.name)
            raise
    files.sync_folder(path)


def written_at(inbox: Inbox) -> float:
    try:
        return os.path.getmtime(path_of(inbox))
    except OSError:
        return 0


def read_backwards(inbox: Inbox, containing: bytes = b"") -> Iterator[Archived]:
    """Each archived message once, last first. A crash may have left a line twice or cut short."""
    path, seen = path_of(inbox), set()
    if not os.path.isfile(path):
        return
    for line in _lines_backwards(path):
        if containing not in line:
            continue
        try:
            record = decode_entry(affordable(line))
            archived = Archived(str(record["id"]), float(record["seen_at"]), record["entry"])
            fingerprint(archived.entry)
        except (ValueError, KeyError, TypeError, RecursionError):
            continue
        if archived[:2] not in seen:
            seen.add(archived[:2])
            yield archived


def _lines_backwards(path: str) -> Iterator[bytes]:
    """The file is closed between blocks, since a search may be reading a thousand at once."""
    with disk.naming(path, "read"):
        end, start_of_line = os.path.getsize(path), b""
        while end:
            size = min(end, max(1 << 16, len(start_of_line)))
            end -= size
            with open(path, "rb") as file:
                block = os.pread(file.fileno(), size, end)
            start_of_line, *lines = (block + start_of_line).split(b"\n")
            yield from reversed(lines)
        yield start_of_line
