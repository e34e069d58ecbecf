"""`inboxd launch` as a command: what it says, runs and writes, and `--approvals-to`."""

import json
import signal
import subprocess
import sys
import tomllib

import pytest

import inboxd
from inboxd.agents.clients import CLIENTS
from lab.agents.releases import RELEASES
from lab.sandbox import INBOXD, wait_for, whole_lines
from support import PROJECT, claude_team, is_running, script, send
from support.launched import Launched, install


def said(agent):
    return agent.process.stderr.read_text()


def files_outside_the_state(box):
    found = (path for path in box.home.rglob("*") if path.is_file())
    return {str(path.relative_to(box.home)) for path in found if box.state not in path.parents}


def test_it_makes_the_team_passes_arguments_on_and_returns_the_status(box):
    agent = Launched(box, "claude", "--", "--model", "a b", "$x", env={"STATUS": "7"})
    assert "Made the team demo" in said(agent)
    assert (agent.argv[-3:], agent.env["INBOXD_AS"]) == (["--model", "a b", "$x"], "worker@demo")
    assert (agent.pid, agent.end(), agent.process.stdout.read_text()) == (agent.process.pid, 7, "")
    assert not is_running(agent.host)
    assert (Launched(box, "claude").folder.exists(), agent.folder.exists()) == (True, False)


def test_it_joins_a_team_and_a_second_launch_is_refused(box):
    inboxd.create_team("demo", "lead")
    agent = Launched(box, "claude")
    assert "Added worker to the team demo" in said(agent)
    second = box.run("launch", "claude", "--as", "worker@demo", code=1)
    assert f"launched already, by process {agent.process.pid}" in second.stderr
    assert agent.folder.exists()


def test_of_two_launches_at_one_moment_one_is_refused(box, demo):
    install(box, "claude")
    both = [box.spawn(INBOXD, "launch", "claude", "--as", "worker@demo") for _ in range(2)]
    (loser,) = wait_for(lambda: [each for each in both if each.popen.poll() is not None])
    assert "launched already" in loser.stderr.read_text()
    assert len(wait_for(lambda: whole_lines(box.home / "started"))) == 1


def test_a_member_that_claude_code_runs_is_refused(box):
    install(box, "claude")
    refused = box.run("launch", "claude", "--as", f"alice@{claude_team(box)}", code=1)
    assert "steal its mail" in refused.stderr


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["qwen", "--as", "w@t"], 3, "'qwen' is not on the PATH"),
        (["codex", "--as", "w"], 2, "member@team"),
        (["codex", "--as", "w@*"], 2, "member@team"),
        (["claude", "--as", "w@t", "--approvals-to", "w"], 2, "one other member"),
        (["claude", "--as", "w@t", "--approvals-to", "*"], 2, "one other member"),
        (["codex", "--as", "w@t", "--print", "--", "--cloud"], 2, "hooks cannot"),
    ],
)
def test_a_mistake_gets_one_line_and_makes_nothing(box, arguments, code, cause):
    install(box, "codex")
    result = box.run("launch", *arguments, code=code, env={"PATH": str(box.home / "bin")})
    assert (cause in result.stderr, result.stderr.count("\n"), inboxd.list_teams()) == (True, 1, [])


def test_a_missing_extra_gets_one_line(box):
    source = "import sys; sys.modules['mcp'] = None; from inboxd.__main__ import main; main()"
    process = box.python(source, "launch", "claude", "--as", "w@t")
    assert process.popen.wait(60) == 1
    assert process.stderr.read_text().startswith("inboxd: inboxd launch needs the extra")


@pytest.mark.parametrize(("version", "noted"), [("2.1.1000", True), ("2.1.358", False)])
def test_another_version_is_noted(box, demo, version, noted):
    agent = Launched(box, "claude", env={"VERSION": f"{version} (Claude Code)"})
    assert ("was tried with 2.1.358" in said(agent)) == noted


def test_the_versions_tried_are_those_of_the_trials_the_recordings_and_the_docs():
    page = (PROJECT / "docs/reference/agents.md").read_text()
    tried = {(each.name, each.version) for each in RELEASES.values()}
    for name, version in tried:
        assert CLIENTS[name]().tried_like(version) == version and f"{name} {version}" in page
    recordings = (PROJECT / "tests/recorded/hooks").iterdir()
    recorded = {tuple(each.stem.split("-")) for each in recordings}
    assert recorded <= tried and {name for name, _ in tried} == set(CLIENTS)


@pytest.mark.parametrize("name", [name for name in CLIENTS if CLIENTS[name].can_be_launched])
def test_print_shows_the_command_and_writes_nothing(box, name):
    install(box, name)
    before = set(box.home.rglob("*"))
    shown = box.run("launch", name, "--as", "w@t", "--print", "--", "a b").stdout
    assert " 'a b'" in shown.splitlines()[-1] and "--brief" in shown
    assert set(box.home.rglob("*")) == before


def test_geminis_files_are_named_once_and_do_nothing_outside_a_launch(box, demo):
    agent = Launched(box, "gemini")
    written = {name for name in files_outside_the_state(box) if name.startswith(".gemini")}
    assert len(written) == 3 and all("inboxd" in name and name in said(agent) for name in written)
    assert "only inside tmux" in said(agent)
    hooks = json.loads((box.home / ".gemini/extensions/inboxd/hooks/hooks.json").read_text())
    command = hooks["hooks"]["BeforeAgent"][0]["hooks"][0]["command"]
    agent.staged()
    for env, gets_mail in ((box.env, False), (agent.env, True)):
        given = b'{"hook_event_name": "BeforeAgent"}'
        shown = agent.run_as_a_hook(command, env, given)
        assert (b"hello" in shown) == gets_mail
    agent.end()
    assert "Wrote" not in said(Launched(box, "gemini"))


def test_the_users_own_defaults_and_config_are_kept(box, demo):
    theirs = {"hooks": {"Stop": [{"hooks": []}]}, "permissions": {"deny": ["x"]}, "ui": 1}
    (path := box.home / "defaults.json").write_text(json.dumps(theirs))
    agent = Launched(box, "qwen", env={"QWEN_CODE_SYSTEM_DEFAULTS_PATH": str(path)})
    both = json.loads((agent.folder / "defaults.json").read_text())
    assert (len(both["hooks"]["Stop"]), both["ui"]) == (2, 1)
    assert both["permissions"] == {"deny": ["x"], "allow": ["mcp__inboxd-mail"]}
    agent.end()
    agent = Launched(box, "opencode", env={"OPENCODE_CONFIG_CONTENT": '{"plugin": ["mine"]}'})
    assert json.loads(agent.env["OPENCODE_CONFIG_CONTENT"])["plugin"][0] == "mine"
    broken = {"OPENCODE_CONFIG_CONTENT": "{ // mine"}
    result = box.run("launch", "opencode", "--as", "other@demo", code=78, env=broken)
    assert "OPENCODE_CONFIG_CONTENT" in result.stderr


def test_codex_trusts_only_our_hooks_and_runs_alone_with_a_flag_that_a_server_would_drop(box, demo):
    agent = Launched(box, "codex", "--", "-p", "strict")
    settings = tomllib.loads("\n".join(word for word in agent.argv if "=" in word))
    assert list(settings["hooks"]["state"].values()) == [{"trusted_hash": "sha256:1"}] * 7
    assert ("--no-daemon" in agent.argv, "--remote" in agent.argv) == (True, False)
    assert "only inside tmux" in said(agent)


def test_a_codex_that_does_not_start_is_named(box, demo):
    program = script(box, "bin/codex", "echo bad config >&2; exit 1")
    env = {"PATH": f"{program.parent}:{box.env['PATH']}"}
    assert "bad config" in box.run("launch", "codex", "--as", "worker@demo", code=1, env=env).stderr


def test_a_state_folder_too_long_for_a_socket_does_no_harm(box, demo, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(box.home))
    env = {"INBOXD_STATE_DIR": str(box.home / ("deep" * 30)), "TMPDIR": str(box.home)}
    send()
    assert "hello" in Launched(box, "claude", env=env).text("UserPromptSubmit")


def test_the_agent_ignores_no_signal_that_python_does(box, demo):
    program = script(box, "bin/claude", '[ "$1" = --version ] || kill -PIPE $$')
    env = {"PATH": f"{program.parent}:{box.env['PATH']}"}
    box.run("launch", "claude", "--as", "worker@demo", env=env, code=-signal.SIGPIPE)


def test_the_hook_is_where_agents_launched_before_an_upgrade_look_for_it(box):
    install(box, "claude")
    shown = box.run("launch", "claude", "--as", "w@t", "--print").stdout
    assert "/inboxd/agents/launch/hook.py " in shown
    assert (PROJECT / "daemon/inboxd/agents/launch/hook.py").exists()


def test_the_hook_imports_nothing_slow(box, demo):
    agent = Launched(box, "claude")
    argv = [sys.executable, "-X", "importtime", *agent.hook[1:]]
    imports = subprocess.run(argv, input="{}", capture_output=True, text=True).stderr
    assert "_socket" in imports
    assert not {"json", "re", "enum", "inboxd", "site"} & set(imports.split())


class TestApprovals:
    @pytest.fixture
    def agent(self, box, demo):
        return Launched(box, "claude", "--approvals-to", "lead")

    @pytest.fixture
    def dialog(self, box, agent):
        use = {"tool_name": "Bash", "tool_input": {"command": "rm -r build"}}
        (given := box.home / "given").write_text(
            json.dumps({"hook_event_name": "PermissionRequest", **use})
        )
        env = {"AGENT_PID": str(agent.pid)}
        hook = box.spawn("sh", "-c", f'exec "$@" < {given}', "sh", *agent.hook, env=env)
        (hook.request,), hook.use = wait_for(inboxd.requests), use
        return hook

    def decision(self, dialog):
        assert dialog.popen.wait(60) == 0
        return [each["hookSpecificOutput"]["decision"] for each in dialog.events()]

    def test_an_approval_allows_and_is_no_mail_for_the_model(self, box, agent, dialog):
        assert "copied to lead" in said(agent)
        assert "rm -r build" in box.run("requests").stdout
        inboxd.reply(dialog.request, approve=True)
        assert self.decision(dialog) == [{"behavior": "allow"}]
        assert "approved" not in agent.text("PostToolBatch")
        wait_for(lambda: not inboxd.read("worker@demo", peek=True))

    def test_a_rejection_denies_with_its_note(self, dialog):
        inboxd.reply(dialog.request, "not today", reject=True)
        assert self.decision(dialog) == [
            {"behavior": "deny", "message": "lead refused this: not today"}
        ]

    @pytest.mark.parametrize("sender", ["worker", "lead@shop"])
    def test_neither_the_agent_nor_the_approvers_namesake_can_approve(self, dialog, sender):
        inboxd.create_team("shop", "lead")
        request_id = dialog.request.payload["requestId"]
        verdict = {"protocol": "permission_response", "requestId": request_id}
        send(verdict | {"payload": {"approved": True}}, sender=sender)
        inboxd.reply(dialog.request, reject=True)
        assert [each["behavior"] for each in self.decision(dialog)] == ["deny"]

    @pytest.mark.parametrize("how", ["yes", "escape", "exit"])
    def test_an_answer_in_the_terminal_closes_the_request(self, agent, dialog, how):
        if how == "yes":
            agent.call({"hook_event_name": "PostToolBatch", "agent_id": "a subagent"})
            assert dialog.popen.poll() is None
            agent.call({"hook_event_name": "PostToolUse", **dialog.use})
        else:
            dialog.kill() if how == "escape" else agent.end()
        wait_for(lambda: not inboxd.requests())
        assert "worker withdrew it" in inboxd.why(dialog.request).explanation
        with pytest.raises(inboxd.RefusedError, match="was withdrawn"):
            inboxd.reply(dialog.request, approve=True)
