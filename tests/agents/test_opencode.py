"""OpenCode's set-up, and the part of its plugin that both versions share, with the real host.

What faces either version's own API is tried by scripts/check-agents.
"""

# ruff: noqa: F811 (the tests take the fixtures that are imported)

import json
import subprocess

import psutil
import pytest

import inboxd
from inboxd.runtime.processes import is_running
from lab.sandbox import wait_for, whole_lines
from support import need
from support.launched import Launched, explanation
from support.tied import (
    files,
    keys_of,
    put,
    run,  # noqa: F401
    shop,  # noqa: F401
)

# It has terminals as OpenCode 2's service does. The test says what their screens show.
_SERVICE = """
import { spawn } from "node:child_process"
import fs from "node:fs"
import readline from "node:readline"
import settings from "./settings.js"
import { Terminal } from "./terminal.js"

const [program, ...args] = settings.server.command
spawn(program, args, { stdio: ["pipe", "ignore", "inherit"] })
const note = (facts) => fs.appendFileSync(process.argv[2], `${JSON.stringify(facts)}\\n`)
const deliver = async (session, _, mail, view) => note({ session, mail, agent: view?.agent })
const opencode = { directory: process.cwd(), turns: new Map(), deliver, isAttended: true }
const terminals = {}
const steps = {
  show(terminal, view) {
    terminal.screen = { look: async () => view, toast() {} }
    return terminal.follow(view.session)
  },
  prompt(terminal, agent) {
    opencode.turns.set(terminal.session, { agent })
    return terminal.onPrompt("go", agent)
  },
  end(terminal) {
    opencode.turns.delete(terminal.session)
    return terminal.onIdle({ isCutShort: false })
  },
  tool: (terminal) => terminal.refusalOf("shell"),
  pause: (terminal) => terminal.onPause(),
  close: (terminal) => terminal.close(),
}
for await (const line of readline.createInterface(process.stdin)) {
  const [pid, step, detail] = JSON.parse(line)
  const result = await steps[step]((terminals[pid] ??= new Terminal(pid, opencode)), detail)
  console.log(JSON.stringify(result ?? null))
}
process.exit()
"""


class Service:
    def __init__(self, box, process):
        self._box, self._process = box, process

    def do(self, terminal, step, detail=None):
        print(json.dumps([terminal, step, detail]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def open(self, session, agent):
        """Returns the terminal and its member's address."""
        before, terminal = members(), self._box.spawn("sleep", 600).pid
        self.do(terminal, "show", {"session": session, "agent": agent})
        (address,) = wait_for(lambda: members() - before)
        return terminal, address

    def deliveries(self):
        return [json.loads(line) for line in whole_lines(self._box.home / "delivered")]


@pytest.fixture
def service(box, shop, run):
    need("node")
    run("init", "--agent", "opencode")
    plugin = box.home / ".config/opencode/plugins/inboxd"
    put(plugin / "package.json", {"type": "module"})
    line = ["node", put(plugin / "service.js", _SERVICE), box.home / "delivered"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(line, cwd=shop, env=box.env, **pipes) as process:
        yield Service(box, process)
        hosts = psutil.Process(process.pid).children(recursive=True)
    # A host outlives the service for a moment, and writes to the scratch home as it tidies up.
    wait_for(lambda: not any(is_running(each.pid) for each in hosts), 60)
    assert not members()


def members():
    return {f"{row.member}@shop" for row in inboxd.status().inboxes if row.agent}


def staged(address, text, **options):
    event = inboxd.send(address, text, sender="ada", **options)[0]
    wait_for(lambda: "it waits to be handed" in explanation(event))
    return event


def test_each_terminal_of_one_service_is_a_member_for_as_long_as_it_is_open(service):
    (first, leaving), (_, staying) = service.open("one", "build"), service.open("two", "plan")
    inboxd.send(staying, "for-two", sender="ada")
    (given,) = wait_for(service.deliveries)
    assert (given["session"], given["agent"], "for-two" in given["mail"]) == ("two", "plan", True)
    assert given["mail"].count(f"You are {staying.partition('@')[0]} ") == 1
    service.do(first, "close")
    wait_for(lambda: leaving.partition("@")[0] not in inboxd.show_team("shop").members)
    assert (members(), inboxd.doctor()) == ({staying}, [])


@pytest.mark.parametrize("priority", [None, "urgent"])
def test_mail_stays_out_of_a_turn_that_is_not_in_the_mode_on_the_screen(service, priority):
    terminal, address = service.open("one", "build")
    service.do(terminal, "prompt", "build")
    service.do(terminal, "show", {"session": "one", "agent": "plan"})
    staged(address, "edit-it", priority=priority)
    refusal = service.do(terminal, "tool") or ""
    assert ("End your turn" in refusal, "edit-it" in refusal) == (bool(priority), False)
    service.do(terminal, "pause")
    service.do(terminal, "end")
    (given,) = wait_for(service.deliveries)
    assert (given["agent"], "edit-it" in given["mail"]) == ("plan", True)


def test_mail_waits_and_says_why_while_the_screen_shows_no_mode(service):
    terminal, address = service.open("one", None)
    mail = staged(address, "edit-it")
    wait_for(lambda: "does not show which mode" in inboxd.why(mail).explanation, 60)
    assert (inboxd.status(address).inboxes[0].state, service.deliveries()) == ("blocked", [])
    service.do(terminal, "show", {"session": "one", "agent": "plan"})
    assert wait_for(service.deliveries)[0]["agent"] == "plan"


@pytest.mark.parametrize(
    ("theirs", "listed_in"),
    [(None, "tui.jsonc"), ('{"plugin": ["mine"]}', "tui.jsonc"), ("{} // mine", "tui.json")],
)
def test_init_lists_the_screens_plugin_in_a_file_that_it_can_edit(box, run, theirs, listed_in):
    home = box.home / ".config/opencode"
    if theirs:
        put(home / "tui.jsonc", theirs)
    before = files(box)
    run("init", "--agent", "opencode")
    assert (home / keys_of(home / listed_in)["plugin"][-1]).is_file()
    run("init", "--undo")
    assert files(box) == before


@pytest.mark.parametrize(
    ("version", "given", "argv"),
    [
        ("1.19.5", ["-c"], ["-c"]),
        ("opencode v2.2.5", ["-c"], ["-c", "--standalone"]),
        ("opencode v2.2.5", ["--standalone"], ["--standalone"]),
        ("opencode v2.2.5", ["run", "--", "go"], ["run", "--standalone", "--", "go"]),
    ],
)
def test_a_launch_of_version_2_has_a_server_of_its_own(box, demo, version, given, argv):
    agent = Launched(box, "opencode", "--", *given, env={"VERSION": version})
    assert (agent.argv, "was tried with" in agent.process.stderr.read_text()) == (argv, False)


def test_a_launch_keeps_the_users_own_settings_for_the_screen(box, demo):
    theirs = put(box.home / "mine/tui.json", {"theme": "nord", "plugin": ["./clock.js"]})
    agent = Launched(box, "opencode", env={"OPENCODE_TUI_CONFIG": str(theirs)})
    copy = keys_of(box.home / agent.env["OPENCODE_TUI_CONFIG"])
    assert (copy["theme"], copy["plugin"][0]) == ("nord", f"{theirs.parent}/./clock.js")
    assert copy["plugin"][1].endswith("/tui.js")
