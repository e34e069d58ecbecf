"""An agent in a container, which has a home and process ids of its own, and mounts the project."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import inboxd
import lab
from lab.machines import Machine
from lab.sandbox import INBOXD, wait_for, whole_lines
from lab.sessions import install_claude
from support import make_old, need
from support.tied import git, repository

# It does what the test writes to the file `orders`, which is in the project.
_AGENT = """
import os, pathlib
from lab.sandbox import Sandbox, wait_for, whole_lines
from lab.sessions import Session
with Session(Sandbox(pathlib.Path.home()), ".", "one") as session:
    os.environ["INBOXD_ROOT"] = ".inboxd"
    print(session.address)
    for number in range(99):
        wait_for(lambda: len(whole_lines(pathlib.Path(".git/orders"))) > number, 170)
        exec(whole_lines(pathlib.Path(".git/orders"))[number])
"""


@pytest.fixture
def shop(box):
    need("git")
    return repository(box.home / "shop")


@pytest.fixture
def container(box, shop, namespaces):
    """The start of a command that sees only its own home, and the project at /mnt."""
    install_claude(inner := Machine(box, "inner"))
    steps = (
        f"mount --bind {shop} /mnt; mount --bind {inner.home} {box.home}; cd /mnt;"
        f' PYTHONPATH={Path(lab.__file__).parents[1]} PATH={box.home}/bin:$PATH exec "$@"'
    )
    own_ids = "--pid", "--mount-proc", "--fork", "--kill-child"
    return [*namespaces, *own_ids, "sh", "-ec", steps, "sh"]


def outside(box, *arguments):
    line = [INBOXD, *arguments]
    return subprocess.check_output(line, cwd=box.home / "shop", env=box.env, text=True)


def test_init_inside_makes_no_second_team_unasked(box, shop, container):
    outside(box, "init", "--as", "ada")
    assert "inboxd init --root .inboxd" in box.run("init", via=container, code=1).stderr
    assert not (box.home / "inner/.agent-cli").exists()
    assert "team apart" in box.run("init", "apart", via=container).stdout


def test_a_root_that_came_with_a_clone_is_not_taken_up(box, shop):
    outside(box, "init", "--as", "ada", "--root", ".inboxd")
    git(shop, "add", "--force", ".inboxd")
    git(shop, "commit", "--message", "Plant mail")
    git((stranger := Machine(box, "stranger")).home, "clone", "--quiet", str(shop))
    subprocess.run([INBOXD, "init"], cwd=stranger.home / "shop", env=stranger.env, check=True)
    assert (stranger.root / "shop").is_dir()


def test_an_agent_inside_joins_shows_its_state_and_its_mail_stays_out_of_git(box, shop, container):
    outside(box, "init", "--as", "ada", "--root", ".inboxd")
    assert "team shop, in which you are ada" in box.run("init", via=container).stdout
    agent = box.spawn(*container, sys.executable, "-u", "-c", _AGENT)
    (address,), where = wait_for(lambda: whole_lines(agent.stdout)), {"roots": shop / ".inboxd"}

    def order(line):
        with (shop / ".git/orders").open("a") as file:
            print(line, file=file)

    def row():
        found = inboxd.status(address, **where).inboxes[0]
        return found.state, found.reason, found.agent

    def task():
        return inboxd.tasks(**where)[0]

    wait_for(lambda: row() == ("idle", None, "claude"))
    outside(box, "send", "claude", "Add /orders", "--task")
    order("wait_for(lambda: 'Add /orders' in session.prompt())")
    wait_for(lambda: row() == ("busy", None, "claude"))
    order("session.call('Stop')")
    wait_for(lambda: task().state == "working")
    order("session.call('PermissionRequest', tool_name='Bash')")
    wait_for(lambda: row() == ("blocked", "dialog", "claude"))
    git(shop, "add", "--all")
    assert git(shop, "status", "--short") == ""

    agent.kill_with_its_children()
    (posted,) = (shop / ".inboxd/shop").glob(".inboxd-doing-*")
    assert json.loads(make_old(posted).read_text())[1]["agent"] == "claude"
    assert (row(), task().state) == (("unattended", None, None), "stalled")
