"""Waking an agent in a real tmux pane."""

import re
from contextlib import contextmanager

import pytest

import inboxd
from inboxd.handlers import tmux as nudging
from lab.sandbox import wait_for, whole_lines
from support import entry, running, script, send, waiting

LINE = "You have mail. Run: inboxd read worker@demo"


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


def test_a_kill_in_mid_nudge_leaves_no_draft(box, demo, tmux, agent):
    typed = agent()
    watcher = box.start("watch", "worker@demo", "--tmux", "agent")
    send()
    wait_for(lambda: "You have" in tmux("capture-pane", "-p", "-t", "agent"), every=0)
    watcher.kill()
    assert wait_for(typed) == [LINE]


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
        ("> draft", 2, False),
        ("\u276f 1. Yes", 2, False),
        ("echo a > ", 9, False),
        ("Allow? (y/n) ", 13, False),
    ],
)
def test_a_draft_or_a_dialog_is_no_empty_prompt(line, column, empty):
    screen = nudging.Screen(True, column, 0, [line])
    assert nudging.is_at_empty_prompt(screen, re.compile(nudging.DEFAULT_PROMPT)) == empty
