"""Each of doctor's findings, on the real fault."""

import fcntl
import json
import os
import signal

import pytest

import inboxd
from lab.sandbox import wait_for
from support import (
    claude_team,
    entry,
    hook_table,
    linux_only,
    make_old,
    script,
    send,
    texts,
    waiting,
)


@pytest.fixture(autouse=True)
def healthy(demo):
    send()


def finding(box, kind, *options, **keywords):
    (found,) = box.json("doctor", *options, code=1, **keywords)
    assert found["kind"] == kind
    return f"{found['file']} {found['problem']} {found['remedy']}"


def test_a_healthy_team_with_no_daemon_is_no_finding(box):
    box.inbox().with_suffix(".json.lock").mkdir()  # a fresh lock has a holder
    before = sorted(box.root.rglob("*"))
    assert box.run("doctor", "--fix").stdout == "No problems found.\n"
    assert sorted(box.root.rglob("*")) == before


def test_mail_for_a_name_that_is_not_on_the_roster(box):
    box.put([entry()], "wroker")
    assert "Was 'worker' meant?" in finding(box, "not_on_roster")


@pytest.mark.parametrize(("kind", "make"), [("stale_lock", "mkdir"), ("lock_is_file", "touch")])
@pytest.mark.parametrize("locked", ["inboxes/worker.json", "inboxes/absent.json", "team.json"])
def test_a_leftover_lock_is_found_and_fixed(box, kind, make, locked):
    lock = box.root / "demo" / f"{locked}.lock"
    getattr(lock, make)()
    make_old(lock)
    assert [(found.kind, found.fixed) for found in inboxd.doctor()] == [(kind, False)]
    assert [found["fixed"] for found in box.json("doctor", "--fix")] == [True]
    assert not lock.exists()


def test_a_lock_file_that_somebody_holds_is_left(box):
    lock = box.inbox().with_suffix(".json.lock")
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        make_old(lock)
        assert "still holds it" in finding(box, "lock_is_file", "--fix")
    assert lock.exists()


def test_a_lock_with_files_inside_is_left(box):
    lock = box.inbox().with_suffix(".json.lock")
    lock.mkdir()
    (lock / "pid").touch()
    make_old(lock)
    assert "files inside" in finding(box, "stale_lock", "--fix")


def test_a_damaged_inbox_is_salvaged_after_the_original_is_kept(box):
    whole = json.dumps([entry("one", meta={"text": "nested"}), entry("two"), entry("three")])
    damaged = whole.replace('"two"', '"two').encode()[:-1]
    box.put(damaged, age=60)
    assert "line 1" in finding(box, "damaged")
    assert box.inbox().read_bytes() == damaged
    box.run("doctor", "--fix")
    assert texts(box.entries()) == ["one", "three"]
    assert [path.read_bytes() for path in box.inbox().parent.glob("*.damaged-*")] == [damaged]
    assert inboxd.doctor() == []


def test_a_damaged_roster(box):
    (box.root / "demo/team.json").write_text("{")
    make_old(box.root / "demo/team.json")
    assert "team.json" in finding(box, "damaged", "--fix")


def test_an_unreadable_inbox(box, unprivileged):
    box.inbox().chmod(0)
    assert "Permission denied" in finding(box, "unreadable", via=unprivileged)


def test_an_entry_that_is_no_message(box):
    box.put([entry(), 5])
    assert "index 1" in finding(box, "not_a_message")


@pytest.mark.parametrize(
    "content",
    [[entry(timestamp=5)], json.dumps([entry()]).encode("utf-16")],
    ids=["epoch", "utf-16"],
)
def test_entries_that_claude_code_would_drop(box, content):
    box.put(content, "alice", claude_team(box))
    assert "Claude Code would" in finding(box, "claude_would_drop")


def test_an_oversized_inbox(box):
    box.put([entry(read=True)] * 1000)
    assert "inboxd compact worker@demo" in finding(box, "oversized")
    os.truncate(box.inbox(), 200 << 20)
    assert "max_inbox_bytes" in finding(box, "oversized")


@pytest.mark.parametrize("folder", [".", "demo/inboxes"])
def test_a_folder_that_others_can_write_to(box, folder):
    (box.root / folder).chmod(0o777)
    assert "chmod" in finding(box, "writable_by_others")


@pytest.mark.parametrize(
    ("config", "cause"),
    [("roots = [", "Not valid TOML"), (hook_table(command=["./absent"]), "absent does not exist")],
)
def test_a_bad_config_or_a_missing_program(box, config, cause):
    box.config.write_text(config)
    inboxd.read("worker@demo")  # or `doctor` also says that mail waits for the hook
    assert cause in finding(box, "bad_config", "--config", box.config)


def test_dead_deliveries(box):
    box.run("watch", "--once", "--name", "n", "--exec", "exit 65", code=1)
    assert "inboxd retry --name n" in finding(box, "dead_deliveries", "--fix")


def test_a_running_hook_whose_program_has_gone(box):
    program = script(box, "handle", "true")
    box.start("watch", "--name", "n", "--since", "now", "--exec", "./handle")
    program.unlink()
    send()
    (found,) = wait_for(inboxd.doctor)
    assert (found.kind, "handle does not exist" in found.problem) == ("held_deliveries", True)
    assert "'n' cannot deliver" in wait_for(lambda: inboxd.status().errors)[0]
    script(box, "handle", "true")
    wait_for(lambda: waiting() == (0, 0))
    assert inboxd.doctor() == []


def test_a_journal_that_cannot_be_opened(box):
    box.state.touch()
    assert "Cannot open the journal" in finding(box, "journal")


@linux_only
def test_a_root_that_gives_no_events(box, namespaces):
    steps = 'echo 0 > /proc/sys/user/max_inotify_watches; exec "$@"'  # of this namespace alone
    assert "--poll" in finding(box, "no_events", via=[*namespaces, "sh", "-c", steps, "sh"])


def test_mail_for_a_stopped_service_is_a_fault_at_once(box, demo, monkeypatch):
    box.config.write_text(hook_table("worker", command=["true"], mark_read=True))
    monkeypatch.setenv("INBOXD_CONFIG", str(box.config))
    service = box.start("run", "--config", box.config)
    service.logged("delivered"), service.stop()
    assert (inboxd.doctor(), inboxd.status().errors) == ([], [])
    send()
    assert inboxd.status().errors == ["the service is not running, and mail waits for worker"]
    assert [each.kind for each in inboxd.doctor()] == ["not_running"]


def test_mail_for_a_hook_that_has_never_run_is_a_fault_too(box, demo, monkeypatch):
    first = hook_table("worker", command=["true"], mark_read=True)
    box.config.write_text(first)
    monkeypatch.setenv("INBOXD_CONFIG", str(box.config))
    inboxd.read("worker@demo"), send(to="other@demo")
    assert (inboxd.doctor(), inboxd.status().errors) == ([], [])
    sent, cause = send(), "the service is not running, and mail waits for worker"
    assert [each.kind for each in inboxd.doctor()] == ["not_running"]  # before any other scan
    assert inboxd.status().errors == [cause] and cause in inboxd.why(sent).explanation

    service = box.start("run", "--config", box.config)
    service.logged("delivered")
    box.config.write_text(first + hook_table("added", inboxes=["other@demo"], command=["true"]))
    assert inboxd.status().errors == [
        "the service runs only some of the config's hooks, and mail waits for added"
    ]
    service.popen.send_signal(signal.SIGHUP)
    service.logged("delivered", 2)
    assert inboxd.status().errors == []
