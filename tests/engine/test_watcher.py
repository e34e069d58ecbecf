"""Noticing mail wherever file events fall short, and reporting what cannot be read."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

import inboxd
from lab.sandbox import wait_for
from support import entry, events_only, linux_only, send, texts, watching


def test_events_alone_find_a_root_teams_and_inboxes_that_appear_later(box):
    with watching("*@*", poller=events_only()) as seen:
        for number in range(40):
            box.put([entry(str(number))], team=f"team{number}")
        assert sorted(map(int, seen.wait(40))) == list(range(40))


def test_events_come_again_after_the_root_is_deleted_and_made_anew(box, demo):
    with watching(poller=events_only()) as seen:
        for turn in "ab":
            shutil.rmtree(box.root)
            box.put([entry(turn)])
            seen.until(turn)
            send(turn * 2)
            seen.until(turn * 2)
    assert texts(seen) == ["a", "aa", "b", "bb"]


@pytest.mark.parametrize("team", ["node_modules", "__pycache__", "backup~"])
def test_names_that_watchfiles_hides_by_default_are_watched(box, team):
    box.put([], team=team)
    with watching("*@*", poller=events_only()) as seen:
        send(to=f"worker@{team}")
        assert seen.wait(1) == ["hello"]


def test_both_default_roots_are_watched(box, demo):
    theirs = box.home / "claude/teams"
    watcher = box.start("watch", "--json", env={"CLAUDE_CONFIG_DIR": str(theirs.parent)})
    inboxd.create_team("s", "lead", ["worker"], roots=theirs)
    inboxd.send("worker@s", "theirs", sender="lead", roots=theirs)
    send("ours")
    wait_for(lambda: len(watcher.events()) == 2)
    assert {(e["root"], e["text"]) for e in watcher.events()} == {
        (str(theirs), "theirs"),
        (str(box.root), "ours"),
    }


def test_the_sweep_finds_changes_to_a_symlinks_target(box, demo):
    box.inbox().symlink_to(box.inbox().rename(box.home / "target.json"))
    with watching() as seen:
        send()
        assert seen.wait(1) == ["hello"]


@linux_only
def test_a_name_that_is_not_utf8_stops_nothing(box, demo):
    name = os.fsdecode(b"caf\xe9")
    watcher = box.start("watch", "--json", "--name", "n")
    box.put([entry("odd")], name)
    wait_for(lambda: watcher.texts() == ["odd"])
    send()
    wait_for(lambda: watcher.texts() == ["odd", "hello"])
    assert "caf" in box.run("status").stdout


@linux_only
def test_an_overflowing_event_queue_loses_nothing(box, demo):
    watcher = box.start("watch", "--json")
    watcher.send_signal(signal.SIGSTOP)
    most = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    noise = [box.root / "demo" / name for name in "ab"]
    for number in range(most + 100):
        noise[number % 2].touch()
    box.put([entry("in a team that got no watch")], team="late")
    watcher.send_signal(signal.SIGCONT)
    wait_for(watcher.texts)
    send(to="worker@late")
    wait_for(lambda: watcher.texts()[1:] == ["hello"])


@linux_only
def test_running_out_of_watches_is_logged_once_and_recovered_from(box, demo, namespaces):
    limit = "/proc/sys/user/max_inotify_watches"  # of this namespace alone
    steps = f"""
        echo 1 > {limit}
        (while [ ! -e relief ] && kill -0 $$; do sleep 0.05; done; echo 1000 > {limit}) &
        exec "$@"
    """
    watcher = box.start("watch", "--json", via=[*namespaces, "sh", "-c", steps, "sh"])
    send("by the sweep")
    assert watcher.logged("fault")["kind"] == "watch"
    wait_for(lambda: watcher.texts() == ["by the sweep"])
    (box.home / "relief").touch()
    assert watcher.logged("fault_cleared")["kind"] == "watch"
    assert len(watcher.logs("fault")) == 1


def test_an_unreadable_folder_or_file_stops_no_other(box, demo, unprivileged):
    box.put([entry("in a closed team")], team="closed")
    box.put([entry("in a closed file")], "other").chmod(0)
    (box.root / "closed").chmod(0)
    watcher = box.start("watch", "--json", via=unprivileged)
    send()
    wait_for(lambda: watcher.texts() == ["hello"])
    watcher.logged("fault", 2)
    (box.root / "closed").chmod(0o755)
    box.inbox("other").chmod(0o644)
    wait_for(lambda: len(watcher.texts()) == 3)
    watcher.logged("fault_cleared", 2)
    assert {(line["kind"], line["file"]) for line in watcher.logs("fault")} == {
        ("folder", str(box.root / "closed/inboxes")),
        ("inbox", str(box.inbox("other"))),
    }


def test_a_lasting_fault_is_logged_once_and_again_when_it_clears(box, demo, logs):
    with watching("*@demo") as seen:
        box.put(b"[{")
        wait_for(lambda: logs("fault"))
        box.put(b"[{ ")
        send("unharmed", to="other@demo")
        seen.until("unharmed")
        box.put([entry("mended")])
        seen.until("mended")
    assert [line["file"] for line in logs("fault") + logs("fault_cleared")] == [
        str(box.inbox())
    ] * 2


def test_a_file_caught_in_mid_write_is_no_fault_and_repeats_nothing(box, logs):
    first = entry("first")
    box.put([first])
    with watching() as seen:
        seen.wait(1)
        with box.inbox().open("w") as file:
            send_more = json.dumps([first, entry("second")])
            for piece in ("", send_more[:30]):
                file.write(piece)
                file.flush()
                box.put([], "other")
            file.write(send_more[30:])
        assert seen.until("second") == ["first", "second"]
    assert logs("fault") == []


def test_poll_notices_a_rewrite_that_keeps_the_size_and_the_mtime(box):
    path = box.put([entry("0")], age=60)
    status = path.stat()
    with watching(poller=inboxd.Poller(poll=0.02)) as seen:
        for number in range(1, 6):
            seen.wait(number)
            with path.open("r+") as file:
                file.write(json.dumps([entry(str(number))], indent=2))
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert seen.wait(6) == list("012345")
