"""Our own trouble is not the handler's, and is never hidden: full disks, and the state folder."""

import json
import shutil
import signal
import sqlite3
import stat
import subprocess
from contextlib import closing

import pytest

import inboxd
from lab.sandbox import INBOXD, wait_for, whole_lines
from support import entry, hook_table, linux_only, peek, running, send, texts, waiting, watching


def journal(box, end=""):
    return box.state / f"journal.sqlite3{end}"


def in_sqlite(box, statement):
    script = f"import sqlite3, sys; sqlite3.connect(sys.argv[1], 30).executescript({statement!r})"
    assert box.python(script, journal(box)).popen.wait(40) == 0


def swap_for_a_copy(box):
    subprocess.run(["cp", "-a", box.state, box.home / "copy"])
    box.state.rename(box.home / "original")
    (box.home / "copy").rename(box.state)


def overwrite(box):
    in_sqlite(box, "PRAGMA wal_checkpoint(TRUNCATE)")
    size = journal(box).stat().st_size
    subprocess.run(["dd", f"of={journal(box)}", "conv=notrunc"], input=b"\xa5" * size, check=True)


def restore_an_earlier_one(box):
    inboxd.status(state_dir=box.home / "backup")
    (box.home / "backup/journal.sqlite3").rename(journal(box))


HARMS = {
    "the folder is removed": lambda box: shutil.rmtree(box.state.rename(box.home / "removed")),
    "the folder is swapped for a copy": swap_for_a_copy,
    "the journal is removed": lambda box: journal(box).unlink(),
    "its log is removed": lambda box: journal(box, "-wal").unlink(),
    "its log's index is removed": lambda box: journal(box, "-shm").unlink(),
    "an earlier journal is restored": restore_an_earlier_one,
    "the journal is overwritten": overwrite,
    "a table is dropped": lambda box: in_sqlite(box, "DROP TABLE entries"),
    "the subscriptions are deleted": lambda box: in_sqlite(
        box, "PRAGMA foreign_keys = ON; DELETE FROM subscriptions"
    ),
    "the owners are removed": lambda box: shutil.rmtree(box.state / "owners"),
    "the bells are removed": lambda box: shutil.rmtree(box.state / "bells"),
}

_HOLDERS = {
    "poller": """
poller = inboxd.Poller()
poller.on_message("worker@demo", mark_read=True, reply=True, attempts=1)(handle)
anyio.run(poller.run)
""",
    "listener": """
async def main():
    async with inboxd.listen("worker@demo", name="n", attempts=1) as inbox:
        async for event in inbox:
            await inboxd.areply(event, await anyio.to_thread.run_sync(handle, event))
            await inbox.ack(event)
anyio.run(main)
""",
}
_HANDLE = """
import anyio, inboxd, os, time
def handle(event):
    print(event.text, event.attempt)
    while not os.path.exists("go on"):
        time.sleep(0.01)
    return "done"
"""


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("kind", _HOLDERS)
def test_mail_in_hand_is_handled_once_and_later_mail_comes(box, demo, kind, harm):
    send("in hand")
    worker = box.python(_HANDLE + _HOLDERS[kind])
    wait_for(lambda: whole_lines(worker.stdout))
    HARMS[harm](box)
    send("later")
    (box.home / "go on").touch()
    wait_for(lambda: all(box.flags()) or worker.popen.poll())
    assert whole_lines(worker.stdout) == ["in hand 1", "later 1"], worker.stderr.read_text()
    assert texts(box.entries("lead")) == ["done"] * 2
    wait_for(lambda: [row.running for row in inboxd.status().subscriptions] == [True])
    wait_for(lambda: list(box.state.glob("bells/[0-9]*")))
    assert {each.kind for each in inboxd.doctor()} <= {"journal_set_aside"}


@pytest.mark.parametrize("harm", HARMS)
def test_every_kind_of_waiting_process_goes_on_beside_the_others(box, demo, harm):
    box.config.write_text(hook_table(command=["echo", "42"], reply=True, mark_read=True))
    service = box.start("run", "--config", box.config)
    reader = box.spawn(INBOXD, "read", "other@demo", "--wait", "100", "--json")
    asker = box.spawn(INBOXD, "ask", "lead@demo", "?", "--as", "asker", "--timeout", "100")
    wait_for(lambda: len(inboxd.status().subscriptions) == 2 and box.entries("lead"))
    (question,) = peek("lead@demo")
    observer = box.python(
        "import inboxd\n"
        "with inboxd.Observer() as observer:\n"
        "    while True:\n"
        "        print(*(e.text for e in getattr(observer.look(9), 'events', ())), sep='\\n')"
    )
    wait_for(lambda: whole_lines(observer.stdout))
    HARMS[harm](box)
    send("for the service"), send("for the reader", "other@demo"), inboxd.reply(question, "yes")
    assert (reader.popen.wait(100), reader.texts()) == (0, ["for the reader"])
    assert (asker.popen.wait(100), whole_lines(asker.stdout)) == (0, ["yes"])
    wait_for(lambda: "42" in whole_lines(observer.stdout) or observer.popen.poll())
    assert (observer.popen.poll(), service.logs("delivery_failed")) == (None, [])


def test_a_replaced_journal_is_logged(box, demo):
    daemon = box.start("watch")
    journal(box).unlink()
    assert daemon.logged("journal_replaced")["file"] == str(journal(box))


def test_what_only_a_removed_log_held_is_kept(box, demo):
    daemon = box.start("watch", "worker@demo", "--name", "n", "--exec", "exit 65")
    send("dead"), daemon.logged("delivery_dead")
    journal(box, "-wal").unlink()
    daemon.logged("journal_replaced")
    assert wait_for(lambda: journal(box, "-wal").exists()) and waiting() == (0, 1)


def test_damage_to_any_page_loses_no_unread_mail_and_is_named(box, demo):
    inboxd.create_team("pages", "lead", ["worker"])
    box.put([entry(f"{number} " * 3000) for number in range(2)], team="pages")
    box.run("watch", "nobody@pages", "--once", "--name", "n"), inboxd.status()
    with closing(sqlite3.connect(journal(box))) as db:
        db.execute("VACUUM")  # a free page holds nothing, and so cannot be damaged
    whole, unread = journal(box).read_bytes(), box.inbox(team="pages").read_bytes()
    for start in range(4096, len(whole), 4096):
        shutil.rmtree(box.state), box.state.mkdir(), box.put(unread, team="pages")
        journal(box).write_bytes(whole[:start] + b"\xa5" * 4096 + whole[start + 4096 :])
        with watching("worker@pages", mark_read=True, attempts=1) as seen:
            wait_for(lambda: all(box.flags(team="pages")))
        # The damage may be met after the handler has run, and the mail then comes again.
        assert list(dict.fromkeys(texts(seen))) == texts(json.loads(unread)), start
        kinds = {each.kind for each in inboxd.doctor()}
        assert kinds in ({"journal_set_aside"}, {"journal_damaged"}), start


def test_doctor_sets_a_damaged_journal_aside_only_when_asked_and_says_what_is_lost(box, demo):
    send(), inboxd.status()
    with closing(sqlite3.connect(journal(box))) as db:
        db.executescript(
            "PRAGMA writable_schema = ON; UPDATE sqlite_master"
            " SET sql = replace(sql, '(id)', '(seen_at)') WHERE name = 'messages_by_id'"
        )
    assert "journal damaged" in box.run("doctor", code=1).stdout
    assert [(each.kind, each.fixed) for each in inboxd.doctor(fix=True)] == [
        ("journal_damaged", True)
    ]
    (finding,) = inboxd.doctor()
    assert "is not delivered" in finding.problem
    subprocess.run(finding.remedy.partition(": ")[2], shell=True, check=True)
    assert (inboxd.doctor(), texts(inboxd.read("worker@demo"))) == ([], ["hello"])


class SmallDisk:
    """A namespace in which `folder` is on a disk of its own."""

    def __init__(self, box, namespaces, folder, options="size=8m"):
        folder.mkdir(parents=True, exist_ok=True)
        line = f"mount -t tmpfs -o {options},mode=700 tmpfs {folder} && echo up && exec sleep 999"
        holder = box.spawn(*namespaces, "sh", "-c", line)
        wait_for(lambda: whole_lines(holder.stdout))
        self.via = ["nsenter", "--preserve-credentials", "-U", "-m", "-t", str(holder.pid)]
        self.via += [f"--wd={box.home}"]
        self._filler = f"{folder}/.filler"

    def shell(self, line):
        return subprocess.run([*self.via, "sh", "-c", line], capture_output=True, text=True).stdout

    def fill(self):
        self.shell(f"cat /dev/zero > {self._filler}")

    def free(self):
        self.shell(f"rm -r {self._filler}")


@linux_only
@pytest.mark.parametrize("full", ["the root", "the state folder", "both"])
@pytest.mark.parametrize("answer", ["--reply", "inboxd reply"])
def test_on_a_full_disk_no_job_is_repeated_or_dies(box, namespaces, full, answer):
    disk = SmallDisk(box, namespaces, small := box.home / "small")
    root = box.root if full == "the state folder" else small / "teams"
    state = box.state if full == "the root" else small / "state"
    box.env |= {"INBOXD_ROOT": str(root), "INBOXD_STATE_DIR": str(state)}
    box.run("team", "create", "demo", "--leader", "lead", "worker", via=disk.via)
    ids = [
        box.run("send", "worker@demo", n, "--as", "lead", via=disk.via).stdout.strip()
        for n in "123"
    ]
    job = "echo ran >> runs; while [ ! -e 'go on' ]; do sleep 0.01; done; printf %09000d 0"
    how = ["--reply", "--exec", job]
    if answer != "--reply":
        how = ["--exec", job + ' | inboxd reply "$INBOXD_ID" -']
    options = "worker@demo", "--name", "n", "--mark-read", "--attempts", "1"
    daemon = box.start("watch", *options, *how, via=disk.via)
    wait_for((box.home / "runs").exists)
    disk.fill()
    (box.home / "go on").touch()
    assert any(words in daemon.logged("fault")["cause"] for words in ("is full", "No space"))
    assert "disk full" in box.run("doctor", via=disk.via, code=1).stdout
    assert "is full" in box.run("status", via=disk.via).stderr
    assert "is full" in box.run("why", ids[2], via=disk.via).stdout
    disk.free()
    daemon.logged("delivered", 3)
    assert len(json.loads(disk.shell(f"cat {root}/demo/inboxes/lead.json"))) == 3
    assert daemon.logs("delivery_dead") == daemon.logs("delivery_failed") == []
    # A command that does its own answering has to run again, but only once there is room.
    assert len(whole_lines(box.home / "runs")) in ((3,) if answer == "--reply" else (3, 4))


@linux_only
@pytest.mark.parametrize("lacking", ["bytes", "files"])
def test_a_full_disk_is_named_with_nothing_running(box, demo, namespaces, lacking):
    disk = SmallDisk(box, namespaces, box.state, "size=8m,nr_inodes=50")
    disk.fill() if lacking == "bytes" else disk.shell(f"cd {box.state}; touch $(seq 50)")
    assert "disk full" in box.run("doctor", via=disk.via, code=1).stdout
    assert "is full" in box.run("status", via=disk.via, code=1).stderr


@pytest.mark.parametrize("trouble", ["is damaged", "is too large"])
def test_an_answer_that_cannot_be_sent_is_kept_across_restarts(box, demo, trouble):
    box.config.write_text("max_inbox_bytes = 2000")
    box.put(b"[{" if trouble == "is damaged" else [entry("x" * 1800)], "lead", age=60)
    question = send()
    job = "--reply", "--exec", "echo ran >> runs; echo answer", "--attempts", "1"
    once = "watch", "worker@demo", "--once", "--name", "n", "--mark-read", "--config", box.config
    assert "an answer cannot be sent yet" in box.run(*once, *job, code=1).stderr
    assert waiting() == (1, 0)
    box.put([], "lead")
    box.run(*once, *job)
    assert (whole_lines(box.home / "runs"), box.flags()) == (["ran"], [True])
    assert inboxd.why(question).answer.text == "answer"


def test_an_error_of_the_journal_in_a_callback_uses_no_attempt(box, demo):
    def handle(_):
        inboxd.status(state_dir=box.inbox())  # a file, where no journal can be

    send()
    with watching(handler=handle, name="n", attempts=1):
        (error,) = wait_for(lambda: inboxd.status().errors)
    assert ("cannot open the journal" in error, waiting()) == (True, (1, 0))


@pytest.mark.parametrize("result", [42, b"bytes", ["a"], True])
def test_a_callback_that_returns_the_wrong_type_for_reply_is_dead_at_once(box, demo, result):
    poller, calls = inboxd.Poller(), []
    poller.on_message("worker@demo", reply=True, name="n")(lambda e: calls.append(e) or result)
    with running(poller):
        send()
        wait_for(lambda: waiting() == (0, 1))
        assert "must return a string" in inboxd.why(calls[0]).deliveries[0].attempts[0].reason
    assert len(calls) == 1


@pytest.mark.parametrize("reader", ["head -1", "true"])
def test_watch_ends_with_its_reader_and_frees_its_name(box, demo, reader):
    send()
    pipeline = box.spawn("sh", "-c", f"inboxd watch --name n --json | {reader}")
    assert pipeline.popen.wait(40) == 0
    assert not any(row.running for row in inboxd.status().subscriptions)


@linux_only
def test_a_running_processs_trouble_shows_in_status_and_why_as_in_doctor(box, demo):
    daemon = box.start("watch", "worker@demo", "--mark-read", "--name", "n")
    (lock := box.inbox().with_suffix(".json.lock")).touch()
    box.put([entry()])
    daemon.logged("fault")
    told = box.run("status").stderr, box.run("why", daemon.logged("delivered")["id"]).stdout
    assert ["cannot mark mail read" in each for each in told] == [True, True]
    lock.unlink()
    daemon.logged("fault_cleared")
    daemon.send_signal(signal.SIGSTOP)
    assert "is stopped" in wait_for(lambda: inboxd.status().errors)[-1]
    assert "is stopped" in inboxd.why(send("waits")).explanation


@pytest.mark.parametrize(
    ("root", "umask", "mode"),
    [(None, 0o022, 0o700), (None, 0, 0o700), ("given", 0o022, 0o755), ("given", 0o002, 0o775)],
)
def test_only_a_default_root_that_we_make_is_private(box, root, umask, mode):
    flags = ["--root", root] if root else []
    box.run("team", "create", "demo", "--leader", "lead", *flags, umask=umask)
    made = box.home / root if root else box.root
    assert stat.S_IMODE(made.stat().st_mode) == mode
    made.chmod(0o750)
    box.run("team", "create", "second", "--leader", "lead", *flags)
    assert stat.S_IMODE(made.stat().st_mode) == 0o750
