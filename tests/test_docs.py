"""Every code block in the docs that has a title runs here, as it is written."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import inboxd
from inboxd.mailbox.settings import default_config
from lab.machines import PROGRAM, Machine, free_ports
from lab.sandbox import INBOXD, NODE, wait_for
from support import PROJECT, claude_team, need, need_proper_lockfile, script, send, texts

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]
BLOCKS = {
    title: body
    for page in PAGES
    for title, body in re.findall(r'```\w+ title="(.+?)"\n(.*?)```', page.read_text(), re.DOTALL)
}


@pytest.fixture(autouse=True)
def llm(box, monkeypatch):
    program = script(box, "bin/llm", "printf 'Done: '; grep -v teammate_message")
    box.env["PATH"] = f"{program.parent}:{box.env['PATH']}"
    monkeypatch.setenv("PATH", box.env["PATH"])


def shell(title, **env):
    return subprocess.run(
        ["env", *(f"{k}={v}" for k, v in env.items()), "sh", "-ec", BLOCKS[title]],
        check=True, stdout=subprocess.PIPE, text=True,
    ).stdout  # fmt: skip


def keep_running(box, title, *replacement):
    line = BLOCKS[title].replace(*replacement) if replacement else BLOCKS[title]
    process = box.spawn("sh", "-c", f"exec {line}")
    process.logged("ready")
    return process


def test_every_titled_block_is_used_here():
    source = Path(__file__).read_text() + Path(__file__).with_name("test_metrics.py").read_text()
    assert [title for title in BLOCKS if f'"{title}"' not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, (target, anchor)


@pytest.mark.parametrize("way", ["foreground", "embedded", "service"])
def test_the_readmes_three_ways(box, way):
    shell("start")
    if way == "foreground":
        keep_running(box, way)
    elif way == "embedded":
        box.python(BLOCKS[way])
    else:
        Path(default_config()).parent.mkdir(parents=True)
        Path(default_config()).write_text(BLOCKS[way])
        box.start("run")
    wait_for(lambda: box.flags("worker-1") == [True])
    assert texts(box.entries("lead")) == ["FIX THE LOGIN"]


@pytest.mark.parametrize(
    ("recipe", "answer"),
    [
        ("worker.py", "Done: Fix the login"),
        ("busy.py", "I read"),
        ("one line", "Done: Fix the login"),
        ("pool", "Done: Fix the login"),
    ],
)
def test_a_worker_answers(box, recipe, answer):
    shell("team")
    if recipe.endswith(".py"):
        box.python(BLOCKS[recipe])
    else:
        keep_running(box, recipe)
    assert shell("ask").startswith(answer)
    wait_for(lambda: box.flags("worker-1") == [True])


def test_a_team_with_no_terminal(box):
    """The small agent stands in for the adapters; scripts/check-agents runs the real ones."""
    for adapter in ("claude-agent-acp", "codex-acp"):
        script(box, f"bin/{adapter}", f"exec {sys.executable} {PROJECT}/scripts/lab/acp_agent.py")
    (box.home / "shop").mkdir()
    shell("staff")
    box.config.write_text(BLOCKS["staffing"])
    box.start("run", "--config", box.config)
    for member in ("coder", "reviewer", "tester"):
        assert inboxd.ask(f"{member}@shop", "Begin", sender="lead").text == "turn 1"


def test_steering():
    assert re.findall(r"^(\w.*)\n</", shell("steering"), re.MULTILINE) == [
        "Stop, do not push",
        "The wiki has moved",
    ]


def test_the_tutorial_shows_what_a_newcomer_sees(box):
    def outline(text):
        text = re.sub(r"\b[0-9a-f]{12}\b|\d\d:\d\d:\d\d|[\d.]+ ?s\b", "_", text)
        return re.sub(r" +", " ", text.replace(str(box.home), "~")).strip()

    def follow(title):
        commands = re.findall(r"^\$ (.*)", BLOCKS[title], re.MULTILINE)
        if title == "tutorial 3":  # a person is slower than the first attempt
            commands.insert(1, "until inboxd why $id | grep -q 'attempt 1 at'; do :; done")
        shown = subprocess.check_output(["sh", "-ec", "\n".join(commands)], text=True)
        return outline(shown), outline(re.sub(r"^\$ .*\n", "", BLOCKS[title], flags=re.MULTILINE))

    shown, told = follow("tutorial 1")
    assert shown == told
    keep_running(box, "tutorial worker", "--name", "--backoff 60 --name")
    for title in ("tutorial 2", "tutorial 3"):
        shown, told = follow(title)
        assert shown.replace("due in 1m", "due in _") == told


def test_a_worker_is_tested_away_from_real_mail(box):
    shell("start")
    for name in ("worker.py", "test_worker.py"):
        Path(name).write_text(BLOCKS[name])
    assert subprocess.run([sys.executable, "-m", "pytest", "-q", "test_worker.py"]).returncode == 0
    assert box.flags("worker-1") == [False]


def test_twenty_tasks_are_fanned_out_and_gathered(box):
    shell("team")
    keep_running(box, "pool")
    tasks = [f"Review chapter {number}" for number in range(1, 21)]
    gatherer = box.python(BLOCKS["gather.py"])
    assert gatherer.popen.wait(120) == 0
    assert gatherer.stdout.read_text().splitlines() == [f"{task}: Done: {task}" for task in tasks]
    assert sorted(shell("gather").splitlines()) == sorted(f"Done: {task}" for task in tasks)


@pytest.mark.parametrize("way", [0, 1], ids=["approve", "reject"])
def test_a_person_answers_a_request(box, way):
    shell("team")
    Path("build").mkdir()
    agent = box.spawn("sh", "-c", BLOCKS["may I"])
    (request,) = wait_for(inboxd.requests)
    shown = shell("requests").strip()
    assert shown[9:].replace(request.id, "3f9a1c0b77de") in (PROJECT / "docs/agents.md").read_text()
    subprocess.run(["sh", "-c", shown.splitlines()[-2:][way]], check=True)
    assert (agent.popen.wait(60), Path("build").exists()) == (way, bool(way))


def test_of_fastapis_two_workers_one_answers_and_the_other_takes_over(box):
    shell("team")
    Path("app.py").write_text(BLOCKS["app.py"])
    command = BLOCKS["uvicorn"].strip()
    server = box.spawn("sh", "-c", f"exec {command} --port 0")
    try:
        wait_for(lambda: server.stderr.read_text().count("startup complete") == 2)
        first = shell("ask")
        assert shell("ask") == first
        wait_for(lambda: all(box.flags("worker-1")))
        os.kill(int(first.split()[-1]), signal.SIGKILL)
        second = shell("ask")
        assert (second.startswith("Done by"), second != first) == (True, True)
    finally:
        assert server.stop() == 0


def test_a_worker_in_a_container(box, namespaces):
    """`docker` here makes the recipe's mounts, under a folder of its own, and runs the command."""
    docker = """
        shift 3
        while [ "$1" = -v ]; do
            mkdir -p ".${2#*:}"; mount --bind "${2%:*}" ".${2#*:}"; shift 2
        done
        shift
        exec $(echo "$@" | sed 's, /, ./,g')
    """
    script(box, "bin/docker", f'exec {" ".join(namespaces)} {script(box, "inside", docker)} "$@"')
    shell("team")
    Path("worker-state").mkdir()
    keep_running(box, "container")
    assert shell("ask") == "Done: Fix the login\n"
    assert Path("worker-state/journal.sqlite3").exists()


def test_a_terminal_agent_is_woken_and_reads(box, tmux):
    shell("team")
    body = 'while printf "> "; read -r line; do ${line#*Run: } >> context; done'
    tmux("new-session", "-d", "-s", "agent", str(script(box, "agent", body)))
    keep_running(box, "wake")
    send("Fix the login", to="worker-1@demo")
    wait_for(lambda: box.flags("worker-1") == [True])
    assert "Fix the login" in (box.home / "context").read_text()


def test_a_permission_request_is_alerted_and_approved(box, webhook):
    shell("team")
    keep_running(box, "phone", "ntfy://my-secret-topic", webhook.url)
    send("no alert for this", to="lead@demo")
    send({"type": "permission_request", "request_id": "r"}, to="lead@demo", sender="worker-1")
    (post,) = wait_for(lambda: webhook.posts)
    shell("approve", ID=post["message"].split()[-1])
    assert inboxd.read("worker-1@demo")[0].payload["subtype"] == "success"


def test_a_worker_joins_claude_codes_team(box):
    keep_running(box, "join")
    team = claude_team(box)
    wait_for(lambda: "pybot" in inboxd.show_team(team).members)
    assert inboxd.ask(f"pybot@{team}", "it", sender="team-lead").text == "Done: it"


def test_the_mcp_servers_command_line_is_good():
    shell("team")
    arguments = json.loads(BLOCKS["mcp.json"])["mcpServers"]["inboxd"]["args"]
    assert subprocess.run([INBOXD, *arguments], stdin=subprocess.DEVNULL).returncode == 0


@pytest.mark.parametrize("way", ["laptop", "bridge.toml"])
def test_two_machines_are_bridged(box, way):
    need("nats-server", PROGRAM)
    (port,), laptop, hub = free_ports(1), Machine(box, "laptop"), Machine(box, "hub")
    line = BLOCKS["server"].strip().replace("nats-server", PROGRAM)
    box.spawn("sh", "-c", f"exec {line} -a 127.0.0.1 -p {port}")
    for machine, title in ((hub, "hub"), (laptop, way)):
        text = BLOCKS[title].strip().replace("hub:4222", f"127.0.0.1:{port}")
        if title == "bridge.toml":
            machine.config.write_text(text)
            machine.start("run", "--config", machine.config)
        else:  # the two share a host name here
            machine.spawn("sh", "-c", f"exec {text} --host {title}")
    wait_for(lambda: laptop.inbox().exists() and hub.inbox().exists())
    hub.start("watch", "worker@demo", "--mark-read", "--input", "text", "--reply", "--exec", "llm")
    assert laptop.run("ask", "worker@demo", "it", "--as", "lead").stdout == "Done: it\n"


def test_the_outside_writer_appends(box, demo):
    need_proper_lockfile()
    Path("append.js").write_text(BLOCKS["append.js"])
    send("ours")
    env = box.env | {"NODE_PATH": str(NODE / "node_modules")}
    subprocess.run(["node", "append.js", box.inbox(), "lead", "theirs"], env=env, check=True)
    assert texts(inboxd.read("worker@demo")) == ["ours", "theirs"]


def test_the_commands_example():
    assert shell("commands").endswith("Fix the login\n")


def test_the_config_example(box):
    script(box, "handle", "true")
    box.config.write_text(BLOCKS["config.toml"])
    assert box.json("run", "--check", "--config", box.config)[0]["name"] == "worker-1"


def test_the_event_example(demo):
    assert list(json.loads(BLOCKS["event"])) == list(send().to_dict())


@pytest.mark.parametrize("example", ["poller", "calls", "rosters", "reporter"])
def test_the_python_examples(example):
    assert subprocess.run([sys.executable, "-c", BLOCKS[example]]).returncode == 0
