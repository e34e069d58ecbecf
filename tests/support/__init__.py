"""Mail in the shapes that other programs write, and ways to watch it arrive."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
from anyio.from_thread import start_blocking_portal

import inboxd
from inboxd.runtime import cancel
from inboxd.values.times import format_timestamp
from lab.sandbox import NODE, wait_for

PROJECT = Path(__file__).parents[2]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def need(what, found=None):
    if not (shutil.which(what) if found is None else found):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_proper_lockfile():
    need("node")
    need("`npm install` in scripts/lab/node", (NODE / "node_modules/proper-lockfile").exists())


def entry(text="hello", sender="lead", *, age=0, **keys):
    timestamp = format_timestamp(time.time() - age)
    return {"from": sender, "text": text, "timestamp": timestamp, "read": False, **keys}


def send(text="hello", to="worker@demo", sender="lead"):
    return inboxd.send(to, text if isinstance(text, str) else json.dumps(text), sender=sender)[0]


def texts(events):
    return [event["text"] if isinstance(event, dict) else event.text for event in events]


def peek(address="worker@demo", **options):
    return inboxd.read(address, peek=True, **options)


def make_old(path, seconds=60):
    os.utime(path, (time.time() - seconds,) * 2)
    return path


def claude_team(box, name="session-1a2b3c4d", outsiders=()):
    """A team as Claude Code makes it: a lead and a teammate of its own, and no inboxes yet."""

    def member(who, **keys):
        return {"agentId": f"{who}@{name}", "name": who, "joinedAt": 1, "cwd": "/", **keys}

    members = [member(who, backendType="in-process") for who in ("team-lead", "alice")]
    config = {
        "name": name,
        "leadAgentId": f"team-lead@{name}",
        "leadProcess": {"pid": 17},
        "members": members + [member(who, agentType="external") for who in outsiders],
    }
    (box.root / name).mkdir(parents=True)
    (box.root / name / "config.json").write_text(json.dumps(config, indent=2))
    return name


def recorded_team(box, program):
    """The team that a real program made. Returns its name, and a request that it wrote there."""
    recorded = json.loads((PROJECT / f"tests/recorded/{program}.json").read_text())
    (folder := box.root / recorded["config"]["name"]).mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(recorded["config"]))
    return folder.name, recorded["request"]


def script(box, name, body):
    path = box.home / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def hook_table(name="hook", inboxes=("worker@demo",), **keys):
    pairs = {"name": name, "inboxes": inboxes, **keys}.items()
    return "[[hook]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in pairs)


def state_of(pid):
    """The letter that `ps` gives: T for stopped, and none for a process that has gone."""
    shown = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return shown.stdout.strip()[:1]


def is_running(pid):
    return state_of(pid) not in ("", "Z")


def pid_in(path):
    return int(wait_for(lambda: path.exists() and path.read_text().strip()))


def waiting():
    """The number of pending and of dead deliveries."""
    rows = inboxd.status().subscriptions
    return sum(row.pending for row in rows), sum(row.dead for row in rows)


@contextmanager
def running(poller):
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(poller.running()):
        yield


class Seen(list):
    def wait(self, count):
        wait_for(lambda: len(self) >= count)
        return texts(self)

    def until(self, text):
        """Mail comes in order, so what has not come before `text` will not come."""
        wait_for(lambda: text in texts(self))
        return texts(self)


@contextmanager
def watching(address="worker@demo", handler=None, *, poller=None, **options):
    """Yields a list that gains each event as its handler starts."""
    poller, seen = poller or inboxd.Poller(), Seen()

    @poller.on_message(address, **options)
    def handle(event):
        seen.append(event)
        if handler:
            handler(event)

    with running(poller):
        yield seen


def events_only():
    """A poller whose sweep is too rare to stand in for file events."""
    Path("rare.toml").write_text("sweep = 3600")
    return inboxd.Poller(config="rare.toml")


def on_terminal(box, *args, env=None):
    """What a command shows on a terminal of 80 columns."""
    with box.terminal(*args, wait=True, env=env) as shown:
        return shown()


@contextmanager
def at_the_first_wait(action):
    """Runs `action` when a call inside first has to wait, and fails if none has to."""
    actions, before_waiting = [action], cancel.before_waiting

    def act():
        while actions:
            actions.pop()()
        before_waiting()

    with mock.patch.object(cancel, "before_waiting", act):
        yield
    assert not actions, "nothing waited"
