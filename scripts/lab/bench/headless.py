"""A member with no terminal: the time to its prompt, and its cost once it has exited."""

import json
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import inboxd
from lab.bench.measure import Row, idle_shares, ms, read_line, talking
from lab.sandbox import INBOXD, scratch, wait_for, whole_lines

_AGENT = shlex.join([sys.executable, str(Path(__file__).parents[1] / "acp_agent.py")])


def agent() -> Iterator[Row]:
    with scratch() as box:
        inboxd.create_team("demo", "lead", ["worker", "hooked"])
        ours = box.start("watch", "worker@demo", "--agent", _AGENT, "--idle-exit", "3")
        to_hook, to_prompt = [], []
        hooking = "watch", "hooked@demo", "--mark-read", "--exec", "echo"
        with talking(INBOXD, *hooking, stderr=subprocess.DEVNULL) as hook:
            for number in range(1, 63):
                started = time.monotonic()
                inboxd.send("hooked@demo", "hello", sender="lead")
                read_line(hook)
                to_hook.append(time.monotonic() - started)
                time.sleep(0.2)
                started = time.monotonic()
                inboxd.send("worker@demo", "hello", sender="lead")
                time.sleep(0.2)
                ours.logged("delivered", number)
                to_prompt.append(json.loads(whole_lines(box.home / "prompts")[-1])["at"] - started)
        took, baseline = median(to_prompt[1:]), median(to_hook[1:])  # the first starts the agent
        yield Row(
            "`inboxd.send()` to a running agent's prompt", ms(took), f"to a hook {ms(baseline)}",
            f"{took / baseline:.1f}x (2x)", took <= 2 * baseline,
        )  # fmt: skip
        ours.logged("agent_stopped")
        tasks = Path(f"/proc/{ours.pid}/task")
        wait_for(lambda: not any(each.read_text() for each in tasks.glob("*/children")))
        plain = box.start(*hooking)
        share, usual = idle_shares(ours.pid, plain.pid)
    yield Row(
        "idle, once the agent has exited", f"{share:.2%} of a core, no process",
        f"a hook {usual:.2%}", f"{share / usual:.1f}x (1.2x)", share <= 1.2 * usual,
    )  # fmt: skip
