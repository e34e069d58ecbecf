"""A real `inboxd launch`, whose agent only waits while the test makes its hook calls."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import inboxd
from inboxd.agents.launch import hook
from lab.sandbox import INBOXD, wait_for, whole_lines
from support import PROJECT, script

RECEIPT = re.compile(r"End of inboxd delivery \w+\.")
_PROGRAM = """
import json, os, sys, time
if sys.argv[1:] == ["--version"]:
    sys.exit(print(os.environ.get("VERSION", "")))
if sys.argv[-1] == "app-server":  # Codex's, as it answers `hooks/list`
    command = json.loads(sys.argv[2].split('"command"=')[1].split("}")[0])
    names = [word.split("=")[0] for word in sys.argv if word.startswith("hooks.")]
    hooks = [{"key": name, "command": command, "currentHash": "sha256:1"} for name in names
             if "--disable=hooks" not in sys.argv]
    hooks.append({"key": "theirs", "command": "other", "currentHash": "sha256:2"})
    for request in map(json.loads, sys.stdin):
        answer = {"id": request.get("id"), "result": {"data": [{"hooks": hooks}]}}
        print(json.dumps(answer), flush=True)
    sys.exit()
with open("started", "a") as file:
    facts = {"argv": sys.argv[1:], "env": dict(os.environ), "pid": os.getpid()}
    print(json.dumps(facts), file=file)
launcher = os.getppid()
while not os.path.exists("exit") and os.getppid() == launcher:
    time.sleep(0.02)
sys.exit(int(os.environ.get("STATUS", 0)))
"""
_MONITOR = """
import anyio, sys
from inboxd.agents.calls import monitor
anyio.run(monitor, sys.argv[1], print)
"""


def install(box, name):
    (source := box.home / "agent.py").write_text(_PROGRAM)
    program = script(box, f"bin/{name}", f'exec {sys.executable} {source} "$@"')
    box.env["PATH"] = f"{program.parent}:{box.env['PATH']}"


def recording(name):
    (path,) = (PROJECT / "tests/recorded/hooks").glob(f"{name}-*.jsonl")
    return [json.loads(line) for line in whole_lines(path)]


def recorded_call(name, event):
    calls = (step["call"] for step in recording(name) if "call" in step)
    return next(call for call in calls if call["hook_event_name"] == event)


def explanation(event):
    return inboxd.why(event).deliveries[0].explanation


def give_receipt(agent, text):
    """Claude Code's two rows: our text as an attachment, and an answer that descends from it."""
    attachment = {"type": "hook_additional_context", "content": [text]}
    agent.write_row(
        {"type": "attachment", "uuid": "a", "parentUuid": None, "attachment": attachment}
    )
    agent.write_row(
        {"type": "assistant", "uuid": "b", "parentUuid": "a", "message": {"model": "m"}}
    )


class Launched:
    def __init__(self, box, name, *options, env=None, via=()):
        install(box, name)
        for leftover in ("started", "exit"):
            (box.home / leftover).unlink(missing_ok=True)
        self.box, self.name, self.transcript = box, name, box.home / "transcript"
        self.process = box.spawn(
            *via, INBOXD, "launch", name, "--as", "worker@demo", *options, env=env
        )
        wait_for(lambda: whole_lines(box.home / "started") or self.process.popen.poll() is not None)
        assert whole_lines(box.home / "started"), self.process.stderr.read_text()
        started = json.loads(whole_lines(box.home / "started")[0])
        self.argv, self.env, self.pid = started["argv"], started["env"], started["pid"]
        # With `via`, the launcher may see other mounts than we do.
        state = Path(f"/proc/{self.process.pid}/root{box.state}") if via else box.state
        folders = [*state.glob("launch/*"), *Path(os.environ.get("TMPDIR", "/-")).glob("inb*")]
        (self.folder,) = folders
        self.hook = [sys.executable, "-I", "-S", hook.__file__, str(self.folder / "socket")]

    def call(self, given, via=(), **changes):
        """What the hook prints, parsed. A string stands for the recorded call of that event."""
        given = recorded_call(self.name, given) if isinstance(given, str) else given
        result = subprocess.run(
            [*via, *self.hook], env=self.env, capture_output=True, text=True, check=True,
            input=json.dumps(given | {"transcript_path": str(self.transcript)} | changes),
        )  # fmt: skip
        assert result.stderr == ""
        return json.loads(result.stdout or "{}")

    def text(self, given, **changes):
        answer = self.call(given, **changes)
        return answer.get("reason") or answer.get("hookSpecificOutput", {}).get("additionalContext")

    def write_row(self, row):
        with self.transcript.open("a") as file:
            print(json.dumps(row), file=file)

    def monitor(self):
        """It prints each wake."""
        return self.box.python(_MONITOR, self.hook[-1])

    def messaging_socket(self):
        """Qwen Code's, which its hooks are told of."""
        server = socket.socket(socket.AF_UNIX)
        server.bind(path := str(self.box.home / "qwen"))
        server.listen()
        server.settimeout(40)
        self.env |= {"QWEN_CODE_MESSAGING_SOCKET": path, "QWEN_CODE_MESSAGING_TOKEN": "token"}
        return server

    def staged(self, text="hello", **options):
        event = inboxd.send("worker@demo", text, sender="lead", **options)[0]
        wait_for(lambda: "it waits to be handed" in explanation(event))
        return event

    def end(self):
        (self.box.home / "exit").touch()
        return self.process.popen.wait(60)
