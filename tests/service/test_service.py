"""`inboxd service`, on a real systemd user manager and on a stand-in for launchctl."""

import os
import plistlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from inboxd.handlers.hooks import HOOK_PARSERS
from inboxd.mailbox.settings import TOP_LEVEL_KEYS, default_config
from inboxd.service import units
from lab.machines import PROGRAM as NATS_SERVER
from lab.sandbox import BIN, wait_for, whole_lines
from support import PROJECT, hook_table, linux_only, need, script, send

EXAMPLE = units.UnitSpec(
    ["/opt/inboxd/bin/python", "-P", "-m", "inboxd", "run"],
    {"PATH": "/opt/inboxd/bin:/usr/local/bin:/usr/bin:/bin"},
    grace=30,
    startup_log="/Users/me/Library/Logs/inboxd/startup.log",
)
AWKWARD = 'my 100% "odd" $HOME\'s dir'
LAUNCHCTL = """
echo "$*" >> "$HOME/calls"
case "$1 $2" in
    "print gui/"*/inboxd) [ -e "$HOME/loaded" ] && echo "	pid = 4242" ;;
    bootstrap*) [ ! -e "$HOME/loaded" ] && touch "$HOME/loaded" ;;
    bootout*) rm "$HOME/loaded" ;;
esac
"""


@pytest.fixture
def manager(box, namespaces):
    """The start of a command that runs beside a user manager of the test's own."""
    need("systemd-analyze")
    runtime = box.home / "run"
    runtime.mkdir(0o700)
    box.env["XDG_RUNTIME_DIR"] = str(runtime)
    own = "--pid", "--fork", "--kill-child", "--mount-proc", "--cgroup", "--net", "--ipc"
    outer = box.spawn(*namespaces, *own, PROJECT / "tests/support/user-systemd")
    wait_for(lambda: (runtime / "systemd/private").exists() or outer.popen.poll() is not None)
    assert outer.popen.poll() is None, outer.stderr.read_text()
    first = Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text().strip()
    return [
        "nsenter",
        "-t",
        first,
        "-U",
        "-m",
        "-p",
        "--preserve-credentials",
        "--wd=" + str(box.home),
    ]


@linux_only
def test_install_names_the_keys_that_an_agent_would_lack(box, demo, manager):
    box.config.write_text(hook_table(agent="./agent") + 'env = {GIVEN_KEY = "1"}')
    env = {"MODEL_API_KEY": "s3cret", "GIVEN_KEY": "1"}
    said = box.run("service", "install", "--config", box.config, via=manager, env=env).stderr
    assert "MODEL_API_KEY" in said and "GIVEN_KEY" not in said and "s3cret" not in said


@linux_only
def test_install_checks_an_agent_with_the_variables_that_the_service_gets(box, demo, manager):
    agent = f"{sys.executable} {PROJECT}/scripts/lab/acp_agent.py"
    script(box, "agent", f'env > seen; [ "$TOKEN" ] || touch LOGGED_OUT; exec {agent}')
    box.config.write_text(hook_table(agent="./agent"))
    given = [*manager, "systemctl", "--user", "set-environment", f"MANAGERS={AWKWARD}\té"]
    subprocess.run(given, env=box.env, check=True)
    env = {"TOKEN": "s3cret", "CODEX_HOME": "codex", "AWS_PROFILE": "work"}
    said = box.run("service", "install", "--config", box.config, via=manager, env=env).stdout
    assert "is not logged in" in said
    carried = {f"CODEX_HOME={box.home}/codex", "AWS_PROFILE=work"}
    assert carried | {f"MANAGERS={AWKWARD}\té"} <= set(whole_lines(box.home / "seen"))
    unit = (box.home / ".config/systemd/user/inboxd.service").read_text()
    assert all(each in unit for each in carried) and "s3cret" not in unit


@linux_only
def test_the_service_on_a_real_user_manager(box, demo, manager):
    def inside(*argv):
        done = subprocess.run([*manager, *argv], env=box.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def show(key):
        return inside("systemctl", "--user", "show", "inboxd", "--value", "-p", key)

    def deliver():
        send()
        wait_for(lambda: all(box.flags()))
        return whole_lines(box.home / "handled")[-1]

    def configure(word):
        config.write_text(hook_table(command=["note", word], mark_read=True))

    def restarts_after(signal_name):
        pid = show("MainPID")
        inside("sh", "-c", f"kill -{signal_name} {pid}")
        wait_for(lambda: show("MainPID") not in (pid, "0") and show("SubState") == "running", 90)

    script(box, f"{AWKWARD}/note", 'echo "$1" >> "$HOME/handled"')
    box.env["PATH"] += f":{box.home / AWKWARD}"
    config = box.home / AWKWARD / "config.toml"
    drop_in = box.home / ".config/systemd/user/inboxd.service.d/quick.conf"
    drop_in.parent.mkdir(parents=True)
    drop_in.write_text("[Service]\nWatchdogSec=5\nTimeoutAbortSec=1\nLimitCORE=0\n")
    configure("first")
    send()
    box.run("service", "status", via=manager, code=3)
    for _ in range(2):
        installed = box.run("service", "install", "--config", config, via=manager).stdout
        assert "hook (command): a backlog of" in installed
    assert show("UnitFileState") == "enabled"
    assert "journalctl" in box.run("service", "status", via=manager).stdout
    assert deliver() == "first"

    configure("second")
    inside("systemctl", "--user", "reload", "inboxd")
    wait_for(lambda: deliver() == "second")
    for signal_name in ("STOP", "KILL"):
        restarts_after(signal_name)
        assert deliver() == "second"

    config.write_text("[[hook")
    inside("sh", "-c", f"kill -KILL {show('MainPID')}")
    wait_for(lambda: show("ActiveState") == "failed")
    assert "config is bad" in box.run("service", "status", via=manager, code=1).stdout

    box.run("service", "uninstall", via=manager)
    assert show("LoadState") == "not-found"
    assert (box.state / "journal.sqlite3").exists()
    assert len(whole_lines(box.home / "handled")) >= len(box.entries())


@linux_only
def test_systemd_finds_no_fault_in_the_unit_or_the_drop_in(box):
    need("systemd-analyze")
    unit = box.home / "inboxd.service"
    unit.write_text(box.run("service", "install", "--print", "--root", AWKWARD).stdout)
    (box.home / "inboxd.service.d").mkdir()
    shutil.copy(PROJECT / "systemd/hardening.conf", "inboxd.service.d")
    result = subprocess.run(
        ["systemd-analyze", "--user", "verify", "--recursive-errors=no", unit],
        env=box.env | {"XDG_RUNTIME_DIR": str(box.home)}, capture_output=True, text=True,
    )  # fmt: skip
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    assert not (box.home / ".config").exists()


def test_the_shipped_files_are_what_the_command_generates():
    assert (PROJECT / "systemd/inboxd.service").read_text() == units.systemd_unit(EXAMPLE)
    assert (PROJECT / "systemd/inboxd.plist").read_text() == units.launchd_plist(EXAMPLE)


def test_the_example_config_is_good_and_has_every_key(box, tmux):
    need("nats-server", NATS_SERVER)
    text = (PROJECT / "systemd/config.example.toml").read_text()
    uncommented = "\n".join(line.removeprefix("#") if line[1:2].strip() else line
                            for line in text.splitlines())  # fmt: skip
    script(box, "handle", "true")
    (box.home / "nats").mkdir()
    (box.home / "nats/hub.crt").touch()
    for config in (text, uncommented):
        box.config.write_text(config)
        assert box.json("run", "--check", "--config", box.config)
    keys, tables = {*TOP_LEVEL_KEYS, *HOOK_PARSERS}, ("hook", "bridge", "hub", "phone")
    assert {key for key in keys if f"\n{key} = " not in uncommented} == {*tables}
    assert all(f"[{each}]" in uncommented for each in tables)


def test_with_no_service_manager_it_says_what_to_run(box):
    result = box.run("service", "install", env={"PATH": str(BIN)}, code=1)
    assert "run `inboxd run`" in result.stderr
    assert not (box.home / ".config").exists()


def test_a_bad_config_installs_nothing(box):
    config = Path(default_config())
    config.parent.mkdir(parents=True)
    config.write_text("[[hook")
    box.run("service", "install", env={"PATH": str(BIN)}, code=78)
    assert not list(box.home.rglob("inboxd.service"))


def test_the_launchd_agent_is_installed_replaced_and_removed(box):
    box.env["PATH"] = f"{script(box, 'bin/launchctl', LAUNCHCTL).parent}:{box.env['PATH']}"
    path, domain = box.home / "Library/LaunchAgents/inboxd.plist", f"gui/{os.getuid()}"
    for _ in range(2):
        box.run("service", "install", "--launchd", "--root", "a <root> & more")
    agent = plistlib.loads(path.read_bytes())
    assert agent["ProgramArguments"][-3:] == ["--root", f"{box.home}/a <root> & more", "--launchd"]
    assert box.json("service", "status", "--launchd")[0]["pid"] == 4242
    box.run("service", "uninstall", "--launchd")
    assert not path.exists()
    once = [f"enable {domain}/inboxd", f"bootstrap {domain} {path}", f"bootout {domain}/inboxd"]
    assert [call for call in whole_lines(box.home / "calls") if call[:5] != "print"] == once * 2

    daemon = box.spawn(*agent["ProgramArguments"], env=agent["EnvironmentVariables"])
    wait_for(lambda: '"ready"' in "".join(whole_lines(box.home / "Library/Logs/inboxd/inboxd.log")))
    assert daemon.stop() == 0
