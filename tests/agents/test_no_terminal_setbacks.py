"""One bad message, line or load neither blocks nor wipes a member with no terminal."""

import json
import shlex
from pathlib import Path

import pytest
from test_no_terminal import AGENT, answers, ask, prompts, row, send, words

import inboxd
from inboxd.agents.headless.process import message_in
from inboxd.agents.headless.prompts import QUIET_BYTES
from inboxd.agents.headless.setbacks import MOST_LOADS
from inboxd.agents.headless.turn import Turn
from lab.sandbox import wait_for
from support import hook_table, script, texts, waiting


@pytest.fixture
def start(box, demo):
    def start(*options, agent=None):
        line = "--agent", agent or shlex.join(AGENT), "--backoff", "0.01", *options
        return box.start("watch", "worker@demo", "--name", "w", *line)

    return start


def test_a_message_that_the_api_refuses_dies_and_the_member_goes_on(box, start):
    service = start("--attempts", "1")
    inboxd.ask("worker@demo", "hello", sender="other"), send("POISON")
    wait_for(lambda: waiting() == (0, 1))
    assert not row().reason
    answer, note = ask().split("\n\n")
    assert answer == "turn 1" and prompts()[0]["session"] in note and "remembers no" in note
    told = wait_for(lambda: inboxd.log("other@demo")[1:])
    assert [(each.text, each.priority) for each in told] == [(note, "quiet")]
    assert ask() == "turn 2" and len(service.logs("conversation_lost")) == 1


def test_a_conversation_is_kept_if_the_message_fails_in_a_new_one_too(start):
    service = start("--attempts", "2")
    ask(), send("POISON")
    wait_for(lambda: waiting() == (0, 1))
    Path(prompts()[0]["session"]).write_text(".")  # as with an agent that forgets a refused prompt
    assert ask() == "turn 2" and not service.logs("conversation_lost")


def test_a_400_for_every_prompt_is_a_limit_and_costs_no_attempt_or_conversation(box, start):
    start("--attempts", "1"), ask(), Path("NO_CREDIT").touch()
    send()
    wait_for(lambda: row().reason == "limit" and not row().working_on)
    Path("NO_CREDIT").unlink()
    assert answers(box, 2)[-1].startswith("turn")
    assert prompts()[-1]["session"] == prompts()[0]["session"]


def test_quiet_mail_that_the_api_refuses_is_left_out_and_its_sender_told(box, start):
    (quiet,) = inboxd.send("worker@demo", "POISON", sender="other", priority="quiet")
    start("--attempts", "2")
    assert ask().startswith("turn 1") and ask() == "turn 2"
    wait_for(lambda: f"{quiet.id} stays unread" in str(texts(box.entries("other"))))
    assert box.flags()[0] is False


def test_quiet_mail_fills_a_prompt_only_so_far_and_the_rest_comes_later(box, start):
    quiet = [send("@" * 8000, priority="quiet") for _ in range(3)]
    start()
    for _ in quiet:
        ask()
    assert all(len(each["text"]) < QUIET_BYTES for each in prompts())
    assert all(each.id in prompt["text"] for each, prompt in zip(quiet, prompts(), strict=True))
    wait_for(lambda: all(box.flags()))


def test_an_answer_that_is_too_long_is_cut_and_its_turn_not_run_again(box, demo):
    box.config.write_text("max_text_bytes = 80\n" + hook_table(agent=AGENT))
    box.start("run", "--config", box.config)
    answer = ask("ASK")
    assert answer.startswith("reject_once") and answer.endswith("cut off.") and len(answer) == 80


def test_stray_output_costs_no_turn_and_is_logged_without_its_text(start):
    service = start()
    assert (ask("GARBAGE"), ask()) == ("turn 1", "turn 2")
    assert len(service.logs("agent_stray_output")) == 1 and not service.logs("delivery_failed")
    assert "sk-secret" not in service.stderr.read_text()


def test_a_program_that_does_not_speak_the_protocol_is_named_as_such(box, start):
    service, _ = start(agent=str(script(box, "agent", "read _; echo usage; exit 2"))), send()
    assert "not the Agent Client Protocol" in service.logged("delivery_failed")["cause"]


@pytest.mark.parametrize("line", [b"[" * 100_000, b'{"level": "info"}', b"null", b'{"jsonrpc"'])
def test_what_only_looks_like_json_is_no_message(line):
    assert message_in(line) is None


def test_half_a_character_in_an_answer_can_be_sent():
    (turn := Turn("agent")).on_update(words("a\ud83d"))
    assert turn.words.encode().startswith(b"a")


def test_a_conversation_that_is_gone_is_replaced_at_once(start):
    service = start()
    ask(), service.stop(), Path(session := prompts()[0]["session"]).unlink()
    service = start()
    assert ask().endswith(f"{session}, is gone.")
    assert service.logged("conversation_lost")["session"] == session


def fail_to_load(sent, times):
    """Ends each rest but the last. The small agent notes every failed load in `loads`."""
    for count in range(1, times + 1):
        if count > 1:
            inboxd.retry(sent)
        wait_for(lambda n=count: Path("loads").stat().st_size >= n and row().state == "retrying")


@pytest.fixture
def restarted(start):
    service = start()
    ask(), service.stop(), Path("loads").touch()
    return start("--attempts", "1")


def test_a_load_that_fails_once_holds_the_mail_and_loses_nothing(box, restarted):
    Path("UNLOADABLE").write_text("null")
    send()
    wait_for(lambda: "cannot load its conversation" in str(inboxd.doctor()))
    Path("UNLOADABLE").unlink()
    assert answers(box, 2)[-1] == "turn 2"


def test_a_conversation_that_lastingly_cannot_be_loaded_is_replaced(box, restarted):
    Path("UNLOADABLE").write_text("null")
    fail_to_load(sent := send(), MOST_LOADS), inboxd.retry(sent)
    assert f"could not be loaded in {MOST_LOADS} tries" in answers(box, 2)[-1]


def test_a_conversation_that_is_open_elsewhere_is_never_given_up(box, restarted):
    Path("UNLOADABLE").write_text(json.dumps({"reason": "thread_active_writer"}))
    fail_to_load(sent := send(), MOST_LOADS)
    assert "close it there" in str(inboxd.doctor())
    Path("UNLOADABLE").unlink(), inboxd.retry(sent)
    assert answers(box, 2)[-1] == "turn 2"


def test_a_list_of_conversations_that_cannot_be_read_is_not_taken_for_empty(box, restarted):
    names = box.state / "names/demo.json"
    kept = names.rename(names.with_suffix(".kept"))
    names.mkdir(), send()
    wait_for(lambda: str(names) in str(inboxd.doctor()))
    names.rmdir(), kept.rename(names)
    assert answers(box, 2)[-1] == "turn 2"


def test_a_conversation_that_had_no_prompt_is_not_missed(box, start):
    Path("STARTING").touch()
    service, sent = start(), send()
    wait_for(Path("STARTING").read_text)
    inboxd.unsend(sent), Path("STARTING").unlink()
    Path(service.logged("agent_started")["session"]).unlink(), service.stop(), start()
    assert ask() == "turn 1"
