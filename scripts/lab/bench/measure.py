"""What the parts of the benchmark share: rows, mail to write, and processes to listen to."""

import json
import os
import select
import statistics
import subprocess
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from inboxd.mailbox.lock import locked
from inboxd.values.times import format_timestamp


class Row(NamedTuple):
    what: str
    ours: str
    baseline: str = ""
    target: str = ""
    met: bool | None = None


def ms(seconds: float) -> str:
    return f"{seconds * 1000:.{0 if seconds >= 0.1 else 1}f} ms"


def median_and_p99(samples: Sequence[float]) -> str:
    p99 = statistics.quantiles(samples, n=100, method="inclusive")[98]
    return f"{ms(statistics.median(samples))} (p99 {ms(p99)})"


def entries(count: int, read: bool = False) -> list[dict[str, object]]:
    """About 500 bytes each, so that 10,000 make 5 MB."""
    now = format_timestamp(time.time())
    text = "The quick brown fox. " * 17
    return [
        {"from": "lead", "text": text, "timestamp": now, "msg_id": str(uuid.uuid4()), "read": read}
        for _ in range(count)
    ]


def append(path: Path, count: int = 1, **keys: object) -> float:
    """Add mail as an outside writer would, and return the moment at which it became visible."""
    tail = json.dumps([keys | each for each in entries(count)], indent=2).encode()[1:]
    with locked(str(path)):
        head = path.read_bytes().rstrip()[:-1].rstrip()
        temp = path.with_suffix(".tmp")
        with temp.open("wb") as file:
            file.write(head + (b"" if head == b"[" else b",") + tail)
            file.flush()
            os.fsync(file.fileno())
        with path.open("rb"):  # so that freeing the old file is not part of the rename
            moment = time.monotonic()
            temp.rename(path)
            time.sleep(0.002)
    return moment


def cpu_seconds(pid: int) -> float:
    """From the process's own clock, since /proc counts only hundredths of a second."""
    return time.clock_gettime((~pid << 3) | 2)  # what clock_getcpuclockid gives on Linux


def idle_shares(*pids: int) -> list[float]:
    time.sleep(15)  # until the files are old enough to be left alone
    before = list(map(cpu_seconds, pids))
    time.sleep(30)
    return [(cpu_seconds(pid) - earlier) / 30 for pid, earlier in zip(pids, before, strict=True)]


def mebibytes(pid: int) -> float:
    return (
        int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    )


def read_line(descriptor: int, timeout: float = 120) -> bytes:
    line = b""
    while not line.endswith(b"\n"):
        if not select.select([descriptor], [], [], timeout)[0] or not (
            byte := os.read(descriptor, 1)
        ):
            raise RuntimeError("a process of the benchmark stopped answering")
        line += byte
    return line


@contextmanager
def talking(*argv: object, stderr: int | None = None) -> Iterator[int]:
    """Run a program, and yield its standard output."""
    with subprocess.Popen(
        list(map(str, argv)), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr
    ) as process:
        assert process.stdout
        try:
            yield process.stdout.fileno()
        finally:
            process.kill()
