"""What the tests of `inboxd init` share: a repository, stand-ins for the agents, and a runner."""

import json
import subprocess
import sys
import tomllib

import pytest

from lab.sandbox import INBOXD
from support import need, script

# It answers `hooks/list` as Codex 0.177.3 does, which trusts a hook by its place and its hash.
CODEX = """
import json, os, subprocess, sys, tomllib, zlib
home = os.environ.get("CODEX_HOME") or os.path.expanduser("~/.codex")

def load(path, parse):
    return parse(open(path, encoding="utf-8-sig").read()) if os.path.exists(path) else {}

def listed(folder):
    config = load(f"{home}/config.toml", tomllib.loads)
    asking = ["git", "rev-parse", "--path-format=absolute", "--git-common-dir"]
    main = os.path.dirname(subprocess.run(asking, cwd=folder, capture_output=True).stdout.decode())
    main = main if main and os.path.exists(f"{main}/.git") else folder
    is_on = config.get("features", {}).get("hooks", True)
    for path in (f"{home}/hooks.json", f"{main}/.codex/hooks.json") * is_on:
        for event, groups in load(path, json.loads).get("hooks", {}).items():
            for m, group in enumerate(groups):
                for n, hook in enumerate(group["hooks"]):
                    key, digest = f"{path}:{event}:{m}:{n}", str(zlib.crc32(repr(hook).encode()))
                    state = config.get("hooks", {}).get("state", {}).get(key, {})
                    status = "trusted" if state.get("trusted_hash") == digest else "untrusted"
                    facts = {"key": key, "currentHash": digest, "trustStatus": status}
                    yield hook | facts | {"enabled": state.get("enabled", True)}

for request in map(json.loads, sys.stdin):
    data = [{"hooks": [*listed(each)]} for each in request.get("params", {}).get("cwds", [])]
    print(json.dumps({"id": request.get("id"), "result": {"data": data}}), flush=True)
"""
LINT = {"hooks": [{"type": "command", "command": "lint"}]}
DOTTED = 'mcp_servers.docs.command = "docs"\n# Stay safe\nsandbox_mode = "read-only"\n'


@pytest.fixture
def shop(box):
    """A repository, and stand-ins for five of the agents."""
    need("git")
    (box.home / "codex.py").write_text(CODEX)
    script(box, "bin/codex", f"exec {sys.executable} -I -S {box.home}/codex.py")
    for name in ("claude", "gemini", "opencode", "qwen"):
        script(box, f"bin/{name}", "")
    box.env["PATH"] = f"{box.home}/bin:{box.env['PATH']}"
    return repository(box.home / "shop")


def repository(folder):
    folder.mkdir(parents=True)
    git(folder, "init", "--quiet", "--initial-branch", "main")
    git(folder, "commit", "--allow-empty", "--message", "Begin")
    return folder


def git(folder, *arguments):
    identity = "-c", "user.name=Ada", "-c", "user.email=ada@example.invalid"
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True)


@pytest.fixture
def run(box, shop, monkeypatch):
    def run(*arguments, at=shop, code=0, env=None, program=(INBOXD,)):
        result = subprocess.run(
            [*program, *arguments], cwd=at, env=box.env | {"LOGNAME": "ada"} | (env or {}),
            stdin=subprocess.DEVNULL, capture_output=True, text=True,
        )  # fmt: skip
        said = result.stdout + result.stderr
        assert (result.returncode, "Traceback" in said) == (code, False), said
        return said

    monkeypatch.setenv("PATH", box.env["PATH"])  # so that `inboxd.doctor()` finds the stand-ins
    return run


def files(box):
    """All but our own mail and records."""
    ours = ".agent-cli", "state", ".config/inboxd"
    found = {str(path.relative_to(box.home)): path for path in box.home.rglob("*")}
    return {
        name: path.is_file() and (path.read_bytes(), path.stat().st_mode)
        for name, path in found.items()
        if not name.startswith(ours) and name != ".config" and not name.endswith(".git/index")
    }


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def keys_of(path):
    text = path.read_text("utf-8-sig")
    return tomllib.loads(text) if path.suffix == ".toml" else json.loads(text)


def ties(box):
    listed = keys_of(box.home / ".config/inboxd/projects.json")["projects"]
    return {each["folder"].removeprefix(f"{box.home}/"): each for each in listed}


def codex_hooks(box, folder, env=None):
    request = json.dumps({"id": 1, "params": {"cwds": [str(folder)]}})
    said = subprocess.check_output(["codex"], input=request, env=box.env | (env or {}), text=True)
    return json.loads(said)["result"]["data"][0]["hooks"]


def codex_runs(box, folder, env=None):
    """Whose hooks Codex would run in this folder: `ours`, or the command of one of the user's."""
    return {
        "ours" if "hook.py" in each["command"] else each["command"]
        for each in codex_hooks(box, folder, env)
        if each["enabled"] and each["trustStatus"] == "trusted"
    }


def add_trusted_hook(box, folder):
    """As a user does, in hooks.json and then in Codex's dialog."""
    hooks = keys_of(path := folder / ".codex/hooks.json")
    hooks["hooks"]["Stop"].append(LINT)
    put(path, hooks)
    (lint,) = (each for each in codex_hooks(box, folder) if each["command"] == "lint")
    with (box.home / ".codex/config.toml").open("a") as config:
        config.write(f'\n[hooks.state."{lint["key"]}"]\ntrusted_hash = "{lint["currentHash"]}"\n')
