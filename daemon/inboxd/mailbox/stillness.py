"""How long a file has stayed as it is, by what this process saw and on the monotonic clock.

Timestamps cannot tell: a mounted file system's clock may be far from ours, and ours may be set.
So they count only for a file that has never been seen to change, and then only shorten the wait.
"""

import os
import time
from typing import NamedTuple

Stamp = tuple[int, int, int, int]

# A file that changed this lately may be in mid-write. It is also the coarsest tick of any file
# system's clock, within which a second change leaves the timestamps as they are.
SETTLE = 2.0
SETTLED_BY = SETTLE + 0.5  # how long to wait for a file that is in mid-write
_LONG_AGO, _GLANCE = 30.0, 0.25
_MOST_FILES = 100_000


class Stillness(NamedTuple):
    seconds: float
    seen_to_change: bool


_first_seen: dict[str, tuple[Stamp, float, bool]] = {}


def stamp_of(status: os.stat_result) -> Stamp:
    # ctime, because a writer can put mtime back.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def observe(path: str, status: os.stat_result) -> Stillness:
    now, stamp, earlier = time.monotonic(), stamp_of(status), _first_seen.get(path)
    if earlier and earlier[0] == stamp:
        return Stillness(now - earlier[1], earlier[2])
    if len(_first_seen) >= _MOST_FILES:
        _first_seen.clear()
    _first_seen[path] = stamp, now, bool(earlier)
    return Stillness(0, bool(earlier))


def may_be_in_mid_write(path: str, status: os.stat_result) -> bool:
    seconds, seen_to_change = observe(path, status)
    looks_old = not seen_to_change and time.time() - status.st_mtime > _LONG_AGO
    return seconds < (_GLANCE if looks_old else SETTLE)


def settled_stamp(path: str, status: os.stat_result) -> Stamp | None:
    """A stamp that any later change will alter, or None if a change could share its tick."""
    seconds, seen_to_change = observe(path, status)
    looks_old = not seen_to_change and time.time() - status.st_ctime > SETTLE
    return stamp_of(status) if looks_old or seconds > SETTLE else None
