"""What becomes of a long-running command when its terminal is closed."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

import inboxd
from lab.machines import Server
from lab.sandbox import INBOXD, wait_for
from support import hook_table, send

# The terminal sends SIGHUP only to a process that it controls.
START = """
import fcntl, os, signal, sys, termios
way, *argv = sys.argv[1:]
signal.signal(signal.SIGHUP, signal.SIG_IGN if way == "ignored" else signal.SIG_DFL)
if way != "unsignalled":
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.execv(argv[0], argv)
"""
ONLY_PRINT = {
    "top": "top",
    "watch": "watch",
    "read": "read worker@demo --wait 600",
    "ask": "ask worker@demo hello --as lead --timeout 600",
}
WORK = {
    "worker": "watch worker@demo --mark-read --exec true",
    "run": "run",
}


class Window:
    def __init__(self, box, command, way, output=None):
        self._ours, theirs = pty.openpty()
        os.set_blocking(self._ours, False)
        self.process = subprocess.Popen(
            [sys.executable, "-c", START, way, INBOXD, *command], stdin=theirs,
            stdout=output or theirs, stderr=output or theirs, env=box.env | {"TERM": "xterm"},
            start_new_session=True,
        )  # fmt: skip
        os.close(theirs)
        self._shown = b""

    def shows(self, words):
        with suppress(BlockingIOError):
            self._shown += os.read(self._ours, 1 << 16)
        return words.encode() in self._shown

    def close(self):
        os.close(self._ours)


@pytest.fixture
def window(box, demo):
    box.config.write_text(hook_table(command=["true"], mark_read=True))
    box.env["INBOXD_CONFIG"] = str(box.config)

    def start(command, way, output=None):
        opened = Window(box, command.split() if isinstance(command, str) else command, way, output)
        stack.callback(opened.process.wait)
        stack.callback(opened.process.kill)
        return opened

    with ExitStack() as stack:
        yield start


def still_works(box):
    for count in (1, 2):
        send()
        wait_for(lambda count=count: box.flags() == [True] * count)


@pytest.mark.parametrize("way", ["signalled", "unsignalled", "ignored"])
@pytest.mark.parametrize("verb", ONLY_PRINT)
def test_a_command_that_only_prints_ends(box, window, verb, way):
    opened = window(ONLY_PRINT[verb], way)
    signs = {"top": lambda: opened.shows("worker"), "watch": lambda: opened.shows("ready")}
    wait_for((signs | {"ask": box.entries, "read": lambda: inboxd.status().subscriptions})[verb])
    opened.close()
    assert opened.process.wait(40) == (0 if verb == "watch" else -signal.SIGHUP)


@pytest.mark.parametrize("way", ["signalled", "unsignalled"])
@pytest.mark.parametrize("verb", WORK)
def test_a_worker_stops_cleanly(window, verb, way):
    opened = window(WORK[verb], way)
    wait_for(lambda: opened.shows("ready"))
    opened.close()
    assert opened.process.wait(40) == 0


def test_a_running_handler_may_finish_though_the_hangup_comes_twice(box, window):
    handler = "touch begun; until [ -e go ]; do sleep 0.02; done"
    log = box.home / "log"
    with log.open("w") as output:
        opened = window(["watch", "worker@demo", "--mark-read", "--exec", handler], "", output)
    send()
    wait_for((box.home / "begun").exists)
    opened.close()
    wait_for(lambda: "stopping" in log.read_text())
    opened.process.send_signal(signal.SIGHUP)
    (box.home / "go").touch()
    assert (opened.process.wait(40), box.flags()) == (0, [True])


@pytest.mark.parametrize("way", ["signalled", "unsignalled"])
def test_the_bridge_stops_cleanly(box, nats_server, window, way):
    opened = window(f"bridge lead@demo --url {Server(box).start().url}", way)
    wait_for(lambda: opened.shows("bridge_ready"))
    opened.close()
    assert opened.process.wait(40) == 0


@pytest.mark.parametrize("verb", WORK)
@pytest.mark.parametrize("way", ["ignored", "unsignalled"], ids=["nohup", "disown"])
def test_a_worker_that_was_detached_on_purpose_goes_on(box, window, verb, way):
    with (log := box.home / "log").open("w") as output:
        opened = window(WORK[verb], way, output)
    wait_for(lambda: "ready" in log.read_text())
    opened.close()
    still_works(box)
    assert (opened.process.poll(), "stopping" in log.read_text()) == (None, False)


def test_run_tells_its_terminals_hangup_from_a_reload(box, window):
    with (log := box.home / "log").open("w") as output:
        opened = window("run", "signalled", output)
    wait_for(lambda: "ready" in log.read_text())
    opened.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "reloaded" in log.read_text())
    opened.close()
    assert opened.process.wait(40) == 0
