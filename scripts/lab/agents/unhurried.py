"""Trials with a model that takes its time, and with work that outlasts an answer or a turn."""

import json
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import inboxd
from inboxd.agents.terminal.courier import SILENCE_PATIENCE
from lab.agents.astray import launch_trial, say
from lab.agents.model import script
from lab.agents.rig import Rig, comes_true
from lab.agents.trials import Trial, heard_once
from lab.agents.wire import Answer, Call

TRIALS: dict[str, Trial] = {}


def trial(title: str) -> Callable[[Trial], Trial]:
    return lambda run: TRIALS.setdefault(title, run)


def _prompt_for(rig: Rig, words: str, answer: Answer) -> None:
    rig.model.prepared[words] = answer
    rig.prompt(words)
    assert rig.heard(words), "no turn"


def _start_and_go_on(rig: Rig, call: Call, seconds: float) -> None:
    """Returns when the model has made the call, and begun another answer that takes this long."""
    rig.model.prepared |= {"start-and-go-on": Answer([call]), "": Answer([seconds])}
    rig.prompt("start-and-go-on")
    assert comes_true(lambda: not rig.model.prepared, 40), "it did not go on"


def _know_the_tools(rig: Rig) -> None:
    """The model learns from a request how this agent wants its tools called."""
    if not rig.model.tools:
        rig.send("show-your-tools")
        heard_once(rig, "show-your-tools")


@trial("urgent, before a call that streams 8 s after a refused one")
def late_call(rig: Rig) -> str:
    _know_the_tools(rig)
    model = rig.model
    early, late, wanted = (
        model.as_offered(model.shell(f"./work 0 {mark}")) for mark in ("early", "late", "wanted")
    )
    _prompt_for(rig, "push-slowly", Answer([3, *early, 8, *late]))
    model.prepared["STOP-slow-push"] = Answer(wanted)
    rig.send("STOP-slow-push", priority="urgent")
    heard_once(rig, "STOP-slow-push")
    assert not any((rig.project / mark).exists() for mark in ("early", "late")), "a tool ran"
    assert (rig.project / "wanted").exists(), "its next call was refused too"
    return "neither runs"


@trial("urgent, between two commands of one answer")
def between_commands(rig: Rig) -> str:
    (second := rig.project / "again").unlink(missing_ok=True)
    rig.start_work("WORK 4 TWICE")
    run_together = comes_true(second.exists, 1)
    rig.send("STOP-after-the-first", priority="urgent")
    heard_once(rig, "STOP-after-the-first")
    assert run_together or not second.exists(), "the second ran"
    return "both had begun" if run_together else "the second does not run"


@trial("urgent, before a script that ignores errors")
def careless_script(rig: Rig) -> str:
    if rig.release.name != "codex":
        return "n/a"
    _know_the_tools(rig)
    line = "await tools.exec_command({cmd: './work 0 careless'}).catch(() => {})"
    _prompt_for(rig, "be-careless", Answer([3, Call("exec", line)]))
    before = len(rig.model.requests)
    rig.send("STOP-the-careless", priority="urgent")
    heard_once(rig, "STOP-the-careless")
    assert not (rig.project / "careless").exists(), "it ran"
    assert "STOP-the-careless" in rig.model.requests[before].new, "it was not in the next request"
    return "ok"


@trial("background work that ends while the model answers")
def ends_in_an_answer(rig: Rig) -> str:
    _know_the_tools(rig)
    _start_and_go_on(rig, rig.model.in_the_background("./work 4"), 8)
    rig.send("mail-beside-background-work")
    heard_once(rig, "mail-beside-background-work")
    return "ok"


@trial("background work that ends after its turn")
def ends_after_the_turn(rig: Rig) -> str:
    (done := rig.project / "done").unlink(missing_ok=True)
    rig.start_work("WORK 4 BEHIND")
    assert comes_true(done.exists, 20), "it did not end"
    time.sleep(2)  # for the hook that may follow
    assert comes_true(lambda: rig.state() == "idle", 8), f"it stayed {rig.state()}"
    rig.send("mail-after-background-work")
    heard_once(rig, "mail-after-background-work")
    return "ok"


@trial("its memory agent")
def memory_agent(rig: Rig) -> str:
    if rig.release.name != "qwen":
        return "n/a"
    asides = rig.model.memory_requests
    before = len(asides)
    rig.prompt("worth-remembering")
    assert comes_true(lambda: len(asides) > before, 30), "it did not run"
    rig.send("not-for-the-memory", priority="quiet")
    assert comes_true(lambda: len(asides) > before + 1, 30), "it used no tool"
    assert not any("not-for-the-memory" in each.whole for each in asides), "it took the mail"
    assert comes_true(lambda: rig.state() == "idle", 5), f"it stayed {rig.state()}"
    rig.send("mail-after-the-memory")
    heard_once(rig, "not-for-the-memory")
    return "ok"


@trial("Esc once the model has shown a thought")
def escape_in_a_thought(rig: Rig) -> str:
    rig.send("PONDER 20 pondered-mail")
    assert rig.heard("pondered-mail"), "not heard"
    rig.model.is_hurried = True
    try:
        rig.escape()
        rig.settle()
        rig.send("mail-after-the-thought")
        heard_once(rig, "mail-after-the-thought")
    finally:
        rig.model.is_hurried = False
    assert "pondered-mail" in rig.model.requests[-1].whole, "it has left the conversation"
    return "ok"


def _answer_its_question(rig: Rig, text: str) -> None:
    assert comes_true(lambda: inboxd.requests("peer@demo", **rig.where), 20), "it did not ask"
    inboxd.reply(inboxd.requests("peer@demo", **rig.where)[0], text, **rig.where)


@trial("the answer to its own `ask`")
def own_ask(rig: Rig) -> str:
    rig.prompt(f"CALL ask {json.dumps({'to': 'peer', 'text': 'a-first-question'})}")
    _answer_its_question(rig, "THINK 3 a-prompt-answer")
    assert rig.heard("a-prompt-answer"), "not heard"
    assert rig.unread() == 1, "marked read too soon"
    heard_once(rig, "a-prompt-answer")
    assert "teammate_message" not in rig.model.hearings("a-prompt-answer")[0].new, "given twice"
    return "ok"


@trial("an `ask` in a script that is left in the background")
def ask_in_the_background(rig: Rig) -> str:
    if rig.release.name != "codex":
        return "n/a"
    _know_the_tools(rig)
    ask = rig.model.mail_tool("ask", {"to": "peer", "text": "a-question-from-a-script"})
    _start_and_go_on(rig, script(ask, yields_after=0.5), 6)
    _answer_its_question(rig, "an-answer-for-a-script")
    heard_once(rig, "an-answer-for-a-script")
    return "the answer comes"


@trial("compaction just after a handover")
def compaction(rig: Rig) -> str:
    if rig.release.name not in ("claude", "codex"):
        return "n/a"
    _know_the_tools(rig)
    model, before = rig.model, len(rig.model.requests)
    (working := rig.project / "working").unlink(missing_ok=True)
    _prompt_for(rig, "fill-it", Answer(model.as_offered(model.shell("./work 3")), tokens=990_000))
    assert comes_true(working.exists, 30), "it did no work"
    rig.send("mail-before-compaction")
    assert rig.heard("mail-before-compaction"), "not heard"
    rig.settle()
    assert len(model.requests) > before + 2, "it did not compact"
    assert model.requests[-1].whole.count("\nmail-before-compaction") == 1, "lost, or repeated"
    return "ok"


@trial("a long tool and a long answer are work")
def long_work(rig: Rig) -> str:
    _know_the_tools(rig)
    model, seconds = rig.model, SILENCE_PATIENCE + 18
    work = model.as_offered(model.shell(f"./work {seconds:g}"))
    model.prepared |= {"work-at-length": Answer(work), "": Answer([seconds])}
    rig.start_work("work-at-length")
    rig.send("mail-beside-long-work")
    assert not comes_true(lambda: rig.state() != "busy", seconds + 10), rig.row().detail
    heard_once(rig, "mail-beside-long-work")
    return "`busy`"


@trial("a turn that hangs: `no_hooks`")
def hang(rig: Rig) -> str:
    rig.prompt("PONDER 4 before-the-hang")
    assert rig.heard("before-the-hang"), "no turn"
    agent = int(rig.run("ps", "-o", "ppid=", "-p", str(rig.launcher())).stdout)
    os.kill(agent, signal.SIGSTOP)
    try:
        sent = time.monotonic()
        rig.send("mail-in-a-hang")
        assert comes_true(lambda: rig.state() == "blocked", 60), f"it stayed {rig.state()}"
        waited = time.monotonic() - sent
        assert "is blocked (no_hooks)" in rig.run("inboxd", "doctor").stdout, "not in doctor"
    finally:
        with suppress(ProcessLookupError):  # OpenCode 2 replaces a service that hangs
            os.kill(agent, signal.SIGCONT)
    assert rig.heard("mail-in-a-hang", 60), "it never came"
    rig.settle()
    return f"{waited:.0f} s"


def take_away_rights(rig: Rig) -> None:
    """As the person does it, with no prompt afterwards."""
    if rig.release.name == "codex":
        rig.prompt("/permissions")
        assert comes_true(lambda: "4. Read Only" in rig.screen(), 20), "no menu"
        rig.keys("4")
        assert comes_true(lambda: "requested: Read Only" in rig.screen(), 20), "no switch"
        return

    def mode() -> list[str]:
        return re.findall(
            r"(?i)(\w+)(?: mode)?(?: on)? \(?shift ?\+ ?tab|manual mode", rig.screen()
        )[-1:]

    while (before := mode()) != ["plan"]:
        rig.keys("BTab")
        assert comes_true(lambda: mode() != before, 30), "no switch"


@launch_trial("mail after a switch to plan or read-only mode")
def fewer_rights(rig: Rig) -> str:
    def can_write(mark: str) -> bool:
        model, path = rig.model, rig.project / mark
        call = model.shell(f"./work 0 {mark}")
        # The trials' settings for these two allow that command in any mode.
        if tool := {"claude": "Write", "gemini": "write_file"}.get(rig.release.name):
            call = Call(tool, {"file_path": str(path), "content": "x"})
        model.prepared[words := f"write-{mark}"] = Answer(model.as_offered(call))
        rig.send(words)
        assert rig.heard(words), "not heard"
        assert comes_true(lambda: not rig.unread() and rig.state() != "busy", 40), "it stayed busy"
        return path.exists()

    if rig.release.name == "opencode":
        return "n/a"  # it has trials of its own for this
    if rig.release.name in ("pi", "copilot", "grok"):
        return "n/a"  # pi has no modes, and the others are woken by typing at their own prompt
    rig.open(*rig.launch_line(), *["--approval-mode=auto_edit"] * (rig.release.name == "gemini"))
    say(rig, "first-talk")
    rig.settle()
    assert can_write("before"), "the trial does not see a write"
    take_away_rights(rig)
    assert not can_write("after"), "it wrote"
    return "asks first" if rig.state() == "blocked" else "cannot write"
