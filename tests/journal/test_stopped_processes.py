"""A process that is stopped with the journal locked, and a log that nobody reads."""

import json
import os
import signal
import sqlite3
import subprocess
import sys

import pytest

import inboxd
from inboxd.engine import ingest
from lab.sandbox import INBOXD, wait_for, whole_lines
from support import entry, linux_only, peek, send, state_of, texts, watching

_HOLDER = """
import os, signal, sqlite3, sys
db = sqlite3.connect(sys.argv[1], timeout=30)
db.execute("BEGIN IMMEDIATE")
os.kill(os.getpid(), signal.SIGSTOP)
"""


@pytest.fixture
def lock_journal(box, demo):
    """Returns a stopped process that holds the write lock."""

    def start():
        holder = box.python(_HOLDER, box.state / "journal.sqlite3")
        wait_for(lambda: state_of(holder.pid) == "T")
        return holder

    inboxd.status()
    return start


@pytest.mark.parametrize("more_mail", [False, True])
def test_reports_answer_and_name_the_holder(box, lock_journal, more_mail):
    sent = [send("recorded")]
    inboxd.status()
    holder = lock_journal()
    sent += [send("new")] if more_mail else []
    status, log, doctor = box.run("status", "--json"), box.run("log"), box.run("doctor", code=1)
    rows = map(json.loads, status.stdout.splitlines())
    assert sum(row["unread"] for row in rows) == len(sent)
    assert [line.split()[1] for line in log.stdout.splitlines()] == [event.id for event in sent]
    for said in (status.stderr, log.stderr, doctor.stdout):
        assert f"process {holder.pid} " in said
    assert texts(peek()) == texts(sent)
    assert inboxd.why(sent[0]).state == "unread"


def test_finding_nothing_new_takes_no_write_lock(box, demo, monkeypatch):
    send("consumed"), send("unread", to="other@demo")
    inboxd.read("worker@demo")
    box.run("watch", "--once", "--name", "n")
    inboxd.status()
    statements, connect = [], sqlite3.connect

    def traced(*args, **keywords):
        db = connect(*args, **keywords)
        db.set_trace_callback(statements.append)
        return db

    monkeypatch.setattr("sqlite3.connect", traced)
    assert inboxd.read("worker@demo") == inboxd.read("other@demo", senders="nobody") == []
    inboxd.status(), inboxd.doctor(), inboxd.why(inboxd.log()[0]), peek("other@demo")
    assert {each.split()[0].strip(";") for each in statements} == {
        "BEGIN", "COMMIT", "PRAGMA", "SELECT",
    }  # fmt: skip
    assert not any("IMMEDIATE" in each for each in statements)


@pytest.mark.parametrize("overtaken", [False, True])
def test_mail_that_is_pruned_meanwhile_is_delivered_in_order(box, lock_journal, overtaken):
    watcher = box.start("watch", "worker@demo", "--name", "n", "--json")
    holder, last = lock_journal(), entry("stays")
    twin = entry("twin")
    for entries in ([entry("one")], [twin, twin], [twin, twin, last]):
        # An entry that is no message is logged, which shows that the watcher has seen the file.
        box.put([*entries, {"turn": len(entries)}])
        watcher.logged("entry_skipped", len(entries))
    box.put([last])
    assert f"process {holder.pid} " in watcher.logged("fault")["cause"]
    assert watcher.texts() == []
    if overtaken:  # another process is the first to record what is left
        watcher.send_signal(signal.SIGSTOP)
    holder.kill()
    if overtaken:
        inboxd.status()
        watcher.send_signal(signal.SIGCONT)
    watcher.logged("fault_cleared")
    send("end")
    wait_for(lambda: "end" in watcher.texts())
    expected = ["stays", "one", "twin", "twin"] if overtaken else ["one", "twin", "twin", "stays"]
    assert watcher.texts() == [*expected, "end"]


def test_what_is_kept_has_a_bound_and_passing_it_is_logged(box, lock_journal, logs, monkeypatch):
    monkeypatch.setattr(ingest, "MOST_UNRECORDED_BYTES", 3000)
    with watching() as seen:
        holder = lock_journal()
        box.put([entry(letter * 1000) for letter in "abcd"])
        assert wait_for(lambda: logs("mail_not_kept"))[0]["file"] == str(box.inbox())
        box.put([entry("end")])
        holder.kill()
        assert [text[0] for text in seen.until("end")] == ["a", "b", "e"]
    assert len(logs("mail_not_kept")) == 1


_SLOW_TO_CLAIM = """
import os, sys, time
from inboxd.journal.store import deliveries
from inboxd.__main__ import main
begin = deliveries._Claimer._mark_running

def slowly(*arguments):
    claim = begin(*arguments)
    open("locked", "w").close()
    while not os.path.exists("go on"):
        time.sleep(0.01)
    return claim

deliveries._Claimer._mark_running = slowly
os.setpgid(0, 0)  # as a shell does for a job; the system ignores Ctrl-Z otherwise
main()
"""


@linux_only
@pytest.mark.parametrize("verb", [["read"], ["watch", "--once", "--mark-read"]])
def test_ctrl_z_waits_for_the_end_of_the_transaction(box, demo, verb):
    send()
    reader = box.python(_SLOW_TO_CLAIM, *verb, "worker@demo", "--json")
    wait_for((box.home / "locked").exists)
    assert f"process {reader.pid} " in inboxd.status().errors[0]
    reader.send_signal(signal.SIGTSTP)
    assert "keeps it locked" in inboxd.status().errors[0]
    assert state_of(reader.pid) != "T"
    (box.home / "go on").touch()
    wait_for(lambda: state_of(reader.pid) == "T")
    (error,) = inboxd.status().errors
    assert error.endswith("is stopped, as by Ctrl-Z")
    send("beside it", to="other@demo")
    assert texts(inboxd.read("other@demo")) == ["beside it"]
    reader.send_signal(signal.SIGCONT)
    assert (reader.popen.wait(60), reader.texts(), box.flags()) == (0, ["hello"], [True])


@pytest.mark.parametrize("then", ["signal", "read"])
def test_a_log_that_nobody_reads_stops_neither_delivery_nor_signals(box, then):
    count = 12_000  # lines of more than the pipe and the queue hold together
    box.put([entry(str(number)) for number in range(count)])
    argv = [INBOXD, "watch", "worker@demo", "--mark-read", "--json"]
    with (
        (box.home / "out").open("w") as out,
        subprocess.Popen(argv, stdout=out, stderr=subprocess.PIPE) as watcher,
    ):
        try:
            wait_for(lambda: len(whole_lines(box.home / "out")) == count, 150, every=0.2)
            wait_for(lambda: all(box.flags()), every=0.2)
            if then == "read":
                lines = iter(json.loads(line) for line in watcher.stderr)
                written = []
                while (line := next(lines))["event"] != "log_lines_dropped":
                    written.append(line["event"])
                assert written.count("delivered") + line["lines"] == count
            watcher.terminate()
            assert watcher.wait(40) == 0
        finally:
            watcher.kill()


def test_an_error_follows_the_log_lines_into_a_pipe(box, demo):
    send()
    argv = [sys.executable, "-m", "inboxd", "watch", "worker@demo", "--json"]
    with open(os.devnull, "rb") as unwritable:
        result = subprocess.run(argv, stdout=unwritable, stderr=subprocess.PIPE, text=True)
    *logged, last = result.stderr.splitlines()
    assert [json.loads(line)["event"] for line in logged] == ["ready", "stopped"]
    assert last.startswith("inboxd: cannot write to standard output")
