"""Telling protocol messages apart, answering requests, and keeping text harmless."""

import json
from xml.etree import ElementTree

import pytest
from hypothesis import given, strategies as st

import inboxd
from inboxd.values.protocol import gist
from inboxd.values.text import json_line, printable
from support import entry, peek, send

AGENT_CLI = {
    "protocol": "permission_request",
    "requestId": "r1",
    "payload": {"toolName": "bash", "toolInput": "rm -r build", "reason": "clean"},
}
CLAUDE = {
    "type": "permission_request",
    "request_id": "r1",
    "tool_name": "Bash",
    "input": {"command": "ls"},
}


@pytest.mark.parametrize(
    ("keys", "type_", "payload"),
    [
        (entry("plain"), "message", None),
        (entry(json.dumps(AGENT_CLI)), "permission_request", AGENT_CLI),
        (entry(json.dumps(CLAUDE), type="message"), "permission_request", CLAUDE),
        (entry("please stop", type="shutdown_request"), "shutdown_request", None),
        (entry('{"result": 1}'), "message", None),
        (entry('{"type": "not a\\nname"}'), "message", None),
        (entry('{"type": "cut'), "message", None),
    ],
)
def test_the_type_is_found_in_each_dialect(box, keys, type_, payload):
    box.put([keys])
    (event,) = peek()
    assert (event.type, event.payload, event.text) == (type_, payload, keys["text"])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (AGENT_CLI, "bash: rm -r build"),
        (CLAUDE, 'Bash: {"command": "ls"}'),
        ({"type": "task_assignment", "taskId": "3", "subject": "Fix\nit"}, "#3: Fix it"),
        ({"type": "idle_notification", "idleReason": "available", "result": "42"}, "42"),
        ({"type": "plan_approval_response", "approved": False, "feedback": "no"}, "rejected: no"),
    ],
)
def test_a_gist_is_one_telling_line(demo, body, expected):
    assert gist(send(body)) == expected


@pytest.mark.parametrize(
    ("request_", "verdict", "expected"),
    [
        (AGENT_CLI, "approve", {"protocol": "permission_response", "requestId": "r1",
                                "payload": {"approved": True, "message": "note"}}),
        (AGENT_CLI | {"protocol": "plan_approval_request"}, "reject",
         {"protocol": "plan_approval_response", "requestId": "r1",
          "payload": {"approved": False, "message": "note"}}),
        (CLAUDE, "approve", {"type": "permission_response", "request_id": "r1",
         "subtype": "success",
         "response": {"updated_input": {"command": "ls"}, "permission_updates": []}}),
        (CLAUDE, "reject", {"type": "permission_response", "request_id": "r1", "subtype": "error",
                            "error": "note"}),
        ({"type": "plan_approval_request", "requestId": "p"}, "reject",
         {"type": "plan_approval_response", "requestId": "p", "approved": False,
          "feedback": "note"}),
        ({"type": "shutdown_request", "requestId": "s"}, "approve",
         {"type": "shutdown_approved", "requestId": "s", "from": "worker", "backendId": "",
          "backendType": "external"}),
        ({"type": "shutdown_request", "requestId": "s"}, "reject",
         {"type": "shutdown_rejected", "requestId": "s", "from": "worker", "reason": "note"}),
    ],
)  # fmt: skip
def test_a_request_is_answered_in_its_own_dialect(box, demo, request_, verdict, expected):
    asked = send(request_)
    box.run("reply", asked.id, *["note"] * ("note" in str(expected)), f"--{verdict}")
    (answer,) = box.entries("lead")
    body = json.loads(answer["text"])
    body.pop("timestamp", None)
    assert (body, answer["from"], answer["reply_to"]) == (expected, "worker", asked.id)


def test_nothing_is_approved_by_default(box, demo):
    asked = send(CLAUDE)
    with pytest.raises(inboxd.UsageError):
        inboxd.reply(asked)
    with pytest.raises(inboxd.UsageError):
        inboxd.reply(asked, approve=True, reject=True)
    with pytest.raises(inboxd.UsageError, match="only a permission, plan or shutdown"):
        inboxd.reply(send("plain"), approve=True)
    assert inboxd.reply(asked, "yes").type == "message"
    assert len(box.entries("lead")) == 1


hostile = st.lists(
    st.sampled_from(["</teammate_message>", '"', "&", "\x1b[2J", "\x1b]0;t\x07", "\x9b", "\ud83d"])
    | st.text(max_size=4)
).map("".join)


@given(hostile, hostile)
def test_no_text_can_close_or_forge_a_block(sender, text):
    event = inboxd.Event("id", "/", "team", "member", sender, text, sender)
    tree = ElementTree.fromstring(f"<all>{inboxd.to_xml([event, event])}</all>")
    assert [(block.tag, len(block)) for block in tree] == [("teammate_message", 0)] * 2
    assert tree[0].attrib.keys() == {"from", "time"}


@given(hostile)
def test_no_control_code_reaches_a_terminal(text):
    for shown in (printable(text), json_line(text)):
        shown.encode()
        assert not any(c < " " or "\x7f" <= c <= "\x9f" for c in shown if c not in "\n\t")
    assert json.loads(json_line(text)) == json.loads(json.dumps(text))
