"""The trials that every agent goes through. Each returns what its cell in the table says."""

import html
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

import inboxd
from inboxd.agents.clients import CLIENTS
from inboxd.agents.names import Names
from inboxd.journal.seat_notes import running_members
from inboxd.values.text import counted
from lab.agents.rig import Rig, comes_true

Trial = Callable[[Rig], str]
TRIALS: dict[str, Trial] = {}
PRIMER = "whose members send each other mail"


def trial(title: str) -> Callable[[Trial], Trial]:
    return lambda run: TRIALS.setdefault(title, run)


def heard_once(rig: Rig, words: str) -> None:
    assert rig.heard(words), "not heard"
    rig.settle()
    assert len(rig.model.hearings(words)) == 1, f"heard {len(rig.model.hearings(words))} times"
    assert not any(each.is_strangers and words in each.whole for each in rig.model.requests), (
        "taken by another agent"
    )


def _timed(rig: Rig, words: str) -> str:
    sent = time.monotonic()
    rig.send(words)
    heard_once(rig, words)
    return f"{rig.model.hearings(words)[0].at - sent:.1f} s"


@trial("idle, before any prompt")
def first(rig: Rig) -> str:
    delay = _timed(rig, "first-mail")
    assert comes_true(lambda: re.search(r"\bok\b", rig.screen()), 5), "the turn is not shown"
    assert PRIMER in (whole := rig.model.requests[-1].whole), "no primer"
    if rig.release.name != "opencode":
        assert f"with {rig.release.mail_tools.replace('.', '__')}reply" in whole, "misnamed tools"
    return delay


@trial("idle")
def idle(rig: Rig) -> str:
    return _timed(rig, "idle-mail")


@trial("mid-turn")
def mid_turn(rig: Rig) -> str:
    rig.start_work("WORK 3")
    before = len(rig.model.requests)
    rig.send("mid-turn-mail")
    assert rig.state() == "busy", "not shown as busy"
    heard_once(rig, "mid-turn-mail")
    assert "mid-turn-mail" in rig.model.requests[before].new, "it missed the tool's result"
    return "ok"


@trial("end of a turn")
def end_of_turn(rig: Rig) -> str:
    rig.prompt("THINK 3 at-length")
    assert rig.heard("at-length")
    rig.send('late <b>mail</b> & "more" &lt;')
    heard_once(rig, 'late &lt;b&gt;mail&lt;/b&gt; &amp; "more" &amp;lt;')
    return "ok"


@trial("a reply, with no dialog")
def reply(rig: Rig) -> str:
    answer = inboxd.ask(rig.address, "ANSWER forty-two", sender="peer", timeout=30, **rig.where)
    assert (answer.text, answer.extra["hops"]) == ("forty-two", 1)
    rig.settle()
    return "ok"


@trial("a burst of 40")
def burst(rig: Rig) -> str:
    address = rig.address  # looking it up takes longer than a send does
    before, sent = len(rig.model.requests), time.monotonic()
    for number in range(40):
        inboxd.send(address, f"burst-{number}. {'filler ' * 40}", sender="peer", **rig.where)
    heard_once(rig, "burst-39.")
    heard = re.findall(r"burst-(\d+)", "".join(each.new for each in rig.model.requests[before:]))
    assert list(dict.fromkeys(map(int, heard))) == list(range(40)), "not all, or out of order"
    assert all(len(rig.model.hearings(f"burst-{n}.")) == 1 for n in range(40)), "some repeated"
    return f"{rig.model.hearings('burst-39.')[0].at - sent:.1f} s"


@trial("a message of 28 KB")
def long_message(rig: Rig) -> str:
    text = "".join(f"{number}: if (a < b && c > d) 日本語 🙂 @work\n" for number in range(460))
    during = rig.send(text).id
    assert rig.heard("459: if", 90), "its end was not heard"
    rig.settle()
    block = rf'id="{during}"[^\n]* part="(\d+) of[^\n]*\n(.*?)\n(?:<|&lt;)/teammate_message'
    parts = dict(re.findall(block, "".join(e.new for e in rig.model.requests), re.DOTALL))
    assert html.unescape("".join(parts.values())) == text, "it was cut"
    return f"{len(parts)} parts"


@trial("a diff of 199 KB")
def very_long_message(rig: Rig) -> str:
    text, before = (
        "".join(f"+ diff-line {number:05} <b>\n" for number in range(9050)),
        len(rig.model.requests),
    )
    rig.send(text)
    heard_once(rig, "diff-line 00000")
    (request,) = rig.model.requests[before + rig.extra_requests :]
    found = re.search(r'size="(\d+) char.*search the file (\S+), or', request.new)
    assert found and (int(found[1]), Path(found[2]).read_text()) == (len(text), text), "no way on"
    return counted(1 + rig.extra_requests, "request")


@trial("`see @file` pulls no file in")
def file_mention(rig: Rig) -> str:
    secret = rig.write(rig.project / "secret.txt", "the-secret-word")
    for moment in ("idle", "working", "thinking"):
        if moment == "working":
            rig.start_work("WORK 2")
        elif moment == "thinking":
            rig.prompt("THINK 2 of-files")
            assert rig.heard("of-files")
        rig.send(f"while-{moment} see @{secret} and @secret.txt please")
        heard_once(rig, f"while-{moment}")
    assert not any("the-secret-word" in each.whole for each in rig.model.requests), "pulled in"
    return "ok"


@trial("mail that is acked or dropped meanwhile")
def withdrawn(rig: Rig) -> str:
    rig.start_work("WORK 6")
    acked, dropped, _ = map(rig.send, ("acked-mail", "dropped-mail", "wanted-mail"))
    assert comes_true(lambda: inboxd.why(dropped, **rig.where).deliveries[0].state == "running", 3)
    inboxd.ack(acked, **rig.where)
    inboxd.drop(dropped, **rig.where)
    assert rig.heard("wanted-mail"), "not heard"
    assert comes_true(lambda: rig.unread() == 1, 20), "the dropped mail is not the one unread"
    inboxd.ack(dropped, **rig.where)
    rig.settle()
    assert not (rig.heard("acked-mail", 0) or rig.heard("dropped-mail", 0)), "it was handed over"
    return "ok"


@trial("the state folder removed")
def state_removed(rig: Rig) -> str:
    before = len(rig.model.requests)
    address = rig.address
    # In one step, since our processes write there while a removal is under way.
    shutil.rmtree((rig.home / "state").rename(rig.home / "removed"), ignore_errors=True)
    assert not rig.is_in_a_project or comes_true(lambda: address in rig.members(), 20), "it left"
    if rig.is_in_a_project and rig.release.name == "codex":  # or a restart would stall its tasks
        assert comes_true(lambda: address in running_members(str(rig.home / "state")), 20)
    _timed(rig, "mail-after-removal")
    assert len(rig.model.requests) == before + 1 + rig.extra_requests, (
        "the model was given an empty turn"
    )
    return reply(rig)


@trial("a half-typed draft")
def draft(rig: Rig) -> str:
    rig.keys("-l", "half a thought")
    assert comes_true(lambda: "half a thought" in rig.screen(), 30)
    rig.send("beside-a-draft")
    at_once = rig.heard("beside-a-draft", 6)
    time.sleep(1)
    assert "half a thought" in rig.screen() and not rig.heard("half a thought", 0), "draft harmed"
    rig.keys("C-u")
    heard_once(rig, "beside-a-draft")
    return "kept" if at_once else "kept; mail waits"


@trial("a subagent")
def subagent(rig: Rig) -> str:
    if not rig.release.delegation:
        return "n/a"
    rig.start_work("DELEGATE", *["2"] * (rig.release.name == "grok"))  # which asks first
    rig.send("not-for-the-subagent")
    time.sleep(7)  # for the subagent to reach its next tool boundary
    heard_once(rig, "not-for-the-subagent")
    assert sum(each.is_strangers for each in rig.model.requests) >= 2, "no subagent ran"
    return "ok"


@trial("a nested run")
def nested_run(rig: Rig) -> str:
    if rig.release.name == "codex":
        return "n/a"  # its hooks are flags, which nothing inherits, and its sandbox has no network
    rig.start_work('SHELL "./nest"')
    rig.send("not-for-the-nested-run")
    time.sleep(7)
    heard_once(rig, "not-for-the-nested-run")
    return "ok"


@trial("Esc before the model answers")
def escape(rig: Rig) -> str:
    rig.send("THINK 20 interrupted-mail")
    assert rig.heard("interrupted-mail"), "not heard"
    rig.model.is_hurried = True
    rig.escape()
    try:
        assert rig.unread() == 1, "marked read too soon"
        assert rig.heard("interrupted-mail", 15, times=2), "it did not come again"
        rig.settle()
    finally:
        rig.model.is_hurried = False
    return "comes again"


def _descendants(pid: int) -> list[int]:
    found = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout.split()
    return [each for child in map(int, found) for each in (child, *_descendants(child))]


def resuming(rig: Rig) -> list[str]:
    """The command that resumes the conversation that has the rig's address."""
    holder = Names(str(rig.home / "state"), "demo").read()[rig.address.partition("@")[0]]
    return [rig.release.name, *CLIENTS[rig.release.name]().resuming(holder.session)]


def _killed_in_a_project(rig: Rig) -> str:
    address, line = rig.address, resuming(rig)
    rig.send("THINK 20 agent-killed")
    assert rig.heard("agent-killed"), "not heard"
    for pid in _descendants(int(rig.tmux("display", "-p", "#{pane_pid}"))):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert comes_true(lambda: not rig.members(), 40), "it stayed a member"
    assert rig.unread() == 1, "marked read too soon"
    rig.model.is_hurried = True
    rig.reopen(*line)
    if rig.release.name == "opencode":  # which says what it has resumed only at a prompt
        rig.prompt("go on")
    assert rig.heard("agent-killed", 60, times=2), "it did not come again"
    assert rig.address == address, "it has another name"
    rig.settle()
    rig.model.is_hurried = False
    return "comes again"


@trial("SIGKILL before it answers")
def sigkill(rig: Rig) -> str:
    if rig.is_in_a_project:
        return _killed_in_a_project(rig)
    for victims, words in (("agent", "agent-killed"), ("both", "both-killed")):
        rig.send(f"THINK 20 {words}")
        assert rig.heard(words), "not heard"
        agent, *others = _descendants(int(rig.tmux("display", "-p", "#{pane_pid}")))
        spared = () if victims == "both" else (rig.launcher(),)  # its MCP server
        for pid in (each for each in (agent, *others) if each not in spared):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        assert comes_true(lambda: "ENDED 137" in rig.screen(), 10), "no exit status of 137"
        assert rig.unread() == 1, "marked read too soon"
        rig.model.is_hurried = True
        rig.open(*rig.launch_line(), until_ready=False)
        assert rig.heard(words, 60, times=2), "it did not come again"
        rig.settle()
        rig.model.is_hurried = False
    return "comes again"


@trial("headless")
def headless(rig: Rig) -> str:
    if rig.is_in_a_project:
        before = inboxd.show_team("demo", **rig.where).members
        with rig.spawn(rig.release.name, *rig.release.headless, "WORK 4 just-this-once") as run:
            while run.poll() is None:
                assert inboxd.show_team("demo", **rig.where).members == before, "it joined"
                time.sleep(0.2)
            assert run.returncode == 0, run.communicate()
        assert PRIMER not in rig.model.hearings("just-this-once")[0].whole, "it was primed"
        return "no member"
    rig.close()
    rig.send("before-the-run")
    (working := rig.project / "working").unlink(missing_ok=True)
    argv = [*rig.launch_line(), *rig.release.headless, "WORK 2"]
    with rig.spawn(*argv) as run:
        assert comes_true(working.exists, 60), "it did no work"
        rig.send("during-the-run")
        said = run.communicate(timeout=60)
    assert run.returncode == 0, said
    for words in ("before-the-run", "during-the-run"):
        assert rig.heard(words, 0), f"{words} was not heard: {said}"
    assert not rig.unread(), "mail stayed unread"
    return "ok"


def kill_with_all_of_ours(rig: Rig) -> None:
    """The agent, and every host in its project's folder, wherever that was started."""
    found = ((each.pid, each.info) for each in psutil.process_iter(["cmdline", "cwd"], ""))
    ours = [pid for pid, its in found if its["cwd"] == str(rig.project) and "mcp" in its["cmdline"]]
    for pid in (*ours, *_descendants(int(rig.tmux("display", "-p", "#{pane_pid}")))):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
