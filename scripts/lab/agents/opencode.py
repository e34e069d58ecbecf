"""Trials of OpenCode's own: the mode on its screen, and the service that version 2 shares."""

import json
import time
from collections.abc import Callable

import inboxd
from lab.agents import stories
from lab.agents.astray import comes_with_a_prompt, is_shown_stalled, say
from lab.agents.rig import Rig, comes_true
from lab.agents.trials import PRIMER, Trial, heard_once, idle, reply

BOTH = ("opencode", "opencode2")
IN_PROJECTS: dict[str, tuple[tuple[str, ...], Trial]] = {}


def story(
    title: str, *labels: str, launched: bool = True, in_a_project: bool = True
) -> Callable[[Trial], Trial]:
    def register(run: Trial) -> Trial:
        for told, is_wanted in ((stories.STORIES, launched), (IN_PROJECTS, in_a_project)):
            told |= {f"{label}: {title}": ((label,), run) for label in labels if is_wanted}
        return run

    return register


def _start(rig: Rig) -> None:
    rig.open(*rig.launch_line())
    assert comes_true(rig.members, 60), "it did not join"


def _switch_to(rig: Rig, mode: str) -> None:
    rig.keys("BTab")
    assert comes_true(lambda: f"┃  {mode} ·" in rig.screen(), 5), f"it is not in {mode}"


def _edit(rig: Rig, name: str) -> str:
    """Words that make the model write that file, which Build allows and Plan does not."""
    key = "path" if rig.release.generation else "filePath"
    return f"USE write {json.dumps({key: str(rig.project / name), 'content': 'x'})}"


def _was_written(rig: Rig, name: str) -> bool:
    assert rig.heard(name, 60), f"{name}: not heard"
    rig.settle()
    return (rig.project / name).exists()


def _our_processes(rig: Rig) -> list[str]:
    return rig.run("pgrep", "-f", "inboxd mcp").stdout.split()


def _new_window(rig: Rig, line: str, shows: str, folder: str | None = None) -> None:
    rig.tmux("new-window", "-c", folder or str(rig.project), line)
    assert comes_true(lambda: shows in rig.screen(), 60), "it did not start"
    time.sleep(4)
    assert "Plugin failed" not in rig.screen()


@story("mail runs in the mode on the screen", *BOTH)
def mode(rig: Rig) -> str:
    _start(rig)
    for name, shown in (("at-home", "Plan"), ("in-build", "Build"), ("after-a-switch", "Plan")):
        _switch_to(rig, shown)
        rig.send(_edit(rig, name))
        assert _was_written(rig, name) == (shown == "Build"), f"{name}: it was not in {shown}"

    _switch_to(rig, "Build")
    rig.start_work("WORK 5")
    _switch_to(rig, "Plan")
    rig.send(_edit(rig, "in-mid-turn"))
    assert not _was_written(rig, "in-mid-turn"), "it joined the turn that ran in Build"

    _switch_to(rig, "Build")
    (rig.project / "working").unlink()
    say(rig, "THINK 6 WORK 1 about-to-push")
    _switch_to(rig, "Plan")
    rig.send(_edit(rig, "urgently"), priority="urgent")
    assert not _was_written(rig, "urgently"), "urgent mail joined the turn that ran in Build"
    assert not (rig.project / "working").exists(), "urgent mail stopped no tool"
    return "ok"


@story("mail waits while the screen shows no mode", *BOTH)
def no_mode(rig: Rig) -> str:
    _start(rig)
    idle(rig)
    rig.keys("!")
    assert comes_true(lambda: "┃  Shell" in rig.screen(), 5)
    is_shown_stalled(rig, rig.send("mail-for-no-mode"), "does not show which mode")
    rig.keys("Escape")
    heard_once(rig, "mail-for-no-mode")
    return "reported"


@story("a draft on the home screen", *BOTH)
def home_draft(rig: Rig) -> str:
    _start(rig)
    rig.keys("-l", "half a thought")
    assert comes_true(lambda: "half a thought" in rig.screen(), 5)
    mail = rig.send("beside-a-draft")
    if rig.release.generation:
        is_shown_stalled(rig, mail, "would hide the draft")
    else:
        heard_once(rig, mail.text)
    assert "half a thought" in rig.screen(), "the draft has gone"
    rig.keys("C-u")
    heard_once(rig, mail.text)
    return "kept; mail waits" if rig.release.generation else "kept"


@story("with no plugin on its screen, only a prompt brings mail", "opencode", launched=False)
def no_screen(rig: Rig) -> str:
    line = rig.launch_line()
    (rig.home / ".config/opencode/tui.jsonc").unlink()
    rig.open(*line)
    is_shown_stalled(rig, mail := rig.send("mail-for-no-screen"), "has not loaded")
    comes_with_a_prompt(rig, mail)
    return "reported"


@story("a closed terminal does no work, and keeps its mail", "opencode2", launched=False)
def closed(rig: Rig) -> str:
    _start(rig)
    rig.prompt(f"CALL take_name {json.dumps({'name': 'builder'})}")
    assert comes_true(lambda: rig.members() == ["builder@demo"], 20), "it has no role"
    rig.settle()
    rig.send("THINK 6 WORK 1 mail-in-a-turn")
    assert rig.heard("mail-in-a-turn")
    rig.close()
    inboxd.send("builder@demo", "mail-when-closed", sender="peer", **rig.where)
    assert not rig.heard("mail-when-closed", 8), "it went to an unseen turn"
    assert not (rig.project / "working").exists(), "the turn that mail began went on unseen"
    assert rig.run("pgrep", "-f", "serve --service").stdout, "the trial has no service left"
    assert not _our_processes(rig), "a process of ours stayed"
    rig.model.is_hurried = True
    rig.reopen("opencode", "--continue")
    heard_once(rig, "mail-when-closed")
    assert rig.heard("mail-in-a-turn", 0, times=2) and rig.members() == ["builder@demo"]
    return "ok"


@story("two terminals that show one conversation", "opencode2", launched=False)
def twins(rig: Rig) -> str:
    _start(rig)
    say(rig, "shared-talk")
    rig.settle()
    address = rig.address
    _new_window(rig, "opencode --continue", "shared-talk")
    _switch_to(rig, "Plan")
    inboxd.send(address, _edit(rig, "in-doubt"), sender="peer", **rig.where)
    assert not rig.heard("in-doubt", 6), "it ran, though the screens show two modes"
    rig.tmux("kill-window", "-t", "agent:0")
    assert comes_true(lambda: rig.members() == [address] and rig.heard("in-doubt", 0), 30)
    assert not _was_written(rig, "in-doubt"), "it was not in Plan"
    return "ok"


@story("`init` and `--undo` while its service runs", "opencode2", launched=False)
def running_service(rig: Rig) -> str:
    def files() -> set[str]:
        return {str(each) for each in (rig.home / ".config/opencode").rglob("*")}

    rig.open("opencode", must_join=False)
    before = files()
    rig.init()
    rig.open("opencode")
    idle(rig)
    assert rig.run("inboxd", "init", "--undo").returncode == 0
    assert comes_true(lambda: not _our_processes(rig), 20), "a process of ours stayed"
    assert "Plugin failed" not in rig.screen() and files() == before, files() ^ before
    return "ok"


@story("a launch leaves nothing in the shared service", "opencode2", in_a_project=False)
def launch_leaves_nothing(rig: Rig) -> str:
    _start(rig)
    idle(rig)
    rig.start_work('SHELL "./nest"')  # this starts the service, from the agent's own shell
    rig.settle()
    reply(rig)
    rig.close()
    assert rig.run("pgrep", "-f", "serve --service").stdout, "the trial has no service left"
    (elsewhere := rig.home / "elsewhere").mkdir()
    _new_window(rig, "opencode", rig.release.ready, str(elsewhere))
    assert PRIMER not in say(rig, "say-hello") and not _our_processes(rig)
    assert not any("inboxd" in tool.name for tool in rig.model.tools), "it has our tools"
    return "ok"
