"""One real agent in a tmux of its own, with a scratch HOME and a clean environment."""

import json
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import psutil

import inboxd
from lab.agents.model import Model
from lab.agents.releases import Release, files_for, node_folder
from lab.sandbox import BIN, isolate, wait_for

_HOMES = "/srv"  # not under /tmp, which the agents' sandboxes leave writable
_MARK = "qzq"  # on no agent's screen by itself


def enter_namespaces() -> None:
    """With an empty folder for the homes, and none of the caller's own places."""
    isolate()
    for name in [name for name in os.environ if name.startswith(("INBOXD_", "XDG_", "CLAUDE_"))]:
        del os.environ[name]
    os.environ["HOME"] = _HOMES
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", _HOMES], check=True)


def comes_true(condition: Callable[[], object], seconds: float) -> bool:
    try:
        return bool(wait_for(condition, seconds, every=0.2))
    except AssertionError:
        return False


class Rig:
    """The agent is the member of its own name in the team `demo`. Under `init` it names itself."""

    is_in_a_project = False  # it is started as usual, after `inboxd init`

    def __init__(self, release: Release, beside: "Rig | None" = None) -> None:
        assert os.getpid() == 1, "call enter_namespaces() first"
        if self.is_in_a_project and release.name in ("gemini", "qwen"):
            release = release._replace(mail_tools=release.mail_tools.replace("-mail", "-team"))
        self.release, self.model = release, Model(release)
        self._is_set_up = False
        # Grok takes no text with a prompt or a refusal, so its model is first told to end its turn.
        self.extra_requests = int(release.name == "grok")
        self.inboxd = ["inboxd"]
        self._address = f"{release.name}@demo"
        self.home = beside.home if beside else Path(tempfile.mkdtemp(dir=_HOMES))
        self.project = self.home / f"{release.name}-project"
        self.where: Any = {
            "roots": self.home / ".agent-cli/teams",
            "state_dir": self.home / "state",
        }
        settings = release.settings(self.model.url, str(self.project))
        variables = {k: v for each in settings if not each.file for k, v in each.keys.items()}
        self.env: dict[str, str] = variables | {
            "HOME": str(self.home),
            "PATH": f"{BIN}:{release.bin}:{node_folder(release)}:/usr/bin:/bin:/usr/sbin",
            "INBOXD_STATE_DIR": str(self.home / "state"),
            "TMUX_TMPDIR": str(self.project),
            "LANG": "C.UTF-8",
            "SHELL": "/bin/bash",
            "TERM": "xterm-256color",
        }
        keys = [f"{name}={value}" for name, value in variables.items()]  # Copilot's shell has none
        nested = shlex.join(["env", *keys, release.name, *release.headless, "STRANGER WORK 4"])
        scripts = {
            "work": 'touch working $2; sleep "$1"; touch done',
            "nest": f"{nested} </dev/null",
        }
        for name, body in scripts.items():
            self.write(self.project / name, f"#!/bin/sh\n{body}\n").chmod(0o755)
        for name, content in files_for(settings).items():
            self.write(self.home / name, content)
        self.run("git", "init", "--quiet")
        if not beside:
            inboxd.create_team("demo", "peer", **self.where)
        if not self.is_in_a_project:
            inboxd.join_team(self.address, **self.where)

    @property
    def address(self) -> str:
        """In a project, that of the session that runs, or else of the last that did."""
        if self.is_in_a_project:
            self._address = next(iter(self.members()), self._address)
        return self._address

    def members(self) -> list[str]:
        """Those that are running sessions of this agent."""
        rows = inboxd.status(**self.where).inboxes
        return [f"{row.member}@demo" for row in rows if row.agent == self.release.name]

    def init(self, *options: str) -> None:
        line = *self.inboxd, "init", "demo", "--as", "peer", "--agent", self.release.name, *options
        assert (ran := self.run(*line)).returncode == 0, ran.stderr
        self._is_set_up = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.tmux("kill-server")  # ours alone: its socket is in the scratch project

    @staticmethod
    def write(path: Path, content: object) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def run(self, *argv: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            argv, env=self.env, cwd=self.project, stdin=subprocess.DEVNULL, capture_output=True,
            text=True, timeout=120,
        )  # fmt: skip

    def spawn(self, *argv: str) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            argv, env=self.env, cwd=self.project, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )  # fmt: skip

    def tmux(self, *arguments: str) -> str:
        return self.run("tmux", "-u", "-f", os.devnull, *arguments).stdout

    def launch_line(self, *options: str) -> list[str]:
        if self.is_in_a_project:
            if not self._is_set_up:
                self.init(*options)
            return [self.release.name]
        return [*self.inboxd, "launch", self.release.name, "--as", self.address, *options, "--"]

    def open(self, *argv: str, until_ready: bool = True, must_join: bool = True) -> None:
        line = f"{shlex.join([*argv, *self.release.flags])}; echo ENDED $?; exec sleep 9999"
        self.tmux("new-session", "-d", "-s", "agent", "-x", "140", "-y", "45", "sleep 9999")
        self.tmux("respawn-pane", "-k", "-c", str(self.project), line)
        if until_ready:
            ready = self.release.ready
            comes_true(lambda: ready in self.screen() or "ENDED" in self.screen(), 90)
            assert ready in self.screen() and "ENDED" not in self.screen(), self.screen()
            self._wait_until_it_takes_keys()
            assert not (self.is_in_a_project and must_join) or comes_true(self.members, 120), (
                "it did not join"
            )

    def _wait_until_it_takes_keys(self) -> None:
        """Each agent draws its prompt before that, so type a mark until it shows, and erase it."""

        def shows_the_mark_after(key: str, is_shown: bool) -> bool:
            self.keys("Enter" if "Resume anyway" in self.screen() else key)  # Copilot, after a kill
            return comes_true(lambda: (_MARK in self.screen()) == is_shown, 2)

        assert comes_true(lambda: shows_the_mark_after(_MARK, True), 60), "it takes no keys"
        assert comes_true(lambda: shows_the_mark_after("C-u", False), 20), "it keeps our mark"

    def reopen(self, *argv: str) -> None:
        """With a conversation that it resumes, whose screen has no sign of being ready."""
        self.open(*argv, until_ready=False)
        assert comes_true(self.members, 90), "it did not join"
        self._wait_until_it_takes_keys()

    def close(self) -> None:
        """As when its window is closed."""
        agents = psutil.Process(int(self.tmux("display", "-p", "#{pane_pid}"))).children()
        self.tmux("respawn-pane", "-k", "sleep 9999")
        assert comes_true(lambda: not self.members() and not self._listens(), 30), "it stayed"
        psutil.wait_procs(agents, timeout=5)  # pi ends a moment after its MCP server
        if self.is_in_a_project:  # Codex will not resume a thread that it is still closing
            time.sleep(3)

    def _listens(self) -> bool:
        rows = inboxd.status(**self.where).subscriptions
        return any(each.running and self._address in each.inboxes for each in rows)

    def screen(self) -> str:
        return "\n".join(filter(str.strip, self.tmux("capture-pane", "-p").splitlines()))

    def keys(self, *keys: str) -> None:
        self.tmux("send-keys", *keys)

    def prompt(self, line: str) -> None:
        before, end = self.screen(), "".join(line.split())[-12:]
        if self.release.name == "qwen" and "How is Qwen doing" in before:
            self.keys("0")  # it would take a digit of the line for a rating
        self.keys("-l", line)
        comes_true(lambda: (now := self.screen()) != before and end in "".join(now.split()), 15)
        time.sleep(0.7)  # an Enter that comes sooner is taken for part of a paste
        self.keys("Enter")

    def send(self, text: str, **options: Any) -> inboxd.Event:
        return inboxd.send(self.address, text, sender="peer", **options, **self.where)[0]

    def heard(self, words: str, seconds: float = 30, times: int = 1) -> bool:
        return comes_true(lambda: len(self.model.hearings(words)) >= times, seconds)

    def unread(self) -> int:
        return (
            inboxd.show_team("demo", **self.where).unread.get(self.address.partition("@")[0]) or 0
        )

    def row(self) -> inboxd.InboxStatus:
        return inboxd.status(self.address, **self.where).inboxes[0]

    def state(self) -> str:
        try:
            return self.row().state
        except inboxd.NotFoundError:  # the session took another name between two of our looks
            return "renamed"

    def escape(self) -> None:
        time.sleep(1)
        for _ in range(2 if self.release.name in ("opencode", "copilot") else 1):
            self.keys("C-c" if self.release.name == "grok" else "Escape")
            time.sleep(0.4)

    def launcher(self) -> int:
        (running,) = inboxd.status(self.address, **self.where).subscriptions
        assert running.pid, "the launcher has gone"
        return running.pid

    def settle(self) -> None:
        assert comes_true(lambda: not self.unread(), 40), "mail stayed unread"
        assert comes_true(lambda: self.state() == "idle", 40), f"it stayed {self.state()}"
        time.sleep(1)

    def start_work(self, line: str, *answers: str) -> None:
        """Returns once the shell command that `line` leads to is running."""
        (working := self.project / "working").unlink(missing_ok=True)
        self.prompt(line)
        for key in answers:
            assert comes_true(lambda: "Yes" in self.screen(), 20), "no dialog"
            self.keys(key)
        assert comes_true(working.exists, 120), self.screen()
