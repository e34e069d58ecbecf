"""Which mail a subscription gets: observers, consumers, filters, backlog and identity."""

import json
import shutil
import threading

import pytest

import inboxd
from inboxd.journal.store import scans
from lab.sandbox import wait_for
from support import claude_team, entry, peek, send, texts, waiting, watching


def once(box, *options):
    return texts(box.json("watch", "worker@demo", "--once", *options))


def test_an_observer_gets_backlog_then_news_and_writes_nothing(box, demo):
    box.put([entry("read long ago", read=True), entry("old")])
    with watching() as seen:
        send("new")
        before = {path: path.stat().st_mtime_ns for path in box.root.rglob("*")}
        seen.wait(2)
    assert [(event.text, event.backlog) for event in seen] == [("old", True), ("new", False)]
    assert {path: path.stat().st_mtime_ns for path in box.root.rglob("*")} == before


def test_a_consumer_marks_read_only_after_its_handler_succeeds(box, demo):
    release = threading.Event()
    with watching(handler=lambda _: release.wait(40), mark_read=True) as seen:
        send()
        seen.wait(1)
        assert texts(peek()) == ["hello"]
        assert box.flags() == [False]
        release.set()
        wait_for(lambda: box.flags() == [True])


def test_a_consumer_needs_an_explicit_address():
    with pytest.raises(inboxd.UsageError, match="explicit address"):
        inboxd.Poller().on_message(mark_read=True)


def test_an_observer_gets_new_mail_that_somebody_read_before_it_looked(box, demo):
    with watching() as observed, watching(mark_read=True) as consumed:
        box.put([entry("dated before", read=True, age=60), entry("quick", read=True), entry("end")])
        assert observed.until("end") == ["quick", "end"]
        assert consumed.until("end") == ["end"]


@pytest.mark.parametrize(
    ("since", "expected"), [("all", ["old", "recent"]), ("2h", ["recent"]), ("now", [])]
)
def test_since_limits_the_backlog_and_not_the_news(box, since, expected):
    entries = [entry("old", age=3 * 3600), entry("recent", age=60)]
    box.put(entries)
    with watching(since=since) as seen:
        box.put([*entries, entry("news with a slow clock", age=5 * 3600), entry("end")])
        assert seen.until("end") == [*expected, "news with a slow clock", "end"]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"types": "idle_notification"}, [1]),
        ({"types": ["message", "*_request"]}, [0, 2, 3]),
        ({"skip_types": ["idle_notification"]}, [0, 2, 3]),
        ({"senders": ["other"]}, [3]),
        ({"kind": "plain"}, [0, 3]),
        ({"kind": "protocol", "senders": "lead"}, [1, 2]),
    ],
)
def test_filters_choose_what_is_consumed(box, demo, filters, expected):
    sent = [
        send("plain"),
        send({"type": "idle_notification"}),
        send({"protocol": "shutdown_request"}),
        send("plain", sender="other"),
    ]
    assert [e.id for e in inboxd.read("worker@demo", **filters)] == [sent[i].id for i in expected]
    assert box.flags() == [index in expected for index in range(4)]


def test_globs_choose_inboxes(box):
    for member, team in (("w1", "a"), ("w2", "b"), ("lead", "a"), ("w1", "z")):
        box.put([entry(f"{member}@{team}")], member, team)
    assert sorted(texts(box.json("watch", "w*@[ab]", "--once"))) == ["w1@a", "w2@b"]


def test_order_is_the_files_and_not_the_timestamps(box):
    box.put([entry(str(number), age=number) for number in range(50)])
    with watching() as seen:
        assert seen.wait(50) == [str(number) for number in range(50)]


def test_a_named_subscription_resumes_and_an_unnamed_one_is_forgotten(box, demo):
    send("one")
    assert once(box, "--name", "n") == once(box) == ["one"]
    send("two")
    assert once(box, "--name", "n") == ["two"]
    assert once(box) == ["one", "two"]
    assert [row.name for row in inboxd.status().subscriptions] == ["n"]


def test_a_name_in_use_is_refused(box, demo):
    first = box.start("watch", "--name", "n")
    assert "already running" in box.run("watch", "--name", "n", code=1).stderr
    first.kill()
    box.run("watch", "--name", "n", "--once")


def test_an_id_is_the_same_in_every_process_and_journal(box, demo):
    sent = send()
    assert box.json("watch", "--once", "--state-dir", "another")[0]["id"] == sent.id
    assert box.json("log")[0]["id"] == sent.id


def test_identical_entries_are_separate_messages(box):
    twin = entry()
    box.put([twin, twin])
    box.put([twin], "other")
    with watching("*@demo", mark_read=True) as seen:
        seen.wait(3)
        wait_for(lambda: box.flags() == [True, True])
        box.put([*box.entries(), twin])
        wait_for(lambda: box.flags() == [True] * 3)
    assert len({event.id for event in seen}) == len(seen) == 4


def test_reformatting_pruning_and_new_keys_make_nothing_new(box):
    first, second = entry("first"), entry("second", n=1)
    box.put([first, second])
    assert once(box, "--name", "n") == ["first", "second"]
    rewritten = dict(reversed(second.items())) | {"type": "message"}
    box.put(json.dumps([rewritten, entry("third")]).encode("utf-16"))
    assert once(box, "--name", "n") == ["third"]


def test_a_flag_that_is_set_back_is_set_again_with_no_second_delivery(box):
    message = entry()
    box.put([message])
    with watching(mark_read=True) as seen:
        wait_for(lambda: box.flags() == [True])
        box.put([message, entry("end")])
        wait_for(lambda: box.flags() == [True, True])
    assert texts(seen) == ["hello", "end"]


def test_an_entry_that_returns_is_new_mail_unless_it_has_its_own_id(box):
    entries = [entry("no id"), entry("own id", msg_id="m1")]
    box.put(entries)
    before = box.json("watch", "--once", "--name", "n")
    box.put([])
    assert once(box, "--name", "n") == []
    box.put(entries)
    after = box.json("watch", "--once", "--name", "n")
    assert [(event["id"], event["text"]) for event in after] == [(before[0]["id"], "no id")]


def test_mail_with_its_own_id_that_was_away_at_the_start_is_delivered(box, demo):
    send()
    entries = box.entries()
    inboxd.status()
    box.put([])
    assert once(box, "--name", "n") == []
    box.put(entries)
    assert once(box, "--name", "n") == ["hello"]


@pytest.mark.parametrize(("read", "expected"), [(True, ["kept"]), (False, ["again", "kept"])])
def test_a_file_that_is_gone_for_a_moment_is_new_only_if_read_mail_is_unread(
    box, monkeypatch, read, expected
):
    monkeypatch.setattr(scans, "_BLINK", 3600)
    again, kept = entry("again"), entry("kept")
    box.put([again, kept])
    inboxd.ack(peek()[0])
    box.inbox().unlink()
    inboxd.status()
    box.put([again | {"read": read}, kept])
    assert texts(inboxd.read("worker@demo")) == expected
    assert len(inboxd.log()) == (2 if read else 4)


def test_mail_first_seen_while_writing_flags_is_delivered_though_the_team_goes(box, demo):
    def handler(event):
        if event.text == "one":
            send("two")
        else:
            shutil.rmtree(box.root / "demo")

    send("one")
    with watching(handler=handler, mark_read=True, poller=inboxd.Poller(poll=3600)) as seen:
        assert seen.wait(2) == ["one", "two"]


def test_a_raw_name_is_followed_once_its_team_appears(box):
    with watching("qa.bot@demo") as seen:
        box.put([entry()], "qa_bot")
        (box.root / "demo/team.json").write_text(json.dumps({"members": ["lead", "qa.bot"]}))
        assert seen.wait(1) == ["hello"]


def test_a_consumer_resumes_with_the_mail_of_a_member_that_claude_code_let_go(box):
    roster = box.root / claude_team(box, "s") / "config.json"
    send(to="alice@s")
    options = "watch", "*@s", "--once", "--name", "n", "--mark-read"
    assert box.json(*options) == []
    roster.write_text(roster.read_text().replace("backendType", "other"))
    assert texts(box.json(*options)) == ["hello"]


def test_mail_that_was_seen_is_delivered_after_its_team_is_deleted(box, demo):
    release = threading.Event()
    send("one"), send("two"), send("three")
    with watching(handler=lambda _: release.wait(40), mark_read=True) as seen:
        seen.wait(1)
        shutil.rmtree(box.root / "demo")
        inboxd.status()
        release.set()
        assert seen.wait(3) == ["one", "two", "three"]
    assert not (box.root / "demo").exists()


def test_mail_that_another_process_saw_reaches_a_stopped_subscription(box, demo):
    assert once(box, "--name", "n") == []
    send()
    inboxd.status()
    box.put([])
    assert once(box, "--name", "n") == ["hello"]


def test_competing_consumers_consume_each_message_once(box, demo):
    consumers = [box.start("watch", "worker@demo", "--mark-read", "--json") for _ in range(2)]
    taken = []
    for number in range(60):
        send(str(number))
        taken += texts(inboxd.read("worker@demo")) if number % 5 == 0 else []
    wait_for(lambda: all(box.flags()))
    taken += [text for consumer in consumers for text in consumer.texts()]
    assert sorted(map(int, taken)) == list(range(60))


def test_a_claimed_message_is_skipped_until_its_claimant_dies(box, demo):
    send("claimed"), send("free")
    hook = "touch started; while [ -e started ]; do sleep 0.05; done"
    claimant = box.start("watch", "worker@demo", "--mark-read", "--name", "n", "--exec", hook)
    wait_for((box.home / "started").exists)
    with watching(mark_read=True) as seen:
        assert seen.until("free") == ["free"]
        claimant.kill()
        assert seen.wait(2) == ["free", "claimed"]
    assert waiting() == (0, 0)


def test_a_hook_may_read_its_own_inbox(box, demo):
    send("one"), send("two")
    result = box.run(
        "watch", "worker@demo", "--mark-read", "--once", "--exec", "inboxd read --json"
    )
    assert json.loads(result.stdout)["text"] == "two"
    assert box.flags() == [True, True]


def test_claude_codes_own_members_are_not_consumed_without_force(box):
    team = claude_team(box, outsiders=["pybot"])
    inboxd.send(f"*@{team}", "all", sender="user")
    assert [event.member for event in inboxd.read(f"*@{team}")] == ["pybot"]
    (theirs,) = peek(f"alice@{team}")
    for command in (["read", f"alice@{team}"], ["ack", theirs.id]):
        assert "steal" in box.run(*command, code=1).stderr
    assert "steal" in box.run("watch", f"team-lead@{team}", "--mark-read", code=1).stderr
    assert box.flags("alice", team) == box.flags("team-lead", team) == [False]
    inboxd.ack(theirs, force=True)
    assert len(inboxd.read(f"team-lead@{team}", force=True)) == 1
    assert box.flags("alice", team) == box.flags("team-lead", team) == [True]


def test_an_older_lead_with_no_backend_type_is_guarded_too(box):
    box.put([entry()], "boss")
    config = {"leadAgentId": "boss@demo", "members": [{"agentId": "boss@demo", "name": "boss"}]}
    (box.root / "demo/config.json").write_text(json.dumps(config))
    with pytest.raises(inboxd.RefusedError, match="steal"):
        inboxd.read("boss@demo")


def test_a_member_named_before_its_team_exists_is_still_guarded(box, logs):
    with watching("alice@s", mark_read=True) as seen:
        claude_team(box, "s")
        send(to="alice@s")
        wait_for(lambda: logs("inbox_skipped"))
    assert (seen, box.flags("alice", "s")) == ([], [False])


def test_consumers_wait_while_the_roster_cannot_be_read(box, logs):
    roster = box.root / claude_team(box, "s", ["pybot"]) / "config.json"
    inboxd.send("*@s", "all", sender="user")
    whole = roster.read_text()
    roster.write_text(whole[:40])
    with watching("*@s", mark_read=True) as seen:
        assert wait_for(lambda: logs("fault"))[0]["kind"] == "roster"
        assert seen == []
        roster.write_text(whole)
        wait_for(lambda: waiting() == (0, 0))
    assert [event.member for event in seen] == ["pybot"]


def test_join_enters_each_team_as_it_appears_and_makes_none(box):
    with watching("pybot@session-*", join=True, mark_read=True) as seen:
        inboxd.create_team("unrelated", "lead")
        for team in (claude_team(box, "session-1"), claude_team(box, "session-2")):
            wait_for(lambda team=team: "pybot" in inboxd.show_team(team).members)
            send(team, to=f"pybot@{team}")
            seen.until(team)
            wait_for(lambda team=team: box.flags("pybot", team) == [True])
            inboxd.delete_team(team)
    assert [(team.name, team.members) for team in inboxd.list_teams()] == [("unrelated", ("lead",))]
