"""seat.js, the JavaScript that every agent's plugin shares, in Node and against a real host."""

import json
import shutil
from pathlib import Path

import pytest

import inboxd
from inboxd.agents.clients import base
from lab.sandbox import wait_for, whole_lines
from support import need
from support.launched import Launched

_HEAD = """
import * as core from "./seat.mjs"
const say = (value) => console.log(JSON.stringify(value))
setTimeout(() => {}, 99000) // a seat does not keep its agent alive
"""


@pytest.fixture
def node(box):
    need("node")
    shutil.copy(Path(base.__file__).with_name("plugins") / "seat.js", box.home / "seat.mjs")

    def run(source):
        (path := box.home / "plugin.mjs").write_text(_HEAD + source)
        return box.spawn("node", path)

    return run


def said(process, count):
    wait_for(lambda: len(whole_lines(process.stdout)) >= count or process.popen.poll() is not None)
    assert process.stderr.read_text() == ""
    return process.events()


@pytest.fixture
def seat(box, demo, node):
    agent = Launched(box, "opencode", "--approvals-to", "lead")
    place = json.dumps([str(agent.folder), agent.pid])
    return lambda handlers, source="": node(
        f"const seat = new core.Seat(...{place}, {{ {handlers} }})\n"
        f"await core.until(() => seat.isJoined, 40000)\n{source}"
    )


def test_a_wake_brings_mail_which_is_read_only_after_its_proof(box, seat):
    plugin = seat(
        """async onWake(prompt) {
          const { text } = await seat.ask("Prompt", { prompt })
          say(text)
          const fs = await import("node:fs")
          await core.until(() => fs.existsSync("prove"), 40000)
          await seat.ask("Proof", { text })
        }"""
    )
    inboxd.send("worker@demo", "日本語 " * 500, sender="lead")
    assert ("日本語 " * 500 in said(plugin, 1)[0], box.flags()) == (True, [False])
    (box.home / "prove").touch()
    wait_for(lambda: box.flags() == [True])


def test_mail_that_is_turned_down_waits_for_the_next_call(seat):
    plugin = seat(
        """async onWake(prompt) {
          await seat.ask("Prompt", { prompt }, () => false)
          say((await seat.ask("Prompt", { prompt })).text)
        }"""
    )
    inboxd.send("worker@demo", "not lost", sender="lead")
    assert "not lost" in said(plugin, 1)[0]


def test_a_dialog_gets_its_verdict_or_is_withdrawn_when_it_closes(box, seat):
    plugin = seat(
        "",
        """await new Promise((go) => seat.openDialog("a", { tool_name: "first" }, go)).then(say)
        const close = seat.openDialog("b", { tool_name: "second" }, say)
        const fs = await import("node:fs")
        await core.until(() => fs.existsSync("close"), 40000)
        await close()""",
    )
    inboxd.reply(wait_for(inboxd.requests)[0], approve=True)
    wait_for(lambda: any("second" in each.text for each in inboxd.requests()))
    (box.home / "close").touch()
    wait_for(lambda: not inboxd.requests())
    assert said(plugin, 1) == [{"behavior": "allow"}]


def test_with_no_host_a_call_returns_nothing_and_the_start_is_left_in_a_file(box, node):
    plugin = node(
        """const seat = new core.Seat("sessions", 7, { start: () => ({ session_id: "s" }) })
        say((await seat.ask("Prompt")) ?? "nothing")"""
    )
    assert said(plugin, 1) == ["nothing"]
    assert b'"SessionStart","session_id":"s"' in (box.home / "sessions/7.start").read_bytes()


def test_proof_is_an_answer_to_a_request_that_had_the_text(node):
    plugin = node(
        """const unproved = new core.Unproved()
        unproved.add("mail\\nEnd a.\\n")
        unproved.onRequest([{ content: "something else" }])
        say(unproved.takeProved(Infinity))
        unproved.onRequest([{ content: "mail\\nEnd a." }])
        unproved.add("later\\nEnd b.")
        say(unproved.takeProved(0))
        say(unproved.takeProved(Infinity))
        say(unproved.takeProved(Infinity))
        say(["/shop", "/shop/api", "/shop-2"].map((each) => core.isInside(each, ["/shop"])))"""
    )
    assert said(plugin, 5) == ["", "", "mail\nEnd a.\n", "", [True, True, False]]
