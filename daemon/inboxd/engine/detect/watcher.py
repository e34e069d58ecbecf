"""File events from watchfiles. Each is only a hint to look again; the sweep has the last word."""

import os
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache

from watchfiles._rust_notify import RustNotify

from inboxd.engine.faults import Faults
from inboxd.mailbox.listing import visible_names
from inboxd.values.address import INBOXES, inboxes_folder
from inboxd.values.errors import FileError
from inboxd.values.notices import Notices

# watchfiles looks for events once a step, and answers after two. A short step costs idle CPU,
# so it is used only while mail flows. Only RustNotify lets the step change between calls.
FLOWING_STEP_MS = 1
QUIET_STEP_MS = 30
FLOWING_FOR = 3.0
_CHECK_ROOTS_MS = 1000
_PROOF_WITHIN_MS = 10_000
_LONGEST_PAUSE = 2.0
_PATIENCE = 2.0  # for the watch to start, to stop, and to show a test write


class Watcher:
    """A thread that collects the changed paths that `matter`, and sets `wake` when it has some."""

    def __init__(
        self,
        roots: Sequence[str],
        matter: Callable[[str], bool],
        wake: threading.Event,
        faults: Faults,
        listens: threading.Event | None = None,
    ) -> None:
        """While `listens` is clear there is no watch. Set it before `stop`."""
        self._listens = listens
        self._roots, self._matter, self._wake, self._faults = roots, matter, wake, faults
        self._changes: deque[str | None] = deque()
        self._stop = threading.Event()
        self._watching = threading.Event()
        self._renew = False
        self._flowing_until = 0.0
        self._thread = threading.Thread(target=self._run, name="inboxd watcher", daemon=True)

    def start(self) -> None:
        self._thread.start()
        if not self._watching.wait(_PATIENCE):
            self._watching.set()  # if it does start, it then asks for a sweep
            cause = "no file events, so only the sweep: the watch has not started"
            self._faults.report("watch", os.pathsep.join(self._roots), cause, at_once=True)

    def take_changes(self) -> set[str | None]:
        """None among them means that some may have been missed."""
        return {self._changes.popleft() for _ in range(len(self._changes))}

    def _pass_on(self, changes: Sequence[str | None]) -> None:
        self._changes.extend(changes)
        self._wake.set()

    def renew(self) -> None:
        """Set the watches up afresh, because some have proved deaf."""
        self._renew = True

    def stop(self) -> None:
        self._stop.set()
        self._thread.join(_PATIENCE)

    def _run(self) -> None:
        pause, where = 0.0, os.pathsep.join(self._roots)
        while (not self._listens or self._listens.wait()) and not self._stop.wait(pause):
            started = time.monotonic()
            try:
                self._watch(where)
                pause = 0.0
            except Exception as error:
                # Out of watches, a root that went meanwhile, or a name that is not UTF-8.
                self._faults.report("watch", where, f"no file events, so only the sweep: {error}")
                lasted = time.monotonic() - started > _LONGEST_PAUSE
                pause = 0.02 if lasted else min(max(pause * 2, 0.02), _LONGEST_PAUSE)
            finally:
                self._watching.set()

    def _identities(self) -> dict[str, int]:
        identities = {}
        for root in self._roots:
            with suppress(OSError):
                identities[root] = os.stat(root).st_ino
        return identities

    def _watch(self, where: str) -> None:
        """Returns when the watches need setting up again."""
        self._renew = False
        roots = self._identities()
        notify, recursive = _open(list(roots))
        with ExitStack() as watching:
            watching.callback(notify.close)
            self._faults.clear("watch", where)
            if self._watching.is_set():
                self._pass_on([None])
            self._watching.set()
            while not self._renew and (not self._listens or self._listens.is_set()):
                flowing = time.monotonic() < self._flowing_until
                step = FLOWING_STEP_MS if flowing else QUIET_STEP_MS
                changes = notify.watch(0, step, _CHECK_ROOTS_MS, self._stop)
                if self._stop.is_set():
                    return
                paths = {path for _, path in changes} if isinstance(changes, set) else set()
                if wanted := list(filter(self._matter, paths)):
                    self._pass_on(wanted)
                    self._flowing_until = time.monotonic() + FLOWING_FOR
                if not paths.isdisjoint(roots) or self._identities() != roots:
                    return
                if not recursive and any(_is_new_level(path, roots) for path in paths):
                    return


@cache
def _do_events_come() -> bool:
    """On macOS a watch can fail to start in silence, as in a sandbox, and closing it never returns.

    So a process first tries one on a folder of its own. If that is deaf it is left open, even when
    the interpreter exits, and no other is opened.
    """
    with tempfile.TemporaryDirectory(prefix="inboxd-watch-") as folder:
        notify = RustNotify([folder], False, False, 0, True, False)
        open(f"{folder}/probe", "x").close()
        if is_heard := isinstance(notify.watch(0, 1, _PROOF_WITHIN_MS, None), set):
            notify.close()
        else:
            import ctypes

            ctypes.pythonapi.Py_IncRef(ctypes.py_object(notify))
    return is_heard


def _open(roots: list[str]) -> tuple[RustNotify, bool]:
    if sys.platform == "darwin" and not _do_events_come():
        raise FileError("this process gets none, as in a sandbox")
    try:
        return RustNotify(roots, False, False, 0, True, False), True
    except PermissionError:
        # A recursive watch ends at the first unreadable folder, so name the others one by one.
        folders = list(roots)
        for root in roots:
            with suppress(FileError):
                for team in visible_names(root):
                    folders += (f"{root}/{team}", inboxes_folder(f"{root}/{team}"))
        readable = [path for path in folders if os.path.isdir(path) and os.access(path, os.R_OK)]
        return RustNotify(readable, False, False, 0, False, True), False


def _is_new_level(path: str, roots: dict[str, int]) -> bool:
    return os.path.dirname(path) in roots or os.path.basename(path) == INBOXES


def probe(root: str) -> str | None:
    """Make a hidden file for a moment, and return the cause if its event does not come."""
    heard, faults = threading.Event(), Faults(Notices())
    watcher = Watcher([root], bool, heard, faults)
    watcher.start()
    try:
        for cause in faults.causes("watch").values():
            return cause
        with tempfile.NamedTemporaryFile(prefix=".inboxd-probe-", dir=root):
            return None if heard.wait(_PATIENCE) else "a test write gave no file event"
    except OSError:
        return None  # a root that we cannot write to cannot be tested
    finally:
        watcher.stop()
