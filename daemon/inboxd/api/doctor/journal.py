"""What the journal shows to be wrong: mail that nothing will deliver, and processes that cannot."""

import os
import shlex
import time
from collections import Counter
from collections.abc import Iterator

from inboxd.api.doctor.finding import Finding
from inboxd.api.oneshot import bridge_is_running, bridge_trouble, journal_trouble
from inboxd.engine.core import Core
from inboxd.journal import fault_files, locks, reports
from inboxd.journal.reports import Overview
from inboxd.mailbox import remotes
from inboxd.values.text import counted
from inboxd.values.times import format_duration

_BY_ITSELF = "Mend that cause; the mail then goes ahead by itself."
_FOUND_ELSEWHERE = ("inbox", "folder", "roster", "handler", "journal_lock")
_NEGLECTED_AFTER = 3600.0  # `watch --once` from cron leaves a subscription stopped between runs


def check_journal(core: Core) -> list[Finding]:
    overview, path = reports.overview(core.journal), core.journal.path
    remedy = "Continue or end that process; the mail then goes ahead by itself."
    return [
        *(Finding("journal_locked", path, f"Delivery waits: {cause}.", remedy)
          for cause in journal_trouble(core)),
        *(Finding("bridge", core.settings.state_dir, f"T{cause[1:]}.", _BY_ITSELF)
          for cause in bridge_trouble(core, overview)),
        *_check_bridge_runs(overview, core.settings.state_dir),
        *_check_processes(overview, core),
        *_check_dead(overview, path),
        *_check_waiting(overview, path),
    ]  # fmt: skip


def _check_bridge_runs(overview: Overview, state_dir: str) -> Iterator[Finding]:
    """Mail that waits on the server shows nowhere here, so a stopped bridge is a fault at once."""
    is_wanted = any(
        each.name == remotes.SUBSCRIPTION and each.active
        for each in overview.subscriptions.values()
    )
    if is_wanted and remotes.read(state_dir).members and not bridge_is_running(state_dir):
        problem = "The bridge is not running, so no mail comes from or goes to other machines."
        remedy = f"Start it again, or: inboxd drop --name {remotes.SUBSCRIPTION}"
        yield Finding("bridge", state_dir, problem, remedy)


def _check_processes(overview: Overview, core: Core) -> Iterator[Finding]:
    path = core.journal.path
    for subscription, cause in overview.held.items():
        problem = f"{overview.subscriptions[subscription].label!r} cannot deliver: {cause}."
        yield Finding("held_deliveries", path, problem, _BY_ITSELF)
    running = [overview.subscriptions[each] for each in overview.running]
    for pid, label in {each.pid: each.label for each in running}.items():
        if locks.is_stopped(pid):
            problem = f"Process {pid}, which runs {label!r}, is stopped, as by Ctrl-Z."
            yield Finding("process_stopped", path, problem, f"kill -CONT {pid}")
        for fault in fault_files.faults_of(core.journal.state_dir, pid):
            if fault.kind not in _FOUND_ELSEWHERE:
                problem = f"Process {pid}, which runs {label!r}, reports: {fault.cause}."
                yield Finding("process_fault", fault.file, problem, _BY_ITSELF)


def _check_dead(overview: Overview, path: str) -> Iterator[Finding]:
    dead = Counter[str]()
    for count in overview.counts:
        dead[overview.subscriptions[count.subscription].label] += count.dead
    for label, number in (+dead).items():
        problem = f"{label!r} has {counted(number, 'dead delivery', 'dead deliveries')}."
        remedy = f"See inboxd log --dead, then: inboxd retry --name {shlex.quote(label)}"
        yield Finding("dead_deliveries", path, problem, remedy)


def _check_waiting(overview: Overview, path: str) -> Iterator[Finding]:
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
        if age > _NEGLECTED_AFTER:
            name = shlex.quote(overview.subscriptions[subscription].label)
            problem = f"{name} is not running, and is owed mail that is {format_duration(age)} old."
            remedy = f"Start it again, or: inboxd drop --name {name}"
            yield Finding("not_running", path, problem, remedy)
