"""Members' states and steered mail, across the bridge."""

import json
import sys
from contextlib import suppress

import pytest

import inboxd
from inboxd.mailbox import speakers
from inboxd.values.address import Inbox
from lab.sandbox import wait_for
from support import texts
from support.bridged import arrived, is_consumed, on_server, post

HASTY = """
from inboxd.bridge import presence
from inboxd.cli.main import main
presence.ANNOUNCE_EVERY = 1.0
main()
"""


def worker(machine):
    return next(each for each in inboxd.status(**machine.where).inboxes if each.member == "worker")


def becomes(machine, state, reason=None):
    wait_for(lambda: ((row := worker(machine)).state, row.reason) == (state, reason), every=0.2)
    return worker(machine)


def test_a_remote_member_shows_the_state_that_it_has_at_home(pair, laptop, hub):
    event = post(laptop)
    arrived(hub, 1)
    wait_for(lambda: laptop.entries("worker")[0]["read"])
    assert becomes(laptop, "unattended").last_active is None
    with inboxd.Reporter("agent", **hub.where) as reporter:
        reporter.describe(
            "worker@demo", reason="dialog", agent="codex", folder="/shop", branch="fix"
        )
        row = becomes(laptop, "blocked", "dialog")
        assert (row.host, row.agent, row.folder, row.branch) == ("hub", "codex", "/shop", "fix")
        assert "is blocked (dialog)" in inboxd.why(event, **laptop.where).explanation
        assert [each.kind for each in inboxd.doctor(**laptop.where)] == ["blocked"]
    assert becomes(laptop, "unattended").agent is None


def test_an_agent_speaks_for_no_person_or_agent_of_another_machine(pair, laptop, hub):
    there = Inbox(str(laptop.root), "demo", "lead")
    speakers.mark_person(there)
    with inboxd.Reporter("agent", **hub.where) as reporter:
        reporter.describe("worker@demo", agent="codex")
        wait_for(lambda: speakers.is_person(there._replace(root=str(hub.root))))
        wait_for(lambda: worker(laptop).agent)
    inside = {"CODEX_THREAD_ID": "1"}
    for machine, name in ((hub, "lead"), (laptop, "worker")):
        machine.run("send", "*@demo", "hello", "--as", name, env=inside, code=1)


def test_a_member_is_away_as_soon_as_either_bridge_stops(pair, server, laptop, hub):
    hub.process.stop()
    assert "hub, has stopped" in becomes(laptop, "blocked", "away").detail
    hub.bridge(server.url, "worker@demo")
    becomes(laptop, "unattended")
    laptop.process.kill()
    assert "bridge is not running" in becomes(laptop, "blocked", "away").detail
    inboxd.drop(name="bridge", **laptop.where)
    assert (worker(laptop).state, inboxd.doctor(**laptop.where)) == ("unattended", [])


def test_a_member_of_a_dead_machine_is_away(server, laptop, hub):
    inboxd.create_team("demo", "lead", **laptop.where)
    for machine, member in ((laptop, "lead@demo"), (hub, "worker@demo")):
        arguments = "bridge", member, "--url", server.url, "--host", machine.name
        machine.process = machine.spawn(sys.executable, "-c", HASTY, *arguments)
    wait_for(lambda: is_consumed(laptop, "worker@demo"))
    becomes(laptop, "unattended")
    hub.process.kill()
    event = post(laptop)
    row = becomes(laptop, "blocked", "away")
    assert (row.last_active, row.detail) == (None, "its machine, hub, has not been heard from")
    assert "is blocked (away)" in inboxd.why(event, **laptop.where).explanation
    assert "is blocked (away)" in inboxd.doctor(**laptop.where)[0].problem


def test_what_another_machine_says_of_members_may_be_anything(pair, server, laptop, hub):
    hub.process.kill()

    def announce(presence):
        async def work(jetstream):
            bucket = await jetstream.key_value("inboxd-hosts")
            keys = json.loads((await bucket.get("hub")).value) | {"presence": presence}
            await bucket.put("hub", json.dumps(keys).encode())

        on_server(server, work)

    for odd, state in (
        ([1], "idle"),
        ({"worker@demo": 7}, "unattended"),
        ({"worker@demo": {"reason": "new", "agent": []}}, "idle"),
    ):
        announce({"worker@demo": {"state": "busy", "agent": "a\x1b[2Jb"}})
        assert "\x1b" not in becomes(laptop, "busy").agent
        announce(odd)
        becomes(laptop, state)


def test_steered_mail_stays_steered(pair, laptop, hub):
    post(laptop, "in an hour", after="1h")
    post(laptop, "stale", expires=3)
    post(laptop, "soon", after=1, priority="quiet")
    post(laptop, "STOP", priority="urgent")
    arrived(hub, 3)
    wait_for(lambda: worker(hub).unread == 2)
    mail = inboxd.read("worker@demo", **hub.where)
    assert [(each.text, each.priority) for each in mail] == [("STOP", "urgent"), ("soon", "quiet")]


def test_an_ask_ends_when_its_question_has_expired_on_the_other_machine(pair, laptop):
    with pytest.raises(inboxd.TimedOutError, match="the question has expired"):
        inboxd.ask("worker@demo", "?", sender="lead", expires=2, timeout=None, **laptop.where)


def test_mail_can_be_unsent_until_the_server_has_it(pair, server, laptop, hub):
    server.process.stop()
    assert "server" in becomes(laptop, "blocked", "away").detail
    event = post(laptop, "oops")
    wait_for(lambda: "It is held" in inboxd.why(event, **laptop.where).deliveries[0].explanation)

    def is_unsent():
        """The bridge has it for a moment at each try."""
        with suppress(inboxd.TooLateError):
            return inboxd.unsend(event, **laptop.where)

    wait_for(is_unsent)
    server.start()
    post(laptop, "next")
    assert texts(arrived(hub, 1)) == ["next"]


def test_erasing_reaches_the_bridges_copy_and_names_the_server(pair, server, laptop, hub):
    hub.process.stop()
    event, _ = post(laptop, "hunter2"), post(laptop, "harmless")
    wait_for(lambda: all(each["read"] for each in laptop.entries("worker")))
    with pytest.raises(inboxd.TooLateError, match="had by bridge") as raised:
        inboxd.unsend(event, erase=True, **laptop.where)
    assert raised.value.results[0].copies == ("the server, and the machine of worker@demo",)
    stored = b"".join(path.read_bytes() for path in laptop.home.rglob("*") if path.is_file())
    assert (b"hunter2" in stored, b"harmless" in stored) == (False, True)
