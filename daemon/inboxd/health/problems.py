"""The one list of what holds mail up. It reads only the journal and the state folder."""

import os
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from inboxd.engine.core import Core
from inboxd.handlers.hooks import configured_hooks
from inboxd.health.members import REASONS, bridge_has_stopped, member_states, report_of
from inboxd.journal import Journal, bulletins, reports
from inboxd.journal.reports.status import Overview
from inboxd.journal.rows import Count
from inboxd.mailbox import remotes
from inboxd.mailbox.settings import Settings, resolve_despite_errors
from inboxd.runtime import disk
from inboxd.runtime.processes import is_stopped
from inboxd.values.address import Inbox, inbox_at
from inboxd.values.subscription import spoken_name
from inboxd.values.text import counted
from inboxd.values.times import format_duration

# An engine's faults of these kinds are found below without its word.
_FOUND_HERE = ("inbox", "folder", "handler", "journal_lock")
_NEGLECTED_AFTER = 3600.0  # `watch --once` from cron leaves a subscription stopped between runs
_BY_ITSELF = "Mend that cause; the mail then goes ahead by itself."
FREE_SOME_SPACE = "Free some space; the mail then goes ahead by itself."
# `status` shows these kinds in a member's row, and the rest as its errors.
BLOCKED, DEAD, UNREADABLE = "blocked", "dead_deliveries", "unreadable"


@dataclass(frozen=True)
class Problem:
    kind: str
    subject: str  # a file or a folder
    cause: str
    remedy: str
    repair: Callable[[], str] | None = None  # what `doctor --fix` does; it returns what it did
    # It concerns only this inbox or this subscription, and otherwise all mail.
    inbox: Inbox | None = None
    subscription: int | None = None

    @property
    def is_general(self) -> bool:
        return not (self.inbox or self.subscription)


def problems(core: Core, overview: Overview, journal: Journal | None = None) -> list[Problem]:
    """`core` has scanned the inboxes in question. `journal` is read in place of the core's own."""
    state_dir = core.settings.state_dir
    found = [*_of_files(core), *_held(overview, core.journal.path)]
    causes = [each.cause for each in found]
    for each in _of_processes(state_dir, overview, core.journal.path):
        # A process often reports the very cause that is found here.
        _, is_a_report, reported = each.cause.partition(" reports: ")
        if not (is_a_report and any(cause.endswith(reported) for cause in causes)):
            found.append(each)
    return [
        *found,
        *_of_the_bridge(state_dir, overview),
        *_not_running(core.settings, overview, journal or core.journal),
        *_stranded(overview),
        *_dead(overview, core.journal.path),
        *_blocked(core.settings, overview),
    ]


def journal_trouble(core: Core) -> str | None:
    """Why the journal cannot be written, if it cannot. A report answers all the same."""
    return core.journal.failure or core.journal.obstruction(0 if core.has_unrecorded else 1)


def _of_files(core: Core) -> Iterator[Problem]:
    for path, cause in (core.faults.causes("folder") | core.faults.lasting("inbox")).items():
        yield Problem(UNREADABLE, path, cause, "inboxd doctor", inbox=inbox_at(path))
    if trouble := journal_trouble(core):
        remedy = "Continue or end that process; the mail then goes ahead by itself."
        yield Problem("journal_locked", core.journal.path, trouble, remedy)
    for folder in (core.settings.state_dir, *core.settings.roots):
        if (full := disk.why_full([folder])) and full not in (trouble or ""):
            yield Problem("disk_full", folder, full, FREE_SOME_SPACE)


def _held(overview: Overview, path: str) -> Iterator[Problem]:
    for id_, cause in overview.held.items():
        problem = f"{overview.subscriptions[id_].label!r} cannot deliver: {cause}"
        yield Problem("held_deliveries", path, problem, _BY_ITSELF, subscription=id_)


def _of_processes(state_dir: str, overview: Overview, path: str) -> Iterator[Problem]:
    labels: dict[int, list[str]] = {}
    for stored in (overview.subscriptions[id_] for id_ in sorted(overview.running)):
        labels.setdefault(stored.pid, []).append(repr(stored.label))
    names = {
        pid: f"process {pid}, which runs {', '.join(its[:3])}{' and more' * bool(its[3:])},"
        for pid, its in labels.items()
    }
    for pid in filter(is_stopped, names):
        remedy = f"Run `fg` in its terminal, or else: kill -CONT {pid}"
        yield Problem("process_stopped", path, f"{names[pid]} is stopped, as by Ctrl-Z", remedy)
    for each in bulletins.read_all(state_dir):
        if each.reporter and each.faults:
            yield Problem(each.reporter, state_dir, report_of(each), _BY_ITSELF)
        for fault in () if each.reporter else each.faults:
            if fault.kind not in _FOUND_HERE:
                cause = f"{names.get(each.pid, f'process {each.pid}')} reports: {fault.cause}"
                yield Problem("process_fault", fault.file, cause, _BY_ITSELF)


def _of_the_bridge(state_dir: str, overview: Overview) -> Iterator[Problem]:
    """What no running bridge reports: what it has set aside, and that it has stopped."""
    top = f"{state_dir}/{remotes.SET_ASIDE}"
    for address in remotes.set_aside_for(state_dir):
        if count := len(remotes.files_in(folder := f"{top}/{address.team}/{address.member}")):
            yield Problem(
                "set_aside", folder,
                f"the bridge has set aside {counted(count, 'message')} for {address}, who does not"
                " live on this machine now",
                f"Run the bridge with {shlex.quote(str(address))} among its members and that team"
                " here, which puts the mail back. To give it up, remove this folder.",
            )  # fmt: skip
    if count := len(remotes.files_in(top)):
        yield Problem(
            "set_aside", top,
            f"the bridge has set aside {counted(count, 'message')} as malformed or too large",
            "Its log has each cause. Raise that limit and start the bridge again, which puts the"
            " mail back. To give it up, remove the files.",
        )  # fmt: skip
    # Mail that waits on the server shows nowhere here, so a stopped bridge is a problem at once.
    if bridge_has_stopped(state_dir, overview):
        cause = "the bridge is not running, so no mail comes from or goes to other machines"
        remedy = f"Start it again, or: inboxd drop --name {remotes.SUBSCRIPTION}"
        yield Problem(remotes.FAULT_KIND, state_dir, cause, remedy)


def _not_running(settings: Settings, overview: Overview, journal: Journal) -> Iterator[Problem]:
    hooks, now = configured_hooks(settings), time.time()
    stored = {each.name: each.id for each in overview.subscriptions.values()}
    owed = {count.subscription for count in overview.counts if count.pending} - overview.running
    # A hook that has never run has no queue to count. Only the service's own journal can tell.
    services = hooks and resolve_despite_errors({"config": settings.config}).state_dir
    waiting = [
        name
        for name, hook in hooks.items()
        if stored.get(name) in owed
        or (
            name not in stored
            and services == settings.state_dir
            and reports.has_mail_to_take(journal, hook.selection(settings.roots), hook.cutoff(now))
        )
    ]
    if waiting:
        runs_some = any(stored.get(name) in overview.running for name in hooks)
        state = "runs only some of the config's hooks" if runs_some else "is not running"
        cause = f"the service {state}, and mail waits for {', '.join(sorted(waiting))}"
        remedy = "Start it, or have it reload: inboxd service install, or inboxd run"
        yield Problem("not_running", journal.path, cause, remedy)
    for count in sorted(overview.counts, key=lambda each: each.oldest or now):
        each, age = overview.subscriptions[count.subscription], now - (count.oldest or now)
        is_neglected = age > _NEGLECTED_AFTER and each.id in owed and each.name not in hooks
        if is_neglected and not _is_stranded(count, overview):
            owed.remove(each.id)
            old = f"mail that is {format_duration(age)} old"
            cause = f"{spoken_name(each.label, quote=repr)} is not running, and is owed {old}"
            remedy = f"Start it again, or: inboxd drop --name {shlex.quote(each.label)}"
            yield Problem("not_running", journal.path, cause, remedy, subscription=each.id)


def _is_stranded(count: Count, overview: Overview) -> bool:
    is_in_reach = count.subscription in overview.running or os.path.isdir(count.inbox.root)
    return not (is_in_reach and overview.subscriptions[count.subscription].covers(count.inbox))


def _stranded(overview: Overview) -> Iterator[Problem]:
    stranded = Counter[tuple[int, str]]()
    for count in overview.counts:
        stranded[count.subscription, count.inbox.root] += count.pending * _is_stranded(
            count, overview
        )
    for (id_, root), number in (+stranded).items():
        label = overview.subscriptions[id_].label
        name, where = shlex.quote(label), shlex.quote(root)
        source = "inboxes that it no longer watches"
        remedy = f"See them with inboxd log --root {where}; watch those again, or:"
        remedy += f" inboxd drop --name {name}"
        if not os.path.isdir(root):
            source = "a root that has gone"
            remedy = f"If it has moved: ln -s NEW_PLACE {where}, and start {name} again. {remedy}"
        cause = (
            f"{spoken_name(label, quote=repr)} is owed {counted(number, 'message')} from {source}"
        )
        yield Problem("stranded", root, cause, remedy, subscription=id_)


def _dead(overview: Overview, path: str) -> Iterator[Problem]:
    dead = Counter[int]()
    for count in overview.counts:
        dead[count.subscription] += count.dead
    for id_, number in (+dead).items():
        label = overview.subscriptions[id_].label
        dead_ones = counted(number, "dead delivery", "dead deliveries")
        cause = f"{spoken_name(label, quote=repr)} has {dead_ones}"
        remedy = f"See inboxd log --dead, then: inboxd retry --name {shlex.quote(label)}"
        yield Problem(DEAD, path, cause, remedy, subscription=id_)


def _blocked(settings: Settings, overview: Overview) -> Iterator[Problem]:
    for inbox, each in member_states(settings, overview).items():
        if each.reason:
            cause = f"{inbox} is blocked ({each.reason}): {each.detail}"
            yield Problem(BLOCKED, inbox.path, cause, REASONS[each.reason][1], inbox=inbox)
