"""How each agent is started to speak the Agent Client Protocol, and what mends it if it cannot."""

import json
import os
import shutil
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from inboxd.agents.clients.base import SERVER_NAME
from inboxd.agents.headless import opencode

# The server that `init` sets up would make a second member of the same conversation.
_CODEX_JOINS_NO_PROJECT = json.dumps(
    {"mcp_servers": {SERVER_NAME: {"command": "true", "enabled": False}}}
)
_ADAPTERS = "@agentclientprotocol"


class Program(NamedTuple):
    name: str
    argv: Sequence[str]
    package: str | None = None  # on npm
    login: str = "log in to it in a terminal"
    asking_mode: str | None = None
    variables: Mapping[str, str] = {}
    agent_variable: str | None = None  # tells an adapter where the agent itself is
    # For one with no `asking_mode`. It is given the agent's command, environment and folder.
    asking_variables: Callable[[str, Mapping[str, str], str], Awaitable[dict[str, str]]] | None = (
        None
    )

    def missing(self, env: Mapping[str, str], cwd: str) -> str | None:
        if not os.path.isdir(cwd):
            return f"the folder {cwd} does not exist"
        if shutil.which(command := self.argv[0], path=env.get("PATH")):
            return None
        if "/" in command:
            return f"{command} does not exist, or is not executable"
        mend = f"npm install -g {self.package}" if self.package else "install it"
        return f"{command!r} is not on the PATH; to mend that: {mend}"

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """An adapter brings its own copy of the agent, but the user's is the one they expect."""
        installed = self.agent_variable and shutil.which(self.name, path=env.get("PATH"))
        agent = {self.agent_variable: installed} if self.agent_variable and installed else {}
        return {**self.variables, **agent, **env}


_KNOWN = (
    Program(
        "claude", ["claude-agent-acp"], f"{_ADAPTERS}/claude-agent-acp", "claude auth login",
        "default", agent_variable="CLAUDE_CODE_EXECUTABLE",
    ),
    Program(
        "codex", ["codex-acp"], f"{_ADAPTERS}/codex-acp", "codex login", "workspace-write",
        {"CODEX_CONFIG": _CODEX_JOINS_NO_PROJECT}, "CODEX_PATH",
    ),
    Program(
        "gemini", ["gemini", "--acp"], "@google/gemini-cli", "run gemini, then /auth", "default",
    ),
    Program(
        "opencode", ["opencode", "acp"], "opencode-ai", "opencode auth login",
        asking_variables=opencode.variables_for_asking,
    ),
    # Qwen would otherwise begin its first turn before it has the mail tools.
    Program(
        "qwen", ["qwen", "--acp"], "@qwen-code/qwen-code", "run qwen, then /auth", "default",
        {"QWEN_CODE_LEGACY_MCP_BLOCKING": "1"},
    ),
)  # fmt: skip


def program_of(argv: Sequence[str]) -> Program:
    """A known agent that is given as its command, such as `opencode acp`, must ask as well."""
    name = os.path.basename(argv[0])
    for known in _KNOWN:
        if list(argv) == [known.name]:
            return known
        if [name, *argv[1:2]] == known.argv and name == known.name:
            return known._replace(argv=argv)
    return Program(name, argv)
