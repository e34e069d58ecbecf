"""The story of a team whose person is away: Codex behind the hub, and a phone on the laptop."""

import os
import signal

import inboxd
from lab.agents.model import script
from lab.agents.rig import Rig, comes_true
from lab.agents.trials import Trial
from lab.agents.wire import Answer, Call
from lab.machines import Machine
from lab.phones import NtfyServer
from lab.sandbox import INBOXD, Process, Sandbox

_COMMIT = "git -c user.name=Ada -c user.email=ada@example.invalid commit --allow-empty -m"


def from_the_phone(rig: Rig) -> str:
    box = Sandbox(rig.home)
    laptop, app = Machine(box, "laptop"), NtfyServer(box).start()
    rig.open(*rig.launch_line("--approvals-to", "peer"))
    starts = {
        "hub": (box, "hub_ready", "hub", "4222"),
        "far bridge": (box, "bridge_ready", "bridge", "*@demo", "--host", "box"),
        "near bridge": (laptop, "bridge_ready", "bridge", "peer@demo", "--host", "laptop"),
        "phone": (laptop, "phone_ready", "phone", "--as", "peer@demo", "--delay", "0"),
    }

    def start(name: str) -> Process:
        home, event, *line = starts[name]
        (process := home.spawn(INBOXD, *line)).logged(event)
        return process

    running = {"hub": start("hub")}
    laptop.run("bridge", "--join", "-", input=box.run("hub", "--invite").stdout)
    running |= {name: start(name) for name in ("far bridge", "near bridge")}
    running["phone"] = app.pair(laptop, "--as", "peer@demo", "--delay", "0")
    assert comes_true(lambda: "codex" in laptop.run("status").stdout, 20), "it is not seen"

    def kill(*names: str) -> None:
        for name in names:
            running[name].kill()
            running[name] = start(name)

    def hand_out(name: str) -> dict[str, object]:
        """Returns the alert in which Codex asks to commit."""
        terms = {"cmd": f"{_COMMIT} {name}", "sandbox_permissions": "require_escalated"}
        model, commit = rig.model, Call("exec_command", terms | {"justification": "To commit"})
        model.prepared[f"commit-the-{name}"] = Answer([script(commit)])
        app.type(f"codex: commit-the-{name}")
        asked = app.alert(f"-m {name}", 60)
        task = next(each for each in inboxd.tasks(**rig.where) if each.is_task)
        reply = model.mail_tool("reply", {"id": task.id, "text": f"committed-the-{name}"})
        model.prepared[f"] {name}"] = Answer([script(reply)])  # as git prints it
        return asked

    for name, before_the_tap, after_it in (
        ("first", (), ()),
        ("second", ("hub", "phone"), ("far bridge", "near bridge")),
        ("third", ("far bridge", "near bridge"), ("phone", "hub")),
    ):
        asked = hand_out(name)
        kill(*before_the_tap)
        app.tap(asked, "Approve")
        kill(*after_it)
        app.alert(f"committed-the-{name}", 90)
        rig.settle()

    # A new MCP server withdraws the request of the one before, and asks again.
    first = hand_out("fourth")
    os.kill(rig.launcher(), signal.SIGKILL)
    assert comes_true(lambda: app.shown("-m fourth") not in ([], [first]), 60), "it asks no more"
    assert comes_true(lambda: first not in app.shown(), 20), "a dead request stayed on the phone"
    app.tap(app.alert("-m fourth"), "Approve")
    app.alert("committed-the-fourth", 90)
    assert "has stalled" not in str(app.history()), "its agent was taken to have ended"
    assert comes_true(lambda: not app.shown("asks for"), 20), "a request stayed on the phone"
    commits = rig.run("git", "log", "--reverse", "--format=%s").stdout.split()
    assert commits == ["first", "second", "third", "fourth"]
    return "ok"


STORIES: dict[str, tuple[tuple[str, ...], Trial]] = {
    "Codex behind the hub asks to commit, and the laptop's phone approves, through kills": (
        ("codex",), from_the_phone,
    )
}  # fmt: skip
