"""Reading one inbox, appending to it and marking its messages read."""

import glob
import os
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from inboxd.mailbox import doorbell, files
from inboxd.mailbox.document import (
    Document,
    OverLimitError,
    ParseError,
    appended,
    marked_read,
    outline,
    parse,
    with_flags_set,
)
from inboxd.mailbox.lock import PATIENCE, leased, locked
from inboxd.mailbox.settings import Limits, Settings
from inboxd.mailbox.stillness import may_be_in_mid_write
from inboxd.runtime import critical, disk
from inboxd.values.address import Inbox, inboxes_folder
from inboxd.values.errors import RefusedError, TeamNotFoundError, TooCostlyError, UnsettledError

LARGE = 32 << 10  # below this, a parse costs too little to be worth avoiding
RECENT_INBOXES = 32
RECENT_BYTES = 32 << 20

# The latest parses, oldest first. `parse` checks them against the bytes, so none can be stale.
_recent: dict[tuple[str, int], Document] = {}
_recent_lock = threading.Lock()
_has_appended = False  # this process has appended to some inbox


class Contents(NamedTuple):
    document: Document
    status: os.stat_result | None  # None if there is no file


def _parsed(path: str, raw: bytes, status: os.stat_result, limits: Limits) -> Contents:
    try:
        document = parse(raw, limits.max_depth, _recent.get((path, limits.max_depth)))
    except OverLimitError as error:
        raise TooCostlyError(f"{path}: refused as too costly to read: {error}") from None
    except ParseError as error:
        raise files.unparsable(path, status, error) from None
    if not document.ends and not document.data.strip() and may_be_in_mid_write(path, status):
        raise UnsettledError(f"{path}: it is empty, and may be in mid-write")
    _remember(path, document, limits)
    return Contents(document, status)


def _remember(path: str, document: Document, limits: Limits) -> None:
    key = path, limits.max_depth
    with critical.section(), _recent_lock:
        _recent.pop(key, None)
        _recent[key] = document
        while len(_recent) > RECENT_INBOXES or (
            len(_recent) > 1 and sum(len(kept.data) for kept in _recent.values()) > RECENT_BYTES
        ):
            del _recent[next(iter(_recent))]


@contextmanager
def within_memory(inbox: Inbox) -> Iterator[None]:
    """Running out of memory for one inbox is that inbox's fault, and stops no other."""
    try:
        yield
    except MemoryError:
        raise TooCostlyError(f"{inbox.path}: there is not enough memory to read it") from None


def load(inbox: Inbox, limits: Limits) -> Contents:
    """The inbox as it is now. Takes no lock, so a stuck one never hides mail."""
    with within_memory(inbox):
        found = files.read_file(inbox.path, limits.max_inbox_bytes)
        return _parsed(inbox.path, *found, limits) if found else Contents(Document(b""), None)


def checksum(crc: int, status: os.stat_result) -> str:
    """Tells that a file is unchanged, for a small part of what parsing it costs."""
    return f"{status.st_ino}:{status.st_mtime_ns}:{status.st_size}:{crc}"


def _loader_for_one_append(inbox: Inbox, limits: Limits) -> Callable[[], Contents]:
    """A parse pays for itself from the second append on, and `inboxd send` makes only one.

    So the first append makes only an outline, unless that could hold up another thread.
    """
    known = Document(b"")

    def outlined() -> Contents:
        nonlocal known
        found = files.read_file(inbox.path, limits.max_inbox_bytes)
        raw = found[0] if found else b""
        if found and len(raw) > LARGE and (quick := known if raw == known.data else outline(raw)):
            return Contents(known := quick, found[1])
        return load(inbox, limits)

    global _has_appended
    is_first, _has_appended = not (_has_appended or _recent), True
    return outlined if is_first and threading.active_count() == 1 else partial(load, inbox, limits)


def load_settled(inbox: Inbox, limits: Limits) -> Contents:
    return files.when_settled(lambda: load(inbox, limits))


def _rewrite(
    inbox: Inbox, limits: Limits, change: Callable[[Contents], bytes | None], patience: float,
    staging: str | None = None, tell: str | None = None,
) -> None:  # fmt: skip
    """For a `change` that only appends. `tell` is a state folder whose doorbell to ring."""
    read = _loader_for_one_append(inbox, limits)

    def attempt() -> None:
        with suppress(OSError):
            if os.path.getsize(inbox.path) > LARGE:
                read()  # the slow part of the parse happens outside the lock
        with disk.naming(inbox.path, "write"):
            try:
                files.make_folder(inboxes_folder(inbox.team_folder))
                with ExitStack() as after_the_lock, locked(inbox.path, patience) as lock:
                    contents = read()
                    if (data := change(contents)) is not None:
                        raw = contents.document.encode(data)
                        after_the_lock.enter_context(files.kept_open(inbox.path))
                        files.replace_file(lock, raw, contents.status, staging)
                        if tell:
                            doorbell.ring(tell, inbox.path)
            except FileNotFoundError:
                if not os.path.isdir(inbox.team_folder):
                    raise TeamNotFoundError(f"team {inbox.team!r} is gone") from None
                raise

    files.when_settled(attempt, patience)
    files.sync_folder(inbox.path)


def append(
    inbox: Inbox, sources: Sequence[bytes], settings: Settings, patience: float = PATIENCE,
    staging: str | None = None,
) -> None:  # fmt: skip
    limits = settings.limits

    def change(contents: Contents) -> bytes:
        data = appended(contents.document, b",\n".join(sources))
        if len(data) > limits.max_inbox_bytes:
            raise RefusedError(
                f"{inbox.path} would pass the limit of {limits.max_inbox_bytes:,} bytes"
                f" (max_inbox_bytes in the config); try `inboxd compact {inbox}`"
            )
        return data

    _rewrite(inbox, limits, change, patience, staging, tell=settings.state_dir)


def _staging_place(inbox: Inbox, owner: str) -> tuple[str, str]:
    """The folder of the owner's staging files for this inbox, and how their names begin."""
    folder, name = os.path.split(os.path.realpath(inbox.path))
    return folder, f".inboxd-{zlib.crc32(os.fsencode(f'{owner}/{name}')):08x}-"


def empty_stagings(inbox: Inbox, owner: str) -> None:
    """A killed import leaves a copy of the whole inbox. Its name tells the next one what failed."""
    for path in glob.glob(glob.escape("/".join(_staging_place(inbox, owner))) + "*"):
        # A live import writes its file only under this lock.
        with disk.naming(path, "write"), locked(inbox.path, PATIENCE), suppress(FileNotFoundError):
            os.truncate(path, 0)


def new_staging(inbox: Inbox, owner: str) -> tuple[str, list[str]]:
    """An empty file to append through, and the owner's earlier ones that were never renamed."""
    folder, prefix = _staging_place(inbox, owner)
    with disk.naming(inbox.path, "write"):
        files.make_folder(folder)
        leftovers = [f"{folder}/{each}" for each in os.listdir(folder) if each.startswith(prefix)]
        staging = f"{folder}/{prefix}{os.urandom(6).hex()}.arriving"
        mode = 0o600 if os.path.exists(inbox.path) else 0o666
        os.close(os.open(staging, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
    return staging, leftovers


def create(inbox: Inbox, limits: Limits, patience: float = PATIENCE) -> None:
    """Make an empty inbox, unless there is one."""
    if not os.path.lexists(inbox.path):
        _rewrite(inbox, limits, lambda contents: None if contents.status else b"[]", patience)


def remove_if_empty(inbox: Inbox, limits: Limits) -> bool:
    with disk.naming(inbox.path, "remove"), locked(inbox.path, PATIENCE):
        document, status = load(inbox, limits)
        if status and not document.ends:
            os.unlink(inbox.path)
    return not document.ends


def relocate(seen: Document, indexes: Sequence[int], now: Document) -> list[int]:
    """Where entries of `seen` are in `now`. One that could be taken for its twin is left out."""
    if now.starts_with(seen) and now.flags.startswith(seen.flags):
        return list(indexes)
    before, after = _by_fingerprint(seen), _by_fingerprint(now)
    moved: dict[int, int] = {}
    for fingerprint in {seen.fingerprints[index] for index in indexes}:
        old, new = before[fingerprint], after[fingerprint]
        if [seen.flags[i] for i in old] == [now.flags[i] for i in new[: len(old)]]:
            moved.update(zip(old, new, strict=False))
    return [moved[index] for index in indexes if index in moved]


def _by_fingerprint(document: Document) -> dict[bytes, list[int]]:
    positions = defaultdict(list)
    for index, fingerprint in enumerate(document.fingerprints):
        positions[fingerprint].append(index)
    return positions


def mark_read(
    inbox: Inbox, seen: Document, indexes: Sequence[int], limits: Limits, *, lease: bool = True
) -> None:
    """One try at setting the flags of entries in `seen`, in place where that is safe.

    Raises LockBusyError or UnsettledError rather than wait.
    """
    planned = marked_read(seen, indexes)

    def marked(now: Document) -> bytes:
        moved = indexes if now is seen else relocate(seen, indexes, now)
        data = planned if now is seen else marked_read(now, moved)
        if known := with_flags_set(now, moved, data):  # so the scan that follows parses nothing
            _remember(inbox.path, known, limits)
        return now.encode(data)

    with disk.naming(inbox.path, "write"), locked(inbox.path, 0) as lock:
        if lease:
            with leased(inbox.path) as descriptor:
                if descriptor is not None:
                    raw, status = files.read_descriptor(
                        descriptor, inbox.path, limits.max_inbox_bytes
                    )
                    new = marked(_parsed(inbox.path, raw, status, limits).document)
                    if len(new) == len(raw):
                        lock.confirm()
                        _overwrite(descriptor, raw, new)
                        return
        contents = load(inbox, limits)
        if contents.status:
            files.replace_file(lock, marked(contents.document), contents.status)
    files.sync_folder(inbox.path)


def _overwrite(descriptor: int, old: bytes, new: bytes) -> None:
    """Write the blocks that differ, in one call, so that a kill cannot fall between two."""
    view, block = memoryview(new), 4096
    changed = [
        start
        for start in range(0, len(new), block)
        if not old.startswith(view[start : start + block], start)
    ]
    if changed:
        os.lseek(descriptor, changed[0], os.SEEK_SET)
        disk.write_all(descriptor, view[changed[0] : changed[-1] + block])
