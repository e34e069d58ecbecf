"""Mail reaches the member that was meant: across teams, after leaving, and through mounts."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import inboxd
from lab.sandbox import INBOXD, wait_for
from support import PROJECT, claude_team, entry, linux_only, need, peek, send, texts, watching


@pytest.fixture
def teams(box):
    """Each name is in both teams, so that mail which goes astray has somewhere to go."""
    for team in "ab":
        inboxd.create_team(team, "alice", ["bob"])


def mail(box):
    rows = (
        (f"{name}@{team}", box.entries(name, team)) for team in "ab" for name in ("alice", "bob")
    )
    return {address: texts(entries) for address, entries in rows if entries}


class TestAcrossTeams:
    def test_replies_go_back_and_forth_and_from_stays_a_bare_name(self, box, teams):
        id_ = box.run("send", "bob@b", "one", "--as", "alice@a").stdout.strip()
        box.run("reply", box.run("reply", id_, "two").stdout.strip(), "three")
        assert mail(box) == {"bob@b": ["one", "three"], "alice@a": ["two"]}
        (answer,) = box.entries("alice", "a")
        assert (answer["from"], answer["from_team"]) == ("bob", "b")
        assert [each.sender_address for each in inboxd.log(thread=id_)] == [
            "alice@a", "bob@b", "alice@a",
        ]  # fmt: skip

    @pytest.mark.parametrize("sender", ["alice", "alice@b", "alice@link", "alice@*"])
    def test_mail_within_a_team_names_none(self, box, teams, sender):
        (box.root / "link").symlink_to("b")
        assert "from_team" not in send(to="bob@b", sender=sender).extra

    @pytest.mark.parametrize(
        "worker",
        [
            ["--reply", "--exec", "echo answer"],
            ["--reply", "--batch", "5", "--exec", "echo answer"],
            ["--exec", 'inboxd reply "$INBOXD_ID" answer'],
            ["--exec", 'inboxd send "$INBOXD_FROM" answer'],
        ],
    )
    @pytest.mark.parametrize("root_of_a", ["the same", "another"])
    def test_a_hooks_answer_goes_to_each_senders_team(self, box, teams, worker, root_of_a):
        home = box.root if root_of_a == "the same" else box.home / ".claude/teams"
        home.mkdir(parents=True, exist_ok=True)
        (box.root / "a").rename(home / "a")
        send(to="bob@b", sender="alice@a"), send(to="bob@b", sender="alice@b")
        box.run("watch", "bob@b", "--once", "--mark-read", *worker)
        assert texts(peek("alice@a")) == texts(peek("alice@b")) == ["answer"]

    @pytest.mark.parametrize("how", ["a reply", "a plain message", "a verdict"])
    def test_ask_waits_at_home_and_only_for_the_member_that_was_asked(self, box, teams, how):
        keys = {"type": "shutdown_request"} if how == "a verdict" else {}
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(inboxd.ask, "bob@b", "?", sender="alice@a", **keys)
            (question,) = wait_for(lambda: peek("bob@b"))
            send("from the other bob", "alice@a", "bob@a"), send("to the other", "alice@b", "bob@b")
            if how == "a plain message":
                send("meant", "alice@a", "bob@b")
            else:
                inboxd.reply(question, "meant", reject=how == "a verdict")
            assert "meant" in answer.result().text
        assert inboxd.requests("bob@b") == []

    def test_only_the_verdict_of_the_member_that_was_asked_closes_a_request(self, box, teams):
        (request,) = inboxd.send("bob@b", sender="alice@a", type="shutdown_request")
        body = {"protocol": "shutdown_approved", "requestId": request.extra["msg_id"]}
        send(body, "alice@a", "bob@a")
        assert [each.state for each in inboxd.requests("bob@b")] == ["open"]
        send(body, "alice@a", "bob@b")
        assert [each.state for each in inboxd.requests("bob@b", all=True)] == ["approved"]

    def test_a_broadcast_leaves_out_the_sender_and_not_its_namesake(self, box, teams):
        inboxd.send("*@*", "all", sender="alice@a")
        assert mail(box).keys() == {"bob@a", "alice@b", "bob@b"}
        assert [box.entries("bob", team)[0].get("from_team") for team in "ab"] == [None, "a"]

    def test_people_and_models_are_shown_the_team_and_can_filter_by_it(self, box, teams):
        far, _ = send("far", "bob@b", "alice@a"), send("near", "bob@b", "alice@b")
        assert "alice@a →" in box.run("log").stdout
        assert 'from="alice&#64;a"' in inboxd.to_xml(far)
        assert texts(peek("bob@b", senders="alice@a")) == ["far"]
        assert texts(peek("bob@b", senders="alice")) == ["far", "near"]

    def test_the_sender_is_active_in_its_own_team(self, box, teams):
        send(to="bob@b", sender="alice@a")
        active = {row.team: bool(row.last_active) for row in inboxd.status("alice@*").inboxes}
        assert active == {"a": True, "b": False}

    def test_no_answer_goes_to_a_namesake_when_the_senders_team_has_gone(self, box, teams):
        question = send(to="bob@b", sender="alice@a")
        inboxd.delete_team("a")
        assert "from the team 'a'" in box.run("reply", question.id, "hi", code=3).stderr
        assert box.entries("alice", "b") == []

    def test_a_mistyped_team_is_remarked_on(self, box, teams):
        said = box.run("send", "bob@b", "hi", "--as", "alice@typo").stderr
        assert "there is no team 'typo', so an answer would go to alice@b" in said

    @pytest.mark.parametrize("odd", ["../a", "", 7, ["a"], "b", None])
    def test_another_programs_odd_value_is_ignored(self, box, teams, odd):
        box.put([entry(sender="alice", from_team=odd)], "bob", "b")
        assert inboxd.reply(peek("bob@b")[0], "hi").address == "alice@b"

    def test_a_glob_is_no_team_to_answer_to(self, box, teams):
        box.put([entry(sender="alice", from_team="*")], "bob", "b")
        with pytest.raises(inboxd.NotFoundError):
            inboxd.reply(peek("bob@b")[0], "hi")

    def test_claude_code_is_asked_from_the_seat_that_it_can_answer(self, box, teams):
        team = claude_team(box, outsiders=["bob"])
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(inboxd.ask, f"alice@{team}", "?", sender="bob@a")
            wait_for(box.inbox("alice", team).exists)
            box.put([entry("plain", "alice")], "bob", team)
            assert answer.result().text == "plain"


class TestAMemberWhoHasLeft:
    @pytest.mark.parametrize("verb", ["send", "ask", "reply"])
    @pytest.mark.parametrize("how", ["team leave", "another program"])
    def test_the_sender_is_told_and_so_are_why_and_doctor(self, box, demo, verb, how):
        earlier = send(to="lead@demo", sender="worker")
        if how == "team leave":
            inboxd.leave_team("worker@demo")
        else:
            (box.root / "demo/team.json").write_text(json.dumps({"members": ["lead"]}))
        args = {
            "send": ["worker@demo", "hi", "--as", "lead"],
            "ask": ["worker@demo", "hi", "--as", "lead", "--timeout", "0"],
            "reply": [earlier.id, "hi"],
        }
        assert "worker@demo has left" in box.run(verb, *args[verb], code=None).stderr
        assert "worker@demo has left" in inboxd.why(peek()[0]).explanation
        assert "not on roster" in box.run("doctor", code=1).stdout

    def test_an_outsider_that_waits_for_its_answer_causes_no_warning(self, box, demo):
        inboxd.send("worker@demo", sender="script", type="shutdown_request")
        assert box.run("reply", peek()[0].id, "--reject").stderr == ""


@pytest.mark.parametrize("address", ["*@demo", "work?r@demo", "[w]orker@demo", "worker@*", "a@d*"])
def test_an_importer_refuses_a_glob_and_writes_nothing(box, demo, address):
    with inboxd.Importer() as importer, pytest.raises(inboxd.UsageError, match="glob"):
        importer.add(address, [entry(msg_id="1")])
    assert (len(list(box.inbox().parent.iterdir())), inboxd.log()) == (3, [])


def test_an_importer_takes_a_name_with_brackets_that_another_program_made(box, demo):
    box.put([], "bot[1]")
    with inboxd.Importer() as importer:
        assert importer.add("bot[1]@demo", [entry(msg_id="1")]) == 1


@linux_only
class TestABindMount:
    @pytest.fixture
    def mounted(self, box, namespaces):
        """`mounted(folder, place)` is the start of a command that sees the one at the other too."""

        def prefix(folder, place):
            place.mkdir(parents=True, exist_ok=True)
            return [*namespaces, "sh", "-c", f'mount --bind {folder} {place} && exec "$@"', "sh"]

        return prefix

    @pytest.mark.parametrize("root_exists", [True, False])
    def test_of_a_root_is_consumed_once_and_has_the_same_ids(self, box, mounted, root_exists):
        box.root.parent.mkdir()
        via, other = mounted(box.root.parent, box.home / "mount"), box.home / "mount/teams"
        if root_exists:
            box.root.mkdir()
        line = 'echo "$INBOXD_ID" >> handled; sleep 0.05'
        for root in (box.root, other):
            box.start(
                "watch", "worker@demo", "--mark-read", "--exec", line, "--root", root, via=via
            )
        inboxd.create_team("demo", "lead", ["worker"])
        wait_for(lambda: (box.state / "roots").exists() and list((box.state / "roots").iterdir()))
        sent = [
            box.run("send", "worker@demo", n, "--as", "lead", "--root", root, via=via).stdout
            for n in range(3)
            for root in (box.root, other)
        ]
        wait_for(lambda: all(box.flags()))
        assert sorted((box.home / "handled").read_text().splitlines(True)) == sorted(sent)

    def test_that_release_0_2_knew_as_two_roots_becomes_one(self, box, demo, mounted):
        need("scripts/install-released", (old := PROJECT / ".venv-0.2/bin/inboxd").exists())
        via = mounted(box.root, other := box.home / "mount")
        send()
        for root in (box.root, other):
            subprocess.run([*via, old, "status", "--root", root], check=True, env=box.env)
        options = "watch", "--once", "--name", "n", "--root"
        assert [len(box.json(*options, root, via=via)) for root in (other, box.root)] == [1, 0]

    @pytest.mark.parametrize("part", ["", "/inboxes"])
    def test_of_a_team_is_one_inbox_under_the_name_that_is_not_mounted(
        self, box, demo, mounted, part
    ):
        via = mounted(f"{box.root}/demo{part}", box.root / f"copy{part}")
        send()
        events = box.json("watch", "worker@*", "--once", "--mark-read", via=via)
        assert [each["team"] for each in events] == ["demo"]

    def test_whose_first_path_is_out_of_sight_is_a_fault(self, box, demo, namespaces):
        """As in a container that shares the state folder, but has the root at another path."""
        box.start("watch", "worker@demo", "--mark-read")
        (inside := box.home / "inside").mkdir()
        hide = f'mount --bind {box.root} {inside} && mount -t tmpfs x {box.root} && exec "$@"'
        via = [*namespaces, "sh", "-c", hide, "sh"]
        second = box.start("watch", "worker@demo", "--mark-read", "--root", inside, via=via)
        assert "handled twice" in second.logged("fault")["cause"]
        assert "handled twice" in box.run("doctor", code=1).stdout


@pytest.mark.anyio
@pytest.mark.parametrize("how", ["ack", "drop", "another program's flag"])
async def test_a_listener_learns_of_mail_that_was_settled_while_it_held_it(box, demo, how):
    send("settled"), send("wanted")
    async with inboxd.listen("worker@demo", name="n") as inbox:
        settled, wanted = await inbox.take()
        assert await inbox.withdrawn() == []
        if how == "another program's flag":
            first, second = box.entries()
            box.put([first | {"read": True}, second])
            inboxd.status()
        else:
            box.run(how, settled.id)
        assert (await inbox.withdrawn(), await inbox.withdrawn()) == ([settled], [])
        await inbox.ack(settled, wanted)
        assert await inbox.take() == []
    assert box.flags() == [how != "drop", True]
    assert inboxd.why(settled).deliveries[0].state == ("dropped" if how == "drop" else "skipped")


def test_drop_says_that_a_handler_is_at_work_and_not_that_there_is_no_delivery(box, demo):
    def try_to_drop(event):
        said.append(
            subprocess.run([INBOXD, "drop", event.id], capture_output=True, text=True).stderr
        )

    said = []
    with watching(handler=try_to_drop, name="n"):
        send()
        assert "n is at work on it" in wait_for(lambda: said)[0]
