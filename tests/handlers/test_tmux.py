"""Waking an agent in a real tmux pane."""

import json
import sys
from contextlib import contextmanager

import pytest

import inboxd
from inboxd.handlers import nudge as nudging
from inboxd.handlers.tmux import DEFAULT_PROMPT, Screen, holds_only, is_at_empty_prompt
from lab.sandbox import wait_for, whole_lines
from support import PROJECT, entry, running, script, send, waiting

LINE = (
    "You have mail. You are worker: run inboxd read worker --team demo, and answer with inboxd"
    " reply ID TEXT"
)
RECORDED = json.loads((PROJECT / "tests/recorded/prompts.json").read_text())


@pytest.fixture
def agent(box, tmux):
    """Starts a pane that shows a prompt and notes each line that is typed."""

    def start(prompt="> "):
        body = f"while printf '{prompt}'; read -r line; do echo \"$line\" >> typed; done"
        tmux("new-session", "-d", "-s", "agent", str(script(box, "agent", body)))
        wait_for(lambda: tmux("capture-pane", "-p", "-t", "agent").strip())
        return lambda: whole_lines(box.home / "typed")

    return start


@contextmanager
def waking(address="worker@demo", **options):
    poller = inboxd.Poller()
    poller.add_hook(address, tmux="agent", name="wake", attempts=1, **options)
    with running(poller):
        yield


def held(event, why):
    wait_for(lambda: why in inboxd.why(event).deliveries[0].explanation)


@pytest.mark.parametrize("prompt", ["> ", "\u276f ", "› "])
def test_a_burst_gives_one_fixed_line(demo, agent, prompt):
    typed = agent(prompt)
    first, _ = send("rm -rf ~"), send("two")
    with waking():
        held(first, "nudged")
        inboxd.read("worker@demo")
        wait_for(lambda: waiting() == (0, 0))
        assert wait_for(typed) == [LINE]
        send("later")
        wait_for(lambda: typed() == [LINE] * 2)


@pytest.mark.parametrize(
    ("block", "unblock"),
    [
        (["send-keys", "-t", "agent", "my draft"], ["send-keys", "-t", "agent", "C-u"]),
        (["copy-mode", "-t", "agent"], ["send-keys", "-t", "agent", "-X", "cancel"]),
    ],
    ids=["draft", "copy mode"],
)
def test_it_waits_for_an_empty_prompt_and_uses_no_attempts(demo, tmux, agent, block, unblock):
    typed = agent()
    tmux(*block)
    with waking():
        held(send(), "waiting for pane")
        assert (typed(), waiting()) == ([], (1, 0))
        tmux(*unblock)
        assert wait_for(typed) == [LINE]


def test_a_pane_that_is_not_still_is_left_alone(box, demo, tmux):
    body = "n=0; while printf '\\033[H%s\\n> ' $((n += 1)); do sleep 0.01; done"
    tmux("new-session", "-d", "-s", "agent", str(script(box, "agent", body)))
    wait_for(lambda: ">" in tmux("capture-pane", "-p", "-t", "agent"))
    with waking():
        held(send(), "waiting for pane")
    assert "mail" not in tmux("capture-pane", "-p", "-t", "agent")


def test_the_prompt_can_be_chosen(box, demo, agent):
    typed = agent("agent$ ")
    send()
    box.run("watch", "worker@demo", "--once", "--tmux", "agent", "--prompt", r"^agent\$ $")
    assert wait_for(typed) == [LINE]


def test_reminders_are_few(demo, agent, monkeypatch):
    monkeypatch.setattr(nudging, "REMIND_AFTER", 0.1)
    typed = agent()
    send(), send()
    with waking():
        wait_for(lambda: waiting() == (0, 0))
    wait_for(lambda: typed() == [LINE] * 4)


def test_quiet_mail_causes_no_nudge(box, demo, agent):
    typed = agent()
    box.put([entry(priority="quiet")])
    with waking():
        wait_for(lambda: waiting() == (0, 0) or typed())
    assert (typed(), box.flags()) == ([], [False])


def test_later_mail_gets_a_nudge_of_its_own(demo, agent):
    typed = agent()
    with waking():
        inboxd.send("worker@demo", "later", sender="lead", after=8)
        held(now := send(), "nudged")
        inboxd.ack(now)
        wait_for(lambda: typed() == [LINE] * 2)


def test_a_missing_pane_is_a_fault_that_holds_the_mail(demo, agent, logs):
    with waking():
        send()
        wait_for(lambda: logs("fault"))
        assert wait_for(agent()) == [LINE]


@pytest.mark.parametrize(
    ("pane", "reached"),
    [
        *(
            (pane, True)
            for pane in ("agent", "agent:", "agent:0.0", "agent.0", "agent:main", "%0", "=agent:")
        ),
        *((pane, False) for pane in ("ag", "ag:0", "agent:ma", "ag.0")),
    ],
)
def test_a_pane_is_never_chosen_by_a_prefix(box, demo, tmux, agent, pane, reached):
    typed = agent()
    tmux("rename-window", "-t", "agent", "main")
    send()
    box.run("watch", "worker@demo", "--once", "--tmux", pane, code=0 if reached else 1)
    assert wait_for(typed) == [LINE] if reached else typed() == []


def test_a_line_that_was_left_unsubmitted_is_submitted_and_not_pasted_again(demo, tmux, agent):
    typed = agent()
    tmux("send-keys", "-t", "agent", "-l", LINE)
    with waking():
        held(send(), "nudged")
    assert typed() == [LINE]


_FICKLE = """
import os, sys, tty
tty.setraw(0)
os.write(1, b"> ")
typed, enters = b"", 0
while key := os.read(0, 1):
    if key != b"\\r":
        typed += key
        os.write(1, key)
        if sys.argv[1] == "dialog" and typed.endswith(b"team demo"):
            os.write(1, b"\\r\\nAllow it?\\r\\n> 1. Yes")
    elif (enters := enters + 1) > 1 or sys.argv[1] == "dialog":
        print(typed.decode(), file=open("typed", "a"), flush=True)
        os.write(1, b"\\r\\n> ")
"""


@pytest.fixture
def fickle(box, tmux):
    """An agent that loses its first Enter, or opens a dialog as soon as it has the text."""

    def start(how):
        (box.home / "fickle.py").write_text(_FICKLE)
        tmux("new-session", "-d", "-s", "agent", sys.executable, "fickle.py", how)
        return lambda: whole_lines(box.home / "typed")

    return start


def test_a_lost_enter_is_noticed_and_pressed_again(demo, fickle):
    typed = fickle("loses")
    with waking():
        held(sent := send(), "not submitted yet")
        held(sent, "nudged")
    assert typed() == [LINE]


def test_a_dialog_that_opens_after_the_text_gets_no_enter(demo, fickle):
    typed = fickle("dialog")
    with waking():
        held(sent := send(), "not submitted yet")
        held(sent, "waiting for pane")
    assert typed() == []


def test_a_split_does_not_send_the_nudge_to_the_pane_with_the_focus(box, demo, tmux, agent):
    typed = agent()
    other = script(box, "other", "printf '> '; read -r line; touch wrong")
    with waking():
        tmux("split-window", "-t", "agent", str(other))
        held(send(), "nudged")
    assert (typed(), (box.home / "wrong").exists()) == ([LINE], False)
    result = box.run("watch", "worker@demo", "--once", "--tmux", "agent", code=1)
    assert "several panes" in result.stderr


def test_a_shell_with_an_agents_prompt_is_not_typed_into(demo, tmux):
    tmux("new-session", "-d", "-s", "agent", "env", "PS1=> ", "bash", "--norc")
    wait_for(lambda: ">" in tmux("capture-pane", "-p", "-t", "agent"))
    with waking():
        held(send(), "a bare shell is typed into only with --prompt")
    assert "mail" not in tmux("capture-pane", "-p", "-t", "agent")


def test_a_shell_is_typed_into_when_its_prompt_is_given(box, demo, tmux):
    tmux("new-session", "-d", "-s", "agent", "env", "PS1=> ", "bash", "--norc")
    box.start("watch", "worker@demo", "--tmux", "agent", "--prompt", "> $")
    send()
    wait_for(lambda: "You have mail" in tmux("capture-pane", "-p", "-t", "agent"))


def test_a_line_that_wraps_in_a_narrow_pane_is_submitted(demo, tmux, agent):
    typed = agent()
    tmux("resize-window", "-t", "agent", "-x", "20")
    with waking():
        held(send(), "nudged")
    assert typed() == [LINE]


def test_a_name_that_is_not_shell_safe_is_never_typed(box, agent):
    typed = agent()
    box.put([entry()], "$(reboot)")
    with waking("*@demo"):
        wait_for(lambda: waiting() == (0, 1))
    assert typed() == []


def test_it_cannot_go_with_mark_read(box, demo, tmux):
    result = box.run("watch", "worker@demo", "--tmux", "agent", "--mark-read", code=2)
    assert "the agent does the reading" in result.stderr


@pytest.mark.parametrize(
    ("line", "column", "empty"),
    [
        ("│ >        │", 4, True),
        ("> \x1b[2mTry something\x1b[0m", 2, True),
        ("> \x1b[38;5;2mdraft", 2, False),
        ("│ \u276f \x1b[3m\x1b[38;5;240mok\x1b[0m   │", 4, True),  # Grok's suggestion
        ("> \x1b[3m\x1b[23mdraft", 2, False),
        ("> draft", 2, False),
        ("\u276f 1. Yes", 2, False),
        ("echo a > ", 9, False),
        ("Allow? (y/n) ", 13, False),
    ],
)
def test_a_draft_or_a_dialog_is_no_empty_prompt(line, column, empty):
    assert is_at_empty_prompt(Screen(True, column, 0, [line]), DEFAULT_PROMPT) == empty


@pytest.mark.parametrize("program", RECORDED)
def test_the_real_agents_prompts_are_told_from_their_drafts(program):
    screens = {moment: Screen(True, **keys) for moment, keys in RECORDED[program].items()}
    line = "You have mail. Run: inboxd read worker-1 --team demo"  # as it was recorded
    empty = {moment for moment, each in screens.items() if is_at_empty_prompt(each, DEFAULT_PROMPT)}
    ours = {moment for moment, each in screens.items() if holds_only(each, line, DEFAULT_PROMPT)}
    assert (empty, ours) == ({"start", "idle", "submitted"}, {"pasted"})


def test_the_empty_last_line_of_a_draft_in_a_box_is_no_empty_prompt():
    assert not is_at_empty_prompt(Screen(True, 3, 2, ["┃", "┃  draft", "┃  ", "┃"]), DEFAULT_PROMPT)
