"""The pinned releases: installing each, and what it needs to start with no account."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

INSTALLS = Path(os.environ.get("AGENTS_DIR") or f"{tempfile.gettempdir()}/inboxd-agents")
_INSTALLED = "installed-version"  # written last, so that half an install is done again
_KEY = "made-up-key-for-mock"
_NO_UPDATES = {
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "privacy": {"usageStatisticsEnabled": False},
}


class Setup(NamedTuple):
    variables: dict[str, str]
    files: dict[str, Any]  # under HOME; what is not a string is written as JSON


class Release(NamedTuple):
    name: str
    package: str
    version: str
    setup: Callable[[str, str], Setup]  # from the model's URL and the project's folder
    ready: str  # on the screen once it takes a prompt
    shell_tool: tuple[str, str]  # its name, and the argument that takes the line
    delegation: Callable[[str], tuple[str, dict[str, Any]]]
    headless: tuple[str, ...]  # the arguments before a prompt
    mail_tools: str  # what comes before the name of one, for when the model is not shown them
    flags: tuple[str, ...] = ()
    acp_command: str = ""  # of an agent that inboxd does not know by name
    generation: str = ""  # tells apart two versions that have the same command

    @property
    def label(self) -> str:
        return self.name + self.generation

    @property
    def bin(self) -> Path:
        return INSTALLS / self.label / "node_modules/.bin"


def _claude(url: str, project: str) -> Setup:
    variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": _KEY, "DISABLE_AUTOUPDATER": "1"}
    state = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": [_KEY]},
        "projects": {project: {"hasTrustDialogAccepted": True}},
    }
    settings = {"permissions": {"allow": ["Bash(./work:*)", "Bash(./nest:*)"]}}
    return Setup(
        variables | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"},
        {".claude.json": state, ".claude/settings.json": settings},
    )


def _codex(url: str, project: str) -> Setup:
    config = f"""
model = "scripted"
model_provider = "scripted"
check_for_update_on_startup = false
projects.{json.dumps(project)}.trust_level = "trusted"
model_providers.scripted = {{name = "scripted", base_url = "{url}/v1", env_key = "SCRIPTED_KEY"}}
"""
    return Setup({"SCRIPTED_KEY": _KEY}, {".codex/config.toml": config})


def _gemini(url: str, project: str) -> Setup:
    settings = {
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "model": {"name": "gemini-2.5-flash"},
        "tools": {"allowed": ["run_shell_command", "invoke_agent"]},
    }
    return Setup(
        {"GEMINI_API_KEY": _KEY, "GOOGLE_GEMINI_BASE_URL": url},
        {
            ".gemini/settings.json": _NO_UPDATES | settings,
            ".gemini/trustedFolders.json": {project: "TRUST_FOLDER"},
        },
    )


def _opencode(url: str, project: str) -> Setup:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": _KEY},
        "models": {"scripted": {}},
    }
    config = {"model": "local/scripted", "autoupdate": False, "provider": {"local": provider}}
    return Setup(
        {"OPENCODE_DISABLE_MODELS_FETCH": "1", "npm_config_offline": "true"},
        {".config/opencode/opencode.json": config},
    )


def _qwen(url: str, project: str) -> Setup:
    settings = {
        "security": {"auth": {"selectedType": "openai"}},
        "memory": {"enableManagedAutoMemory": False},
        "ui": {"enableFollowupSuggestions": False},
        "tools": {"approvalMode": "default"},
        "permissions": {"allow": ["run_shell_command", "agent"]},
    }
    return Setup(
        {"OPENAI_API_KEY": _KEY, "OPENAI_BASE_URL": f"{url}/v1", "OPENAI_MODEL": "scripted"},
        {".qwen/settings.json": _NO_UPDATES | settings},
    )


def _task(tool: str, kind: str) -> Callable[[str], tuple[str, dict[str, Any]]]:
    return lambda prompt: (tool, {"description": "help", "prompt": prompt, "subagent_type": kind})


RELEASES = {
    release.label: release
    for release in (
        Release(
            "claude", "@anthropic-ai/claude-code", "2.1.358", _claude, "\u276f",
            ("Bash", "command"), _task("Agent", "general-purpose"), ("-p",),
            "mcp__plugin_inboxd_mail__", ("--permission-mode", "default"),
        ),
        Release(
            "codex", "@openai/codex", "0.177.3", _codex, "Ask Codex", ("exec_command", "cmd"),
            lambda prompt: ("spawn_agent", {"message": prompt}), ("exec",), "mcp__inboxd_mail.",
        ),
        Release(
            "gemini", "@google/gemini-cli", "0.72.0", _gemini, "Type your message",
            ("run_shell_command", "command"),
            lambda prompt: ("invoke_agent", {"agent_name": "generalist", "prompt": prompt}),
            ("-p",), "mcp_inboxd-mail_",
        ),
        Release(
            "opencode", "opencode-ai", "1.19.5", _opencode, "Ask anything", ("bash", "command"),
            _task("task", "general"), ("run",), "inboxd-mail_",
        ),
        Release(
            "opencode", "@opencode/cli", "2.2.5", _opencode, "Ask anything", ("shell", "command"),
            _task("task", "general"), ("run",), "inboxd-mail_", generation="2",
        ),
        Release(
            "qwen", "@qwen-code/qwen-code", "0.24.4", _qwen, "Type your message",
            ("run_shell_command", "command"), _task("agent", "general-purpose"), ("-p",),
            "mcp__inboxd-mail__",
        ),
    )
}  # fmt: skip


def _copilot(url: str, project: str) -> Setup:
    provider = {"COPILOT_PROVIDER_BASE_URL": f"{url}/v1", "COPILOT_PROVIDER_API_KEY": _KEY}
    return Setup(provider | {"COPILOT_OFFLINE": "true", "COPILOT_MODEL": "scripted"}, {})


COPILOT = Release(
    "copilot", "@github/copilot", "1.0.102", _copilot, "", ("bash", "command"),
    _task("task", "general-purpose"), ("-p",), "inboxd-mail-", acp_command="copilot --acp",
)  # fmt: skip
ADAPTERS = {
    name: RELEASES[name]._replace(
        name=f"{name}-acp", package=f"@agentclientprotocol/{package}", version=version
    )
    for name, package, version in (
        ("claude", "claude-agent-acp", "0.117.1"),
        ("codex", "codex-acp", "2.13.0"),
    )
}


def node_folder() -> Path:
    """Where a Node of 22 or newer is. If the PATH has none, it comes from conda-forge."""
    fetched = INSTALLS / "node/bin/node"
    for node in (fetched, shutil.which("node")):
        if node and os.path.exists(node):
            shown = subprocess.run([node, "--version"], capture_output=True, text=True).stdout
            if int(shown[1:].partition(".")[0]) >= 22:
                return Path(node).parent
    if not shutil.which("micromamba"):
        sys.exit("The agents need Node 22 or newer: put it, or micromamba, on the PATH")
    create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", "--prefix"]
    subprocess.run([*create, str(INSTALLS / "node"), "nodejs>=22"], check=True)
    return fetched.parent


def install(release: Release) -> None:
    folder = INSTALLS / release.label
    if (folder / _INSTALLED).exists() and (folder / _INSTALLED).read_text() == release.version:
        return
    print(f"Installing {release.package} {release.version} in {folder}", file=sys.stderr)
    path = f"{node_folder()}{os.pathsep}{os.environ['PATH']}"
    fetching = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", str(folder)]
    env = os.environ | {"PATH": path, "npm_config_cache": str(INSTALLS / "cache")}
    subprocess.run([*fetching, f"{release.package}@{release.version}"], check=True, env=env)
    # Some install scripts run the agent or write to its folder, so they get no home or network.
    # Only the agent's own script runs, since Gemini's optional addons download Node's headers.
    with tempfile.TemporaryDirectory() as home:
        building = ["npm", "rebuild", release.package, "--silent", "--prefix", str(folder)]
        offline = ["unshare", "--map-root-user", "--net"]
        subprocess.run([*offline, *building], check=True, env={"PATH": path, "HOME": home})
    (folder / _INSTALLED).write_text(release.version)
