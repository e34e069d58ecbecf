"""The courier's decisions, with no agent, no files and no clock: each test says what time it is."""

import math
import re

import pytest

from inboxd.agents.clients import CLIENTS
from inboxd.agents.parcels import NOTHING_ATTACHED, REMINDER, WAKE_LINE
from inboxd.agents.terminal.courier import Decision, Moment, Phase, Reach, RowKind, StallReason
from inboxd.agents.terminal.ledger import News
from support.scene import Scene

NEVER = math.inf


def test_an_idle_agent_is_woken_gets_its_mail_at_the_prompt_and_falls_idle():
    scene = Scene()
    assert (scene.hook(Moment.START), scene.wake_in) == (Decision("the primer"), NEVER)
    event = scene.mail()
    assert (scene.wake(), scene.phase) == (Decision(WAKE_LINE), Phase.WAKING)
    given = scene.hook(Moment.PROMPT, WAKE_LINE)
    assert ("hello" in given.text, scene.phase, scene.after(60).had) == (True, Phase.BUSY, [])
    scene.proof(given)
    assert scene.after(0).had == [event]
    assert (scene.hook(Moment.END), scene.phase, scene.wake_in) == (Decision(), Phase.IDLE, NEVER)


def test_an_agent_out_of_reach_is_not_woken_and_gets_its_mail_at_the_users_prompt():
    scene = Scene()
    scene.reach = Reach.NEVER
    scene.mail()
    assert scene.wake_in == NEVER
    assert "hello" in scene.hook(Moment.PROMPT, "go").text


@pytest.mark.parametrize("moment", [Moment.PROMPT, Moment.TOOL, Moment.END])
def test_mail_in_mid_turn_waits_for_the_next_hook(moment):
    scene = Scene()
    scene.hook(Moment.PROMPT)
    scene.mail()
    assert scene.wake_in == NEVER
    assert ("hello" in scene.hook(moment).text, scene.phase) == (True, Phase.BUSY)


def test_mail_is_kept_for_a_wake_that_was_sent_in_mid_turn():
    scene = Scene("opencode")
    scene.hook(Moment.PROMPT)
    scene.mail()
    scene.wake()
    scene.after(600)
    assert scene.hook(Moment.TOOL) == Decision()
    assert (scene.phase, scene.wake_in) == (Phase.WAKE_QUEUED, NEVER)
    assert (scene.hook(Moment.END), scene.phase, scene.wake_in) == (Decision(), Phase.WAKING, 10)
    assert "hello" in scene.hook(Moment.PROMPT, WAKE_LINE).text


def test_mail_is_not_kept_for_a_wake_whose_monitor_has_gone():
    scene = Scene("opencode")
    scene.hook(Moment.PROMPT)
    scene.mail()
    scene.wake()
    scene.reach = Reach.NEVER
    assert "hello" in scene.hook(Moment.TOOL).text


def test_a_users_prompt_that_overtakes_a_wake_gets_the_mail():
    scene = Scene()
    scene.mail()
    scene.wake()
    assert "hello" in scene.hook(Moment.PROMPT, "go").text
    assert scene.phase is Phase.WAKE_QUEUED


def test_after_three_lost_wakes_none_is_sent_until_a_hook_calls():
    scene = Scene()
    scene.mail()
    for wait in (10, 10, NEVER):
        scene.wake()
        assert scene.wake_in == wait
        scene.after(10)
    assert scene.phase is Phase.UNRESPONSIVE
    scene.hook(Moment.START)
    scene.wake()
    assert (scene.phase, scene.wake_in) == (Phase.WAKING, 10)


def test_a_wake_whose_prompt_comes_while_it_is_being_sent_has_arrived():
    scene = Scene()
    scene.mail()
    scene.courier.begin_wake(scene.now)
    scene.proof(scene.hook(Moment.PROMPT, WAKE_LINE))
    scene.courier.on_wake_sent()
    scene.hook(Moment.END)
    scene.mail()
    assert (scene.phase, scene.wake_in) == (Phase.IDLE, 0)


@pytest.mark.parametrize("name", ["codex", "qwen"])
def test_a_wake_that_cannot_be_sent_is_tried_again_soon_and_costs_no_try(name):
    scene = Scene(name)
    scene.mail()
    for _ in range(10):
        scene.courier.on_wake_failed(scene.courier.begin_wake(scene.now), scene.now)
        assert (scene.phase, scene.wake_in) == (Phase.IDLE, 0.5)
        scene.after(0.5)
    assert "repeat=" not in scene.hook(Moment.PROMPT).text


def test_mail_that_a_hook_did_not_pass_on_goes_first_at_the_next():
    scene = Scene()
    scene.mail("first")
    lost = scene.hook(Moment.TOOL)
    scene.mail("second")
    scene.courier.on_hook_failed(lost)
    parts = scene.hook(Moment.TOOL).handover.parcel.parts
    assert [(part.text, part.tries) for part in parts] == [("first", 1), ("second", 1)]


def test_mail_prolongs_a_turn_seven_times_and_then_starts_another():
    scene = Scene()
    for _ in range(2):
        for _ in range(7):
            scene.mail()
            scene.proof(scene.hook(Moment.END))
        scene.mail()
        assert scene.hook(Moment.END) == Decision()
        scene.wake()
        scene.proof(scene.hook(Moment.PROMPT, WAKE_LINE))


def test_a_headless_run_is_woken_seven_times():
    scene = Scene("opencode", is_one_shot=True)
    for _ in range(7):
        event = scene.mail()
        scene.wake()
        scene.hook(Moment.PROOF, scene.hook(Moment.PROMPT, WAKE_LINE).text)
        scene.hook(Moment.IDLE)
        assert scene.after(0).had == [event]
    scene.mail()
    assert scene.wake_in == NEVER


def test_geminis_turn_is_prolonged_with_the_fixed_line_and_the_mail_follows():
    scene = Scene("gemini")
    scene.mail()
    assert (scene.hook(Moment.END), scene.phase) == (Decision(WAKE_LINE), Phase.BUSY)
    assert "hello" in scene.hook(Moment.PROMPT, WAKE_LINE).text


def test_qwens_wake_is_the_mail_and_waits_for_the_idle_that_follows_an_end():
    scene = Scene("qwen")
    scene.mail()
    given = scene.wake()
    assert ("hello" in given.text, scene.phase) == (True, Phase.WAKING)
    scene.proof(given)
    assert scene.phase is Phase.BUSY
    scene.hook(Moment.END)
    scene.mail()
    assert scene.wake_in == 5
    scene.hook(Moment.IDLE)
    assert scene.wake_in == 0


@pytest.mark.parametrize(("name", "is_had"), [("qwen", True), ("codex", False)])
def test_mail_at_an_end_needs_no_receipt_only_where_none_can_come(name, is_had):
    scene = Scene(name)
    event = scene.mail()
    scene.hook(Moment.END)
    scene.hook(Moment.END)
    news = scene.after(2)
    assert (news.had, news.restaged) == (([event], []) if is_had else ([], [event]))


def test_after_an_interruption_its_mail_goes_first_once_the_user_has_had_time_to_type():
    scene = Scene()
    first = scene.mail("first")
    scene.row(RowKind.INPUT, scene.hook(Moment.PROMPT).text)
    scene.row(RowKind.INTERRUPTION)
    scene.row(RowKind.OUTPUT)
    scene.mail("second")
    assert (scene.phase, scene.wake_in) == (Phase.IDLE, NEVER)
    assert (scene.after(2).restaged, scene.wake_in) == ([first], 5)
    text = scene.hook(Moment.PROMPT).text
    assert text.index('repeat="perhaps">\nfirst') < text.index("second")


@pytest.mark.parametrize(("name", "wait"), [("codex", 5), ("opencode", 0)])
def test_idle_with_no_end_is_an_interruption_unless_the_agent_has_no_end(name, wait):
    scene = Scene(name)
    scene.hook(Moment.PROMPT)
    scene.mail()
    scene.hook(Moment.IDLE)
    assert scene.wake_in == wait


def test_an_agent_that_keeps_being_cut_short_is_left_alone_until_new_mail_comes():
    scene = Scene()
    scene.mail("x" * 30_000)
    for wait in (5, 5, NEVER):
        scene.hook(Moment.PROMPT)
        scene.courier.on_idle(scene.now)
        scene.after(2)
        assert scene.wake_in == wait
    scene.mail()
    assert scene.wake_in == 0
    # Interruptions are not drops, so one real drop must not pass for an unreadable transcript.
    scene.hook(Moment.PROMPT)
    scene.hook(Moment.END)
    assert (scene.after(2).had, scene.courier.ledger.gives_proof) == ([], None)


def test_only_a_users_prompt_between_turns_leaves_the_thread():
    scene = Scene()
    assert not scene.hook(Moment.PROMPT, WAKE_LINE).leaves_thread
    assert not scene.hook(Moment.PROMPT, "and also").leaves_thread
    scene.hook(Moment.END)
    assert scene.hook(Moment.PROMPT, "something else").leaves_thread


def stall_of(scene):
    assert scene.courier.stall(scene.now, scene.reach) is None
    scene.after(15)
    return scene.courier.stall(scene.now, scene.reach)


def test_each_reason_for_which_an_idle_agent_gets_no_mail_is_told_apart():
    scene = Scene()
    assert stall_of(scene) is None
    scene.mail()
    assert stall_of(scene) is StallReason.NO_HOOKS
    scene.hook(Moment.START)
    scene.courier.on_wake_failed(scene.courier.begin_wake(scene.now), scene.now)
    assert stall_of(scene) is StallReason.WAKE_NOT_SENT
    scene.hook(Moment.START)
    scene.wake()
    assert stall_of(scene) is StallReason.WAKE_IGNORED
    assert scene.courier.stall(scene.now, Reach.NEVER) is StallReason.OUT_OF_REACH
    for _ in range(3):
        scene.hook(Moment.PROMPT, WAKE_LINE)
        assert stall_of(scene) is None
        scene.hook(Moment.IDLE)
        scene.after(2)
    assert stall_of(scene) is StallReason.CUT_SHORT


@pytest.mark.parametrize("can_be_proved", [True, False])
def test_a_wake_that_qwen_keeps_from_its_model_is_never_taken_as_had(can_be_proved):
    scene = Scene("qwen")
    event = scene.mail()
    for _ in range(5):
        scene.wake()
        scene.hook(Moment.PROMPT, "the user's own")
        scene.hook(Moment.END)
        scene.hook(Moment.IDLE)
        scene.now += 32
        scene.courier.ledger.judge(scene.now, can_be_proved=can_be_proved)
        assert scene.courier.ledger.take_news() == News(restaged=[event])
    scene.wake()
    assert (stall_of(scene), scene.wake_in) == (StallReason.WAKE_IGNORED, NEVER)
    assert "hello" in scene.hook(Moment.PROMPT, "the user's own").text


def test_mail_that_is_missing_from_a_transcript_that_we_can_read_is_never_taken_as_had():
    scene = Scene()
    event = scene.mail()
    for _ in range(3):
        scene.hook(Moment.PROMPT)
        scene.row(RowKind.OUTPUT)
        scene.hook(Moment.END)
        assert (news := scene.after(2)).had == []
    assert news.undeliverable == [event]


def test_the_rest_of_withdrawn_mail_is_not_handed_over_and_its_wake_is_explained():
    scene = Scene()
    event = scene.mail("x" * 30_000)
    scene.hook(Moment.PROMPT)
    scene.courier.ledger.withdraw([event])
    scene.hook(Moment.IDLE)
    assert (scene.after(60), scene.wake_in) == (News(), NEVER)
    assert scene.hook(Moment.PROMPT, WAKE_LINE) == Decision(NOTHING_ATTACHED)


def test_a_turn_that_the_user_does_not_see_gets_no_mail():
    scene = Scene()
    scene.mail()
    for moment in (Moment.TOOL, Moment.END):
        assert scene.courier.on_hook(moment, 0, scene.reach, is_on_screen=False) == Decision()


def texts_in(decision):
    return [part.text for part in decision.handover.parcel.parts]


def test_urgent_mail_goes_ahead_of_a_long_message_that_is_under_way():
    scene = Scene()
    scene.mail("x" * 20_000)
    scene.hook(Moment.PROMPT)
    scene.mail("STOP", priority="urgent")
    assert texts_in(scene.hook(Moment.TOOL))[0] == "STOP"


@pytest.mark.parametrize(
    ("size", "parts"), [(30_000, ["1 of 4", "2 of 4", "3 of 4", "4 of 4"]), (34_000, ["the start"])]
)
def test_a_long_message_comes_whole_up_to_four_parts(size, parts):
    scene, given = Scene(), ""
    scene.mail("x" * size)
    while text := scene.hook(Moment.TOOL).text:
        given += text
    assert re.findall(r' part="(.*?)"', given) == parts


@pytest.mark.parametrize("name", CLIENTS)
def test_quiet_mail_neither_wakes_nor_prolongs_nor_stalls(name):
    scene = Scene(name)
    scene.hook(Moment.PROMPT)
    scene.mail("for information", priority="quiet")
    assert (scene.wake_in, scene.hook(Moment.END), scene.wake_in) == (NEVER, Decision(), NEVER)
    assert stall_of(scene) is None
    decision = scene.hook(Moment.PROMPT)
    if name == "grok":  # which takes no text with a prompt
        decision = scene.hook(Moment.TOOL)
    assert texts_in(decision) == ["for information"]


def test_mail_that_is_withdrawn_at_the_last_moment_is_left_out():
    scene = Scene()
    first, second = scene.mail("unsent"), scene.mail("kept")
    decision = scene.hook(Moment.PROMPT)
    decision = scene.courier.without(decision, [first], Moment.PROMPT)
    assert (texts_in(decision), "repeat=" in decision.text) == (["kept"], False)
    decision = scene.courier.without(decision, [second], Moment.PROMPT)
    assert (decision, scene.courier.ledger.events) == (Decision(NOTHING_ATTACHED), {})


@pytest.mark.parametrize("name", ["codex", "gemini"])
def test_a_question_with_no_answer_is_reminded_of_once(name):
    scene = Scene(name)
    question = scene.mail("what a sender wrote", ask=True)
    scene.proof(scene.hook(Moment.PROMPT))
    reminder = scene.hook(Moment.END).text
    assert REMINDER in reminder and question.id in reminder and "wrote" not in reminder
    assert (scene.phase, scene.hook(Moment.END), scene.phase) == (
        Phase.BUSY,
        Decision(),
        Phase.IDLE,
    )


def test_an_agent_with_no_end_is_woken_for_its_reminder():
    scene = Scene("opencode")
    scene.mail(ask=True)
    scene.hook(Moment.PROOF, scene.hook(Moment.PROMPT).text)
    scene.hook(Moment.IDLE)
    reminder = scene.wake().text
    assert scene.hook(Moment.PROMPT, reminder) == Decision()
    scene.hook(Moment.IDLE)
    assert (REMINDER in reminder, scene.wake_in) == (True, NEVER)


def test_an_outage_is_tried_again_for_ever_at_most_five_minutes_apart():
    scene, waits = Scene(), []
    event = scene.mail()
    for _ in range(9):
        scene.wake()
        scene.hook(Moment.PROMPT, WAKE_LINE)
        scene.row(RowKind.REFUSAL)
        scene.hook(Moment.END)  # as Gemini reports it
        assert scene.after(2) == News(restaged=[event])
        waits.append(scene.wake_in)
        assert (scene.courier.ledger.is_refused, stall_of(scene)) == (True, None)
        scene.after(scene.wake_in)
    assert waits == [5, 10, 20, 40, 80, 160, 300, 300, 300]
    scene.turn()
    assert (scene.after(0).had, scene.courier.ledger.is_refused) == ([event], False)


def test_qwen_is_left_to_send_a_refused_wake_again_by_itself():
    scene = Scene("qwen")
    event = scene.mail()
    scene.row(RowKind.INPUT, scene.wake().text)
    scene.row(RowKind.RETRY)
    scene.hook(Moment.IDLE)
    assert (scene.after(600), scene.wake_in) == (News(), NEVER)
    scene.hook(Moment.END)
    assert scene.after(0) == News()
    scene.row(RowKind.OUTPUT)
    assert scene.after(0).had == [event]


def chattering(**options):
    scene = Scene(**options)
    for _ in range(20):
        scene.mail("thanks", thread="t")
        scene.turn()
    return scene


def test_after_twenty_idle_turns_each_waits_twice_as_long_and_none_is_dropped():
    scene = chattering()
    for wait in (15, 30, 60):
        scene.mail("thanks", thread="t")
        scene.mail("another matter")
        scene.turn()
        scene.after(wait - 1)
        assert scene.wake_in == NEVER
        scene.after(1)
        scene.turn()
    assert (scene.courier.chatter.held, scene.courier.ledger.events) == ([], {})


def test_a_prompt_or_some_work_ends_the_count_and_a_rate_limit_replaces_it():
    prompted, working, limited = chattering(), chattering(), chattering(slows_chatter=False)
    prompted.mail("thanks", thread="t")
    assert texts_in(prompted.hook(Moment.PROMPT, "carry on")) == ["thanks"]
    working.mail(thread="t")
    working.after(15)
    working.turn(tool="Bash")
    for scene in (prompted, working, limited):
        scene.mail(thread="t")
        assert scene.courier.chatter.held == []


def test_a_primer_whose_hook_ended_too_soon_comes_with_the_next_prompt():
    scene = Scene()
    scene.courier.on_hook_failed(scene.hook(Moment.START))
    assert scene.hook(Moment.PROMPT, "go on").text == "the primer"
    assert scene.hook(Moment.PROMPT, "and on").text is None
