"""The problems that only `doctor`'s slow look at every file finds, and their repairs."""

import os
import shlex
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from inboxd.engine.core import Core
from inboxd.health.problems import FREE_SOME_SPACE, Problem
from inboxd.mailbox import listing, lock
from inboxd.mailbox.document import Document
from inboxd.mailbox.inbox import load_settled
from inboxd.mailbox.readers import why_unread
from inboxd.mailbox.roster import CLAUDE_CODE, FILE_NAMES, Roster, read_settled_roster
from inboxd.mailbox.salvage import salvage
from inboxd.mailbox.settings import (
    Limits,
    Settings,
)
from inboxd.runtime import disk
from inboxd.values.address import Inbox, inbox_at, inboxes_folder
from inboxd.values.errors import (
    DamagedError,
    FileError,
    ForeignLayoutError,
    TooCostlyError,
    nearest,
)
from inboxd.values.text import counted


def check_root(root: str, settings: Settings) -> Iterator[Problem]:
    if not os.path.isdir(root):
        if os.path.lexists(root):
            yield Problem("unreadable", root, "This root is not a folder.", "Name another.")
        return
    try:
        teams = listing.all_teams([root])
    except FileError as error:
        yield Problem("unreadable", root, str(error), "Correct its permissions.")
        return
    open_root = list(_check_access(root))
    yield from open_root
    if not settings.poll:
        yield from _check_events(root)
    for _, team in teams:
        if not open_root:
            folder = f"{root}/{team}"
            yield from list(_check_access(folder)) or _check_access(inboxes_folder(folder))
        yield from _check_team(root, team, settings.limits)


# These report changes made on this machine alone, so a probe from here would pass.
_REMOTE = ("nfs", "nfs4", "cifs", "smb3", "9p", "virtiofs", "vboxsf", "fuse.sshfs", "ceph")


def _check_access(path: str) -> Iterator[Problem]:
    with suppress(OSError):
        status = os.stat(path)
        if status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and _is_shared(status)):
            problem = "Other users can write here, and so can speak as any member."
            remedy = f"chmod -R go-w {shlex.quote(path)}"
            yield Problem("writable_by_others", path, problem, remedy)


def _is_shared(status: os.stat_result) -> bool:
    """Many systems give each user a group of the same name, with nobody else in it."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(status.st_gid), pwd.getpwuid(status.st_uid).pw_name
    except KeyError:
        return True
    return group.gr_name != user or not set(group.gr_mem) <= {user}


def _check_events(root: str) -> Iterator[Problem]:
    kind = _file_system_of(root)
    problem = (
        f"{kind} gives no events for changes made elsewhere"
        if kind in _REMOTE
        else Core.why_no_events(root)
    )
    if problem:
        remedy = (
            "Use --poll 0.5, or poll = 0.5 in the config. If inotify has run out, raise"
            " fs.inotify.max_user_watches and max_user_instances."
        )
        yield Problem("no_events", root, f"Mail is noticed late: {problem}.", remedy)


def _file_system_of(path: str) -> str | None:
    import psutil

    mounts = psutil.disk_partitions(all=True)
    above = [each for each in mounts if f"{path}/".startswith(each.mountpoint.rstrip("/") + "/")]
    above.sort(key=lambda each: len(each.mountpoint))
    return above[-1].fstype if above else None


MANY_ENTRIES = 1000  # Claude Code has been reported to stall near this
_FIX = "inboxd doctor --fix"


def _check_team(root: str, team: str, limits: Limits) -> Iterator[Problem]:
    folder, roster = f"{root}/{team}", Roster()
    try:
        listing.refuse_foreign_layout(folder)
        inboxes = listing.inboxes_in(root, team)
    except ForeignLayoutError as error:
        yield Problem("foreign_layout", folder, f"{error}.", "Use that program's own commands.")
        return
    except FileError as error:
        yield Problem("unreadable", folder, str(error), "Correct its permissions.")
        return
    try:
        roster = read_settled_roster(folder)
    except FileError as error:
        yield Problem("damaged", folder, str(error), "Mend the roster by hand.")
    yield from _check_locks(folder)
    for inbox in inboxes:
        yield from _check_inbox(inbox, roster, limits)


def _check_locks(folder: str) -> Iterator[Problem]:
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
            yield Problem("stale_lock", path, problem, "Move its files out, then remove it.")
        elif is_folder:
            problem = "This lock was left by a program that died or stopped."
            yield Problem("stale_lock", path, problem, _FIX, partial(_unlock, path, False))
        else:
            problem = "A file stands where the lock directory goes, so every send here fails."
            yield Problem("lock_is_file", path, problem, _FIX, partial(_unlock, path, True))


def _unlock(path: str, regular_file: bool) -> str:
    if not lock.remove_if_stale(path, regular_file=regular_file) and os.path.lexists(path):
        raise FileError("a program still holds it, or it cannot be removed")
    return "Removed it."


def _salvage(inbox: Inbox, limits: Limits) -> str:
    count, kept = salvage(inbox, limits)
    return f"Saved {counted(count, 'whole entry', 'whole entries')}; the original is {kept}"


def _check_inbox(inbox: Inbox, roster: Roster, limits: Limits) -> Iterator[Problem]:
    path, address = inbox.path, shlex.quote(str(inbox))
    try:
        document = load_settled(inbox, limits).document
    except TooCostlyError as error:
        problem = str(error).removeprefix(f"{path}: ")
        yield Problem("oversized", path, problem, "Correct it by hand, or move it away.")
        return
    except DamagedError as error:
        problem = str(error).removeprefix(f"{path}: ").capitalize() + "."
        yield Problem("damaged", path, problem, _FIX, partial(_salvage, inbox, limits))
        return
    except FileError as error:
        kind, remedy = "unreadable", "Correct its permissions, or stop what is writing it."
        with suppress(OSError):
            if os.path.getsize(path) > limits.max_inbox_bytes:
                kind, remedy = "oversized", f"Raise max_inbox_bytes, then: inboxd compact {address}"
        yield Problem(kind, path, str(error).removeprefix(f"{path}: "), remedy)
        return
    unread = document.unread()
    if unread and roster.layout and not roster.lists(inbox.member):
        meant = nearest(inbox.member, roster.members)
        mail = counted(len(unread), "unread message")
        problem = f"{mail} for {inbox.member!r}, who is not on the roster."
        remedy = f"If that is a member: inboxd team join {address}. If not: inboxd read {address}"
        hint = f" Was {meant!r} meant?" if meant else ""
        yield Problem("not_on_roster", path, problem + hint, remedy)
    if unread and (cause := why_unread(inbox)):
        problem = f"{counted(len(unread), 'message')} will stay unread: {cause}."
        yield Problem("unattended", path, problem, f"inboxd read --force {address}")
    if len(document.ends) >= MANY_ENTRIES or len(document.data) > limits.max_inbox_bytes * 0.8:
        problem = f"It has {len(document.ends):,} entries in {len(document.data):,} bytes."
        first = "Have its mail read, then: " if len(unread) * 2 > len(document.ends) else ""
        yield Problem("oversized", path, problem, f"{first}inboxd compact {address}")
    if document.problems:
        index, cause = next(iter(document.problems.items()))
        skipped = counted(len(document.problems), "entry is", "entries are")
        problem = f"{skipped} skipped; the first, at index {index}, because {cause}."
        yield Problem("not_a_message", path, problem, "Correct or remove it by hand.")
    if roster.layout == CLAUDE_CODE and (dropped := _dropped_by_claude(document)):
        remedy = "Correct the program that wrote it, or have it call `inboxd send`."
        yield Problem("claude_would_drop", path, dropped, remedy)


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


def check_room(folder: str) -> Iterator[Problem]:
    """A quota shows only in a write, so a small one is tried."""
    cause = disk.why_full([folder])
    try:
        if not cause:
            with tempfile.TemporaryFile(dir=folder, prefix=".inboxd-probe-", buffering=0) as probe:
                disk.write_all(probe.fileno(), bytes(1 << 16))
    except OSError as error:
        if disk.is_for_lack_of_room(error):
            cause = f"nothing more can be written to {folder}: {error.strerror}"
    if cause:
        yield Problem("disk_full", folder, f"Mail waits, since {cause}.", FREE_SOME_SPACE)


def check_journal(core: Core) -> list[Problem]:
    def set_aside() -> str:
        with Core(core.settings) as again:
            again.journal.open()
            again.journal.set_aside(cause or "")
        return "Set it aside. Delivery goes on from the unread mail."

    checks: list[Problem] = []
    if cause := core.journal.damage():
        problem = f"The journal is damaged: {cause}."
        checks.append(Problem("journal_damaged", core.journal.path, problem, _FIX, set_aside))
    for path in core.journal.set_aside_earlier():
        problem = (
            "This journal was damaged and set aside. Mail in it that had left its inbox is not"
            " delivered, and its dead deliveries and history are gone."
        )
        remedy = f"Once you have taken note: rm {shlex.quote(path)}*"
        checks.append(Problem("journal_set_aside", path, problem, remedy))
    return checks
