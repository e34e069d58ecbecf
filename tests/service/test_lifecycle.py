"""The daemon as a process: signals, reloads, and what it tells its supervisor."""

import json
import os
import signal
import socket
import subprocess
import threading
from types import SimpleNamespace

import anyio
import pytest

import inboxd
from inboxd.engine.shell import Engine
from inboxd.mailbox.settings import resolve
from inboxd.service import logs as log_sinks
from inboxd.service.lifecycle import Lifecycle
from lab.sandbox import INBOXD, wait_for, whole_lines
from support import hook_table, is_running, pid_in, send

SLOW = 'echo $$ > pid; echo "$INBOXD_ID" >> handled; while [ -e hold ]; do sleep 0.02; done'


@pytest.fixture
def busy(box, demo):
    """Starts a daemon whose hook is at work until the file `hold` goes."""

    def start(top="", env=None):
        (box.home / "hold").touch()
        box.config.write_text(top + hook_table(command=["sh", "-c", SLOW], mark_read=True))
        sent = [send("one"), send("two")]
        daemon = box.start("run", "--config", box.config, env=env)
        wait_for(lambda: whole_lines(box.home / "handled"))
        return daemon, sent

    return start


@pytest.fixture
def supervisor(box):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("notify")
        listener.settimeout(40)

        def heard(prefix):
            while True:
                for line in listener.recv(4096).decode().splitlines():
                    if line.startswith(prefix):
                        return line

        env = {"NOTIFY_SOCKET": "notify", "WATCHDOG_USEC": "400000"}
        yield SimpleNamespace(env=env, heard=heard, socket=listener)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_the_running_hook_finish_and_starts_no_other(box, busy, number):
    daemon, sent = busy()
    daemon.send_signal(number)
    assert daemon.logged("stopping")["running"] == 1
    (box.home / "hold").unlink()
    assert daemon.popen.wait(40) == 0
    assert (whole_lines(box.home / "handled"), box.flags()) == ([sent[0].id], [True, False])


@pytest.mark.parametrize("grace", [3600, 0.1], ids=["second signal", "grace runs out"])
def test_a_hard_stop_leaves_no_hook_and_uses_up_no_attempt(box, busy, grace):
    daemon, _ = busy(f"grace = {grace}\n")
    daemon.send_signal(signal.SIGTERM)
    daemon.logged("stopping")
    if grace > 1:
        daemon.send_signal(signal.SIGTERM)
    assert daemon.popen.wait(40) == 0
    assert not is_running(pid_in(box.home / "pid"))
    again = box.json("watch", "worker@demo", "--name", "hook", "--mark-read", "--once")
    assert [event["attempt"] for event in again] == [1, 1]


def test_a_reload_neither_loses_nor_repeats_a_delivery(box, busy):
    daemon, sent = busy()
    changed = hook_table(command=["sh", "-c", 'echo "new $INBOXD_ID" >> handled'], mark_read=True)
    box.config.write_text(changed + hook_table("added", ["other@demo"], command=["true"]))
    daemon.send_signal(signal.SIGHUP)
    daemon.logged("reloaded")
    send(to="other@demo")
    assert daemon.logged("delivered")["subscription"] == "added"
    (box.home / "hold").unlink()
    wait_for(lambda: box.flags() == [True, True])
    assert whole_lines(box.home / "handled") == [sent[0].id, f"new {sent[1].id}"]


def test_a_hook_that_a_reload_removes_finishes_and_keeps_the_rest_pending(box, busy):
    daemon, _ = busy()
    box.config.write_text("")
    daemon.send_signal(signal.SIGHUP)
    daemon.logged("reloaded")
    (box.home / "hold").unlink()
    wait_for(lambda: not inboxd.status().subscriptions[0].running and box.flags()[0])
    assert (inboxd.status().subscriptions[0].pending, box.flags()) == (1, [True, False])


def test_a_broken_config_is_logged_and_the_old_one_keeps_running(box, busy, supervisor):
    daemon, _ = busy(env=supervisor.env)
    box.config.write_text("[[hook")
    daemon.send_signal(signal.SIGHUP)
    wait_for(lambda: "reload failed" in supervisor.heard("STATUS="))
    assert "not valid TOML" in daemon.logged("reload_failed")["cause"]
    (box.home / "hold").unlink()
    wait_for(lambda: box.flags() == [True, True])


def test_reloads_under_traffic_deliver_each_message_once(box, busy):
    daemon, sent = busy()
    (box.home / "hold").unlink()
    for number in range(30):
        sent.append(send(str(number)))
        daemon.send_signal(signal.SIGHUP)
    wait_for(lambda: all(box.flags()))
    assert whole_lines(box.home / "handled") == [event.id for event in sent]


def test_the_supervisor_hears_of_each_state_and_a_long_hook_is_no_stall(box, busy, supervisor):
    daemon, _ = busy(env=supervisor.env)
    supervisor.heard("READY=1")
    for _ in range(20):
        supervisor.heard("WATCHDOG=1")
    (box.home / "hold").unlink()
    supervisor.heard("STATUS=1 subscription, 0 running, 2 delivered")
    daemon.send_signal(signal.SIGTERM)
    assert supervisor.heard("STOPPING") == "STOPPING=1"


def test_hooks_do_not_inherit_the_supervisors_variables(box, demo, supervisor):
    send()
    result = box.run("watch", "--once", "--exec", "env", env=supervisor.env)
    assert "INBOXD_ID" in result.stdout
    assert not any(name in result.stdout for name in supervisor.env)


def test_watchdog_pings_stop_while_the_engine_is_stuck(demo, supervisor):
    os.environ.update(supervisor.env, WATCHDOG_USEC="3000000")
    supervisor.socket.setblocking(False)

    def pings():
        heard = []
        try:
            while True:
                heard.append(supervisor.socket.recv(4096))
        except BlockingIOError:
            return heard.count(b"WATCHDOG=1")

    async def main():
        engine = Engine(resolve({}), [], is_service=True)
        mount, work = threading.Lock(), engine.core._work

        def work_on_a_mount_that_may_hang():
            with mount:
                work()

        engine.core._work = work_on_a_mount_that_may_hang
        async with anyio.create_task_group() as group:
            group.start_soon(Lifecycle(engine).run)
            while not pings():
                await anyio.sleep(0.01)
            with mount:
                while engine.workers.stalled_for() < 1.5:
                    await anyio.sleep(0.01)
                pings()
                await anyio.sleep(1.6)  # two pings would be due
                assert pings() == 0
            while not pings():
                await anyio.sleep(0.01)
            engine.stop()

    anyio.run(main)


def test_under_journald_each_line_carries_its_priority(box, demo):
    send()
    with (box.home / "stream").open("w") as stream:
        status = os.fstat(stream.fileno())
        env = box.env | {"JOURNAL_STREAM": f"{status.st_dev}:{status.st_ino}"}
        subprocess.run([INBOXD, "watch", "--once", "--exec", "exit 65"], stderr=stream, env=env)
    lines = whole_lines(box.home / "stream")
    assert [(line[:3], json.loads(line[3:])["event"]) for line in lines] == [
        ("<6>", "ready"),
        ("<3>", "delivery_dead"),
        ("<6>", "stopped"),
    ]


def test_under_launchd_a_bad_config_is_logged_and_not_restarted(box):
    box.config.write_text("[[hook")
    box.run("run", "--launchd", "--config", box.config)
    assert "not valid TOML" in (box.home / "Library/Logs/inboxd/inboxd.log").read_text()


def test_the_log_file_is_bounded(box):
    source = """
from inboxd.runtime import log
from inboxd.service import logs
logs.configure(file="logs/inboxd.log")
for _ in range(400):
    log.info("filler", padding="x" * 100_000)
"""
    assert box.python(source).popen.wait(60) == 0
    sizes = [path.stat().st_size for path in (box.home / "logs").iterdir()]
    assert len(sizes) == 3
    assert max(sizes) <= log_sinks.LOG_FILE_BYTES
