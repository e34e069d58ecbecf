"""Sending requests, listing the open ones, and closing them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from cc_team._serialization import parse_message_body

import inboxd
from lab.sandbox import INBOXD, wait_for
from support import claude_team, entry, peek, recorded_team, send, texts

BASH = {"toolName": "Bash", "toolInput": {"command": "rm -r build\nmake"}}
TYPES = ["permission_request", "plan_approval_request", "shutdown_request"]


@pytest.fixture(params=["agent-cli", "claude-code"])
def team(request, box):
    if request.param == "agent-cli":
        return inboxd.create_team("demo", "lead", ["worker", "other"]).name
    return claude_team(box, "demo", ["lead", "worker", "other"])


def request(type_="plan_approval_request", text="the plan", to="lead@demo", **keys):
    return inboxd.send(to, text, sender="worker", type=type_, **keys)[0]


def states():
    return [each.state for each in inboxd.requests(all=True)]


def test_agent_clis_dialect(demo):
    sent = request("permission_request", "clean", payload={"tool_name": "Bash", "input": "ls"})
    assert sent.payload == {
        "protocol": "permission_request",
        "requestId": sent.extra["msg_id"],
        "payload": {"toolName": "Bash", "toolInput": "ls", "reason": "clean"},
    }


@pytest.mark.parametrize("type_", [*TYPES, "task_assignment"])
def test_cc_team_understands_what_we_write_in_claude_codes_dialect(box, type_):
    claude_team(box, "demo", ["lead"])
    kind, parsed = parse_message_body(request(type_, "the words").text)
    assert (kind, "the words" in vars(parsed).values()) == (type_, True)


def test_our_permission_request_has_the_keys_of_claude_codes_own(box):
    team, theirs = recorded_team(box, "claude-code-2.1.358")
    ours = request("permission_request", to=f"team-lead@{team}", payload=BASH)
    assert ours.payload.keys() == json.loads(theirs["text"]).keys()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["x", "--payload", "{}"], "a type for a protocol message"),
        (["--type", "t", "--payload", "[1]"], "JSON object"),
        (["--type", "t", "--payload", "{oops"], "not JSON"),
        (["--type", "permision_request"], "did you mean 'permission_request'"),
        (["--type", "a b"], "not a protocol type"),
        (["--type", "permission_response"], "use `reply`"),
        (["x", "--type", "shutdown_request", "--payload", '{"reason": "y"}'], "give only one"),
    ],
)
def test_a_bad_request_is_refused(box, demo, options, cause):
    assert cause in box.run("send", "lead@demo", *options, "--as", "worker", code=2).stderr
    assert inboxd.log() == []


@pytest.mark.parametrize("type_", TYPES)
@pytest.mark.parametrize(("verdict", "code"), [("--approve", 0), ("--reject", 1)])
def test_ask_exits_with_the_verdict(box, team, type_, verdict, code):
    asker = box.spawn(INBOXD, "ask", "lead@demo", "may I", "--type", type_, "--as", "worker")
    (asked,) = wait_for(inboxd.requests)
    inboxd.reply(asked, "words are no verdict")
    box.run("reply", asked.id, *["not now"] * code, verdict)
    assert asker.popen.wait(60) == code
    assert asker.stdout.read_text() == ("approved\n", "rejected: not now\n")[code]
    assert (states(), box.flags()) == ([("approved", "rejected")[code]], [False, True])


def test_requests_shows_the_whole_command_and_how_to_answer(box, team):
    asked = request("permission_request", "to clean", payload=BASH)
    plan = request(text="step\n" * 300 + "LAST\x1b[2J")
    shown = box.run("requests").stdout
    assert "  command:\n  │ rm -r build\n  │ make\n" in shown
    assert (shown.count("│ step\n"), r"│ LAST\x1b[2J" in shown) == (300, True)
    assert f"inboxd reply {asked.id} --approve" in shown
    assert [(e["id"], e["state"], e["answerable"]) for e in box.json("requests", "lead@demo")] == [
        (each.id, "open", True) for each in (asked, plan)
    ]
    assert box.json("requests", "other@demo") == []


def test_an_answer_closes_a_request_and_why_tells_of_it(box, team):
    asked = request()
    assert "stays open" in box.run("reply", asked.id, "which plan?").stderr
    story = inboxd.why(asked)
    assert ("no verdict" in story.explanation, story.command) == (True, "inboxd requests lead@demo")
    verdict = inboxd.reply(asked, approve=True)
    assert (inboxd.requests(), states()) == ([], ["approved"])
    assert f"lead approved it in {verdict.id}" in box.run("why", asked.id).stdout
    assert box.json("why", asked.id)[0]["answer"]["id"] == verdict.id


def test_the_same_verdict_sends_nothing_and_the_opposite_needs_force(box, team):
    asked = request()
    first = box.run("reply", asked.id, "--approve").stdout
    box.put([], "worker")  # the asker has taken it
    assert box.run("reply", asked.id, "--approve").stdout == first
    assert "already approved" in box.run("reply", asked.id, "--reject", code=1).stderr
    assert box.entries() == []
    box.run("reply", asked.id, "--reject", "--force")
    assert (states(), len(box.entries())) == (["rejected"], 1)


def test_of_those_who_answer_at_once_one_is_sent(box, team):
    asked = request()
    with ThreadPoolExecutor() as pool:
        sent = set(pool.map(lambda _: inboxd.reply(asked, approve=True).id, range(6)))
    assert len(sent) == len(box.entries()) == 1


@pytest.mark.parametrize("seen_first", ["request", "verdict"])
def test_another_programs_verdict_closes_a_request(box, seen_first):
    team, asked = recorded_team(box, "claude-code-2.1.358")
    request_id = json.loads(asked["text"])["request_id"]
    body = {"type": "permission_response", "request_id": request_id, "subtype": "success"}
    verdict = entry(json.dumps(body), "team-lead", timestamp=asked["timestamp"])
    steps = [([asked], "team-lead"), ([verdict], "alice")]
    for entries, member in steps if seen_first == "request" else steps[::-1]:
        box.put(entries, member, team)
        if seen_first == "request" and member == "team-lead":
            assert [(e.answerable, "terminal" in e.obstacle) for e in inboxd.requests()] == [
                (False, True)
            ]
        inboxd.status()
    assert states() == ["approved"]
    assert [e.type for e in inboxd.log(thread=peek(f"alice@{team}")[0])] == [
        "permission_request",
        "permission_response",
    ]


def test_ask_takes_another_programs_verdict(box, demo):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(inboxd.ask, "lead@demo", sender="worker", type="shutdown_request")
        request_id = wait_for(inboxd.requests)[0].payload["requestId"]
        body = {"protocol": "shutdown_rejected", "requestId": request_id}
        box.put([entry("chatter", "lead"), entry(json.dumps(body), "lead")])
        assert answer.result().approved is False


def test_each_copy_of_a_broadcast_request_has_its_own_state(demo):
    copies = inboxd.send("*@demo", "done", sender="lead", type="shutdown_request")
    inboxd.reply(copies[0], approve=True)
    assert [each.id for each in inboxd.requests()] == [copies[1].id]


def test_an_ask_is_a_request_until_it_is_answered(box, demo):
    box.run("ask", "worker@demo", "well?", "--as", "lead", "--timeout", 0, code=4)
    send("not a request")
    (asked,) = inboxd.requests()
    assert f'inboxd reply {asked.id} "ANSWER"' in box.run("requests").stdout
    inboxd.reply(asked, "late")
    assert (states(), texts(peek("lead@demo"))) == (["answered"], ["late"])


def test_a_request_in_a_team_that_has_gone_is_not_open(box, demo):
    request()
    inboxd.status()
    shutil.rmtree(box.root / "demo")
    assert (inboxd.requests(), [e.answerable for e in inboxd.requests(all=True)]) == ([], [False])
