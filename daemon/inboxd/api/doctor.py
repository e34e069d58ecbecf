"""Finding what keeps mail from arriving, and mending what is safe to mend."""

import os
import shlex
import stat
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Unpack

from inboxd.api import calls
from inboxd.api.bridge_config import configured_bridge
from inboxd.api.calls import twin
from inboxd.api.check import check_hooks, obstacle_of
from inboxd.api.oneshot import after_scan, journal_trouble
from inboxd.api.reporter import (
    REASONS,
    blocks,
    bridge_is_running,
    bridge_stalls,
    complaints,
    process_troubles,
    stopped_hooks,
)
from inboxd.engine.core import Core
from inboxd.handlers.hooks import hook_names, load_config
from inboxd.journal import reports
from inboxd.journal.reports import Overview
from inboxd.mailbox import listing, lock
from inboxd.mailbox.document import Document
from inboxd.mailbox.inbox import load_settled
from inboxd.mailbox.readers import overlooked_teams, why_unread
from inboxd.mailbox.roster import CLAUDE_CODE, FILE_NAMES, Roster, read_settled_roster
from inboxd.mailbox.salvage import salvage
from inboxd.mailbox.settings import (
    CLAUDE_ROOT,
    Limits,
    Settings,
    Where,
    absolute,
    find_config,
    projects_file,
    resolve_despite_errors,
)
from inboxd.runtime import disk, projects, remotes
from inboxd.values.address import EVERYONE, Inbox, inbox_at, inboxes_folder
from inboxd.values.errors import (
    ConfigError,
    DamagedError,
    FileError,
    ForeignLayoutError,
    InboxdError,
    TooCostlyError,
    missing_extra,
    nearest,
)
from inboxd.values.text import counted
from inboxd.values.times import format_duration


@dataclass(frozen=True)
class Finding:
    kind: str
    file: str
    problem: str
    remedy: str
    fixed: bool = False


# A finding, with the repair that `--fix` makes if one is safe. It returns what it did.
Check = tuple[Finding, Callable[[], str] | None]


@calls.explained(
    fix="Clear leftover locks and salvage damaged inboxes; those findings come back `fixed`."
)
def doctor(*, fix: bool = False, **where: Unpack[Where]) -> list[Finding]:
    """Check the config, the roots and the journal. No findings means that all is well."""
    findings = []
    for finding, repair in _checks(where):
        try:
            findings.append(
                replace(finding, remedy=repair(), fixed=True) if fix and repair else finding
            )
        except InboxdError as error:
            findings.append(replace(finding, remedy=f"Could not fix it: {error}."))
    return findings


def _checks(where: Where) -> Iterator[Check]:
    try:
        configured, hooks = load_config(where)
        configured_bridge(configured, check_hooks(configured, hooks))
        for hook in hooks:
            if cause := obstacle_of(hook):
                problem = f"The hook {hook.name!r} cannot start its agent: {cause}."
                remedy = "Mend that, then: inboxd run --check"
                yield Finding("agent", configured.config or "", problem, remedy), None
    except ConfigError as error:
        path = find_config(where.get("config")) or ""
        problem = str(error).removeprefix(f"{path}: ")
        yield Finding("bad_config", path, problem, "Correct it, then: inboxd run --check"), None
    settings = resolve_despite_errors(where)
    yield from ((finding, None) for finding in _check_projects())
    if overlooked := overlooked_teams(settings.roots):
        remedy = "Add it to `roots` in the config, or unset CLAUDE_CONFIG_DIR."
        yield Finding("overlooked_teams", absolute(CLAUDE_ROOT), f"{overlooked}.", remedy), None
    for root in settings.roots:
        yield from _check_root(root, settings)
    for folder in (settings.state_dir, *settings.roots):
        yield from _check_room(folder)
    try:
        yield from after_scan(settings, (), partial(_check_journal_files, settings))
        # Every inbox is scanned, since no process may have seen the mail that waits.
        yield from ((each, None) for each in after_scan(settings, [EVERYONE], check_journal))
    except InboxdError as error:
        remedy = "Free some space, correct its permissions, or use another --state-dir."
        yield Finding("journal", settings.state_dir, str(error), remedy), None


def _check_projects() -> Iterator[Finding]:
    """What each agent needs is known a layer above, so that is loaded by name."""
    try:
        if not projects.read(path := projects_file()).projects:
            return
        if not all(map(find_spec, ("websockets", "tomlkit"))):
            remedy = f"{missing_extra('That', 'mcp')}."
            yield Finding("project", path, "The projects cannot be checked.", remedy)
            return
        for trouble in import_module("inboxd.agents.project.checkup").troubles(path):
            yield Finding("project", *trouble)
    except ConfigError as error:
        yield Finding("project", projects_file(), f"{error}.", "inboxd init")


def _check_root(root: str, settings: Settings) -> Iterator[Check]:
    if not os.path.isdir(root):
        if os.path.lexists(root):
            yield Finding("unreadable", root, "This root is not a folder.", "Name another."), None
        return
    try:
        teams = listing.all_teams([root])
    except FileError as error:
        yield Finding("unreadable", root, str(error), "Correct its permissions."), None
        return
    open_root = list(check_access(root))
    yield from open_root
    if not settings.poll:
        yield from check_events(root)
    for _, team in teams:
        if not open_root:
            folder = f"{root}/{team}"
            yield from list(check_access(folder)) or check_access(inboxes_folder(folder))
        yield from check_team(root, team, settings.limits)


adoctor = twin(doctor)


# These report changes made on this machine alone, so a probe from here would pass.
_REMOTE = ("nfs", "nfs4", "cifs", "smb3", "9p", "virtiofs", "vboxsf", "fuse.sshfs", "ceph")


def check_access(path: str) -> Iterator[Check]:
    with suppress(OSError):
        status = os.stat(path)
        if status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and _is_shared(status)):
            problem = "Other users can write here, and so can speak as any member."
            remedy = f"chmod -R go-w {shlex.quote(path)}"
            yield Finding("writable_by_others", path, problem, remedy), None


def _is_shared(status: os.stat_result) -> bool:
    """Many systems give each user a group of the same name, with nobody else in it."""
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(status.st_gid), pwd.getpwuid(status.st_uid).pw_name
    except KeyError:
        return True
    return group.gr_name != user or not set(group.gr_mem) <= {user}


def check_events(root: str) -> Iterator[Check]:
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
        yield Finding("no_events", root, f"Mail is noticed late: {problem}.", remedy), None


def _file_system_of(path: str) -> str | None:
    found: tuple[str, str | None] = "", None
    with suppress(OSError), open("/proc/self/mounts", errors="surrogateescape") as mounts:
        for line in mounts:
            _, point, kind, *_ = line.split(" ")
            point = point.replace("\\040", " ").rstrip("/") + "/"
            if f"{path}/".startswith(point) and len(point) >= len(found[0]):
                found = point, kind
    return found[1]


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


_BY_ITSELF = "Mend that cause; the mail then goes ahead by itself."
_NEGLECTED_AFTER = 3600.0  # `watch --once` from cron leaves a subscription stopped between runs


def _check_room(folder: str) -> Iterator[Check]:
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
        remedy = "Free some space; the mail then goes ahead by itself."
        yield Finding("disk_full", folder, f"Mail waits, since {cause}.", remedy), None


def _check_journal_files(settings: Settings, core: Core) -> list[Check]:
    def set_aside() -> str:
        after_scan(settings, (), lambda again: again.journal.set_aside(cause or ""))
        return "Set it aside. Delivery goes on from the unread mail."

    checks: list[Check] = []
    if cause := core.journal.damage():
        problem = f"The journal is damaged: {cause}."
        checks.append((Finding("journal_damaged", core.journal.path, problem, _FIX), set_aside))
    for path in core.journal.set_aside_earlier():
        problem = (
            "This journal was damaged and set aside. Mail in it that had left its inbox is not"
            " delivered, and its dead deliveries and history are gone."
        )
        remedy = f"Once you have taken note: rm {shlex.quote(path)}*"
        checks.append((Finding("journal_set_aside", path, problem, remedy), None))
    return checks


def check_journal(core: Core) -> list[Finding]:
    overview, path = reports.overview(core.journal), core.journal.path
    remedy = "Continue or end that process; the mail then goes ahead by itself."
    return [
        *(Finding("journal_locked", path, f"Delivery waits: {cause}.", remedy)
          for cause in journal_trouble(core)),
        *(Finding(each.kind, core.settings.state_dir, f"T{str(each)[1:]}.", _BY_ITSELF)
          for each in complaints(core.settings.state_dir, overview.held.values())),
        *(Finding(kind, folder, f"T{problem[1:]}.", remedy)
          for kind, folder, problem, remedy in bridge_stalls(core.settings.state_dir, overview)),
        *_check_blocked(overview, core.settings.state_dir),
        *_check_processes(overview, core),
        *_check_dead(overview, path),
        *_check_waiting(overview, core, path),
    ]  # fmt: skip


def _check_blocked(overview: Overview, state_dir: str) -> Iterator[Finding]:
    """A bridge that is stopped or at fault is one finding, and not one for each remote member."""
    is_bridge_well = bridge_is_running(state_dir) and not any(
        each.kind == remotes.FAULT_KIND for each in complaints(state_dir)
    )
    for each in blocks(state_dir, overview).values():
        if each.reason != "away" or is_bridge_well:
            yield Finding("blocked", each.inbox.path, f"{each}.", REASONS[each.reason][1])


def _check_processes(overview: Overview, core: Core) -> Iterator[Finding]:
    path = core.journal.path
    for subscription, cause in overview.held.items():
        problem = f"{overview.subscriptions[subscription].label!r} cannot deliver: {cause}."
        yield Finding("held_deliveries", path, problem, _BY_ITSELF)
    for each in process_troubles(core, overview):
        problem = f"P{str(each)[1:]}."
        if each.cause:
            yield Finding("process_fault", each.file, problem, _BY_ITSELF)
        else:
            remedy = f"Run `fg` in its terminal, or else: kill -CONT {each.pid}"
            yield Finding("process_stopped", each.file, problem, remedy)


def _check_dead(overview: Overview, path: str) -> Iterator[Finding]:
    dead = Counter[str]()
    for count in overview.counts:
        dead[overview.subscriptions[count.subscription].label] += count.dead
    for label, number in (+dead).items():
        problem = f"{label!r} has {counted(number, 'dead delivery', 'dead deliveries')}."
        remedy = f"See inboxd log --dead, then: inboxd retry --name {shlex.quote(label)}"
        yield Finding("dead_deliveries", path, problem, remedy)


def _check_waiting(overview: Overview, core: Core, path: str) -> Iterator[Finding]:
    if cause := stopped_hooks(core, overview):
        remedy = "Start it, or have it reload: inboxd service install, or inboxd run"
        yield Finding("not_running", path, f"T{cause[1:]}.", remedy)
    hooks = hook_names(core.settings)
    stranded = Counter[tuple[int, str]]()
    neglected: dict[int, float] = {}
    for count in overview.counts:
        stored, root = overview.subscriptions[count.subscription], count.inbox.root
        is_running = stored.id in overview.running
        if not stored.covers(count.inbox) or not (is_running or os.path.isdir(root)):
            stranded[stored.id, root] += count.pending
        elif not is_running and count.oldest is not None:
            neglected[stored.id] = max(neglected.get(stored.id, 0), time.time() - count.oldest)
    for (subscription, root), number in (+stranded).items():
        name, where = shlex.quote(overview.subscriptions[subscription].label), shlex.quote(root)
        problem = (
            f"{name} is owed {counted(number, 'message')} from inboxes that it no longer watches."
        )
        remedy = (
            f"See them with inboxd log --root {where}; watch those again, or:"
            f" inboxd drop --name {name}"
        )
        if not os.path.isdir(root):
            problem = f"{name} is owed {counted(number, 'message')} from a root that has gone."
            remedy = f"If it has moved: ln -s NEW_PLACE {where}, and start {name} again. {remedy}"
        yield Finding("stranded", root, problem, remedy)
    for subscription, age in neglected.items():
        if age > _NEGLECTED_AFTER and overview.subscriptions[subscription].name not in hooks:
            name = shlex.quote(overview.subscriptions[subscription].label)
            problem = f"{name} is not running, and is owed mail that is {format_duration(age)} old."
            remedy = f"Start it again, or: inboxd drop --name {name}"
            yield Finding("not_running", path, problem, remedy)
