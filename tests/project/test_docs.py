"""Every code block in the docs that has a title runs here, as it is written.

A `console` block must also print what it shows, but for ids, times and the home folder.
"""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import inboxd
from agents.test_init import git, shop  # noqa: F401
from inboxd.mailbox.settings import default_config
from inboxd.phone.pairing import Pairing
from lab.machines import PROGRAM, Machine, own_network
from lab.sandbox import INBOXD, NODE, wait_for
from service.test_service import manager  # noqa: F401
from support import PROJECT, claude_team, need, need_proper_lockfile, script, send, texts

PAGES = [*sorted(PROJECT.glob("*.md")), *sorted((PROJECT / "docs").rglob("*.md"))]
BLOCKS = {
    title: body
    for page in PAGES
    for title, body in re.findall(r'```\w+ title="(.+?)"\n(.*?)```', page.read_text(), re.DOTALL)
}
ID = r"\b[0-9a-f]{12}\b"
VARYING = rf"[0-9a-f-]{{36}}|{ID}|[\d-]+T[\d:.]+Z|\d\d:\d\d:\d\d|[\d.]+ ?[sm]\b|\d+\.\d+|pid \d+"
ONLY_LOOKS = "inboxd why", "inboxd team show", "inboxd service status"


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


def steps(title):
    """Each command of a console block, and what the page says that it prints."""
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", BLOCKS[title], re.MULTILINE)


def printed(command, via=(), env=None):
    env = env or os.environ
    return subprocess.run(
        [*via, "sh", "-c", command], env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT, text=True,
    ).stdout.replace(env["HOME"], "/home/ada")  # fmt: skip


def outline(text):
    text = re.sub(r"(?m)^It stops when you log out.*", "", text)  # not said where lingering is on
    return [" ".join(line.split()) for line in re.sub(VARYING, "_", text).strip().splitlines()]


def follow(title, *, order=list, **where):
    """Type a console block's commands, with the ids that this run prints in place of the page's."""
    ids = {}
    for line, told in steps(title):
        command = " ".join(ids.get(word, word) for word in line.split(" "))
        shown = printed(command, **where)
        if command.startswith(ONLY_LOOKS):  # a person is slower than the process that they look at
            with suppress(AssertionError):
                shown = wait_for(lambda c=command, t=told: as_told(printed(c, **where), t), 20)
        assert order(outline(shown)) == order(outline(told)), command
        ids |= zip(re.findall(ID, told), re.findall(ID, shown), strict=True)


def as_told(shown, told):
    return outline(shown) == outline(told) and shown


def ask():
    return printed(steps("ask")[0][0])


def keep_running(box, title, *replacement):
    line = BLOCKS[title].replace(*replacement) if replacement else BLOCKS[title]
    process = box.spawn("sh", "-c", f"exec {line}")
    process.logged("ready")
    return process


def test_every_titled_block_is_used_here():
    source = Path(__file__).read_text() + (PROJECT / "tests/service/test_metrics.py").read_text()
    assert [title for title in BLOCKS if f'"{title}"' not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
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
        write_default_config(way)
        box.start("run")
    wait_for(lambda: box.flags("worker-1") == [True])
    follow("the answer")


@pytest.mark.parametrize("title", ["steering", "a task", "a thread"])
def test_an_example_that_makes_its_own_team(title):
    follow(title)


@pytest.mark.parametrize("title", ["doctor", "event"])
def test_an_example_in_the_readmes_team(title):
    need("jq")
    shell("team")
    follow(title)


def test_the_log_example():
    need("jq")
    shell("start")
    follow("logs")


def test_each_worker_is_asked(box):
    inboxd.create_team("demo", "lead", ["worker-1", "worker-2"])
    for member, answer in (("worker-1", "Nothing"), ("worker-2", "The login form")):
        box.start("watch", f"{member}@demo", "--mark-read", "--reply", "--exec", f"echo {answer}")
    follow("ask all", order=sorted)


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
    assert ask().startswith(answer)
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


def test_the_tutorial_shows_what_a_newcomer_sees(box):
    follow("tutorial 1")
    keep_running(box, "tutorial worker", "--name", "--backoff 60 --name")
    follow("tutorial 2")
    follow("tutorial 3")


@pytest.fixture
def project(box, request, monkeypatch):
    """The team `shop` and its repository, which is the current folder."""
    folder = request.getfixturevalue("shop")
    monkeypatch.setenv("PATH", box.env["PATH"])
    monkeypatch.chdir(folder)
    shell("staff")
    subprocess.run(
        [INBOXD, "init", "shop", "--as", "lead", "--agent", "claude", "--agent", "codex"]
    )
    return folder


def commit(project, subject):
    git(project, "commit", "--allow-empty", "--message", subject)


def test_a_new_worktree_needs_init_again(project):
    follow("worktree")


def test_a_commit_in_any_worktree_is_sent_for_review(box, project):
    (hook := project / ".git/hooks/post-commit").write_text(BLOCKS["post-commit"])
    hook.chmod(0o755)
    git(project, "worktree", "add", "../shop-web")
    for folder in (project, box.home / "shop-web"):
        commit(folder, f"Work in {folder.name}")
        (mail,) = inboxd.read("reviewer@shop")
        subject = git(folder, "log", "-1", "--format=%h: %s").strip()
        assert (mail.sender, mail.text.strip()) == ("lead", f"Review commit {subject}")


@pytest.mark.parametrize("pusher", ["", "coder@shop"], ids=["the person", "an agent"])
@pytest.mark.parametrize("approve", [True, False])
def test_a_push_waits_for_its_approval(box, project, pusher, approve):
    (hook := project / ".git/hooks/pre-push").write_text(BLOCKS["pre-push"])
    hook.chmod(0o755)
    git(box.home, "init", "--bare", "origin")
    push = box.spawn("git", "-C", project, "push", "../origin", "HEAD", env={"INBOXD_AS": pusher})
    (request,) = wait_for(inboxd.requests)
    box.run("reply", request.id, "--approve" if approve else "--reject")
    assert (push.popen.wait(60) == 0) == approve
    assert bool(git(box.home / "origin", "branch")) == approve


@pytest.mark.parametrize("status", [0, 1])
def test_ci_tells_the_coder_of_a_failure(box, status):
    script(box, "bin/make", f"echo 2 failed; exit {status}")
    shell("staff")
    inboxd.join_team("ci@shop")
    assert subprocess.run(["sh", "-ec", BLOCKS["ci"]]).returncode == status
    mail = [(each.sender, each.text.strip()) for each in inboxd.read("coder@shop")]
    assert mail == [("ci", "2 failed")] * status


def test_the_cron_lines_need_nothing_of_a_login_shell(box):
    def as_cron_would(title):
        *_, command = BLOCKS[title].split(maxsplit=5)
        assert "%" not in command
        env = {"HOME": str(box.home), "PATH": "/usr/bin:/bin"}
        return subprocess.Popen(["/bin/sh", "-c", command], env=env)

    (box.home / ".local/bin").mkdir(parents=True)
    (box.home / ".local/bin/inboxd").symlink_to(INBOXD)
    script(box, "bin/run-tests", "touch began; until [ -e go ]; do sleep 0.05; done; echo All pass")
    shell("staff")
    assert as_cron_would("cron send").wait(60) == 0
    first = as_cron_would("cron watch")
    try:
        wait_for(Path("began").exists)
        assert as_cron_would("cron watch").wait(60) == 1
    finally:
        Path("go").touch()
    assert first.wait(60) == 0
    assert texts(inboxd.read("lead@shop")) == ["All pass"]


def test_mail_is_exported_whole_and_the_disk_kept_small(box):
    need("jq")
    shell("staff")
    (task,) = inboxd.send("coder@shop", "Fix the login", sender="lead")
    inboxd.ack(task, inboxd.reply(task, "Fixed"))
    follow("compact")
    follow("export")
    box.config.write_text(BLOCKS["small"])
    settings = inboxd.settings(config=box.config)
    assert (settings.compact_after, settings.history) == (200, 7 * 86400)

    for path in box.state.glob("journal.sqlite3*"):
        path.unlink()
    follow("export")
    for path in box.root.glob("shop/archive/*"):
        path.unlink()
    assert inboxd.doctor() == []


def write_default_config(title):
    Path(default_config()).parent.mkdir(parents=True, exist_ok=True)
    Path(default_config()).write_text(BLOCKS[title])


@pytest.mark.skipif(sys.platform != "linux", reason="needs systemd")
def test_the_service_is_installed_and_the_uninstall_leaves_nothing(box, request):
    def mentions():
        files = (each for each in box.home.rglob("*") if each.is_file() or each.is_symlink())
        return {
            str(each.relative_to(box.home))
            for each in files
            if not each.is_relative_to(box.home / "run")  # the manager's own
            if b"inboxd" in bytes(each.relative_to(box.home)) or b"inboxd" in each.read_bytes()
        }

    folder, via = request.getfixturevalue("shop"), request.getfixturevalue("manager")
    del box.env["INBOXD_STATE_DIR"]
    script(box, "bin/uv", '[ "$1 $2" = "tool uninstall" ]')
    before = mentions()
    shell("start")
    write_default_config("service")
    follow("install the service", via=via, env=box.env)
    subprocess.run([INBOXD, "init"], cwd=folder, env=box.env, check=True)
    assert len(mentions() - before) > 12
    subprocess.run([*via, "sh", "-ec", BLOCKS["uninstall"]], env=box.env, check=True)
    assert (mentions() - before, list((box.home / ".agent-cli").iterdir())) == (set(), [])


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
    assert sorted(shell("gather").splitlines()) == sorted(f"Done: {task}" for task in tasks)


@pytest.mark.parametrize("way", [0, 1], ids=["approve", "reject"])
def test_a_person_answers_a_request(box, way):
    shell("team")
    Path("build").mkdir()
    agent = box.spawn("sh", "-c", BLOCKS["may I"])
    wait_for(inboxd.requests)
    follow("requests")
    subprocess.run(
        ["sh", "-c", printed("inboxd requests").strip().splitlines()[-2:][way]], check=True
    )
    assert (agent.popen.wait(60), Path("build").exists()) == (way, bool(way))


def test_of_fastapis_two_workers_one_answers_and_the_other_takes_over(box):
    shell("team")
    Path("app.py").write_text(BLOCKS["app.py"])
    command = BLOCKS["uvicorn"].strip()
    server = box.spawn("sh", "-c", f"exec {command} --port 0")
    try:
        wait_for(lambda: server.stderr.read_text().count("startup complete") == 2)
        first = ask()
        assert ask() == first
        wait_for(lambda: all(box.flags("worker-1")))
        os.kill(int(first.split()[-1]), signal.SIGKILL)
        second = ask()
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
    follow("ask")
    assert Path("worker-state/journal.sqlite3").exists()


def test_a_terminal_agent_is_woken_and_reads(box, tmux):
    shell("team")
    body = 'while printf "> "; read -r line; do line=${line#*: run }; ${line%%,*} >> context; done'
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


def test_two_machines_meet_at_the_hub(box, namespaces):
    need("nats-server", PROGRAM), need("nsenter")
    there = own_network(box, ["10.99.0.1"], "127.0.0.1 localhost\n")
    laptop, dev = machines = Machine(box, "laptop"), Machine(box, "box")
    homes = " ".join(f"{key}={dev.env[key]}" for key in ("HOME", "INBOXD_STATE_DIR"))
    script(box, "bin/ssh", f'shift; exec env {homes} "$@"')
    for machine, members in zip(machines, ([], ["worker"]), strict=True):
        inboxd.create_team("shop", "ada", members, **machine.where)
    for name, line in re.findall(r"(\w+)\$ (.*)", BLOCKS["hub"]):
        machine = laptop if name == "laptop" else dev
        if "|" in line:
            assert "Joined" in printed(line, there, machine.env | {"PATH": box.env["PATH"]})
        else:  # the two share a host name here
            own = f" --host {name}" * ("bridge" in line)
            machine.spawn(*there, "sh", "-c", f"exec {line}{own}").logged(
                f"{line.split()[1]}_ready"
            )
    wait_for(lambda: "worker" in inboxd.show_team("shop", **laptop.where).members)
    dev.start("watch", "worker@shop", "--mark-read", "--reply", "--exec", "echo green")
    assert laptop.run("ask", "worker@shop", "CI?", "--as", "ada").stdout == "green\n"


def test_the_tables_of_the_phone_and_the_hub_are_good(box, demo):
    need("nats-server", PROGRAM)
    Pairing("https://ntfy.invalid", "topic", person="lead@demo").save(str(box.state))
    box.config.write_text(BLOCKS["away.toml"])
    shown = box.run("run", "--check", "--config", box.config).stdout
    assert all(each in shown for each in ("the phone, through", "the hub on", "bridge"))


def test_a_program_in_another_language_loses_nothing_at_its_crash(box):
    need("node")
    shell("start")
    parse = "const mail = JSON.parse(line);"
    Path("crash.js").write_text(BLOCKS["worker.js"].replace(parse, "process.kill(process.pid, 9);"))
    Path("worker.js").write_text(BLOCKS["worker.js"])
    assert box.spawn("node", "crash.js").popen.wait(60) == -9
    wait_for(lambda: not any(each.running for each in inboxd.status().subscriptions))
    box.spawn("node", "worker.js")
    wait_for(lambda: box.flags("worker-1") == [True])
    assert texts(inboxd.read("lead@demo")) == ["Done: Fix the login"]


def test_the_outside_writer_appends(box, demo):
    need_proper_lockfile()
    Path("append.js").write_text(BLOCKS["append.js"])
    send("ours")
    env = box.env | {"NODE_PATH": str(NODE / "node_modules")}
    subprocess.run(["node", "append.js", box.inbox(), "lead", "theirs"], env=env, check=True)
    assert texts(inboxd.read("worker@demo")) == ["ours", "theirs"]


def test_the_config_example(box):
    shell("start")
    write_default_config("config.toml")
    script(box, Path(default_config()).with_name("handle"), "true")
    follow("check the config")


def test_the_python_example():
    assert subprocess.run([sys.executable, "-c", BLOCKS["calls"]]).returncode == 0
