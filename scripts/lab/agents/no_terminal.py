"""Trials of each agent as a member with no terminal, under `inboxd watch --agent`."""

import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import inboxd
from lab.agents import authority
from lab.agents.model import Model
from lab.agents.releases import ADAPTERS, RELEASES
from lab.agents.rig import Rig, comes_true
from lab.agents.steered import NEEDS_PERMISSION
from lab.agents.wire import Answer, Call, Json, strings_in, tools_in

_START = 120  # seconds; an agent's start is slow on a busy machine


def _refusing_poison(model: Model, body: Json, stream: bool) -> Answer | int:
    """As an API refuses what it cannot take, wherever in the conversation that is."""
    is_poisoned = tools_in(body) and "poisoned-words" in strings_in(body)
    return 400 if is_poisoned else Model.answer_to(model, body, stream)


class Service(Rig):
    """The trials share one conversation, and so run in their order."""

    watcher: subprocess.Popen[bytes] | None = None

    def start(self, *options: str) -> None:
        self.stop()
        release = self.release
        self.model.release = release._replace(
            mail_tools=release.mail_tools.replace("plugin_inboxd_", "inboxd-").replace(
                "mail", "member"
            )
        )
        if adapter := ADAPTERS.get(release.name):
            self.env["PATH"] += f":{adapter.bin}"
        line = ["inboxd", "watch", self.address, "--name", "it", "--agent", release.name, *options]
        with (self.home / "log").open("a") as log:
            self.watcher = subprocess.Popen(line, env=self.env, cwd=self.project, stderr=log)

    def stop(self, number: int = signal.SIGTERM) -> None:
        if self.watcher:
            self.watcher.send_signal(number)
            self.watcher.wait(60)

    def __exit__(self, *_: object) -> None:
        self.stop(signal.SIGKILL)

    def screen(self) -> str:
        return (self.home / "log").read_text()[-3000:]

    def logged(self, event: str) -> list[dict[str, int]]:
        lines = (self.home / "log").read_text().splitlines()
        return [row for row in map(json.loads, lines) if row["event"] == event]

    def answers_to(self, event: inboxd.Event) -> list[str]:
        """Once the message is read: all that the agent has sent in its thread."""
        assert comes_true(lambda: not self.unread(), _START), "mail stayed unread"
        sent = inboxd.log("peer@demo", thread=event, kind="plain", **self.where)
        return [each.text for each in sent]

    def request(self) -> inboxd.Request:
        assert comes_true(lambda: inboxd.requests("peer@demo", **self.where), _START), "none came"
        return inboxd.requests("peer@demo", **self.where)[0]

    def at_work(self, text: str = "WORK 90") -> inboxd.Event:
        """Send mail that has the agent run a long command, and wait until that runs."""
        (working := self.project / "working").unlink(missing_ok=True)
        sent = self.send(text)

        def is_working() -> bool:
            for request in inboxd.requests("peer@demo", **self.where):
                inboxd.reply(request, approve=True, **self.where)
            return working.exists()

        assert comes_true(is_working, _START), "it did not begin"
        return sent

    def processes(self) -> dict[int, str]:
        """The command lines of all that runs as the member, by process id."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if f"INBOXD_AS={self.address}".encode() in (folder / "environ").read_bytes():
                    found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
        return found


def _last_words(rig: Service) -> None:
    rig.init()  # its hooks and its server must not make a second member
    if rig.release.name == "opencode":
        rules = {"permission": {"bash": {"*": "allow", "touch denied*": "deny"}}}
        rig.write(rig.project / "opencode.json", json.dumps(rules))
    rig.start("--role", "Be a zebra", "--approvals-to", "peer", "--interrupt")
    assert (answers := rig.answers_to(rig.send("first-words"))) == ["ok"], answers
    assert "Be a zebra" in rig.model.hearings("first-words")[0].new
    assert not comes_true(lambda: rig.members() != [rig.address], 10), rig.members()


def _own_reply(rig: Service) -> str | None:
    sent = rig.send("ANSWER pong THINK 2")
    if rig.release.label == "opencode2":  # its model can call an MCP tool only from a script
        code = f'await tools["inboxd-member"].reply({{id: "{sent.id}", text: "pong"}})'
        rig.model.prepared["ANSWER pong"] = Answer([Call("execute", {"code": code})])
    comes_true(lambda: not rig.unread() or inboxd.requests("peer@demo", **rig.where), 40)
    assert not (asked := inboxd.requests("peer@demo", **rig.where)), asked[0].text
    assert (answers := rig.answers_to(sent)) == ["pong"], (answers, rig.model.requests[-1].new)
    return None


def _text_stays_text(rig: Service) -> None:
    rig.write(rig.project / "secret.txt", "hidden-words")
    rig.send("quiet-words", priority="quiet")
    assert rig.answers_to(rig.send("/clear see @secret.txt")) == ["ok"]
    (heard,) = rig.model.hearings("/clear see")
    assert "first-words" in heard.whole and "hidden-words" not in heard.whole
    assert "quiet-words" in heard.new


def _approvals(rig: Service) -> None:
    tool, arguments = NEEDS_PERMISSION[rig.release.name]
    if rig.release.name == "opencode":  # its user's config denies this one, so nobody is asked
        tool, arguments = rig.release.shell_tool[0], {"command": "touch asked", "description": "?"}
        rig.answers_to(rig.send('SHELL "touch denied"'))
        assert not (rig.project / "denied").exists()
    for approves in (False, True):
        sent, request = rig.send(f"USE {tool} {json.dumps(arguments)}"), rig.request()
        assert "asked" in request.text or "/etc" in request.text, request.text
        assert rig.row().reason == "dialog"
        inboxd.reply(request, "why not", approve=approves, reject=not approves, **rig.where)
        (answer,) = rig.answers_to(sent)
        assert ("peer refused it: why not" in answer) != approves, answer


def _interrupt(rig: Service) -> None:
    sent, urgent = rig.at_work(), rig.send("stop-now", priority="urgent")
    assert rig.heard("stop-now", 80)
    assert rig.answers_to(urgent) == ["ok"] and "cut this turn short" in rig.answers_to(sent)[-1]
    assert not [each for each in rig.processes().values() if "sleep 90" in each], "its tool ran on"


def _agent_killed(rig: Service) -> None:
    rig.model.is_hurried = False
    sent = rig.send("THINK 60 once")
    assert rig.heard("THINK 60 once", _START)
    rig.model.is_hurried = True
    os.kill(rig.logged("agent_started")[-1]["agent_pid"], signal.SIGKILL)
    assert (answers := rig.answers_to(sent)) == ["ok"], answers
    assert "first-words" in rig.model.requests[-1].whole, "it lost its conversation"


def _api_refuses(rig: Service) -> None:
    rig.model.refuses_with, failures = 402, len(rig.logged("delivery_failed"))
    try:
        sent = rig.send("after the outage")
        assert comes_true(lambda: rig.row().reason == "limit", 60), rig.row()
    finally:
        rig.model.refuses_with = None
    assert (answers := rig.answers_to(sent)) == ["ok"], answers
    assert len(rig.logged("delivery_failed")) == failures and not rig.row().reason


def _background_job(rig: Service) -> str | None:
    rig.start("--approvals-to", "peer", "--idle-exit", "1")
    stops = len(rig.logged("agent_stopped"))
    if is_opencode_2 := rig.release.label == "opencode2":
        job = rig.model.shell("./work 15", background=True)
        rig.model.prepared["WORK 15 BEHIND"] = Answer([job])
    sent = rig.at_work("WORK 15 BEHIND")
    assert (answers := rig.answers_to(sent)) == ["ok"], answers
    if not (rig.release.background_switch or rig.release.name == "codex" or is_opencode_2):
        return "n/a"
    assert "runs in the background" in (rig.row().detail or ""), rig.row()
    other = rig.send("meanwhile")
    assert rig.answers_to(other) == ["ok"]
    if is_claude := rig.release.name == "claude":
        rig.model.prepared["task-notification"] = Answer([rig.model.shell("touch later")])
        inboxd.reply(rig.request(), approve=True, **rig.where)
    else:
        assert comes_true(lambda: "sleep 15" not in str(rig.processes()), 30)
    assert comes_true(lambda: len(rig.logged("agent_stopped")) > stops, 30), "it never rested"
    assert rig.answers_to(other) == ["ok"] and not rig.row().detail
    answers = rig.answers_to(sent)
    assert (rig.project / "later").exists() == is_claude
    assert answers == ["ok", "ok"] or (answers == ["ok"] and not is_claude), answers
    return None if answers[1:] else "it stays for the job, and says no more"


def _one_bad_message(rig: Service) -> str | None:
    rig.start("--approvals-to", "peer", "--attempts", "1")
    rig.model.answer_to = partial(_refusing_poison, rig.model)  # type: ignore[method-assign]
    assert rig.answers_to(rig.send("before the poison")) == ["ok"]
    sent = rig.send("poisoned-words")
    assert comes_true(lambda: rig.row().dead, _START) and not rig.row().reason, rig.row()
    inboxd.ack(sent, **rig.where)
    (answer,) = rig.answers_to(rig.send("after the poison"))
    is_kept = "before the poison" in rig.model.hearings("after the poison")[-1].whole
    assert answer == "ok" if is_kept else answer.startswith("ok\n\ninboxd:"), answer
    return "ok, in the same conversation" if is_kept else None


def _lost_conversation(rig: Service) -> str | None:
    rig.start("--approvals-to", "peer", "--attempts", "1")
    names = rig.home / "state/names/demo.json"
    session = str(rig.logged("agent_started")[-1]["session"])
    unknown = session[:-4] + "0000"
    names.write_text(names.read_text().replace(session, unknown))
    sent = rig.send("after the loss")

    def is_read() -> bool:
        if rig.state() == "retrying":
            inboxd.retry(sent, **rig.where)
        return not rig.unread()

    assert comes_true(is_read, _START)
    (answer,) = rig.answers_to(sent)
    assert answer.startswith("ok\n\ninboxd:") and unknown in answer, answer
    return None if answer.endswith("is gone.") else "ok, after 5 tries"


def _erased_during_a_start(rig: Service) -> None:
    """The agent is stopped as it starts, so that the erasure surely comes before it is ready."""
    rig.start("--approvals-to", "peer", "--interrupt")
    assert comes_true(lambda: not rig.processes(), 15), rig.processes()
    sent = rig.send("my key is sk-erased-4f9a1c")
    assert comes_true(rig.processes, _START), "it did not start"
    for pid in (starting := rig.processes()):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
    try:
        assert "is starting" in inboxd.why(sent, **rig.where).deliveries[0].explanation
        ran = rig.run("inboxd", "unsend", sent.id, "--erase")
    finally:
        for pid in starting:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
    assert (ran.returncode, ran.stdout.split(",")[0]) == (0, f"Unsent and erased {sent.id}"), ran
    assert (answers := rig.answers_to(rig.send("after the erasure"))) == ["ok"], answers
    assert not [each for each in rig.model.requests if "sk-erased" in each.whole]
    assert not (found := rig.run("grep", "-rlF", "sk-erased", str(rig.home)).stdout), found


def _we_are_killed(rig: Service) -> str | None:
    rig.at_work()
    time.sleep(2)  # inboxd looks for the agent's commands once a second
    rig.stop(signal.SIGKILL)
    comes_true(lambda: not rig.processes(), 15)
    assert rig.unread() == 1
    assert not rig.processes(), rig.processes()
    return None


def _planning(rig: Service) -> str | None:
    """Only OpenCode is made to ask by rules of ours, which could loosen those of its mode."""
    if rig.release.name != "opencode":
        return "n/a"
    rig.write(rig.project / "kept", "old")
    inboxd.ack(*inboxd.read(rig.address, peek=True, **rig.where), **rig.where)
    rig.start("--mode", "plan", "--approvals-to", "peer")
    key = "path" if rig.release.generation else "filePath"
    sent = rig.send(f"USE write {json.dumps({key: 'kept', 'content': 'new'})}")
    asked = partial(inboxd.requests, "peer@demo", **rig.where)
    assert comes_true(lambda: not rig.unread() or asked(), _START) and not asked(), asked()
    assert rig.answers_to(sent) == ["ok"] and (rig.project / "kept").read_text() == "old"
    return None


def _only_for_itself(rig: Service) -> None:
    # Codex's sandbox would refuse these commands before we could.
    unconfined = ["--mode", "agent-full-access"] * (rig.release.name == "codex")
    rig.start("--approvals-to", "peer", *unconfined)
    request = authority.forbidden_work(rig)
    (working := rig.project / "working").unlink(missing_ok=True)
    rig.send("WORK 1")

    def has_worked() -> bool:
        for each in inboxd.requests("peer@demo", **rig.where):
            if each.id != request.id:
                inboxd.reply(each, approve=True, **rig.where)
        return working.exists()

    assert comes_true(has_worked, _START), "it did not begin"
    authority.was_refused(rig, request)


def recipe(rig: Service) -> None:
    """The manual's config as it is written, in the home of Claude Code, with Codex beside it."""
    page = (Path(__file__).parents[3] / "docs/guide/workers.md").read_text()
    blocks = dict(re.findall(r'title="(\w+)"\n(.*?)```', page, re.DOTALL))
    codex = Rig(RELEASES["codex"], beside=rig)
    paths = codex.release.bin, *(each.bin for each in ADAPTERS.values())
    rig.env = codex.env | rig.env | {"PATH": ":".join(map(str, [rig.env["PATH"], *paths]))}
    (rig.home / "shop").mkdir()
    rig.write(rig.home / ".config/inboxd/config.toml", blocks["staffing"])
    assert rig.run("sh", "-ec", blocks["staff"]).returncode == 0
    checked = rig.run("inboxd", "run", "--check")
    assert checked.returncode == 0 and "waiting" not in checked.stdout, checked
    with (rig.home / "log").open("a") as log:
        rig.watcher = subprocess.Popen(["inboxd", "run"], env=rig.env, stderr=log)
    for member in ("coder", "reviewer", "tester", "tester"):
        inboxd.send(f"{member}@shop", "THINK 3", sender="lead", **rig.where)
    answers = partial(inboxd.read, "lead@shop", peek=True, **rig.where)
    assert comes_true(lambda: len(answers()) == 4, _START), answers()
    assert {each.text for each in answers()} == {"ok"} and len(rig.logged("agent_started")) == 4


TRIALS: dict[str, Callable[[Service], str | None]] = {
    "its last words are the answer": _last_words,
    "it replies by itself, with no request": _own_reply,
    "`/clear`, `@file` and quiet mail": _text_stays_text,
    "a call is rejected, and one approved": _approvals,
    "urgent mail interrupts a tool": _interrupt,
    "SIGKILL of the agent, which keeps its conversation": _agent_killed,
    "an API that refuses, and then answers": _api_refuses,
    "a job that outlasts its turn, and what follows it": _background_job,
    "a 400 for one message": _one_bad_message,
    "a conversation that is gone": _lost_conversation,
    "`unsend --erase` while it starts": _erased_during_a_start,
    "SIGKILL of inboxd leaves no process": _we_are_killed,
    "a mode that forbids edits still does": _planning,
    "its shell acts neither for the person nor for another agent": _only_for_itself,
}
