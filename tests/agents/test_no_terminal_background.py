"""What an agent with no terminal says, asks and runs after its turn."""

import os
import shlex
import signal
from pathlib import Path

import pytest
from test_no_terminal import AGENT, ask, prompts, row, send

import inboxd
from lab.sandbox import wait_for
from support import is_running


@pytest.fixture
def start(box, demo):
    def start(*options):
        line = "--name", "w", "--agent", shlex.join(AGENT), *options
        return box.start("watch", "worker@demo", *line)

    yield start
    Path("done").touch()  # the jobs are in sessions of their own, and outlive their agent


def said_after(sent):
    """What has come in its thread since the turn's own answer."""
    return [each.text for each in inboxd.log(f"{sent.sender}@demo", thread=sent)[1:]]


def begin_job(text="JOB done"):
    sent = send(text)
    wait_for(lambda: f"{sent.id} runs in the background" in (row().detail or ""))
    wait_for(lambda: inboxd.log("lead@demo", thread=sent))
    return sent


@pytest.mark.parametrize("options", [("--idle-exit", "0"), ("--session", "message")])
def test_an_agent_stays_for_its_job_whose_result_goes_to_its_sender(start, options):
    start(*options)
    sent = begin_job()
    inboxd.ask("worker@demo", "hello", sender="other")
    assert is_running(prompts()[0]["pid"]) and row().state == "busy"
    Path("done").touch()
    assert wait_for(lambda: said_after(sent)) == ["the job has ended"]
    wait_for(lambda: not is_running(prompts()[0]["pid"]) and not row().detail)
    assert len(inboxd.log("other@demo")) == 1


def test_a_request_after_the_turn_is_asked_and_new_mail_waits_for_that_turn(start):
    start("--approvals-to", "other")
    sent = begin_job("JOB done LATER")
    Path("done").touch()
    (request,) = wait_for(lambda: inboxd.requests("other@demo"))
    later = send()
    wait_for(lambda: later.id in row().working_on)
    assert row().reason == "dialog" and len(prompts()) == 1
    inboxd.reply(request, approve=True)
    assert wait_for(lambda: said_after(sent)) == ["allow_once, the job has ended"]
    assert wait_for(lambda: inboxd.log("lead@demo", thread=later))[0].text == "turn 2"


def test_urgent_mail_interrupts_a_turn_of_the_agents_own(start):
    start("--approvals-to", "other", "--interrupt")
    sent = begin_job("JOB done LATER")
    Path("done").touch()
    wait_for(lambda: inboxd.requests("other@demo"))
    assert ask(priority="urgent") == "turn 2" and not inboxd.requests("other@demo")
    assert "no result will come" in wait_for(lambda: said_after(sent))[0]


@pytest.mark.parametrize("kills_the_agent", [True, False])
def test_a_sender_is_told_when_the_agent_ends_before_its_job(start, kills_the_agent):
    service, sent = start(), begin_job()
    os.kill(prompts()[0]["pid"] if kills_the_agent else service.pid, signal.SIGTERM)
    assert "no result will come" in wait_for(lambda: said_after(sent))[0]


def test_mail_waits_for_room_while_the_agents_have_jobs(start):
    start("--session", "message", "--concurrency", "1")
    sent, later = begin_job(), send()
    wait_for(lambda: "work in the background" in inboxd.why(later).deliveries[0].explanation)
    Path("done").touch()
    wait_for(lambda: inboxd.log("lead@demo", thread=later))
    assert said_after(sent) == ["the job has ended"]


def test_later_words_do_not_bring_back_what_was_erased(start):
    start()
    sent = begin_job("JOB done with sk-4f9a1c77")
    with pytest.raises(inboxd.TooLateError):  # it is erased all the same
        inboxd.unsend(sent, erase=True)
    Path("done").touch()
    assert wait_for(lambda: said_after(sent)) == ["the job has ended […]"]
