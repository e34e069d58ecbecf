"""What can be wrong with a root: who may write to it, and whether it gives file events."""

import os
import shlex
import stat
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress

from inboxd.api.doctor.finding import Check, Finding
from inboxd.engine.detect.watcher import Watcher
from inboxd.engine.faults import Faults
from inboxd.values.notices import Notices

# These report changes made on this machine alone, so a probe from here would pass.
_REMOTE = ("nfs", "nfs4", "cifs", "smb3", "9p", "virtiofs", "vboxsf", "fuse.sshfs", "ceph")
_PROBE_WAIT = 2.0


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
        f"{kind} gives no events for changes made elsewhere" if kind in _REMOTE else _probe(root)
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


def _probe(root: str) -> str | None:
    """Make a hidden file for a moment, and see whether its event comes."""
    heard, faults = threading.Event(), Faults(Notices())
    watcher = Watcher([root], bool, heard, faults)
    watcher.start()
    try:
        for cause in faults.causes("watch").values():
            return cause
        with tempfile.NamedTemporaryFile(prefix=".inboxd-probe-", dir=root):
            return None if heard.wait(_PROBE_WAIT) else "a test write gave no file event"
    except OSError:
        return None  # a root that we cannot write to cannot be tested
    finally:
        watcher.stop()
