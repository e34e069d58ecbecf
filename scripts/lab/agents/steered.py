"""Trials of urgent and quiet mail, of what the person sees, and of each reason to be blocked."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import inboxd
from inboxd.agents.chatter import FREE_TURNS
from inboxd.agents.clients import CLIENTS
from inboxd.agents.parcels import REMINDER
from lab.agents.releases import RELEASES
from lab.agents.rig import Rig, comes_true
from lab.agents.stories import story
from lab.agents.trials import Trial, heard_once

TRIALS: dict[str, Trial] = {}


def trial(title: str) -> Callable[[Trial], Trial]:
    return lambda run: TRIALS.setdefault(title, run)


def is_shown_blocked(rig: Rig, reason: str, seconds: float = 20) -> None:
    assert comes_true(lambda: rig.row().reason == reason, seconds), f"it is {rig.state()}"
    assert f"is blocked ({reason})" in rig.run("inboxd", "doctor").stdout, "not in doctor"


@trial("the terminal's line")
def terminals_line(rig: Rig) -> str:
    rig.send("the-gist\x1b[2J\x07 of\nit")
    if not CLIENTS[rig.release.name].courier.shows_lines_at:
        heard_once(rig, "the-gist")
        return "it shows none"
    assert comes_true(lambda: "Mail from peer: the-gist of it" in rig.screen(), 40), "not shown"
    heard_once(rig, "the-gist")
    assert not any("Mail from peer" in each.whole for each in rig.model.requests), "the model saw"
    row = rig.row()
    assert (row.agent, row.folder) == (rig.release.name, str(rig.project)) and row.branch, row
    if rig.release.name == "codex":
        titles = (rig.home / ".codex/session_index.jsonl").read_text()
        assert "the-gist" in json.loads(titles.splitlines()[-1])["thread_name"], titles
    return "ok"


@trial("urgent, before two calls at once")
def urgent(rig: Rig) -> str:
    (working := rig.project / "working").unlink(missing_ok=True)
    rig.prompt("THINK 5 WORK 1 TWICE about-to-push")
    assert rig.heard("about-to-push"), "no turn"
    before = len(rig.model.requests) + rig.extra_requests
    for number in range(3):
        rig.send(f"ci-log-{number} {'filler ' * 1000}")
    rig.send("STOP-do-not-push", priority="urgent")
    heard_once(rig, "STOP-do-not-push")
    assert not working.exists(), "a tool ran"
    assert "STOP-do-not-push" in rig.model.requests[before].new, "it was not in the next request"
    assert all(len(rig.model.hearings(f"ci-log-{n}")) == 1 for n in range(3)), "the rest went wrong"
    rig.start_work("WORK 1")
    rig.settle()
    return "neither runs"


@trial("quiet")
def quiet(rig: Rig) -> str:
    before = len(rig.model.requests)
    rig.send("quiet-while-idle", priority="quiet")
    assert not rig.heard("quiet-while-idle", 4), "it woke the agent"
    if rig.extra_requests:
        rig.start_work("WORK 1")
        heard_once(rig, "quiet-while-idle")
        return "comes with a tool's result"
    rig.prompt("THINK 3 some-thought")
    assert rig.heard("quiet-while-idle"), "it did not come with the prompt"
    rig.send("quiet-in-mid-turn", priority="quiet")
    assert not rig.heard("quiet-in-mid-turn", 8), "it prolonged the turn"
    assert (len(rig.model.requests), rig.state()) == (before + 1, "idle")
    rig.send("ordinary-mail")
    heard_once(rig, "quiet-in-mid-turn")
    assert len(rig.model.requests) == before + 2, "it did not come with the next mail"
    return "ok"


@trial("unsent while the agent works")
def unsent(rig: Rig) -> str:
    rig.start_work("WORK 4")
    regretted, wanted = rig.send("regretted-mail"), rig.send("mail-that-stands")
    assert comes_true(lambda: inboxd.why(wanted, **rig.where).deliveries[0].state == "running", 3)
    inboxd.unsend(regretted, **rig.where)
    heard_once(rig, "mail-that-stands")
    assert not rig.heard("regretted-mail", 0), "it was handed over"
    assert rig.run("inboxd", "unsend", wanted.id).returncode == 1, "it was not too late"
    return "ok"


@trial("an `ask` that is left unanswered")
def reminded(rig: Rig) -> str:
    with suppress(inboxd.TimedOutError):
        inboxd.ask(rig.address, "any-news", sender="peer", timeout=1, **rig.where)
    heard_once(rig, REMINDER)
    inboxd.ask(rig.address, "ANSWER none", sender="peer", timeout=30, **rig.where)
    time.sleep(2)
    heard_once(rig, REMINDER)
    return "reminded once"


@trial("a task: answered, and ignored")
def tasks(rig: Rig) -> str:
    def state_of(task: inboxd.Event) -> inboxd.Task:
        return next(each for each in inboxd.tasks(all=True, **rig.where) if each.id == task.id)

    answered = rig.send("ANSWER task-done", task=True)
    assert comes_true(lambda: state_of(answered).state == "done", 40), "not answered"
    rig.settle()
    ignored = rig.send("an-ignored-task", task=True)
    assert comes_true(lambda: state_of(ignored).state == "stalled", 60), "it did not stall"
    assert len(rig.model.hearings(f"Answer {ignored.id}")) == 1, "not reminded once"
    words = state_of(ignored).last_words
    inboxd.close_tasks(ignored, **rig.where)
    rig.settle()
    return "ok" if (words or "").endswith("ok") else "no last words"


@trial("Esc while its own `ask` waits")
def ask_cut_short(rig: Rig) -> str:
    rig.prompt(f"CALL ask {json.dumps({'to': 'peer', 'text': 'a-question'})}")
    assert comes_true(lambda: inboxd.requests("peer@demo", **rig.where), 20), "it did not ask"
    time.sleep(1)
    rig.escape()
    time.sleep(3)
    inboxd.reply(inboxd.requests("peer@demo", **rig.where)[0], "a-late-answer", **rig.where)
    heard_once(rig, "a-late-answer")
    return "the answer comes"


NEEDS_PERMISSION = {
    "claude": ("Bash", {"command": "touch asked"}),
    "codex": (
        "exec_command",
        {"cmd": "touch asked", "sandbox_permissions": "require_escalated", "justification": "?"},
    ),
    "copilot": ("bash", {"command": "touch asked", "description": "ask"}),
    "gemini": ("write_file", {"file_path": "asked", "content": "x"}),
    "grok": ("run_terminal_command", {"command": "rm -f asked", "description": "ask"}),
    "opencode": ("read", {"filePath": "/etc/passwd"}),
    "opencode2": ("read", {"path": ".env"}),
    "qwen": ("write_file", {"file_path": "/srv/asked", "content": "x"}),
}  # fmt: skip


def answers_at_the_terminal(rig: Rig) -> tuple[str, str]:
    """The keys for No and for Yes."""
    return ("C-c", "3") if rig.release.name == "grok" else ("Escape", "Enter")


@trial("a permission dialog: `dialog`")
def dialog(rig: Rig) -> str:
    if rig.release.name == "pi":
        return "n/a"  # it never asks
    tool, arguments = NEEDS_PERMISSION[rig.release.label]
    Path("/srv/asked").unlink(missing_ok=True)  # Qwen would not overwrite an earlier trial's file
    for key in answers_at_the_terminal(rig):
        rig.prompt(f"USE {tool} {json.dumps(arguments)}")
        is_shown_blocked(rig, "dialog")
        time.sleep(1)
        rig.keys(key)
        assert comes_true(lambda: rig.state() == "idle", 20), f"{key}: it stayed {rig.state()}"
        time.sleep(1)
    return "ok"


@trial("chatter: `loop`")
def chatter(rig: Rig) -> str:
    for turn in range(FREE_TURNS):
        rig.send(f"thanks-{turn}.", thread="politeness")
        assert rig.heard(f"thanks-{turn}."), f"turn {turn} did not come"
    rig.send("thanks-again", thread="politeness")
    is_shown_blocked(rig, "loop", 10)
    assert not rig.heard("thanks-again", 0), "it was not slowed"
    assert rig.heard("thanks-again", 25), "it did not come after its wait"
    last = rig.send("thanks-once-more", thread="politeness")
    is_shown_blocked(rig, "loop", 10)
    inboxd.retry(last, **rig.where)
    assert rig.heard("thanks-once-more", 15), "a retry did not end the wait"
    rig.settle()
    rig.send("thanks-at-last", thread="politeness")
    is_shown_blocked(rig, "loop", 10)
    rig.prompt("the-person-speaks")
    assert rig.heard("thanks-at-last", 15), "a prompt did not end the wait"
    rig.settle()
    return "ok"


@trial("an API that refuses: `limit`")
def outage(rig: Rig) -> str:
    model = rig.model
    model.refuses_with = 402  # most agents do not try this again by themselves
    try:
        mail = rig.send("mail-in-an-outage")
        is_shown_blocked(rig, "limit", 30)
        if rig.release.name == "grok":
            assert comes_true(lambda: "dismiss" in rig.screen(), 10), "it offers no credits"
            model.refuses_with = None
            rig.keys("X")
            assert rig.heard("mail-in-an-outage", 60), "it never came"
            rig.settle()
            return "comes once its offer is dismissed"
        # By then three turns have failed, and a fourth is yet to come.
        assert comes_true(lambda: model.refusals[-1] > model.refusals[0] + 20, 90), "no more tries"
        assert "is blocked (limit)" in inboxd.why(mail, **rig.where).explanation, "not in why"
    finally:
        model.refuses_with = None
    assert rig.heard("mail-in-an-outage", 60), "it never came"
    heard_once(rig, "mail-in-an-outage")
    return "comes after it"


@trial("an API that is overloaded")
def overloaded(rig: Rig) -> str:
    rig.model.refuses_with = 503
    try:
        rig.send("mail-while-overloaded")
        is_shown = comes_true(lambda: rig.row().reason == "limit", 20)
    finally:
        rig.model.refuses_with = None
    assert rig.heard("mail-while-overloaded", 90), "it never came"
    heard_once(rig, "mail-while-overloaded")
    return "`limit`" if is_shown else "`busy` while it retries"


@story("Two agents that ask each other at once both go on", "claude", "codex")
def asking_each_other(claude: Rig) -> str:
    with Rig(RELEASES["codex"], beside=claude) as codex, ThreadPoolExecutor() as pool:
        pairs = (claude, codex), (codex, claude)
        list(pool.map(lambda rig: rig.open(*rig.launch_line()), (claude, codex)))
        for asker, asked in pairs:
            question = {"to": asked.address, "text": f"ANSWER for-{asker.release.name}"}
            asker.prompt(f"THINK 4 CALL ask {json.dumps(question)}")
        for asker, _ in pairs:
            assert asker.heard(f"for-{asker.release.name}", 30, times=2), "no answer in time"
        assert any(rig.heard("has come for you", 0) for rig in (claude, codex)), "neither gave way"
    return "ok"


@story("A loop through the `ask` tool, under `--max-hops 4`", "claude", "codex")
def asking_for_ever(claude: Rig) -> str:
    with Rig(RELEASES["codex"], beside=claude) as codex:
        for rig in (claude, codex):
            rig.open(*rig.launch_line("--max-hops", "4"))
        claude.model.standing_order = "ask", {"to": "codex", "text": "ANSWER again"}
        claude.prompt("go on")
        assert claude.heard("max_hops is 4", 60), "it did not end"
        claude.model.standing_order = None
        return f"ends after {len(codex.model.hearings('ANSWER again'))} rounds"
