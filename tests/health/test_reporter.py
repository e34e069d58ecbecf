"""Faults that a program on the API reports, as other processes see them."""

import shutil

import pytest

import inboxd
from lab.machines import free_ports
from lab.sandbox import wait_for
from service.test_metrics import scrape

MAILER = """
import os, signal, sys, inboxd
with inboxd.Reporter("mailer") as reporter:
    reporter.report("smtp", "the server is away")
    reporter.report("disk", "the spool is full")
    if not os.fork():
        sys.exit()
    os.wait()
    print("reported")
    signal.pause()
"""


def errors():
    return inboxd.status().errors


def test_a_fault_shows_everywhere_outlasts_a_forked_child_and_ends_with_its_process(box, demo):
    (port,) = free_ports(1)
    box.config.write_text("")
    box.start("run", "--config", box.config, "--metrics", port)
    mailer = box.python(MAILER)
    wait_for(mailer.stdout.read_text)
    said = "mailer reports: the server is away; the spool is full"
    assert errors() == [f"the {said}"]
    assert [(each.kind, each.problem) for each in inboxd.doctor()] == [("mailer", f"The {said}.")]
    assert scrape(port)["inboxd_faults",] == 1
    with inboxd.Observer() as observer:
        assert observer.look().faults == [f"the {said}"]
        mailer.kill()
        wait_for(lambda: (snapshot := observer.look(1)) and not snapshot.faults)
    assert (errors(), inboxd.doctor(), scrape(port)["inboxd_faults",]) == ([], [], 0)
    with inboxd.Reporter("next"):
        assert list(box.state.glob("owners/faults-of-*")) == []


def test_each_change_is_logged_once_and_the_block_ends_the_rest(box, caplog):
    caplog.set_level("INFO", "inboxd")
    with inboxd.Reporter("mailer") as one, inboxd.Reporter("mailer") as other:
        for cause in ("away", "away", "refused", None, None):
            one.report("smtp", cause)
        other.report("smtp", "slow")
        assert (one.faults, other.faults) == ({}, {"smtp": "slow"})
        logged = [(event, keys.get("cause")) for event, keys in (r.inboxd for r in caplog.records)]
        assert errors() == ["the mailer reports: slow"]
    assert logged == [
        ("fault", "away"), ("fault", "refused"), ("fault_cleared", None), ("fault", "slow"),
    ]  # fmt: skip
    other.report("smtp", "too late")
    assert (errors(), list(box.state.glob("owners/*"))) == ([], [])


def test_a_fault_is_written_again_once_the_state_folder_allows(box):
    with inboxd.Reporter("mailer") as reporter:
        reporter.report("smtp", "away")
        shutil.rmtree(box.state)
        box.state.write_text("in the way")
        reporter.report("smtp", "away")
        box.state.unlink()
        reporter.report("smtp", "away")
        assert errors() == ["the mailer reports: away"]


def test_bad_arguments_are_refused(box):
    with pytest.raises(inboxd.UsageError, match="bad name"):
        inboxd.Reporter("two words")
    with pytest.raises(inboxd.UsageError, match="cause must be a string"):
        inboxd.Reporter("mailer").report("smtp", OSError())
