"""How an Origin reaches a command, and how the command's sends are made known to its runner.

A command gets a path in the state folder, as INBOXD_RECEIPT. Any send of ours makes an empty file
there, which is the receipt. A program that outlives one message cannot be given new variables, so
its Origin is in a file beside that.
"""

import os
from contextlib import suppress

from inboxd.runtime import disk
from inboxd.values.errors import FileError
from inboxd.values.event import MOST_HOPS, Event
from inboxd.values.lineage import HANDLING, RECEIPT, Origin

_FOLDER = "sent"
_ORIGIN = ".origin"
_KEPT_FOR = 86400.0


def new_receipt(state_dir: str) -> str:
    return f"{state_dir}/{_FOLDER}/{os.urandom(12).hex()}"


def variables_for(origin: Origin, receipt: str) -> dict[str, str]:
    hops = str(origin.hops)
    return {"INBOXD_THREAD": origin.thread, "INBOXD_HOPS": hops, "INBOXD_RECEIPT": receipt}


def leave_origin(receipt: str, origin: Origin | None) -> None:
    path = f"{receipt}{_ORIGIN}"
    if not origin:
        disk.remove(path)
        return
    with suppress(FileError):  # mail then lacks its thread, which is no reason to hold it up
        disk.save_private(path, f"{origin.hops} {origin.thread}".encode(), is_synced=False)


def collect(receipt: str) -> bool:
    """Whether the command sent anything."""
    try:
        os.unlink(receipt)
    except OSError:
        return False
    return True


def _receipt() -> str:
    return RECEIPT.get() or os.environ.get("INBOXD_RECEIPT", "")


def current_origin() -> Origin | None:
    """The origin of the handler that this code runs in, be it a callback or a command."""
    if origin := HANDLING.get():
        return origin
    thread, hops = os.environ.get("INBOXD_THREAD"), os.environ.get("INBOXD_HOPS", "")
    if not thread and (receipt := _receipt()):
        with suppress(OSError, UnicodeError), open(receipt + _ORIGIN, encoding="utf-8") as file:
            hops, _, thread = file.read().partition(" ")
    if not thread:
        return None
    return Origin(thread, min(int(hops[:10]), MOST_HOPS) if hops.isdecimal() else 0)


def is_in_an_agents_shell() -> bool:
    """A hook's command is given a thread with its receipt, and a launched agent is not."""
    return bool(_receipt()) and not os.environ.get("INBOXD_THREAD")


def carry_on_from(answer: Event) -> None:
    """An agent's next send follows from the answer to its `ask`, or a loop of asks has no hops."""
    if is_in_an_agents_shell() and not HANDLING.get():
        origin = Origin.of([answer])
        origin.hops = max(origin.hops, (current_origin() or origin).hops)
        leave_origin(_receipt(), origin)


def note_sent() -> None:
    if origin := HANDLING.get():
        origin.has_sent = True
    elif receipt := _receipt():
        with suppress(OSError):  # the folder may be out of reach, as from a container
            os.makedirs(os.path.dirname(receipt), 0o700, exist_ok=True)
            os.close(os.open(receipt, os.O_CREAT | os.O_EXCL, 0o600))


def remove_uncollected(state_dir: str) -> None:
    """Remove old receipts, left by a runner that died or a job that outlived its command."""
    disk.remove_older(f"{state_dir}/{_FOLDER}", _KEPT_FOR)
