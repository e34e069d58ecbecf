"""What can be wrong inside a team's folder."""

import os
import shlex
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from inboxd.api.doctor.finding import Check, Finding
from inboxd.mailbox import listing, lock
from inboxd.mailbox.document import Document
from inboxd.mailbox.inbox import load_settled
from inboxd.mailbox.readers import why_unread
from inboxd.mailbox.roster import CLAUDE_CODE, FILE_NAMES, Roster, read_settled_roster
from inboxd.mailbox.salvage import salvage
from inboxd.mailbox.settings import Limits
from inboxd.values.address import Inbox, inbox_at, inboxes_folder
from inboxd.values.errors import (
    DamagedError,
    FileError,
    ForeignLayoutError,
    TooCostlyError,
    nearest,
)
from inboxd.values.text import counted

MANY_ENTRIES = 1000  # Claude Code has been reported to stall near this
_FIX = "inboxd doctor --fix"


def check_team(root: str, team: str, limits: Limits) -> Iterator[Check]:
    folder, roster = f"{root}/{team}", Roster()
    try:
        listing.refuse_foreign_layout(folder)
        inboxes = listing.inboxes_in(root, team)
    except ForeignLayoutError as error:
        yield (
            Finding("foreign_layout", folder, f"{error}.", "Use that program's own commands."),
            None,
        )
        return
    except FileError as error:
        yield Finding("unreadable", folder, str(error), "Correct its permissions."), None
        return
    try:
        roster = read_settled_roster(folder)
    except FileError as error:
        yield Finding("damaged", folder, str(error), "Mend the roster by hand."), None
    yield from _check_locks(folder)
    for inbox in inboxes:
        yield from _check_inbox(inbox, roster, limits)


def _check_locks(folder: str) -> Iterator[Check]:
    paths = {f"{folder}/{name}.lock" for name in FILE_NAMES.values()}
    for name in listing.visible_names(inboxes_folder(folder)):  # a lock may have no inbox yet
        if inbox := inbox_at(f"{inboxes_folder(folder)}/{name.removesuffix('.lock')}"):
            paths.add(lock.lock_path_of(inbox.path))
    for path in sorted(paths):
        try:
            status = os.lstat(path)
            is_folder = stat.S_ISDIR(status.st_mode)
            occupied = is_folder and bool(os.listdir(path))
        except OSError:
            continue
        if not lock.proves_stale(path):
            continue
        if occupied:
            problem = "This stale lock has files inside, which blocks every writer for good."
            yield Finding("stale_lock", path, problem, "Move its files out, then remove it."), None
        elif is_folder:
            problem = "This lock was left by a program that died or stopped."
            yield Finding("stale_lock", path, problem, _FIX), partial(_unlock, path, False)
        else:
            problem = "A file stands where the lock directory goes, so every send here fails."
            yield Finding("lock_is_file", path, problem, _FIX), partial(_unlock, path, True)


def _unlock(path: str, regular_file: bool) -> str:
    if not lock.remove_if_stale(path, regular_file=regular_file) and os.path.lexists(path):
        raise FileError("a program still holds it, or it cannot be removed")
    return "Removed it."


def _salvage(inbox: Inbox, limits: Limits) -> str:
    count, kept = salvage(inbox, limits)
    return f"Saved {counted(count, 'whole entry', 'whole entries')}; the original is {kept}"


def _check_inbox(inbox: Inbox, roster: Roster, limits: Limits) -> Iterator[Check]:
    path, address = inbox.path, shlex.quote(str(inbox))
    try:
        document = load_settled(inbox, limits).document
    except TooCostlyError as error:
        problem = str(error).removeprefix(f"{path}: ")
        yield Finding("oversized", path, problem, "Correct it by hand, or move it away."), None
        return
    except DamagedError as error:
        problem = str(error).removeprefix(f"{path}: ").capitalize() + "."
        yield Finding("damaged", path, problem, _FIX), partial(_salvage, inbox, limits)
        return
    except FileError as error:
        kind, remedy = "unreadable", "Correct its permissions, or stop what is writing it."
        with suppress(OSError):
            if os.path.getsize(path) > limits.max_inbox_bytes:
                kind, remedy = "oversized", f"Raise max_inbox_bytes, then: inboxd compact {address}"
        yield Finding(kind, path, str(error).removeprefix(f"{path}: "), remedy), None
        return
    unread = document.unread()
    if unread and roster.layout and not roster.lists(inbox.member):
        meant = nearest(inbox.member, roster.members)
        mail = counted(len(unread), "unread message")
        problem = f"{mail} for {inbox.member!r}, who is not on the roster."
        remedy = f"If that is a member: inboxd team join {address}. If not: inboxd read {address}"
        hint = f" Was {meant!r} meant?" if meant else ""
        yield Finding("not_on_roster", path, problem + hint, remedy), None
    if unread and (cause := why_unread(inbox)):
        problem = f"{counted(len(unread), 'message')} will stay unread: {cause}."
        yield Finding("unattended", path, problem, f"inboxd read --force {address}"), None
    if len(document.ends) >= MANY_ENTRIES or len(document.data) > limits.max_inbox_bytes * 0.8:
        problem = f"It has {len(document.ends):,} entries in {len(document.data):,} bytes."
        first = "Have its mail read, then: " if len(unread) * 2 > len(document.ends) else ""
        yield Finding("oversized", path, problem, f"{first}inboxd compact {address}"), None
    if document.problems:
        index, cause = next(iter(document.problems.items()))
        skipped = counted(len(document.problems), "entry is", "entries are")
        problem = f"{skipped} skipped; the first, at index {index}, because {cause}."
        yield Finding("not_a_message", path, problem, "Correct or remove it by hand."), None
    if roster.layout == CLAUDE_CODE and (dropped := _dropped_by_claude(document)):
        remedy = "Correct the program that wrote it, or have it call `inboxd send`."
        yield Finding("claude_would_drop", path, dropped, remedy), None


def _dropped_by_claude(document: Document) -> str | None:
    if document.ends and (document.bom or document.codec != "utf-8"):
        return "It is not plain UTF-8, so Claude Code would take it for empty and overwrite it."
    dropped = [
        index
        for index in document.unread()
        if not all(isinstance(document.entry(index).get(key), str) for key in ("text", "timestamp"))
    ]
    if not dropped:
        return None
    return (
        f"Claude Code would drop {counted(len(dropped), 'unread entry', 'unread entries')} for"
        f' lack of a string "text" or "timestamp"; the first is at index {dropped[0]}.'
    )
