"""The courier's three rules, and its net for a turn that ends in a way that we do not know of."""

from dataclasses import replace

import pytest

from inboxd.agents.clients import CLIENTS
from inboxd.agents.parcels import NOT_RUN, WAKE_LINE, primer_for
from inboxd.agents.terminal.courier import (
    Decision,
    Moment,
    Phase,
    RowKind,
    StallReason,
)
from inboxd.agents.terminal.ledger import News
from inboxd.testing import make_event
from inboxd.values.address import Inbox
from support.scene import Scene

RUNS, REFUSED = Decision(), Decision(NOT_RUN)


def in_a_turn(name="codex"):
    scene = Scene(name)
    scene.hook(Moment.PROMPT)
    return scene


def texts_in(decision):
    return [part.text for part in decision.handover.parcel.parts]


def test_a_background_call_takes_no_mail_starts_no_turn_and_is_refused_until_there_is_proof():
    scene = Scene()
    scene.mail("log")
    assert (scene.hook(Moment.BEFORE_BACKGROUND_TOOL), scene.phase) == (RUNS, Phase.IDLE)
    scene.mail("STOP", priority="urgent")
    assert (scene.hook(Moment.BEFORE_BACKGROUND_TOOL), scene.wake_in) == (REFUSED, 0)
    given = scene.hook(Moment.PROMPT, WAKE_LINE)
    assert scene.hook(Moment.BEFORE_BACKGROUND_TOOL) == REFUSED
    scene.proof(given)
    assert scene.hook(Moment.BEFORE_BACKGROUND_TOOL) == RUNS


def test_a_refusal_carries_only_the_urgent_mail_and_the_rest_follows():
    scene = in_a_turn()
    scene.mail("log")
    assert scene.hook(Moment.BEFORE_TOOL) == RUNS
    scene.mail("STOP", priority="urgent")
    scene.mail("HALT", priority="urgent")
    assert texts_in(scene.hook(Moment.BEFORE_TOOL)) == ["STOP", "HALT"]
    assert texts_in(scene.hook(Moment.TOOL)) == ["log"]


@pytest.mark.parametrize("moment", [Moment.BEFORE_TOOL, Moment.TOOL, Moment.PROMPT])
def test_after_urgent_mail_in_mid_turn_tools_are_refused_however_long_the_proof_takes(moment):
    scene = in_a_turn()
    scene.mail("STOP", priority="urgent")
    given = scene.hook(moment)
    scene.after(3600)
    scene.hook(Moment.TOOL)
    assert scene.hook(Moment.BEFORE_TOOL) == REFUSED
    scene.proof(given)
    assert scene.hook(Moment.BEFORE_TOOL) == RUNS


def test_the_end_of_a_batch_ends_the_refusals_with_no_proof():
    scene = in_a_turn("claude")
    scene.mail("STOP", priority="urgent")
    scene.hook(Moment.BEFORE_TOOL)
    scene.after(3600)
    assert scene.hook(Moment.BEFORE_TOOL) == REFUSED
    scene.hook(Moment.TOOL)
    assert scene.hook(Moment.BEFORE_TOOL) == RUNS


@pytest.mark.parametrize("moment", [Moment.PROMPT, Moment.END])
def test_urgent_mail_that_comes_before_a_request_refuses_nothing(moment):
    scene = Scene()
    scene.mail("STOP", priority="urgent")
    assert texts_in(scene.hook(moment)) == ["STOP"]
    assert scene.hook(Moment.BEFORE_TOOL) == RUNS


def returned_by_ask(scene):
    scene.courier.on_answer_returned(answer := replace(make_event("42"), id="0123456789ab"))
    return answer


@pytest.mark.parametrize("is_staged_first", [True, False])
def test_an_answer_that_ask_returned_is_had_with_proof_and_is_not_given_twice(is_staged_first):
    scene = in_a_turn()
    answer = returned_by_ask(scene)
    if is_staged_first:
        scene.courier.stage(answer, scene.now)
    assert (scene.hook(Moment.TOOL), scene.after(0)) == (Decision(), News())
    scene.proof(Decision(f'{{"id": "{answer.id}"}}'))
    if not is_staged_first:
        scene.courier.stage(answer, scene.now)
    assert (scene.after(0).had, scene.hook(Moment.END)) == ([answer], Decision())


@pytest.mark.parametrize("is_staged_first", [True, False])
def test_an_answer_that_ask_returned_to_nobody_comes_as_mail(is_staged_first):
    scene = in_a_turn()
    answer = returned_by_ask(scene)
    if is_staged_first:
        scene.courier.stage(answer, scene.now)
    scene.row(RowKind.OUTPUT)
    scene.hook(Moment.END)
    assert scene.after(2).had == []
    if not is_staged_first:
        scene.courier.stage(answer, scene.now)
    scene.wake()
    assert texts_in(scene.hook(Moment.PROMPT, WAKE_LINE)) == ["42"]


def test_qwens_late_rows_are_still_proof():
    scene = Scene("qwen")
    event = scene.mail()
    given = scene.wake()
    scene.hook(Moment.END)
    assert scene.after(20) == News()
    scene.proof(given)
    assert scene.after(0).had == [event]


def stall_after(scene, seconds, *, is_at_work):
    for _ in range(seconds // 2):
        scene.after(2)
        scene.courier.on_look(scene.now, is_at_work=is_at_work)
        stall = scene.courier.stall(scene.now, scene.reach)
    return stall


def test_a_silent_turn_is_reported_and_woken_and_a_long_one_is_not():
    scene = in_a_turn()
    scene.mail()
    assert (stall_after(scene, 3600, is_at_work=True), scene.phase) == (None, Phase.BUSY)
    assert stall_after(scene, 20, is_at_work=False) is StallReason.SILENT
    scene.after(5)
    scene.wake()
    given = scene.hook(Moment.PROMPT, WAKE_LINE)
    assert stall_after(scene, 2, is_at_work=False) is StallReason.SILENT
    scene.proof(given)
    assert stall_after(scene, 2, is_at_work=False) is None


def test_a_silent_turn_with_no_mail_is_only_over():
    scene = in_a_turn()
    assert (stall_after(scene, 20, is_at_work=False), scene.phase) == (None, Phase.IDLE)
    scene.mail()
    assert (stall_after(scene, 2, is_at_work=False), scene.wake_in) == (None, 0)


def test_the_primer_names_our_tools_as_the_agent_shows_them():
    primer = primer_for(Inbox("/teams", "demo", "worker"), CLIENTS["codex"].tool_prefix)
    named = [word.strip(",:") for word in primer.split() if word.startswith("mcp__")]
    assert named == [f"mcp__inboxd_mail__{tool}" for tool in ("reply", "send_message", "ask")]
