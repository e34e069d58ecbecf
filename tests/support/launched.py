"""A real `inboxd launch`, whose agent only runs our MCP server while the test makes its hook calls.

As a real one does, the agent ends that server as it exits, by closing the server's input.
"""

import json
import os
import re
import select
import socket
import subprocess
import sys
from pathlib import Path

import inboxd
from inboxd.agents.launch import hook
from inboxd.journal import seat_notes
from lab.sandbox import INBOXD, wait_for, whole_lines
from support import PROJECT, is_running, script

RECEIPT = re.compile(r"End of inboxd delivery \w+\.")
_PROGRAM = """
import json, os, subprocess, sys, time, tomllib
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

def command_of(servers):
    (server,) = servers.values()
    return [server["command"], *server["args"]]

env, name = os.environ, os.environ["STANDS_IN_FOR"]
if name == "claude":
    plugin = next(word for word in sys.argv if word.startswith("--plugin-dir=")).partition("=")[2]
    command = command_of(json.load(open(f"{plugin}/.mcp.json"))["mcpServers"])
elif name == "codex":
    flag = next(word for word in sys.argv if word.startswith("mcp_servers."))
    command = command_of(tomllib.loads(flag)["mcp_servers"])
elif name == "gemini":
    command = [env["GEMINI_CLI_INBOXD_SHELL"], env["GEMINI_CLI_INBOXD_LAUNCH"] + "/mcp"]
elif name == "opencode":
    config = json.loads(env["OPENCODE_CONFIG_CONTENT"])
    plugin = (config.get("plugins") or config["plugin"])[-1].removeprefix("file://")
    settings = open(plugin.removesuffix("/index.js") + "/settings.js").read()
    command = json.loads(settings.removeprefix("export default"))["server"]["command"]
else:
    command = command_of(json.load(open(env["QWEN_CODE_SYSTEM_DEFAULTS_PATH"]))["mcpServers"])
run = ["cat"] if "NO_SERVER" in env else command
server = subprocess.Popen(run, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
with open("started", "a") as file:
    facts = {"argv": sys.argv[1:], "env": dict(env), "pid": os.getpid(), "server": command}
    print(json.dumps(facts | {"host": server.pid}), file=file)
while not os.path.exists("exit"):
    time.sleep(0.02)
server.communicate()
sys.exit(int(os.environ.get("STATUS", 0)))
"""
_MONITOR = """
import socket, sys
(host := socket.socket(socket.AF_UNIX)).connect(sys.argv[1])
host.sendall(b'1\\0\\0{"hook_event_name": "Monitor"}\\0')
while wakes := host.recv(65536):
    print(*filter(None, wakes.decode().split("\\0")), sep="\\n", end="\\n" * (len(wakes) > 1))
"""


def install(box, name):
    (source := box.home / "agent.py").write_text(_PROGRAM)
    if not (node := box.home / "node").exists():  # so that its arguments are read as an agent's
        node.symlink_to(os.path.realpath(sys.executable))
    program = script(box, f"bin/{name}", f'STANDS_IN_FOR={name} exec {node} -I -S {source} "$@"')
    box.env["PATH"] = f"{program.parent}:{box.env['PATH']}"


def recording(name):
    (path,) = (PROJECT / "tests/recorded/hooks").glob(f"{name}-*.jsonl")
    return [json.loads(line) for line in whole_lines(path)]


def recorded_call(name, event):
    calls = (step["call"] for step in recording(name) if "call" in step)
    return next(call for call in calls if call["hook_event_name"] == event)


def explanation(event):
    return inboxd.why(event).deliveries[0].explanation


def give_proof(agent, text):
    """Claude Code's two rows: our text as an attachment, and an answer that descends from it."""
    attachment = {"type": "hook_additional_context", "content": [text]}
    agent.write_row(
        {"type": "attachment", "uuid": "a", "parentUuid": None, "attachment": attachment}
    )
    agent.write_row(
        {"type": "assistant", "uuid": "b", "parentUuid": "a", "message": {"model": "m"}}
    )


class Launched:
    def __init__(self, box, name, *options, env=None, via=(), can_be_woken=False):
        install(box, name)
        for leftover in ("started", "exit"):
            (box.home / leftover).unlink(missing_ok=True)
        self.box, self.name, self.transcript = box, name, box.home / "transcript"
        if can_be_woken:  # Claude Code tells its MCP server of its messaging socket
            self._messaging = self._listen_at(box.home / f"claude-{len(box.processes)}")
            told = {"SOCKET": self._messaging.getsockname(), "TOKEN": "token"}
            env = {f"CLAUDE_CODE_MESSAGING_{k}": v for k, v in told.items()} | (env or {})
        self.process = box.spawn(
            *via, INBOXD, "launch", name, "--as", "worker@demo", *options, env=env
        )
        wait_for(lambda: whole_lines(box.home / "started") or self.process.popen.poll() is not None)
        assert whole_lines(box.home / "started"), self.process.stderr.read_text()
        started = json.loads(whole_lines(box.home / "started")[0])
        self.argv, self.env, self.pid = started["argv"], started["env"], started["pid"]
        # With `via`, the agent may see other mounts than we do.
        inside = Path(f"/proc/{self.process.pid}/root{box.state}")
        given = (env or {}).get("INBOXD_STATE_DIR", box.state)
        self.state = state = inside if via else Path(given)
        folders = [
            *state.glob("launch/*-*"),
            *Path(os.environ.get("TMPDIR", "/-")).glob("inb*-*-*"),
        ]
        self.folder = max(folders, key=os.path.getmtime)
        self.server, self.host = started["server"], started["host"]
        self.socket = self.folder / str(self.pid) / "socket"
        # A real agent is its hook's parent. Here a variable says which process that would be.
        self.env["AGENT_PID"] = str(self.pid)
        self.hook = [sys.executable, "-I", "-S", hook.__file__, str(self.folder), "AGENT_PID"]
        if "NO_SERVER" not in self.env:
            wait_for(lambda: self._has_a_host() or not is_running(self.host))
            assert is_running(self.host), self.process.stderr.read_text()

    def _has_a_host(self):
        note = seat_notes.of(self.state / "sessions" / str(self.pid))
        return note and note.host_pid == self.host and not (self.folder / "starting").exists()

    def call(self, given, via=(), **changes):
        """What the hook prints, parsed. A string stands for the recorded call of that event."""
        given = recorded_call(self.name, given) if isinstance(given, str) else given
        result = subprocess.run(
            [*via, *self.hook], env=self.env, capture_output=True, text=True, check=True,
            input=json.dumps(given | {"transcript_path": str(self.transcript)} | changes),
        )  # fmt: skip
        assert result.stderr == ""
        return json.loads(result.stdout or "{}")

    def run_as_a_hook(self, command, env, given):
        """What a command from the agent's settings prints. It finds its session by its parent."""
        (link := self.folder / str(os.getpid())).unlink(missing_ok=True)
        link.symlink_to(str(self.pid))
        return subprocess.check_output(["sh", "-c", command], env=env, input=given)

    def text(self, given, **changes):
        answer = self.call(given, **changes)
        return answer.get("reason") or answer.get("hookSpecificOutput", {}).get("additionalContext")

    def write_row(self, row):
        with self.transcript.open("a") as file:
            print(json.dumps(row), file=file)

    def monitor(self):
        """As OpenCode's plugin has. It prints each wake."""
        return self.box.python(_MONITOR, self.socket)

    @staticmethod
    def _listen_at(path):
        server = socket.socket(socket.AF_UNIX)
        server.bind(str(path))
        server.listen()
        server.settimeout(40)
        return server

    def next_wake(self):
        """The two lines that Claude Code is sent."""
        with self._messaging.accept()[0] as connection, connection.makefile() as frames:
            return [json.loads(line) for line in frames]

    @property
    def has_a_wake(self):
        return bool(select.select([self._messaging], [], [], 0)[0])

    def messaging_socket(self):
        """Qwen Code's, which its hooks are told of."""
        server = self._listen_at(path := str(self.box.home / "qwen"))
        self.env |= {"QWEN_CODE_MESSAGING_SOCKET": path, "QWEN_CODE_MESSAGING_TOKEN": "token"}
        return server

    def staged(self, text="hello", **options):
        event = inboxd.send("worker@demo", text, sender="lead", **options)[0]
        wait_for(lambda: "it waits to be handed" in explanation(event))
        return event

    def next_mail(self, given):
        """Repeats that call until it brings mail. An earlier one may bring the primer alone."""
        return wait_for(lambda: "<teammate_message" in (text := self.text(given) or "") and text)

    def end(self):
        (self.box.home / "exit").touch()
        return self.process.popen.wait(60)
