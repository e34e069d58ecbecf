"""Trials that are only for agents that were started as usual, after `inboxd init`."""

import difflib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import inboxd
from inboxd.agents.clients import CLIENTS
from inboxd.agents.terminal.courier import STALL_PATIENCE
from lab.agents import away, dialogs, opencode, stories
from lab.agents.astray import say
from lab.agents.releases import RELEASES
from lab.agents.rig import Rig, comes_true
from lab.agents.trials import PRIMER, Trial, heard_once, idle, kill_with_all_of_ours, reply
from lab.agents.wire import Answer
from lab.sandbox import wait_for

STORIES: dict[str, tuple[tuple[str, ...], Trial]] = {}


def story(title: str, *agents: str) -> Callable[[Trial], Trial]:
    return lambda run: STORIES.setdefault(title, (agents, run))[1]


def for_each_agent(title: str) -> Callable[[Trial], Trial]:
    def register(run: Trial) -> Trial:
        for name in RELEASES:
            story(f"{name}: {title}", name)(run)
        return run

    return register


def _add_worktree(rig: Rig, path: Path) -> None:
    git = "git", "-c", "user.name=Ada", "-c", "user.email=ada@example.invalid"
    rig.run(*git, "add", "work")
    rig.run(*git, "commit", "--message", "Begin")
    assert rig.run(*git, "worktree", "add", str(path)).returncode == 0


@contextmanager
def _with_codex_in_a_worktree(claude: Rig) -> Iterator[Rig]:
    with Rig(RELEASES["codex"], beside=claude) as codex:
        shutil.rmtree(codex.project)
        _add_worktree(claude, codex.project)
        codex.env["PATH"] = claude.env["PATH"] = f"{claude.env['PATH']}:{codex.release.bin}"
        trust = f'projects.{json.dumps(str(claude.project))}.trust_level = "trusted"\n'
        (config := claude.home / ".codex/config.toml").write_text(config.read_text() + trust)
        before = [rig.run("git", "status", "--short").stdout for rig in (claude, codex)]
        assert claude.run("inboxd", "init", "demo", "--as", "peer").returncode == 0
        assert [rig.run("git", "status", "--short").stdout for rig in (claude, codex)] == before
        for rig in (claude, codex):
            rig.open(rig.release.name)
        yield codex


@story("Claude Code gives Codex three tasks: answered, ignored and killed", "claude", "codex")
def three_tasks(claude: Rig) -> str:
    def hand_out(text: str) -> None:
        claude.prompt(f"CALL send_message {json.dumps({'to': 'codex', 'text': text})}")

    def top() -> str:
        return claude.tmux("capture-pane", "-p", "-t", "agent:top")

    with _with_codex_in_a_worktree(claude) as codex:
        claude.tmux("new-window", "-d", "-n", "top", "-c", str(claude.project), "inboxd top")
        hand_out("ANSWER orders-added")
        assert claude.heard(': ANSWER orders-added">\norders-added'), "no answer, or to no question"
        claude.settle()
        hand_out("ignore-this")
        words = "has stalled: its agent went idle with no answer. Its last words were:\nok"
        assert claude.heard(words, 60), "no word of the ignored task"
        claude.settle()
        (codex.project / "working").unlink(missing_ok=True)
        codex.model.prepared["long-job"] = Answer(
            codex.model.as_offered(codex.model.shell("./work 99"))
        )
        hand_out("long-job")
        assert comes_true((codex.project / "working").exists, 40), "it did not begin"
        assert comes_true(lambda: re.search("busy.*long-job", top()), 10), "top shows no task"
        kill_with_all_of_ours(codex)
        assert claude.heard("has stalled: its agent ended with no answer"), "no word of the kill"
        claude.settle()
        for shown in ("STUCK.*ignore-this.*went idle", "STUCK.*long-job.*ended", "orders-added"):
            assert comes_true(partial(lambda each: re.search(each, top()), shown), 10), top()
        assert len(claude.model.hearings("has stalled")) == 2, "it was told again"
        states = [each.state for each in inboxd.tasks(all=True, **claude.where)]
        assert states == ["done", "stalled", "stalled"], states
    return "ok"


@story("The README: a task waits for a closed Codex, and its answer comes back", "claude", "codex")
def readme(claude: Rig) -> str:
    def listed(*flags: str) -> str:
        print(lines := claude.run("inboxd", "tasks", *flags).stdout, end="", file=sys.stderr)
        return lines

    with _with_codex_in_a_worktree(claude) as codex:
        say(codex, "take-a-role")
        codex.prompt("/rename reviewer")
        assert comes_true(lambda: codex.members() == ["reviewer@demo"], 20), "it has no role"
        codex.close()
        task = {"to": "reviewer", "text": "Review the last commit"}
        claude.prompt(f"CALL send_message {json.dumps(task)}")
        (sent,) = wait_for(lambda: inboxd.tasks(**claude.where))
        assert "waiting" in listed()
        answer = {"id": sent.id, "text": "One fault: an empty password is accepted."}
        codex.model.prepared[task["text"]] = Answer(
            codex.model.as_offered(codex.model.mail_tool("reply", answer))
        )
        codex.reopen("codex", "resume", "--last")
        assert claude.heard(answer["text"], 60), "the answer did not wake it"
        assert "done" in listed("--all")
    return "ok"


@story("pi and Claude Code give each other a task, and answer it", "claude", "pi")
def with_pi(claude: Rig) -> str:
    with Rig(RELEASES["pi"], beside=claude) as pi:
        for rig in (claude, pi):
            rig.open(*rig.launch_line())
        for giver, taker in ((claude, pi), (pi, claude)):
            kind = taker.release.name
            task = {"to": kind, "text": f"ANSWER done-by-{kind}"}
            giver.prompt(f"CALL send_message {json.dumps(task)}")
            assert giver.heard(f'">\ndone-by-{kind}'), f"no answer from {kind}"
            giver.settle()
        assert [each.state for each in inboxd.tasks(all=True, **claude.where)] == ["done"] * 2
    return "ok"


@story("Claude Code, and Codex in a worktree, ask and answer each other", "claude", "codex")
def conversation(claude: Rig) -> str:
    with _with_codex_in_a_worktree(claude) as codex:
        for asker, asked in ((claude, codex), (codex, claude)):
            kind = asked.release.name
            asker.prompt(f"CALL ask {json.dumps({'to': kind, 'text': f'ANSWER {kind}-agrees'})}")
            assert asker.heard(f"{kind}-agrees", times=2), f"no answer from {kind}"
            asker.settle()
    return "ok"


@story("Claude Code in the stream-json mode of editors", "claude")
def as_in_an_editor(rig: Rig) -> str:
    rig.init()
    flags = "-p", "--input-format", "stream-json", "--output-format", "stream-json", "--verbose"
    with subprocess.Popen(
        ["claude", *flags], env=rig.env | {"CLAUDE_CODE_ENTRYPOINT": "claude-vscode"},
        cwd=rig.project, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True,
    ) as claude:  # fmt: skip
        assert comes_true(rig.members, 40), "it did not join"
        idle(rig)
        reply(rig)
        prompt = f"CALL ask {json.dumps({'to': 'peer', 'text': 'any-news'})}"
        line = {"type": "user", "message": {"role": "user", "content": prompt}}
        print(json.dumps(line), file=claude.stdin, flush=True)
        assert comes_true(lambda: inboxd.requests(**rig.where), 20), "it did not ask"
        inboxd.reply(inboxd.requests(**rig.where)[0], "none-at-all", **rig.where)
        assert rig.heard("none-at-all"), "it got no answer"
    return "ok"


def _ours() -> list[str]:
    """The ids of our processes. The trials have a namespace of their own."""
    found = subprocess.run(["pgrep", "-f", "inboxd mcp"], capture_output=True, text=True)
    return found.stdout.split()


@for_each_agent("elsewhere, and after `--undo`, the same request and no process of ours")
def elsewhere(rig: Rig) -> str:
    def first_request() -> str:
        rig.open(rig.release.name, must_join=False)
        rig.model.requests.clear()
        whole = say(rig, "say-hello")
        assert not _ours(), "a process of ours runs"
        rig.close()
        lines = re.sub(r"[0-9a-f-]{8,}|\d+", "", whole).splitlines()  # less ids and times
        return "\n".join(sorted(filter(None, lines)))  # Codex sends some keys in any order

    def is_as_before(when: str) -> None:
        lines = difflib.unified_diff(before.splitlines(), first_request().splitlines(), n=0)
        difference = "\n".join(lines)
        assert not difference, f"it differs {when}\n{difference}"

    first_request()  # an agent's first run differs from the rest
    before, here = first_request(), rig.project
    (project := rig.home / "tied").mkdir()
    rig.project = project
    rig.init()
    rig.project = here
    is_as_before("in another project")
    rig.init()
    assert rig.run("inboxd", "init", "--undo", "--all").returncode == 0
    is_as_before("after the undo")
    return "ok"


@for_each_agent("a role, its shell, and the memory of our processes")
def roles(rig: Rig) -> str:
    rig.open(*rig.launch_line())
    own = rig.address
    rig.write(
        rig.project / "work", "#!/bin/sh\ninboxd send peer from-the-shell 2>said; touch working\n"
    )
    if rig.release.name != "codex":  # whose sandbox lets nothing be sent
        rig.start_work("WORK 1")
        rig.settle()
        senders = [each.sender_address for each in inboxd.log("peer@demo", **rig.where)]
        assert senders == [own], (rig.project / "said").read_text()
    rig.send("sent-to-the-own-name", after=10)
    rig.prompt(f"CALL take_name {json.dumps({'name': 'reviewer'})}")
    assert comes_true(lambda: rig.members() == ["reviewer@demo"], 20), "it has no role"
    heard_once(rig, "sent-to-the-own-name")
    reply(rig)
    assert "You are reviewer" in rig.model.requests[-1].whole, "it was not told its name"
    assert inboxd.show_team("demo", **rig.where).members == ("peer", "reviewer")
    pages = sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in _ours())
    assert pages / 256 <= 120, f"{pages / 256:.0f} MiB"
    return f"{pages / 256:.0f} MiB"


@for_each_agent("two sessions in one folder, and one that was launched")
def two_sessions(rig: Rig) -> str:
    def has_more_than(count: int) -> bool:
        return len(rig.members()) > count

    name = rig.release.name
    rig.open(*rig.launch_line())
    say(rig, "the-first")
    first = rig.address
    second, third = ("the-second", name), ("the-third", f"inboxd launch {name} --as third --")
    talks = {first: "the-first"}
    for words, line in (second, third) if CLIENTS[name].can_be_launched else (second,):
        before = rig.members()
        rig.tmux("new-window", f"{line} {shlex.join(rig.release.flags)}")
        assert comes_true(partial(has_more_than, len(before)), 60), f"{words} did not join"
        assert comes_true(lambda: rig.release.ready in rig.screen(), 60)
        time.sleep(6)
        say(rig, words)
        talks |= dict.fromkeys({*rig.members()} - {*before}, words)
    assert "third@demo" in talks or not CLIENTS[name].can_be_launched, talks
    for address, words in talks.items():
        inboxd.send(address, mail := f"mail-for-{address[:-5]}", sender="peer", **rig.where)
        assert rig.heard(mail, 40), f"{words} missed it"
        whole = rig.model.hearings(mail)[0].whole
        assert words in whole and whole.count(PRIMER) == 1, f"{words}: another's, or not one primer"
    return "ok"


def _choose(rig: Rig, item: str) -> None:
    assert comes_true(lambda: item in rig.screen(), 20), rig.screen()
    for _ in range(8):
        if comes_true(lambda: re.search(f"[\u276f\u203a\u2192].*{item}", rig.screen()), 1):
            break
        rig.keys("Down")
    rig.keys("Enter")


def _reconnect(rig: Rig) -> None:
    """As the person does it."""
    name = rig.release.name
    if name in ("gemini", "copilot"):
        rig.prompt("/mcp reload")
    elif name == "opencode":
        rig.prompt("/mcps")
        is_one_step = rig.release.generation and not rig.members()  # a failed one is tried again
        for key in ("Space", "Escape") if is_one_step else ("Space", "Space", "Escape"):
            time.sleep(5)
            rig.keys(key)
    else:
        rig.prompt("/mcp")
        _choose(rig, "inboxd")
        for item in ("Disable", "Enable") if name == "qwen" else ("Reconnect",):
            _choose(rig, item)
        for _ in range(4):
            time.sleep(3)
            rig.keys("Escape")


@for_each_agent("its MCP server is killed, and reconnected")
def reconnected(rig: Rig) -> str:
    def has_another_host() -> bool:
        # Between the two it has no host, then no subscription, and then no place on the roster.
        with suppress(AssertionError, ValueError, inboxd.NotFoundError):
            return bool(rig.members()) and rig.launcher() != earlier
        return False

    rig.open(*rig.launch_line())
    say(rig, "before-the-kill")
    rig.settle()
    address, name = rig.address, rig.release.name
    os.kill(rig.launcher(), signal.SIGKILL)
    if name in ("grok", "codex"):
        inboxd.send(address, "sent-meanwhile", sender="peer", **rig.where)
        heard_once(rig, "sent-meanwhile")
        return reply(rig) and "it starts another by itself"
    assert comes_true(lambda: not rig.members(), 10)
    rig.send("sent-meanwhile")
    state = "unattended" if CLIENTS[name].keys_by_thread else "blocked"
    assert comes_true(lambda: rig.state() == state, 10), rig.row()
    _reconnect(rig)
    heard_once(rig, "sent-meanwhile")
    assert rig.members() == [address]
    reply(rig)
    rig.settle()
    earlier = rig.launcher()  # a server that is well can be reconnected too
    _reconnect(rig)
    assert comes_true(has_another_host, 60), "it left"
    idle(rig)
    return "ok"


@for_each_agent("a typo in the config, before its start and after")
def typo(rig: Rig) -> str:
    line = rig.launch_line()
    config = rig.write(rig.home / ".config/inboxd/config.toml", 'histroy = "7d"')
    rig.open(*line)
    config.write_text("oops = [")
    reply(rig)
    return "ok"


@story("Claude Code with a menu open", "claude")
def menu(rig: Rig) -> str:
    rig.open(*rig.launch_line())
    say(rig, "before-the-menu")
    rig.settle()
    rig.prompt("/mcp")
    time.sleep(3)
    rig.send("behind-the-menu")
    time.sleep(STALL_PATIENCE + 5)
    assert rig.row().reason == "dialog", rig.row()
    rig.escape()
    heard_once(rig, "behind-the-menu")
    return "ok"


@story("A closed Codex session does no work, and keeps its mail", "codex")
def closed(rig: Rig) -> str:
    rig.open(*rig.launch_line())
    say(rig, "take-a-role")
    rig.prompt("/rename builder")
    assert comes_true(lambda: rig.members() == ["builder@demo"], 20), "a rename gave no role"
    for mail in ("mail-when-idle", "mail-in-a-turn"):
        if "turn" in mail:
            rig.start_work("WORK 5")
        rig.tmux("respawn-pane", "-k", "sleep 9999")
        time.sleep(0.5)
        inboxd.send("builder@demo", mail, sender="peer", **rig.where)
        assert not rig.heard(mail, 15), f"{mail} went to an unseen turn"
        rig.reopen("codex", "resume", "--last")
        heard_once(rig, mail)
    return "ok"


@story("Codex that quit before `init` is not a second member", "codex")
def quit_before_init(rig: Rig) -> str:
    rig.open("codex", must_join=False)
    say(rig, "before-init")
    rig.prompt("/quit")
    assert comes_true(lambda: "ENDED" in rig.screen(), 30), "it did not quit"
    rig.open(*rig.launch_line())
    assert not comes_true(lambda: len(rig.members()) > 1, 5), rig.members()
    return idle(rig) and "ok"


@story("In a new worktree `send codex` says what is needed, and Codex then joins", "codex")
def new_worktree(rig: Rig) -> str:
    rig.init()
    _add_worktree(rig, worktree := rig.home / "new")
    line = "env", f"--chdir={worktree}", "codex"
    rig.open(*line, must_join=False)
    say(rig, "in-the-worktree")
    assert str(worktree) in rig.run("inboxd", "send", "codex", "hello").stderr, "no hint"
    rig.init()
    rig.open(*line)
    assert not comes_true(lambda: len(rig.members()) > 1, 5), rig.members()
    return idle(rig) and "ok"


@story("`claude --name`, `/clear` and `/rename`; and `launch --resume`", "claude")
def named(rig: Rig) -> str:
    rig.init()
    rig.open("claude", "--name", "coder")
    say(rig, "coders-talk")
    rig.prompt("/clear")
    time.sleep(3)
    say(rig, "after-the-clear")
    assert rig.members() == ["coder@demo"], rig.members()
    rig.prompt("/rename tester")
    time.sleep(2)
    say(rig, "testers-talk")
    assert rig.members() == ["tester@demo"], rig.members()
    rig.close()
    rig.open("claude", "--name", "coder")
    say(rig, "the-next-coder")
    rig.close()
    assert "--resume" in rig.run("inboxd", "launch", "claude", "--as", "tester", "--", "-c").stderr
    rig.open("inboxd", "launch", "claude", "--as", "tester", "--resume", "--")
    assert "testers-talk" in say(rig, "resumed") and rig.members() == ["tester@demo"]
    return "ok"


def _succeeds(rig: Rig, *argv: str) -> str:
    ran = rig.run(*argv)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def _gets_mail(rig: Rig) -> None:
    rig.send(words := f"mail-{len(rig.model.requests)}-sent")
    heard_once(rig, words)


def _move_to(rig: Rig, folder: Path, *also_trusted: Path) -> None:
    """Start the agent in another folder from now on, which its person has trusted."""
    for each in (folder, *also_trusted):
        if rig.release.name == "codex":
            with (rig.home / ".codex/config.toml").open("a") as config:
                config.write(f'\n[projects.{json.dumps(str(each))}]\ntrust_level = "trusted"\n')
        elif rig.release.name == "claude":
            state = json.loads((path := rig.home / ".claude.json").read_text())
            state["projects"][str(each)] = {"hasTrustDialogAccepted": True}
            rig.write(path, state)
    rig.project = folder


@story("Codex's sandbox mode survives `init`, and is put back where 0.3 lost it", "codex")
def sandbox_mode(rig: Rig) -> str:
    def mode() -> str:
        ran = rig.run("codex", "exec", "hello")
        return re.findall(r"sandbox: ([\w-]+)", ran.stdout + ran.stderr)[0]

    own = rig.home / ".codex/config.toml"
    own.write_text(f'sandbox_mode = "danger-full-access"\n{own.read_text()}')
    server = 'mcp_servers.docs.command = "true"\n'
    config = rig.write(rig.project / ".codex/config.toml", f'{server}sandbox_mode = "read-only"\n')
    rig.init()
    assert mode() == "read-only", "init changed the mode"
    # The file as release 0.3 left it, with our table between the two lines.
    table = "".join(config.read_text().partition("[mcp_servers.inboxd-mail]")[1:])
    config.write_text(f'{server}\n{table}sandbox_mode = "read-only"\n')
    assert mode() == "danger-full-access", "the trial does not see the damage"
    assert "swallowed" in rig.run("inboxd", "doctor").stdout
    _succeeds(rig, "inboxd", "init", "--all")
    assert mode() == "read-only", "it was not mended"
    _succeeds(rig, "inboxd", "doctor")
    return "ok"


@story("The user's own Codex hook stays trusted through `init` and `--undo`", "codex")
def users_hook(rig: Rig) -> str:
    def runs() -> bool:
        ran.unlink(missing_ok=True)
        rig.run("codex", "exec", "hello")
        return ran.exists()

    ran, path = rig.home / "ran", rig.project / ".codex/hooks.json"
    rig.init()
    keys = json.loads(path.read_text())
    keys["hooks"]["Stop"].append({"hooks": [{"type": "command", "command": f"touch {ran}"}]})
    rig.write(path, keys)
    assert not runs(), "the trial does not see distrust"
    rig.open("codex", until_ready=False)
    _choose(rig, "Trust all")
    assert comes_true(lambda: ":stop:1:0" in (rig.home / ".codex/config.toml").read_text(), 20)
    for step in ("", "--undo", "demo --as peer"):
        _succeeds(rig, "inboxd", "init", *step.split())
        assert runs(), f"it was skipped after `init {step}`"
    _succeeds(rig, "inboxd", "doctor")
    return "ok"


@story("Codex joins by the line that `init` offers for a tracked config", "codex")
def tracked_config(rig: Rig) -> str:
    rig.write(rig.project / ".codex/config.toml", "# for the whole team\n")
    _succeeds(rig, "git", "add", ".codex")
    said = rig.run("inboxd", "init", "demo", "--as", "peer").stdout
    rig.open(*said.rpartition("with: ")[2].split())
    idle(rig)
    return "ok"


@story("Codex asks for trust where its own config is in a repository of dotfiles", "codex")
def dotfiles(rig: Rig) -> str:
    _succeeds(rig, "git", "init", str(folder := rig.home / "dotfiles"))
    (config := rig.home / ".codex/config.toml").symlink_to(config.rename(folder / config.name))
    _succeeds(rig, "git", "-C", str(folder), "add", ".")
    rig.init()
    _succeeds(rig, "git", "-C", str(folder), "diff", "--exit-code")
    rig.open("codex", until_ready=False)
    _choose(rig, "Trust all")
    assert comes_true(rig.members, 40), "it did not join"
    idle(rig)
    _succeeds(rig, "inboxd", "doctor")
    return "ok"


def bare_clone(rig: Rig) -> str:
    _add_worktree(rig, rig.home / "spare")
    for bare in ("shop/.bare", "blog/blog.git"):
        holder = (repository := rig.home / bare).parent
        _succeeds(rig, "git", "clone", "--bare", str(rig.home / "spare"), str(repository))
        if repository.name == ".bare":
            rig.write(holder / ".git", "gitdir: ./.bare\n")
        for name in ("one", "two"):
            _succeeds(rig, "git", "-C", str(repository), "worktree", "add", str(holder / name))
        rig.project = holder / "one"
        rig.init()
        for name, also_trusted in (("one", holder), ("two", repository)):
            _move_to(rig, holder / name, also_trusted)
            rig.open(rig.release.name)
            _gets_mail(rig)
            rig.close()
    _succeeds(rig, "inboxd", "doctor")
    return "ok"


for name in ("claude", "codex", "opencode", "opencode2"):
    story(f"{name}: each worktree of a bare clone joins", name)(bare_clone)


@story("Two projects called `api` get none of each other's mail", "claude")
def two_apis(rig: Rig) -> str:
    first, second = (rig.home / client / "api" for client in ("clientA", "clientB"))
    for folder in (first, second):
        folder.mkdir(parents=True)
        _move_to(rig, folder)
        _succeeds(rig, "git", "init")
        _succeeds(rig, "inboxd", "init", "--as", "peer")
    rig.open("claude")
    rig.project = first
    assert rig.run("inboxd", "send", "claude", "drop-the-users-table").returncode == 3
    rig.project = second
    _succeeds(rig, "inboxd", "send", "claude", "mail-for-b")
    assert rig.heard("mail-for-b") and not rig.model.hearings("drop-the-users-table")
    return "ok"


def second_home(rig: Rig) -> str:
    name, first = rig.release.name, rig.project
    (second := rig.home / "second").mkdir()
    _move_to(rig, second)
    _succeeds(rig, "git", "init")
    shutil.copytree(rig.home / f".{name}", work := rig.home / "work")
    if name == "claude":
        shutil.copy(rig.home / ".claude.json", work)
    at_work = "env", f"{'CLAUDE_CONFIG_DIR' if name == 'claude' else 'CODEX_HOME'}={work}"
    rig.project = first
    rig.init()
    rig.project = second
    _succeeds(rig, *at_work, "inboxd", "init", "demo", "--as", "peer")
    for folder, before in ((first, ()), (second, at_work)):
        rig.project = folder
        rig.open(*before, name)
        _gets_mail(rig)
        rig.close()
    _succeeds(rig, "inboxd", "doctor")
    return "ok"


story("claude: a second CLAUDE_CONFIG_DIR leaves the first working", "claude")(second_home)
story("codex: a second CODEX_HOME leaves the first working", "codex")(second_home)

_HOOKS_OFF = {
    "claude": (".claude/settings.json", {"disableAllHooks": True}),
    "gemini": (".gemini/settings.json", {"hooksConfig": {"disabled": ["inboxd"]}}),
    "qwen": (".qwen/settings.json", {"disableAllHooks": True}),
}


def hooks_off(rig: Rig) -> str:
    rig.init()
    _succeeds(rig, "inboxd", "doctor")
    if rig.release.name == "codex":
        config = rig.home / ".codex/config.toml"
        config.write_text(f"features.hooks = false\n{config.read_text()}")
    else:
        name, keys = _HOOKS_OFF[rig.release.name]
        rig.write(rig.project / name, keys)
    assert "inboxd's hooks" in rig.run("inboxd", "doctor").stdout, "doctor is silent"
    rig.open(rig.release.name, must_join=False)
    assert PRIMER not in say(rig, "say-hello"), "the hooks ran all the same"
    return "ok"


for name in ("codex", *_HOOKS_OFF):
    story(f"{name}: `doctor` knows beforehand that its hooks are off", name)(hooks_off)

STORIES |= opencode.IN_PROJECTS | away.STORIES
for title, told in stories.STORIES.items():
    if told[1].__module__ == dialogs.__name__ or title.startswith("Claude Code with"):
        STORIES[title] = told
