"""A team that keeps talking, for the dashboard's demo and picture.

Its workers are real hooks. They are only described as coding agents, so the demo needs none.
"""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import inboxd
from lab.sandbox import Sandbox

_CONFIG = """
[[hook]]
name = "backend"
inboxes = ["backend@shop"]
command = ["sh", "-c", 'read -r task; sleep 4; echo "Done, and the tests pass: $task"']
input = "text"
reply = true
mark_read = true

[[hook]]
name = "frontend"
inboxes = ["frontend@shop"]
command = ["sh", "-c", 'read -r task; sleep 1; echo "Ready for review: $task"']
input = "text"
reply = true
mark_read = true

[[hook]]
name = "deployer"  # fails, to show a dead delivery
inboxes = ["deployer@shop"]
command = ["sh", "-c", 'echo "staging does not answer" >&2; exit 1']
mark_read = true
attempts = 2
backoff = 0.2
"""
_TASKS = {
    "backend": ["add an index on users.email", "rate-limit the login", "fix the tax rounding"],
    "frontend": ["restyle the basket", "add a dark theme", "show errors by their fields"],
}
_AGENTS = {
    "backend": {"agent": "claude", "folder": "~/shop", "branch": "main"},
    "frontend": {"agent": "gemini", "folder": "~/shop-ui", "branch": "basket"},
    "reviewer": {"agent": "codex", "folder": "~/shop", "branch": "main", "state": "idle"},
    "migrator": {
        "agent": "claude", "folder": "~/shop-db", "branch": "schema", "reason": "dialog",
        "detail": "it waits for lead to answer its request",
    },
}  # fmt: skip


def _talk(stop: threading.Event) -> None:
    chance = random.Random(1)
    inboxd.send("deployer@shop", "deploy to staging", sender="lead", task=True)
    payload = {"toolName": "bash", "toolInput": "npm run migrate -- --force"}
    inboxd.send(
        "lead@shop", "The schema has changed", sender="migrator", type="permission_request",
        payload=payload,
    )  # fmt: skip
    while not stop.is_set():
        member = chance.choice(["backend", "frontend", "frontend"])
        inboxd.send(f"{member}@shop", chance.choice(_TASKS[member]), sender="lead", task=True)
        if answers := inboxd.read("lead@shop", peek=True, kind="plain")[:-1]:
            inboxd.ack(*answers)
        stop.wait(chance.uniform(0.5, 4))


@contextmanager
def lively_team(box: Sandbox) -> Iterator[None]:
    inboxd.create_team("shop", "lead", ["backend", "frontend", "deployer", "migrator", "reviewer"])
    inboxd.create_team("old-blog", "lead", ["writer", "editor"])
    box.config.write_text(_CONFIG)
    box.start("run", "--config", box.config)
    (talker := threading.Thread(target=_talk, args=[stop := threading.Event()])).start()
    try:
        with inboxd.Reporter("demo") as reporter:
            for member, facts in _AGENTS.items():
                reporter.describe(f"{member}@shop", **facts)
            yield
    finally:
        stop.set()
        talker.join()
