"""The doorbell, and the sweep that takes quiet files in turn."""

import json
import os
import signal
import time

import pytest

import inboxd
from inboxd.engine import core
from inboxd.engine.core import Core
from inboxd.engine.detect.detector import Detector
from inboxd.mailbox import stillness
from inboxd.mailbox.settings import resolve
from inboxd.values.address import EVERYONE, Inbox
from lab.sandbox import wait_for
from support import entry, send, waiting, watching


@pytest.fixture
def deaf(monkeypatch):
    """A poller with no file events, and no sweep or tick within the test's time."""
    monkeypatch.setattr(core, "_CALM_TICK", 3600)
    return inboxd.Poller(poll=3600)


def bells(box):
    return list((box.state / "bells").iterdir())


def test_a_send_and_a_retry_from_another_process_ring(box, demo, deaf):
    def handle(event):
        if len(seen) == 1:
            raise inboxd.Reject

    with watching(handler=handle, poller=deaf, name="w") as seen:
        box.run("send", "worker@demo", "hello", "--as", "lead")
        wait_for(lambda: waiting() == (0, 1))
        box.run("retry", "--all")
        assert seen.wait(2) == ["hello", "hello"]
    assert bells(box) == []


def test_a_dead_processs_bell_is_cleared_away(box, demo):
    box.start("watch").kill()
    assert len(bells(box)) == 1
    send()
    assert bells(box) == []


def test_a_full_bell_a_stray_file_and_no_folder_fail_no_send(box, demo):
    stopped = box.start("watch", "worker@demo", "--json")
    stopped.send_signal(signal.SIGSTOP)
    (bell,) = bells(box)
    with open(os.open(bell, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
        while pipe.write(b"junk\0"):
            pass
    (stray := bell.with_name("stray")).write_text("as it was")
    bell.with_name("folder").mkdir()
    send("one")
    inboxd.send("worker@demo", "two", sender="lead", state_dir=stray)
    stopped.send_signal(signal.SIGCONT)
    wait_for(lambda: stopped.texts() == ["one", "two"])
    assert stray.read_text() == "as it was"


@pytest.mark.parametrize(("config", "most_sweeps"), [("", 5), ("sweep = 2", 1), ("poll = 2", 1)])
def test_a_write_with_no_event_is_found_in_turn_or_with_an_explicit_sweep_at_once(
    box, monkeypatch, config, most_sweeps
):
    monkeypatch.setattr(stillness, "SETTLE", 0)
    monkeypatch.setattr(Detector, "_matters", lambda *_: False)
    inboxes = [Inbox(str(box.root), f"t{n // 10}", f"m{n % 10}") for n in range(400)]
    for each in inboxes:
        box.put([], each.member, each.team)
    box.config.write_text(config)
    with Core(resolve({"config": box.config}), [EVERYONE], watches=True) as engine, engine._guard:
        engine.start()
        detector = engine._ingest.detector

        def sweep():
            detector._sweep_at = 0
            return {scan.inbox for scan in engine._ingest.look(engine.journal)}

        def write_in_place(text):
            time.sleep(0.02)  # past the tick of the file system's clock
            for each in inboxes[::10]:
                with open(each.path, "w") as file:
                    json.dump([entry(text)], file)

        wait_for(lambda: not sweep())
        write_in_place("first")
        found = [sweep() for _ in range(most_sweeps)]
        assert set().union(*found) == set(inboxes[::10])
        assert (len(found[0]) < 40) == (not config)
        wait_for(lambda: not sweep())
        for text in ("second", "third", "fourth"):  # events have now proved unreliable
            write_in_place(text)
            assert sweep() == set(inboxes[::10])
            wait_for(lambda: not sweep())
