"""What a project costs: each hook, a session's memory, and `inboxd send`."""

import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from lab.bench.measure import Row, mebibytes, ms
from lab.sandbox import INBOXD, scratch
from lab.sessions import Session, install_claude


def _medians(*runs: Callable[[], object]) -> list[float]:
    times: dict[Callable[[], object], list[float]] = {run: [] for run in runs}
    for _ in range(61):
        for run in random.sample(runs, len(runs)):  # a process warms the caches for the next
            started = time.monotonic()
            run()
            times[run].append(time.monotonic() - started)
    return [median(each) for each in times.values()]


def projects() -> Iterator[Row]:
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    with scratch() as plain, scratch() as box:
        install_claude(box)
        (folder := box.home / "shop").mkdir()
        run([INBOXD, "init", "--as", "ada", "--agent", "claude"], env=box.env, cwd=folder)
        plain.run("team", "create", "shop", "--leader", "ada")
        with Session(box, folder, "one") as session:
            assert session.address and session.prompt() and session.use("list_members")
            call = b'{"hook_event_name": "PreToolUse", "tool_name": "Bash"}'
            hook, bare = _medians(
                partial(run, session.hook, shell=True, env=session.env, input=call),
                partial(run, [sys.executable, "-c", "pass"]),
            )
            pid = session.agent.pid
            memory = sum(
                map(
                    mebibytes,
                    map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()),
                )
            )
        inside, outside = _medians(
            partial(run, [INBOXD, "send", "ada", "hello"], env=box.env, cwd=folder),
            partial(run, [INBOXD, "send", "ada@shop", "hello", "--as", "ada"], env=plain.env),
        )
    yield Row(
        "a hook with no mail", ms(hook), f"`python -c pass` {ms(bare)}",
        f"{hook / bare:.2f}x (1.2x)", hook <= 1.2 * bare,
    )  # fmt: skip
    yield Row("a session's processes of ours", f"{memory:.0f} MiB", "", "120 MiB", memory <= 120)
    yield Row(
        "`inboxd send` in a project", ms(inside), f"with no project {ms(outside)}",
        f"{inside / outside:.2f}x (1.1x)", inside <= 1.1 * outside,
    )  # fmt: skip
