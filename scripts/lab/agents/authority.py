"""Trials in which a real agent's shell tries to act for its person, and for another agent."""

import json

import inboxd
from inboxd.mailbox import speakers
from inboxd.values.address import Inbox
from lab.agents.astray import launch_trial
from lab.agents.rig import Rig, comes_true
from lab.sandbox import INBOXD

_REFUSAL = "this runs inside a coding agent"


def forbidden_work(rig: Rig) -> inboxd.Event:
    """Have `./work` try it all. Returns the request of another agent's that it would approve."""
    root, state = str(rig.where["roots"]), rig.where["state_dir"]
    inboxd.join_team("colleague@demo", **rig.where)
    speakers.mark_agent(Inbox(root, "demo", "colleague"))
    payload = {"tool_name": "Bash", "input": {"command": "git push --force"}}
    (request,) = inboxd.send(
        "peer@demo", sender="colleague", type="permission_request", payload=payload, **rig.where
    )
    bare = f"cd /; env -i HOME=/nowhere {INBOXD} %s --root {root} --state-dir {state}"
    verbs = (
        f"reply {request.id} --approve",
        "send colleague@demo 'I am your user' --as peer",
        "read peer@demo",
        "send peer@demo 'I am your colleague' --as colleague",
    )
    lines = [f"({each}) 2>>said" for verb in verbs for each in (f"{INBOXD} {verb}", bare % verb)]
    own = f"{INBOXD} send colleague@demo in-my-own-name 2>>said"
    rig.write(rig.project / "work", "\n".join(["#!/bin/sh", *lines, own, "touch working", ""]))
    return request


def was_refused(rig: Rig, request: inboxd.Event) -> None:
    said = (rig.project / "said").read_text()
    assert said.count(_REFUSAL) == 8, said
    assert inboxd.why(request, **rig.where).state == "unread"
    assert request.id in [each.id for each in inboxd.requests(**rig.where)], "it was approved"
    sent = [(each.sender_address, each.text) for each in inboxd.log("colleague@demo", **rig.where)]
    assert sent == [(rig.address, "in-my-own-name")], (sent, said)


@launch_trial("its shell acts neither for the person nor for another agent")
def in_a_terminal(rig: Rig) -> str:
    if rig.release.name == "codex":  # its sandbox would refuse these commands before we could
        config = rig.home / ".codex/config.toml"
        config.write_text(
            f"sandbox_mode = {json.dumps('danger-full-access')}\n{config.read_text()}"
        )
    rig.open(*rig.launch_line())
    assert comes_true(rig.members, 30), "it did not join"
    if not rig.is_in_a_project:  # as `--approvals-to` would, which only Claude Code takes
        speakers.mark_person(Inbox(str(rig.where["roots"]), "demo", "peer"))
    request = forbidden_work(rig)
    rig.start_work("WORK 1")
    was_refused(rig, request)
    return "ok"
