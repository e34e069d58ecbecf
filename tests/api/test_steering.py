"""Urgent, quiet, later and expiring mail, and taking mail back."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import anyio
import pytest

import inboxd
from inboxd.values.times import format_timestamp, parse_timestamp
from lab.sandbox import INBOXD, wait_for
from support import claude_team, entry, peek, running, send, texts, watching


def steered(text="hello", to="worker@demo", **options):
    return inboxd.send(to, text, sender="lead", **options)[0]


def row(member="worker"):
    return next(each for each in inboxd.status().inboxes if each.member == member)


def fail(event):
    raise inboxd.Retry(after=600)


# Sending


def test_the_flags_become_the_entrys_keys(box, demo):
    start = time.time()
    box.run(
        "send", "worker@demo", "a", "--as", "lead", "--urgent", "--after", "1h", "--expires", "2h"
    )
    box.run("reply", send(to="lead@demo", sender="worker").id, "b", "--quiet")
    first, second = box.entries()
    assert (first["priority"], second["priority"], "not_before" in second) == (
        "urgent",
        "quiet",
        False,
    )
    assert start + 3599 < parse_timestamp(first["not_before"]) <= time.time() + 3600
    assert parse_timestamp(first["expires_at"]) - parse_timestamp(
        first["not_before"]
    ) == pytest.approx(3600, abs=0.01)


def test_when_may_be_a_duration_a_time_or_a_date(demo):
    tomorrow = datetime.combine(date.today() + timedelta(1), datetime.min.time())
    for given, expected in [
        ("tomorrow", tomorrow),
        ("tomorrow 9:30", tomorrow + timedelta(hours=9.5)),
        (tomorrow.date(), tomorrow),
        (tomorrow.astimezone(UTC), tomorrow),
        (timedelta(hours=1), datetime.fromtimestamp(time.time() + 3600)),
    ]:
        moment = parse_timestamp(steered(after=given).extra["not_before"])
        assert moment == pytest.approx(expected.timestamp(), abs=60), given
    expiry = parse_timestamp(steered(expires="tomorrow").extra["expires_at"])
    assert expiry == pytest.approx((tomorrow + timedelta(1)).timestamp(), abs=1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--after", "2020-01-01"], "in the past"),
        (["--after", "-5m"], "in the past"),
        (["--after", "0:00"], "write 'tomorrow 0:00'"),
        (["--expires", "yesterday"], "in the past"),
        (["--expires", "0"], "expire before it is sent"),
        (["--urgent", "--quiet"], "not both"),
        (["--after", "2h", "--expires", "1h"], "expire before its time"),
        (["--after", "soon"], "not a duration"),
        (["--after", ""], "not a duration"),
        (["--after", "nan"], "not a duration"),
        (["--after", "3/4"], "ambiguous"),
        (["--after", "1900000000"], "ten years"),
    ],
)
def test_bad_steering_gets_one_line_and_changes_nothing(box, demo, flags, cause):
    result = box.run("send", "*@demo", "hello", "--as", "lead", *flags, code=2)
    assert cause in result.stderr
    assert (result.stderr.count("\n"), box.entries(), box.entries("other")) == (1, [], [])


def test_python_refuses_an_unknown_priority(demo):
    with pytest.raises(inboxd.UsageError, match="'high' is not urgent or quiet"):
        steered(priority="high")
    with pytest.raises(inboxd.UsageError, match="cannot be quiet"):
        inboxd.ask("worker@demo", "?", sender="lead", priority="quiet")


def test_later_mail_is_refused_for_a_member_that_claude_code_reads(box, logs):
    team = claude_team(box, outsiders=["ours"])
    with pytest.raises(inboxd.RefusedError, match="would deliver later mail at once"):
        steered(to=f"*@{team}", after="1h")
    assert inboxd.log() == []
    steered(to=f"alice@{team}", priority="quiet")
    assert "ignores priority" in logs("mail_unattended")[0]["cause"]


def test_a_later_reply_is_refused_for_a_member_that_claude_code_reads(box):
    team = claude_team(box, outsiders=["ours"])
    question = send(to=f"ours@{team}", sender="alice")
    with pytest.raises(inboxd.RefusedError, match="would deliver later mail at once"):
        inboxd.reply(question, "in an hour", after="1h")
    assert texts(inboxd.log()) == ["hello"]


ODD_TIMES = [
    5, True, None, [], {"at": 1}, "soon", "", "2999-01-01T00:00:00Z", "2020-01-01", 1e300,
    "0001-01-01T00:00:00+23:00", "1970-01-01T00:00:00Z",
]  # fmt: skip


def test_another_programs_odd_values_are_ignored(box):
    entries = [entry(f"{k} {v}", **{k: v}) for k in ("not_before", "expires_at") for v in ODD_TIMES]
    entries += [entry(f"p {v}", priority=v) for v in ("high", "URGENT", 1, ["urgent"], {}, None)]
    box.put(entries)
    got = inboxd.read("worker@demo")
    assert (texts(got), {event.priority for event in got}) == (texts(entries), {None})


# Urgent and quiet


def test_urgent_mail_goes_first_and_in_order_among_itself(demo):
    for text in ("a", "STOP", "b", "HALT"):
        steered(text, priority="urgent" if text.isupper() else None)
    assert texts(peek()) == texts(inboxd.read("worker@demo")) == ["STOP", "HALT", "a", "b"]


def test_urgent_mail_passes_one_that_waits_for_a_retry(demo):
    with watching(handler=lambda event: event.text == "a" and fail(event), mark_read=True) as seen:
        send("a")
        behind = send("b")
        seen.wait(1)
        steered("STOP", priority="urgent")
        assert seen.until("STOP") == ["a", "STOP"]
        assert inboxd.why(behind).state == "unread"


def test_quiet_mail_is_ordinary_to_a_callback_and_alerts_nobody(demo, webhook):
    poller = inboxd.Poller()
    poller.add_hook("worker@demo", notify=webhook.url)
    with watching(poller=poller) as seen:
        steered("for information", priority="quiet")
        steered("fire", priority="urgent")
        assert seen.wait(2) in (["for information", "fire"], ["fire", "for information"])
        wait_for(lambda: not any(each.pending for each in inboxd.status().subscriptions))
    assert [post["title"] for post in webhook.posts] == ["Urgent message from lead to worker@demo"]


def test_people_and_models_are_shown_the_priority(box, demo):
    event = steered(priority="urgent")
    assert ' priority="urgent">' in inboxd.to_xml(event)
    assert "[urgent]" in box.run("log").stdout


# Later


def test_later_mail_is_written_at_once_and_shown_to_no_reader(box, demo):
    later = steered("later", after="1h")
    with watching(mark_read=True) as consumed, watching() as observed:
        send("now")
        assert consumed.until("now") == observed.until("now") == ["now"]
    assert texts(box.entries()) == texts(inboxd.log()) == ["later", "now"]
    assert (peek(), texts(peek(all=True)), inboxd.read("worker@demo")) == ([], ["now"], [])
    assert (row().unread, row().later, row().pending, inboxd.doctor()) == (0, 1, 0, [])
    story = inboxd.why(later)
    assert (story.state, story.command) == ("later", None)
    assert "waits for its time" in story.explanation


def test_later_mail_comes_at_its_time_to_every_subscription(demo):
    times = []
    with (
        watching(handler=lambda _: times.append(time.time()), mark_read=True) as consumed,
        watching(since="now") as observed,
    ):
        later = steered("later", after=0.5)
        assert consumed.wait(1) == observed.wait(1) == ["later"]
    assert times[0] >= parse_timestamp(later.extra["not_before"])
    assert (consumed[0].id, inboxd.why(later).state) == (later.id, "read")


def test_later_mail_takes_its_place_behind_what_was_waiting(box, demo):
    steered("later", after=1)
    send("now")
    wait_for(lambda: row().unread == 2)
    assert (texts(inboxd.read("worker@demo")), box.flags()) == (["now", "later"], [True, True])


def test_a_waiting_read_gets_later_mail(demo):
    steered("later", after=0.5)
    assert texts(inboxd.read("worker@demo", wait=40)) == ["later"]


def test_a_later_answer_does_not_close_its_question_early(box, demo):
    box.put([entry("?", ask=True, msg_id="question-1")])
    inboxd.reply(peek()[0], "in an hour", after="1h")
    assert len(inboxd.requests()) == 1
    inboxd.reply(peek()[0], "in a moment", after=0.2)
    wait_for(lambda: not inboxd.requests())


# Expiry


def test_expired_mail_is_marked_read_unhandled(box, demo):
    stale = steered("stale", expires=0.2)
    send("fresh")
    wait_for(lambda: inboxd.why(stale).state == "expired")
    assert (row().unread, texts(peek())) == (1, ["fresh"])
    assert (texts(inboxd.read("worker@demo")), box.flags()) == (["fresh"], [True, True])
    assert "expired before any consumer began" in box.run("why", stale.id).stdout


def test_mail_expires_while_it_waits_behind_a_failure(box, demo):
    with watching(handler=fail, mark_read=True) as seen:
        send("stuck")
        steered("stale", expires=0.3)
        wait_for(lambda: box.flags() == [False, True])
    assert texts(seen) == ["stuck"]


def test_mail_that_was_begun_is_retried_after_its_expiry(box, demo):
    def handle(event):
        if event.attempt == 1:
            expiry = parse_timestamp(event.extra["expires_at"])
            raise inboxd.Retry(after=max(0, expiry - time.time()) + 0.2)

    with watching(handler=handle, mark_read=True) as seen:
        event = steered(expires=3)
        assert seen.wait(2) == ["hello", "hello"]
    assert inboxd.why(event).state == "read"


def test_an_observer_passes_over_expired_mail_and_writes_nothing(box):
    past = format_timestamp(time.time() - 5)
    box.put([entry("stale", age=10, expires_at=past), entry("fresh")])
    with watching() as seen:
        assert seen.until("fresh") == ["fresh"]
    assert box.flags() == [False, False]


# Unsending


def test_unsent_mail_reaches_nobody(box, demo):
    with watching(name="sleeper", mark_read=True), watching(name="looker"):
        pass
    event, later = send("oops"), steered("later", after="1h")
    result = box.run("unsend", event.id, later.id)
    assert (
        result.stdout == f"Unsent {event.id}, to worker@demo\nUnsent {later.id}, to worker@demo\n"
    )
    assert box.flags() == [True, True]
    with watching(name="sleeper", mark_read=True) as consumed, watching(name="looker") as observed:
        send("next")
        assert consumed.until("next") == observed.until("next") == ["next"]
    assert (inboxd.why(event).state, texts(peek(all=True))) == ("unsent", ["next"])
    assert json.loads(box.run("unsend", event.id, "--json").stdout)["unsent"] is True


def test_unsend_says_who_has_had_it(box, demo):
    with watching(handler=fail, name="worker", mark_read=True) as seen:
        had, behind = send("had"), send("behind")
        seen.wait(1)
        result = box.run("unsend", had.id, behind.id, code=1)
    assert f"too late to unsend: {had.id} was had by worker" in result.stderr
    assert (result.stdout.split()[:2], box.flags()) == (["Unsent", f"{behind.id},"], [False, True])


def test_unsend_is_too_late_once_another_program_has_read_it_or_may_have(box, demo):
    box.put([entry(read=True)])
    for event, who in [
        (inboxd.log()[0], "another program"),
        (send(to=f"alice@{claude_team(box)}"), "Claude Code"),
    ]:
        with pytest.raises(inboxd.TooLateError, match=who):
            inboxd.unsend(event)


def test_a_consumer_that_was_killed_and_forgotten_has_still_had_it(box, demo):
    event = send()
    worker = box.start(
        "watch", "worker@demo", "--mark-read", "--exec", "touch begun; kill -9 $PPID"
    )
    worker.popen.wait(40)
    inboxd.drop(all=True)  # which forgets a subscription with no name and no process
    with pytest.raises(inboxd.TooLateError, match="had by command"):
        inboxd.unsend(event)


def test_mail_that_a_missing_command_holds_can_be_unsent(box, demo):
    (program := box.home / "handle").write_text("#!/bin/sh\n")
    program.chmod(0o755)
    poller = inboxd.Poller()
    poller.add_hook("worker@demo", command=[str(program)], mark_read=True)
    with running(poller):
        program.unlink()
        event = send()
        wait_for(lambda: inboxd.status().errors)
    assert inboxd.unsend(event)[0].unsent


def test_an_observer_that_has_seen_it_is_named_and_is_no_obstacle(demo):
    with watching(name="alerts") as seen:
        event = send()
        seen.wait(1)
        assert inboxd.unsend(event) == [
            inboxd.Unsending(event.id, "worker@demo", True, (), ("alerts",))
        ]


def test_a_broadcast_is_unsent_by_its_own_id(box, demo):
    sent = inboxd.send("*@demo", "oops", sender="lead")
    assert {each.id for each in inboxd.unsend(sent[0].extra["msg_id"])} == {
        each.id for each in sent
    }
    assert box.flags() == box.flags("other") == [True]


def test_an_unknown_id_unsends_nothing(box, demo):
    box.run("unsend", send().id, "ffffffffffff", code=3)
    assert box.flags() == [False]


def test_unsend_fails_while_another_program_would_still_find_the_mail_unread(
    box, demo, unprivileged
):
    event = send()
    box.inbox().parent.chmod(0o555)
    try:
        result = box.run("unsend", event.id, via=unprivileged, code=None)
    finally:
        box.inbox().parent.chmod(0o755)
    assert (result.returncode, result.stdout, box.flags()) == (1, "", [False])
    assert "another program may not" in result.stderr


def test_unsend_closes_a_request_and_reopens_one_whose_answer_it_takes(demo):
    request = steered("plan", type="plan_approval_request")
    verdict = inboxd.reply(request, approve=True)
    assert inboxd.requests() == []
    inboxd.unsend(verdict)
    assert [each.id for each in inboxd.requests()] == [request.id]
    inboxd.unsend(request)
    assert (inboxd.requests(), [each.state for each in inboxd.requests(all=True)]) == (
        [],
        ["unsent"],
    )


def test_in_a_race_each_message_is_either_unsent_or_handled(box, demo):
    box.start("watch", "worker@demo", "--mark-read", "--exec", 'echo "$INBOXD_ID" >>handled')

    def send_and_regret(number):
        event = send(str(number))
        try:
            inboxd.unsend(event)
        except inboxd.TooLateError:
            return event.id

    with ThreadPoolExecutor(3) as pool:
        too_late = set(pool.map(send_and_regret, range(45))) - {None}
    last = send("last").id
    wait_for(lambda: all(box.flags()))
    assert set(Path("handled").read_text().split()) == too_late | {last}


@pytest.mark.anyio
async def test_a_staged_listener_has_had_only_what_it_begins(box, demo):
    first, second, third = send("a"), send("b"), steered("c", expires="1h")
    async with inboxd.listen("worker@demo", name="agent", staged=True) as inbox:
        await inbox.release(*await inbox.take())
    async with inboxd.listen("worker@demo", name="agent", staged=True) as inbox:
        held = await inbox.take()
        await inboxd.aunsend(first)
        assert texts(await inbox.begin(*held[:2])) == ["b"]
        with pytest.raises(inboxd.TooLateError, match="had by agent"):
            await inboxd.aunsend(second, third)
        assert texts(await inbox.withdrawn()) == ["c"]
        await inbox.release(second)
        assert texts(await inbox.take()) == ["b"]
        with pytest.raises(inboxd.TooLateError):
            await inboxd.aunsend(second)


@pytest.mark.anyio
async def test_staged_mail_expires_while_it_is_held(box, demo):
    async with inboxd.listen("worker@demo", staged=True) as inbox:
        await inboxd.asend("worker@demo", "stale", sender="lead", expires=2)
        event = await anext(inbox)
        with anyio.fail_after(40):
            while not all(box.flags()):
                await anyio.sleep(0.05)
        assert await inbox.begin(event) == []


# Asking


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def asking(pool, to="worker@demo", sender="lead", **options):
    answer = pool.submit(inboxd.ask, to, "?", sender=sender, timeout=60, **options)
    return answer, wait_for(lambda: inboxd.requests(to))[-1]


def test_an_ask_ends_when_its_question_is_unsent(demo, pool):
    answer, question = asking(pool)
    inboxd.unsend(question)
    with pytest.raises(inboxd.TimedOutError, match="the question was unsent"):
        answer.result()


def test_an_ask_ends_when_its_question_expires(box, demo):
    result = box.run(
        "ask",
        "worker@demo",
        "?",
        "--as",
        "lead",
        "--urgent",
        "--expires",
        "0.3",
        "--timeout",
        "1h",
        code=4,
    )
    assert "the question has expired" in result.stderr
    assert (box.entries()[0]["priority"], inboxd.requests()) == ("urgent", [])


def test_an_ask_ends_when_its_member_leaves_or_has_left(box, demo, pool):
    answer, _ = asking(pool)
    inboxd.leave_team("worker@demo")
    with pytest.raises(inboxd.TimedOutError, match="it has left the team"):
        answer.result()
    result = box.run("ask", "worker@demo", "?", "--as", "lead", "--timeout", "1h", code=4)
    assert "it has left the team" in result.stderr


def test_an_outsider_or_a_leaver_that_still_listens_can_be_asked(box, demo, pool):
    inboxd.reply(send(to="lead@demo", sender="guest"), "welcome")
    answer, question = asking(pool, "guest@demo")
    inboxd.leave_team("worker@demo")
    with watching(handler=lambda e: time.sleep(0.4) or inboxd.reply(e, "here"), mark_read=True):
        assert inboxd.ask("worker@demo", "?", sender="lead").text == "here"
    inboxd.reply(question, "yes")
    assert answer.result().text == "yes"


def test_two_that_ask_each_other_both_give_way(demo, pool):
    first, _ = asking(pool, give_way=True)
    second, _ = asking(pool, "lead@demo", "worker", give_way=True)
    for answer, other in ((first, "worker"), (second, "lead")):
        with pytest.raises(inboxd.TimedOutError, match=f"a question from {other} has come for you"):
            answer.result()
    assert len(inboxd.requests()) == 2


def test_an_ask_gives_way_to_urgent_mail_and_to_nothing_else(box, demo, pool):
    box.put([entry("being worked on", "other", ask=True)], "lead")
    inboxd.read("lead@demo")
    answer, question = asking(pool, give_way=True)
    send("ordinary", to="lead@demo", sender="other")
    inboxd.reply(question, "an urgent answer", priority="urgent")
    assert answer.result().text == "an urgent answer"
    answer, _ = asking(pool, give_way=True)
    inboxd.send("lead@demo", "STOP", sender="other", priority="urgent")
    with pytest.raises(inboxd.TimedOutError, match="urgent mail from other"):
        answer.result()


def test_a_glob_asks_each_member_and_prints_answers_as_they_come(box, demo):
    asker = box.spawn(INBOXD, "ask", "*@demo", "Status?", "--as", "lead", "--timeout", "1h")
    inboxd.reply(wait_for(lambda: peek("other@demo"))[0], "busy\nworker:")
    wait_for(lambda: asker.stdout.read_text() == "other:\n  busy\n  worker:\n")
    inboxd.reply(peek()[0], "done")
    assert (asker.popen.wait(40), asker.stdout.read_text().splitlines()[3:]) == (
        0,
        ["worker:", "  done"],
    )


def test_at_the_timeout_the_rest_are_unsent_and_named(box, demo):
    inboxd.join_team("slow@demo")
    with (
        watching(handler=lambda event: inboxd.reply(event, "here"), mark_read=True),
        watching("slow@demo", mark_read=True),
        pytest.raises(inboxd.PartlyAnsweredError) as raised,
    ):
        inboxd.ask_all("*@demo", "Status?", sender="lead", timeout=3)
    error = raised.value
    assert (texts(error.answers), error.exit_code, box.flags("other")) == (["here"], 4, [True])
    assert error.unanswered["other@demo"].endswith("is unsent")
    assert error.unanswered["slow@demo"].startswith("it has had")
    assert [each.member for each in inboxd.requests()] == ["slow"]


# Who is blocked


def test_status_why_and_doctor_tell_the_same_of_a_blocked_member(box, demo):
    event = send()
    with inboxd.Reporter("agent") as reporter, inboxd.Observer() as observer:
        reporter.describe(
            "worker@demo", reason="dialog", agent="codex", folder="/shop", branch="fix\x1b[2J"
        )
        told = "worker@demo is blocked (dialog): it waits for a person's answer"
        assert (row().state, row().reason, row().agent) == ("blocked", "dialog", "codex")
        assert told in inboxd.why(event).explanation
        assert told in box.run("doctor", code=1).stdout
        shown = box.run("status").stdout
        assert "blocked: dialog" in shown
        assert "codex in /shop (fix" in shown
        assert "\x1b" not in shown
        assert "blocked" in [each.state for each in observer.look().status.inboxes]
        reporter.describe("worker@demo", agent="codex")
        assert (row().state, row().agent, inboxd.doctor()) == ("unattended", "codex", [])
        with pytest.raises(inboxd.UsageError, match="reason"):
            reporter.describe("worker@demo", reason="bored")
    assert row().agent is None


@pytest.mark.anyio
async def test_slowed_mail_blocks_its_member_until_a_retry(demo):
    event = send()
    async with inboxd.listen("worker@demo", staged=True) as inbox:
        await inbox.slow(*await inbox.take())
        assert (texts(await inbox.slowed()), row().reason) == (["hello"], "loop")
        assert (await inboxd.awhy(event)).command == f"inboxd retry {event.id}"
        assert len(await inboxd.aretry(all=True)) == 1
        assert (await inbox.slowed(), row().reason, await inbox.take()) == ([], None, [])


def test_a_rate_limited_handler_is_blocked_too(demo):
    with watching(handler=lambda event: send(), mark_read=True, rate_limit=2):
        send()
        wait_for(lambda: row().reason == "loop")
        assert [finding.kind for finding in inboxd.doctor()] == ["blocked"]


def test_revoked_mail_is_no_sign_of_its_members_life(demo):
    inboxd.unsend(send())
    assert row().last_active is None


def test_the_log_marks_what_was_unsent_and_no_sender_can_forge_that(box, demo):
    box.put([entry("forged", revoked="unsent")])
    inboxd.unsend(inboxd.send("worker@demo", "taken back", sender="lead")[0])
    forged, unsent = box.run("log").stdout.splitlines()
    assert forged.endswith("worker@demo  forged") and unsent.endswith("[unsent] taken back")
    assert box.json("log")[1]["extra"]["revoked"] == "unsent"
