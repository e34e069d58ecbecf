"""A session in a project with no real agent: a shell stands in, and the caller runs its hooks.

The tests and the benchmark use it. scripts/check-agents runs the real ones.
"""

import json
import os
import signal
import subprocess
from itertools import count
from typing import Any

import inboxd
from inboxd.journal import seat_notes
from lab.sandbox import Sandbox, wait_for

# While the file $CRASH exists, the agent outlives its server, and then starts another.
_AGENT = """
while "$@"; [ -e "$CRASH" ]; do
    while [ -e "$CRASH" ]; do sleep 0.05; done
done
"""


def install_claude(box: Sandbox) -> None:
    """A `claude` that does nothing, so that `init` finds one on the PATH."""
    (program := box.home / "bin/claude").parent.mkdir(exist_ok=True)
    program.write_text("#!/bin/sh\n")
    program.chmod(0o755)
    box.env["PATH"] = f"{program.parent}:{box.env['PATH']}"


class Session:
    """It runs the server and the hook that `inboxd init` has given to Claude Code."""

    def __init__(
        self, box: Sandbox, folder: object, session: str, *, title: str | None = None,
        env: dict[str, str] | None = None,
    ) -> None:  # fmt: skip
        plugin = box.home / ".claude/skills/inboxd"
        server = json.loads((plugin / ".mcp.json").read_text())["mcpServers"]["mail"]
        hooks = json.loads((plugin / "hooks/hooks.json").read_text())["hooks"]
        self.hook: str = hooks["Stop"][0]["hooks"][0]["command"]
        self.env = box.env | {"CLAUDE_CODE_SESSION_ATTENDED": "1"} | (env or {})
        self.session, self.title, self._ids = session, title, count()
        self.agent = subprocess.Popen(
            ["sh", "-c", _AGENT, "sh", server["command"], *server["args"]], cwd=str(folder),
            env=self.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
            start_new_session=True,
        )  # fmt: skip
        self.env["CLAUDE_PID"] = str(self.agent.pid)
        self.socket = box.state / f"sessions/{self.agent.pid}/socket"
        self.call("SessionStart")
        info = {"name": "lab", "version": "1"}
        self._request("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=info)
        self._write(method="notifications/initialized")

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        if self.agent.returncode is None:
            self.agent.communicate(timeout=60)

    def kill(self) -> None:
        os.killpg(self.agent.pid, signal.SIGKILL)

    @property
    def address(self) -> str:
        """Waits until it is a member."""
        address = wait_for(lambda: seat_notes.of(self.socket.parent)).member
        wait_for(lambda: inboxd.status(address).inboxes[0].agent)
        return address

    def call(self, event: str, **facts: object) -> Any:
        """What the hook prints, parsed."""
        given = {"hook_event_name": event, "session_id": self.session, "session_title": self.title}
        printed = subprocess.check_output(
            self.hook, shell=True, env=self.env, input=json.dumps(given | facts), text=True
        )
        return json.loads(printed or "{}")

    def prompt(self) -> str:
        """What the model is given with it."""
        answer = self.call("UserPromptSubmit", prompt="go on")
        return str(answer.get("hookSpecificOutput", {}).get("additionalContext", ""))

    def tools(self) -> list[str]:
        return [each["name"] for each in self.declared_tools()]

    def declared_tools(self) -> list[dict[str, Any]]:
        return list(self._request("tools/list")["tools"])

    def use(self, tool: str, **arguments: object) -> str:
        return str(
            self._request("tools/call", name=tool, arguments=arguments)["content"][0]["text"]
        )

    def _write(self, **message: object) -> None:
        print(json.dumps({"jsonrpc": "2.0", **message}), file=self.agent.stdin, flush=True)

    def _request(self, method: str, **params: object) -> Any:
        assert self.agent.stdout
        self._write(id=next(self._ids), method=method, params=params)
        return json.loads(self.agent.stdout.readline())["result"]
