"""Lasting faults: each is announced once when it has lasted, and once more when it clears."""

import threading
import time
from dataclasses import dataclass

from inboxd.mailbox.stillness import SETTLED_BY
from inboxd.values.notices import FaultCleared, FaultRaised, Notices


@dataclass
class _Fault:
    cause: str
    announce_at: float
    announced: bool = False

    @property
    def has_lasted(self) -> bool:
        return self.announce_at <= time.monotonic()


class Faults:
    """For any thread."""

    def __init__(self, notices: Notices, *, quiet: bool = False) -> None:
        """`quiet` is for commands that report the faults themselves."""
        self.notices = notices
        self._quiet = quiet
        self._faults: dict[tuple[str, str], _Fault] = {}
        self._lock = threading.Lock()

    def report(self, kind: str, file: str, cause: object, *, at_once: bool = False) -> None:
        # The announcement waits, since a file in mid-write or left by `touch` may yet settle.
        announce_at = time.monotonic() + (0 if at_once else SETTLED_BY)
        with self._lock:
            fault = self._faults.setdefault((kind, file), _Fault("", announce_at))
            fault.cause, fault.announce_at = str(cause), min(fault.announce_at, announce_at)
        self.announce_lasting()

    def update(self, kind: str, file: str, cause: str | None, *, at_once: bool = False) -> None:
        if cause:
            self.report(kind, file, cause, at_once=at_once)
        else:
            self.clear(kind, file)

    def clear(self, kind: str, file: str) -> None:
        fault = self._faults.get((kind, file))
        if fault:
            with self._lock:
                cleared = self._faults.pop((kind, file), None)
            if cleared and cleared.announced:
                self.notices.publish(FaultCleared(kind, file))

    def announce_lasting(self) -> None:
        with self._lock:
            for (kind, file), fault in self._faults.items():
                if fault.has_lasted and not fault.announced and not self._quiet:
                    fault.announced = True
                    self.notices.publish(FaultRaised(kind, file, fault.cause))

    def __bool__(self) -> bool:
        return bool(self._faults)

    def causes(self, *kinds: str) -> dict[str, str]:
        """The current faults of these kinds, by file."""
        with self._lock:
            return {
                file: fault.cause for (kind, file), fault in self._faults.items() if kind in kinds
            }

    def lasting(self, *kinds: str) -> dict[str, str]:
        """Like `causes`, without the faults that may be no more than a write in progress."""
        with self._lock:
            faults = self._faults.items()
            return {file: f.cause for (kind, file), f in faults if kind in kinds and f.has_lasted}

    def may_pass(self, kind: str) -> bool:
        """Whether some fault of this kind is too new to be more than a write in progress."""
        return len(self.causes(kind)) > len(self.lasting(kind))

    def give_up_on(self, kind: str) -> None:
        """The faults of this kind have been waited for, and count as lasting from now on."""
        for file, cause in self.causes(kind).items():
            self.report(kind, file, cause, at_once=True)

    def unreadable(self) -> list[str]:
        """Why some of the mail in scope cannot be read."""
        return list(self.lasting("inbox", "folder", "roster").values())

    def unflagged(self) -> list[str]:
        """Why some consumed mail is not marked read."""
        causes = self.causes("flags").values()
        return [f"{cause}; the next consumer will set the flag" for cause in causes]
