"""Lasting faults: each is logged once when it has lasted, and once more when it clears."""

import threading
import time
from dataclasses import dataclass

from inboxd.engine import log
from inboxd.mailbox.files import SETTLED_BY


@dataclass
class _Fault:
    cause: str
    log_at: float
    logged: bool = False


class Faults:
    def __init__(self, *, quiet: bool = False) -> None:
        """`quiet` is for commands that report the faults themselves."""
        self._quiet = quiet
        self._faults: dict[tuple[str, str], _Fault] = {}
        self._lock = threading.Lock()

    def report(self, kind: str, file: str, cause: object, *, at_once: bool = False) -> None:
        # By then a file in mid-write or left by `touch` has settled.
        log_at = time.monotonic() + (0 if at_once else SETTLED_BY)
        with self._lock:
            fault = self._faults.setdefault((kind, file), _Fault("", log_at))
            fault.cause, fault.log_at = str(cause), min(fault.log_at, log_at)
        self.log_lasting()

    def clear(self, kind: str, file: str) -> None:
        fault = self._faults.get((kind, file))
        if fault:
            with self._lock:
                cleared = self._faults.pop((kind, file), None)
            if cleared and cleared.logged:
                log.info("fault_cleared", kind=kind, file=file)

    def log_lasting(self, *, final: bool = False) -> None:
        with self._lock:
            for (kind, file), fault in self._faults.items():
                lasting = final or fault.log_at <= time.monotonic()
                if lasting and not fault.logged and not self._quiet:
                    fault.logged = True
                    log.error("fault", kind=kind, file=file, cause=fault.cause)

    def causes(self, *kinds: str) -> dict[str, str]:
        """The current faults of these kinds, by file."""
        with self._lock:
            return {
                file: fault.cause for (kind, file), fault in self._faults.items() if kind in kinds
            }
