"""Creating, joining and deleting teams, and sending to their members, in both layouts."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import inboxd
from support import claude_team, entry, peek, send, texts


@pytest.fixture(params=["agent-cli", "claude-code", "no roster"])
def team(request, box):
    """A team in which `worker` and `other` can be written to."""
    if request.param == "agent-cli":
        return inboxd.create_team("demo", "lead", ["worker", "other"]).name
    if request.param == "claude-code":
        return claude_team(box, "demo", ["worker", "other"])
    box.put([], "worker")
    box.put([], "other")
    return "demo"


def test_a_new_team_has_agent_clis_layout(box, demo):
    roster = json.loads((box.root / "demo/team.json").read_text())
    assert roster.pop("createdAt").endswith("Z")
    assert roster == {"name": "demo", "leader": "lead", "members": ["lead", "worker", "other"]}
    assert {path.name: path.read_text() for path in box.inbox().parent.iterdir()} == {
        "lead.json": "[]",
        "worker.json": "[]",
        "other.json": "[]",
    }


def test_what_is_sent_is_an_entry_that_claude_code_accepts(box, team):
    (event,) = inboxd.send("worker@demo", "你好", sender="lead", summary="hi")
    (written,) = box.entries()
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", written["timestamp"])
    assert written.keys() == {"from", "text", "summary", "timestamp", "msg_id", "read"}
    assert box.inbox().read_text() == json.dumps([written], indent=2, ensure_ascii=False)
    assert [(e.id, e.sender, e.text, e.summary) for e in peek()] == [
        (event.id, "lead", "你好", "hi")
    ]


def test_reading_consumes_and_peeking_does_not(box, team):
    send("one"), send("two")
    assert texts(peek()) == ["one", "two"]
    assert box.flags() == [False, False]
    assert texts(inboxd.read("worker@demo")) == ["one", "two"]
    assert box.flags() == [True, True]
    assert inboxd.read("worker@demo") == []
    assert texts(inboxd.read("worker@demo", all=True)) == ["one", "two"]


def test_ack_marks_only_the_chosen_messages(box, team):
    _, second, _ = send("one"), send("two"), send("three")
    inboxd.ack(second.id[:8])
    assert box.flags() == [False, True, False]


def test_ack_with_an_unknown_id_marks_nothing(box, demo):
    with pytest.raises(inboxd.NotFoundError, match="ffffffffffff"):
        inboxd.ack(send(), "ffffffffffff")
    assert box.flags() == [False]


def test_a_broadcast_reaches_everyone_but_the_sender(team):
    members = [event.member for event in inboxd.send("*@demo", "all", sender="other")]
    assert "worker" in members
    assert "other" not in members
    assert sorted(event.member for event in peek("*@demo")) == sorted(members)


def test_a_broadcast_goes_on_past_a_damaged_inbox_and_says_so(box, demo):
    box.put(b"[{", age=60)
    with pytest.raises(inboxd.PartlySentError, match=r"1 of 2.*worker\.json") as raised:
        inboxd.send("*@demo", "all", sender="lead")
    assert [event.member for event in raised.value.sent] == ["other"]


def test_an_unknown_member_is_offered_the_nearest_name(box, team):
    with pytest.raises(inboxd.NotFoundError, match="did you mean 'worker'"):
        send(to="wroker@demo")
    assert not box.inbox("wroker").exists()


def test_a_team_is_not_made_twice(box, team):
    send()
    with pytest.raises(inboxd.RefusedError, match="already exists"):
        inboxd.create_team("demo", "lead", ["worker"])
    assert len(box.entries()) == 1


def test_unread_mail_keeps_a_team_from_being_deleted_without_force(box, team):
    send()
    with pytest.raises(inboxd.RefusedError, match="1 unread message"):
        inboxd.delete_team("demo")
    inboxd.delete_team("demo", force=True)
    assert os.listdir(box.root) == []


def test_a_damaged_inbox_may_hold_unread_mail(box, demo):
    box.put(b"[{", age=60)
    with pytest.raises(inboxd.RefusedError, match="may have unread mail"):
        inboxd.delete_team("demo")


def test_deleting_takes_one_name_and_not_a_glob(box, demo):
    with pytest.raises(inboxd.NotFoundError):
        inboxd.delete_team("*", force=True)
    inboxd.delete_team("demo")
    assert inboxd.list_teams() == []


@pytest.mark.parametrize("name", ["..", "../out", "a/b", "/etc", ".hidden", "a\0b", "x" * 300, ""])
def test_no_name_reaches_outside_the_root(box, demo, name):
    before = sorted(box.home.rglob("*"))
    for call in (
        lambda: inboxd.create_team(name, "lead"),
        lambda: inboxd.create_team("new", "lead", [name]),
        lambda: inboxd.delete_team(name, force=True),
        lambda: inboxd.join_team(f"{name}@demo"),
        lambda: send(to=f"{name}@demo"),
        lambda: send(to=f"worker@{name}"),
    ):
        with pytest.raises(inboxd.UsageError):
            call()
    assert sorted(box.home.rglob("*")) == before


def test_names_that_we_create_are_plain():
    with pytest.raises(inboxd.UsageError, match="A-Z, a-z"):
        inboxd.create_team("équipe", "lead")


@pytest.mark.parametrize("name", ["研究员", "two words", "odd[1]", "a@b"])
def test_inboxes_that_others_named_work_as_they_are(box, name):
    box.put([], name, "团队")
    send(to=f"{name}@团队")
    assert texts(inboxd.read(f"{name}@团队")) == ["hello"]
    assert box.flags(name, "团队") == [True]


def test_a_raw_name_on_agent_clis_roster_means_its_underscored_file(box):
    box.put([], "__", "my_team")
    roster = {"name": "my team", "leader": "lead", "members": ["lead", "小明"]}
    (box.root / "my_team/team.json").write_text(json.dumps(roster))
    send(to="小明@my team")
    assert texts(box.entries("__", "my_team")) == ["hello"]
    assert texts(inboxd.read("小明@my team")) == ["hello"]


def test_a_team_in_two_roots_is_refused_for_a_send_and_read_from_both(box):
    roots = [box.home / "a", box.home / "b"]
    for root in roots:
        inboxd.create_team("demo", "lead", ["worker"], roots=root)
        inboxd.send("worker@demo", root.name, sender="lead", roots=root)
    with pytest.raises(inboxd.RefusedError, match="in both"):
        inboxd.send("worker@demo", "which?", sender="lead", roots=roots)
    assert sorted(texts(peek(roots=roots))) == ["a", "b"]


def test_show_counts_unread_mail_of_members_and_strangers(box, demo):
    send()
    box.put([entry(), entry(read=True)], "stranger")
    shown = inboxd.show_team("demo")
    assert (shown.layout, shown.leader) == ("agent-cli", "lead")
    assert shown.unread == {"lead": 0, "other": 0, "stranger": 1, "worker": 1}


def test_join_and_leave_keep_every_other_key_of_claude_codes_roster(box):
    path = box.root / claude_team(box, "s") / "config.json"
    before = json.loads(path.read_text())
    inboxd.join_team("pybot@s")
    inboxd.join_team("pybot@s")
    after = json.loads(path.read_text())
    joined = after["members"].pop()
    assert after == before
    assert (joined["agentId"], joined["name"], "backendType" in joined) == (
        "pybot@s",
        "pybot",
        False,
    )
    send(to="pybot@s")
    inboxd.leave_team("pybot@s")
    assert json.loads(path.read_text()) == before
    assert len(box.entries("pybot", "s")) == 1


def test_members_who_join_at_once_are_all_kept(demo):
    names = [f"m{number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(inboxd.join_team, [f"{name}@demo" for name in names]))
    assert set(inboxd.show_team("demo").members) == {*demo.members, *names}


def test_join_makes_no_team(box):
    with pytest.raises(inboxd.NotFoundError):
        inboxd.join_team("pybot@nowhere")
    assert not box.root.exists()


def test_leaders_and_claude_codes_own_members_stay(box, demo):
    claude_team(box, "s")
    for call, address in (
        (inboxd.leave_team, "lead@demo"),
        (inboxd.leave_team, "alice@s"),
        (inboxd.join_team, "alice@s"),
    ):
        with pytest.raises(inboxd.RefusedError):
            call(address)


def test_rosters_are_read_without_opening_an_inbox_or_the_journal(box, demo):
    claude_team(box, "session-1", ["bot"])
    box.put(b"[ damaged", "stray", age=60)
    (box.root / "broken").mkdir()
    (damaged := box.root / "broken/team.json").write_text("{")
    os.utime(damaged, (0, 0))
    broken, ours, claudes = inboxd.Rosters().read()
    assert ours == inboxd.Membership(
        str(box.root), "demo", "demo", "agent-cli", "lead", ("lead", "worker", "other"), ("stray",)
    )
    assert (claudes.layout, claudes.managed) == ("claude-code", {"team-lead", "alice"})
    assert "not a valid roster" in broken.error and broken.members == ()
    assert inboxd.Rosters().read("s*", "absent") == [claudes]
    assert not (box.state / "journal.sqlite3").exists()


@pytest.mark.parametrize(("layout", "file"), [("agent-cli", "a__"), ("claude-code", "a.*")])
def test_rosters_take_the_names_that_other_programs_choose(box, layout, file):
    rosters = inboxd.Rosters()
    team = rosters.create("é 队", leader="lead", layout=layout, marks=[".mine"])
    assert (team.layout, team.leader, team.members) == (layout, "lead", ())
    assert (box.root / "é 队/.mine").exists()
    for _ in range(2):
        rosters.add(team, "a.*")
        assert rosters.inbox_name(team, "a.*") == file
        rosters.make_inbox(team, file)
    (team,) = rosters.read()
    assert (team.members, team.unlisted, box.entries(file, "é 队")) == (("a.*",), (), [])
    assert (team.lists("a.*"), team.lists(file), team.lists("a.b")) == (True, True, False)
    for _ in range(2):
        rosters.remove(team, "a.*")
    assert [(each.members, each.unlisted) for each in rosters.read()] == [((), (file,))]


def test_rosters_refuse_what_would_do_harm_and_change_nothing(box, demo):
    rosters = inboxd.Rosters()
    claude_team(box, "session-1")
    before = ours, claudes = rosters.read()
    (box.root / "demo/team.json.lock").mkdir()
    for error, edit in (
        (inboxd.RefusedError, lambda: rosters.create("demo")),
        (inboxd.RefusedError, lambda: rosters.add(claudes, "alice")),
        (inboxd.RefusedError, lambda: rosters.remove(claudes, "team-lead")),
        (inboxd.UsageError, lambda: rosters.create("../new")),
        (inboxd.UsageError, lambda: rosters.create("new", layout="other")),
        (inboxd.UsageError, lambda: rosters.create("new", marks=["../mark"])),
        (inboxd.UsageError, lambda: rosters.make_inbox(ours, "../new")),
        (inboxd.UsageError, lambda: rosters.add("demo", "new")),
        (inboxd.UsageError, lambda: rosters.add(ours, "new", timeout="soon")),
        (inboxd.FileError, lambda: rosters.add(ours, "new", timeout=0)),
    ):
        with pytest.raises(error):
            edit()
    assert rosters.read() == [*before]


def test_applied_settings_are_the_default_and_outlast_an_edit_of_the_config(box):
    box.config.write_text('roots = ["elsewhere"]')
    settings = inboxd.settings(config=box.config)
    box.config.write_text("[half")
    with settings.applied():
        assert inboxd.create_team("demo", "lead").root == str(box.home / "elsewhere")
    assert inboxd.list_teams() == []
