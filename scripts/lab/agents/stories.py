"""Trials that are for one agent, or for two together."""

import json
import os
import pty
import select
import signal
import subprocess
import termios
import time
from collections.abc import Callable

import inboxd
from lab.agents.releases import INSTALLS, RELEASES
from lab.agents.rig import Rig, comes_true
from lab.agents.trials import Trial, heard_once, idle, mid_turn, reply
from lab.machines import Machine, Server
from lab.sandbox import INBOXD, Sandbox

STORIES: dict[str, tuple[tuple[str, ...], Trial]] = {}


def story(title: str, *agents: str) -> Callable[[Trial], Trial]:
    return lambda run: STORIES.setdefault(title, (agents, run))[1]


@story("Claude Code and Codex ask and answer each other", "claude", "codex")
def conversation(claude: Rig) -> str:
    with Rig(RELEASES["codex"], beside=claude) as codex:
        for rig in (claude, codex):
            rig.open(*rig.launch_line())
        for asker, asked in ((claude, codex), (codex, claude)):
            word = f"{asked.release.name}-says-hello"
            asker.prompt(f"CALL ask {json.dumps({'to': asked.address, 'text': f'ANSWER {word}'})}")
            assert asker.heard(word, times=2), "no answer"
            assert f'"from": "{asked.release.name}"' in asker.model.hearings(word)[1].new.replace(
                '":"', '": "'
            )
            asker.settle()
            asked.settle()
    return "ok"


@story("Claude Code with no transcript", "claude")
def no_transcript(rig: Rig) -> str:
    rig.env["CLAUDE_CODE_SKIP_PROMPT_HISTORY"] = "1"
    rig.open(*rig.launch_line())
    idle(rig)
    return mid_turn(rig)


@story("Claude Code with a teammate in a tmux pane", "claude")
def pane_teammate(rig: Rig) -> str:
    rig.env["CLAUDE_CODE_EXPERIMENTAL_AGENT_TEAMS"] = "1"
    rig.open(*rig.launch_line(), "--teammate-mode", "tmux")
    rig.start_work("DELEGATE TO helper")
    assert len(rig.tmux("list-panes").splitlines()) == 2, "no pane was opened"
    rig.send("not-for-the-teammate")
    time.sleep(7)
    heard_once(rig, "not-for-the-teammate")
    return "ok"


@story("Over the bridge: a launched Claude Code, and its own SendMessage", "claude")
def over_the_bridge(rig: Rig) -> str:
    rig.env["CLAUDE_CODE_EXPERIMENTAL_AGENT_TEAMS"] = "1"
    with Sandbox(rig.home).entered() as box:
        url, hub = Server(box).start().url, Machine(box, "hub")
        box.spawn(INBOXD, "bridge", "*@*", "--url", url).logged("bridge_ready")
        hub.bridge(url, "pybot@*")
        hub.start("watch", "pybot@*", "--mark-read", "--reply", "--exec", "echo from-$INBOXD_TEAM")
        # With no rule for it, auto mode would stop at a notice about our scripted model.
        rig.open(*rig.launch_line(), "--teammate-mode", "in-process", "--allowedTools=SendMessage")
        rig.prompt(f"CALL send_message {json.dumps({'to': 'pybot', 'text': 'hello'})}")
        assert rig.heard("from-demo"), "no answer came to the launched agent"
        rig.start_work("DELEGATE TO helper")  # only then does it read its own team's mail
        time.sleep(8)
        rig.prompt(
            f"USE SendMessage {json.dumps({'to': 'pybot', 'message': 'hi', 'summary': 'hi'})}"
        )
        assert rig.heard("from-session-"), "no answer came to its own inbox"
        rig.prompt("/exit")
        if not comes_true(lambda: "ENDED" in rig.screen(), 5):
            rig.keys("Enter")  # it asks whether to end what runs in the background
        assert comes_true(lambda: len(inboxd.list_teams(**hub.where)) == 1, 30), "its team stayed"
    return "ok"


@story("Codex keeps the sandbox that its flags or its profile ask for", "codex")
def sandbox(rig: Rig) -> str:
    rig.write(rig.home / ".codex/strict.config.toml", 'sandbox_mode = "read-only"')
    for flags in (["-s", "read-only"], ["-c", "sandbox_mode=read-only"], ["-p", "strict"]):
        rig.open(*rig.launch_line(), *flags)
        rig.model.requests.clear()
        rig.prompt('SHELL "touch escaped"')
        assert rig.heard("Read-only file system"), f"{flags}: the write was not refused"
        rig.settle()
        rig.send(f"woken{flags[0]}")
        assert rig.heard(f"woken{flags[0]}"), f"{flags}: it was not woken"
        rig.settle()
        rig.close()
    return "ok"


@story("OpenCode is woken as the agent that its flags ask for", "opencode")
def plan_agent(rig: Rig) -> str:
    rig.open(*rig.launch_line(), "--agent", "plan")
    idle(rig)
    assert "plan mode" in rig.model.hearings("idle-mail")[0].whole.lower(), "it may make changes"
    return "ok"


@story("Gemini CLI outside a launch is as it was", "gemini")
def inert_extension(rig: Rig) -> str:
    assert rig.run(*rig.launch_line(), "-p", "hello").returncode == 0
    rig.send("not-for-a-plain-run")
    rig.open("gemini")
    rig.start_work("WORK 1")
    time.sleep(4)
    # Gemini tells the model where its own skills are, and that folder's name may have ours in it.
    request = rig.model.requests[-1].whole.replace(str(INSTALLS), "")
    assert "inboxd" not in request, "the model was told of inboxd"
    assert not any(word in rig.screen().lower() for word in ("issue", "fail", "error")), "a warning"
    return "ok"


@story("A path after an `@` in mail pulls no file into `claude -p`", "claude")
def mentioned_file(rig: Rig) -> str:
    secret = rig.write(rig.home / "secret.txt", "the-secret-itself")
    text = f'see @{secret} and @"{secret}" and\n@~/secret.txt \\ @../secret.txt \uff20{secret} .'
    worker = f"inboxd watch {rig.address} --once --mark-read"
    # With `--input text` the file does go in, which shows that the trial can see a leak.
    lines = {
        f"{worker} --input text --exec 'claude -p'": True,
        f"{worker} --exec 'claude -p'": False,
        f"{worker} --batch 5 --exec 'claude -p'": False,
        f"{worker} --batch 5 --input xml --exec 'claude -p'": False,
        f"{worker} --json | claude -p": False,
        f"inboxd read {rig.address} --json | claude -p": False,
        f"inboxd read {rig.address} --xml | claude -p": False,
        f"inboxd log {rig.address} --json | claude -p": False,
    }
    leaks = {}
    for line in lines:
        rig.model.requests.clear()
        rig.send(text, summary=f"about @{secret} .")
        rig.send(text)
        assert rig.run("sh", "-c", line).returncode == 0 and rig.heard("secret.txt"), line
        leaks[line] = bool(rig.model.hearings("the-secret-itself"))
    assert leaks == lines, [line for line in lines if leaks[line] != lines[line]]
    return "ok"


def closed_terminal(rig: Rig) -> str:
    ours, theirs = pty.openpty()  # it controls nobody, so it sends no SIGHUP
    termios.tcsetwinsize(theirs, (45, 140))
    launcher = subprocess.Popen(
        [*rig.launch_line(), *rig.release.flags], env=rig.env, cwd=rig.project, stdin=theirs,
        stdout=theirs, stderr=theirs, start_new_session=True,
    )  # fmt: skip
    os.close(theirs)
    shown = b""
    while rig.release.ready.split()[0].encode() not in shown:
        assert select.select([ours], [], [], 90)[0], "it did not start"
        shown += os.read(ours, 1 << 16)
    os.close(ours)
    launcher.wait(30)
    running = "pgrep", "--runstates", "R,S,D", "--session", str(launcher.pid)
    assert comes_true(lambda: rig.run(*running).returncode == 1, 30), "the agent stayed"
    return "ok"


for _name in ("claude", "codex"):
    story(f"A launch of {_name} ends when its terminal is closed", _name)(closed_terminal)


@story("Codex starts our MCP server again after each kill", "codex")
def host_killed(rig: Rig) -> str:
    rig.open(*rig.launch_line())
    for words in ("after-one-kill", "after-two-kills"):
        rig.settle()
        os.kill(rig.launcher(), signal.SIGKILL)
        rig.send(words)
        assert rig.heard(words, 60), "not heard"
    rig.settle()
    return reply(rig)
