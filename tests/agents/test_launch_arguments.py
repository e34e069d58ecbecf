"""What a launch makes of the agent's arguments, and of the variables that it inherits."""

import json
import subprocess
from pathlib import Path

import pytest

from inboxd.agents.clients import CLIENTS
from inboxd.agents.clients.arguments import arguments_of_process
from lab.sandbox import wait_for
from support.launched import Launched, install

HEADLESS = {
    "claude": ["-p|go", "--print", "-cp|go", "go|-p", "--resume|-p|go"],
    "codex": ["exec|go", "e", "review", "-m|fast|exec", "-pstrict|exec", "--search|exec|resume"],
    "copilot": ["-p|go", "--prompt=go", "--acp"],
    "grok": ["-p|go", "--single|go", "agent|stdio", "-m|fast|agent"],
    "pi": ["-p|go", "--print", "-e|x.js|-p|go"],
    "gemini": ["-p|go", "--prompt=go", "-yp|go", "--resume|-p|go"],
    "opencode": ["run|go", "--model|a/b|run", "--print-logs|run"],
    "qwen": ["-p|go", "--prompt=go", "go", "-y|-m|fast|go"],
}
ATTENDED = {
    "claude": ["", "go", "--|-p", "--append-system-prompt|- be polite", "-nplanner", "-r|print"],
    "codex": [
        "", "--profile|review", "-p|exec", "-C|e", "--add-dir|review", "-m|e", "resume|review",
        "--|exec", "-i|exec", "review this",
    ],
    "copilot": ["", "-i|go", "-nplanner", "--resume=abc"],
    "grok": ["", "go", "-m|agent", "-r|agent"],
    "pi": ["", "go", "-eplugin.js", "--|-p"],
    "gemini": ["", "go", "-i|go", "--prompt-interactive=go", "-mpro", "--|-p"],
    "opencode": ["", "--agent|run", "--prompt|run", "-s|run", "./run", "pr|run"],
    "qwen": ["", "-i|go", "-m|fast", "--resume|abc", "--allowed-tools|a|b", "--new-flag|value"],
}  # fmt: skip


@pytest.mark.parametrize("name", CLIENTS)
def test_a_value_is_never_taken_for_a_subcommand_or_a_flag(name):
    def is_one_shot(line):
        return CLIENTS[name]().is_one_shot(line.split("|") if line else [])

    assert list(filter(is_one_shot, HEADLESS[name] + ATTENDED[name])) == HEADLESS[name]


def test_the_arguments_of_a_process_leave_out_node_and_its_script(box):
    (box.home / "agent.js").write_text("read -r _")
    argv = ["/bin/node", "-e", "agent.js", "-p", "a b"]
    with subprocess.Popen(argv, executable="/bin/sh", stdin=subprocess.PIPE, cwd=box.home) as node:
        assert wait_for(lambda: arguments_of_process(node.pid)) == ["-p", "a b"]
    assert arguments_of_process(node.pid) is None


def test_codex_gets_our_flags_after_its_subcommand_and_before_a_bare_prompt(box, demo):
    argv = Launched(box, "codex", "--", "-c", "a=1", "exec", "-c", "b=2", "--", "-go").argv
    last = argv[argv.index("exec") :]
    assert {"-c=a=1", "-c=b=2"} <= set(last) and any("hooks.state" in word for word in last)
    assert argv[-2:] == ["--", "-go"]


@pytest.mark.parametrize(
    ("name", "arguments", "code", "cause"),
    [
        ("codex", ["--disable", "hooks"], 1, "turns hooks off"),
        ("codex", ["exec", "--remote=ws://localhost"], 2, "hooks cannot"),
        ("opencode", ["attach", "http://localhost"], 2, "plugin cannot"),
        ("opencode", ["run", "--attach", "http://localhost", "go"], 2, "plugin cannot"),
    ],
)
def test_arguments_with_which_no_mail_could_come_are_refused(box, name, arguments, code, cause):
    install(box, name)
    assert cause in box.run("launch", name, "--as", "w@t", "--", *arguments, code=code).stderr


def test_a_flag_that_hides_the_servers_of_plugins_does_not_hide_ours(box, demo):
    agent = Launched(box, "claude", "--", "--strict-mcp-config")
    (flag,) = (word for word in agent.argv if word.startswith("--mcp-config="))
    (server,) = json.loads(Path(flag.partition("=")[2]).read_text())["mcpServers"].values()
    assert [server["command"], *server["args"]] == agent.server


def test_qwen_is_not_left_the_socket_of_the_session_that_it_was_started_from(box, demo):
    inherited = {"QWEN_CODE_MESSAGING_SOCKET": str(box.home / "outer")}
    assert Launched(box, "qwen", env=inherited).env["QWEN_CODE_MESSAGING_SOCKET"] == ""


def test_opencode_is_not_left_the_plugin_and_primer_of_an_outer_launch(box, demo):
    outer = Launched(box, "opencode", env={"OPENCODE_CONFIG_CONTENT": '{"plugin": ["mine"]}'})
    outer.end()
    inner = Launched(box, "opencode", env=outer.env)
    config = json.loads(inner.env["OPENCODE_CONFIG_CONTENT"])
    assert (len(config["plugin"]), config["plugin"][0]) == (2, "mine")
    assert str(outer.folder) not in json.dumps(inner.env)


def test_geminis_hook_and_server_need_only_the_variables_that_it_never_hides(box, demo):
    agent = Launched(box, "gemini")
    hooks = json.loads((box.home / ".gemini/extensions/inboxd/hooks/hooks.json").read_text())
    command = hooks["hooks"]["SessionStart"][0]["hooks"][0]["command"]
    kept = {name: value for name, value in agent.env.items() if name.startswith("GEMINI_CLI_")}
    given = b'{"hook_event_name": "SessionStart"}'
    assert b"You are worker" in agent.run_as_a_hook(command, kept, given)
