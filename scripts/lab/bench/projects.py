"""What a project costs: each hook, a session's memory, and `inboxd send`."""

import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import inboxd
from inboxd.agents.names import Holder, Names
from inboxd.journal import seat_notes
from lab.bench.measure import Row, cpu_seconds, mebibytes, ms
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


def _cost_of_a_start(ended: int) -> float:
    """The CPU seconds of a session's host, in a team where so many have ended with mail unread."""
    with scratch() as box:
        install_claude(box)
        (folder := box.home / "shop").mkdir()
        init = [INBOXD, "init", "--as", "ada", "--agent", "claude"]
        subprocess.run(init, check=True, stdout=subprocess.DEVNULL, env=box.env, cwd=folder)
        names = Names(str(box.state), "shop")
        for number in map(str, range(ended)):
            name = names.own_name("claude", number, str(folder))
            names.note(name, Holder("claude", number, str(folder), is_role=False))
            inboxd.join_team(f"{name}@shop")
            inboxd.send(f"{name}@shop", "Are you there?", sender="ada")
        with Session(box, folder, "new") as session:
            assert session.address
            note = seat_notes.of(session.socket.parent)
            assert note
            before, spent = -1.0, 0.0
            while spent > before + 0.05:  # until it has tidied up, and is at rest
                time.sleep(2)
                before, spent = spent, cpu_seconds(note.host_pid)
            return spent


def starts() -> Iterator[Row]:
    new, old = _cost_of_a_start(0), _cost_of_a_start(300)
    yield Row(
        "a session's start, after 300 have ended", f"{ms(old)} of CPU",
        f"in a new team {ms(new)}", f"{old / new:.1f}x (2x)", old <= 2 * new,
    )  # fmt: skip
