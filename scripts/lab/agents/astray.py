"""Trials of the ways in which mail could miss the model in front of the person, or stall unseen.

Each has a rig of its own, and launches the agent as it needs to.
"""

import json
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import inboxd
from lab.agents.rig import Rig, comes_true
from lab.agents.stories import story
from lab.agents.trials import PRIMER, Trial, heard_once, idle, mid_turn, reply, resuming

LAUNCHES: dict[str, Trial] = {}


def launch_trial(title: str) -> Callable[[Trial], Trial]:
    return lambda run: LAUNCHES.setdefault(title, run)


def say(rig: Rig, words: str) -> str:
    """Prompt as the person, and return all that the model then has before it."""
    rig.prompt(words)
    assert rig.heard(words), f"the prompt {words} was not heard"
    return rig.model.hearings(words)[0].whole


def reaches_the_screen(rig: Rig, name: str) -> str:
    """Mail wakes the conversation that the person's next prompt goes to. Returns that one."""
    rig.send(words := f"mail-after-{name}")
    assert rig.heard(words, 90), f"{name}: not heard"  # the agent may still be starting
    heard_once(rig, words)
    whole = say(rig, f"prompt-after-{name}")
    assert words in whole, f"{name}: it went elsewhere"
    assert PRIMER in rig.model.hearings(words)[0].whole, f"{name}: no primer"
    rig.settle()
    return whole


def is_shown_stalled(rig: Rig, mail: inboxd.Event, cause: str) -> None:
    def why() -> str:
        return inboxd.why(mail, **rig.where).explanation

    assert comes_true(lambda: cause in why(), 60), f"why: {why()}"
    doctor = rig.run("inboxd", "doctor")
    assert doctor.returncode == 1 and cause in " ".join(doctor.stdout.split()), "not in doctor"
    assert cause in rig.run("inboxd", "status").stdout, "not in status"
    assert (rig.state(), rig.row().reason) == ("blocked", "no_hooks"), "not blocked"
    assert rig.unread() and not rig.model.hearings(mail.text), "it was not left unread"


def comes_with_a_prompt(rig: Rig, mail: inboxd.Event) -> None:
    assert mail.text in say(rig, f"prompt-{mail.id}"), "the prompt did not bring it"
    heard_once(rig, mail.text)
    assert comes_true(lambda: "is blocked" not in rig.run("inboxd", "doctor").stdout, 10), (
        "the finding stayed"
    )


class Sessions(NamedTuple):
    """What the person types. Each step is a command, or the name of a key."""

    new: tuple[str, ...]
    back: tuple[str, ...]  # to the session before
    fork: tuple[str, ...]
    resume: tuple[str, ...]  # the arguments that resume the latest


_SESSIONS = {
    "claude": Sessions(("/clear",), ("/resume", "Enter"), ("/branch",), ("--continue",)),
    "codex": Sessions(("/new",), ("/resume", "Down", "Enter"), ("/fork",), ("resume", "--last")),
    "gemini": Sessions(("/clear",), ("/resume", "Down", "Enter"), (), ("--resume",)),
    "opencode": Sessions(
        ("/new",), ("/sessions", "Down", "Enter"), ("/fork", "Enter"), ("--continue", "--fork")
    ),
    "opencode2": Sessions(
        ("/new",), ("/sessions", "Down", "Enter"), ("/fork", "Enter"), ("--continue",)
    ),
    "pi": Sessions(("/new",), ("/resume", "Down", "Enter"), ("/clone",), ("--continue",)),
    "copilot": Sessions(("/clear",), ("/resume", "Down", "Enter"), ("/fork",), ("--continue",)),
    "grok": Sessions(("/new",), ("/resume", "Down", "Enter"), (), ("--continue",)),
    "qwen": Sessions(("/clear",), ("/resume", "Down", "Enter"), ("/branch",), ("--continue",)),
}


def _press(rig: Rig, *steps: str) -> None:
    for step in steps:
        if step == "Down":  # a list of conversations takes no keys while it loads
            comes_true(lambda: "first-talk" in rig.screen(), 20)
            time.sleep(1)
        rig.prompt(step) if step.startswith("/") else rig.keys(step)
        time.sleep(1 if step == "Down" else 3)


def _names_follow_conversations(rig: Rig, steps: Sessions) -> str:
    def go(where: tuple[str, ...], words: str) -> str:
        before = rig.members()
        _press(rig, *where)
        if rig.release.name == "codex" and where:
            if "Where should" in rig.screen():
                _press(rig, "Enter")
            # Codex's daemon keeps the former conversation open for some seconds.
            assert comes_true(lambda: len(now := rig.members()) == 1 and now != before, 30)
        if rig.release.name == "pi" and where:  # it starts a new MCP server for each conversation
            assert comes_true(lambda: len(now := rig.members()) == 1 and now != before, 30)
        if rig.release.name in ("gemini", "copilot", "grok"):  # they may tell us only at a prompt
            say(rig, f"now-{words}")
            time.sleep(3)
            rig.settle()
        return reaches_the_screen(rig, words)

    first, line = rig.address, resuming(rig)
    assert "first-talk" not in go(steps.new, "new"), "no new session"
    assert rig.address != first, "a new conversation has the old name"
    assert "first-talk" in go(steps.back, "going-back"), "it did not go back"
    assert rig.address == first, "it did not get its name back"
    rig.close()
    # These may kill their MCP server as they close, and the next session takes that name off.
    left = (
        {"peer", first.partition("@")[0]} if rig.release.name in ("grok", "copilot") else {"peer"}
    )
    assert comes_true(lambda: {*inboxd.show_team("demo", **rig.where).members} <= left, 20), (
        "one stayed"
    )
    rig.reopen(*line)
    assert "first-talk" in go((), "restart") and rig.address == first, "resumed under another name"
    return "ok"


@launch_trial("a new, resumed or forked session")
def sessions(rig: Rig) -> str:
    steps = _SESSIONS[rig.release.label]
    rig.open(*rig.launch_line())
    assert comes_true(rig.members, 30), "it did not join"
    say(rig, "first-talk")
    rig.settle()
    if rig.is_in_a_project:
        return _names_follow_conversations(rig, steps)
    _press(rig, *steps.new)
    assert "first-talk" not in reaches_the_screen(rig, "new"), "no new session"
    _press(rig, *steps.back)
    assert "first-talk" in reaches_the_screen(rig, "going-back"), "it did not go back"
    if steps.fork:
        _press(rig, *steps.fork)
        reaches_the_screen(rig, "fork")
    rig.close()
    rig.open(*rig.launch_line(), *steps.resume, until_ready=False)
    assert "prompt-after-" in reaches_the_screen(rig, "restart").replace("prompt-after-restart", "")
    return "ok"


_HOOKS_OFF: dict[str, list[tuple[str, ...]]] = {
    "claude": [("--settings", '{"disableAllHooks": true}'), ("--safe-mode",)],
    "codex": [("--profile", "hookless")],
    "gemini": [("--extensions", "none")],
    "opencode": [("--pure",)],
    "opencode2": [()],  # it has no flag for that, and gets a setting below
    "qwen": [("--safe-mode",)],
}


@launch_trial("hooks turned off: `no_hooks`")
def hooks_off(rig: Rig) -> str:
    if rig.release.label not in _HOOKS_OFF:
        return "n/a"  # it has no flag that stops our hooks and leaves our MCP server
    rig.write(rig.home / ".codex/hookless.config.toml", "features.hooks = false")
    rig.write(rig.home / ".config/opencode/cli.json", {"plugins": ["-inboxd", "-inboxd-launch"]})
    mail = None
    if rig.is_in_a_project:
        rig.open(*rig.launch_line(), *_HOOKS_OFF[rig.release.label][0], must_join=False)
        is_named = comes_true(lambda: "run none of" in rig.run("inboxd", "doctor").stdout, 25)
        assert not (rig.members() or rig.model.requests), "it seems to be a member"
        return "no member; reported" if is_named else "no member"
    for flags in _HOOKS_OFF[rig.release.label]:
        rig.open(*rig.launch_line(), *flags)
        if rig.release.name != "codex":  # which runs no hook before its first prompt anyway
            assert comes_true(lambda: rig.row().reason == "no_hooks", 30), "not shown with no mail"
        mail = mail or rig.send("mail-with-no-hooks")
        is_shown_stalled(rig, mail, "has run none of inboxd's hooks")
        assert not rig.model.requests, f"{flags}: the model was given an empty turn"
        rig.close()
    return "reported"


@launch_trial("a wrapper script that first runs an errand")
def wrapper(rig: Rig) -> str:
    name = rig.release.name
    real = shlex.quote(str(rig.release.bin / name))
    once = shlex.join([*rig.release.headless, "STRANGER"])
    errand = f"{real} {'$@' * (name == 'claude')} {once} </dev/null"
    body = f'#!/bin/sh\ncase "$*" in *--version*|*app-server*) ;; *) {errand};; esac\n{real} "$@"\n'
    rig.write(rig.home / "bin" / name, body).chmod(0o755)
    line = rig.launch_line()
    rig.env["PATH"] = f"{rig.home}/bin:{rig.env['PATH']}"
    if rig.is_in_a_project:  # its name is not known beforehand
        rig.open(*line)
    rig.send("not-for-the-errand")
    if not rig.is_in_a_project:
        rig.open(*line, until_ready=False)
    assert rig.heard("not-for-the-errand", 90), "not heard"
    heard_once(rig, "not-for-the-errand")
    assert any(each.is_strangers for each in rig.model.requests), "no errand ran"
    return "ok"


@launch_trial("the variables of another launch")
def inherited(outer: Rig) -> str:
    """As in a tmux server or an editor that was started from a launched agent's shell."""
    if outer.release.name == "gemini":
        return "n/a"  # it refuses to start with the variables of another Gemini's shell
    outer.write(outer.project / "work", "#!/bin/sh\nenv -0 > variables; touch working\n")
    outer.open(*outer.launch_line())
    assert comes_true(outer.members, 30), "it did not join"  # OpenCode 2 ignores an earlier Enter
    outer.start_work("WORK 1")
    outer.settle()
    pairs = (each.partition("=") for each in (outer.project / "variables").read_text().split("\0"))
    with Rig(outer.release) as inner:
        theirs = {name: value for name, _, value in pairs if name and not name.startswith("TMUX")}
        line = inner.launch_line()  # this may run `init`, which a person does outside any agent
        inner.env = theirs | inner.env | {"INBOXD_ROOT": str(inner.where["roots"])}
        # The services of OpenCode 2 in two homes would want the same port.
        inner.open(*line, *["--standalone"] * (inner.release.label == "opencode2"))
        idle(inner)
        assert inner.model.hearings("idle-mail")[0].whole.count(PRIMER) == 1, "not one primer"
        reply(inner)
    assert not outer.heard("idle-mail", 0), "it went to the other launch"
    return idle(outer) and "ok"


@launch_trial("inboxd uninstalled meanwhile")
def uninstalled(rig: Rig) -> str:
    copy = shutil.copytree(Path(inboxd.__file__).parent, rig.home / "site/inboxd")
    rig.inboxd = ["env", f"PYTHONPATH={copy.parent}", sys.executable, "-m", "inboxd"]
    rig.open(*rig.launch_line())
    idle(rig)
    shutil.rmtree(copy)
    if rig.release.name in ("opencode", "pi"):  # its plugin is in memory, and needs nothing of ours
        return mid_turn(rig)
    before = len(rig.model.requests)
    is_shown_stalled(rig, rig.send("mail-after-uninstall"), "install inboxd again")
    assert len(rig.model.requests) == before, "the model was given an empty turn"
    say(rig, "prompts-go-on")
    return "prompts go on; reported"


def _add_settings(rig: Rig, settings: dict[str, object]) -> None:
    path = rig.home / f".{rig.release.name}/settings.json"
    rig.write(path, json.loads(path.read_text()) | settings)


@launch_trial("a hook of the user's that refuses our wake")
def refused_prompt(rig: Rig) -> str:
    name, flags = rig.release.name, list[str]()
    if name not in ("claude", "codex", "gemini"):
        return "n/a"  # the others run no hook that can refuse it, or hold a refused prompt
    if name == "codex" and rig.is_in_a_project:
        return "n/a"  # the flag that trusts this hook also keeps Codex off its daemon
    command = f"test -e {rig.project}/allow || {{ echo refused >&2; exit 2; }}"
    event = "BeforeAgent" if name == "gemini" else "UserPromptSubmit"
    hooks = {"hooks": {event: [{"hooks": [{"type": "command", "command": command}]}]}}
    if name == "codex":
        rig.write(rig.home / ".codex/hooks.json", hooks)
        flags.append("--dangerously-bypass-hook-trust")
    else:
        _add_settings(rig, dict(hooks))
    rig.open(*rig.launch_line(), *flags)
    if name == "codex":
        rig.prompt("so that it can be typed to")
    mail = rig.send("mail-in-a-refused-prompt")
    is_shown_stalled(rig, mail, "in a row were interrupted")
    (rig.project / "allow").touch()
    comes_with_a_prompt(rig, mail)
    return "reported"


@story("Qwen Code that holds or refuses messages, or has no socket", "qwen")
def qwen_inbound(rig: Rig) -> str:
    for name, value, *flags in (
        ("crossSessionInbound", "hold"),
        ("crossSessionInbound", "refuse", "--chat-recording=false"),
        ("crossSessionMessaging", False),
    ):
        _add_settings(rig, {"agents": {name: value}})
        mail = rig.send(f"mail-with-{value}")
        rig.open(*rig.launch_line(), *map(str, flags))
        is_shown_stalled(rig, mail, str(name))
        comes_with_a_prompt(rig, mail)
        rig.close()
    return "reported"


@story("Copilot outside tmux: mail waits, until its extensions are turned on", "copilot")
def copilot_extension(rig: Rig) -> str:
    rig.is_in_a_project = True
    line = "env", "-u", "TMUX", "-u", "TMUX_PANE", *rig.launch_line()
    rig.open(*line)
    say(rig, "first-talk")
    rig.settle()
    is_shown_stalled(rig, mail := rig.send("mail-outside-tmux"), "cannot be woken here")
    comes_with_a_prompt(rig, mail)
    rig.close()
    rig.open(*line, "--experimental")
    delay = idle(rig)
    return reply(rig) and f"woken in {delay}"


@story("Copilot, whose probe of a slow MCP server times out", "copilot")
def copilot_slow_server(rig: Rig) -> str:
    pause = "import sys, time\ntime.sleep(15 * ('--brief' in sys.orig_argv))"
    rig.env["PYTHONPATH"] = str(rig.write(rig.home / "slow/sitecustomize.py", pause).parent)
    rig.open(*rig.launch_line())
    assert comes_true(rig.members, 90), "it did not join"
    return reply(rig)


@story("Gemini CLI with `GITHUB_SHA` set", "gemini")
def github_sha(rig: Rig) -> str:
    rig.env["GITHUB_SHA"] = "0" * 40
    rig.open(*rig.launch_line())
    idle(rig)
    return reply(rig)


@story("Codex with `--profile review`, with `exec -c`, and with `--disable hooks`", "codex")
def codex_flags(rig: Rig) -> str:
    refused = rig.run(*rig.launch_line(), "--disable", "hooks")
    assert refused.returncode == 1 and "turns hooks off" in refused.stderr, refused.stderr
    rig.send("mail-for-exec")
    rig.run(*rig.launch_line(), "exec", "-c", "model=scripted", "--", "go")
    assert rig.heard("mail-for-exec", 0) and not rig.unread(), "-c has replaced our flags"
    rig.write(rig.home / ".codex/review.config.toml", "")
    rig.open(*rig.launch_line(), "--profile", "review")
    say(rig, "first-talk")
    rig.settle()
    return idle(rig) and "ok"


@story("Codex outside tmux after `/fork`, and with `/side` open", "codex")
def codex_in_doubt(rig: Rig) -> str:
    rig.open("env", "-u", "TMUX", "-u", "TMUX_PANE", *rig.launch_line())
    say(rig, "first-talk")
    rig.settle()
    _press(rig, "/side")
    mail = rig.send("mail-beside-a-side")
    say(rig, "side-talk")
    is_shown_stalled(rig, mail, "/side")
    rig.keys("C-c")
    heard_once(rig, mail.text)
    _press(rig, "/fork")
    is_shown_stalled(rig, mail := rig.send("mail-after-a-fork"), "/fork")
    comes_with_a_prompt(rig, mail)
    return "reported"


@story("OpenCode with a `tui.json` named by a variable, and with `--prompt run`", "opencode")
def opencode_screen(rig: Rig) -> str:
    rig.env["OPENCODE_TUI_CONFIG"] = str(rig.write(rig.home / "mine.json", {"theme": "nord"}))
    rig.open(*rig.launch_line(), "--prompt", "run", until_ready=False)
    assert rig.heard("run", 90), "its prompt was not heard"
    rig.settle()
    _press(rig, "/new")
    return reaches_the_screen(rig, "new") and "ok"


def _file_stays_out(rig: Rig) -> str:
    """The run with `--input text` shows that this agent does pull files in."""
    secret = rig.write(rig.project / "secret.txt", "the-secret-word")
    command = f"{rig.release.name} -p" + ' ""' * (rig.release.name != "claude")
    for form, is_pulled_in in (("xml", False), ("text", True)):
        rig.send(f"as-{form} see @{secret} and @secret.txt please")
        watch = "inboxd", "watch", rig.address, "--once", "--mark-read", "--input", form
        ran = rig.run(*watch, "--exec", command)
        assert rig.heard(f"as-{form}", 0), ran.stderr
        assert any("the-secret-word" in e.whole for e in rig.model.requests) == is_pulled_in, form
    return "ok"


for _name in ("claude", "gemini", "qwen"):
    story(f"`watch --input xml` gives `{_name} -p` no `@file`", _name)(_file_stays_out)
