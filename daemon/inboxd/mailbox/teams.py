"""Creating, describing and deleting teams."""

import errno
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from inboxd.mailbox import files, inbox, listing, lookup
from inboxd.mailbox.lock import all_locked
from inboxd.mailbox.remotes import Remote
from inboxd.mailbox.roster import AGENT_CLI, CLAUDE_CODE, FILE_NAMES, Roster, read_settled_roster
from inboxd.mailbox.settings import Limits, Settings, absolute, default_roots
from inboxd.mailbox.spelling import real_path
from inboxd.mailbox.stillness import observe
from inboxd.runtime import disk
from inboxd.values.address import Inbox, inboxes_folder
from inboxd.values.errors import FileError, RefusedError
from inboxd.values.jsontext import encode_json
from inboxd.values.text import counted
from inboxd.values.times import format_timestamp


@dataclass(frozen=True)
class Team:
    """`members` is the roster. `unread` has every inbox, with None for an unreadable one."""

    name: str
    root: str
    layout: str | None
    leader: str | None
    members: tuple[str, ...]
    unread: dict[str, int | None]
    errors: tuple[str, ...] = ()
    remote: dict[str, Remote] = field(default_factory=dict)  # those that live on other machines


def describe(root: str, name: str, limits: Limits) -> Team:
    roster, inboxes, errors = Roster(), [], []
    unread: dict[str, int | None] = {}
    try:
        inboxes = listing.inboxes_in(root, name)
        roster = read_settled_roster(f"{root}/{name}")
    except FileError as error:
        errors.append(str(error))
    for member_inbox in inboxes:  # a first look at all, so that those that must settle do together
        with suppress(OSError):
            observe(member_inbox.path, os.stat(member_inbox.path))
    for member_inbox in inboxes:
        try:
            document = inbox.load_settled(member_inbox, limits).document
            unread[member_inbox.member] = len(document.unread())
        except FileError as error:
            unread[member_inbox.member] = None
            errors.append(str(error))
    return Team(name, root, roster.layout, roster.leader, roster.members, unread, tuple(errors))


def _make_root(root: str) -> None:
    """A default root is private. One that the user chose may be meant for several users."""
    is_default = root in (real_path(absolute(each)) for each in default_roots())
    os.makedirs(root, 0o700 if is_default else 0o777, exist_ok=True)


def create(
    settings: Settings, name: str, leader: str | None, members: Sequence[str],
    layout: str = AGENT_CLI, marks: Sequence[str] = (),
) -> None:  # fmt: skip
    """It appears in the first root all at once, with its inboxes and its empty `marks`."""
    for other in settings.roots:
        if listing.is_team(f"{other}/{name}"):
            raise RefusedError(f"team {name!r} already exists in {other}")
    root, draft, now = settings.roots[0], f".new-{os.urandom(6).hex()}", time.time()
    created = int(now * 1000) if layout == CLAUDE_CODE else format_timestamp(now)
    roster = {"name": name, "leader": leader or "", "members": members, "createdAt": created}
    with disk.naming(f"{root}/{name}", "create"):
        _make_root(root)
        try:
            os.makedirs(inboxes_folder(f"{root}/{draft}"))
            for mark in marks:
                open(f"{root}/{draft}/{mark}", "x").close()
            for member in members:
                inbox.create(Inbox(root, draft, member), settings.limits)
            disk.save(
                path := f"{root}/{draft}/{FILE_NAMES[layout]}", encode_json(roster), mode=0o666
            )
            files.sync_folder(path)
            os.rename(f"{root}/{draft}", f"{root}/{name}")
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR) and error.filename2:
                raise RefusedError(f"team {name!r} already exists in {root}") from None
            raise
        finally:
            shutil.rmtree(f"{root}/{draft}", ignore_errors=True)
    files.sync_folder(f"{root}/{name}")


def delete(settings: Settings, name: str, force: bool) -> None:
    root, name = lookup.find_team(settings.roots, name)
    folder = f"{root}/{name}"
    if not os.path.isdir(inboxes_folder(folder)) and not read_settled_roster(folder).members:
        raise RefusedError(f"{folder} has neither inboxes nor members, so it may not be a team")
    doomed = f"{root}/.deleted-{os.urandom(6).hex()}"
    with disk.naming(folder, "delete"):
        with ExitStack() as locks:
            if not force:
                _refuse_if_unread(root, name, settings.limits)  # parses before any lock is held
                held = {os.path.realpath(each.path) for each in listing.inboxes_in(root, name)}
                taken = locks.enter_context(all_locked(sorted(held)))
                _refuse_if_unread(root, name, settings.limits)
                for lock in taken:
                    lock.confirm()
            os.rename(folder, doomed)  # all at once, so that no sender finds half a team
        if os.path.islink(doomed):
            os.unlink(doomed)
        else:
            shutil.rmtree(doomed)


def _refuse_if_unread(root: str, name: str, limits: Limits) -> None:
    team = describe(root, name, limits)
    if team.errors:
        raise RefusedError(f"team {name!r} may have unread mail: {team.errors[0]}; use --force")
    if unread := sum(count or 0 for count in team.unread.values()):
        raise RefusedError(
            f"team {name!r} has {counted(unread, 'unread message')}; --force deletes it anyway"
        )
