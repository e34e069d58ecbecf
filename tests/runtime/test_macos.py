"""What is particular to macOS, as far as it can be tried anywhere."""

import fcntl
import os
import plistlib
import socket
import sys
import threading

import psutil
import pytest

import inboxd
from inboxd.engine.detect import watcher
from inboxd.mailbox.settings import default_config, default_state_dir, projects_file
from inboxd.service import metrics
from lab.sandbox import INBOXD, wait_for
from support import hook_table, script, send, texts, watching

LIBRARY = "Library/Application Support/inboxd"
# Runs the job as launchd does, and prints the two lines of `launchctl print` that we read.
LAUNCHCTL = """
case "$1 $2" in
    "print gui/"*/inboxd)
        [ -e loaded ] || exit 113
        if [ -s code ]; then echo "	last exit code = $(cat code)"
        else echo "	pid = 4242"; echo "	last exit code = (never exited)"; fi ;;
    bootstrap*) touch loaded
        (./job 2>> Library/Logs/inboxd/startup.log; echo $? > code) >&- 2>&- & ;;
    bootout*) rm loaded ;;
esac
"""


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return str(path)


def test_the_readmes_config_is_read_unless_the_platforms_exists(box, mac):
    assert default_config() == str(box.home / LIBRARY / "config.toml")
    for folder in (".config/inboxd", LIBRARY):
        assert touch(box.home / folder / "config.toml") == default_config()


@pytest.mark.parametrize("place", [LIBRARY, "xdg/inboxd", ".config/inboxd"])
def test_the_projects_stay_where_they_are_whichever_config_is_written(box, mac, monkeypatch, place):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(box.home / "xdg"))
    listed = touch(box.home / place / "projects.json")
    for folder in (".config/inboxd", "xdg/inboxd", LIBRARY):
        touch(box.home / folder / "config.toml")
        assert projects_file() == listed


@pytest.mark.parametrize("folder", [LIBRARY, "xdg/inboxd"])
def test_a_journal_is_found_wherever_platformdirs_put_it(box, mac, monkeypatch, folder):
    monkeypatch.setenv("XDG_STATE_HOME", str(box.home / "xdg"))
    assert default_state_dir() == str(box.home / LIBRARY)
    touch(box.home / folder / "journal.sqlite3")
    assert default_state_dir() == str(box.home / folder)


def test_linux_follows_xdg(box, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    assert default_state_dir() == str(box.home / ".local/state/inboxd")
    monkeypatch.setenv("XDG_STATE_HOME", str(box.home / "xdg"))
    assert default_state_dir() == str(box.home / "xdg/inboxd")


def test_a_send_asks_for_a_full_sync_where_there_is_one(demo, monkeypatch):
    calls = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: calls.append(command))
    send()
    assert calls == [51, 51]


def test_a_large_team_is_deleted_within_256_descriptors(box):
    for number in range(400):
        box.put([], f"m{number}")
    box.run("team", "delete", "demo", via=["sh", "-c", 'ulimit -n 256; exec "$@"', "sh"])
    assert os.listdir(box.root) == []


@pytest.mark.parametrize("verb", ["read lead@demo --wait 60", "ask worker@demo ? --as lead"])
def test_a_waiting_command_can_poll(box, demo, verb):
    script(box, "broken/watchfiles.py", "raise ImportError")
    words = *verb.split(), "--poll", "0.05", "--json"
    waiter = box.spawn(INBOXD, *words, env={"PYTHONPATH": str(box.home / "broken")})
    wait_for(lambda: inboxd.status().subscriptions or box.entries())
    send("answer", "lead@demo", "worker")
    assert (waiter.popen.wait(60), waiter.texts()) == (0, ["answer"])


@pytest.fixture
def unproved(mac):
    watcher._do_events_come.cache_clear()
    yield
    watcher._do_events_come.cache_clear()


def test_waits_that_hear_nothing_leave_no_watch_and_no_thread(demo, unproved):
    def held():
        return psutil.Process().num_threads(), psutil.Process().num_fds()

    def wait_once():
        with inboxd.Observer("worker@demo") as observer:
            observer.look(0)

    wait_once()
    before = held()
    for _ in range(10):
        wait_once()
    wait_for(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))


def test_where_watches_are_deaf_only_one_is_opened_and_none_is_closed(demo, unproved, monkeypatch):
    class Deaf:
        def __init__(self, *_):
            opened.append(self)

        def watch(self, *_):
            return "timeout"

        close = pytest.fail

    opened = []
    monkeypatch.setattr(watcher, "RustNotify", Deaf)
    for text in ("one", "two"):
        with watching(mark_read=True) as seen:
            send(text)
            assert seen.wait(1) == [text]
    assert len(opened) == 1


def test_a_watch_that_never_starts_hangs_nothing(demo, logs, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(watcher, "_open", lambda _: release.wait(60))
    monkeypatch.setattr(watcher, "_PATIENCE", 0.05)
    try:
        assert inboxd.read("worker@demo", wait=0.1) == []
        with watching() as seen:
            send()
            seen.wait(1)
        assert (texts(seen), logs("fault")[0]["kind"]) == (["hello"], "watch")
    finally:
        release.set()


def test_a_job_that_dies_at_its_start_fails_the_install_and_says_why(box):
    box.env["PATH"] = f"{script(box, 'bin/launchctl', LAUNCHCTL).parent}:{box.env['PATH']}"
    script(box, "job", "echo 'Fatal Python error: Operation not permitted' >&2; exit 78")
    said = box.run("service", "install", "--launchd", code=1).stderr
    assert "does not stay up: its last exit code was 78; it said: Fatal Python error" in said
    assert "with no hook in" in said
    (status,) = box.json("service", "status", "--launchd", code=1)
    assert status["last_exit_code"] == 78
    agent = plistlib.loads((box.home / "Library/LaunchAgents/inboxd.plist").read_bytes())
    assert agent["StandardErrorPath"] == str(box.home / "Library/Logs/inboxd/startup.log")


def test_install_warns_of_a_protected_folder_and_of_a_grace_that_is_cut(box):
    program = script(box, "Documents/handle", "true")
    box.config.write_text("grace = 120\n" + hook_table(command=[str(program)]))
    said = box.run("service", "install", "--launchd", "--print", "--config", box.config).stderr
    assert f"which holds {program}" in said
    assert "use 50 or less" in said


def test_the_metrics_server_looks_no_name_up(monkeypatch):
    """That can take half a minute on a Mac."""
    monkeypatch.setattr(socket, "getfqdn", pytest.fail)
    with metrics._Server("127.0.0.1", 0) as server:
        assert server.base_environ["SERVER_NAME"] == "127.0.0.1"
