"""Trials of `--approvals-to`: each dialog reaches the person, and the first answer wins."""

import json
import re
import time
from pathlib import Path

import inboxd
from lab.agents.astray import launch_trial, say
from lab.agents.rig import Rig, comes_true
from lab.agents.steered import NEEDS_PERMISSION, answers_at_the_terminal
from lab.agents.stories import story
from lab.agents.unhurried import take_away_rights
from lab.agents.wire import Answer, Call


def only_request(rig: Rig, type_: str) -> inboxd.Request:
    assert comes_true(lambda: inboxd.requests(**rig.where), 20), "no request"
    (request,) = inboxd.requests(**rig.where)
    assert request.type == type_, request.type
    return request


def _comes_to_rest(rig: Rig, how: str) -> None:
    assert comes_true(lambda: not inboxd.requests(**rig.where), 20), f"{how}: it stayed open"
    rig.settle()


@launch_trial("`--approvals-to`: a permission dialog")
def permission(rig: Rig) -> str:
    if rig.release.label not in NEEDS_PERMISSION:
        return "n/a"  # pi never asks
    tool, arguments = NEEDS_PERMISSION[rig.release.label]
    rig.write(rig.project / ".env", "the-secret-word")
    rig.open(*rig.launch_line("--approvals-to", "peer"))
    assert comes_true(rig.members, 30), "it did not join"
    no, yes = answers_at_the_terminal(rig)
    for how in (no, "rejected", "approved", yes):
        for path in (rig.project / "asked", Path("/srv/asked")):
            path.unlink(missing_ok=True)
        rig.prompt(f"USE {tool} {json.dumps(arguments)}")
        request, before = only_request(rig, "permission_request"), len(rig.model.requests)
        assert re.search(r"asked|etc|\.env", request.text), request.text
        assert comes_true(lambda: rig.row().reason == "dialog", 10), "not blocked"
        assert ("inboxd requests" in str(rig.row().detail)) == request.answerable, rig.row().detail
        if how in (no, yes) or not request.answerable:
            time.sleep(1)
            rig.keys(how if how in (no, yes) else no)
        else:
            approves = how == "approved"
            note = None if approves else "not-today"
            inboxd.reply(request, note, approve=approves, reject=not approves, **rig.where)
            assert approves or rig.heard("not-today"), "the note was not passed on"
        _comes_to_rest(rig, how)
        if request.answerable:
            results = "".join(each.new for each in rig.model.requests[before:])
            has_run = (rig.project / "asked").exists() or re.search("root:|the-secret", results)
            assert bool(has_run) == (how in ("approved", yes)), how
    assert request.answerable or "the tmux pane agent:0.0" in str(request.obstacle), request
    return "answered" if request.answerable else "told"


@story("`--approvals-to`: Codex's change to a file outside its sandbox", "codex")
def patch(rig: Rig) -> str:
    rig.open(*rig.launch_line("--approvals-to", "peer"))
    assert comes_true(rig.members, 60), "it did not join"  # only a hook tells us of the patch
    change = json.dumps("*** Begin Patch\n*** Add File: /srv/new.txt\n+a-new-line\n*** End Patch")
    rig.model.prepared["patch-it"] = Answer([Call("exec", f"await tools.apply_patch({change})")])
    rig.prompt("patch-it")
    request = only_request(rig, "permission_request")
    assert "a-new-line" in request.text, request.text
    inboxd.reply(request, approve=True, **rig.where)
    _comes_to_rest(rig, "approved")
    assert Path("/srv/new.txt").read_text() == "a-new-line\n"
    return "ok"


@story("`--approvals-to`: Claude Code's questions, and its plan", "claude")
def questions_and_a_plan(rig: Rig) -> str:
    def question(text: str, *labels: str) -> dict[str, object]:
        options = [{"label": each, "description": f"Use {each}"} for each in labels]
        return {"question": text, "header": "Pick", "multiSelect": False, "options": options}

    rig.open(*rig.launch_line("--approvals-to", "peer"))
    questions = [question("Which db?", "pg", "sqlite"), question("Which port?", "80", "443")]
    asking = f"USE AskUserQuestion {json.dumps({'questions': questions})}"
    rig.prompt(asking)
    for choice, answer in (("2. sqlite: Use sqlite", "2"), ("1. 80: Use 80", "any free one")):
        request = only_request(rig, "question_request")
        assert choice in request.text, request.text
        inboxd.reply(request, answer, **rig.where)
    assert rig.heard('"Which db?"="sqlite", "Which port?"="any free one"'), "not answered"
    _comes_to_rest(rig, "answered")
    assert len(rig.model.hearings("any free one")) == 1, "the answer also came as mail"
    rig.prompt(asking)
    only_request(rig, "question_request")
    rig.escape()
    _comes_to_rest(rig, "Escape")

    take_away_rights(rig)
    plan_file = re.search(r"\S+/plans/\S+\.md", say(rig, "make-a-plan"))
    assert plan_file, "its model is told of no plan file"
    rig.write(Path(plan_file[0].strip("`")), "1. Paint the shed")
    rig.settle()
    for approves, said in ((False, "blue-please"), (True, "approved your plan")):
        rig.prompt("USE ExitPlanMode {}")
        request = only_request(rig, "plan_approval_request")
        assert "Paint the shed" in request.text, request.text
        note = None if approves else said
        inboxd.reply(request, note, approve=approves, reject=not approves, **rig.where)
        assert rig.heard(said), f"it did not hear {said}"
        _comes_to_rest(rig, said)
        assert ("plan mode on" in rig.screen()) != approves, "it is in the wrong mode"
    return "ok"
