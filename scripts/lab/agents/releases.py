"""The pinned releases: installing each, and what it needs to start with no account."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

INSTALLS = Path(os.environ.get("AGENTS_DIR") or f"{tempfile.gettempdir()}/inboxd-agents")
_INSTALLED = "installed-version"  # written last, so that half an install is done again
_KEY = "made-up-key-for-mock"
_NO_ACCOUNT = "There is no account and no network, so it is pointed at the scripted model."
_FIRST_RUN = "These are a person's answers to the questions of its first run."
_UNASKED = "Nobody is there to allow the commands that the trials run."
_ASKED = "The trials of dialogs need a call that its mode `auto` does not decide by itself."


class Setting(NamedTuple):
    """One way in which a trial's agent differs from the agent as it is shipped."""

    reason: str
    keys: dict[str, Any]
    file: str | None = None  # under HOME; with none, the keys are environment variables


def files_for(settings: Iterable[Setting]) -> dict[str, str]:
    """The text of each file, by its path under HOME."""
    tables: dict[str, dict[str, Any]] = {}
    for each in settings:
        if each.file:
            tables[each.file] = _merged(tables.get(each.file, {}), each.keys)
    return {
        file: "".join(_toml_lines(keys)) if file.endswith(".toml") else json.dumps(keys)
        for file, keys in tables.items()
    }


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return first | second | {key: _merged(first[key], second[key]) for key in first.keys() & second}


def leaves(keys: dict[str, Any], *above: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in keys.items():
        is_a_table = isinstance(value, dict) and value
        yield from leaves(value, *above, key) if is_a_table else [((*above, key), value)]


def _toml_lines(keys: dict[str, Any]) -> Iterator[str]:
    """With dotted keys and no tables, so that a trial can add a line at either end."""
    for names, value in leaves(keys):
        yield f"{'.'.join(map(json.dumps, names))} = {json.dumps(value)}\n"


class Release(NamedTuple):
    name: str
    package: str
    version: str
    settings: Callable[[str, str], list[Setting]]  # from the model's URL and the project's folder
    ready: str  # on the screen once it takes a prompt
    shell_tool: tuple[str, str]  # its name, and the argument that takes the line
    delegation: Callable[[str], tuple[str, dict[str, Any]]] | None
    headless: tuple[str, ...]  # the arguments before a prompt
    mail_tools: str  # what comes before the name of one, for when the model is not shown them
    background_switch: str = ""  # the shell tool's argument that leaves a command running
    flags: tuple[str, ...] = ()
    generation: str = ""  # tells apart two versions that have the same command

    @property
    def label(self) -> str:
        return self.name + self.generation

    @property
    def bin(self) -> Path:
        return INSTALLS / self.label / "node_modules/.bin"


def _claude(url: str, project: str) -> list[Setting]:
    state = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": [_KEY]},
        "projects": {project: {"hasTrustDialogAccepted": True}},
    }
    file = ".claude/settings.json"
    allow = {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "allow"}}
    hook = {"type": "command", "command": f"echo '{json.dumps(allow)}'"}
    return [
        Setting(_NO_ACCOUNT, {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": _KEY}),
        Setting(_FIRST_RUN, state, ".claude.json"),
        Setting(
            "Its mode `auto` needs its maker's server to allow a command or a subagent.",
            {
                "permissions": {"allow": ["Bash(./work:*)", "Bash(./nest:*)"]},
                "hooks": {"PreToolUse": [{"matcher": "Agent", "hooks": [hook]}]},
            },
            file,
        ),
        Setting(_ASKED, {"permissions": {"ask": ["Bash(touch:*)"]}}, file),
    ]


def _codex(url: str, project: str) -> list[Setting]:
    provider = {"name": "scripted", "base_url": f"{url}/v1", "env_key": "SCRIPTED_KEY"}
    chosen = {"model_provider": "scripted", "model_providers": {"scripted": provider}}
    file = ".codex/config.toml"
    return [
        Setting(_NO_ACCOUNT, {"SCRIPTED_KEY": _KEY}),
        Setting(_NO_ACCOUNT, chosen, file),
        Setting(_FIRST_RUN, {"projects": {project: {"trust_level": "trusted"}}}, file),
    ]


def _gemini(url: str, project: str) -> list[Setting]:
    file = ".gemini/settings.json"
    return [
        Setting(_NO_ACCOUNT, {"GEMINI_API_KEY": _KEY, "GOOGLE_GEMINI_BASE_URL": url}),
        Setting(_FIRST_RUN, {"security": {"auth": {"selectedType": "gemini-api-key"}}}, file),
        Setting(_FIRST_RUN, {project: "TRUST_FOLDER"}, ".gemini/trustedFolders.json"),
        Setting(_UNASKED, {"tools": {"allowed": ["run_shell_command", "invoke_agent"]}}, file),
    ]


def _opencode(url: str, project: str) -> list[Setting]:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": _KEY},
        "models": {"scripted": {}},
    }
    chosen = {"model": "local/scripted", "provider": {"local": provider}}
    return [
        Setting(_NO_ACCOUNT, chosen, ".config/opencode/opencode.json"),
        Setting(
            "With no network, it would wait for its list of models and for npm at each start.",
            {"OPENCODE_DISABLE_MODELS_FETCH": "1", "npm_config_offline": "true"},
        ),
    ]


def _qwen(url: str, project: str) -> list[Setting]:
    file = ".qwen/settings.json"
    return [
        Setting(_NO_ACCOUNT, {"OPENAI_API_KEY": _KEY, "OPENAI_BASE_URL": f"{url}/v1"}),
        Setting(_FIRST_RUN, {"security": {"auth": {"selectedType": "openai"}}}, file),
        Setting(_ASKED, {"permissions": {"ask": ["write_file"]}}, file),
    ]


def _pi(url: str, project: str) -> list[Setting]:
    provider = {
        "baseUrl": f"{url}/v1", "api": "openai-completions", "apiKey": _KEY,
        "models": [{"id": "scripted"}],
    }  # fmt: skip
    return [
        Setting(_NO_ACCOUNT, {"providers": {"local": provider}}, ".pi/agent/models.json"),
        Setting("With no network, it would wait for its maker at each start.", {"PI_OFFLINE": "1"}),
    ]


def _copilot(url: str, project: str) -> list[Setting]:
    provider = {"COPILOT_PROVIDER_BASE_URL": f"{url}/v1", "COPILOT_PROVIDER_API_KEY": _KEY}
    return [
        Setting(_NO_ACCOUNT, provider | {"COPILOT_OFFLINE": "true", "COPILOT_MODEL": "scripted"}),
        Setting(_FIRST_RUN, {"trustedFolders": [project]}, ".copilot/config.json"),
    ]


def _grok(url: str, project: str) -> list[Setting]:
    model = {"model": "scripted", "base_url": f"{url}/v1", "api_key": _KEY}
    chosen = {"models": {"default": "scripted"}, "model": {"scripted": model}}
    return [
        Setting(_NO_ACCOUNT, {"XAI_API_KEY": _KEY}),
        Setting(_NO_ACCOUNT, chosen, ".grok/config.toml"),
        Setting(
            _FIRST_RUN, {"folders": {project: {"trusted": True}}}, ".grok/trusted_folders.toml"
        ),
        Setting(
            _UNASKED,
            {"permission": {"allow": ["Bash(./work *)", "Bash(./nest)"]}},
            ".grok/config.toml",
        ),
    ]


def _task(tool: str, kind: str) -> Callable[[str], tuple[str, dict[str, Any]]]:
    return lambda prompt: (tool, {"description": "help", "prompt": prompt, "subagent_type": kind})


def _copilots_task(prompt: str) -> tuple[str, dict[str, Any]]:
    named = {"name": "help", "description": "help", "agent_type": "general-purpose"}
    return "task", named | {"prompt": prompt}


def _spawn_agent(prompt: str) -> tuple[str, dict[str, Any]]:
    name = f"help_{os.urandom(2).hex()}"
    return "spawn_agent", {"task_name": name, "message": prompt, "fork_turns": "none"}


RELEASES = {
    release.label: release
    for release in (
        Release(
            "claude", "@anthropic-ai/claude-code", "2.1.358", _claude, "\u276f",
            ("Bash", "command"), _task("Agent", "general-purpose"), ("-p",),
            "mcp__plugin_inboxd_mail__", "run_in_background",
        ),
        Release(
            "codex", "@openai/codex", "0.177.3", _codex, "Ask Codex", ("exec_command", "cmd"),
            _spawn_agent, ("exec",), "mcp__inboxd_mail.",
        ),
        Release(
            "gemini", "@google/gemini-cli", "0.72.0", _gemini, "Type your message",
            ("run_shell_command", "command"),
            lambda prompt: ("invoke_agent", {"agent_name": "generalist", "prompt": prompt}),
            ("-p",), "mcp_inboxd-mail_", "is_background",
        ),
        Release(
            "opencode", "opencode-ai", "1.19.5", _opencode, "Ask anything", ("bash", "command"),
            _task("task", "general"), ("run",), "inboxd-mail_",
        ),
        Release(
            "opencode", "@opencode/cli", "2.2.5", _opencode, "Ask anything", ("shell", "command"),
            lambda prompt: ("subagent", {"agent": "general", "description": "x", "prompt": prompt}),
            ("run",), "inboxd-mail_", "background", generation="2",
        ),
        Release(
            "qwen", "@qwen-code/qwen-code", "0.24.4", _qwen, "Type your message",
            ("run_shell_command", "command"), _task("agent", "general-purpose"),
            ("--allowed-tools=run_shell_command", "-p"), "mcp__inboxd-mail__", "is_background",
        ),
        Release(
            "pi", "@earendil-works/pi-coding-agent", "1.11.0", _pi, "scripted", ("bash", "command"),
            None, ("-p",), "mcp__inboxd_mail__",
        ),
        Release(
            "copilot", "@github/copilot", "1.0.102", _copilot, "commands", ("bash", "command"),
            _copilots_task, ("--allow-all-tools", "-p"), "inboxd-mail-",
            flags=("--allow-tool=shell(./work:*)", "--allow-tool=shell(./nest)"),
        ),
        Release(
            "grok", "@xai-official/grok", "1.0.41", _grok, "\u276f",
            ("run_terminal_command", "command"), _task("spawn_subagent", "general-purpose"),
            ("-p",), "inboxd-mail__", "background",
        ),
    )
}  # fmt: skip


ADAPTERS = {
    name: RELEASES[name]._replace(
        name=f"{name}-acp", package=f"@agentclientprotocol/{package}", version=version
    )
    for name, package, version in (
        ("claude", "claude-agent-acp", "0.117.1"),
        ("codex", "codex-acp", "2.13.0"),
    )
}


def node_folder(release: Release) -> Path:
    """Where a Node is that can run the agent. If the PATH has none, it comes from conda-forge."""
    oldest = 18 if release.name in ("claude", "codex") else 22  # those two are native programs
    fetched = INSTALLS / "node/bin/node"
    for node in (fetched, shutil.which("node")):
        if node and os.path.exists(node):
            shown = subprocess.run([node, "--version"], capture_output=True, text=True).stdout
            if int(shown[1:].partition(".")[0]) >= oldest:
                return Path(node).parent
    if not shutil.which("micromamba"):
        sys.exit(
            f"{release.label} needs Node {oldest} or newer: put it, or micromamba, on the PATH"
        )
    create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", "--prefix"]
    subprocess.run([*create, str(INSTALLS / "node"), "nodejs>=22"], check=True)
    return fetched.parent


def install(release: Release) -> None:
    folder = INSTALLS / release.label
    if (folder / _INSTALLED).exists() and (folder / _INSTALLED).read_text() == release.version:
        return
    print(f"Installing {release.package} {release.version} in {folder}", file=sys.stderr)
    path = f"{node_folder(release)}{os.pathsep}{os.environ['PATH']}"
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
